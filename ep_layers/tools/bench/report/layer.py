"""The ratios and the text of a layer's report."""

from ep_layers.tools.bench.cases import LayerCase
from ep_layers.tools.bench.report.common import (
    MIB,
    OURS,
    Figures,
    Page,
    Report,
    Result,
    measured,
    problem,
)

_LABELS = {
    "bmm": "bmm",
    OURS: OURS,
    "unfused": "fused=False",
    "recompute": "recompute_dispatch=True",
    "even_routes": "given routes, even",
    "skewed_routes": "given routes, half to one expert",
}
_DECODING = {"decoding_low_latency": "low-latency", "decoding_normal": "normal"}
_STEPS = ("training", *_DECODING, "megatron", "profile")
_MAX_KERNELS_SHOWN = 12
_MAX_NAME_LENGTH = 84


def add_ratios(report: Report) -> None:
    for result in report["results"]:
        training = measured(result, "training")
        for figures in training.values():
            figures["over_bmm"] = figures["step_us"] / training["bmm"]["step_us"]
        if rival := measured(result, "megatron"):
            rival["over_ours"] = rival["step_us"] / rival["our_step_us"]
        for name in _DECODING:
            for step in measured(result, name).get("steps", []):
                step["over_read"] = step["step_us"] / step["read_us"]


def describe_case(result: Result) -> str:
    return str(LayerCase(**result["case"]))


def summarize(name: str, result: Result) -> str:
    figures = result[name]
    if name == "training":
        return ", ".join(f"{key} {_ms(each['step_us'])} ms" for key, each in figures.items())
    if name == "megatron":
        return f"{_ms(figures['step_us'])} ms, beside our {_ms(figures['our_step_us'])} ms"
    if name == "profile":
        return ", ".join(f"{key} {len(kernels)} kernels" for key, kernels in figures.items())
    return ", ".join(f"T={step['tokens']} {step['step_us']:.0f} us" for step in figures["steps"])


def print_results(page: Page, report: Report) -> None:
    page.line("A step is forward and backward. Its time is the median of the rounds.")
    for result in report["results"]:
        if "training" not in result:
            page.line(f"\n{describe_case(result)}: not measured")
            continue
        rows = [_row(_LABELS[name], f) for name, f in measured(result, "training").items()]
        if rival := measured(result, "megatron"):
            rows.append(_row(f"megatron ({rival['dispatcher']})", rival))
        page.table(describe_case(result), rows)
        if rows := _decoding_rows(result):
            page.table(" Decoding, us", rows)
        for name, kernels in measured(result, "profile").items():
            total = sum(kernel["us"] for kernel in kernels)
            page.table(f" Profile of {name}: {total:.0f} us a step", _kernel_rows(kernels))
        for name in _STEPS:
            if text := problem(result.get(name, {})):
                page.line(f" {name} {text}")


def _ms(us: float) -> str:
    return f"{us / 1e3:.2f}"


def _row(label: str, figures: Figures) -> dict[str, str]:
    rounds = figures["rounds_us"]
    row = {
        "": label,
        "ms": _ms(figures["step_us"]),
        "range": f"{_ms(min(rounds))} to {_ms(max(rounds))}",
    }
    if "over_bmm" in figures:
        row["/ bmm"] = f"{figures['over_bmm']:.2f}"
    if figures.get("kept_bytes") is not None:
        row["kept GiB"] = f"{figures['kept_bytes'] / 1024 / MIB:.3f}"
    if "host_us" in figures:
        row["host ms"] = _ms(figures["host_us"])
    if "over_ours" in figures:
        row["/ ours"] = f"{figures['over_ours']:.2f}"
    return row


def _decoding_rows(result: Result) -> list[dict[str, str]]:
    rows: dict[int, dict[str, str]] = {}
    for name, label in _DECODING.items():
        for step in measured(result, name).get("steps", []):
            first_cells = {
                "T": str(step["tokens"]),
                "experts hit": f"{step['experts_hit']:.1f}",
                "reading them": f"{step['read_us']:.1f}",
            }
            row = rows.setdefault(step["tokens"], first_cells)
            row[f"{label} (/ reading)"] = f"{step['step_us']:.1f} ({step['over_read']:.2f})"
    return list(rows.values())


def _kernel_rows(kernels: list[Figures]) -> list[dict[str, str]]:
    shown, rest = kernels[:_MAX_KERNELS_SHOWN], kernels[_MAX_KERNELS_SHOWN:]
    if rest:
        totals = {key: sum(kernel[key] for kernel in rest) for key in ("calls", "us")}
        shown.append({"name": f"{len(rest)} others", **totals})
    return [
        {
            "": kernel["name"].removeprefix("void ")[:_MAX_NAME_LENGTH],
            "calls": f"{kernel['calls']:.3g}",
            "us": f"{kernel['us']:.1f}",
        }
        for kernel in shown
    ]
