"""How a call's tokens are cut into chunks. `ep-layers expect` reads this without PyTorch."""

import math
from typing import NamedTuple

WINDOW_BYTES = 768 << 20  # a window may grow a quarter past its need, and stays under 1 GiB
MIN_NETWORK_BYTES = 8 << 20  # a shorter message ends before the host has queued the next
LANDING_SLOTS = 3  # a chunk arrives while one is spread, and peers may still read a third
BYTES_PER_OVERHEAD = 1 << 20  # of tokens, whose intranode step is taken to cost as much as a chunk


class Cut(NamedTuple):
    num_chunks: int  # C
    chunk_tokens: int  # U


def route_bytes(top_k: int) -> int:
    """The most that GPUs send beside a row: the widest record of csrc/forwarding/record.cuh."""
    return 4 * (1 + -(-top_k // 4) + 2 * top_k)


def top_k_of(num_bytes: int) -> int:
    """The inverse of `route_bytes`."""
    return num_bytes // 9


def wanted_chunks(token_bytes: int, num_copies: int) -> int:
    """For a rank's tokens, of which at most `num_copies` cross the network.

    One chunk's intranode step has no network time to hide in, and each chunk has an overhead. The
    sum of the two is least where C is the square root of their ratio.
    """
    balanced = math.isqrt(token_bytes // BYTES_PER_OVERHEAD)
    return max(1, min(balanced, token_bytes * num_copies // MIN_NETWORK_BYTES))


def cut(num_tokens: int, row_bytes: int, top_k: int, num_nodes: int, node_size: int) -> Cut:
    """The window and the landing area hold a chunk of every node, so no routing overflows them."""
    slots_per_token = max(LANDING_SLOTS, min(top_k, node_size - 1))
    most_tokens = WINDOW_BYTES // (num_nodes * slots_per_token * row_bytes)
    wanted = wanted_chunks(num_tokens * row_bytes, min(top_k, num_nodes - 1))
    num_chunks = max(1, min(wanted, num_tokens), -(-num_tokens // max(1, most_tokens)))
    return Cut(num_chunks, max(1, -(-num_tokens // num_chunks)))
