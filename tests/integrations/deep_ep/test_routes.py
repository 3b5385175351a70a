"""The kernels of the index work give the bits of its PyTorch form, which the other tests check."""

import pytest
import torch

from ep_layers.integrations.deep_ep import routes, rows
from tests.integrations.deep_ep.world import same_bits

pytestmark = pytest.mark.gpu


def results(device, place, num_tokens, top_k, dtype):
    random = torch.Generator().manual_seed(0)
    num_experts = place.num_local * place.num_ranks
    ids = torch.randint(-2, num_experts + 1, (num_tokens, top_k), generator=random, dtype=dtype)
    weights = torch.rand(num_tokens, top_k, generator=random)
    scales = torch.rand(5, num_tokens, generator=random).T
    sources = torch.randint(place.num_ranks, (num_tokens,), generator=random).sort().values
    ids, weights, scales = (each.to(device) for each in (ids, weights, scales))
    totals = torch.ones(place.num_local, dtype=torch.int32, device=device)
    tally = routes.new_tally(place, ids, 8, totals)
    packed = routes.pack(place, ids, weights, scales, tally)
    words, end = packed.words.clone(), totals.new_full((1,), num_tokens * 9 // 10)
    words.view(torch.int32)[:, 2 * top_k] = sources.to(device)
    out = routes.Unpacked(ids.clone(), weights.clone(), rows.new_scales(scales, num_tokens, True))
    routes.unpack(place, words, end, out, tally)
    counts = torch.randint(999, (place.num_ranks, place.num_ranks + num_experts), generator=random)
    sums = torch.empty(place.num_local, dtype=torch.int32, pin_memory=True)
    sums = routes.sum_over_ranks(place, counts.int().to(device), sums), sums
    torch.cuda.synchronize()
    return *routes.count(place, ids), *packed, *out, *tally.parts(place), totals, *sums


@pytest.mark.parametrize(
    "sizes",
    [
        (routes.Place(32, 8, 3), 30000, 8, torch.int64),
        (routes.Place(1500, 2, 1), 777, 35, torch.int32),
        (routes.Place(1, 128, 127), 3, 1, torch.int64),
        (routes.Place(4, 1, 0), 0, 2, torch.int32),
    ],
)
def test_the_kernels_match_pytorch(sizes):
    device = torch.device("cuda", 0)
    assert routes._has_kernels(device)
    pairs = zip(results(device, *sizes), results(torch.device("cpu"), *sizes), strict=True)
    assert [number for number, pair in enumerate(pairs) if not same_bits(*pair)] == []
