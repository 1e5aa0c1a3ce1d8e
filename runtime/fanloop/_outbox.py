"""Events on their way from a run's tasks to its one consumer."""

from collections import deque
from collections.abc import Awaitable, Callable

import anyio

from ._errors import LimitReached
from ._event_loop import EventLoop, Flag
from .events import Event


class Outbox:
    """Owns the events that the consumer has yet to read.

    `put` never blocks, so that no tool waits on the consumer. The run bounds the buffer by awaiting
    `room`. With a `size` of 0, that returns only when the consumer has dealt with every event and
    asked for the next.

    Attributes:
        wants: Whether the consumer has a use for deltas like a given one. It may get them anyway.
    """

    def __init__(self, loop: EventLoop, size: int, patience: float) -> None:
        self.events: deque[Event] = deque()
        self.is_closed = False
        self.wants: Callable[[Event], bool] | None = None
        self._loop = loop
        self._size = size
        self._patience = patience
        self._in_hand = False  # the consumer is dealing with an event
        self._taken = 0
        self._arrival: Flag | None = None
        self._space: Flag | None = None

    @property
    def is_full(self) -> bool:
        return len(self.events) + self._in_hand > self._size

    def put(self, event: Event) -> None:
        self.events.append(event)
        if self._arrival:
            self._wake_consumer()

    def close(self) -> None:
        self.is_closed = True
        self._wake_consumer()

    def take(self) -> Event | None:
        """The next event, if there is one now. The consumer has dealt with the last."""
        if self._space and len(self.events) <= self._size // 2:
            self._space.set()
            self._space = None
        if not self.events:
            self._in_hand = False
            return None
        self._in_hand = True
        self._taken += 1
        return self.events.popleft()

    def arrival(self) -> Awaitable[object]:
        """Wait for the next `put`, or for `close`."""
        self._arrival = self._arrival or self._loop.flag()
        return self._arrival.wait()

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
