"""Figures as Markdown tables. Only the table of targets, which is not published, gives verdicts."""

import math
import re
import statistics

from .contenders import CONTENDERS, PEERS
from .workloads import TENFOLD, Shape

CPU_TARGETS = {"small": 5, "round": 7, "wide": 5, "long": 2.5, "bigarg": 10}
LATENCY_TARGETS = {"paced": ("mean", 0.01), "swarm": ("p99", 0.05)}
MEMORY_TARGETS = {"live": 200, "live-gzip": 200, "swarm": 100}


def median(runs, key):
    """NaN if there is no such figure, which then meets no target."""
    values = [run.get(key, math.nan) for run in runs or [{}]]
    return math.nan if any(map(math.isnan, values)) else statistics.median(values)


def number(value):
    if math.isnan(value):
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 or not value else 3}f}"


def cell(runs, key):
    """The median, and the range if there were several runs."""
    if not runs:
        return "-"
    if key not in runs[-1]:
        return f"not done in {runs[-1]['over']} s" if "over" in runs[-1] else "failed"
    values = [run[key] for run in runs]
    spread = f" ({number(min(values))} to {number(max(values))})" if len(runs) > 1 else ""
    return number(median(runs, key)) + spread


def times(ratio):
    return "-" if math.isnan(ratio) else f"{ratio:.2f}x"


def verdict(holds):
    return "yes" if holds else "**no**"


def table(header, rows):
    rows = [header, *rows]
    widths = [max(3, *(len(row[i]) for row in rows)) for i in range(len(header))]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def listed(items, word="and"):
    *others, last = [*items] or [""]
    return f"{', '.join(others)} {word} {last}" if others else last


def targets(data):
    rows = [
        [name, target, measured, verdict(holds)]
        for name, figures in data["workloads"].items()
        for target, measured, holds in _workload_targets(name, figures)
    ]
    if "capacity" in data:
        held = {name: _most_held(probes) for name, probes in data["capacity"].items()}
        best = max((name for name in held if name in PEERS), key=held.get)
        gain = held["fanloop"] / (held[best] or math.nan)
        target = f"2.5x the conversations on a core of the best peer ({CONTENDERS[best].label})"
        rows.append(["live", target, times(gain), verdict(gain >= 2.5)])
    if "width" in data:
        gain = _ratio(data["width"]["trio"]["runs"], "cpu_ms", "sdk-fastest", "fanloop")
        target = "4x less CPU than the SDK runner, on trio"
        rows.append(["round", target, times(gain), verdict(gain >= 4)])
    order = list(data["workloads"])
    rows.sort(key=lambda row: order.index(row[0]) if row[0] in order else len(order))
    return table(["Workload", "Target", "Measured", "Holds"], rows)


def _ratio(runs, key, above, below):
    return median(runs.get(above), key) / median(runs.get(below), key)


def _most_held(probes):
    return max((probe["conversations"] for probe in probes if probe["held"]), default=0)


def _workload_targets(name, figures):
    """Each as its words, what was measured, and whether it holds."""
    runs = figures["runs"]
    if name.startswith("live"):
        done = [peer for peer in PEERS if not math.isnan(median(runs.get(peer), "cpu_ms"))]
        best = min(done or PEERS, key=lambda peer: median(runs.get(peer), "cpu_ms"))
        gain = _ratio(runs, "cpu_ms", best, "fanloop")
        yield (
            f"2.5x less CPU than the fastest peer ({CONTENDERS[best].label})",
            times(gain),
            gain >= 2.5,
        )
    if name in CPU_TARGETS:
        least = CPU_TARGETS[name]
        gain = _ratio(runs, "cpu_ms", "sdk-fastest", "fanloop")
        yield f"{least}x less CPU than the SDK runner at its fastest", times(gain), gain >= least
    if name in LATENCY_TARGETS:
        kind, most = LATENCY_TARGETS[name]
        over = _ratio(runs, f"{kind}_ms", "fanloop", "floor") - 1
        yield f"{kind} round latency within {most:.0%} of the floor", f"{over:+.1%}", over <= most
    if name in MEMORY_TARGETS:
        most = MEMORY_TARGETS[name]
        memory = median(runs.get("fanloop"), "conversation_kb")
        yield f"under {most} kB of memory a conversation", f"{number(memory)} kB", memory < most
    if name == "straggler":
        over = (
            median(runs.get("fanloop"), "total_s") / Shape(**figures["shape"]).critical_path() - 1
        )
        yield "whole time within 5% of the critical path", f"{over:+.1%}", over <= 0.05


def _straggler(name, figures):
    path = Shape(**figures["shape"]).critical_path()
    rows = [
        [CONTENDERS[each].label, cell(runs, "total_s"), times(median(runs, "total_s") / path)]
        for each, runs in figures["runs"].items()
    ]
    rows.append(["critical path", number(path), ""])
    return table([name, "Whole time, s", "Over the critical path"], rows)


def shapes(data):
    """What each workload does."""
    rows = []
    for name, figures in data.items():
        shape = Shape(**figures["shape"])
        times = (shape.first_token, shape.delta_delay, shape.tool_time)
        counts = (shape.conversations, shape.rounds, shape.calls, shape.text_deltas)
        sizes = (shape.input_bytes, shape.result_bytes)
        cells = [f"{value:,.0f}" for value in (*counts, *sizes, *(1e3 * each for each in times))]
        rows.append([name, *cells, shape.wire])
    header = [
        "Workload",
        "Conversations",
        "Rounds",
        "Calls",
        "Text deltas",
        "Input, B",
        "Result, B",
    ]
    return table([*header, "First token, ms", "A delta, ms", "Median call, ms", "Wire"], rows)


def workloads(data):
    sections = [shapes(data)]
    for name, figures in data.items():
        shape, ours = Shape(**figures["shape"]), median(figures["runs"].get("fanloop"), "cpu_ms")
        if shape.straggler:
            sections.append(_straggler(name, figures))
            continue
        header = [
            name,
            "CPU a round, ms",
            "Over fanloop",
            "p50, ms",
            "p99, ms",
            "Peak MB",
            "Server load",
        ]
        header += ["kB a conversation"] * (shape.conversations > 1)
        rows = []
        for contender, runs in figures["runs"].items():
            load = median(runs, "server_load")
            row = [
                CONTENDERS[contender].label,
                cell(runs, "cpu_ms"),
                times(median(runs, "cpu_ms") / ours),
            ]
            row += [cell(runs, key) if key in runs[-1] else "-" for key in ("p50_ms", "p99_ms")]
            row += [number(median(runs, "peak_mb")), "-" if math.isnan(load) else f"{load:.0%}"]
            rows.append([*row, number(median(runs, "conversation_kb"))][: len(header)])
        if not shape.instant:
            ideal = [
                "ideal",
                "",
                "",
                number(figures["ideal"]["p50_ms"]),
                number(figures["ideal"]["p99_ms"]),
            ]
            rows.append(ideal + [""] * (len(header) - len(ideal)))
        sections.append(table(header, rows))
    return "\n\n".join(sections)


def threads(data):
    rows = [
        [
            str(figures["shape"]["calls"]),
            CONTENDERS[name].label,
            "on" if figures["thread"] else "off",
            *(cell(runs, key) for key in ("p50_ms", "total_s", "cpu_ms")),
            number(median(runs, "sent_mb")),
        ]
        for figures in data
        for name, runs in figures["runs"].items()
    ]
    header = ["Calls a round", "Contender", "Threads", "p50, ms", "Whole time, s"]
    return table([*header, "CPU a round, ms", "MB sent"], rows)


def width(data):
    rows = []
    for label, figures in data.items():
        ours, theirs = (figures["runs"].get(name) for name in ("fanloop", "sdk-fastest"))
        gain = median(theirs, "cpu_ms") / median(ours, "cpu_ms")
        rows.append([label, cell(ours, "cpu_ms"), cell(theirs, "cpu_ms"), times(gain)])
    return table(["CPU a round of `round`, ms", "fanloop", "SDK runner, fastest", "Ratio"], rows)


def growth(data):
    def cpu(figures, name):
        shape = Shape(**figures["shape"])
        return (
            median(figures["runs"].get(name), "cpu_ms") * (shape.rounds + 1) * shape.conversations
        )

    rows = []
    for name, both in data.items():
        runs = both["tenfold"]["runs"]
        ours, theirs = (
            cpu(both["tenfold"], each) / cpu(both["base"], each)
            for each in ("fanloop", "sdk-fastest")
        )
        row = [
            name,
            TENFOLD[name].replace("_", " "),
            cell(runs.get("fanloop"), "cpu_ms"),
            times(ours),
        ]
        rows.append([*row, cell(runs.get("sdk-fastest"), "cpu_ms"), times(theirs)])
    header = ["Workload", "Ten times the", "fanloop, ms a round", "Total CPU grew"]
    return table([*header, "SDK runner, ms a round", "Total CPU grew"], rows)


def startup(data):
    labels = {
        "import_ms": "import",
        "answer_ms": "from process start to the first answer",
        "build_ms": "build an agent",
        "define_ms": "define 200 tools and build an agent",
    }
    rows = []
    for key, label in labels.items():
        # The SDK's runner has no agent to build.
        names = [name for name in data if (name, key) != ("sdk-fastest", "build_ms")]
        rows.append([label, *(cell(data[name], key) if name in names else "-" for name in data)])
    return table(["CPU, ms", *(CONTENDERS[name].label for name in data)], rows)


def profile(data):
    return "\n\n".join(_shares(name, figures, "parts") for name, figures in data.items())


def functions(data):
    return "\n\n".join(_shares(name, figures, "functions") for name, figures in data.items())


def _shares(name, figures, key):
    rows = [
        [part, f"{share:.1%}", number(share * figures["cpu_ms"])]
        for part, share in figures.get(key, {}).items()
    ]
    return table([f"{name}, {figures.get('samples', 0):,} samples", "Share", "ms a round"], rows)


def capacity(data):
    rows = []
    for name, probes in data.items():
        held = max((p for p in probes if p["held"]), key=lambda p: p["conversations"], default=None)
        lost = min((p["conversations"] for p in probes if not p["held"]), default=None)
        largest = max(probes, key=lambda p: p["conversations"])
        within = [
            p["conversations"]
            for p in probes
            if p.get("p99_ms", math.inf) <= 1.05 * p["ideal_p99_ms"]
        ]
        rows.append(
            [
                CONTENDERS[name].label,
                f"{max(within):,}" if within else "none",
                f"{largest['own_p99_ms'] / largest['ideal_p99_ms'] - 1:+.0%}",
                f"{held['conversations']:,}" if held else "none tried",
                f"{lost:,}" if lost else "none tried",
                f"{held['server_load']:.0%}" if held else "-",
            ]
        )
    header = [
        "Conversations",
        "Within 5% of the ideal",
        "Own schedule over the ideal",
        "Within 5% of own schedule",
    ]
    return table([*header, "Fewest that missed it", "Server load"], rows)


def machine(data):
    versions = ", ".join(f"{name} {version}" for name, version in data["versions"].items())
    return (
        f"Measured with `{data['command']}` on {data['date']}: {data['cpu']}, {data['cores']} cores, "
        f"{data['system']}, load average {data['load']:.1f} at the start. Python {data['python']}, {versions}."
    )


def publish(page, sections):
    """Replace what stands between each section's markers, or add the section at the end."""
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for name, body in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        block = f"{start}\n\n{body}\n\n{end}"
        found = re.search(f"{start}.*?{end}", text, re.DOTALL)
        text = (
            text[: found.start()] + block + text[found.end() :] if found else f"{text}\n{block}\n"
        )
    page.write_text(text, encoding="utf-8")
