"""Times each feature on a small and a large input: `python -m benchmarks.features`.

The scripted model answers at once and in process, so its work is in the times, as is that of an MCP
server's process. A time is the median of several runs after one to warm up. Every run's outcome is
checked.
"""

import argparse
import gc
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
import numpy

from fanloop import Agent, Budget, Client, Conversation, Limits, ModelReply, Tool, tool
from fanloop.stores import SQLiteStore
from fanloop.testing import Cassette, Reply, ScriptedModel, call
from fanloop_tools import calculator, file_tools, shell_tool
from fanloop_tools.mcp import Server

from .scenarios import Table, asks_for_a_summary
from .workloads import MODEL

MCP_SERVER = Path(__file__).parents[1] / "tests" / "mcp_servers" / "official.py"
LINE = "The quick brown fox jumps over the lazy dog again.\n"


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
    for result in results:
        assert expected in result["content"], result


async def subagents(size):
    def respond(request):
        return call("fetch") if len(request["messages"]) == 1 else "Found."

    child = agent_for(respond=respond, tools=[fetch]).as_tool("child", "Finds things.")
    await one_round([child], [call("child", task="Find it.")] * size, "Found.")


def table_json(size):
    return json.dumps({"rows": [{"id": n, "name": f"row {n}"} for n in range(size)]})


async def typed_output(size):
    result = await agent_for(Reply(table_json(size), delta_size=256), output=Table).run("Go.")
    assert len(result.output.rows) == size


async def rounds(size, **settings):
    result = await agent_for(*[call("fetch")] * size, "Done.", tools=[fetch], **settings).run("Go.")
    assert result.usage.requests == size + 1


async def pass_on(subject, next):
    return await next(subject)


async def compaction(size, **settings):
    asked = count()
    summaries = []

    def respond(request):
        if asks_for_a_summary(request):
            summaries.append(None)
            return "The notes so far."
        return call("fetch") if next(asked) < size else "Done."

    result = await agent_for(respond=respond, tools=[fetch], **settings).run("Go.")
    assert result.text == "Done."
    assert summaries


async def calculate(size):
    await one_round(
        [calculator], [call("calculator", expression="(17.5 + 4) * 2 ** 10")] * size, "22016"
    )


async def mended_output(size):
    def needs_rows(table):
        if len(table.rows) <= size:
            raise ValueError("A row is missing.")

    replies = [Reply(table_json(rows), delta_size=256) for rows in (size, size + 1)]
    result = await agent_for(*replies, output=Table, validate=needs_rows).run("Go.")
    assert len(result.output.rows) == size + 1


async def partial_output(size):
    agent = agent_for(Reply(table_json(size), delta_size=256), output=Table)
    async with agent.stream("Go.") as run:
        partials = sum([event.type == "partial_output" async for event in run])
    assert partials
    assert len(run.result.output.rows) == size


async def background_calls(size):
    """All of the calls go to the background, and end while the model waits."""
    released = anyio.Event()

    @tool(background_after=0.001)
    async def build() -> str:
        await released.wait()
        return "Built."

    def release(request):
        released.set()
        return call("wait")

    agent = agent_for([call("build")] * size, release, respond=lambda _: "Done.", tools=[build])
    items = (await agent.run("Go.")).conversation.transcript()
    assert sum(item.type == "call" and item.content == "Built." for item in items) == size


async def numpy_result(size):
    def measure():
        return {"values": numpy.arange(size) / 4}

    await one_round([measure], [call("measure")], "0.25")


async def strict_schema(size):
    """Define a strict tool, and check one call against it."""
    fields = {f"field_{n}": {"type": "integer", "minimum": 0} for n in range(size)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}

    async def save(**values):
        return f"Saved {len(values)}."

    strict = Tool(save, schema=schema, params={"strict": True})
    await one_round([strict], [call("save", **dict.fromkeys(fields, 1))], f"Saved {size}.")


def plain(run, **settings):
    """A case that needs no setting up. A case is a context manager that gives the function to time."""

    @asynccontextmanager
    async def case(size):
        yield partial(run, size, **settings)

    return case


@asynccontextmanager
async def after_turns(action, size):
    """Middleware answers in place of a model, so that a long conversation is quick to make."""
    ids = count()

    async def answer(request, next_):
        if request.round > 1:
            return ModelReply([{"type": "text", "text": LINE * 4}], "end_turn")
        return ModelReply([call("fetch") | {"id": f"toolu_{next(ids)}"}], "tool_use")

    agent = Agent(MODEL, tools=[fetch], model_middleware=[answer])
    conversation = Conversation()
    for _ in range(size):
        await agent.run(LINE, conversation=conversation)
    yield partial(action, agent, conversation, size)


async def one_more_turn(agent, conversation, size):
    assert (await agent.run(LINE, conversation=conversation)).outcome == "answered"


async def read_transcript(agent, conversation, size):
    assert sum(item.type == "user" for item in conversation.transcript()) == size


async def regenerate(agent, conversation, size):
    await agent.run(await conversation.rewind(), conversation=conversation)
    assert conversation.status == "answered"


@asynccontextmanager
async def charges(size):
    agent = agent_for(respond=lambda _: "Hello.")
    conversation = Conversation()
    for _ in range(size):
        await agent.run("Hello.", conversation=conversation)

    async def run():
        assert len(conversation.charges()) == size

    yield run


@asynccontextmanager
async def stored_subagents(size):
    """Each of the sub-agents has one of its own, which calls a tool. Then the tree is read back."""

    def delegating_to(helper, **input):
        def respond(request):
            return call(helper.name, **input) if len(request["messages"]) == 1 else "Found."

        return agent_for(respond=respond, tools=[helper]).as_tool("child", "Finds things.")

    child = delegating_to(delegating_to(fetch), task="Find it.")
    ids = map(str, count())

    async def run():
        id = next(ids)
        agent = agent_for([call("child", task="Find it.")] * size, "Done.", tools=[child])
        async with store.open(id) as conversation:
            await agent.run("Go.", conversation=conversation)
        assert (await store.read(id)).usage.requests == 4 * size + 2

    with TemporaryDirectory() as folder:
        async with SQLiteStore(Path(folder, "store.db")) as store:
            yield run


@asynccontextmanager
async def for_tenants(size):
    agent = Agent(MODEL, tools=[Tool(fetch.function, name=f"fetch_{n}") for n in range(size)])

    async def run():
        for number in range(100):
            client = Client(api_key=f"key-{number}", base_url="http://127.0.0.1")
            copy = agent.replace(client=client, system=f"You serve tenant {number}.")
        assert len(copy.tools) == size

    yield run


@asynccontextmanager
async def replayed(run, size):
    """The run that warms up makes the recording. Each later one reads the file, and replays it."""

    async def in_cassette():
        async with Cassette(Path(folder, "run.json")):
            await run(size)

    with TemporaryDirectory() as folder:
        yield in_cassette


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
    # Other content would need a read in an earlier reply. The file is saved anew either way.
    return [call("write_file", path="f", content=LINE * (size - 1) + "needle\n")]


def edit(_):
    return [call("edit_file", path="f", old_text="needle", new_text="needle")]


# The feature, its unit, the small and the large size, and the case.
CASES = [
    ("Sub-agents at once, two requests each", "sub-agents", 1, 100, plain(subagents)),
    ("Sub-agents at once, two deep, in SQLite", "sub-agents", 10, 100, stored_subagents),
    ("Background calls at once", "calls", 20, 200, plain(background_calls)),
    ("Typed output", "rows", 100, 10_000, plain(typed_output)),
    ("Typed output, with its partial values", "rows", 100, 10_000, plain(partial_output)),
    ("Typed output, mended once by `validate`", "rows", 100, 10_000, plain(mended_output)),
    ("A strict tool, defined and called", "fields", 10, 1000, plain(strict_schema)),
    ("A numpy array as a result", "numbers", 10_000, 1_000_000, plain(numpy_result)),
    ("100 times `agent.replace` with a new `Client`", "tools", 2, 200, for_tenants),
    ("One more turn", "earlier turns", 200, 2000, partial(after_turns, one_more_turn)),
    ("`rewind`, and the turn again", "turns", 200, 2000, partial(after_turns, regenerate)),
    ("`transcript`", "turns", 200, 2000, partial(after_turns, read_transcript)),
    ("`charges`", "requests", 100, 1000, charges),
    ("Cassette replay, one conversation", "rounds", 20, 200, partial(replayed, rounds)),
    ("Cassette replay, sub-agents at once", "sub-agents", 20, 200, partial(replayed, subagents)),
    ("Plain run, to compare with the next five", "rounds", 10, 200, plain(rounds)),
    (
        "Budget of tokens and seconds",
        "rounds",
        10,
        200,
        plain(rounds, budget=Budget(tokens=10**9, seconds=600)),
    ),
    ("Budget of money", "rounds", 10, 200, plain(rounds, budget=Budget(usd=1000))),
    (
        "Five guardrails and five tool middleware",
        "rounds",
        10,
        200,
        plain(rounds, model_middleware=[pass_on] * 5, tool_middleware=[pass_on] * 5),
    ),
    ("Compaction, window of 1,000 tokens", "rounds", 20, 200, plain(compaction, window=1000)),
    (
        "Compaction, `compact_at` of 1,000 tokens",
        "rounds",
        20,
        200,
        plain(compaction, limits=Limits(compact_at=1000)),
    ),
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
        gc.collect()
        for _ in range(repeats + 1):
            start = time.perf_counter()
            await run()
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000


async def main(options):
    print("| Feature | Unit | Small | ms | Large | ms |\n|---|---|--:|--:|--:|--:|")
    for name, unit, small, large, case in CASES:
        if options.only.lower() in name.lower():
            sizes = [min(small, 20)] * 2 if options.tiny else [small, large * options.scale]
            repeats = 1 if options.tiny else options.repeats
            cells = [f"{size:,} | {await milliseconds(case, size, repeats):,.2f}" for size in sizes]
            print(f"| {name} | {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="run only the features whose names hold this text"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, to check that it works")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the large sizes")
    parser.add_argument("--repeats", type=int, default=3)
    anyio.run(main, parser.parse_args())
