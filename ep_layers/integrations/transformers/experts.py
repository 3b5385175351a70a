"""Runs a transformers experts module as a layer: dispatch, this rank's experts, and combine."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers import layout
from ep_layers.modules.experts.base import ForeignExperts
from ep_layers.modules.experts.precision import check_precision
from ep_layers.modules.experts.weight_casts import casts_of
from ep_layers.modules.layer_call import LayerCall
from ep_layers.modules.layer_checks import compute_dtype
from ep_layers.modules.lending.limits import check_redundant_experts
from ep_layers.modules.sharding import ExpertModule, ExpertSharding
from ep_layers.plan import Dispatched
from ep_layers.training.reducer import eagerly
from ep_layers.transport.caller import Caller
from ep_layers.validation import check_flag

NAME = "ep_layers"
# `dequantize` is for experts of one's own: ours ask for FP8 rows themselves.
OPTIONS = (
    "fused",
    "redundant_experts",
    "expert_precision",
    *(
        name
        for name, parameter in inspect.signature(Dispatcher).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != "dequantize"
    ),
)


def require_known(options: dict[str, Any]) -> None:
    if unknown := [name for name in options if name not in OPTIONS]:
        raise InvalidInput(f"{unknown} are not among the experts' options, {list(OPTIONS)}")


class Runner(ExpertModule):
    """All that a layer needs besides the weights, which stay in the module that `run` is given."""

    takes_adapters = True
    expert_precision: str | None = None

    def __init__(
        self,
        module: Any,
        ep_group: dist.ProcessGroup | dist.DeviceMesh | None,
        fused: bool | None = None,
        redundant_experts: int = 0,
        expert_precision: str | None = None,
        **options: Any,
    ) -> None:
        layout.require_supported(module)
        count, kind = len(module.down_proj), type(module).__name__
        dispatcher = Dispatcher(count, ep_group, **options)
        mesh: Any = ep_group if hasattr(ep_group, "device_type") else None
        super().__init__(ExpertSharding(count, dispatcher.group, mesh))
        self.dispatcher = dispatcher
        self.fused = fused if fused is None else check_flag("fused", fused)
        self.redundant_experts = check_redundant_experts(
            redundant_experts, count, dispatcher.num_ranks
        )
        self.builtin = layout.builtin_activation(module)
        if fused and self.builtin is None:
            raise InvalidInput(
                f"fused is True, but the fused kernels lack {kind}'s activation; leave fused unset"
            )
        if self.redundant_experts and module.has_post_expert_norm:
            raise InvalidInput(
                f"redundant_experts is {redundant_experts}, but {kind} has a norm after its "
                "experts, which cannot be lent; leave redundant_experts unset"
            )
        self._adapters: dict[str, tuple[Tensor, Tensor]] = {}
        self._adapter_names: dict[str, tuple[str, ...]] = {}
        self.tp_group: dist.ProcessGroup | None = None  # the ranks that have the same tokens
        self._agreed: dict[str, object] = {
            "activation": self.builtin or f"of {kind}",
            "bias": module.has_bias,
            "down_proj of shape": list(module.down_proj.shape[1:]),
        }
        self.use_precision(module, expert_precision)
        self._caller = Caller(dispatcher.group, self._agreed_options, None)

    def use_precision(self, module: Any, precision: str | None) -> None:
        """Before the first call."""
        sizes = layout.hidden_size_of(module), layout.width_of(module)
        activation = self.builtin or layout.gate_of(module)
        self.expert_precision = check_precision(precision, *sizes, activation, module.has_bias)
        self._agreed["expert_precision"] = self.expert_precision

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._caller = Caller(self.dispatcher.group, self._agreed_options, None)

    def _agreed_options(self) -> dict[str, object]:
        return self._agreed

    def extra_repr(self) -> str:
        shown = f"local_experts={self.sharding.local_experts}, fused={self.fused}"
        return shown + f", expert_precision={self.expert_precision}" * bool(self.expert_precision)

    @contextmanager
    def adapted(
        self, weight: str, factors: tuple[Tensor, Tensor], names: list[str]
    ) -> Iterator[None]:
        """Within the block, LoRA's factors apply to the module's weight of that name."""
        self._adapters[weight], self._adapter_names[f"adapters on {weight}"] = factors, (*names,)
        try:
            yield
        finally:
            del self._adapters[weight], self._adapter_names[f"adapters on {weight}"]

    @eagerly  # transformers compiles decoding by itself, and a transfer must not be traced
    def run(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """[T, H], [T, K], [T, K] -> [T, H]."""
        self.usage.note_forward(x)
        tokens = x.to(compute_dtype(x if layout.stays_fp8(module) else module.down_proj))
        site = self._caller.site(**self._adapter_names)  # they act on other ranks' tokens too
        experts = self._experts(module, tokens, ids.numel())
        if module.has_post_expert_norm:
            normed = functools.partial(_normed, module, experts)
            call = LayerCall(
                self.dispatcher, site, x, module, experts_forward=normed, weighted_combine=True
            )
        else:
            slots = self.redundant_experts
            call = LayerCall(self.dispatcher, site, x, experts, redundant_experts=slots)
        with call:
            call.start_dispatch(tokens, ids, weights, overlap=False)
            call.run_experts(overlap=False)
            return call.finish().to(x.dtype)

    def _experts(self, module: Any, tokens: Tensor, num_rows: int) -> ForeignExperts:
        """With a built-in activation, or else unfused with the module's own gate."""
        read = functools.partial(layout.matrices_of, module, dict(self._adapters))
        sizes = layout.width_of(module), self.sharding.rank
        if self.builtin is not None:
            experts = ForeignExperts(
                functools.partial(read, True),
                *sizes,
                activation=self.builtin,
                fused=self.fused,
                precision=self.expert_precision,
                casts=casts_of(module) if self.expert_precision else None,
            )
            # Ranks that lend weights to each other must all have them in one order.
            always = self.fused or self.redundant_experts or self.expert_precision
            if always or not (module.is_transposed or layout.is_interleaved(module)):
                return experts
            # The kernels need a copy in their layout. It pays once the unfused activations would
            # take more memory, and so never in decoding.
            worth_copying = 4 * num_rows > len(module.down_proj) * tokens.shape[-1]
            # Before a backward pass the ranks must choose alike, or a recompute is out of step.
            must_agree = self.sharding.group is not None and torch.is_grad_enabled()
            if (worth_copying or must_agree) and experts.can_gather(tokens, num_rows):
                return experts
        gate = layout.gate_of(module)
        return ForeignExperts(functools.partial(read, False), *sizes, activation=gate, fused=False)


def _normed(module: Any, experts: ForeignExperts, got: Dispatched) -> Tensor:
    """The norm comes before the route weights, so those are left to combine."""
    rows = experts(dataclasses.replace(got, weights=torch.ones_like(got.weights)))
    places = torch.arange(len(rows), dtype=got.offsets.dtype, device=rows.device)
    ids, count = torch.searchsorted(got.offsets, places, right=True), len(got.offsets)
    rows = rows.masked_fill((ids == count)[:, None], 0)  # the spare rows of static shapes
    return module._apply_post_expert_norm(rows, ids.clamp(max=count - 1))


def runner_of(module: nn.Module) -> Runner | None:
    """What `enable` or `ep_implementation` has given a module of experts."""
    return module if isinstance(module, Runner) else getattr(module, NAME, None)


def local_runner(module: nn.Module) -> Runner:
    """For `experts_implementation`. It is made in a forward pass, and so is no submodule."""
    if "local_runner" not in vars(module):
        vars(module)["local_runner"] = Runner(module, None)
    return vars(module)["local_runner"]


def is_ours(module: Any) -> bool:
    """Whether ep_layers runs this module, in any of the three ways."""
    return layout.is_experts(module) and (
        runner_of(module) is not None or module.config._experts_implementation == NAME
    )


def split_runners(model: nn.Module) -> list[Runner]:
    return [part for part in model.modules() if isinstance(part, Runner) and part.sharding.group]
