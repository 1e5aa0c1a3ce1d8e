"""Draw the plots from a run's JSON. This runs in the peers' environment, which has matplotlib."""

import json
import math
import sys
from pathlib import Path

from matplotlib.figure import Figure

from .contenders import CONTENDERS
from .report import median, number
from .workloads import Shape

COLOURS = {"fanloop": "#1a6fd4", "floor": "#d0d4da"}


def draw(path, title, panels):
    """A row of bar charts that share their contenders. A panel is a title, runs by contender, a key and an ideal."""
    figure = Figure(figsize=(max(7, 2 + 1.9 * len(panels)), 3.2), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    charts = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for chart, (name, runs, key, ideal) in zip(charts, panels, strict=True):
        values = [median(each, key) for each in runs.values()]
        lengths = [0 if math.isnan(value) else value for value in values]
        colours = [COLOURS.get(contender, "#8a929e") for contender in runs]
        bars = chart.barh(
            [CONTENDERS[contender].label for contender in runs], lengths, color=colours
        )
        chart.bar_label(
            bars,
            ["did not finish" if math.isnan(v) else number(v) for v in values],
            padding=3,
            size=9,
        )
        if ideal:
            chart.axvline(ideal, color="black", linestyle=":", linewidth=1)
        chart.set_title(name, loc="left", size=10)
        chart.set(xticks=[], xlim=(0, 1.35 * max(lengths) or 1))
        chart.tick_params(length=0)
        chart.spines[["top", "right", "bottom"]].set_visible(False)
    charts[0].invert_yaxis()
    figure.savefig(path, dpi=130)


def main(source, folder):
    workloads = json.loads(Path(source).read_text())["workloads"]
    cpu, latency = [], []
    for name, figures in workloads.items():
        shape = Shape(**figures["shape"])
        if shape.instant or shape.wire == "tls":
            cpu.append((name, figures["runs"], "cpu_ms", None))
        if name in ("live", "paced"):
            kind = "p99" if figures["shape"]["conversations"] > 1 else "p50"
            latency.append(
                (f"{name}, {kind}", figures["runs"], f"{kind}_ms", figures["ideal"][f"{kind}_ms"])
            )
    Path(folder).mkdir(exist_ok=True)
    draw(
        Path(folder, "cpu.png"), "CPU a round in ms, against a scripted model (less is better)", cpu
    )
    draw(
        Path(folder, "latency.png"),
        "Round latency in ms, against a scripted model (dotted: the ideal)",
        latency,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
