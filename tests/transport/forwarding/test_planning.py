"""The planning kernels make the same tables as the planner in PyTorch's operations."""

import pytest

from ep_layers.transport.forwarding.chunks import Cut, route_bytes, top_k_of
from tests.transport.forwarding.tables import Call, check_kernels, check_small_cases, in_order

TRAINING = Call(in_order(2, 4), rank=5, num_local=32, tokens=4096, top_k=8, cut=Cut(7, 586))
WIDE = TRAINING.but(nodes=in_order(130, 2), rank=200, num_local=1, tokens=600, cut=Cut(9, 67))
CALLS = {
    "training": TRAINING,
    "static": TRAINING.but(max_recv_rows=10**5, alignment=128),
    "many_tokens": TRAINING.but(tokens=20000, top_k=6, cut=Cut(3, 6667), bad_rank=5),
    "many_experts": TRAINING.but(num_local=2100, tokens=300, cut=Cut(1, 300), alignment=16),
    "130_nodes": WIDE,
    "130_nodes_bad_id": WIDE.but(bad_rank=259),
    "512_ranks": TRAINING.but(nodes=in_order(64, 8), rank=317, num_local=1),
    "640_ranks_in_nodes_of_128": WIDE.but(nodes=in_order(5, 128), rank=639, max_recv_rows=4000),
}


@pytest.mark.gpu
def test_small_calls_and_failures():
    check_small_cases("cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_large_calls(name):
    check_kernels(CALLS[name], "cuda:0")


def test_a_frame_tells_top_k():
    assert all(top_k_of(route_bytes(top_k)) == top_k for top_k in range(1, 300))
