"""What ends a call that is stuck on the GPU. Here the test writes what the kernels would."""

from unittest import mock

import pytest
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
    """A Watch whose GPU has ended a dispatch, and its Watchdog."""
    rendezvous, watchdog = Rendezvous(group_of(env.fresh_group()), 1), mock.Mock()
    rendezvous.exchange(None, 60)
    watchdog.last_look.return_value = None
    memory = torch.zeros(8 + env.num_ranks * watch.OPENING_WORDS, dtype=torch.int64)
    own = watch.Watch(rendezvous, memory, mock.Mock(aborted_relays=list), watchdog)
    own.board[[watch.BEGAN, watch.OPENED, watch.ENDED]] = 1
    own.board[watch.OPERATIONS :] = Operation.COMBINE, Operation.DISPATCH
    own.count_call(timeout)
    return own, watchdog


def _error_of_stuck_call(own, watchdog, words, has_gil):
    if has_gil:
        own.board[words] = 2
        wait_until(lambda: watchdog.halt.called)
    else:  # the Watchdog has halted that call, and later ones have run since
        seen = own.board.copy()
        seen[words] = 2
        own.board[[watch.BEGAN, watch.ENDED, watch.OPERATIONS]] = 4, 4, Operation.DISPATCH
        watchdog.last_look.return_value = seen.tolist(), own.timeout
    return caught(own.raise_if_halted)


@pytest.mark.parametrize("has_gil", [True, False])
@on_ranks(2, "cpu")
def test_a_held_call_is_a_mismatch(env, has_gil):
    own, watchdog = _in_second_call(env, 60)
    for rank, opening in enumerate(own.openings):
        header = Header(Operation.COMBINE, hidden=16 << rank).pack()
        opening[: watch.HEADER_WORDS] = memoryview(header).cast("q")
    error = _error_of_stuck_call(own, watchdog, [watch.BEGAN, watch.HELD], has_gil)
    own.stop(failing=True)
    judge_error(env, error, ep.RankMismatch, "hidden size 32", "hidden size 16")


@pytest.mark.parametrize("has_gil", [True, False])
@on_ranks(3, "cpu")
def test_a_stalled_opening_names_the_rank_that_has_not_begun_it(env, has_gil):
    own, watchdog = _in_second_call(env, 0.3)
    if env.rank != 1:
        error = _error_of_stuck_call(own, watchdog, [watch.BEGAN], has_gil)
        assert (error.kind, error.ranks) == (ep.PeerTimeout, [1])
        assert "operation 2 (combine)" in error.message
        assert "last took part in operation 1 (dispatch)" in error.message
    env.barrier()
    assert own.is_ending() == (env.rank != 1)
    own.stop(failing=False)


@on_ranks(1, "cpu")
def test_a_failing_stop_halts_the_kernels_even_while_the_worker_is_busy(env):
    own, watchdog = _in_second_call(env, 60)
    own._worker = mock.Mock()
    own.stop(failing=True)
    watchdog.halt.assert_called_once()
