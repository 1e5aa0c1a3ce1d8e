"""What a holder must pass on: to its run, to its watchers, and to the next holder."""

import re

import anyio
from runs_support import Gate, payer, shown_text, watched, words
from services import sql
from support import noting, said, scripted

from fanloop.runs import Runs
from fanloop.testing import Reply, call


async def test_steering_that_comes_before_the_run_begins_reaches_that_run(new_store):
    gate = Gate()
    agent, _ = scripted(
        respond=lambda request: "Done." if "Stop." in said(request) else call("look"),
        tools=[noting("look", [])],
    )

    async def run(id, conversation):
        await gate()
        await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("a", "Look until I say so.")
        await gate.reached.wait()
        await runs.send("a", "Stop.")
        for _ in range(3):  # the holder reads the command meanwhile, and gives no sign of that
            await runs.read("a")
        gate.open()
        assert (await runs.wait("a")).status == "answered"


async def test_a_stored_reply_that_middleware_held_back_is_not_withdrawn_after_a_crash(new_store):
    async def review(request, next):
        return await next(request)

    gate = Gate()
    pay, _ = payer(gate)
    agent, _ = scripted(["Kept.", call("pay", amount=1)], tools=[pay], model_middleware=[review])
    async with (
        new_store(lease=600) as first,
        new_store() as second,
        Runs(first, agent, max_turns=1, grace=0) as runs,
    ):
        await runs.start("a", "Go.")
        await gate.reached.wait()
        await sql(new_store, "UPDATE @leases SET expires = 0")
        async with Runs(second, scripted("Found.", tools=[pay])[0]) as heir:
            events, _ = await watched(heir, "a")
    assert shown_text(events) == "Kept.Found."


async def test_steering_leaves_a_paused_turn_at_rest(new_store):
    agent, _ = scripted(call("pay", amount=1), tools=[payer(approval=True)[0]])
    async with new_store() as store:
        async with Runs(store, agent) as runs:
            await runs.start("a", "Go.")
            await runs.wait("a")
        await runs.send("a", "Hurry.")
        await runs.start("a", "Never mind.")  # a queued turn would refuse this
        assert words(await runs.read("a"))[-2:] == ["Hurry.", "Never mind."]


async def test_a_worker_makes_one_last_try_at_a_time(new_store):
    agent, _ = scripted(respond=lambda _: "Done.")
    gate = Gate()
    suspects = []

    async def run(id, conversation):
        if id != "fresh":
            suspects.append(id)
            await gate()
        await agent.run(conversation=conversation)

    async with new_store() as store:
        for id in "ab":
            await Runs(store, None).start(id, "Go.")
        await sql(new_store, "UPDATE @last_turns SET tries = 1")
        async with Runs(store, run, attempts=2, grace=0) as runs:
            await gate.reached.wait()
            await runs.start("fresh", "Go.")
            await runs.wait("fresh")
            assert len(suspects) == 1
            gate.open()
            assert [(await runs.wait(id)).status for id in "ab"] == ["answered"] * 2


async def test_a_reply_that_streams_over_many_commits_is_not_pruned(new_store):
    gates = [Gate() for _ in range(3)]
    parts = [part for gate in gates for part in ("x" * 30, gate)]
    agent, _ = scripted(Reply(*parts, delta_size=1))
    async with (
        new_store() as store,
        new_store() as other,
        Runs(other, None) as runs,
        Runs(store, agent, max_events=8, grace=0),
    ):
        await runs.start("a", "Go.")
        cursor = None
        shown = ""
        for number, gate in enumerate(gates, start=1):
            while len(shown) < 30 * number:  # deltas may be joined
                with anyio.fail_after(5):
                    events, cursor = await watched(runs, "a", cursor, until="text_delta")
                shown += shown_text(events)
            rows = await sql(new_store, "SELECT lines FROM @events")
            gate.open()
    stored = re.findall(rb'"text":"(x+)"', b"".join(lines for (lines,) in rows))
    assert b"".join(stored) == b"x" * 90
