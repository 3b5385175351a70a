"""Lets the micro-batches of one step share the FP8 copies of the experts' weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.weight_casts import casts_of
from ep_layers.training.model import check_module
from ep_layers.training.reducer import eagerly


@contextmanager
def reuse_weight_casts(model: nn.Module | Sequence[nn.Module]) -> Iterator[None]:
    """Within a `with` block, experts with an `expert_precision` cast their weights only once.

    Otherwise every pass casts them. The copies take up to two bytes for each weight, until the
    block ends. Experts under FSDP2 keep none. It does not communicate. At its end it waits until
    the GPU has begun the last forward pass.

    Do not change the weights inside the block. After an optimizer's step or a change in place that
    PyTorch counts, they are cast again. A write through `.data` or by a CUDA graph goes unseen.

    Args:
        model: Any module that holds layers, or a list of such.

    Returns:
        A context manager.

    Raises:
        InvalidInput: At the block's end, or at an optimizer's step inside it, if a sample of the
            weights has shown such a write to a later forward pass.
    """
    models = model if isinstance(model, list | tuple) else [model]
    owners = dict.fromkeys(part for each in models for part in check_module(each).modules())
    everyone = [*map(casts_of, owners)]

    @eagerly
    def drop(*_: object) -> None:
        _require_unchanged([casts.drop() for casts in everyone])

    # After a step too, since a closure's passes have made new copies.
    with register_optimizer_step_pre_hook(drop), register_optimizer_step_post_hook(drop):
        for casts in everyone:
            casts.open()
        try:
            yield
        finally:
            flags = [casts.close() for casts in everyone]
    _require_unchanged(flags)


def _require_unchanged(flags: list[bool]) -> None:
    if any(flags):
        raise InvalidInput(
            "the experts' weights were changed inside reuse_weight_casts, as through .data or by "
            "a CUDA graph, so its later passes used the old ones; change them outside the block"
        )
