"""Make the tables and the plot of docs/performance.md from benchmarks/results/."""

import csv
import re
from collections import defaultdict
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PLOT = PAGE.with_suffix(".png")
BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
COLORS = {"ep_layers": "#0072b2", "DeepEP alone": "#f3d08a"}


def read(name):
    """The values of a file's `# key: value` lines by key, and its rows."""
    lines, facts = (RESULTS / f"{name}.csv").read_text("utf-8").splitlines(), defaultdict(list)
    for key, value in (line[2:].split(": ", 1) for line in lines if line.startswith("# ")):
        facts[key].append(value)
    return facts, list(csv.reader(line for line in lines if not line.startswith("# ")))


def table(name):
    facts, (heading, *rows) = read(name)
    lines = [f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows)]
    how = " and ".join([*(f"`{command}`" for command in facts["command"]), *facts["method"]])
    return "\n".join(["", *lines, "", f"Measured with {how} on {facts['hardware'][0]}.\n\n"])


def updated_page():
    return BLOCK.sub(lambda block: block[1] + table(block[2]) + block[3], PAGE.read_text("utf-8"))


def panels():
    """Each panel's title, axis labels, groups, and bars by name."""
    dispatch, combine, decoding = (
        {row[0]: row[1:] for row in read(name)[1]}
        for name in ("dispatch", "combine", "low_latency")
    )
    sms = ["4 SMs", "8 SMs", "16 SMs"]
    columns = {"ep_layers": 0, "DeepEP alone": -3, "DeepEP with permute": -2}
    normal = {
        name: [(float(dispatch[case][at]) + float(combine[case][at])) / 1e3 for case in sms]
        for name, at in columns.items()
    }
    low = {n: list(map(float, decoding[f"{n}, blocking (µs)"])) for n in ("ep_layers", "DeepEP")}
    first, second = (read(name)[0]["hardware"][0] for name in ("dispatch", "low_latency"))
    return [
        (f"Normal mode, {first}", "SMs per rank", "ms", sms, normal),
        (f"Low-latency mode, {second}", "Tokens per rank", "µs", decoding["Tokens per rank"], low),
    ]


def draw():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle("Dispatch plus combine against DeepEP V1 (lower is better)")
    for axes, (title, x, y, groups, bars) in zip(figure.subplots(1, 2), panels(), strict=True):
        width = 0.8 / len(bars)
        for index, (name, values) in enumerate(bars.items()):
            places = [group - 0.4 + (index + 0.5) * width for group in range(len(groups))]
            drawn = axes.bar(places, values, width, label=name, color=COLORS.get(name, "#e69f00"))
            axes.bar_label(drawn, fmt="%.3g")
        axes.set(title=title, xlabel=x, ylabel=y, xticks=range(len(groups)), xticklabels=groups)
        axes.margins(y=0.25)
        axes.legend(frameon=False, loc="upper left", ncols=3, fontsize="small", columnspacing=1)
    # The values go into the file too, where a test can tell whether they are current.
    figure.savefig(PLOT, dpi=110, metadata={"Comment": ascii(panels())})


if __name__ == "__main__":
    PAGE.write_text(updated_page(), "utf-8")
    draw()
