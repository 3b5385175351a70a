"""The loads, losses and dropped routes that a layer counts for `router_stats`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers.modules.router.config import LOSSES, RouterConfig
from ep_layers.modules.selective_checkpoint import unseen


def in_recompute() -> bool:
    """Whether this forward pass runs inside a backward pass, as checkpointing makes it."""
    return internals.backward_pass_id() != -1


class LoadCounters(NamedTuple):
    """They only change in place, so a replayed CUDA graph adds to them too."""

    loads: Tensor  # [2, E] int64: since the last read, and since the expert bias was updated
    losses: Tensor  # [4] float64: each of LOSSES, and the number of calls
    dropped: Tensor  # [] int64
    rows: Tensor  # [E + slots] int64: those that ran here, by segment, of which most are unused


class LoadStats:
    """One layer's counters.

    They are not buffers, since DDP would overwrite those with rank 0's and `.to(dtype)` would
    round them.
    """

    def __init__(self, config: RouterConfig, num_slots: int = 0) -> None:
        self._config, self._num_slots = config, num_slots
        self._counters: LoadCounters | None = None

    def counters(self, device: torch.device) -> LoadCounters:
        """The counters, moved to `device` if they were elsewhere."""
        old = self._counters
        if old is not None and old.loads.device == device:
            return old
        num_segments = self._config.num_experts + self._num_slots
        # A tensor made in inference mode could not be updated outside it.
        with torch.inference_mode(False), unseen():
            self._counters = LoadCounters(
                torch.zeros(2, self._config.num_experts, dtype=torch.int64, device=device),
                torch.zeros(len(LOSSES) + 1, dtype=torch.float64, device=device),
                torch.zeros((), dtype=torch.int64, device=device),
                torch.zeros(num_segments, dtype=torch.int64, device=device),
            )
            if old is not None and not old.loads.is_meta:
                for new, counted in zip(self._counters, old, strict=True):
                    new.copy_(counted)
        return self._counters

    def count_rows(self, loads: list[Tensor]) -> None:
        """Each of `loads` is a dispatch's `tokens_per_expert`."""
        if not in_recompute():
            with unseen():
                for load in loads:
                    rows, count = self.counters(load.device).rows, load.shape[0]
                    (rows if rows.shape[0] == count else rows[:count]).add_(load)

    def loads_for_bias(self, device: torch.device) -> Tensor:
        """The loads [E] since the expert bias was updated. Whoever updates it zeroes them."""
        return self.counters(device).loads[1]

    def read(self, device: torch.device) -> dict[str, Tensor]:
        """The loads' sum and each loss's mean over the calls since the last read."""
        (loads, losses, dropped, rows), coeffs = self.counters(device), self._config.loss_coeffs
        stats = {"tokens_per_expert": loads[0].clone(), "rows_computed": rows.sum()}
        loads[0].zero_()
        rows.zero_()
        if any(coeffs):
            means = (losses[:-1] / losses[-1].clamp(min=1)).float()
            stats |= {name: means[i] for i, name in enumerate(LOSSES) if coeffs[i]}
            losses.zero_()
        if self._config.capacity_factor is not None:
            stats["dropped_routes"] = dropped.clone()
            dropped.zero_()
        return stats
