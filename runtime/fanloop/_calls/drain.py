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
        self._asking: set[str] = set()  # the ids of those that wait at a question
        self._waits_for_answers = True
        self._on_drained: Callable[[], object] | None = None

    def begin(self, on_drained: Callable[[], object]) -> None:
        self.has_begun = True
        self._on_drained = on_drained
        self._check()

    def abandon_questions(self) -> None:
        """Wait for no call that stands at a question, since no answer could be stored."""
        self._waits_for_answers = False
        self._check()

    def call_started(self) -> None:
        self._running += 1

    def call_ended(self, call_id: str) -> None:
        self._asking.discard(call_id)
        self._running -= 1
        self._check()

    def note_question(self, call_id: str, is_waiting: bool) -> None:
        """A running call has begun to wait for an answer, or has ended that."""
        if is_waiting:
            self._asking.add(call_id)
        else:
            self._asking.discard(call_id)
        self._check()

    def _check(self) -> None:
        left_behind = 0 if self._waits_for_answers else len(self._asking)
        if self._on_drained and self._running <= left_behind:
            self._on_drained()
