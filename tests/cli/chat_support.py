"""Drives `fanloop chat` on a pseudo-terminal."""

import re

from cli_support import Terminal

CTRL_C = "\x03"
CTRL_D = "\x04"


def open_chat(*options):
    terminal = Terminal("chat", *options)
    terminal.expect("Ctrl-D leaves")
    return terminal


def say(terminal, keys, *, then):
    terminal.type(keys + "\r")
    terminal.expect(then)


def finish(terminal, keys, *, answer):
    """As `say`, and then waits for the blank line after the turn. A redraw has two returns."""
    say(terminal, keys, then=f"{answer}\r\n")
    while not re.search(r"(?<!\r)\r\n", terminal.text[terminal.seen :]):
        assert terminal.read(), terminal.text


def leave(terminal):
    terminal.type(CTRL_D)
    assert terminal.wait() == 0, terminal.text


def last_text(request):
    return request["messages"][-1]["content"][-1]["text"]
