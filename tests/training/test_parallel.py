"""The same global batch gives the same gradients and norm, however four ranks are split."""

import contextlib
import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.layer import dense

HIDDEN, AUX, Z, MICRO_BATCHES = 16, 0.7, 0.3, 3


class Model(nn.Module):
    def __init__(self, env, ep_group, reentrant=None, **options):
        super().__init__()
        options |= {"aux_loss_coeff": AUX, "z_loss_coeff": Z, "transport": env.transport}
        self.first = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.moe = ep.EPMoELayer(HIDDEN, 8, 8, 2, ep_group=ep_group, **options)
        self.reentrant = reentrant
        self.to(env.device)

    def forward(self, x):
        if self.reentrant is None:
            return self.moe(self.first(x))
        return checkpoint(self.moe, self.first(x), use_reentrant=self.reentrant)


def groups(env, ep_size):
    """The expert-parallel group and the group of replicas."""
    if ep_size == 2:
        return env.subgroups([[0, 1], [2, 3]]), env.subgroups([[0, 2], [1, 3]])
    return (env.group, None) if ep_size == 4 else (None, env.group)


def batch(rank, micro):
    return torch.randn(12, HIDDEN, generator=torch.Generator().manual_seed(10 * rank + micro))


def whole_weights():
    weights = {f"moe.{name}": w for name, w in dense.random_weights(HIDDEN, 8, 8).items()}
    return weights | {"first.weight": batch(9, 0).T @ batch(9, 1) / 12}


def expected_gradients():
    weights = dense.leaves(whole_weights())
    moe = {name: weights[f"moe.{name}"] for name in dense.NAMES}
    for rank in range(4):
        for micro in range(MICRO_BATCHES):
            x = batch(rank, micro).double() @ weights["first.weight"].T
            y, _, balance, z = dense.moe(moe, x, 2)
            ((y.square().sum() + AUX * balance + Z * z) / (4 * MICRO_BATCHES)).backward()
    return {name: weight.grad for name, weight in weights.items()}


def gradients(env, ep_size, no_sync, reentrant):
    ep_group, replicas = groups(env, ep_size)
    model = Model(env, ep_group, reentrant)
    model.load_state_dict(whole_weights())
    if env.rank >= ep_size:  # replicas must start from the first one's weights
        nn.init.zeros_(model.moe.experts.down_proj)
    for _ in range(2):  # a second call and a copy must neither double nor lose the hooks
        ep.prepare_ddp(model, expert_dp_group=replicas)
    model = copy.deepcopy(model)
    parallel = DistributedDataParallel(model, process_group=env.group)
    ep.set_aux_loss_scale(parallel, 1 / MICRO_BATCHES)
    want = expected_gradients()
    norm = torch.cat([grad.flatten() for grad in want.values()]).norm()

    def compare(factor):
        for name, parameter in model.named_parameters():
            part = dense.own_part(name, want[name], env.rank % ep_size, ep_size)
            dense.assert_near(parameter.grad, part * factor, torch.float32, name)

    for _ in range(2):
        model.zero_grad()
        for micro in range(MICRO_BATCHES):
            skip = no_sync and micro < MICRO_BATCHES - 1
            with parallel.no_sync() if skip else contextlib.nullcontext():
                y = parallel(batch(env.rank, micro).to(env.device))
                (y.square().sum() / MICRO_BATCHES).backward()
        compare(1)
        have = ep.clip_grad_norm_(parallel.parameters(), norm.item() / 4)
        dense.assert_near(have, norm, torch.float32, "norm")
        compare(1 / 4)
    loads = ep.router_stats(model)["moe"]["tokens_per_expert"]
    assert loads.sum() == 2 * MICRO_BATCHES * 12 * 2
    return have.item()


@pytest.mark.parametrize("ep_size", [1, 2, 4])
@pytest.mark.parametrize(("no_sync", "reentrant"), [(False, None), (True, False), (True, True)])
def test_gradients_and_norm(ranks, ep_size, no_sync, reentrant):
    assert len(set(ranks.run(gradients, 4, ep_size, no_sync, reentrant))) == 1


def wrong_groups(env):
    pairs, _ = groups(env, 2)
    x = batch(env.rank, 0)
    with pytest.raises(ep.InvalidInput, match="must join ranks that hold the same experts"):
        ep.prepare_ddp(Model(env, pairs), expert_dp_group=pairs)
    parallel = DistributedDataParallel(ep.prepare_ddp(Model(env, pairs)), process_group=env.group)
    with pytest.raises(ep.InvalidInput, match="DDP runs on 4 ranks, but ep_group has 2"):
        parallel(x)
    with pytest.raises(ep.InvalidInput, match="call prepare_ddp before wrapping"):
        ep.prepare_ddp(parallel)


@pytest.mark.backends("cpu")
def test_wrong_groups_are_refused(ranks):
    ranks.run(wrong_groups, 4)


def stages(env):
    pairs, across = groups(env, 2)
    model = Model(env, pairs)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1.0 + env.rank // 2)
    if env.rank == 1:
        model.moe.experts.zero_grad()
    mesh = torch.distributed.DeviceMesh.from_group(across, "cpu")
    return ep.clip_grad_norm_(model.parameters(), 1.0, pp_mesh=mesh).item()


@pytest.mark.backends("cpu")
def test_the_norm_spans_pipeline_stages(ranks):
    dense_size, experts_size = 16 * 16 + 8 * 16, 8 * 3 * 8 * 16
    squares = (dense_size + experts_size / 2) + 4 * (dense_size + experts_size)
    assert ranks.run(stages, 4) == pytest.approx([squares**0.5] * 4)


def test_a_bfloat16_norm_is_not_rounded():
    parameter = nn.Parameter(torch.zeros(1003, dtype=torch.bfloat16))
    parameter.grad = torch.ones_like(parameter)
    assert ep.clip_grad_norm_(parameter, 100).item() == pytest.approx(1003**0.5)


def checkpoints(env, folder):
    def build(ep_size, seed):
        torch.manual_seed(seed)
        ep_group, replicas = groups(env, ep_size)
        model = ep.prepare_ddp(Model(env, ep_group), expert_dp_group=replicas)
        optimizer = ep.prepare_optimizer(torch.optim.Adam(model.parameters(), lr=0.01))
        return DistributedDataParallel(model, process_group=env.group), optimizer

    def step(model, optimizer, micro):
        model(batch(env.rank, micro).to(env.device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    saved = build(2, seed=0)
    step(*saved, 0)
    dcp.save(state(*saved), checkpoint_id=folder, process_group=env.group)
    step(*saved, 1)
    parts = env.gather({name: p.detach() for name, p in saved[0].named_parameters()})[:2]
    for ep_size in 1, 2, 4:
        model, optimizer = build(ep_size, seed=1)
        loaded = state(model, optimizer)
        dcp.load(loaded, checkpoint_id=folder, process_group=env.group)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        step(model, optimizer, 1)
        for name, parameter in model.named_parameters():
            whole = (
                torch.cat([part[name] for part in parts]) if "experts" in name else parts[0][name]
            )
            want = dense.own_part(name, whole, env.rank % ep_size, ep_size)
            dense.assert_near(parameter, want.double(), torch.float32, f"EP {ep_size}: {name}")


@pytest.mark.backends("cpu", "nccl")
def test_weights_and_moments_resume_at_any_size(ranks, tmp_path):
    ranks.run(checkpoints, 4, tmp_path)


def overflow(env):
    model = Model(env, env.group, max_tokens_per_rank=12, max_recv_rows=4)
    optimizer = ep.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=1))
    before = [parameter.clone() for parameter in model.parameters()]
    model(batch(env.rank, 0).to(env.device)).sum().backward()
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows is 4"):
        optimizer.step()
    assert all(map(torch.equal, before, model.parameters()))


def test_a_failed_call_stops_the_step(ranks):
    ranks.run(overflow, 4)
