"""Helpers that act on every EPMoELayer of a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor, nn

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules.registry import live_experts, live_layers
from ep_layers.modules.sharding import ExpertModule, experts_of
from ep_layers.validation import check_number

if TYPE_CHECKING:
    from ep_layers.modules.layer import EPMoELayer


def check_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    return model


def layers_of(model: nn.Module) -> dict[str, "EPMoELayer"]:
    """The model's layers by name. There may be none, as in a pipeline's first stage."""
    parts = check_module(model).named_modules()
    return {name: cast("EPMoELayer", part) for name, part in parts if part in live_layers}


def split_experts() -> dict[int, ExpertModule]:
    """The module of every parameter that holds this rank's part of the experts, by its id."""
    return {id(p): each for each in live_experts if each.sharding.group for p in each.parameters()}


class Sender(NamedTuple):
    """A module that moves tokens: a layer, or a transformers model's experts."""

    module: nn.Module
    experts: ExpertModule

    @property
    def dispatcher(self) -> Dispatcher:
        return cast(Dispatcher, self.module.dispatcher)


def senders_among(modules: Iterable[nn.Module]) -> list[Sender]:
    return [
        Sender(module, experts_of(module)[0])
        for module in modules
        if module in live_layers or (module in live_experts and hasattr(module, "dispatcher"))
    ]


def senders_of(model: nn.Module) -> list[Sender]:
    return senders_among(check_module(model).modules())


def live_senders() -> list[Sender]:
    return senders_among([*live_layers, *live_experts])


def init_experts(model: nn.Module, init: Callable[[str, Tensor], object]) -> None:
    """Run your own initializer on each expert. It does not communicate.

    PyTorch's default generators are seeded for each expert. So ranks with one seed draw different
    experts, and the same ones at every expert-parallel size, before or after FSDP2.

    Args:
        model: Any module that holds layers.
        init: Called as `init(name, weight)` without gradients, to fill `weight` in place. That is
            one expert's part of the parameter `name`, such as `[H, I]` of `"down_proj"`.

    Raises:
        InvalidInput: If `init` is not callable, or the experts are on the meta device.
    """
    check_module(model)
    if not callable(init):
        raise InvalidInput(f"init is {init!r}, but must be a function of a name and a weight")
    if any(p.is_meta for experts in experts_of(model) for p in experts.parameters()):
        raise InvalidInput("the experts are on the meta device; call to_empty(device=...) first")
    for experts in experts_of(model):
        experts.init_each(init)
        experts.may_repeat = True


def set_aux_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Tell the layers the factor on your loss, so that their auxiliary losses keep their share.

    Args:
        model: Any module that holds layers.
        scale: 1/micro-batches, times a `GradScaler`'s scale; or 1 if the loss has no factor. It is
            read in backward. A tensor of one element is kept by reference, so changing it in place
            also reaches a captured CUDA graph.

    Raises:
        InvalidInput: If `scale` is negative, not finite or not one number.
    """
    if not isinstance(scale, Tensor):
        check_number("scale", scale)
    elif scale.numel() != 1:
        raise InvalidInput(f"scale has shape {list(scale.shape)}, but must be one number")
    for layer in layers_of(model).values():
        live_layers[layer].aux_losses.scale = (
            scale.detach().view(()) if isinstance(scale, Tensor) else scale
        )


def router_stats(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """Read and reset what this rank's tokens did. It neither communicates nor synchronizes.

    Args:
        model: Any module that holds layers.

    Returns:
        For each layer's name, tensors that cover the calls since the last read.
        `"tokens_per_expert"` is `[E]` int64, and `"rows_computed"` counts the rows of any rank's
        tokens that ran on this one. `"aux_loss"`, `"seq_aux_loss"` and `"z_loss"` are there if
        their coefficient is not zero: each is the mean over the calls, without the coefficient.
        `"dropped_routes"` is there with a `capacity_factor`.
    """
    return {
        name: live_layers[layer].load_stats.read(next(layer.parameters()).device)
        for name, layer in layers_of(model).items()
    }


@contextmanager
def use_dispatcher(model: nn.Module, other: Dispatcher) -> Iterator[None]:
    """Within a `with` block, every layer of the model moves its tokens through another Dispatcher.

    Args:
        model: Any module that holds layers.
        other: A `Dispatcher` for the same experts and ranks, such as one in low-latency mode.

    Returns:
        A context manager.

    Raises:
        InvalidInput: If `other` has other experts or ranks than a layer.
    """
    before = [(sender.module, sender.dispatcher) for sender in senders_of(model)]
    try:
        for layer, _ in before:
            layer.dispatcher = other  # type: ignore[assignment]
        yield
    finally:
        for layer, dispatcher in before:
            layer.dispatcher = dispatcher  # type: ignore[assignment]
