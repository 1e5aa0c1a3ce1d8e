"""Disrupt a service on `Runs`, and compare the store with the ledger and with what users saw."""

import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

import anyio

from fanloop.runs import Runs
from fanloop.stores import PostgresStore

from ..databases import empty_database
from . import service, waiting_users, waits
from .disruptions import LEASE
from .ledger import empty_ledger, read_ledger
from .postgres import dsn_of, new_server, standby_of
from .processes import processes, started
from .waiting_agent import ANSWERED, EXPIRING, OUTAGE
from .waiting_users import all_calls

COLUMNS = {
    "strikes": "times",
    "turns": "turns",
    "effects": "side effects",
    "unknown": "told unknown",
}
FAULTS = {
    "repeated": "repeated effects",
    "harmed": "healthy calls harmed",
    "unanswered": "unanswered turns",
    "wrong text": "watchers with wrong text",
    "wrong calls": "watchers with wrong calls",
    "hung": "calls that hung",
    "raised": "calls that raised",
}


class Trial:
    """Owns the database, the ledger and the processes of one service, until `stack` closes.

    Attributes:
        forgotten: The kind and position in the ledger of each effect whose start a failover lost.
        forgotten_answers: The tokens of decisions made before a failover, which the standby lacked.
        kept_ids: The conversations whose prompt outlived a failover.
    """

    def __init__(self, stack, disruption, server, draw):
        self.disruption = disruption
        self.draw = draw
        self.primary = server
        self.standby = None
        self.forgotten = set()
        self.forgotten_answers = set()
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
        """The turns of transfers, and the visits of turns that wait, while the disruption struck."""
        is_over = processes.Event()
        # A deadline is a time on the workers' clocks, so none can be kept while those disagree.
        tools = [*ANSWERED, OUTAGE, *(() if any(self.disruption.skews) else EXPIRING)]
        readers = [
            self._start_users(service.serve, self._attempts, is_over),
            self._start_users(waiting_users.serve, tools, is_over),
        ]
        time.sleep(0.5)
        for _ in range(strikes):
            time.sleep(self.draw.uniform(0.2, 0.8))
            self.disruption.strike(self)
        time.sleep(LEASE / 2)  # new turns begin among those that recover
        is_over.set()
        if not all(reader.poll(3 * service.PATIENCE) for reader in readers):
            sys.exit("A process of users could not read its conversations.")
        turns, visits = (reader.recv() for reader in readers)
        if not all(worker.is_alive() for worker in self.workers):
            sys.exit("A worker ended by itself.")
        return turns, visits

    def replace_worker(self, index):
        self.workers[index].kill()
        self.workers[index] = self._start_worker(self.disruption.skews[index])

    def note_failover(self):
        """While no server takes writes, find out what the standby has never heard of."""

        async def read_standby():
            async with PostgresStore(f"{self.standby.dsn}?target_session_attrs=any") as store:
                runs = Runs(store, None)
                return {each.id: await runs.read(each.id) for each in await store.list()}

        conversations = anyio.run(read_standby)
        transcripts = {id: each.transcript() for id, each in conversations.items()}
        self.kept_ids = {id for id, transcript in transcripts.items() if transcript}
        begun = {
            call.id
            for transcript in transcripts.values()
            for call in all_calls(transcript)
            if call.state != "requested" and call.waits_for != "approval"
        }
        for kind in ("debit", "effect"):
            for position, (call_id, _) in enumerate(read_ledger(self.ledger, kind)):
                if call_id not in begun:
                    self.forgotten.add((kind, position))
        kept = b"".join(entry for each in conversations.values() for entry in each.entries)
        tokens = [token for _, token in read_ledger(self.ledger, "offered")]
        self.forgotten_answers = {token for token in tokens if token.encode() not in kept}
        self._has_failed_over.set()

    def _start_worker(self, skew):
        return self._start(service.work, self._attempts, skew)

    def _start_users(self, target, *arguments):
        """Returns the pipe on which the users report, once they are ready."""
        reader, writer = processes.Pipe(duplex=False)
        self._start(target, *arguments, self._has_failed_over, writer)
        writer.close()
        reader.recv()
        return reader

    def _start(self, target, *arguments):
        process = started(target, self.new_store, self.ledger, *arguments)
        return self._stack.enter_context(process)


def call_states(transcripts):
    return {item.id: item.state for items in transcripts for item in items if item.type == "call"}


def count_effects(trial, kind):
    """How many tasks have had their effect, and how often one was repeated."""
    positions = defaultdict(list)
    for position, (_, task) in enumerate(read_ledger(trial.ledger, kind)):
        positions[task].append(position)
    tally = Counter(effects=len(positions))
    for of_task in positions.values():
        for earlier in of_task[:-1]:
            tally["forgotten" if (kind, earlier) in trial.forgotten else "repeated"] += 1
    return tally


def check_effects(trial, turns):
    tally = count_effects(trial, "debit")
    states = call_states(turn.transcript for turn in turns)
    tally["unknown"] = list(states.values()).count("unknown")
    if trial.disruption.spares_workers:
        credited = {call_id for [call_id] in read_ledger(trial.ledger, "credit")}
        calls = {call_id for call_id, _ in read_ledger(trial.ledger, "debit")} | set(states)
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
        turns, visits = trial.run(strikes)
        tally = Counter(strikes=strikes) + check_effects(trial, turns)
        for turn in turns:
            counts = check_turn(trial, turn)
            if any(counts[key] for key in FAULTS):
                print(describe(turn), file=sys.stderr)
            tally += counts
        effects = count_effects(trial, "effect")
        tally["waits repeated"] = effects["repeated"]
        tally["waits forgotten"] = effects["forgotten"]
        return tally + waits.check_waits(trial, visits)
