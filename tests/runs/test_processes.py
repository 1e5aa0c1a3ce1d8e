"""Workers that are real processes, and are stopped or killed. This file is also their program."""

import os
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from runs_support import assert_each_once_in_order, outcomes, shown_text, watched, words
from services import Child
from support import MODEL

from fanloop import Agent, Context, stores, tool
from fanloop.runs import Runs
from fanloop.testing import ScriptedModel, call

pytestmark = pytest.mark.slow


def build_agent(ledger, stall):
    """It says so and then waits for ever at the place that `stall` names, if it has one."""

    def at(place):
        async def stop_here():
            if place == stall:
                print("stalled", flush=True)
                await anyio.sleep_forever()

        return stop_here

    @tool(idempotent=False)
    async def pay(ctx: Context[None]) -> str:
        with ledger.open("a") as file:
            print(ctx.call_id, file=file)
        await at("call")()
        if stall == "slow call":
            print("stalled", flush=True)
            await anyio.sleep(0.3)
        return "paid"

    @tool(read_only=True)
    async def poison() -> str:
        await anyio.sleep(0.2)  # so that the other turns have been taken too
        os.kill(os.getpid(), signal.SIGKILL)

    def respond(body):
        prompt = body["messages"][0]["content"][0]["text"]
        is_first = len(body["messages"]) == 1
        if prompt == "Poison.":
            return call("poison")
        if prompt == "Wait.":
            return [lambda: anyio.sleep(0.5), "Waited."]
        if prompt == "Delegate." and is_first:
            return call("helper", task="Pay.")
        if is_first:
            return ["Paying. ", call("pay")]
        return ["It is ", at("reply"), "paid."]

    agent = Agent(MODEL, tools=[pay, poison], client=ScriptedModel(respond=respond).client())
    return agent.replace(tools=[pay, poison, agent.as_tool("helper", "Help.")])


async def serve(kind, address, ledger, stall):
    agent = build_agent(Path(ledger), stall)
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with (
            getattr(stores, kind)(address, lease=0.5) as store,
            Runs(store, agent, attempts=2),
        ):
            await anext(signals)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


@pytest.fixture
def worker(new_store, ledger):
    return lambda stall="": Child(__file__, new_store.func.__name__, *new_store.args, ledger, stall)


@pytest.fixture
async def runs(new_store):
    async with new_store() as store:
        yield Runs(store, None)


@asynccontextmanager
async def watching(runs, id):
    """One watcher for the whole block, and the list that it fills."""
    events = []

    async def watch():
        async for _, event in runs.watch(id):
            events.append(event)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        yield events


async def until_shown(runs, id, text):
    async for _, event in runs.watch(id):
        if text in event.to_json():
            return


@pytest.mark.parametrize(
    ("stop", "stall", "state"),
    [
        (signal.SIGKILL, "reply", "ok"),
        (signal.SIGKILL, "call", "unknown"),
        (signal.SIGTERM, "reply", "ok"),
        (signal.SIGTERM, "slow call", "ok"),
    ],
)
async def test_another_worker_finishes_the_turn_unasked(runs, worker, ledger, stop, stall, state):
    await runs.start("a", "Pay.")
    async with watching(runs, "a") as events:
        async with worker(stall) as first:
            assert await first.line() == "stalled"
            if stall == "reply":
                await until_shown(runs, "a", "It is")
            first.process.send_signal(stop)
            assert await first.process.wait() == (0 if stop == signal.SIGTERM else -stop)
        async with worker():
            conversation = await runs.wait("a")
    assert shown_text(events) == "".join(words(conversation)[1:]) == "Paying. It is paid."
    assert outcomes(events) == ["suspended", "answered"]
    assert_each_once_in_order(events)
    assert len(ledger.read_text().splitlines()) == 1
    assert [item.state for item in conversation.transcript() if item.type == "call"] == [state]


async def test_a_crash_loses_no_steering_and_withdraws_a_sub_agents_text(runs, worker, ledger):
    await runs.start("a", "Delegate.")
    async with worker("reply") as first:
        assert await first.line() == "stalled"
        await until_shown(runs, "a", "It is")
        await first.kill()
    await runs.send("a", "Be brief.")
    async with worker():
        events, _ = await watched(runs, "a")
    inner = [event.event for event in events if event.type == "subagent_event"]
    assert shown_text(inner) == "Paying. It is paid." and shown_text(events) == "It is paid."
    assert "Be brief." in words(await runs.read("a"))
    assert len(ledger.read_text().splitlines()) == 1


async def test_a_turn_whose_worker_has_died_can_be_cancelled_without_another(runs, worker):
    await runs.start("a", "Pay.")
    async with worker("reply") as first:
        assert await first.line() == "stalled"
        await until_shown(runs, "a", "It is")
    await runs.cancel("a")
    events, _ = await watched(runs, "a")
    assert shown_text(events) == "Paying. " and outcomes(events) == ["cancelled"]


async def test_a_turn_that_keeps_killing_its_worker_is_given_up_and_no_other(runs, worker):
    await runs.start("guilty", "Poison.")
    await runs.start("innocent", "Wait.")
    for _ in range(2):
        async with worker() as doomed:
            assert await doomed.process.wait() == -signal.SIGKILL
    async with worker():
        events, _ = await watched(runs, "guilty")
        assert (await runs.wait("innocent")).status == "answered"
    assert (events[-1].outcome, events[-1].error) == ("failed", "WorkerLost")
    conversation = await runs.read("guilty")
    assert (conversation.status, conversation.error) == ("failed", "WorkerLost")


if __name__ == "__main__":
    anyio.run(serve, *sys.argv[1:])
