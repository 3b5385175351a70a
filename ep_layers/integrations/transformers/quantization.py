"""The quantised formats that can be read: blockwise FP8, and gpt-oss's MXFP4.

A weight and its scales are shown to transformers' loader as one plain tensor, of which it can
read any part. Its own dequantisation shards the two apart, and takes a block's size from the
quotient of their shapes, which is wrong where the last block is short, as in DeepSeek-V3.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.utils.quantization_config import QuantizationConfigMixin

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.layout import DTYPES, SCALES, WIDEN, quantised

E4M3 = "F8_E4M3"
_EXPONENTS = ("F8_E8M0", "U8")
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_MX_BLOCK = 32
# What a quantization_config may have in each of these settings.
_FP8_SETTINGS = {"fmt": "e4m3", "activation_scheme": "dynamic", "expert_dtype": "fp8"}


class Source(Protocol):
    """What transformers' loader needs of a tensor in a file. `part` is `...` or all slices."""

    def get_shape(self) -> list[int]: ...
    def get_dtype(self) -> str: ...
    def __getitem__(self, part: Any) -> Tensor: ...


@dataclass(frozen=True)
class Format:
    method: str
    block: tuple[int, int] = (1, _MX_BLOCK)


def _holders(config: Any) -> list[Any]:
    parts = config, config.get_text_config(decoder=True)
    return [part for part in parts if getattr(part, "quantization_config", None)]


def _as_settings(quantization: Any) -> dict[str, Any]:
    """A `quantization_config`, which is a dictionary or one of transformers' classes."""
    settings = quantization if isinstance(quantization, dict) else vars(quantization)
    method = settings.get("quant_method")
    return settings | {"quant_method": getattr(method, "value", method)}


def settings_of(config: Any) -> dict[str, Any] | None:
    return next((_as_settings(part.quantization_config) for part in _holders(config)), None)


def take_format(config: Any) -> Format | None:
    """Removes the quantisation from the configuration, which then describes the loaded model."""
    if (settings := settings_of(config)) is None:
        return None
    if (method := settings["quant_method"]) == "mxfp4":
        found = Format(method)
    elif method == "fp8":
        settings = {"expert_dtype": getattr(config, "expert_dtype", None)} | settings
        for name, wanted in _FP8_SETTINGS.items():
            if (value := settings.get(name)) not in (None, wanted):
                raise quantised(f"its quant_method is 'fp8', with the {name} {value!r}")
        match block := settings.get("weight_block_size", (128, 128)):
            case [int(rows), int(columns)] if min(block) > 0:
                found = Format(method, (rows, columns))
            case _:
                raise quantised(f"its quant_method is 'fp8', with the weight_block_size {block}")
    else:
        raise quantised(f"its quant_method is {method!r}")
    for part in _holders(config):
        vars(part).pop("quantization_config", None)
    return found


def wants_widening(asked: Any) -> bool:
    """From the `quantization_config` that a user passes. It cannot quantise a model here."""
    if asked is None:
        return False
    settings = _as_settings(asked) if isinstance(asked, dict | QuantizationConfigMixin) else {}
    if not settings.get("dequantize"):
        raise InvalidInput(
            f"quantization_config is a {type(asked).__name__} without dequantize=True, but the "
            f"checkpoint's own says how it is quantised; leave it out, or pass {WIDEN}"
        )
    return True


def _slices(part: Any, shape: list[int]) -> list[range]:
    parts = [slice(None)] * len(shape) if part is ... else part
    return [range(size)[each] for size, each in zip(shape, parts, strict=True)]


def _read(source: Source, *ranges: range) -> Tensor:
    """These ranges of the first dimensions, and all of the others."""
    whole = (*ranges, *map(range, source.get_shape()[len(ranges) :]))
    return source[tuple(slice(each.start, each.stop) for each in whole)]


@dataclass
class Scales:
    """In float32. Qwen3 has published some in bfloat16, and others publish only exponents."""

    stored: Source

    def get_shape(self) -> list[int]:
        return self.stored.get_shape()

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, part: Any) -> Tensor:
        scales = self.stored[part]
        return (scales.view(torch.float8_e8m0fnu) if scales.itemsize == 1 else scales).float()


@dataclass
class _Widened:
    values: Source
    scales: Scales
    block: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    def get_shape(self) -> list[int]:
        raise NotImplementedError

    def get_dtype(self) -> str:
        return next(name for name, dtype in DTYPES.items() if dtype == self.dtype)

    def _matrix(self, expert: list[range], rows: range, columns: range) -> Tensor:
        raise NotImplementedError

    def __getitem__(self, part: Any) -> Tensor:
        """One matrix at a time is in float32."""
        *experts, rows, columns = ranges = _slices(part, self.get_shape())
        out = torch.empty(*map(len, ranges), dtype=self.dtype, device=self.device)
        if not out.numel():
            return out
        if not experts:
            return out.copy_(self._matrix([], rows, columns))
        for matrix, expert in zip(out, experts[0], strict=True):
            matrix.copy_(self._matrix([range(expert, expert + 1)], rows, columns))
        return out


class BlockFP8(_Widened):
    """Values [..., M, N], and scales [..., ceil(M / block rows), ceil(N / block columns)]."""

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def _matrix(self, expert: list[range], rows: range, columns: range) -> Tensor:
        values = _read(self.values, *expert, rows, columns).to(self.device).flatten(0, -2).float()
        scales = _read(self.scales, *expert).to(self.device).flatten(0, -2)
        row_blocks, column_blocks = (
            torch.arange(each.start, each.stop, device=self.device) // size
            for each, size in zip((rows, columns), self.block, strict=True)
        )
        return values.mul_(scales[:, column_blocks][row_blocks])


class _MXFP4(_Widened):
    """The model's [E, in, out], from bytes [E, out, in / 32, 16] and exponents [E, out, in / 32].

    A byte has two E2M1 values, the first in its low half.
    """

    def get_shape(self) -> list[int]:
        count, outputs, blocks = self.scales.get_shape()
        return [count, blocks * _MX_BLOCK, outputs]

    def _matrix(self, expert: list[range], rows: range, columns: range) -> Tensor:
        packed = _read(self.values, *expert, columns)[0].to(self.device)
        scales = _read(self.scales, *expert, columns)[0].to(self.device)
        sizes = torch.tensor(_E2M1, dtype=torch.float32, device=self.device)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
        values = torch.cat([sizes, -sizes])[codes].mul_(scales[..., None])
        return values.flatten(1).T[rows.start : rows.stop]


def widened(
    tensors: Mapping[str, Source], form: Format | None, dtype: torch.dtype, device: torch.device
) -> dict[str, Source]:
    """The checkpoint's tensors as if it had never been quantised. Nothing is read yet."""
    plain = dict(tensors)
    for name, values in tensors.items() if form else ():
        assert form is not None
        shape, stored_as = values.get_shape(), values.get_dtype()
        if form.method == "fp8" and stored_as == E4M3 and len(shape) in (2, 3):
            grid = [-(-size // block) for size, block in zip(shape[-2:], form.block, strict=True)]
            short = name.removesuffix(".weight") + ".scale"  # as DeepSeek's own code names them
            key = short if short in tensors and name + SCALES not in tensors else name + SCALES
            scales = _take_scales(plain, name, key, shape[:-2] + grid, (*DTYPES, *_EXPONENTS))
            plain[name] = BlockFP8(values, scales, form.block, dtype, device)
        elif form.method == "mxfp4" and name.endswith("_proj_blocks"):
            if stored_as != "U8" or shape[3:] != [_MX_BLOCK // 2]:
                raise quantised(f"{name!r} is {shape} in {stored_as}, and not as in gpt-oss")
            weight = name.removesuffix("_blocks")
            scales = _take_scales(plain, name, f"{weight}_scales", shape[:3], _EXPONENTS)
            plain[weight] = _MXFP4(plain.pop(name), scales, form.block, dtype, device)
    for name, source in plain.items():
        if source.get_dtype().startswith(("F8", "F6", "F4")):
            reason = "" if form else ", and the configuration has no quantization_config"
            raise quantised(f"{name!r} is stored as {source.get_dtype()}{reason}")
        if form and name.endswith(SCALES) and (owner := name.removesuffix(SCALES)) in tensors:
            raise quantised(f"{owner!r} has scales, but is stored as {tensors[owner].get_dtype()}")
    return plain


def _take_scales(
    tensors: dict[str, Source], owner: str, name: str, shape: list[int], dtypes: tuple[str, ...]
) -> Scales:
    if (scales := tensors.pop(name, None)) is None:
        raise quantised(f"{owner!r} comes without the scales {name!r}")
    if scales.get_shape() != shape or scales.get_dtype() not in dtypes:
        raise InvalidInput(
            f"{name!r} is {scales.get_shape()} in {scales.get_dtype()}, but the blocks of its "
            f"weight need {shape} in one of {list(dtypes)}; use the checkpoint with its own "
            "quantization_config"
        )
    return Scales(scales)
