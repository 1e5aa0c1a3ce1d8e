"""What waits to join the history.

Steering and late results can come while a request is in flight, so they are held until a `Delivery`
between two requests. All input is then queued until the API allows it: after a round's results, and
not inside a call that the server has paused.
"""

from typing import TypeAlias

from .content import Block
from .history import WritableHistory

Blocks: TypeAlias = tuple[Block, ...]
"""They are nearly always none, and an empty tuple is no object for the garbage collector."""


class Inbox:
    """Owns the blocks that the model has yet to be sent.

    Attributes:
        steering, late_results: The user's words and the results of background calls, while held.
    """

    def __init__(self) -> None:
        self.steering: Blocks = ()
        self.late_results: list[Block] = []
        self.queued_words: Blocks = ()
        self.queued_results: Blocks = ()

    @property
    def has_queued(self) -> bool:
        return bool(self.queued_words or self.queued_results)

    def deliver(self) -> None:
        """Queue what is held."""
        self.queued_words += self.steering
        self.queued_results += tuple(self.late_results)
        self.steering = ()
        self.late_results.clear()

    def empty_into(self, history: WritableHistory) -> None:
        """Add what is queued to a history."""
        if self.queued_results:
            history.add_late_results(list(self.queued_results))
        if self.queued_words:
            history.add_input(list(self.queued_words))
        self.queued_words = ()
        self.queued_results = ()

    def delivered_copy(self) -> "Inbox":
        """A copy in which everything is queued."""
        copy = Inbox()
        copy.queued_words = self.queued_words + self.steering
        copy.queued_results = (*self.queued_results, *self.late_results)
        return copy
