"""Reads a file of events, and reports where its time went."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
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
SVG = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">
<style>
text {{ font: {char_height}px Menlo, Consolas, "DejaVu Sans Mono", monospace }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""

Round = tuple[RoundFinished, str | None]  # with the call that it ran inside, for a sub-agent's


def read_rounds(file: IO[str]) -> list[Round]:
    rounds: list[Round] = []
    name = file.name
    try:
        for number, line in enumerate(file, 1):
            try:
                rounds += _rounds_in(line)
            except (ValueError, RecursionError) as error:
                if line.endswith("\n") or not rounds:
                    form = "Each line must be one event, as `fanloop run --json` writes them."
                    raise Exit(f"{name}, line {number}: {error}. {form}") from None
                # As a process that was killed, or is still writing, leaves it.
                click.echo(
                    one_line(f"fanloop: {name}, line {number} is cut short, and is left out."),
                    err=True,
                )
    except UnicodeDecodeError:
        raise Exit(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if not rounds:
        raise Exit(
            f"{name} has no round_finished event. Make such a file with `fanloop run --json`."
        )
    return rounds


def _rounds_in(line: str) -> Iterator[Round]:
    if "\0" in line:
        raise ValueError("it has NUL bytes, as UTF-16 does. Save the file as UTF-8")
    if not line.strip():
        return
    event: Any = msgspec.json.decode(
        line.lstrip("\ufeff")
    )  # files that were joined keep their byte order marks
    parent = None
    while isinstance(event, dict) and event.get("type") == "subagent_event":
        parent, event = str(event.get("call_id")), event.get("event")
    if not isinstance(event, dict) or "type" not in event:
        raise ValueError("this is not an object with a `type`")
    if event["type"] == "round_finished":
        yield msgspec.convert(event, RoundFinished), parent


def draw_rounds(console: Console, rounds: list[Round]) -> None:
    runs: dict[str, list[Round]] = defaultdict(list)
    for round, parent in rounds:  # a service's runs are interleaved
        runs[round.run_id].append((round, parent))
    draw_legend(console)
    console.line()
    for run_id, run in runs.items():
        for round, parent in run:
            of = f"the sub-agent in {parent}" if parent else run_id if len(runs) > 1 else ""
            draw_round(console, round, f" of {one_line(of)}" if of else "")


def draw_summary(console: Console, rounds: list[Round]) -> None:
    by_tool: dict[str, list[CallTiming]] = defaultdict(list)
    for round, _ in rounds:
        for call in round.calls:
            if call.outcome != "discarded":
                by_tool[call.name].append(call)
    if not by_tool:
        console.print("No tool was called.")
        return
    held_up = Counter(late.name for round, _ in rounds if (late := held_up_by(round)))
    table = Table(box=None, pad_edge=False)
    table.add_column("tool", overflow="fold")
    for heading in ("calls", "failed", "p50", "p99", "queued p99", "rounds held up"):
        table.add_column(heading, justify="right", overflow="fold")
    for name, calls in sorted(
        by_tool.items(), key=lambda item: -sum(call.duration for call in item[1])
    ):
        took, queued = [call.duration for call in calls], [call.queued for call in calls]
        failed = sum(call.outcome != "ok" for call in calls)
        times = _percentile(took, 50), _percentile(took, 99), _percentile(queued, 99)
        table.add_row(
            Text(one_line(name)),
            str(len(calls)),
            str(failed),
            *map(duration, times),
            str(held_up[name]),
        )
    console.print(table)


def _percentile(values: list[float], percent: int) -> float:
    """By nearest rank, so that it is a time which some call really took."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
