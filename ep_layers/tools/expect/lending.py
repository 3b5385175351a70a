"""Whether redundant experts would pay: the layer's own rule, applied to recorded routing."""

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from ep_layers.modules.lending.rule import MIN_ROWS, Terms, busiest_link, plan_node
from ep_layers.tools.expect.hardware import Hardware
from ep_layers.tools.expect.traffic import DTYPES, Shape, show_number

if TYPE_CHECKING:
    from ep_layers.routing_trace import Recording

_LINK_EFFICIENCY = 0.78  # 350 of an H100's 450 GB/s
_FIXED_COST_US = 150  # an allowance for planning, and for five transfers that may move nothing
_WORTHWHILE = 0.02


@dataclass(frozen=True)
class Outlook:
    """Means over the calls, for a training step of gated experts."""

    redundant_experts: int
    load_before: float  # the busiest rank's rows ÷ the mean
    load_after: float
    copies: float
    lent_bytes: int  # weights in both passes and gradients, of all ranks together
    slot_bytes: int  # on each rank
    experts_us: float  # the busiest rank's GEMMs, without lending
    saved_us: float  # net of the copies' transfers, so it may be negative
    pays: bool
    verdict: str


def rows_by_expert(recording: "Recording") -> list[list[int]]:
    import numpy as np

    calls = (np.concatenate([ids.ravel() for ids in call]) for call in recording.topk_idx)
    return [np.bincount(ids[ids >= 0], minlength=recording.num_experts).tolist() for ids in calls]


def foresee(
    hardware: Hardware, shape: Shape, calls: list[list[int]], slots: int, width: int, tflops: float
) -> Outlook:
    """`calls` has each call's rows for every expert. Nodes are contiguous ranges of ranks."""
    size, num_local = hardware.gpus_per_node, shape.experts // hardware.num_ranks
    parameters = 3 * shape.hidden * width
    expert_bytes = parameters * DTYPES[shape.dtype]
    row_us = 6 * parameters / tflops / 1e6
    copy_us = 3 * expert_bytes / (_LINK_EFFICIENCY * hardware.gb_per_s["nvlink"]) / 1e3
    before, after, copies, links = [], [], [], []
    for rows in calls:
        ranks = [rows[first : first + num_local] for first in range(0, len(rows), num_local)]
        nodes = (ranks[first : first + size] for first in range(0, len(ranks), size))
        plans = [plan_node(node, Terms(slots, MIN_ROWS["cuda"])) for node in nodes]
        before.append(max(map(sum, ranks)))
        after.append(max(max(loads) for _, loads in plans))
        copies.append(sum(len(made) for made, _ in plans))
        links.append(max(busiest_link(made, num_local) for made, _ in plans))
    mean = fmean(map(sum, calls)) / hardware.num_ranks
    experts_us = fmean(before) * row_us
    saved_us = experts_us - fmean(after) * row_us - fmean(links) * copy_us - _FIXED_COST_US
    pays = saved_us > _WORTHWHILE * experts_us
    if pays:
        verdict = (
            f"it would pay: about {show_number(saved_us)} µs of the {show_number(experts_us)} that "
            f"the busiest rank's experts take in a step; set redundant_experts={slots}"
        )
    elif any(copies):
        verdict = "it would not pay: the copies would cost about as much as they save, or more"
    else:
        verdict = (
            f"it would not pay: no expert would be lent, since none would take {MIN_ROWS['cuda']} "
            "rows off the busiest rank of a node"
        )
    return Outlook(
        redundant_experts=slots,
        load_before=fmean(before) / mean,
        load_after=fmean(after) / mean,
        copies=fmean(copies),
        lent_bytes=round(3 * fmean(copies) * expert_bytes),
        slot_bytes=slots * expert_bytes,
        experts_us=experts_us,
        saved_us=saved_us,
        pays=pays,
        verdict=verdict,
    )
