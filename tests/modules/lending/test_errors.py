"""With the further transfers of lending, a mistake on one rank still reaches all, in step."""

import contextlib
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.modules.experts.eager import EagerSegments
from ep_layers.transport.connection import Connection
from ep_layers.transport.stats import TransferStats
from tests.backends import on_ranks
from tests.modules.cases import Scaling, poison
from tests.modules.lending.skewed import Skewed, eager_to_lend

STATIC = {"max_tokens_per_rank": 40, "max_recv_rows": 200}
SHAPES = pytest.mark.parametrize(
    "options", [{}, STATIC, STATIC | {"num_chunks": 2}], ids=["dynamic", "static", "chunks"]
)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"redundant_experts": n}, "must be an integer from 0") for n in (-1, 1.5, True, None)),
        ({"redundant_experts": 4097}, "4096 slots in all; with 1 ranks, lower it to 4096"),
        ({"num_experts": 8193}, "the limit is 8192"),
        ({"experts": Scaling()}, "redundant_experts is for the layer's own experts"),
    ],
)
def test_bad_options_are_refused(options, words):
    sizes = {"hidden_size": 8, "moe_ffn_hidden_size": 8, "num_experts": 2, "top_k": 2}
    with pytest.raises(ep.InvalidInput, match=words):
        ep.EPMoELayer(**sizes | {"redundant_experts": 1, "device": "meta"} | options)


def fail(trial, error, words, call):
    """`call(x, ids)` and its backward pass fail on every rank, and the next step is right."""
    inputs = trial.device_inputs()
    with eager_to_lend(), pytest.raises(error, match=words):
        call(inputs["x"], inputs["ids"]).sum().backward()
        ep.check(trial.layer)
    trial.run()


def on_rank_one(env, *patch, **how):
    return mock.patch.object(*patch, **how) if env.rank == 1 else contextlib.nullcontext()


@on_ranks(2, "cpu peer")
@SHAPES
def test_bad_arguments(env, options):
    trial = Skewed(env, options, tokens=(40, 9))
    layer = trial.layer
    for bad in 6, -2:
        words = rf"rank 1 routes token 0 to expert {bad}, but there are 6 experts; use 0 to 5"
        fail(trial, ep.InvalidInput, words, lambda x, ids, b=bad: layer(x, ids * 0 + env.rank * b))
    fail(trial, ep.InvalidInput, "rank 1.*hidden_size", lambda x, ids: layer(x[:, env.rank :], ids))


@on_ranks(2, "cpu peer")
def test_slots_that_a_failed_dispatch_left_empty_repay_nothing(env):
    trial = Skewed(env, STATIC, torch.bfloat16, tokens=(40, 9))
    trial.run()
    trial.layer.zero_grad()
    inputs = trial.device_inputs()
    inputs["ids"][0, 0] = 6
    y = trial.layer(inputs["x"], inputs["ids"])
    poison(env.device)
    y.backward(inputs["grad"])
    with pytest.raises(ep.InvalidInput, match="expert 6"):
        ep.check(trial.layer)
    assert not any(weight.grad.any() for weight in trial.layer.experts.parameters())


@on_ranks(2, "cpu peer")
@pytest.mark.parametrize("options", [{}, STATIC, {"num_chunks": 3}], ids=repr)
def test_an_exception_on_one_rank(env, options):
    trial = Skewed(env, options | {"fused": False}, tokens=(40, 9))
    layer, boom = trial.layer, {"side_effect": KeyError("boom")}
    for patch in (layer.router, "forward"), (layer.experts, "matrices"), (EagerSegments, "up"):

        def call(x, ids, patch=patch):
            with on_rank_one(env, *patch, **boom):
                y = layer(x, ids)
            ep.check(layer)
            return y

        with eager_to_lend(), pytest.raises((KeyError, ep.InvalidInput), match="boom"):
            call(*[trial.device_inputs()[name] for name in ("x", "ids")])
        with contextlib.suppress(ep.InvalidInput):  # rank 1 may have kept its own refusal
            ep.check(layer)
        trial.run()


@on_ranks(2, "cpu peer")
@pytest.mark.parametrize("way", [{}, {"fused": False}, {"num_chunks": 2}], ids=repr)
def test_a_rank_that_fails_at_once_refuses_every_transfer_up_to_the_dispatch(env, way):
    """On the kernels, one refusal too few or too many would leave the ranks out of step."""
    trial, names = Skewed(env, way, torch.bfloat16, tokens=(40, 9)), []
    inputs, begin = trial.device_inputs(), TransferStats.begin

    def noted(stats, name):
        names.append(name.removesuffix(".start"))
        return begin(stats, name)

    with mock.patch.object(TransferStats, "begin", noted):
        trial.run()
    with (
        on_rank_one(env, trial.layer.router, "forward", side_effect=KeyError("boom")),
        mock.patch.object(
            Connection, "refuse", autospec=True, side_effect=Connection.refuse
        ) as spy,
        pytest.raises((KeyError, ep.InvalidInput), match="boom"),
    ):
        trial.layer(inputs["x"], inputs["ids"])
    assert spy.call_count == env.rank * (names.index("dispatch") + 1)
    with contextlib.suppress(ep.InvalidInput):
        ep.check(trial.layer)
    trial.run()


@on_ranks(2, "cpu peer")
@SHAPES
def test_a_rank_without_memory(env, options):
    trial = Skewed(env, options | {"fused": False}, tokens=(40, 9))
    full = {"side_effect": torch.OutOfMemoryError("full")}
    for name in "up", "down_backward":
        inputs = trial.device_inputs()
        with eager_to_lend(), on_rank_one(env, EagerSegments, name, **full):
            trial.layer(inputs["x"], inputs["ids"]).sum().backward()
        with pytest.raises(ep.CapacityExceeded, match="rank 1 ran out of memory"):
            ep.check(trial.layer)
        trial.run()


@on_ranks(2, "cpu peer")
def test_ranks_must_agree_on_the_slots_and_on_what_is_frozen(env):
    with pytest.raises(ep.RankMismatch, match="has redundant_experts"):
        Skewed(env, {"redundant_experts": env.rank}).run()
    trial = Skewed(env)
    weight, inputs = trial.layer.experts.down_proj, trial.device_inputs()
    weight.requires_grad_(env.rank == 0)
    with eager_to_lend():
        trial.layer(inputs["x"], inputs["ids"]).sum().backward()
    with pytest.raises(ep.RankMismatch, match="of what is not frozen"):
        ep.check(trial.layer)
    assert env.rank or weight.grad.isnan().all()


@on_ranks(2, "nccl")
def test_gpus_that_cannot_map_each_other_refuse(env):
    with pytest.raises(ep.InvalidInput, match="GPUs lend only through each other's memory"):
        Skewed(env).run()
