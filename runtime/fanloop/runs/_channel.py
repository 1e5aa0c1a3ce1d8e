"""What one process knows of one conversation's events."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

import anyio

from .._event_loop import Flag
from ..stores._turn_store import TurnStore
from . import _batches
from ._batches import Batch
from ._snapshot import SharedSnapshot

_RECENT_BATCHES = 32  # a watcher that is further behind reads from the store
_END = attrgetter("end")


class LocalEvents(Protocol):
    """The events of a turn that this process holds.

    Attributes:
        start: The position before the first one.
        head: The position of the last one that is stored.
        shown: The position of the last one that watchers in this process may have.
        author: As in `Batch`.
    """

    start: int
    head: int
    shown: int
    author: str

    def shown_after(self, position: int) -> Batch:
        """The events from a position, which is not before `head`, up to `shown`."""

    def store_soon(self) -> None:
        """Another process may be waiting for the events that are not stored."""


class Channel:
    """Owns the one copy of a conversation's events that its watchers in this process share.

    Attributes:
        head: The position of the last event that is known to be stored.
        local: Has the events that follow, while this process holds the turn.
        stops: How often a poll has found the turn stopped with no new event.
        error: Why no more events will come.
        reading: Held for each large read, so that watchers who come together need one between them.
        snapshot: The last that a watcher has taken.
    """

    def __init__(self, turns: TurnStore, key: int) -> None:
        self.key = key
        self.head = 0
        self.local: LocalEvents | None = None
        self.stops = 0
        self.error: Exception | None = None
        self.watchers = 0
        self.reading = anyio.Lock()
        self.snapshot: SharedSnapshot | None = None
        self._turns = turns
        self._recent: deque[Batch] = deque(maxlen=_RECENT_BATCHES)
        self._backlog: list[Batch] = []  # from the last read of the store
        self._waiting: set[Flag] = set()

    def add(self, batch: Batch) -> None:
        """Take a batch that is stored, unless it is known already."""
        local = self.local
        if local and batch.author != local.author and batch.end > local.head:
            self.local = None  # its lease is lost, though its holder may not know yet
            self.wake()
        if batch.end > self.head:
            self._recent.append(batch)
            self.move_to(batch.end)

    def move_to(self, head: int) -> None:
        """Events up to `head` are stored, whether or not they are in memory."""
        if head > self.head:
            self.head = head
            self.wake()

    def set_head(self, head: int) -> None:
        """The stored events end exactly at `head`, as the holder of the lease can know."""
        if head < self.head:
            self.go_back_to(head)
        self.move_to(head)

    def go_back_to(self, head: int) -> None:
        """The database has lost commits, as in a failover, so nothing in memory can be trusted."""
        self.head = head
        self.snapshot = None
        self._recent.clear()
        self._backlog = []
        self.wake()

    def note_stop(self) -> None:
        """The turn has stopped, so no watcher may go on waiting, or begin to without a look."""
        self.stops += 1
        self.wake()

    def close(self, error: Exception) -> None:
        self.error = error
        self.wake()

    def wake(self) -> None:
        """Have the watchers that wait look at the turn again."""
        while self._waiting:
            self._waiting.pop().set()

    async def wait(self) -> None:
        woken = self._turns.loop.flag()
        self._waiting.add(woken)
        try:
            await woken.wait()
        finally:
            self._waiting.discard(woken)

    def is_local(self, position: int, author: str) -> bool:
        """Whether the events of `local` are those that follow the one of `author` at `position`."""
        local = self.local
        if local is None or self.head < local.head:
            return False
        if author == local.author:
            return local.head <= position <= local.shown
        return position == local.head == self.head

    def unstored_after(self, position: int) -> Batch | None:
        """What a watcher may have of the events that follow a position which `is_local`."""
        assert self.local
        if position == self.local.shown:
            return None
        if self.watchers == 1:  # the only watcher has caught up
            self._backlog.clear()
            self._recent.clear()
            self.snapshot = None
        return self.local.shown_after(position)

    async def batch_after(self, position: int) -> Batch | None:
        """The batch with the event that follows `position`, or `None` if that is not stored."""
        if batch := _find(self._recent, position):
            if self.watchers == 1:  # the only watcher has caught up
                self._backlog.clear()
                self.snapshot = None
                while self._recent[0] is not batch:
                    self._recent.popleft()
            return batch
        if batch := _find(self._backlog, position):
            return batch
        async with self.reading:
            if not _find(self._backlog, position):
                self._backlog = _batches.decode(await self._turns.events(self.key, position))
            return _find(self._backlog, position)

    async def is_replaced(self, position: int, author: str, *, if_pruned: bool) -> bool:
        """Whether the store has another author's event at `position`, so that ours was lost."""
        async with self.reading:
            lines = await self._turns.events(self.key, position - 1, limit=1)
        # A batch without events marks a gap, and takes up the position at which it ends.
        covering = [
            batch
            for batch in _batches.decode(lines)
            if batch.start < position or batch.end == position
        ]
        if not covering:
            return if_pruned
        if covering[0].author == author:
            return False
        self.go_back_to(self.head)
        return True


def _find(batches: Sequence[Batch], position: int) -> Batch | None:
    index = bisect_right(batches, position, key=_END)
    if index < len(batches) and batches[index].start <= position:
        return batches[index]
    return None
