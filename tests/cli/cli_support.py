"""Runs the `fanloop` command: in this process, as a process on pipes, or on a pseudo-terminal."""

import logging
import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import patch

import pytest

from fanloop_tools.cli import main

termios = pytest.importorskip("termios")

FANLOOP = str(Path(sys.executable).with_name("fanloop"))
PATIENCE = 60
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08[bold]x[/nothing] :smile:"
DEFUSED = r"\u001b]0;title\u0007\u001b[2J\u009b31m\u202e\b[bold]x[/nothing] :smile:"
# Colours, and erasing the status lines.
OWN_SEQUENCES = re.compile(r"\x1b\[[\d;]*m|\r\x1b\[\d+A\x1b\[J")
STORE = "--store", "chats.db", "--conversation", "one"
TOOLS = """
import os
import anyio
from fanloop import Agent, Context, tool

print("imported")

@tool(approval=True)
def delete(path: str) -> str:
    with open("deleted", "a") as log:
        log.write(path)
    return "gone"

@tool(external=True)
def ask(question: str) -> str: ...

@tool
def noisy(ctx: Context, text: str) -> str:
    print("printed", text)
    os.write(1, f"written {text}\\n".encode())
    ctx.progress(text)
    raise ValueError(text)

@tool
async def hang(ctx: Context) -> str:
    ctx.progress("half way")
    print("hanging")
    try:
        await anyio.sleep_forever()
    finally:
        open("cleaned", "w").close()

@tool(background_after=0)
async def watch() -> str:
    while not await anyio.Path("deleted").exists():
        await anyio.sleep(0.01)
    return "seen"

def helper(x: int) -> int: ...

researcher = Agent("small", tools=[noisy]).as_tool("researcher", "Researches.")
cleaner = Agent("small", tools=[delete]).as_tool("cleaner", "Cleans.")
"""


def spawn(*command, stdin=b""):
    """Run a program on pipes. Gives its exit code, stdout and stderr."""
    done = subprocess.run(
        command, input=stdin, capture_output=True, timeout=PATIENCE, start_new_session=True
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def fanloop(*args, stdin=b""):
    """As `spawn`, but in this process, which is put back as it was. No interpreter must start."""
    with ExitStack() as stack:
        given, out, err = (stack.enter_context(TemporaryFile()) for _ in range(3))
        given.write(stdin)
        given.seek(0)
        with ExitStack() as undo:
            _isolate(undo)
            undo.enter_context(patch("sys.argv", ["fanloop", *args]))
            undo.enter_context(patch("sys.stdin", _redirect(undo, 0, given, "r")))
            undo.enter_context(redirect_stdout(_redirect(undo, 1, out, "w")))
            undo.enter_context(redirect_stderr(_redirect(undo, 2, err, "w")))
            with pytest.raises(SystemExit) as ending:
                main()
        out.seek(0)
        err.seek(0)
        return ending.value.code, out.read().decode(), err.read().decode()


def _redirect(undo, descriptor, file, mode):
    saved = os.dup(descriptor)
    undo.callback(os.close, saved)
    undo.callback(os.dup2, saved, descriptor)
    os.dup2(file.fileno(), descriptor)
    return undo.enter_context(open(descriptor, mode, encoding="utf-8", closefd=False))


def _isolate(undo):
    undo.enter_context(patch.dict(os.environ))
    undo.enter_context(patch("sys.path", list(sys.path)))
    for number in (signal.SIGINT, signal.SIGTERM):
        undo.callback(signal.signal, number, signal.getsignal(number))
    logger = logging.getLogger("fanloop")
    undo.callback(logger.setLevel, logger.level)
    # Away from pytest's handlers, log lines go to stderr as they do for a user.
    undo.enter_context(patch.object(logger, "propagate", False))
    for file in Path().glob("*.py"):
        undo.callback(sys.modules.pop, file.stem, None)


def assert_inert(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text.replace("\r\n", "\n"))


class Terminal:
    """The command on a pseudo-terminal that controls it, so that Ctrl-C becomes a signal."""

    def __init__(self, *args, **streams):
        self.fd, child = os.openpty()
        termios.tcsetwinsize(child, (40, 200))
        take = (
            "import fcntl, os, sys, termios; fcntl.ioctl(2, termios.TIOCSCTTY); "
            "os.execv(sys.argv[1], sys.argv[1:])"
        )
        streams = {"stdin": child, "stdout": child, "stderr": child, **streams}
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", take, FANLOOP, *args], start_new_session=True, **streams
        )
        os.close(child)
        self.raw = b""
        self.seen = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self.fd)

    @property
    def text(self):
        return OWN_SEQUENCES.sub("", self.raw.decode(errors="ignore"))

    def read(self):
        assert select.select([self.fd], [], [], PATIENCE)[0], self.text
        try:
            data = os.read(self.fd, 65536)
        except OSError:
            data = b""
        self.raw += data
        return data

    def expect(self, text):
        deadline = time.monotonic() + PATIENCE  # a running call is redrawn, so reads never time out
        while text not in self.text[self.seen :]:
            assert self.read() and time.monotonic() < deadline, self.text
        self.seen = self.text.index(text, self.seen) + len(text)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def hang_up(self):
        """Close the terminal, as closing its window does, and wait for the command to end."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self.fd)
        return self.process.wait(PATIENCE)

    def wait(self):
        while self.read():
            pass
        return self.process.wait(PATIENCE)
