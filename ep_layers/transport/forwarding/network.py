"""The network hop on GPUs: messages between the ranks of one rail.

Nothing here has a deadline: watch.py has that.
"""

import abc
import concurrent.futures
import ctypes
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.transport.all_to_all.backends import Backends
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware.topology import Unsupported
from ep_layers.transport.peer.inflight import current_stream

_RELAY_SMS = 8
_ABORT_SECONDS = 0.5  # for an abort to take hold, where it cannot end before a held kernel does
_UINT8 = 1  # an ncclDataType_t


class Part(NamedTuple):
    """What each row of a message has of one kind. Sources and targets go hop by hop."""

    source: Tensor
    target: int  # an address, which the caller keeps valid until it has waited
    row_bytes: int
    moves_own: bool = True  # False: the own hop's rows keep their places, and nothing is moved


class Network(abc.ABC):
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
        self.num_bytes += (sum(sends) - sends[self._own_hop]) * sum(p.row_bytes for p in parts)
        if not beside:
            self._launch(parts, sends, receives, origin.cuda_stream)
            return lambda: None
        kept = list(parts)  # from the allocator
        self._stream.wait_stream(origin)
        self._launch(parts, sends, receives, self._stream.cuda_stream)
        self._unjoined.append(self._stream.record_event())

        def wait() -> None:
            self._unjoined.pop(0).wait(origin)
            kept.clear()

        return wait

    def join(self) -> None:
        """In place of the waits that an exception has left out."""
        while self._unjoined:
            self._unjoined.pop().wait(current_stream(self._device))

    @abc.abstractmethod
    def abort(self) -> None:
        """Afterwards nothing more leaves or arrives, and queued messages end unfinished."""

    @abc.abstractmethod
    def close(self, failing: bool) -> None: ...

    @abc.abstractmethod
    def _launch(
        self, parts: list[Part], sends: list[int], receives: list[int], stream: int
    ) -> None: ...


class NcclNetwork(Network):
    """PyTorch connects the communicator, but the messages go through NCCL's own calls.

    Those take addresses, put rows and routes in one kernel, and stay clear of PyTorch's watchdog,
    which would end the process when a peer aborts.
    """

    def __init__(
        self, rendezvous: Rendezvous, device: torch.device, rails: RailMap, timeout: float
    ) -> None:
        super().__init__(device, rails)
        self._library = _load_nccl(rendezvous, timeout)
        self._backends = Backends(rendezvous, timeout)
        try:
            self._backends.connect_nccl(device, rails.relays, _RELAY_SMS)
        except BaseException:
            self._backends.close(failing=True)
            raise
        self._communicator = self._backends.nccl_address

    def abort(self) -> None:
        self._communicator = 0  # which NCCL refuses
        concurrent.futures.wait([self._backends.abort_nccl()], _ABORT_SECONDS)

    def close(self, failing: bool) -> None:
        self._communicator = 0
        self._backends.close(failing, self._captured)

    def _launch(
        self, parts: list[Part], sends: list[int], receives: list[int], stream: int
    ) -> None:
        nccl, own, communicator = self._library, self._own_hop, self._communicator
        status = nccl.ncclGroupStart()
        for part, target, row_bytes, moves_own in parts:
            source = part.data_ptr()
            for hop, (sent, received) in enumerate(zip(sends, receives, strict=True)):
                sent, received = sent * row_bytes, received * row_bytes
                if moves_own or hop != own:
                    if sent:
                        status |= nccl.ncclSend(source, sent, _UINT8, hop, communicator, stream)
                    if received:
                        status |= nccl.ncclRecv(target, received, _UINT8, hop, communicator, stream)
                source, target = source + sent, target + received
        if status | nccl.ncclGroupEnd():
            cause = nccl.ncclGetLastError(None).decode(errors="replace")
            raise RuntimeError(f"NCCL refused a message ({cause}); NCCL_DEBUG=WARN says more")


def _load_nccl(rendezvous: Rendezvous, timeout: float) -> ctypes.CDLL:
    """The very library that PyTorch uses. Raises on all ranks or on none."""
    reason = None
    try:
        library = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD | os.RTLD_NOW)
        pointer, number = ctypes.c_void_p, ctypes.c_int
        for call in library.ncclSend, library.ncclRecv:
            call.argtypes = pointer, ctypes.c_size_t, number, number, pointer, pointer
        library.ncclGetLastError.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        reason = str(error)
    for rank, found in enumerate(rendezvous.exchange(reason, timeout)):
        if found:
            raise Unsupported(
                f"rank {rank} cannot find NCCL's functions ({found}); forwarding needs a PyTorch "
                "that links NCCL as a shared library, as its wheels do"
            )
    return library
