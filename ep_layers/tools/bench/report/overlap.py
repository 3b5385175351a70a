"""The ratios and the text of an overlap report."""

from ep_layers.tools.bench.cases import LayerCase
from ep_layers.tools.bench.report.common import (
    MIB,
    Figures,
    Page,
    Report,
    Result,
    measured,
    problem,
)


def add_ratios(report: Report) -> None:
    for result in report["results"]:
        for row in measured(result, "overlap").get("rows", []):
            apart = row["compute_us"], row["communication_us"]
            row["hidden_fraction"] = (sum(apart) - row["both_us"]) / min(apart)
            row["over_all_sms"] = row["both_us"] / row["all_sms_us"]
        for row in measured(result, "late_peer").values():
            row["over_longer"] = row["both_us"] / max(row["compute_us"], row["late_us"])
        rows = measured(result, "chunks").get("rows", [])
        for row in rows:
            peaks = [key for key in ("forward_peak_bytes", "step_peak_bytes") if row[key]]
            row["added_peak_bytes"] = max((row[key] - rows[0][key] for key in peaks), default=None)


def describe_case(result: Result) -> str:
    return str(LayerCase(**result["case"]))


def summarize(name: str, result: Result) -> str:
    figures = result[name]
    if name == "overlap":
        hidden = [row["hidden_fraction"] for row in figures["rows"]]
        return f"{min(hidden):.0%} to {max(hidden):.0%} hidden"
    if name == "late_peer":
        return ", ".join(f"{mode} {row['both_us']:.0f} us" for mode, row in figures.items())
    if name == "host":
        return f"dispatch and combine {figures['blocking_us']:.0f} us"
    return ", ".join(f"{row['step_us']:.0f} us in {row['chunks']}" for row in figures["rows"])


def print_results(page: Page, report: Report) -> None:
    connections = report.get("max_connections") or "unset"
    page.line(f"Times are in us for all ranks. CUDA_DEVICE_MAX_CONNECTIONS is {connections}.")
    for result in report["results"]:
        page.table(describe_case(result), [])
        for name, heading, rows in (
            ("overlap", "The experts beside a transfer", _overlap_rows),
            ("late_peer", "A late peer, and work before the hook", _late_rows),
            ("host", "The host's time", _host_rows),
            ("chunks", "A training step in chunks", _chunk_rows),
        ):
            if figures := measured(result, name):
                page.table(heading, rows(figures))
            elif name in result:
                page.table(f"{heading}: {problem(result[name])}", [])


def _overlap_rows(figures: Figures) -> list[dict[str, str]]:
    return [
        {
            "": f"{row['transfer']}, {row['pass']}",
            "SMs": f"{row['sms']} + {row['expert_sms']}" if row["sms"] else "",
            "compute on all SMs": f"{row['all_sms_us']:.0f}",
            **{key: f"{row[f'{key}_us']:.0f}" for key in ("compute", "communication", "both")},
            "hidden": f"{row['hidden_fraction']:.0%}",
            "both / all SMs": f"{row['over_all_sms']:.2f}",
            **({"timed": "with the host"} if row["host_bound"] else {}),
        }
        for row in figures["rows"]
    ]


def _late_rows(figures: Figures) -> list[dict[str, str]]:
    return [
        {
            "": mode,
            **{key: f"{row[f'{key}_us']:.0f}" for key in ("late", "compute", "both")},
            "both / the longer": f"{row['over_longer']:.2f}",
        }
        for mode, row in figures.items()
    ]


def _host_rows(figures: Figures) -> list[dict[str, str]]:
    rows = [
        {
            "": f"dispatch + combine, {name}",
            "no_grad": f"{figures[f'{name}_no_grad_us']:.1f}",
            "recording gradients": f"{figures[f'{name}_us']:.1f}",
        }
        for name in ("blocking", "hooked")
    ]
    return [*rows, {"": "one small addition", "no_grad": f"{figures['small_operation_us']:.1f}"}]


def _chunk_rows(figures: Figures) -> list[dict[str, str]]:
    sizes = {
        "forward peak MiB": "forward_peak_bytes",
        "step peak MiB": "step_peak_bytes",
        "added peak MiB": "added_peak_bytes",
        "a chunk's rows MiB": "chunk_rows_bytes",
    }
    return [
        {
            "chunks": str(row["chunks"]),
            "step": f"{row['step_us']:.0f}",
            **{
                name: f"{row[key] / MIB:.1f}" for name, key in sizes.items() if row[key] is not None
            },
        }
        for row in figures["rows"]
    ]
