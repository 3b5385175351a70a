"""The FP8 GEMMs' arithmetic in eager PyTorch, for any device.

Every operand is rounded where the kernels round it. It is then widened, and the sums are float32.
"""

import torch
from torch import Tensor

from ep_layers.kernels.experts.fp8 import Fp8Matrices, Fp8Rows
from ep_layers.kernels.experts.stack import Stack
from ep_layers.kernels.join import Join
from ep_layers.modules.experts.activations import activate
from ep_layers.modules.experts.grouped_gemm import LoopedGemm, library_gemm
from ep_layers.plan import Dispatched
from ep_layers.transport import fp8
from ep_layers.transport.header import POWER_OF_TWO


def cast_rows(rows: Tensor) -> Fp8Rows:
    values, scales = fp8.quantize(rows, POWER_OF_TWO)
    return Fp8Rows(values.view(fp8.FP8_DTYPE), scales)


def cast_matrices(
    matrices: Tensor | Stack, transposed_too: bool
) -> tuple[Fp8Matrices, Fp8Matrices | None]:
    """As the kernel of that name. One expert at a time is widened."""
    values, scales = zip(*map(fp8.quantize_blocks, matrices.unbind()), strict=True)
    with torch.autocast(scales[0].device.type, enabled=False):  # whose `stack` takes no FP8
        cast = Fp8Matrices(torch.stack(values), torch.stack(scales))
    return cast, transpose(cast) if transposed_too else None


def cast_transposed(matrices: Tensor | Stack) -> Fp8Matrices:
    return transpose(cast_matrices(matrices, False)[0])


def transpose(matrices: Fp8Matrices) -> Fp8Matrices:
    values = matrices.values.joined() if isinstance(matrices.values, Stack) else matrices.values
    return Fp8Matrices(values.mT.contiguous(), matrices.scales.mT.contiguous())


class EmulatedSegments:
    """As `Fp8Segments`, for rows of any dtype. A weight gradient's factors are plain `Fp8Rows`."""

    def __init__(self, got: Dispatched, width: int, activation: str) -> None:
        counts = got.tokens_per_expert_cpu
        self._gemm = library_gemm(got.tokens, width, got.offsets, counts, may_group=False)
        self.offsets, self.num_rows = got.offsets, len(got.tokens)
        self._activation, self._dtype = activation, got.tokens.dtype

    def up(
        self,
        rows: Fp8Rows,
        matrices: Fp8Matrices,
        weights: Tensor,
        keep_pre: bool,
        join: Join | None = None,
    ) -> tuple[Fp8Rows, Tensor | None]:
        pre = self.down(rows, matrices)
        with self._in_float32():
            hidden = cast_rows(activate(self._activation, pre.float()) * weights[:, None])
        return hidden, pre if keep_pre else None

    def down(self, rows: Fp8Rows, matrices: Fp8Matrices, join: Join | None = None) -> Tensor:
        gemm, left, (values, scales) = self._gemm, _widened(rows), matrices
        with self._in_float32():
            if not isinstance(gemm, LoopedGemm):
                whole = values.joined() if isinstance(values, Stack) else values
                right = fp8.dequantize_blocks(whole, scales, torch.float32)
                return gemm.rows(left, right.mT).to(self._dtype)
            out = left.new_zeros(len(left), values.shape[1])
            for segment, matrix, own in zip(gemm.segments, values.unbind(), scales, strict=True):
                if segment.stop > segment.start:
                    right = fp8.dequantize_blocks(matrix, own, torch.float32)
                    torch.mm(left[segment], right.mT, out=out[segment])
        return out.to(self._dtype)

    def down_backward(
        self,
        grad: Fp8Rows,
        transposed: Fp8Matrices,
        pre: Tensor,
        weights: Tensor,
        for_down: bool,
        for_up: bool,
        join: Join | None = None,
    ) -> tuple[Fp8Rows, Tensor, Fp8Rows | None, Fp8Rows | None]:
        grad_hidden, column = self.down(grad, transposed).float(), weights.float()[:, None]
        with self._in_float32(), torch.enable_grad():
            pre = pre.detach().float().requires_grad_()
            value = activate(self._activation, pre)
        grad_pre = cast_rows(torch.autograd.grad(value, pre, grad_hidden * column)[0])
        grad_weights = (grad_hidden * value).sum(1, dtype=weights.dtype)
        hidden = cast_rows(value * column) if for_down else None
        return grad_pre, grad_weights, hidden, grad_pre if for_up else None

    def up_backward(self, grad: Fp8Rows, transposed: Fp8Matrices) -> Tensor:
        return self.down(grad, transposed)

    def weight_grad(
        self,
        left: Fp8Rows,
        right: Fp8Rows,
        out: Tensor | Stack,
        accumulates: bool,
        first_segment: int = 0,
    ) -> Tensor | Stack:
        with self._in_float32():
            product = self._gemm.wgrad(_widened(left), _widened(right))
        for matrix, values in zip(out.unbind(), product[first_segment:], strict=False):
            matrix.add_(values.to(out.dtype)) if accumulates else matrix.copy_(values)
        return out

    def _in_float32(self) -> torch.autocast:
        return torch.autocast(self.offsets.device.type, enabled=False)


def _widened(rows: Fp8Rows) -> Tensor:
    return fp8.dequantize(*rows, torch.float32)
