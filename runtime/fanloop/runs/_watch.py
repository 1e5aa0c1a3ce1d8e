"""One watcher: where it is among a turn's events, and how it catches up.

A watcher holds no buffer and no lease, so a slow one costs its turn nothing. Wherever the stored
events do not continue what it has seen, a snapshot bridges the gap.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeAlias

import anyio

from ..events import Event
from ..stores import Store
from ..stores._turn_store import StoredTurn
from . import _batches
from ._batches import Batch
from ._channel import Channel
from ._cursors import Cursor, format_cursor, parse_cursor
from ._poller import Poller
from ._reading import read_conversation, require_turn
from ._reconcile import last_recorded, last_replies
from ._snapshot import SharedSnapshot, TurnSnapshot, snapshot_of

Watched: TypeAlias = tuple[str, Event | TurnSnapshot]  # with its cursor

_CATCH_UP_SECONDS = 0.5  # for the store to reach a cursor that the turn's own process has given


async def watch(store: Store, id: str, after: str | None) -> AsyncGenerator[Watched]:
    """What `Runs.watch` does."""
    async with aclosing(watch_batches(store, id, after)) as batches:
        async for batch in batches:
            while batch:  # a snapshot can be large, so nothing here keeps what was yielded
                yield batch.pop(0)


async def watch_batches(store: Store, id: str, after: str | None) -> AsyncGenerator[list[Watched]]:
    """What `watch` yields, in new lists of the events that are ready together. None is empty."""
    row = await require_turn(store.turns, id)
    with store.turns.service(Poller).channel(row.key, row.head) as channel:
        watcher = _Watcher(store, id, channel)
        place = await watcher.first_place(row, after)
        while True:
            if place is None:
                row, place, snapshot = await watcher.take_snapshot()
                yield [(format_cursor(*place), snapshot)]
                del snapshot  # it can be large, and a watcher can live long
            key, position, author, _, stops = place
            if position == row.head and not row.is_active:
                return
            earliest_stop = _earliest_stop(row, position)
            while batch := await watcher.next_batch(position, author, was_stored=stops):
                author = batch.author
                stops = batch.stops
                seen = position - batch.start
                unseen = zip(batch.stamps[seen:], batch.events[seen:], strict=True)
                yield [
                    (format_cursor(key, number, author, stamp, stops), event)
                    for number, (stamp, event) in enumerate(unseen, position + 1)
                ]
                position = batch.end
                if batch.stops and position >= earliest_stop:
                    return
            place = None


def _earliest_stop(row: StoredTurn, position: int) -> int:
    """A watcher goes past the pauses that were over when it came, but not into a later turn."""
    if position < row.first:
        return position
    return row.head + 1 if row.is_active else row.head


class _Watcher:
    """The reads of one watcher. Those that return `None` call for a snapshot."""

    def __init__(self, store: Store, id: str, channel: Channel) -> None:
        self._store = store
        self._turns = store.turns
        self._poller = store.turns.service(Poller)
        self._id = id
        self._channel = channel
        self._stops = channel.stops
        self._reconnections = store.turns.reconnections

    async def first_place(self, row: StoredTurn, after: str | None) -> Cursor | None:
        if after is None:
            # A conversation can also be changed through `store.open`, which leaves no events.
            events_tell_all = row.length == row.entries and row.first < row.head
            return Cursor(row.key, row.first) if row.is_active or events_tell_all else None
        cursor = parse_cursor(after)
        key, position, author, _, stops = cursor
        channel = self._channel
        if key != row.key:
            return None
        if position < row.head:
            return cursor  # `next_batch` checks its author, if that of the next event is another
        if position > row.head:
            if not (row.is_active and author):
                return None
            if position > channel.head and channel.is_local(position, author):
                return cursor
            if not await self._is_reached(position):
                return None
        if author and await channel.is_replaced(position, author, if_pruned=not stops):
            return None
        return cursor

    async def _is_reached(self, position: int) -> bool:
        """Whether the store soon has an event at `position`, as a live holder elsewhere sees to."""
        channel = self._channel
        with anyio.move_on_after(_CATCH_UP_SECONDS):
            while channel.head < position and not (channel.local or channel.error):
                await channel.wait()
        return channel.head >= position

    async def next_batch(self, position: int, author: str, *, was_stored: bool) -> Batch | None:
        """Wait for the batch that continues from the event of `author` at `position`.

        Args:
            was_stored: That event is known to have been stored, so it is trusted once it is pruned.
        """
        channel = self._channel
        batch = await self._batch_after(position, author)
        if batch is None:
            return None
        has_new_author = author and author != batch.author
        if has_new_author and await channel.is_replaced(position, author, if_pruned=not was_stored):
            return None
        if batch.stops:
            await self._poller.wait_if_releasing(channel.key)
            if await self._is_lost(batch):
                return None
        return batch

    async def _batch_after(self, position: int, author: str) -> Batch | None:
        channel = self._channel
        while channel.head <= position:
            if channel.error:
                raise channel.error
            if channel.is_local(position, author):
                if batch := channel.unstored_after(position):
                    return batch
                await channel.wait()
                continue
            if channel.head < position:
                return None
            if channel.stops == self._stops:
                await channel.wait()
            self._stops = channel.stops
            if channel.head == position and not (channel.error or channel.local):
                row = await self._read_row()
                if row.head == position and not row.is_active:
                    return None  # the database has lost the commit that made the turn active
        return await channel.batch_after(position)

    async def _is_lost(self, batch: Batch) -> bool:
        """Whether a failover has lost a batch that was read before it."""
        reconnections = self._turns.reconnections
        if reconnections == self._reconnections:
            return False
        self._reconnections = reconnections
        row = await self._read_row()
        if row.head < batch.end:
            self._channel.go_back_to(row.head)
            return True
        return await self._channel.is_replaced(batch.end, batch.author, if_pruned=False)

    async def take_snapshot(self) -> tuple[StoredTurn, Cursor, TurnSnapshot]:
        """The row, a snapshot, and the place from which events add to that snapshot."""
        async with self._channel.reading:
            row = await self._read_row()
            while True:
                before = row
                shared = await self._snapshot_at(row)
                row = await self._read_row()
                if row.first == before.first and (row.is_active or row == before):
                    break
            place = Cursor(row.key, row.head)
            if row.is_active:
                stored = _batches.decode(await self._turns.events(row.key, row.first))
                batches = _batches.leading_up_to(row.head, stored)
                place = last_recorded(batches, shared.last_reply) or place
        return row, place, shared.snapshot

    async def _snapshot_at(self, row: StoredTurn) -> SharedSnapshot:
        version = (row.entries, row.posted)
        shared = self._channel.snapshot
        if shared is None or shared.version != version:
            conversation = await read_conversation(self._store, self._id, row)
            last_reply = last_replies(conversation.turn.journal.entries).get((), -1)
            snapshot = snapshot_of(conversation, conversation.transcript())
            shared = SharedSnapshot(snapshot, version, last_reply)
            self._channel.snapshot = shared
        return shared

    async def _read_row(self) -> StoredTurn:
        row = await require_turn(self._turns, self._id)
        if row.key != self._channel.key:
            raise KeyError("The conversation was deleted.")
        self._channel.move_to(row.head)
        return row
