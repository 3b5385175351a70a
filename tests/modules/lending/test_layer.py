"""A layer that lends computes the same function, with every option that it can be combined with."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from ep_layers import kernels
from ep_layers.modules.lending import rule
from ep_layers.modules.lending.loans import PlannedLoan
from ep_layers.transport.stats import TransferStats
from tests.backends import AT_2X2, on_ranks, on_rows, row
from tests.modules.cases import poison, saving
from tests.modules.lending.skewed import TOP_K, Skewed, eager_to_lend, never_waiting
from tests.training import setups

ONE_NODE = "cpu peer"
LEVEL = {"redundant_experts": 3, "max_tokens_per_rank": 40, "max_recv_rows": 40 * TOP_K}
ROUTER = {
    "score": "sigmoid",
    "num_groups": 4,
    "top_groups": 2,
    "expert_bias_rate": 0.01,
    "aux_loss_coeff": 0.7,
    "capacity_factor": 4.0,
    "shared_ffn_hidden_size": 16,
}
BF16 = {"dtype": torch.bfloat16}
CASES = {
    "default": BF16,
    "router": {"options": ROUTER, "given": False},
    "biases": BF16 | {"options": {"activation": "clamped_swiglu", "linear_bias": True}},
    "odd sizes": {"options": {"activation": "geglu", "linear_bias": True}, "hidden": 7, "width": 5},
    "odd halves": {"dtype": torch.float16, "hidden": 9, "width": 3},
    "again": BF16 | {"options": {"activation": "squared_relu", "recompute_dispatch": True}},
    "chunks": BF16 | {"options": {"num_chunks": 2, "expert_alignment": 8}},
    "static": BF16 | {"options": LEVEL},
    "one expert": {"local_experts": 1},
    "many pieces": BF16 | {"hidden": 264, "width": 136, "tokens": (300, 30)},
}


def two_steps(env, case):
    trial, launches = Skewed(env, **case), kernels.launch_count()
    for step in 0, 1:
        poison(env.device)
        first = trial.run(step)
        trial.assert_relieved()
    torch.testing.assert_close(trial.run(1), first, rtol=0, atol=0)
    assert (kernels.launch_count() > launches) == env.uses_kernels


@on_rows(
    "num_ranks case",
    *(row(ONE_NODE, 4, case, id=name) for name, case in CASES.items()),
    row(AT_2X2, 4, CASES["biases"], id="biases"),
    row("cpu-2x2", 4, CASES["chunks"], id="chunks"),
    row("cpu", 3, {"dtype": torch.float64}, id="float64"),
)
def test_outputs_and_gradients_match_the_dense_layer_and_repeat(ranks, num_ranks, case):
    ranks.run(two_steps, num_ranks, case)


@on_ranks(4, ONE_NODE)
def test_under_activation_checkpointing_autocast_and_the_compiler(env):
    trial = Skewed(env)
    saved = saving(["ep_layers.dispatch.default", "ep_layers.combine.default"])
    for options in {"use_reentrant": True}, {}, {"context_fn": saved}:
        trial.run(call=partial(checkpoint, trial.layer, **{"use_reentrant": False} | options))
        trial.assert_relieved()
    trial.run(call=torch.autocast(env.device.type, torch.bfloat16)(trial.layer.forward))
    if env.backend == "cpu":
        trial.run(call=torch.compile(trial.layer, backend="aot_eager", fullgraph=True))
    trial.assert_relieved()


@on_ranks(4, ONE_NODE)
def test_frozen_experts_are_lent_but_send_no_gradient(env):
    trial = Skewed(env, **BF16)
    experts, dispatcher = trial.layer.experts, trial.layer.dispatcher
    up, down = (weight[0].nbytes for weight in experts.parameters())
    moved = []
    for frozen in (), (experts.down_proj,), experts.parameters():
        for weight in frozen:
            weight.requires_grad_(False)
        trial.run()
        moved.append(sum(env.gather(dispatcher.stats()["lending"]["nvlink_bytes"])))
    copies, rest = divmod(moved[0] - moved[1], down)
    assert copies >= 3 and rest == 0
    assert moved[1] - moved[2] == copies * up
    if env.backend == "peer":  # whose count has the counts beside the experts, but no headers
        assert moved[2] == 2 * copies * (up + down) + 4 * 3 * 4 * trial.num_experts


@on_ranks(4, f"{ONE_NODE} {AT_2X2}")
def test_two_layers_in_flight_keep_no_slots(env):
    first = Skewed(env, **BF16)
    second = Skewed(env, {"dispatcher": first.layer.dispatcher}, seed=1, **BF16)
    trials, slots, borrow = [first, second], [], PlannedLoan.borrow
    order, begin = [], TransferStats.begin

    def noted(stats, name):
        order.extend([name] * (not name.endswith(".wait")))
        return begin(stats, name)

    def watched(loan, own):
        order.append("experts")
        borrowed = borrow(loan, own)
        slots.append(weakref.ref(borrowed.up.untyped_storage()))
        return borrowed

    inputs = [trial.device_inputs(step) for step, trial in enumerate(trials)]
    with (
        eager_to_lend(),
        mock.patch.object(PlannedLoan, "borrow", watched),
        mock.patch.object(TransferStats, "begin", noted),
    ):
        started = [t.layer.start(i["x"], i["ids"]) for t, i in zip(trials, inputs, strict=True)]
        running = [run_experts() for run_experts in started]
        outputs = [finish() for finish in running]
        ep.check(first.layer)
        assert [ref() for ref in slots] == [None] * 2
        torch.autograd.backward(outputs, [each["grad"] for each in inputs])
    # No experts wait for weights behind a transfer that they are meant to hide.
    returns = ["experts", "dispatch_backward.start", "repay.start", "repay.start"]
    assert order[:18] == [
        *["plan_loans", "lend", "dispatch.start"] * 2,
        *["experts", "combine.start"] * 2,
        *["lend", "combine_backward.start"] * 2,
        *returns,
    ]
    assert order.count("lend") == 4
    for step, trial in enumerate(trials):
        trial.compare(step, inputs[step], outputs[step])
        trial.assert_relieved()


@on_ranks(4, f"{ONE_NODE} {AT_2X2}")
def test_static_shapes_need_room_only_for_the_mean(env):
    size, alignment = env.ranks_per_node or 4, 4
    mean, padding = 40 * TOP_K * 4 // size, 6 * (alignment - 1)
    options = LEVEL | {"max_recv_rows": mean + padding, "expert_alignment": alignment}
    trial = Skewed(env, options, tokens=(40,), **BF16)
    x, generator = trial.device_inputs()["x"], torch.Generator().manual_seed(env.rank)
    for first, last in (0, 1), (0, 3), (2, 5):
        ids = torch.randint(first, last, (40, TOP_K), generator=generator).to(env.device)
        y = trial.layer(x, ids)
        ep.check(trial.layer)
        assert y.isfinite().all()
        assert trial.rows()[1] == [mean] * size + [0] * (4 - size)
    trial.layer.zero_grad()
    inputs = trial.device_inputs(1)
    trial.layer(x).sum().backward()  # compiles
    trial.layer.zero_grad()
    with never_waiting(env):
        y = trial.layer(inputs["x"], inputs["ids"])
        y.backward(inputs["grad"])
    trial.compare(1, inputs, y)


@pytest.mark.usefixtures("grouped_gemm")
@on_ranks(4, "peer")
def test_a_cuda_graph_plans_anew_in_each_replay(env):
    trial, stream = Skewed(env, LEVEL, **BF16), torch.cuda.Stream()
    inputs = trial.device_inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        trial.run()
        trial.rows()
    trial.layer.zero_grad()
    gc.collect()  # what earlier tests left behind must not be freed during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = trial.layer(inputs["x"], inputs["ids"])
        y.backward(inputs["grad"])
    for step in 1, 2:
        for name, value in trial.device_inputs(step).items():
            inputs[name].detach().copy_(value.detach())
        graph.replay()
        trial.compare(step, inputs, y)
        trial.assert_relieved()


@on_ranks(4, ONE_NODE)
def test_only_a_skew_that_pays_moves_anything_and_never_in_low_latency_mode(env):
    count = 4 * rule.MIN_ROWS[env.device.type]
    trial = Skewed(env, tokens=(count,), **BF16)
    layer, inputs = trial.layer, trial.device_inputs()
    even = torch.randint(trial.num_experts, (count, TOP_K), device=env.device)
    with torch.no_grad():
        layer(inputs["x"], even)
        before, after = trial.rows()
        assert before == after
        layer.dispatcher.stats()
        layer(inputs["x"], inputs["ids"])
        before, after = trial.rows()
        assert max(after) < 0.5 * max(before)
        assert sum(layer.dispatcher.stats()["tokens_per_expert"]) == before[env.rank]
        options = {"transport": env.transport, "max_tokens_per_rank": 64}
        decoder = ep.Dispatcher(trial.num_experts, env.group, mode="low_latency", **options)
        with eager_to_lend(), decoder, ep.use_dispatcher(layer, decoder):
            layer(inputs["x"][:64], inputs["ids"][:64])
            assert "lending" not in decoder.stats()
        before, after = trial.rows()
        assert before == after


@on_ranks(4, "cpu")
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ddp_and_fsdp_see_whole_gradients(env, wrapper):
    lending = (("redundant_experts", 2),)
    for case in [
        setups.Case(wrapper, 2, options=lending),
        setups.Case(wrapper, 2, bfloat16=True, options=(*lending, ("num_chunks", 2))),
        setups.Case(wrapper, 2, staged=True, options=lending),
        setups.Case(wrapper, 4, no_sync=True, reentrant=False, staged=True, options=lending),
    ]:
        model = setups.build(env, case)
        with eager_to_lend(1):
            setups.accumulate(env, model, case)
        setups.verify(model, case)
        stats = env.gather(ep.router_stats(model))
        for name in stats[0] if not case.bfloat16 else ():  # there, tokens go to all experts
            routed = sum(each[name]["tokens_per_expert"] for each in stats[: case.ep_size])
            computed = [each[name]["rows_computed"] for each in stats[: case.ep_size]]
            assert computed != routed.view(case.ep_size, -1).sum(1).tolist()
