"""What holds a transfer up: each rank's time, the bytes, probes of single links, and a verdict."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache
from statistics import fmean, median
from typing import NamedTuple, Unpack

import torch

from ep_layers.dispatcher import Dispatcher
from ep_layers.plan_transfers import redispatch
from ep_layers.tools.bench.cases import TransferCase
from ep_layers.tools.bench.harness.ranks import WrongResult
from ep_layers.tools.bench.harness.session import DispatcherOptions, Session
from ep_layers.tools.bench.harness.timing import Timer
from ep_layers.tools.bench.harness.workload import Workload, list_workloads
from ep_layers.tools.bench.report.results import MIN_SAMPLES, OPERATIONS, OURS, Figures
from ep_layers.tools.bench.suites.causes import Measurements, Probe, RankTimes, find_causes
from ep_layers.tools.bench.suites.transfers import LINK_BYTES, nodes_of, row_bytes
from ep_layers.tools.doctor.machine import read_machine
from ep_layers.tools.expect.hardware import Hardware, identify_gpu
from ep_layers.tools.expect.traffic import Traffic, judge

_MAX_STEPS = 30
_SECONDS = 1.0
_LEAST_GPU_US, _LEAST_CPU_US = 100, 2000
_INSIDE_SHIFTS, _NETWORK_SHIFTS = 7, 4
_GPU_PROBE_BYTES, _CPU_PROBE_BYTES = 32 << 20, 1 << 20
_PROBE_HIDDEN = 4096

_Nodes = Sequence[Sequence[int]]


class Cluster(NamedTuple):
    gpu_name: str | None  # None on CPU
    devices: Sequence[object]  # of each rank
    nodes: _Nodes
    nic_gbps: float | None
    transport: str


class Diagnosis:
    """A measurement for `Session.measure`. It probes the links once, for all cases."""

    def __init__(self) -> None:
        self._probes: list[Probe] | None = None

    def __call__(
        self,
        session: Session[TransferCase],
        case: TransferCase,
        **options: Unpack[DispatcherOptions],
    ) -> Figures:
        ranks, timed = session.ranks, session.results[case][OURS]
        works = list_workloads(case, ranks)
        with session.dispatcher(case, **options) as dispatcher:
            stats = ranks.gather(_run_steps(dispatcher, works, session.timer))  # [rank][step]
            nodes = nodes_of(dispatcher)
        if any(own[0]["dispatch"]["transfer_us"] is None for own in stats):
            return {"skipped": "timing each rank needs the extension; see ep-layers doctor"}
        probe_bytes = _GPU_PROBE_BYTES if ranks.on_gpu else _CPU_PROBE_BYTES
        if self._probes is None:
            self._probes, samples = [], min(len(stats[0]), MIN_SAMPLES)
            if ranks.num_ranks > 1:
                self._probes = _probe_links(session, case, nodes, probe_bytes, samples)

        node_of = {rank: number for number, node in enumerate(nodes) for rank in node}
        devices: Sequence[object] = ranks.gpus or [node_of[r] for r in range(ranks.num_ranks)]
        steps = [list(map(_round_trip, step)) for step in zip(*stats, strict=True)]
        loads = [work.load for work in works]
        probes = [probe for probe in self._probes if len(probe.times_us) >= MIN_SAMPLES]
        least_us = _LEAST_GPU_US if ranks.on_gpu else _LEAST_CPU_US
        causes = find_causes(Measurements(steps, loads, probes, nodes, devices, least_us))

        visits = ranks.gather(torch.stack([work.visits for work in works]).mean(0).tolist())
        remote = ranks.gather(fmean(work.remote_visits(node_of) for work in works))
        rows = ranks.gather(fmean(work.num_rows for work in works))
        tokens = ranks.gather(fmean(len(work.topk_idx) for work in works))

        def traffic(name: str, rank: int) -> Traffic:
            size = row_bytes(works[0], name, options.get("quantization"))
            network, nvlink = (fmean(step[name][k] for step in stats[rank]) for k in LINK_BYTES)
            if len(nodes) == 1:  # a link is full in its busier direction
                arrivals = sum(sent[rank] for sent in visits) - visits[rank][rank]
                nvlink = max(nvlink, arrivals * size)
            return Traffic(network, nvlink, tokens[rank] * works[0].row_bytes + rows[rank] * size)

        nic_gbps = None
        if len(nodes) > 1 and len(set(ranks.gpus)) == ranks.num_ranks:
            nic_gbps = min(ranks.gather(_nic_gbps() or 0))
        verdicts, note = judge_times(
            Cluster(ranks.gpu_name, devices, nodes, nic_gbps, timed["transport"]),
            {name: [traffic(name, rank) for rank in range(ranks.num_ranks)] for name in OPERATIONS},
            timed,
        )
        return {
            "steps": len(steps),
            "nodes": [{"host": ranks.hosts[node[0]], "ranks": node} for node in nodes],
            "per_rank": [
                {"rows": count} | {name: _medians(own, name) for name in OPERATIONS}
                for count, own in zip(rows, stats, strict=True)
            ],
            "traffic": visits,
            "remote_nodes_per_token": sum(remote) / sum(tokens),
            "links": [
                {"source": a, "target": b, "gb_per_s": probe_bytes / max(median(us), 1) / 1e3}
                for a, b, us in self._probes
                if a != b
            ],
            "causes": [cause._asdict() for cause in causes],
            "verdicts": verdicts,
            "note": note,
        }


@torch.no_grad()
def _run_steps(dispatcher: Dispatcher, works: list[Workload], timer: Timer) -> list[Figures]:
    """Each call starts on an idle device, where no queue of earlier calls hides a late rank."""
    x = max(works, key=lambda work: len(work.topk_idx)).new_tokens()
    turns = itertools.cycle([(x[: len(work.topk_idx)], *work.routes) for work in works])
    is_decoding = dispatcher.mode == "low_latency"

    def step() -> Figures:
        got = dispatcher.dispatch(*next(turns))
        rows = got.tokens if got.scales is None else torch.empty_like(got.tokens, dtype=x.dtype)
        stats = dispatcher.stats()
        dispatcher.combine(rows, got.plan, got.weights if is_decoding else None)
        return {"dispatch": stats["dispatch"], "combine": dispatcher.stats()["combine"]}

    timer.ranks.synchronize()
    for _ in works:  # connects, and grows the window
        step()
    if timer.iterations:
        count = timer.iterations * timer.repeats
    else:
        start = time.perf_counter()
        step()
        seconds = max(timer.ranks.gather(time.perf_counter() - start))
        count = min(max(int(_SECONDS / seconds), MIN_SAMPLES), _MAX_STEPS)
    timer.ranks.synchronize()
    step()  # lines the ranks up
    steps = [step() for _ in range(count + -count % len(works))]
    dispatcher.check()
    return steps


def _round_trip(step: Figures) -> RankTimes:
    return RankTimes(*(sum(step[name][key] for name in OPERATIONS) for key in RankTimes._fields))


def _medians(steps: list[Figures], operation: str) -> dict[str, float]:
    return {key: median(step[operation][key] for step in steps) for key in RankTimes._fields}


@cache
def _nic_gbps() -> float | None:
    return read_machine().nic_gbps_per_gpu


def probe_targets(nodes: _Nodes) -> list[dict[int, int]]:
    """For each round, to whom each rank sends: itself, its node, then its place in other nodes."""

    def shifts(count: int, most: int) -> list[int]:
        return sorted({1 + i * (count - 1) // most for i in range(most)}) if count > 1 else []

    def rotated(ranks: Sequence[int], shift: int) -> dict[int, int]:
        return {rank: ranks[(i + shift) % len(ranks)] for i, rank in enumerate(ranks)}

    everyone = [rank for node in nodes for rank in node]
    inside = [
        {source: target for node in nodes for source, target in rotated(node, shift).items()}
        for shift in [0, *shifts(max(map(len, nodes)), _INSIDE_SHIFTS)]
    ]
    stride = len(nodes[0])
    return inside + [rotated(everyone, s * stride) for s in shifts(len(nodes), _NETWORK_SHIFTS)]


def _probe_links(
    session: Session[TransferCase], case: TransferCase, nodes: _Nodes, num_bytes: int, samples: int
) -> list[Probe]:
    """Time single links. In the totals, a slow one looks like everybody waiting."""
    ranks, shape = session.ranks, (num_bytes // (4 * _PROBE_HIDDEN), _PROBE_HIDDEN)
    x = torch.full(shape, float(ranks.rank), dtype=torch.float32, device=ranks.device)
    weights = x.new_ones(len(x), 1)
    probes = {}
    with session.dispatcher(replace(case, experts=ranks.num_ranks)) as dispatcher:
        for targets in probe_targets(nodes):
            ids = torch.full_like(weights, targets[ranks.rank], dtype=torch.int64)
            ranks.synchronize()
            plan = dispatcher.dispatch(x, ids, weights).plan
            dispatcher.stats()
            own = []
            for _ in range(samples):
                rows = redispatch(x, plan)()
                own.append(dispatcher.stats()["dispatch"]["transfer_us"])
            dispatcher.check()
            [source] = [rank for rank, target in targets.items() if target == ranks.rank]
            if rows.shape != x.shape or (rows != source).any():
                raise WrongResult(f"the probe from rank {source} gave the wrong rows")
            times = ranks.gather(own)
            for source, target in targets.items():
                # Our kernels pull, so the reader alone feels a link. A message holds up both ends,
                # each of which also has another link in this round.
                is_pulled = dispatcher.transport == "peer"
                both = times[target] if is_pulled else list(map(min, times[source], times[target]))
                probes[source, target] = Probe(source, target, both)
        ranks.synchronize()
    return list(probes.values())


def judge_times(
    cluster: Cluster, traffic: dict[str, list[Traffic]], timed: Figures
) -> tuple[Figures, str | None]:
    """`expect`'s verdict on each operation, from each rank's bytes; and what limits or bars it."""
    if cluster.gpu_name is None:
        return {}, "No verdict: floors are known for GPUs only."
    gpu, note = identify_gpu(cluster.gpu_name), None
    if shares := max(Counter(cluster.devices).values()) > 1:
        note = "Ranks share a GPU, so the links' floors do not apply"
        if cluster.transport != "peer":
            return {}, f"{note}. No verdict: NCCL joins them through loopback sockets."
        note += ", and what would cross a link counts as traffic in memory."
    if gpu is None:
        return {}, f"{note or ''} No verdict: the rates of {cluster.gpu_name} are unknown.".strip()
    if len(cluster.nodes) > 1 and not cluster.nic_gbps:
        return {}, (
            "No verdict: the network's rate is unknown. Pass it, with these times, to "
            "ep-layers expect --nic-gbps."
        )
    hardware = Hardware(gpu, len(cluster.nodes), len(cluster.nodes[0]), cluster.nic_gbps)
    verdicts = {}
    for operation, of_rank in traffic.items():
        busiest = Traffic(*map(max, zip(*map(astuple, of_rank), strict=True)))
        if shares:
            totals: dict[object, float] = dict.fromkeys(cluster.devices, 0)
            for device, own in zip(cluster.devices, of_rank, strict=True):
                totals[device] += own.memory + own.nvlink
            busiest = Traffic(memory=max(totals.values()))
        verdict = vars(judge(hardware, busiest, timed[f"{operation}_us"]))
        keys = "floor_us", "bottleneck", "efficiency", "text"
        verdicts[operation] = {key: verdict[key] for key in keys}
    return verdicts, note
