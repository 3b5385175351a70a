"""A layer's training step on a case's routes, with and without redundant experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import torch

from ep_layers.modules.layer import EPMoELayer
from ep_layers.tools.bench.cases import DTYPES, TransferCase
from ep_layers.tools.bench.harness.session import Session
from ep_layers.tools.bench.harness.workload import list_workloads
from ep_layers.tools.bench.report.results import Figures
from ep_layers.tools.bench.suites.layer import TrainingStep, check_close
from ep_layers.training.model import router_stats


def measure(session: Session[TransferCase], case: TransferCase) -> Figures:
    rows = []
    routes = [work.routes for work in list_workloads(case, session.ranks)]
    for width in session.args.width or [max(case.hidden // 32, 1) * 8]:
        rows += _compare(session, case, width, routes)
    return {"rows": rows}


def _compare(
    session: Session[TransferCase],
    case: TransferCase,
    width: int,
    routes: list[tuple[torch.Tensor, torch.Tensor]],
) -> list[Figures]:
    """A row without lending, and one for each number of slots. Each is a mean over the calls."""
    ranks, dtype = session.ranks, getattr(torch, DTYPES[case.dtype])
    x, grad = torch.randn(2, case.tokens, case.hidden, dtype=dtype, device=ranks.device)
    sizes = case.hidden, width, case.experts, min(case.top_k, case.experts)
    layers: dict[int, EPMoELayer] = {}
    steps: dict[int, list[TrainingStep]] = {}
    with session.dispatcher(case) as dispatcher:
        for slots in dict.fromkeys([0, *session.args.redundant_experts]):
            layers[slots] = layer = EPMoELayer(
                *sizes,
                renormalize=True,
                redundant_experts=slots,
                dispatcher=dispatcher,
                device=ranks.device,
                dtype=dtype,
            )
            layer.experts = layers[0].experts
            steps[slots] = [
                TrainingStep(
                    partial(layer, topk_idx=ids, topk_weights=weights.requires_grad_()),
                    x[: len(ids)].detach().requires_grad_(),
                    grad[: len(ids)],
                    [weights, *layer.experts.parameters()],
                )
                for ids, weights in routes
            ]
        rows = {slots: _checked(session, layers, steps, slots) for slots in layers}
        replays = {str(slots): _replay(calls) for slots, calls in steps.items()}
        timer = replace(session.timer, iterations=1) if len(routes) > 1 else session.timer
        times = timer.rounds_us(replays)
    for slots, row in rows.items():
        row["step_us"] = median(times[str(slots)]) / len(routes)
        row["over_without"] = row["step_us"] / rows[0]["step_us"]
    return list(rows.values())


def _checked(
    session: Session[TransferCase],
    layers: dict[int, EPMoELayer],
    steps: dict[int, list[TrainingStep]],
    slots: int,
) -> Figures:
    """All figures but the time, from steps that are compared with those without lending."""
    ranks, layer = session.ranks, layers[slots]
    computed, lent, kept = [], [], []
    for step, plain in zip(steps[slots], steps[0], strict=True):
        wanted = plain() if slots else None
        router_stats(layer)
        layer.dispatcher.stats()
        got = step()
        computed.append(int(router_stats(layer)[""]["rows_computed"]))
        lent.append(layer.dispatcher.stats().get("lending", {}).get("nvlink_bytes", 0))
        if wanted is not None:  # all ranks raise together, before any goes on to another transfer
            name = f"redundant_experts={slots}"
            ranks.attempt(partial(check_close, name, got, wanted, "redundant_experts=0"))
        kept.append(step.kept_bytes() or 0)
    by_call = list(zip(*ranks.gather(computed), strict=True))
    return {
        "redundant_experts": slots,
        "width": layer.moe_ffn_hidden_size,
        "busiest_rank_load": fmean(map(max, by_call)) / fmean(map(fmean, by_call)),
        "lent_bytes": round(sum(ranks.gather(fmean(lent)))),
        "slot_bytes": slots * sum(weight[0].nbytes for weight in layer.experts.parameters()),
        "kept_bytes": max(ranks.gather(max(kept))) or None,
    }


def _replay(calls: list[TrainingStep]) -> Callable[[], None]:
    def replay() -> None:
        for step in calls:
            step()

    return replay
