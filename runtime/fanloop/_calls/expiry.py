"""Ends the waits whose deadline comes while their run works on."""

from collections.abc import Callable, Set
from functools import partial
from time import time

from .._event_loop import Cancellable
from .._journal.entries import calls_in
from .._turn import commands
from .._turn.supervisor import DELIVERY_SECONDS
from .environment import Environment


class Expiry:
    """Owns a run's one timer, for the wait that expires first.

    Attributes:
        deadline: The one for which the timer is set, in Unix seconds.
    """

    def __init__(self, environment: Environment) -> None:
        self.deadline: float | None = None
        self._environment = environment
        self._timer: Cancellable | None = None

    def watch(self, on_expired: Callable[[Set[str]], None]) -> None:
        """Set the timer for the journal's waits as of now. `on_expired` gets the calls' ids."""
        turn = self._environment.turn
        deadline = turn.journal.next_deadline
        if deadline == self.deadline:
            return
        self.stop()
        if deadline is not None:
            self.deadline = deadline
            seconds = deadline - time() + (DELIVERY_SECONDS if turn.is_supervised else 0)
            expire = partial(self._expire, deadline, on_expired)
            self._timer = self._environment.loop.call_later(max(seconds, 0), expire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self.deadline = None

    def _expire(self, deadline: float, on_expired: Callable[[Set[str]], None]) -> None:
        self.stop()
        turn = self._environment.turn
        now = time() - (DELIVERY_SECONDS if turn.is_supervised else 0)
        # The event loop's clock is not the wall's, and may reach the deadline a little sooner.
        entries = list(commands.expire(turn.journal, max(now, deadline)))
        turn.extend(entries)
        turn.flush_soon()
        on_expired(calls_in(entries))
