"""Tells a process what happens to the turns that it watches or holds, with one query for all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from .. import StoreError
from ..stores._turn_store import WATCHERS, News, Presence, TurnStore
from . import _batches
from ._batches import Batch
from ._channel import Channel, LocalEvents

_POLL_SECONDS = 0.025
_IDLE_FACTOR = 3  # polls are this much rarer while no events come
_LOOKS_UNTIL_IDLE = 25
_LOOKS_PER_CHECK = 25  # of local turns, whose lease another process may have taken
_PRESENCE_SECONDS = 15  # after which a store that has fallen silent is taken for closed


class LocalTurn:
    """A turn that this process holds, and whose events therefore need no query.

    Attributes:
        head: The position of its last stored event.
        events: Has those that are not stored yet.
        on_posted: Is told the number of the turn's last command, perhaps more than once.
    """

    def __init__(self, events: LocalEvents, on_posted: Callable[[int], None]) -> None:
        self.head = events.head
        self.events = events
        self.on_posted = on_posted
        self._released: anyio.Event | None = None

    def set_releasing(self, is_releasing: bool) -> None:
        if is_releasing:
            self._released = self._released or anyio.Event()
        elif self._released:
            self._released.set()
            self._released = None

    async def wait_if_releasing(self) -> None:
        if self._released:
            await self._released.wait()


class Poller:
    """Owns the channels of one open store, and polls while they or local turns need news.

    The store owns its task, which also tells the database's other stores that this one is there.

    Attributes:
        is_alone: The last poll found no other store that could watch this one's turns.
    """

    def __init__(self, turns: TurnStore) -> None:
        self.is_alone = False
        self._turns = turns
        self._channels: dict[int, Channel] = {}
        self._local: dict[int, LocalTurn] = {}
        self._looks = 0
        self._idle_from = 0  # counted in looks
        self._stamp: object = None  # of the last look; `None` has the next one query in any case
        self._has_interest = anyio.Event()

    @contextmanager
    def channel(self, key: int, head: int) -> Iterator[Channel]:
        """Follow the events of a conversation, which is known to have reached `head`."""
        if key not in self._channels:
            self._channels[key] = Channel(self._turns, key)
        channel = self._channels[key]
        channel.move_to(head)
        if turn := self._local.get(key):
            channel.move_to(turn.head)
            channel.local = turn.events
        channel.watchers += 1
        self._look_afresh()
        try:
            yield channel
        finally:
            channel.watchers -= 1
            if not channel.watchers:
                del self._channels[key]

    @contextmanager
    def holding(self, key: int, turn: LocalTurn) -> Iterator[None]:
        """Within the block, the turn's events come by `announce`, and its commands are reported."""
        self._local[key] = turn
        if key in self._channels:
            self._channels[key].set_head(turn.head)
            self._channels[key].local = turn.events
        self._look_afresh()
        try:
            yield
        finally:
            del self._local[key]
            if key in self._channels:
                self._channels[key].local = None
                self._channels[key].wake()
            self._look_afresh()
            turn.set_releasing(False)

    def announce(self, batch: Batch) -> None:
        """This process has stored a batch."""
        if batch.key in self._local:
            self._local[batch.key].head = batch.end
        if batch.key in self._channels:
            self._channels[batch.key].add(batch)
        self.wake_watchers(batch.key)

    def wake_watchers(self, key: int) -> None:
        """What watchers may have of a local turn has changed."""
        if channel := self._channels.get(key):
            channel.wake()

    def report_posted(self, key: int, number: int) -> None:
        """Tell a turn of its last command, if this process holds it."""
        if key in self._local:
            self._local[key].on_posted(number)

    async def wait_if_releasing(self, key: int) -> None:
        """Wait until a turn that has just stopped here is free, so that it can be opened again."""
        if key in self._local:
            await self._local[key].wait_if_releasing()

    async def serve(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._stay_present)
                await self._poll()
        finally:
            self._turns.attend(Presence(WATCHERS, 0, 0))
            for channel in self._channels.values():
                channel.close(StoreError("The store was closed while a turn was being watched."))

    async def _stay_present(self) -> None:
        while True:
            self._turns.attend(Presence(WATCHERS, 0, _PRESENCE_SECONDS))
            await anyio.sleep(_PRESENCE_SECONDS / 3)

    async def _poll(self) -> None:
        while True:
            if not (self._channels or self._local):
                self.is_alone = False  # without polls, that cannot be known
                self._has_interest = anyio.Event()
                await self._has_interest.wait()
            is_idle = self._looks >= self._idle_from
            await anyio.sleep(_POLL_SECONDS * (_IDLE_FACTOR if is_idle else 1))
            if self._channels or self._local:
                await self._look()

    def _look_afresh(self) -> None:
        self._stamp = None
        self._has_interest.set()

    async def _look(self) -> None:
        """Hand out what is new, unless the stamp shows that nothing can be."""
        self._looks += 1
        skipped = self._local if self._looks % _LOOKS_PER_CHECK else {}
        since = None if self._local and not skipped else self._stamp
        heads = {key: each.head for key, each in self._channels.items() if key not in skipped}
        self._stamp = looking = object()
        try:
            stamp, news = await self._turns.news(heads, since)
        except StoreError:
            return  # watchers sit an outage out
        if self._stamp is looking:  # no watcher or turn has come or gone meanwhile
            self._stamp = stamp
        if news:
            self._hand_out(news, heads)

    def _hand_out(self, news: News, known_heads: dict[int, int]) -> None:
        if self.is_alone and not news.is_alone:
            for turn in self._local.values():
                turn.events.store_soon()
        self.is_alone = news.is_alone
        for batch in _batches.decode(news.lines):
            self._idle_from = self._looks + _LOOKS_UNTIL_IDLE
            if batch.key in self._channels:
                self._channels[batch.key].add(batch)
        for key, head in news.heads.items():
            channel = self._channels.get(key)
            if channel is None:
                continue
            if head is None:
                channel.close(KeyError("The conversation was deleted."))
            elif head < known_heads[key]:
                channel.go_back_to(head)
                if key in self._local:
                    self._local[key].head = head
            elif head == known_heads[key]:
                channel.note_stop()
            else:
                channel.move_to(head)
        for key, number in news.posted.items():
            self.report_posted(key, number)
