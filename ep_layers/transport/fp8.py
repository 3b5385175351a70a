"""FP8 with a float32 scale per 128 channels. csrc/common/pieces.cuh gives the same bits.

Autograd would round the gradient of an FP8 tensor to FP8, and has no place for scales. So rows that
stay FP8 in training go through it behind a stand-in: a tensor of their shape and of the tokens'
dtype, which has no memory of its own and carries them on its storage, and so through any view.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ep_layers.kernels.experts.fp8 import BLOCK, Fp8Rows
from ep_layers.plan import Dispatched, build
from ep_layers.transport.header import (
    DTYPES,
    IN_AUTOGRAD,
    POWER_OF_TWO,
    STAYS_FP8,
    Header,
    Operation,
)

FP8_DTYPE = torch.float8_e4m3fn


def num_scales(hidden: int) -> int:
    return -(-hidden // BLOCK)


def _blocks(rows: torch.Tensor) -> torch.Tensor:
    padded = F.pad(rows.float(), (0, -rows.shape[1] % BLOCK))
    return padded.reshape(len(rows), num_scales(rows.shape[1]), BLOCK)


def _scales_for(largest: torch.Tensor) -> torch.Tensor:
    # By a tensor: CUDA divides by a number through its reciprocal, which rounds differently.
    scales = largest / torch.full_like(largest, torch.finfo(FP8_DTYPE).max)
    return scales.clamp(min=torch.finfo(torch.float32).tiny)


def quantize(x: torch.Tensor, encoding: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x [T, H] -> the e4m3 values as bytes [T, H], and their scales [T, ceil(H/128)]."""
    blocks = _blocks(x)
    scales = _scales_for(blocks.abs().amax(2))
    if encoding & POWER_OF_TWO:
        rounded = (scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000
        scales = torch.where(scales.isfinite(), rounded.view(torch.float32), scales)
    values = (blocks / scales[:, :, None]).flatten(1)[:, : x.shape[1]].to(FP8_DTYPE)
    return values.view(torch.uint8), scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rows = (_blocks(values.view(FP8_DTYPE)) * scales[:, :, None]).flatten(1)[:, : values.shape[1]]
    # Rounding may have taken a value past the dtype's largest.
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return rows.clamp(-largest, largest).to(dtype)


def _squares(matrices: torch.Tensor) -> torch.Tensor:
    """[..., R, C] -> float32 [..., ceil(R/128), 128, ceil(C/128), 128]."""
    *others, rows, columns = matrices.shape
    padded = F.pad(matrices.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    return padded.reshape(*others, num_scales(rows), BLOCK, num_scales(columns), BLOCK)


def _from_squares(squares: torch.Tensor, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    whole = squares.flatten(-2).flatten(-3, -2)[..., : like.shape[-2], : like.shape[-1]]
    return whole.to(dtype).contiguous()


def quantize_blocks(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights [..., R, C] -> their e4m3 values, and a scale for each 128×128 block."""
    squares = _squares(matrices)
    scales = _scales_for(squares.abs().amax((-3, -1)))
    squares = squares * scales.reciprocal()[..., None, :, None]
    return _from_squares(squares, matrices, FP8_DTYPE), scales


def dequantize_blocks(
    values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return _from_squares(_squares(values) * scales[..., None, :, None], values, dtype)


def delivered(header: Header, rows: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """The rows of a transfer with this header, or their stand-in."""
    if not header.encoding & IN_AUTOGRAD:
        return rows
    assert scales is not None
    stand_in = rows.new_empty_strided(rows.shape, (0, 0), dtype=header.row_dtype)
    if header.operation != Operation.DISPATCH and torch.is_anomaly_enabled():
        stand_in.zero_()  # it reads every gradient
    vars(stand_in.untyped_storage())["fp8_rows"] = Fp8Rows(rows, scales)
    return stand_in


def behind_stand_in(header: Header, got: Dispatched) -> Dispatched:
    return build(Dispatched, **vars(got) | {"tokens": delivered(header, got.tokens, got.scales)})


def carried_by(tensor: torch.Tensor) -> Fp8Rows | None:
    """The rows behind a stand-in, and None for any other tensor."""
    return None if any(tensor.stride()) else vars(tensor.untyped_storage()).get("fp8_rows")


def new_rows(
    header: Header, num_rows: int, new: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A dispatch's rows and scales, from `new(shape, dtype=...)`."""
    if not header.encoding & STAYS_FP8:
        return new((num_rows, header.hidden), dtype=DTYPES[header.dtype]), None
    scales = new((num_rows, num_scales(header.hidden)), dtype=torch.float32)
    return new((num_rows, header.hidden), dtype=FP8_DTYPE), scales


def to_wire(rows: torch.Tensor, header: Header) -> torch.Tensor:
    """The rows as a message carries them: as they are, or their values and scales as bytes."""
    if not header.encoding:
        return rows
    values, scales = quantize(rows, header.encoding)
    return torch.cat([values, scales.view(torch.uint8)], dim=1)


def from_wire(
    wire: torch.Tensor, header: Header, index: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Rows `index` of a message, and their scales if they stay FP8."""
    if not header.encoding:
        return wire.index_select(0, index), None
    values, scales = wire.tensor_split([header.hidden], dim=1)
    scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float32)
    if header.encoding & STAYS_FP8:
        return values.index_select(0, index).view(FP8_DTYPE), scales.index_select(0, index)
    return dequantize(values, scales, DTYPES[header.dtype]).index_select(0, index), None
