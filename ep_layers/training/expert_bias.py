"""Balancing without a loss: a bias on each expert's score that moves against its load."""

import torch
import torch.distributed as dist
from torch import nn

from ep_layers.errors import InvalidInput
from ep_layers.modules.registry import live_layers
from ep_layers.modules.sharding import ranks_of
from ep_layers.training.model import layers_of
from ep_layers.validation import check_group


@torch.no_grad()
def update_expert_bias(
    model: nn.Module, *, group: dist.ProcessGroup | dist.DeviceMesh | None
) -> None:
    """Move each expert's bias by its layer's `expert_bias_rate`, towards an even load.

    Every rank of `group` calls it once for each optimizer step. It uses the routes taken in
    training mode since its last call.

    Args:
        model: Any module that holds layers.
        group: A process group or 1-D `DeviceMesh` of all ranks that hold a copy of these routers:
            the data-parallel ranks, not only `ep_group`. In one process it is `None`.

    Raises:
        InvalidInput: If `group` lacks a rank of a layer's `ep_group`.
    """
    given = check_group("group", group)
    members, steered = ranks_of(given), []
    for name, layer in layers_of(model).items():
        bias, rate = layer.router.expert_bias, layer.router.expert_bias_rate
        if bias is None or rate is None:
            continue
        if absent := sorted({*ranks_of(layer.experts.sharding.group)} - {*members}):
            raise InvalidInput(
                f"group lacks ranks {absent} of the ep_group of layer {name!r}, so their biases "
                "would drift apart; pass the group of all ranks that hold a copy of the router"
            )
        steered.append((bias, rate, live_layers[layer].load_stats.loads_for_bias(bias.device)))
    if not steered:
        return
    summed = torch.cat([loads.to(steered[0][0].device) for *_, loads in steered])
    if members:
        dist.all_reduce(summed, group=given)
    parts = summed.split([len(loads) for *_, loads in steered])
    for (bias, rate, loads), part in zip(steered, parts, strict=True):
        # In integers, so that a load equal to the mean is seen to be.
        bias.add_((part.sum() - part * len(part)).sign().to(bias), alpha=rate)
        loads.zero_()
