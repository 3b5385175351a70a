"""The training helpers on a transformers model, against one process with the whole batch."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable
from tests.backends import on, on_ranks
from tests.integrations.transformers import models
from tests.training import setups

pytestmark = on("cpu")

MAX_NORM = 0.5


def optimizer_for(model):
    """Unlike Adam, it shows a wrong scale in the weights."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def prepare(env, model, wrapper, ep_size):
    ep_group, replicas = models.groups(env, ep_size)
    enable(model, ep_group).gradient_checkpointing_enable()
    if wrapper == "ddp":
        ep.prepare_ddp(model, expert_dp_group=replicas)
        model = DistributedDataParallel(model, process_group=env.group)
    else:
        mesh, expert_mesh = (DeviceMesh.from_group(group, "cpu") for group in (env.group, replicas))
        for block in *model.model.layers, model:
            ep.fully_shard(block, mesh=mesh, expert_mesh=expert_mesh)
    return model, ep.prepare_optimizer(optimizer_for(model))


def step(env, model, optimizer):
    models.forward(model, env.rank).loss.backward()
    norm = ep.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def build(kind):
    """With one expert on a rank, as gpt-oss has here, FSDP2 splits a later dimension."""
    return models.build(kind, **{"num_local_experts": 2} if kind == "gpt_oss" else {})


def train_resume_and_save(env, kind, first, second, folder):
    model, optimizer = prepare(env, build(kind), *first)
    norms = [step(env, model, optimizer)]
    setups.save(env.group, folder / "state", model, optimizer)

    model, optimizer = prepare(env, build(kind), *second)
    setups.load(env.group, folder / "state", model, optimizer)
    norms.append(step(env, model, optimizer))

    model = getattr(model, "module", model).eval()
    tokens = model.generate(torch.tensor([[2, 3 + env.rank]]), max_new_tokens=1 + env.rank)
    model.save_pretrained(folder / "model")
    return torch.stack(norms), tokens


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("qwen3_moe", ("ddp", 2), ("fsdp", 2)),
        ("gpt_oss", ("fsdp", 1), ("fsdp", 2)),
        ("deepseek_v3", ("fsdp", 2), ("ddp", 2)),
        ("mixtral", ("ddp", 4), ("fsdp", 1)),
    ],
)
def test_two_steps_with_a_checkpoint_between(ranks, kind, first, second, tmp_path):
    results = ranks.run(train_resume_and_save, 4, kind, first, second, tmp_path)

    whole = build(kind)
    optimizer, norms = optimizer_for(whole), []
    for _ in range(2):
        for grad in models.gradients(whole, range(4)).values():
            grad /= 4
        norms.append(torch.nn.utils.clip_grad_norm_(whole.parameters(), MAX_NORM))
        optimizer.step()
    assert min(norms) > MAX_NORM
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert saved.config.architectures == [type(whole).__name__]
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)
    for rank, (have, tokens) in enumerate(results):
        torch.testing.assert_close(have, torch.stack(norms), rtol=1e-4, atol=0)
        assert torch.equal(tokens, saved.generate(tokens[:, :2], max_new_tokens=1 + rank))


@on_ranks(2)
def test_check_and_the_optimizer_raise_what_a_transfer_reported(env):
    model = enable(models.build("olmoe"), env.group, max_tokens_per_rank=16, max_recv_rows=2)
    optimizer = ep.prepare_optimizer(optimizer_for(model))
    for notice in (lambda: ep.check(model)), optimizer.step:
        x, ids = torch.ones(3, 32), torch.zeros(3, 1, dtype=torch.long)
        model.model.layers[1].mlp.experts(x, ids, ids + 1.0)
        with pytest.raises(ep.CapacityExceeded, match="max_recv_rows"):
            notice()
