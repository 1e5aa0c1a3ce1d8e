"""Tells a process what happens to the turns that it watches or holds, with one query for all."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio

from .. import StoreError
from ..stores._turn_store import News, TurnStore
from . import _batches
from ._batches import Batch

_POLL_SECONDS = 0.025
_IDLE_FACTOR = 3  # polls are this much rarer while no events come
_LOOKS_UNTIL_IDLE = 25
_LOOKS_PER_CHECK = 25  # of our own turns, whose lease another process may have taken
_RECENT_BATCHES = 32  # a watcher that is further behind reads from the store


class Channel:
    """What a process knows of one conversation's events. Its watchers share it.

    Attributes:
        head: The position of the last event that is known to be stored.
        recent: The last batches, without a gap between them.
        error: Why no more will come.
    """

    def __init__(self) -> None:
        self.head = 0
        self.recent: deque[Batch] = deque(maxlen=_RECENT_BATCHES)
        self.error: Exception | None = None
        self.watchers = 0
        self._changed: anyio.Event | None = None

    def add(self, batch: Batch) -> None:
        """Take a batch that is stored, unless it is old news."""
        if batch.end > self.head:
            if self.recent and self.recent[-1].end != batch.start:
                self.recent.clear()
            self.recent.append(batch)
            self.move_to(batch.end)

    def move_to(self, head: int) -> None:
        """Events up to `head` are stored, whether or not they are in memory."""
        if head > self.head:
            self.head = head
            self._wake()

    def close(self, error: Exception) -> None:
        self.error = error
        self._wake()

    def batches_after(self, position: int) -> list[Batch]:
        """The batches that follow `position` directly, if they are in memory."""
        batches = []
        for batch in reversed(self.recent):
            if batch.end <= position:
                break
            batches.append(batch)
        return batches[::-1] if batches and batches[-1].start <= position else []

    async def changed(self) -> None:
        """Wait until the head moves or the channel is closed."""
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None


@dataclass
class OwnTurn:
    """A turn that this process holds, and whose events therefore need no query.

    Attributes:
        on_posted: Is told the number of the turn's last command, perhaps more than once.
        released: Exists while the turn's lease is being given up, and is then set.
    """

    head: int
    on_posted: Callable[[int], None]
    released: anyio.Event | None = None


class Feed:
    """Owns the channels of one open store, and a task that polls while anybody is interested."""

    def __init__(self, turns: TurnStore) -> None:
        self._turns = turns
        self._channels: dict[int, Channel] = {}
        self._own: dict[int, OwnTurn] = {}
        self._looks = 0
        self._idle_from = 0  # counted in looks
        self._has_interest = anyio.Event()
        self._interest_changed = False

    @contextmanager
    def channel(self, key: int, head: int) -> Iterator[Channel]:
        """Follow the events of a conversation, which is known to have reached `head`."""
        if key not in self._channels:
            self._channels[key] = Channel()
        channel = self._channels[key]
        channel.move_to(max(head, self._own[key].head) if key in self._own else head)
        channel.watchers += 1
        self._poll_soon()
        try:
            yield channel
        finally:
            channel.watchers -= 1
            if not channel.watchers:
                del self._channels[key]

    @contextmanager
    def holding(self, key: int, turn: OwnTurn) -> Iterator[None]:
        """Within the block, the turn's events come by `announce`, and its commands are reported."""
        self._own[key] = turn
        if key in self._channels:
            self._channels[key].move_to(turn.head)
        self._poll_soon()
        try:
            yield
        finally:
            del self._own[key]
            self._interest_changed = True
            if turn.released:
                turn.released.set()

    def announce(self, batch: Batch) -> None:
        """This process has stored a batch."""
        if batch.key in self._own:
            self._own[batch.key].head = batch.end
        if batch.key in self._channels:
            self._channels[batch.key].add(batch)

    def report_posted(self, key: int, number: int) -> None:
        """Tell a turn of its last command, if this process holds it."""
        if key in self._own:
            self._own[key].on_posted(number)

    async def released(self, key: int) -> None:
        """Whoever has read that a turn has stopped must then find its conversation free."""
        turn = self._own.get(key)
        if turn and turn.released:
            await turn.released.wait()

    async def serve(self) -> None:
        stamp: object = None
        try:
            while True:
                if not (self._channels or self._own):
                    self._has_interest = anyio.Event()
                    await self._has_interest.wait()
                is_idle = self._looks >= self._idle_from
                await anyio.sleep(_POLL_SECONDS * (_IDLE_FACTOR if is_idle else 1))
                try:
                    stamp = await self._look(stamp)
                except StoreError:
                    stamp = None  # watchers sit an outage out
        finally:
            for channel in self._channels.values():
                channel.close(StoreError("The store was closed while a turn was being watched."))

    def _poll_soon(self) -> None:
        self._interest_changed = True
        self._has_interest.set()

    async def _look(self, last_stamp: object) -> object:
        """Hand out what is new, unless the stamp shows that nothing can be. Returns the stamp."""
        if not (self._channels or self._own):
            return None
        self._looks += 1
        skipped = self._own if self._looks % _LOOKS_PER_CHECK else {}
        if self._interest_changed or (self._own and not skipped):
            self._interest_changed = False
            last_stamp = None
        heads = {key: each.head for key, each in self._channels.items() if key not in skipped}
        stamp, news = await self._turns.news(heads, last_stamp)
        if news:
            self._hand_out(news, _batches.decode(news.lines))
        return stamp

    def _hand_out(self, news: News, batches: list[Batch]) -> None:
        if batches:
            self._idle_from = self._looks + _LOOKS_UNTIL_IDLE
        for batch in batches:
            if batch.key in self._channels:
                self._channels[batch.key].add(batch)
        for key, head in news.heads.items():
            channel = self._channels.get(key)
            if channel and head is None:
                channel.close(KeyError("The conversation was deleted."))
            elif channel and head:
                channel.move_to(head)
        for key, number in news.posted.items():
            self.report_posted(key, number)
