"""Launches the kernels of csrc/experts."""

import functools

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.choices import ACTIVATIONS
from ep_layers.kernels import launch_args
from ep_layers.kernels.experts.problem import Problem, Schedule

_BLOCK_ROWS, _TILE_COLUMNS = 128, 256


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
    segments, thin, out = problem.segments, problem.thin, problem.out
    args = launch_args.gemm_args(
        a=problem.a.data_ptr(),
        row_index=_address(problem.row_index),
        b=problem.b.data_ptr(),
        out=_address(out),
        offsets=schedule.offsets.data_ptr(),
        counter=schedule.counter.data_ptr(),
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
        skips_empty=problem.skips_empty,
        is_wide=out is not None and out.dtype == torch.float32,
        first_segment=segments.start if segments else 0,
        table=_address(problem.table),
        thin_a=thin.rows.data_ptr() if thin else 0,
        thin_b=thin.matrices.data_ptr() if thin else 0,
        rank=thin.rows.shape[1] if thin else 0,
    )
    # Two blocks share their loads of the weights, which pays only if both have rows.
    cluster_size = 2 if num_sms > 1 and schedule.rows_per_expert > _BLOCK_ROWS else 1
    is_half, stream = problem.a.dtype == torch.float16, internals.raw_stream(device)
    kernels.extension().launch_gemm(
        problem.gemm, is_half, args, num_sms, cluster_size, device, stream
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
