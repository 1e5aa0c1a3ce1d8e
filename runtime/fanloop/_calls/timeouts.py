"""Times the calls that are running. Few ever time out, so they do not get a timer each."""

import math
from typing import Protocol

from .._event_loop import Cancellable, EventLoop


class Timed(Protocol):
    def time_out(self) -> None: ...


class Timeouts:
    """Owns the deadlines of a run's attempts, and one timer that fires no later than the first."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._deadlines: dict[Timed, float] = {}
        self._timer: Cancellable | None = None
        self._fires_at = math.inf

    def start(self, call: Timed, seconds: float) -> None:
        deadline = self._loop.now() + seconds
        self._deadlines[call] = deadline
        if deadline < self._fires_at:
            self._set_timer(deadline)

    def pause(self, call: Timed) -> float:
        """Stop a call's clock, and give the seconds that it has left."""
        return self._deadlines.pop(call) - self._loop.now()

    def stop(self, call: Timed) -> None:
        self._deadlines.pop(call, None)

    def close(self) -> None:
        """No call is being timed any more."""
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
        overdue = [call for call, deadline in self._deadlines.items() if deadline <= now]
        for call in overdue:
            del self._deadlines[call]
        self._set_timer(min(self._deadlines.values(), default=math.inf))
        for call in overdue:
            call.time_out()
