"""Kill workers at random moments, race them for approvals, and check what the stores and the side effects show.

    python -m benchmarks.crash [--kills 200] [--races 20] [--postgres DSN]

A worker runs endless conversations. Its tools write each effect to a ledger, a plain file, and its model notes there
each result that it is shown. The exit status is 1 if the ledger and the store disagree.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio

from fanloop import Agent, Context, tool
from fanloop.stores import ConversationBusy, PostgresStore, SQLiteStore
from fanloop.testing import ScriptedModel, call, thinking

LEASE = 0.1
KILLS_A_LIFE = 10  # then the conversations are run to their end, and new ones begin
IDS = ["a", "b", "c"]
processes = multiprocessing.get_context("fork")  # so that no worker pays for imports


@contextmanager
def empty_database(dsn):
    """A function that makes stores: on a new schema of the server at `dsn`, or without one on a new SQLite file."""
    if dsn is None:
        with tempfile.TemporaryDirectory() as folder:
            yield partial(SQLiteStore, Path(folder, "store.db"))
        return
    import psycopg

    with psycopg.connect(dsn, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {(schema := f'benchmark_{uuid.uuid4().hex}')}")
        try:
            yield partial(
                PostgresStore,
                psycopg.conninfo.make_conninfo(dsn, options=f"-c search_path={schema}"),
            )
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")


def databases(dsn):
    if not dsn:
        print("PostgreSQL is left out: give --postgres, or `source .ci/services`.", file=sys.stderr)
    return {"SQLite": None} | ({"PostgreSQL": dsn} if dsn else {})


def build_agent(ledger, *, finish):
    file = os.open(ledger, os.O_WRONLY | os.O_APPEND)

    def write(*fields):
        os.write(file, json.dumps(fields).encode() + b"\n")

    def make(name, **options):
        async def work(ctx: Context[None], step: str) -> str:
            await anyio.sleep(random.uniform(0, 0.002))
            write("ran", ctx.call_id, name, step)
            await anyio.sleep(random.uniform(0, 0.002))
            return f"done by {os.getpid()}"

        return tool(name=name, **options)(work)

    tools = [
        make("look", read_only=True),
        make("write"),
        make("upsert", idempotent=True),
        make("migrate", exclusive=True),
        make("pay", approval=True),
    ]

    def respond(request):
        messages = request["messages"]
        for block in messages[-1]["content"]:
            if block["type"] == "tool_result":
                write("shown", block["tool_use_id"], block["content"])
        if finish:
            return "Finished."
        # A step is named by its place, so it is also noticed if a lost reply is asked for again, under new call ids.
        step = f"{messages[0]['content'][0]['text']}/{len(messages)}"
        return [thinking("Next."), *(call(each.name, step=step) for each in tools)]

    client = ScriptedModel(respond=respond, record=False).client()
    # Every other worker is, in effect, a new release.
    system = f"Release {os.getpid() % 2}."
    return Agent("claude-sonnet-5-6", client=client, tools=tools, system=system, max_rounds=10**6)


def work(new_store, ledger, ready, finish):
    async def converse(store, agent, id):
        async with store.open(id) as conversation:
            ready.send(id)
            result = await agent.run(
                None if conversation.entries else id, conversation=conversation
            )
            while result.pending:
                await conversation.approve(result.pending[0].id)
                result = await agent.run(conversation=conversation)

    async def main():
        agent = build_agent(ledger, finish=finish)
        ready.send("started")
        async with new_store(lease=LEASE) as store, anyio.create_task_group() as tasks:
            for id in IDS:
                tasks.start_soon(converse, store, agent, id)

    anyio.run(main)


@contextmanager
def started(target, *arguments):
    process = processes.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


async def stored(new_store):
    async with new_store() as store:
        listed = await store.list()
        return {
            each.id: [json.loads(entry) for entry in (await store.read(each.id)).entries]
            for each in listed
        }


def read_ledger(ledger, kind):
    return [
        fields[1:]
        for fields in map(json.loads, ledger.read_text().splitlines())
        if fields[0] == kind
    ]


def of_type(journals, kind):
    return {
        entry["id"]: entry
        for entries in journals.values()
        for entry in entries
        if entry["type"] == kind
    }


def live(new_store, ledger, kills, draw):
    """Some kills, then a worker that finishes. Counts what happened, and what must not."""
    tally, before, runs_before = Counter(), {}, Counter()
    for finish in [False] * kills + [True]:
        reader, writer = processes.Pipe(duplex=False)
        with reader, started(work, new_store, ledger, writer, finish) as worker:
            writer.close()
            # One kill in five comes while the worker makes its tables, waits for leases or reads its conversations.
            for _ in range(1 if draw.random() < 0.2 else 1 + len(IDS)):
                reader.recv()
            worker.join(60 if finish else draw.uniform(0, 0.1))
        if worker.exitcode != (0 if finish else -signal.SIGKILL):
            sys.exit(f"A worker ended with status {worker.exitcode}.")
        tally["kills"] += not finish
        now, ran = anyio.run(stored, new_store), read_ledger(ledger, "ran")
        runs, starts, results = (
            Counter(id for id, *_ in ran),
            of_type(now, "started"),
            of_type(now, "result"),
        )
        tally["lost"] += sum(
            now.get(id, [])[: len(entries)] != entries for id, entries in before.items()
        )
        tally["lost"] += sum(id not in starts for id, name, _ in ran if name != "look")
        tally["lost"] += sum(
            results.get(id, {}).get("content") != text for id, text in read_ledger(ledger, "shown")
        )
        tally["repeated"] += sum(runs[id] != runs_before[id] for id in of_type(before, "result"))
        before, runs_before = now, runs

    steps = Counter((name, step) for _, name, step in ran if name not in ("look", "upsert"))
    tally["effects"] = len(steps)
    tally["repeated"] += steps.total() - len(steps)
    replies = [entry for entries in now.values() for entry in entries if entry["type"] == "reply"]
    for block in (
        block for reply in replies for block in reply["content"] if block["type"] == "tool_use"
    ):
        result, is_idempotent = results[block["id"]], block["name"] in ("look", "upsert")
        unknown = "outcome of this call is unknown" in result["content"]
        tally["unknown"] += unknown
        tally["again"] += runs[block["id"]] > 1
        tally["wrong"] += (
            is_idempotent if unknown else bool(result.get("is_error")) or not runs[block["id"]]
        )
    return tally


def approve(new_store, ledger, barrier, ids):
    async def main():
        agent = build_agent(ledger, finish=True)
        async with new_store() as store:
            for id in ids:
                call_id = (await store.read(id)).pending[0].id
                barrier.wait(60)
                with suppress(ConversationBusy):
                    async with store.open(id) as conversation:
                        with suppress(ValueError):  # already decided
                            await conversation.approve(call_id)
                        await agent.run(conversation=conversation)

    anyio.run(main)


def race(new_store, ledger, races):
    """Two workers, who have both seen a call wait, approve it and run it at the same moment."""

    async def pause():
        agent = build_agent(ledger, finish=False)
        async with new_store() as store:
            for id in ids:
                async with store.open(id) as conversation:
                    await agent.run(id, conversation=conversation)

    ids, barrier = [f"race {number}" for number in range(races)], processes.Barrier(2)
    anyio.run(pause)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(started(approve, new_store, ledger, barrier, ids)) for _ in range(2)
        ]
        for worker in workers:
            worker.join(60)
    if any(worker.exitcode for worker in workers):
        sys.exit("A racing worker failed.")
    paid = Counter(step for _, name, step in read_ledger(ledger, "ran") if name == "pay")
    return Counter(races=races, once=list(paid.values()).count(1))


@contextmanager
def empty_ledger():
    with tempfile.NamedTemporaryFile() as file:
        yield Path(file.name)


COLUMNS = {
    "kills": "SIGKILLs",
    "effects": "side effects",
    "unknown": "told unknown",
    "again": "idempotent, run again",
    "lost": "entries lost",
    "repeated": "effects repeated",
    "wrong": "wrong results",
    "races": "approval races",
    "once": "run exactly once",
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=200, help="shared out among the stores")
    parser.add_argument("--races", type=int, default=20, help="for each store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="8 kills and 3 races")
    parser.add_argument(
        "--postgres",
        metavar="DSN",
        default=os.getenv("FANLOOP_TEST_POSTGRES"),
        help="a test server",
    )
    options = parser.parse_args()
    kills, races = (8, 3) if options.tiny else (options.kills, options.races)
    anyio.run(build_agent(os.devnull, finish=True).run, "Warm up.")
    draw, chosen, failed, began = (
        random.Random(options.seed),
        databases(options.postgres),
        False,
        time.monotonic(),
    )
    print(f"| store | {' | '.join(COLUMNS.values())} |\n|---|{'--:|' * len(COLUMNS)}")
    for name, dsn in chosen.items():
        tally = Counter()
        while (left := kills // len(chosen) - tally["kills"]) > 0:
            with empty_database(dsn) as new_store, empty_ledger() as ledger:
                tally += live(new_store, ledger, min(left, KILLS_A_LIFE), draw)
        with empty_database(dsn) as new_store, empty_ledger() as ledger:
            tally += race(new_store, ledger, races)
        print(f"| {name} | {' | '.join(str(tally[key]) for key in COLUMNS)} |", flush=True)
        failed |= bool(
            tally["lost"] or tally["repeated"] or tally["wrong"] or tally["once"] != races
        )
    print(f"{time.monotonic() - began:.0f} s", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
