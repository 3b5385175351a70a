"""Every wait ends: at exit after a signal, and when the store's host is frozen."""

import os
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

import ep_layers as ep
from ep_layers.transport.all_to_all import address, communicator
from ep_layers.transport.group import shutdown, store, worker
from tests.backends import TWO_NODES, on, on_ranks
from tests.dispatcher.judging import judge_results
from tests.reference import Case
from tests.tools.commands import is_running, wait_until
from tests.transport.scenarios import is_stopped
from tests.trip import LOW_LATENCY, STATIC, Trip, caught, differing, make_dispatcher

BLOCKED, INTERRUPTED, HEALTHY = 1, 2, 3
SLACK = 6  # seconds, for a crowded machine


def _exit_beside_a_stalled_rank(env):
    """Rank 0 shares a group with each of the others, and takes no further part in two of them."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trips, groups = {}, {}
    for other in BLOCKED, INTERRUPTED, HEALTHY:
        groups[other] = dist.new_group([0, other], backend="gloo")
        if env.rank in (0, other):
            case = LOW_LATENCY if other == INTERRUPTED else STATIC
            dispatcher = make_dispatcher(env, case, ep_group=groups[other], timeout=600)
            trips[other] = Trip(env, case, dispatcher, backward=False).run()
            expected = trips[other].result()
    pids = env.gather(os.getpid())

    if env.rank == 0:
        start = time.monotonic()
        wait_until(lambda: not (is_running(pids[BLOCKED]) or is_running(pids[INTERRUPTED])))
        seconds = time.monotonic() - start - 1
        time.sleep(max(0, 2 - seconds))  # later than a rank that had a signal would wait for
        return seconds, differing(trips[HEALTHY].combine().result(), expected)

    trip = trips[env.rank]
    if env.rank == HEALTHY:
        trip.dispatcher.start_combine(*trip.combine_args())
        sys.exit(0)
    number = signal.SIGTERM if env.rank == BLOCKED else signal.SIGINT
    threading.Timer(1, os.kill, (os.getpid(), number)).start()
    if env.rank == BLOCKED:
        trip.run().dispatcher.check()
    try:
        trip.dispatcher.start_combine(*trip.combine_args())
        time.sleep(60)  # so the signal arrives in the user's own code
    except KeyboardInterrupt:
        dist.destroy_process_group(groups[env.rank])
        sys.exit(130)


@on(TWO_NODES)
def test_a_signal_ends_the_wait_at_exit_but_a_healthy_rank_finishes_its_transfer(ranks):
    with ranks.throwaway(4, spawn=True) as own:
        outcomes = own.run_to_exit(_exit_beside_a_stalled_rank, 4)
    assert [outcome.exit_code for outcome in outcomes] == [None, 143, 130, 0]
    seconds, wrong = outcomes[0].value
    print(f"both ranks were gone {seconds:.1f} s after their signals")
    assert seconds < 5 + SLACK
    assert wrong == []


def test_after_a_signal_all_stuck_transfers_and_threads_share_one_allowance(monkeypatch):
    now, workers = [0.0], [worker.Worker() for _ in range(10)]

    def sleep(seconds):
        now[0] += max(seconds, 0.001)

    monkeypatch.setattr(shutdown, "time", mock.Mock(monotonic=lambda: now[0], sleep=sleep))
    monkeypatch.setattr(shutdown, "is_hurried", lambda: True)
    monkeypatch.setattr(shutdown, "_seconds_spent", 0.0)
    for each in workers:
        each._thread.join = sleep  # as if it never ended
        assert not shutdown.wait(lambda: False)
        each.stop()
    assert now[0] == pytest.approx(2.5, abs=0.1)


@on_ranks(3, "cpu")
@pytest.mark.parametrize("when", ["before", "connecting", "after"])
def test_a_frozen_store_gives_a_timeout_and_serves_again_once_thawed(env, when):
    hosting = env.rank == 0
    if hosting:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port, pid = env.gather((server.port, os.getpid()) if hosting else None)[0]
    client = dist.TCPStore("127.0.0.1", port)
    group = dist.ProcessGroup(client, env.rank, env.num_ranks)

    def trip(**options):
        return Trip(env, Case(), make_dispatcher(env, Case(), ep_group=group, **options))

    def freeze():
        env.barrier()
        if hosting:
            os.kill(pid, signal.SIGSTOP)
        else:
            wait_until(lambda: is_stopped(pid))

    def choose_and_freeze(*arguments, choose=address.choose):
        places = choose(*arguments)
        freeze()
        return places

    impatient, witnesses = trip(timeout=2), env.subgroups([range(1, env.num_ranks)])
    env.barrier()
    if when == "after":
        impatient.run()
    if when != "connecting":
        freeze()
    start = time.monotonic()
    try:
        with (
            mock.patch.object(store, "_SILENCE_SECONDS", 1),
            # Once thawed, the host misses all the others, and would call the roll for long.
            mock.patch.object(communicator, "_ROLL_CALL_SECONDS", 0.5 if hosting else 60),
            mock.patch.object(address, "choose", choose_and_freeze),
        ):
            error = caught(impatient.run)
        seconds = time.monotonic() - start
        if not hosting:
            dist.barrier(witnesses)
    finally:
        os.kill(pid, signal.SIGCONT)
    env.barrier()
    afresh = trip().run().result()
    judge_results(env, [Case()], [afresh])
    if not hosting:
        assert error.kind is ep.PeerTimeout
        assert 0 in error.ranks
        assert "store is gone or silent" in error.message
        assert seconds < 2 + 1 + SLACK
