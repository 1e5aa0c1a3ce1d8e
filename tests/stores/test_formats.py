"""All that earlier releases stored opens whole and goes on, and those releases then keep out."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import anyio
import pytest
from services import Child, connect, empty_database, released_code, sql, store_maker
from support import scripted

from fanloop import Agent, Conversation, tool
from fanloop.runs import Runs
from fanloop.stores import PostgresStore, SQLiteStore, StoreError
from fanloop.testing import ScriptedModel

FOLDERS = {version: Path(__file__).parents[1] / "fixtures" / f"v{version}" for version in (1, 2)}
EXPECTED = {v: json.loads((FOLDERS[v] / "expected.json").read_bytes()) for v in FOLDERS}
STORIES = {v: sorted(path.stem for path in FOLDERS[v].glob("*.jsonl")) for v in FOLDERS}
APPROVED = ("paused", "subagent_as_tool", "subagent_by_hand")


def restore_dump(new_store, version):
    """Into the test's own schema, and without the lines that are meant for psql."""
    dump = (FOLDERS[version] / "postgres.sql").read_text("utf-8").replace("public.", "")
    with connect(new_store)[0] as connection:
        connection.execute(re.sub(r"^(\\|SELECT pg_catalog.set_config).*", "", dump, flags=re.M))


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def kind(request):
    return request.param


@pytest.fixture(params=FOLDERS)
def version(request):
    return request.param


@pytest.fixture
def new_store(kind, version, tmp_path):
    with store_maker(kind, tmp_path) as make:
        if kind == "sqlite":
            shutil.copy(FOLDERS[version] / "store.sqlite", make.args[0])
        else:
            restore_dump(make, version)
        yield make


def assert_is_whole(conversation, expected):
    assert conversation.messages == expected["messages"]
    assert [call.id for call in conversation.pending] == expected["pending"]
    assert vars(conversation.usage).items() >= expected["usage"].items()
    assert len(conversation.entries) == expected["entries"]
    assert conversation.transcript()[0].type == "user"


def new_agent():
    """An agent with the old one's tools, on a model that checks each request, and what it did."""
    done = []

    @tool(approval=True)
    def refund(order: int) -> str:
        done.append(order)
        return "refunded"

    @tool(external=True)
    def ask(question: str) -> str: ...

    def pay(amount: int) -> str:
        done.append(amount)
        return "paid"

    client = ScriptedModel(respond=lambda _: "Settled.").client()
    clerk = Agent("claude-sonnet-5-6", tools=[refund, ask, pay], client=client)

    @tool(idempotent=True)
    async def delegate(task: str) -> str:
        return (await clerk.run(task)).text

    tools = [refund, ask, pay, delegate, clerk.as_tool("clerk", "Does the books.")]
    agent, model = scripted(respond=lambda _: "Going on.", tools=tools)
    return agent, model, done


async def assert_goes_on(conversation, story):
    agent, model, done = new_agent()
    for call in conversation.pending:
        if call.kind == "approval":
            await conversation.approve(call.id)
        else:
            await conversation.answer(call.id, "Because.")
    if story in (*APPROVED, "crashed", "background"):
        assert (await agent.run(conversation=conversation)).text == "Going on."
    assert (await agent.run("And now?", conversation=conversation)).text == "Going on."
    assert done == ([8] if story in APPROVED else [])
    assert not model.rejected and "forbidden" not in json.dumps(model.requests)


@pytest.mark.parametrize(("version", "story"), [(v, each) for v in STORIES for each in STORIES[v]])
async def test_a_document_and_a_list_of_entries_open_whole_and_go_on(version, story):
    stored = (FOLDERS[version] / f"{story}.jsonl").read_bytes().split(b"\n")

    async def append(position, entries):
        assert position == len(stored)
        stored.extend(entries)

    document = Conversation.from_json((FOLDERS[version] / f"{story}.json").read_bytes())
    listed = Conversation.from_entries(stored, append=append)
    for conversation in (document, listed):
        assert_is_whole(conversation, EXPECTED[version][f"sqlite {story}"])
        await assert_goes_on(conversation, story)
    assert Conversation.from_entries(stored).messages == listed.messages
    assert json.loads(document.to_json())["version"] == 3


async def test_a_store_opens_whole_and_goes_on(new_store, kind, version):
    async with new_store() as store:
        ids = sorted(summary.id for summary in await store.list())
        assert [id for id in ids if not id.startswith("turn/")] == STORIES[version]
        for story in STORIES[version]:
            async with store.open(story) as conversation:
                assert_is_whole(conversation, EXPECTED[version][f"{kind} {story}"])
                await assert_goes_on(conversation, story)
            assert (await store.read(story)).messages == conversation.messages
        await store.add("new", conversation)
        assert await store.delete("paused") and len(await store.list()) == len(ids)


async def test_a_migrated_store_lists_what_its_journals_say(new_store, version):
    async with new_store() as store:
        for story in STORIES[version]:
            summary, conversation = await store.summary(story), await store.read(story)
            assert (summary.status, summary.error) == (conversation.status, conversation.error)
            assert summary.waits_for == tuple((c.kind, c.name) for c in conversation.pending)
            costs = [charge.usd for charge in conversation.charges()]
            assert summary.usd == (None if None in costs else pytest.approx(sum(costs)))
        ended = await store.list(status=["answered", "cancelled", "failed"])
        assert await store.expire(datetime.max.replace(tzinfo=UTC)) == len(ended) > 0


@pytest.mark.parametrize("version", [2])
async def test_a_damaged_journal_is_listed_as_such_and_does_not_expire(new_store):
    await sql(new_store, "UPDATE @journals SET checksum = 1 WHERE key = 1")
    async with new_store() as store:
        await store.expire(datetime.max.replace(tzinfo=UTC))
        [damaged] = await store.list(status="damaged")
        assert await store.delete(damaged.id)


async def test_runs_carries_a_paused_turn_on(new_store):
    agent, _, done = new_agent()
    async with new_store() as store, Runs(store, agent) as runs:
        [(_, snapshot)] = [pair async for pair in runs.watch("paused")]
        refund, question = snapshot.pending
        await runs.approve("paused", refund.id)
        await runs.answer("paused", question.id, "Because.")
        assert (await runs.wait("paused")).status == "answered" and done == [8]


@pytest.mark.parametrize("version", [2])
async def test_the_turns_of_a_lost_worker_go_on_with_their_commands_and_events(new_store):
    agent, _, done = new_agent()
    async with new_store() as store, Runs(store, agent) as runs:
        [refund] = (await runs.read("turn/paused")).pending
        await runs.approve("turn/paused", refund.id)
        turns = {}
        for name in ("paused", "queued", "running", "steered"):
            turns[name] = await runs.wait(f"turn/{name}")
            assert turns[name].status == "answered"
        assert (await runs.wait("turn/cancelled")).status == "cancelled"
    assert done == [8]
    assert "unknown" in json.dumps(turns["running"].messages)
    assert json.dumps(turns["steered"].messages).count("In French.") == 1


@pytest.mark.parametrize("version", [2])
async def test_the_events_of_a_running_turn_are_still_shown(new_store):
    agent, _, _ = new_agent()
    async with new_store() as store:
        watch = Runs(store, None).watch("turn/running")
        events = [await anext(watch)]
        async with Runs(store, agent):
            events += [pair async for pair in watch]
    assert "Let me see." in repr(events) and events[-1][1].outcome == "answered"


async def test_stores_that_open_together_migrate_once(new_store, kind, version):
    async def check(story):
        async with new_store() as store:
            assert_is_whole(await store.read(story), EXPECTED[version][f"{kind} {story}"])

    async with anyio.create_task_group() as tasks:
        for story in STORIES[version]:
            tasks.start_soon(check, story)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [None, 1, 2])
async def test_a_database_that_publishes_all_its_tables_opens_and_migrates(stored):
    lacking_a_key = """
        SELECT relname FROM pg_class c WHERE relkind = 'r' AND starts_with(relname, 'fanloop')
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
    """
    with empty_database() as dsn:
        new_store = partial(PostgresStore, dsn)
        if stored:
            restore_dump(new_store, stored)
        await sql(new_store, "CREATE PUBLICATION everything FOR ALL TABLES")
        async with new_store() as store, Runs(store, new_agent()[0]) as runs:
            await runs.start("new", "Hi.")
            assert (await runs.wait("new")).status == "answered" and await store.delete("new")
        assert await sql(new_store, lacking_a_key) == []


def contents_of(new_store):
    if new_store.func is SQLiteStore:
        with closing(sqlite3.connect(new_store.args[0])) as connection:
            return [*connection.iterdump(), *connection.execute("PRAGMA user_version")]
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1"
    with connect(new_store)[0] as connection:
        return {
            name: connection.execute(f"TABLE {name} ORDER BY 1").fetchall()
            for (name,) in connection.execute(tables).fetchall()
        }


async def test_a_migration_that_fails_half_way_changes_nothing(new_store, kind, version):
    read = partial(anyio.to_thread.run_sync, contents_of, new_store)
    await sql(new_store, "CREATE TABLE @appends (in_the_way integer)")
    before = await read()
    with pytest.raises(StoreError, match="already exists"):
        await new_store().__aenter__()
    assert await read() == before
    await sql(new_store, "DROP TABLE @appends")
    async with new_store() as store:
        assert_is_whole(await store.read("paused"), EXPECTED[version][f"{kind} paused"])


@pytest.mark.parametrize(("kind", "version"), [("sqlite", 1)])
async def test_a_migration_uses_the_room_of_the_old_entries_and_leaves_no_copy(new_store):
    path = new_store.args[0]
    rows = [(1000 + n % 50, n, b"a secret " * 300) for n in range(500)]
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
    size = path.stat().st_size
    async with new_store():
        pass
    assert path.stat().st_size < size * 1.2
    assert path.read_bytes().count(b"a secret " * 300) == len(rows)


OLD_PROCESS = """
import sys, anyio
from fanloop import Agent, stores
from fanloop.testing import ScriptedModel

agent = Agent("claude-sonnet-5-6", client=ScriptedModel(respond=lambda _: "Before.").client())

def new_store():
    return getattr(stores, sys.argv[1])(sys.argv[2], lease=0.2)

async def report(attempt):
    try:
        await attempt
        print("it worked", flush=True)
    except stores.StoreError as error:
        print(repr(error), flush=True)

async def main():
    async with new_store() as store, store.open("crashed") as held:
        for _ in range(4):  # so that its statements are prepared
            await agent.run("Go on.", conversation=held)
        print("connected", flush=True)
        await anyio.to_thread.run_sync(input)
        await report(agent.run("After.", conversation=held))
        await report(store.read("paused"))
        if sys.argv[3] == "1":
            await report(store.list())
        await report(store.open("new").__aenter__())
        await report(store.add("added", held))
        await report(store.delete("paused"))
        await anyio.to_thread.run_sync(input)
    await report(new_store().__aenter__())

anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_old_process_refuses_the_new_format_even_if_it_was_connected(
    new_store, version, tmp_path, anyio_backend
):
    read = partial(anyio.to_thread.run_sync, contents_of, new_store)
    arguments = (OLD_PROCESS, new_store.func.__name__, new_store.args[0], version)
    async with Child("-c", *arguments, path=released_code(tmp_path, version)) as old:
        assert await old.line() == "connected"
        async with new_store() as store, store.open("paused"):
            conversation = await store.read("crashed")
            assert conversation.transcript()[-1].text == "Before."
        before = await read()
        await old.process.stdin.send(b"\n")
        for _ in range(6 if version == 1 else 5):
            assert "format version 3, which is newer" in await old.line()
        assert await read() == before
        await old.process.stdin.send(b"\n")
        assert "format version 3, and this fanloop reads version" in await old.line()
        assert await old.process.wait() == 0


OLD_WORKER = """
import sys, anyio
from fanloop import Agent, Context, stores, tool
from fanloop.runs import Runs
from fanloop.testing import ScriptedModel, call

async def main():
    @tool(read_only=True)
    async def work(ctx: Context[None]) -> str:
        print("working", flush=True)
        await anyio.to_thread.run_sync(input)
        ctx.progress("After.")
        for attempt in (runs.send("turn/queued", "After."), runs.cancel("turn/queued")):
            try:
                with anyio.move_on_after(2):
                    await attempt
                outcomes.append("it worked")
            except stores.StoreError as error:
                outcomes.append(repr(error))
        done.set()
        return "worked"

    done, outcomes = anyio.Event(), []
    agent = Agent("claude-sonnet-5-6", tools=[work], client=ScriptedModel(call("work")).client())
    async with getattr(stores, sys.argv[1])(sys.argv[2]) as store:
        async with Runs(store, agent, queue="old") as runs:
            await runs.start("old", "Work.")
            await done.wait()
    print(*outcomes, sep="\\n", flush=True)

anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("version", "anyio_backend"), [(2, "asyncio")])
async def test_an_old_worker_stores_no_command_and_no_event(new_store, tmp_path, anyio_backend):
    read = partial(anyio.to_thread.run_sync, contents_of, new_store)
    arguments = (OLD_WORKER, new_store.func.__name__, new_store.args[0])
    async with Child("-c", *arguments, path=released_code(tmp_path, 2)) as old:
        assert await old.line() == "working"
        async with new_store():
            pass
        before = await read()
        await old.process.stdin.send(b"\n")
        refusals = 0
        while refusals < 2:
            line = await old.line()
            assert line != "it worked"
            refusals += line.startswith("StoreError") and "format version 3" in line
        assert await read() == before


@pytest.mark.parametrize(("kind", "version"), [("sqlite", 2)])
async def test_a_file_that_an_earlier_release_has_migrated_migrates_again(new_store):
    retired = 'CREATE VIEW holders AS SELECT * FROM "the store now has format version 2"'
    await sql(new_store, retired)
    async with new_store() as store:
        assert (await Runs(store, None).read("turn/paused")).status == "paused"
