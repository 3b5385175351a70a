"""The collective transport's private communicators: gloo for the host, NCCL for a GPU.

Every operation first exchanges headers over gloo. So NCCL only ever starts a transfer that all
ranks have reached and agree on, and a missing rank is found without NCCL's watchdog.
"""

import ctypes
import json
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ep_layers.errors import EPError
from ep_layers.transport.group import Meeting

_POLL = timedelta(seconds=0.2)
_ROLL_CALL_SECONDS = 10.0
_SHUTDOWN_SECONDS = 5.0
# NCCL's watchdog kills the process, so it must wait for longer than we do.
_WATCHDOG_MARGIN = 60.0


class Communicator:
    def __init__(self, meeting: Meeting, device: torch.device, timeout: float) -> None:
        self._group = group = meeting.group
        self._store = meeting.store
        self._gloo: Any = None
        self._nccl: Any = None
        self.stopped = False
        self.captured = False
        if group.size == 1:
            return
        start = time.monotonic()
        try:
            store = dist.PrefixStore("gloo", meeting.store)
            # All ranks have just met, so this is no wait for a late one.
            patience = timedelta(seconds=max(timeout, _WATCHDOG_MARGIN))
            self._gloo = dist.ProcessGroupGloo(store, group.rank, group.size, patience)
        except RuntimeError as error:
            self._call_roll(start, f"could not connect over gloo ({error})")
        if device.type == "cuda":
            options: Any = dist.ProcessGroupNCCL.Options()
            options.is_high_priority_stream = True
            options._timeout = timedelta(seconds=max(timeout, group.timeout) + _WATCHDOG_MARGIN)
            store = dist.PrefixStore("nccl", meeting.store)
            self._nccl = dist.ProcessGroupNCCL(store, group.rank, group.size, options)

    def all_gather(self, row: torch.Tensor, timeout: float) -> torch.Tensor:
        """[C] on each rank -> [R, C]."""
        ones = [1] * self._group.size
        return self.all_to_all(row.expand(len(ones), -1), ones, ones, timeout)()[:-1]

    def all_to_all(
        self, rows: torch.Tensor, sends: list[int], receives: list[int], timeout: float
    ) -> Callable[[], torch.Tensor]:
        """Start an exchange of rows. Its result has one more row, of zeros, at the end."""
        received = rows.new_empty(sum(receives) + 1, rows.shape[1])
        received[-1].zero_()
        if self._group.size == 1:
            received[:-1] = rows
            return lambda: received
        if self.stopped:
            raise EPError("the collective transport has stopped")
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=timeout)
        # As bytes: a backend need not know the dtype.
        sent = rows.contiguous().view(-1).view(torch.uint8)
        target = received[:-1].view(-1).view(torch.uint8)
        width = rows.shape[1] * rows.element_size()
        splits = [n * width for n in receives], [n * width for n in sends]
        start = time.monotonic()
        work = (self._nccl if rows.is_cuda else self._gloo).alltoall_base(
            target, sent, *splits, options
        )
        if rows.is_cuda:
            self.captured |= torch.cuda.is_current_stream_capturing()
        else:
            self._wait_on_host(work, start, timeout)

        def wait() -> torch.Tensor:
            if received.is_cuda:
                work.wait()  # the stream waits, not the host
                received.record_stream(torch.cuda.current_stream(received.device))
            return received

        return wait

    def synchronize(self, device: torch.device, timeout: float) -> None:
        """Wait for the current stream, which may be stuck behind a rank that died mid-transfer."""
        if self._nccl is None:
            return
        done, start = torch.cuda.current_stream(device).record_event(), time.monotonic()
        while not done.query():
            waited = time.monotonic() - start
            if waited > timeout:
                self._call_roll(start, f"did not finish a transfer within {timeout:g} s")
            time.sleep(min(waited / 100, 0.01))

    def _wait_on_host(self, work: Any, start: float, timeout: float) -> None:
        while not work.is_completed():
            if self.stopped:
                raise EPError("the collective transport has stopped")
            try:
                work.wait(_POLL)
            except RuntimeError:
                continue
        try:
            work.wait()
        except RuntimeError:
            self._call_roll(start, f"left, or did not arrive within {timeout:g} s")

    def _call_roll(self, start: float, reason: str) -> NoReturn:
        """Find who is missing. A failure in gloo closes its sockets, so all who wait come here."""
        group, store = self._group, self._store
        keys = [f"roll/{rank}" for rank in range(group.size)]
        try:
            store.set(keys[group.rank], str(time.monotonic() - start))
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            while True:
                missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
                if len(missing) <= 1 or store.check(["roll"]) or time.monotonic() > deadline:
                    break
                time.sleep(0.02)
            if not missing:  # the late rank has arrived since, and has waited least
                waits = [float(store.get(key)) for key in keys]
                missing = [waits.index(min(waits))]
            missing = json.loads(store.compare_set("roll", "", json.dumps(missing)))
        except dist.DistError:
            missing, reason = group.everyone_else(), "may have died: the group's store is gone"
        group.end(missing, reason)

    def stop(self, failing: bool) -> None:
        self.stopped = True
        if self._nccl is not None and not self.captured:  # NCCL would wait for the graphs
            # Either call can wait for a peer.
            end = threading.Thread(
                target=self._nccl.abort if failing else self._nccl.shutdown, daemon=True
            )
            end.start()
            end.join(_SHUTDOWN_SECONDS)
        # Their destructors wait for operations that may never end, so they must never run.
        for backend in (self._gloo, self._nccl):
            if backend is not None:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
