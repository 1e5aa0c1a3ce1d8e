"""The live view of a run, for a terminal."""

import enum
import json
import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TextIO

from anyio import to_thread
from rich.text import Text

from fanloop import Event
from fanloop.events import ReplyDiscarded, ToolInputDelta
from fanloop.lowlevel import content_text

from ._keyboard import read_line
from ._misses import Misses
from ._rounds import RoundCollector
from ._text import duration, one_line, safe
from ._todos import todo_lines
from ._views import PipeAwareConsole, View, fit_to
from ._waterfall import BACKGROUND_COLOUR, COLOURS, draw_round

_REDRAW_SECONDS = 0.1
_MAX_STATUS_LINES = 12
_NOTICEABLE_WAIT = 0.5  # seconds in the queue, from which on a request gets a line
_OUTCOME_WIDTH = 17  # of an outcome and its time together


class _Stage(enum.Enum):
    """How far an activity is. The value is the word in its status line."""

    WAITING = "waiting"
    WRITING = "writing"
    RUNNING = "running"
    BACKGROUND = "background"


@dataclass
class _Activity:
    """A request or a call that is in progress, and so has a status line."""

    label: str
    stage: _Stage = _Stage.RUNNING
    input_length: int = 0
    began: float = field(default_factory=monotonic)
    progress: str = ""
    todos: list[Text] | None = None


class Screen(View):
    """Text flows as it comes. Below it, a few status lines say what is in progress.

    At any moment the screen ends in an unfinished line of text, or in status lines, or in neither.
    `_make_room` ends the one or erases the other before anything else is written. A thread redraws
    the status lines, so every public method takes the lock, and every private one expects it held.

    Args:
        timelines: Also draw each round when it ends.
    """

    def __init__(self, out: TextIO, err: TextIO, *, timelines: bool = False) -> None:
        super().__init__(out, err)
        self.console = PipeAwareConsole(file=out, markup=False, emoji=False, highlight=False)
        self._rounds = RoundCollector() if timelines else None
        self._sources: dict[str, None] = {}  # that the streaming reply has cited, in order
        self._question: str | None = None
        # By run id and call id. A request has no call id.
        self._activities: dict[tuple[str, str | None], _Activity] = {}
        self._open_line_style: str | None = None
        self._reply_has_text = False
        self._status_height = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._start_redrawing()

    def show(self, event: Event) -> None:
        """Show the calls of every agent, indented by depth, and the replies of the top one."""
        depth = 0
        while event.type == "subagent_event":
            depth += 1
            event = event.event
        with self._lock:
            self._show_call(event, indent="  " * depth)
            self._show_request(event, indent="  " * depth)
            if depth == 0:
                self._show_waiting(event)
                self._show_reply(event)
            if self._question and self._open_line_style is None:
                self._flow(self._question, "bold")  # a background call has written over it

    def answer(self, text: str) -> None:
        """Write the answer unless it has streamed, as that of a finished conversation has not."""
        with self._lock:
            if not self._reply_has_text:
                super().answer(text)

    def aside(self, line: str) -> None:
        """Write a line to stderr, above the status lines."""
        with self._lock:
            self._make_room()
            super().aside(line)

    def say(self, text: str, style: str = "") -> None:
        """Write a line in full. The terminal wraps it."""
        with self._lock:
            self._make_room()
            self.console.out(safe(text), style=style)

    def show_earlier_call(self, name: str, input: dict[str, Any], *, state: str) -> None:
        """Write a call from a conversation's transcript."""
        line = f"  {state:<{_OUTCOME_WIDTH}}  {one_line(name)} {_brief(input)}"
        todos = todo_lines(name, input) if state == "ok" else None
        with self._lock:
            self._print_cropped(Text("\n").join(todos) if todos else Text(line, "dim"))

    async def ask(self, question: str) -> str | None:
        """The line that somebody types in answer, or `None` if nobody can.

        Cancellation leaves the question unanswered.
        """

        withdrawn = threading.Event()

        def put_question() -> None:
            with self._lock:
                if not withdrawn.is_set():
                    self._question = question
                    self._flow(question, "bold")

        try:
            line = await to_thread.run_sync(
                read_line, put_question, withdrawn, abandon_on_cancel=True
            )
        finally:
            withdrawn.set()
            self._question = None
        if line is not None:
            await to_thread.run_sync(self._note_echo)
        return line

    def close(self) -> None:
        """Erase the status lines for good."""
        with self._lock:
            self._closed.set()
            self._make_room()

    def _note_echo(self) -> None:
        """The terminal has ended the question's line, by echoing Enter. This takes the lock."""
        with self._lock:
            self._open_line_style = None

    def _show_call(self, event: Event, indent: str) -> None:
        if event.type == "tool_input_delta":
            self._show_input(event, indent)
        elif event.type == "request_finished":
            self._activities = {
                key: activity
                for key, activity in self._activities.items()
                if key[0] != event.run_id or activity.stage is not _Stage.WRITING
            }
        elif event.type == "tool_started" or event.type == "server_tool_started":
            todos = todo_lines(event.name, event.input, indent)
            label = f"{indent}{one_line(event.name)}{'' if todos else ' ' + _brief(event.input)}"
            self._activities[event.run_id, event.call_id] = _Activity(label, todos=todos)
            self._make_room()
        elif event.type == "tool_progress":
            if activity := self._activities.get((event.run_id, event.call_id)):
                activity.progress = _latest(event.data) or activity.progress
        elif event.type == "tool_backgrounded":
            # One that is still queued has no status line yet.
            activity = self._activities.get((event.run_id, event.call_id))
            activity = activity or _Activity(f"{indent}{one_line(event.name)}")
            activity.stage = _Stage.BACKGROUND
            heading = f"  {'to the background':<{_OUTCOME_WIDTH}}  "
            self._print_cropped(Text.assemble((heading, BACKGROUND_COLOUR), activity.label))
        elif event.type == "tool_finished":
            activity = self._activities.pop((event.run_id, event.call_id), None)
            label = activity.label if activity else f"{indent}{one_line(event.name)}"
            if activity and activity.todos and event.outcome == "ok":
                self._print_cropped(Text("\n").join(activity.todos))
            else:
                result = content_text(event.content)
                self._show_finished(label, event.outcome, event.duration, result)
        elif event.type == "server_tool_finished":
            activity = self._activities.pop((event.run_id, event.call_id), None)
            activity = activity or _Activity(f"{indent}{one_line(event.name)}")
            outcome = "error" if event.is_error else "ok"
            took = monotonic() - activity.began
            result = _server_result(event.content)
            self._show_finished(activity.label, outcome, took, result)

    def _show_finished(self, label: str, outcome: str, seconds: float, result: str) -> None:
        heading = _heading(outcome, duration(seconds))
        ending = f" -> {_brief(result)}" if result else ""
        call = Text(label)
        if outcome != "ok":
            # A long input must not hide what went wrong.
            room = self.console.width - len(heading)
            call.truncate(max(room - len(ending), room // 3), overflow="crop")
        self._print_cropped(Text.assemble((heading, COLOURS[outcome]), call, (ending, "dim")))

    def _show_input(self, event: ToolInputDelta, indent: str) -> None:
        key = (event.run_id, event.call_id)
        if key not in self._activities:
            self._activities[key] = _Activity(f"{indent}{one_line(event.name)}", _Stage.WRITING)
            self._make_room()
        activity = self._activities[key]
        activity.input_length += len(event.text)
        activity.progress = f"{activity.input_length:,} characters"

    def _show_request(self, event: Event, indent: str) -> None:
        """Write a line for a wait in the queue, and for a refresh or a miss of the cache."""
        if event.type == "request_started" and event.queued >= _NOTICEABLE_WAIT:
            heading = _heading("queued", duration(event.queued))
            self._print_cropped(Text.assemble((heading, "yellow"), f"{indent}model"))
        elif event.type == "cache_refreshed":
            price = "" if event.usd is None else f", ${event.usd:.4f}"
            line = f"  {indent}cache kept warm: {event.usage.total_tokens:,} tokens{price}"
            self._print_cropped(Text(line, "dim"))
        elif event.type == "cache_missed":
            self._make_room()
            self.console.print(f"  {indent}{Misses.of([event]).describe()}", style="yellow")

    def _show_waiting(self, event: Event) -> None:
        """Keep a status line for a request that is due and is not yet sent."""
        key = (event.run_id, None)
        is_retry = event.type == "reply_discarded" and event.retry_in is not None
        if is_retry or event.type in ("round_started", "history_compacted"):
            self._activities[key] = _Activity("model", _Stage.WAITING)
        elif event.type in ("tool_started", "round_finished"):  # a resumed round has no request
            activity = self._activities.get(key)
            if activity and activity.stage is _Stage.WAITING:
                del self._activities[key]

    def _show_reply(self, event: Event) -> None:
        if event.type == "request_started":
            self._activities[event.run_id, None] = _Activity("model")
            self._reply_has_text = False
        elif event.type == "request_finished":
            self._activities.pop((event.run_id, None), None)
            for source in self._sources if event.stop_reason else ():
                self._print_cropped(Text(f"  source: {source}", "dim"))
            self._sources.clear()
        elif event.type == "citation":
            self._sources[_source_of(event.citation)] = None
        elif event.type == "text_delta":
            self._reply_has_text = True
            self._flow(event.text, "")
        elif event.type == "thinking_delta":
            self._flow(event.text, "dim italic")
        elif event.type == "reply_discarded":
            self._show_discarded(event)
        elif event.type == "history_compacted":
            notice = f"The first {event.replaced} messages were summarised."
            self._print_cropped(Text(notice, "dim"))
        elif event.type == "round_finished":
            self._make_room()
        elif event.type == "run_finished":
            self._activities.clear()
            self._make_room()
        if self._rounds and (round := self._rounds.add(event)):
            self.console.line()
            draw_round(self.console, round)

    def _show_discarded(self, event: ReplyDiscarded) -> None:
        what = "The reply above is discarded" if self._reply_has_text else "No reply"
        notice = f"{what} ({one_line(event.reason)})."
        if event.retry_in is not None:
            notice += f" Trying again in {duration(event.retry_in)}."
        self._reply_has_text = False
        self._make_room()
        self.console.print(notice, style="yellow")

    def _flow(self, text: str, style: str) -> None:
        """Add text to the open line if that has the same style, and otherwise begin a new line."""
        text = safe(text.replace("\r", ""))
        if not text:
            return
        if self._open_line_style != style:
            self._make_room()
        if style:
            self.console.out(text, style=style, end="")
        else:
            print(text, end="", file=self._out, flush=True)
        self._open_line_style = None if text.endswith("\n") else style

    def _print_cropped(self, text: Text) -> None:
        self._make_room()
        ascii_only = self.console.options.ascii_only
        self.console.print(text, no_wrap=True, overflow="crop" if ascii_only else "ellipsis")

    def _make_room(self) -> None:
        """Leave the cursor at the start of an empty line, with nothing below it."""
        if self._open_line_style is not None:
            self._out.write("\n")
        elif self._status_height:
            self._out.write(f"\r\x1b[{self._status_height}A\x1b[J")  # go up, and erase below
        self._out.flush()
        self._open_line_style = None
        self._status_height = 0
        fit_to(self.console, self._out)

    def _start_redrawing(self) -> None:
        if self.console.is_interactive and self._out.isatty():
            threading.Thread(target=self._redraw_until_closed, daemon=True).start()

    def _redraw_until_closed(self) -> None:
        """The redrawing thread, which takes the lock itself."""
        while not self._closed.wait(_REDRAW_SECONDS):
            with self._lock:
                if self._activities and self._open_line_style is None and not self._closed.is_set():
                    self._draw_status()

    def _draw_status(self) -> None:
        self._make_room()
        lines = self._status_lines()
        self._print_cropped(Text("\n").join(lines))
        self._status_height = len(lines)

    def _status_lines(self) -> list[Text]:
        # Lines that have scrolled off the screen could not be erased.
        room = max(min(self.console.height - 3, _MAX_STATUS_LINES), 1)
        activities = list(self._activities.values())
        lines = [_status_line(activity, self.console.width) for activity in activities[:room]]
        if len(activities) > room:
            lines.append(Text(f"  and {len(activities) - room} more", "dim"))
        return lines


def _status_line(activity: _Activity, width: int) -> Text:
    label = Text(activity.label)
    if activity.progress:
        label.truncate(width // 3, overflow="crop")  # or a long input would hide the news
    colour = BACKGROUND_COLOUR if activity.stage is _Stage.BACKGROUND else "cyan"
    return Text.assemble(
        (_heading(activity.stage.value, f"{monotonic() - activity.began:.1f} s"), colour),
        label,
        (f"  {activity.progress}", "dim"),
    )


def _heading(word: str, time: str) -> str:
    return f"  {word} {time.rjust(_OUTCOME_WIDTH - len(word) - 1)}  "


def _latest(progress: object) -> str:
    """Of a report in several lines, such as a command's output, the last one is the news."""
    if isinstance(progress, str):
        return _brief("".join(progress.strip().splitlines()[-1:]))
    return _brief(progress)


def _server_result(content: object) -> str:
    if isinstance(content, list):
        return f"{len(content)} result{'' if len(content) == 1 else 's'}"
    return _brief(content) if content else ""


def _source_of(citation: dict[str, Any]) -> str:
    fields = ("title", "document_title", "url", "source")
    names = [str(citation[field]) for field in fields if citation.get(field)]
    return one_line(" ".join(names) or str(citation.get("cited_text")))


def _brief(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return one_line(text, limit=200)
