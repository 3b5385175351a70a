"""The layer's call: its options, its errors, and calls that are in flight together."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.backends import on_ranks
from tests.modules import dense
from tests.modules.cases import Case, Trial

FP32 = Case(dtype=torch.float32)


@on_ranks(4)
def test_callbacks_and_shapes(env):
    layer = Trial(env, FP32).layer
    x = torch.randn(3, 64, 5, device=env.device).mT.requires_grad_()
    mask = torch.arange(15, device=env.device).view(3, 5) % 4 == 0
    events = []
    layer.experts.register_forward_hook(lambda *_: events.append("experts"))

    def callback(name, result):
        def call(given):
            assert given is x
            events.append(name)
            return result

        return call

    y = layer(
        x, padding_mask=mask, on_dispatch=callback("out", 2 * x), on_combine=callback("back", x**2)
    )
    assert events == ["out", "experts", "back"]
    plain = layer(x.reshape(15, 64), padding_mask=mask.flatten()).view(3, 5, 64)
    want = (plain + 2 * x + x**2) * ~mask[..., None]
    torch.testing.assert_close(y, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(z.sum(), x, retain_graph=True) for z in (y, want))
    )
    assert torch.equal(layer(x, on_dispatch=callback("", None)), layer(x))
    torch.testing.assert_close(layer(x[0, 1]), plain[0, 1])
    layer(x).add_(x).sum().backward()  # a residual may be added in place


@on_ranks(4)
def test_a_nan_token_harms_no_other(env):
    trial = Trial(env, Case())
    x = trial.device_inputs()["x"].detach()
    clean = trial.layer(x)
    spoiled = torch.arange(16, device=env.device) == (3 if env.rank == 1 else -1)
    x = x.masked_fill(spoiled[:, None], torch.nan)
    ids = trial.layer.router(x).topk_idx
    assert ids.min() >= 0 and ids.max() < 8
    y = trial.layer(x)
    assert y[spoiled].isnan().all()
    dense.assert_near(y[~spoiled], clean[~spoiled].cpu().double(), torch.bfloat16, "other tokens")


@on_ranks(4)
def test_ties_go_to_the_lowest_ids_also_in_recompute(env):
    layer = Trial(env, Case(dtype=torch.float32, local_experts=64, top_k=3)).layer
    with torch.no_grad():
        layer.router.weight.zero_()
    x = torch.randn(16, 64, device=env.device, requires_grad=True)
    assert layer.router(x).topk_idx.tolist() == [[0, 1, 2]] * 16
    grads = []
    for call in (
        layer,
        *(lambda x, r=r: checkpoint(layer, x, use_reentrant=r) for r in (True, False)),
    ):
        layer.zero_grad()
        call(x).square().sum().backward()
        grads.append([parameter.grad for parameter in layer.parameters()])
        loads = ep.router_stats(layer)[""]["tokens_per_expert"]
        assert loads.tolist() == [16] * 3 + [0] * 253
    torch.testing.assert_close(grads[1:], [grads[0]] * 2, rtol=0, atol=0)


@on_ranks(4)
def test_autocast_sends_low_precision_and_routes_in_float32(env):
    layer = Trial(env, Case(autocast=True)).layer
    seen = []
    layer.experts.register_forward_pre_hook(lambda _, args: seen.append(args[0].tokens.dtype))
    x = torch.randn(16, 64, device=env.device)
    with torch.autocast(env.device.type, torch.bfloat16):
        routing = layer.router(x)
        outputs = layer(x), layer(x.bfloat16())
    assert seen == [y.dtype for y in outputs] == [torch.bfloat16] * 2
    torch.testing.assert_close(routing, layer.router(x), rtol=0, atol=0)
    assert routing.logits.dtype == torch.float32


@on_ranks(4)
def test_two_layers_with_three_micro_batches_in_flight(env):
    trials = [Trial(env, FP32, seed) for seed in range(2)]
    calls = [{}, {}]
    for step in range(3):
        for trial, own in zip(trials, calls, strict=True):
            inputs = trial.device_inputs(step)
            own[step] = inputs, trial.forward(inputs)
    ep.set_aux_loss_scale(trials[0].layer, 0.25)
    ep.set_aux_loss_scale(trials[1].layer, torch.tensor([8.0], device=env.device))
    for step in range(3):
        for own in calls:
            inputs, y = own[step]
            y.backward(inputs["grad"])
    trials[0].compare(calls[0], aux_scale=0.25)
    trials[1].compare(calls[1], aux_scale=8)


def mistakes(x, ids, weights):
    """Arguments of the layer with one thing wrong, by the words of their error."""
    too_high = torch.zeros_like(ids)
    too_high[-1] = 8  # which shows only once any other chunks are under way
    return {
        "expert 8": {"topk_idx": too_high},
        "expert -2": {"topk_idx": torch.full_like(ids, -2)},
        "[16, 63], but must end in hidden_size, 64": {"x": x[:, :63]},
        "x is torch.float64, but must be torch.bfloat16": {"x": x.double()},
        "x is of type NoneType": {"x": None},
        "topk_idx has shape [3, 2]": {"topk_idx": ids[:3]},
        "topk_idx is torch.float32": {"topk_idx": weights},
        "without topk_idx": {"topk_weights": weights},
        "topk_weights has shape [16, 1]": {"topk_idx": ids, "topk_weights": weights[:, :1]},
        "padding_mask is torch.int64": {"padding_mask": ids[:, 0]},
        "padding_mask has shape [16, 2]": {"padding_mask": ids > 0},
        "on_combine is of type int": {"on_combine": 3},
    }


@on_ranks(4)
@pytest.mark.parametrize("num_chunks", [1, 3])
@pytest.mark.parametrize("static", [False, True])
def test_one_ranks_mistake_is_every_ranks_error(env, static, num_chunks):
    trial, messages = Trial(env, Case(static=static), num_chunks=num_chunks), {}
    x = trial.device_inputs()["x"]
    ids, weights, _ = trial.layer.router(x)
    for words, wrong in mistakes(x, ids, weights.detach().requires_grad_()).items():
        arguments = {"x": x} | (wrong if env.rank == 2 else {})
        if static:
            y = trial.layer(**arguments)
            y.sum().backward()
            assert y.isnan().all() if num_chunks == 1 else y.isnan().any(), words
        with pytest.raises(ep.InvalidInput) as caught:
            ep.check(trial.layer) if static else trial.layer(**arguments)
        messages[words] = str(caught.value)
    ep.router_stats(trial.layer)
    trial.run()
    assert env.gather(messages) == [messages] * 4
    for words, message in messages.items():
        assert "rank 2" in message and words in message


@on_ranks(4)
def test_crossed_calls_never_mix_rows(env):
    layers = [Trial(env, FP32, seed).layer for seed in range(2)]
    x = torch.randn(16, 64, device=env.device, requires_grad=env.rank != 1)
    with pytest.raises(ep.RankMismatch, match="rank 1"):
        layers[0](x)
    outputs = [layer(x.requires_grad_()) for layer in layers]
    with pytest.raises(ep.RankMismatch, match="rank 1"):
        for y in outputs[:: -1 if env.rank == 1 else 1]:
            y.sum().backward()
        ep.check(layers[0])
    assert x.grad is None or x.grad.isnan().all()


@on_ranks(4)
def test_the_same_weights_through_another_dispatcher(env):
    trial = Trial(env, FP32)
    layer, own = trial.layer, trial.layer.dispatcher
    other = ep.Dispatcher(8, env.group, transport=env.transport, max_tokens_per_rank=16)
    with ep.use_dispatcher(torch.nn.Sequential(layer), other):
        trial.run()
        with pytest.raises(ep.CapacityExceeded):
            layer(torch.zeros(17, 64, device=env.device))
    with (
        pytest.raises(ep.InvalidInput, match="same num_experts and ep_group"),
        ep.use_dispatcher(layer, ep.Dispatcher(8)),
    ):
        pass
    assert layer.dispatcher is own

    built = ep.EPMoELayer(64, 40, 8, 2, dispatcher=other, device=env.device)
    built.load_state_dict(layer.state_dict())
    assert built.dispatcher is other
    x = trial.device_inputs()["x"]
    assert torch.equal(built(x), layer(x))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def test_a_mistake_with_no_group_is_raised_at_once():
    layer = ep.EPMoELayer(8, 8, 4, 2, max_tokens_per_rank=4, max_recv_rows=8)
    with pytest.raises(ep.InvalidInput, match="hidden_size, 8"):
        layer(torch.zeros(4, 16))


def test_statistics_survive_inference_mode():
    layer = ep.EPMoELayer(8, 8, 4, 2, aux_loss_coeff=0.1)
    with torch.inference_mode():
        layer(torch.randn(3, 8))
    layer(torch.randn(4, 8)).sum().backward()
    first, second = (ep.router_stats(layer)[""] for _ in range(2))
    assert first["tokens_per_expert"].sum() == first["rows_computed"] == 14
    assert set(first) == {"tokens_per_expert", "rows_computed", "aux_loss"}
    assert not any(value.any() for value in second.values())
