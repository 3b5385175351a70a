"""Dispatch and combine in normal mode.

A case is a list of workloads: one, or each call of a recording. Timed calls take them in turn.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Unpack

import torch

from ep_layers.dispatcher import Dispatcher
from ep_layers.plan import Dispatched, Plan
from ep_layers.tools.bench.baselines import deep_ep
from ep_layers.tools.bench.cases import TransferCase
from ep_layers.tools.bench.harness.session import DispatcherOptions, Session
from ep_layers.tools.bench.harness.timing import Timer
from ep_layers.tools.bench.harness.workload import Workload, list_workloads
from ep_layers.tools.bench.report.results import OPERATIONS, OURS, Figures, measured
from ep_layers.tools.bench.suites import lending, transfers
from ep_layers.tools.bench.suites.diagnosis import Diagnosis

_NARROW = 8  # channels of a row that costs next to nothing to move
_SWEEP_REPEAT_US = 10_000
_TRACED_CALLS = 3
_KERNEL_ARGUMENTS = {"dispatch": "DispatchArgs", "combine": "CombineArgs"}

_Session = Session[TransferCase]
_Span = tuple[float, float]


def run(session: _Session) -> None:
    args, results = session.args, session.results
    session.report["quantization"] = None if args.quantization == "none" else args.quantization
    session.measure(OURS, _ours, results)
    cases = session.cases_with(OURS)
    session.measure("diagnosis", Diagnosis(), cases)
    if args.sweep:
        session.measure("sweep", partial(transfers.sweep, _briefly), cases)
    if args.redundant_experts:
        session.measure("lending", lending.measure, cases)
    # Baselines come after our own code, since a failure of their kernels can end the process.
    for name in deep_ep.MODULES if args.against else ():
        session.measure(name, partial(deep_ep.measure_normal, name), cases)
    if not args.no_collective:
        others = [case for case in cases if results[case][OURS]["transport"] != "collective"]
        session.measure("collective", _collective, others[:1] if args.suite else others)
    if session.ranks.on_gpu:  # after all timing, since a profiler leaves its hooks on every launch
        forwarded = [case for case in cases if _has_intranode_step(results[case])]
        session.measure("pipeline", _trace_intranode_step, forwarded)


def _ours(session: _Session, case: TransferCase) -> Figures:
    ranks, works = session.ranks, list_workloads(case, session.ranks)
    tokens = fmean(work.mean_tokens for work in works)
    visits = fmean(ranks.gather(fmean(float(work.visits.sum()) for work in works)))
    rows = list(zip(*ranks.gather([work.num_rows for work in works]), strict=True))
    mean_rows, size = fmean(map(fmean, rows)), works[0].row_bytes
    session.results[case] |= {
        "ranks_per_token": visits / tokens,
        "busiest_rank_load": fmean(map(max, rows)) / mean_rows,
        "moved_bytes": round(visits * size),
        "copy_us": session.timer.copy_time_us(max(round((tokens + mean_rows) * size), 2)),
    }
    ranks.release_memory()
    figures = _check_and_time(session, works, session.timer)
    if quantization := session.report["quantization"]:
        figures["fp8_dispatch_us"] = transfers.time_saved_dispatch(session, works, quantization)
    return figures


def _briefly(session: _Session, case: TransferCase) -> Figures:
    timer = replace(session.timer, repeat_us=_SWEEP_REPEAT_US)
    return _check_and_time(session, list_workloads(case, session.ranks), timer)


def _collective(session: _Session, case: TransferCase) -> Figures:
    works = list_workloads(case, session.ranks)
    return _check_and_time(session, works, session.timer, transport="collective")


def _check_and_time(
    session: _Session, works: list[Workload], timer: Timer, **options: Unpack[DispatcherOptions]
) -> Figures:
    with session.dispatcher(works[0].case, **options) as dispatcher:
        plans, peaks = zip(*(_first_round_trip(dispatcher, w, timer) for w in works), strict=True)
        figures = transfers.footprint(dispatcher, works)
        figures["peak_bytes"] = max(peaks) if timer.ranks.on_gpu else None

        x = rows = torch.empty(0)  # the longest of each serve all calls
        for work, plan in zip(works, plans, strict=True):
            x = max(transfers.check_saved_dispatch(dispatcher, work, plan), x, key=len)
            timer.ranks.synchronize()
            outputs = work.new_expert_outputs()
            y = dispatcher.combine(outputs, plan)
            dispatcher.check()
            work.check_combined("combine", y)
            rows = max(outputs, rows, key=len)
            del y, outputs

        xs = [x[: len(work.topk_idx)] for work in works]
        all_rows = [rows[: work.num_rows] for work in works]
        routes = list(zip(*(work.routes for work in works), strict=True))
        time_us = partial(transfers.time_in_turn, timer)
        figures["dispatch_us"] = time_us(transfers.saved_dispatch, xs, plans)
        figures["combine_us"] = time_us(dispatcher.combine, all_rows, plans)
        figures["planned_dispatch_us"] = time_us(dispatcher.dispatch, xs, *routes)
        if len(transfers.nodes_of(dispatcher)) > 1:  # a network's noise exceeds that difference
            narrow = [each[:, :_NARROW].contiguous() for each in xs]
            figures["planning_us"] = time_us(dispatcher.dispatch, narrow, *routes)
            # A plan has as many chunks as its dispatch's rows needed, so these need their own.
            gots = list(map(dispatcher.dispatch, narrow, *routes))
            arguments = [got.tokens for got in gots], [got.plan for got in gots]
            figures["combine_fixed_us"] = time_us(dispatcher.combine, *arguments)
        dispatcher.check()
        timer.ranks.synchronize()
        return figures


def _first_round_trip(
    dispatcher: Dispatcher, work: Workload, timer: Timer
) -> tuple[Plan, int | None]:
    """Check a dispatch. Returns its plan, and the GPU memory that it and a combine allocate."""
    x = work.new_tokens()

    def round_trip() -> Dispatched:
        got = dispatcher.dispatch(x, *work.routes)
        dispatcher.combine(got.tokens, got.plan)
        dispatcher.check()
        return got

    got, peak_bytes = timer.with_peak_bytes(round_trip)
    work.check_dispatched("dispatch", got.tokens)
    work.check_weights("dispatch", got.weights)
    return got.plan, peak_bytes


def _has_intranode_step(result: Figures) -> bool:
    nodes = measured(result, "diagnosis").get("nodes", [])
    return result[OURS]["transport"] == "forwarding" and len(nodes) > 1


@torch.no_grad()
def _trace_intranode_step(session: _Session, case: TransferCase) -> Figures:
    """How much of forwarding's intranode step runs while the network is busy, from a trace.

    Differences between whole times would drown in noise wherever the network is much the slower.
    """
    ranks, work = session.ranks, list_workloads(case, session.ranks)[0]
    with session.dispatcher(case) as dispatcher:
        x = work.new_tokens()
        ranks.synchronize()
        got = dispatcher.dispatch(x, *work.routes)
        dispatcher.combine(got.tokens, got.plan)
        dispatcher.stats()
        ranks.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            ranks.synchronize()
            for _ in range(_TRACED_CALLS):
                transfers.saved_dispatch(x, got.plan)
                dispatcher.combine(got.tokens, got.plan)
            dispatcher.check()
            ranks.synchronize()
        events, stats = profiler.events(), dispatcher.stats()

    def spans(*names: str) -> list[_Span]:
        return [
            (event.time_range.start, event.time_range.end)
            for event in events
            if event.device_type == torch.autograd.DeviceType.CUDA
            and any(name in event.name for name in names)
        ]

    network, own = spans("ncclDevKernel", "ncclKernel"), {}
    for name in OPERATIONS:
        intranode, moving_us = spans(_KERNEL_ARGUMENTS[name]), stats[name]["inner_us"]
        if network and intranode and moving_us > 0:
            own[name] = {
                "chunks": len(intranode) / _TRACED_CALLS,
                "inner_us": moving_us / _TRACED_CALLS,
                "hidden_fraction": hidden_share(intranode, network, moving_us),
            }
    seen = [figures for figures in ranks.gather(own) if len(figures) == len(OPERATIONS)]
    if not seen:
        return {"skipped": "the profiler did not see the kernels of both steps"}
    return {
        name: {key: fmean(figures[name][key] for figures in seen) for key in seen[0][name]}
        for name in OPERATIONS
    }


def hidden_share(intranode: Sequence[_Span], network: Sequence[_Span], moving_us: float) -> float:
    """The part of `moving_us` that lies beside the network's kernels, which run one at a time.

    An intranode kernel first waits for its node, and that is no work to hide. Chunks are alike, so
    the moving is taken to be an equal stretch at the end of each.
    """
    stretches = [(max(start, end - moving_us / len(intranode)), end) for start, end in intranode]
    beside = sum(max(0, min(b, d) - max(a, c)) for a, b in stretches for c, d in network)
    return beside / sum(end - start for start, end in stretches)
