"""Replaces the experts of a model that is already built."""

import functools
import inspect
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.architectures import architecture_of, quantised
from ep_layers.integrations.transformers.checkpoint import DTYPES
from ep_layers.integrations.transformers.experts import InterleavedExperts, ParallelExperts
from ep_layers.integrations.transformers.generation import generate
from ep_layers.integrations.transformers.saving import save_pretrained
from ep_layers.modules.sharding import ExpertSharding, experts_of, is_dtensor
from ep_layers.modules.usage import called_from
from ep_layers.training import hooks
from ep_layers.training.reducer import eagerly

Model = TypeVar("Model", bound=nn.Module)

# The experts take no rows in FP8, which is what `dequantize` is for.
OPTIONS = (
    "fused",
    *(
        name
        for name, parameter in inspect.signature(Dispatcher).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != "dequantize"
    ),
)


def enable(
    model: Model, ep_group: dist.ProcessGroup | dist.DeviceMesh | None, **options: Any
) -> Model:
    """Keep only this rank's experts of a model that is already built, in place.

    Every rank must have built the same weights. Call it before DDP or FSDP2, and before an
    optimizer's first step. It does not communicate.

    Args:
        model: A transformers `PreTrainedModel` of a supported family, with any head.
        ep_group: A process group or 1-D `DeviceMesh`. `None` keeps every expert here.
        **options: `fused`, as for `EPMoELayer`, and the Dispatcher's except `dequantize`.

    Returns:
        The same model.

    Raises:
        InvalidInput: If the model or an option is not supported. The model is then unchanged.
    """
    if unknown := [name for name in options if name not in OPTIONS]:
        raise InvalidInput(f"{unknown} are not among enable's options, {list(OPTIONS)}")
    fused = options.pop("fused", None)
    mesh: Any = ep_group if hasattr(ep_group, "device_type") else None
    # One at a time, so that each layer's whole experts are freed before the next are copied.
    for name in _replaceable(model):
        whole: Any = model.get_submodule(name)
        dispatcher = Dispatcher(whole.num_experts, ep_group, **options)
        sharding = ExpertSharding(whole.num_experts, dispatcher.group, mesh)
        kind = InterleavedExperts if whole.is_transposed else ParallelExperts
        model.set_submodule(name, kind(whole, dispatcher, sharding, fused))
    methods = {"save_pretrained": save_pretrained, "generate": generate}
    for name, method in methods.items():
        if hasattr(model, name):
            setattr(model, name, functools.partial(method, model))
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part._init_weights = functools.partial(_init_weights, part)
    if dispatcher.num_ranks > 1:
        model.base_model.register_forward_pre_hook(_refuse_trainer)  # type: ignore[union-attr]
    hooks.install()
    return model


def _init_weights(owner: PreTrainedModel, module: nn.Module) -> None:
    """transformers picks a module's initialiser by its class, and so would pass ours by."""
    if not isinstance(module, ParallelExperts):
        return type(owner)._init_weights(owner, module)

    def init(name: str, weight: Tensor) -> None:
        if name.endswith("_bias"):
            weight.zero_()
        else:
            weight.normal_(0, owner.config.initializer_range)

    if not module.down_proj.is_meta:
        module.init_each(init)


@eagerly
def _refuse_trainer(model: nn.Module, args: object) -> None:
    """Trainer saves on one rank. That is right only for adapters, which are not split."""
    if not (torch.is_grad_enabled() and called_from("transformers.trainer")):
        return
    trains = any(p.requires_grad for experts in experts_of(model) for p in experts.parameters())
    if trains or not any(hasattr(module, "base_layer") for module in model.modules()):
        raise InvalidInput(
            "transformers' Trainer saves on one rank, which holds only some of the experts; train "
            "in a loop of your own, with accelerate or with Lightning, or train only PEFT adapters "
            "outside the experts"
        )


def _replaceable(model: nn.Module) -> list[str]:
    """The names of the experts modules."""
    if not isinstance(model, PreTrainedModel):
        raise InvalidInput(
            f"model is a {type(model).__name__}, but must be a transformers PreTrainedModel; "
            "call enable before wrapping it"
        )
    architecture = architecture_of(model.config.to_dict())
    if experts_of(model):
        raise InvalidInput("the model's experts are split already; call enable once")
    if any(map(is_dtensor, model.parameters())):
        raise InvalidInput(
            "the model is distributed already; call enable before FSDP2, and leave transformers' "
            "own tensor and expert parallelism off"
        )
    found = {n: m for n, m in model.named_modules() if type(m) is architecture.experts}
    if not found:
        raise InvalidInput(
            f"this {type(model).__name__} has no {architecture.experts.__name__}; use a model "
            "with experts, built by transformers' own code, without trust_remote_code"
        )
    for name, experts in found.items():
        if hasattr(experts, "_hf_hook"):
            raise InvalidInput("a device_map spreads or offloads the model; load it on one device")
        if hasattr(model.get_submodule(name.rpartition(".")[0]), "base_layer"):
            raise InvalidInput(f"{name} has an adapter, which is not supported; merge it first")
        if (dtype := experts.down_proj.dtype) not in DTYPES.values():
            raise quantised(f"{name} is {dtype}")
    return list(found)
