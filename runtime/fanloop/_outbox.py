"""Events on their way from a run's tasks to its one consumer."""

from collections import deque

import anyio

from ._errors import LimitReached
from ._event_loop import EventLoop, Flag
from .events import Event


class Outbox:
    """Owns the events that the consumer has yet to read.

    `put` never blocks, so that no tool waits on the consumer. The run bounds the buffer by awaiting
    `room`. With a `size` of 0, that returns only when the consumer has dealt with every event and
    asked for the next.
    """

    def __init__(self, loop: EventLoop, size: int, patience: float) -> None:
        self.events: deque[Event] = deque()
        self._loop = loop
        self._size = size
        self._patience = patience
        self._is_closed = False
        self._in_hand = False  # the consumer is dealing with an event
        self._taken = 0
        self._arrival: Flag | None = None
        self._space: Flag | None = None

    @property
    def is_full(self) -> bool:
        return len(self.events) + self._in_hand > self._size

    def put(self, event: Event) -> None:
        self.events.append(event)
        self._wake_consumer()

    def close(self) -> None:
        self._is_closed = True
        self._wake_consumer()

    async def get(self) -> Event | None:
        """The next event, or `None` after the last."""
        self._in_hand = False
        if self._space and len(self.events) <= self._size // 2:
            self._space.set()
            self._space = None
        while not self.events:
            if self._is_closed:
                return None
            self._arrival = self._arrival or self._loop.flag()
            await self._arrival.wait()
        self._in_hand = True
        self._taken += 1
        return self.events.popleft()

    async def room(self) -> None:
        """Wait until the buffer is not full. Raises `LimitReached` if nobody reads it."""
        while self.is_full:
            taken = self._taken
            space = self._space or self._loop.flag()
            self._space = space
            with anyio.move_on_after(self._patience):
                await space.wait()
            if not space.is_set() and taken == self._taken:
                message = f"Nobody read the run's events for {self._patience:g} s."
                raise LimitReached(message, "consumer_timeout")

    def _wake_consumer(self) -> None:
        if self._arrival:
            self._arrival.set()
            self._arrival = None
