"""A benchmark's report: its JSON, the ratios in it, and its text."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ep_layers.tools.bench.cases import Case

VERSION = 1
OURS = "ep_layers"

Figures = dict[str, Any]  # of one implementation on one case
Result = dict[str, Any]  # of one case
Report = dict[str, Any]

_IMPLEMENTATIONS = (OURS, "deep_ep", "collective")
_OPERATIONS = ("dispatch", "combine")
_MIB = 1 << 20


def new_report(hardware: str, num_ranks: int, results: list[Result]) -> Report:
    import torch

    return {
        "version": VERSION,
        "benchmark": "normal",
        "hardware": hardware,
        "ranks": num_ranks,
        "torch": str(torch.__version__),
        "ok": False,
        "results": results,
        "growth": [],
    }


def add_ratios(report: Report) -> None:
    """Fill in all that follows from the measurements so far."""
    for result in report["results"]:
        for name, figures in _measured(result).items():
            for operation in _OPERATIONS:
                us = figures[f"{operation}_us"]
                figures[f"{operation}_over_copy"] = us / result["copy_us"]
                if name != OURS:
                    figures[f"{operation}_over_ours"] = us / result[OURS][f"{operation}_us"]
                elif figures["sms"]:
                    rate = result["moved_bytes"] / us / 1e3 / figures["sms"]
                    figures[f"{operation}_gb_per_s_per_sm"] = rate
            if "planned_dispatch_us" in figures:
                ratio = figures["planned_dispatch_us"] / figures["dispatch_us"]
                figures["planning_overhead"] = ratio - 1
    report["growth"] = _growth(report["results"])


def _measured(result: Result) -> dict[str, Figures]:
    return {
        name: result[name] for name in _IMPLEMENTATIONS if "dispatch_us" in result.get(name, {})
    }


def _growth(results: list[Result]) -> list[dict[str, Any]]:
    """Our figures at the most tokens over those at the fewest, where nothing else differs."""
    series: dict[Case, list[Result]] = {}
    for result in results:
        if OURS in _measured(result):
            series.setdefault(replace(Case(**result["case"]), tokens=0), []).append(result)
    entries = []
    for members in series.values():
        if len(members) < 2:
            continue
        members.sort(key=lambda result: result["case"]["tokens"])
        small, large = members[0][OURS], members[-1][OURS]
        entry = {"case": members[0]["case"], "to_tokens": members[-1]["case"]["tokens"]}
        for operation in (*_OPERATIONS, "planned_dispatch"):
            entry[operation] = large[f"{operation}_us"] / small[f"{operation}_us"]
        if small["peak_bytes"]:
            before, after = (f["peak_bytes"] + f["window_bytes"] for f in (small, large))
            entry["memory"] = after / before
        entries.append(entry)
    return entries


def save(report: Report, path: Path) -> None:
    """Replace the file in one step, so that a crash leaves its last whole version."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(report, indent=2) + "\n")
    partial.replace(path)


def progress_line(name: str, result: Result) -> str:
    figures = result[name]
    outcome = _problem(figures) or (
        f"dispatch {figures['dispatch_us']:.0f} us, combine {figures['combine_us']:.0f} us, "
        f"copy {result['copy_us']:.0f} us"
    )
    return f"{Case(**result['case'])}, {name}: {outcome}"


def _problem(figures: Figures) -> str | None:
    if "error" in figures:
        return f"FAILED: {figures['error']}"
    return f"skipped: {figures['skipped']}" if "skipped" in figures else None


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2), flush=True)
        return
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
    console.print(f"{report['hardware']}, PyTorch {report['torch']}")
    console.print("Times are in us for all ranks, on a saved plan. Pairs are dispatch, combine.")
    for result in report["results"]:
        heading = f"\n{Case(**result['case'])}"
        if OURS not in result:
            console.print(f"{heading}: not measured")
            continue
        if rows := _table_rows(result):
            console.print(f"{heading}: copy time {result['copy_us']:.0f} us", style="bold")
            columns = list(dict.fromkeys(column for row in rows for column in row))
            table = Table(*columns, box=None, header_style="dim")
            for column in table.columns[1:]:
                column.justify = "right"
            for row in rows:
                table.add_row(*(row.get(column, "") for column in columns))
            console.print(table)
        else:
            console.print(heading, style="bold")
        for name in _IMPLEMENTATIONS:
            if problem := _problem(result.get(name, {})):
                console.print(f" {name} {problem}")
    for entry in report["growth"]:
        factors = ", ".join(
            f"{key.replace('_', ' ')} {entry[key]:.2f}x"
            for key in (*_OPERATIONS, "planned_dispatch", "memory")
            if key in entry
        )
        console.print(f"\nFrom {Case(**entry['case'])} to T={entry['to_tokens']}: {factors}")
    if not report["ok"]:
        console.print("\nThis run failed or was stopped; the figures above passed their checks.")


def _table_rows(result: Result) -> list[dict[str, str]]:
    """One row for each implementation: its cells by column name."""

    def pair(figures: Figures, key: str, digits: int) -> str:
        return ", ".join(f"{figures[f'{operation}_{key}']:.{digits}f}" for operation in _OPERATIONS)

    rows = []
    for name, figures in _measured(result).items():
        label = {OURS: f"{OURS} ({figures.get('transport')})", "deep_ep": "deep_ep + permute"}
        row = {
            "": label.get(name, name),
            "time": pair(figures, "us", 0),
            "/ copy": pair(figures, "over_copy", 2),
        }
        if "dispatch_gb_per_s_per_sm" in figures:
            row["GB/s/SM"] = pair(figures, "gb_per_s_per_sm", 1)
        if "planned_dispatch_us" in figures:
            row["with planning"] = (
                f"{figures['planned_dispatch_us']:.0f} ({figures['planning_overhead']:+.0%})"
            )
        for column, key in (("window MiB", "window_bytes"), ("peak MiB", "peak_bytes")):
            if figures.get(key):
                row[column] = f"{figures[key] / _MIB:.0f}"
        if name != OURS:
            row["/ ours"] = pair(figures, "over_ours", 2)
        rows.append(row)
        if "dispatch_alone_us" in figures:
            rows.append({"": f"{name} alone", "time": pair(figures, "alone_us", 0)})
    return rows
