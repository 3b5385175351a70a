"""How a call's tokens are cut into chunks. `ep-layers expect` reads this without PyTorch."""

from typing import NamedTuple

WINDOW_BYTES = 768 << 20  # a window may grow a quarter past its need, and stays under 1 GiB
MIN_CHUNK_BYTES = 8 << 20  # below this a chunk costs the host more than it hides
NUM_CHUNKS = 8


class Cut(NamedTuple):
    num_chunks: int  # C
    chunk_tokens: int  # U


def cut(num_tokens: int, row_bytes: int, top_k: int, num_nodes: int, node_size: int) -> Cut:
    """The window holds a chunk of every node, so that no routing can overflow it."""
    slots_per_token = max(1, min(top_k, node_size - 1))
    most = WINDOW_BYTES // (num_nodes * slots_per_token * row_bytes)
    wanted = max(-(-num_tokens // NUM_CHUNKS), MIN_CHUNK_BYTES // row_bytes)
    num_chunks = max(1, -(-num_tokens // max(1, min(most, wanted))))
    return Cut(num_chunks, max(1, -(-num_tokens // num_chunks)))
