"""One watcher: where it is among a turn's events, and how it catches up.

A watcher holds no buffer and no lease, so a slow one costs its turn nothing. Wherever the stored
events do not continue what it has seen, a snapshot bridges the gap. Events that it has had ahead of
the store, and that die with their worker, are withdrawn instead.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeAlias

from ..events import Event
from ..stores import Store
from ..stores._turn_store import StoredTurn
from . import _batches
from ._batches import Batch
from ._channel import Channel
from ._cursors import Cursor, Unstored, format_cursor, parse_cursor
from ._poller import Poller
from ._reading import read_conversation, require_turn
from ._reconcile import PARTS_OF_A_REPLY, last_recorded, last_replies, withdrawing_events
from ._snapshot import SharedSnapshot, TurnSnapshot, snapshot_of

Watched: TypeAlias = tuple[str, Event | TurnSnapshot]  # with its cursor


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
        cursor = None if after is None else parse_cursor(after)
        place = await watcher.first_place(row, cursor)
        while True:
            if place is None and cursor and cursor.key == row.key:
                place, withdrawals = await watcher.rejoin_the_store(cursor)
                if withdrawals:
                    yield withdrawals
            if place is None:
                row, place, snapshot = await watcher.take_snapshot()
                yield [(format_cursor(*place), snapshot)]
                del snapshot  # it can be large, and a watcher can live long
            cursor = place
            if cursor.position == row.head and not row.is_active:
                return
            earliest_stop = _earliest_stop(row, cursor.position)
            while batch := await watcher.next_batch(cursor):
                cursor, unseen = watcher.go_through(batch, cursor)
                yield unseen
                if batch.stops and cursor.position >= earliest_stop:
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

    async def first_place(self, row: StoredTurn, cursor: Cursor | None) -> Cursor | None:
        if cursor is None:
            # A conversation can also be changed through `store.open`, which leaves no events.
            events_tell_all = row.length == row.entries and row.first < row.head
            return Cursor(row.key, row.first) if row.is_active or events_tell_all else None
        key, position, author, _, stops, _ = cursor
        channel = self._channel
        if key != row.key:
            return None
        if position < row.head:
            return cursor  # `next_batch` checks its author, if that of the next event is another
        if position > row.head:
            is_local = position > channel.head and channel.is_local(position, author)
            return cursor if is_local else None
        if author and await channel.is_replaced(position, author, if_pruned=not stops):
            return None
        return cursor

    async def rejoin_the_store(self, cursor: Cursor) -> tuple[Cursor | None, list[Watched]]:
        """Wait until the store has the events that were had ahead of it, or others in their place.

        Returns the place from which to go on, and the events that withdraw what was lost.
        """
        unstored = cursor.unstored
        if unstored is None:
            return None, []
        place = Cursor(cursor.key, unstored.head, cursor.author if unstored.is_head_own else "")
        while batch := await self.next_batch(place):
            if batch.author != cursor.author:
                events = withdrawing_events(unstored, batch)
                # Only the last has the new place, so a watcher that is cut off misses none.
                places = [cursor] * (len(events) - 1) + [place]
                cursors = (format_cursor(*each) for each in places)
                return place, list(zip(cursors, events, strict=False))
            if batch.end >= cursor.position:
                is_stored = batch.end <= self._channel.head
                return cursor._replace(unstored=None) if is_stored else cursor, []
            place = Cursor(cursor.key, batch.end, batch.author, batch.stamps[-1])
        return None, []

    def go_through(self, batch: Batch, cursor: Cursor) -> tuple[Cursor, list[Watched]]:
        """The place after a batch that `next_batch` has just given, and its unseen events."""
        key, position, _, stamp, _, unstored = cursor
        local = self._channel.local
        head = self._channel.head
        is_head_own = local is None or head > local.start
        unseen: list[Watched] = []
        for index in range(position - batch.start, len(batch.events)):
            event = batch.events[index]
            stamp = batch.stamps[index]
            position += 1
            if position <= head:
                unstored = None
            else:
                # Nobody gets a reply's end before it is stored, so `has_reply` ends with its reply.
                has_reply = event.type in PARTS_OF_A_REPLY or bool(unstored and unstored.has_reply)
                unstored = Unstored(head, is_head_own, event.run_id, event.round, has_reply)
            text = format_cursor(key, position, batch.author, stamp, batch.stops, unstored)
            unseen.append((text, event))
        return Cursor(key, position, batch.author, stamp, batch.stops, unstored), unseen

    async def next_batch(self, cursor: Cursor) -> Batch | None:
        """Wait for the batch that continues from a cursor."""
        channel = self._channel
        _, position, author, _, stops, _ = cursor
        batch = await self._batch_after(position, author)
        if batch is None:
            return None
        # An event that stops a turn is known to have been stored, so it is trusted once pruned.
        has_new_author = author and author != batch.author
        if has_new_author and await channel.is_replaced(position, author, if_pruned=not stops):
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
