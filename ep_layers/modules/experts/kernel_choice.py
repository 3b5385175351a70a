"""Which of the two sets of fused kernels runs on a device, and what rules both out."""

import functools
import importlib
import logging
import os
from typing import cast

import torch
from torch import Tensor

from ep_layers import kernels
from ep_layers.kernels.experts import hopper
from ep_layers.kernels.experts.problem import MAX_ROWS, MAX_SIZE, Kernels
from ep_layers.modules.experts.grouped_gemm import ALIGNMENT, capability

_OLDEST_TRITON = (3, 6)

_log = logging.getLogger("ep_layers")


def unsupported_reason(rows: Tensor, width: int, num_rows: int, required: bool) -> str | None:
    """Why the fused kernels do not run `num_rows` rows like `rows` through experts of this `width`.

    Unless they are `required`, PyTorch's grouped GEMM stays on GPUs after Hopper, and on a Hopper
    without the extension, where it is faster than the Triton kernels.
    """
    major = capability(rows.device)
    interpreted = not rows.is_cuda and os.environ.get("TRITON_INTERPRET") == "1"
    if major < 8 and not interpreted:
        return f"the rows are on {rows.device}, which is not a GPU of compute capability 8 or later"
    if major > 9 and not required:
        return f"they are not the default for compute capability {major}"
    if major == 9 and rows.dtype == torch.bfloat16 and not (required or _has_extension()):
        return "the CUDA extension is missing"
    if rows.dtype not in (torch.bfloat16, torch.float16):
        return f"the rows are {rows.dtype}, not torch.bfloat16 or torch.float16"
    if reason := _unsupported_size(rows.shape[1], width, num_rows):
        return reason
    return None if runs_hopper_kernels(rows.device) else _unsupported_triton()


def unsupported_in_fp8(rows: Tensor, width: int, num_rows: int) -> str | None:
    """As `unsupported_reason`, for the FP8 kernels."""
    if capability(rows.device) != 9:
        return f"the rows are on {rows.device}, which is not a GPU of compute capability 9"
    if not runs_hopper_kernels(rows.device):
        return "TMA is switched off" if _has_extension() else "the CUDA extension is missing"
    if rows.dtype != torch.bfloat16:
        return f"the rows are {rows.dtype}, not torch.bfloat16"
    return _unsupported_size(rows.shape[1], width, num_rows)


def _unsupported_size(hidden_size: int, width: int, num_rows: int) -> str | None:
    if hidden_size % ALIGNMENT or width % ALIGNMENT or max(hidden_size, width) > MAX_SIZE:
        return (
            f"the hidden size is {hidden_size} and the width {width}, but both must be "
            f"multiples of {ALIGNMENT} and at most {MAX_SIZE}"
        )
    if num_rows > MAX_ROWS:
        return f"there are {num_rows} rows, and the limit is {MAX_ROWS}"
    return None


@functools.cache
def note_emulation(reason: str) -> None:
    _log.warning(
        "the experts' FP8 arithmetic is emulated, which is slower than leaving expert_precision "
        "unset, because %s",
        reason,
    )


def kernels_for(device: torch.device, rows_per_expert: float) -> Kernels:
    # Where most experts get no row, Hopper's wide tiles would be too few to occupy the GPU.
    if runs_hopper_kernels(device) and (rows_per_expert >= 1 or _unsupported_triton()):
        return hopper
    return cast(Kernels, importlib.import_module("ep_layers.kernels.experts.portable"))


def runs_hopper_kernels(device: torch.device) -> bool:
    return capability(device) == 9 and kernels.may_use_tma() and _has_extension()


@functools.cache
def _has_extension() -> bool:
    try:
        kernels.extension()
    except ImportError as error:
        _log.warning(
            "the experts run on slower kernels, because the CUDA extension is missing (%s); put "
            "nvcc 12.4 or later on PATH, or set CUDA_HOME, and install ep_layers again",
            error,
        )
        return False
    return True


@functools.cache
def _unsupported_triton() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return "Triton is not installed"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton is {version}, older than {'.'.join(map(str, _OLDEST_TRITON))}"
    return None
