"""The cases of an agent and its conversation."""

import json
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import numpy

from fanloop import Agent, Budget, Client, Context, Conversation, Limits, ModelReply, Tool, tool
from fanloop.stores import SQLiteStore
from fanloop.testing import Cassette, Reply, call

from ..scenarios import Table, asks_for_a_summary
from ..workloads import MODEL
from .common import LINE, agent_for, fetch, one_round, plain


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
    agent = Agent(MODEL, tools=numbered_tools(size))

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


def numbered_tools(size, **options):
    return [Tool(fetch.function, name=f"fetch_{n}", **options) for n in range(size)]


async def many_questions(size):
    """Each answer ends a pause, after which the tool is run again from its beginning."""

    @tool(idempotent=True)
    async def interview(ctx: Context[None]) -> int:
        return sum([await ctx.ask(f"How many on day {n}?", int) for n in range(size)])

    agent = agent_for(call("interview"), "Done.", tools=[interview])
    result = await agent.run("Go.")
    while result.pending:
        await result.conversation.answer(result.pending[0].id, 1)
        result = await agent.run(conversation=result.conversation)
    assert result.conversation.messages[2]["content"][0]["content"] == str(size)


@asynccontextmanager
async def among_hidden_tools(size):
    """Each of 20 rounds adds a hidden tool, and calls the one that the round before has added."""
    hidden = numbered_tools(max(size, 21), hidden=True)

    async def add(ctx: Context[None], name: str) -> str:
        ctx.add_tools(name)
        return "Added."

    async def run():
        steps = [[call("add", name=f"fetch_{n + 1}"), call(f"fetch_{n}")] for n in range(20)]
        agent = agent_for(call("add", name="fetch_0"), *steps, "Done.", tools=[add, *hidden])
        items = (await agent.run("Go.")).conversation.transcript()
        assert sum(item.type == "call" and item.state == "ok" for item in items) == 41

    yield run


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
    ("Questions from one call, a pause each", "questions", 20, 200, plain(many_questions)),
    ("20 rounds that each add a hidden tool", "tools", 100, 1000, among_hidden_tools),
]
