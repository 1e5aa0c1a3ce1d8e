"""Draws one round: the model's reply, and under it each call, on one time axis."""

from dataclasses import dataclass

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
_WAITING = "·"
_STREAMING = "═"
_RUNNING = "■"
_TO_ASCII = str.maketrans({_WAITING: ".", _STREAMING: "=", _RUNNING: "#"})
_NOTE_WIDTH = len(" 100.00 s interrupted")

_Piece = tuple[str, str]  # text and style
_Line = list[_Piece]


@dataclass(frozen=True, kw_only=True)
class _Bar:
    """One row: a wait from `asked` to `start`, then work until `end`, in seconds into the round."""

    name: str
    asked: float
    start: float
    end: float
    mark: str
    style: str
    seconds_shown: float
    note: str = ""


def held_up_by(round: RoundFinished) -> CallTiming | None:
    """The call that the round waited for after the reply had ended."""
    reply_end = _reply_end(round)
    late = [call for call in round.calls if _end(call) > reply_end and call.outcome != "discarded"]
    if not late:
        return None

    def time_after_reply(call: CallTiming) -> float:
        return _end(call) - max(call.start, reply_end)

    # The last to end may only have queued behind a slow call, which then deserves the blame.
    longest = max(late, key=time_after_reply)
    if time_after_reply(longest) >= round.tool_wait / 2:
        return longest
    return max(late, key=_end)


def draw_legend(console: Console) -> None:
    """Draw the line that says what each mark means."""
    line: _Line = []
    for mark, style, meaning in (
        (_WAITING, "dim", "waiting"),
        (_STREAMING, "blue", "reply streaming"),
        (_RUNNING, "green", "call running"),
    ):
        line += [(mark * 3, style), (f" {meaning}  ", "dim")]
    _print(console, [line])


def draw_round(console: Console, round: RoundFinished, suffix: str = "") -> None:
    """Draw a title that ends in `suffix`, the bars at the console's width, and who held it up."""
    title = [(f"Round {round.round}{suffix}", "bold"), (f"  {duration(round.duration)}", "")]
    if len(round.calls) > 1:
        total = duration(sum(call.duration for call in round.calls))
        title.append((f"  {len(round.calls)} calls, with {total} of work between them", "dim"))
    bars = _bars(round)
    longest_name = max([10, *(cell_len(bar.name) for bar in bars)])
    name_width = min(longest_name, console.width // 3)
    cells = max(console.width - name_width - _NOTE_WIDTH - 3, 4)
    lines = [title]
    lines += [_row(bar, seconds=round.duration, cells=cells, name_width=name_width) for bar in bars]
    if round.calls:
        lines.append(_verdict(round))
    _print(console, [*lines, []])


def _reply_end(round: RoundFinished) -> float:
    return round.first_token + round.streaming


def _end(call: CallTiming) -> float:
    return call.start + call.duration


def _bars(round: RoundFinished) -> list[_Bar]:
    bars = []
    reply_end = _reply_end(round)
    if reply_end:  # a round that resumes calls has no reply
        reply = _Bar(
            name="model",
            asked=0,
            start=round.first_token if round.streaming else 0,
            end=reply_end,
            mark=_STREAMING if round.streaming else _WAITING,
            style="blue",
            seconds_shown=reply_end,
        )
        bars.append(reply)
    for call in sorted(round.calls, key=lambda call: call.start):
        bar = _Bar(
            name=one_line(call.name),
            asked=call.start - call.queued,
            start=call.start,
            end=_end(call),
            mark=_RUNNING,
            style=COLOURS[call.outcome],
            seconds_shown=call.duration,
            note="" if call.outcome == "ok" else f" {call.outcome}",
        )
        bars.append(bar)
    return bars


def _row(bar: _Bar, *, seconds: float, cells: int, name_width: int) -> _Line:
    """The bar on an axis of `cells` characters, which stands for `seconds`."""

    def cell_at(time: float) -> int:
        share = min(max(time / max(seconds, 1e-9), 0), 1)
        return int(share * cells + 0.5)

    start = min(cell_at(bar.start), cells - 1)
    end = max(cell_at(bar.end), start + 1)  # even an instant call gets a cell
    asked = min(cell_at(bar.asked), start)
    return [
        (f"  {_fit_name(bar.name, name_width)} {' ' * asked}", ""),
        (_WAITING * (start - asked), "dim"),
        (bar.mark * (end - start), bar.style),
        (f"{' ' * (cells - end)} {duration(bar.seconds_shown):>8}", ""),
        (bar.note, bar.style),
    ]


def _fit_name(name: str, width: int) -> str:
    # The middle goes, since the names of one server's tools differ at the end.
    if cell_len(name) > width:
        head = name[: width // 2 - 1]
        tail = name[-((width - 1) // 2) :]
        name = f"{head}..{tail}"
    return set_cell_size(name, width)


def _verdict(round: RoundFinished) -> _Line:
    call = held_up_by(round)
    if call is None:
        return [("  no call held it up: all had ended before the reply did", "")]
    return [
        ("  held up by ", ""),
        (one_line(call.name), "bold"),
        (f": {duration(round.tool_wait)} of waiting after the reply", ""),
        (f" ({one_line(call.call_id)})", "dim"),
    ]


def _print(console: Console, lines: list[_Line]) -> None:
    # Segments skip rich's layout, which would take most of the time on a long file.
    marks = _TO_ASCII if console.options.ascii_only else {}
    segments = []
    for line in lines:
        segments += [
            Segment(text.translate(marks), Style.parse(style) if style else None)
            for text, style in line
            if text
        ]
        segments.append(Segment.line())
    console.print(Segments(segments), crop=False)
