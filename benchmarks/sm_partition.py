"""Gives each rank that shares a GPU some SMs of its own, as if they were a whole small GPU.

MPS's thread percentage does not do that: it caps each kernel, but all ranks draw on one pool.
"""

from unittest import mock

import torch
import triton
import triton.language as tl
from cuda.bindings import driver

from ep_layers import kernels
from ep_layers.transport.hardware import topology
from ep_layers.transport.peer import sm_count

IGNORE_SM_COSCHEDULING = 1  # splits in pairs of SMs. Its enum's name differs between CUDA versions.


def checked(result):
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver has answered {status!r}")
    return values[0]


def confine(rank, num_ranks, num_sms, transfer_sms):
    """From now on, the current stream and the transfers' streams belong to a green context."""
    torch.zeros(1, device="cuda")
    device = checked(driver.cuDeviceGet(torch.cuda.current_device()))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(driver.cuDeviceGetDevResource(device, kind))
    parts = checked(
        driver.cuDevSmResourceSplitByCount(num_ranks, whole, IGNORE_SM_COSCHEDULING, num_sms)
    )
    description = checked(driver.cuDevResourceGenerateDesc([parts[rank]], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked(driver.cuGreenCtxCreate(description, device, int(flags)))

    def new_stream(priority):
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(checked(driver.cuGreenCtxStreamCreate(context, int(flags), priority)))

    torch.cuda.set_stream(torch.cuda.ExternalStream(new_stream(0)))
    kernels.extension().create_urgent_stream = lambda _: new_stream(-100)  # the highest there is
    small = _Properties(torch.cuda.get_device_properties(), num_sms)
    mock.patch.object(torch.cuda, "get_device_properties", lambda *_: small).start()
    mock.patch.object(topology, "num_sharing", return_value=1).start()
    mock.patch.object(sm_count, "sms_to_fill", return_value=transfer_sms).start()


class _Properties:
    def __init__(self, real, num_sms):
        self._real, self.multi_processor_count = real, num_sms

    def __getattr__(self, name):
        return getattr(self._real, name)


@triton.jit
def _spin(NANOSECONDS: tl.constexpr):
    now = tl.extra.cuda.globaltimer()
    end = now + NANOSECONDS
    while now < end:
        now = tl.extra.cuda.globaltimer()


def sms_at_work(barrier):
    """How many SMs the current stream gets while all ranks call this.

    It goes by time, because under MPS every green context numbers its SMs from 0.
    """
    num_blocks, blocks_per_sm, block_ms = 1600, 2, 1
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first compiles
        barrier()
        start.record()
        _spin[(num_blocks,)](block_ms * 10**6, num_warps=32)
        end.record()
        end.synchronize()
    return num_blocks * block_ms / (blocks_per_sm * start.elapsed_time(end))
