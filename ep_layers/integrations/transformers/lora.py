"""PEFT's LoRA on the experts, as thin GEMMs and with each adapter on its expert's rank.

PEFT keeps A as [E × r, in] and B as [out, r × E], with the expert's number changing fastest, which
no plain shard of B follows. So where the experts are split, both have the experts first, and are
converted as PEFT saves or loads them.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication
from transformers.utils.versions import require_version

from ep_layers._torch_internals import own_parameters
from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers import layout, trainer
from ep_layers.integrations.transformers.collectives import groups_of, together
from ep_layers.integrations.transformers.experts import Runner, is_ours, local_runner, runner_of
from ep_layers.integrations.transformers.patching import wrap
from ep_layers.modules.sharding import ExpertModule, is_dtensor, unsharded_blank
from ep_layers.modules.usage import called_from
from ep_layers.training.reducer import eagerly

require_version("peft>=0.22", "Run: pip install --upgrade 'peft>=0.22'")


def adopt(wrapper: Any, module: nn.Module) -> None:
    """Called while PEFT builds a wrapper around `module`, before it makes the adapter."""
    runner, names = runner_of(module), layout.weight_names(module)
    if layout.stays_fp8(module):
        raise layout.only_decodes("given an adapter")
    if runner is not None and runner.expert_precision and wrapper.parameter_name in names:
        raise InvalidInput(
            f"LoRA targets the experts' {wrapper.parameter_name}, but with expert_precision="
            f"{runner.expert_precision!r} they take no adapters; leave one of the two out"
        )
    if runner is None or runner.sharding.group is None:
        if wrapper.parameter_name in names:
            wrapper.__class__ = _Whole
        return
    if wrapper.parameter_name not in names:
        raise InvalidInput(
            f"LoRA targets the experts' {wrapper.parameter_name}, but split experts take adapters "
            f"only on {list(names)}; leave it out of target_parameters"
        )
    if called_from("transformers.integrations.peft"):
        raise InvalidInput(
            "transformers' add_adapter and load_adapter cannot put an adapter on split experts; "
            "use peft.get_peft_model(model, config) or peft.PeftModel.from_pretrained(model, path)"
        )
    wrapper.__class__ = _Split


def _experts_first(weight: Tensor, num_experts: int, is_b: bool) -> Tensor:
    """A view of PEFT's A as [E, r, in], or of its B as [E, out, r]."""
    if is_b:
        return weight.unflatten(1, (-1, num_experts)).permute(2, 0, 1)
    return weight.unflatten(0, (num_experts, -1))


class Factor(ExpertModule):
    """This rank's part of A or B, in the place of PEFT's `nn.Linear`."""

    weight: nn.Parameter

    def __init__(self, whole: nn.Parameter, is_b: bool, runner: Runner) -> None:
        super().__init__(sharding := runner.sharding)
        self.is_b, self._shape_in_peft = is_b, whole.shape
        own = _experts_first(whole.detach(), sharding.num_experts, is_b)
        own = sharding.to_local(own, "the adapter").contiguous()
        # Where transformers has sharded the model, no wrapper comes later to reduce the gradient.
        self.fully_sharded = self._reduces = runner.fully_sharded
        if self._reduces:
            self.usage.replicas = runner.usage.replicas
            tp_size = 1 if runner.tp_group is None else runner.tp_group.size()
            copies = math.prod(group.size() for group in self.usage.replicas)
            self._num_batches = sharding.num_ranks * copies // tp_size
            for group in () if own.is_meta else self.usage.replicas:
                dist.broadcast(own, group=group, group_src=0)
            own = sharding.to_global(own)
        # With `low_cpu_mem_usage`, PEFT has patched setattr in a way that fails for a DTensor.
        own_parameters(self)["weight"] = nn.Parameter(own, whole.requires_grad)

    def forward(self, scaling: float = 1.0) -> Tensor:
        """[E/R, ...]. It is a copy, because FSDP2 frees the weight once this returns."""
        own = (self.weight.to_local() if is_dtensor(self.weight) else self.weight) * scaling
        if self._reduces and own.requires_grad:
            own.register_hook(self._mean)
        return own

    def _mean(self, grad: Tensor) -> Tensor:
        grad = (grad / self._num_batches).contiguous()
        for group in self.usage.replicas:
            dist.all_reduce(grad, group=group)
        return grad

    def as_in_peft(self, saved: Tensor) -> Tensor:
        """From its entry in a state dict. All ranks call."""
        whole = (saved.full_tensor() if is_dtensor(saved) else saved).cpu()
        return (whole.permute(1, 2, 0) if self.is_b else whole).reshape(self._shape_in_peft)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *args: object
    ) -> None:
        saved = state_dict.get(key := f"{prefix}weight")
        if saved is not None and saved.shape == self._shape_in_peft:
            whole = _experts_first(saved, self.sharding.num_experts, self.is_b)
            state_dict[key] = whole.contiguous()
        super()._load_from_state_dict(state_dict, prefix, *args)


class _Whole(lora.ParamWrapper):
    """On experts that are all here. Only the computation differs from PEFT's own."""

    @eagerly
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module, names = self.get_base_layer(), [n for n in self.active_adapters if n in self.lora_A]
        if self.disable_adapters or self.merged or not names or not self._is_thin(module):
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        a, b = zip(*map(self._factors, names), strict=True)
        factors = (a[0], b[0]) if len(names) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
        runner = runner_of(module) or local_runner(module)
        with runner.adapted(self.parameter_name, factors, names):
            return self.base_layer(x, *args, **kwargs)

    def _is_thin(self, module: nn.Module) -> bool:
        """The user may have switched implementations, or have had transformers split them."""
        return runner_of(module) is not None or (
            is_ours(module) and not is_dtensor(module.down_proj)
        )

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        a, b = self.lora_A[name].weight, self.lora_B[name].weight * self.scaling[name]
        return _experts_first(a, self.num_experts, False), _experts_first(b, self.num_experts, True)


class _Split(_Whole):
    @property
    def _runner(self) -> Runner:
        runner = runner_of(self.get_base_layer())
        assert runner is not None
        return runner

    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """PEFT draws the adapter for all experts, so that it is the same at any split."""
        self.num_experts = self._runner.sharding.num_experts
        super().update_layer(adapter_name, *args, **kwargs)
        for is_b, factors in (False, self.lora_A), (True, self.lora_B):
            factors[adapter_name] = Factor(factors[adapter_name].weight, is_b, self._runner)

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        return self.lora_A[name](), self.lora_B[name](self.scaling[name])

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if safe_merge:
            _require_finite(self)
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.lora_A:
                self._add(name, 1)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        while self.merged_adapters:
            self._add(self.merged_adapters.pop(), -1)

    @torch.no_grad()
    def _add(self, name: str, sign: int) -> None:
        sharding, weight = self._runner.sharding, self.get_param()
        a, b = (
            sharding.to_local(each.weight, name) if is_dtensor(each.weight) else each.weight
            for each in (self.lora_A[name], self.lora_B[name])
        )
        if is_dtensor(weight) and weight.device_mesh.ndim == 1:  # split, but not by FSDP2
            weight = weight.to_local()
        with unsharded_blank(weight, sharding) as own:
            for matrix, left, right in zip(own, b, a, strict=True):
                delta = (left @ right).mul_(sign * self.scaling[name]).to(matrix)
                matrix += delta.T if self.get_base_layer().is_transposed else delta


for _kind in _Whole, _Split:
    _kind.__name__ = "ParamWrapper"  # PEFT knows its wrapper by that name


def _adapter_state(
    stock: Callable[..., Any], cls: type, model: Any, *args: Any, **kwargs: Any
) -> Any:
    state = stock(cls, model, *args, **kwargs)
    for name, module in model.named_modules():
        if isinstance(module, Factor) and (key := f"{name}.weight") in state:
            state[key] = module.as_in_peft(state[key])
    return state


def _merge(stock: Callable[..., Any], tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Has PEFT add the dense adapters to FSDP2's DTensors, which it can do only in place."""
    if not any(isinstance(module, Factor) for module in tuner.modules()):
        return stock(tuner, *args, **kwargs)
    call = inspect.signature(stock).bind(tuner, *args, **kwargs)
    trainer.reshard(tuner)
    if call.arguments.pop("safe_merge", False):
        _require_finite(tuner)
    with implicit_replication():
        return stock(*call.args, **call.kwargs)


def _require_finite(model: nn.Module) -> None:
    with together(groups_of(model)):
        for name, weight in model.named_parameters():
            own = weight.to_local() if is_dtensor(weight) else weight
            if "lora_" in name and not own.isfinite().all():
                raise InvalidInput(f"{name} is not finite, so no adapter is merged")


wrap(lora.LoraModel, "_get_adapter_state_dict", _adapter_state)
for _name in "merge_and_unload", "merge_adapter", "unmerge_adapter":
    wrap(lora.LoraModel, _name, _merge)
