"""Draws one round: the model's reply, and under it each call, on one time axis."""

from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from fanloop.events import CallTiming, RoundFinished

from ._text import duration, one_line

COLOURS = {
    "ok": "green",
    "error": "red",
    "timeout": "red",
    "interrupted": "yellow",
    "discarded": "yellow",
}
_WAITING, _STREAMING, _RUNNING = "·", "═", "■"
_ASCII = str.maketrans({_WAITING: ".", _STREAMING: "=", _RUNNING: "#"})
_NOTE_WIDTH = len(" 100.00 s interrupted")

Piece = tuple[str, str]  # text and style


def held_up_by(round: RoundFinished) -> CallTiming | None:
    """The call that the round waited for after the reply had ended."""
    replied = round.first_token + round.streaming
    late = [
        call
        for call in round.calls
        if call.start + call.duration > replied and call.outcome != "discarded"
    ]
    if not late:
        return None

    def share(call: CallTiming) -> float:
        return call.start + call.duration - max(call.start, replied)

    # The last to end may only have queued behind a slow call, which then deserves the blame.
    longest = max(late, key=share)
    return (
        longest
        if share(longest) >= round.tool_wait / 2
        else max(late, key=lambda call: call.start + call.duration)
    )


def draw_legend(console: Console) -> None:
    keys = [
        (_WAITING, "dim", "waiting"),
        (_STREAMING, "blue", "reply streaming"),
        (_RUNNING, "green", "call running"),
    ]
    _print(
        console,
        [
            [
                piece
                for mark, style, text in keys
                for piece in ((mark * 3, style), (f" {text}  ", "dim"))
            ]
        ],
    )


def draw_round(console: Console, round: RoundFinished, suffix: str = "") -> None:
    title = [(f"Round {round.round}{suffix}", "bold"), (f"  {duration(round.duration)}", "")]
    if len(round.calls) > 1:
        total = duration(sum(call.duration for call in round.calls))
        title.append((f"  {len(round.calls)} calls, with {total} of work between them", "dim"))
    _print(console, [title, *_rows(round, console.width), *_verdict(round), []])


def _rows(round: RoundFinished, width: int) -> Iterator[list[Piece]]:
    calls = sorted(round.calls, key=lambda call: call.start)
    names = [one_line(call.name) for call in calls]
    label = min(max([10, *map(cell_len, names)]), width // 3)
    cells = max(width - label - _NOTE_WIDTH - 3, 4)

    def cell(seconds: float) -> int:
        return int(min(max(seconds / max(round.duration, 1e-9), 0), 1) * cells + 0.5)

    def row(
        name: str, asked: float, start: float, end: float, mark: str, style: str, note: str
    ) -> list[Piece]:
        first = min(cell(start), cells - 1)
        last, waiting = (
            max(cell(end), first + 1),
            min(cell(asked), first),
        )  # even an instant call gets a cell
        if cell_len(name) > label:  # names from one server differ at the end
            name = f"{name[: label // 2 - 1]}..{name[-((label - 1) // 2) :]}"
        return [
            (f"  {set_cell_size(name, label)} {' ' * waiting}", ""),
            (_WAITING * (first - waiting), "dim"),
            (mark * (last - first), style),
            (
                f"{' ' * (cells - last)} {duration(end - asked if mark == _STREAMING else end - start):>8}",
                "",
            ),
            (note, style),
        ]

    if replied := round.first_token + round.streaming:  # a round that resumes calls has no reply
        mark = _STREAMING if round.streaming else _WAITING
        yield row(
            "model", 0, round.first_token if round.streaming else 0, replied, mark, "blue", ""
        )
    for name, call in zip(names, calls, strict=True):
        note, end = "" if call.outcome == "ok" else f" {call.outcome}", call.start + call.duration
        yield row(
            name, call.start - call.queued, call.start, end, _RUNNING, COLOURS[call.outcome], note
        )


def _verdict(round: RoundFinished) -> Iterator[list[Piece]]:
    if call := held_up_by(round):
        waited = f": {duration(round.tool_wait)} of waiting after the reply"
        yield [
            ("  held up by ", ""),
            (one_line(call.name), "bold"),
            (waited, ""),
            (f" ({one_line(call.call_id)})", "dim"),
        ]
    elif round.calls:
        yield [("  no call held it up: all had ended before the reply did", "")]


def _print(console: Console, lines: list[list[Piece]]) -> None:
    # Segments skip rich's layout, which would take most of the time on a long file.
    marks = _ASCII if console.options.ascii_only else {}
    pieces = (piece for line in lines for piece in (*line, ("\n", "")) if piece[0])
    segments = [
        Segment(text.translate(marks), Style.parse(style) if style else None)
        for text, style in pieces
    ]
    console.print(Segments(segments), crop=False)
