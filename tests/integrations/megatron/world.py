"""Four long-lived ranks on which Megatron's process groups are set up."""

import argparse
import dataclasses
import datetime
import functools
import importlib.metadata
import importlib.util
import logging
import os
import sys
import warnings

import torch
import torch.distributed as dist

from ep_layers.integrations.megatron import add_arguments
from tests.programs import ROOT

WORLD_SIZE = 4
ENVIRON = {
    # Megatron would compile its small fused functions again for every shape.
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "NVIDIA_TF32_OVERRIDE": "0",
}
START_SECONDS = 180


@functools.cache
def megatron_version():
    return tuple(map(int, importlib.metadata.version("megatron-core").split(".")[:2]))


def has_engine():
    return importlib.util.find_spec("transformer_engine") is not None


@dataclasses.dataclass(frozen=True, order=True)
class Layout:
    pp: int = 1
    vpp: int = 0
    cp: int = 1
    tp: int = 1
    etp: int = 1
    ep: int = 4

    @property
    def sizes(self):
        """The names that parallel_state and TransformerConfig share."""
        return {
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "virtual_pipeline_model_parallel_size": self.vpp or None,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.etp,
        }


class _Models:
    """models.py, which only the ranks import: on CPU, Megatron needs their stand-ins."""

    def __getattr__(self, name):
        return getattr(sys.modules.get(f"{__package__}.models"), name)


models = _Models()
_layout = None


def _start(env):
    warnings.simplefilter("ignore")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    if env.device.type == "cpu":
        from tests.integrations.megatron import stand_ins

        stand_ins.install()
    # Pipelines of two stages also send through the default group, so it must suit the device.
    store = dist.PrefixStore("megatron", dist.distributed_c10d._get_default_store())
    dist.destroy_process_group()
    dist.init_process_group(
        "nccl" if env.device.type == "cuda" else "gloo",
        store=store,
        rank=env.rank,
        world_size=WORLD_SIZE,
        timeout=datetime.timedelta(seconds=START_SECONDS),
    )
    if env.device.type == "cpu":
        _keep_groups()
    import tests.integrations.megatron.models  # noqa: F401  (slow, so it is done under the longer deadline)


def _keep_groups():
    """One gloo group for each set of ranks. Megatron makes dozens a layout, each with threads."""
    new_group = functools.cache(dist.new_group)
    dist.new_group = lambda ranks, **options: new_group(tuple(ranks))
    dist.destroy_process_group = lambda group: None


def enter(env, layout):
    global _layout
    if _layout is None:
        _start(env)
    # CUDA graphs cannot be captured from a model built on the default stream, and Megatron
    # returns to that stream whenever it has made graphs of its own.
    if env.device.type == "cuda" and torch.cuda.current_stream() == torch.cuda.default_stream():
        env.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    from megatron.core import parallel_state

    if layout != _layout:
        if _layout is not None:
            env.synchronize()
            dist.barrier()
            parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**layout.sizes)
        _layout = layout
    # Megatron exports its choice of attention back end, and then refuses another.
    for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        os.environ.pop(name, None)


EXAMPLES = ROOT / "examples" / "megatron"


def parse(*words):
    return add_arguments(argparse.ArgumentParser()).parse_args(words)
