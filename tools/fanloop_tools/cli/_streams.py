"""Keeps stdout and stderr for the view alone.

Tools, log handlers and MCP servers write where they please, some straight to the descriptors. During a run those
lead into a pipe, whose lines the view makes safe and sends to stderr.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, TypeVar

from ._views import AnswerOnly

View = TypeVar("View", bound=AnswerOnly)


@contextmanager
def take_over(make_view: Callable[[TextIO, TextIO], View]) -> Iterator[View]:
    out, err = _copy(sys.stdout), _copy(sys.stderr)
    view = make_view(out, err)
    read, write = os.pipe()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.dup2(write, 1)
    os.dup2(write, 2)
    os.close(write)
    relay = threading.Thread(target=_relay, args=(read, view), daemon=True)
    relay.start()
    try:
        yield view
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        relay.join(1)  # a tool may have left a process behind that holds the pipe open
        try:
            view.close()
        finally:
            with suppress(
                BrokenPipeError
            ):  # or Python 3.13 reports it when the stream is collected
                out.close()


def _copy(stream: TextIO) -> TextIO:
    encoding = (
        stream.encoding if stream.isatty() else "utf-8"
    )  # a narrow locale must not garble a saved answer
    # The descriptor stays open, as the relay may outlive the block.
    return open(
        os.dup(stream.fileno()), "w", encoding=encoding, errors="backslashreplace", closefd=False
    )


def _relay(read: int, view: AnswerOnly) -> None:
    with open(read, encoding=sys.stderr.encoding, errors="backslashreplace") as pipe:
        while line := pipe.readline(65_536):
            with suppress(OSError):  # with stderr gone, writers must still not block
                view.aside(line.removesuffix("\n"))
