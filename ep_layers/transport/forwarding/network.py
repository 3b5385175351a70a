"""The network hop on GPUs: messages between the ranks of one rail.

Nothing here has a deadline: watch.py has that.
"""

import abc
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ep_layers import kernels
from ep_layers.transport.all_to_all.backends import Backends
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware import topology
from ep_layers.transport.peer.inflight import current_stream

if TYPE_CHECKING:
    from ep_layers._C import Rail

_RELAY_SMS = 8


class Part(NamedTuple):
    """What each row of a message has of one kind. Sources and targets go hop by hop."""

    source: Tensor
    target: int  # an address, which the caller keeps valid until it has waited
    row_bytes: int
    moves_own: bool = True  # False: the own hop's rows keep their places, and nothing is moved


Span = tuple[int, int, int, bool]  # a Part whose source is an address too


class Network(abc.ABC):
    rail: "Rail | None" = None  # what a halt must abort, beside our kernels
    abort_words: Tensor | None = None  # the relays', where csrc/network/rail.h needs them

    def __init__(self, device: torch.device, rails: RailMap) -> None:
        self.num_bytes = 0  # sent to other nodes, since the caller last cleared this
        self._device, self._own_hop = device, rails.own_hop
        self._captured = False
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._unjoined: list[torch.cuda.Event] = []

    def send(
        self, parts: list[Part], sends: list[int], receives: list[int], beside: bool = False
    ) -> Callable[[], None]:
        """Queue one message each way on every hop, of `sends` and `receives` rows.

        With `beside`, the current stream goes on until the function that this returns is called.
        """
        origin = current_stream(self._device)
        self._captured |= torch.cuda.is_current_stream_capturing()
        spans, num_rows = [], sum(sends) - sends[self._own_hop]
        for source, target, row_bytes, moves_own in parts:
            spans.append((source.data_ptr(), target, row_bytes, moves_own))
            self.num_bytes += num_rows * row_bytes
        if not beside:
            self._launch(spans, sends, receives, origin.cuda_stream)
            return lambda: None
        kept = list(parts)  # from the allocator
        self._stream.wait_stream(origin)
        self._launch(spans, sends, receives, self._stream.cuda_stream)
        self._unjoined.append(self._stream.record_event())

        def wait() -> None:
            self._unjoined.pop(0).wait(origin)
            kept.clear()

        return wait

    def join(self) -> None:
        """In place of the waits that an exception has left out."""
        while self._unjoined:
            self._unjoined.pop().wait(current_stream(self._device))

    def guard(self, mailbox: Tensor) -> None:  # noqa: B027
        """From now on a relay's abort fails this mailbox's kernels, if it could go unseen."""

    def aborted_relays(self) -> list[int]:
        return []

    @abc.abstractmethod
    def close(self, failing: bool) -> None: ...

    @abc.abstractmethod
    def _launch(
        self, spans: list[Span], sends: list[int], receives: list[int], stream: int
    ) -> None: ...


class NcclNetwork(Network):
    rail: "Rail"

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, rails: RailMap, timeout: float
    ) -> None:
        super().__init__(device, rails)
        _load_nccl(rendezvous, timeout)
        self._relays = rails.relays
        if _may_share_memory(rendezvous, device, rails.relays, timeout):
            length = len(rails.relays) + 1
            self.abort_words = torch.zeros(length, dtype=torch.int64, device="cpu", pin_memory=True)
        self._backends = Backends(rendezvous, timeout)
        try:
            self._backends.connect_rail(device, rails.relays, _RELAY_SMS)
        except BaseException:
            self._backends.close(failing=True)
            raise
        self.rail = self._backends.nccl

    def guard(self, mailbox: Tensor) -> None:
        if self.abort_words is not None:
            self.rail.confirm_messages(mailbox.data_ptr(), self.abort_words.data_ptr())

    def aborted_relays(self) -> list[int]:
        if self.abort_words is None or not (words := self.abort_words.tolist())[-1]:
            return []
        return [rank for rank, word in zip(self._relays, words, strict=False) if word]

    def close(self, failing: bool) -> None:
        self._backends.close(failing, self._captured)

    def _launch(
        self, spans: list[Span], sends: list[int], receives: list[int], stream: int
    ) -> None:
        self.rail.send(spans, sends, receives, stream)


def _may_share_memory(
    rendezvous: Rendezvous, device: torch.device, relays: list[int], timeout: float
) -> bool:
    """Whether NCCL may join two of the relays without a network."""
    gpu = topology.describe_gpu(device.index, None)
    host = f"{gpu['machine']} {os.environ.get('NCCL_HOSTID')}"
    places = rendezvous.exchange([host, gpu["domain"] != gpu["machine"] and gpu["domain"]], timeout)
    names = [name for rank in relays for name in places[rank] if name]
    return len(set(names)) < len(names)


def _load_nccl(rendezvous: Rendezvous, timeout: float) -> None:
    """Raises on all ranks or on none."""
    reason = None
    try:
        kernels.extension().load_nccl()
    except RuntimeError as error:
        reason = str(error)
    for rank, found in enumerate(rendezvous.exchange(reason, timeout)):
        if found:
            raise topology.Unsupported(
                f"rank {rank} cannot find NCCL's functions ({found}); forwarding needs a PyTorch "
                "that links NCCL as a shared library, as its wheels do"
            )
