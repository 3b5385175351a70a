"""A whole EPMoELayer in low-latency mode, against a dense one in float64."""

import pytest
import torch
import torch.nn.functional as F

import ep_layers as ep
from tests.backends import ON_GPU, on, on_ranks, skip_unless_gpu_has
from tests.modules import cases
from tests.reference import Case, quantize
from tests.trip import LOW_LATENCY, make_dispatcher

HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 32, 8, 2
TOKENS = (16, 1, 0, 5)


def _layer(env, dtype):
    """The layer in normal mode, and all experts' weights."""
    layer = ep.EPMoELayer(
        HIDDEN, WIDTH, EXPERTS, TOP_K, dispatcher=make_dispatcher(env, Case(), timeout=60)
    ).to(env.device, dtype)
    mine = [layer.experts.gate_up_proj.detach(), layer.experts.down_proj.detach()]
    return layer, [torch.cat(parts).double() for parts in zip(*env.gather(mine), strict=True)]


def _tokens(rank, step, dtype):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(TOKENS[rank], HIDDEN, generator=generator).to(dtype)


def _dense(x, rows, router, gate_up, down):
    """The output, and the routes. The router sees x, and the experts `rows`."""
    logits, ids = (x @ router.T).topk(TOP_K)
    gates = torch.zeros(len(x), EXPERTS, dtype=x.dtype).scatter(1, ids, logits.softmax(-1))
    gate, up = (rows @ gate_up.mT).chunk(2, dim=-1)
    return torch.einsum("te,eth->th", gates, (F.silu(gate) * up) @ down.mT), ids


@torch.no_grad()
def _replay(env, quantization):
    layer, experts = _layer(env, torch.bfloat16)
    decoder = make_dispatcher(env, LOW_LATENCY.but(quantization=quantization), timeout=60)
    x, graph = _tokens(env.rank, 0, torch.bfloat16).to(env.device), torch.cuda.CUDAGraph()
    with ep.use_dispatcher(layer, decoder):
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    results = []
    for step in range(1, 5):
        fresh = _tokens(env.rank, step, torch.bfloat16)
        x.copy_(fresh)
        graph.replay()
        rows = quantize(fresh, quantization)[2] if quantization else fresh
        router = layer.router.weight.cpu().double()
        results.append((y.cpu(), *_dense(fresh.double(), rows.double(), router, *experts)))
        layer(x)  # a prefill between the steps
    ep.check(layer)
    return results


@on(ON_GPU)
@pytest.mark.parametrize("quantization", [None, "fp8_block128"])
def test_the_whole_layer_replays_in_a_graph_with_new_routing(ranks, quantization):
    skip_unless_gpu_has("grouped GEMM")
    by_rank = ranks.run(_replay, 4, quantization)
    for results in by_rank:
        for y, expected, _ in results:
            errors = (y - expected).norm(dim=1) / expected.norm(dim=1)
            assert (errors < 0.02).all(), errors
    assert len({str(ids.tolist()) for _, _, ids in by_rank[0]}) == 4


@on_ranks(4)
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["kept", "recomputed", "reentrant"])
def test_gradients_with_and_without_recompute(env, reentrant):
    case = cases.Case(TOKENS, HIDDEN, WIDTH, dtype=torch.float32, reentrant=reentrant)
    trial = cases.Trial(env, case)
    with ep.use_dispatcher(trial.layer, make_dispatcher(env, LOW_LATENCY, timeout=60)):
        trial.run()
