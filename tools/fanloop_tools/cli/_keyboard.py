"""Reads one line from the person at the terminal."""

import os
import select
import sys
import threading
from collections.abc import Callable

if sys.platform != "win32":
    import termios

_POLL_SECONDS = 0.1


def read_line(put_question: Callable[[], None], withdrawn: threading.Event) -> str | None:
    """Block until a line is typed. `None` if there is no keyboard, or its input has ended.

    Once `withdrawn` is set nothing is read, since the next line answers another question.
    """
    try:
        keyboard = _open_keyboard()
    except OSError:
        return None
    try:
        if sys.platform != "win32":
            # What was typed before the question is no answer to it.
            termios.tcflush(keyboard, termios.TCIFLUSH)
        put_question()
        while not (withdrawn.is_set() or _has_line(keyboard)):
            pass
        if withdrawn.is_set():
            return None
        line = os.read(keyboard, 65_536).decode(sys.stdin.encoding, "replace")
    finally:
        os.close(keyboard)
    return line.strip() if line.endswith("\n") else None


def _has_line(keyboard: int) -> bool:
    """Wait a moment for a line. Windows cannot tell, so there the read itself waits."""
    return sys.platform == "win32" or bool(select.select([keyboard], [], [], _POLL_SECONDS)[0])


def _open_keyboard() -> int:
    """Stdin may be a pipe that held the prompt, and a pipe is never taken for a person."""
    if os.isatty(0):
        return os.dup(0)
    return os.open("CON" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
