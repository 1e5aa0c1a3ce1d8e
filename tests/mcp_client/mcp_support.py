"""The servers that the tests of the MCP client start."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import pytest
from support import results, scripted
from tool_support import use

from fanloop import Conversation
from fanloop.testing import call
from fanloop_tools.mcp import Server

BARE = str(Path(__file__).parents[1] / "mcp_servers" / "bare.py")
DESK = str(Path(__file__).parents[1] / "mcp_servers" / "desk.py")
OFFICIAL = str(Path(__file__).parents[1] / "mcp_servers" / "official.py")

# The mcp package leaves an event stream's generators to the garbage collector, and trio warns.
IGNORE_UNCLOSED_STREAMS = pytest.mark.filterwarnings(
    "ignore:Async generator '(httpx2|httpcore2):ResourceWarning"
)


def missing(reason):
    (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(reason)


def npm_server(name):
    """The path of node, and that of a published server, which .ci/run installs."""
    node = shutil.which("node") or missing("node is not installed")
    main = f"@modelcontextprotocol/server-{name}/dist/index.js"
    found = subprocess.run(
        [node, "-p", f"require.resolve('{main}')"], capture_output=True, text=True
    )
    if found.returncode:
        missing(f"the {name} server is not installed: source .ci/browser")
    return node, found.stdout.strip()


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


class Asked:
    """A run of one call, whose questions the test answers."""

    def __init__(self, tools, step):
        self.agent, self.model = scripted(step, "Done.", tools=tools)
        self.conversation = Conversation()
        self.scope = anyio.CancelScope()
        self._seen = set()
        self._news = anyio.Event()
        self._ended = anyio.Event()

    async def run(self):
        with self.scope:
            await self.agent.run(
                "Go.", conversation=self.conversation, on_event=lambda _: self._news.set()
            )
        self._ended.set()
        self._news.set()

    async def question(self):
        while not (
            new := [each for each in self.conversation.pending if each.id not in self._seen]
        ):
            assert not self._ended.is_set(), self.conversation.messages
            self._news = anyio.Event()
            await self._news.wait()
        self._seen.add(new[0].id)
        return new[0]

    async def answer(self, value):
        await self.conversation.answer((await self.question()).id, value)

    async def cancel(self):
        self.scope.cancel()
        await self._ended.wait()

    async def result(self):
        await self._ended.wait()
        return results(self.model.requests[1])[0]["content"]


@asynccontextmanager
async def asking(server):
    """Gives a function that starts a call in a conversation of its own."""

    def start(name, **arguments):
        asked = Asked(server.tools, call(name, **arguments))
        group.start_soon(asked.run)
        return asked

    with anyio.fail_after(30):
        async with server, anyio.create_task_group() as group:
            yield start


async def pid_of(server):
    return int((await use(server.tools, call(f"{server.name}__pid")))[0])
