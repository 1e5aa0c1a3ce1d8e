"""The stored format, and what is particular to SQLite files."""

import json
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from services import Child
from support import contents, scripted

from fanloop import Conversation, Usage
from fanloop.stores import SQLiteStore, StoreError

FIXTURES = Path(__file__).parents[1] / "fixtures"
ID = "order/7 \xe9"


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FIXTURES / "v1.sqlite", tmp_path / "my store.db"))


async def assert_is_the_version_1_conversation(conversation):
    kinds = {json.loads(entry)["type"] for entry in conversation.entries}
    assert kinds == {
        "input",
        "reply",
        "spent",
        "started",
        "waiting",
        "decision",
        "result",
        "restart",
    }
    assert conversation.messages == json.loads((FIXTURES / "v1-messages.json").read_bytes())
    assert conversation.usage == Usage(input_tokens=1122, output_tokens=128, requests=4)
    assert [(call.id, call.input, call.kind) for call in conversation.pending] == [
        ("c6", {"amount": 2}, "approval")
    ]

    def pay(amount: int) -> str:
        return f"paid {amount}"

    agent, model = scripted("Done.", tools=[pay])
    await conversation.approve("c6")
    assert (await agent.run(conversation=conversation)).text == "Done."
    assert contents(model.requests[0]) == ["paid 2"]


# Users have files like these. Never regenerate them: add new ones for a new version.
async def test_the_version_1_file_opens_and_resumes(path):
    async with SQLiteStore(path) as store, store.open(ID) as conversation:
        await assert_is_the_version_1_conversation(conversation)


async def test_the_version_1_document_opens_and_resumes():
    await assert_is_the_version_1_conversation(
        Conversation.from_json((FIXTURES / "v1.json").read_bytes())
    )


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


def other_database(path):
    path.unlink()
    run_sql(path, "CREATE TABLE customers (name)")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: run_sql(path, "PRAGMA user_version = 4"), "format version 4"),
        (other_database, "another program's database"),
        (lambda path: shutil.copy(FIXTURES / "v1.json", path), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:10_000]), "malformed"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096), "malformed"),
    ],
    ids=["newer", "foreign", "text", "cut short", "bad page"],
)
async def test_a_newer_or_damaged_file_is_refused_by_name_and_left_untouched(path, spoil, reason):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=rf"my store\.db.*{reason}"):
        async with SQLiteStore(path) as store, store.open(ID):
            pass
    assert path.read_bytes() == before


async def test_a_damaged_conversation_is_migrated_as_it_is_and_then_left_untouched(path):
    path.write_bytes(path.read_bytes().replace(b'"amount":2', b'"amount":3'))
    async with SQLiteStore(path):
        pass
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"my store\.db.*damaged"):
        async with SQLiteStore(path) as store, store.open(ID):
            pass
    assert path.read_bytes() == before

    path.write_bytes(before.replace(b'"amount":3', b'"amount":2'))
    async with SQLiteStore(path) as store, store.open(ID) as conversation:
        await assert_is_the_version_1_conversation(conversation)


@pytest.mark.parametrize("name", ["no such folder/a.db", "."])
async def test_an_unusable_path_is_named(tmp_path, name):
    with pytest.raises(StoreError, match=f"{tmp_path.name}.*could not be opened"):
        await SQLiteStore(tmp_path / name).__aenter__()


async def test_a_new_file_is_private_and_its_name_is_taken_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with SQLiteStore(name := "file:a?mode=memory") as store:
        await store.add("a", Conversation.from_messages([{"role": "user", "content": "Hi."}]))
        assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}
    assert [each.name for each in tmp_path.iterdir()] == [name]


async def test_deleted_text_leaves_the_file(path):
    async with SQLiteStore(path) as store:
        await store.delete(ID)
    assert b"Pay the order" not in await anyio.Path(path).read_bytes()


def all_bytes(folder):
    """By another process, since closing a file here would drop this one's locks on it."""
    return subprocess.check_output(["cat", *folder.iterdir()])


def saying(text):
    return Conversation.from_messages([{"role": "user", "content": text}])


async def test_deleted_text_leaves_the_log_and_free_pages_while_the_file_is_in_use(tmp_path):
    path = tmp_path / "a.db"
    async with SQLiteStore(path) as store, SQLiteStore(path) as other, other.open("busy"):
        await other.add("gone", saying("a secret " * 5000))
        await other.add("kept", saying("still here"))
        assert b"a secret" in all_bytes(tmp_path)
        await store.delete("gone")
        left = all_bytes(tmp_path)
    assert b"a secret" not in left and b"still here" in left


@pytest.mark.slow
async def test_deleted_text_leaves_a_large_file_that_another_process_has_open(tmp_path):
    path = tmp_path / "a.db"
    program = (
        "import sqlite3, sys; connection = sqlite3.connect(sys.argv[1]); "
        "print(connection.execute('SELECT count(*) FROM appends').fetchall(), flush=True); input()"
    )
    async with SQLiteStore(path) as store:
        await store.add("kept", saying("x" * 10_000_000))
        await store.add("gone", saying("a secret " * 5000))
        async with Child("-c", program, path) as child:
            assert await child.line() == "[(2,)]"
            await store.delete("gone")
            assert b"a secret" not in all_bytes(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_copy_stays_where_earlier_deletes_have_moved_rows(tmp_path, anyio_backend):
    chance = random.Random(1)
    ids = [f"{number:02}" for number in range(60)]
    async with SQLiteStore(tmp_path / "a.db") as store:

        async def add_to(ids, count):
            for id in chance.choices(ids, k=count):
                async with store.open(id) as conversation:
                    await conversation.add_prompt(f"<text {id}>" * chance.randrange(1, 80))

        await store.add("large", saying("x" * 9_000_000))
        await add_to(ids, 900)
        while ids:
            id = ids.pop(chance.randrange(len(ids)))
            await store.delete(id)
            assert f"<text {id}>".encode() not in all_bytes(tmp_path)
            await add_to(ids or ["last"], 3)  # into the room that has become free


async def test_the_room_of_deleted_text_is_used_again(tmp_path):
    async with SQLiteStore(tmp_path / "a.db") as store:
        sizes = []
        for lap in range(5):
            await store.add("a", saying("x" * (50_000 + lap)))
            assert len((await store.read("a")).transcript()[0].text) == 50_000 + lap
            await store.delete("a")
            sizes.append((tmp_path / "a.db").stat().st_size)
    assert len(set(sizes)) == 1


@pytest.mark.slow
async def test_a_delete_says_so_when_a_reader_keeps_its_text_in_the_log(tmp_path):
    path = tmp_path / "a.db"
    async with SQLiteStore(path, timeout=1) as store:
        await store.add("gone", saying("a secret"))
        with closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM appends").fetchall()
            with pytest.raises(StoreError, match="Delete it again"):
                await store.delete("gone")
        assert not await store.delete("gone")
        assert b"a secret" not in all_bytes(tmp_path)


@pytest.mark.slow
def test_sqlite_needs_no_extra():
    program = """
import sys, anyio
sys.modules["psycopg"] = sys.modules["temporalio"] = None
from fanloop.stores import PostgresStore, SQLiteStore

async def main():
    async with SQLiteStore(":memory:") as store:
        print(await store.list())

anyio.run(main)
for attempt in (lambda: PostgresStore(""), lambda: __import__("fanloop.temporal")):
    try:
        attempt()
    except ImportError as error:
        print(error)
"""
    listed, postgres, temporal = subprocess.check_output(
        [sys.executable, "-c", program], text=True
    ).splitlines()
    assert listed == "[]" and "`postgres`" in postgres and "`temporal`" in temporal


async def test_a_sqlite_that_is_too_old_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 22, 0))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.24"):
        await SQLiteStore(tmp_path / "store.db").__aenter__()
    assert not list(tmp_path.iterdir())


async def test_a_journal_opens_that_is_longer_than_any_value_may_be(monkeypatch):
    connect = sqlite3.connect

    def connect_with_a_limit(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 9_000_000)  # in place of 1 GB
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_a_limit)
    async with SQLiteStore(":memory:") as store, store.open("a") as conversation:
        for _ in range(2):
            await conversation.add_prompt("x" * 5_000_000)
        assert (await store.read("a")).entries == conversation.entries
