"""PyTorch's own clipping and GradScaler act on the whole model, or the step is refused."""

import itertools
import math

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import ep_layers as ep
from tests.backends import on_ranks
from tests.training import pairs


def in_two_calls(parameters, max_norm, order, foreach=None):
    parameters = list(parameters)
    norm = get_total_norm([parameter.grad for parameter in parameters], order, foreach=foreach)
    clip_grads_with_norm_(parameters, max_norm, norm, foreach)
    return norm


@on_ranks(4)
def test_clipping_takes_the_whole_model_s_norm(env):
    whole = pairs.in_ddp(env, 1)
    pairs.backward(env, whole)
    grads = pairs.gradients(whole)
    flat = torch.cat([grad.flatten().double() for grad in grads])
    ways = [clip_grad_norm_, ep.clip_grad_norm_, in_two_calls]
    for net, clips in [
        (pairs.in_ddp(env, 4), ways),
        (pairs.in_ddp(env, 2), ways[:1]),
        (pairs.in_fsdp(env, 2), ways[:2]),
    ]:
        optimizer = torch.optim.SGD(net.parameters(), lr=0, momentum=0.9)
        orders = (2.0, None), (1.0, True), (math.inf, False), (3.0, None)
        for clip, (order, foreach) in itertools.product(clips, orders):
            optimizer.zero_grad()
            pairs.backward(env, net)
            want = flat.norm(order).item()
            norm = clip(net.parameters(), want / 4, order, foreach=foreach)
            assert norm.item() == pytest.approx(want, rel=1e-5), (clip, order)
            pairs.assert_close(pairs.gradients(net), [grad / 4 for grad in grads])
            optimizer.step()
        kinds = {type(state["momentum_buffer"]).__name__ for state in optimizer.state.values()}
        assert kinds in ({"Tensor"}, {"DTensor"})


@on_ranks(2, "cpu")
def test_only_clipping_communicates_and_every_rank_joins_it(env):
    net = pairs.in_ddp(env)
    experts = net.module[1].experts
    pairs.backward(env, net)
    if env.rank == 0:  # no other norm communicates
        grads = [parameter.grad for parameter in net.parameters()]
        flat = torch.cat([grad.flatten() for grad in grads])
        torch.testing.assert_close(get_total_norm(grads), torch.linalg.vector_norm(flat))
        clip_grad_norm_(net.module[0].parameters(), math.inf)

    # A caller that reduces the local norms itself is obeyed.
    before = pairs.gradients(net)
    clip_grads_with_norm_(net.parameters(), 1.0, torch.tensor(2.0))
    pairs.assert_close(pairs.gradients(net), [grad / 2 for grad in before])

    kept = [grad[:4] if grad.dim() == 3 else grad for grad in pairs.gradients(net)]
    if env.rank == 1:
        experts.zero_grad()
    norm = clip_grad_norm_(net.parameters(), math.inf)
    torch.testing.assert_close(norm, get_total_norm(kept))

    if env.rank == 0:
        experts.down_proj.grad[0, 0, 0] = math.nan
    for order in 2, "inf":
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(net.parameters(), 1.0, order, error_if_nonfinite=True)
    with pytest.raises(ep.InvalidInput, match="norm_type is 0"):
        clip_grad_norm_(net.parameters(), 1.0, 0)


@on_ranks(2)
def test_ranks_that_clip_differently_do_not_step(env):
    net = pairs.in_ddp(env)
    optimizer, unchanged = torch.optim.SGD(net.parameters(), lr=1), pairs.snapshot(net)

    def local_norm():
        return torch.stack([parameter.grad.norm() for parameter in net.parameters()]).norm()

    for logs_first in False, True:
        optimizer.zero_grad()
        pairs.backward(env, net)
        if logs_first:
            clip_grad_norm_(net.parameters(), math.inf)
        norm = local_norm()
        for parameter in net.parameters():
            parameter.grad /= norm
        with pytest.raises(ep.RankMismatch, match=r"differ now.*ep_layers.clip_grad_norm_"):
            optimizer.step()

    optimizer.zero_grad()
    pairs.backward(env, net)
    with pytest.raises(ep.RankMismatch, match="would clip by different norms"):
        clip_grads_with_norm_(net.parameters(), 1.0, local_norm())
    with pytest.raises(ep.RankMismatch, match="rank 0 is clipping, but rank 1 is stepping"):
        optimizer.step() if env.rank else clip_grad_norm_(net.parameters(), 1.0)
    assert unchanged()


@on_ranks(4)
def test_a_grad_scaler_makes_one_decision(env):
    everyone = pairs.groups(env)[0]
    scalers = [
        lambda: torch.amp.GradScaler(env.device.type, 8.0),
        lambda: ShardedGradScaler(env.device.type, 8.0, process_group=everyone),
    ]
    nets = pairs.in_ddp(env, 2), pairs.in_fsdp(env, 2)
    for net, new_scaler, fused in itertools.product(nets, scalers, (False, True)):
        optimizer, scaler = torch.optim.Adam(net.parameters(), fused=fused), new_scaler()
        for overflow in True, False:
            unchanged = pairs.snapshot(net)
            optimizer.zero_grad()
            scaler.scale(net(pairs.tokens(env)).square().mean()).backward()
            grad = getattr(net, "module", net)[1].experts.down_proj.grad
            if overflow and env.rank % 2:  # in one part of the experts, and in its replica
                getattr(grad, "_local_tensor", grad)[0, 0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            assert (unchanged(), scaler.get_scale()) == (overflow, 4.0)
