"""Stop workers at random moments, race them for approvals, and check the stores and the effects.

    python -m benchmarks.crash [--stops 300] [--races 20] [--postgres DSN]

A worker runs endless conversations, with sub-agents, approvals, steering and a budget for each turn.
A ledger, a plain file, gets each effect of its tools, each request and each result that its model
is shown. Half of the stops are SIGKILL. The rest are SIGTERM, on which a worker either suspends or
cancels its runs. The exit status is 1 if the ledger and the store disagree.
"""

import argparse
import enum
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
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import anyio

from fanloop import Agent, Budget, Context, Conversation, LimitReached, tool
from fanloop.stores import ConversationBusy, PostgresStore, SQLiteStore
from fanloop.testing import Reply, ScriptedModel, call, thinking

LEASE = 0.1
STOPS_A_LIFE = 10  # then the conversations are run to their end, and new ones begin
IDS = ["a", "b", "c"]
processes = multiprocessing.get_context("fork")  # so that no worker pays for imports
REQUEST_TOKENS = 1000
BUDGET_TOKENS = 8 * REQUEST_TOKENS  # it runs out inside a sub-agent
OUT_OF_BUDGET = "The sub-agent stopped with LimitReached."
RESUMABLE = ("look", "upsert", "steer", "clerk")


class Stop(enum.Enum):
    KILL = enum.auto()
    SUSPEND = enum.auto()
    CANCEL = enum.auto()
    FINISH = enum.auto()  # the model answers, and the worker ends by itself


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


def build_agent(ledger, *, finish, steer=None):
    """`steer(conversation_id, text)` returns once the text is stored."""
    file = os.open(ledger, os.O_WRONLY | os.O_APPEND)

    def write(*fields):
        os.write(file, json.dumps(fields).encode() + b"\n")

    def make(name, **options):
        async def work(ctx: Context[None], task: str) -> str:
            await anyio.sleep(random.uniform(0, 0.002))
            write("ran", ctx.call_id, name, task)
            if name == "steer" and steer:
                text = f"Steering {ctx.call_id}."
                await steer(conversation_of(task), text)
                write("steered", text)
            await anyio.sleep(random.uniform(0, 0.002))
            return f"done by {os.getpid()}"

        return tool(name=name, **options)(work)

    def agent_with(tools, max_steps):
        def respond(request):
            messages = request["messages"]
            task = messages[0]["content"][0]["text"]
            write("asked", conversation_of(task))
            for block in messages[-1]["content"]:
                if block["type"] == "tool_result":
                    write("shown", block["tool_use_id"], block["content"])
            usage = {"input_tokens": REQUEST_TOKENS, "output_tokens": 0}
            step = sum(message["content"][-1]["type"] == "tool_use" for message in messages)
            if finish or step >= max_steps:
                return Reply("Finished.", usage=usage)
            # A task is named by its place, so it is also noticed if a lost reply is asked for
            # again, or a sub-agent begins anew, under new call ids.
            calls = [call(each.name, task=f"{task}/{step}") for each in tools]
            return Reply(thinking("Next."), *calls, usage=usage)

        client = ScriptedModel(respond=respond, record=False).client()
        # Every other worker is, in effect, a new release.
        system = f"Release {os.getpid() % 2}."
        return Agent("claude-sonnet-5-6", client=client, tools=tools, system=system)

    effects = [make("write"), make("upsert", idempotent=True)]
    pay = make("pay", approval=True)
    tools = [
        make("look", read_only=True),
        *effects,
        make("migrate", exclusive=True),
        make("steer", exclusive=True, idempotent=True),  # no other call's write takes it along
        pay,
        agent_with([*effects, pay], max_steps=1).as_tool("clerk", "Does a part of the work."),
    ]
    return agent_with(tools, max_steps=10**6).replace(budget=Budget(tokens=BUDGET_TOKENS))


def conversation_of(task):
    return task.partition("/")[0]


class Worker:
    """One process's runs, one for each conversation."""

    def __init__(self, store, ledger, ready, stop):
        self.store = store
        self.ready = ready
        self.agent = build_agent(ledger, finish=stop is Stop.FINISH, steer=self.steer)
        self.runs = {}
        self.is_stopping = False

    async def converse(self, id):
        async with self.store.open(id) as conversation:
            self.ready.send(id)
            while conversation.status != "answered" and not self.is_stopping:
                if conversation.pending:
                    await conversation.approve(random.choice(conversation.pending).id)
                is_new_turn = conversation.status == "empty" or conversation.error == "LimitReached"
                with suppress(LimitReached):
                    await self.run(id, id if is_new_turn else None, conversation)

    async def run(self, id, prompt, conversation):
        async with self.agent.stream(prompt, conversation=conversation) as run:
            self.runs[id] = run
            if self.is_stopping:
                run.suspend()
            async for _ in run:
                pass

    async def steer(self, id, text):
        self.runs[id].send(text, id=text)
        with anyio.fail_after(10):
            while text.encode() not in b"".join((await self.store.read(id)).entries):
                await anyio.sleep(0.001)

    def suspend(self):
        self.is_stopping = True
        for run in self.runs.values():
            run.suspend()


def work(new_store, ledger, ready, stop):
    async def main():
        with anyio.open_signal_receiver(signal.SIGTERM) as signals:
            ready.send("started")
            async with new_store(lease=LEASE) as store, anyio.create_task_group() as tasks:
                worker = Worker(store, ledger, ready, stop)
                for id in IDS:
                    tasks.start_soon(worker.converse, id)
                if stop is not Stop.FINISH:
                    await anext(signals)
                if stop is Stop.SUSPEND:
                    worker.suspend()
                elif stop is Stop.CANCEL:
                    tasks.cancel_scope.cancel()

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
    """The entries of one kind, those of sub-agents included."""
    found = []
    for entries in journals.values():
        for entry in entries:
            while entry["type"] == "nested":
                entry = entry["entry"]
            if entry["type"] == kind:
                found.append(entry)
    return found


def by_id(journals, kind):
    return {entry["id"]: entry for entry in of_type(journals, kind)}


def tool_names(journals):
    blocks = [block for reply in of_type(journals, "reply") for block in reply["content"]]
    return {block["id"]: block["name"] for block in blocks if block["type"] == "tool_use"}


@dataclass
class Snapshot:
    """The store and the ledger, between two workers."""

    journals: dict = field(default_factory=dict)
    runs: Counter = field(default_factory=Counter)  # by call id
    asked: Counter = field(default_factory=Counter)  # by conversation

    def uncharged(self, id):
        return self.asked[id] - sum(each["type"] == "spent" for each in self.journals.get(id, []))


def run_worker(new_store, ledger, stop, draw):
    reader, writer = processes.Pipe(duplex=False)
    with reader, started(work, new_store, ledger, writer, stop) as worker:
        writer.close()
        # One stop in five comes while the worker makes its tables, waits for leases or reads.
        for _ in range(1 if draw.random() < 0.2 else 1 + len(IDS)):
            reader.recv()
        worker.join(60 if stop is Stop.FINISH else draw.uniform(0, 0.15))
        if stop in (Stop.SUSPEND, Stop.CANCEL):
            worker.terminate()
            worker.join(60)
    if worker.exitcode != (-signal.SIGKILL if stop is Stop.KILL else 0):
        sys.exit(f"A worker ended with status {worker.exitcode}.")
    return Snapshot(
        journals=anyio.run(stored, new_store),
        runs=Counter(id for id, *_ in read_ledger(ledger, "ran")),
        asked=Counter(id for [id] in read_ledger(ledger, "asked")),
    )


def check_stop(stop, before, now, ledger):
    """Counts what one worker did that it must not."""
    tally = Counter()
    starts = by_id(now.journals, "started")
    results = by_id(now.journals, "result")
    steering = by_id(now.journals, "steering")
    for id, entries in before.journals.items():
        tally["lost"] += now.journals.get(id, [])[: len(entries)] != entries
    for id, name, _ in read_ledger(ledger, "ran"):
        tally["lost"] += name != "look" and id not in starts
    for id, text in read_ledger(ledger, "shown"):
        tally["lost"] += results.get(id, {}).get("content") != text
    for [text] in read_ledger(ledger, "steered"):
        tally["lost"] += text not in steering
    for id in by_id(before.journals, "result"):
        tally["repeated"] += now.runs[id] != before.runs[id]

    in_flight = 1 if stop is Stop.KILL else 0  # a conversation makes one request at a time
    for id in IDS:
        tally["uncharged"] += max(now.uncharged(id) - before.uncharged(id) - in_flight, 0)
    if stop is Stop.SUSPEND:  # it leaves no side effect in doubt
        for id in now.runs - before.runs:
            is_known = id in results and not results[id].get("is_error")
            tally["wrong"] += not is_known and tool_names(now.journals).get(id, "look") != "look"
    return tally


def check_life(last, ledger):
    """Counts what happened in conversations that have come to their end, and what must not."""
    tally = Counter()
    ran = read_ledger(ledger, "ran")
    effects = Counter((name, task) for _, name, task in ran if name not in RESUMABLE)
    tally["effects"] = len(effects)
    tally["repeated"] = effects.total() - len(effects)
    tally["inner"] = sum(name == "pay" and task.count("/") > 1 for name, task in effects)

    results = by_id(last.journals, "result")
    for id, name in tool_names(last.journals).items():
        result = results[id]
        is_unknown = result.get("failure") == "unknown"
        tally["unknown"] += is_unknown
        tally["again"] += last.runs[id] > 1
        if is_unknown:
            tally["wrong"] += name in RESUMABLE
        elif name == "clerk":
            tally["wrong"] += not result["content"].startswith(("Finished.", OUT_OF_BUDGET))
        else:
            tally["wrong"] += bool(result.get("is_error")) or not last.runs[id]

    for entries in last.journals.values():
        history = str(Conversation.from_entries(map(json.dumps, entries)).messages)
        tokens = 0
        for entry in entries:
            if entry["type"] == "steering":
                tally["steered"] += 1
                tally["wrong"] += history.count(entry["id"]) != 1
            elif entry["type"] == "input" and entry["source"] == "prompt":
                tally["budgets"] += tokens > 0
                tokens = 0
            elif entry["type"] == "spent":
                tokens += entry["usage"].get("input_tokens", 0)
                tally["overspent"] += tokens > BUDGET_TOKENS
    return tally


def live(new_store, ledger, stops, draw):
    """Some stops, then a worker that finishes."""
    tally = Counter()
    before = Snapshot()
    for stop in [*stops, Stop.FINISH]:
        now = run_worker(new_store, ledger, stop, draw)
        tally[stop] += 1
        tally += check_stop(stop, before, now, ledger)
        before = now
    return tally + check_life(before, ledger)


def approve(new_store, ledger, barrier, ids):
    async def main():
        agent = build_agent(ledger, finish=True)
        async with new_store() as store:
            for number, id in enumerate(ids):
                call_id = (await store.read(id)).pending[number % 2].id  # odd: a sub-agent's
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
    Stop.KILL: "SIGKILLs",
    Stop.SUSPEND: "SIGTERMs, suspended",
    Stop.CANCEL: "SIGTERMs, cancelled",
    "effects": "side effects",
    "inner": "approved in sub-agents",
    "steered": "steered",
    "budgets": "budgets reached",
    "unknown": "told unknown",
    "again": "idempotent, run again",
    "lost": "entries lost",
    "uncharged": "charges lost",
    "overspent": "requests past a budget",
    "repeated": "effects repeated",
    "wrong": "wrong results",
    "races": "approval races",
    "once": "run exactly once",
}
FAULTS = ("lost", "uncharged", "overspent", "repeated", "wrong")


def try_store(dsn, stop_count, races, draw):
    tally = Counter()
    stops = list(islice(cycle([Stop.KILL, Stop.SUSPEND, Stop.KILL, Stop.CANCEL]), stop_count))
    draw.shuffle(stops)
    for first in range(0, stop_count, STOPS_A_LIFE):
        with empty_database(dsn) as new_store, empty_ledger() as ledger:
            tally += live(new_store, ledger, stops[first : first + STOPS_A_LIFE], draw)
    with empty_database(dsn) as new_store, empty_ledger() as ledger:
        return tally + race(new_store, ledger, races)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stops", type=int, default=300, help="shared out among the stores")
    parser.add_argument("--races", type=int, default=20, help="for each store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="16 stops and 3 races")
    parser.add_argument(
        "--postgres",
        metavar="DSN",
        default=os.getenv("FANLOOP_TEST_POSTGRES"),
        help="a test server",
    )
    options = parser.parse_args()
    stops = 16 if options.tiny else options.stops
    races = 3 if options.tiny else options.races
    anyio.run(build_agent(os.devnull, finish=True).run, "Warm up.")
    draw = random.Random(options.seed)
    chosen = databases(options.postgres)
    has_failed = False
    began = time.monotonic()
    print(f"| store | {' | '.join(COLUMNS.values())} |\n|---|{'--:|' * len(COLUMNS)}")
    for name, dsn in chosen.items():
        tally = try_store(dsn, stops // len(chosen), races, draw)
        print(f"| {name} | {' | '.join(str(tally[key]) for key in COLUMNS)} |", flush=True)
        has_failed |= any(tally[key] for key in FAULTS) or tally["once"] != races
    print(f"{time.monotonic() - began:.0f} s", file=sys.stderr)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
