"""What DDP, FSDP2, clipping and the optimizer refuse, and their corner cases."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

import ep_layers as ep
from tests.backends import on_ranks
from tests.training import setups
from tests.training.setups import COLUMNS, ROWS, Case, accumulate, batch, verify


def block(env, ep_group, **options):
    return setups.Block(env, ep_group, Case("ddp", 2, options=(*options.items(),))).to(env.device)


@on_ranks(4, "cpu")
def test_a_second_call_and_a_copy_neither_double_nor_lose_the_hooks(env):
    case = Case("ddp", 2)
    model = setups.Model(env, env.subgroups(ROWS), case)
    model.load_state_dict(setups.whole_weights())
    if env.rank >= 2:  # replicas must start from the first one's weights
        nn.init.zeros_(model.blocks["0"].moe.experts.down_proj)
    for _ in range(2):
        ep.prepare_ddp(model, expert_dp_group=env.subgroups(COLUMNS))
    parallel = DistributedDataParallel(copy.deepcopy(model), process_group=env.group)
    accumulate(env, parallel, case)
    verify(parallel, case)


@on_ranks(4, "cpu")
def test_plain_ddp_and_fsdp_are_refused(env):
    model = block(env, env.group)
    before = [parameter.clone() for parameter in model.parameters()]
    cure = r"moe.experts.gate_up_proj is split over 4 .* call ep_layers.prepare_ddp\(model\)"
    told = copy.deepcopy(model)
    names = [name for name, _ in told.named_parameters() if ".experts." in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(told, names)
    for wrapped in model, copy.deepcopy(model), told:
        with pytest.raises(ep.InvalidInput, match=cure):
            DistributedDataParallel(wrapped, process_group=env.group)
    with pytest.raises(ep.InvalidInput, match="is split over 4"):
        replicate(nn.Sequential(model), process_group=env.group)(batch(env.rank, 0))
    assert all(map(torch.equal, before, model.parameters()))
    DistributedDataParallel(ep.prepare_ddp(model), process_group=env.group)
    DistributedDataParallel(block(env, None), process_group=env.group)

    everyone = setups.mesh(env, [[0, 1, 2, 3]])
    custom = nn.Sequential(nn.Linear(3, 2, bias=False))
    for model in block(env, env.group), block(env, env.group, experts=custom):
        with pytest.raises(ep.InvalidInput, match=r"first call ep_layers\.fully_shard"):
            fsdp.fully_shard(model, mesh=everyone)
    fsdp.fully_shard(block(env, None), mesh=everyone)


@on_ranks(4, "cpu")
def test_wrong_groups_and_meshes_are_refused(env):
    everyone, pairs, replicas = (setups.mesh(env, lists) for lists in setups.layout(2))
    with pytest.raises(ep.InvalidInput, match="must join ranks that hold the same experts"):
        ep.prepare_ddp(block(env, pairs), expert_dp_group=pairs)
    prepared = ep.prepare_ddp(block(env, pairs))
    with pytest.raises(ep.InvalidInput, match="DDP runs on 4 ranks, but ep_group has 2"):
        DistributedDataParallel(prepared, process_group=env.group)
    parallel = DistributedDataParallel(prepared, process_group=pairs.get_group())
    with pytest.raises(ep.InvalidInput, match="call prepare_ddp before wrapping"):
        ep.prepare_ddp(parallel)

    model, right = block(env, pairs), {"mesh": everyone, "expert_mesh": replicas}
    for wrong, words in [
        ({"mesh": env.group}, "mesh is .* must be a DeviceMesh"),
        ({"expert_mesh": None}, "expert_mesh is None"),
        ({"expert_mesh": pairs}, "has 0 dimensions besides the expert-parallel ranks"),
        ({"expert_mesh": everyone}, "must join all that hold the same experts"),
        ({"expert_mesh": setups.mesh(env, [[0, 3], [1, 2]])}, "must join all that hold the same"),
        ({"mesh": replicas}, "must join all that hold the same experts"),
        ({"reshard_after_forward": 2}, "must be True, False or None"),
        ({"ignored_params": {model.moe.experts.down_proj}}, "ignored_params holds experts"),
    ]:
        with pytest.raises(ep.InvalidInput, match=words):
            ep.fully_shard(model, **right | wrong)
    with pytest.raises(TypeError, match="no_such_option"):
        ep.fully_shard(model, **right, no_such_option=1)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    ep.fully_shard(model, **right)
    with pytest.raises(ep.InvalidInput, match="sharded already"):
        ep.fully_shard(model, **right)
    with pytest.raises(ep.InvalidInput, match="use that or prepare_ddp"):
        ep.prepare_ddp(model)
    with pytest.raises(ep.InvalidInput, match="use that or fully_shard"):
        ep.fully_shard(prepared, **right)


@on_ranks(4, "cpu")
def test_the_norm_spans_stages_where_a_rank_has_no_gradient(env):
    model = block(env, env.subgroups(ROWS))
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1.0 + env.rank // 2)
    if env.rank == 1:
        model.moe.experts.zero_grad()
    norm = ep.clip_grad_norm_(model.parameters(), 1.0, pp_mesh=setups.mesh(env, COLUMNS))
    dense_size, experts_size = 16 * 16 + 8 * 16, 8 * 3 * 8 * 16
    squares = (dense_size + experts_size / 2) + 4 * (dense_size + experts_size)
    assert norm.item() == pytest.approx(squares**0.5)


def test_a_bfloat16_norm_is_not_rounded():
    parameter = nn.Parameter(torch.zeros(1003, dtype=torch.bfloat16))
    parameter.grad = torch.ones_like(parameter)
    assert ep.clip_grad_norm_(parameter, 100).item() == pytest.approx(1003**0.5)


@on_ranks(4)
def test_a_failed_call_stops_the_step(env):
    model = block(env, env.group, max_tokens_per_rank=12, max_recv_rows=4)
    optimizer = ep.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=1))
    before = [parameter.clone() for parameter in model.parameters()]
    model(batch(env.rank, 0).to(env.device)).sum().backward()
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows is 4"):
        optimizer.step()
    assert all(map(torch.equal, before, model.parameters()))


def test_clipping_names_a_wrong_argument():
    model = nn.Linear(2, 2)
    for parameters, max_norm, word in [
        (model, 1.0, "Linear"),
        (model.named_parameters(), 1.0, "tuple"),
        (model.parameters(), None, "max_norm"),
    ]:
        with pytest.raises(ep.InvalidInput, match=word):
            ep.clip_grad_norm_(parameters, max_norm)
