"""This process's part of NVSHMEM's heap. It is taken once, at a fixed size, and never given back.

NVSHMEM has one world per process, and its set-up, allocation and finalisation all wait for every
member without a deadline. So after the start, the ranks share the memory out among themselves.
"""

import functools
import os
import secrets
from collections.abc import Callable, Iterable
from typing import TypedDict, TypeVar

import torch

from ep_layers import kernels
from ep_layers.errors import CapacityExceeded, EPError, InvalidInput
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.worker import Worker
from ep_layers.transport.header import find_mismatch

T = TypeVar("T")

SWITCH = "EP_LAYERS_EXPERIMENTAL_NVSHMEM"
SIZE = f"{SWITCH}_MIB"
_DEFAULT_MIB = "256"
_ALIGNMENT = 4096
_START_SECONDS = 120.0  # at least: starting takes far longer than a transfer


class Region:
    """Memory at the same place in every heap."""

    def __init__(self, heap: "Heap", offset: int, num_bytes: int) -> None:
        self._heap = heap
        self.span = offset, offset + num_bytes
        self.address = heap.address + offset
        self.kept: list[torch.Tensor] = []  # for the kernels that use it

    def release(self) -> None:
        self._heap.regions.discard(self)


def first_gap(spans: Iterable[tuple[int, int]], num_bytes: int, limit: int) -> int | None:
    """The lowest offset of `num_bytes` that touch none of `spans` and end by `limit`."""
    offset = 0
    for begin, end in sorted(spans):
        if begin - offset >= num_bytes:
            break
        offset = max(offset, end)
    return offset if offset + num_bytes <= limit else None


class Heap:
    def __init__(self, name: str, device: torch.device, address: int, num_bytes: int) -> None:
        self.name = name  # the same in all the processes that share it
        self.device, self.address, self.num_bytes = device, address, num_bytes
        self.regions: set[Region] = set()

    def allocate(self, rendezvous: Rendezvous, num_bytes: int, timeout: float) -> Region:
        """On all ranks together."""
        num_bytes += -num_bytes % _ALIGNMENT
        mine = [region.span for region in self.regions]
        taken = {
            (begin, end) for spans in rendezvous.exchange(mine, timeout) for begin, end in spans
        }
        offset = first_gap(taken, num_bytes, self.num_bytes)
        if offset is None:
            enough = max((end for _, end in taken), default=0) + num_bytes
            raise CapacityExceeded(
                f"this group needs {num_bytes} bytes of NVSHMEM memory on each rank, "
                f"which do not fit in the {self.num_bytes} bytes set aside; destroy other groups, "
                f"or start the job with {SIZE}={-(-enough >> 20)} or more"
            )
        # A closed connection's last puts may still be on their way to this memory.
        quiet = functools.partial(kernels.nvshmem_extension().quiet, self.device.index)
        _together(rendezvous, timeout, "finish its earlier puts", quiet)
        region = Region(self, offset, num_bytes)
        self.regions.add(region)
        return region


class _HeapOffer(TypedDict):
    unsupported_reason: str | None
    world: tuple[int, int] | None  # this process's number in NVSHMEM and their count, once started
    heap: str | None
    new_name: str
    mib: str


_heap: Heap | None = None
_failure: str | None = None  # NVSHMEM cannot be started twice


def join(rendezvous: Rendezvous, device: torch.device, timeout: float) -> tuple[Heap, list[int]]:
    """The heap, set up at the first call, and each rank's number in NVSHMEM."""
    global _heap, _failure
    reason = _failure or kernels.load_nvshmem(device)
    if _heap is not None and _heap.device != device:
        reason = f"NVSHMEM was set up on {_heap.device}, and x is on {device}"
    offer: _HeapOffer = {
        "unsupported_reason": reason,
        "world": None if reason else kernels.nvshmem_extension().world(),
        "heap": _heap.name if _heap else None,
        "new_name": secrets.token_hex(8),
        "mib": os.environ.get(SIZE) or _DEFAULT_MIB,
    }
    offers = rendezvous.exchange(offer, timeout)
    pes = numbers_in_world(offers)
    if _heap is None:
        num_bytes = heap_bytes([offer["mib"] for offer in offers])
        _failure = "an earlier attempt to start NVSHMEM failed; restart the job"
        address = _start(rendezvous, device, num_bytes, offer["world"] is None, timeout)
        _heap, _failure = Heap(offers[0]["new_name"], device, address, num_bytes), None
    return _heap, pes


def numbers_in_world(offers: list[_HeapOffer]) -> list[int]:
    """Each rank's number in NVSHMEM. Raises unless the group is, or can become, all its world."""
    size, fix = len(offers), f"or unset {SWITCH} to use NCCL"
    for rank, offer in enumerate(offers):
        if reason := offer["unsupported_reason"]:
            raise InvalidInput(f"{SWITCH} is set, but on rank {rank}, {reason}; {fix}")
    worlds = {rank: offer["world"] for rank, offer in enumerate(offers) if offer["world"]}
    if not worlds:
        return list(range(size))
    same_heap = len({offer["heap"] for offer in offers}) == 1
    if same_heap and sorted(map(tuple, worlds.values())) == [(pe, size) for pe in range(size)]:
        return [pe for pe, _ in worlds.values()]
    rank = min(worlds)
    user = "an earlier group" if offers[rank]["heap"] else "PyTorch or another library"
    raise InvalidInput(
        f"NVSHMEM has one world per process, and on rank {rank} {user} has started it with "
        f"{worlds[rank][1]} members, which are not the {size} ranks of this group; use a group of "
        f"those members, {fix}"
    )


def heap_bytes(settings: list[str]) -> int:
    if error := find_mismatch(settings, lambda mib: f"has {SIZE}={mib!r}", "set it alike on all"):
        raise error
    mib = settings[0]
    if not (mib.isdecimal() and len(mib) < 8 and int(mib) > 0):
        raise InvalidInput(f"{SIZE} is {mib!r}; give a number of MiB from 1 to 9999999")
    return int(mib) << 20


def _start(
    rendezvous: Rendezvous, device: torch.device, num_bytes: int, is_first: bool, timeout: float
) -> int:
    """Start NVSHMEM if we are its first user, join it, and return the address of our memory."""
    native, group = kernels.nvshmem_extension(), rendezvous.group
    together = functools.partial(_together, rendezvous, max(timeout, _START_SECONDS))
    if is_first:
        ids = together(
            "open NVSHMEM's bootstrap socket",
            lambda: "" if group.rank else native.unique_id().hex(),
        )
        arguments = device.index, bytes.fromhex(ids[0]), group.rank, group.size
        together("start NVSHMEM", lambda: native.start(*arguments))
    torch.cuda.empty_cache()  # NVSHMEM allocates past PyTorch, and cannot try twice
    what = f"take {num_bytes} bytes of NVSHMEM's heap, as {SIZE} says"
    return together(what, lambda: native.join(device.index, num_bytes))[group.rank]


def _together(rendezvous: Rendezvous, seconds: float, what: str, step: Callable[[], T]) -> list[T]:
    """Each rank's result of a step that may hang. If it fails on any, all raise."""
    outcome: dict[str, object]
    worker = Worker()
    result = worker.start(step)
    worker.stop(0)
    try:
        outcome = {"value": result.result(seconds)}
    except TimeoutError:
        outcome = {"error": f"no answer in {seconds:g} s"}
    except RuntimeError as error:
        outcome = {"error": str(error)}
    outcomes = rendezvous.exchange(outcome, 2 * seconds)
    # The others hang when one rank fails, so that one is named first.
    errors = {rank: each["error"] for rank, each in enumerate(outcomes) if "error" in each}
    if errors:
        rank = min(errors, key=lambda rank: errors[rank].startswith("no answer"))
        raise EPError(
            f"rank {rank} cannot {what} ({errors[rank]}); look at its stderr, where "
            f"NVSHMEM_DEBUG=INFO says more, or unset {SWITCH} to use NCCL"
        )
    return [each["value"] for each in outcomes]
