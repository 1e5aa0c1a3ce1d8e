"""What a network, a pooler, a failover or another program's locks can do to a `PostgresStore`."""

import socket
import traceback
from contextlib import AsyncExitStack

import anyio
import pytest
from postgres_support import Relay, execute, pgbouncer, primary_and_standby, transaction
from support import scripted

from fanloop import Conversation
from fanloop.stores import ConversationBusy, PostgresStore, StoreError
from fanloop.testing import call

pytestmark = pytest.mark.slow


def paying_agent(*before_the_call):
    paid = []

    async def pay() -> str:
        paid.append(1)
        return "paid"

    return scripted([*before_the_call, call("pay")], "Done.", tools=[pay])[0], paid


async def test_a_dropped_connection_is_made_again_and_the_lease_holds(dsn):
    dropped = []

    async def drop():
        dropped.extend(relay.connections)
        relay.drop()

    relay, (agent, paid) = Relay(), paying_agent(drop)
    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed) as store,
        store.open("a") as conversation,
    ):
        assert (await agent.run("Pay.", conversation=conversation)).text == "Done."
        assert (await store.read("a")).entries == conversation.entries
    assert paid == [1] and len(relay.connections) > len(dropped)


@pytest.mark.parametrize("fault", ["cut", "silence"])
async def test_an_append_whose_answer_is_lost_is_stored_once(dsn, fault):
    relay, (agent, paid) = Relay(), paying_agent()
    relay.fault = fault
    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed, timeout=2) as store,
        store.open("a") as conversation,
    ):
        assert (await agent.run("Pay.", conversation=conversation)).text == "Done."
        assert (await store.read("a")).entries == conversation.entries
    assert paid == [1] and len(relay.carried_the_marker) == 2


async def test_a_silent_server_stops_the_run_and_another_store_takes_over(dsn):
    relay, (agent, paid) = Relay(), paying_agent()
    relay.fault = "blackout"
    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed, timeout=1, lease=0.5) as store,
        store.open("a") as cut,
    ):
        with pytest.raises(StoreError, match="no answer within timeout=1"):
            await agent.run("Pay.", conversation=cut)
        async with PostgresStore(dsn) as other, other.open("a") as resumed:
            assert (await agent.run(conversation=resumed)).text == "Done."
        relay.restore()
    assert "unknown" in resumed.messages[2]["content"][0]["content"] and not paid


async def assert_is_held(dsn, id):
    async with PostgresStore(dsn, lease=1, timeout=1) as rival:
        with pytest.raises(ConversationBusy):
            await rival.open(id).__aenter__()


async def test_connections_that_fall_silent_are_replaced_and_the_lease_holds(dsn):
    relay, (agent, paid) = Relay(), paying_agent()
    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed, lease=2, timeout=3) as store,
        store.open("a") as conversation,
    ):
        await assert_is_held(dsn, "a")  # by now, renewals have their connection too
        relay.silence()
        await assert_is_held(dsn, "a")
        assert (await agent.run("Pay.", conversation=conversation)).text == "Done."
        assert (await store.read("a")).entries == conversation.entries and paid == [1]


@pytest.mark.parametrize(
    "lock",
    [
        "SELECT FROM fanloop_journals WHERE id = 'locked' FOR UPDATE",
        "UPDATE fanloop_journals SET updated = 0 WHERE id = 'locked'",
    ],
)
async def test_a_locked_row_holds_up_only_its_own_conversation(dsn, lock):
    agent, _ = scripted(respond=lambda request: "Yes.")
    async with (
        PostgresStore(dsn, lease=1) as store,
        store.open("locked") as locked,
        anyio.create_task_group() as tasks,
    ):
        with transaction(dsn, lock):
            tasks.start_soon(locked.add_prompt, "Later.")
            await anyio.wait_all_tasks_blocked()
            async with store.open("other") as other:
                await agent.run("Now?", conversation=other)
                await assert_is_held(dsn, "other")
            await assert_is_held(dsn, "locked")
            assert [each.id for each in await store.list()] == ["other"]
    assert execute(dsn, "SELECT length FROM fanloop_journals ORDER BY id") == [(1,), (3,)]


async def test_a_lock_that_stays_fails_only_its_own_operations(dsn):
    async with PostgresStore(dsn, lease=0.5, timeout=0.5) as store, AsyncExitStack() as held:
        locked = await held.enter_async_context(store.open("a"))
        await locked.add_prompt("Hi.")
        with transaction(dsn, "SELECT FROM fanloop_journals FOR UPDATE"):
            with pytest.raises(StoreError, match="'a': still locked"):
                await locked.add_prompt("More.")
            await held.aclose()
            with pytest.raises(ConversationBusy, match="locked in the database"):
                await store.open("a").__aenter__()
        with (
            transaction(dsn, "SELECT FROM fanloop_appends FOR UPDATE"),
            pytest.raises(StoreError, match="'a': still locked"),
        ):
            await store.delete("a")
        assert len((await store.read("a")).entries) == 1 and await store.delete("a")


async def test_a_holder_whose_own_row_is_locked_keeps_its_leases_and_works_on(dsn):
    async with PostgresStore(dsn, lease=0.2) as store, store.open("a") as conversation:
        with transaction(dsn, "SELECT FROM fanloop_leases FOR UPDATE"):
            await assert_is_held(dsn, "a")
            async with store.open("b"):
                await conversation.add_prompt("Hi.")
        assert (await store.read("a")).entries == conversation.entries


async def test_leases_are_renewed_while_an_append_waits_for_a_table(dsn):
    async with (
        PostgresStore(dsn, lease=1) as store,
        store.open("a") as conversation,
        anyio.create_task_group() as tasks,
    ):
        with transaction(dsn, "LOCK fanloop_appends IN EXCLUSIVE MODE"):
            tasks.start_soon(conversation.add_prompt, "Hi.")
            await assert_is_held(dsn, "a")


async def test_the_store_follows_a_failover_with_its_leases():
    agent, _ = scripted(respond=lambda request: "Yes.")
    with primary_and_standby() as (old, new):
        both = f"postgresql://fanloop@127.0.0.1:{old.port},127.0.0.1:{new.port}/postgres"
        async with PostgresStore(both) as store, store.open("a") as conversation:
            await agent.run("Before?", conversation=conversation)
            new.control("promote")
            old.configure("default_transaction_read_only = on")
            old.configure("synchronous_standby_names = ''")
            await agent.run("After?", conversation=conversation)
            assert (await store.read("a")).entries == conversation.entries
            await assert_is_held(new.dsn, "a")
        lengths = "SELECT length FROM fanloop_journals"
        assert (execute(old.dsn, lengths), execute(new.dsn, lengths)) == ([(3,)], [(6,)])


async def test_it_works_behind_pgbouncer_in_transaction_mode(dsn):
    agent, _ = scripted(respond=lambda request: "Yes.")

    async def converse(id):
        async with PostgresStore(pooled) as store:
            for _ in range(10):
                async with store.open(id) as conversation:
                    await agent.run("Again?", conversation=conversation)

    with pgbouncer(dsn) as pooled:
        async with anyio.create_task_group() as tasks:
            for id in "abcd":
                tasks.start_soon(converse, id)
    assert execute(dsn, "SELECT length FROM fanloop_journals") == [(30,)] * 4


async def test_a_queue_that_moves_is_no_timeout(dsn):
    relay, listed = Relay(), []

    async def look():
        listed.append(await store.list())

    async with (
        relay.to(dsn) as relayed,
        PostgresStore(relayed, timeout=1) as store,
        anyio.create_task_group() as tasks,
    ):
        relay.latency = 0.02
        for _ in range(35):
            tasks.start_soon(look)
    assert listed == [[]] * 35


async def test_errors_name_the_server_and_never_the_password():
    password = "hunter" + "2"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store = PostgresStore(
            f"postgresql://me:{password}@127.0.0.1:{closed.getsockname()[1]}/shop"
        )
        with pytest.raises(
            StoreError, match=r"host=127\.0\.0\.1.*dbname=shop.*could not be opened"
        ) as refused:
            await store.__aenter__()
    with pytest.raises(ValueError, match="dsn is not of the form") as malformed:
        PostgresStore(f"postgresql+asyncpg://me:{password}@127.0.0.1/shop")
    shown = [
        repr(store),
        *traceback.format_exception(refused.value),
        *traceback.format_exception(malformed.value),
    ]
    assert password not in "".join(shown)


async def test_writes_that_are_too_large_together_go_one_by_one(dsn, monkeypatch):
    monkeypatch.setattr("fanloop.stores._postgres.MAX_APPEND_BYTES", 1500)
    conversation = Conversation.from_messages([{"role": "user", "content": "x" * 1000}])
    async with PostgresStore(dsn) as store, anyio.create_task_group() as tasks:
        for number in range(20):
            tasks.start_soon(store.add, str(number), conversation)
    assert execute(dsn, "SELECT count(DISTINCT xmin::text) FROM fanloop_appends") == [(20,)]
