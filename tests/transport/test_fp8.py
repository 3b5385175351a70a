"""FP8 on the link, bit for bit against the reference, and so alike on every transport and mode."""

import copy
import itertools

import pytest
import torch

import ep_layers as ep
from ep_layers import plan_transfers
from tests.backends import ONE_NODE, on, on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_error, judge_results
from tests.dispatcher.mistakes import CULPRIT
from tests.reference import E4M3, Case, World, bit_difference, quantize
from tests.trip import (
    LOW_LATENCY,
    STATIC,
    Captured,
    Trip,
    caught,
    make_dispatcher,
    modes,
    round_trip,
)

EXACT, POW2 = "fp8_block128", "fp8_block128_pow2"
FORMATS = {
    "exact": {"quantization": EXACT},
    "pow2": {"quantization": POW2},
    "exact_kept": {"quantization": EXACT, "dequantize": False},
    "pow2_kept": {"quantization": POW2, "dequantize": False},
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EDGES = Case(tokens=12, values="edges")
# These run in every format; the others in two.
HARD = {
    **{f"edges_{name}": EDGES.but(dtype=dtype, hidden=400) for name, dtype in DTYPES.items()},
    "edges_odd": EDGES.but(hidden=131),
    "not_finite": EDGES.but(values="not_finite", hidden=400),
}
CASES = HARD | {
    "default": Case(),
    **{f"H{hidden}": Case(hidden=hidden, tokens=5) for hidden in (1, 7, 127, 129, 136, 2880)},
    "odd_fp32": Case(hidden=257, dtype=torch.float32, weighted=False),
    "not_finite_odd": EDGES.but(values="not_finite", hidden=259, dtype=torch.float16),
    "not_finite_fp32": EDGES.but(values="not_finite", hidden=384, dtype=torch.float32),
    "padding": Case(alignment=8, routing="holes", hidden=144, spare_rows=21),
    "empty_experts": Case(alignment=128, local_experts=4, routing="five_and_eleven", hidden=32),
    "idle_ranks": Case(tokens=(0, 1, 16, 0)),
    "no_tokens": Case(tokens=0),
    "strided": Case(strides="every_other", routing="repeats"),
    "misaligned": Case(strides="misaligned"),
}
PEER_CASES = {
    "deepseek": Case(tokens=3, hidden=7168, top_k=8, local_experts=16, spare_rows=2),
    "long_ragged": Case(tokens=3, hidden=11000 + 8, dtype=torch.float32, spare_rows=0),
    "long_odd": Case(tokens=3, hidden=7168 + 9, spare_rows=0),
    "K64": Case(top_k=64, tokens=3, routing="one_expert_each", hidden=128),
    "one_sm": Case(num_sms=1, tokens=(200, 9), top_k=4, routing="holes", spare_rows=5),
    **{f"vector_{name}": case.but(tma=False) for name, case in HARD.items()},
}


def _sweep():
    for number, (name, case) in enumerate((CASES | PEER_CASES).items()):
        pair = ["exact", "pow2_kept"] if number % 2 else ["pow2", "exact_kept"]
        formats = FORMATS if name in HARD else pair
        for (turn, form), mode in itertools.product(enumerate(formats), ["normal", "low_latency"]):
            shared = name in CASES and (mode == "normal" or name in ("edges_bf16", "padding"))
            variant = case.but(mode=mode, hooks=(number // 2 + turn) % 2 == 1, **FORMATS[form])
            yield row(ONE_NODE if shared else "peer", variant, id=f"{mode}-{form}-{name}")


@on_rows("case", *_sweep())
def test_matches_the_reference(ranks, case):
    """Gradients are compared too: they are those of the same calls with no quantisation."""
    num_ranks = 2 if ranks.backend == "cpu" else 4
    World(case, num_ranks).compare(ranks.run(round_trip, num_ranks, case))


every_format = pytest.mark.parametrize("form", FORMATS)
two_formats = pytest.mark.parametrize("form", ["exact", "pow2_kept"])


@on("cpu peer")
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize(("num_ranks", "form"), [(1, "exact"), (1, "pow2_kept"), (8, "exact_kept")])
def test_other_group_sizes_with_no_gradients(ranks, num_ranks, form, mode):
    case = EDGES.but(mode=mode, hidden=144, alignment=4, **FORMATS[form])
    results = ranks.run(round_trip, num_ranks, case, backward=False)
    World(case, num_ranks).compare(results, backward=False)


@on("cpu nccl")
def test_float64_rows(ranks):
    case = Case(dtype=torch.float64, quantization=POW2, hidden=130)
    World(case, 4).compare(ranks.run(round_trip, 4, case))


@on_ranks(4)
@modes("dynamic low_latency")
@every_format
def test_a_saved_plan_quantises_as_its_dispatch_did(env, case, form):
    case = case.but(routing="holes", alignment=8, hidden=272, **FORMATS[form])
    trip = Trip(env, case, backward=False).dispatch()
    x = World(case.but(seed=1), env.num_ranks).inputs(env.rank)["x"].to(env.device)
    rows = plan_transfers.redispatch(x, trip.got.plan)()
    trip.dispatcher.check()
    expected = World(case, 4).quantized(env.gather(x))["tokens"][env.rank]
    assert bit_difference(rows.cpu(), expected) is None


@on_ranks(4)
@modes("dynamic static low_latency")
@pytest.mark.parametrize("culprits", [[CULPRIT], range(4)], ids=["one_rank", "all_ranks"])
def test_rows_left_as_fp8_refuse_an_x_that_needs_a_gradient(env, case, culprits):
    trip = Trip(env, case.but(**FORMATS["exact_kept"]))
    x, *routes = trip.dispatch_args()
    x = x.clone().requires_grad_(env.rank in culprits)
    error = caught(lambda: trip.call_dispatch(x, *routes), trip.dispatcher.check)
    with torch.no_grad():  # where no gradient is recorded, none is needed
        trip.call_dispatch(x, *routes)
    judge_error(env, error, ep.InvalidInput, f"rank {culprits[0]}", "dequantize")
    judge(env, trip.run())


def test_with_one_rank_that_is_raised_at_once():
    dispatcher = ep.Dispatcher(2, max_tokens_per_rank=1, mode="low_latency", **FORMATS["pow2_kept"])
    x = torch.ones(1, 4, requires_grad=True)
    with pytest.raises(ep.InvalidInput, match="dequantize"):
        dispatcher.dispatch(x, torch.tensor([[1]]), torch.ones(1, 1))


@on_ranks(4)
@modes("static low_latency_hooks")
@two_formats
def test_a_failed_dispatch_has_zero_counts(env, case, form):
    trip = Trip(env, case.but(**FORMATS[form]))
    x, ids, weights = trip.dispatch_args()
    got = trip.call_dispatch(x, ids + 99 * (env.rank == CULPRIT), weights)
    y = trip.call_combine(trip.inputs["rows"], got.plan)
    error = caught(trip.dispatcher.check)
    assert not got.tokens_per_expert.any()
    assert y.isnan().all()
    judge_error(env, error, ep.InvalidInput, "rank 2")
    judge(env, trip.run())


@on_ranks(4, "peer nccl")
@pytest.mark.parametrize("case", [STATIC, LOW_LATENCY], ids=["static", "low_latency"])
@two_formats
def test_a_graph_replays_with_new_routing(env, case, form):
    cases = [case.but(seed=seed, routing="holes", **FORMATS[form]) for seed in range(3)]
    captured = Captured(env, cases[0], make_dispatcher(env, cases[0]))
    results = [captured.replay(case) for case in cases]
    captured.trip.dispatcher.check()
    judge_results(env, cases, results)


def test_the_options_can_be_read_and_survive_a_copy():
    options = {"mode": "low_latency", "quantization": POW2, "dequantize": False}
    dispatcher = copy.deepcopy(ep.Dispatcher(2, max_tokens_per_rank=1, **options))
    assert {name: getattr(dispatcher, name) for name in options} == options
    plain = ep.Dispatcher(2)
    assert [getattr(plain, name) for name in options] == ["normal", None, True]


@pytest.mark.parametrize("quantization", [EXACT, POW2])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_the_reference_keeps_the_formats_promises(dtype, quantization):
    known = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert torch.equal(known.double(), E4M3)
    x = World(EDGES.but(dtype=dtype, hidden=400), 1).inputs(0)["x"]
    codes, scales, rows = quantize(x, quantization)
    spread = scales.repeat_interleave(128, dim=1)[:, :400]
    assert bit_difference(codes, (x.float() / spread).to(torch.float8_e4m3fn)) is None
    assert rows.isfinite().all() and (scales > 0).all() and not rows[:2].any()
    info, wide = torch.finfo(dtype), x.double()
    floor = spread.double() * 2**-10 + info.smallest_normal * info.eps
    assert ((rows.double() - wide).abs() <= wide.abs() * (2**-4 + info.eps) + floor).all()
    if quantization == POW2:
        assert (scales.frexp().mantissa == 0.5).all()
        assert scales[9:11, 0].tolist() == [1, 2]

    x = World(EDGES.but(dtype=dtype, hidden=400, values="not_finite"), 1).inputs(0)["x"]
    spoilt = torch.stack([~block.isfinite().all(1) for block in x.split(128, dim=1)], dim=1)
    expected = spoilt.repeat_interleave(128, dim=1)[:, :400]
    assert torch.equal(quantize(x, quantization)[2].isnan(), expected)
