"""Splits the experts of a model that is already built."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers import generation, layout, quantization, trainer
from ep_layers.integrations.transformers.experts import Runner, require_known
from ep_layers.integrations.transformers.saving import save_pretrained
from ep_layers.modules.registry import live_experts
from ep_layers.modules.sharding import experts_of, is_dtensor
from ep_layers.modules.usage import called_from
from ep_layers.training import hooks
from ep_layers.training.reducer import eagerly, hooks_of

Model = TypeVar("Model", bound=nn.Module)


def enable(
    model: Model, ep_group: dist.ProcessGroup | dist.DeviceMesh | None, **options: Any
) -> Model:
    """Keep only this rank's experts of a model that is already built, in place.

    Every rank must have built the same weights. Call it before PEFT, DDP or FSDP2, and before an
    optimizer's first step. It does not communicate.

    Args:
        model: A transformers `PreTrainedModel` on the common experts interface, with any head.
        ep_group: A process group or 1-D `DeviceMesh`. `None` keeps every expert here.
        **options: `fused`, `redundant_experts` and `expert_precision`, as for `EPMoELayer`, and the
            Dispatcher's except `dequantize`.

    Returns:
        The same model.

    Raises:
        InvalidInput: If the model or an option is not supported. The model is then unchanged.
    """
    require_known(options)
    found = _replaceable(model)
    runners = [Runner(module, ep_group, **options) for module in found.values()]
    for (name, module), runner in zip(found.items(), runners, strict=True):
        _set_aside_shared_parts(model, name)
        _split(module, runner)
    vars(model)["save_pretrained"] = functools.partial(save_pretrained, model)
    generation.attach(model)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part._init_weights = functools.partial(_init_weights, part)
    if runner.sharding.group is not None:
        model.base_model.register_forward_pre_hook(_refuse_trainer)  # type: ignore[union-attr]
    elif "transformers.trainer" in sys.modules:
        trainer.install()
    hooks.install()
    return model


class SplitExperts(Runner):
    """Mixed into a family's own class. The module keeps its gate, names, layout and hooks."""

    is_tied = False

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.is_tied and (self.fully_sharded or hooks_of(self)):
            raise InvalidInput(
                "two modules of this model share their experts, whose gradients prepare_ddp and "
                "fully_shard would reduce twice; load it with a DistributedConfig instead"
            )
        if layout.stays_fp8(self) and self.fully_sharded:
            raise layout.only_decodes("sharded by FSDP2")
        y = self.run(self, hidden_states, top_k_index, top_k_weights)
        if layout.stays_fp8(self) and y.requires_grad:
            y.register_hook(_refuse_backward)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to(dtype)` would widen FP8 values without their scales, and round the scales."""
        if not layout.stays_fp8(self):
            return super()._apply(fn, recurse)
        kept = {id(parameter) for parameter in self.parameters(recurse=False)}

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in kept:
                return fn(tensor)
            return fn(tensor.view(torch.uint8)).view(tensor.dtype)

        return super()._apply(keeping_dtype, recurse)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        kinds = type(self).__mro__  # FSDP2 may have mixed in a further class
        family = next(kind for kind in kinds if SplitExperts in kind.__bases__).__bases__[1]
        return _blank, (family,), self.__getstate__()

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *args: object
    ) -> None:
        shared = [f"{prefix}{n}." for n, part in vars(self).items() if isinstance(part, nn.Module)]
        for key in [key for key in state_dict if key.startswith(tuple(shared))]:
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args)


def _refuse_backward(grad: Tensor) -> None:
    raise layout.only_decodes("trained")


@functools.cache
def _split_class(family: type) -> Any:
    return type(family.__name__, (SplitExperts, family), {})


def _blank(family: type) -> SplitExperts:
    return object.__new__(_split_class(family))


def _split(module: Any, runner: Runner) -> None:
    """The module becomes the runner."""
    sharding, state = runner.sharding, vars(runner) | vars(module)
    live_experts.discard(runner)
    module.__class__ = _split_class(module.__class__)
    module.__setstate__(state | {"may_repeat": not module.down_proj.is_meta})
    for name, parameter in module.named_parameters() if sharding.group is not None else ():
        if len(parameter) < sharding.num_experts:  # an earlier module has the same experts
            module.is_tied = True
            continue
        # In place, for an optimizer that holds it already.
        own, parameter.grad = sharding.to_local(parameter.data, name), None
        # Only a change of dtype drops the gradient node of an earlier forward pass.
        parameter.data = own.new_empty(0, dtype=torch.complex64)
        parameter.data = own


def _set_aside_shared_parts(model: Any, name: str) -> None:
    """A norm that all experts share is a dense weight, so the parent takes it, under its old name.

    The model's own plan has a rule for such a module, and otherwise one for each parameter.
    """
    module, (parent, _, own_name) = model.get_submodule(name), name.rpartition(".")
    for child_name, child in list(module.named_children()):
        if replace_layer_number_by_wildcard(f"{name}.{child_name}") in model.ep_plan:
            delattr(module, child_name)
            vars(module)[child_name] = child
            setattr(model.get_submodule(parent), f"{own_name}.{child_name}", child)


def _init_weights(owner: PreTrainedModel, module: nn.Module) -> None:
    """transformers' own would draw the same experts on every rank."""
    if not isinstance(module, SplitExperts):
        return type(owner)._init_weights(owner, module)

    def init(name: str, weight: Tensor) -> None:
        if name.endswith("_bias"):
            weight.zero_()
        elif name in layout.weight_names(module):
            weight.normal_(0, owner.config.get_text_config().initializer_range)

    if not module.down_proj.is_meta:
        module.init_each(init)


@eagerly
def _refuse_trainer(model: nn.Module, args: object) -> None:
    """Trainer saves on one rank. That is right only for adapters that are not split."""
    if not (torch.is_grad_enabled() and called_from("transformers.trainer")):
        return
    trains = any(p.requires_grad for experts in experts_of(model) for p in experts.parameters())
    if trains or not any(hasattr(module, "base_layer") for module in model.modules()):
        size, world = experts_of(model)[0].sharding.num_ranks, dist.get_world_size()
        raise InvalidInput(
            "transformers' Trainer saves on one rank, which holds only some of the experts; load "
            "the model with AutoModelForCausalLM.from_pretrained(path, distributed_config="
            f'DistributedConfig(fsdp_size={world}, ep_size={size}, ep_implementation="ep_layers"))'
        )


def _replaceable(model: nn.Module) -> dict[str, nn.Module]:
    """The experts modules, by name."""
    if not isinstance(model, PreTrainedModel):
        raise InvalidInput(
            f"model is a {type(model).__name__}, but must be a transformers PreTrainedModel; "
            "call enable before wrapping it"
        )
    if settings := quantization.settings_of(model.config):
        raise layout.quantised(f"it was built with the quant_method {settings['quant_method']!r}")
    if experts_of(model):
        raise InvalidInput("the model's experts are split already; call enable once")
    if any(map(is_dtensor, model.parameters())):
        raise InvalidInput(
            "the model is distributed already; call enable before FSDP2, and leave transformers' "
            "own tensor and expert parallelism off"
        )
    found = {name: module for name, module in model.named_modules() if layout.is_experts(module)}
    if not found:
        raise InvalidInput(
            f"this {type(model).__name__} has no module on transformers' common experts "
            "interface; use a model that takes experts_implementation, or build on EPMoELayer"
        )
    for name, experts in found.items():
        if hasattr(experts, "_hf_hook"):
            raise InvalidInput("a device_map spreads or offloads the model; load it on one device")
        if hasattr(model.get_submodule(name.rpartition(".")[0]), "base_layer"):
            raise InvalidInput(f"{name} has an adapter; call enable before get_peft_model")
    return found
