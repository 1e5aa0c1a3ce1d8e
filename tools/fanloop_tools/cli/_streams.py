"""Keeps stdout and stderr for the view alone.

Tools, log handlers and MCP servers write where they please, some straight to the descriptors.
During a run those lead into a pipe, whose lines the view makes safe and sends to stderr.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, TypeVar

from ._views import View

_STDOUT = 1
_STDERR = 2
_MAX_LINE_CHARS = 65_536

V = TypeVar("V", bound=View)


@contextmanager
def take_over(make_view: Callable[[TextIO, TextIO], V]) -> Iterator[V]:
    """Give a view the real stdout and stderr. Inside the block, all else is written through it."""
    out = _duplicate(sys.stdout)
    err = _duplicate(sys.stderr)
    view = make_view(out, err)
    read_end, write_end = os.pipe()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.dup2(write_end, _STDOUT)
    os.dup2(write_end, _STDERR)
    os.close(write_end)
    relay = threading.Thread(target=_relay, args=(read_end, view), daemon=True)
    relay.start()
    try:
        yield view
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(out.fileno(), _STDOUT)
        os.dup2(err.fileno(), _STDERR)
        relay.join(timeout=1)  # a tool may have left a process behind that holds the pipe open
        try:
            view.close()
        finally:
            # Left open, Python 3.13 would report a broken pipe when the stream is collected.
            with suppress(BrokenPipeError):
                out.close()


def _duplicate(stream: TextIO) -> TextIO:
    # A narrow locale must not garble an answer that is saved to a file.
    encoding = stream.encoding if stream.isatty() else "utf-8"
    # The descriptor stays open, as the relay may outlive the block.
    descriptor = os.dup(stream.fileno())
    return open(descriptor, "w", encoding=encoding, errors="backslashreplace", closefd=False)


def _relay(read_end: int, view: View) -> None:
    with open(read_end, encoding=sys.stderr.encoding, errors="backslashreplace") as pipe:
        while line := pipe.readline(_MAX_LINE_CHARS):
            with suppress(OSError):  # with stderr gone, writers must still not block
                view.aside(line.removesuffix("\n"))
