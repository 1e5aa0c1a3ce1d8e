"""Paces the runs that share a client and a model, so that a busy server sees no retry storm."""

import math
from collections.abc import Callable

import anyio

from .failures import Transient


class Gate:
    """Open until the server pushes back. Then every run waits out one cool-down, and they go in turn, no more at once
    than the server was seen to accept. After a calm spell that number doubles every second.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._active = 0
        self._accepted = math.inf
        self._closed_until = self._calm_from = -math.inf
        self._strikes = 0  # rejections since the server last took a request
        self._outages = 0  # cool-downs since then
        self._queue = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()

    def _is_open(self) -> bool:
        now = self._now()
        doublings = min(max(now - self._calm_from, 0), 60)
        return now >= self._closed_until and self._active + 1 <= self._accepted * 2**doublings

    async def enter(self, patience: int) -> None:
        """Wait for a turn. Gives up after `patience` cool-downs in which the server took nobody's request."""
        if self._queue.locked() or not self._is_open():
            outages = self._outages
            async with self._queue:
                while not self._is_open():
                    if self._outages - outages >= patience and not self._active:
                        raise GaveUp("the server is busy", "it has turned away every run of this client", busy=True)
                    self._changed = anyio.Event()
                    cooling = self._closed_until - self._now()
                    with anyio.move_on_after(cooling if cooling > 0 else 0.25):
                        await self._changed.wait()
        self._active += 1

    def admitted(self) -> None:
        self._strikes = self._outages = 0

    def leave(self) -> None:
        self._active -= 1
        if self._queue.locked():
            self._changed.set()
        elif not self._active and not self._strikes:
            self._accepted = math.inf

    def push_back(self, delay: float, told: bool) -> None:
        """Record a rejection, after its `leave`. `told` says that the server named the delay."""
        self._strikes += 1
        # One stray rejection among served requests is no reason to slow everybody down.
        if told or self._strikes > 1:
            now = self._now()
            self._outages += now >= self._closed_until
            self._closed_until = max(self._closed_until, now + delay)
        if self._strikes > 1:
            self._accepted = max(self._active, 1)
            self._calm_from = self._closed_until + min(4 * delay, 5)


class GaveUp(Transient):
    """The other runs' attempts have shown what this one's would."""
