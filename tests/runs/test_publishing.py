"""Which events wait for others, and what shares their commit."""

import anyio
import pytest
from runs_support import Gate, outcomes, payer, shown_text, watched
from support import scripted

from fanloop import Context, StoreError, tool
from fanloop.runs import Runs
from fanloop.testing import Reply, call


@pytest.fixture
def endless_hold(monkeypatch, short_intervals):
    monkeypatch.setattr("fanloop.runs._publisher._HOLD_SECONDS", 3600)
    monkeypatch.setattr("fanloop.runs._publisher._TEXT_HOLD_SECONDS", 3600)


async def test_the_first_token_of_each_reply_is_not_held(new_store, endless_hold):
    gates = [Gate(), Gate()]
    pay, _ = payer()
    agent, _ = scripted(["A", gates[0], call("pay", amount=1)], ["B", gates[1]], tools=[pay])
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        await runs.start("a", "Go.")
        cursor = None
        for gate, text in zip(gates, "AB", strict=True):
            with anyio.fail_after(20):
                events, cursor = await watched(runs, "a", cursor, until="text_delta")
            assert shown_text(events) == text
            gate.open()


async def test_the_start_of_a_call_is_not_held(new_store, endless_hold):
    pay, paid = payer(Gate())
    agent, _ = scripted(call("pay", amount=1), tools=[pay])
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        await runs.start("a", "Go.")
        with anyio.fail_after(20):
            events, _ = await watched(runs, "a", until="tool_started")
        assert (events[-1].type, paid) == ("tool_started", [])


async def test_held_text_is_stored_though_nothing_follows_it(new_store):
    agent, _ = scripted(Reply("abcdef", Gate(), delta_size=1))
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        await runs.start("a", "Go.")
        cursor = None
        shown = ""
        while len(shown) < 6:
            with anyio.fail_after(20):
                events, cursor = await watched(runs, "a", cursor, until="text_delta")
            shown += shown_text(events)
    assert shown == "abcdef"


async def test_another_store_finds_a_call_and_the_text_before_it_once_it_runs(
    new_store, endless_hold
):
    seen = []

    @tool
    async def pay() -> str:
        events, _ = await watched(observer, "a", until="request_finished")
        conversation = await observer.read("a")
        calls = [item.name for item in conversation.transcript() if item.type == "call"]
        seen.append((shown_text(events), calls))
        return "paid"

    agent, _ = scripted(Reply("Paying.", call("pay"), delta_size=1), "Done.", tools=[pay])
    async with new_store() as store, new_store() as other, Runs(store, agent) as runs:
        observer = Runs(other, None)
        await runs.start("a", "Go.")
        assert (await runs.wait("a")).status == "answered"
    assert seen == [("Paying.", ["pay"])]


async def test_a_write_does_not_fail_with_a_commit_that_began_before_it(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._publisher._DEFERRED_SECONDS", 0.002)
    in_commit = anyio.Event()

    @tool(read_only=True)
    async def work(context: Context) -> str:
        context.progress("doomed")
        await in_commit.wait()
        return "worked"

    async def fail_once(rows, appends):
        if in_commit.is_set() or b"doomed" not in rows[0].line:
            return await publish(rows, appends)
        in_commit.set()
        await anyio.wait_all_tasks_blocked()  # by then the call's result waits to be stored
        raise StoreError("The connection was lost.")

    agent, _ = scripted(call("work"), "Done.", tools=[work])
    async with new_store() as store, Runs(store, agent) as runs:
        publish = store.turns.publish
        monkeypatch.setattr(store.turns, "publish", fail_once)
        await runs.start("a", "Go.")
        events, _ = await watched(runs, "a")
    assert outcomes(events) == ["answered"]
