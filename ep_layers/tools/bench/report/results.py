"""The JSON report: how to read it, and the ratios that follow from its times."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ep_layers.tools.bench.cases import TransferCase

VERSION = 1
OURS = "ep_layers"
OPERATIONS = ("dispatch", "combine")
MIN_SAMPLES = 8  # calls that it takes to blame a rank or a link
SWEEP_TOLERANCE = 0.05

Figures = dict[str, Any]  # any object of the JSON: the report, a case's result, or a part of one

_BASELINES = "normal|buffer|deep_ep|collective"
_TIMES = [f"{how}{name}" for how in ("", "hooked_") for name in (*OPERATIONS, "pair")]
# Where in a result, the ratio's key, its numerator and its denominator.
_RATIOS = [
    (f"{OURS}|saved_plan", "fp8_over_plain", "fp8_dispatch_us", "dispatch_us"),
    ("megatron", "over_ours", "step_us", "our_step_us"),
    ("decoding_low_latency|decoding_normal.steps", "over_read", "step_us", "read_us"),
    ("overlap.rows", "over_all_sms", "both_us", "all_sms_us"),
    ("overlap.rows", "unlimited_over_all_sms", "unlimited_us", "all_sms_us"),
]


def why_missing(figures: Figures) -> str | None:
    if "error" in figures:
        return f"FAILED: {figures['error']}"
    return f"skipped: {figures['skipped']}" if "skipped" in figures else None


def measured(result: Figures, name: str) -> Figures:
    """The figures under that name; empty if the measurement failed or has not run."""
    figures = result.get(name, {})
    return {} if why_missing(figures) else figures


def select(figures: Figures, path: str) -> Iterator[tuple[str, Figures]]:
    """The measured objects at a path such as "a|b.*.rows", each with its key.

    `|` separates alternatives, `*` is every key, and a list stands for its items.
    """
    keys, _, rest = path.partition(".")
    for key in figures if keys == "*" else keys.split("|"):
        value = figures.get(key)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and not why_missing(each):
                yield from select(each, rest) if rest else [(key, each)]


def add_ratios(report: Figures) -> None:
    """Fill in all that follows from the measurements so far."""
    for result in report["results"]:
        for path, key, numerator, denominator in _RATIOS:
            for _, figures in select(result, path):
                if numerator in figures:
                    figures[key] = figures[numerator] / figures[denominator]
        _add_transfer_ratios(result)
        _add_layer_ratios(result)
    if report["benchmark"] == "normal":
        report["growth"] = list(_growth(report["results"]))


def _add_transfer_ratios(result: Figures) -> None:
    ours = measured(result, OURS)
    for name, figures in select(result, f"{OURS}|{_BASELINES}"):
        for key in (key for key in _TIMES if f"{key}_us" in figures):
            us = figures[f"{key}_us"]
            if "copy_us" in result:
                figures[f"{key}_over_copy"] = us / result["copy_us"]
            if name != OURS and ours:
                figures[f"{key}_over_ours"] = us / ours[f"{key}_us"]
            elif "moved_bytes" in result and figures["transport"] == "peer":
                figures[f"{key}_gb_per_s_per_sm"] = result["moved_bytes"] / us / 1e3 / ours["sms"]
        if planned_us := figures.get("planned_dispatch_us"):
            figures["planning_overhead"] = planned_us / figures["dispatch_us"] - 1


def _add_layer_ratios(result: Figures) -> None:
    for _, row in select(result, "training.*"):
        row["over_bmm"] = row["step_us"] / result["training"]["bmm"]["step_us"]
    for _, row in select(result, "overlap.rows"):
        apart = row["compute_us"], row["communication_us"]
        row["hidden_fraction"] = (sum(apart) - row["both_us"]) / min(apart)
    for _, row in select(result, "late_peer.*"):
        row["over_longer"] = row["both_us"] / max(row["compute_us"], row["late_us"])
    for _, row in select(result, "chunks.rows"):
        unchunked = result["chunks"]["rows"][0]
        peaks = [key for key in ("forward_peak_bytes", "step_peak_bytes") if row[key]]
        row["added_peak_bytes"] = max((row[key] - unchunked[key] for key in peaks), default=None)


def _growth(results: list[Figures]) -> Iterator[Figures]:
    """Our figures at the most tokens over those at the fewest, where nothing else differs."""
    series: dict[TransferCase, list[Figures]] = {}
    for result in results:
        if measured(result, OURS):
            series.setdefault(replace(TransferCase(**result["case"]), tokens=0), []).append(result)
    for members in (members for members in series.values() if len(members) > 1):
        members.sort(key=lambda result: result["case"]["tokens"])
        small, large = members[0][OURS], members[-1][OURS]
        entry = {"case": members[0]["case"], "to_tokens": members[-1]["case"]["tokens"]}
        for operation in (*OPERATIONS, "planned_dispatch"):
            entry[operation] = large[f"{operation}_us"] / small[f"{operation}_us"]
        if small["peak_bytes"]:
            before, after = (f["peak_bytes"] + f["window_bytes"] for f in (small, large))
            entry["memory"] = after / before
        yield entry
