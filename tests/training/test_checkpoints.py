"""Weights and moments saved under one split of four ranks load under any other."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

import ep_layers as ep
from tests.backends import on_ranks
from tests.modules import definition, dense
from tests.training import setups
from tests.training.setups import Case, accumulate, load, save

BETAS, RATE = (0.5, 0.75), 0.01
EIGHT = [range(8)], [range(4), range(4, 8)], [[0, 4], [1, 5], [2, 6], [3, 7]]


def start(env, case, weights=False, **options):
    model = setups.build(env, case, weights=weights, **options)
    # A large eps keeps the step smooth in the gradient, so that rounding stays small.
    optimizer = torch.optim.Adam(model.parameters(), RATE, BETAS, eps=1.0, foreach=True)
    return model, optimizer


def step(env, case, model, optimizer):
    accumulate(env, model, case)
    optimizer.step()
    optimizer.zero_grad()


def assert_after_one_step(case, model, optimizer):
    grads, _ = setups.expected(case)
    weights = setups.whole_weights(case.experts)
    kinds = {
        "weights": {name: weights[name] - RATE * g / (g.abs() + 1) for name, g in grads.items()},
        "exp_avg": {name: (1 - BETAS[0]) * grad for name, grad in grads.items()},
        "exp_avg_sq": {name: (1 - BETAS[1]) * grad**2 for name, grad in grads.items()},
    }
    for kind, want in kinds.items():
        held = {p: p if kind == "weights" else optimizer.state[p][kind] for p in model.parameters()}
        setups.compare(model, held.get, want, torch.float32, f"{case}: {kind}")


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone()


def resume(env, folder, saved_as, others):
    saved = start(env, saved_as, weights=True)
    step(env, saved_as, *saved)
    save(env.group, folder, *saved)
    for case in *others, saved_as:
        model, optimizer = start(env, case)
        load(env.group, folder, model, optimizer)
        assert_after_one_step(case, model, optimizer)
        step(env, case, model, optimizer)
    step(env, saved_as, *saved)
    for ours, theirs in zip(model.parameters(), saved[0].parameters(), strict=True):
        dense.assert_near(local(ours), local(theirs).cpu().double(), torch.float32, "next step")


@pytest.mark.parametrize(
    ("saved_as", "others"),
    [
        (Case("fsdp", 2), [Case("ddp", 1), Case("ddp", 4), Case("fsdp", 1), Case("fsdp", 4)]),
        (Case("ddp", 2, experts=2), [Case("ddp", 1, experts=2), Case("fsdp", 2, experts=2)]),
    ],
    ids=["fsdp", "ddp"],
)
def test_weights_and_moments_resume_under_any_split(ranks, tmp_path, saved_as, others):
    ranks.within(200).run(resume, 4, tmp_path, saved_as, others)


@on_ranks(4, "cpu")
def test_a_pipeline_s_checkpoint_loads_without_one(env, tmp_path):
    case, options = Case("ddp", 2), StateDictOptions(flatten_optimizer_state_dict=True)
    lists = setups.ROWS, setups.ROWS, setups.ALONE
    stage, optimizer = start(env, case, weights=True, lists=lists, numbers=[env.rank // 2])
    for name, parameter in stage.module.named_parameters():
        parameter.grad = dense.own_part(
            name, setups.expected(case)[0][name].float(), env.rank % 2, 2
        )
    optimizer.step()
    save(env.group, tmp_path, stage, optimizer, options)
    for case in Case("ddp", 4), Case("fsdp", 2):
        whole = start(env, case)
        load(env.group, tmp_path, *whole, options)
        assert_after_one_step(case, *whole)


@on_ranks(8, "cpu")
@pytest.mark.parametrize("case", [Case("ddp", 4), Case("fsdp", 4)], ids=["ddp", "fsdp"])
def test_a_model_is_exported_whole_as_safetensors(env, tmp_path, case):
    """On all ranks of the world, which the writer takes for granted."""
    model = setups.build(env, case, EIGHT)
    writer = dcp.HuggingFaceStorageWriter(
        str(tmp_path), save_distributed=True, enable_consolidation=True
    )
    dcp.save(get_model_state_dict(model), storage_writer=writer)
    (file,) = tmp_path.glob("*.safetensors")
    whole, want = load_file(file), setups.whole_weights()
    assert whole.keys() == want.keys()
    assert all(torch.equal(whole[name], want[name]) for name in want)

    options = StateDictOptions(full_state_dict=True)
    fresh = setups.build(env, case, EIGHT, weights=False)
    set_model_state_dict(fresh, whole, options=options)
    setups.compare(fresh, lambda p: p, want, torch.float64, case)


@on_ranks(4, "cpu")
def test_a_checkpoint_of_the_wrong_shape_changes_nothing(env, tmp_path):
    source = start(env, Case("fsdp", 2, experts=4))
    save(env.group, tmp_path, *source)
    for wrapper in "ddp", "fsdp":
        model, optimizer = start(env, Case(wrapper, 2))
        before = [local(parameter) for parameter in model.parameters()]
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            load(env.group, tmp_path, model, optimizer)

        layer = getattr(model, "module", model).blocks["0"].moe
        for name in dense.NAMES:
            given = dense.random_weights(setups.HIDDEN, setups.WIDTH, 8)
            given[name] = given[name][..., :-1]
            with pytest.raises(ep.InvalidInput, match=f"{name} has shape .* this layer's is"):
                layer.load_state_dict(given)
        assert all(map(torch.equal, before, map(local, model.parameters())))

        moments = copy.copy(optimizer.state_dict())
        moments["state"][3] = moments["state"][3] | {"exp_avg": torch.ones(8, 3, 5)}
        with pytest.raises(ep.InvalidInput, match=r"'exp_avg' has shape \[8, 3, 5\]"):
            optimizer.load_state_dict(moments)


@on_ranks(4, "cpu")
def test_a_sharded_layer_gets_the_weights_of_its_seed_or_of_whole_tensors(env):
    everyone, partners, replicas = (setups.mesh(env, lists) for lists in setups.layout(2))
    for experts in 2, 8:
        sizes = setups.HIDDEN, setups.WIDTH, experts, 2
        torch.manual_seed(3)
        want = ep.EPMoELayer(*sizes).double().state_dict()
        layer = ep.EPMoELayer(*sizes, ep_group=partners, device="meta")
        ep.fully_shard(layer, mesh=everyone, expert_mesh=replicas).to_empty(device="cpu")
        torch.manual_seed(3)
        layer.reset_parameters()
        assert all(
            torch.equal(t.full_tensor().double(), want[n]) for n, t in layer.state_dict().items()
        )

        x, whole = setups.batch(env.rank, 0)[None], dense.random_weights(*sizes[:3])
        y = layer.start(x)()()
        dense.assert_near(y, definition.layer(want, x.double(), 2, {})[0], torch.float32, "drawn")
        layer.experts.load_state_dict({n[8:]: whole[n] for n in dense.NAMES[1:]})
        want |= {name: whole[name].double() for name in dense.NAMES[1:]}
        with warnings.catch_warnings(action="error", category=UserWarning):
            y = layer(x)
        dense.assert_near(y, definition.layer(want, x.double(), 2, {})[0], torch.float32, "loaded")
