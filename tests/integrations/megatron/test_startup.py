"""The three ways of turning ep_layers on, and what they refuse."""

import argparse
import contextlib
import dataclasses
import io
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.integrations.megatron import add_arguments, enable, monitor, support, swap
from tests.backends import on
from tests.integrations.megatron.compare import FLEX, forward_backward, new_layer
from tests.integrations.megatron.world import Layout, megatron_version, models, parse

pytestmark = on("cpu")


def is_ours(layer):
    return type(layer.token_dispatcher).__module__.startswith("ep_layers")


def test_the_latest_command_line_decides(env):
    try:
        parse("--moe-ep-layers", "--moe-ep-layers-expert-alignment", "4")
        assert new_layer(env, **FLEX).token_dispatcher.dispatcher.expert_alignment == 4
        parse("--moe-ep-layers-expert-alignment", "4")
        assert not is_ours(new_layer(env))

        parser = add_arguments(add_arguments(argparse.ArgumentParser(add_help=False)))
        argparse.ArgumentParser(parents=[parser]).parse_args(["--moe-ep-layers"])
        assert is_ours(new_layer(env))
        parser.parse_args([])
        assert not is_ours(new_layer(env))
        for words in ["--moe-ep-layers-fused-experts"], ["--moe-ep-layers-redundant-experts", "1"]:
            argparse.ArgumentParser(parents=[parser]).parse_args(words)
            assert type(new_layer(env).token_dispatcher).__name__ == "FusedDispatcher"
            parser.parse_args([])
        parser.set_defaults(moe_ep_layers=True)
        parser.parse_args([])
        assert is_ours(new_layer(env))
    finally:
        parse()


def test_config_fields_survive_replace(env):
    config = models.make_config(env, Layout(), ours=True, moe_ep_layers_num_sms=6)
    layer = models.make_layer(env, dataclasses.replace(config, moe_router_topk=3))
    assert layer.token_dispatcher.dispatcher.num_sms == 6
    assert not is_ours(models.make_layer(env, dataclasses.replace(config, moe_ep_layers=False)))


def test_flex_flags_need_no_deepep_and_give_their_sm_count(env):
    names = ["moe_deepep_num_sms"]
    if megatron_version() >= (0, 21):
        names.append("moe_flex_dispatcher_num_sms")
    for name in names:
        flex = FLEX | {"moe_ep_layers": True, name: 10}
        for own, count in ({}, 10), ({"moe_ep_layers_num_sms": 6}, 6):
            assert new_layer(env, **flex, **own).token_dispatcher.dispatcher.num_sms == count
    with pytest.raises(ImportError, match="DeepEP"):
        new_layer(env, **FLEX)


def test_enable_refuses_and_changes_nothing(env):
    with pytest.raises(ep.InvalidInput, match="Linear holds no MoELayer"):
        enable(torch.nn.Linear(2, 2))
    good, bad = new_layer(env), new_layer(env)
    with pytest.raises(ep.InvalidInput, match=r"unknown options \['sms'\].*num_sms"):
        enable(good, sms=4)
    with pytest.raises(ep.InvalidInput, match="--moe-ep-layers-transport pigeon"):
        enable(good, transport="pigeon")
    with pytest.raises(ep.InvalidInput, match="--moe-ep-layers-expert-alignment -4"):
        enable(good, expert_alignment=-4)
    bad.config.batch_invariant_mode = True
    with pytest.raises(ep.InvalidInput, match="--batch-invariant-mode"):
        enable([good, bad])
    assert not is_ours(good)


def test_what_cannot_work_is_refused_by_name(env):
    for name, value, flag in [
        ("moe_megakernel_backend", "mok", "--moe-megakernel-backend"),
        ("moe_expert_rank_capacity_factor", 1.5, "--moe-expert-rank-capacity-factor"),
        ("moe_dispatch_fwd_dtype", "mxfp8", "--moe-dispatch-fwd-dtype"),
        ("transformer_impl", "inference_optimized", "--transformer-impl"),
        ("cuda_graph_impl", "local", "--cuda-graph-impl local over whole MoE layers"),
        ("moe_ep_layers_dequantize", False, "--moe-ep-layers-dequantize false"),
    ]:
        config = models.make_config(env, Layout(), ours=True)
        setattr(config, name, value)
        with pytest.raises(ep.InvalidInput, match=flag):
            models.make_layer(env, config)
    if megatron_version() >= (0, 21):
        fields = {field.name: field.default for field in dataclasses.fields(config)}
        assert all(fields[name] == off for name, (off, _) in support._REFUSED.items())


def test_a_missed_layer_fails_on_every_rank(env):
    layers = [new_layer(env, ours=True)]
    swap.verify(layers)
    swap.verify(layers if env.rank else [])
    with pytest.raises(ep.InvalidInput, match="no rank has an MoE layer"):
        swap.verify(torch.nn.Linear(2, 2))
    if env.rank == 2:
        layers[0].token_dispatcher = new_layer(env).token_dispatcher
    with pytest.raises(ep.InvalidInput, match="1 MoE layers across the ranks"):
        swap.verify(layers)


def test_another_version_warns_and_a_missing_seam_is_named(env):
    from megatron.core import package_info
    from megatron.core.transformer.moe import moe_utils

    check = support.check_megatron.__wrapped__
    with mock.patch.object(package_info, "__version__", "0.99.0"):
        with pytest.warns(UserWarning, match=r"0\.16\.1 and 0\.21\.0, and this is 0\.99\.0"):
            check()
        with mock.patch.dict(vars(moe_utils)):
            del moe_utils.get_capacity
            with pytest.raises(ep.EPError, match=r"get_capacity, which megatron-core 0\.99\.0"):
                check()


@pytest.mark.parametrize("layout", [Layout(pp=2, ep=2)], ids=["stages"])
@pytest.mark.parametrize("first_stage_is_dense", [True, False])
def test_rank_0_logs_one_line(env, layout, first_stage_is_dense):
    monitor._announced = False
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        if not (first_stage_is_dense and env.rank < 2):
            config = models.make_config(env, layout, ours=True)
            for _ in range(2):
                forward_backward(env, models.make_layer(env, config))
        torch.distributed.barrier()
        monitor.check()
        monitor.check()
    first, *others = env.gather(printed.getvalue())
    assert first.count("\n") == 1
    assert all(word in first for word in ("collective transport", "SMs", "window"))
    assert not any(others)


@pytest.mark.parametrize("layout", [Layout(), Layout(ep=2)], ids=["alone", "replicas"])
def test_errors_are_raised_before_the_optimizer_steps(env, layout):
    config = models.make_config(env, layout, ours=True)
    chunks = models.make_model(env, config)
    optimizer = models.make_optimizer(config, chunks)
    models.train(env, config, chunks)
    before = [parameter.detach().clone() for parameter in chunks[0].parameters()]

    # Combine does not wait for the host, so its error stays pending.
    dispatcher = models.moe_layers(*chunks)[0].token_dispatcher.dispatcher
    got = dispatcher.dispatch(torch.ones(1, 4), torch.tensor([[0]]), torch.ones(1, 1))
    dispatcher.combine(torch.ones(99, 4) if env.rank == 1 else got.tokens, got.plan)
    with pytest.raises(ep.InvalidInput, match="on rank 1, combine was given 99 rows"):
        optimizer.step()
    assert all(map(torch.equal, before, chunks[0].parameters()))
    optimizer.step()
    assert not all(map(torch.equal, before, chunks[0].parameters()))


def test_an_overflow_is_raised_before_the_experts_run(env):
    layer = new_layer(env)
    enable(layer, max_tokens_per_rank=64, max_recv_rows=3)
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows"):
        forward_backward(env, layer)
