"""Models that transformers splits itself, on ranks that are the whole world."""

import os
from unittest import mock

import huggingface_hub.constants
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig, mixin

from ep_layers.modules.sharding import is_dtensor

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer
_make_meshes, _meshes = mixin.initialize_distributed_mesh, {}


def _known_meshes(config):
    """transformers makes eight groups for each model, and their threads never end."""
    sizes = config.fsdp_size, config.tp_size, config.ep_size, config.dp_replicate_size
    if sizes not in _meshes:
        _meshes[sizes] = _make_meshes(config)
    return _meshes[sizes]


def load(folder, implementation="ep_layers", kind=AutoModelForCausalLM, dtype="auto", **sizes):
    """By default with FSDP2, and with the experts split over all ranks."""
    world = dist.get_world_size()
    sizes = {"fsdp_size": world // sizes.get("tp_size", 1), "ep_size": world} | sizes
    config = DistributedConfig(ep_implementation=implementation, **sizes)
    with mock.patch.object(mixin, "initialize_distributed_mesh", _known_meshes):
        return kind.from_pretrained(
            folder, distributed_config=config, dtype=dtype, use_kernels=False
        )


def whole(tensor):
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def as_under_torchrun(env):
    """accelerate goes by these, though the ranks have met already."""
    os.environ.update(RANK=str(env.rank), WORLD_SIZE=str(env.num_ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")


def rows(count=16, length=6):
    tokens = torch.randint(2, 50, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()]
