"""The timers with which `Runs` wakes a turn at its deadline."""

import time

import anyio
from runs_support import outcomes, watched
from services import sql
from support import scripted

from fanloop import Deferred, tool
from fanloop.runs import Runs
from fanloop.testing import call


def napper(seconds):
    @tool
    def nap() -> Deferred:
        return Deferred(expires_after=seconds, default="rested")

    return nap


def results(conversation):
    return [item.content for item in conversation.transcript() if item.type == "call"]


async def answered(runs, id):
    while (conversation := await runs.wait(id)).status == "paused":
        await anyio.sleep(0.005)
    return conversation


async def test_another_worker_wakes_a_turn_at_its_deadline(new_store):
    agent, _ = scripted(call("nap"), "Awake.", tools=[napper(0.15)])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Nap.")
        await runs.wait("a")
    async with new_store() as store, Runs(store, agent) as runs:
        assert results(await answered(runs, "a")) == ["rested"]


async def test_a_timer_that_comes_early_is_set_again_and_runs_nothing(new_store):
    agent, _ = scripted(call("nap"), tools=[napper(1000)])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Nap.")
        await runs.wait("a")
        await sql(new_store, "UPDATE @last_turns SET wake = 1")
        while not await sql(new_store, f"SELECT 1 FROM @last_turns WHERE wake > {time.time()}"):
            pass
        assert outcomes((await watched(runs, "a"))[0]) == ["paused"]


async def test_a_function_that_runs_nothing_is_not_called_for_ever(new_store):
    agent, _ = scripted(call("nap"), tools=[napper(0.05)])
    calls = []

    async def run(id, conversation):
        calls.append(id)
        if len(calls) == 1:
            await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("a", "Nap.")
        assert (await answered(runs, "a")).error == "RuntimeError"
    assert len(calls) == 2


async def test_a_deadline_from_store_open_wakes_the_turn(new_store):
    agent, _ = scripted("Hi.", call("nap"), "Awake.", tools=[napper(0.05)])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Hello.")
        await runs.wait("a")
        async with store.open("a") as conversation:
            await agent.run("Nap.", conversation=conversation)
        assert results(await answered(runs, "a")) == ["rested"]
