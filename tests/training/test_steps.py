"""No optimizer steps on gradients that are known to be wrong."""

import contextlib
import io

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import ep_layers as ep
from tests.backends import NO_GROUP, on_ranks
from tests.training import pairs, setups

STATIC = {"max_tokens_per_rank": pairs.TOKENS, "max_recv_rows": 40}


def run(env, net, overflows):
    """The first replica may overflow. Eight tokens a rank cannot."""
    net(pairs.tokens(env)[: pairs.TOKENS if overflows else 8]).square().mean().backward()


@on_ranks(4)
def test_no_replica_steps_after_a_failed_transfer(env):
    nets = [pairs.in_ddp(env, size, **STATIC) for size in (2, 1)] + [
        pairs.in_fsdp(env, 2, **STATIC)
    ]
    frozen = pairs.model(env, pairs.groups(env, 2)[1], **STATIC)
    frozen[1].requires_grad_(False)
    nets.append(pairs.in_ddp(env, 2, lambda *_: frozen))
    for net in nets:
        optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1)
        scaler = torch.amp.GradScaler(env.device.type, 1.0)
        scaler.scale(torch.ones((), device=env.device))

        def passes(net=net):
            run(env, net, env.rank < 2)

        for way in [
            lambda: (passes(), optimizer.step()),  # noqa: B023
            lambda: optimizer.step(passes),  # noqa: B023
            lambda: (passes(), ep.check(net), optimizer.step()),  # noqa: B023
            lambda: (passes(), scaler.step(optimizer)),  # noqa: B023
        ]:
            unchanged = pairs.snapshot(net)
            with pytest.raises(ep.CapacityExceeded, match="max_recv_rows is 40"):
                way()
            with pytest.raises(ep.CapacityExceeded):
                optimizer.step()  # the gradients are still those
            assert unchanged()
            optimizer.zero_grad()

        # A loop that catches the error skips the zero_grad() after its step.
        for overflows, words in (env.rank < 2, "is 40"), (False, "is 40.*call zero_grad"):
            run(env, net, overflows)
            with pytest.raises(ep.CapacityExceeded, match=words):
                optimizer.step()
        assert unchanged()
        for parameter in net.parameters():
            parameter.grad = None
        run(env, net, False)
        optimizer.step()
        assert not unchanged() and all(weight.isfinite().all() for weight in pairs.whole(net))


@on_ranks(4)
def test_nor_with_zero_grad_between_the_passes(env):
    """FSDP2 then shows its gathered parameters, not the optimizer's."""
    net = pairs.in_fsdp(env, 2, {"reshard_after_forward": False}, **STATIC)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    loss = net(pairs.tokens(env)[: pairs.TOKENS if env.rank < 2 else 8]).mean()
    optimizer.zero_grad()
    loss.backward()
    with pytest.raises(ep.CapacityExceeded):
        optimizer.step()


@on_ranks(4, "cpu")
def test_steps_inside_backward_are_refused_with_prepare_ddp(env):
    from torch.distributed.optim import _apply_optimizer_in_backward as apply  # slow to import

    _, partners, replicas = pairs.groups(env, 2)
    net = ep.prepare_ddp(pairs.model(env, partners), expert_dp_group=replicas)
    unchanged = pairs.snapshot(net)
    apply(torch.optim.SGD, net[0].parameters(), {"lr": 1})
    with pytest.raises(ep.InvalidInput, match="would step its optimizers inside the backward"):
        pairs.in_ddp(env, 2, lambda *_: net)
    net.requires_grad_(False)[1].experts.requires_grad_(True)
    apply(torch.optim.SGD, net[1].experts.parameters(), {"lr": 1})
    with pytest.raises(ep.InvalidInput, match="SGD steps inside the backward pass"):
        pairs.backward(env, net)
    assert unchanged()


@on_ranks(4, "cpu")
def test_clipping_raises_on_every_stage(env):
    partners, stages = env.subgroups(setups.ROWS), env.subgroups(setups.COLUMNS)
    net = pairs.model(env, partners, **STATIC) if env.rank < 2 else nn.Linear(16, 16)
    run(env, net, True)
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows is 40"):
        ep.clip_grad_norm_(net.parameters(), 1.0, pp_mesh=DeviceMesh.from_group(stages, "cpu"))


def test_an_optimizer_of_the_weights_around_a_layer_does_not_step():
    net = nn.Sequential(nn.Linear(16, 16), ep.EPMoELayer(16, 32, 8, 2, **STATIC))
    optimizer, unchanged = torch.optim.SGD(net[0].parameters(), lr=1), pairs.snapshot(net)
    net(torch.randn(pairs.TOKENS, 16)).sum().backward()
    with pytest.raises(ep.CapacityExceeded):
        optimizer.step()
    assert unchanged()


@on_ranks(NO_GROUP, "cpu peer")
def test_an_auxiliary_loss_needs_its_scale_with_accumulation_or_a_scaler(env):
    net = pairs.model(env, None, aux_loss_coeff=0.1)
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
    for discard in optimizer.zero_grad, net.zero_grad, optimizer.step, optimizer.step:
        pairs.backward(env, net)
        discard()
    (net(pairs.tokens(env)) + net(pairs.tokens(env))).sum().backward()  # one pass, two calls
    optimizer.step()
    optimizer.zero_grad()

    unchanged = pairs.snapshot(net)
    for _ in range(2):
        pairs.backward(env, net)
    with pytest.raises(ep.InvalidInput, match=r"were accumulated.*set_aux_loss_scale"):
        optimizer.step()
    optimizer.zero_grad()
    scaler = torch.amp.GradScaler(env.device.type)
    scaler.scale(net(pairs.tokens(env)).sum()).backward()
    with pytest.raises(ep.InvalidInput, match="a GradScaler is in use"):
        scaler.step(optimizer)
    assert unchanged()

    optimizer.zero_grad()
    ep.set_aux_loss_scale(net, 1)
    for _ in range(2):
        pairs.backward(env, net)
    optimizer.step()
    assert not unchanged()


@on_ranks(NO_GROUP, "cpu peer")
def test_auxiliary_losses_are_only_counted_in_evaluation(env):
    plain, net = (pairs.model(env, None, aux_loss_coeff=c, z_loss_coeff=c) for c in (0, 100))
    for each in plain, net.eval():
        pairs.backward(env, each)
    pairs.assert_close(pairs.gradients(net), pairs.gradients(plain))
    assert ep.router_stats(net)["1"]["aux_loss"] > 0


@on_ranks(2)
def test_a_second_derivative_raises(env):
    for fused in None, False:
        net = pairs.model(env, env.group, fused=fused)
        x = pairs.tokens(env).requires_grad_()
        with pytest.raises(ep.InvalidInput, match="no second derivative"):
            torch.autograd.grad((x + net(x)).sum(), x, create_graph=True)
        pairs.backward(env, net)
        ep.check(net)


def test_one_route_a_token_needs_a_choice_of_renormalize():
    with pytest.raises(ep.InvalidInput, match=r"top_k is 1.*renormalize=False"):
        ep.EPMoELayer(8, 8, 4, 1)
    layer = ep.EPMoELayer(8, 8, 4, 1, renormalize=False)
    layer(torch.randn(5, 8)).sum().backward()
    assert layer.router.weight.grad.any()


@on_ranks(2, "cpu")
def test_optimizers_that_mix_the_ranks_parameters_are_refused(env):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    net = pairs.in_ddp(env)
    pairs.backward(env, net)
    unchanged = pairs.snapshot(net)
    sharded = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, process_group=env.group)
    for action in sharded.step, lambda: ep.prepare_optimizer(sharded):
        with pytest.raises(ep.InvalidInput, match="would broadcast experts"):
            action()
    with pytest.raises(ep.InvalidInput, match="LBFGS takes dot products"):
        torch.optim.LBFGS(net.parameters()).step(lambda: torch.ones(()))
    assert unchanged()


@on_ranks(2, "cpu")
def test_optimizers_with_a_global_statistic_get_no_split_experts(env):
    def named(name, base=torch.optim.SGD):
        return type(name, (base,), {})

    split, whole = pairs.model(env, env.group), pairs.model(env, None)
    refused = [named(name) for name in ("Prodigy", "DAdaptAdam", "DoG", "SAM", "GSAM", "AliG")]
    for kind in *refused, named("Mine", named("SAM")):
        with pytest.raises(ep.InvalidInput, match=f"{kind.__name__} takes dot products or norms"):
            kind(split.parameters())
        kind(whole.parameters())
        dense = kind(split[0].parameters())
        with pytest.raises(ep.InvalidInput, match="only some of the experts"):
            dense.add_param_group({"params": split[1].parameters()})
    for kind in named("LDoG", named("DoG")), named("AdamSmall"), named("BSAM"):
        kind(split.parameters())

    split[1].experts.requires_grad_(False)
    optimizer = named("Prodigy")(split.parameters())
    split[1].experts.requires_grad_(True)
    pairs.backward(env, split)
    unchanged = pairs.snapshot(split)
    with pytest.raises(ep.InvalidInput, match="Prodigy takes dot products or norms"):
        optimizer.step()
    assert unchanged()
    optimizer.zero_grad()


@on_ranks(2, "peer")
def test_a_routine_step_does_not_wait_for_the_gpu(env):
    net = pairs.in_ddp(env)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for clips in True, False:
        for number in range(4):
            pairs.backward(env, net)
            torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
            try:
                if clips:
                    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            optimizer.zero_grad()

    # A rank that departs from its routine does read what the others sent.
    for departure, words in [
        (lambda: torch.save(net.state_dict(), io.BytesIO()), r"ranks \[0\] pickled"),
        (lambda: net.module[1].router.weight.grad.mul_(2), "differ now"),
    ]:
        pairs.backward(env, net)
        if env.rank == 0:
            departure()
        with pytest.raises(ep.EPError, match=words) if env.rank == 0 else contextlib.nullcontext():
            optimizer.step()
        optimizer.zero_grad()


@on_ranks(2, "cpu")
def test_a_model_whose_group_is_destroyed_stops_no_other_model_s_step(env):
    group = env.fresh_group()
    old = pairs.model(env, group)
    pairs.backward(env, old)
    torch.distributed.destroy_process_group(group)
    net = nn.Linear(pairs.HIDDEN, 1)
    unchanged = pairs.snapshot(net)
    pairs.backward(env, net)
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert not unchanged()
