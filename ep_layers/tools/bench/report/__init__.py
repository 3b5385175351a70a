"""A benchmark's report: its JSON, the ratios in it, and its text."""

import json
import os
from pathlib import Path

from ep_layers.tools.bench.report import diagnosis, layer, low_latency, normal, overlap
from ep_layers.tools.bench.report.common import Page, Report, Result, problem
from ep_layers.tools.bench.report.plot import plot

VERSION = 1

_BENCHMARKS = {"normal": normal, "low_latency": low_latency, "layer": layer, "overlap": overlap}


def new_report(benchmark: str, hardware: str, num_ranks: int, results: list[Result]) -> Report:
    import torch

    report = {
        "version": VERSION,
        "benchmark": benchmark,
        "hardware": hardware,
        "num_ranks": num_ranks,
        "torch": str(torch.__version__),
        "ok": False,
        "results": results,
    }
    add_ratios(report)
    return report


def add_ratios(report: Report) -> None:
    """Fill in all that follows from the measurements so far."""
    _BENCHMARKS[report["benchmark"]].add_ratios(report)


def save(report: Report, path: Path) -> None:
    """Replace the file in one step, so that a crash leaves its last whole version."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(report, indent=2) + "\n")
    partial.replace(path)


def progress_line(report: Report, name: str, result: Result) -> str:
    benchmark = _BENCHMARKS[report["benchmark"]]
    outcome = problem(result[name])
    if name in diagnosis.STEPS and report["benchmark"] in ("normal", "low_latency"):
        outcome = outcome or diagnosis.summarize(name, result[name])
    outcome = outcome or benchmark.summarize(name, result)
    return f"{benchmark.describe_case(result)}, {name}: {outcome}"


def present(report: Report, as_json: bool, plot_file: Path | None) -> None:
    print_report(report, as_json)
    if plot_file:
        plot(report, plot_file)


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2), flush=True)
        return
    page = Page()
    page.line(f"{report['hardware']}, PyTorch {report['torch']}")
    _BENCHMARKS[report["benchmark"]].print_results(page, report)
    if not report["ok"]:
        page.line("\nThis run failed or was stopped; the figures above passed their checks.")
