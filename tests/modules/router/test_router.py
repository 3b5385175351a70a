"""The plain and the fused router against their definition."""

import dataclasses
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.modules.layer_checks import LayerInputs
from ep_layers.modules.registry import live_layers
from ep_layers.modules.router import fused as fused_router
from ep_layers.modules.router.router import route_call
from tests.modules import definition, dense
from tests.tools.commands import python

LOSSES = {"aux_loss_coeff": 7.0, "seq_aux_loss_coeff": 5.0, "z_loss_coeff": 3.0}
SIGMOID, BIASED = {"score": "sigmoid"}, {"expert_bias_rate": 0.1}
HIDDEN = 24


@dataclasses.dataclass(frozen=True)
class Case:
    experts: int
    top_k: int
    options: dict
    tokens: tuple[int, int] = (2, 35)
    dtype: torch.dtype = torch.float32
    padding: bool = False
    replayed: bool = False


CASES = {
    "default": Case(8, 2, {}, dtype=torch.bfloat16),
    "fine": Case(128, 8, {"aux_loss_coeff": 7.0}, (2, 40), torch.bfloat16),
    "softmax_first": Case(60, 5, {"renormalize": False, "linear_bias": True}, dtype=torch.float16),
    "deepseek_v2": Case(20, 6, {"renormalize": False, "num_groups": 5, "top_groups": 2} | LOSSES),
    "deepseek_v3": Case(
        256,
        8,
        SIGMOID | BIASED | LOSSES | {"num_groups": 8, "top_groups": 4, "route_scale": 2.5},
        (2, 20),
    ),
    "tied_groups": Case(12, 4, SIGMOID | {"num_groups": 3, "top_groups": 1, "renormalize": False}),
    "padded": Case(8, 2, BIASED | LOSSES, (19, 5), padding=True),
    "replayed": Case(8, 3, SIGMOID | LOSSES, padding=True, replayed=True),
    "one_expert": Case(1, 1, {"renormalize": False}, (1, 1)),
}


def build(case, device, fused):
    """Small dyadic numbers make the logits exact, and many of them equal."""
    generator = torch.Generator().manual_seed(2)
    layer = ep.EPMoELayer(HIDDEN, 8, case.experts, case.top_k, fused=fused, **case.options)
    for name, tensor in layer.router.state_dict().items():
        if name == "expert_bias":
            tensor.uniform_(-0.1, 0.1, generator=generator)
        else:
            tensor.copy_(torch.randint(-2, 3, tensor.shape, generator=generator) / 4)
    x = torch.randint(-1, 2, (*case.tokens, HIDDEN), generator=generator) / 2
    x[0, 0] = 0
    return layer.to(device, case.dtype), x.to(case.dtype), generator


def route(layer, x, ids=None, padding=None):
    """The layer's routing step alone, with its counting and its losses."""
    tokens = x.flatten(0, 1)
    if padding is not None:
        padding = padding.flatten()
        tokens = tokens.masked_fill(padding[:, None], 0)
    inputs = LayerInputs(x, ids, None, padding)
    parts = route_call(layer.router, live_layers[layer], tokens, inputs, layer.training)
    return [part.unflatten(0, x.shape[:2]) for part in parts]


def check_case(case, device, fused, num_runs=2):
    layer, x, generator = build(case, device, fused)
    ids = padding = None
    grad = torch.randn(*case.tokens, case.top_k, generator=generator)
    if case.replayed:
        ids = torch.randint(-1, case.experts, grad.shape, generator=generator, dtype=torch.int32)
        ids[0, 1], ids[0, 2] = -1, 3
    if case.padding:
        padding = torch.rand(case.tokens, generator=generator) < 0.3
        padding[0, :3], padding[1] = False, True
        x[padding] = torch.nan
    state = definition.leaves(layer.state_dict())
    exact = x.double().requires_grad_()
    want_ids, want, stats = definition.route(state, exact, case.top_k, case.options, ids, padding)
    ((want * grad).sum() + 0.5 * definition.auxiliary_loss(stats, case.options)).backward()

    x, ids, padding = (None if t is None else t.to(device) for t in (x, ids, padding))
    runs = []
    for scale in [torch.tensor(0.5, device=device), 0.5][:num_runs]:
        ep.set_aux_loss_scale(layer, scale)
        layer.zero_grad()
        leaf = x.clone().requires_grad_()
        have_ids, have = route(layer, leaf, ids, padding)
        assert ("FusedRouter" in have.grad_fn.next_functions[0][0].name()) == fused
        have.backward(grad.to(device))
        assert torch.equal(have_ids.cpu(), want_ids), (have_ids.cpu() != want_ids).nonzero()[:5]
        dense.assert_near(have, want, torch.float32, "weights")
        dense.assert_near(leaf.grad, exact.grad, case.dtype, "x.grad")
        for name, parameter in layer.router.named_parameters("router"):
            dense.assert_near(parameter.grad, state[name].grad, case.dtype, f"{name}.grad")
        runs.append([have, leaf.grad, layer.router.weight.grad])
    if fused:
        torch.testing.assert_close(runs[0], runs[-1], rtol=0, atol=0)
    have_stats = ep.router_stats(layer)[""]
    del have_stats["rows_computed"]
    assert set(have_stats) == set(stats)
    counted = have_stats.pop("tokens_per_expert").cpu()
    assert torch.equal(counted, num_runs * stats["tokens_per_expert"])
    for name, loss in have_stats.items():
        dense.assert_near(loss, stats[name], torch.float32, name)

    if "expert_bias_rate" in case.options:
        loads, before = stats["tokens_per_expert"].double(), state["router.expert_bias"]
        ep.update_expert_bias(layer, group=None)
        after = before + 0.1 * (loads.mean() - loads).sign()
        dense.assert_near(layer.router.expert_bias, after, torch.float32, "expert_bias")


def check_odd_tokens(device, fused):
    """Whatever a token holds, it gets K different experts and changes no other token's."""
    for name in "fine", "deepseek_v3", "tied_groups":
        case = CASES[name]
        layer, x, _ = build(case, device, fused)
        x = x[:1, :8].to(device)
        clean = route(layer, x)
        x[0, 1], x[0, 2, 0], x[0, 3, 0], x[0, 5, 0] = torch.nan, torch.inf, -torch.inf, torch.nan
        x[0, 4] *= 2**14
        ids, weights = route(layer, x)
        for row in ids[0].tolist():
            assert len(set(row) & set(range(case.experts))) == case.top_k, (name, row)
        assert ids[0, 1].tolist() == list(range(case.top_k)), name
        assert weights[0, 1].isnan().all() and weights[0, 4].isfinite().all(), name
        assert torch.equal(ids[:, 6:], clean[0][:, 6:]), name
        assert torch.equal(weights[:, 6:], clean[1][:, 6:]), name


def check_direct_call(device, fused):
    """It counts nothing, survives ids out of range, and its logits have a gradient."""
    layer, x, _ = build(CASES["default"], device, fused)
    routing = layer.router(x.to(device))
    exact = layer.router.weight.detach().cpu().double().requires_grad_()
    (x.double() @ exact.T).square().sum().backward()
    routing.logits.square().sum().backward()
    dense.assert_near(layer.router.weight.grad, exact.grad, torch.bfloat16, "weight.grad")
    assert not ep.router_stats(layer)[""]["tokens_per_expert"].any()
    bad = torch.tensor([[8, 1], [-2, 2**40]], device=device)
    again = layer.router(x[0, :2].to(device), bad)
    assert torch.equal(again.topk_idx, bad) and again.topk_weights.tolist() == [[0, 1], [0, 0]]
    assert layer.router(x[:0].to(device)).topk_weights.shape == (0, 35, 2)


def check_what_is_kept(device, fused):
    layer, x, _ = build(dataclasses.replace(CASES["fine"], options={}), device, fused)
    x, kept = x.to(device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        route(layer, x)
    own = {x.data_ptr(), layer.router.weight.data_ptr()}
    assert sum(t.nbytes for t in kept if t.data_ptr() not in own) == 80 * 8 * (8 + 4)


WAYS = [
    pytest.param("cpu", False, id="plain"),
    pytest.param("cuda", True, id="fused", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "fused"), WAYS)
@pytest.mark.parametrize("name", CASES)
def test_routes_weights_losses_and_gradients(name, device, fused):
    check_case(CASES[name], device, fused)


@pytest.mark.parametrize(("device", "fused"), WAYS)
@pytest.mark.parametrize("check", [check_odd_tokens, check_direct_call])
def test_unusual_calls(check, device, fused):
    check(device, fused)


@pytest.mark.gpu
def test_the_fused_router_keeps_only_routes():
    check_what_is_kept("cuda", True)


@pytest.mark.gpu
def test_many_tokens_give_the_plain_routers_routes_and_the_same_bits():
    case = dataclasses.replace(CASES["fine"], tokens=(3, 8192))
    runs = []
    for fused in False, True, True:
        layer, x, generator = build(case, "cuda", fused)
        x = x.cuda().requires_grad_()
        ids, weights = route(layer, x)
        weights.backward(torch.randn(weights.shape, generator=generator).cuda())
        stats = ep.router_stats(layer)[""]
        floats = {"weights": weights, "aux_loss": stats["aux_loss"]}
        grads = {"x.grad": x.grad, "weight.grad": layer.router.weight.grad}
        runs.append(([ids, stats["tokens_per_expert"]], floats | grads))
    torch.testing.assert_close(runs[1], runs[2], rtol=0, atol=0)
    torch.testing.assert_close(runs[0][0], runs[1][0])
    for name, have in runs[1][1].items():
        dense.assert_near(have, runs[0][1][name].cpu().double(), have.dtype, name)


def interpret():
    from triton.runtime import interpreter

    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        # Triton 3.6 reads a loop's bound in a way that NumPy 2.4 has dropped.
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch
    with mock.patch.object(fused_router, "_unsupported_device", return_value=None):
        for name, case in CASES.items():
            print(name, flush=True)
            check_case(case, "cpu", True, num_runs=1)
        for check in check_odd_tokens, check_direct_call, check_what_is_kept:
            check("cpu", True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU instead")
def test_the_kernels_in_the_interpreter():
    python("-c", f"import {__name__} as tests; tests.interpret()", TRITON_INTERPRET="1")


def test_the_router_says_why_it_cannot_run():
    with pytest.raises(ep.InvalidInput, match=r"fused is True, but .* not cpu"):
        ep.EPMoELayer(8, 8, 4, 2, fused=True)(torch.zeros(1, 8))
    with pytest.raises(ep.InvalidInput, match=r"topk_idx has shape \[2, 2\]"):
        ep.EPMoELayer(8, 8, 4, 2).router(torch.zeros(3, 8), torch.zeros(2, 2, dtype=torch.int64))
