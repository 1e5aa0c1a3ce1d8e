"""Outages, crashes at the worst moment, wrong clocks, lost commits, races and crowds."""

import asyncio
import json
import time
import tracemalloc
from contextlib import AsyncExitStack, aclosing, suppress

import anyio
import pytest
from msgspec.structs import replace
from runs_support import Gate, outcomes, payer, shown_text, watched, words
from services import sql
from support import scripted

from fanloop import Context, ConversationBusy, Decision, StoreError, tool
from fanloop.runs import Runs, _batches, _commands
from fanloop.stores import PostgresStore, SQLiteStore
from fanloop.stores._turn_store import TurnLease
from fanloop.testing import Reply, call


def states(conversation):
    return [item.state for item in conversation.transcript() if item.type == "call"]


def screen(events):
    """The replies that a watcher shows, if it takes each snapshot in place of all before it."""
    for place, event in reversed(list(enumerate(events))):
        if event.type == "turn_snapshot":
            replies = [item.text for item in event.items if item.type == "reply"]
            return "".join(replies) + shown_text(events[place + 1 :])
    return shown_text(events)


# Outages


@pytest.mark.parametrize("has_worked", [False, True])
@pytest.mark.slow
async def test_a_failed_commit_of_events_loses_nothing(new_store, monkeypatch, has_worked):
    is_down = False
    failed = anyio.Event()

    @tool
    async def work(ctx: Context[None]) -> str:
        nonlocal is_down
        is_down = True
        ctx.progress("first")
        await failed.wait()
        ctx.progress("second")
        return "done"

    async def flaky(*arguments):
        nonlocal is_down
        if not is_down:
            return await publish(*arguments)
        if has_worked:
            await publish(*arguments)
        is_down = False
        failed.set()
        raise StoreError("The connection was lost.")

    agent, _ = scripted(call("work"), "Done.", tools=[work])
    async with new_store(lease=0.2) as store, Runs(store, agent) as runs:
        publish = store.turns.publish
        monkeypatch.setattr(store.turns, "publish", flaky)
        await runs.start("a", "Work.")
        assert states(await runs.wait("a")) == ["ok"]
        events, _ = await watched(runs, "a")
    assert [event.data for event in events if event.type == "tool_progress"] == ["first", "second"]
    assert outcomes(events) == ["answered"]


def outage(new_store, *steps, tools=()):
    """A worker's function, whose tool `cut` takes the store away until its run has ended."""
    is_down = False

    @tool(read_only=True)
    async def cut() -> str:
        nonlocal is_down
        await sql(new_store, "ALTER TABLE @journals RENAME TO gone")
        is_down = True
        return "cut"

    agent, _ = scripted(*steps, tools=[cut, *tools])

    async def run(id, conversation):
        nonlocal is_down
        try:
            await agent.run(conversation=conversation)
        finally:
            if is_down:
                is_down = False
                with anyio.CancelScope(shield=True):
                    await sql(new_store, "ALTER TABLE gone RENAME TO @journals")

    return run


@pytest.mark.slow
async def test_an_outage_that_its_worker_survives_is_no_attempt(new_store):
    run = outage(new_store, call("cut"), call("cut"), "Done.")
    async with new_store(lease=1, timeout=0.3) as store, Runs(store, run, attempts=1) as runs:
        await runs.start("a", "Go.")
        events, _ = await watched(runs, "a")
        assert outcomes(events) == ["suspended", "suspended", "answered"]
        assert states(await runs.read("a")) == ["ok", "ok"]


@pytest.mark.slow
async def test_after_a_failed_write_calls_get_the_grace_of_their_worker(new_store):
    pay, _ = payer(Gate())
    run = outage(new_store, [call("pay", amount=1), call("cut")], "Done.", tools=[pay])
    async with new_store(lease=1, timeout=0.3) as store, Runs(store, run, grace=0.01) as runs:
        await runs.start("a", "Go.")
        with anyio.fail_after(10):  # half of the default grace
            assert (await runs.wait("a")).status == "answered"


@pytest.mark.parametrize("has_progress", [True, False])
async def test_lost_workers_add_up_only_while_a_turn_gets_nowhere(new_store, has_progress):
    gate = Gate()
    pay, _ = payer()
    steps = [call("pay", amount=1)] if has_progress else []
    first_agent, _ = scripted(*steps, [gate], tools=[pay])
    async with new_store(lease=600) as first, new_store() as second:
        await Runs(first, None).start("a", "Go.")
        await sql(new_store, "UPDATE @last_turns SET tries = 4")
        async with Runs(first, first_agent, max_turns=1):
            await gate.reached.wait()
            await sql(new_store, "UPDATE @leases SET expires = 0")
            async with Runs(second, scripted("Done.", tools=[pay])[0]) as heir:
                conversation = await heir.wait("a")
    assert conversation.error == (None if has_progress else "WorkerLost")


# Crashes and clocks


def set_clock(patch, module, seconds):
    patch.setattr(f"fanloop.{module}.time", lambda: time.time() + seconds)


@pytest.mark.parametrize("skew", [0, -3600, 3600])
async def test_an_answer_that_was_shown_and_not_stored_is_withdrawn(new_store, monkeypatch, skew):
    gate = Gate()
    ended = anyio.Event()
    pay, _ = payer()
    agent, _ = scripted(["Kept.", call("pay", amount=1)], [gate, "Lost."], tools=[pay])

    async def run(id, conversation):
        try:
            await agent.run(conversation=conversation)
        finally:
            ended.set()

    with monkeypatch.context() as patch:
        set_clock(patch, "_emitter", skew)
        async with new_store(lease=600) as store, Runs(store, run) as runs:
            await runs.start("a", "Go.")
            await gate.reached.wait()
            # From now on the store takes events, and refuses entries.
            await sql(new_store, "UPDATE @journals SET checksum = checksum + 1")
            gate.open()
            await ended.wait()
    await sql(new_store, "UPDATE @journals SET checksum = checksum - 1")
    async with new_store() as store, Runs(store, scripted("Found.", tools=[pay])[0]) as runs:
        events, _ = await watched(runs, "a")
    assert "Lost." in [event.text for event in events if event.type == "text_delta"]
    assert shown_text(events) == "Kept.Found."


@pytest.mark.parametrize("skew", [-3600, 3600])
async def test_a_snapshot_and_its_events_fit_whatever_the_clock(new_store, monkeypatch, skew):
    set_clock(monkeypatch, "_emitter", skew)
    gate = Gate()
    agent, _ = scripted(["One.", call("pay", amount=1)], ["Tw", gate, "o."], tools=[payer()[0]])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        await gate.reached.wait()
        cursor = None
        for _ in range(2):
            _, cursor = await watched(runs, "a", cursor, until="text_delta")
        snapshot, cursor = await watched(runs, "a", "0-0", until="turn_snapshot")
        gate.open()
        events, _ = await watched(runs, "a", cursor)
    assert screen(snapshot + events) == "One.Two."


async def test_a_snapshot_bridges_a_lost_run_of_format_2(new_store, monkeypatch):
    def encode_without_stamps(*arguments):
        row = encode(*arguments)
        key, end, stops, events, _ = json.loads(row.line)
        line = json.dumps([key, end, stops, [each[:2] for each in events]])
        return replace(row, line=line.encode() + b"\n")

    encode = _batches.encode
    monkeypatch.setattr(_batches, "encode", encode_without_stamps)
    gate = Gate()
    pay, _ = payer()
    old, _ = scripted(["Kept.", call("pay", amount=1)], ["Lost.", gate], tools=[pay])
    async with (
        new_store(lease=600) as first,
        new_store() as second,
        Runs(first, old, max_turns=1) as runs,
    ):
        await runs.start("a", "Go.")
        observer = Runs(second, None)  # the batches in the worker's memory have today's format
        events, cursor = await watched(observer, "a", until="text_delta")
        more, cursor = await watched(observer, "a", cursor, until="text_delta")
        assert shown_text(events + more) == "Kept.Lost."
        monkeypatch.setattr(_batches, "encode", encode)
        await sql(new_store, "UPDATE @leases SET expires = 0")
        async with Runs(second, scripted("Found.", tools=[pay])[0]) as heir:
            rest, _ = await watched(heir, "a", cursor)
    assert screen(events + more + rest) == "Kept.Found."


# A database that loses commits


async def lose_all_events(new_store):
    table = "slots_of_events" if new_store.func is SQLiteStore else "@events"
    await sql(new_store, f"DELETE FROM {table}")
    await sql(new_store, "UPDATE @last_turns SET head = 0")


@pytest.mark.parametrize("answer", ["Found.", "Found, and at some length."])
@pytest.mark.parametrize("reconnects", [False, True])
async def test_a_watcher_drops_events_that_the_database_has_lost(new_store, answer, reconnects):
    lost, _ = scripted(Reply("Lost, all.", Gate(), delta_size=1))
    async with new_store() as store, aclosing(Runs(store, None).watch("a")) as stream:
        events = []
        async with Runs(store, lost) as runs:
            await runs.start("a", "Go.")
            while shown_text(events) != "Lost, all.":
                cursor, event = await anext(stream)
                events.append(event)
        await lose_all_events(new_store)
        async with (
            new_store() as other,
            Runs(other, scripted(Reply(answer, delta_size=1))[0]) as heir,
        ):
            await heir.wait("a")
            if reconnects:
                events += (await watched(heir, "a", cursor))[0]
            else:
                with anyio.fail_after(5):
                    events += [event async for _, event in stream]
    assert screen(events) == answer


@pytest.mark.parametrize("has_lost_the_take", [False, True])
async def test_a_watcher_gets_entries_that_outlived_their_events(new_store, has_lost_the_take):
    """After a failover, a holder stores its lost entries again, but not their events."""
    gate = Gate()
    agent, _ = scripted(["Kept.", call("pay", amount=1)], "Found.", tools=[payer(gate)[0]])
    async with new_store(lease=0.1) as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        _, first = await watched(runs, "a", until="run_started")  # the gap will take its position
        await watched(runs, "a", until="tool_started")
        await lose_all_events(new_store)
        if has_lost_the_take:
            await sql(new_store, "UPDATE @last_turns SET tries = 0")
        gate.open()
        await runs.wait("a")
        for after in (None, first):
            events, _ = await watched(runs, "a", after)
            assert screen(events) == "Kept.Found."


@pytest.mark.parametrize("lag", [0, 0.3])  # with a lag, the poll comes while the watcher is away
async def test_a_watcher_ends_when_the_database_has_lost_the_start_of_its_turn(new_store, lag):
    async with new_store() as store:
        async with Runs(store, scripted("Hi.")[0]) as runs:
            await runs.start("a", "Hello.")
            await runs.wait("a")
        await sql(new_store, "UPDATE @last_turns SET queued = 1")
        _, cursor = await watched(runs, "a", until="run_started")
        async with aclosing(runs.watch("a", cursor)) as stream:
            while (await anext(stream))[1].type != "run_finished":
                pass
            await sql(new_store, "UPDATE @last_turns SET queued = NULL")
            await anyio.sleep(lag)
            with anyio.fail_after(5):
                [snapshot] = [event async for _, event in stream]
    assert snapshot.status == "answered"


@pytest.mark.slow
@pytest.mark.parametrize("new_store", ["postgres"], indirect=True)
async def test_a_command_that_takes_the_number_of_a_lost_one_arrives(new_store):
    from stores.postgres_support import Relay

    gate = Gate()
    delivered = anyio.Event()
    agent, _ = scripted([gate, "One."], "Two.", "Three.")
    relay = Relay()

    async def run(id, conversation):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(notice_steering, conversation)
            await agent.run(conversation=conversation)
            tasks.cancel_scope.cancel()

    async def notice_steering(conversation):
        while "Lost." not in words(conversation):
            await anyio.sleep(0.002)
        delivered.set()

    async with (
        relay.to(new_store.args[0]) as relayed,
        PostgresStore(relayed) as store,
        Runs(store, run) as runs,
    ):
        await runs.start("a", "Go.")
        await gate.reached.wait()
        await runs.send("a", "Lost.")
        await delivered.wait()
        await sql(new_store, "DELETE FROM @commands")
        await sql(new_store, "UPDATE @last_turns SET posted = 0")
        relay.drop()
        await runs.send("a", "New.")
        gate.open()
        assert "New." in words(await runs.wait("a"))


async def test_a_turn_does_not_stop_on_an_answer_that_the_database_has_lost(new_store):
    agent, _ = scripted("Lost.", "Found.")
    gate = Gate()

    async def run(id, conversation):
        await agent.run(conversation=conversation)
        await gate()

    async with new_store(lease=0.2) as store, Runs(store, run) as runs:
        await Runs(store, None, queue="none").start("before", "Go.")
        await runs.start("a", "Go.")
        await gate.reached.wait()
        # Put the journal of a turn that has only its prompt in the place of the answered one.
        [(before,), (ours,)] = await sql(new_store, "SELECT key FROM @journals ORDER BY key")
        for statement in (
            f"DELETE FROM @entries WHERE conversation = {ours}",
            f"UPDATE @entries SET conversation = {ours} WHERE conversation = {before}",
            "UPDATE @journals SET (length, checksum) = "
            f"(SELECT length, checksum FROM @journals WHERE key = {before})",
        ):
            await sql(new_store, statement)
        gate.open()
        events, _ = await watched(runs, "a")
        assert words(await runs.read("a")) == ["Go.", "Found."]
    assert shown_text(events) == "Found."


# Races


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("action", ["approve", "send", "start"])
async def test_a_timeout_does_not_part_the_row_from_the_journal(
    new_store, monkeypatch, anyio_backend, action
):
    pay, _ = payer(approval=True)
    agent, _ = scripted(call("pay", amount=1) if action == "approve" else "Hi.", tools=[pay])

    async def change_too_slowly(lease, new):
        timeout.reschedule(0)
        return await change(lease, new)

    async with new_store() as store:
        async with Runs(store, agent) as runs:
            await runs.start("a", "Go.")
            pending = (await runs.wait("a")).pending
        change = TurnLease.change
        monkeypatch.setattr(TurnLease, "change", change_too_slowly)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await getattr(runs, action)("a", pending[0].id if pending else "More.")
        assert await sql(new_store, "SELECT 1 FROM @last_turns WHERE queued IS NOT NULL")
        assert (await runs.read("a")).status == "unfinished"


async def test_an_answer_that_races_a_cancel_is_stored_or_raises(new_store, monkeypatch):
    @tool(external=True)
    def ask() -> str: ...

    async def stop_slowly(lease, new):
        if not new.is_active:
            await stopping()
        return await change(lease, new)

    async def read_early(id):
        """The caller reads the journal, and only then does the worker record the cancel."""
        conversation = await read(id)
        cleanup.open()
        await stopping.reached.wait()
        return conversation

    async def run(id, conversation):
        await agent.run(conversation=conversation)
        with anyio.CancelScope(shield=True):
            await cleanup()

    cleanup, stopping = Gate(), Gate()
    agent, _ = scripted(call("ask"), tools=[ask])
    change = TurnLease.change
    monkeypatch.setattr(TurnLease, "change", stop_slowly)
    async with new_store() as store, Runs(store, run) as runs, anyio.create_task_group() as tasks:
        await runs.start("a", "Go.")
        await cleanup.reached.wait()
        [pending] = (await runs.read("a")).pending
        decision = Decision(pending.id, "answer", "Yes.")
        tasks.start_soon(runs.cancel, "a")
        while not await sql(new_store, "SELECT 1 FROM @commands"):
            pass
        await anyio.sleep(0.05)  # the worker reads the cancel, and gives no sign of that
        read = store.read
        has_returned = False
        with monkeypatch.context() as patch, suppress(ValueError):
            patch.setattr(store, "read", read_early)
            await runs.decide("a", decision)
            has_returned = True
        cleanup.open()
        stopping.open()
        conversation = await runs.wait("a")
    assert conversation.status == "cancelled"
    assert conversation.has_recorded(decision) == has_returned


@pytest.mark.parametrize("prompt", ["Next.", None])
async def test_a_cancel_that_is_posted_again_spares_the_next_turn(new_store, monkeypatch, prompt):
    first, second = Gate(), Gate()
    agent, _ = scripted([first], [second, "Done."])

    async def post_and_lose_the_answer(posting):
        monkeypatch.setattr(store.turns, "post", post)
        assert await post(posting)
        assert (await worker.wait("a")).status == "cancelled"
        await worker.start("a", prompt)
        await second.reached.wait()
        return await post(posting)

    async with new_store() as store, new_store() as other, Runs(other, agent) as worker:
        await worker.start("a", "Go.")
        await first.reached.wait()
        post = store.turns.post
        monkeypatch.setattr(store.turns, "post", post_and_lose_the_answer)
        await Runs(store, None).cancel("a")
        second.open()
        assert (await worker.wait("a")).status == "answered"


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_cancel_follows_a_turn_that_moves_on_meanwhile(new_store, monkeypatch, pauses):
    first, second = Gate(), Gate()
    pay, _ = payer(approval=True)
    agent, _ = scripted([first, call("pay", amount=1)], [second], tools=[pay])

    async def post_late(posting):
        monkeypatch.setattr(store.turns, "post", post)
        first.open()
        [pending] = (await runs.wait("a")).pending
        if not pauses:
            await runs.approve("a", pending.id)
            await second.reached.wait()
        return await post(posting)

    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Go.")
        await first.reached.wait()
        post = store.turns.post
        monkeypatch.setattr(store.turns, "post", post_late)
        await runs.cancel("a")
        assert (await runs.read("a")).status == "cancelled"


async def test_a_stop_that_the_store_repeats_counts_as_done(new_store, monkeypatch):
    change = TurnLease.change

    async def lose_the_first_answer(lease, row):
        await change(lease, row)
        return await change(lease, row)

    async with new_store() as store:
        runs = Runs(store, None)
        await runs.start("a", "Go.")
        monkeypatch.setattr(TurnLease, "change", lose_the_first_answer)
        await runs.cancel("a")
        assert outcomes((await watched(runs, "a"))[0]) == ["cancelled"]


async def test_a_start_can_require_the_conversation_as_it_was_read(engine):
    async with engine.worker(scripted("One.", "Two.", "Three.")[0]) as runs:
        await runs.start("a", "First.")
        stale = len((await runs.wait("a")).entries)
        await runs.start("a", "Second.")
        fresh = len((await runs.wait("a")).entries)
        with pytest.raises(ConversationBusy, match="changed"):
            await runs.start("a", "Edited.", rewind=0, if_entries=stale)
        await runs.start("a", "Edited.", rewind=0, if_entries=fresh)
        assert words(await runs.wait("a")) == ["Edited.", "Three."]


# Crowds


@pytest.mark.parametrize("after", [None, "0-0"], ids=["events", "snapshot"])
async def test_late_watchers_share_one_copy_of_a_turn(new_store, after):
    size = 300_000
    agent, _ = scripted(Reply("x" * size, delta_size=3000))
    async with new_store() as store, Runs(store, agent) as runs, AsyncExitStack() as stack:
        await runs.start("a", "Go.")
        await runs.wait("a")
        streams = [runs.watch("a", after) for _ in range(40)]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        async with anyio.create_task_group() as tasks:
            for stream in streams:
                stack.push_async_callback(stream.aclose)
                tasks.start_soon(stream.__anext__)
        _, peak = tracemalloc.get_traced_memory()
    assert peak < 10 * size


async def test_each_command_is_read_once_however_many_came_before(new_store, monkeypatch):
    def counting(lines):
        commands = decode(lines)
        read.extend(commands)
        return commands

    read = []
    decode = _commands.decode
    monkeypatch.setattr(_commands, "decode", counting)
    gate = Gate()
    async with new_store() as store, Runs(store, scripted([gate, "One."], "Two.")[0]) as runs:
        await runs.start("a", "Go.")
        await gate.reached.wait()
        for number in range(30):
            await runs.send("a", str(number))
        assert len(read) <= 30
        gate.open()
        assert len(words(await runs.wait("a"))) == 33
