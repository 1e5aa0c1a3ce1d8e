"""Empty databases for the benchmarks that need a store."""

import sys
import tempfile
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fanloop.stores import PostgresStore, SQLiteStore


@contextmanager
def empty_database(dsn):
    """A function that makes stores: on a new schema of the server at `dsn`, or without one on a new SQLite file."""
    if dsn is None:
        with tempfile.TemporaryDirectory() as folder:
            yield partial(SQLiteStore, Path(folder, "store.db"))
        return
    import psycopg

    def execute(statement):
        # Each statement has its own connection, since the server may restart between them.
        with psycopg.connect(dsn, autocommit=True) as connection:
            connection.execute(statement)

    schema = f"benchmark_{uuid.uuid4().hex}"
    execute(f"CREATE SCHEMA {schema}")
    try:
        in_schema = psycopg.conninfo.make_conninfo(dsn, options=f"-c search_path={schema}")
        yield partial(PostgresStore, in_schema)
    finally:
        execute(f"DROP SCHEMA {schema} CASCADE")


def databases(dsn):
    if not dsn:
        print("PostgreSQL is left out: give --postgres, or `source .ci/services`.", file=sys.stderr)
    return {"SQLite": None} | ({"PostgreSQL": dsn} if dsn else {})
