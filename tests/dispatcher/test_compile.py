"""A Dispatcher's calls as operators match its eager calls, which test_reference.py checks."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep_layers as ep
from ep_layers import operators
from ep_layers.dispatcher import dispatch_as_operator
from tests.backends import on_ranks

H, E, K = 32, 4, 2
STATIC = {"max_tokens_per_rank": 16, "max_recv_rows": 80, "expert_alignment": 4}
TRANSFERS = [torch.ops.ep_layers.dispatch_tokens.default, torch.ops.ep_layers.combine_rows.default]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# A cached graph would not be scheduled again. The other two save time in the C++ compiler.
INDUCTOR = {"fx_graph_cache": False, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


def new_dispatcher(env, **options):
    torch.compiler.reset()
    return ep.Dispatcher(E, env.group, transport=env.transport, timeout=60, **options)


def inputs(num_tokens, device="cpu"):
    x, weights = torch.randn(num_tokens, H), torch.rand(num_tokens, K)
    return [each.to(device) for each in (x, torch.randint(-1, E, (num_tokens, K)), weights)]


def moe(dispatcher, x, ids, weights, dispatch=ep.Dispatcher.dispatch):
    got = dispatch(dispatcher, x.sin(), ids, weights)
    rows = torch.arange(got.tokens.shape[0], device=x.device)
    experts = (rows[:, None] >= got.offsets).sum(1, keepdim=True)
    y = dispatcher.combine((got.tokens * (experts + 1)).tanh(), got.plan, got.weights)
    return y.cos() * got.tokens_per_expert.sum()


def step(run, dispatcher, x, ids, weights, needs=(True, True)):
    """The output, the gradients, and the number of transfers in each direction."""
    x, weights = (
        t.clone().requires_grad_(need) for t, need in zip((x, weights), needs, strict=True)
    )
    y = run(dispatcher, x, ids, weights)
    y.square().sum().backward()
    stats = dispatcher.stats()
    return [y.detach(), x.grad, weights.grad], (
        stats["dispatch"]["calls"],
        stats["combine"]["calls"],
    )


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@on_ranks(2, "cpu peer")
@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
def test_one_graph_serves_every_routing_and_dispatcher(env, options):
    first, second = new_dispatcher(env, **options), new_dispatcher(env, **options)
    counter = CompileCounterWithBackend("aot_eager")
    run = whole(moe, counter, dynamic=True)
    torch.manual_seed(env.rank)
    for dispatcher, num_tokens in (first, 5), (second, 7 + env.rank), (first, 9):
        given = inputs(num_tokens, env.device)
        torch.testing.assert_close(step(run, dispatcher, *given), step(moe, dispatcher, *given))
    assert counter.frame_count == 1
    # One rank may be idle, or run eagerly.
    given = inputs(3 * env.rank, env.device)
    for needs in (True, False), (False, True):
        got = step(moe if env.rank else run, first, *given, needs)
        torch.testing.assert_close(got, step(moe, first, *given, needs))
    first.check()


@on_ranks(2, "cpu peer")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_checkpoint_repeats_the_transfers_that_it_does_not_save(env, compiled):
    dispatcher, block = new_dispatcher(env), partial(moe, dispatch=dispatch_as_operator)
    torch.manual_seed(env.rank)
    given = inputs(6 + env.rank, env.device)
    wanted, _ = step(moe, dispatcher, *given)
    for saved, calls in (None, (3, 3)), (TRANSFERS, (2, 2)):
        contexts = partial(create_selective_checkpoint_contexts, saved)
        options = {"context_fn": contexts} if saved else {}

        def run(dispatcher, *tensors, options=options):
            return checkpoint(partial(block, dispatcher), *tensors, use_reentrant=False, **options)

        got = step(whole(run) if compiled else run, dispatcher, *given)
        torch.testing.assert_close(got, (wanted, calls))
    dispatcher.check()


@on_ranks(2, "cpu peer")
def test_bad_input_raises_on_every_rank(env):
    dispatcher = new_dispatcher(env)
    x, ids, weights = inputs(4, env.device)
    with pytest.raises(ep.InvalidInput, match="rank 1 routes token 0 to expert 9"):
        whole(moe)(dispatcher, x, ids + env.rank * (9 - ids), weights)
    with pytest.raises(ep.InvalidInput, match="on rank 1, topk_idx is torch"):
        torch.compile(moe, backend="eager")(
            dispatcher, x, ids.float() if env.rank else ids, weights
        )


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_keeps_the_transfers_in_order(device, monkeypatch):
    torch.compiler.reset()
    dispatcher, order, carrier_of = ep.Dispatcher(E), [], operators.carrier_of

    def block(dispatcher, x, ids, weights):
        # To save memory, Inductor would finish with each of these before it starts the next.
        hooks = [dispatcher.start_dispatch(x[:n] + n, ids[:n], weights[:n]) for n in (3, 9, 5)]
        sums = [dispatcher.start_combine(hook().tokens.sin(), hook().plan) for hook in hooks[::-1]]
        return sums[0]().sum(0) * sums[2]().sum(0) + sums[1]() + moe(dispatcher, x, ids, weights)

    def run(*arguments):
        return checkpoint(partial(block, arguments[0]), *arguments[1:], use_reentrant=False)

    def note(plan):
        order.append(plan.num_tokens)
        return carrier_of(plan)

    monkeypatch.setattr(operators, "carrier_of", note)
    torch.manual_seed(0)
    given = inputs(9, device)
    got, _ = step(whole(run, "inductor", options=INDUCTOR), dispatcher, *given)
    assert order[:4] == [3, 9, 5, 9]
    for actual, wanted in zip(got, step(block, dispatcher, *given)[0], strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


def test_results_leave_a_graph_and_plans_enter_one():
    torch.compiler.reset()
    dispatcher = ep.Dispatcher(E, quantization="fp8_block128", dequantize=False)
    given = inputs(6)
    with torch.inference_mode():
        got, wanted = whole(dispatcher.dispatch)(*given), dispatcher.dispatch(*given)
        for name in "weights", "tokens_per_expert", "tokens_per_expert_cpu", "offsets", "scales":
            assert torch.equal(getattr(got, name), getattr(wanted, name))
        rows = got.tokens.float()
        assert torch.equal(rows, wanted.tokens.float()) and repr(got.plan) == repr(wanted.plan)
        y = dispatcher.combine(rows, wanted.plan)
        assert torch.equal(dispatcher.combine(rows, got.plan), y)
        assert torch.equal(torch.compile(dispatcher.combine, backend="eager")(rows, wanted.plan), y)
    with pytest.raises(ep.InvalidInput, match="rows is of type list"):
        dispatcher.combine([], got.plan)


def test_a_plan_lives_as_long_as_its_graph_and_a_copy_is_an_error(monkeypatch):
    torch.compiler.reset()
    dispatcher, plans, carrier_of = copy.deepcopy(ep.Dispatcher(E)), [], operators.carrier_of
    monkeypatch.setattr(
        operators, "carrier_of", lambda plan: plans.append(weakref.ref(plan)) or carrier_of(plan)
    )
    x, ids, weights = inputs(6)
    run = partial(whole(moe), dispatcher, x.requires_grad_(), ids, weights)
    run().sum().backward()
    gc.disable()
    try:
        y = run()
        assert plans[-1]() is not None
        y.sum().backward()
        assert plans[-1]() is None
    finally:
        gc.enable()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        y = run()
    with pytest.raises(ep.EPError, match="offloading"):
        y.sum().backward()
