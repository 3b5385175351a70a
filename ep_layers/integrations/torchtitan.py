"""A token dispatcher for torchtitan 0.3, chosen with `--override.imports`.

See docs/guides/torchtitan.md.
"""

import importlib.metadata
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, dispatch_as_operator
from ep_layers.errors import InvalidInput
from ep_layers.plan import Plan

_RELEASE = "0.3"
if not (_found := importlib.metadata.version("torchtitan")).startswith(f"{_RELEASE}."):
    raise ImportError(
        f"torchtitan is {_found}, but ep_layers supports {_RELEASE}; "
        f"pip install 'torchtitan=={_RELEASE}.*'"
    )

# Other releases keep these elsewhere.
from torchtitan.config import derive, override  # noqa: E402
from torchtitan.distributed.activation_checkpoint import SelectiveAC  # noqa: E402
from torchtitan.models.common.token_dispatcher import (  # noqa: E402
    BaseEPTokenDispatcher,
    LocalTokenDispatcher,
)

__all__ = ["save_transfers", "token_dispatcher"]


class _Routes(NamedTuple):
    plan: Plan
    weights: Tensor  # [N]


class TokenDispatcher(BaseEPTokenDispatcher):
    """The arguments of its calls are torchtitan's, and are passed by position."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        pad_multiple: int = 1
        transport: str = "auto"
        num_sms: int | None = None
        ranks_per_node: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._config = config
        self._dispatcher: Dispatcher | None = None

    def init_buffer(self) -> None:
        config = self._config
        if self.ep_mesh is not None:
            self._dispatcher = Dispatcher(
                self.num_experts,
                self.ep_mesh,
                transport=config.transport,
                expert_alignment=config.pad_multiple,
                num_sms=config.num_sms,
                ranks_per_node=config.ranks_per_node,
            )

    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_idx: Tensor, num_tokens_per_expert: Tensor
    ) -> tuple[Tensor, Tensor, _Routes]:
        """Returns the rows [N, H], each local expert's padded number of them, and the routes."""
        got = dispatch_as_operator(self._wired(), x, topk_idx, topk_weights)
        counts = got.tokens_per_expert
        if (multiple := self._config.pad_multiple) > 1:
            counts = counts + -counts % multiple
        return got.tokens, counts, _Routes(got.plan, got.weights)

    def combine(self, rows: Tensor, routes: _Routes, x: Tensor) -> Tensor:
        return self._wired().combine(rows, routes.plan, routes.weights)

    def _wired(self) -> Dispatcher:
        if self._dispatcher is None:
            raise InvalidInput(
                "expert_parallel_degree is 1, but ep_layers' token dispatcher needs at least 2; "
                "raise it, or leave the override out"
            )
        return self._dispatcher


class SelectiveACWithTransfers(SelectiveAC):
    @dataclass(kw_only=True, slots=True)
    class Config(SelectiveAC.Config):
        pass

    def get_save_ops(self) -> set[object]:
        ours = torch.ops.ep_layers
        return super().get_save_ops() | {ours.dispatch_tokens.default, ours.combine_rows.default}


@override(target=LocalTokenDispatcher.Config, description="ep_layers' dispatch and combine")
def token_dispatcher(
    config: LocalTokenDispatcher.Config,
    *,
    transport: str = "auto",
    num_sms: int | None = None,
    ranks_per_node: int | None = None,
) -> LocalTokenDispatcher.Config:
    """The override that replaces the token dispatcher of every MoE layer.

    Args:
        config: The dispatcher's configuration, which torchtitan passes. Its `pad_multiple` is kept.
        transport, num_sms, ranks_per_node: As for `Dispatcher`.

    Returns:
        The configuration of our dispatcher.
    """
    return TokenDispatcher.Config(
        num_experts=config.num_experts,
        top_k=config.top_k,
        pad_multiple=getattr(config, "pad_multiple", None) or 1,
        transport=transport,
        num_sms=num_sms,
        ranks_per_node=ranks_per_node,
    )


@override(target=SelectiveAC.Config, exact=True, description="also saves ep_layers' transfers")
def save_transfers(config: SelectiveAC.Config) -> SelectiveAC.Config:
    """The override that makes selective checkpointing save our transfers, as it does all-to-all.

    Args:
        config: The checkpointing's configuration, which torchtitan passes.

    Returns:
        The same settings, for a policy that also saves the results of dispatch and combine.
    """
    return derive(config, SelectiveACWithTransfers.Config)
