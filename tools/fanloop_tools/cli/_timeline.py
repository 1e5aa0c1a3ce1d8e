"""Reads a file of events, and reports where its time went."""

import io
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fanloop.events import CallTiming, RoundFinished

from ._exits import Exit
from ._text import duration, one_line
from ._waterfall import draw_legend, draw_round, held_up_by

# rich's own template loads a font from the network.
_SVG = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">
<style>
text {{ font: {char_height}px Menlo, Consolas, "DejaVu Sans Mono", monospace }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""


@dataclass(frozen=True)
class Round:
    """A finished round and, for a sub-agent's, the id of the call that it ran inside."""

    event: RoundFinished
    parent_call_id: str | None


def read_rounds(file: IO[str]) -> list[Round]:
    """The rounds in a file of JSON Lines. Raises `Exit` if it has none, or a bad line."""
    try:
        rounds = _parse_lines(file)
    except UnicodeDecodeError:
        raise Exit(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from None
    if not rounds:
        raise Exit(
            f"{file.name} has no round_finished event. Make such a file with `fanloop run --json`."
        )
    return rounds


def _parse_lines(file: IO[str]) -> list[Round]:
    rounds: list[Round] = []
    for number, line in enumerate(file, 1):
        try:
            round = _parse_line(line)
        except (ValueError, RecursionError) as error:
            place = f"{file.name}, line {number}"
            if line.endswith("\n") or not rounds:
                raise Exit(
                    f"{place}: {error}. "
                    "Each line must be one event, as `fanloop run --json` writes them."
                ) from None
            # A process that was killed, or is still writing, leaves such a last line.
            click.echo(one_line(f"fanloop: {place} is cut short, and is left out."), err=True)
        else:
            if round:
                rounds.append(round)
    return rounds


def _parse_line(line: str) -> Round | None:
    """`None` for an empty line, or for another kind of event."""
    if "\0" in line:
        raise ValueError("it has NUL bytes, as UTF-16 does. Save the file as UTF-8")
    if not line.strip():
        return None
    # Files that were joined keep their byte order marks.
    event: Any = msgspec.json.decode(line.lstrip("\ufeff"))
    parent_call_id = None
    while isinstance(event, dict) and event.get("type") == "subagent_event":
        parent_call_id = str(event.get("call_id"))
        event = event.get("event")
    if not isinstance(event, dict) or "type" not in event:
        raise ValueError("this is not an object with a `type`")
    if event["type"] != "round_finished":
        return None
    return Round(msgspec.convert(event, RoundFinished), parent_call_id)


def draw_rounds(console: Console, rounds: list[Round]) -> None:
    """Draw each round as a waterfall, run by run, though a service's runs are interleaved."""
    by_run: dict[str, list[Round]] = defaultdict(list)
    for round in rounds:
        by_run[round.event.run_id].append(round)
    draw_legend(console)
    console.line()
    for run_id, run in by_run.items():
        for round in run:
            if round.parent_call_id:
                suffix = f" of the sub-agent in {one_line(round.parent_call_id)}"
            elif len(by_run) > 1:
                suffix = f" of {one_line(run_id)}"
            else:
                suffix = ""
            draw_round(console, round.event, suffix)


def draw_summary(console: Console, rounds: list[Round]) -> None:
    """Draw a table with a row for each tool. The one that took the most time comes first."""
    by_tool: dict[str, list[CallTiming]] = defaultdict(list)
    rounds_held_up: Counter[str] = Counter()
    for round in rounds:
        for call in round.event.calls:
            if call.outcome != "discarded":
                by_tool[call.name].append(call)
        slowest = held_up_by(round.event)
        if slowest:
            rounds_held_up[slowest.name] += 1
    if not by_tool:
        console.print("No tool was called.")
        return

    def total_time(name: str) -> float:
        return sum(call.duration for call in by_tool[name])

    table = Table(box=None, pad_edge=False)
    table.add_column("tool", overflow="fold")
    for heading in ("calls", "failed", "p50", "p99", "queued p99", "rounds held up"):
        table.add_column(heading, justify="right", overflow="fold")
    for name in sorted(by_tool, key=total_time, reverse=True):
        calls = by_tool[name]
        durations = [call.duration for call in calls]
        table.add_row(
            Text(one_line(name)),
            str(len(calls)),
            str(sum(call.outcome != "ok" for call in calls)),
            duration(_percentile(durations, 50)),
            duration(_percentile(durations, 99)),
            duration(_percentile([call.queued for call in calls], 99)),
            str(rounds_held_up[name]),
        )
    console.print(table)


def recording_console() -> Console:
    """A console that shows nothing, and keeps what is drawn for `save_svg`."""
    return Console(file=io.StringIO(), record=True, width=90)


def save_svg(console: Console, path: Path) -> None:
    """Save what a recording console has drawn, as a picture that loads nothing else."""
    try:
        console.save_svg(str(path), title="fanloop timeline", code_format=_SVG)
    except OSError as error:
        raise Exit(f"Cannot write {path}: {error.strerror}.") from error


def _percentile(values: list[float], percent: int) -> float:
    """By nearest rank, so that it is a time which some call really took."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
