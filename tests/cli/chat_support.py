"""Drives `fanloop chat` on a pseudo-terminal."""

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


def leave(terminal):
    terminal.type(CTRL_D)
    assert terminal.wait() == 0, terminal.text


def last_text(request):
    return request["messages"][-1]["content"][-1]["text"]
