"""The one retry policy. Runs that share a client and a model share a gate, so a busy server sees no retry storm."""

import math
import random
from collections.abc import Callable

import anyio

from .._settings import Retry
from .failures import Transient

_BUSY_BEFORE_FALLBACK = 3
_PROBES_PER_ATTEMPT = 10


class Gate:
    """Open until the server pushes back. Then every run waits out one cool-down, and they go in turn, no more at once
    than the server was seen to accept. After a calm spell that number doubles every second.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self._active = 0
        self._pace = 0.0  # how long the last reply took
        self._accepted = math.inf
        self._closed_until = self._calm_from = -math.inf
        self._strikes = 0  # rejections since the last whole reply
        self.cool_downs = self._last_served = (
            0  # how many there have been, and had been at that reply
        )
        self._queue = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()

    def _is_open(self) -> bool:
        now = self.now()
        doublings = min(max(now - self._calm_from, 0), 60)
        return now >= self._closed_until and self._active + 1 <= self._accepted * 2**doublings

    @property
    def outage(self) -> int:
        """The cool-downs since anybody got a reply."""
        return self.cool_downs - self._last_served

    async def enter(self, since: int, patience: int) -> bool:
        """Wait for a turn, and say whether it goes beyond what the server was seen to accept.

        Gives up after `patience` cool-downs, later than the first `since`, in which nobody got a reply.
        """
        if self._queue.locked() or not self._is_open():
            async with self._queue:
                while not self._is_open():
                    if min(self.outage, self.cool_downs - since) >= patience and not self._active:
                        raise Transient(
                            "the server is busy",
                            "it has turned away every run of this client",
                            busy=True,
                        )
                    self._changed = anyio.Event()
                    cooling = self._closed_until - self.now()
                    with anyio.move_on_after(cooling if cooling > 0 else 0.25):
                        await self._changed.wait()
        self._active += 1
        return self._active > self._accepted

    def served(self, took: float) -> None:
        self._strikes, self._last_served, self._pace = 0, self.cool_downs, took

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
            now = self.now()
            # A server that is still answering others is full, not down.
            self.cool_downs += now >= self._closed_until and not self._active
            self._closed_until = max(self._closed_until, now + delay)
        if self._strikes > 1:
            self._accepted = max(self._active, 1)
            self._calm_from = (
                self._closed_until
                + min(4 * delay, 5)
                + (min(self._pace, 60) if self._active else 0)
            )


class Tries:
    """The attempts of one request on one model. Each is an `async with`, which waits for its turn at the gate."""

    def __init__(self, retry: Retry, gate: Gate, has_fallback: bool) -> None:
        self.failures = 0
        self.spent = False
        self._retry, self._gate, self._has_fallback = retry, gate, has_fallback
        self._since = (
            0 if has_fallback else gate.cool_downs
        )  # with a fallback, a known outage is not waited out
        self._busy = self._probes = 0
        self._probing = False

    async def __aenter__(self) -> None:
        self.spent = True  # unless the gate lets us in
        patience = _BUSY_BEFORE_FALLBACK if self._has_fallback else self._retry.attempts
        self._probing = await self._gate.enter(self._since, patience)
        self.spent, self._began = False, self._gate.now()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._gate.served(self._gate.now() - self._began)
        self._gate.leave()

    def failed(self, failure: Transient) -> float:
        """Count a failure, and give the delay before the next attempt, unless the attempts are now `spent`."""
        if self.spent:
            return 0
        retry = self._retry
        self.failures, self._busy = self.failures + 1, self._busy + 1 if failure.busy else 0
        # The gate's experiments with a higher limit are not this run's failures, up to a point.
        self._probes += (
            self._probing
            and failure.busy
            and self._probes < _PROBES_PER_ATTEMPT * (retry.attempts - 1)
        )
        own = self.failures - self._probes
        told = max(0, failure.retry_after or 0)
        backoff = min(
            retry.first_delay * 2.0 ** min(max(own - 1, self._gate.outage), 30), retry.max_delay
        )
        delay = (
            min(told * random.uniform(1, 1.2), retry.max_retry_after)
            if told
            else backoff * random.uniform(0.5, 1)
        )
        if failure.busy:
            self._gate.push_back(delay, bool(told))
        overloads = max(self._busy, self._gate.outage)
        self.spent = own >= retry.attempts or (
            self._has_fallback and overloads >= _BUSY_BEFORE_FALLBACK
        )
        return delay
