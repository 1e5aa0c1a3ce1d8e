"""Disrupt a service on `Runs`, and compare the store with the ledger and with what users saw."""

import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

import anyio

from fanloop.stores import PostgresStore

from ..databases import empty_database
from . import service
from .disruptions import LEASE
from .ledger import empty_ledger, read_ledger
from .postgres import dsn_of, new_server, standby_of
from .processes import processes, started

COLUMNS = {
    "strikes": "times",
    "turns": "turns",
    "effects": "side effects",
    "unknown": "told unknown",
    "forgotten": "repeated, as a failover lost the start",
    "repeated": "effects repeated",
    "harmed": "healthy calls harmed",
    "unanswered": "turns not answered",
    "wrong text": "watchers with wrong text",
    "wrong calls": "watchers with wrong calls",
    "hung": "calls that hung",
    "raised": "calls that raised",
}
FAULTS = ("repeated", "harmed", "unanswered", "wrong text", "wrong calls", "hung", "raised")


class Trial:
    """Owns the database, the ledger and the processes of one service, until `stack` closes.

    Attributes:
        forgotten: The positions among the ledger's debits of those whose start a failover lost.
        kept_ids: The conversations whose prompt outlived a failover.
    """

    def __init__(self, stack, disruption, server, draw):
        self.disruption = disruption
        self.draw = draw
        self.primary = server
        self.standby = None
        self.forgotten = set()
        self.kept_ids = set()
        self._stack = stack
        self._has_failed_over = processes.Event()
        # A turn that really loses five workers in a row is rightly given up.
        self._attempts = 5 if disruption.spares_workers else 1000
        if disruption.needs_standby:
            self.primary = stack.enter_context(new_server(server.programs))
            self.standby = stack.enter_context(standby_of(self.primary))
            new_store = partial(PostgresStore, dsn_of(self.primary, self.standby))
        else:
            dsn = server.dsn if disruption.store == "PostgreSQL" else None
            new_store = stack.enter_context(empty_database(dsn))
        self.new_store = partial(new_store, lease=LEASE)
        self.ledger = stack.enter_context(empty_ledger())
        self.workers = [self._start_worker(skew) for skew in disruption.skews]

    def run(self, strikes):
        """The turns that users had while the disruption struck."""
        is_over = processes.Event()
        reader, writer = processes.Pipe(duplex=False)
        self._start(service.serve, is_over, self._has_failed_over, writer)
        writer.close()
        reader.recv()
        time.sleep(0.5)
        for _ in range(strikes):
            time.sleep(self.draw.uniform(0.2, 0.8))
            self.disruption.strike(self)
        time.sleep(LEASE / 2)  # new turns begin among those that recover
        is_over.set()
        if not reader.poll(3 * service.PATIENCE):
            sys.exit("The users' process could not read its conversations.")
        turns = reader.recv()
        if not all(worker.is_alive() for worker in self.workers):
            sys.exit("A worker ended by itself.")
        return turns

    def replace_worker(self, index):
        self.workers[index].kill()
        self.workers[index] = self._start_worker(self.disruption.skews[index])

    def note_failover(self):
        """While no server takes writes, find out what the standby has never heard of."""

        async def read_standby():
            async with PostgresStore(f"{self.standby.dsn}?target_session_attrs=any") as store:
                listed = await store.list()
                return {each.id: (await store.read(each.id)).transcript() for each in listed}

        transcripts = anyio.run(read_standby)
        self.kept_ids = {id for id, transcript in transcripts.items() if transcript}
        states = call_states(transcripts.values())
        for position, (call_id, _) in enumerate(read_ledger(self.ledger, "debit")):
            if states.get(call_id, "requested") == "requested":
                self.forgotten.add(position)
        self._has_failed_over.set()

    def _start_worker(self, skew):
        return self._start(service.work, skew)

    def _start(self, target, *arguments):
        process = started(target, self.new_store, self.ledger, self._attempts, *arguments)
        return self._stack.enter_context(process)


def call_states(transcripts):
    return {item.id: item.state for items in transcripts for item in items if item.type == "call"}


def check_effects(trial, turns):
    tally = Counter()
    debits = read_ledger(trial.ledger, "debit")
    positions = defaultdict(list)
    for position, (_, task) in enumerate(debits):
        positions[task].append(position)
    tally["effects"] = len(positions)
    for of_task in positions.values():
        for earlier in of_task[:-1]:
            tally["forgotten" if earlier in trial.forgotten else "repeated"] += 1

    states = call_states(turn.transcript for turn in turns)
    tally["unknown"] = list(states.values()).count("unknown")
    if trial.disruption.spares_workers:
        credited = {call_id for [call_id] in read_ledger(trial.ledger, "credit")}
        calls = {call_id for call_id, _ in debits} | set(states)
        tally["harmed"] = sum(id not in credited or states.get(id) != "ok" for id in calls)
    return tally


def check_turn(trial, turn):
    tally = Counter(turns=1, hung=turn.open_calls)
    if trial.standby and turn.status is None and turn.id not in trial.kept_ids:
        # The failover lost the prompt, which callers rightly hear of as a `KeyError`.
        tally["raised"] = sum(not error.startswith("KeyError") for error in turn.errors)
        return tally
    tally["raised"] = len(turn.errors)
    tally["unanswered"] = int(turn.status != "answered")
    right = service.Screen(turn.transcript)
    for screen in turn.screens:
        tally["wrong text"] += screen.text != right.text
        tally["wrong calls"] += screen.results != right.results
    return tally


def describe(turn):
    """What there is to know of a turn that went wrong, as a start for finding the cause."""
    right = service.Screen(turn.transcript)
    lines = [
        f"Turn {turn.id} is {turn.status}. {turn.open_calls} calls hang. Raised: {turn.errors}"
    ]
    for screen in turn.screens:
        if screen.text != right.text:
            lines.append(f"  shown {screen.text!r}, stored {right.text!r}")
        for id in screen.results | right.results:
            shown = screen.results.get(id, "no such call")
            stored = right.results.get(id, "no such call")
            if shown != stored:
                lines.append(f"  {id}: shown {shown!r:.40}, stored {stored!r:.40}")
    return "\n".join(lines)


def try_disruption(disruption, server, strikes, draw):
    """Counts what happened in one trial, and what must not."""
    with ExitStack() as stack:
        trial = Trial(stack, disruption, server, draw)
        turns = trial.run(strikes)
        tally = Counter(strikes=strikes) + check_effects(trial, turns)
        for turn in turns:
            counts = check_turn(trial, turn)
            if any(counts[key] for key in FAULTS):
                print(describe(turn), file=sys.stderr)
            tally += counts
        return tally
