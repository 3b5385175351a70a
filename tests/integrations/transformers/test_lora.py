"""LoRA on the experts, against plain PEFT in one process."""

import contextlib
import copy

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable, serve
from tests.backends import on, on_ranks
from tests.integrations.transformers import adapters, models, plugged

peft = adapters.peft


def loss_of(model, rank):
    return model(**models.batch(rank), use_cache=False).loss


def train(model, batches, clip=torch.nn.utils.clip_grad_norm_, wrapped=None):
    """Two clipped steps on the mean loss of those ranks' batches. Returns the norms."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, norms = torch.optim.SGD(trained, lr=1.0), []
    for _ in range(2):
        for rank in batches:
            (loss_of(wrapped or model, rank) / len(batches)).backward()
        norms.append(float(plugged.whole(clip(trained, 0.1))))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 0.1
    return norms


def assert_same_adapters(model, plain):
    __tracebackhide__ = True
    torch.testing.assert_close(adapters.state(model), adapters.state(plain), rtol=1e-4, atol=2e-6)


def assert_same_logits(model, plain, rank):
    __tracebackhide__ = True
    with torch.no_grad():
        have, want = (each(**models.batch(rank)).logits for each in (model, plain))
    models.assert_near(have, want, "logits")


class Shapes(TorchDispatchMode):
    """Of all tensors that are allocated, and of all gradients."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes.add(tuple(result.shape))
        return result


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("qwen3_moe", "seven"), ("mixtral", "all-linear"), ("gpt_oss", "parameters")],
)
def test_one_process_trains_as_peft_does_without_the_weights_delta(kind, targets):
    base = models.build(kind)
    base.set_experts_implementation("ep_layers")
    stacked = {tuple(p.shape) for p in base.model.layers[0].mlp.experts.parameters() if p.dim() > 2}
    model, plain = adapters.adapt(base, targets), adapters.adapt(models.build(kind), targets)
    with Shapes() as ours:
        norms = train(model, [0])
    with Shapes() as theirs:
        assert norms == pytest.approx(train(plain, [0]), rel=1e-4)
    assert stacked <= theirs.sizes and not stacked & ours.sizes
    assert_same_adapters(model, plain)
    base.set_experts_implementation("eager")
    assert_same_logits(model, plain, 0)


def prepared(env, kind, targets, wrapper):
    """Two replicas of two ranks."""
    ep_group, replicas = models.groups(env, 2)
    model = adapters.adapt(enable(models.build(kind), ep_group), targets)
    model.gradient_checkpointing_enable()
    if wrapper == "ddp":
        ep.prepare_ddp(model.train(), expert_dp_group=replicas)
        return model, DistributedDataParallel(model, process_group=env.group)
    mesh, expert_mesh = (DeviceMesh.from_group(group, "cpu") for group in (env.group, replicas))
    for block in *model.get_base_model().model.layers, model.get_base_model():
        ep.fully_shard(block, mesh=mesh, expert_mesh=expert_mesh)
    return model.train(), model


def merge_and_compare(env, model, plain, folder, rank):
    model.merge_adapter(safe_merge=True)
    assert_same_logits(model, plain, rank)
    model.unmerge_adapter()
    assert_same_logits(model, plain, rank)
    model.merge_and_unload().save_pretrained(folder / "merged")
    env.barrier()
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged").state_dict()
    torch.testing.assert_close(merged, plain.merge_and_unload().state_dict(), rtol=0, atol=1e-5)


def whole_life(env, kind, targets, wrapper, folder):
    model, wrapped = prepared(env, kind, targets, wrapper)
    plain = adapters.adapt(models.build(kind), targets)
    own = model.get_base_model().model.layers[-1].mlp.experts.lora_A["default"].weight
    assert getattr(own, "to_local", own.detach)().numel() <= models.EXPERTS // 2 * 3 * 24
    norms = train(model, [env.rank], wrapped=wrapped)
    assert norms == pytest.approx(train(plain, range(4)), rel=1e-4)
    model.save_pretrained(folder / "adapter", is_main_process=env.rank == 0)
    env.barrier()
    loaded = peft.PeftModel.from_pretrained(models.build(kind), folder / "adapter")
    assert_same_adapters(loaded, plain)
    if wrapper == "ddp":
        merge_and_compare(env, model.eval(), plain, folder, env.rank)


@on("cpu")
@pytest.mark.parametrize(
    ("kind", "targets", "wrapper"),
    [("qwen3_moe", "all-linear", "ddp"), ("gpt_oss", "down", "ddp"), ("olmoe", "seven", "fsdp")],
)
def test_training_saving_and_merging_with_our_wrappers(ranks, kind, targets, wrapper, tmp_path):
    ranks.run(whole_life, 4, kind, targets, wrapper, tmp_path)


def loading(env, folder, split):
    plain = peft.PeftModel.from_pretrained(models.build("qwen3_moe"), folder / "one")
    base = (
        plugged.load(folder / "base") if split == "plug-in" else models.load(env, folder / "base")
    )
    model = peft.PeftModel.from_pretrained(base, folder / "one", low_cpu_mem_usage=True)
    assert_same_adapters(model, plain)
    assert_same_logits(model, plain, env.rank)
    with model.disable_adapter():
        assert_same_logits(model, models.build("qwen3_moe"), env.rank)
    for each in model, plain:
        each.load_adapter(folder / "two", "two")
        each.base_model.set_adapter(["default", "two"], inference_mode=True)
    assert_same_logits(model, plain, env.rank)
    for each in model, plain:
        each.set_adapter("two", inference_mode=True)
    if env.rank:
        options = {"input_ids": torch.tensor([[2, 3]]), "max_new_tokens": 4}
        assert torch.equal(model.generate(**options), plain.generate(**options))
    serve(model)
    merge_and_compare(env, model, plain, folder, env.rank)


@pytest.mark.parametrize("split", ["plug-in", "from_pretrained"])
def test_plain_adapters_load_switch_generate_and_merge(world, split, tmp_path):
    models.build("qwen3_moe").save_pretrained(tmp_path / "base")
    for name, r in ("one", 3), ("two", 2):
        adapters.adapt(models.build("qwen3_moe"), "all-linear", r=r).save_pretrained(
            tmp_path / name
        )
    world.run(loading, 2, tmp_path, split)


@on_ranks(2, "cpu")
def test_what_split_experts_cannot_take_is_refused(env):
    def split():
        return enable(models.build("gpt_oss"), env.group)

    with pytest.raises(ep.InvalidInput, match="targets the experts' down_proj_bias"):
        adapters.adapt(split(), "parameters", target_parameters=["down_proj_bias"])
    with pytest.raises(ep.InvalidInput, match=r"use peft\.get_peft_model"):
        split().add_adapter(adapters.config("parameters"))
    with pytest.raises(ep.InvalidInput, match="Module would adapt experts that are split"):
        torch.nn.Module().base_layer = split().model.layers[0].mlp.experts
    with pytest.raises(ep.InvalidInput, match="call enable before get_peft_model"):
        enable(adapters.adapt(models.build("gpt_oss"), "parameters").get_base_model(), env.group)

    model = adapters.adapt(split(), "parameters").requires_grad_(False)
    loss_of(model, env.rank)
    off_on_one_rank = model.disable_adapter() if env.rank else contextlib.nullcontext()
    with pytest.raises(ep.RankMismatch, match="adapters on"), off_on_one_rank:
        loss_of(model, env.rank)
    wrapper = model.get_base_model().model.layers[0].mlp.experts
    before = copy.deepcopy(wrapper.get_param())
    wrapper.lora_B["default"].weight.data[0] = torch.nan if env.rank else 0
    with pytest.raises(ep.InvalidInput, match="not finite"):
        model.merge_adapter(safe_merge=True)
    assert torch.equal(wrapper.get_param(), before)
