"""Tells a process what happens to the turns that it watches or holds, with one query for all."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import anyio

from .. import StoreError
from .._async import spawn_detached
from ..stores._database import News
from ..stores._holder import Holder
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

    def __init__(self) -> None:
        self._channels: dict[int, Channel] = {}
        self._own: dict[int, OwnTurn] = {}
        self._looks = 0
        self._idle_from = 0  # counted in looks
        self._is_polling = False
        self._interest_changed = False

    @contextmanager
    def channel(self, holder: Holder, key: int, head: int) -> Iterator[Channel]:
        """Follow the events of a conversation, which is known to have reached `head`."""
        if key not in self._channels:
            self._channels[key] = Channel()
        channel = self._channels[key]
        channel.move_to(max(head, self._own[key].head) if key in self._own else head)
        channel.watchers += 1
        self._poll_soon(holder)
        try:
            yield channel
        finally:
            channel.watchers -= 1
            if not channel.watchers:
                del self._channels[key]

    @contextmanager
    def holding(self, holder: Holder, key: int, turn: OwnTurn) -> Iterator[None]:
        """Within the block, the turn's events come by `announce`, and its commands are reported."""
        self._own[key] = turn
        if key in self._channels:
            self._channels[key].move_to(turn.head)
        self._poll_soon(holder)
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

    def _poll_soon(self, holder: Holder) -> None:
        self._interest_changed = True
        if not self._is_polling:
            self._is_polling = True
            context = contextvars.Context()
            spawn_detached(lambda: self._poll(holder), name="fanloop feed", context=context)

    async def _poll(self, holder: Holder) -> None:
        stamp: object = None
        try:
            while not holder.is_closed:
                is_idle = self._looks >= self._idle_from
                await anyio.sleep(_POLL_SECONDS * (_IDLE_FACTOR if is_idle else 1))
                if not (self._channels or self._own):
                    return
                try:
                    stamp = await self._look(holder, stamp)
                except StoreError:
                    stamp = None  # watchers sit an outage out
            for channel in self._channels.values():
                channel.close(StoreError("The store was closed while a turn was being watched."))
        finally:
            self._is_polling = False

    async def _look(self, holder: Holder, last_stamp: object) -> object:
        """Hand out what is new, unless the stamp shows that nothing can be. Returns the stamp."""
        self._looks += 1
        skipped = self._own if self._looks % _LOOKS_PER_CHECK else {}
        if self._interest_changed or (self._own and not skipped):
            self._interest_changed = False
            last_stamp = None

        def read() -> tuple[object, News | None, list[Batch]]:
            stamp = holder.turns.stamp()
            if stamp == last_stamp:
                return stamp, None, []
            channels = self._channels.copy()  # this is another thread
            heads = {key: each.head for key, each in channels.items() if key not in skipped}
            news = holder.turns.news(heads)
            return stamp, news, _batches.decode(news.lines)

        stamp, news, batches = await holder.read("look for new events", read)
        if news:
            self._hand_out(news, batches)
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


_feeds: WeakKeyDictionary[Holder, Feed] = WeakKeyDictionary()


def feed_of(holder: Holder) -> Feed:
    """The one feed of an open store."""
    if holder not in _feeds:
        _feeds[holder] = Feed()
    return _feeds[holder]
