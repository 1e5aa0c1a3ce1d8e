"""Small helpers that several test files share."""

import json
from itertools import pairwise

import anyio
import pytest
from trio.testing import MockClock

from fanloop import Agent, Context, Conversation, Retry, tool
from fanloop.testing import ScriptedModel

MODEL = "claude-sonnet-5-6"
QUICK = Retry(first_delay=0.001, max_delay=0.002)


def scripted(*steps, respond=None, **settings):
    """An agent on a strict scripted model, and that model."""
    model = ScriptedModel(*steps, respond=respond)
    return Agent(MODEL, client=model.client(), **{"retry": QUICK, **settings}), model


def results(request):
    """The tool results in a request's last message, apart from one that changes its tools."""
    last = next(each for each in reversed(request["messages"]) if each["role"] != "system")
    return [block for block in last["content"] if block["type"] == "tool_result"]


def contents(request):
    return [block["content"] for block in results(request)]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def unmarked(value):
    """Without cache markers, which move from request to request."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


def assert_each_extends_the_last(requests):
    histories = [unmarked(request["messages"]) for request in requests]
    for before, after in pairwise(histories):
        assert after[: len(before)] == before


def on_a_virtual_clock(test):
    """Runs a test on trio alone, where time jumps ahead whenever every task waits."""
    backend = ("trio", {"clock": MockClock(autojump_threshold=0)})
    test = pytest.mark.usefixtures("no_threads")(test)
    return pytest.mark.parametrize("anyio_backend", [backend], ids=["virtual"])(test)


def said(request):
    """All that a request's messages hold, as text to search."""
    return json.dumps(request["messages"])


def reloaded(conversation):
    return Conversation.from_json(conversation.to_json())


class Disk:
    """A user's own store. `open(after=n)` gives what a crash after its nth write would leave."""

    def __init__(self, writes=()):
        self.writes = list(writes)

    @property
    def entries(self):
        return [entry for write in self.writes for entry in write]

    async def append(self, position, entries):
        assert position == len(self.entries)
        self.writes.append(entries)

    def open(self, after=None):
        disk = self if after is None else Disk(self.writes[:after])
        return Conversation.from_entries(disk.entries, append=disk.append)

    def crash(self):
        """The conversation as another process would find it now."""
        return self.open(after=len(self.writes))


def noting(name, ran, **options):
    """A tool that adds its name to `ran`."""

    async def work(text: str = "") -> str:
        ran.append(name)
        return f"{name} done"

    return tool(work, name=name, **options)


class Held:
    """A tool whose calls wait until `release` is set. `ids` has the id of each that began."""

    def __init__(self, name, **options):
        self.ids = []
        self.began = anyio.Event()
        self.release = anyio.Event()

        async def work(ctx: Context[None]) -> str:
            self.ids.append(ctx.call_id)
            self.began.set()
            await self.release.wait()
            return f"{name} done"

        self.tool = tool(work, name=name, **options)


async def finish(run):
    """Reads a run's remaining events, and gives its result."""
    async for _ in run:
        pass
    return run.result


async def until(runs, id, condition):
    """The conversation, once `condition` holds for it. `runs.wait` would return at a pause."""
    with anyio.fail_after(20):
        while True:
            conversation = await runs.read(id)
            if condition(conversation):
                return conversation
            await anyio.sleep(0.01)
