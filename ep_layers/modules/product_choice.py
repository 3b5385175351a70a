"""Which kernel runs each of the experts' six products: a fixed rule, so nothing is tuned on use."""

from typing import Literal, NamedTuple

from ep_layers.kernels.experts.tiles import Tiles

# Our kernel with these tiles, PyTorch's grouped_mm, or one cuBLAS call for each expert.
Method = Tiles | Literal["grouped", "looped"]


class Choice(NamedTuple):
    up: Method
    down: Method
    down_backward: Method  # the gradient of the hidden rows
    up_backward: Method  # the gradient of the rows
    down_outer: Method  # the gradient of the down projection
    up_outer: Method  # the gradient of the up projection


WIDE = Tiles(rows=128, columns=256, depth=64, stages=4, warps=8, chunk=128)
WIDE_BACKWARD = WIDE._replace(chunk=32, prefetch=True)
FEW_ROWS = Tiles(rows=64, columns=64, depth=128, stages=6, warps=4, chunk=32)
# For products with a bias, which have eight columns.
THIN = Tiles(rows=128, columns=16, depth=64, stages=6, warps=4, chunk=16)

_TRAINING = Choice(WIDE, WIDE, WIDE_BACKWARD, WIDE, WIDE, WIDE)
_DECODING = _TRAINING._replace(up=FEW_ROWS, down=FEW_ROWS)
_HUGE = _TRAINING._replace(
    down="looped", up_backward="looped", down_outer="looped", up_outer="looped"
)

_DECODING_ROWS = 64  # an expert
_HUGE_PRODUCT = 2**36  # rows of an expert * H * I


def choose(rows_per_expert: float, hidden_size: int, width: int, allowed: set[str]) -> Choice:
    """The fastest methods, among our kernels and the library's methods that are `allowed`."""
    if rows_per_expert <= _DECODING_ROWS:
        return _DECODING
    if rows_per_expert * hidden_size * width >= _HUGE_PRODUCT and "looped" in allowed:
        return _HUGE
    return _TRAINING
