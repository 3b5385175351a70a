"""Checks the options of a layer's parts, and builds those that come in several kinds."""

import difflib
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules.experts import transformer_engine
from ep_layers.modules.experts.custom import CustomExperts
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.experts.stored import StoredExperts
from ep_layers.modules.sharding import ExpertSharding, ranks_of
from ep_layers.validation import (
    check_flag,
    check_size,
)

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class UnknownOption(InvalidInput, TypeError):
    """Also what Python raises for a keyword that a function does not take."""


def require_router(
    router: object,
    top_k: int,
    renormalize: bool | None,
    route_scale: float,
    num_groups: int,
    top_groups: int | None,
) -> None:
    if router is None:
        if renormalize is None and top_k == 1:
            raise InvalidInput(
                "top_k is 1, and a single score divided by itself is always 1, so the router would "
                "get no gradient from the output; pass renormalize=False to let it learn, or "
                "renormalize=True to keep weights of 1"
            )
        return
    if not isinstance(router, nn.Module):
        raise InvalidInput(f"router is {router!r}, but must be None or a torch.nn.Module")
    for name, is_set in (
        ("renormalize", renormalize is not None),
        ("route_scale", route_scale != 1),
        ("num_groups", num_groups != 1),
        ("top_groups", top_groups is not None),
    ):
        if is_set:
            raise InvalidInput(f"{name} is for the layer's own router; leave it or router= out")


def require_experts(
    experts: object,
    fused: bool | None,
    expert_sms: int | None,
    recompute_dispatch: bool,
    redundant_experts: int,
    expert_precision: str | None,
) -> None:
    if fused is not None:
        check_flag("fused", fused)
    if expert_sms is not None:
        check_size("expert_sms", expert_sms)
    check_flag("recompute_dispatch", recompute_dispatch)
    if experts is None:
        return
    named = isinstance(experts, str) and experts == "transformer_engine"
    if not named and not isinstance(experts, nn.Module):
        raise InvalidInput(
            f"experts is {experts!r}, but must be None, 'transformer_engine' or a torch.nn.Module"
        )
    for name, value in (
        ("expert_sms", expert_sms),
        ("recompute_dispatch", recompute_dispatch),
        ("redundant_experts", redundant_experts),
        ("expert_precision", expert_precision),
    ):
        if value:
            raise InvalidInput(f"{name} is for the layer's own experts; leave it or experts= out")


def require_known(layer_type: type, options: Mapping[str, object]) -> None:
    """`options` are those that the layer does not take itself."""
    if not options:
        return
    theirs = inspect.signature(Dispatcher).parameters
    for name in options:
        if name not in theirs:
            known = [*inspect.signature(layer_type).parameters, *theirs]
            close = difflib.get_close_matches(name, known, 1)
            fix = f"did you mean {close[0]}?" if close else "leave it out"
            raise UnknownOption(f"{name} is not an option of {layer_type.__name__}; {fix}")


def require_dispatcher(dispatcher: object, options: Mapping[str, object]) -> None:
    if dispatcher is not None and options:
        raise InvalidInput(
            f"{', '.join(options)} cannot be given with dispatcher=; "
            "set such options on that Dispatcher"
        )
    if options.get("dequantize") is False or getattr(dispatcher, "dequantize", True) is False:
        raise InvalidInput("the layer's experts take no scales; leave dequantize=True")


def require_fit(dispatcher: object, experts: Experts | CustomExperts) -> None:
    sharding = experts.sharding
    if not isinstance(dispatcher, Dispatcher):
        raise InvalidInput(f"dispatcher is a {type(dispatcher).__name__}, but must be a Dispatcher")
    ours = sharding.num_experts, ranks_of(sharding.group)
    theirs = dispatcher.num_experts, ranks_of(dispatcher.group)
    if theirs != ours:
        raise InvalidInput(
            f"the Dispatcher has {theirs[0]} experts on ranks {theirs[1] or 'of one process'}, "
            f"but the layer has {ours[0]} on ranks {ours[1] or 'of one process'}; "
            "build both with the same num_experts and ep_group"
        )
    if isinstance(experts, transformer_engine.EngineExperts):
        transformer_engine.require_host_counts(dispatcher)


def new_dispatcher(
    num_experts: int,
    ep_group: "dist.ProcessGroup | DeviceMesh | None",
    given: Dispatcher | None,
    experts: object,
    options: dict[str, Any],
) -> tuple[Dispatcher, ExpertSharding]:
    """The layer's own Dispatcher, which one that is `given` must fit, and the experts' ranks."""
    if experts == "transformer_engine":
        transformer_engine.require_engine()
        options.setdefault("expert_alignment", transformer_engine.ALIGNMENT)
    if isinstance(given, Dispatcher) and ep_group is None:
        ep_group = given.group
    own = Dispatcher(num_experts, ep_group, **options)
    mesh = None if isinstance(ep_group, dist.ProcessGroup) else ep_group
    return own, ExpertSharding(num_experts, own.group, mesh)


def new_experts(
    given: nn.Module | str | None,
    sizes: tuple[int, int],
    sharding: ExpertSharding,
    fp8_weights: bool,
    **options: Any,
) -> Experts | CustomExperts:
    """`sizes` are H and I, and `options` those of `Experts`."""
    if isinstance(given, nn.Module):
        return CustomExperts(given, sharding)
    if given is not None:
        return transformer_engine.EngineExperts(*sizes, sharding, **options)
    return (StoredExperts if fp8_weights else Experts)(*sizes, sharding, **options)
