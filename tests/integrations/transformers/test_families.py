"""Every family on the common experts interface, against the same model in plain transformers."""

import os

import pytest
import torch
from safetensors.torch import load_file

import ep_layers as ep
from ep_layers.integrations.transformers import enable, from_pretrained, layout
from ep_layers.integrations.transformers.experts import split_runners
from tests.integrations.transformers import families, plugged

SHARING_EXPERTS = ["diffusion_gemma"]  # between an encoder and a decoder
# Splitting every family takes minutes, so it needs ALL_FAMILIES=1. These differ in what is split.
UNUSUAL = [
    *SHARING_EXPERTS,
    "ergo",  # a norm for each expert, and transposed dense weights
    "ernie4_5_vl_moe",  # two sets of experts in one list of tensors
    "gemma4",  # a plan that cuts dense weights
    "kimi_linear",  # dense weights that are joined as they are read
    "muse_spark",  # a norm that all experts share
    "qwen3_vl_moe",  # a conversion that goes by shapes
]


def run(model, rank):
    """The output, after a backward pass. Each rank has its own tokens."""
    torch.manual_seed(rank)  # a diffusion model draws its canvas
    output = model(input_ids=torch.randint(2, 40, (2, 5 + rank)), use_cache=False)[0]
    (output * torch.randn(output.shape)).sum().backward()
    return output.detach()


def assert_same(have, want, what):
    __tracebackhide__ = True
    scale = float(want.abs().max())
    torch.testing.assert_close(
        have, want, rtol=1e-3, atol=1e-3 * scale + 1e-6, msg=lambda m: f"{what}: {m}"
    )


def compare(env, family, folder):
    whole = families.build(family)
    if env.rank == 0:
        whole.save_pretrained(folder / "plain")
    want = run(whole, env.rank)
    run(whole, 1 - env.rank)
    summed = {n: p.grad for n, p in whole.named_parameters() if p.grad is not None}
    count = sum(map(layout.is_experts, whole.modules()))
    assert any(grad.any() for name, grad in summed.items() if name.endswith(".down_proj"))
    env.barrier()

    model = from_pretrained(folder / "plain", ep_group=env.group)
    assert type(model) is type(whole) and len(split_runners(model)) == count
    assert_same(run(model, env.rank), want, "output")
    split = {id(p) for runner in split_runners(model) for p in runner.parameters()}
    grads = {n: (p.grad, id(p) in split) for n, p in model.named_parameters() if p.grad is not None}
    everyones = env.gather(grads)
    for name, (_, is_split) in grads.items():
        parts = [theirs[name][0] for theirs in everyones]
        assert_same(torch.cat(parts) if is_split else sum(parts), summed[name], name)
    assert all(name in grads or not grad.any() for name, grad in summed.items())
    model.save_pretrained(folder / "saved")
    if env.rank == 0:
        files = (load_file(folder / name / "model.safetensors") for name in ("saved", "plain"))
        torch.testing.assert_close(*files, rtol=0, atol=0)

    if family in SHARING_EXPERTS:
        with pytest.raises(ep.InvalidInput, match="share their experts"):
            plugged.load(folder / "plain", kind=type(whole))
        model = plugged.load(folder / "plain", kind=type(whole), tp_size=2, tp_plan={})
        outputs, factor = [run(model, rank) for rank in range(2)], 1
        have = outputs[env.rank]
    else:
        model = plugged.load(folder / "plain", kind=type(whole))
        have, factor = run(model, env.rank), 2
    assert len(split_runners(model)) == count
    assert_same(have, want, "output")
    for name, grad in summed.items():
        if ".experts." in name or ".gate." in name or "embed_tokens" in name:
            mean = plugged.whole(model.get_parameter(name).grad)
            assert_same(mean * factor, grad, name)


@pytest.mark.parametrize("family", families.NAMES if os.environ.get("ALL_FAMILIES") else UNUSUAL)
def test_split_outputs_gradients_and_files(world, family, tmp_path):
    world.run(compare, 2, family, tmp_path)


@pytest.mark.parametrize("family", families.NAMES)
def test_outputs_and_gradients(family):
    model = families.build(family)
    want = run(model, 0)
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    assert_same(run(enable(model, None), 0), want, "output")
    for name, grad in grads.items():
        assert_same(model.get_parameter(name).grad, grad, name)
    modules = filter(layout.is_experts, model.modules())
    assert any(sum(each.dispatcher.stats()["tokens_per_expert"]) for each in modules)
