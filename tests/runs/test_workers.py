"""The bounds of `fanloop.runs.Runs`, and what it does when its store misbehaves."""

import asyncio
import subprocess

import anyio
import pytest
from runs_support import Gate, on_screen, outcomes, payer, shown_text, watched, words
from services import empty_schema, sql
from structlog.testing import capture_logs
from support import scripted

from fanloop import Context, ConversationBusy, StoreError, tool
from fanloop.runs import Runs
from fanloop.stores import PostgresStore, SQLiteStore
from fanloop.testing import Reply, call


async def test_further_turns_wait_and_go_in_order(new_store):
    agent, _ = scripted(respond=lambda _: "Done.")
    gates = {id: Gate() for id in "abcd"}

    async def run(id, conversation):
        await gates[id]()
        await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run, max_turns=2) as runs:
        for id in gates:
            await runs.start(id, "Go.")
        await gates["b"].reached.wait()
        await runs.read("d")
        assert not gates["c"].reached.is_set()
        gates["a"].open()
        await gates["c"].reached.wait()
        assert not gates["d"].reached.is_set()
        for id, gate in gates.items():
            gate.open()
            assert (await runs.wait(id)).status == "answered"


async def test_rival_workers_run_each_turn_once(new_store):
    agent, model = scripted(respond=lambda _: "Done.")
    ids = [str(number) for number in range(12)]
    async with new_store() as one, new_store() as other:
        for id in ids:
            await Runs(one, None).start(id, "Go.")
        async with Runs(one, agent, max_turns=3) as runs, Runs(other, agent, max_turns=3):
            for id in ids:
                assert outcomes((await watched(runs, id))[0]) == ["answered"]
    assert len(model.requests) == len(ids)


async def test_a_worker_takes_only_the_turns_of_its_queue(new_store):
    async with new_store() as store, Runs(store, scripted("Sales.")[0], queue="sales") as sales:
        await Runs(store, None, queue="support").start("a", "Help.")
        await sales.start("b", "Sell.")
        assert words(await sales.wait("b")) == ["Sell.", "Sales."]
        assert words(await sales.read("a")) == ["Help."]


async def test_after_the_grace_an_idempotent_call_runs_again_under_its_id(new_store):
    call_ids = []
    gate = Gate()

    async def pay(ctx: Context[None]) -> str:
        call_ids.append(ctx.call_id)
        await gate()
        return "paid"

    agent, _ = scripted(call("pay"), "Paid.", tools=[tool(idempotent=True)(pay)])
    async with new_store() as store:
        async with Runs(store, agent, grace=0.01) as runs:
            await runs.start("a", "Pay.")
            await gate.reached.wait()
        gate.open()
        async with runs:
            events, _ = await watched(runs, "a")
    assert outcomes(events) == ["suspended", "answered"]
    assert len(call_ids) == 2 and len(set(call_ids)) == 1


async def test_handing_on_is_no_attempt(new_store):
    async with new_store() as store:
        await Runs(store, None).start("a", "Go.")
        for _ in range(3):
            gate = Gate()
            async with Runs(store, scripted([gate])[0], attempts=1):
                await gate.reached.wait()
        async with Runs(store, scripted("Done.")[0], attempts=1) as runs:
            assert (await runs.wait("a")).status == "answered"


async def test_a_conversation_is_free_as_soon_as_its_turn_is_seen_to_stop(new_store):
    agent, _ = scripted(respond=lambda _: "Done.")
    async with new_store() as store, Runs(store, agent) as runs:
        for _ in range(5):
            await runs.start("a", "Go.")
            await watched(runs, "a")
            assert await store.delete("a")


async def test_a_conversation_that_is_open_elsewhere_is_busy(new_store):
    async with new_store(lease=0.05) as store, store.open("a"):
        with pytest.raises(ConversationBusy):
            await Runs(store, None).start("a", "Go.")


async def test_old_events_are_pruned_and_a_late_watcher_gets_the_transcript(new_store):
    async with new_store() as store, Runs(store, scripted("Hi.")[0], keep_events=0) as runs:
        await runs.start("a", "Hello.")
        await runs.wait("a")
        while await sql(new_store, "SELECT 1 FROM @events"):
            pass
        [snapshot], _ = await watched(runs, "a")
    assert snapshot.status == "answered"
    assert [item.text for item in snapshot.items] == ["Hello.", "Hi."]


async def test_a_long_turn_keeps_few_events_but_all_of_the_reply_that_streams(new_store):
    gate = Gate()
    answer = Reply("x" * 200, gate, "!", delta_size=1)
    agent, _ = scripted(*[call("pay", amount=1)] * 8, answer, tools=[payer()[0]])
    async with new_store() as store, Runs(store, agent, max_events=20) as runs:
        await runs.start("a", "Pay.")
        await gate.reached.wait()
        [snapshot], cursor = await watched(runs, "a", until="turn_snapshot")
        events, cursor = await watched(runs, "a", cursor, until="text_delta")
        rest = runs.watch("a", cursor)
        while len(shown_text(events)) < 200:
            events.append((await anext(rest))[1])
        gate.open()
        events += [event async for _, event in rest]
    assert [item.state for item in snapshot.items if item.type == "call"][:7] == ["ok"] * 7
    assert shown_text(events) == "x" * 200 + "!"
    stored = b"".join(lines for (lines,) in await sql(new_store, "SELECT lines FROM @events"))
    assert b"tool_started" not in stored


async def test_events_and_commands_are_deleted_with_their_conversation(new_store, tmp_path):
    async with new_store() as store:
        async with Runs(store, scripted(["a secret reply", Gate()])[0]) as runs:
            await runs.start("a", "Go.")
            await watched(runs, "a", until="text_delta")
        await runs.send("a", "a secret command")
        tables = ("last_turns", "events", "commands")
        assert all([await sql(new_store, f"SELECT 1 FROM @{table}") for table in tables])
        await store.delete("a")
        assert not any([await sql(new_store, f"SELECT 1 FROM @{table}") for table in tables])
        # By another process, since closing a file here would drop this one's locks on it.
        files = subprocess.check_output(["cat", "/dev/null", *tmp_path.iterdir()])
        assert b"a secret" not in files


async def test_a_worker_that_has_lost_its_lease_adds_nothing(new_store):
    gate = Gate()
    pay, paid = payer()
    stale, _ = scripted(["Stale ", gate, "words.", call("pay", amount=1)], tools=[pay])
    async with new_store(lease=600) as first, new_store() as second:
        async with Runs(first, stale, max_turns=1) as runs:
            await runs.start("a", "Go.")
            await watched(Runs(second, None), "a", until="text_delta")
            await sql(new_store, "UPDATE @leases SET expires = 0")
            async with Runs(second, scripted("Fresh.")[0]):
                await runs.wait("a")
            gate.open()
        events, _ = await watched(runs, "a")
    assert shown_text(events) == "Fresh." and not paid
    assert outcomes(events) == ["suspended", "answered"]


async def test_a_turn_and_its_watcher_sit_out_a_failing_store(new_store):
    gate = Gate()
    agent, _ = scripted(["Lost ", gate, "words."], "Found.")
    async with new_store(lease=0.1) as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        stream = runs.watch("a")
        events = []
        while not shown_text(events):
            events.append((await anext(stream))[1])
        await sql(new_store, "ALTER TABLE @journals RENAME TO gone")
        with capture_logs() as logs:
            gate.open()
            # Until it lets go, the worker would still store the reply if the store came back.
            while not any(line["event"] == "turn_interrupted" for line in logs):
                await anyio.sleep(0.005)
        await sql(new_store, "ALTER TABLE gone RENAME TO @journals")
        events += [event async for _, event in stream]
    assert on_screen(events) == "Found."


async def test_a_damaged_conversation_ends_its_watchers_and_holds_up_no_other(new_store):
    async with new_store() as store:
        runs = Runs(store, scripted("Hi.")[0], max_turns=1)
        await runs.start("hurt", "Hello.")
        await sql(new_store, "UPDATE @journals SET checksum = 1")
        await runs.start("whole", "Hello.")
        async with runs:
            assert (await runs.wait("whole")).status == "answered"
            events, _ = await watched(runs, "hurt")
    assert (events[-1].outcome, events[-1].error) == ("failed", "StoreError")


async def test_closing_the_store_ends_its_watchers(new_store):
    async def watch():
        with pytest.raises(StoreError):
            await watched(runs, "a")

    async with anyio.create_task_group() as tasks, new_store() as store:
        runs = Runs(store, None)
        await runs.start("a", "Go.")
        tasks.start_soon(watch)
        await runs.read("a")


@pytest.mark.parametrize(
    "setting",
    [{"grace": -1}, {"max_turns": 0}, {"attempts": 0}, {"keep_events": -1}, {"queue": ""}],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Runs(SQLiteStore("unused.db"), None, **setting)


def test_an_agent_that_needs_deps_is_refused():
    def look(ctx: Context[dict]) -> str: ...

    for run in (scripted(tools=[look])[0], "agent"):
        with pytest.raises(TypeError):
            Runs(SQLiteStore("unused.db"), run)


@pytest.mark.slow
async def test_a_turn_runs_and_is_watched_behind_pgbouncer():
    from stores.postgres_support import pgbouncer

    gate = Gate()
    agent, _ = scripted([gate, "One."], "Two.")
    with empty_schema() as direct, pgbouncer(direct) as dsn:
        async with PostgresStore(dsn) as one, PostgresStore(dsn) as other, Runs(one, agent):
            runs = Runs(other, None)
            await runs.start("a", "Count.")
            await gate.reached.wait()
            await runs.send("a", "Go on.")
            gate.open()
            assert shown_text((await watched(runs, "a"))[0]) == "One.Two."


@pytest.mark.slow
async def test_a_locked_turn_holds_up_no_other():
    from stores.postgres_support import transaction

    gate = Gate()
    agent, _ = scripted([gate, "Locked."], "Free.")
    with empty_schema() as dsn:
        async with PostgresStore(dsn) as store, Runs(store, agent) as runs:
            await runs.start("locked", "Go.")
            await gate.reached.wait()
            with transaction(dsn, "SELECT FROM fanloop_last_turns FOR UPDATE"):
                gate.open()
                await runs.start("free", "Go.")
                assert shown_text((await watched(runs, "free"))[0]) == "Free."
            events, _ = await watched(runs, "locked")
    assert shown_text(events) == "Locked." and outcomes(events) == ["answered"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stray_cancellation_fails_its_own_turn_only(new_store, anyio_backend):
    gate = Gate()
    agent, _ = scripted([gate, "Done."])

    async def run(id, conversation):
        if id == "stray":
            future = asyncio.Future()
            future.cancel()
            await future
        await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("other", "Go.")
        await gate.reached.wait()
        await runs.start("stray", "Go.")
        assert (await runs.wait("stray")).status == "failed"
        gate.open()
        assert (await runs.wait("other")).status == "answered"


async def test_events_that_cannot_be_read_give_a_snapshot(new_store):
    async with new_store() as store, Runs(store, scripted("Hi.")[0]) as runs:
        await runs.start("a", "Hello.")
        await runs.wait("a")
        if new_store.func is SQLiteStore:
            await sql(new_store, "UPDATE slots_of_events SET size = size - 2")
        else:
            await sql(new_store, "UPDATE @events SET lines = substr(lines, 2)")
        [snapshot], _ = await watched(runs, "a")
    assert snapshot.status == "answered"


async def test_no_retry_gives_a_turn_a_fresh_allowance(new_store):
    pay, paid = payer()
    agent, _ = scripted(respond=lambda _: call("pay", amount=1), tools=[pay], max_rounds=1)

    async def run(id, conversation):
        try:
            await agent.run(conversation=conversation)
        finally:
            raise StoreError("The ledger could not be saved.")

    async with new_store() as store, Runs(store, run) as runs:
        await runs.start("a", "Pay.")
        assert (await runs.wait("a")).error == "LimitReached" and paid == [1]


@pytest.mark.parametrize("error", [LookupError, None])
async def test_after_a_crash_a_function_that_runs_nothing_fails_its_turn(new_store, error):
    gate = Gate()
    calls = []

    async def run(id, conversation):
        calls.append(id)
        if len(calls) > 1:  # without this, a worker that repeated it would never end
            await scripted("Done.")[0].run(conversation=conversation)
        elif error:
            raise error

    async with (
        new_store(lease=600) as first,
        new_store() as second,
        Runs(first, scripted(["Lost ", gate])[0], max_turns=1) as runs,
    ):
        await runs.start("a", "Go.")
        await watched(runs, "a", until="text_delta")
        await sql(new_store, "UPDATE @leases SET expires = 0")
        async with Runs(second, run) as heir:
            events, _ = await watched(heir, "a")
    assert outcomes(events) == ["failed"] and calls == ["a"]


@pytest.mark.parametrize("action", ["approve", "send"])
async def test_a_turn_stays_in_its_queue_whoever_has_it_go_on(new_store, action):
    pay, _ = payer(approval=True)
    first = call("pay", amount=1) if action == "approve" else "Sales."
    sales_agent, _ = scripted(first, "Sales.", tools=[pay])
    other_agent, _ = scripted("Other.", tools=[pay])
    async with (
        new_store() as store,
        Runs(store, sales_agent, queue="sales") as sales,
        Runs(store, other_agent) as other,
    ):
        await sales.start("a", "Sell.")
        pending = (await sales.wait("a")).pending
        await (other.approve("a", pending[0].id) if pending else other.send("a", "More."))
        assert words(await other.wait("a"))[-1] == "Sales."
        await other.start("a", "And you?")
        assert words(await other.wait("a"))[-1] == "Other."
