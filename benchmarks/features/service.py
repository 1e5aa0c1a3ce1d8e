"""The cases of a service: rate limits, the queue of turns, and the operator's commands."""

import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import trio
import trio.testing

from fanloop import Agent, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.testing import RateLimits, Reply, ScriptedModel, call

from ..workloads import MODEL
from .common import LINE, agent_for, fetch, plain


async def at_once(size, *, tenants=1, system=None, rate_limits=None):
    """In virtual time, so that the figure is the work of waiting, and not the wait."""
    reply = Reply("Done.", first_token=0.5)
    model = ScriptedModel(respond=lambda _: reply, record=False, rate_limits=rate_limits)
    agent = Agent(MODEL, client=model.client(), system=system)

    async def turn(number):
        own = agent.replace(tenant=f"tenant {number % tenants}", priority=number % 3 - 1)
        assert (await own.run(f"Task {number}.")).text == "Done."

    async def turns():
        # A first run uses threads, for which a jumping clock would not wait.
        await greeter().run("Hello.")
        clock.autojump_threshold = 0
        async with trio.open_nursery() as nursery:
            for number in range(size):
                nursery.start_soon(turn, number)

    clock = trio.testing.MockClock()
    await anyio.to_thread.run_sync(partial(trio.run, turns, clock=clock))


@asynccontextmanager
async def new_runs(agent):
    """Gives the file of a new store, and a worker on it."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "store.db")
        async with SQLiteStore(path) as store, Runs(store, agent) as runs:
            yield path, runs


def greeter():
    return agent_for(respond=lambda _: "Hello.")


async def fill(runs, size):
    async def turn(number):
        id = f"user/{number}"
        await runs.start(id, LINE, tenant=f"tenant {number % 70}", priority=number % 3)
        assert (await runs.wait(id)).status == "answered"

    async with anyio.create_task_group() as tasks:
        for number in range(size):
            tasks.start_soon(turn, number)


async def queued_turns(size):
    async with new_runs(greeter()) as (_, runs):
        await fill(runs, size)


async def busy(size, *, if_busy):
    async with new_runs(greeter()) as (_, runs):
        for number in range(size):
            await runs.start("c", LINE, prompt_id=str(number), if_busy=if_busy)
        conversation = await runs.wait("c")
    assert conversation.status == "answered"
    assert sum(item.type == "user" for item in conversation.transcript()) == size


async def command(path, *arguments):
    """The output of `fanloop turns`, in a new process."""
    words = [sys.executable, "-m", "fanloop_tools.cli", "turns", *arguments, "--store", path]
    done = await anyio.run_process(words, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@asynccontextmanager
async def listed(size):
    async def run():
        assert (await command(path, "list", "--limit", str(size))).count("answered") == size

    async with new_runs(greeter()) as (path, runs):
        await fill(runs, size)
        yield run


@asynccontextmanager
async def after_rounds(action, size):
    """A turn of `size` rounds, which has paused for the approval of 100 calls."""

    @tool(approval=True)
    async def refund(amount: int) -> str:
        return "Refunded."

    steps = [[LINE, call("fetch"), call("fetch")]] * size
    agent = agent_for(*steps, [call("refund", amount=9)] * 100, tools=[fetch, refund])
    with TemporaryDirectory() as folder:
        path = Path(folder, "store.db")
        async with SQLiteStore(path) as store, Runs(store, agent) as runs:
            await runs.start("c", "Go.")
            pending = (await runs.wait("c")).pending
        yield partial(action, path, size, pending)


async def show(path, size, pending):
    assert f"Round {size + 1}" in await command(path, "show", "c")


async def follow(path, size, pending):
    assert "c is paused" in await command(path, "follow", "c")


async def approve(path, size, pending):
    assert "c is " in await command(
        path, "approve", "c", pending.pop().id, "--input", '{"amount": 5}'
    )


LIMITED = {"rate_limits": RateLimits(requests=50)}
CASES = [
    ("Turns at a rate limit, of three priorities", "turns", 100, 1000, plain(at_once, **LIMITED)),
    (
        "The same, each of another tenant",
        "turns",
        100,
        1000,
        plain(at_once, tenants=sys.maxsize, **LIMITED),
    ),
    (
        "Turns that share a cold prefix of 20 kB",
        "turns",
        100,
        1000,
        plain(at_once, system=LINE * 400),
    ),
    ("`Runs`, with 70 tenants and three priorities", "turns", 50, 500, plain(queued_turns)),
    ('`if_busy="queue"`', "prompts", 20, 200, plain(busy, if_busy="queue")),
    ('`if_busy="interrupt"`', "prompts", 20, 200, plain(busy, if_busy="interrupt")),
    ("`fanloop turns list`", "rows", 50, 500, listed),
    ("`fanloop turns show`", "rounds", 20, 200, partial(after_rounds, show)),
    ("`fanloop turns follow`, from the start", "rounds", 20, 200, partial(after_rounds, follow)),
    ("`fanloop turns approve --input`", "rounds", 20, 200, partial(after_rounds, approve)),
]
