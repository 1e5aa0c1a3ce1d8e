"""The figures of many rounds, as JSON and as tables: all of `bench`, and the end of `timeline`."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Literal

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fanloop.events import CallTiming

from ._exits import Exit
from ._misses import Misses
from ._rounds import Round
from ._text import duration, one_line


class Spread(msgspec.Struct):
    """Of `count` times, in seconds."""

    count: int
    p50: float
    p99: float


class ToolFigures(Spread):
    """A tool's running times.

    Attributes:
        held_up_seconds: How long the rounds that it held up waited after their replies, in all.
    """

    failed: int
    queued_p99: float
    rounds_held_up: int
    held_up_seconds: float


class Report(msgspec.Struct, kw_only=True):
    """One measurement, as `--json` writes it.

    Attributes:
        endings: How many runs ended in each way.
        parts: The times of whole runs, of rounds and of their parts. Sub-agents' rounds count too.
    """

    format: Literal["fanloop.bench"]
    source: str
    conversations: int
    endings: dict[str, int]
    wall_seconds: float
    cpu_seconds_a_round: float
    parts: dict[str, Spread]
    tools: dict[str, ToolFigures]
    cache_misses: Misses | None = None


class Samples:
    """Owns the runs and rounds that have ended so far."""

    def __init__(self) -> None:
        self._endings: Counter[str] = Counter()
        self._run_seconds: list[float] = []
        self._rounds: list[Round] = []

    def add_run(self, ending: str, seconds: float) -> None:
        self._endings[ending] += 1
        self._run_seconds.append(seconds)

    def add_round(self, round: Round) -> None:
        self._rounds.append(round)

    def report(
        self, *, source: str, conversations: int, wall_seconds: float, cpu_seconds: float
    ) -> Report:
        parts: dict[str, list[float]] = defaultdict(list, run=self._run_seconds)
        for round in self._rounds:
            for name, seconds in _parts_of(round).items():
                parts[name].append(seconds)
        return Report(
            format="fanloop.bench",
            source=source,
            conversations=conversations,
            endings=dict(self._endings),
            wall_seconds=wall_seconds,
            cpu_seconds_a_round=cpu_seconds / max(len(self._rounds), 1),
            parts={
                name: Spread(len(times), percentile(times, 50), percentile(times, 99))
                for name, times in parts.items()
            },
            tools=_tool_figures(self._rounds),
            cache_misses=_misses_in(self._rounds),
        )


def _parts_of(round: Round) -> dict[str, float]:
    """The ideal round has the same reply, but no call is queued and no gap follows the last."""
    event = round.event
    # A call that started after the reply could have started at its end, but not sooner.
    ends = [min(call.start - call.queued, round.reply_end) + call.duration for call in event.calls]
    ends += [call.backgrounded for call in round.ongoing]
    return {
        "round": event.duration,
        "queued": event.queued,
        "first token": event.first_token,
        "streaming": event.streaming,
        "tool wait": event.tool_wait,
        "over the ideal": max(event.duration - max([round.reply_end, *ends]), 0),
    }


def _misses_in(rounds: list[Round]) -> Misses | None:
    events = [miss for round in rounds for miss in round.misses]
    return Misses.of(events) if events else None


def _tool_figures(rounds: list[Round]) -> dict[str, ToolFigures]:
    """By the tool's name. The one that took the most time comes first."""
    by_tool: dict[str, list[CallTiming]] = defaultdict(list)
    waits: dict[str, list[float]] = defaultdict(list)
    for round in rounds:
        for call in round.event.calls:
            if call.outcome != "discarded":
                by_tool[call.name].append(call)
        if slowest := round.held_up_by():
            waits[slowest.name].append(round.event.tool_wait)

    def total_time(name: str) -> float:
        return sum(call.duration for call in by_tool[name])

    figures = {}
    for name in sorted(by_tool, key=total_time, reverse=True):
        calls = by_tool[name]
        durations = [call.duration for call in calls]
        figures[name] = ToolFigures(
            count=len(calls),
            p50=percentile(durations, 50),
            p99=percentile(durations, 99),
            failed=sum(call.outcome not in ("ok", "paused") for call in calls),
            queued_p99=percentile([call.queued for call in calls], 99),
            rounds_held_up=len(waits[name]),
            held_up_seconds=sum(waits[name]),
        )
    return figures


def percentile(values: list[float], percent: int) -> float:
    """By nearest rank, so that it is a time which was really taken."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def read_report(path: Path) -> Report:
    """Raises `Exit` for a file that `write_report` did not write."""
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Report)
    except (OSError, ValueError) as error:
        raise Exit(f"{path} is not a report of `fanloop bench --json`: {error}") from error


def write_report(report: Report, path: Path) -> None:
    """Raises `Exit` if the file cannot be written."""
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    except OSError as error:
        raise Exit(f"Cannot write {path}: {error.strerror}.") from error


def draw_report(console: Console, report: Report, earlier: Report | None) -> None:
    """Draw the tables. Each time that `earlier` has too is followed by its change."""
    endings = ", ".join(f"{count} {ending}" for ending, count in report.endings.items())
    cpu = _time(report.cpu_seconds_a_round, earlier.cpu_seconds_a_round if earlier else None)
    heading = f"{one_line(report.source)}, {report.conversations} at once"
    console.print(Text(f"{heading}: {endings} in {duration(report.wall_seconds)}", "bold"))
    console.print(Text(f"CPU a round, tools included: {cpu}\n"))
    table = _table("", "count", "p50", "p99")
    for name, spread in report.parts.items():
        before = earlier.parts.get(name) if earlier else None
        table.add_row(Text(name), str(spread.count), *_times(spread, before))
    console.print(table)
    console.line()
    _draw_tools(console, report.tools, earlier.tools if earlier else {})
    _draw_misses(console, report.cache_misses)


def draw_summary(console: Console, rounds: list[Round]) -> None:
    """Draw the table of tools, and under it any time in the queue and any cache misses."""
    _draw_tools(console, _tool_figures(rounds), earlier={})
    if waits := [round.event.queued for round in rounds if round.event.queued]:
        line = f"queued in {len(waits):,} of {len(rounds):,} rounds: {duration(sum(waits))} in all"
        console.print(Text(f"{line}, and {duration(max(waits))} at most", "yellow"))
    _draw_misses(console, _misses_in(rounds))


def _draw_misses(console: Console, misses: Misses | None) -> None:
    if misses:
        console.print(Text(misses.describe(), "yellow"))


def _draw_tools(
    console: Console, tools: dict[str, ToolFigures], earlier: dict[str, ToolFigures]
) -> None:
    """Draw a table with a row for each tool."""
    if not tools:
        console.print("No tool was called.")
        return
    table = _table("tool", "calls", "failed", "p50", "p99", "queued p99", "rounds held up")
    for name, figures in tools.items():
        table.add_row(
            Text(one_line(name)),
            str(figures.count),
            str(figures.failed),
            *_times(figures, earlier.get(name)),
            duration(figures.queued_p99),
            str(figures.rounds_held_up),
        )
    console.print(table)


def _table(first: str, *headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _times(spread: Spread, before: Spread | None) -> tuple[str, str]:
    return (
        _time(spread.p50, before.p50 if before else None),
        _time(spread.p99, before.p99 if before else None),
    )


def _time(seconds: float, before: float | None) -> str:
    change = f" ({seconds / before - 1:+.0%})" if before else ""
    return duration(seconds) + change
