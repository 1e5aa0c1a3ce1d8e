"""Stop a worker at random moments, and check the store against the ledger.

A worker runs endless conversations through `store.open`. The ledger gets each effect of its tools,
each request and each result that its model is shown. Half of the stops are SIGKILL. The rest are
SIGTERM, on which a worker either suspends or cancels its runs.
"""

import enum
import json
import random
import signal
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice

import anyio

from fanloop import Conversation, LimitReached

from ..databases import empty_database
from .agent import BUDGET_TOKENS, build_agent
from .ledger import empty_ledger, read_ledger
from .processes import processes, started
from .races import race

LEASE = 0.1
STOPS_A_LIFE = 10  # then the conversations are run to their end, and new ones begin
IDS = ["a", "b", "c"]
OUT_OF_BUDGET = "The sub-agent stopped with LimitReached."
RESUMABLE = ("look", "upsert", "steer", "clerk")


class Stop(enum.Enum):
    KILL = enum.auto()
    SUSPEND = enum.auto()
    CANCEL = enum.auto()
    FINISH = enum.auto()  # the model answers, and the worker ends by itself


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


async def stored(new_store):
    async with new_store() as store:
        listed = await store.list()
        return {
            each.id: [json.loads(entry) for entry in (await store.read(each.id)).entries]
            for each in listed
        }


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
        # A budget leaves a sub-agent's call open, and the next prompt closes it as cut short.
        is_out_of_budget = name == "clerk" and result["content"].startswith(OUT_OF_BUDGET)
        is_unknown = result.get("failure") == "unknown" and not is_out_of_budget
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


COLUMNS = {
    Stop.KILL: "SIGKILLs",
    Stop.SUSPEND: "SIGTERMs, suspended",
    Stop.CANCEL: "SIGTERMs, cancelled",
    "effects": "side effects",
    "unknown": "told unknown",
    "again": "idempotent, run again",
}
COUNTS = {
    "inner": "approvals in sub-agents",
    "steered": "steering messages",
    "budgets": "budgets reached",
    "races": "races for an approval",
}
FAULTS = {
    "lost": "lost entries",
    "uncharged": "lost charges",
    "overspent": "requests past a budget",
    "repeated": "repeated effects",
    "wrong": "wrong results",
    "not once": "races whose call did not run exactly once",
}


def try_store(dsn, stop_count, races, draw):
    tally = Counter()
    stops = list(islice(cycle([Stop.KILL, Stop.SUSPEND, Stop.KILL, Stop.CANCEL]), stop_count))
    draw.shuffle(stops)
    for first in range(0, stop_count, STOPS_A_LIFE):
        with empty_database(dsn) as new_store, empty_ledger() as ledger:
            tally += live(new_store, ledger, stops[first : first + STOPS_A_LIFE], draw)
    with empty_database(dsn) as new_store, empty_ledger() as ledger:
        tally += race(new_store, ledger, races)
    tally["not once"] = races - tally["once"]
    return tally
