"""Work runs while transfers are in flight, in both passes, and the host stays out of the way."""

import copy
import gc
import re

import pytest
import torch

import ep_layers as ep
from tests.backends import NO_GROUP, on, on_ranks
from tests.modules.cases import Case, Trial
from tests.modules.traces import kernels_of, transfers_logged


def work(log, name, x):
    log.append(name)
    y = x.clone()
    y.register_hook(lambda _: log.append(name))
    return y


ORDERS = {
    "callbacks": "<out shared f out> experts <back g back> "
    "| <out g out> experts <back f shared back>",
    "stages": "<out f out> experts <back g back> | <out g out> experts <back f back>",
    "chunks": "<out shared f out> <out experts out> <out <back experts back> out> "
    "<back experts back> <back g back> "
    "| <out g out> <out experts out> <back <out experts out> back> "
    "<back experts back> <back f shared back>",
}


@on_ranks(2)
@pytest.mark.parametrize("how", ORDERS)
def test_work_stands_between_a_start_and_its_wait_in_both_passes(env, how):
    shared = {"shared_ffn_hidden_size": 8} if how != "stages" else {}
    layer = ep.EPMoELayer(
        *(16, 8, 2 * env.num_ranks, 2),
        ep_group=env.group,
        transport=env.transport,
        device=env.device,
        num_chunks=3 if how == "chunks" else 1,
        **shared,
    )
    x = torch.randn(5 * env.rank, 16, device=env.device, requires_grad=True)
    layer(x)  # connects
    log = []
    layer.experts.register_forward_hook(lambda _, __, y: work(log, "experts", y))
    if shared:
        layer.shared_expert.register_forward_hook(lambda _, __, y: work(log, "shared", y))
    with transfers_logged(layer.dispatcher, log):
        if how == "stages":
            run_experts = layer.start(x)
            y = work(log, "f", x)
            finish = run_experts()
            y = y + work(log, "g", x)
            y = y + finish()
        else:
            y = layer(
                x, on_dispatch=lambda x: work(log, "f", x), on_combine=lambda x: work(log, "g", x)
            )
        log.append("|")
        y.sum().backward()
    ep.check(layer)
    assert " ".join(log) == ORDERS[how]


@on_ranks(2)
def test_anomaly_mode_finds_nothing(env):
    for static in False, True:
        case = Case(tokens=(16, 1), static=static, autocast=True, alignment=4, routing="given")
        with torch.autograd.set_detect_anomaly(True):
            Trial(env, case, num_chunks=2).run()


@on_ranks(2)
def test_each_gradient_has_its_inputs_dtype(env):
    """bfloat16 tokens with float16 weights go out, and float32 rows come back."""
    torch.manual_seed(env.rank)
    x = torch.randn(9, 16).to(env.device, torch.bfloat16).requires_grad_()
    weights = torch.rand(9, 2).to(env.device, torch.float16).requires_grad_()
    ids = torch.randint(2 * env.num_ranks, (9, 2)).to(env.device)
    dispatcher = ep.Dispatcher(2 * env.num_ranks, env.group, transport=env.transport)
    with dispatcher, torch.autograd.set_detect_anomaly(True):
        hook = dispatcher.start_dispatch(x, ids, weights)
        side = x.double().sin()
        got = hook()
        hook = dispatcher.start_combine(got.tokens.float().square(), got.plan, got.weights)
        side = side + weights.double().prod(1, keepdim=True)
        have = torch.autograd.grad((hook() + side).sum(), [x, weights])
        dispatcher.check()
    a, b = x.double(), weights.double()
    y = a.square() * b.sum(1, keepdim=True) + a.sin() + b.prod(1, keepdim=True)
    want = torch.autograd.grad(y.sum(), [x, weights])
    torch.testing.assert_close(have, want, rtol=0.03, atol=0.03)


def traced(env):
    """The kernels of each pass. A large transfer on one SM outlasts the host's next launches."""
    options = {"device": env.device, "dtype": torch.bfloat16}
    count = 8192
    x = torch.randn(count, 4096, **options, requires_grad=True)
    other = torch.randn(1024, 1024, **options, requires_grad=True)
    weights, ids = torch.rand(count, 8, device=env.device).topk(8)
    limits = {"max_tokens_per_rank": count, "max_recv_rows": 8 * count}
    with ep.Dispatcher(8, transport="peer", num_sms=1, **limits) as dispatcher:
        outputs = []

        def forward():
            hook = dispatcher.start_dispatch(x, ids, weights)
            outputs[:] = other.tanh(), hook().tokens

        def backward():
            torch.autograd.grad(outputs, [x, other], [output.detach() for output in outputs])

        forward()  # a kernel's first use waits for all that run
        backward()
        traces = kernels_of(forward), kernels_of(backward)
        dispatcher.check()
    return traces


@on("peer")
def test_a_trace_shows_work_beside_the_transfer_in_both_passes(ranks):
    with ranks.throwaway(1, mps=False) as own:  # a profiler leaves its hooks on later launches
        [traces] = own.run(traced, 1)
    for kernels, name in zip(traces, ("dispatch", "combine"), strict=True):
        transfers = [k for k in kernels if re.search(rf"\bep::.*\b{name}\b", k[0])]
        others = [k for k in kernels if "tanh" in k[0]]
        assert any(t[1] < o[2] and o[1] < t[2] for t in transfers for o in others), kernels


def training_steps(env, captured):
    """The weights after five steps on two interleaved micro-batches, optimizer included."""
    trial = Trial(env, Case(static=True), num_chunks=2)
    layer = trial.layer
    start = copy.deepcopy([weight.detach() for weight in layer.parameters()])
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01, momentum=0.5)
    inputs = [trial.device_inputs(step) for step in range(2)]

    def step():
        optimizer.zero_grad()
        started = [layer.start(each["x"].detach().requires_grad_()) for each in inputs]
        finishes = [run_experts() for run_experts in started]
        torch.autograd.backward([f() for f in finishes], [each["grad"] for each in inputs])
        optimizer.step()

    def step_without_waiting():
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        step()  # the optimizer's first step launches other kernels
    torch.cuda.synchronize()
    if captured:
        gc.collect()  # what earlier tests left behind must not be freed during the capture
        with torch.cuda.graph(graph, stream=stream):
            step()
    for number in 1, 2, 3:
        with torch.no_grad():
            for index, each in enumerate(inputs):
                each["x"].copy_(trial.device_inputs(2 * number + index)["x"])
        graph.replay() if captured else step_without_waiting()
    ep.check(layer)
    weights = [weight.detach() for weight in layer.parameters()]
    assert not any(map(torch.equal, weights, start))
    return weights


@pytest.mark.usefixtures("grouped_gemm")
@on_ranks([2, NO_GROUP], "peer")
def test_a_whole_step_never_waits_and_replays_as_one_graph(env):
    torch.testing.assert_close(training_steps(env, True), training_steps(env, False))
