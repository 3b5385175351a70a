"""Connects and frees a transport's gloo and NCCL backends, with a deadline on both.

Either library may block for good on a silent store or a dead peer. So they run on a thread, with a
store in this process's memory, whose keys the ranks pass on in the exchanges of a Rendezvous.
"""

import concurrent.futures
import contextlib
import ctypes
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.transport.all_to_all import address
from ep_layers.transport.group import shutdown
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.worker import Worker

# The least time to connect. All ranks answer meanwhile, so this is no wait for a late one.
_GLOO_SECONDS, _NCCL_SECONDS = 20.0, 120.0
_ROUND_SECONDS = 0.25
_SHUTDOWN_SECONDS, _ABORT_SECONDS = 5.0, 2.5
# NCCL's watchdog kills the process, so it must wait for longer than we do.
_WATCHDOG_MARGIN = 60.0


class Backends:
    def __init__(self, rendezvous: Rendezvous, timeout: float) -> None:
        self.gloo: Any = None
        self.nccl: Any = None  # PyTorch's backend, or the extension's Rail
        self._rendezvous, self._timeout = rendezvous, timeout
        self._worker = Worker()
        self._num_devices = 0

    def connect_gloo(self) -> None:
        group, seconds = self._rendezvous.group, max(self._timeout, _GLOO_SECONDS)
        places = address.choose(self._rendezvous, self._timeout)
        self._num_devices = len(places)

        def connect(store: dist.Store) -> None:
            self.gloo = internals.new_gloo(store, group.rank, group.size, places, seconds)

        own = ",".join(name for place in places for name in place.values())
        fix = (
            f"Rank {group.rank} listens on {own}; set GLOO_SOCKET_IFNAME on each host to an "
            "interface that the others can reach"
        )
        self._connect("gloo", connect, list(range(group.size)), seconds, fix)

    def connect_nccl(self, device: torch.device) -> None:
        group = self._rendezvous.group
        settings: Any = dist.ProcessGroupNCCL.Options()
        settings.is_high_priority_stream = True
        internals.set_timeout(settings, max(self._timeout, group.timeout) + _WATCHDOG_MARGIN)
        settings.config.blocking = 1  # a call returns only when its kernel has been launched

        def connect(store: dist.Store, sent: torch.Tensor, received: torch.Tensor) -> None:
            self.nccl = dist.ProcessGroupNCCL(store, group.rank, group.size, settings)
            ones = [1] * group.size
            self.nccl.alltoall_base(received, sent, ones, ones, dist.AllToAllOptions()).wait()

        self._connect_gpus(device, list(range(group.size)), connect)

    def connect_rail(self, device: torch.device, members: list[int], max_sms: int) -> None:
        native, own_hop = kernels.extension(), members.index(self._rendezvous.group.rank)

        def connect(store: Any, sent: torch.Tensor, received: torch.Tensor) -> None:
            if own_hop == 0:
                store.set("id", native.new_rail_id())
            self.nccl = native.Rail(device.index, store.get("id"), own_hop, len(members), max_sms)
            parts, ones = [(sent.data_ptr(), received.data_ptr(), 1, True)], [1] * len(members)
            self.nccl.send(parts, ones, ones, internals.raw_stream(device.index))
            torch.cuda.current_stream(device).synchronize()  # only here does it have a deadline

        self._connect_gpus(device, members, connect)

    def close(self, failing: bool, captured: bool = False) -> None:
        """Ends every operation in flight over gloo, and over NCCL if `failing`."""
        self._close_sockets()
        aborts = failing or shutdown.is_hurried()

        def free() -> None:
            self.gloo = None  # the destructors join threads, so they too run here
            if self.nccl is not None:
                if captured:  # NCCL would wait for the graphs, so its destructor must never run
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.nccl))
                elif aborts:
                    self.nccl.abort()
                else:
                    self.nccl.shutdown()
                self.nccl = None

        freed = self._worker.start(free)
        ends = aborts or shutdown.wait(freed.done, _SHUTDOWN_SECONDS)
        self._worker.stop(_ABORT_SECONDS if ends else 0)

    def _close_sockets(self) -> None:
        """Gloo has no abort, but a receive that times out closes all sockets of its device.

        That still delivers what has been sent, which gloo's destructor would discard.
        """
        if (gloo := self.gloo) is not None:
            for tag in range(self._num_devices):
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    gloo.recv_anysource([nothing], tag).wait(timedelta(milliseconds=1))

    def _connect_gpus(
        self,
        device: torch.device,
        members: list[int],
        connect: Callable[[dist.Store, torch.Tensor, torch.Tensor], None],
    ) -> None:
        """`connect` sends a byte to each member, as NCCL connects two ranks only when it must."""
        stream = torch.cuda.current_stream(device)

        def on_device(store: dist.Store) -> None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
            sent = torch.empty(len(members), dtype=torch.uint8, device=device)
            connect(store, sent, torch.empty_like(sent))

        fix = "NCCL_DEBUG=WARN says more, and NCCL_SOCKET_IFNAME picks its interface"
        self._connect("NCCL", on_device, members, max(self._timeout, _NCCL_SECONDS), fix)

    def _connect(
        self,
        library: str,
        connect: Callable[[dist.Store], None],
        members: list[int],
        seconds: float,
        fix: str,
    ) -> None:
        """Every rank of the group takes part, and gets the keys of its own `members`."""
        store: Any = dist.HashStore()
        store.set_timeout(timedelta(seconds=seconds))

        def attempt() -> str:
            try:
                connect(store)
            except Exception as error:  # as text, since a traceback would keep the sockets open
                return " ".join(str(error).split()) or repr(error)
            return ""

        outcome, start, known = self._worker.start(attempt), time.monotonic(), set[str]()
        while True:
            now = time.monotonic()
            until = now + min(0.01 + (now - start) / 4, _ROUND_SECONDS)
            while not outcome.done() and store.num_keys() == len(known) and now < until:
                concurrent.futures.wait([outcome], 0.002)
                now = time.monotonic()
            error = outcome.result() if outcome.done() else None
            if error is None and now - start > seconds:
                error = f"no connection within {seconds:g} s"
            keys = {key: store.get(key).hex() for key in store.list_keys() if key not in known}
            reports = self._rendezvous.exchange(
                [error, keys], max(self._timeout, 4 * _ROUND_SECONDS)
            )
            if errors := {rank: text for rank, (text, _) in enumerate(reports) if text}:
                reason = f"could not connect over {library} ({errors[min(errors)]}). {fix}"
                self._rendezvous.group.end(list(errors), reason)
            if all(text == "" for text, _ in reports):
                return
            for rank in members:
                for key, value in reports[rank][1].items():
                    store.set(key, bytes.fromhex(value))
                    known.add(key)
