"""Launches the kernels of csrc/experts."""

import functools

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.choices import ACTIVATIONS
from ep_layers.kernels import launch_args
from ep_layers.kernels.experts.problem import Gemm, Problem, Schedule
from ep_layers.kernels.join import FINISHED, LAST_COUNTER, Join

_BLOCK_ROWS, _TILE_COLUMNS = 128, 256
# On as many SMs each, a combine's sends take about as long as a down projection of this width: an
# SM does 5 TFLOPS or sends 23 GB/s, and for each row it sends about 0.6 sums.
_WIDTH_OF_A_SEND = 128


@functools.cache
def load(device: int) -> int:
    """Load the kernels, and return the GPU's number of SMs."""
    kernels.extension().load_gemms(device)
    return torch.cuda.get_device_properties(device).multi_processor_count


def tile_columns(schedule: Schedule) -> int:
    return _TILE_COLUMNS


def launch(problem: Problem, schedule: Schedule) -> None:
    device = problem.a.get_device()
    all_sms = load(device)
    num_sms = min(schedule.max_sms or all_sms, all_sms)
    # Two blocks share their loads of the weights, which pays only if both have rows.
    cluster_size = 2 if num_sms > 1 and schedule.rows_per_expert > _BLOCK_ROWS else 1
    segments, thin, out, join = problem.segments, problem.thin, problem.out, problem.join
    counter, landed, finished, given_up, yields_from = schedule.counter.data_ptr(), 0, 0, 0, 0.0
    if join is not None and problem.gemm != Gemm.DOWN:
        landed = join.landed
    elif join is not None and 2 * (lacking := num_sms + join.transfer_sms - all_sms) <= num_sms:
        counter, finished = join.address(LAST_COUNTER), join.address(FINISHED)
        given_up, yields_from = max(lacking, 0), _start_of_combine(problem, join, num_sms)
    args = launch_args.gemm_args(
        a=problem.a.data_ptr(),
        row_index=_address(problem.row_index),
        b=problem.b.data_ptr(),
        out=_address(out),
        offsets=schedule.offsets.data_ptr(),
        counter=counter,
        num_experts=len(segments) if segments else schedule.offsets.shape[0],
        num_rows=schedule.num_rows,
        a_columns=problem.a.shape[1],
        width=problem.width,
        activation=ACTIVATIONS.index(problem.activation),
        pre=_address(problem.pre),
        grad_pre=_address(problem.grad_pre),
        bias=_address(problem.bias),
        weights=_address(problem.weights),
        shares=_address(problem.shares),
        accumulates=problem.accumulates,
        longest=problem.longest,
        is_wide=out is not None and out.dtype == torch.float32,
        first_segment=segments.start if segments else 0,
        table=_address(problem.table),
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
    kernels.extension().launch_gemm(
        problem.gemm, is_half, args, num_sms, cluster_size, device, stream
    )
    if join is not None:
        join.finished, join.gemm_sms = finished, num_sms


def _start_of_combine(problem: Problem, join: Join, num_sms: int) -> float:
    """The share of the down projection after which a combine still has time to send it all."""
    return max(1 - _WIDTH_OF_A_SEND * num_sms / (join.transfer_sms * problem.a.shape[1]), 0)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
