"""Registers ep_layers with transformers, which then shards, loads and saves the model itself."""

import copy
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel, modeling_utils
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers import generation, quantization, trainer
from ep_layers.integrations.transformers.checkpoint import one_tensor_at_a_time, open_file
from ep_layers.integrations.transformers.conversion import converting_first
from ep_layers.integrations.transformers.experts import (
    NAME,
    Runner,
    is_ours,
    local_runner,
    require_known,
    split_runners,
)
from ep_layers.integrations.transformers.layout import is_experts, quantised
from ep_layers.integrations.transformers.patching import wrap
from ep_layers.training import hooks
from ep_layers.training.reducer import eagerly

_PEFTS_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"
_FORMAT = "_ep_layers_format"  # on a configuration, until the weights are read


def implementation(**options: Any) -> str:
    """Register an `ep_implementation` with options. `"ep_layers"` itself has the defaults.

    Args:
        **options: Those of `enable`, such as `redundant_experts`.

    Returns:
        The name to give `DistributedConfig` as `ep_implementation`.

    Raises:
        InvalidInput: If an option is unknown. Their values are checked as the model is loaded.
    """
    require_known(options)
    listed = ", ".join(f"{name}={value!r}" for name, value in sorted(options.items()))
    name = f"{NAME}({listed})" if options else NAME
    EPImplementationInterface.register(name, functools.partial(ExpertParallel, **options))
    return name


class ExpertParallel(EPImplementation):
    def __init__(
        self, module: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, **options: Any
    ) -> None:
        super().__init__(module, ep_mesh, tp_mesh)
        self._module, self._runner = module, Runner(module, ep_mesh, **options)
        self._runner.fully_sharded = self._runner.may_repeat = True
        self._runner.tp_group = tp_mesh.get_group() if tp_mesh.size() > 1 else None
        module.add_module(NAME, self._runner)  # where `check` and an optimizer's step find it

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._runner.tp_group is None:
            y = self._runner.run(self._module, x, ids, weights)
        else:
            y = self._run_a_share(x, ids, weights)
        if y.requires_grad and self._runner.usage.replicas:
            y.register_hook(self._runner.usage.note_reduced)
        return y

    def _run_a_share(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The ranks of a tensor-parallel group have the same tokens, so each sends only some."""
        mesh, by_token = self.tp_mesh, [Shard(0)]

        def share(whole: Tensor) -> Tensor:
            same = DTensor.from_local(whole, mesh, [Replicate()])
            return same.redistribute(placements=by_token).to_local()

        y = self._runner.run(self._module, share(x), share(ids), share(weights))
        stride = x.shape[1], 1
        return DTensor.from_local(y, mesh, by_token, shape=x.shape, stride=stride).full_tensor()


@eagerly
def _run_locally(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if module._is_expert_parallel:  # transformers' `all_reduce` marks other ranks' routes so
        ids = ids.masked_fill(ids >= module.num_experts, -1)
    return local_runner(module).run(module, x, ids, weights)


def _distribute(
    stock: Callable[..., Any], cls: type, model: Any, distributed_config: Any, mesh_manager: Any
) -> PreTrainedModel:
    """An `EPImplementation` sees one module, but generating and training concern the model."""
    if mesh_manager is not None and distributed_config.ep_implementation.split("(")[0] == NAME:
        _require_untied(model, distributed_config)
        model.ep_plan = _plan_for(model)
    model = stock(cls, model, distributed_config, mesh_manager)
    if runners := split_runners(model):
        copies = [mesh_manager.get_mesh(name) for name in ("dp_replicate", "efsdp")]
        for runner in runners:
            runner.usage.replicas = [mesh.get_group() for mesh in copies if mesh.size() > 1]
        generation.attach(model)
        hooks.install()
        trainer.install()
    return model


def _require_untied(model: PreTrainedModel, config: Any) -> None:
    owners = (model.get_submodule(name.rpartition(".")[0]) for name in model.all_tied_weights_keys)
    if config.dp_size > 1 and config.ep_size > 1 and any(map(is_experts, owners)):
        raise InvalidInput(
            f"the layers of {type(model).__name__} share their experts, which FSDP2 cannot shard "
            "twice; leave fsdp_size unset, and pass tp_plan={} with a tp_size equal to ep_size"
        )


def _plan_for(model: PreTrainedModel) -> dict[str, str]:
    """Some families' plans miss a module, or cut dense weights as if all ranks had one batch."""
    plan = {}
    for name, module in model.named_modules():
        if is_experts(module):
            name = replace_layer_number_by_wildcard(name)
            plan[name] = "ep_dispatch_experts"
            for own, _ in module.named_parameters(recurse=False):
                plan[f"{name}.{own}"] = "grouped_gemm"
    return plan | {n: style for n, style in model.ep_plan.items() if n.startswith(tuple(plan))}


def _choose_quantizer(
    stock: Callable[..., Any], config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hides FP8 and MXFP4 from transformers, whose modules for them would replace the experts."""
    split_by = getattr(getattr(config, "distributed_config", None), "ep_implementation", None)
    plain, form = config, None
    if NAME in (str(split_by).split("(")[0], config._experts_implementation):
        with suppress(InvalidInput):  # other formats are transformers' to load, if they fit
            form = quantization.take_format(plain := copy.deepcopy(config))
    if form is None:
        return stock(config, asked, device_map, *args, **kwargs)
    if not quantization.wants_widening(asked) and form.method == "fp8":
        warnings.warn(
            "the FP8 weights are widened to the model's dtype, as training needs. To decode from "
            "them as they are, load with ep_layers.integrations.transformers.from_pretrained",
            stacklevel=2,
        )
    setattr(plain, _FORMAT, dataclasses.astuple(form))
    return None, plain, device_map


def _load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    model, settings = given["model"], given["load_config"]
    with ExitStack() as stack:
        if form := vars(model.config).pop(_FORMAT, None):
            if given["state_dict"] is not None:
                raise InvalidInput("a quantised model must be loaded from files, not a state_dict")
            tensors: dict[str, Any] = {}
            for location in given["checkpoint_files"]:
                tensors |= open_file(location, stack)
            place = (settings.device_map or {}).get("", "cpu")
            given["state_dict"] = quantization.widened(
                tensors, quantization.Format(*form), settings.dtype, torch.device(place)
            )
            stack.enter_context(one_tensor_at_a_time())
        if trainer.is_plugged_in(model):
            stack.enter_context(converting_first(model, settings.weight_mapping or []))
        return stock(*call.args, **call.kwargs)


def _load_distributed(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own refusal misses a format that is hidden from it."""
    if hasattr(model.config, _FORMAT):
        raise quantised("in PyTorch's distributed format")
    return stock(model, *args, **kwargs)


def _choose_experts(stock: Callable[..., str], model: Any, requested_experts: str | None) -> str:
    if requested_experts == NAME:
        trainer.install()
    return stock(model, requested_experts)


def _on_wrapping(parent: nn.Module, attribute: str, child: nn.Module | None) -> None:
    """PEFT's layers take the module that they adapt as their `base_layer`, before all else."""
    if attribute != "base_layer" or child is None:
        return
    while hasattr(child, "base_layer"):
        child = child.get_submodule("base_layer")
    if not is_ours(child):
        return
    if f"{type(parent).__module__}.{type(parent).__name__}" == _PEFTS_WRAPPER:
        from ep_layers.integrations.transformers import lora

        lora.adopt(parent, child)
    elif split_runners(child):
        raise InvalidInput(
            f"{type(parent).__name__} would adapt experts that are split over several ranks, and "
            "treat the ranks' different adapters as one; use PEFT's LoraConfig for the experts"
        )


implementation()
ALL_EXPERTS_FUNCTIONS.register(NAME, _run_locally)
wrap(PreTrainedModel, "maybe_distribute_model", _distribute)
wrap(modeling_utils, "get_hf_quantizer", _choose_quantizer)
wrap(PreTrainedModel, "_load_pretrained_model", _load)
wrap(PreTrainedModel, "_load_and_finalize_distributed_pretrained_model", _load_distributed)
wrap(PreTrainedModel, "get_correct_experts_implementation", _choose_experts)
register_module_module_registration_hook(_on_wrapping)
