"""One GEMM, as either set of kernels takes it. csrc/experts/gemm.h defines each and its fields."""

import enum
from typing import NamedTuple, Protocol

from torch import Tensor

from ep_layers.choices import ACTIVATIONS
from ep_layers.kernels.join import Join

MAX_ROWS = 2**30 - 1
MAX_GATHERED_ELEMENTS = 2**35  # of the tensor that rows are gathered from
MAX_SIZE = 2**21  # of H and I


class Gemm(enum.IntEnum):
    UP = 0
    DOWN = 1
    DOWN_BACKWARD = 2
    UP_BACKWARD = 3
    WEIGHT_GRAD = 4
    TRANSPOSED_WEIGHT_GRAD = 5


class Thin(NamedTuple):
    """A second pair of factors of depth r, whose product joins a GEMM's sums."""

    rows: Tensor  # [N, r]
    matrices: Tensor  # as the GEMM's own, with r in place of their depth


class Fp8Operands(NamedTuple):
    """What a GEMM has besides if `a` and `b` are FP8. Only the kernels for Hopper take that."""

    a_scales: Tensor
    b_scales: Tensor
    out_scales: Tensor | None = None
    hidden_factor: tuple[Tensor, Tensor] | None = None  # values and scales
    grad_pre_factor: tuple[Tensor, Tensor] | None = None
    part_width: int = 0


class Problem(NamedTuple):
    gemm: Gemm
    a: Tensor
    row_index: Tensor | None
    b: Tensor
    out: Tensor | None
    width: int
    activation: str = ACTIVATIONS[0]
    pre: Tensor | None = None
    grad_pre: Tensor | None = None
    bias: Tensor | None = None
    weights: Tensor | None = None
    shares: Tensor | None = None
    accumulates: bool = False
    longest: int = MAX_ROWS
    segments: range | None = None  # those that a weight gradient covers, unless it is all
    table: Tensor | None = None
    thin: Thin | None = None
    join: Join | None = None  # UP and DOWN_BACKWARD follow its dispatch, and DOWN leads its combine
    fp8: Fp8Operands | None = None


class Schedule(NamedTuple):
    """What all GEMMs of one call share."""

    offsets: Tensor
    counter: Tensor  # from which blocks draw their tiles; each launch leaves it zero
    num_rows: int
    rows_per_expert: float  # an estimate, by which the tiles are chosen
    max_sms: int | None


class Kernels(Protocol):
    """The module `hopper` or `portable`."""

    def tile_columns(self, schedule: Schedule) -> int:
        """The columns that each row of `shares` covers."""

    def launch(self, problem: Problem, schedule: Schedule) -> None:
        """Queue the GEMM on the current stream."""
