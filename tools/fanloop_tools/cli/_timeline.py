"""Reads a file of events, and reports where its time went."""

import io
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

import click
import msgspec
from rich.console import Console

from fanloop.events import CacheMissed, RoundFinished, ToolBackgrounded, ToolStarted

from ._exits import Exit
from ._rounds import Round, RoundCollector
from ._text import one_line
from ._waterfall import draw_legend, draw_round

_DRAWN_FROM: dict[str, type[CacheMissed | RoundFinished | ToolBackgrounded | ToolStarted]] = {
    "cache_missed": CacheMissed,
    "round_finished": RoundFinished,
    "tool_backgrounded": ToolBackgrounded,
    "tool_started": ToolStarted,
}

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
    collector = RoundCollector()
    for number, line in enumerate(file, 1):
        try:
            round = _parse_line(line, collector)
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


def _parse_line(line: str, collector: RoundCollector) -> Round | None:
    """`None` for an empty line, or for an event that ends no round."""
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
    kind = _DRAWN_FROM.get(str(event["type"]))
    return collector.add(msgspec.convert(event, kind), parent_call_id) if kind else None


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
            draw_round(console, round, suffix)


def recording_console() -> Console:
    """A console that shows nothing, and keeps what is drawn for `save_svg`."""
    return Console(file=io.StringIO(), record=True, width=90)


def save_svg(console: Console, path: Path) -> None:
    """Save what a recording console has drawn, as a picture that loads nothing else."""
    try:
        console.save_svg(str(path), title="fanloop timeline", code_format=_SVG)
    except OSError as error:
        raise Exit(f"Cannot write {path}: {error.strerror}.") from error
