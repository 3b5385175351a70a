"""A thread that runs jobs in order: transfers on the CPU, and calls that may never return."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ep_layers.transport.group import shutdown

T = TypeVar("T")

_NAME = "ep_layers"
_stopping: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def is_current() -> bool:
    """Whether this is some Worker's thread."""
    return threading.current_thread().name == _NAME


def is_stopping() -> bool:
    """Whether this is the thread of a Worker that has been told to stop."""
    return threading.current_thread() in _stopping


def join_stopping(seconds: float) -> None:
    """A thread that comes back from gloo while the interpreter ends would abort the process."""
    deadline = time.monotonic() + seconds
    for thread in list(_stopping):
        thread.join(deadline - time.monotonic())


class Worker:
    """A one-thread executor that, unlike the standard library's, lets a failing process exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future] | None] = (
            queue.SimpleQueue()
        )
        self._num_started = self._num_finished = 0
        self._thread = threading.Thread(target=self._run, name=_NAME, daemon=True)
        self._thread.start()

    def start(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._num_started += 1
        self._jobs.put((job, future))
        return future

    def is_idle(self) -> bool:
        return self._num_finished >= self._num_started

    def stop(self, seconds: float = 1.5) -> None:
        """End the thread after the jobs started so far, and wait at most `seconds` for that."""
        _stopping.add(self._thread)
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            shutdown.join(self._thread, seconds)

    def _run(self) -> None:
        while entry := self._jobs.get():
            job, future = entry
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del entry, job, future  # or their tensors would live until the next job
            self._num_finished += 1
