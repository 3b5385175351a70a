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
    args = launch_args.gemm_args(
        a=problem.a.data_ptr(),
        row_index=_address(problem.row_index),
        b=problem.b.data_ptr(),
        out=_address(problem.out),
        offsets=schedule.offsets.data_ptr(),
        counter=schedule.counter.data_ptr(),
        num_experts=schedule.offsets.shape[0],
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
    )
    # Two blocks share their loads of the weights, which pays only if both have rows.
    cluster_size = 2 if num_sms > 1 and schedule.rows_per_expert > _BLOCK_ROWS else 1
    is_half, stream = problem.a.dtype == torch.float16, internals.raw_stream(device)
    kernels.extension().launch_gemm(
        problem.gemm, is_half, args, num_sms, cluster_size, device, stream
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
