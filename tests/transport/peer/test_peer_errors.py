"""The kernels' transports when memory runs out, a GPU fails, or groups and threads come and go."""

import concurrent.futures
import contextlib
import gc
import itertools
import math
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_layers as ep
from ep_layers import kernels
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.state import group_of
from ep_layers.transport.nvshmem import symmetric_heap
from ep_layers.transport.peer import channel, inflight, window
from ep_layers.transport.peer.base import MappedTransport
from tests.backends import on, on_ranks
from tests.dispatcher.judging import judge, judge_error, judge_results
from tests.reference import Case, World
from tests.transport.scenarios import fresh_trip, impatient_trip
from tests.trip import (
    EVERY_MODE,
    LOW_LATENCY,
    STATIC,
    Captured,
    Trip,
    caught,
    differing,
    make_dispatcher,
    modes,
)

ODD = 1


def _train(trip):
    """Unlike Trip.run, this takes its shapes from what the calls return."""
    got = trip.call_dispatch(*trip.dispatch_args())
    trip.call_combine(got.tokens * 2, got.plan, got.weights).sum().backward()


@contextlib.contextmanager
def _memory_ends_after(limit):
    """Fails the transport's allocations after so many. Gives a list of those that it failed."""
    count, failed = itertools.count(), []

    def limited(owner, name, needs_memory):
        function = getattr(owner, name)

        def call(*arguments, **keywords):
            if needs_memory(*arguments) and next(count) >= limit:
                failed.append(name)
                raise torch.OutOfMemoryError("CUDA out of memory")
            return function(*arguments, **keywords)

        return mock.patch.object(owner, name, call)

    with (
        limited(inflight.InFlightTensors, "new", lambda _, shape, *dtype: math.prod(shape)),
        limited(inflight, "_copy", torch.Tensor.numel),
        limited(MappedTransport, "_weight_grad", lambda _, plan, grad, *others: grad.numel()),
    ):
        yield failed


@on_ranks(3)
@modes(EVERY_MODE, on="peer")
def test_whichever_allocation_fails_on_one_rank_all_raise_once_and_go_on(env, case):
    trip = Trip(env, case.but(strides="wide_rows"))
    _train(trip)
    places = set()
    for limit in range(40):
        with _memory_ends_after(limit if env.rank == ODD else math.inf) as failed:
            error = caught(lambda: _train(trip), trip.dispatcher.check)
        if not (first := env.gather(failed[:1])[ODD]):
            break
        judge_error(env, error, ep.CapacityExceeded, f"rank {ODD}")
        places.update(first)
    assert (error, places) == (None, {"new", "_copy", "_weight_grad"})
    judge(env, trip.run())


@on_ranks(2, "peer")
def test_a_single_rank_and_a_capture_raise_the_allocators_own_error(env):
    trip = fresh_trip(env, STATIC).run()
    alone = Trip(env, Case(), make_dispatcher(env, Case(), ep_group=None)).run()
    trip.dispatcher.check()
    with _memory_ends_after(3), pytest.raises(torch.OutOfMemoryError):  # between its launches
        alone.dispatch()
    if env.rank == ODD:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            trip.inputs["grad_y"].clone()  # an empty graph draws a warning
            with _memory_ends_after(0), pytest.raises(torch.OutOfMemoryError):
                trip.dispatch()
    judge(env, trip.run())
    World(Case(), 1).compare([alone.run().result()])


@on_ranks(2, "peer")
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_dispatch_alone_tells_all_that_the_allocator_had_no_room_for_its_rows(env, static):
    tokens, limits = 4096, {"max_tokens_per_rank": 4096, "max_recv_rows": 8192}
    x = torch.ones(tokens, 4096, device=env.device)  # and 128 MiB of rows
    ids, weights = torch.tensor([[0, 1]] * tokens, device=env.device), x[:, :2].contiguous()
    options = {"transport": "peer", "timeout": 8, **(limits if static else {})}
    with ep.Dispatcher(2, env.fresh_group(), **options) as dispatcher:
        dispatcher.dispatch(x, ids, weights)
        dispatcher.check()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0 if env.rank == ODD else 1.0)
        try:
            error = caught(lambda: dispatcher.dispatch(x, ids, weights), dispatcher.check)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        got = dispatcher.dispatch(x, ids, weights)
        assert (dispatcher.combine(got.tokens, got.plan) == 2).all()
    assert error.kind is ep.CapacityExceeded and f"rank {ODD}" in error.message


@on_ranks(2)
@modes("dynamic low_latency", on="peer")
def test_a_window_that_cannot_grow_on_one_rank_stays_usable_on_all(env, case):
    trip = fresh_trip(env, case).run()
    native, wide = kernels.extension(), torch.ones(len(trip.got.tokens), 1 << 16, device=env.device)
    full = mock.patch.object(native, "Mapping", side_effect=native.OutOfMemory("cuMemCreate"))
    with full if env.rank == ODD else contextlib.nullcontext():
        error = caught(lambda: trip.call_combine(wide, trip.got.plan))
    judge_error(env, error, ep.CapacityExceeded, f"rank {ODD} has no GPU memory for a window")
    judge(env, trip.run())


class _FailsOnGivingUp:
    """A Launcher whose GPU fails when a kernel tells the other ranks that it has given up."""

    def __init__(self, launcher):
        self._launcher = launcher

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._launcher, name)(*arguments)
            asks_the_gpu = name in ("is_idle", "join", "leave", "wait_for_report")
            if asks_the_gpu and self._launcher.missing_ranks() and not self.has_recovered:
                raise RuntimeError("a transfer: an illegal memory access was encountered")
            return result

        return call

    has_recovered = False


@on_ranks(2)
@modes("dynamic low_latency", on="peer")
def test_a_gpu_that_fails_after_giving_up_does_not_hide_the_missing_rank(env, case):
    trip, error = impatient_trip(env, case, env.fresh_group(), 0.1), None
    if env.rank != ODD:
        own = trip.dispatcher._connection.transport._channel
        own.launcher = launcher = _FailsOnGivingUp(own.launcher)
        try:
            error = caught(trip.dispatch, trip.dispatcher.check)
        finally:
            launcher.has_recovered = True
    env.barrier()
    assert env.rank == ODD or (error.kind, error.ranks) == (ep.PeerTimeout, [ODD])


def _use_and_destroy(env, _, number):
    group, case = env.fresh_group(), (STATIC, LOW_LATENCY)[number % 2]
    trip = Trip(env, case, make_dispatcher(env, case, ep_group=group), backward=False).run()
    dist.destroy_process_group(group)  # with its calls in flight, and not closed
    assert trip.dispatcher.window_bytes == 0


def _time_out(env, group, number):
    trip = impatient_trip(env, (Case(), LOW_LATENCY)[number % 2], group, 0.1)
    if env.rank == ODD:
        env.barrier()
    error = caught(trip.dispatch, trip.dispatcher.check)
    if env.rank != ODD:
        env.barrier()
    assert error.kind is ep.PeerTimeout


def _usage(env):
    env.synchronize()
    env.barrier()
    usage = {
        "gpu": -torch.cuda.mem_get_info()[0],  # of both ranks, where they share a GPU
        "tensors": torch.cuda.memory_allocated(),
        "pinned": torch.cuda.host_memory_stats()["allocated_bytes.current"],
        "retired": len(channel._retired),
    }
    env.barrier()
    return usage


def _repeat(env, step, times):
    native, group, warm_ups = kernels.extension(), env.fresh_group(), 4
    create = native.create_urgent_stream
    with mock.patch.object(native, "create_urgent_stream", wraps=create) as new:
        for number in range(warm_ups + times):
            if number == warm_ups:
                before, launches = _usage(env), kernels.launch_count()
                new.reset_mock()
            step(env, group, number)
            gc.collect()
    assert kernels.launch_count() >= launches + 2 * times
    return {name: now - before[name] for name, now in _usage(env).items()}, new.call_count


@pytest.mark.alone
@on("peer")
@pytest.mark.alone
@pytest.mark.parametrize(
    ("step", "times"), [(_use_and_destroy, 100), (_time_out, 20)], ids=["groups", "timeouts"]
)
def test_gpu_memory_pinned_memory_and_streams_stay_flat(ranks, step, times):
    for growth, num_new_streams in ranks.within(120).run(_repeat, 2, step, times):
        assert growth.pop("gpu") < 16 << 20  # a connection has at least 4 MiB on each rank
        assert all(amount <= 0 for amount in growth.values()), growth
        assert num_new_streams == 0


@on_ranks(2, "cpu peer")
def test_a_thread_that_has_no_context_can_check_and_close_and_makes_none_on_gpu_0(env):
    """Only where each rank has a GPU of its own can a stray context be told from the rank's."""
    cases, group = (STATIC, LOW_LATENCY), env.fresh_group()
    trips = [Trip(env, c, make_dispatcher(env, c, ep_group=group), backward=False) for c in cases]
    had_context, calls = env.uses_kernels and torch._C._cuda_hasPrimaryContext(0), []

    def first_in_a_thread(function):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()

    for trip in trips:
        first_in_a_thread(trip.run().dispatcher.check)
        calls.append(first_in_a_thread(trip.dispatcher.stats)["combine"]["calls"])
    first_in_a_thread(trips[0].dispatcher.close)
    first_in_a_thread(lambda: dist.destroy_process_group(group))
    windows = [trip.dispatcher.window_bytes for trip in trips]
    del trip
    first_in_a_thread(lambda: (trips.clear(), gc.collect()))
    assert (calls, windows) == ([1, 1], [0, 0])
    assert not env.uses_kernels or torch._C._cuda_hasPrimaryContext(0) == had_context


def _close_and_exit(env, case):
    trip = Trip(env, case, make_dispatcher(env, case, timeout=30), backward=False)
    earlier = trip.run().result()
    env.barrier()
    if env.rank == ODD:
        time.sleep(4 * env.uses_kernels)  # longer than closing waits
        return differing(earlier, trip.run().result())
    trip.run().dispatcher.close()
    sys.exit(0)


@on("cpu peer")
def test_a_rank_that_closes_and_exits_first_still_serves_a_late_peer(ranks):
    with ranks.throwaway(2, spawn=ranks.backend == "peer") as own:
        first, late = own.run_to_exit(_close_and_exit, 2, STATIC)
    assert first.exit_code == 0
    assert late.value == []


@on_ranks(2, "peer")
def test_leaving_waits_for_a_replay_on_any_stream(env):
    group, stream = env.fresh_group(), torch.cuda.Stream()
    captured = Captured(env, STATIC, make_dispatcher(env, STATIC, ep_group=group))
    env.barrier()
    time.sleep(1.0 * (env.rank == ODD))
    with torch.cuda.stream(stream):
        captured.graph.replay()
    dist.destroy_process_group(group)
    assert stream.query()
    judge_results(env, [STATIC], [captured.trip.tensors()])


def test_a_socket_that_takes_no_more_connections_fails_the_sender():
    mapping = mock.Mock(export_file_descriptor=lambda: os.open(os.devnull, os.O_RDONLY))
    descriptors = len(os.listdir("/proc/self/fd"))
    with window._Mailslot(1, timeout=0.2) as slot, pytest.raises((BlockingIOError, TimeoutError)):
        slot.send(mapping, 0, [slot.open()] * 10)
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_puts_that_never_end_do_not_hold_up_the_heap():
    heap = symmetric_heap.Heap("", torch.device("cuda", 0), 0, 1 << 20)
    stuck = mock.Mock(quiet=lambda index: time.sleep(3))
    with (
        mock.patch.object(kernels, "nvshmem_extension", return_value=stuck),
        pytest.raises(ep.EPError, match=r"rank 0 cannot finish its earlier puts \(no answer"),
    ):
        heap.allocate(Rendezvous(group_of(None), 1), 4096, 0.1)
    assert not heap.regions
