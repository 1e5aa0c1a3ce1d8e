"""How long a page of a listing takes in a large store, and what an expiry does to another writer.

    python -m benchmarks.listing [--postgres DSN]

The tables are filled by SQL. Of 100,000 conversations, 20,000 sleep, 5,000 are paused, 500 have failed, 50 are queued
and the rest are answered. A page has 50. For the last two pages, the 20,000 are split into sleeping and queued
turns, and the listed status has the oldest 2,500.
"""

import argparse
import os
import sqlite3
import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from statistics import median

import anyio

from fanloop.stores import SQLiteStore

from .databases import databases, empty_database
from .report import table

PAGE = 50
FILL = [
    """
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
    INSERT INTO @journals (id, length, updated, usd, status)
    SELECT {id}, 10, {now} - 60 * (n * CAST(7919 AS bigint) % {count}), 0.15, CASE
        WHEN n % 5 = 0 OR n % 2000 = 1 THEN 'unfinished' WHEN n % 20 = 2 THEN 'paused'
        WHEN n % 200 = 3 THEN 'failed' ELSE 'answered'
    END FROM numbers
    """,
    """
    INSERT INTO @last_turns (conversation, queue, queued, wake, ready, first, head, tries, length)
    SELECT key, 'default', CASE WHEN status = 'unfinished' THEN updated END,
        CASE WHEN key % 5 = 0 THEN {now} + 86400 END, CASE WHEN key % 2000 = 1 THEN updated END,
        0, 0, 0, length
    FROM @journals
    """,
    "INSERT INTO @appends SELECT key, 0, {lines} FROM @journals",
]
# The turns that sleep at first are queued if they are on one side of the oldest eighth.
SPLIT = """
    UPDATE @last_turns SET
        wake = CASE WHEN NOT queued {side} {{now}} - 52.5 * {{count}} THEN {{now}} + 86400 END,
        ready = CASE WHEN queued {side} {{now}} - 52.5 * {{count}} THEN queued END
    WHERE conversation % 5 = 0
"""


def fill(new_store, count, statements=FILL):
    id = "'tenant-' || (n % 100) || '/' || n"
    if new_store.func is SQLiteStore:
        connection = closing(sqlite3.connect(new_store.args[0], isolation_level=None))
        prefix, id, lines, after = "", f"CAST({id} AS BLOB)", "randomblob(1000)", []
    else:
        import psycopg

        connection = psycopg.connect(new_store.args[0], autocommit=True)
        prefix, id, lines = "fanloop_", f"convert_to({id}, 'UTF8')", "repeat('x', 1000)::bytea"
        after = ["ANALYZE @journals, @last_turns, @appends"]  # as autovacuum soon would
    with connection as connection:
        for statement in statements + after:
            statement = statement.format(count=count, now=time.time(), id=id, lines=lines)
            connection.execute(statement.replace("@", prefix))


async def measure(new_store, count):
    """Milliseconds, by what was timed."""
    async with new_store():
        pass
    await anyio.to_thread.run_sync(fill, new_store, count)
    middle = datetime.now(UTC) - timedelta(minutes=count / 2)
    statuses = ("answered", "failed", "paused", "sleeping", "queued", "running", "unfinished")
    filters = {
        "no filter": {},
        **{status: {"status": status} for status in statuses},
        "failed, and in the older half": {"status": "failed", "before": middle},
        "answered, of a tenant with 1%": {"status": "answered", "prefix": "tenant-7/"},
        "answered, of tenants with 11%": {"status": "answered", "prefix": "tenant-7"},
    }
    pages = {}
    async with new_store() as store, new_store() as other:
        for name, filter in filters.items():
            pages[name] = await typical(store.list, **filter, limit=PAGE)
        depth = await typical(store.queues)
        for status, side in ("sleeping", ">"), ("queued", "<"):
            await anyio.to_thread.run_sync(fill, new_store, count, [SPLIT.format(side=side)])
            name = f"{status}, behind seven times as many others"
            pages[name] = await typical(store.list, status=status, limit=PAGE)
        for name, milliseconds in pages.items():
            print(f"{milliseconds:5.1f} ms for a page: {name}", file=sys.stderr)
        figures = {
            f"a page, the median of {len(pages)} filters": median(pages.values()),
            "a page, the slowest of them": max(pages.values()),
            "the depth of the queues": depth,
        }
        return figures | await expire_beside_a_writer(store, other, middle)


async def typical(function, **arguments):
    times = []
    for _ in range(15):
        began = time.perf_counter()
        await function(**arguments)
        times.append(time.perf_counter() - began)
    return 1e3 * median(times)


async def expire_beside_a_writer(store, other, before):
    writes = []

    async def write():
        async with other.open("writer") as conversation:
            while True:
                began = time.perf_counter()
                await conversation.add_prompt("Hello.")
                writes.append(time.perf_counter() - began)
                started.set()
                await anyio.sleep(0.01)

    started = anyio.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        await started.wait()
        began = time.perf_counter()
        removed = await store.expire(before)
        seconds = time.perf_counter() - began
        tasks.cancel_scope.cancel()
    return {
        "expiring the older half, for each 1,000": 1e6 * seconds / removed,
        "another store's write meanwhile, median": 1e3 * median(writes),
        "another store's write meanwhile, longest": 1e3 * max(writes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--postgres",
        metavar="DSN",
        default=os.getenv("FANLOOP_TEST_POSTGRES"),
        help="a test server",
    )
    parser.add_argument("--tiny", action="store_true", help="a small store")
    options = parser.parse_args()
    count = 2_500 if options.tiny else 100_000
    columns = {}
    for name, dsn in databases(options.postgres).items():
        with empty_database(dsn) as new_store:
            columns[name] = anyio.run(measure, new_store, count)
    rows = [
        [row, *(f"{figures[row]:.1f}" for figures in columns.values())] for row in columns["SQLite"]
    ]
    print(table([f"{count:,} conversations, ms", *columns], rows))


if __name__ == "__main__":
    main()
