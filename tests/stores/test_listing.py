"""What a listing says of each conversation, and which of them an expiry removes."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest
from services import connect, sql
from support import scripted

from fanloop import Conversation, RequestRejected, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore, StoreError, Wait
from fanloop.testing import Failure, call

TOMORROW = datetime.now(UTC) + timedelta(days=1)


@tool(approval=True)
def refund(order: int) -> str:
    return "refunded"


def answered(text="Hello."):
    return Conversation.from_messages(
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Hi."}]
    )


async def one_of_each(store):
    """Each conversation's id is its status."""
    await store.add("answered", answered())
    async with store.open("paused") as conversation:
        agent, _ = scripted([call("refund", order=1), call("refund", order=2)], tools=[refund])
        await agent.run("Refund.", conversation=conversation)
    async with store.open("failed") as conversation:
        with pytest.raises(RequestRejected):
            await scripted(Failure(401))[0].run("Hi.", conversation=conversation)
    async with store.open("unfinished") as conversation:
        await conversation.add_prompt("Hi.")
    runs = Runs(store, None, queue="mail")
    await runs.start("cancelled", "Hi.")
    await runs.cancel("cancelled")
    await runs.start("queued", "Hi.")


async def ids(store, *arguments, **filters):
    return [summary.id for summary in await store.list(*arguments, **filters)]


@pytest.mark.parametrize("few", [2000, 0], ids=["sorted", "by index"])
async def test_a_listing_filters_by_status_age_and_prefix(store, few, monkeypatch):
    monkeypatch.setattr("fanloop.stores._catalog._FEW", few)
    await one_of_each(store)
    async with store.open("running") as conversation:
        await conversation.add_prompt("Hi.")
        everything = await store.list()
        order = ["running", "queued", "cancelled", "unfinished", "failed", "paused", "answered"]
        assert [(each.id, each.status) for each in everything] == [(id, id) for id in order]
        for summary in everything:
            assert await store.list(status=summary.status) == [summary]
            assert await store.summary(summary.id) == summary
        assert await ids(store, limit=2, offset=3) == order[3:5]
    assert await ids(store, status=["failed", "queued"]) == ["queued", "failed"]
    assert await ids(store, status="unfinished") == ["running", "unfinished"]
    assert await ids(store, "u", status="unfinished") == ["unfinished"]
    assert await ids(store, status=[]) == []
    between = everything[3].updated + (everything[2].updated - everything[3].updated) / 2
    assert await ids(store, before=between) == order[3:]
    assert await ids(store, after=between) == order[:3]


async def test_a_summary_has_the_error_the_waits_and_the_queue_and_reads_no_entry(store, new_store):
    await one_of_each(store)
    await sql(new_store, "DELETE FROM @entries")
    found = {each.id: (each.error, each.waits_for, each.queue) for each in await store.list()}
    assert found["failed"] == ("RequestRejected", (), None)
    assert found["paused"] == (None, (Wait("approval", "refund"),), None)
    assert found["queued"] == (None, (), "mail")
    with pytest.raises(KeyError, match="que"):
        await store.summary("que")


@pytest.mark.parametrize("few", [2000, 0], ids=["sorted", "by index"])
async def test_a_turn_is_queued_once_its_calls_are_decided(store, few, monkeypatch):
    monkeypatch.setattr("fanloop.stores._catalog._FEW", few)
    await one_of_each(store)
    runs = Runs(store, None)
    for pending in (await runs.read("paused")).pending:
        await runs.approve("paused", pending.id)
    assert await ids(store, status="queued") == ["paused", "queued"]
    assert await ids(store, status="paused") == []
    assert (await store.summary("paused")).waits_for == ()


@pytest.mark.parametrize("few", [2000, 0], ids=["sorted", "by index"])
async def test_a_listing_follows_a_turn_into_its_sleep_and_out(store, new_store, few, monkeypatch):
    async def listed():
        statuses = ("queued", "running", "sleeping", "unfinished", "cancelled")
        return [status for status in statuses for _ in await store.list(status=status)]

    monkeypatch.setattr("fanloop.stores._catalog._FEW", few)
    runs = Runs(store, None)
    await runs.start("a", "Hi.")
    await sql(new_store, "UPDATE @last_turns SET ready = NULL, wake = 1e10")
    assert await listed() == ["sleeping"] and await ids(store) == ["a"]
    await runs.start("a")
    assert await listed() == ["queued"]
    await sql(new_store, "UPDATE @last_turns SET ready = NULL, wake = 1")
    assert await listed() == ["queued"]  # though no worker has put it in line
    await store.turns.wake("default")
    assert await listed() == ["queued"]
    await runs.cancel("a")
    async with store.open("a") as conversation:
        await conversation.add_prompt("More.")
        assert await listed() == ["running"]
    assert await listed() == ["unfinished"]


@pytest.mark.parametrize("new_store", ["postgres"], indirect=True)
async def test_a_locked_journal_keeps_no_other_turn_asleep(store, new_store):
    for id in ("locked", "free"):
        await Runs(store, None).start(id, "Hi.")
    await sql(new_store, "UPDATE @last_turns SET ready = NULL, wake = 1")
    opened, _ = await anyio.to_thread.run_sync(connect, new_store)
    with opened as other:
        for statement in ("BEGIN", "SELECT FROM fanloop_journals WHERE id = 'locked' FOR UPDATE"):
            await anyio.to_thread.run_sync(other.execute, statement)
        await store.turns.wake("default")
        await anyio.to_thread.run_sync(other.execute, "ROLLBACK")
    woken = "SELECT wake IS NULL FROM @last_turns ORDER BY conversation"
    assert await sql(new_store, woken) == [(False,), (True,)]


async def test_the_cost_adds_up_over_leases_sub_agents_and_copies(store):
    clerk, _ = scripted(call("refund", order=1), "Done.", tools=[refund])
    agent, _ = scripted(
        call("clerk", task="Go."), "Done.", tools=[clerk.as_tool("clerk", "Helps.")]
    )
    async with store.open("a") as conversation:
        await agent.run("Refund.", conversation=conversation)
    assert (await store.summary("a")).waits_for == (("approval", "refund"),)
    async with store.open("a") as conversation:
        await conversation.approve(conversation.pending[0].id)
        await agent.run(conversation=conversation)
    await store.add("copy", conversation)
    costs = [charge.usd for charge in conversation.charges()]
    assert len(costs) == 4 and all(costs)
    for summary in await store.list():
        assert (summary.usd, summary.waits_for) == (pytest.approx(sum(costs)), ())


async def test_a_request_with_no_known_price_leaves_the_cost_unknown(store):
    agent, _ = scripted("One.", "Two.")
    async with store.open("a") as conversation:
        await agent.replace(model="my-own").run("Hi.", conversation=conversation)
        await agent.run("Hi.", conversation=conversation)
    assert (await store.summary("a")).usd is None


async def test_bad_input_is_named_and_removes_nothing(store):
    await store.add("a", answered())
    with pytest.raises(ValueError, match=r"status takes one or more of queued, .* not 'faild'"):
        await store.list(status="faild")
    with pytest.raises(ValueError, match="not 3"):
        await store.list(status=3)
    with pytest.raises(TypeError, match="after takes a datetime"):
        await store.list(after=0)
    with pytest.raises(TypeError, match=r"before takes a datetime.* not timedelta"):
        await store.expire(timedelta(days=30))
    with pytest.raises(ValueError, match="before needs a time zone"):
        await store.expire(datetime(2100, 1, 1))
    with pytest.raises(TypeError, match="prefix takes a str"):
        await store.expire(TOMORROW, None)
    assert await ids(store) == ["a"]


async def test_an_expiry_removes_only_what_has_ended(store, new_store):
    await one_of_each(store)
    assert await store.expire(TOMORROW - timedelta(days=2)) == 0
    assert await store.expire(TOMORROW, "fail") == 1
    for id in ("open here", "open elsewhere"):
        await store.add(id, answered())
    waiting = await store.read("paused")
    ended = b'{"type":"ended","outcome":"failed","error":"OSError"}'
    await store.add("failed, and waits", Conversation.from_entries([*waiting.entries, ended]))
    async with new_store() as other, other.open("open elsewhere"), store.open("open here"):
        before = await store.list()
        expirable = await store.expirable(TOMORROW)
        assert await store.expirable(TOMORROW, "open") == []
        assert await store.expire(TOMORROW) == 2
        left = await ids(store)
        assert expirable == [summary for summary in before if summary.id not in left]
    kept = ["failed, and waits", "open elsewhere", "open here", "paused", "queued", "unfinished"]
    assert sorted(await ids(store)) == kept
    assert await sql(new_store, "SELECT count(*) FROM @last_turns") == [(1,)]
    for pending in waiting.pending:
        await Runs(store, None).deny("failed, and waits", pending.id)
    assert await store.expire(TOMORROW, "failed") == 1


async def test_an_expiry_takes_many_batches_and_leaves_no_copy(store, new_store, monkeypatch):
    monkeypatch.setattr("fanloop.stores._open_store._EXPIRY_ENTRIES", 3)
    for number in range(10):
        await store.add(f"old/{number}", answered("a secret " * 200))
    await store.add("other", answered())
    assert await store.expire(TOMORROW, "old/") == 10
    assert await ids(store) == ["other"]
    assert await sql(new_store, "SELECT count(*) FROM @entries") == [(1,)]
    if new_store.func is SQLiteStore:
        async for path in anyio.Path(new_store.args[0]).parent.iterdir():
            assert b"a secret" not in await path.read_bytes()


async def test_a_conversation_that_is_taken_up_during_an_expiry_stays(
    store, new_store, monkeypatch
):
    """The conversations change after the expiry has found them, and before their batch."""
    monkeypatch.setattr("fanloop.stores._open_store._EXPIRY_ENTRIES", 1)
    for id in ("first", "opened", "started"):
        await store.add(id, answered())
    between_batches, changed, sleep = anyio.Event(), anyio.Event(), anyio.sleep

    async def pause(seconds):
        monkeypatch.setattr(anyio, "sleep", sleep)
        between_batches.set()
        await changed.wait()

    async def change(other):
        await between_batches.wait()
        await Runs(other, None).start("started", "More.")
        async with other.open("opened"):
            changed.set()
            await anyio.sleep_forever()

    async with new_store() as other, anyio.create_task_group() as tasks:
        monkeypatch.setattr(anyio, "sleep", pause)
        tasks.start_soon(change, other)
        assert await store.expire(TOMORROW) == 1
        tasks.cancel_scope.cancel()
    assert await ids(store) == ["started", "opened"]


@pytest.mark.parametrize("new_store", ["sqlite"], indirect=True)
async def test_an_expiry_says_so_if_a_reader_keeps_a_copy(new_store):
    async with new_store(timeout=0.2) as store:
        await store.add("a", answered())
        opened, _ = await anyio.to_thread.run_sync(connect, new_store)
        with opened as reader:
            for statement in ("BEGIN", "SELECT count(*) FROM journals"):
                await anyio.to_thread.run_sync(reader.execute, statement)
            with pytest.raises(StoreError, match="erase the last copy"):
                await store.expire(TOMORROW)
        assert await store.expire(TOMORROW) == 0 and await ids(store) == []


async def test_a_prompt_that_waits_behind_an_ended_turn_is_listed_and_never_expires(store):
    await one_of_each(store)
    await Runs(store, None).start("paused", "Next.", if_busy="queue")
    async with store.open("paused") as conversation:
        await conversation.cancel()
    await store.add("a copy", conversation)
    await store.expire(TOMORROW)
    for id in ("paused", "a copy"):
        assert await Runs(store, None).queued_prompts(id) == ["Next."]
    assert await ids(store, status="queued") == ["paused", "queued"]
    assert all(queue.oldest_wait < 3600 for queue in await store.queues())


async def test_a_deadline_beyond_the_calendar_breaks_no_listing(store):
    @tool(approval=True, expires_after=1e18)
    def pay() -> str: ...

    async with Runs(store, scripted(call("pay"), tools=[pay])[0]) as runs:
        await runs.start("a", "Pay.")
        await runs.wait("a")
    [summary] = await store.list()
    assert summary.wakes_at.astimezone().year == 9999
