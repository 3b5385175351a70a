"""How long a rank that leaves a group waits for its last transfers, and for its threads.

A healthy rank finishes them however late its peers are, and one that a signal has told to stop does
not. Both may end in sys.exit(), so the difference is read from Python's wakeup descriptor, which
learns of every handled signal and leaves the program's handlers alone.
"""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable

_ROUTINE = {signal.SIGCHLD, signal.SIGWINCH, signal.SIGPROF, signal.SIGVTALRM}
# In a hurry, all waits share one clock, however many groups there are. These are its readings at
# which the waits for transfers end, and those for threads.
_TRANSFER_SECONDS, _THREAD_SECONDS = 1.0, 2.5

_pipe: tuple[int, int] | None = None
_hurried = False
_seconds_spent = 0.0  # in a hurry


def watch_signals() -> None:
    global _pipe
    if _pipe is None and threading.current_thread() is threading.main_thread():
        _pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if (other := signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)  # an event loop's


def _is_watching() -> bool:
    if _pipe is None or threading.current_thread() is not threading.main_thread():
        return _pipe is not None
    current = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(current, warn_on_full_buffer=current != _pipe[1])
    return current == _pipe[1]


def _forget_in_child() -> None:
    global _pipe
    if _is_watching():
        signal.set_wakeup_fd(-1)
    _pipe = None


os.register_at_fork(after_in_child=_forget_in_child)


def is_hurried() -> bool:
    """Whether this process has handled a signal, or may have."""
    global _hurried
    if _pipe is not None:
        with contextlib.suppress(BlockingIOError):
            _hurried |= bool(set(os.read(_pipe[0], 1 << 16)) - _ROUTINE)
    return _hurried or (callable(signal.getsignal(signal.SIGTERM)) and not _is_watching())


def wait(is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
    """Poll for at most `seconds`, and only briefly after a signal. False: the work is not done."""
    global _hurried, _seconds_spent
    start = last = time.monotonic()
    try:
        while not is_done():
            now = time.monotonic()
            if hurried := is_hurried():
                _seconds_spent += now - last
            if now - start > seconds or (hurried and _seconds_spent >= _TRANSFER_SECONDS):
                return False
            last = now
            time.sleep(min((now - start) / 10, 0.02))
    except BaseException:  # from a signal's handler or a broken GPU; the rest must still be freed
        _hurried = True
        return False
    return True


def join(thread: threading.Thread, seconds: float) -> None:
    """Wait at most `seconds` for a thread, and after a signal only for the time that is left."""
    global _seconds_spent
    if not is_hurried():
        return thread.join(seconds)
    start = time.monotonic()
    thread.join(min(seconds, _THREAD_SECONDS - _seconds_spent))
    _seconds_spent += time.monotonic() - start
