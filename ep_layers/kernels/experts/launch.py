"""Launches the kernels. Tensors are row-major and start at multiples of 16 bytes, as rows do."""

import functools
from typing import Any

import torch
from torch import Tensor

from ep_layers.kernels.experts import outer_product, pointwise, row_products, schedule
from ep_layers.kernels.experts.descriptors import ragged, ragged_parts, stacked, stacked_parts
from ep_layers.kernels.experts.tiles import Tiles

_compiled: dict[tuple[Any, ...], Any] = {}
_launches = 0


def launch_count() -> int:
    """How many of these kernels this process has launched."""
    return _launches


@functools.cache
def _all_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 3  # Triton's interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count


class Segments:
    """The kernels on one set of segments. Results are unspecified past the last segment.

    Call them inside `context_of(offsets)`.
    """

    def __init__(self, offsets: Tensor, num_rows: int, num_sms: int | None = None) -> None:
        self.offsets, self.num_rows = offsets, num_rows
        everything = _all_sms(offsets.device)
        self.num_sms = min(num_sms or everything, everything)
        self._tables: dict[tuple[int, int], Tensor] = {}

    def up(
        self,
        rows: Tensor,
        matrices: Tensor,
        bias: Tensor | None,
        weights: Tensor,
        activation: str,
        keep_pre: bool,
        tiles: Tiles,
    ) -> tuple[Tensor, Tensor | None]:
        """rows [N, H], matrices [E, G*I, H] -> weighted hidden rows [N, I], pre [N, G*I]."""
        parts = _parts(activation)
        width, depth = matrices.shape[1] // parts, matrices.shape[2]
        hidden = rows.new_empty(self.num_rows, width)
        pre = rows.new_empty(self.num_rows, parts * width) if keep_pre else None
        self._persist(
            row_products.up_kernel,
            tiles,
            (rows.dtype, activation, keep_pre, bias is None),
            ragged(rows, tiles.rows, tiles.depth),
            stacked_parts(matrices, parts, tiles.columns, tiles.depth),
            ragged_parts(hidden, 1, tiles.rows, tiles.chunk),
            None if pre is None else ragged_parts(pre, parts, tiles.rows, tiles.chunk),
            *(self._table(tiles), weights, bias, depth, width, activation),
        )
        return hidden, pre

    def linear(
        self,
        rows: Tensor,
        matrices: Tensor,
        tiles: Tiles,
        *,
        transposed: bool,
        bias: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """rows [N, in] × matrices [E, in, out], or [E, out, in] if transposed, + weights * bias."""
        columns = matrices.shape[1 if transposed else 2]
        result = rows.new_empty(self.num_rows, columns)
        self._persist(
            row_products.linear_kernel,
            tiles,
            (rows.dtype, transposed, bias is None),
            ragged(rows, tiles.rows, tiles.depth),
            stacked_parts(matrices, 1, tiles.columns, tiles.depth)
            if transposed
            else stacked(matrices, tiles.depth, tiles.columns),
            ragged_parts(result, 1, tiles.rows, tiles.chunk),
            self._table(tiles),
            None if bias is None else weights,
            *(bias, rows.shape[1], columns, transposed),
        )
        return result

    def down_backward(
        self,
        grad: Tensor,
        matrices: Tensor,
        pre: Tensor,
        weights: Tensor,
        activation: str,
        tiles: Tiles,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """grad [N, H], matrices [E, H, I] -> the gradients of pre and weights, and hidden rows."""
        _, depth, width = matrices.shape
        grad_pre, hidden = torch.empty_like(pre), pre.new_empty(self.num_rows, width)
        shares = weights.new_empty(-(-width // tiles.columns), self.num_rows)
        self._persist(
            row_products.down_backward_kernel,
            tiles,
            (grad.dtype, activation),
            ragged(grad, tiles.rows, tiles.depth),
            stacked(matrices, tiles.depth, tiles.columns),
            ragged_parts(grad_pre, _parts(activation), tiles.rows, tiles.chunk),
            ragged_parts(hidden, 1, tiles.rows, tiles.chunk),
            *(self._table(tiles), pre, weights, shares, depth, width, self.num_rows, activation),
        )
        return grad_pre, shares.sum(0) if len(shares) > 1 else shares[0], hidden

    def outer(
        self, left: Tensor, right: Tensor, tiles: Tiles, longest: int | None = None
    ) -> Tensor:
        """left [N, out], right [N, in] -> [E, out, in]; zeros for segments above `longest` rows."""
        shape = self.offsets.shape[0], left.shape[1], right.shape[1]
        result = left.new_empty(shape)
        self._persist(
            outer_product.outer_kernel,
            tiles,
            (left.dtype,),
            ragged(left, tiles.depth, tiles.rows),
            ragged(right, tiles.depth, tiles.columns),
            stacked(result, tiles.rows, tiles.chunk),
            *(self.offsets, *shape, tiles.group, longest or self.num_rows),
        )
        return result

    def activation_backward(
        self, grad_hidden: Tensor, pre: Tensor, weights: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The epilogue of `down_backward`, alone. The hidden rows overwrite `grad_hidden`."""
        grads = torch.empty_like(pre), torch.empty_like(weights)
        width = grad_hidden.shape[1]
        rows, columns = (1, 2048) if width >= 2048 else (8, 256)
        end = self.offsets[-1:]
        arguments = pre, weights, grad_hidden, *grads, end, width, activation, rows, columns
        key, blocks = (pre.device, pre.dtype, activation, rows), -(-self.num_rows // rows)
        _launch(pointwise.activation_backward_kernel, key, blocks, 4, 1, arguments)
        return *grads, grad_hidden

    def _table(self, tiles: Tiles) -> Tensor:
        key = tiles.rows, tiles.group
        if key not in self._tables:
            count = self.offsets.shape[0]
            entries = 1 + self.num_rows // tiles.rows + count
            table = self._tables[key] = self.offsets.new_empty(entries * schedule.ENTRY.value)
            arguments = self.offsets, table, *key
            _launch(schedule.schedule_kernel, (table.device,), count, 1, 1, arguments)
        return self._tables[key]

    def _persist(self, kernel: Any, tiles: Tiles, key: tuple[Any, ...], *arguments: Any) -> None:
        # The GPU spreads blocks over its SMs before it stacks them, so a budget holds only for
        # tiles with one block on an SM.
        blocks = self.num_sms * tiles.blocks_per_sm
        key = self.offsets.device, tiles, *key
        _launch(kernel, key, blocks, tiles.warps, tiles.stages, arguments)


def _launch(
    kernel: Any, key: tuple[Any, ...], blocks: int, warps: int, stages: int, arguments: Any
) -> None:
    """`key` names all that the kernel is compiled for, which spares Triton's own slow look-up."""
    global _launches
    _launches += 1
    key = id(kernel), *key
    if (compiled := _compiled.get(key)) is None:
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        _compiled[key] = kernel[blocks,](*arguments, **options)
    else:
        compiled[blocks, 1, 1](*arguments)


def _parts(activation: str) -> int:
    return 1 if activation == "squared_relu" else 2
