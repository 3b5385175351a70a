"""The flags, and the runner that gives them to an unmodified script."""

import inspect

import pytest

import ep_layers as ep
from tests.integrations.megatron.world import parse
from tests.tools.commands import python

RUNNER = "-m", "ep_layers.integrations.megatron"
SCRIPT = """
import sys
import beside
print(__name__, sys.argv[1:], "megatron.core" in sys.modules)
sys.exit(3)
"""

BUILDS_A_LAYER = """
import types
import torch.distributed as dist
from megatron.core import parallel_state
from tests.integrations.megatron import stand_ins, world
stand_ins.install()
from tests.integrations.megatron import models
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
env = types.SimpleNamespace(device=models.torch.device("cpu"))
config = models.make_config(env, world.Layout(ep=1), moe_token_dispatcher_type="flex")
print("SMs", models.make_layer(env, config).token_dispatcher.dispatcher.num_sms)
"""


def test_every_option_has_a_flag():
    options = list(inspect.signature(ep.Dispatcher).parameters)[2:]
    options += ["fused_experts", "redundant_experts", "expert_sms", "expert_precision"]
    assert vars(parse()) == {"moe_ep_layers": False} | {f"moe_ep_layers_{o}": None for o in options}
    args = parse(
        *("--moe-ep-layers-num-sms", "12", "--moe-ep-layers-timeout", "1.5"),
        *("--moe-ep-layers-transport", "peer", "--moe-ep-layers-dequantize", "false"),
    )
    assert (args.moe_ep_layers_num_sms, args.moe_ep_layers_timeout) == (12, 1.5)
    assert (args.moe_ep_layers_transport, args.moe_ep_layers_dequantize) == ("peer", False)


def test_the_script_gets_its_arguments_and_keeps_its_status(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    words = "--a", "b c", "--moe-ep-layers-num-sms", 8, "--moe-ep"
    out, _ = python(*RUNNER, tmp_path / "script.py", *words, status=3)
    assert out == "__main__ ['--a', 'b c', '--moe-ep'] False\n"


def test_the_flags_reach_the_scripts_layers(tmp_path):
    (tmp_path / "script.py").write_text(BUILDS_A_LAYER)
    out, err = python(
        *RUNNER, tmp_path / "script.py", "--moe-ep-layers", "--moe-ep-layers-num-sms", 8
    )
    assert "SMs 8" in out, err


@pytest.mark.parametrize("words", [[], ["missing.py", "--moe-ep-layers"]])
def test_the_script_must_exist(words):
    assert "script" in python(*RUNNER, *words, status=2)[1].splitlines()[-1]
