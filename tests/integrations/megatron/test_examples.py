"""The launch scripts' flags pass Megatron's own parser and checks, at their full sizes."""

import os
import runpy
import subprocess
import sys
from unittest import mock

import pytest

from tests.backends import on
from tests.integrations.megatron.world import EXAMPLES

# GPUs, layers, hidden size, experts, top-k
MODELS = {
    "mixtral_8x7b.sh": (32, 32, 4096, 8, 2),
    "qwen3_30b_a3b.sh": (16, 48, 2048, 128, 8),
    "qwen3_reduced.sh": (4, 2, 2048, 64, 8),
    "deepseek_v3.sh": (1024, 61, 7168, 256, 8),
    "deepseek_v3_reduced.sh": (4, 4, 512, 32, 8),
    "tiny.sh": (4, 2, 256, 8, 2),
}


def executable(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def command_of(tmp_path, *words, **variables):
    """The arguments that a script gives to Python, and its CUDA_DEVICE_MAX_CONNECTIONS."""
    executable(
        tmp_path / "python",
        '[ "$1" = -c ] || printf "%s\\n" "${CUDA_DEVICE_MAX_CONNECTIONS:-8}" "$@"',
    )
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python", "DATA": "text"}
    output = subprocess.check_output(["bash", *map(str, words)], env=environ | variables, text=True)
    connections, *arguments = output.splitlines()
    return arguments, connections


def test_every_script_is_listed():
    assert {path.name for path in EXAMPLES.glob("*.sh")} == {*MODELS, "common.sh", "slurm.sh"}


@on("cpu")
@pytest.mark.usefixtures("training_loop")
@pytest.mark.parametrize("script", MODELS)
def test_flags_pass_megatrons_parser(env, tmp_path, script):
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import transformer_config
    from megatron.training import arguments as parser
    from megatron.training import global_vars

    from ep_layers.integrations.megatron import swap

    if env.rank:
        return
    num_gpus, *sizes = MODELS[script]
    arguments, connections = command_of(tmp_path, EXAMPLES / script)
    arguments = arguments[arguments.index(str(EXAMPLES / "pretrain.py")) :]
    environ = {"WORLD_SIZE": str(num_gpus), "RANK": "0", "CUDA_DEVICE_MAX_CONNECTIONS": connections}
    # The checks look at the GPU and at Transformer Engine's version.
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.dict(os.environ, environ),
        mock.patch.dict(swap._flags),
        mock.patch.object(global_vars, "_GLOBAL_ARGS", None),
        mock.patch.object(parser, "get_device_arch_version", lambda: 9),
        mock.patch.object(rope_utils, "fused_apply_rotary_pos_emb", mock.Mock()),
        mock.patch.object(parser, "is_te_min_version", lambda *args: True),
        mock.patch.object(transformer_config, "is_te_min_version", lambda *args: True),
    ):
        run = runpy.run_path(arguments[0])["configure"]()
        run.validate()
        config = run.model.transformer
        options = swap._requested_options(config)
        swap.support.check_settings(config, options)
    assert options.get("fused_experts", False) == (config.fp8 is None)
    names = "num_layers", "hidden_size", "num_moe_experts", "moe_router_topk"
    assert [getattr(config, name) for name in names] == sizes


def test_slurm_starts_torchrun_on_each_node(tmp_path):
    from torch.distributed.run import parse_args

    executable(tmp_path / "scontrol", "echo first; echo second")
    executable(tmp_path / "srun", 'shift; SLURM_NODEID=1 exec "$@"')
    job = {"SLURM_JOB_NODELIST": "some", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "4"}
    words = EXAMPLES / "slurm.sh", EXAMPLES / "qwen3_30b_a3b.sh", "--save", "a $b; c"
    arguments, _ = command_of(tmp_path, *words, **job)
    assert arguments[:2] == ["-m", "torch.distributed.run"]
    torchrun = parse_args(arguments[2:])
    assert (torchrun.nnodes, torchrun.node_rank, torchrun.nproc_per_node) == ("2", 1, "4")
    assert torchrun.master_addr == "first"
    assert torchrun.training_script_args[-2:] == ["--save", "a $b; c"]
