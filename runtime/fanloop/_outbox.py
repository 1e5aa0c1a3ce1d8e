"""Events on their way from a run's tasks to its one consumer."""

from collections import deque

import anyio

from ._backend import Backend, Flag
from ._errors import LimitReached
from .events import Event


class Outbox:
    """`put` never blocks, so that no tool waits on the consumer. The loop bounds the buffer by awaiting `room`.

    With a `size` of 0, `room` returns only when the consumer has dealt with every event and asked for the next.
    """

    def __init__(self, backend: Backend, size: int, patience: float) -> None:
        self.events: deque[Event] = deque()
        self._backend, self._size, self._patience = backend, size, patience
        self._closed = self._in_hand = False
        self._taken = 0
        self._arrival: Flag | None = None
        self._space: Flag | None = None

    @property
    def crowded(self) -> bool:
        return len(self.events) + self._in_hand > self._size

    def put(self, event: Event | None) -> None:
        """Add an event, or close with `None`."""
        if event is None:
            self._closed = True
        else:
            self.events.append(event)
        if self._arrival:
            self._arrival.set()
            self._arrival = None

    async def get(self) -> Event | None:
        self._in_hand = False
        if self._space and len(self.events) <= self._size // 2:
            self._space.set()
            self._space = None
        while not self.events:
            if self._closed:
                return None
            self._arrival = self._arrival or self._backend.flag()
            await self._arrival.wait()
        self._in_hand = True
        self._taken += 1
        return self.events.popleft()

    async def room(self) -> None:
        while self.crowded:
            taken = self._taken
            space = self._space = self._space or self._backend.flag()
            with anyio.move_on_after(self._patience):
                await space.wait()
            if not space.is_set() and taken == self._taken:
                raise LimitReached(
                    f"Nobody read the run's events for {self._patience:g} s.", "consumer_timeout"
                )
