"""Models in bfloat16 on a GPU, through the peer kernels and the fused experts."""

import copy
import re

import torch
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable
from tests.backends import on
from tests.integrations.transformers import adapters, models
from tests.modules.traces import kernels_of

pytestmark = on("peer")

SIZES = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64}
KERNELS = (
    r"\bep::.*\bdispatch\b",
    r"\bep::.*\bcombine\b",
    r"\bep::experts::.*\bgrouped_gemm\b|\brows_kernel\b",
)


def fix_routes(model):
    """Rounding must not decide between experts: each router is moved far towards a token's own."""

    def choose(experts, args):
        x, ids, weights = args
        tokens, routes = (torch.arange(count, device=x.device) for count in ids.shape)
        return x, (3 * tokens[:, None] + routes) % models.EXPERTS, weights

    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(choose)
    return model


def results(model, env, ranks):
    """This rank's logits, and the gradients of the sum of `ranks`' losses."""
    model.zero_grad()
    found = {}
    for rank in ranks:
        output = model(**models.batch(rank, env.device), use_cache=False)
        output.loss.backward()
        if rank == env.rank:
            found["logits"] = output.logits.detach()
    return found | {name: parameter.grad for name, parameter in model.named_parameters()}


def reference(model, env):
    own, summed = results(model, env, [env.rank]), results(model, env, range(env.num_ranks))
    return own | {n: models.own_part(n, summed[n], env.group) for n in own if models.is_expert(n)}


def compare(env, kind, folder, fused):
    plain = fix_routes(models.build(kind, torch.bfloat16, **SIZES).to(env.device))
    exact, rounded = reference(copy.deepcopy(plain).float(), env), reference(plain, env)
    model = fix_routes(models.load(env, folder / "first", fused=fused))
    have = results(model, env, [env.rank])
    ep.check(model)
    errors = [
        torch.stack([(found[n] - want).norm() / want.norm() for n, want in exact.items()])
        for found in (have, rounded)
    ]
    assert errors[0].mean() < 1.5 * errors[1].mean() and errors[0].max() < 3 * errors[1].max()
    kernels = kernels_of(lambda: results(model, env, [env.rank]))

    model = models.load(env, folder / "first", dtype=torch.float32)
    plain = AutoModelForCausalLM.from_pretrained(
        folder / "first", dtype=torch.float32, experts_implementation="eager"
    ).to(env.device)
    ids, count = models.batch(env.rank, env.device)["input_ids"], 2 + 2 * env.rank
    assert torch.equal(*(m.generate(ids, max_new_tokens=count) for m in (model, plain)))
    model.bfloat16().save_pretrained(folder / "second")
    return {name for name, *_ in kernels}


def test_our_kernels_run_and_are_as_accurate_as_transformers(ranks, tmp_path):
    with ranks.within(240).throwaway(2) as own:  # a profiler leaves its hooks on later launches
        for kind, fused in ("qwen3_moe", None), ("gpt_oss", None), ("gpt_oss", False):
            whole = models.build(kind, torch.bfloat16, **SIZES)
            whole.save_pretrained(tmp_path / "first")
            for names in own.run(compare, 2, kind, tmp_path, fused):
                ran = [p for p in KERNELS if any(re.search(p, name) for name in names)]
                assert ran == list(KERNELS[: 2 if fused is False else 3]), names
            saved = AutoModelForCausalLM.from_pretrained(tmp_path / "second")
            models.assert_same_weights(saved, whole)


def with_lora(env, kind, split):
    """Returns the kernels that ran."""

    def adapted(prepare):
        base = prepare(fix_routes(models.build(kind, torch.bfloat16, **SIZES).to(env.device)))
        model = adapters.adapt(base, "parameters", r=16)
        return model, [name for name, p in model.named_parameters() if p.requires_grad]

    def ours(model):
        if split:
            return enable(model, env.group, transport=env.transport)
        model.set_experts_implementation("ep_layers")
        return model

    def as_held(name, grad):
        """PEFT's gradient, as this rank has it."""
        if not split:
            return grad
        if "lora_B" in name:
            grad = grad.view(len(grad), -1, models.EXPERTS).permute(2, 0, 1)
        return grad.reshape(env.num_ranks, -1)[env.rank]

    (model, names), (plain, _) = adapted(ours), adapted(lambda model: model)
    batches = range(env.num_ranks) if split else [env.rank]
    have, rounded = results(model, env, [env.rank]), results(plain, env, batches)
    exact = results(copy.deepcopy(plain).float(), env, batches)
    ep.check(model)
    errors = torch.zeros(2, len(names))
    for place, name in enumerate(names):
        want = as_held(name, exact[name]).flatten()
        for which, grad in enumerate([have[name], as_held(name, rounded[name])]):
            errors[which, place] = (grad.flatten() - want).norm() / want.norm()
    assert errors[0].mean() < 1.5 * errors[1].mean() and errors[0].max() < 3 * errors[1].max()
    return {name for name, *_ in kernels_of(lambda: results(model, env, [env.rank]))}


def test_lora_runs_in_the_fused_kernels_and_is_as_accurate_as_pefts(ranks):
    with ranks.within(240).throwaway(2) as own:
        for kind, split in ("qwen3_moe", False), ("qwen3_moe", True), ("gpt_oss", True):
            for names in own.run(with_lora, 2, kind, split):
                assert any(re.search(KERNELS[2], name) for name in names), names
