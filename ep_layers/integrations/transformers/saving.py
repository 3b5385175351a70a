"""Writes a whole model as transformers does, from the ranks' parts and one file at a time."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import convert_file_size_to_int

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.collectives import groups_of, together
from ep_layers.integrations.transformers.conversion import shapes_from
from ep_layers.integrations.transformers.folder import draft_in
from ep_layers.integrations.transformers.layout import only_decodes, stays_fp8
from ep_layers.modules.sharding import ExpertSharding, experts_of, is_dtensor, ranks_of
from ep_layers.training.exchange import device_for


def save_pretrained(
    model: PreTrainedModel,
    /,
    save_directory: str | Path,
    is_main_process: bool | None = None,
    *,
    max_shard_size: int | str = "5GB",
    save_original_format: bool = True,
    **others: Any,
) -> None:
    """Save a model that plain transformers loads. All ranks call, and one of them writes.

    Args:
        is_main_process: whether this rank writes. None: if it is rank 0 of the world.
        max_shard_size: of a file. The writer holds one file and one layer in host memory.
        save_original_format: name the tensors as published checkpoints do, not as the model does.
    """
    state = model.state_dict(keep_vars=True)  # first, since it makes FSDP2 reshard
    groups = groups_of(model)
    if is_main_process is None:
        is_main_process = not dist.is_initialized() or dist.get_rank() == 0
    writer = _first_volunteer(is_main_process, groups)
    draft = None
    with together(groups), ExitStack() as cleanup:
        with together(groups):
            _require_savable(model, others)
            if writer == (dist.get_rank() if groups else 0):
                max_shard_bytes = convert_file_size_to_int(max_shard_size)
                draft = cleanup.enter_context(draft_in(Path(save_directory)))
        # Where no rank writes, these hold a replica of the model that others save.
        if writer is not None:
            tensors = _whole_tensors(model, state, writer)
            try:
                if draft is not None:
                    _write_configuration(draft.path, model)
                    named = _as_published(model, tensors) if save_original_format else tensors
                    _write_weights(draft.path, named, max_shard_bytes)
                    draft.commit()
            finally:
                for _ in tensors:  # also after a failure, as the other ranks go on sending
                    pass


def _first_volunteer(offers: bool, groups: list[dist.ProcessGroup]) -> int | None:
    first = (dist.get_rank() if groups else 0) if offers else None
    for group in groups:
        ranks = [first] * group.size()
        dist.all_gather_object(ranks, first, group)
        first = min((rank for rank in ranks if rank is not None), default=None)
    return first


def _require_savable(model: PreTrainedModel, options: dict[str, Any]) -> None:
    options.pop("safe_serialization", None)  # transformers ignores it too
    if used := [name for name, value in options.items() if value]:
        raise InvalidInput(
            f"save_pretrained does not take {used} once the experts are split; call it on every "
            "rank, with a folder"
        )
    if any(map(stays_fp8, model.modules())):
        raise only_decodes("saved again")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise InvalidInput("the model has adapters; merge them, or save them with PEFT")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InvalidInput("the model is on the meta device, and has no weights to save")


def _whole_tensors(
    model: PreTrainedModel, state: dict[str, Any], writer: int
) -> Iterator[tuple[str, Tensor]]:
    """On the writer, every tensor on the host. The other ranks send theirs and get nothing."""
    owners = {id(p): module.sharding for module in experts_of(model) for p in module.parameters()}
    writes = not groups_of(model) or dist.get_rank() == writer
    seen, sources = set(), model.all_tied_weights_keys
    for name, parameter in state.items():
        if id(parameter) in seen or state.get(sources.get(name)) is parameter:  # tied
            continue
        seen.add(id(parameter))
        tensor, sharding = parameter.detach(), owners.get(id(parameter))
        if sharding is None:
            if is_dtensor(tensor):
                tensor = cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
            if writes:
                yield name, tensor.cpu().contiguous()
            continue
        own = _own_experts(tensor, sharding) if is_dtensor(tensor) else tensor
        whole = own.new_empty(sharding.num_experts if writes else 0, *own.shape[1:], device="cpu")
        for expert, matrix in _gather(own, sharding, writer, writes):
            whole[expert] = matrix
        if writes:
            yield name, whole


def _as_published(
    model: PreTrainedModel, tensors: Iterator[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """A layer at a time, since a published tensor may be made of several of the layer's."""
    for _, items in itertools.groupby(tensors, lambda item: re.findall(r"^.*?\.\d+\.", item[0])):
        layer = dict(items)
        with shapes_from(model, layer.__getitem__):
            converted = revert_weight_conversion(model, layer)
        del layer
        for name in list(converted):  # a view would keep all experts alive
            yield name, converted.pop(name).clone(memory_format=torch.contiguous_format)


def _own_experts(split: DTensor, sharding: ExpertSharding) -> Tensor:
    """[E/R, ...], gathered from FSDP's parts. `full_tensor` would gather all E on every rank."""
    own, mesh = split.to_local(), split.device_mesh
    like = torch.empty(len(sharding.local_experts), *split.shape[1:], device="meta")
    for group, placement in zip(mesh.get_all_groups(), split.placements, strict=True):
        if ranks_of(group) not in ([], ranks_of(sharding.group)) and hasattr(placement, "dim"):
            line = DeviceMesh.from_group(group, mesh.device_type)
            own = DTensor.from_local(
                own, line, [Shard(placement.dim)], shape=like.shape, stride=like.stride()
            ).full_tensor()
    return own


def _gather(
    own: Tensor, sharding: ExpertSharding, writer: int, writes: bool
) -> Iterator[tuple[int, Tensor]]:
    """On the writer, each expert's number and weights. Each rank sends one at a time."""
    group = sharding.group
    if group is None:
        yield from enumerate(own if writes else ())
    elif writer in ranks_of(group):
        for slot, matrix in enumerate(own):
            matrix = matrix.to(device_for(group)).contiguous()
            parts = [torch.empty_like(matrix) for _ in range(group.size() * writes)]
            dist.gather(matrix, parts or None, writer, group)
            yield from ((rank * len(own) + slot, part) for rank, part in enumerate(parts))


def _write_configuration(folder: Path, model: PreTrainedModel) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _write_weights(
    folder: Path, tensors: Iterator[tuple[str, Tensor]], max_shard_bytes: int
) -> None:
    contents: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, folder / str(len(contents)), metadata={"format": "pt"})
        contents.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > max_shard_bytes:
            flush()
            size = 0
        held[name] = tensor
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()

    count = len(contents)
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        numbered = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / str(number)).rename(folder / (numbered if count > 1 else SAFE_WEIGHTS_NAME))
        files |= dict.fromkeys(names, numbered)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")
