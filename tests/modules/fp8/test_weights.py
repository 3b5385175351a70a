"""The weights' FP8 copies: when they are made and dropped, and weights that are stored so."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import ep_layers as ep
from ep_layers.modules.experts import weight_casts as casts_module
from tests.backends import NO_GROUP, on_ranks
from tests.modules.fp8.runs import FP8, Run, alive, assert_same, no_fallback, weight_casts
from tests.modules.lending.skewed import eager_to_lend

E4M3 = torch.float8_e4m3fn


def fused_step(weight, closure=None):
    """It moves no version counter."""
    weight.grad = torch.zeros_like(weight)
    torch.optim.AdamW([weight], lr=1, weight_decay=2, fused=True).step(closure)


def step_with_closure(weight, run):
    def closure():
        run.step()
        weight.grad.zero_()

    fused_step(weight, closure)


def in_place(weight):
    with torch.no_grad():
        weight.neg_()


def replaced(weight):
    weight.data = -weight.data


def through_data(weight):
    weight.data.neg_()


@on_ranks(NO_GROUP, "cpu peer")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_pass_reads_a_stale_copy(env, dtype):
    """Each change negates the down projection, and so the output."""
    run = Run(env, tokens=(20,), dtype=dtype)
    layer, weight, y = run.layer, run.layer.experts.down_proj, run.step()["y"]
    seen = [fused_step, in_place, replaced, lambda weight: step_with_closure(weight, run)]
    for change in *seen, through_data:
        change(weight)
        assert torch.equal(run.step()["y"], y := -y)
    with ep.reuse_weight_casts(layer):
        run.step()
        for change in seen:
            change(weight)
            assert torch.equal(run.step()["y"], y := -y)

    def cast_again(weight):
        for _ in range(2):
            in_place(weight)
            run.step()

    for afterwards in lambda _: None, fused_step, cast_again:
        with pytest.raises(ep.InvalidInput, match="changed inside"), ep.reuse_weight_casts(layer):
            run.step()
            through_data(weight)
            run.step()
            afterwards(weight)
        assert torch.equal(run.step()["y"], y := -y)
    with ep.reuse_weight_casts(layer):  # no pass has read a stale copy
        for _ in range(2):
            run.step()
        through_data(weight)
    assert torch.equal(run.step()["y"], -y)


@on_ranks(NO_GROUP, "cpu peer")
def test_a_stale_copy_is_reported_whichever_pass_made_it(env):
    run = Run(env, tokens=(20,))
    layer, weight = run.layer, run.layer.experts.down_proj
    x, ids, grad = run.device_inputs()
    earlier = layer(x, ids)

    def write_and_pass():
        through_data(weight)
        run.step()

    def after_a_backward_pass():
        earlier.backward(grad)
        write_and_pass()

    def in_a_closure():
        fused_step(weight, lambda: (run.step(), write_and_pass()))

    def before_a_captured_step():
        run.step()
        write_and_pass()
        with mock.patch.object(casts_module, "_is_capturing", return_value=True):
            fused_step(weight)

    for passes in after_a_backward_pass, in_a_closure, before_a_captured_step:
        with pytest.raises(ep.InvalidInput, match="changed inside"), ep.reuse_weight_casts(layer):
            passes()


@on_ranks(NO_GROUP, "cpu peer")
def test_copies_are_shared_only_by_chunks_and_inside_the_block(env):
    run = Run(env, {"num_chunks": 3}, tokens=(20,), dtype=torch.float32)
    layer, expected = run.layer, run.step()

    def forward(x, ids):
        y = layer(x, ids)
        assert (len(made), alive(made)) == (2, 0)
        return y

    with weight_casts() as made:
        run.step(forward)
    assert (len(made), alive(made)) == (4, 0)
    with weight_casts() as made, ep.reuse_weight_casts([layer]):
        for _ in range(4):
            with ep.reuse_weight_casts(layer):
                assert_same(run.step(), expected)
        assert (len(made), alive(made)) == (2, 4)
        assert not copy.deepcopy(layer).experts._weight_casts().is_open
    assert not alive(made)
    with weight_casts() as made, ep.reuse_weight_casts(layer):
        with torch.inference_mode(), torch.autocast(env.device.type, torch.bfloat16):
            layer(*run.device_inputs()[:2])
        assert alive(made) == 2
        assert_same(run.step(), expected)
    with pytest.raises(ep.InvalidInput, match="model is a int"), ep.reuse_weight_casts(1):
        pass


@on_ranks(2, "cpu nccl")
def test_no_copy_outlives_a_reshard(env):
    mesh = DeviceMesh.from_group(env.group, env.device.type)
    alone = DeviceMesh.from_group(env.subgroups([[0], [1]]), env.device.type)
    for options in {"num_chunks": 2}, {"redundant_experts": 1} if env.backend == "cpu" else {}:
        run, plain = (Run(env, options, tokens=(90, 70)) for _ in range(2))
        layer = ep.fully_shard(run.layer, mesh=mesh, expert_mesh=alone, reshard_after_forward=True)
        left = []
        layer.register_forward_hook(lambda *_, left=left: left.append(alive(made)))
        with eager_to_lend():
            expected = plain.check()
            with weight_casts() as made, ep.reuse_weight_casts(layer), no_fallback(env.device):
                results = run.step()
                assert made and left == [0] and not alive(made)
        assert torch.equal(results["y"], expected["y"]) and torch.equal(results["x"], expected["x"])
        for name in "experts.gate_up_proj", "experts.down_proj":
            assert torch.equal(results[name].to_local(), expected[name] / 2)
    with pytest.raises(ep.InvalidInput, match="fp8_weights"):
        ep.fully_shard(Run(env, {"fp8_weights": True}).layer, mesh=mesh, expert_mesh=alone)


@on_ranks(2, "cpu peer")
def test_stored_weights_give_the_bits_of_cast_ones(env):
    low_latency = {"mode": "low_latency", "max_tokens_per_rank": 90}
    for options in {}, low_latency, {"redundant_experts": 1}:
        stored, cast = (Run(env, options | {"fp8_weights": f}, (90, 70)) for f in (True, False))
        with eager_to_lend(), no_fallback(env.device):
            results, expected = stored.check(), cast.step()
            assert list(results) == ["y", "x", "router.weight"]
            assert_same(results, {name: expected[name] for name in results})
            with torch.inference_mode(), weight_casts() as made:
                assert torch.equal(stored.layer(*stored.device_inputs()[:2]), expected["y"])
        # Forward reads the parameters themselves, and only slots are new.
        assert alive(made) == 2 and stored.layer.experts.down_proj.dtype == E4M3
    assert_same(
        stored.step(torch.compile(stored.layer, fullgraph=True, backend="aot_eager")), results
    )


@on_ranks(2, "cpu")
def test_published_weights_load_as_they_are_or_widened(env):
    generator, state = torch.Generator().manual_seed(0), Run(env).state
    published, wide = dict(state), dict(state)
    for name in "experts.gate_up_proj", "experts.down_proj":
        count, rows, columns = state[name].shape
        values = (100 * torch.randn(count, rows, columns, generator=generator)).clamp(-448, 448)
        scales = (1 + torch.rand(count, rows // 128, columns // 128, generator=generator)) / 2000
        published |= {name: values.to(E4M3), f"{name}_scale_inv": scales}
        each = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        wide[name] = (published[name].float() * each).bfloat16()
    stored, trained = Run(env, {"fp8_weights": True}, (90, 70)), Run(env)
    stored.layer.load_state_dict(published)
    stored.layer.float().half().bfloat16()
    saved = ep.full_state_dict(stored.layer.state_dict())
    for name, value in saved.items():
        if name.startswith("experts."):
            assert torch.equal(value.view(torch.uint8), published[name].view(torch.uint8))
    stored.layer.router.load_state_dict({"weight": state["router.weight"]})
    stored.state = wide
    x, ids, _ = stored.device_inputs()
    stored.judge({"y": stored.layer(x, ids).detach()})
    for source in published, stored.layer.state_dict():
        trained.layer.reset_parameters()
        trained.layer.load_state_dict(source)
        for name, weight in trained.layer.experts.named_parameters("experts"):
            assert torch.equal(weight, wide[name].chunk(2)[env.rank])

    for layer in stored.layer, trained.layer:
        for change in {"experts.down_proj_scale_inv": None}, {"experts.down_proj_scale_inv": x}:
            with pytest.raises(ep.InvalidInput, match=r"down_proj_scale_inv .* \[4, 2, 1\]"):
                layer.load_state_dict(published | change)
        with pytest.raises(ep.InvalidInput, match=r"has scales, but is torch\.bfloat16"):
            layer.load_state_dict(published | wide)


def test_stored_weights_are_drawn_as_the_others_are():
    layers = []
    for fp8_weights in True, False:
        layer = ep.EPMoELayer(128, 128, 2, 2, device="meta", fp8_weights=fp8_weights, **FP8)
        torch.manual_seed(0)
        layer.to_empty(device="cpu").reset_parameters()
        layers.append(layer)
    x = torch.randn(5, 128)
    assert torch.equal(layers[0](x), layers[1](x))
