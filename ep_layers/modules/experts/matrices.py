"""The tensors that the built-in experts compute with, whoever owns them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.fp8 import BLOCK
from ep_layers.kernels.experts.stack import Stack
from ep_layers.modules.experts.grouped_gemm import ALIGNMENT


class GradBuffers(Protocol):
    """Where a projection's gradient is summed, in place of autograd. Backward calls both."""

    def buffers(self) -> Sequence[Tensor]:
        """One for each tensor and of its shape, all float32 or all of the rows' dtype."""

    def stand_ins(self) -> Sequence[Tensor | None]:
        """What autograd gets for each tensor, once the gradient is in the buffers."""


class Parts(NamedTuple):
    """A projection in tensors at any addresses, each [out, in] or [n, out, in]."""

    tensors: Sequence[Tensor]
    grads: GradBuffers | None = None


def tensors_of(field: Tensor | Parts) -> Sequence[Tensor]:
    return field.tensors if isinstance(field, Parts) else (field,)


class Matrices(NamedTuple):
    """P is 2I with a gate, whose rows come first, and I without.

    A projection W with an adapter (LoRA) of rank r maps x to x Wᵀ + (x aᵀ) bᵀ. One with scales
    is stored in e4m3, and each 128×128 block stands for its product with a scale.
    """

    up: Tensor | Parts  # [E/R, P, H]
    down: Tensor | Parts  # [E/R, H, I]
    up_bias: Tensor | None = None  # [E/R, P]
    down_bias: Tensor | None = None  # [E/R, H]
    up_a: Tensor | None = None  # [E/R, r, H]
    up_b: Tensor | None = None  # [E/R, P, r]
    down_a: Tensor | None = None  # [E/R, r, I]
    down_b: Tensor | None = None  # [E/R, H, r]
    up_scales: Tensor | None = None  # [E/R, P/128, H/128] float32
    down_scales: Tensor | None = None  # [E/R, H/128, I/128] float32

    def flat(self) -> tuple[Tensor | None, ...]:
        """The small fields, and then every tensor of `up` and of `down`."""
        return *self[2:], *tensors_of(self.up), *tensors_of(self.down)

    def for_rows(self, dtype: torch.dtype) -> "Matrices":
        """In `dtype`, and with the adapters' ranks padded as the GEMMs need them."""
        if self.up_scales is not None or self.down_scales is not None:
            return self

        def cast(tensor: Tensor) -> Tensor:
            return tensor if tensor.dtype == dtype else tensor.to(dtype)

        up, down = (
            Parts([*map(cast, field.tensors)], field.grads)
            if isinstance(field, Parts)
            else cast(field)
            for field in self[:2]
        )
        return Matrices(
            up,
            down,
            None if self.up_bias is None else cast(self.up_bias),
            None if self.down_bias is None else cast(self.down_bias),
            *_padded(self.up_a, self.up_b, cast),
            *_padded(self.down_a, self.down_b, cast),
        )


SMALL_FIELDS = Matrices._fields[2:]


def _padded(
    a: Tensor | None, b: Tensor | None, cast: Callable[[Tensor], Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    if a is None and b is None:
        return None, None
    if a is None or b is None:
        raise InvalidInput("an adapter of the experts has only one of its two factors; give both")
    a, b = cast(a), cast(b)
    if padding := -a.shape[1] % ALIGNMENT:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return a.contiguous(), b.contiguous()


class Outline:
    """What `Matrices.flat` leaves out. It holds no tensor."""

    def __init__(self, matrices: Matrices) -> None:
        self.places = {name: slice(i, i + 1) for i, name in enumerate(SMALL_FIELDS)}
        self.parted: dict[str, GradBuffers | None] = {}
        start = len(SMALL_FIELDS)
        for name, field in ("up", matrices.up), ("down", matrices.down):
            self.places[name] = slice(start, start := start + len(tensors_of(field)))
            if isinstance(field, Parts):
                self.parted[name] = field.grads

    def fill(self, flat: Sequence[Tensor]) -> Matrices:
        up, down = (
            Parts(flat[self.places[name]], self.parted[name])
            if name in self.parted
            else flat[self.places[name].start]
            for name in ("up", "down")
        )
        return Matrices(up, down, *flat[: len(SMALL_FIELDS)])


def shape_of(field: Tensor | Parts) -> torch.Size:
    return Stack(field.tensors).shape if isinstance(field, Parts) else field.shape


def require_fit(
    matrices: Matrices,
    rows: Tensor,
    count: int,
    units_per_width: int | None,
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> None:
    """The kernels take bare addresses, so they would read out of bounds rather than fail.

    Args:
        count: The experts that there must be.
        units_per_width: P / I, or None if only the activation knows.
        dtypes: Of the fields that must have another than the rows'.
    """
    hidden_size, device = rows.shape[1], rows.device
    width = tensors_of(matrices.down)[0].shape[-1]
    units = units_per_width * width if units_per_width else shape_of(matrices.up)[1]
    up_rank = 0 if matrices.up_a is None else matrices.up_a.shape[1]
    down_rank = 0 if matrices.down_a is None else matrices.down_a.shape[1]
    shapes = (
        *((units, hidden_size), (hidden_size, width), (units,), (hidden_size,)),
        *((up_rank, hidden_size), (units, up_rank), (down_rank, width), (hidden_size, down_rank)),
        *((units // BLOCK, hidden_size // BLOCK), (hidden_size // BLOCK, width // BLOCK)),
    )
    for name, field, shape in zip(Matrices._fields, matrices, shapes, strict=True):
        if field is None:
            continue
        parts, wanted = tensors_of(field), (count, *shape)
        dtype = rows.dtype if dtypes is None else dtypes.get(name, rows.dtype)
        for part in parts:
            is_odd = part is not field and shape not in (part.shape, part.shape[1:])
            if is_odd or part.device != device or part.dtype != dtype:
                raise _misfit(name, part.shape, part, wanted, dtype, device)
        if (whole := shape_of(field)) != wanted:
            raise _misfit(name, whole, parts[0], wanted, dtype, device)


def _misfit(
    name: str,
    shape: Sequence[int],
    part: Tensor,
    wanted: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> InvalidInput:
    return InvalidInput(
        f"the experts' {name} projection is {list(shape)} in {part.dtype} on {part.device}, but "
        f"their rows need {list(wanted)} in {dtype} on {device}"
    )
