"""PeerTimeout says who is missing, from which operation, and how far each had got."""

import os
import signal
from unittest import mock

import ep_layers as ep
from ep_layers.transport.all_to_all.communicator import Communicator
from ep_layers.transport.group import timeout_messages
from ep_layers.transport.header import Operation
from tests.backends import ONE_NODE, TWO_NODES, on, on_rows, row
from tests.reference import Case
from tests.tools.commands import wait_until
from tests.transport.scenarios import ABSENT, impatient_trip, is_stopped
from tests.trip import LOW_LATENCY, caught, modes


def _size(ranks):
    return ranks.size if ranks.ranks_per_node else 3


def _assert_named(errors, *phrases):
    for error in errors:
        assert (error.kind, error.ranks) == (ep.PeerTimeout, [ABSENT])
        for phrase in phrases:
            assert phrase in error.message


def _assert_missed_the_combine(ranks, errors):
    # Five operations came before it. Our kernels also number the one that sized the window.
    number = 7 if ranks.backend == "peer" else 6
    where = f"missing from operation {number} (combine), whose timeout is 1 s"
    _assert_named(errors, where, f"rank 1 last took part in operation {number - 1} (dispatch)")


def _stopped(env, case):
    group = env.fresh_group()
    pid = env.gather(os.getpid())[ABSENT]
    witnesses = env.subgroups([[rank for rank in range(env.num_ranks) if rank != ABSENT]])
    trip = impatient_trip(env, case, group, 1)
    if env.rank == ABSENT:
        return os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: is_stopped(pid))
        error = caught(trip.combine, trip.dispatcher.check)
        witnesses.barrier().wait()
        return error
    finally:
        os.kill(pid, signal.SIGCONT)


@modes("dynamic low_latency", on="cpu peer cpu-2x2", low_latency_on="cpu peer cpu-2x2")
def test_a_stopped_process(ranks, case):
    errors = ranks.run(_stopped, _size(ranks), case)
    del errors[ABSENT]
    _assert_missed_the_combine(ranks, errors)
    assert not any("left" in error.message for error in errors)


def _killed(env, case, step):
    trip = impatient_trip(env, case, env.group, 1)
    if env.rank == ABSENT:
        os.kill(os.getpid(), signal.SIGKILL)
    return caught(getattr(trip, step), trip.dispatcher.check)


@on_rows(
    "case step",
    row(ONE_NODE, Case(), "combine", id="combine"),
    row(TWO_NODES, Case(), "run", id="dispatch"),
    row("peer", LOW_LATENCY, "run", id="low_latency-dispatch"),
)
def test_a_killed_process(ranks, case, step):
    with ranks.throwaway(_size(ranks)) as own:
        outcomes = own.run_to_exit(_killed, _size(ranks), case, step)
    assert outcomes.pop(ABSENT).exit_code == -signal.SIGKILL
    errors = [outcome.value for outcome in outcomes]
    _assert_named(errors)
    if step == "combine":
        _assert_missed_the_combine(ranks, errors)
        if ranks.backend != "peer":  # it leaves no trace in GPU memory, but its sockets close
            _assert_named(errors, "has left")


def _closed(env, case):
    trip = impatient_trip(env, case, env.fresh_group(), 1)
    if env.rank == ABSENT:
        for link in list(trip.dispatcher._connection.transport.users):
            link.close()
        return None
    return caught(trip.combine, trip.dispatcher.check)


@modes("dynamic low_latency", on="peer")
def test_a_rank_that_closed_its_dispatchers(ranks, case):
    errors = ranks.run(_closed, 3, case)
    del errors[ABSENT]
    _assert_missed_the_combine(ranks, errors)
    _assert_named(errors, "has left")


def _sends_only_its_header(env, case):
    trip, meet = impatient_trip(env, case, env.fresh_group(), 1), Communicator._meet

    def stall(*arguments):
        meet(*arguments)
        env.barrier()  # until the others have given up
        raise ep.EPError("stalled")

    if env.rank == ABSENT:
        with mock.patch.object(Communicator, "_meet", stall):
            return caught(trip.combine)
    error = caught(trip.combine)
    env.barrier()
    return error


@on("cpu")
def test_a_rank_that_stalls_before_its_rows(ranks):
    errors = ranks.run(_sends_only_its_header, 2, Case())
    _assert_named(errors[:1], "operation 6 (combine)", "rank 1 arrived, but did not send its rows")


def test_the_kernels_traces_tell_the_missing_ranks_apart():
    step = timeout_messages.Step(9, Operation.COMBINE_BACKWARD)
    traces = {
        0: (0, 0, 0, False),
        2: (8, Operation.COMBINE, 8, False),
        3: (8, Operation.COMBINE, 8, True),
        4: (9, Operation.COMBINE_BACKWARD, 8, False),
        5: (9, Operation.COMBINE_BACKWARD, 8, True),
        7: (8, Operation.COMBINE, 8, False),
    }
    states = {
        rank: timeout_messages.state_of(timeout_messages.Trace(*trace), step)
        for rank, trace in traces.items()
    }
    assert timeout_messages.explain(step, 30, states).split("; ") == [
        "went missing from operation 9 (combine backward), whose timeout is 30 s",
        "rank 0 connected, but started no operation",
        "ranks 2, 7 last took part in operation 8 (combine)",
        f"rank 3 last took part in operation 8 (combine) and has {timeout_messages.LEFT}",
        "rank 4 arrived, but did not send its rows",
        "rank 5 arrived too late, or left in the middle",
    ]
