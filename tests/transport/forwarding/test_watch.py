"""What ends a call that is stuck on the GPU. Here the test writes what the kernels would."""

import threading

import torch

import ep_layers as ep
from ep_layers.transport.forwarding import watch
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.state import group_of
from ep_layers.transport.header import Header, Operation
from tests.backends import on_ranks
from tests.dispatcher.judging import judge_error
from tests.tools.commands import wait_until
from tests.trip import caught


def _in_second_call(env, timeout):
    """A Watch whose GPU has ended a dispatch, and an event that its abort sets."""
    rendezvous, aborted = Rendezvous(group_of(env.fresh_group()), 1), threading.Event()
    rendezvous.exchange(None, 60)
    memory = torch.zeros(8 + env.num_ranks * watch.OPENING_WORDS, dtype=torch.int64)

    def abort():
        if not memory[watch.RELEASED]:  # or a held message could run
            aborted.set()

    own = watch.Watch(rendezvous, memory, abort)
    own.board[[watch.BEGAN, watch.OPENED, watch.ENDED]] = 1
    own.board[watch.OPERATIONS :] = Operation.COMBINE, Operation.DISPATCH
    own.count_call(timeout)
    return own, aborted


def _error_once_released(own, aborted):
    wait_until(lambda: own.board[watch.RELEASED])
    assert aborted.is_set()
    return caught(own.raise_if_halted)


@on_ranks(2, "cpu")
def test_a_held_call_is_a_mismatch_and_is_released_after_the_abort(env):
    own, aborted = _in_second_call(env, 60)
    for rank, opening in enumerate(own.openings):
        header = Header(Operation.COMBINE, hidden=16 << rank).pack()
        opening[: watch.HEADER_WORDS] = memoryview(header).cast("q")
    own.board[[watch.BEGAN, watch.HELD]] = 2
    error = _error_once_released(own, aborted)
    own.stop(failing=True)
    judge_error(env, error, ep.RankMismatch, "hidden size 32", "hidden size 16")


@on_ranks(3, "cpu")
def test_a_stalled_opening_names_the_rank_that_has_not_begun_it(env):
    own, aborted = _in_second_call(env, 0.3)
    if env.rank != 1:
        own.board[watch.BEGAN] = 2
        error = _error_once_released(own, aborted)
        assert (error.kind, error.ranks) == (ep.PeerTimeout, [1])
        assert "operation 2 (combine)" in error.message
        assert "last took part in operation 1 (dispatch)" in error.message
    env.barrier()
    assert own.is_halted == (env.rank != 1)
    own.stop(failing=False)
