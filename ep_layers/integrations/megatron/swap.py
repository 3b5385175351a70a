"""Puts our token dispatcher into Megatron's MoE layers, built or about to be built."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ep_layers.errors import EPError, InvalidInput
from ep_layers.integrations.megatron import monitor, support
from ep_layers.integrations.megatron.options import fused_flag, is_on, option_types, read_options
from ep_layers.training.weight_reuse import reuse_weight_casts

# The latest parsed arguments, by who parsed them.
_flags: dict[str, object] = {}


def enable(
    module: nn.Module | Iterable[nn.Module],
    *,
    fused_experts: bool | None = None,
    redundant_experts: int | None = None,
    expert_sms: int | None = None,
    expert_precision: str | None = None,
    **dispatcher_options: Any,
) -> None:
    """Makes every `MoELayer` in `module` move its tokens with ep_layers.

    Call this on all ranks of an expert group, before any CUDA graph is captured.

    Args:
        module: A model, a bare layer, or the list of a rank's virtual pipeline chunks.
        fused_experts: Whether ep_layers runs the experts too, on Megatron's own parameters. None
            means only with `redundant_experts` or `expert_precision`.
        redundant_experts: The slots on each rank for other ranks' busy experts. None means 0.
        expert_sms: The most SMs that the fused experts occupy. None means all that are free.
        expert_precision: `"fp8_block128"` runs the fused experts' GEMMs in FP8, as in `EPMoELayer`.
            None does so only under Megatron's own blockwise FP8 recipe.
        **dispatcher_options: The options of `ep_layers.Dispatcher`.

    Raises:
        InvalidInput: If `module` holds no `MoELayer`, an option is bad, or a setting of Megatron's
            is not supported. No layer has then been changed.
    """
    support.check_megatron()
    from megatron.core.transformer.moe.moe_layer import MoELayer

    if unknown := sorted(dispatcher_options.keys() - option_types().keys()):
        raise InvalidInput(f"unknown options {unknown}; choose from {list(option_types())}")
    layers = _find(module, MoELayer)
    if not layers:
        raise InvalidInput(
            f"this {type(module).__name__} holds no MoELayer; set num_moe_experts, or skip "
            "enable() on a pipeline stage that has only dense layers"
        )
    options = {
        "fused_experts": fused_experts,
        "redundant_experts": redundant_experts,
        "expert_sms": expert_sms,
        "expert_precision": expert_precision,
    }
    options = {name: value for name, value in options.items() if value is not None}
    options |= dispatcher_options
    replacements = []
    for layer in layers.values():
        support.check_settings(layer.config, options)
        old = layer.token_dispatcher
        groups = SimpleNamespace(ep=old.ep_group, expt_tp=old.tp_group, tp_ep=old.tp_ep_group)
        new = _builder(options)(
            layer.num_local_experts, layer.local_expert_indices, layer.config, groups
        )
        new.use_experts(layer.experts)
        if old.shared_experts is not None:
            new.set_shared_experts(old.shared_experts)
        replacements.append((layer, new))
    for layer, new in replacements:
        layer.token_dispatcher = new
        _finish(layer)


def _builder(options: dict[str, Any]) -> Callable[..., Any]:
    """Takes the arguments of a stock dispatcher, and builds the one that `options` ask for."""
    from ep_layers.integrations.megatron.fused_dispatcher import FusedDispatcher
    from ep_layers.integrations.megatron.token_dispatcher import TokenDispatcher

    kind = FusedDispatcher if fused_flag(options) else TokenDispatcher
    return functools.partial(kind, options=options)


def _find(module: nn.Module | Iterable[nn.Module], kind: type) -> dict[str, Any]:
    root = module if isinstance(module, nn.Module) else nn.ModuleList(module)
    return {name: each for name, each in root.named_modules() if isinstance(each, kind)}


def _finish(layer: Any) -> None:
    """What a layer needs beyond its new dispatcher."""
    from megatron.core.transformer.moe.router import TopKRouter

    if not isinstance(layer.router, TopKRouter):
        layer.token_dispatcher.max_routes = None
    if layer.config.overlap_moe_expert_parallel_comm:
        _keep_schedule_inputs()
    if getattr(layer.token_dispatcher, "expert_precision", None):
        _cast_once_in_each_step()
    monitor.check_before_optimizer_steps()
    monitor.check_before_rejections()


@functools.cache
def _cast_once_in_each_step() -> None:
    """A schedule runs a step's micro-batches, and no optimizer changes the weights within it."""
    schedules = importlib.import_module("megatron.core.pipeline_parallel.schedules")
    for name in support.SCHEDULES:
        setattr(schedules, name, _reusing_casts(getattr(schedules, name)))


def _reusing_casts(schedule: Callable[..., Any]) -> Callable[..., Any]:
    from megatron.core.utils import get_model_config

    @functools.wraps(schedule)
    def run(*, model: Any, **kwargs: Any) -> Any:
        config = get_model_config(model[0] if isinstance(model, list) else model)
        with (
            nullcontext() if config.disable_parameter_transpose_cache else reuse_weight_casts(model)
        ):
            return schedule(model=model, **kwargs)

    return run


@functools.cache
def _keep_schedule_inputs() -> None:
    """Stops the 1F1B overlap schedule from freeing tensors that are saved for backward.

    It takes the inputs of the dispatch and of the experts for copies that a permutation made, and
    in 0.16 empties their storage. Ours are the very tensors that the router and fc1 saved.
    """
    schedule = importlib.import_module("megatron.core.pipeline_parallel.utils")
    if hasattr(schedule, "ScheduleNodeInputWrapper"):  # It only drops its references.
        return
    for name in ("gpt.fine_grained_callables", "common.utils"):
        with suppress(ModuleNotFoundError, AttributeError):
            module: Any = importlib.import_module(f"megatron.core.models.{name}")
            module.should_free_input = _sparing(module.should_free_input)
            return
    raise EPError(
        "ep_layers needs should_free_input for --overlap-moe-expert-parallel-comm, and this "
        f"megatron-core has none; it is tested with {' and '.join(support.TESTED_VERSIONS)}"
    )


def _sparing(should_free_input: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(should_free_input)
    def should_free(name: str, *args: Any, **kwargs: Any) -> bool:
        return name not in ("moe_dispatch", "mlp") and should_free_input(name, *args, **kwargs)

    return should_free


def follow_flags(parsed_by: str, arguments: object) -> None:
    """From now on, builds MoE layers as these parsed arguments say."""
    _flags[parsed_by] = arguments
    if is_on(arguments):
        watch_construction()
        monitor.expect_on_every_rank()
        monitor.check_before_optimizer_steps()
        if "megatron.training.training" in sys.modules:
            _verify_after_setup()


def _requested_options(config: Any) -> dict[str, Any] | None:
    """The options for layers of this config, or None if ep_layers is off."""
    sources = [config, *_flags.values()]
    if not any(map(is_on, sources)):
        return None
    return {name: value for source in sources for name, value in read_options(source).items()}


@contextmanager
def _in_place_of_stock(factory: Callable[..., Any]) -> Iterator[None]:
    """No stock dispatcher is built meanwhile, so DeepEP need not be installed for `flex`."""
    module = importlib.import_module("megatron.core.transformer.moe.moe_layer")
    stock = {name: getattr(module, name) for name in support.STOCK_DISPATCHERS}
    vars(module).update(dict.fromkeys(stock, factory))
    try:
        yield
    finally:
        vars(module).update(stock)


@functools.cache
def watch_construction() -> None:
    """Wraps MoELayer's constructor, which every spec reaches, multi-token prediction's too."""
    support.check_megatron()
    from megatron.core.transformer.moe.moe_layer import MoELayer

    from ep_layers.integrations.megatron.token_dispatcher import TokenDispatcher

    construct = MoELayer.__init__

    @functools.wraps(construct)
    def construct_with_ours(layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        options = _requested_options(config)
        if options is None:
            construct(layer, config, *args, **kwargs)
            return
        support.check_settings(config, options)
        with _in_place_of_stock(_builder(options)):
            construct(layer, config, *args, **kwargs)
        if not isinstance(layer.token_dispatcher, TokenDispatcher):
            raise EPError(
                f"--moe-ep-layers is on, but {type(layer).__name__} built a "
                f"{type(layer.token_dispatcher).__name__}, which ep_layers does not know; use "
                "--moe-token-dispatcher-type alltoall"
            )
        layer.token_dispatcher.use_experts(layer.experts)
        _finish(layer)

    MoELayer.__init__ = construct_with_ours


def verify(model: nn.Module | Iterable[nn.Module]) -> None:
    """Raises on all ranks unless the model has MoE layers and every one of them is ours."""
    from megatron.core.transformer.moe.moe_layer import BaseMoELayer

    from ep_layers.integrations.megatron.token_dispatcher import TokenDispatcher

    layers = _find(model, BaseMoELayer)
    missed = [
        name
        for name, layer in layers.items()
        if not isinstance(layer.token_dispatcher, TokenDispatcher)
    ]
    totals = torch.tensor(
        [len(layers), len(missed)], device="cpu" if "gloo" in dist.get_backend() else "cuda"
    )
    dist.all_reduce(totals)
    num_layers, num_missed = totals.tolist()
    if not num_layers:
        raise InvalidInput("--moe-ep-layers is on, but no rank has an MoE layer; add --num-experts")
    if num_missed:
        raise InvalidInput(
            f"--moe-ep-layers is on, but {num_missed} MoE layers across the ranks set a dispatcher "
            f"of their own (on rank {dist.get_rank()}: {missed}); build them as Megatron's "
            "MoELayer does, or leave the flag out"
        )
    for layer in layers.values():  # wrappers may have changed them since
        layer.token_dispatcher.use_experts(layer.experts)


@functools.cache
def _verify_after_setup() -> None:
    """In Megatron's training loop, looks over the model once it is built."""
    training: Any = sys.modules["megatron.training.training"]
    if not hasattr(training, "setup_model_and_optimizer"):
        raise EPError(
            "ep_layers needs megatron.training.training.setup_model_and_optimizer, and this "
            f"Megatron has none; it is tested with {' and '.join(support.TESTED_VERSIONS)}"
        )
    setup = training.setup_model_and_optimizer

    @functools.wraps(setup)
    def setup_and_verify(*args: Any, **kwargs: Any) -> Any:
        model, *rest = setup(*args, **kwargs)
        if _requested_options(None) is not None:
            verify(model)
        return (model, *rest)

    training.setup_model_and_optimizer = setup_and_verify
