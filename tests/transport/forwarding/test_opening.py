"""On GPUs, ranks agree on a forwarded call on the device, and its messages are queued ahead."""

import ctypes
import gc
import time
from unittest import mock

import pytest

import ep_layers as ep
from ep_layers.transport.forwarding import chunks, network
from ep_layers.transport.forwarding.network import Network
from ep_layers.transport.forwarding.opening import Openings
from tests.backends import on_ranks
from tests.dispatcher.judging import judge, judge_error, judge_results
from tests.dispatcher.mistakes import BAD_COMBINES, BAD_DISPATCHES, CULPRIT, arguments, fail_quietly
from tests.reference import Case
from tests.transport.scenarios import ABSENT, fresh_trip, impatient_trip
from tests.trip import LOW_LATENCY, STATIC, Captured, Trip, caught, make_dispatcher, modes

ON_GPUS = "nccl-2x2"


def _calls_of(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _synchronize(holds_gil):
    """A CUDA graph's destructor, for one, waits for the GPU with the GIL held."""
    assert (ctypes.PyDLL if holds_gil else ctypes.CDLL)("libcuda.so.1").cuCtxSynchronize() == 0


@on_ranks(4)
@modes("dynamic static", on=ON_GPUS)
def test_a_call_is_one_opening_and_its_chunks_and_only_a_dynamic_dispatch_waits(env, case):
    trip = fresh_trip(env, case).run()
    with _calls_of(Network, "send") as send, _calls_of(Openings, "_wait") as waits:
        trip.forward()
    assert send.call_count == 2 * (1 + len(trip.got.plan.tables.chunks))
    assert waits.call_count == (not case.static)
    judge(env, trip.backward())
    # More experts than the opening has room for.
    wide = case.but(local_experts=40)
    other = Trip(env, wide, make_dispatcher(env, wide, ep_group=trip.dispatcher.group)).run()
    with _calls_of(Openings, "share") as share:
        other.run()
    assert share.call_count == 1
    if case.static:
        x, ids, weights = other.dispatch_args()
        error = fail_quietly(other, (x, ids.float() if env.rank == CULPRIT else ids, weights))
        judge_error(env, error, ep.InvalidInput, "topk_idx")
    judge(env, other.run())


@on_ranks(4)
@modes("dynamic static", on=ON_GPUS)
def test_a_rank_in_error_answers_the_messages_that_the_others_have_queued(env, case):
    with mock.patch.object(chunks, "wanted_chunks", return_value=4):
        trip = Trip(env, case).run()
        transport = trip.dispatcher._connection.transport
        for name in ("too_many_tokens", "hidden", "float_ids") if case.static else ():
            spoil, kind, words = BAD_DISPATCHES[name]
            error = fail_quietly(trip, arguments(env, spoil, trip.dispatch_args()))
            judge_error(env, error, kind, *words)
        for spoil, kind, words in BAD_COMBINES.values():
            y = trip.dispatch().call_combine(*arguments(env, spoil, trip.combine_args()))
            judge_error(env, caught(trip.dispatcher.check), kind, *words)
            assert y.isnan().all()
        judge(env, trip.run())
    assert trip.dispatcher._connection.transport is transport


@on_ranks(4, ON_GPUS)
def test_each_rank_cuts_its_own_tokens(env):
    case = Case(tokens=(70, 3, 0, 33), top_k=(2, 3), routing="holes", hidden=64)
    with mock.patch.object(chunks, "wanted_chunks", return_value=35):  # more than one report has
        trip = Trip(env, case).run()
    assert len(trip.got.plan.tables.chunks) == 35
    judge(env, trip)


@on_ranks(4, ON_GPUS)
def test_eager_ranks_work_with_ranks_that_replay(env):
    group = env.fresh_group()
    for case in STATIC, LOW_LATENCY.but(hooks=True, quantization="fp8_block128"):
        captured = Captured(env, case, make_dispatcher(env, case, ep_group=group))
        dispatcher, cases = captured.trip.dispatcher, [case.but(seed=seed) for seed in range(4)]
        Trip(env, Case(tokens=2048), make_dispatcher(env, Case(), ep_group=group)).run()  # it grows
        results = [
            captured.replay(each)
            if env.rank in replaying
            else Trip(env, each, dispatcher).run().result()
            for each, replaying in zip(cases, [(0,), (0, 1), (1, 2, 3), ()], strict=True)
        ]
        judge_results(env, cases, results)
        # And one with a bad argument.
        eager = Trip(env, case, dispatcher)
        if env.rank == CULPRIT:
            eager.inputs["ids"] = eager.inputs["ids"].float()
            eager.forward().y.sum().backward()
        else:
            captured.graph.replay()
        judge_error(env, caught(dispatcher.check), ep.InvalidInput, "topk_idx")
        assert (eager if env.rank == CULPRIT else captured.trip).y.isnan().all()
        judge_results(env, [case], [captured.replay(case)])


@pytest.mark.parametrize("holds_gil", [False, True])
@on_ranks(4, ON_GPUS)
def test_queued_messages_of_different_sizes_never_run(env, holds_gil):
    narrow = fresh_trip(env, STATIC).run()
    wide = Trip(env, STATIC.but(hidden=4096), narrow.dispatcher).run()
    own = wide if env.rank == CULPRIT else narrow
    gc.collect()  # or an earlier test's graph could make the dispatch itself wait, and raise
    own.dispatch()
    _synchronize(holds_gil)  # so only the library's own threads can end the wait
    judge_error(env, caught(own.dispatcher.check), ep.RankMismatch, "rank 2", "4096", "256")
    assert own.got.tokens.isnan().all()
    judge(env, narrow.run())


@pytest.mark.parametrize("holds_gil", [False, True])
@on_ranks(4, ON_GPUS)
def test_a_missing_rank_ends_the_wait_of_a_host_that_is_blocked_elsewhere(env, holds_gil):
    trip = impatient_trip(env, STATIC, env.fresh_group(), 1)
    if env.rank != ABSENT:
        start = time.monotonic()
        y = trip.combine().y
        _synchronize(holds_gil)
        assert y.isnan().all()
        error = caught(trip.dispatcher.check)
        assert (error.kind, error.ranks) == (ep.PeerTimeout, [ABSENT])
        assert "operation 6 (combine)" in error.message
        assert "rank 1 last took part in operation 5 (dispatch)" in error.message
        assert time.monotonic() - start < 15
    env.barrier()


@on_ranks(4, ON_GPUS)
def test_where_relays_share_memory_a_message_from_one_that_has_aborted_is_not_used(env):
    with mock.patch.object(network, "_may_share_memory", return_value=True):
        captured = Captured(env, STATIC, make_dispatcher(env, STATIC, ep_group=env.fresh_group()))
    judge_results(env, [STATIC], [captured.replay(STATIC)])
    trip = Trip(env, STATIC, captured.trip.dispatcher).run()
    judge(env, trip)
    transport, send = trip.dispatch().dispatcher._connection.transport, Network.send
    left = 1 + len(trip.got.plan.tables.chunks)

    def abort_before_the_last(*args):
        nonlocal left
        if (left := left - 1) == 0 and env.rank == 2:
            env.synchronize()
            transport._watch._mailbox[0] = 1  # NCCL goes on, as it would through shared memory
        return send(*args)

    with mock.patch.object(Network, "send", abort_before_the_last):
        y = trip.combine().y
    assert y.isnan().all() == (env.rank in (0, 2))
    env.barrier()
    if env.rank == 0:
        error = caught(trip.dispatcher.check)
        assert (error.kind, error.ranks) == (ep.PeerTimeout, [2])
    transport._watch.abort()
