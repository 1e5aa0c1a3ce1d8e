"""How the queue of `Runs` does among 100,000 conversations, of which 20,000 sleep.

    python -m benchmarks.queues [--postgres DSN]

The tables are filled by SQL, with copies of one real turn. A claim is the median time from starting
a worker until its function has a turn: the look, the lease, reading the journal, and the writes.
The idle figure is the CPU of a worker's process, without PostgreSQL's. A sleeper's lateness runs
from its time until a worker's function has it, and is the worst of all tries.
"""

import argparse
import os
import sqlite3
import time
from contextlib import closing, contextmanager
from statistics import median

import anyio

from fanloop.runs import Runs

from .databases import databases, empty_database


@contextmanager
def statements(new_store, is_postgres):
    """A function that runs SQL on the store's tables, whose names are written as `@name`."""
    [address] = new_store.args
    if is_postgres:
        import psycopg

        connection = psycopg.connect(address, autocommit=True)
    else:
        connection = sqlite3.connect(address, isolation_level=None, timeout=30)
    with closing(connection):
        yield lambda text: connection.execute(text.replace("@", "fanloop_" if is_postgres else ""))


def fill(sql, is_postgres, conversations, sleepers):
    """Copy the only turn under the keys from 2 on. Those with the lowest sleep for a day."""
    [(original,)] = sql("SELECT key FROM @journals").fetchall()
    overriding = "OVERRIDING SYSTEM VALUE" if is_postgres else ""

    def copy(table, key, count, /, **changes):
        names = [column[0] for column in sql(f"SELECT * FROM @{table} LIMIT 0").description]
        values = ", ".join(changes.get(name, name) for name in names)
        sql(
            f"WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers "
            f"WHERE n <= {count}) INSERT INTO @{table} ({', '.join(names)}) {overriding} "
            f"SELECT {values} FROM numbers, @{table} WHERE {key} = {original} ORDER BY n"
        )

    as_id = "convert_to(n::text, 'UTF8')" if is_postgres else "CAST(n AS BLOB)"
    copy("journals", "key", conversations, key="n", id=as_id)
    copy("appends", "conversation", 2 * sleepers, conversation="n")
    copy(
        "last_turns",
        "conversation",
        conversations,
        conversation="n",
        queued=f"CASE WHEN n <= {sleepers + 1} THEN queued END",
        wake=f"CASE WHEN n <= {sleepers + 1} THEN queued + 86400 END",
        ready="NULL",
        tenant="'tenant ' || n",
    )


class Taker:
    """The function of a worker. It reports each turn, and keeps it."""

    def __init__(self):
        self._taken = anyio.Event()

    async def __call__(self, id, conversation):
        self._taken.set()
        await anyio.sleep_forever()

    async def wait(self):
        await self._taken.wait()
        self._taken = anyio.Event()


async def claim_ms(store, tries):
    times = []
    for _ in range(tries):
        taker = Taker()
        began = time.perf_counter()
        async with Runs(store, taker, max_turns=1, grace=0):
            await taker.wait()
            times.append(time.perf_counter() - began)
    return f"{1e3 * median(times):.1f}"


async def measure(new_store, is_postgres, tiny):
    conversations, sleepers, tries, seconds = (50, 10, 2, 0.1) if tiny else (100_000, 20_000, 15, 6)
    async with new_store() as store:
        await Runs(store, None).start("first", "Go.")
        with statements(new_store, is_postgres) as sql:
            fill(sql, is_postgres, conversations, sleepers)
            alone = await claim_ms(store, tries)

            taker = Taker()
            await Runs(store, None).cancel("first")
            lateness = []
            async with Runs(store, taker, grace=0):
                await anyio.sleep(seconds / 3)
                began = time.process_time()
                await anyio.sleep(seconds)
                idle = (time.process_time() - began) / seconds
                for number in range(tries):
                    due = time.time() + 0.013 * number
                    sql(f"UPDATE @last_turns SET wake = {due} WHERE conversation = {number + 2}")
                    await taker.wait()
                    lateness.append(time.time() - due)

            backlog = f"conversation BETWEEN {sleepers + 2} AND {2 * sleepers + 1}"
            sql(f"UPDATE @last_turns SET queued = 1, ready = conversation WHERE {backlog}")
            of_many = await claim_ms(store, tries)
            sql("UPDATE @last_turns SET tenant = 'one' WHERE ready IS NOT NULL")
            of_one = await claim_ms(store, tries)
    return [alone, of_one, of_many, f"{idle:.2%}", f"{max(lateness):.2f}"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--postgres", metavar="DSN", default=os.getenv("FANLOOP_TEST_POSTGRES"))
    parser.add_argument("--tiny", action="store_true", help="small sizes")
    options = parser.parse_args()

    print(
        "| store | a claim, ms | with 20,000 due of one tenant | of as many tenants "
        "| an idle worker, of a core | a sleeper's lateness, s |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, dsn in databases(options.postgres).items():
        with empty_database(dsn) as new_store:
            figures = anyio.run(measure, new_store, dsn is not None, options.tiny)
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
