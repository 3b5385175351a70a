"""What the suites of both modes share: a Dispatcher's footprint, saved plans, and the sweep."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.plan import Plan
from ep_layers.plan_transfers import redispatch
from ep_layers.tools.bench.cases import TransferCase
from ep_layers.tools.bench.harness.session import Session
from ep_layers.tools.bench.harness.timing import Timer
from ep_layers.tools.bench.harness.workload import Workload
from ep_layers.tools.bench.report.results import OPERATIONS, OURS, SWEEP_TOLERANCE, Figures
from ep_layers.tools.expect.traffic import fp8_row_bytes

LINK_BYTES = ("network_bytes", "nvlink_bytes")

_SWEEP_SMS = (2, 4, 8, 12, 16, 24, 32, 48, 64)


def nodes_of(dispatcher: Dispatcher) -> list[list[int]]:
    """The nodes by which a connected Dispatcher counts its bytes."""
    return connection_of(dispatcher).metered_nodes


def row_bytes(work: Workload, operation: str, quantization: str | None) -> int:
    is_fp8 = quantization and operation == "dispatch"
    return fp8_row_bytes(work.case.hidden) if is_fp8 else work.row_bytes


def footprint(dispatcher: Dispatcher, works: list[Workload]) -> Figures:
    """Its SMs and its window, and the mean rank's bytes in a call.

    Each workload must have made one round trip since `stats()` was last read.
    """
    gather = works[0].ranks.gather
    figures: Figures = {
        "transport": dispatcher.transport,
        "sms": max(gather(dispatcher.num_sms or 0)) or None,
        "window_bytes": max(gather(dispatcher.window_bytes)),
    }
    stats, num_tokens = gather(dispatcher.stats()), fmean(work.mean_tokens for work in works)
    for name in OPERATIONS:
        for key in LINK_BYTES:
            figures[f"{name}_{key}"] = fmean(own[name][key] for own in stats) / len(works)
        size = num_tokens * row_bytes(works[0], name, dispatcher.quantization)
        figures[f"{name}_network_rows_per_token"] = figures[f"{name}_network_bytes"] / size
    return figures


def time_in_turn(timer: Timer, call: Callable[..., object], *arguments: Sequence[object]) -> float:
    """The mean time of `call` over the workloads. Each of `arguments` has a value for each."""
    turns = itertools.cycle(zip(*arguments, strict=True))
    return replace(timer, period=len(arguments[0])).time_us(lambda: call(*next(turns)))


def saved_dispatch(x: Tensor, plan: Plan) -> Tensor:
    return redispatch(x, plan)()


def check_saved_dispatch(dispatcher: Dispatcher, work: Workload, plan: Plan) -> Tensor:
    """Check a dispatch of new tokens on a saved plan, and return those tokens."""
    x, quantization = work.new_tokens(), dispatcher.quantization
    rows = saved_dispatch(x, plan)
    dispatcher.check()
    scales = work.expected_scales(quantization.endswith("pow2")) if quantization else None
    work.check_dispatched("dispatch on a saved plan", rows, scales)
    return x


def time_saved_dispatch(
    session: Session[TransferCase], works: list[Workload], quantization: str | None
) -> float:
    """Check and time dispatch on a saved plan alone. Quantized rows are left as FP8."""
    case, plans, x = works[0].case, [], torch.empty(0)
    with session.dispatcher(case, quantization=quantization, dequantize=not quantization) as ours:
        for work in works:
            first = work.new_tokens()
            session.ranks.synchronize()
            plans.append(ours.dispatch(first, *work.routes).plan)
            del first
            x = max(check_saved_dispatch(ours, work, plans[-1]), x, key=len)
        xs = [x[: len(work.topk_idx)] for work in works]
        time_us = time_in_turn(session.timer, saved_dispatch, xs, plans)
        ours.check()
        session.ranks.synchronize()
        return time_us


def sweep(
    measurement: Callable[[Session[TransferCase], TransferCase], Figures],
    session: Session[TransferCase],
    case: TransferCase,
) -> Figures:
    """The time at each SM count, until the transport takes no more, and the count to set."""
    if (ours := session.results[case][OURS])["sms"] is None:
        return {"skipped": f"the {ours['transport']} transport has no SM count to set here"}
    rows: list[Figures] = []
    for count in sorted(session.args.sms or _SWEEP_SMS):
        figures = measurement(session, replace(case, sms=count))
        if not rows or figures["sms"] > rows[-1]["sms"]:
            rows.append({key: figures[key] for key in ("sms", "dispatch_us", "combine_us")})
        if figures["sms"] < count:
            break
    totals = {row["sms"]: row["dispatch_us"] + row["combine_us"] for row in rows}
    # Every SM more is one less for the experts that run meanwhile.
    enough_us = (1 + SWEEP_TOLERANCE) * min(totals.values())
    return {"rows": rows, "best_sms": min(sms for sms, us in totals.items() if us <= enough_us)}
