"""The ways to show a run: only its answer, its events as JSON Lines, or a live screen.

A view's methods may block, as on a full pipe, so they are called in threads.
"""

import json
import os
import threading
from time import monotonic
from typing import TextIO

from rich.console import Console
from rich.text import Text

from fanloop import Event
from fanloop.events import ToolFinished

from ._text import duration, one_line, safe
from ._waterfall import COLOURS, draw_round


class Output(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means a bug


class AnswerOnly:
    """Nothing is written before the run ends, since text that has gone down a pipe cannot be taken back."""

    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out, self._err = out, err

    def show(self, event: Event) -> None:
        pass

    def answer(self, text: str) -> None:
        print(safe(text), end="" if text.endswith("\n") else "\n", file=self._out, flush=True)

    def aside(self, line: str) -> None:
        """A line for stderr, such as a log's or a subprocess's."""
        print(safe(line), file=self._err, flush=True)

    def close(self) -> None:
        pass


class JsonLines(AnswerOnly):
    def show(self, event: Event) -> None:
        # JSON is UTF-8, whatever the locale.
        self._out.buffer.write(safe(event.to_json()).encode() + b"\n")
        self._out.flush()

    def answer(self, text: str) -> None:
        pass


class Screen(AnswerOnly):
    """Text flows as it comes. Below it, a few lines say what is in progress, and are erased before each write."""

    def __init__(self, out: TextIO, err: TextIO, *, timelines: bool = False) -> None:
        super().__init__(out, err)
        self.console = Output(file=out, markup=False, emoji=False, highlight=False)
        self._timelines = timelines
        self._busy: dict[
            tuple[str, str], tuple[str, float]
        ] = {}  # by run and call: a label, and when it began
        self._progress: dict[tuple[str, str], str] = {}
        self._flowing: str | None = None  # the style of an unfinished line
        self._has_text = False  # of the latest reply
        self._status_height = 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        if self.console.is_interactive and out.isatty():
            threading.Thread(target=self._tick, daemon=True).start()

    def show(self, event: Event) -> None:
        depth = 0
        while event.type == "subagent_event":
            depth, event = depth + 1, event.event
        with self._lock:
            self._show_call(event, "  " * depth)
            if not depth:
                self._show_reply(event)

    def answer(self, text: str) -> None:
        if not self._has_text:  # a finished conversation gives its answer again with no reply
            super().answer(text)

    def aside(self, line: str) -> None:
        with self._lock:
            self._make_room()
            super().aside(line)

    def say(self, text: str, style: str = "") -> None:
        """Write a line in full. The terminal wraps it."""
        with self._lock:
            self._make_room()
            self.console.out(safe(text), style=style)

    def ask(self, question: str) -> None:
        with self._lock:
            self._flow(question, "bold")

    def answered(self) -> None:
        """The terminal has ended the question's line, by echoing Enter."""
        with self._lock:
            self._flowing = None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._make_room()

    def _show_call(self, event: Event, indent: str) -> None:
        if event.type == "tool_started":
            label = f"{indent}{one_line(event.name)} {_brief(event.input)}"
            self._busy[event.run_id, event.call_id] = label, monotonic()
            self._make_room()
        elif event.type == "tool_progress":
            self._progress[event.run_id, event.call_id] = _brief(event.data)
        elif event.type == "tool_finished":
            self._progress.pop((event.run_id, event.call_id), None)
            label, _ = self._busy.pop((event.run_id, event.call_id), (one_line(event.name), 0))
            self._make_room()
            self._line(_finished(label, event))

    def _show_reply(self, event: Event) -> None:
        waiting = event.run_id, ""
        if event.type == "request_started":
            self._busy[waiting], self._has_text = ("model", monotonic()), False
        elif event.type == "request_finished":
            self._busy.pop(waiting, None)
        elif event.type == "text_delta":
            self._has_text = True
            self._flow(event.text, "")
        elif event.type == "thinking_delta":
            self._flow(event.text, "dim italic")
        elif event.type == "reply_discarded":
            what = "The reply above is discarded" if self._has_text else "No reply"
            again = (
                "" if event.retry_in is None else f" Trying again in {duration(event.retry_in)}."
            )
            self._has_text = False
            self._make_room()
            self.console.print(f"{what} ({one_line(event.reason)}).{again}", style="yellow")
        elif event.type == "history_compacted":
            self._make_room()
            self._line(Text(f"The first {event.replaced} messages were summarised.", "dim"))
        elif event.type == "round_finished":
            self._make_room()
            if self._timelines:
                self.console.line()
                draw_round(self.console, event)
        elif event.type == "run_finished":
            self._busy.clear()
            self._make_room()

    def _flow(self, text: str, style: str) -> None:
        if not (text := safe(text.replace("\r", ""))):
            return
        if self._flowing != style:
            self._make_room()
        if style:
            self.console.out(text, style=style, end="")
        else:
            print(text, end="", file=self._out, flush=True)
        self._flowing = None if text.endswith("\n") else style

    def _line(self, text: Text) -> None:
        self.console.print(
            text, no_wrap=True, overflow="crop" if self.console.options.ascii_only else "ellipsis"
        )

    def _make_room(self) -> None:
        """Leave the cursor at the start of an empty line, with nothing below it."""
        if self._flowing is not None:
            self._out.write("\n")
        elif self._status_height:
            self._out.write(f"\r\x1b[{self._status_height}A\x1b[J")
        self._out.flush()
        self._flowing, self._status_height = None, 0
        # rich would ask the standard descriptors, which lead to a pipe during a run.
        if self._out.isatty() and all(size := os.get_terminal_size(self._out.fileno())):
            self.console.size = size.columns, size.lines

    def _tick(self) -> None:
        while not self._closed.wait(0.1):
            with self._lock:
                if self._busy and self._flowing is None and not self._closed.is_set():
                    self._draw_status()

    def _draw_status(self) -> None:
        self._make_room()
        now, room = monotonic(), max(min(self.console.height - 3, 12), 1)
        lines = []
        for key, (label, began) in list(self._busy.items())[:room]:
            state = (f"  {'running':<8}{now - began:>7.1f} s  ", "cyan")
            lines.append(Text.assemble(state, label, (f"  {self._progress.get(key, '')}", "dim")))
        if len(self._busy) > room:
            lines.append(Text(f"  and {len(self._busy) - room} more", "dim"))
        self._line(Text("\n").join(lines))
        self._status_height = len(lines)


def _brief(value: object) -> str:
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 200)


def _finished(label: str, event: ToolFinished) -> Text:
    state = (
        f"  {event.outcome} {duration(event.duration):>{15 - len(event.outcome) + 1}}  ",
        COLOURS[event.outcome],
    )
    content = event.content
    if not isinstance(content, str):
        content = " ".join(str(block.get("text", f"({block['type']})")) for block in content)
    return Text.assemble(state, label, (f" -> {_brief(content)}", "dim"))
