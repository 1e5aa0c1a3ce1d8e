"""Gets the events of the turns that a process holds into the store, with one commit for all.

Watchers get an event only once it is stored, so a cursor means the same after a crash.
"""

import math

import anyio

from .. import StoreError
from ..events import Event
from ..stores._turn_store import Outcome, Pruning, TurnStore
from . import _batches
from ._batches import Batch
from ._feed import Feed

_INTERVAL = 0.05  # seconds between two commits, unless a journal waits for one
# Then it waits this long for each turn that has events, so that on a busy worker many share one.
_DELAY_PER_TURN = 0.0002
_FEW_TURNS = 5  # for which no wait is worth it
_LOCKED_SECONDS = 0.005


class Publication:
    """Owns the events of one held turn until they are stored. After a failure it stores no more.

    Attributes:
        head: The position of the last event that is stored.
        pending: The events after that.
        stored: Exists while somebody waits, and is set after the next try to store them.
    """

    def __init__(self, turns: TurnStore, key: int, head: int, max_events: int) -> None:
        self.turns = turns
        self.key = key
        self.head = head
        self.pending: list[Event] = []
        self.error: StoreError | None = None
        self.stored: anyio.Event | None = None
        self._publisher = turns.service(_Publisher)
        self._max_events = max_events
        self._pruned = 0
        self._reply_start = math.inf

    def add(self, event: Event) -> None:
        """Have an event stored soon. This never waits."""
        if self.error:
            return
        if event.type == "request_started":
            self._reply_start = self.head + len(self.pending)
        elif event.type == "request_finished":
            self._reply_start = math.inf
        if not self.pending:
            self._publisher.schedule(self)
        self.pending.append(_batches.storable(event))

    async def flush(self) -> None:
        """Return once the events so far are stored. Raises `StoreError` if they cannot be."""
        position = self.head + len(self.pending)
        give_up = anyio.current_time() + self.turns.timeout
        while self.head < position and not self.error:
            self.stored = self.stored or anyio.Event()
            self._publisher.hurry(self)
            await self.stored.wait()
            if self.head < position and anyio.current_time() > give_up:
                self.error = StoreError("A turn's events could not be stored: its row is locked.")
        if self.error:
            raise self.error

    def close(self) -> None:
        """The lease ends, and with it the right to store what is left."""
        self.error = self.error or StoreError("The turn is no longer held.")

    def take_pruning(self) -> Pruning | None:
        """The oldest events, once there are too many. A reply that still streams is kept whole."""
        position = int(min(self.head - self._max_events, self._reply_start))
        if position - self._pruned <= self._max_events // 4:
            return None
        self._pruned = position
        return Pruning(self.key, position)


class _Publisher:
    """Owns the task that writes for one open store. It runs while there is anything to write."""

    def __init__(self, turns: TurnStore) -> None:
        self._scheduled: set[Publication] = set()
        self._hurried: set[Publication] = set()
        self._wake = anyio.Event()
        self._next_commit = -math.inf
        self._has_work = anyio.Event()

    def schedule(self, publication: Publication) -> None:
        """Store its events with the next regular commit."""
        self._scheduled.add(publication)
        self._has_work.set()

    def hurry(self, publication: Publication) -> None:
        """Store the events of one that is scheduled without waiting for that commit."""
        self._hurried.add(publication)
        self._wake.set()

    async def serve(self) -> None:
        try:
            while True:
                if not self._scheduled:
                    self._has_work = anyio.Event()
                    await self._has_work.wait()
                if not self._hurried:
                    self._wake = anyio.Event()
                    with anyio.CancelScope(deadline=self._next_commit):
                        await self._wake.wait()
                if len(self._scheduled) > _FEW_TURNS:
                    delay = _DELAY_PER_TURN * len(self._scheduled)
                    await anyio.sleep_until(min(anyio.current_time() + delay, self._next_commit))
                due = self._hurried
                self._hurried = set()
                if anyio.current_time() >= self._next_commit:
                    self._next_commit = anyio.current_time() + _INTERVAL
                    due |= self._scheduled
                await self._commit(list(due))
        finally:
            for publication in self._scheduled:
                publication.close()
                if publication.stored:
                    publication.stored.set()

    async def _commit(self, due: list[Publication]) -> None:
        ready = [each for each in due if each.pending and not each.error]
        try:
            if ready:
                await _store(ready)
        except Exception as error:
            for publication in ready:
                publication.error = StoreError(f"A turn's events could not be stored: {error}")
        for publication in due:
            if publication.error or not publication.pending:
                self._scheduled.discard(publication)
            if publication.stored:
                publication.stored.set()
                publication.stored = None


async def _store(publications: list[Publication]) -> None:
    turns = publications[0].turns
    feed = turns.service(Feed)
    batches = {}
    rows = []
    for each in publications:
        events = each.pending.copy()
        batch = Batch(each.key, each.head + len(events), stops=False, events=events)
        try:
            rows.append(_batches.encode(batch))
            batches[each] = batch
        except (TypeError, ValueError, RecursionError) as error:
            each.error = StoreError(f"A turn's events could not be written as JSON: {error}")
    outcomes = await turns.publish(rows)
    prunings = []
    for (publication, batch), outcome in zip(batches.items(), outcomes, strict=True):
        if outcome is Outcome.DONE:
            publication.head = batch.end
            del publication.pending[: len(batch.events)]
            feed.announce(batch)
            if pruning := publication.take_pruning():
                prunings.append(pruning)
        elif outcome is Outcome.REFUSED:
            publication.error = StoreError("A turn's lease was lost.")
    if prunings:
        await turns.prune(prunings)
    if Outcome.DONE not in outcomes:
        await anyio.sleep(_LOCKED_SECONDS)
