"""Helpers for the tests of the sandbox. Every file and server that they touch is their own."""

import os
import shutil
import subprocess
from functools import partial

import anyio
import pytest

from fanloop import ToolError
from fanloop_tools import Sandbox, shell_tool

NEEDS_BUBBLEWRAP = pytest.mark.skipif(
    not shutil.which("bwrap") and os.getenv("CI") != "true", reason="bubblewrap is not installed"
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".gitconfig").write_text("[user]\nname = Ann\nemail = ann@example.com\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


@pytest.fixture
def root(home):
    (home / "code/project").mkdir(parents=True)
    return home / "code/project"


def outside(folder, script):
    """Run a script as the user would."""
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def make_tool(root, *, timeout=60, **allowed):
    make = partial(shell_tool, root, sandbox=Sandbox(**allowed) if allowed else True)
    return await anyio.to_thread.run_sync(partial(make, timeout=timeout))


async def make_shell(root, **options):
    """A function that runs a command in one sandboxed tool, and gives errors after `error: `."""
    tool = await make_tool(root, **options)

    async def shell(command):
        try:
            return await tool(command=command)
        except ToolError as error:
            return f"error: {error}"

    return shell


def wait_for(name):
    """The part of a command that says that it has started, and waits for the test to make a file."""
    return f"touch started; until [ -e {name} ]; do sleep 0.01; done"
