"""The layer under torch.compile: one operator in each direction, around the eager code.

Nothing whose shape depends on the routing leaves the operators. Both have an ordered effect,
without which the compiler would drop, merge and reorder their transfers.
"""

from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.errors import InvalidInput
from ep_layers.modules import layer_checks, refusal
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.experts.stored import StoredExperts
from ep_layers.modules.layer_checks import Callback, LayerInputs
from ep_layers.modules.registry import CompileHandle, ParameterHook, compile_handles, mark_stand_in
from ep_layers.modules.router.custom import CustomRouter
from ep_layers.modules.torch_compile import nested_autograd

if TYPE_CHECKING:
    from ep_layers.modules.layer import EPMoELayer


def forward(layer: "EPMoELayer", handle: Tensor, arguments: LayerInputs) -> Tensor:
    """What the compiler traces in place of `EPMoELayer.forward`."""
    x, topk_idx, topk_weights, padding_mask, on_dispatch, on_combine = arguments
    given = [value for value in (topk_idx, topk_weights, padding_mask) if value is not None]
    callbacks = [callback for callback in (on_dispatch, on_combine) if callback is not None]
    if not _fits_operator(layer, [x, *given], callbacks):
        return torch.compiler.disable(_eager)(handle, arguments)
    weight = layer_checks.sample_weight(layer.router, layer.experts, None)
    routed = topk_weights is not None
    inputs = [*_used_parameters(layer, routed).values(), x]
    if topk_weights is not None:
        inputs.append(topk_weights)
    y, _ = torch.ops.ep_layers.layer(
        handle,
        inputs,
        topk_idx,
        padding_mask,
        [torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs],
        routed,
        layer_checks.compute_dtype(weight),
        torch.is_autocast_enabled(weight.device.type),
    )
    for name, callback in ("on_dispatch", on_dispatch), ("on_combine", on_combine):
        extra = None if callback is None else callback(x)
        if extra is not None and not (
            isinstance(extra, Tensor) and extra.shape == x.shape and extra.device == x.device
        ):
            torch.compiler.disable(_refuse_result)(handle, name, extra, x)
        y = y if extra is None else y + extra
    if callbacks and padding_mask is not None:
        y = y.masked_fill(padding_mask[..., None], 0)
    return y


def _fits_operator(layer: "EPMoELayer", tensors: list[Tensor], callbacks: list[Callback]) -> bool:
    """A user's modules and hooks may use tensors that the operator would give no gradient."""
    experts = cast(Experts, layer.experts)
    if type(experts) not in (Experts, StoredExperts) or experts.down_proj.is_meta:
        return False
    for part in layer.modules():
        if isinstance(part, CustomRouter):
            return False
        for hook in [] if part is layer else internals.all_forward_hooks(part):
            if not isinstance(hook, ParameterHook):
                return False
    for tensor in [*tensors, *layer.parameters()]:
        if type(tensor) not in (Tensor, nn.Parameter):
            return False
    return all(callable(callback) for callback in callbacks)


def _used_parameters(layer: nn.Module, routed: bool) -> dict[str, Tensor]:
    """Given routes and weights, the router is not used, and its gradient stays None."""
    return {
        name: parameter
        for name, parameter in layer.named_parameters(remove_duplicate=False)
        if not (routed and name.startswith("router."))
    }


def _eager(handle: Tensor, arguments: LayerInputs) -> Tensor:
    layer, found = _look_up(handle)
    return found.run(layer, arguments)


def _refuse_result(handle: Tensor, name: str, result: object, x: Tensor) -> None:
    layer, found = _look_up(handle)
    try:
        layer_checks.addends_from(name, result, x)
    except layer_checks.BadResult as error:
        refusal.abandon(layer.dispatcher, found.site(layer), x, error, num_transfers=0)


def _look_up(handle: Tensor) -> tuple["EPMoELayer", CompileHandle]:
    found = compile_handles.get(handle.tolist()[0])
    if found is None or (layer := found.layer()) is None:
        raise InvalidInput(
            "the layer of this compiled graph is not here; compile the layer in the process that "
            "runs it"
        )
    return layer, found


# A replay would skip the Python that ties backward to its forward.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("ep_layers::layer", mutates_args=(), tags=_TAGS)
def _layer(
    handle: Tensor,
    inputs: list[Tensor],
    topk_idx: Tensor | None,
    padding_mask: Tensor | None,
    needs: list[bool],
    routed: bool,
    dtype: torch.dtype,
    autocast: bool,
) -> tuple[Tensor, Tensor]:
    """The output and its tape. `inputs` are the parameters, x and, if `routed`, topk_weights."""
    layer, found = _look_up(handle)
    names = list(_used_parameters(layer, routed))
    for hook in internals.forward_pre_hooks(layer.experts):
        if isinstance(hook, ParameterHook):
            hook(layer.experts, ())
    # Backward may read these two after the compiler has reused their memory.
    ids, padding = (None if t is None else t.clone() for t in (topk_idx, padding_mask))

    def run(leaves: list[Tensor]) -> Tensor:
        x, weights = leaves[len(names)], leaves[-1] if routed else None
        for leaf in leaves[: len(names)] if any(needs) else ():
            mark_stand_in(leaf)
        casts = autocast and dtype != torch.float64
        with (
            internals.reparametrize(layer, dict(zip(names, leaves, strict=False))),
            torch.autocast(leaves[0].device.type, dtype if casts else None, casts, False),
        ):
            return found.run(layer, LayerInputs(x, ids, weights, padding)).to(dtype).contiguous()

    return nested_autograd.record(run, inputs, needs)


@_layer.register_fake
def _(handle: Tensor, inputs: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    *_, routed, dtype, _ = others
    internals.keep_in_order(torch.ops.ep_layers.layer.default)
    internals.keep_in_order(torch.ops.ep_layers.layer_backward.default)
    return inputs[0].new_empty(inputs[-1 - routed].shape, dtype=dtype), nested_autograd.blank()


@torch.library.custom_op("ep_layers::layer_backward", mutates_args=(), tags=_TAGS)
def _layer_backward(
    recorded: Tensor, grad: Tensor, inputs: list[Tensor], needs: list[bool]
) -> list[Tensor]:
    return nested_autograd.gradients(recorded, grad, inputs)


@_layer_backward.register_fake
def _(recorded: Tensor, grad: Tensor, inputs: list[Tensor], needs: list[bool]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(inputs, needs, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[1])
    ctx.needs = inputs[4]


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    recorded, *inputs = ctx.saved_tensors
    found = iter(_layer_backward(recorded, grad, inputs, ctx.needs))
    grads = [next(found) if need else None for need in ctx.needs]
    return None, grads, None, None, None, None, None, None


_layer.register_autograd(_backward, setup_context=_save)
_layer.register_effect(internals.ordered_effect())
_layer_backward.register_effect(internals.ordered_effect())
