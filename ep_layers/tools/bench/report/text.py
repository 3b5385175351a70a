"""The text of a report. `_SECTIONS` says what is printed of a case, whichever suite measured it."""

import argparse
import json
import string
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from ep_layers.tools.bench.cases import describe_case
from ep_layers.tools.bench.report.plot import save_plot
from ep_layers.tools.bench.report.results import (
    MIN_SAMPLES,
    OPERATIONS,
    OURS,
    SWEEP_TOLERANCE,
    Figures,
    measured,
    select,
    why_missing,
)
from ep_layers.tools.terminal import table

_MAX_RANKS, _MAX_KERNELS = 16, 12
_UNITS = {"ms": 1e3, "MB": 1e6, "MiB": 1 << 20, "GiB": 1 << 30}
_LEGENDS = {
    "normal": "Times are in us for all ranks, on a saved plan. Pairs are dispatch, combine.",
    "low_latency": "Times are in us for all ranks. They are dispatch, weighted combine, both.",
    "layer": "A step is forward and backward. Its time is the median of the rounds.",
    "overlap": "Times are in us for all ranks.",
}
_LABELS = {
    "unfused": "fused=False",
    "dispatched": "dispatched rows",
    "recompute": "recompute_dispatch=True",
    "even_routes": "given routes, even",
    "skewed_routes": "given routes, half to one expert",
    "normal": "normal mode",
}

_Rows = Iterable[tuple[str, Figures]]  # each with its label


class _Table(NamedTuple):
    """A column is a template over a row's figures. It is left out where no row has them."""

    heading: str
    rows: str | Callable[[Figures], _Rows]  # a path for `select`, or a function of the result
    columns: dict[str, str]


class _Lines(NamedTuple):
    """One line for each row that has the template's figures."""

    rows: str | Callable[[Figures], _Rows]
    template: str


class _Formatter(string.Formatter):
    """As `str.format`. A unit may follow the format, and a list gives its range."""

    def format_field(self, value: float | str | list[float] | None, spec: str) -> str:
        if value is None:
            raise KeyError
        if isinstance(value, list):
            ends = (self.format_field(end(value), spec) for end in (min, max))
            return "-".join(dict.fromkeys(ends))
        digits, _, unit = spec.partition(" ")
        return format(float(value) / _UNITS[unit] if unit else value, digits)


def _fill(template: str, figures: Figures, label: str = "") -> str:
    """Empty if a figure is missing or null."""
    with suppress(KeyError):
        return _Formatter().vformat(template, (), {"label": _LABELS.get(label, label)} | figures)
    return ""


def _each(field: str, operations: Iterable[str] = OPERATIONS) -> str:
    """A template of that field for each operation, whose name replaces the `*`."""
    return ", ".join("{" + field.replace("*", name) + "}" for name in operations)


def _sent_rows(result: Figures) -> _Rows:
    """They are listed for the first case, and wherever there are several nodes."""
    is_listed = result["is_first"] or any(_across_nodes(result))
    return select(result, f"{OURS}|collective") if is_listed else ()


def _across_nodes(result: Figures) -> _Rows:
    return (row for row in select(result, "diagnosis") if len(row[1]["nodes"]) > 1)


def _rank_rows(result: Figures) -> _Rows:
    """They are listed for the first case, and wherever there is a cause."""
    diagnosis = measured(result, "diagnosis")
    if not diagnosis or not (result["is_first"] or diagnosis["causes"]):
        return
    blamed = {rank for cause in diagnosis["causes"] for rank in cause["ranks"]}
    ranks = [
        {"rows": own["rows"]} | {f"{op}_{k}": us for op in OPERATIONS for k, us in own[op].items()}
        for own in diagnosis["per_rank"]
    ]
    lists_all = len(ranks) <= _MAX_RANKS
    for number, node in enumerate(diagnosis["nodes"]):
        ranges = {key: [ranks[rank][key] for rank in node["ranks"]] for key in ranks[0]}
        yield f"node {number} on {node['host']}", {} if lists_all else ranges
        yield from ((f"  rank {r}", ranks[r]) for r in node["ranks"] if lists_all or r in blamed)


def _link_rows(result: Figures) -> _Rows:
    """The slowest link of each kind. It is listed wherever the ranks are."""
    nodes = [set(node["ranks"]) for _, node in select(result, "diagnosis.nodes")]
    kinds: dict[str, list[Figures]] = {}
    for _, link in select(result, "diagnosis.links"):
        is_inside = any({link["source"], link["target"]} <= node for node in nodes)
        kinds.setdefault("within a node" if is_inside else "between nodes", []).append(link)
    for where, links in kinds.items() if any(_rank_rows(result)) else ():
        slowest = min(links, key=lambda link: link["gb_per_s"])
        yield where, slowest | {"median": median(link["gb_per_s"] for link in links)}


def _without_cause(result: Figures) -> _Rows:
    for _, diagnosis in select(result, "diagnosis"):
        if diagnosis["steps"] < MIN_SAMPLES:
            yield f"Ranks and links were not judged: that takes {MIN_SAMPLES} calls.", {}
        elif not diagnosis["causes"]:
            yield "No slow rank, slow link or skewed routing was found.", {}


def _kernel_rows(result: Figures) -> _Rows:
    def total(name: str, kernels: list[Figures]) -> tuple[str, Figures]:
        return name, {key: sum(kernel[key] for kernel in kernels) for key in ("calls", "us")}

    for step, kernels in measured(result, "profile").items():
        yield total(step, kernels)
        for kernel in kernels[:_MAX_KERNELS]:
            yield f"  {kernel['name'].removeprefix('void '):.84}", kernel
        if rest := kernels[_MAX_KERNELS:]:
            yield total(f"  {len(rest)} others", rest)


_TRIPLE = (*OPERATIONS, "pair")
_IMPLEMENTATIONS = f"{OURS}|normal|buffer|deep_ep|collective"
_SECTIONS: list[_Table | _Lines] = [
    _Table(
        "Transfers",
        _IMPLEMENTATIONS,
        {
            "transport": "{transport}",
            "time": _each("*_us:.1f"),
            "both": "{pair_us:.1f}",
            "start + hook": _each("hooked_*_us:.1f", _TRIPLE),
            "/ memcpy": _each("*_over_copy:.2f"),
            "GB/s/SM": _each("*_gb_per_s_per_sm:.1f"),
            "with planning": "{planned_dispatch_us:.0f} ({planning_overhead:+.0%})",
            "/ ours": _each("*_over_ours:.2f"),
            "both / ours": "{pair_over_ours:.2f}",
            "window MiB": "{window_bytes:.0f MiB}",
            "peak MiB": "{peak_bytes:.0f MiB}",
        },
    ),
    _Lines(
        "buffer|deep_ep",
        f"{{label}} without permute and unpermute: {_each('*_alone_us:.0f')}; "
        "its dispatch with planning: {planned_dispatch_alone_us:.0f}",
    ),
    _Lines(
        f"{OURS}|saved_plan",
        "Normal-mode dispatch on a saved plan: {dispatch_us:.0f} us, "
        "as FP8 {fp8_dispatch_us:.0f} us ({fp8_over_plain:.2f})",
    ),
    _Table(
        "What the mean rank sent",
        _sent_rows,
        {
            "network MB": _each("*_network_bytes:.3f MB"),
            "NVLink MB": _each("*_nvlink_bytes:.3f MB"),
            "network rows per token": _each("*_network_rows_per_token:.3f"),
            "fixed cost, us": "{planning_us:.0f}, {combine_fixed_us:.0f}",
        },
    ),
    _Lines(_across_nodes, "A token goes to {remote_nodes_per_token:.3f} other nodes."),
    _Table(
        "Each rank's time in us, over {diagnosis[steps]} single calls",
        _rank_rows,
        {"rows": "{rows:.0f}"}
        | {part: _each(f"*_{part}_us:.0f") for part in ("wait", "transfer", "host")},
    ),
    _Lines(
        _link_rows,
        "Probes {label}: median {median:.3g} GB/s, "
        "least {gb_per_s:.3g} from rank {source} to {target}",
    ),
    _Lines("diagnosis.causes", "Cause: {text}"),
    _Lines(_without_cause, "{label}"),
    _Lines("diagnosis", "{note}"),
    _Lines("diagnosis.verdicts.*", "Verdict on {label}, {text}"),
    _Lines(
        "pipeline.*",
        "The network hides {hidden_fraction:.0%} of {label}'s intranode step, "
        "which takes {inner_us:.0f} us in {chunks:.0f} chunk(s).",
    ),
    _Table("Time in us by SM count", "sweep.rows", {"": "{sms} SMs", "time": _each("*_us:.1f")}),
    _Lines(
        "sweep",
        "Set num_sms={best_sms} (in Megatron, --moe-ep-layers-num-sms {best_sms}): "
        f"the fewest SMs within {SWEEP_TOLERANCE:.0%} of the best time.",
    ),
    _Table(
        "A layer's training step on these routes",
        "lending.rows",
        {
            "": "I={width}, redundant_experts={redundant_experts}",
            "ms": "{step_us:.2f ms}",
            "/ without": "{over_without:.2f}",
            "busiest rank / mean": "{busiest_rank_load:.2f}",
            "most kept MiB": "{kept_bytes:.0f MiB}",
            "slots MiB": "{slot_bytes:.1f MiB}",
            "all ranks lend, MB": "{lent_bytes:.1f MB}",
        },
    ),
    _Table(
        "A training step",
        lambda result: [*select(result, "training.*"), *select(result, "megatron")],
        {
            "dispatcher": "{dispatcher}",
            "ms": "{step_us:.2f ms}",
            "range": "{rounds_us:.2f ms}",
            "/ bmm": "{over_bmm:.2f}",
            "kept GiB": "{kept_bytes:.3f GiB}",
            "host ms": "{host_us:.2f ms}",
            "/ ours": "{over_ours:.2f}",
        },
    ),
    *(
        _Table(
            f"Decoding with mode={mode!r}",
            f"decoding_{mode}.steps",
            {
                "": "T={tokens}",
                "us": "{step_us:.1f}",
                "experts hit": "{experts_hit:.1f}",
                "reading them, us": "{read_us:.1f}",
                "/ reading": "{over_read:.2f}",
            },
        )
        for mode in ("low_latency", "normal")
    ),
    _Table("The profile of a step", _kernel_rows, {"calls": "{calls:.3g}", "us": "{us:.1f}"}),
    _Table(
        "The experts beside a transfer",
        "overlap.rows",
        {
            "": "{transfer}, {pass}",
            "SMs": "{sms} + {expert_sms}",
            "compute on all SMs": "{all_sms_us:.0f}",
            **{part: f"{{{part}_us:.0f}}" for part in ("compute", "communication", "both")},
            "hidden": "{hidden_fraction:.0%}",
            "both / all SMs": "{over_all_sms:.2f}",
            "without expert_sms": "{unlimited_over_all_sms:.2f}",
            "host-bound": "{host_bound}",
        },
    ),
    _Table(
        "A late peer, and work before the hook",
        "late_peer.*",
        {part: f"{{{part}_us:.0f}}" for part in ("late", "compute", "both")}
        | {"both / the longer": "{over_longer:.2f}"},
    ),
    _Table(
        "Host time of dispatch + combine. Pairs are under no_grad, and recording gradients",
        "host",
        {how: f"{{{how}_no_grad_us:.1f}}, {{{how}_us:.1f}}" for how in ("blocking", "hooked")}
        | {"one small addition": "{small_operation_us:.1f}"},
    ),
    _Table(
        "A training step in chunks",
        "chunks.rows",
        {
            "": "{chunks} chunk(s)",
            "step": "{step_us:.0f}",
            "forward peak MiB": "{forward_peak_bytes:.1f MiB}",
            "step peak MiB": "{step_peak_bytes:.1f MiB}",
            "added peak MiB": "{added_peak_bytes:.1f MiB}",
            "a chunk's rows MiB": "{chunk_rows_bytes:.1f MiB}",
        },
    ),
]


def _section_lines(section: _Table | _Lines, result: Figures) -> Iterable[str]:
    source = section.rows
    rows = list(select(result, source) if isinstance(source, str) else source(result))
    if isinstance(section, _Lines):
        return filter(None, (_fill(section.template, row, label) for label, row in rows))
    columns = [
        [heading, *cells]
        for heading, template in ({"": "{label}"} | section.columns).items()
        if any(cells := [_fill(template, row, label) for label, row in rows])
    ]
    cells_by_row = list(zip(*columns, strict=True))
    return ["", _fill(section.heading, result), *table(cells_by_row)] if rows else []


def report_lines(report: Figures) -> Iterator[str]:
    yield f"{report['hardware']}, PyTorch {report['torch']}"
    yield _LEGENDS[report["benchmark"]]
    for setting in "Quantization: {quantization}", "CUDA_DEVICE_MAX_CONNECTIONS={max_connections}":
        yield from filter(None, [_fill(setting, report)])
    for number, result in enumerate(report["results"]):
        notes = (
            _fill(note, result)
            for note in (": memcpy time {copy_us:.0f} us", ", at most {max_tokens} tokens")
        )
        yield f"\n== {describe_case(result['case'])}{''.join(notes)}"
        parts = {key: part for key, part in result.items() if isinstance(part, dict)}
        if list(parts) == ["case"]:
            yield "not measured"
        for section in _SECTIONS:
            yield from _section_lines(section, result | {"is_first": number == 0})
        yield from (f"{name} {why}" for name, part in parts.items() if (why := why_missing(part)))
    for entry in report.get("growth", []):
        keys = (key for key in entry if key not in ("case", "to_tokens"))
        factors = ", ".join(f"{key.replace('_', ' ')} {entry[key]:.2f}x" for key in keys)
        yield f"\nFrom {describe_case(entry['case'])} to T={entry['to_tokens']}: {factors}"
    if not report["ok"]:
        yield "\nThis run failed or was stopped; the figures above passed their checks."


def progress_line(result: Figures, name: str) -> str:
    figures = result[name]
    times = (_fill(f"{key} {{{key}_us:.1f}} us", figures) for key in (*_TRIPLE, "step"))
    outcome = why_missing(figures) or ", ".join(filter(None, times)) or "done"
    return f"{describe_case(result['case'])}, {name}: {outcome}"


def present(report: Figures, args: argparse.Namespace) -> None:
    """Print the report as the flags ask, and draw it if they do."""
    lines = [json.dumps(report, indent=2)] if args.json else report_lines(report)
    print(*lines, sep="\n", flush=True)
    if args.plot:
        save_plot(report, args.plot)
