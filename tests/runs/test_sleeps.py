"""A turn whose model cannot be reached sleeps, and does not fail."""

import json
import socket
from contextlib import suppress

import pytest
from runs_support import assert_each_once_in_order, outcomes, watched, words
from services import sql
from support import scripted

from fanloop import Agent, Client, ModelUnavailable, Retry, tool
from fanloop.runs import Runs
from fanloop.testing import Failure, call

ONCE = Retry(attempts=1)
DOWN = Failure(500)
FOR_HOURS = Failure(429, retry_after=7200)


@pytest.fixture(autouse=True)
def short_sleeps(monkeypatch):
    monkeypatch.setattr("fanloop.runs._sleeps._FIRST_DELAY", 0.002)


def entries(conversation, kind):
    return [entry for entry in map(json.loads, conversation.entries) if entry["type"] == kind]


async def asleep(runs, new_store):
    """Start a turn, and give its event and cursor once it has let go of its lease."""
    await runs.start("a", "Go.")
    events, cursor = await watched(runs, "a", until="turn_sleeping")
    while await sql(new_store, "SELECT 1 FROM @journals WHERE holder IS NOT NULL"):
        pass
    return events[-1], cursor


async def test_an_outage_is_slept_through_with_ever_longer_sleeps(new_store):
    agent, _ = scripted(DOWN, DOWN, DOWN, "Done.", retry=ONCE)
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        events, _ = await watched(runs, "a")
        conversation = await runs.read("a")
    assert outcomes(events) == ["suspended"] * 3 + ["answered"]
    assert_each_once_in_order(events)
    told = [event.retry_in for event in events if event.type == "turn_sleeping"]
    sleeps = entries(conversation, "slept")
    assert [sleep["seconds"] for sleep in sleeps] == told == sorted(set(told))
    assert "HTTP 500" in sleeps[0]["message"]
    assert not entries(conversation, "ended")


async def test_a_sub_agent_sleeps_through_outages_and_each_reply_begins_a_new_count(new_store):
    searches = []
    search = tool(lambda: searches.append(1), name="search")
    steps = [call("search"), DOWN] * 4
    child, _ = scripted(*steps, "Found.", tools=[search], retry=ONCE)
    agent, _ = scripted(call("child", task="Go"), "Done.", tools=[child.as_tool("child", "…")])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        conversation = await runs.wait("a")
    assert (conversation.status, len(searches)) == ("answered", 4)
    assert [sleep["seconds"] <= 0.004 for sleep in entries(conversation, "slept")] == [True] * 4


async def test_an_address_that_never_answers_fails_the_turn_after_retry_for(new_store):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = Client(api_key="dummy", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        agent = Agent("claude-sonnet-5-6", client=client)
        async with new_store() as store, Runs(store, agent, retry_for=0.02) as runs:
            await runs.start("a", "Go.")
            failed = await runs.wait("a")
            await runs.start("a")
            failed_again = await runs.wait("a")
    assert failed.error == "ModelUnavailable"
    assert "never answered" in entries(failed, "slept")[0]["message"]
    assert len(entries(failed_again, "slept")) > len(entries(failed, "slept"))


async def test_a_sleeper_is_steered_and_woken_by_hand(new_store):
    agent, model = scripted(FOR_HOURS, "Done.", "B.", retry=ONCE)
    async with new_store() as store, Runs(store, agent) as runs:
        event, _ = await asleep(runs, new_store)
        assert 7200 <= event.retry_in <= 7200 * 1.2
        await runs.send("a", "Briefly.")
        await runs.start("a", "2", if_busy="queue")
        assert (await runs.read("a")).status == "unfinished"
        assert await sql(new_store, "SELECT 1 FROM @last_turns WHERE wake IS NOT NULL")
        await runs.start("a")
        assert words(await runs.wait("a")) == ["Go.", "Briefly.", "Done.", "2", "B."]
    assert len(model.requests) == 3


async def test_a_sleeper_is_cancelled_with_no_worker(new_store):
    async with new_store() as store:
        async with Runs(store, scripted(FOR_HOURS, retry=ONCE)[0]) as runs:
            _, cursor = await asleep(runs, new_store)
        await runs.cancel("a")
        assert outcomes((await watched(runs, "a", cursor))[0]) == ["suspended", "cancelled"]
    assert await sql(new_store, "SELECT ready, wake FROM @last_turns") == [(None, None)]


async def test_a_turn_sleeps_even_if_its_function_swallows_the_error(new_store):
    agent, _ = scripted(DOWN, "Done.", retry=ONCE)

    async def run(id, conversation):
        with suppress(ModelUnavailable):
            await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("a", "Go.")
        assert (await runs.wait("a")).status == "answered"


async def test_the_journal_has_the_time_in_the_queue(new_store):
    async with new_store() as store:
        await Runs(store, None).start("a", "Go.")
        await sql(new_store, "UPDATE @last_turns SET ready = ready - 600")
        await sql(new_store, "UPDATE @journals SET updated = updated - 600")
        async with Runs(store, scripted("Done.")[0]) as runs:
            [waited] = entries(await runs.wait("a"), "waited")
    assert 600 <= waited["seconds"] < 700
