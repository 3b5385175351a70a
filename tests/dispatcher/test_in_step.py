"""Whatever one rank checks, leaves or runs out of, the ranks stay in step."""

import contextlib
import gc
import itertools
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import ep_layers as ep
from ep_layers.transport import memory
from ep_layers.transport.stats import TransferStats
from tests.backends import TWO_NODES, on, on_ranks
from tests.dispatcher.judging import judge, judge_error
from tests.reference import Case
from tests.trip import LOW_LATENCY, STATIC, STATIC_MODES, Trip, caught, make_dispatcher, modes


def _overflow(env, case, dispatcher):
    """A dispatch whose error only the device finds."""
    Trip(env, case, dispatcher, backward=False).dispatch()


def _tight(env, case, **options):
    return make_dispatcher(env, case, max_recv_rows=1, **options)


@on_ranks(4, TWO_NODES)
@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        ("short_rows", ep.InvalidInput),
        ("overflow", ep.CapacityExceeded),
        ("then_a_bad_id", ep.InvalidInput),
    ],
)
def test_only_one_rank_checks(env, mistake, kind):
    trip = Trip(env, Case()).run().dispatch()
    if mistake != "overflow":
        rows, *rest = trip.combine_args()
        trip.call_combine(rows[:-1] if env.rank == 1 else rows, *rest)
    else:
        _overflow(env, STATIC, _tight(env, STATIC))
    early = caught(trip.dispatcher.check) if env.rank == 0 else None
    x, ids, weights = trip.dispatch_args()
    if mistake == "then_a_bad_id" and env.rank == 1:  # the earlier error still comes first
        ids = torch.full_like(ids, 999)
    late = caught(lambda: trip.call_dispatch(x, ids, weights))
    for error in env.gather(early)[0], late:
        judge_error(env, error, kind, "rows")
    judge(env, trip.run())


def _other_transport(env):
    if env.transport == "collective":
        return {"transport": "forwarding", "ranks_per_node": 2}
    return {"transport": "collective"}


@on_ranks(4, TWO_NODES)
def test_check_covers_every_dispatcher_of_the_group(env):
    group = env.group if env.backend == "nccl" else env.fresh_group()
    trip = Trip(env, Case(), make_dispatcher(env, Case(), ep_group=group))
    # In the last, the window of the peer transport's low-latency mode is freed.
    for fate, other, options in [
        ("kept", STATIC, {}),  # and `trip` has not connected yet
        ("dropped", STATIC, _other_transport(env) if env.backend != "nccl" else {}),
        ("closed", LOW_LATENCY, {}),
    ]:
        tight = _tight(env, other, ep_group=group, **options)
        _overflow(env, other, tight)
        if fate == "closed":
            tight.close()
        elif fate == "dropped":
            del tight
            gc.collect()
        judge_error(env, caught(trip.dispatcher.check), ep.CapacityExceeded, "max_recv_rows is 1")
        trip.run().result()
    tight.check()
    judge(env, trip)


@on_ranks(4)
@modes(STATIC_MODES, on=TWO_NODES)
def test_leaving_a_block_raises_what_is_pending(env, case):
    def block():
        with _tight(env, case) as tight:
            _overflow(env, case, tight)

    judge_error(env, caught(block), ep.CapacityExceeded, "max_recv_rows is 1")
    Trip(env, Case()).run().result()
    with pytest.raises(KeyError) as own, _tight(env, case) as tight:
        _overflow(env, case, tight)
        env.synchronize()
        env.barrier()
        raise KeyError("the user's own")
    assert "max_recv_rows is 1" in own.value.__notes__[0]
    Trip(env, Case()).run().result()
    judge(env, Trip(env, case).run())


def test_leaving_a_block_without_a_group(ranks):
    ranks.run_alone(test_leaving_a_block_raises_what_is_pending, STATIC.but(local_experts=8))


def _leaving_alone(env):
    trip = Trip(env, STATIC, make_dispatcher(env, STATIC, ep_group=env.fresh_group())).run()
    if env.rank == 0:
        with pytest.raises(KeyError), trip.dispatcher:
            trip.dispatcher.start_dispatch(*trip.dispatch_args())
            raise KeyError("the user's own")
    env.barrier()
    if env.rank:
        trip.dispatch()


@on("cpu")
def test_an_exception_does_not_wait_for_the_other_ranks(ranks):
    ranks.within(60).run(_leaving_alone, 2)


@on_ranks(4)
@modes("dynamic static", on="cpu nccl cpu-2x2")
def test_modes_that_share_a_transport(env, case):
    trips = [Trip(env, each).run() for each in (case, LOW_LATENCY)]
    error = caught(trips[env.rank == 1].forward, trips[0].dispatcher.check)
    judge_error(env, error, ep.RankMismatch, "rank 1", "low_latency")
    judge(env, trips[0].run())


class _FailsOnce(TorchDispatchMode):
    """Fails one of the operators that allocate."""

    def __init__(self, turn):
        super().__init__()
        self.left = turn

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        returns = func._schema.returns
        if returns and returns[0].alias_info is None and str(returns[0].type) == "Tensor":
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("a test has taken it")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _short_of_memory(mode):
    """In every transfer, on whichever thread it runs, except for the 512 bytes of its header."""
    transferring, meeting = TransferStats.transferring, TransferStats.meeting

    @contextlib.contextmanager
    def watched(stats, direction):
        with transferring(stats, direction), mode:
            yield

    @contextlib.contextmanager
    def spared(stats, direction):
        with _disable_current_modes(), meeting(stats, direction):
            yield

    with mock.patch.multiple(TransferStats, transferring=watched, meeting=spared):
        yield


@on_ranks(4)
@modes("dynamic static", on="cpu nccl cpu-2x2")
def test_an_allocation_fails_anywhere_in_a_step(env, case):
    trip, stride = Trip(env, case).run(), 37 if env.ranks_per_node else 7
    for turn in itertools.count(0, stride):
        mode = _FailsOnce(turn if env.rank == 1 else -1)
        with _short_of_memory(mode):
            error = caught(trip.run, trip.dispatcher.check)
        if env.gather(mode.left >= 0)[1]:  # a step has fewer allocations
            break
        judge_error(env, error, ep.CapacityExceeded, "rank 1 ran out of memory")
    assert error is None and turn > 5 * stride
    judge(env, trip)


@contextlib.contextmanager
def _address_space(spare_bytes):
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@on_ranks(4, "cpu cpu-2x2")
def test_one_ranks_address_space_is_capped(env):
    def capped(spare_bytes):
        return _address_space(spare_bytes) if env.rank == 1 else contextlib.nullcontext()

    trip = Trip(env, Case()).run()
    x, ids = torch.zeros(16, 2**15), torch.full((16, 32), 2)  # 256 MiB for rank 1
    with capped(64 << 20):
        error = caught(lambda: trip.dispatcher.dispatch(x, ids, ids.float()))
    judge_error(env, error, ep.CapacityExceeded, "rank", "ran out of memory")
    huge = make_dispatcher(env, LOW_LATENCY, max_tokens_per_rank=2 * 10**7, max_recv_rows=None)
    with capped(256 << 20):
        error = caught(Trip(env, LOW_LATENCY, huge).dispatch)
    judge_error(env, error, ep.CapacityExceeded, "rank", "20000000 tokens")
    judge(env, trip.run())


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_sizes_are_held_to_the_cgroups_limit(tmp_path, monkeypatch, line, file):
    for name, text in ("list", line), (file, "1000000\n"), ("job/step/memory.max", "max\n"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "CGROUP_LIST", tmp_path / "list")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    arguments = torch.ones(4, 16), torch.zeros(4, 2, dtype=torch.int64), torch.ones(4, 2)
    for options in {"max_tokens_per_rank": 10**5, "max_recv_rows": 8}, {"expert_alignment": 10**5}:
        with pytest.raises(ep.CapacityExceeded, match="cgroup memory limit is 1000000 bytes"):
            ep.Dispatcher(8, **options).dispatch(*arguments)
    assert len(ep.Dispatcher(8).dispatch(*arguments).tokens) == 8


def test_sizes_are_held_to_the_address_space():
    layer = ep.EPMoELayer(16, 32, 8, 2, mode="low_latency", max_tokens_per_rank=4 * 10**8)
    with _address_space(1 << 20), mock.patch.object(memory, "_cgroup_limits", list):
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        with mock.patch("os.sysconf", return_value=2**30):  # a host with room for it
            error = caught(lambda: layer.dispatcher.dispatch(*torch.ones(3, 1, 16)))
    assert error.kind is ep.CapacityExceeded
    assert f"address space limit (ulimit -v) is {limit} bytes" in error.message


@pytest.mark.parametrize("build", [ep.Dispatcher, lambda count: ep.EPMoELayer(16, 32, count, 2)])
def test_too_many_experts_are_refused_with_the_limit(build):
    with pytest.raises(ep.InvalidInput, match=r"num_experts is 2000000000, .* to 1048576"):
        build(2 * 10**9)
