"""Times each feature through `agent.run`, on a small and a large input: `python -m benchmarks.features`.

The scripted model answers at once and in process, so its work is in the times, as is that of an MCP server's process.
A time is the median of several runs after one to warm up. Every run's outcome is checked.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from pydantic import BaseModel

from fanloop import Agent, Budget, tool
from fanloop.testing import Reply, ScriptedModel, call
from fanloop_tools import calculator, file_tools, shell_tool
from fanloop_tools.mcp import Server

MODEL = "claude-sonnet-5-6"
MCP_SERVER = Path(__file__).parents[1] / "tests" / "mcp_servers" / "official.py"
LINE = "The quick brown fox jumps over the lazy dog again.\n"


class Row(BaseModel):
    id: int
    name: str


class Table(BaseModel):
    rows: list[Row]


@tool(read_only=True)
async def fetch() -> str:
    return "x" * 300


def agent_for(*steps, respond=None, window=None, **settings):
    model = ScriptedModel(
        *steps, respond=respond, context_window=window, record=False, strict=False
    )
    return Agent(
        MODEL, client=model.client(), max_rounds=10_000, max_parallel_calls=256, **settings
    )


async def one_round(tools, calls, expected):
    agent = agent_for(Reply(*calls, delta_size=4096), "Done.", tools=tools)
    results = (await agent.run("Go.")).conversation.messages[2]["content"]
    assert len(results) == len(calls)
    assert not any(each.get("is_error") for each in results), results[0]
    # Calls of another tool than the last call's only prepare for it.
    for made, result in zip(calls, results, strict=True):
        assert made["name"] != calls[-1]["name"] or expected in result["content"], result


async def subagents(size):
    def respond(request):
        return call("fetch") if len(request["messages"]) == 1 else "Found."

    child = agent_for(respond=respond, tools=[fetch]).as_tool("child", "Finds things.")
    await one_round([child], [call("child", task="Find it.")] * size, "Found.")


async def typed_output(size):
    text = json.dumps({"rows": [{"id": n, "name": f"row {n}"} for n in range(size)]})
    assert (
        len((await agent_for(Reply(text, delta_size=256), output=Table).run("Go.")).output.rows)
        == size
    )


async def rounds(size, **settings):
    result = await agent_for(*[call("fetch")] * size, "Done.", tools=[fetch], **settings).run("Go.")
    assert result.usage.requests == size + 1


async def pass_on(subject, next):
    return await next(subject)


async def compaction(size):
    asked, summaries = count(), []

    def respond(request):
        if not request.get("tools"):
            summaries.append(None)
            return "The notes so far."
        return call("fetch") if next(asked) < size else "Done."

    assert (await agent_for(respond=respond, window=1000, tools=[fetch]).run("Go.")).text == "Done."
    assert summaries


async def calculate(size):
    await one_round(
        [calculator], [call("calculator", expression="(17.5 + 4) * 2 ** 10")] * size, "22016"
    )


def plain(run, **settings):
    """A case that needs no setting up. A case is a context manager that gives the function to time."""

    @asynccontextmanager
    async def case(size):
        yield partial(run, size, **settings)

    return case


@asynccontextmanager
async def mcp_calls(size, **where):
    async with Server("s", **where) as server:
        yield partial(one_round, server.tools, [call("s__text", size=100)] * size, "x" * 100)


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
async def in_a_tree(step, size):
    with TemporaryDirectory() as root:
        for n in range(size):
            (folder := Path(root, f"{n // 100:03}")).mkdir(exist_ok=True)
            (folder / f"{n}.txt").write_text(LINE * 40)
        (folder / "last.md").write_text("needle 7\n")
        yield partial(one_round, file_tools(root), [step], "last.md")


@asynccontextmanager
async def in_a_file(make_calls, expected, size):
    with TemporaryDirectory() as root:
        Path(root, "f").write_text(LINE * (size - 1) + "needle\n", newline="\r\n")
        yield partial(one_round, file_tools(root), make_calls(size), expected)


@asynccontextmanager
async def shell(size):
    command = f"head -c {size} /dev/zero | tr '\\0' x; echo end"
    yield partial(one_round, [shell_tool(approval=False)], [call("shell", command=command)], "xend")


def read_end(size):
    return [call("read_file", path="f", start_line=max(1, size - 9))]


def write(size):
    # A file that has not been read may not be overwritten.
    read = call("read_file", path="f", line_count=1)
    return [read, call("write_file", path="f", content=LINE * size)]


def edit(_):
    return [call("edit_file", path="f", old_text="needle", new_text="needle")]


# The feature, its unit, the small and the large size, and the case.
CASES = [
    ("Sub-agents at once, two requests each", "sub-agents", 1, 100, plain(subagents)),
    ("Typed output", "rows", 1, 10_000, plain(typed_output)),
    ("Plain run, to compare with the next four", "rounds", 10, 200, plain(rounds)),
    (
        "Budget of tokens and seconds",
        "rounds",
        10,
        200,
        plain(rounds, budget=Budget(tokens=10**9, seconds=600)),
    ),
    ("Budget of money", "rounds", 10, 200, plain(rounds, budget=Budget(usd=1000))),
    (
        "Five model and five tool middleware",
        "rounds",
        10,
        200,
        plain(rounds, model_middleware=[pass_on] * 5, tool_middleware=[pass_on] * 5),
    ),
    ("Compaction, window of 1,000 tokens", "rounds", 10, 500, plain(compaction)),
    (
        "MCP over stdio, one round",
        "calls",
        1,
        200,
        partial(mcp_calls, command=sys.executable, args=[MCP_SERVER]),
    ),
    ("MCP over HTTP, one round", "calls", 1, 200, mcp_over_http),
    (
        "Search, 2 kB a file",
        "files",
        10,
        10_000,
        partial(in_a_tree, call("search_files", pattern=r"needle \d")),
    ),
    ("List by glob", "files", 10, 10_000, partial(in_a_tree, call("list_files", glob="**/*.md"))),
    ("Read the last ten lines", "lines", 10, 200_000, partial(in_a_file, read_end, "needle")),
    ("Write", "lines", 10, 20_000, partial(in_a_file, write, "Wrote")),
    ("Edit", "lines", 10, 200_000, partial(in_a_file, edit, "Replaced 1")),
    ("Shell output", "bytes", 10, 100_000_000, shell),
    ("Calculator, one round", "calls", 1, 200, plain(calculate)),
]


async def milliseconds(case, size, repeats):
    times = []
    async with case(size) as run:
        for _ in range(repeats + 1):
            start = time.perf_counter()
            await run()
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000


async def main(options):
    print("| Feature | Unit | Small | ms | Large | ms |\n|---|---|--:|--:|--:|--:|")
    for name, unit, small, large, case in CASES:
        if options.only.lower() in name.lower():
            sizes = (small, small * 2 if options.tiny else large)
            repeats = 1 if options.tiny else options.repeats
            cells = [f"{size:,} | {await milliseconds(case, size, repeats):,.1f}" for size in sizes]
            print(f"| {name} | {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="run only the features whose names hold this text"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, to check that it works")
    parser.add_argument("--repeats", type=int, default=3)
    anyio.run(main, parser.parse_args())
