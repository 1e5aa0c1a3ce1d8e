"""Times a run's requests, calls and cache entry. Few ever time out, so they share one timer."""

import math
from typing import Protocol

from ._event_loop import Cancellable, EventLoop


class Timed(Protocol):
    def time_out(self) -> None: ...


class Timeouts:
    """Owns the deadlines of one run, and one timer that fires no later than the first."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._deadlines: dict[Timed, float] = {}
        self._timer: Cancellable | None = None
        self._fires_at = math.inf

    def start(self, timed: Timed, seconds: float) -> None:
        """Call `timed.time_out` after so many seconds, in place of any earlier deadline."""
        deadline = self._loop.now() + seconds
        self._deadlines[timed] = deadline
        if deadline < self._fires_at:
            self._set_timer(deadline)

    def pause(self, timed: Timed) -> float:
        """Stop a clock, and give the seconds that it has left."""
        return self._deadlines.pop(timed) - self._loop.now()

    def stop(self, timed: Timed) -> None:
        self._deadlines.pop(timed, None)

    def close(self) -> None:
        """Nothing is being timed any more."""
        self._set_timer(math.inf)

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._fires_at = deadline
        if deadline < math.inf:
            self._timer = self._loop.call_later(max(deadline - self._loop.now(), 0), self._fire)

    def _fire(self) -> None:
        now = max(self._loop.now(), self._fires_at)  # a timer may fire a little early
        overdue = [timed for timed, deadline in self._deadlines.items() if deadline <= now]
        for timed in overdue:
            del self._deadlines[timed]
        self._set_timer(min(self._deadlines.values(), default=math.inf))
        for timed in overdue:
            timed.time_out()
