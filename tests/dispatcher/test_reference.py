"""One body for every transport, against the dense reference."""

import types

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ep_layers as ep
from tests.backends import ONE_NODE, on, on_ranks, on_rows, row
from tests.dispatcher.cases import CASES, FP64
from tests.reference import Case, World, dense_moe
from tests.trip import Trip, make_dispatcher, round_trip

# One or two SMs take many tokens each, so that every stage of a mover's ring is used again.
PEER_CASES = {
    "one_sm": Case(num_sms=1, tokens=300, top_k=4, hidden=128, routing="holes", alignment=16),
    "two_sms_long_rows": Case(num_sms=2, tokens=(24, 2, 3), hidden=7168, dtype=torch.float32),
    "deepseek": Case(tokens=6, hidden=7168, top_k=8, local_experts=32),
}
PEER_CASES |= {
    f"vector_{name}": (CASES | PEER_CASES)[name].but(tma=False)
    for name in (
        *("default", "unweighted", "fp16", "fp32", "long_rows", "K64", "idle_ranks"),
        *("alignment_128", "static_spare", "one_sm"),
    )
}


# Where running every case would only repeat another sweep.
SAMPLE = {"default", "fp64", "K64", "idle_ranks", "alignment_3", "many_tokens", "static_spare"}


def _backends(name, case, num_ranks):
    backends = set() if case.dtype == torch.float64 else {"peer"}
    if name in PEER_CASES:
        return backends
    if name in SAMPLE or num_ranks in (1, 3, 4):
        backends.add("cpu")
    if num_ranks in (1, 4):  # each group size costs NCCL seconds to start
        backends.add("nccl")
    return backends


def in_low_latency_mode(case, num_ranks, hooks):
    case = case.but(mode="low_latency", hooks=hooks)
    worst_rows = num_ranks * max(case.shape(rank)[0] for rank in range(num_ranks)) * case.top_k
    if case.spare_rows is None and num_ranks * worst_rows * case.hidden > 2**19:
        return case.but(spare_rows=3)  # the default N would keep the reference busy
    return case


def _sweep():
    for num_ranks in (1, 2, 3, 4, 8):
        for number, (name, case) in enumerate((CASES | PEER_CASES).items()):
            backends = _backends(name, case, num_ranks)
            yield row(" ".join(sorted(backends)), num_ranks, case, id=f"R{num_ranks}-{name}")
            if name == "K_by_rank" or (num_ranks == 2 and name not in SAMPLE):
                continue
            if name not in SAMPLE or num_ranks not in (1, 4):
                backends = backends & {"peer"}
            # Every case takes both kinds of call, on one group size or another.
            hooks = (number + (num_ranks > 3)) % 2 == 1
            label = f"R{num_ranks}-low_latency{'_hooks' * hooks}-{name}"
            case = in_low_latency_mode(case, num_ranks, hooks)
            yield row(" ".join(sorted(backends)), num_ranks, case, id=label)


@on_rows("num_ranks case", *_sweep())
def test_matches_the_reference(ranks, num_ranks, case):
    World(case, num_ranks).compare(ranks.run(round_trip, num_ranks, case))


both_modes = on_rows("mode", row(ONE_NODE, "normal"), row("peer", "low_latency"))


@on("cpu peer")
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
def test_six_ranks(ranks, mode):
    case = Case(tokens=(16, 3), top_k=16, local_experts=3, hidden=136, mode=mode)
    World(case, 6).compare(ranks.run(round_trip, 6, case))


@both_modes
@pytest.mark.parametrize("name", ["default", "holes_unweighted", "no_tokens", "static_spare"])
def test_with_no_group(ranks, name, mode):
    case = CASES[name].but(mode=mode)
    World(case, 1).compare([ranks.run_alone(round_trip, case)])


@both_modes
@pytest.mark.parametrize("name", ["default", "alignment_128", "static_spare"])
def test_with_no_gradients(ranks, name, mode):
    case = CASES[name].but(mode=mode)
    World(case, 4).compare(ranks.run(round_trip, 4, case, backward=False), backward=False)


@on("cpu peer")
@pytest.mark.parametrize(("mode", "num_experts"), [("normal", 16384), ("low_latency", 4096)])
def test_the_largest_number_of_experts(ranks, mode, num_experts):
    case = Case(top_k=8, tokens=100, hidden=8, routing="repeats", mode=mode)
    case = case.but(local_experts=num_experts // 2)
    World(case, 2).compare(ranks.run(round_trip, 2, case))


RANDOM_CASES = st.builds(
    Case,
    tokens=st.lists(st.integers(0, 70), min_size=1, max_size=4).map(tuple),
    top_k=st.integers(1, 9),
    hidden=st.integers(1, 40) | st.sampled_from([64, 264, 1024]),
    local_experts=st.integers(2, 5),
    routing=st.sampled_from(["distinct", "repeats", "one_expert_each", "holes", "first_two"]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    id_dtype=st.sampled_from([torch.int32, torch.int64]),
    weighted=st.booleans(),
    alignment=st.sampled_from([1, 2, 5, 16]),
    spare_rows=st.none() | st.integers(0, 9),
    strides=st.sampled_from(["contiguous", "every_other", "wide_rows", "transposed", "misaligned"]),
    num_sms=st.none() | st.integers(1, 16),
    tma=st.booleans(),
    hooks=st.booleans(),
    seed=st.integers(0, 10**6),
)


@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
@both_modes
def test_random_cases(ranks, mode, fp8):
    sizes = [1, 4] if ranks.backend == "nccl" else [1, 2, 3, 4]
    kinds = st.sampled_from(["fp8_block128", "fp8_block128_pow2"] if fp8 else [None])

    # No shrinking: a failure may be a hang, and each attempt would then cost a deadline.
    @settings(
        max_examples=15 if fp8 else 40, derandomize=True, deadline=None, phases=[Phase.generate]
    )
    @given(RANDOM_CASES, st.sampled_from(sizes), kinds, st.booleans())
    def check(case, num_ranks, quantization, dequantize):
        case = case.but(quantization=quantization, dequantize=dequantize or not fp8)
        if mode == "low_latency":
            case = in_low_latency_mode(case, num_ranks, case.hooks)
        World(case, num_ranks).compare(ranks.run(round_trip, num_ranks, case))

    check()


@on_ranks(4)
@both_modes
@pytest.mark.parametrize("tma", [True, False], ids=["tma", "vector"])
def test_sums_accumulate_in_fp32(env, tma, mode):
    case = Case(top_k=64, routing="one_expert_each", weighted=False, tma=tma, mode=mode)
    trip = Trip(env, case.but(hidden=32))
    for name in ("rows", "grad_tokens"):  # a token's rows are adjacent: 256, then 63 ones
        trip.inputs[name].detach().fill_(1)[::64] = 256
    result = trip.run().result()
    # In bf16 256 + 1 is 256, and 319 rounds to 320.
    assert result["y"].unique().tolist() == result["x.grad"].unique().tolist() == [320]


def _expert_weights(world):
    generator = torch.Generator().manual_seed(1)
    hidden = world.case.hidden
    return torch.randn(world.num_experts, hidden, hidden, generator=generator) / hidden**0.5


def _moe(dispatcher, x, ids, topk_weights, experts, weighted):
    got = dispatcher.dispatch(x, ids, topk_weights)
    row_numbers = torch.arange(len(got.tokens), device=x.device)
    # As a grouped GEMM would, this multiplies the padding too.
    owners = (row_numbers[:, None] >= got.offsets[:-1]).sum(dim=1)
    rows = torch.tanh((got.tokens[:, :, None] * experts[owners]).sum(dim=1))
    if weighted:
        return dispatcher.combine(rows, got.plan, got.weights)
    return dispatcher.combine(rows * got.weights[:, None], got.plan)


def _train_step(env, case):
    trip = Trip(env, case)
    x, ids, topk_weights = trip.dispatch_args()
    experts = _expert_weights(World(case, env.num_ranks)).chunk(env.num_ranks)[env.rank]
    experts = experts.to(env.device).requires_grad_()
    y = _moe(trip.dispatcher, x, ids, topk_weights, experts, case.weighted)
    y.sum().backward()  # the gradient that reaches combine has strides of zero
    trip.dispatcher.check()
    return y.detach(), x.grad, topk_weights.grad, experts.grad


@pytest.mark.parametrize(
    "name", ["default", "holes_unweighted", "idle_ranks", "one_rank_receives", "static_spare"]
)
@both_modes
def test_a_mixture_of_experts_matches_the_dense_one(ranks, name, mode):
    world = World(CASES[name].but(hidden=32, dtype=torch.float32, mode=mode), 4)
    inputs = [world.inputs(rank) for rank in range(4)]
    x, topk_weights = (
        torch.cat([each[key] for each in inputs]).double().requires_grad_()
        for key in ("x", "topk_weights")
    )
    experts = _expert_weights(world).double().requires_grad_()
    y = dense_moe(x, torch.cat(world.ids), topk_weights, experts)
    y.sum().backward()

    results = [
        torch.cat(parts) for parts in zip(*ranks.run(_train_step, 4, world.case), strict=True)
    ]
    expected = [y, x.grad, topk_weights.grad, experts.grad]
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert not results[-1][world.counts.flatten() == 0].any()


class _Shared(torch.autograd.Function):
    """Makes every rank hold the same function of the same inputs, which keeps gradcheck in step."""

    @staticmethod
    def forward(ctx, tensor, env, sum_forward):
        ctx.env, ctx.sum_forward = env, sum_forward
        return sum(env.gather(tensor)).to(env.device) if sum_forward else tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        total = grad if ctx.sum_forward else sum(ctx.env.gather(grad)).to(grad.device)
        return total, None, None


@on_ranks([1, 2], "cpu")
@pytest.mark.parametrize(
    "changes", [{}, {"weighted": False, "alignment": 2, "spare_rows": 2}], ids=["dynamic", "static"]
)
def test_gradcheck(env, changes):
    case = Case(**FP64, tokens=4, hidden=2, top_k=3, routing="holes", **changes)
    world = World(case, env.num_ranks)
    dispatcher = make_dispatcher(env, case)
    ids = world.ids[env.rank].to(env.device)
    experts = _expert_weights(world).double().chunk(env.num_ranks)[env.rank].to(env.device)
    mine = torch.eye(env.num_ranks, device=env.device)[env.rank, :, None, None]

    def everyones_outputs(*everyones_inputs):
        x, topk_weights = (_Shared.apply(each, env, False)[env.rank] for each in everyones_inputs)
        y = _moe(dispatcher, x, ids, topk_weights, experts, case.weighted)
        return _Shared.apply(mine * y, env, True)

    inputs = [
        torch.stack([world.inputs(rank)[name] for rank in range(env.num_ranks)])
        for name in ("x", "topk_weights")
    ]
    inputs = [each.nan_to_num(1).to(env.device).requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(everyones_outputs, inputs)


@pytest.mark.parametrize(
    "changes", [{}, {"quantization": "fp8_block128", "dequantize": False}], ids=["plain", "fp8"]
)
def test_the_reference_notices_one_wrong_element(changes):
    case = Case(tokens=5, hidden=8, alignment=4, routing="holes", **changes)
    world = World(case, 1)
    env = types.SimpleNamespace(device="cpu")
    trip = Trip(env, case, ep.Dispatcher(world.num_experts, expert_alignment=4, **changes))
    result = trip.run().result()
    world.compare([result])
    for name, tensor in result.items():
        wrong = tensor.clone()
        wrong.view(torch.uint8 if wrong.itemsize == 1 else wrong.dtype).view(-1)[-1] += 1
        with pytest.raises(AssertionError, match=f"rank 0, {name}: 1 of"):
            world.compare([result | {name: wrong}])
