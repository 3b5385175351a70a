"""Activation checkpointing, in both styles and selective, around calls that overlap."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from tests.backends import NO_GROUP, on_ranks
from tests.modules.cases import Case, Trial, saving, with_many_options
from tests.modules.traces import transfers_logged

DISPATCH, COMBINE = "ep_layers.dispatch.default", "ep_layers.combine.default"
# The transports and the statistics use these too, in work that recompute skips.
OTHERS = "aten.mm.default", "aten.sum.dim_IntList", "aten.index_select.default"
SELECTIVE = {"reentrant": False, "saved": (DISPATCH, COMBINE, *OTHERS), "tokens": (16, 0)}


@on_ranks([2, NO_GROUP])
def test_selective_checkpointing_matches_the_dense_layer(env):
    for case, options in [
        (Case(**SELECTIVE), {}),
        (Case(**SELECTIVE, static=True, padding=True, autocast=True), {"num_chunks": 3}),
        (Case(**SELECTIVE, routing="given"), {"recompute_dispatch": True}),
        (Case(**SELECTIVE), {"mode": "low_latency", "max_tokens_per_rank": 8, "num_chunks": 2}),
    ]:
        print(case, options)
        Trial(env, case, **options).run()


@on_ranks(2)
@pytest.mark.parametrize(("num_chunks", "custom"), [(2, False), (1, True)])
def test_recompute_repeats_only_the_transfers_that_were_not_saved(env, num_chunks, custom):
    options = {"aux_loss_coeff": 0.5, "capacity_factor": 1.0, "num_chunks": num_chunks}
    layer = with_many_options(env, custom, **options)
    layer.router.weight.data[1] = layer.router.weight.data[0]  # tied scores
    torch.manual_seed(1 + env.rank)
    x = torch.randn(7 + env.rank, 32, device=env.device, requires_grad=True)

    def block(x):
        """Three calls: two interleaved, and one with callbacks."""
        started = [layer.start(part) for part in x.chunk(2)]
        finishes = [run_experts() for run_experts in started]
        y = torch.cat([finish() for finish in finishes])
        return layer(y, on_dispatch=torch.sin, on_combine=torch.cos).tanh()

    def step(**options):
        layer.zero_grad()
        x.grad, log = None, []
        y = checkpoint(block, x, **options) if options else block(x)
        with transfers_logged(layer.dispatcher, log):
            y.square().sum().backward()
        ep.check(layer)
        grads = [leaf.grad for leaf in (x, *layer.parameters())]
        again = [log.count(start) / (3 * num_chunks) - 1 for start in ("<out", "<back")]
        return copy.deepcopy((y.detach(), grads, ep.router_stats(layer))), again

    want, _ = step()
    for saved, repeats in [
        (None, [1, 1]),
        ((), [1, 1]),
        (OTHERS, [1, 1]),
        ((DISPATCH,), [0, 1]),
        ((COMBINE,), [1, 0]),
        ((DISPATCH, COMBINE, *OTHERS), [0, 0]),
    ]:
        options = {"context_fn": saving(saved)} if saved else {}
        have, again = step(use_reentrant=saved is None, **options)
        assert again == repeats, saved
        torch.testing.assert_close(have, want)


@on_ranks(2)
def test_a_refused_call_stays_in_step(env):
    layer = Trial(env, Case(static=True)).layer
    x = torch.randn(4, 64 + env.rank, device=env.device, dtype=torch.bfloat16, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=False, context_fn=saving([DISPATCH]))
    y.sum().backward()
    with pytest.raises(ep.InvalidInput, match="on rank 1"):
        ep.check(layer)


@pytest.mark.parametrize("saved", [DISPATCH, COMBINE])
def test_rows_live_until_backward_only_if_they_are_saved(saved):
    layer, rows = ep.EPMoELayer(8, 8, 2, 1, renormalize=True), []
    layer.experts.register_forward_pre_hook(
        lambda _, given: rows.append(weakref.ref(given[0].tokens.untyped_storage()))
    )
    x = torch.randn(4, 8, requires_grad=True)
    gc.disable()
    try:
        y = checkpoint(layer, x, use_reentrant=False, context_fn=saving([saved]))
        assert (rows[0]() is not None) == (saved == DISPATCH)
        y.sum().backward()
        assert [row() for row in rows] == [None, None]
    finally:
        gc.enable()


def test_a_saved_result_may_not_change():
    layer, x = ep.EPMoELayer(8, 8, 2, 1, renormalize=True), torch.randn(4, 8, requires_grad=True)
    options = {"use_reentrant": False, "context_fn": saving([COMBINE])}
    y = checkpoint(lambda x: layer(x).add_(x).sin(), x, **options)
    with pytest.raises(ep.EPError, match="changed in place"):
        y.sum().backward()
