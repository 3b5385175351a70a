"""A profiler trace shows Megatron's shared experts running while our transfers are in flight."""

import re
from unittest import mock

import torch

from tests.backends import on
from tests.integrations.megatron import world
from tests.integrations.megatron.world import Layout, models
from tests.modules.traces import kernels_of

pytestmark = on("peer")

ALONE = Layout(ep=1)
# On one SM, these transfers outlast the host's next launches.
TOKENS = 16384
SETTINGS = {
    "hidden_size": 2048,
    "moe_router_topk": 4,
    "moe_shared_expert_intermediate_size": 256,
    "moe_ep_layers_num_sms": 1,
}


def products_beside_transfers(env, overlap):
    """For each pass and kind of kernel. The router and the routed experts must wait their turn."""
    with mock.patch.object(world, "WORLD_SIZE", 1):
        world.enter(env, ALONE)
    config = models.make_config(
        env, ALONE, ours=True, moe_shared_expert_overlap=overlap, **SETTINGS
    )
    layer, outputs = models.make_layer(env, config), []
    shape = TOKENS, 1, config.hidden_size
    x = torch.randn(shape, device=env.device, dtype=config.params_dtype, requires_grad=True)
    passes = {
        "forward": lambda: outputs.append(layer(x)[0]),
        "backward": lambda: outputs.pop().backward(x.detach()),
    }
    for run in [*passes.values()] * 2:  # a kernel's first use waits for all that run
        run()
    counts = {}
    for way, run in passes.items():
        kernels = kernels_of(run)
        products = [k for k in kernels if re.search("gemm|nvjet|cutlass|xmma", k[0], re.I)]
        for name in "dispatch", "combine":
            transfers = [k for k in kernels if re.search(rf"\bep::.*\b{name}\b", k[0])]
            assert products and transfers, kernels
            counts[way, name] = sum(
                any(t[1] < (p[1] + p[2]) / 2 < t[2] for t in transfers) for p in products
            )
    return counts


def test_shared_experts_run_beside_both_transfers_in_both_passes(ranks):
    environ = {"TORCHDYNAMO_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    with ranks.throwaway(1, mps=False, environ=environ) as own:
        [on], [off] = (
            own.within(world.START_SECONDS).run(products_beside_transfers, 1, overlap)
            for overlap in (True, False)
        )
    print(f"products beside a transfer: {on} with the flag, {off} without")
    assert all(on.values()) and not any(off.values())
