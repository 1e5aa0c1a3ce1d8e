"""The servers that the tests of the MCP client start."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from tool_support import use

from fanloop.testing import call
from fanloop_tools.mcp import Server

BARE = str(Path(__file__).parents[1] / "mcp_servers" / "bare.py")
OFFICIAL = str(Path(__file__).parents[1] / "mcp_servers" / "official.py")

# The mcp package leaves an event stream's generators to the garbage collector, and trio warns.
IGNORE_UNCLOSED_STREAMS = pytest.mark.filterwarnings(
    "ignore:Async generator '(httpx2|httpcore2):ResourceWarning"
)


def missing(reason):
    (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(reason)


def listing(*entries, env=None, **options):
    """A bare server with these entries as its list. A string stands for a tool of that name."""
    entries = [{"name": each} if isinstance(each, str) else each for each in entries]
    return bare(env={"TOOLS": json.dumps(entries), **(env or {})}, **options)


def bare(*args, name="s", **options):
    return Server(name, command=sys.executable, args=["-S", BARE, *args], **options)


@contextmanager
def listening(*args, env=None):
    with subprocess.Popen(
        [sys.executable, *map(str, args)], stdout=subprocess.PIPE, env=env
    ) as process:
        try:
            port = int(process.stdout.readline())
            yield f"http://127.0.0.1:{port}/mcp", port
        finally:
            process.kill()


async def pid_of(server):
    return int((await use(server.tools, call(f"{server.name}__pid")))[0])
