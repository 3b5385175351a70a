"""Launches Triton kernels in their compiled form, which spares Triton's slow look-up."""

from typing import Any

from triton import JITFunction
from triton.runtime import driver

_compiled: dict[tuple[object, ...], Any] = {}


def launch(
    kernel: JITFunction,
    device: int,
    key: tuple[object, ...],
    blocks: int,
    arguments: tuple[object, ...],
    warps: int,
    stages: int = 3,
) -> None:
    """Launch on the current stream of `device`, inside `context_of` a tensor there.

    `key` must name all that Triton compiles the kernel for: constants, dtypes, which arguments
    are None, and the integers and alignments that it specializes on.
    """
    key = id(kernel), device, warps, stages, key
    if (compiled := _compiled.get(key)) is None:  # always so in the interpreter
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        _compiled[key] = kernel[blocks,](*arguments, **options)
    else:
        compiled[blocks, 1, 1](*arguments, stream=driver.active.get_current_stream(device))
