"""Multiplies each expert's segment of rows by that expert's matrix."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.errors import InvalidInput

# rows [N, in], weight [E/R, out, in] -> [N, out]. Rows past the last segment are unspecified.
SegmentLinear = Callable[[Tensor, Tensor], Tensor]

_MAX_GROUPS = 1023
_ALIGNMENT = 8  # bf16 elements in the 16 bytes that the kernel's strides and addresses need


def segment_linear(
    rows: Tensor, width: int, offsets: Tensor, counts_cpu: Tensor | None
) -> SegmentLinear:
    """The best product for experts of this `width` on `rows`, whose segments end at `offsets`."""
    if _has_grouped_kernel(rows) and _fits_grouped_kernel(rows, width, offsets):
        maybe_empty = counts_cpu is None or 0 in counts_cpu.tolist()
        return lambda x, weight: _GroupedLinear.apply(x, weight, offsets, maybe_empty)
    sizes = _segment_sizes(rows, offsets, counts_cpu)
    return lambda x, weight: _looped_linear(x, weight, sizes)


def _has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere grouped_mm is itself a loop, which waits for the host in every product."""
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def _fits_grouped_kernel(rows: Tensor, width: int, offsets: Tensor) -> bool:
    # A tensor of no rows has no address to give the kernel. The loop then builds the same
    # gradients, so ranks need not agree on the choice.
    num_rows, hidden_size = rows.shape
    aligned = hidden_size % _ALIGNMENT == 0 and width % _ALIGNMENT == 0
    return aligned and num_rows > 0 and len(offsets) <= _MAX_GROUPS


def _segment_sizes(rows: Tensor, offsets: Tensor, counts_cpu: Tensor | None) -> list[int]:
    """The length of each padded segment, and then of the rows past them."""
    if counts_cpu is not None and sum(counts := counts_cpu.tolist()) == len(rows):
        return [*counts, 0]
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidInput(
            f"experts on {rows.dtype} rows of size {rows.shape[1]} read their counts on the host, "
            "which a CUDA graph cannot do; capture needs bfloat16, compute capability 9 or 10, "
            f"widths that are multiples of {_ALIGNMENT} and at most {_MAX_GROUPS} experts a rank"
        )
    ends = [*offsets.tolist(), len(rows)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def _looped_linear(rows: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    # Empty segments are multiplied too: that gives their experts gradients of zero.
    *segments, spare = rows.split(sizes)
    products = [F.linear(*pair) for pair in zip(segments, weight.unbind(), strict=True)]
    return torch.cat([*products, rows.new_zeros(len(spare), weight.shape[1])])


class _GroupedLinear(torch.autograd.Function):
    """grouped_mm with every operand row-major, the layout in which segments need no padding."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, offsets: Tensor, maybe_empty: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, offsets)
        ctx.maybe_empty = maybe_empty
        return _rows_product(_packed(rows), _packed(weight).mT, offsets)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, weight, offsets = ctx.saved_tensors
        grad = _packed(grad)
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_rows = _rows_product(grad, _packed(weight), offsets)
        if ctx.needs_input_grad[1]:
            grad_weight = F.grouped_mm(grad.mT, _packed(rows), offs=offsets)
            if ctx.maybe_empty:
                # On some GPUs the kernel leaves garbage for a segment of no rows.
                empty = offsets == F.pad(offsets[:-1], (1, 0))
                grad_weight.masked_fill_(empty[:, None, None], 0)
        return grad_rows, grad_weight, None, None


def _rows_product(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    product = F.grouped_mm(rows, matrices, offs=offsets)
    if torch.is_anomaly_enabled():
        # Rows past the last segment are never written. Nothing sums over them, but anomaly
        # detection would report whatever they hold.
        spare = torch.arange(len(rows), device=rows.device) >= offsets[-1]
        product.masked_fill_(spare[:, None], 0)
    return product


def _packed(tensor: Tensor) -> Tensor:
    # Going through one dimension also resets the stride of a dimension of size 1.
    flat = tensor.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() % _ALIGNMENT else flat).view(tensor.shape)
