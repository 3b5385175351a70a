"""Launches the kernels of csrc/experts."""

import functools

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.choices import ACTIVATIONS
from ep_layers.kernels import launch_args
from ep_layers.kernels.experts.problem import Fp8Operands, Gemm, Problem, Schedule
from ep_layers.kernels.join import FINISHED, LAST_COUNTER, Join

TILE_COLUMNS = 256
_BLOCK_ROWS = 128
# On as many SMs each, a combine's sends take about as long as a down projection of this width: an
# SM does 5 TFLOPS or sends 23 GB/s, and for each row it sends about 0.6 sums.
_WIDTH_OF_A_SEND = 128
_SPEEDUP_OF_FP8 = 1.6


@functools.cache
def load(device: int) -> int:
    """Load the kernels, and return the GPU's number of SMs."""
    kernels.extension().load_gemms(device)
    return torch.cuda.get_device_properties(device).multi_processor_count


def tile_columns(schedule: Schedule) -> int:
    return TILE_COLUMNS


def launch(problem: Problem, schedule: Schedule) -> None:
    device = problem.a.get_device()
    all_sms = load(device)
    num_sms = min(schedule.max_sms or all_sms, all_sms)
    # Two blocks share their loads of the weights, which pays only if both have rows.
    cluster_size = 2 if num_sms > 1 and schedule.rows_per_expert > _BLOCK_ROWS else 1
    if problem.fp8 is not None and problem.gemm >= Gemm.WEIGHT_GRAD:  # these are faster alone
        cluster_size = 1
    segments, thin, out, join = problem.segments, problem.thin, problem.out, problem.join
    counter, landed, finished, given_up, yields_from = schedule.counter.data_ptr(), 0, 0, 0, 0.0
    if join is not None and problem.gemm != Gemm.DOWN:
        landed = join.landed
    elif join is not None and 2 * (lacking := num_sms + join.transfer_sms - all_sms) <= num_sms:
        counter, finished = join.address(LAST_COUNTER), join.address(FINISHED)
        given_up, yields_from = max(lacking, 0), _start_of_combine(problem, join, num_sms)
    args = launch_args.gemm_args(
        a=problem.a.data_ptr(),
        row_index=address(problem.row_index),
        b=problem.b.data_ptr(),
        out=address(out),
        offsets=schedule.offsets.data_ptr(),
        counter=counter,
        num_experts=len(segments) if segments else schedule.offsets.shape[0],
        num_rows=schedule.num_rows,
        a_columns=problem.a.shape[1],
        width=problem.width,
        activation=ACTIVATIONS.index(problem.activation),
        pre=address(problem.pre),
        grad_pre=address(problem.grad_pre),
        bias=address(problem.bias),
        weights=address(problem.weights),
        shares=address(problem.shares),
        accumulates=problem.accumulates,
        longest=problem.longest,
        is_wide=out is not None and out.dtype == torch.float32,
        first_segment=segments.start if segments else 0,
        table=address(problem.table),
        thin_a=thin.rows.data_ptr() if thin else 0,
        thin_b=thin.matrices.data_ptr() if thin else 0,
        rank=thin.rows.shape[1] if thin else 0,
        landed=landed,
        finished=finished,
        num_yielding=-(-given_up // cluster_size),
        yields_from=yields_from,
        max_delay_ns=0 if join is None else join.max_delay_ns,
    )
    is_half, stream = problem.a.dtype == torch.float16, internals.raw_stream(device)
    where = num_sms, cluster_size, device, stream
    if problem.fp8 is None:
        kernels.extension().launch_gemm(problem.gemm, is_half, args, *where)
    else:
        kernels.extension().launch_fp8_gemm(problem.gemm, args, _fp8_args(problem.fp8), *where)
    if join is not None:
        join.finished, join.gemm_sms = finished, num_sms


def _fp8_args(fp8: Fp8Operands) -> launch_args.Fp8Args:
    hidden, hidden_scales = fp8.hidden_factor or (None, None)
    grad_pre, grad_pre_scales = fp8.grad_pre_factor or (None, None)
    return launch_args.fp8_args(
        a_scales=fp8.a_scales.data_ptr(),
        b_scales=fp8.b_scales.data_ptr(),
        out_scales=address(fp8.out_scales),
        hidden=address(hidden),
        hidden_scales=address(hidden_scales),
        grad_pre=address(grad_pre),
        grad_pre_scales=address(grad_pre_scales),
        part_width=fp8.part_width,
    )


def _start_of_combine(problem: Problem, join: Join, num_sms: int) -> float:
    """The share of the down projection after which a combine still has time to send it all."""
    width = problem.a.shape[1] / (1 if problem.fp8 is None else _SPEEDUP_OF_FP8)
    return max(1 - _WIDTH_OF_A_SEND * num_sms / (join.transfer_sms * width), 0)


def new_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As `like.new_empty` for two or three dimensions, at a third of its cost."""
    if like.get_device() != internals.current_device():
        return like.new_empty(shape, dtype=dtype)
    pitch = shape[-1]
    strides = (pitch, 1) if len(shape) == 2 else (shape[1] * pitch, pitch, 1)
    return internals.empty_strided_cuda(shape, strides, dtype)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
