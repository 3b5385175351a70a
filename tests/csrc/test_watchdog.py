"""The thread that halts forwarded calls. Here the test writes what the kernels would."""

import ctypes
import math
import subprocess
import sys
import time

import numpy as np
import pytest

from ep_layers.transport.forwarding.watch import BEGAN, ENDED, HELD, RELEASED

native = pytest.importorskip("ep_layers._C", reason="it is not built", exc_type=ImportError)


class Watched:
    def __init__(self, timeout, words):
        self.board, self.mailbox = np.zeros(8, np.int64), np.zeros(native.MAILBOX_BYTES, np.uint8)
        self.board[words] = 1
        self.watchdog = native.Watchdog(self.board.ctypes.data)
        self.watchdog.guard_kernels(self.mailbox.ctypes.data)
        self.watchdog.set_timeout(timeout)

    def is_halted(self):
        assert self.board[RELEASED] == self.mailbox[0] == bool(self.watchdog.last_look())
        return bool(self.board[RELEASED])


def test_it_halts_held_and_late_calls_while_another_thread_has_the_gil():
    held, late = Watched(math.inf, [BEGAN, HELD]), Watched(0.1, [BEGAN])
    in_time, idle, stopped = Watched(60, [BEGAN]), Watched(0, [BEGAN, ENDED]), Watched(0, [BEGAN])
    stopped.watchdog.stop()
    ctypes.PyDLL(None).sleep(4)
    assert [each.is_halted() for each in (held, late, in_time, idle, stopped)] == [1, 1, 0, 0, 0]
    words, waited = late.watchdog.last_look()
    assert words == [1, 0, 0, 0, 0, 0, 0, 0]
    assert 0.1 < waited < 5


def test_it_leaves_a_call_to_python_while_it_is_fed():
    held = Watched(0, [BEGAN, HELD])
    for _ in range(26):
        held.watchdog.feed(math.inf)
        time.sleep(0.1)
    assert not held.is_halted()
    held.watchdog.halt()
    assert held.board[RELEASED] == held.mailbox[0] == 1


_AFTER_A_HALT = """
import sys, time
import numpy as np
from ep_layers import _C

board = np.zeros(8, np.int64)
watchdog = _C.Watchdog(board.ctypes.data)
watchdog.feed(0.5)
watchdog.halt()
watchdog.stop()
for call in range(1, 11):
    board[[0, 2]] = call, call - 1
    time.sleep(0.1)
board[2] = call
time.sleep(1)
print("slow and idle", flush=True)
board[0] += 1
time.sleep(20)
"""


def test_it_ends_the_process_only_if_a_replay_is_stuck_after_a_halt():
    ended = subprocess.run([sys.executable, "-c", _AFTER_A_HALT], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "slow and idle\n")
    assert "a CUDA graph with later calls has blocked the GPU" in ended.stderr
