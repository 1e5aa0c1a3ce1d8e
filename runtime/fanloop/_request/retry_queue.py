"""Where retries wait for the limiter. The decisions are in `retry.py`; the waiting is here."""

from collections.abc import Callable

import anyio

from .failures import Transient
from .retry import Backoff, RetryLimiter

_SHORTEST_WAIT = 0.001  # delays of zero must not make a waiter spin


class _Waiter:
    """One retry in the queue."""

    def __init__(self) -> None:
        self.admitted = False
        self.woken = anyio.Event()


class RetryQueue:
    """The retries that are due and have no token, first come, first served.

    It has no task of its own: the waiter at the front watches for the limiter's next refill.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.limiter = RetryLimiter()
        self._now = now
        self._waiters: dict[_Waiter, None] = {}  # an ordered set

    async def wait(self, backoff: Backoff, failure: Transient) -> None:
        """Wait until the attempt after `failure` may be sent, or `backoff` is exhausted.

        Cancellation gives up the place in the queue.
        """
        await anyio.sleep(backoff.delay)
        backoff.reconsider(self._now())
        if backoff.exhausted or not backoff.needs_token:
            return
        waiter = _Waiter()
        self._waiters[waiter] = None
        try:
            while not backoff.exhausted:
                failures_before = self.limiter.outage_failures
                patience = max(backoff.delay, self.limiter.interval, _SHORTEST_WAIT)
                await self._wait_for_token(waiter, deadline=self._now() + patience)
                if waiter.admitted:
                    return
                if self.limiter.outage_failures > failures_before:
                    if backoff.is_last:
                        return
                    backoff.skip(failure, self._now())
        finally:
            self._waiters.pop(waiter, None)
            self.advance()

    def advance(self) -> None:
        """Admit as many as the limiter allows. Call it whenever an attempt has ended."""
        self._admit()
        if self._waiters:
            next(iter(self._waiters)).woken.set()  # the time of the next refill may have moved

    def _admit(self) -> None:
        while self._waiters and self.limiter.take(self._now()):
            waiter = next(iter(self._waiters))
            del self._waiters[waiter]
            waiter.admitted = True
            waiter.woken.set()

    async def _wait_for_token(self, waiter: _Waiter, deadline: float) -> None:
        while True:
            self._admit()
            if waiter.admitted or self._now() >= deadline:
                return
            wake_at = deadline
            if waiter is next(iter(self._waiters)):
                wake_at = min(deadline, self.limiter.next_refill)
            waiter.woken = anyio.Event()
            with anyio.CancelScope(deadline=wake_at):
                await waiter.woken.wait()
