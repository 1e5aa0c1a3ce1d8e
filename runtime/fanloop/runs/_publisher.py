"""Gets the events of the turns that a process holds into the store, with one commit for all.

Watchers get an event only once it is stored, so a cursor means the same after a crash.
"""

import math
import os
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint

from .. import StoreError
from .._event_loop import Cancellable, Flag
from ..events import Event
from ..stores._turn_store import Events, JournalAppend, Pruning, TurnStore
from . import _batches
from ._batches import Batch
from ._poller import Poller

# How long an event waits for others to share its commit. Text may have waited 40 ms to be joined,
# and must reach a watcher within 50 ms.
_HOLD_SECONDS = 0.04
_TEXT_HOLD_SECONDS = 0.005
_LOCKED_SECONDS = 0.005  # until another try, if every row was locked
_FAILED_SECONDS = 0.05  # until another try, if the commit has failed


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
        self._append: JournalAppend | None = None  # to go with the next batch that is made
        self._has_appended = False
        self._tried: Flag | None = None  # exists while a flush waits for the next commit
        self._failure: StoreError | None = None  # of the last commit
        self._closed_by: StoreError | None = None
        self._max_events = max_events
        self._pruned = 0
        self._reply_start = math.inf
        self._awaits_first_token = False

    # For the holder

    def add(self, event: Event, stamp: int) -> None:
        """Have an event stored soon. `stamp` is the journal's position. This never waits."""
        if self._closed_by:
            return
        if not self._pending:
            self._publisher.schedule(self)
        match event.type:
            case "text_delta" | "thinking_delta" | "tool_input_delta" if self._awaits_first_token:
                self._awaits_first_token = False
                self._publisher.hurry()
            case "text_delta" | "thinking_delta":
                self._publisher.commit_once_rested()
            case "tool_input_delta" | "partial_output" | "subagent_event":
                self._publisher.commit_within(_TEXT_HOLD_SECONDS)
            case "request_started":
                self._reply_start = self.head + len(self._pending)
                self._awaits_first_token = True
            case "request_finished":
                self._reply_start = math.inf
                self._publisher.hurry()
            case "tool_started":
                self._publisher.hurry()
        self._pending.append(_batches.storable(event))
        self._stamps.append(stamp)

    async def flush(self) -> None:
        """Return once the events so far are stored. After a `StoreError` it may be called again."""
        position = self.head + len(self._pending)
        give_up = anyio.current_time() + self._turns.timeout
        while self.head < position and not self._closed_by:
            self._tried = self._tried or self._turns.loop.flag()
            self._publisher.hurry()
            await self._tried.wait()
            if self._failure:
                raise self._failure
            if self.head < position and anyio.current_time() > give_up:
                raise StoreError("A turn's events could not be stored: its row is locked.")
        self.check_open()

    async def flush_with(self, append: JournalAppend) -> bool:
        """As `flush`, and say whether `append` was stored too, which saves it a commit."""
        self._append = append
        self._has_appended = False
        try:
            await self.flush()
        finally:
            self._append = None
        return self._has_appended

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

    def offer(self) -> Events | None:
        """The row of the next batch to store, if there is one.

        It stays the same until it is confirmed, since a commit that seems to fail may have worked.
        """
        if not self.has_pending:
            return None
        if self._offered is None:
            events = self._pending.copy()
            end = self.head + len(events)
            self._offered = Batch(self.key, end, False, events, tuple(self._stamps), self._author)
        try:
            return _batches.encode(self._offered, self.head)
        except Exception as error:
            self.close(f"A turn's events could not be written as JSON: {error}")
            return None

    def take_append(self) -> JournalAppend | None:
        """The append that waits for a flush, if the offer has every event that it must follow."""
        append = self._append
        if not (append and self._offered and len(self._offered.events) == len(self._pending)):
            return None
        self._append = None
        return append

    def confirm_offer(self, *, with_append: bool) -> None:
        """The batch that was offered is stored."""
        self._has_appended |= with_append
        batch = self._offered
        assert batch
        self._offered = None
        del self._pending[: len(batch.events)]
        del self._stamps[: len(batch.events)]
        self.confirm(batch)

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
    """Decides when the event logs of one open store are written. The store owns its task.

    Each commit takes the events of every log. What comes during one commit shares the next.
    """

    def __init__(self, turns: TurnStore) -> None:
        self._turns = turns
        self._loop = turns.loop
        self._scheduled: set[EventLog] = set()
        self._is_due = self._loop.flag()
        self._due_at = math.inf
        self._timer: Cancellable | None = None
        self._rested_at = -math.inf
        self._has_ended = False

    def schedule(self, log: EventLog) -> None:
        """Store a log's events with the next commit."""
        if not self._scheduled:
            self.commit_within(_HOLD_SECONDS)
        self._scheduled.add(log)
        if self._has_ended:
            self._close_logs()

    def hurry(self) -> None:
        """Begin the next commit as soon as can be."""
        self._due_at = -math.inf
        self._is_due.set()

    def commit_once_rested(self) -> None:
        """Hurry, unless a commit has just begun. Unjoined text would otherwise cause a flood."""
        self._commit_by(self._rested_at)

    def commit_within(self, seconds: float) -> None:
        self._commit_by(self._loop.now() + seconds)

    def _commit_by(self, time: float) -> None:
        if time >= self._due_at:
            return
        self._cancel_timer()
        self._due_at = time
        delay = time - self._loop.now()
        if delay > 0:
            self._timer = self._loop.call_later(delay, self.hurry)
        else:
            self.hurry()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def serve(self) -> None:
        due: set[EventLog] = set()
        try:
            while True:
                await self._is_due.wait()
                await checkpoint()  # an append often follows an urgent event, and can go with it
                self._cancel_timer()
                self._is_due = self._loop.flag()
                self._due_at = math.inf
                self._rested_at = self._loop.now() + _TEXT_HOLD_SECONDS
                due = self._scheduled
                self._scheduled = set()
                await self._commit(due)
                due.clear()
        finally:
            self._has_ended = True
            self._cancel_timer()
            self._due_at = -math.inf  # so that no further timer is set
            self._scheduled |= due
            self._close_logs()

    def _close_logs(self) -> None:
        while self._scheduled:
            self._scheduled.pop().close("The store is not open any more.")

    async def _commit(self, due: set[EventLog]) -> None:
        failure = None
        try:
            await self._store(due)
        except StoreError as error:
            failure = error
        for log in due:
            if log.has_pending:
                self.schedule(log)
            log.end_try(failure)
        if failure:
            await anyio.sleep(_FAILED_SECONDS)

    async def _store(self, due: set[EventLog]) -> None:
        logs = []
        rows = []
        appends = {}
        for log in due:
            if row := log.offer():
                logs.append(log)
                rows.append(row)
                if append := log.take_append():
                    appends[log.key] = append
        if not rows:
            return
        accepted, appended = await self._turns.publish(rows, appends)
        prunings = []
        for log, is_accepted in zip(logs, accepted, strict=True):
            if is_accepted:
                log.confirm_offer(with_append=log.key in appended)
                if pruning := log.take_pruning():
                    prunings.append(pruning)
            elif is_accepted is False:
                log.close("A turn's lease was lost.")
        if prunings:
            with suppress(StoreError):  # a later pruning covers these events too
                await self._turns.prune(prunings)
        if not any(accepted):
            await anyio.sleep(_LOCKED_SECONDS)
