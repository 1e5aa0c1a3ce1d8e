"""Deadlines, questions and late results under `Runs`."""

import time

import anyio
import pytest
from runs_support import Gate, outcomes, payer, watched
from services import sql
from support import scripted

from fanloop import Context, Deferred, tool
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


async def test_an_answer_that_comes_before_its_tool_has_returned_is_kept(engine, runs):
    gate = Gate()
    ids = []

    @tool
    async def submit(ctx: Context[None]) -> Deferred:
        ids.append(ctx.call_id)
        await gate()
        return Deferred()

    async with engine.worker(scripted(call("submit"), "Done.", tools=[submit])[0]):
        await runs.start("a", "Go.")
        await gate.reached.wait()
        await runs.answer("a", ids[0], "built", by="ci")
        gate.open()
        conversation = await runs.wait("a")
    assert (conversation.status, results(conversation)) == ("answered", ["built"])


async def test_questions_are_answered_while_their_run_lives(engine, runs):
    @tool
    async def book(ctx: Context[None]) -> str:
        return f"{await ctx.ask('Seats?', int)} {await ctx.ask('Bags?', int)}"

    async with engine.worker(scripted(call("book"), "Done.", tools=[book])[0]):
        await runs.start("a", "Go.")
        cursor = None
        for value in 2, 3:
            events, cursor = await watched(runs, "a", cursor, until="calls_pending")
            [pending] = events[-1].pending
            with pytest.raises(ValueError, match="int"):
                await runs.answer("a", pending.id, "many")
            await runs.answer("a", pending.id, value)
        assert results(await runs.wait("a")) == ["2 3"]


@pytest.mark.parametrize("is_active", [False, True])
async def test_an_approval_records_who_gave_it_and_can_edit_the_input(engine, runs, is_active):
    pay, paid = payer(approval=True)
    agent, _ = scripted(call("pay", amount=100), "Paid.", tools=[pay])
    async with engine.worker(agent):
        await runs.start("a", "Pay.")
        [pending] = (await runs.wait("a")).pending
    if is_active:
        await runs.start("a")
    await runs.approve("a", pending.id, by="ada", input={"amount": 7})
    async with engine.worker(agent):
        conversation = await runs.wait("a")
    assert paid == [7]
    assert any(b'"by":"ada"' in entry for entry in conversation.entries)
