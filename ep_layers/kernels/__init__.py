"""The Python face of csrc. The package works without it, on the collective transport."""

import functools
import importlib
import os
from typing import TYPE_CHECKING, cast

import torch

if TYPE_CHECKING:
    from ep_layers._C import Extension
    from ep_layers._nvshmem import NvshmemExtension


@functools.cache
def extension() -> "Extension":
    """The compiled module, imported on first use. Raises ImportError where it was not built."""
    return cast("Extension", importlib.import_module("ep_layers._C"))


@functools.cache
def _load(device: torch.device) -> int:
    """Only success is remembered, since memory may be freed."""
    return extension().load_kernels(device.index)


def _lack_of_memory(error: Exception) -> str | None:
    if "out of memory" not in str(error):
        return None
    return "the GPU has no memory left to load the kernels; free some, and make a new Dispatcher"


def load(device: torch.device) -> str | None:
    """Load the kernels on `device`. Returns the reason if they are unsupported there."""
    try:
        _load(device)
    except ImportError as error:
        return (
            f"the CUDA extension is missing ({error}); put nvcc 12.4 or later on PATH, or set "
            "CUDA_HOME, and install ep_layers again"
        )
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        return _lack_of_memory(error) or (
            f"the CUDA extension cannot run on this GPU ({error}); it needs sm_80 or later, a "
            f"build with TORCH_CUDA_ARCH_LIST={major}.{minor}, and a driver as new as its nvcc"
        )
    return None


@functools.cache
def nvshmem_extension() -> "NvshmemExtension":
    """The experimental second extension. It finds the NVSHMEM that PyTorch has loaded."""
    return cast("NvshmemExtension", importlib.import_module("ep_layers._nvshmem"))


def load_nvshmem(device: torch.device) -> str | None:
    """As `load`, for the second extension."""
    try:
        nvshmem_extension().load_kernels(device.index)
    except (ImportError, RuntimeError) as error:
        return _lack_of_memory(error) or (
            f"the NVSHMEM extension cannot be loaded ({error}); install ep_layers again for this "
            "GPU, with EP_LAYERS_EXPERIMENTAL_NVSHMEM=1 and a PyTorch that comes with NVSHMEM"
        )
    return None


def may_use_tma() -> bool:
    return os.environ.get("EP_LAYERS_DISABLE_TMA", "0") in ("", "0")


def launch_count() -> int:
    """How many transfer kernels this process has launched."""
    try:
        return extension().launch_count()
    except ImportError:
        return 0
