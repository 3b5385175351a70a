"""A thread that runs transfers in order: the CPU's counterpart of a communication stream."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """A one-thread executor that, unlike the standard library's, lets a failing process exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="ep_layers", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Callable[[], T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future.result

    def stop(self) -> None:
        """Finish the jobs submitted so far, and end the thread."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while entry := self._jobs.get():
            job, future = entry
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del entry, job, future  # or their tensors would live until the next job
