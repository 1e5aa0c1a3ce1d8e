"""Lets a run's side effects finish, so that it can stop at a point where nothing is in doubt."""

from collections.abc import Callable


class Drain:
    """Counts the calls with side effects that are running, in a run and in its sub-agents.

    Attributes:
        has_begun: No further such call may begin.
    """

    def __init__(self) -> None:
        self.has_begun = False
        self._running = 0
        self._on_drained: Callable[[], object] = lambda: None

    def begin(self, on_drained: Callable[[], object]) -> None:
        self.has_begun = True
        self._on_drained = on_drained
        if not self._running:
            on_drained()

    def call_started(self) -> None:
        self._running += 1

    def call_ended(self) -> None:
        self._running -= 1
        if not self._running:
            self._on_drained()
