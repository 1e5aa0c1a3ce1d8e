"""The live view of a run, for a terminal."""

import json
import os
import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import TextIO

from rich.text import Text

from fanloop import Event
from fanloop.events import ReplyDiscarded, ToolFinished
from fanloop.lowlevel import content_text

from ._text import duration, one_line, safe
from ._views import PipeAwareConsole, View
from ._waterfall import COLOURS, draw_round

_REDRAW_SECONDS = 0.1
_MAX_STATUS_LINES = 12
_OUTCOME_WIDTH = 17  # of an outcome and its time together


@dataclass
class _Activity:
    """A request or a call that is in progress, and so has a status line."""

    label: str
    began: float = field(default_factory=monotonic)
    progress: str = ""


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
        self._timelines = timelines
        # By run id and call id. A request has no call id.
        self._activities: dict[tuple[str, str | None], _Activity] = {}
        self._open_line_style: str | None = None
        self._reply_has_text = False
        self._status_height = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if self.console.is_interactive and out.isatty():
            threading.Thread(target=self._redraw_until_closed, daemon=True).start()

    def show(self, event: Event) -> None:
        """Show the calls of every agent, indented by depth, and the replies of the top one."""
        depth = 0
        while event.type == "subagent_event":
            depth += 1
            event = event.event
        with self._lock:
            self._show_call(event, indent="  " * depth)
            if depth == 0:
                self._show_reply(event)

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

    def ask(self, question: str) -> None:
        """Write a question, and leave the cursor after it."""
        with self._lock:
            self._flow(question, "bold")

    def answered(self) -> None:
        """The terminal has ended the question's line, by echoing Enter."""
        with self._lock:
            self._open_line_style = None

    def close(self) -> None:
        """Erase the status lines for good."""
        with self._lock:
            self._closed.set()
            self._make_room()

    def _show_call(self, event: Event, indent: str) -> None:
        if event.type == "tool_started":
            label = f"{indent}{one_line(event.name)} {_brief(event.input)}"
            self._activities[event.run_id, event.call_id] = _Activity(label)
            self._make_room()
        elif event.type == "tool_progress":
            activity = self._activities.get((event.run_id, event.call_id))
            if activity:
                activity.progress = _brief(event.data)
        elif event.type == "tool_finished":
            activity = self._activities.pop((event.run_id, event.call_id), None)
            label = activity.label if activity else one_line(event.name)
            self._print_cropped(_finished_line(label, event))

    def _show_reply(self, event: Event) -> None:
        if event.type == "request_started":
            self._activities[event.run_id, None] = _Activity("model")
            self._reply_has_text = False
        elif event.type == "request_finished":
            self._activities.pop((event.run_id, None), None)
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
            if self._timelines:
                self.console.line()
                draw_round(self.console, event)
        elif event.type == "run_finished":
            self._activities.clear()
            self._make_room()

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
        # rich would ask the standard descriptors for the size, which lead to a pipe during a run.
        if self._out.isatty():
            size = os.get_terminal_size(self._out.fileno())
            if size.columns and size.lines:
                self.console.size = (size.columns, size.lines)

    def _redraw_until_closed(self) -> None:
        """The redrawing thread, which takes the lock itself."""
        while not self._closed.wait(_REDRAW_SECONDS):
            with self._lock:
                if self._activities and self._open_line_style is None and not self._closed.is_set():
                    self._draw_status()

    def _draw_status(self) -> None:
        self._make_room()
        # Lines that have scrolled off the screen could not be erased.
        room = max(min(self.console.height - 3, _MAX_STATUS_LINES), 1)
        activities = list(self._activities.values())
        lines = [_status_line(activity) for activity in activities[:room]]
        if len(activities) > room:
            lines.append(Text(f"  and {len(activities) - room} more", "dim"))
        self._print_cropped(Text("\n").join(lines))
        self._status_height = len(lines)


def _status_line(activity: _Activity) -> Text:
    return Text.assemble(
        (f"  running {monotonic() - activity.began:>7.1f} s  ", "cyan"),
        activity.label,
        (f"  {activity.progress}", "dim"),
    )


def _finished_line(label: str, event: ToolFinished) -> Text:
    took = duration(event.duration).rjust(_OUTCOME_WIDTH - len(event.outcome) - 1)
    return Text.assemble(
        (f"  {event.outcome} {took}  ", COLOURS[event.outcome]),
        label,
        (f" -> {_brief(content_text(event.content))}", "dim"),
    )


def _brief(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return one_line(text, limit=200)
