"""Reads one line from the person at the terminal."""

import os
import sys
from collections.abc import Callable

if sys.platform != "win32":
    import termios


def read_line(put_question: Callable[[], None]) -> str | None:
    """Block until a line is typed. `None` if there is no keyboard, or its input has ended."""
    try:
        keyboard = _open_keyboard()
    except OSError:
        return None
    try:
        if sys.platform != "win32":
            # What was typed before the question is no answer to it.
            termios.tcflush(keyboard, termios.TCIFLUSH)
        put_question()
        line = os.read(keyboard, 65_536).decode(sys.stdin.encoding, "replace")
    finally:
        os.close(keyboard)
    return line.strip() if line.endswith("\n") else None


def _open_keyboard() -> int:
    """Stdin may be a pipe that held the prompt, and a pipe is never taken for a person."""
    if os.isatty(0):
        return os.dup(0)
    return os.open("CON" if sys.platform == "win32" else "/dev/tty", os.O_RDONLY)
