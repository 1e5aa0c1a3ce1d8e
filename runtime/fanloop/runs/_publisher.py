"""Gets the events of the turns that a process holds into the store, with one commit for all.

Watchers get an event only once it is stored, so a cursor means the same after a crash.
"""

import math
import os
from contextlib import suppress

import anyio

from .. import StoreError
from ..events import Event
from ..stores._turn_store import Events, Pruning, TurnStore
from . import _batches
from ._batches import Batch
from ._poller import Poller

_INTERVAL = 0.05  # seconds between two commits, unless a journal waits for one
# A commit that a journal waits for is put off this long for each turn that has events, so that on a
# busy worker many turns share it.
_DELAY_PER_TURN = 0.0002
_FEW_TURNS = 5  # up to this many, a commit is not put off
_RETRY_SECONDS = 0.005


class EventLog:
    """Owns the events of one held turn until they are stored. A failed commit loses none of them.

    Attributes:
        head: The position of the last event that is stored.
    """

    def __init__(self, turns: TurnStore, key: int, head: int, max_events: int) -> None:
        self.key = key
        self.head = head
        self._turns = turns
        self._publisher = turns.service(Publisher)
        self._poller = turns.service(Poller)
        self._author = os.urandom(4).hex()
        self._pending: list[Event] = []
        self._stamps: list[int] = []
        self._offered: Batch | None = None  # the first of the pending events, once they were sent
        self._tried: anyio.Event | None = None  # exists while a flush waits for the next commit
        self._failure: StoreError | None = None  # of the last commit
        self._closed_by: StoreError | None = None
        self._max_events = max_events
        self._pruned = 0
        self._reply_start = math.inf

    # For the holder

    def add(self, event: Event, stamp: int) -> None:
        """Have an event stored soon. `stamp` is the journal's position. This never waits."""
        if self._closed_by:
            return
        if event.type == "request_started":
            self._reply_start = self.head + len(self._pending)
        elif event.type == "request_finished":
            self._reply_start = math.inf
        if not self._pending:
            self._publisher.schedule(self)
        self._pending.append(_batches.storable(event))
        self._stamps.append(stamp)

    async def flush(self) -> None:
        """Return once the events so far are stored. After a `StoreError` it may be called again."""
        position = self.head + len(self._pending)
        give_up = anyio.current_time() + self._turns.timeout
        while self.head < position and not self._closed_by:
            self._tried = self._tried or anyio.Event()
            self._publisher.hurry(self)
            await self._tried.wait()
            if self._failure:
                raise self._failure
            if self.head < position and anyio.current_time() > give_up:
                raise StoreError("A turn's events could not be stored: its row is locked.")
        self.check_open()

    async def read(self, after: int) -> list[Batch]:
        """The stored batches after a position that lead up to the head without a gap."""
        batches = _batches.decode(await self._turns.events(self.key, after))
        return _batches.leading_up_to(self.head, batches)

    async def has(self, batch: Batch) -> bool:
        """Whether the store has this batch, which follows the head."""
        stored = _batches.decode(await self._turns.events(self.key, self.head, limit=1))
        return any((each.end, each.author) == (batch.end, batch.author) for each in stored)

    def last_batch(self, events: list[Event], stamp: int) -> Batch:
        """The batch with which the turn stops. The holder stores it with the row, after a flush."""
        end = self.head + len(events)
        return Batch(self.key, end, True, events, (stamp,) * len(events), self._author)

    def gap(self) -> Batch:
        """A batch that skips a position, which has every watcher take a snapshot."""
        return Batch(self.key, self.head + 1, False, [], (), self._author)

    def no_row(self) -> Events:
        """What a change of the row carries when it adds no events."""
        return Events(self.key, self.head, self.head, b"")

    def confirm(self, batch: Batch) -> None:
        """The batch that follows the head is stored, so watchers may have it."""
        self.head = batch.end
        if batch is self._offered:
            self._offered = None
            del self._pending[: len(batch.events)]
            del self._stamps[: len(batch.events)]
        self._poller.announce(batch)

    def check_open(self) -> None:
        """Raise `StoreError` if no more events can ever be stored."""
        if self._closed_by:
            raise self._closed_by

    def close(self, reason: str = "The turn is no longer held.") -> None:
        """Drop the events that are not stored, and take no more."""
        self._closed_by = self._closed_by or StoreError(reason)
        self.end_try(None)

    # For the publisher

    @property
    def has_pending(self) -> bool:
        return bool(self._pending) and not self._closed_by

    def offer(self) -> Batch:
        """The next batch to store.

        It stays the same until it is confirmed, since a commit that seems to fail may have worked.
        """
        if self._offered is None:
            events = self._pending.copy()
            end = self.head + len(events)
            self._offered = Batch(self.key, end, False, events, tuple(self._stamps), self._author)
        return self._offered

    def end_try(self, failure: StoreError | None) -> None:
        """Wake the flushes that wait. They raise `failure`, if there is one."""
        self._failure = failure
        if self._tried:
            self._tried.set()
            self._tried = None

    def take_pruning(self) -> Pruning | None:
        """The oldest events, once there are too many. A reply that still streams is kept whole."""
        position = int(min(self.head - self._max_events, self._reply_start))
        if position - self._pruned <= self._max_events // 4:
            return None
        self._pruned = position
        return Pruning(self.key, position)


class Publisher:
    """Decides when the event logs of one open store are written. The store owns its task."""

    def __init__(self, turns: TurnStore) -> None:
        self._turns = turns
        self._scheduled: set[EventLog] = set()
        self._hurried: set[EventLog] = set()
        self._has_work = anyio.Event()
        self._is_hurried = anyio.Event()
        self._next_commit = -math.inf
        self._has_ended = False

    def schedule(self, log: EventLog) -> None:
        """Store a log's events with the next regular commit."""
        self._scheduled.add(log)
        self._has_work.set()
        if self._has_ended:
            self._close_logs()

    def hurry(self, log: EventLog) -> None:
        """Store the events of a scheduled log without waiting for the regular commit."""
        self._hurried.add(log)
        self._is_hurried.set()

    async def serve(self) -> None:
        try:
            while True:
                await self._commit(await self._wait_until_due())
        finally:
            self._has_ended = True
            self._close_logs()

    def _close_logs(self) -> None:
        while self._scheduled:
            self._scheduled.pop().close("The store is not open any more.")

    async def _wait_until_due(self) -> set[EventLog]:
        if not self._scheduled:
            self._has_work = anyio.Event()
            await self._has_work.wait()
        if not self._hurried:
            self._is_hurried = anyio.Event()
            with anyio.CancelScope(deadline=self._next_commit):
                await self._is_hurried.wait()
        if len(self._scheduled) > _FEW_TURNS:
            delay = _DELAY_PER_TURN * len(self._scheduled)
            await anyio.sleep_until(min(anyio.current_time() + delay, self._next_commit))
        due = self._hurried
        self._hurried = set()
        if anyio.current_time() >= self._next_commit:
            self._next_commit = anyio.current_time() + _INTERVAL
            due |= self._scheduled
        return due

    async def _commit(self, due: set[EventLog]) -> None:
        failure = None
        try:
            await self._store([log for log in due if log.has_pending])
        except StoreError as error:
            failure = error
        for log in due:
            if not log.has_pending:
                self._scheduled.discard(log)
            log.end_try(failure)

    async def _store(self, logs: list[EventLog]) -> None:
        offers = []
        rows = []
        for log in logs:
            batch = log.offer()
            try:
                rows.append(_batches.encode(batch, log.head))
                offers.append((log, batch))
            except Exception as error:
                log.close(f"A turn's events could not be written as JSON: {error}")
        if not rows:
            return
        accepted = await self._turns.publish(rows)
        prunings = []
        for (log, batch), is_accepted in zip(offers, accepted, strict=True):
            if is_accepted:
                log.confirm(batch)
                if pruning := log.take_pruning():
                    prunings.append(pruning)
            elif is_accepted is False:
                log.close("A turn's lease was lost.")
        if prunings:
            with suppress(StoreError):  # a later pruning covers these events too
                await self._turns.prune(prunings)
        if not any(accepted):
            await anyio.sleep(_RETRY_SECONDS)
