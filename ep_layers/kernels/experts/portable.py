"""Launches the Triton kernels, which need no TMA. Importing this module imports Triton."""

import functools
from typing import NamedTuple

import torch

from ep_layers.kernels import triton_launch
from ep_layers.kernels.context import context_of
from ep_layers.kernels.experts import portable_gemms
from ep_layers.kernels.experts.problem import Gemm, Problem, Schedule


class Tiles(NamedTuple):
    rows: int
    columns: int  # of the accumulator, so gates and ups together in the first GEMM
    depth: int
    stages: int
    warps: int


# Both fit the 99 KB of shared memory that the smallest GPUs of compute capability 8 give a block.
LARGE = Tiles(rows=128, columns=128, depth=64, stages=3, warps=8)
FEW_ROWS = Tiles(rows=16, columns=64, depth=128, stages=4, warps=4)
_BLOCKS_PER_SM = 2


def choose(gemm: Gemm, schedule: Schedule) -> Tiles:
    """A fixed rule, so nothing is tuned on use."""
    if gemm < Gemm.WEIGHT_GRAD and schedule.rows_per_expert <= 16:
        return FEW_ROWS
    # That epilogue needs three times the registers of the others.
    return LARGE._replace(columns=LARGE.columns // 2) if gemm == Gemm.DOWN_BACKWARD else LARGE


def tile_columns(schedule: Schedule) -> int:
    return choose(Gemm.DOWN_BACKWARD, schedule).columns


def launch(problem: Problem, schedule: Schedule) -> None:
    tiles = choose(problem.gemm, schedule)
    segments, thin = problem.segments or range(len(schedule.offsets)), problem.thin
    arguments = {
        "a": problem.a,
        "row_index": problem.row_index,
        "b": problem.b,
        "out": problem.out,
        "offsets": schedule.offsets,
        "counter": schedule.counter,
        "num_experts": len(segments),
        "table": problem.table,
        "a_columns": problem.a.shape[1],
        "width": problem.width,
        "GEMM": problem.gemm.name,
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
    }
    if problem.gemm < Gemm.WEIGHT_GRAD:
        kernel = portable_gemms.rows_kernel
        arguments.update(
            num_rows=schedule.num_rows,
            pre=problem.pre,
            grad_pre=problem.grad_pre,
            bias=problem.bias,
            weights=problem.weights,
            shares=problem.shares,
            thin_a=thin and thin.rows,
            thin_b=thin and thin.matrices,
            rank=thin.rows.shape[1] if thin else 0,
            ACTIVATION=problem.activation,
        )
    else:
        kernel = portable_gemms.weight_grad_kernel
        arguments.update(
            first_segment=segments.start,
            longest=problem.longest,
            ACCUMULATES=problem.accumulates,
        )
    device = problem.a.get_device()
    # The GPU spreads blocks over its SMs before it stacks them, so under a limit each gets one.
    blocks = _all_sms(device) * _BLOCKS_PER_SM
    blocks = min(schedule.max_sms or blocks, blocks)
    absent = tuple(name for name, value in arguments.items() if value is None)
    dtypes = problem.a.dtype, None if problem.out is None else problem.out.dtype
    key = dtypes, problem.gemm, problem.activation, problem.accumulates, tiles, absent
    in_order = tuple(arguments[name] for name in kernel.arg_names)
    with context_of(problem.a):
        triton_launch.launch(kernel, device, key, blocks, in_order, tiles.warps, tiles.stages)


@functools.cache
def _all_sms(device: int) -> int:
    if device < 0:
        return 1  # Triton's interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count
