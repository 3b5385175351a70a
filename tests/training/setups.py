"""A model of two blocks on four ranks, split in every way, and its gradients in one process."""

import contextlib
import dataclasses
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.modules import definition, dense
from tests.modules.cases import LOSSES

HIDDEN, WIDTH, TOKENS, MICRO_BATCHES = 16, 8, 12, 2
# Of a tensor's norm. Rounding builds up over two blocks; float64 stands for a copy, which is exact.
TOLERANCE = {torch.bfloat16: 0.06, torch.float32: 1e-4, torch.float64: 0}
ROWS, COLUMNS, ALONE = [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0], [1], [2], [3]]


@dataclasses.dataclass(frozen=True)
class Case:
    wrapper: str  # "ddp", "fsdp", or "layers" for FSDP2 on each layer in place of each block
    ep_size: int
    no_sync: bool = False
    reentrant: bool | None = None  # the style of activation checkpointing, if any
    staged: bool = False  # two halves of the batch go through layer.start in turns
    bfloat16: bool = False
    experts: int = 8
    options: tuple = ()


class Block(nn.Module):
    def __init__(self, env, ep_group, case):
        super().__init__()
        options = LOSSES | dict(case.options)
        # With every expert chosen, rounding cannot change a route.
        sizes = HIDDEN, WIDTH, case.experts, case.experts if case.bfloat16 else 2
        self.first = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.moe = ep.EPMoELayer(*sizes, ep_group=ep_group, transport=env.transport, **options)
        self.case = case

    def forward(self, x):
        if self.case.reentrant is None:
            return x + self.mix(self.first(x))
        return x + checkpoint(self.mix, self.first(x), use_reentrant=self.case.reentrant)

    def mix(self, x):
        if not self.case.staged:
            return self.moe(x)
        started = [self.moe.start(half) for half in x.chunk(2)]
        running = [run_experts() for run_experts in started]
        return torch.cat([finish() for finish in running])


class Model(nn.Module):
    def __init__(self, env, ep_group, case, numbers=(0, 1)):
        super().__init__()
        self.blocks = nn.ModuleDict({str(n): Block(env, ep_group, case) for n in numbers})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


def group(env, rank_lists):
    """NCCL on a GPU, also beside the peer kernels, as in a real job."""
    if env.backend != "peer":
        return env.subgroups(rank_lists)
    return env._cached("data", rank_lists, "nccl")


def mesh(env, rank_lists):
    return DeviceMesh.from_group(group(env, rank_lists), env.device.type)


def layout(ep_size):
    """The lists of all ranks, of expert-parallel ranks and of replicas."""
    everyone = [[0, 1, 2, 3]]
    return everyone, *{1: (ALONE, everyone), 2: (ROWS, COLUMNS), 4: (everyone, ALONE)}[ep_size]


def build(env, case, lists=None, numbers=(0, 1), weights=True, **fsdp_options):
    """The wrapped model, with `whole_weights` or random ones."""
    everyone, partners, replicas = lists or layout(case.ep_size)
    model = Model(env, group(env, partners), case, numbers).to(env.device)
    if weights:
        model.load_state_dict(whole_weights(case.experts), strict=False)
    if case.wrapper == "ddp":
        ep.prepare_ddp(model, expert_dp_group=group(env, replicas))
        return DistributedDataParallel(model, process_group=group(env, everyone))
    if case.bfloat16:
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fsdp_options["mp_policy"] = policy
    meshes = {"mesh": mesh(env, everyone), "expert_mesh": mesh(env, replicas)}
    for block in model.blocks.values():
        unit = block.moe if case.wrapper == "layers" else block
        ep.fully_shard(unit, **meshes | fsdp_options)
    return ep.fully_shard(model, **meshes | fsdp_options)


def batch(rank, micro):
    generator = torch.Generator().manual_seed(10 * rank + micro)
    return torch.randn(TOKENS, HIDDEN, generator=generator)


def whole_weights(experts=8):
    weights = {}
    for number in range(2):
        own = dense.random_weights(HIDDEN, WIDTH, experts, seed=number)
        weights |= {f"blocks.{number}.moe.{name}": weight for name, weight in own.items()}
        weights[f"blocks.{number}.first.weight"] = batch(9, number).T @ batch(8, number) / TOKENS
    return weights


def expected(case, num_ranks=4):
    """The gradients of the mean loss over all ranks and micro-batches, and their norm."""
    return _expected(case.experts, case.experts if case.bfloat16 else 2, case.staged, num_ranks)


@functools.cache
def _expected(experts, top_k, staged, num_ranks):
    weights = definition.leaves(whole_weights(experts))
    for rank in range(num_ranks):
        for micro in range(MICRO_BATCHES):
            x, loss = batch(rank, micro).double(), 0
            for number in range(2):
                moe = {name: weights[f"blocks.{number}.moe.{name}"] for name in dense.NAMES}
                hidden = x @ weights[f"blocks.{number}.first.weight"].T
                parts = hidden[None].chunk(1 + staged, dim=1)
                results = [definition.layer(moe, part, top_k, LOSSES) for part in parts]
                x = x + torch.cat([y[0] for y, _ in results])
                loss += sum(definition.auxiliary_loss(stats, LOSSES) for _, stats in results)
            ((loss + x.square().sum()) / (num_ranks * MICRO_BATCHES)).backward()
    grads = {name: weight.grad for name, weight in weights.items()}
    return grads, torch.cat([grad.flatten() for grad in grads.values()]).norm()


def compare(model, pick, want, dtype, what):
    """`pick(parameter)`, for each parameter, against this rank's part of `want`."""
    __tracebackhide__ = True
    model = getattr(model, "module", model)
    dispatcher = next(iter(model.blocks.values())).moe.dispatcher
    for name, parameter in model.named_parameters():
        have, whole = pick(parameter), want[name].detach()
        if isinstance(have, DTensor):
            assert have.shape == whole.shape, name
            split = distribute_tensor(whole, have.device_mesh, have.placements, src_data_rank=None)
            have, part = have.to_local(), split.to_local().cpu()
        else:
            part = dense.own_part(name, whole, dispatcher.rank, dispatcher.num_ranks)
        assert have is not None and have.shape == part.shape, f"{what}: {name}"
        error = (have.detach().cpu().double() - part).norm()
        assert error <= TOLERANCE[dtype] * part.norm(), f"{what}: {name} is off by {error:.3g}"


@contextlib.contextmanager
def syncing(model, sync):
    if hasattr(model, "no_sync"):
        with contextlib.nullcontext() if sync else model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(sync)
        yield


def accumulate(env, model, case):
    ep.set_aux_loss_scale(model, 1 / MICRO_BATCHES)
    autocast = case.bfloat16 and case.wrapper == "ddp"
    for micro in range(MICRO_BATCHES):
        with syncing(model, not case.no_sync or micro == MICRO_BATCHES - 1):
            with torch.autocast(env.device.type, torch.bfloat16, enabled=autocast):
                y = model(batch(env.rank, micro).to(env.device))
            (y.float().square().sum() / MICRO_BATCHES).backward()


def verify(model, case, num_ranks=4, **clip_options):
    """Compares the gradients, clips them to a quarter and compares again. Returns the norm."""
    want, norm = expected(case, num_ranks)
    dtype = torch.bfloat16 if case.bfloat16 else torch.float32
    compare(model, lambda p: p.grad, want, dtype, case)
    have = ep.clip_grad_norm_(model.parameters(), norm.item() / 4, **clip_options)
    assert have.item() == pytest.approx(norm.item(), rel=TOLERANCE[dtype]), case
    clipped = {name: grad / 4 for name, grad in want.items()}
    compare(model, lambda p: p.grad, clipped, dtype, f"{case}, clipped")
    model.zero_grad()
    return have.item()


def _state(model, optimizer, options):
    weights, moments = get_state_dict(model, optimizer, options=options)
    return {"model_state_dict": weights, "optim_state_dict": moments}


def save(group, folder, model, optimizer, options=None):
    dcp.save(_state(model, optimizer, options), checkpoint_id=folder, process_group=group)


def load(group, folder, model, optimizer, options=None):
    state = _state(model, optimizer, options)
    dcp.load(state, checkpoint_id=folder, process_group=group)
    set_state_dict(model, optimizer, **state, options=options)
