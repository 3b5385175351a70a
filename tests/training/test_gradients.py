"""The same global batch gives the same gradients and norm, however four ranks are split."""

import warnings

import pytest
import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy

import ep_layers as ep
from tests.backends import on, on_ranks
from tests.training import setups
from tests.training.setups import ALONE, COLUMNS, MICRO_BATCHES, ROWS, Case, accumulate, verify


def gradients(env, cases):
    norms = []
    for case in cases:
        model = setups.build(env, case)
        num_steps = 2 if case in cases[:2] else 1  # DDP and FSDP do more in their first
        for _ in range(num_steps):
            accumulate(env, model, case)
            norms.append(verify(model, case))
        for block in getattr(model, "module", model).blocks.values():
            assert block.moe.dispatcher.transport == env.transport
            loads = ep.router_stats(block)["moe"]["tokens_per_expert"]
            assert loads.sum() == num_steps * MICRO_BATCHES * setups.TOKENS * block.moe.top_k
    return norms


def variants(wrapper):
    return [
        Case(wrapper, 2),
        Case(wrapper, 2, no_sync=True, reentrant=False, staged=True),
        Case(wrapper, 2, reentrant=True),
        Case(wrapper, 2, staged=True, options=(("recompute_dispatch", True),)),
        Case(wrapper, 2, no_sync=True, bfloat16=True, options=(("num_chunks", 2),)),
        *(Case(wrapper, size, no_sync=True, reentrant=False) for size in (1, 4)),
        *(Case(wrapper, size, staged=True, bfloat16=True) for size in (1, 4)),
    ]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_gradients_and_norm(ranks, wrapper):
    first, *others = ranks.within(200).run(gradients, 4, variants(wrapper))
    assert others == [first] * 3


def test_fsdp_on_bare_layers_and_with_fewer_experts_than_replicas(ranks):
    cases = [Case("layers", 2, experts=2), Case("layers", 2, staged=True, bfloat16=True)]
    ranks.within(200).run(gradients, 4, cases)


@on_ranks(4)
def test_fsdp_options_and_meshes(env):
    groups = [setups.group(env, lists) for lists in (COLUMNS, ROWS)]
    grid = DeviceMesh.from_group(groups, env.device.type, ROWS, mesh_dim_names=("dp", "ep"))
    groups.insert(1, setups.group(env, ALONE))
    names = "dp", "one", "ep"
    deep = DeviceMesh.from_group(
        groups, env.device.type, [[[0, 1]], [[2, 3]]], mesh_dim_names=names
    )
    case = Case("fsdp", 2)
    for options in [
        {"expert_mesh": grid, "reshard_after_forward": False},
        {"mesh": grid, "expert_mesh": deep["dp", "one"]},  # HSDP
        {"offload_policy": CPUOffloadPolicy(pin_memory=env.device.type == "cuda")},
        {"lists": ([[0, 1, 2, 3]], COLUMNS, ROWS)},
    ]:
        model = setups.build(env, case, **options)
        accumulate(env, model, case)
        verify(model, case)


@on_ranks(4)
def test_fsdp_gathers_only_the_own_experts_and_frees_them_layer_by_layer(env):
    model = setups.build(env, Case("fsdp", 2))
    early, late = (block.moe.experts for block in model.blocks.values())
    gathered, seen = [], []
    late.register_forward_pre_hook(lambda experts, _: gathered.append(experts.down_proj))

    def look(grad):
        seen.append((gathered[0].untyped_storage().size(), late.down_proj.grad is not None))

    early.register_forward_hook(lambda experts, _, rows: rows.register_hook(look) and None)
    y = model(setups.batch(env.rank, 0).to(env.device))
    assert [weight.shape for weight in gathered] == [(4, setups.HIDDEN, setups.WIDTH)]
    assert gathered[0].untyped_storage().size() == 0
    y.sum().backward()
    assert seen == [(0, True)]
    assert late.down_proj.to_local().shape[0] == late.down_proj.grad.to_local().shape[0] == 2


def pipeline(env, cases, stages, lists):
    """Stage 1 has the upper half of the ranks."""
    width = env.num_ranks // 2
    number, place = divmod(env.rank, width)
    across = setups.mesh(env, stages)
    data = torch.cat([setups.batch(place, micro) for micro in range(MICRO_BATCHES)]).to(env.device)
    for case, schedule in cases:
        model = setups.build(env, case, lists[case.ep_size], numbers=[number])
        shapes = {}
        if case.wrapper == "ddp":  # which does not survive PyTorch 2.13's trial backward pass
            x = setups.batch(0, 0).requires_grad_()
            shapes = {"input_args": x if number else x.detach(), "output_args": x}
        stage = pipelining.PipelineStage(
            model, number, 2, env.device, group=across.get_group(), **shapes
        )
        # The schedule divides all gradients by the number of micro-batches, the layers' own too.
        steps = getattr(pipelining, schedule)(stage, MICRO_BATCHES, lambda y, _: y.square().sum())
        for _ in range(2):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                steps.step(target=data) if number else steps.step(data)
            verify(model, case, width, pp_mesh=across)


@on("cpu")
def test_two_pipeline_stages(ranks):
    cases = [
        (Case("ddp", 2), "ScheduleGPipe"),
        (Case("ddp", 2, reentrant=False, staged=True), "Schedule1F1B"),
        (Case("fsdp", 1), "Schedule1F1B"),
        (Case("fsdp", 2, reentrant=False), "ScheduleGPipe"),
        (Case("fsdp", 2, staged=True, bfloat16=True), "Schedule1F1B"),
    ]
    ranks.run(pipeline, 4, cases, COLUMNS, {1: (ROWS, ALONE, ROWS), 2: (ROWS, ROWS, ALONE)})


@on("cpu")
def test_pipeline_stages_with_replicas_of_the_experts(ranks):
    halves, pairs = [[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 1], [2, 3], [4, 5], [6, 7]]
    lists = {2: (halves, pairs, [[0, 2], [1, 3], [4, 6], [5, 7]])}
    cases = [(Case(wrapper, 2), "Schedule1F1B") for wrapper in ("ddp", "fsdp")]
    ranks.run(pipeline, 8, cases, [[rank, rank + 4] for rank in range(4)], lists)
