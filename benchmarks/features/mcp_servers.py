"""The cases of MCP."""

import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from fanloop.testing import call
from fanloop_tools.mcp import Server

from .common import agent_for, one_round

MCP_SERVER = Path(__file__).parents[2] / "tests" / "mcp_servers" / "official.py"
LIBRARY = Path(__file__).with_name("library.py")


@asynccontextmanager
async def mcp_calls(size, *, ordered=False, **where):
    """Calls keep their order unless the server marks their tool as read-only, as it does `text`."""
    step, expected = (call("s__plants"), "fern") if ordered else (call("s__text", size=9), "x" * 9)
    async with Server("s", **where) as server:
        yield partial(one_round, server.tools, [step] * size, expected)


@asynccontextmanager
async def mcp_over_http(size):
    with subprocess.Popen([sys.executable, MCP_SERVER, "0"], stdout=subprocess.PIPE) as process:
        try:
            async with mcp_calls(
                size, url=f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
            ) as run:
                yield run
        finally:
            process.kill()


@asynccontextmanager
async def in_a_library(action, size):
    arguments = [LIBRARY, str(size)]
    async with Server("s", command=sys.executable, args=arguments, resources=True) as server:
        yield partial(action, server, size)


async def list_and_read(server, size):
    assert len(await server.list_prompts()) == len(await server.list_resources()) == size
    assert (await server.get_prompt("ask_0", {"topic": "ferns"})).content
    calls = [call("s_list_resources"), call("s_read_resource", uri="notes://0")]
    await one_round(server.tools, calls, "notes://0")


async def change_the_list(server, size):
    name = f"new_{len(server.tools)}"
    steps = [call("s__add", name=name), call(f"s__{name}", topic="ferns"), "Done."]
    items = (await agent_for(*steps, tools=[server]).run("Go.")).conversation.transcript()
    assert [item.state for item in items if item.type == "call"] == ["ok", "ok"]


CASES = [
    (
        "MCP over stdio, one round",
        "calls",
        1,
        200,
        partial(mcp_calls, command=sys.executable, args=[MCP_SERVER]),
    ),
    (
        "MCP over stdio, one round in order",
        "calls",
        1,
        200,
        partial(mcp_calls, ordered=True, command=sys.executable, args=[MCP_SERVER]),
    ),
    ("MCP over HTTP, one round", "calls", 1, 200, mcp_over_http),
    (
        "MCP resources and prompts, listed and read",
        "of each",
        50,
        500,
        partial(in_a_library, list_and_read),
    ),
    (
        "An MCP server adds a tool, which is called",
        "tools",
        50,
        500,
        partial(in_a_library, change_the_list),
    ),
]
