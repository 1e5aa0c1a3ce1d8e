"""Watchers in the worker's process get some events before they are stored. None is misled by it."""

from contextlib import aclosing

import anyio
import pytest
from runs_support import (
    Gate,
    assert_each_once_in_order,
    on_screen,
    outcomes,
    payer,
    shown_text,
    until_alone,
    watched,
)
from services import sql
from support import scripted

from fanloop.runs import Runs
from fanloop.runs._poller import Poller
from fanloop.stores import SQLiteStore
from fanloop.testing import Reply, call


@pytest.fixture(autouse=True)
def no_commit_by_the_clock(monkeypatch, short_intervals):
    monkeypatch.setattr("fanloop.runs._publisher._DEFERRED_SECONDS", 3600)


@pytest.fixture
def no_commit_for_text(monkeypatch):
    """The worker takes itself for alone, whoever else opens the database."""
    alone = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(Poller, "is_alone", alone, raising=False)
    monkeypatch.setattr(Poller, "_stay_present", lambda _: anyio.sleep(0))


async def seen_until(runs, text, after=None):
    """The cursors and events up to the one that completes `text`."""
    seen = []
    with anyio.fail_after(20):
        async with aclosing(runs.watch("a", after)) as stream:
            async for item in stream:
                seen.append(item)
                if shown_text(event for _, event in seen) == text:
                    return seen
    raise AssertionError(f"The turn has ended without {text!r}.")


async def stored_events(new_store):
    return b"".join(lines for (lines,) in await sql(new_store, "SELECT lines FROM @events"))


async def test_unstored_events_resume_here_and_are_stored_as_they_were_shown(
    new_store, no_commit_for_text
):
    gate = Gate()
    agent, _ = scripted(Reply("abc", gate, "def", delta_size=1))
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        seen = await seen_until(runs, "abc")
        assert b"text_delta" not in await stored_events(new_store)
        for number, (cursor, _) in enumerate(seen[:-1], 1):
            rest = seen[number:]
            assert await seen_until(runs, shown_text(event for _, event in rest), cursor) == rest
        gate.open()
        seen += [item async for item in runs.watch("a", seen[-1][0])]
        async with new_store() as other:
            stored, _ = await watched(Runs(other, None), "a")
            assert stored == [event for _, event in seen]
            for number, (cursor, _) in enumerate(seen, 1):
                assert (await watched(Runs(other, None), "a", cursor))[0] == stored[number:]
    assert on_screen([event for _, event in seen]) == "abcdef"


async def test_another_process_goes_on_from_an_unstored_event(new_store):
    gate = Gate()
    agent, _ = scripted(Reply("abc", gate, "def", delta_size=1))

    async def run(id, conversation):
        await until_alone(store)  # a commit for an earlier event could take the text along
        await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("a", "Go.")
        seen = await seen_until(runs, "abc")
        assert b"text_delta" not in await stored_events(new_store)
        async with new_store() as other, anyio.create_task_group() as tasks:

            async def resume():
                seen.extend([item async for item in Runs(other, None).watch("a", seen[-1][0])])

            tasks.start_soon(resume)
            with anyio.fail_after(20):  # the watcher's coming is what has the text stored
                while b"text_delta" not in await stored_events(new_store):
                    await anyio.sleep(0.005)
            gate.open()
    events = [event for _, event in seen]
    assert_each_once_in_order(events)
    assert shown_text(events) == "abcdef"


@pytest.mark.parametrize("moment", ["before", "during", "after", "pruned"])
@pytest.mark.parametrize("process", ["same", "other"])
async def test_a_cursor_of_a_lost_event_leads_to_the_right_text(
    new_store, no_commit_for_text, process, moment
):
    """The lost events outnumber those of the next try, so each of its positions was given twice."""
    lost, kept = Gate(), Gate()
    parts = [part for _ in range(12) for part in ("x", call("pay", amount=1))]
    pay, _ = payer(Gate())
    first, _ = scripted(Reply(*parts, "!", lost), tools=[pay])
    second, _ = scripted(Reply("new ", kept, "text"))
    screens = []

    async def resume(runs, number):
        with anyio.fail_after(20):
            events, _ = await watched(runs, "a", seen[number][0])
        events = [event for _, event in seen[: number + 1]] + events
        if moment == "pruned":
            screens.append(on_screen(events))
        else:  # a watcher that knows no snapshots is served too
            screens.append(shown_text(events))
            assert outcomes(events) == ["suspended", "answered"]

    async with new_store() as store, new_store() as other:
        async with Runs(store, first, grace=0) as runs:
            await runs.start("a", "Go.")
            seen = await seen_until(runs, "x" * 12 + "!")
            assert b"text_delta" not in await stored_events(new_store)
            await sql(new_store, "UPDATE @journals SET holder = NULL")  # no more of it is stored
        runs = Runs(store if process == "same" else other, None)

        async with anyio.create_task_group() as tasks:

            def resume_from_each_if(now):
                for number in range(len(seen) if now == moment else 0):
                    tasks.start_soon(resume, runs, number)

            resume_from_each_if("before")
            async with Runs(store, second) as worker:
                await kept.reached.wait()
                resume_from_each_if("during")
                await seen_until(worker, "new ")
                kept.open()
                await worker.wait("a")
            if moment == "pruned":
                await sql(new_store, f"DELETE FROM {table_of_events(store)}")
            resume_from_each_if("after")
            resume_from_each_if("pruned")
    assert screens == ["new text"] * len(seen)


def table_of_events(store):
    return "slots_of_events" if isinstance(store, SQLiteStore) else "@events"


async def test_a_watcher_that_stays_is_told_when_its_events_are_lost(new_store, no_commit_for_text):
    """The successor's events end before the place of the watcher, whose worker is still waiting."""
    gate = Gate()
    pay, _ = payer()
    parts = [part for _ in range(12) for part in ("x", call("pay", amount=1))]
    agent, _ = scripted(Reply(*parts, "!", gate), tools=[pay])
    again, _ = scripted("new")
    async with (
        new_store() as store,
        new_store() as other,
        Runs(store, agent) as runs,
        aclosing(runs.watch("a")) as stream,
    ):
        await runs.start("a", "Go.")
        events = []
        while shown_text(events) != "x" * 12 + "!":
            events.append((await anext(stream))[1])
        await sql(new_store, "UPDATE @journals SET holder = NULL")
        async with Runs(other, again) as successor:
            await successor.wait("a")
        with anyio.fail_after(20):
            events += [event async for _, event in stream]
        gate.open()
    assert shown_text(events) == "new"


@pytest.mark.parametrize("last", ["round_started", "text_delta"])
async def test_only_the_lost_reply_is_withdrawn(new_store, no_commit_for_text, last):
    gate = Gate()
    pay, _ = payer()
    first, _ = scripted(["kept ", call("pay", amount=1)], Reply("lost", gate), tools=[pay])
    second, _ = scripted("new", tools=[pay])
    async with new_store() as store:
        async with Runs(store, first, grace=0) as runs:
            await runs.start("a", "Go.")
            events, cursor = await watched(runs, "a", until="tool_finished")
            more, cursor = await watched(runs, "a", cursor, until=last)
            await sql(new_store, "UPDATE @journals SET holder = NULL")
        async with Runs(store, second) as runs:
            await runs.wait("a")
            rest, _ = await watched(runs, "a", cursor)
    assert shown_text(events + more + rest) == "kept new"
    assert outcomes(rest) == ["suspended", "answered"]


async def test_the_end_of_a_reply_or_a_call_is_stored_before_it_is_shown(
    new_store, no_commit_for_text
):
    pay, _ = payer()
    agent, _ = scripted(call("pay", amount=1), Reply(Gate()), tools=[pay])
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        await runs.start("a", "Go.")
        for kind in ("request_finished", "tool_finished"):
            await watched(runs, "a", until=kind)
            assert kind.encode() in await stored_events(new_store)


async def test_a_sub_agents_text_is_stored_before_it_is_shown(new_store, no_commit_for_text):
    helper, _ = scripted(Reply("inner", Gate()))
    ask = helper.as_tool(name="ask", description="Asks a helper.")
    agent, _ = scripted(call("ask", task="Help."), tools=[ask])
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        await runs.start("a", "Go.")
        with anyio.fail_after(20):
            async with aclosing(runs.watch("a")) as stream:
                async for _, event in stream:
                    if event.type == "subagent_event" and event.event.type == "text_delta":
                        break
        assert b"inner" in await stored_events(new_store)
