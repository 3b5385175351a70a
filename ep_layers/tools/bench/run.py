"""What each rank of a benchmark does: every case on our Dispatcher, then on each rival."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, replace

import torch

from ep_layers.errors import InvalidInput
from ep_layers.tools.bench import report
from ep_layers.tools.bench.cases import Case
from ep_layers.tools.bench.normal import measure_dispatcher
from ep_layers.tools.bench.report import OURS, Figures, Result
from ep_layers.tools.bench.rival_deep_ep import measure_deep_ep
from ep_layers.tools.bench.team import StepFailed, Team
from ep_layers.tools.bench.timing import Timer
from ep_layers.tools.bench.workload import Workload

_SHARED_GPU_SMS = 16

Measure = Callable[[Workload, Result], Figures]


def run_rank(args: argparse.Namespace, cases: list[Case], on_gpu: bool) -> int:
    """Returns the exit status: 1 if anything failed."""
    if args.no_report:  # libraries' chatter must not mix with the starting process's report
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    team = Team(on_gpu, args.timeout)
    benchmark = _Benchmark(args, team, _fit_sms(cases, team))
    try:
        benchmark.run()
    finally:
        if team.rank == 0 and not args.no_report:
            report.print_report(benchmark.report, as_json=args.json)
    team.gather()  # the launcher stops every rank when one fails, so none leaves before the report
    team.close()
    return 0 if benchmark.report["ok"] else 1


def _fit_sms(cases: list[Case], team: Team) -> list[Case]:
    """Kernels that wait for each other on one GPU must all fit on it."""
    if not team.uses_mps:
        return cases
    num_mates = max(team.gather(len(team.device_mates)))
    limit = team.num_device_sms // num_mates
    if (most := max(case.sms or 0 for case in cases)) > limit:
        raise InvalidInput(
            f"{num_mates} ranks of {most} SMs do not fit a GPU of {team.num_device_sms}; "
            f"pass --sms {limit} or less"
        )
    default = min(_SHARED_GPU_SMS, limit)
    return [replace(case, sms=case.sms or default) for case in cases]


class _Benchmark:
    def __init__(self, args: argparse.Namespace, team: Team, cases: list[Case]) -> None:
        self.args = args
        self.team = team
        self.timer = Timer(team, args.iterations, args.repeats)
        self.results: dict[Case, Result] = {case: {"case": asdict(case)} for case in cases}
        self.report = report.new_report(team.hardware, team.num_ranks, list(self.results.values()))

    def run(self) -> None:
        # Rivals come last, since a fault in their kernels can take the process with it.
        ok = self._measure_all(OURS, self._ours, list(self.results))
        measured = [
            case for case, result in self.results.items() if "dispatch_us" in result.get(OURS, {})
        ]
        if self.args.against:
            ok &= self._measure_all("deep_ep", self._deep_ep, measured)
        if not self.args.no_collective:
            cases = [c for c in measured if self.results[c][OURS]["transport"] != "collective"]
            cases = cases[:1] if self.args.suite else cases
            ok &= self._measure_all("collective", self._collective, cases)
        self.report["ok"] = ok
        self._save()

    def _ours(self, work: Workload, result: Result) -> Figures:
        case = work.case
        result["ranks_per_token"] = work.ranks_per_token
        result["busiest_rank_load"] = work.busiest_rank_load
        result["moved_bytes"] = round(case.tokens * work.ranks_per_token * work.row_bytes)
        result["copy_us"] = self.timer.copy_time_us(case.tokens * (1 + case.top_k) * work.row_bytes)
        self._release_memory()
        return measure_dispatcher(work, self.timer, self.args.transport, self.args.timeout)

    def _collective(self, work: Workload, result: Result) -> Figures:
        return measure_dispatcher(work, self.timer, "collective", self.args.timeout)

    def _deep_ep(self, work: Workload, result: Result) -> Figures:
        return measure_deep_ep(work, self.timer, result[OURS]["sms"] or work.case.sms)

    def _measure_all(self, name: str, measure: Measure, cases: list[Case]) -> bool:
        """Goes on after a wrong result, but not after an error. True if there was neither."""
        ok = True
        for case in cases:
            result = self.results[case]
            can_go_on = True
            try:
                result[name] = self._measure(measure, case)
            except StepFailed as failure:
                result[name] = {"error": str(failure)}
                ok, can_go_on = False, failure.in_step
            report.add_ratios(self.report)
            self._save()
            if self.team.rank == 0:
                print(report.progress_line(name, result), file=sys.stderr, flush=True)
            if not can_go_on:
                break
        return ok

    def _measure(self, measure: Measure, case: Case) -> Figures:
        def step() -> Figures:
            self._release_memory()
            return measure(Workload(case, self.team), self.results[case])

        return self.team.attempt(step)

    def _release_memory(self) -> None:
        """Ranks that share a GPU cannot use what another's allocator has cached."""
        self.team.synchronize()
        if self.team.on_gpu:
            torch.cuda.empty_cache()
        self.team.synchronize()

    def _save(self) -> None:
        if self.team.rank == 0 and self.args.output:
            report.save(self.report, self.args.output)
