"""A store outlasts outages, stalls, jumps of the clock and failovers that lose commits."""

import time
from contextlib import aclosing, asynccontextmanager, suppress

import anyio
import pytest
from postgres_support import Relay, execute
from services import connect, sql
from support import contents, scripted

from fanloop import Context, Conversation
from fanloop.runs import Runs
from fanloop.stores import ConversationBusy, PostgresStore, StoreError
from fanloop.testing import call

pytestmark = pytest.mark.slow


async def test_half_a_second_without_the_database_loses_no_result_and_cuts_no_call_short(dsn):
    relay = Relay()
    is_away = anyio.Event()
    ledger = []

    async def transfer(ctx: Context) -> str:
        ledger.append("debit")
        async with relay.outage():
            is_away.set()
            ctx.progress("half way")
            await anyio.sleep(0.5)
        ledger.append("credit")
        return "moved"

    async def note() -> str:
        await is_away.wait()
        return "noted"

    agent, model = scripted([call("transfer"), call("note")], "Done.", tools=[transfer, note])
    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed) as store,
        Runs(store, agent) as runs,
    ):
        await runs.start("a", "Go.")
        assert (await runs.wait("a")).status == "answered"
    assert ledger == ["debit", "credit"] and contents(model.requests[1]) == ["moved", "noted"]


async def test_reads_writes_and_commands_wait_for_the_database_to_return(dsn):
    relay = Relay()
    async with relay.to(dsn) as relayed, PostgresStore(relayed) as store:
        runs = Runs(store, None)
        await runs.start("a", "Go.")
        async with store.open("b") as b, anyio.create_task_group() as tasks, relay.outage():
            tasks.start_soon(store.list)
            tasks.start_soon(b.add_prompt, "Hi.")
            tasks.start_soon(runs.send, "a", "Hurry.")
            await anyio.sleep(0.3)
        assert (await store.read("b")).entries == b.entries
        assert b"".join((await runs.read("a")).entries).count(b"Hurry.") == 1


async def test_an_outage_longer_than_the_timeout_fails_with_its_cause(dsn):
    relay = Relay()
    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed, timeout=0.6) as store,
        store.open("a") as conversation,
        relay.outage(),
    ):
        with pytest.raises(StoreError, match=r"timeout=0\.6 seconds: .*connection"):
            await conversation.add_prompt("Hi.")
        with pytest.raises(StoreError, match="could not list"):
            await store.list()


@asynccontextmanager
async def stalled(new_store):
    """Another program keeps every store from renewing."""
    opened, prefix = await anyio.to_thread.run_sync(connect, new_store)
    with opened as connection:
        lock = "BEGIN; LOCK fanloop_leases IN EXCLUSIVE MODE" if prefix else "BEGIN IMMEDIATE"
        await anyio.to_thread.run_sync(connection.execute, lock)
        yield
        await anyio.to_thread.run_sync(connection.execute, "ROLLBACK")


async def test_after_a_stall_longer_than_the_lease_workers_keep_their_turns(new_store):
    started = []
    all_started = anyio.Event()
    may_end = anyio.Event()

    async def pay() -> str:
        started.append(1)
        if len(started) == 9:
            all_started.set()
        await may_end.wait()
        return "paid"

    def respond(request):
        return call("pay") if len(request["messages"]) == 1 else "Done."

    agent, model = scripted(respond=respond, tools=[pay])
    async with (
        new_store(lease=1) as one,
        new_store(lease=1) as two,
        new_store(lease=1) as idle,
        Runs(one, agent, max_turns=5) as runs,
        Runs(two, agent, max_turns=5),
    ):
        for number in range(9):
            await runs.start(str(number), "Pay.")
        await all_started.wait()
        async with Runs(idle, agent):
            async with stalled(new_store):
                await anyio.sleep(1.5)
            await anyio.sleep(0.7)
            may_end.set()
            for number in range(9):
                await runs.wait(str(number))
    results = [contents(each) for each in model.requests if len(each["messages"]) > 1]
    assert results == [["paid"]] * 9


async def test_a_clock_that_jumps_ahead_takes_no_lease_from_a_living_holder(new_store):
    async with new_store(lease=2) as holder, new_store(lease=2) as rival, holder.open("a"):
        await sql(new_store, "UPDATE @leases SET expires = expires - 3600")
        with pytest.raises(ConversationBusy):
            await rival.open("a").__aenter__()


@pytest.mark.parametrize("taker", ["open", "worker"])
async def test_a_dead_holders_lease_expires_although_the_clock_has_gone_back(new_store, taker):
    agent, _ = scripted("Done.")
    async with new_store(lease=0.5) as store:
        await Runs(store, None).start("a", "Go.")
        await sql(new_store, f"INSERT INTO @leases VALUES ('0.5/dead', {time.time() + 3600})")
        await sql(new_store, "UPDATE @journals SET holder = '0.5/dead'")
        with anyio.fail_after(10):
            if taker == "open":
                async with store.open("a") as conversation:
                    await agent.run(conversation=conversation)
            else:
                async with Runs(store, agent) as runs:
                    conversation = await runs.wait("a")
    assert conversation.status == "answered"


async def remember_head(dsn):
    """A function that takes the database back to now, as a failover to a lagging standby does."""
    [(length, checksum, holder)] = await anyio.to_thread.run_sync(
        execute, dsn, "SELECT length, checksum, quote_nullable(holder) FROM fanloop_journals"
    )
    statement = f"""
        DELETE FROM fanloop_appends WHERE position >= {length};
        UPDATE fanloop_journals SET length = {length}, checksum = {checksum}, holder = {holder}
    """
    return lambda: anyio.to_thread.run_sync(execute, dsn, statement)


@pytest.mark.parametrize("loses_the_claim", [False, True])
@pytest.mark.parametrize("then", ["appends", "raises"])
async def test_the_holder_stores_again_what_a_failover_has_lost(dsn, loses_the_claim, then):
    def pay() -> str:
        return "paid"

    agent, _ = scripted(call("pay"), "Paid.", tools=[pay])
    async with PostgresStore(dsn) as store:
        await store.add("a", Conversation.from_messages([{"role": "user", "content": "Pay."}]))
        fail_over = await remember_head(dsn)
        with suppress(LookupError):
            async with store.open("a") as conversation:
                fail_over = fail_over if loses_the_claim else await remember_head(dsn)
                await agent.run(conversation=conversation)
                await fail_over()
                if then == "raises":
                    raise LookupError
                await conversation.add_prompt("More.")
        assert (await store.read("a")).entries == conversation.entries


async def test_a_question_that_a_failover_has_lost_is_stored_again(dsn):
    async def book(ctx: Context[None]) -> str:
        return await ctx.ask("Which seat?")

    async def until_asked():
        with anyio.fail_after(10):
            while not (await runs.read("a")).pending:
                await anyio.sleep(0.01)

    agent, _ = scripted(call("book"), tools=[book])
    relay = Relay()
    async with relay.to(dsn) as relayed, PostgresStore(relayed, lease=0.5) as store:
        runs = Runs(store, agent, grace=0)
        await runs.start("a", "Book.")
        fail_over = await remember_head(dsn)
        async with runs:
            await until_asked()
            await fail_over()
            relay.drop()
            await until_asked()


async def test_a_turn_goes_on_though_a_failover_has_lost_that_it_was_active(dsn):
    relay = Relay()
    paid = []

    async def pay() -> str:
        if not paid:
            paid.append(1)
            await fail_over()
            stop = "UPDATE fanloop_last_turns SET queued = NULL, ready = NULL, tries = 0, head = 0"
            await anyio.to_thread.run_sync(execute, dsn, f"{stop}; DELETE FROM fanloop_events")
            await anyio.to_thread.run_sync(
                execute, dsn, f"UPDATE fanloop_journals SET holder = {holder}"
            )
            relay.drop()
        return "paid"

    async def run(id, conversation):
        nonlocal holder
        query = "SELECT quote_literal(holder) FROM fanloop_journals"
        [(holder,)] = await anyio.to_thread.run_sync(execute, dsn, query)
        await agent.run(conversation=conversation)

    holder = None
    agent, _ = scripted(call("pay"), "Paid.", tools=[pay])
    async with relay.to(dsn) as relayed, PostgresStore(relayed, lease=0.5) as store:
        runs = Runs(store, run, grace=0)
        await runs.start("a", "Pay.")
        fail_over = await remember_head(dsn)
        async with runs:
            with anyio.fail_after(10):
                while (await runs.read("a")).status != "answered":
                    await anyio.sleep(0.01)


async def test_a_watcher_does_not_end_on_events_that_it_read_before_a_failover(dsn):
    async def answer(text):
        async with PostgresStore(dsn) as store, Runs(store, scripted(text)[0]) as runs:
            await runs.start("a")
            await runs.wait("a")

    relay = Relay()
    async with relay.to(dsn) as relayed, PostgresStore(relayed) as store:
        runs = Runs(store, None)
        await runs.start("a", "Go.")
        fail_over = await remember_head(dsn)
        await answer("Lost.")
        async with aclosing(runs.watch("a")) as stream:
            await anext(stream)
            relay.drop()
            await fail_over()
            forget = "DELETE FROM fanloop_events; UPDATE fanloop_last_turns SET head = 0"
            await anyio.to_thread.run_sync(execute, dsn, forget)
            await answer("Kept.")
            await runs.read("a")
            events = [event async for _, event in stream]
    [snapshot] = [event for event in events if event.type == "turn_snapshot"]
    assert snapshot.items[-1].text == "Kept."


async def test_a_watcher_gets_nothing_of_a_conversation_that_is_new_since_a_failover(dsn):
    forget = "DELETE FROM fanloop_journals; ALTER TABLE fanloop_journals ALTER key RESTART"
    seen = []

    async def watch(runs):
        with suppress(KeyError):
            async for _, event in runs.watch("ada/1"):
                seen.append(event)

    async with PostgresStore(dsn) as store, PostgresStore(dsn) as other_store:
        await Runs(store, None).start("ada/1", "Go.")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch, Runs(store, None))
            await anyio.wait_all_tasks_blocked()
            await store.read("ada/1")  # reads are in order, so the watcher now has its row
            await anyio.to_thread.run_sync(execute, dsn, forget)
            async with Runs(other_store, scripted("For Grace alone.")[0]) as runs:
                await runs.start("grace/1", "Go.")
                await runs.wait("grace/1")
    assert "Grace" not in repr(seen)


async def test_a_holder_never_continues_on_what_another_wrote_after_a_failover(dsn):
    async with PostgresStore(dsn) as store, PostgresStore(dsn) as other:
        await store.add("a", Conversation.from_messages([{"role": "user", "content": "Hi."}]))
        fail_over = await remember_head(dsn)
        async with store.open("a") as ours:
            await scripted("Ours.")[0].run(conversation=ours)
            await fail_over()
            async with other.open("a") as theirs:
                await theirs.add_prompt("Theirs.")
            with pytest.raises(StoreError, match="lease was lost"):
                await ours.add_prompt("More.")
        assert (await store.read("a")).entries == theirs.entries


async def test_a_release_that_a_failover_has_lost_is_made_again(dsn):
    relay = Relay()
    async with relay.to(dsn) as relayed, PostgresStore(relayed, lease=0.5) as store:
        async with store.open("a") as conversation:
            await conversation.add_prompt("Hi.")
            fail_over = await remember_head(dsn)
        async with store.open("keeps the store renewing"):
            await anyio.to_thread.run_sync(
                execute, dsn, "DELETE FROM fanloop_journals WHERE length = 0"
            )
            await fail_over()
            relay.drop()
            await store.list()
            held = "SELECT id FROM fanloop_journals WHERE holder IS NOT NULL"
            with anyio.fail_after(10):
                while await anyio.to_thread.run_sync(execute, dsn, held):
                    await anyio.sleep(0.05)
