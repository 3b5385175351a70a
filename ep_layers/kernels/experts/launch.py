"""Launches the kernels. Tensors are row-major and start at multiples of 16 bytes, as rows do."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from ep_layers.kernels.experts import outer_product, pointwise, row_products, schedule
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

    The current device must be that of `offsets`.
    """

    def __init__(self, offsets: Tensor, num_rows: int, num_sms: int | None = None) -> None:
        self.offsets, self.num_rows = offsets, num_rows
        everything = _all_sms(offsets.device)
        self.num_sms = min(num_sms or everything, everything)
        self._budgeted = self.num_sms < everything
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
            create_ragged_descriptor(rows, [tiles.rows, tiles.depth]),
            _transposed(matrices, parts, tiles),
            _result(hidden, 1, tiles),
            None if pre is None else _result(pre, parts, tiles),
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
            create_ragged_descriptor(rows, [tiles.rows, tiles.depth]),
            _transposed(matrices, 1, tiles) if transposed else _upright(matrices, tiles),
            _result(result, 1, tiles),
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
            create_ragged_descriptor(grad, [tiles.rows, tiles.depth]),
            _upright(matrices, tiles),
            _result(grad_pre, _parts(activation), tiles),
            _result(hidden, 1, tiles),
            *(self._table(tiles), pre, weights, shares, depth, width, self.num_rows, activation),
            tiles.prefetch and grad.is_cuda,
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
            create_ragged_descriptor(left, [tiles.depth, tiles.rows]),
            create_ragged_descriptor(right, [tiles.depth, tiles.columns]),
            TensorDescriptor.from_tensor(result, [1, tiles.rows, tiles.chunk]),
            *(self.offsets, *shape, tiles.group, longest or self.num_rows),
        )
        return result

    def activation(self, pre: Tensor, weights: Tensor, activation: str) -> Tensor:
        """The epilogue of `up`, alone."""
        hidden = pre.new_empty(self.num_rows, pre.shape[1] // _parts(activation))
        self._pointwise(pointwise.activation_kernel, activation, pre, weights, hidden)
        return hidden

    def activation_backward(
        self, grad_hidden: Tensor, pre: Tensor, weights: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The epilogue of `down_backward`, alone. The hidden rows overwrite `grad_hidden`."""
        grads = torch.empty_like(pre), torch.empty_like(weights)
        kernel = pointwise.activation_backward_kernel
        self._pointwise(kernel, activation, pre, weights, grad_hidden, *grads)
        return *grads, grad_hidden

    def _pointwise(self, kernel: Any, activation: str, pre: Tensor, *tensors: Tensor) -> None:
        width = pre.shape[1] // _parts(activation)
        rows, columns = (1, 2048) if width >= 2048 else (8, 256)
        arguments = pre, *tensors, self.offsets[-1:], width, activation, rows, columns
        key = pre.device, pre.dtype, activation, rows
        _launch(kernel, key, -(-self.num_rows // rows), 4, 1, arguments)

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
        # The GPU spreads blocks over its SMs before it stacks them, so a budget counts blocks.
        blocks = self.num_sms * (1 if self._budgeted else tiles.blocks_per_sm)
        key = self.offsets.device, tiles, *key
        _launch(kernel, key, blocks, tiles.warps, tiles.stages, (*arguments, tiles.flatten))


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


def _upright(matrices: Tensor, tiles: Tiles) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrices, [1, tiles.depth, tiles.columns])


def _transposed(matrices: Tensor, parts: int, tiles: Tiles) -> TensorDescriptor:
    count, height, depth = matrices.shape
    shape = [count, parts, height // parts, depth]
    strides = [height * depth, height // parts * depth, depth, 1]
    return TensorDescriptor(
        matrices, shape, strides, [1, parts, tiles.columns // parts, tiles.depth]
    )


def _result(rows: Tensor, parts: int, tiles: Tiles) -> TensorDescriptor:
    """[N, parts * columns] as [parts, N, columns], so that no store runs into the next part."""
    count, stride = rows.shape
    by_part = rows.as_strided((parts, count, stride // parts), (stride // parts, stride, 1))
    return create_ragged_descriptor(by_part, [1, tiles.rows, tiles.chunk], ragged_dim=1)
