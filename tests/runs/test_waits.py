"""The timers with which `Runs` wakes a turn at its deadline."""

import time

import anyio
import pytest
from runs_support import Gate, outcomes, payer, watched
from services import sql
from support import scripted

from fanloop import Context, Deferred, tool
from fanloop.runs import Runs
from fanloop.runs._caller import Caller
from fanloop.runs._supervisor import TurnSupervisor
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


async def test_an_answer_in_time_counts_though_its_run_begins_late(new_store, monkeypatch):
    gate = Gate()
    agent, _ = scripted(call("nap"), "Awake.", tools=[napper(1000)])

    async def run(id, conversation):
        if conversation.pending:
            await gate()
        await agent.run(conversation=conversation)

    def deliver_and_go_on(self, commands, deliver=TurnSupervisor.deliver):
        deliver(self, commands)
        if commands:
            gate.open()

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("a", "Nap.")
        [pending] = (await runs.wait("a")).pending
        await runs.start("a")
        await gate.reached.wait()
        monkeypatch.setattr("fanloop._run.task.time", lambda: pending.expires_at + 1)
        monkeypatch.setattr(TurnSupervisor, "deliver", deliver_and_go_on)
        await runs.answer("a", pending.id, "woken")
        assert results(await runs.wait("a")) == ["woken"]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_answer_in_time_counts_though_it_comes_to_its_run_late(
    new_store, monkeypatch, is_nested
):
    answers = []

    @tool
    async def book(ctx: Context[None]) -> None:
        answers.append(await ctx.ask("Sure?", expires_after=0))

    monkeypatch.setattr("fanloop._calls.expiry.DELIVERY_SECONDS", 20)
    agent, _ = scripted(call("book"), "Done.", tools=[book])
    if is_nested:
        agent, _ = scripted(call("child", task="Go"), "Done.", tools=[agent.as_tool("child", "…")])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        events, _ = await watched(runs, "a", until="calls_pending")
        [pending] = events[-1].pending
        monkeypatch.setattr("fanloop.runs._caller.time", lambda: pending.expires_at - 1)
        await runs.answer("a", pending.id, "yes")
        await runs.wait("a")
    assert answers == ["yes"]


async def test_a_worker_that_shuts_down_during_a_question_does_not_repeat_the_tool(new_store):
    began = []

    @tool
    async def book(ctx: Context[None]) -> str:
        began.append(1)
        return await ctx.ask("Sure?")

    agent, _ = scripted(call("book"), "Done.", tools=[book])
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        await runs.start("a", "Go.")
        await watched(runs, "a", until="calls_pending")
    async with new_store() as store, Runs(store, agent) as runs:
        conversation = await runs.wait("a")
    assert (conversation.status, began) == ("answered", [1])
    assert "may have taken effect" in results(conversation)[0]


@pytest.mark.slow
async def test_an_answer_that_is_stored_too_late_to_count_says_so(new_store, monkeypatch):
    post = Caller._post  # noqa: SLF001  (no public name holds a write back at this point)

    async def post_after_the_expiry(self, *args, **kwargs):
        while results(await runs.read("a"))[0] != "rested":
            await anyio.sleep(0.02)
        return await post(self, *args, **kwargs)

    gate = Gate()
    pay, _ = payer(gate)
    agent, _ = scripted([call("nap"), call("pay", amount=1)], "Awake.", tools=[napper(0.5), pay])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Nap.")
        events, _ = await watched(runs, "a", until="calls_pending")
        monkeypatch.setattr(Caller, "_post", post_after_the_expiry)
        with pytest.raises(ValueError, match="expired"):
            await runs.answer("a", events[-1].pending[0].id, "woken")
        gate.open()


async def test_an_answer_is_refused_if_its_worker_closes_the_call_first(new_store):
    @tool(idempotent=True)
    async def book(ctx: Context[None]) -> str:
        return await ctx.ask("Which seat?")

    agent, _ = scripted(call("book"), "Done.", tools=[book])
    gate = Gate()

    async def run(id, conversation):
        if conversation.pending:
            await gate()
            await conversation.deny(conversation.pending[0].id)
        await agent.run(conversation=conversation)

    async def open_once_posted():
        while (await runs.read("a")).pending:
            pass
        gate.open()

    async with (
        new_store() as store,
        Runs(store, run, grace=0) as runs,
        anyio.create_task_group() as tasks,
    ):
        await runs.start("a", "Go.")
        [pending] = (await runs.wait("a")).pending
        await runs.start("a")
        await gate.reached.wait()
        tasks.start_soon(open_once_posted)
        with pytest.raises(ValueError, match="already decided"):
            await runs.answer("a", pending.id, "12A")


async def test_a_question_that_cannot_be_stored_does_not_use_up_the_grace(new_store):
    gate = Gate()

    @tool
    async def book(ctx: Context[None]) -> str:
        await gate()
        return await ctx.ask("Which seat?")

    agent, _ = scripted(call("book"), "Done.", tools=[book])
    async with new_store(lease=0.2) as store, Runs(store, agent, grace=3600) as runs:
        await runs.start("a", "Go.")
        await gate.reached.wait()
        await sql(new_store, "UPDATE @journals SET holder = NULL")
        gate.open()
        conversation = await runs.wait("a")
    assert conversation.status == "answered"
    assert "unknown" in results(conversation)[0]
