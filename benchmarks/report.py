"""Figures as Markdown: the tables of the suite, and what all benchmarks format theirs with."""

import math
import re
import statistics

from .contenders import CONTENDERS, PEERS
from .workloads import TENFOLD, Shape

CPU_TARGETS = {"small": 5, "round": 7, "wide": 5, "long": 2.5, "bigarg": 10}
LATENCY_TARGETS = {"paced": ("mean", 0.01), "swarm": ("p99", 0.05)}
MEMORY_TARGETS = {"live": 200, "live-gzip": 200, "swarm": 100}
CLOSE = 0.1  # of the median


def median(runs, key):
    """NaN if there is no such figure, which then meets no target."""
    values = [run.get(key, math.nan) for run in runs or [{}]]
    return math.nan if any(map(math.isnan, values)) else statistics.median(values)


def number(value):
    if math.isnan(value):
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 or not value else 3}f}"


def cell(runs, key):
    """The median, and the range unless all runs lie close to it."""
    if not runs:
        return "-"
    if key not in runs[-1]:
        return f"not done in {runs[-1]['over']} s" if "over" in runs[-1] else "failed"
    middle = median(runs, key)
    values = [run[key] for run in runs]
    if all(abs(value - middle) <= CLOSE * middle for value in values):
        return number(middle)
    return f"{number(middle)} ({number(min(values))} to {number(max(values))})"


def times(ratio):
    return "-" if math.isnan(ratio) else f"{ratio:.2f}x"


def verdict(holds):
    return "yes" if holds else "**no**"


def table(header, rows, labels=1):
    """The first `labels` columns are set to the left, and the figures to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < labels else ":") for i, width in enumerate(widths)]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in [header, rule, *rows]]
    return "\n".join(f"| {line} |" for line in lines)


def listed(items, word="and"):
    *others, last = [*items] or [""]
    return f"{', '.join(others)} {word} {last}" if others else last


def counted(counts):
    return listed(f"{count:,} {name}" for name, count in counts.items())


def faults(counts):
    """Sentences that give each count that is not zero, and name the rest."""
    sentences = []
    if found := {name: count for name, count in counts.items() if count}:
        sentences.append(f"**There were {counted(found)}.**")
    if absent := [name for name in counts if name not in found]:
        sentences.append(f"There were no {listed(absent, 'or')}.")
    return " ".join(sentences)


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
    return table(["Workload", "Target", "Measured", "Holds"], rows, labels=2)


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


def shapes(data):
    """What each workload does. Those that do the same share a row."""
    names = {}
    for name, figures in data.items():
        shape = Shape(**figures["shape"])
        counts = (shape.conversations, shape.rounds, shape.calls, shape.text_deltas)
        delays = (1e3 * each for each in (shape.first_token, shape.delta_delay, shape.tool_time))
        cells = tuple(f"{value:,.0f}" for value in (*counts, *delays))
        names.setdefault(cells, []).append(name)
    rows = [[", ".join(alike), *cells] for cells, alike in names.items()]
    header = ["Workload", "Conversations", "Rounds", "Calls", "Text deltas"]
    return table([*header, "First token, ms", "A delta, ms", "Median call, ms"], rows)


def workloads(data):
    """A table for each kind of figure, with the contenders side by side."""
    names = list(dict.fromkeys(name for figures in data.values() for name in figures["runs"]))
    labels = [CONTENDERS[name].label for name in names]
    cpu, latency, memory = [], [], []
    for workload, figures in data.items():
        shape = Shape(**figures["shape"])
        runs = [figures["runs"].get(name) for name in names]
        if shape.straggler:
            seconds = [cell(each, "total_s") for each in runs]
            latency.append([f"{workload}, whole, s", *seconds, number(shape.critical_path())])
            continue
        cpu.append([workload, *(cell(each, "cpu_ms") for each in runs), _lead(figures["runs"])])
        # With no delays, the median round takes little more than its CPU.
        for kind in ["p99"] if shape.instant else ["p50", "p99"]:
            ideal = "" if shape.instant else number(figures["ideal"][f"{kind}_ms"])
            cells = [cell(each, f"{kind}_ms") for each in runs]
            latency.append([f"{workload}, {kind}", *cells, ideal])
        if shape.conversations > 1:
            memory.append([workload, *(cell(each, "conversation_kb") for each in runs)])
    peaks = [_span(_each_median(data.values(), name, "peak_mb")) for name in names]
    memory.append(["peak MB, in all workloads", *peaks])
    return "\n\n".join(
        [
            shapes(data),
            table(["CPU a round, ms", *labels, "Best peer over fanloop"], cpu),
            table(["Latency, ms", *labels, "Ideal"], latency),
            table(["kB a conversation", *labels], memory),
            _server_load(data, names),
        ]
    )


def _each_median(workloads, name, key):
    """A contender's figure in each of the workloads that it finished."""
    values = [median(figures["runs"].get(name), key) for figures in workloads]
    return [value for value in values if not math.isnan(value)]


def _span(values):
    return f"{number(min(values))} to {number(max(values))}" if values else "-"


def _lead(runs):
    ratios = [_ratio(runs, "cpu_ms", peer, "fanloop") for peer in PEERS]
    return times(min((ratio for ratio in ratios if not math.isnan(ratio)), default=math.nan))


def _server_load(data, names):
    phrases = []
    for instant, words in (False, "with delays"), (True, "without delays"):
        chosen = [each for each in data.values() if Shape(**each["shape"]).instant == instant]
        if loads := [load for name in names for load in _each_median(chosen, name, "server_load")]:
            phrases.append(f"{max(loads):.0%} {words}")
    return f"The server's load was at most {listed(phrases)}." if phrases else "No run finished."


def threads(data):
    keys = {"total_s": "Whole time, s", "cpu_ms": "CPU a round, ms", "sent_mb": "MB sent"}
    rows = [
        [
            f"{figures['shape']['calls']} calls, threads {'on' if figures['thread'] else 'off'}",
            *(" / ".join(cell(runs, key) for runs in figures["runs"].values()) for key in keys),
        ]
        for figures in data
    ]
    contenders = " / ".join(CONTENDERS[name].label for name in data[0]["runs"])
    return table([contenders, *keys.values()], rows)


def width(data):
    rows = [
        [label, *(cell(figures["runs"].get(name), "cpu_ms") for name in ("fanloop", "sdk-fastest"))]
        for label, figures in data.items()
    ]
    return table(["CPU a round of `round`, ms", "fanloop", "SDK runner, fastest"], rows)


def growth(data):
    def cpu(figures, name):
        shape = Shape(**figures["shape"])
        return (
            median(figures["runs"].get(name), "cpu_ms") * (shape.rounds + 1) * shape.conversations
        )

    def grew(both, name):
        ratio = cpu(both["tenfold"], name) / cpu(both["base"], name)
        runs = both["tenfold"]["runs"].get(name)
        return times(ratio) if runs and "cpu_ms" in runs[-1] else cell(runs, "cpu_ms")

    rows = [
        [
            f"{TENFOLD[name].replace('_', ' ')} of `{name}`",
            grew(both, "fanloop"),
            grew(both, "sdk-fastest"),
        ]
        for name, both in data.items()
    ]
    return table(["Total CPU with ten times the", "fanloop", "SDK runner, fastest"], rows)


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
    shares = [figures.get("parts", {}) for figures in data.values()]
    parts = dict.fromkeys(part for each in shares for part in each)
    rows = [[part, *(f"{each[part]:.1%}" if each else "-" for each in shares)] for part in parts]
    titles = [f"`{name}`, {figures.get('samples', 0):,} samples" for name, figures in data.items()]
    return table(["Share of the CPU", *titles], rows)


def functions(data):
    return "\n\n".join(_functions(name, figures) for name, figures in data.items())


def _functions(name, figures):
    rows = [
        [function, f"{share:.1%}", number(share * figures["cpu_ms"])]
        for function, share in figures.get("functions", {}).items()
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
