"""The real databases and servers that tests use. `source .ci/services` starts them."""

import os
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from fanloop.stores import PostgresStore, SQLiteStore


def address(variable):
    if variable not in os.environ:
        reason = f"{variable} is not set; `source .ci/services` starts the server and sets it"
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(reason)
    return os.environ[variable]


@contextmanager
def empty_schema():
    """The DSN of a PostgreSQL schema that is dropped afterwards."""
    server, schema = address("FANLOOP_TEST_POSTGRES"), f"test_{uuid.uuid4().hex}"
    import psycopg

    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        yield psycopg.conninfo.make_conninfo(
            server, options=f"-c search_path={schema}", application_name=schema
        )
        connection.execute(f"DROP SCHEMA {schema} CASCADE")


@contextmanager
def empty_database():
    """The DSN of a PostgreSQL database that is dropped afterwards."""
    server, name = address("FANLOOP_TEST_POSTGRES"), f"test_{uuid.uuid4().hex}"
    import psycopg

    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield psycopg.conninfo.make_conninfo(server, dbname=name)
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def store_maker(kind, folder):
    """A function that makes stores, all on the same empty database. It can be pickled."""
    if kind == "sqlite":
        yield partial(SQLiteStore, folder / "store.db")
    else:
        with empty_schema() as dsn:
            yield partial(PostgresStore, dsn)


def connect(new_store):
    """A connection of the test's own to the store's database, and the prefix of its tables."""
    if new_store.func is SQLiteStore:
        return closing(
            sqlite3.connect(new_store.args[0], isolation_level=None, check_same_thread=False)
        ), ""
    import psycopg

    return psycopg.connect(new_store.args[0], autocommit=True), "fanloop_"


async def sql(new_store, statement):
    """Run a statement behind the store's back. `@` marks the name of a table."""

    def run():
        opened, prefix = connect(new_store)
        with opened as connection:
            # In SQLite, `appends` is a view of the table that says which slots hold the entries.
            entries = "fanloop_appends" if prefix else "slots_of_entries"
            cursor = connection.execute(statement.replace("@entries", entries).replace("@", prefix))
            return cursor.fetchall() if cursor.description else None

    return await anyio.to_thread.run_sync(run)


def released_code(folder, version):
    """Unpack the release that wrote a format. Returns the path from which it can be imported."""
    command = ["git", "archive", {1: "68b9326", 2: "75020ab"}[version], "runtime"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout does not have the project's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "runtime"


class Child:
    """A Python process that is killed, at the latest, when the block ends."""

    def __init__(self, *arguments, path=None):
        self._path = path and str(path)
        self._command = [sys.executable, *map(str, arguments)]

    async def __aenter__(self):
        # A test file that runs as a script imports the helpers beside this file.
        folders = [self._path, str(Path(__file__).parent), os.getenv("PYTHONPATH")]
        path = os.pathsep.join(filter(None, folders))
        self.process = await anyio.open_process(
            self._command, stdin=subprocess.PIPE, stderr=None, env=os.environ | {"PYTHONPATH": path}
        )
        self._lines = BufferedByteReceiveStream(self.process.stdout)
        return self

    async def __aexit__(self, *_):
        with anyio.CancelScope(shield=True):
            await self.kill()
            await self.process.aclose()

    async def line(self):
        with anyio.fail_after(60):
            return (await self._lines.receive_until(b"\n", 100_000)).decode()

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
            await self.process.wait()
