"""Draws one round: the model's reply, and under it each call, on one time axis."""

from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from fanloop.events import CallTiming

from ._misses import Misses
from ._rounds import Ongoing, Round
from ._text import duration, one_line

COLOURS = {
    "ok": "green",
    "error": "red",
    "timeout": "red",
    "interrupted": "yellow",
    "discarded": "yellow",
    "paused": "yellow",
}
BACKGROUND_COLOUR = "magenta"
WAITING = "·"
STREAMING = "═"
RUNNING = "■"
_FROM_EARLIER = "<"
_TO_LATER = ">"
_TO_ASCII = str.maketrans({WAITING: ".", STREAMING: "=", RUNNING: "#"})
_NOTE_WIDTH = len(" 100.00 s interrupted")

_Piece = tuple[str, str]  # text and style
_Line = list[_Piece]


@dataclass(frozen=True, kw_only=True)
class Bar:
    """One row: a wait from `asked` to `start`, then work until `end`, in seconds into the round."""

    name: str
    asked: float
    start: float
    end: float
    mark: str
    style: str
    seconds_shown: float
    note: str = ""
    goes_on: bool = False


def draw_legend(console: Console) -> None:
    """Draw the line that says what each mark means."""
    line: _Line = []
    for mark, style, meaning in (
        (WAITING, "dim", "waiting"),
        (STREAMING, "blue", "reply streaming"),
        (RUNNING, "green", "call running"),
    ):
        line += [(mark * 3, style), (f" {meaning}  ", "dim")]
    line += [(_FROM_EARLIER + RUNNING + _TO_LATER, BACKGROUND_COLOUR), (" across rounds", "dim")]
    _print(console, [line])


def draw_round(console: Console, round: Round, suffix: str = "") -> None:
    """Draw a title that ends in `suffix`, the bars at the console's width, and who held it up."""
    event = round.event
    title = [(f"Round {event.round}{suffix}", "bold"), (f"  {duration(event.duration)}", "")]
    own_calls = [call for call in event.calls if call.start >= 0]
    if len(own_calls) > 1 and not round.ongoing:
        total = duration(sum(call.duration for call in own_calls))
        title.append((f"  {len(own_calls)} calls, with {total} of work between them", "dim"))
    draw_bars(console, title, _bars(round), event.duration)
    lines = []
    if event.calls or round.held_up_by():
        lines.append(_verdict(round))
    if round.misses:
        lines.append([(f"  {Misses.of(round.misses).describe()}", "yellow")])
    _print(console, [*lines, []])


def draw_bars(console: Console, title: _Line, bars: list[Bar], seconds: float) -> None:
    """Draw a title, and under it the bars on an axis of `seconds` at the console's width."""
    longest_name = max([10, *(cell_len(bar.name) for bar in bars)])
    name_width = min(longest_name, console.width // 3)
    cells = max(console.width - name_width - _NOTE_WIDTH - 3, 4)
    rows = [_row(bar, seconds=seconds, cells=cells, name_width=name_width) for bar in bars]
    _print(console, [title, *rows])


def _bars(round: Round) -> list[Bar]:
    event = round.event
    calls = [_finished_bar(call) for call in event.calls]
    calls += [_ongoing_bar(call, event.duration) for call in round.ongoing]
    calls.sort(key=lambda bar: bar.start)
    if not round.reply_end:  # a round that resumes calls has no reply
        return calls
    reply = Bar(
        name="model",
        asked=event.queued,
        start=event.queued + (event.first_token if event.streaming else 0),
        end=round.reply_end,
        mark=STREAMING if event.streaming else WAITING,
        style="blue",
        seconds_shown=event.first_token + event.streaming,
    )
    if not event.queued:
        return [reply, *calls]
    queue = Bar(
        name="queued",
        asked=0,
        start=0,
        end=event.queued,
        mark=WAITING,
        style="yellow",
        seconds_shown=event.queued,
    )
    return [queue, reply, *calls]


def _finished_bar(call: CallTiming) -> Bar:
    return Bar(
        name=one_line(call.name),
        asked=call.start - call.queued,
        start=call.start,
        end=call.start + call.duration,
        mark=RUNNING,
        style=COLOURS[call.outcome],
        seconds_shown=call.duration,
        note="" if call.outcome == "ok" else f" {call.outcome}",
    )


def _ongoing_bar(call: Ongoing, round_end: float) -> Bar:
    return Bar(
        name=one_line(call.name),
        asked=call.start,
        start=call.start,
        end=round_end,
        mark=RUNNING,
        style=BACKGROUND_COLOUR,
        seconds_shown=round_end - call.start,
        note=" so far",
        goes_on=True,
    )


def _row(bar: Bar, *, seconds: float, cells: int, name_width: int) -> _Line:
    """The bar on an axis of `cells` characters, which stands for `seconds`."""

    def cell_at(time: float) -> int:
        share = min(max(time / max(seconds, 1e-9), 0), 1)
        return int(share * cells + 0.5)

    start = min(cell_at(bar.start), cells - 1)
    end = max(cell_at(bar.end), start + 1)  # even an instant call gets a cell
    asked = min(cell_at(bar.asked), start)
    marks = [bar.mark] * (end - start)
    if bar.start < 0:
        marks[0] = _FROM_EARLIER
    if bar.goes_on:
        marks[-1] = _TO_LATER
    return [
        (f"  {_fit_name(bar.name, name_width)} {' ' * asked}", ""),
        (WAITING * (start - asked), "dim"),
        ("".join(marks), bar.style),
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


def _verdict(round: Round) -> _Line:
    call = round.held_up_by()
    if call is None:
        return [("  no call held it up after the reply", "")]
    return [
        ("  held up by ", ""),
        (one_line(call.name), "bold"),
        (f": {duration(round.event.tool_wait)} of waiting after the reply", ""),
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
