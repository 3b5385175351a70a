"""Gradients are the whole model's, whatever wraps the layer and whichever passes skip it."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.backends import on_ranks
from tests.training import pairs


@on_ranks(4, "cpu")
def test_wrappers_that_rename_parameters(env):
    whole = pairs.in_ddp(env, 1)
    pairs.backward(env, whole)
    everyone, partners, replicas = pairs.groups(env, 2)

    def prepare(net):
        return ep.prepare_ddp(net, expert_dp_group=replicas)

    def around_experts(net):
        net[1].experts = checkpoint_wrapper(prepare(net)[1].experts)
        return net

    def in_ddp(net):
        return DistributedDataParallel(net, process_group=everyone)

    for wrap in [
        lambda net: in_ddp(prepare(checkpoint_wrapper(net))),
        lambda net: in_ddp(checkpoint_wrapper(prepare(net))),
        lambda net: in_ddp(nn.Sequential(net[0], checkpoint_wrapper(prepare(net[1])))),
        lambda net: in_ddp(around_experts(net)),
        lambda net: in_ddp(torch.compile(prepare(net), backend="eager")),
        lambda net: torch.compile(in_ddp(prepare(net)), backend="eager"),
    ]:
        net = wrap(pairs.model(env, partners))
        pairs.backward(env, net)
        pairs.assert_close(pairs.gradients(net), pairs.gradients(whole))
        pairs.assert_close(pairs.whole(net), pairs.whole(whole))


class Skipping(nn.Module):
    def __init__(self, env, ep_group):
        super().__init__()
        self.first, first_layer = pairs.model(env, ep_group)
        self.layers = nn.ModuleList([first_layer, copy.deepcopy(first_layer)])

    def forward(self, x, chosen, reentrant=False):
        x = self.first(x)
        for layer in (self.layers[number] for number in chosen):
            x = x + (checkpoint(layer, x, use_reentrant=True) if reentrant else layer(x)) / 8
        return {"y": x}


@on_ranks(4)
def test_passes_that_skip_a_layer(env):
    replica = env.rank // 2
    options = {"ddp": {"find_unused_parameters": True}}
    nets = [pairs.in_ddp(env, size, Skipping, **options) for size in (2, 1)]
    for micro_batches in [
        [[0, 1], []],  # all skip both in the pass that synchronizes
        [[replica]],  # the replicas run different layers
        [[0] * replica, [0] * (1 - replica)],  # and none runs the second
        [[1, 0]],
    ]:
        for net in nets:
            net.zero_grad()
            for step, chosen in enumerate(micro_batches, 1):
                with contextlib.nullcontext() if step == len(micro_batches) else net.no_sync():
                    net(pairs.tokens(env, step), chosen)["y"].square().sum().backward()
            torch.optim.SGD(net.parameters(), lr=0).step()
        pairs.assert_close(*map(pairs.gradients, nets))

    # DDP is not needed where only the experts train, and could not take a layer used twice.
    everyone, partners, replicas = pairs.groups(env, 2)
    nets = [Skipping(env, partners).requires_grad_(False), Skipping(env, None)]
    for layer in nets[0].layers:
        layer.experts.requires_grad_(True)
    ep.prepare_ddp(nets[0], expert_dp_group=replicas)
    with pytest.raises(ep.InvalidInput, match="only the experts train"):
        DistributedDataParallel(nets[0], process_group=everyone)
    for net in nets:
        x = pairs.tokens(env).requires_grad_()
        net(x, [0, 1, 0], reentrant=True)["y"].square().sum().backward()
    for have, want in zip(*map(pairs.gradients, nets), strict=True):
        if have is not None:
            pairs.assert_close([have], [torch.stack(env.gather(want)).mean(0)])


@on_ranks(4)
def test_fsdp_s_divide_factor_reaches_the_experts(env):
    whole = pairs.in_ddp(env, 1)
    pairs.backward(env, whole)
    for ep_size, everywhere in (4, True), (2, True), (2, False), (1, False):
        net, seen = pairs.in_fsdp(env, ep_size), []
        net[1].experts.set_all_reduce_hook(seen.append)
        for factor in 1.0, 6.0:
            units = [part for part in net.modules() if isinstance(part, fsdp.FSDPModule)]
            for unit in units if everywhere else [net]:
                unit.set_gradient_divide_factor(factor)
                unit.set_force_sum_reduction_for_comms(True)
            net.zero_grad()
            pairs.backward(env, net)
            want = [grad * 4 / factor for grad in pairs.gradients(whole)]
            pairs.assert_close(pairs.gradients(net), want)
        assert len(seen) == 2


@on_ranks(2, "cpu")
def test_experts_that_fsdp_ignores_must_be_frozen(env):
    mesh = DeviceMesh.from_group(env.group, "cpu")
    for trains in True, False:
        net = pairs.model(env, env.group)
        experts = net[1].experts.requires_grad_(trains)
        fsdp.fully_shard(net, mesh=mesh, ignored_params={*experts.parameters()})
        pairs.backward(env, net)
        unchanged = pairs.snapshot(net)
        refusal = pytest.raises(ep.InvalidInput, match="FSDP ignores experts")
        with refusal if trains else contextlib.nullcontext():
            torch.optim.SGD(net[0].parameters(), lr=0.1).step()
        assert unchanged() == trains
