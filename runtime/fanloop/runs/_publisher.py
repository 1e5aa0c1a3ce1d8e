"""Gets the events of the turns that a process holds into the store, with one commit for all.

Watchers in this process get an event at once, unless it tells of an entry of the journal, is a
sub-agent's, or follows such an event. A crash may lose what they have got, so its cursor says what
must then be withdrawn. A cursor has room for one reply, which is why sub-agents are left out.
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
_DEFERRED_SECONDS = 1  # for an event that every watcher there can be has got already
_LOCKED_SECONDS = 0.005  # until another try, if every row was locked
_FAILED_SECONDS = 0.05  # until another try, if the commit has failed

_NEED_NO_COMMIT = {
    "run_started",
    "round_started",
    "request_started",
    "text_delta",
    "thinking_delta",
    "tool_input_delta",
    "partial_output",
    "server_tool_started",
    "server_tool_finished",
    "citation",
    "tool_started",
    "tool_progress",
    "round_finished",
}


class EventLog:
    """Owns the events of one held turn until they are stored. A failed commit loses none of them.

    It is the turn's `LocalEvents`, and has their attributes.
    """

    def __init__(self, turns: TurnStore, key: int, head: int, max_events: int) -> None:
        self.key = key
        self.start = head
        self.head = head
        self.shown = head
        self.author = os.urandom(4).hex()
        self._turns = turns
        self._publisher = turns.service(Publisher)
        self._poller = turns.service(Poller)
        self._pending: list[Event] = []
        self._stamps: list[int] = []
        self._offered: Batch | None = None  # the first of the pending events, once they were sent
        self._append: JournalAppend | None = None  # to go with the next batch that is made
        self._has_appended = False
        self._is_in_commit = False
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
        position = self.head + len(self._pending)
        self._pending.append(_batches.storable(event))
        self._stamps.append(stamp)
        is_shown = self.shown == position and event.type in _NEED_NO_COMMIT
        if is_shown:
            self.shown += 1
            self._poller.wake_watchers(self.key)
        if is_shown and self._poller.is_alone:
            self._publisher.defer(self)
        else:
            self._schedule(event)
        match event.type:
            case "text_delta" | "thinking_delta" | "tool_input_delta":
                self._awaits_first_token = False
            case "request_started":
                self._reply_start = position
                self._awaits_first_token = True
            case "request_finished":
                self._reply_start = math.inf

    def _schedule(self, event: Event) -> None:
        """Have a commit begin in time for the watchers that wait for an event to be stored."""
        self._publisher.schedule(self)
        match event.type:
            case "text_delta" | "thinking_delta" | "tool_input_delta" if self._awaits_first_token:
                self._publisher.hurry()
            case "text_delta" | "thinking_delta":
                self._publisher.commit_once_rested()
            case "tool_input_delta" | "partial_output" | "subagent_event":
                self._publisher.commit_within(_TEXT_HOLD_SECONDS)
            case "request_finished" | "tool_started":
                self._publisher.hurry()

    async def flush(self) -> None:
        """Return once the events so far are stored. After a `StoreError` it may be called again."""
        position = self.head + len(self._pending)
        give_up = anyio.current_time() + self._turns.timeout
        while self.head < position and not self._closed_by:
            # The store may be back since a commit in progress began, so its failure says nothing.
            is_new_try = not self._is_in_commit
            tried = self._tried = self._tried or self._turns.loop.flag()
            self.store_soon()
            await tried.wait()
            if self._failure and (is_new_try or anyio.current_time() > give_up):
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
        return Batch(self.key, end, True, events, (stamp,) * len(events), self.author)

    def gap(self) -> Batch:
        """A batch that skips a position, which has every watcher take a snapshot."""
        return Batch(self.key, self.head + 1, False, [], (), self.author)

    def no_row(self) -> Events:
        """What a change of the row carries when it adds no events."""
        return Events(self.key, self.head, self.head, b"")

    def confirm(self, batch: Batch) -> None:
        """The batch that follows the head is stored, so watchers may have it."""
        self.head = batch.end
        self.shown = max(self.shown, self.head)
        for event in self._pending[self.shown - self.head :]:
            if event.type not in _NEED_NO_COMMIT:
                break
            self.shown += 1
        self._poller.announce(batch)

    def check_open(self) -> None:
        """Raise `StoreError` if no more events can ever be stored."""
        if self._closed_by:
            raise self._closed_by

    def close(self, reason: str = "The turn is no longer held.") -> None:
        """Drop the events that are not stored, and take no more."""
        self._closed_by = self._closed_by or StoreError(reason)
        self.end_try(None)

    # For watchers

    def shown_after(self, position: int) -> Batch:
        part = slice(position - self.head, self.shown - self.head)
        stamps = tuple(self._stamps[part])
        return Batch(self.key, self.shown, False, self._pending[part], stamps, self.author)

    def store_soon(self) -> None:
        if self.has_pending:
            self._publisher.schedule(self)
            self._publisher.hurry()

    # For the publisher

    @property
    def has_pending(self) -> bool:
        return bool(self._pending) and not self._closed_by

    @property
    def is_all_shown(self) -> bool:
        return self.shown == self.head + len(self._pending)

    def offer(self) -> Events | None:
        """The row of the next batch to store, if there is one.

        It stays the same until it is confirmed, since a commit that seems to fail may have worked.
        """
        if not self.has_pending:
            return None
        self._is_in_commit = True
        if self._offered is None:
            events = self._pending.copy()
            end = self.head + len(events)
            self._offered = Batch(self.key, end, False, events, tuple(self._stamps), self.author)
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
        self._is_in_commit = False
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

    Each commit takes the events of every scheduled log. What comes during one commit shares the
    next. The deferred logs are scheduled together, once the first of them has waited long enough.
    """

    def __init__(self, turns: TurnStore) -> None:
        self._turns = turns
        self._loop = turns.loop
        self._scheduled: set[EventLog] = set()
        self._deferred: set[EventLog] = set()
        self._deferral: Cancellable | None = None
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

    def defer(self, log: EventLog) -> None:
        """Store a log's events after a while, unless it is scheduled before that."""
        if self._has_ended:
            self.schedule(log)
            return
        self._deferred.add(log)
        if self._deferral is None:
            self._deferral = self._loop.call_later(_DEFERRED_SECONDS, self._end_deferral)

    def _end_deferral(self) -> None:
        self._deferral = None
        while self._deferred:
            self._deferred.pop().store_soon()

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
                self._deferred -= due
                await self._commit(due)
                due.clear()
        finally:
            self._has_ended = True
            self._cancel_timer()
            self._due_at = -math.inf  # so that no further timer is set
            if self._deferral:
                self._deferral.cancel()
            self._scheduled |= due | self._deferred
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
            if log.has_pending and not (log.is_all_shown and log in self._deferred):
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
