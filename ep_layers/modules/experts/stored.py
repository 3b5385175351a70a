"""A rank's built-in experts, with weights that are stored in blockwise FP8."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ep_layers.kernels.experts.fp8 import BLOCK
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.experts.fp8_state import SCALES
from ep_layers.modules.experts.matrices import Matrices
from ep_layers.transport.fp8 import FP8_DTYPE, dequantize_blocks, quantize_blocks


class StoredExperts(Experts):
    """Each weight is e4m3 and frozen, and has a float32 buffer such as `down_proj_scale_inv`."""

    def _add_weight(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        count, rows, columns = shape
        values = torch.empty(shape, device=device, dtype=FP8_DTYPE)
        self.register_parameter(name, nn.Parameter(values, requires_grad=False))
        scales = values.new_empty(count, rows // BLOCK, columns // BLOCK, dtype=torch.float32)
        self.register_buffer(name + SCALES, scales)

    def matrices(self) -> Matrices:
        up, down = self._names
        return Matrices(
            getattr(self, up).detach(),
            getattr(self, down).detach(),
            up_scales=getattr(self, up + SCALES),
            down_scales=getattr(self, down + SCALES),
        )

    def init_each(self, init: Callable[[str, Tensor], object]) -> None:
        """`init` is given float32 weights, which are then cast."""
        remaining = {name: iter(self.get_buffer(name + SCALES)) for name in self._names}

        def through_float32(name: str, values: Tensor) -> None:
            scales = next(remaining[name])
            init(name, weight := dequantize_blocks(values, scales, torch.float32))
            for own, new in zip((values, scales), quantize_blocks(weight), strict=True):
                own.copy_(new)

        super().init_each(through_float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A change of the model's dtype leaves the format alone, since it passes over integers."""

        def as_integers(tensor: Tensor) -> Tensor:
            bits = torch.uint8 if tensor.dtype == FP8_DTYPE else torch.int32
            return fn(tensor.view(bits)).view(tensor.dtype)

        return super()._apply(as_integers, recurse)
