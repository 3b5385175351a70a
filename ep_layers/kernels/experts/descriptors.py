"""Descriptors of row-major tensors, for the copy engine.

Building one takes the host longer than a launch does, so each layout is built once, on no memory.
"""

import functools

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor


def ragged(rows: Tensor, height: int, width: int) -> TensorDescriptor:
    """[N, columns] in blocks that stop at a segment's end."""
    return _on(rows, _ragged(rows.shape[1], height, width))


def ragged_parts(rows: Tensor, parts: int, height: int, width: int) -> TensorDescriptor:
    """[N, parts * columns] as [parts, N, columns], so that no store runs into the next part."""
    return _on(rows, _ragged_parts(rows.shape[1], parts, height, width))


def stacked(matrices: Tensor, height: int, width: int) -> TensorDescriptor:
    """[E, rows, columns] in blocks of one matrix."""
    return _on(matrices, _whole(matrices.shape, (1, height, width)))


def stacked_parts(matrices: Tensor, parts: int, height: int, width: int) -> TensorDescriptor:
    """[E, parts * rows, columns] in blocks that take their `height` evenly from all parts."""
    count, rows, columns = matrices.shape
    shape = count, parts, rows // parts, columns
    return _on(matrices, _whole(shape, (1, parts, height // parts, width)))


def _on(tensor: Tensor, layout: TensorDescriptor) -> TensorDescriptor:
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = layout.__dict__.copy()
    descriptor.base = tensor
    return descriptor


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float16, device="meta")


@functools.cache
def _ragged(columns: int, *block: int) -> TensorDescriptor:
    return create_ragged_descriptor(_blank(2, columns), block)


@functools.cache
def _ragged_parts(columns: int, parts: int, *block: int) -> TensorDescriptor:
    by_part = _blank(2, parts, columns // parts).transpose(0, 1)
    return create_ragged_descriptor(by_part, [1, *block], ragged_dim=1)


@functools.cache
def _whole(shape: tuple[int, ...], block: tuple[int, ...]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(_blank(*shape), list(block))
