"""What a view of a run is, and the two views for a pipe. `_screen` has the one for a terminal."""

import os
from typing import ClassVar, TextIO

from rich.console import Console

from fanloop import Event

from ._text import safe


class View:
    """Owns stdout and stderr while a run lasts, and writes only safe text to them.

    Its methods may block, as on a full pipe, so the event loop calls them in threads.

    Attributes:
        may_block: False if `show` never waits, and so needs no thread.
    """

    may_block: ClassVar[bool] = True

    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out = out
        self._err = err

    def show(self, event: Event) -> None:
        """Show an event as it happens."""

    def answer(self, text: str) -> None:
        """Write the answer, once the run has ended."""
        print(safe(text), end="" if text.endswith("\n") else "\n", file=self._out, flush=True)

    def aside(self, line: str) -> None:
        """Write a line to stderr, such as a log's or a subprocess's."""
        print(safe(line), file=self._err, flush=True)

    def close(self) -> None:
        """Leave the streams ready for whatever is written next."""


class AnswerOnly(View):
    """Writes nothing before the run ends, since text that has gone down a pipe stays there."""

    may_block = False


class JsonLines(View):
    """Writes each event as a line of JSON, and nothing else to stdout."""

    def show(self, event: Event) -> None:
        """Write the event in UTF-8, whatever the locale."""
        self._out.buffer.write(safe(event.to_json()).encode() + b"\n")
        self._out.flush()

    def answer(self, text: str) -> None:
        """Write nothing: the answer is in the events."""


class PipeAwareConsole(Console):
    """A console that leaves a broken pipe to the command."""

    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which here means a bug."""
        raise BrokenPipeError


def fit_to(console: Console, stream: TextIO) -> None:
    """Give a console its terminal's size. rich asks the standard descriptors, which are a pipe."""
    if stream.isatty():
        size = os.get_terminal_size(stream.fileno())
        if size.columns and size.lines:
            console.size = (size.columns, size.lines)
