"""Decoding from a checkpoint's FP8 experts, and training with `expert_precision`."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForImageTextToText

import ep_layers as ep
from ep_layers.integrations.transformers import enable, from_pretrained, implementation, trainer
from tests.backends import on, skip_unless_gpu_has
from tests.integrations.transformers import adapters, families, models, plugged, quantized
from tests.modules.lending.skewed import eager_to_lend
from tests.modules.traces import kernels_of
from tests.reference import quantize

FP8 = {"expert_precision": "fp8_block128"}
WEIGHTS = "gate_up_proj", "down_proj"


def error(have, want):
    have, want = have.detach().cpu().double(), want.detach().cpu().double()
    return float((have - want).norm() / want.norm())


def assert_stored(experts, whole, group=None):
    """The values are in FP8, and with their scales they are the reference's weights."""
    for name in WEIGHTS:
        values, scales = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        weight = values.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        assert torch.equal(weight.cpu(), models.own_part(".experts.", getattr(whole, name), group))


def with_rows_in_fp8(experts, x, ids, weights):
    """The experts in float64, with only what each GEMM reads rounded."""

    def rounded(rows):
        return quantize(rows.float(), "fp8_block128_pow2")[2].double()

    y = 0
    for expert, weight in zip(ids.T, weights.T, strict=True):
        up, down = (getattr(experts, name)[expert].double() for name in WEIGHTS)
        gate, units = (up @ rounded(x)[..., None])[..., 0].to(x.dtype).double().chunk(2, 1)
        y = y + (down @ rounded(F.silu(gate) * units * weight[:, None])[..., None])[..., 0]
    return y


@torch.no_grad()
def decode(env, folder, dtype, **options):
    with quantized.experts_read() as read:
        model = models.load(env, folder, dtype=dtype, **options)
    assert read == set(range(4 * env.rank, 4 * env.rank + 4))
    whole = quantized.dense(folder)
    experts, reference = (each.model.layers[-1].mlp.experts for each in (model, whole))
    assert_stored(experts, reference, env.group)

    generator = torch.Generator().manual_seed(env.rank)
    x = torch.randn(24, 256, generator=generator).to(dtype)
    count = 2 if options.get("redundant_experts") else models.EXPERTS  # all on rank 0
    weights, ids = torch.rand(24, count, generator=generator).topk(2)
    y = experts(*(each.to(env.device) for each in (x, ids, weights)))
    assert y.dtype == dtype and error(y, with_rows_in_fp8(reference, x, ids, weights)) < 0.015

    ids, count = models.batch(env.rank, env.device)["input_ids"], 2 + env.rank
    whole = quantized.dense(folder, dtype).to(env.device)  # so that the routes are the same
    assert error(model(ids).logits, whole(ids).logits) < 0.08
    alone = from_pretrained(folder, ep_group=None, dtype=dtype, device=env.device)
    have, want = (each.generate(ids, max_new_tokens=count) for each in (model, alone))
    assert have.shape == want.shape and (dtype != torch.float32 or torch.equal(have, want))
    ep.check(model)
    return model


def decode_on_the_cpu(env, published):
    decode(env, published["deepseek_v3"], torch.float32)
    decode(env, published["qwen3_moe"], torch.bfloat16, mode="low_latency", max_tokens_per_rank=24)
    with eager_to_lend():
        model = decode(env, published["qwen3_moe"], torch.float32, redundant_experts=2)
    stats = model.model.layers[0].mlp.experts.dispatcher.stats()
    assert sum(env.gather(stats["lending"]["nvlink_bytes"])) > 9000

    with pytest.raises(ep.InvalidInput, match=r"cannot be trained.*dequantize=True"):
        model(**models.batch(env.rank)).loss.backward()
    with pytest.raises(ep.InvalidInput, match="cannot be saved"):
        model.save_pretrained(folder := published["qwen3_moe"].with_name("never"))
    assert not folder.exists()
    with pytest.raises(ep.InvalidInput, match="cannot be given an adapter"):
        adapters.adapt(model, "parameters")
    mesh, expert_mesh = (DeviceMesh.from_group(group, "cpu") for group in models.groups(env, 2))
    model = ep.fully_shard(
        models.load(env, published["qwen3_moe"]), mesh=mesh, expert_mesh=expert_mesh
    )
    with pytest.raises(ep.InvalidInput, match="cannot be sharded"):
        model(**models.batch(env.rank))


@on("cpu")
def test_each_rank_decodes_from_its_own_fp8_experts_and_does_nothing_else(ranks, published):
    ranks.run(decode_on_the_cpu, 2, published)


def test_a_change_of_dtype_and_a_copy_leave_them_as_they_are(published):
    model, ids = from_pretrained(published["qwen3_moe"], ep_group=None), torch.tensor([[3, 4]])
    model = copy.deepcopy(model).half().to(torch.float32)
    whole = quantized.dense(published["qwen3_moe"])
    assert_stored(*(each.model.layers[0].mlp.experts for each in (model, whole)))
    assert model.dtype == torch.float32 and error(model(ids).logits, whole(ids).logits) < 0.15


def test_stacked_and_transposed_experts_stay_in_fp8_too(tmp_path):
    """As Qwen3-VL's are published."""
    kind = families.model_class("qwen3_vl_moe")
    settings = families.settings_for(kind.config_class)
    settings["text_config"] |= quantized.SIZES | {"hidden_size": 384, "num_hidden_layers": 1}
    model = kind._from_config(kind.config_class(**settings))
    experts = model.model.language_model.layers[0].mlp.experts
    for name in WEIGHTS:
        getattr(experts, name).data = getattr(experts, name).mT.contiguous()
    folder = quantized.publish(model, tmp_path / "model", save_original_format=False)
    both = (
        from_pretrained(folder, ep_group=None),
        quantized.dense(folder, kind=AutoModelForImageTextToText),
    )
    assert_stored(*(each.model.language_model.layers[0].mlp.experts for each in both))


@pytest.mark.parametrize(
    ("sizes", "block", "reason"),
    [({"moe_intermediate_size": 160}, 128, "multiples of 128"), ({}, 64, "blocks of 128 by 128")],
)
def test_experts_that_cannot_stay_in_fp8_are_not_widened_unasked(tmp_path, sizes, block, reason):
    model = models.build("qwen3_moe", **quantized.SIZES | sizes | {"num_hidden_layers": 1})
    folder = quantized.publish(model, tmp_path / "model", block=(block, block))
    with pytest.raises(ep.InvalidInput, match=rf"stay in FP8 .*{reason}\); pass .*dequantize=True"):
        from_pretrained(folder, ep_group=None)
    widened = from_pretrained(folder, ep_group=None, quantization_config={"dequantize": True})
    models.assert_same_weights(widened, quantized.dense(folder))


def assert_fp8_gradients(have, want):
    """Near the reference's, and for the experts too far from them to be 16 bits' doing."""
    errors = {name: error(have[name], grad) for name, grad in want.items()}
    assert max(errors.values()) < 0.15, errors
    assert min(value for name, value in errors.items() if models.is_expert(name)) > 0.025, errors


def train(env, folder, dtype):
    """With one layer, rounding in the experts cannot change a route."""
    widen = {"quantization_config": {"dequantize": True}}
    model = models.load(env, folder, dtype=dtype, **widen, **FP8)
    whole = quantized.dense(folder, dtype).to(env.device)

    def step():
        model(**models.batch(env.rank, env.device), use_cache=False).loss.backward()

    step()
    want = {}
    for rank in sorted(range(env.num_ranks), key=lambda rank: rank != env.rank):
        whole(**models.batch(rank, env.device), use_cache=False).loss.backward()
        for name, parameter in whole.named_parameters():
            if rank == env.rank or models.is_expert(name):
                want[name] = models.own_part(name, parameter.grad, env.group).clone()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {dtype}
    assert_fp8_gradients({name: each.grad for name, each in model.named_parameters()}, want)
    ep.check(model)
    return step


def train_on_the_cpu(env, folder):
    train(env, folder, torch.float32)
    with mock.patch.object(trainer, "install"):  # which takes seconds
        model = plugged.load(folder, implementation(**FP8), dtype=torch.float32)
    whole = quantized.dense(folder)
    model(**models.batch(env.rank), use_cache=False).loss.backward()
    sum(whole(**models.batch(rank), use_cache=False).loss / 2 for rank in range(2)).backward()
    have, want = (
        {name: plugged.whole(parameter.grad) for name, parameter in each.named_parameters()}
        for each in (model, whole)
    )
    assert_fp8_gradients(have, want)
    with pytest.raises(ep.InvalidInput, match="expert_precision='fp8_block128' they take no adap"):
        adapters.adapt(model, "parameters")

    model = enable(quantized.dense(folder), env.group, **FP8 if env.rank else {})
    with pytest.raises(ep.RankMismatch, match="expert_precision"):
        model(**models.batch(env.rank))


def test_expert_precision_trains_a_widened_checkpoint_in_fp8(world, published):
    world.run(train_on_the_cpu, 2, published["qwen3_moe"])


def test_what_expert_precision_cannot_run_is_refused_at_once():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    for kind, settings, value, reason in [
        ("mixtral", sizes, "fp4", "'fp4'"),
        ("mixtral", {}, "fp8_block128", "128"),
        ("mixtral", sizes | {"hidden_act": "relu"}, "fp8_block128", "activation"),
        ("gpt_oss", sizes, "fp8_block128", "bias"),
    ]:
        with pytest.raises(ep.InvalidInput, match=f"expert_precision.*{reason}"):
            enable(models.build(kind, **settings), None, expert_precision=value)


def on_a_gpu(env, published):
    """Returns the kernels of decoding, and those of training."""
    folder, low_latency = published["qwen3_moe"], {"mode": "low_latency", "max_tokens_per_rank": 24}
    decode(env, folder, torch.bfloat16, fused=True, **low_latency)
    model = decode(env, folder, torch.bfloat16, fused=True)
    ids = models.batch(env.rank, env.device)["input_ids"]
    steps = lambda: model.generate(ids, max_new_tokens=2), train(env, folder, torch.bfloat16)
    widened = models.load(env, published["gpt_oss"])  # on the device
    whole = quantized.dense(published["gpt_oss"], torch.bfloat16)
    for name, have in widened.named_parameters():
        assert torch.equal(have.cpu(), models.own_part(name, whole.get_parameter(name), env.group))
    return [" ".join({name for name, *_ in kernels_of(step)}) for step in steps]


@on("peer")
def test_the_fp8_kernels_decode_and_train(ranks, published):
    skip_unless_gpu_has("block-scaled FP8 GEMM")
    with ranks.within(240).throwaway(2) as own:  # a profiler leaves its hooks on later launches
        for decoding, training in own.run(on_a_gpu, 2, published):
            assert "fp8_gemm" in decoding and "cast_blocks" not in decoding
            assert "fp8_gemm" in training and "cast_blocks" in training
