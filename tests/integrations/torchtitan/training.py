"""torchtitan's own Trainer on its debug MoE model, cut down, with random tokens.

Its data sets, loggers and tokenizer are left out. It has no CPU mode, so one is patched in, and
causal attention stands in for FlexAttention, which has no backward pass on a CPU.
"""

import dataclasses
import functools
import sys
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

UNUSED = "datasets datasets.distributed torch.utils.tensorboard torchdata.stateful_dataloader"


@functools.cache
def import_trainer(device):
    for name in UNUSED.split():
        sys.modules[name] = mock.MagicMock(StatefulDataLoader=type("Unused", (), {}))
    from torchtitan.tools import utils

    if device.type == "cpu":
        memory = mock.Mock(total_memory=1)
        utils.device_type, utils.device_module = "cpu", mock.MagicMock()
        utils.device_module.configure_mock(
            get_device_name=lambda _: "H100",
            get_device_properties=lambda _: memory,
            memory_stats=lambda _: {},
        )
    utils.get_local_device = lambda: device
    from torchtitan.trainer import Trainer

    return Trainer


def small_model():
    from torchtitan.models import qwen3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    spec = qwen3.model_registry("debugmodel_moe")
    model = spec.model
    model.layers = qwen3._build_qwen3_moe_layers(
        fuse_qkv=True,
        n_layers=2,
        dim=model.dim,
        n_heads=2,
        n_kv_heads=2,
        head_dim=128,
        moe_hidden_dim=32,
        num_experts=8,
        top_k=3,
        attn_backend="flex",
        moe_comm_backend="standard",
        rope=model.layers[0].attention.rope,
    )
    for layer in model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return spec


def train(device, overrides, ep_degree=2, change=None, steps=4):
    """Each step's loss and gradient norm, and the trainer."""
    trainer_class = import_trainer(device)
    from torchtitan.config.override import parse_cli_imports
    from torchtitan.distributed import utils
    from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

    config = qwen3_moe_debug()
    config.model_spec = small_model()
    config.override.imports = parse_cli_imports(overrides)
    config.parallelism.expert_parallel_degree = ep_degree
    config.training = dataclasses.replace(
        config.training, local_batch_size=2, seq_len=16, steps=steps, disable_cuda_graphs=True
    )
    config.debug.seed = 0
    # The default needs PyTorch 2.14, and its stock dispatcher an all-to-all that gloo lacks.
    config.parallelism.spmd_backend = "partial_dtensor"
    if change is not None:
        change(config)
    tokens = torch.randint(2048, (2, 17), generator=torch.Generator().manual_seed(dist.get_rank()))
    batches = [({"input": tokens[:, :-1]}, tokens[:, 1:]) for _ in range(steps)]
    with (
        tempfile.TemporaryDirectory() as config.dump_folder,
        mock.patch.object(utils, "init_distributed", lambda *_, **__: dist.get_world_size()),
        mock.patch.object(type(config.tokenizer), "build"),
        mock.patch.object(type(config.dataloader), "build", return_value=batches),
    ):
        trainer, logged = trainer_class(config), []
        trainer.metrics_processor.log = lambda step, loss, _, norm, **__: logged.append(
            (loss, norm)
        )
        for module in trainer.model_parts[0].modules():
            if isinstance(module, FSDPModule):  # gloo cannot scale as it reduces
                module.set_force_sum_reduction_for_comms(True)
        data = trainer.batch_generator(batches)
        for trainer.step in range(1, steps + 1):
            trainer.train_step(data)
    return torch.tensor(logged), trainer
