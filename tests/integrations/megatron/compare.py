"""What the comparisons with Megatron's stock all-to-all dispatcher share."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch.nn.functional as F

from ep_layers.modules.experts import fused
from tests.integrations.deep_ep.world import launches
from tests.integrations.megatron.world import Layout, has_engine, megatron_version, models


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    both: dict = dataclasses.field(default_factory=dict)  # config fields of both runs
    ours: dict = dataclasses.field(default_factory=dict)  # those of the run with ep_layers alone
    layout: Layout = dataclasses.field(default_factory=Layout)
    inputs: str = "plain"
    steps: int = 1
    engine: bool = False  # needs a GPU and Transformer Engine
    since: tuple = (0, 16)
    refused: str = ""  # the flag for which fused experts are refused
    fused_only: bool = False

    def skip_unless_possible(self, world):
        if self.engine and not (world.backend != "cpu" and has_engine()):
            pytest.skip("needs a GPU and Transformer Engine")
        if megatron_version() < self.since:
            pytest.skip(f"needs megatron-core {self.since}")


FUSED = {"moe_ep_layers_fused_experts": True}


def each(cases):
    """Parametrises over the cases, in an order that sets each layout up once."""
    ordered = sorted(cases, key=lambda case: case.layout)
    return pytest.mark.parametrize("case", ordered, ids=lambda case: case.name)


@contextlib.contextmanager
def fused_experts_run(env, layers):
    """Megatron's own experts must not run, and on a GPU 16-bit rows must reach our kernels."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(mock.patch.object(layer.experts, "forward", None))
        chosen = stack.enter_context(
            mock.patch.object(fused, "kernels_for", wraps=fused.kernels_for)
        )
        yield
    config = layers[0].config
    if env.device.type == "cuda" and config.bf16 and config.activation_func is not F.gelu:
        assert chosen.called


def assert_ours_ran(env, layers, launches_before):
    from ep_layers.integrations.megatron.token_dispatcher import TokenDispatcher

    for layer in layers:
        ours = layer.token_dispatcher
        assert isinstance(ours, TokenDispatcher)
        assert ours._started
        assert ours.dispatcher.transport == env.transport
        for dispatcher in [ours.dispatcher, *(each for each, _ in ours._static.values())]:
            dispatcher.check()
    assert env.transport != "peer" or launches(env) > launches_before


def assert_close(ours, stock, limit):
    """Returns each tensor's relative error, in the L2 norm."""
    assert ours.keys() == stock.keys()
    errors = {}
    for name, want in stock.items():
        got, want = ours[name].double(), want.double()
        assert want.isfinite().all(), f"the reference's {name} is not finite"
        errors[name] = float((got - want).norm() / want.norm().clamp_min(1e-30))
    assert any("experts" in name for name in stock)
    assert any(want.any() for want in stock.values())
    wrong = [f"{name}: {error:.2e}" for name, error in errors.items() if not error <= limit]
    assert not wrong, f"{len(wrong)} of {len(errors)} differ by over {limit}: {wrong[:24]}"
    print(f"largest relative error of {len(errors)} tensors: {max(errors.values()):.1e}")
    return errors


def tolerance(config):
    return 6e-2 if config.fp8 else 2e-2 if config.bf16 else 1e-4


CAPACITY = {"moe_expert_capacity_factor": 0.75}
PADDED = {"moe_expert_capacity_factor": 1.25, "moe_pad_expert_input_to_capacity": True}
SHARED = {"moe_shared_expert_intermediate_size": 64}
OVERLAP = SHARED | {"moe_shared_expert_overlap": True, "moe_shared_expert_gate": True}
FLEX = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"}
SIGMOID = {
    "num_moe_experts": 16,
    "moe_router_topk": 4,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_topk_scaling_factor": 2.5,
    "moe_router_load_balancing_type": "seq_aux_loss",
}
FP32 = {"bf16": False}


def new_layer(env, **settings):
    return models.make_layer(env, models.make_config(env, Layout(), **settings))


def forward_backward(env, layer, inputs="plain"):
    config = layer.config
    length = models.sequence_length(env) - 5 * env.rank * (inputs == "uneven")
    shape = (length, models.MICRO_BATCH, config.hidden_size)
    x = models.random(*shape, seed=("x", env.rank))
    if inputs == "skewed":  # Every token picks expert 0, with next to no weight elsewhere.
        x += 400 * layer.router.weight[0].detach().float().cpu()
    if inputs == "large":  # enough to reach an activation's clamp
        x *= 4
    x = x.to(env.device, config.params_dtype).requires_grad_()
    extra = {}
    if inputs == "padded":
        extra["padding_mask"] = (models.random(shape[1], length, seed=env.rank) > 0).to(env.device)
    y, _ = layer(x, **extra)
    y.backward(models.random(*shape, seed=("dy", env.rank)).to(y))
    results = {name: parameter.grad for name, parameter in layer.named_parameters()}
    results = {name: grad.clone() for name, grad in results.items() if grad is not None}
    layer.zero_grad()
    return results | {"y": y.detach(), "x": x.grad}
