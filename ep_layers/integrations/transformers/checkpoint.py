"""Gives a safetensors checkpoint to transformers' loader, which reads each rank's own parts."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.conversion import converting_first
from ep_layers.integrations.transformers.quantization import Format, Source, widened
from ep_layers.integrations.transformers.stored_fp8 import keep_experts


@dataclass
class Stored:
    """A tensor in a file. Unlike safetensors' own slices, it leaves no pages mapped."""

    location: str
    file: Any
    name: str

    def get_shape(self) -> list[int]:
        return self.file.get_slice(self.name).get_shape()

    def get_dtype(self) -> str:
        return self.file.get_slice(self.name).get_dtype()

    def __getitem__(self, part: Any) -> Tensor:
        if part is ... or list(part) == [slice(0, size) for size in self.get_shape()]:
            return self.file.get_tensor(self.name)
        with safe_open(self.location, "pt") as mapped:  # only a mapping reads a part of a tensor
            return mapped.get_slice(self.name)[part].clone()


def open_file(location: str, stack: ExitStack) -> dict[str, Source]:
    try:
        file = stack.enter_context(safe_open(location, "pt", backend="pread"))
    except SafetensorError as error:
        raise InvalidInput(f"{location!r} is damaged ({error}); fetch it again") from None
    return {name: Stored(location, file, name) for name in file.keys()}  # noqa: SIM118


class Checkpoint(ExitStack):
    """One file or an index of many, in a folder or on the Hub."""

    def __init__(self, path: str, hub_options: dict[str, Any]) -> None:
        super().__init__()
        self._path, self._hub_options = path, hub_options
        if self._find(SAFE_WEIGHTS_NAME):
            filenames = [SAFE_WEIGHTS_NAME]
        elif index := self._find(SAFE_WEIGHTS_INDEX_NAME):
            filenames = _read_index(index)
        else:
            raise InvalidInput(
                f"{path!r} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}; load "
                "it with transformers and save it again, which writes safetensors"
            )
        self.tensors: dict[str, Source] = {}
        for filename in filenames:
            if (location := self._find(filename)) is None:
                raise InvalidInput(f"{path!r} lacks the file {filename!r}; fetch it again")
            self.tensors |= open_file(location, self)

    def read_into(
        self,
        model: PreTrainedModel,
        device: torch.device,
        form: Format | None = None,
        keeps_fp8: bool = False,
        **dtypes: Any,
    ) -> Any:
        """Give the model new tensors. Returns what transformers needs to finish loading it."""
        tensors = widened(self.tensors, form, dtypes.get("dtype", model.dtype), device)
        settings = LoadStateDictConfig(
            self._path,
            device_map={"": device},
            weight_mapping=get_model_conversion_mapping(model),
            **dtypes,
        )
        if keeps_fp8:
            keep_experts(model, tensors, settings.weight_mapping)
        with one_tensor_at_a_time(), converting_first(model, settings.weight_mapping):
            report, _ = convert_and_load_state_dict_in_model(model, tensors, settings)
        model._adjust_missing_and_unexpected_keys(report)
        ties = [{*pair} for pair in model.all_tied_weights_keys.items()]
        missing = report.missing_keys.difference(*(t for t in ties if t - report.missing_keys))
        for name, found, wanted in sorted(report.mismatched_keys):
            raise InvalidInput(
                f"{self._path!r} gives {name!r} the shape {list(found)} here, but the configuration"
                f" makes it {list(wanted)}; use the whole checkpoint, with its own configuration"
            )
        if missing:
            raise InvalidInput(
                f"{self._path!r} lacks {min(missing)!r}, or a part of it; it must hold a whole "
                f"{type(model).__name__} of its configuration"
            )
        return settings, report

    def _find(self, filename: str) -> str | None:
        return cached_file(
            self._path, filename, _raise_exceptions_for_missing_entries=False, **self._hub_options
        )


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """transformers' threads would read all experts before it stacks any, in twice the memory."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)


def _read_index(location: str) -> list[str]:
    try:
        filenames = sorted({*json.loads(Path(location).read_bytes())["weight_map"].values()})
        paths = [Path(filename) for filename in filenames]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InvalidInput(f"{location!r} is damaged; fetch it again") from None
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise InvalidInput(f"{location!r} names {str(path)!r}, which is outside its folder")
    return filenames
