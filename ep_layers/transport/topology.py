"""Whether the GPUs of a group can run the peer transport."""

import socket
from pathlib import Path
from typing import TypedDict

import torch

from ep_layers import kernels
from ep_layers.errors import EPError


class Gpu(TypedDict):
    uuid: str
    host: str
    obstacle: str | None  # why our kernels cannot run on it


def describe_gpu(device: torch.device) -> Gpu:
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # the same in all containers of a host
    return {
        "uuid": f"GPU-{torch.cuda.get_device_properties(device).uuid}",
        "host": boot_id.read_text().strip() if boot_id.exists() else socket.gethostname(),
        "obstacle": kernels.load(device),
    }


def find_obstacle(gpus: list[Gpu], num_experts: int, low_latency: bool) -> str | None:
    """What rules the peer transport out before any memory is mapped."""
    for rank, gpu in enumerate(gpus):
        if gpu["obstacle"]:
            return f"on rank {rank}, {gpu['obstacle']}"
    limits = kernels.extension()
    if len(gpus) > limits.MAX_RANKS:
        return f"the group has {len(gpus)} ranks and the kernels take {limits.MAX_RANKS}"
    most = limits.MAX_PUSHED_EXPERTS if low_latency else limits.MAX_EXPERTS
    if num_experts > most:
        return f"there are {num_experts} experts and this mode's kernels take {most}"
    return None


def find_missing_nvlink(gpus: list[Gpu], rank: int) -> str | None:
    """Name a rank on this host that this one reaches only over PCIe.

    A GPU on another host, or hidden from this container, is judged by whether it can be mapped.
    """
    mine = gpus[rank]
    others = {r: gpu for r, gpu in enumerate(gpus) if gpu["uuid"] != mine["uuid"]}
    if not others:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        own = pynvml.nvmlDeviceGetHandleByUUID(mine["uuid"])
        for other, gpu in others.items():
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(gpu["uuid"])
            except pynvml.NVMLError:
                continue
            status = pynvml.nvmlDeviceGetP2PStatus(own, handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if status != pynvml.NVML_P2P_STATUS_OK:
                return f"there is no NVLink between ranks {rank} and {other}"
    except pynvml.NVMLError as error:
        return f"rank {rank} cannot read its NVLink state ({error}); transport='peer' skips this"
    return None


def refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise EPError(
            f"{what} waits for the host, so it cannot be captured in a CUDA graph; set "
            "max_tokens_per_rank and max_recv_rows, and warm up with the same calls first"
        )
