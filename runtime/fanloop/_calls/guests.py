"""Tasks that work on an event loop for a thread which waits for them."""

from typing import Protocol

from .._event_loop import Flag


class Guest(Protocol):
    """One such task, as whoever must end it sees it.

    Attributes:
        thread: The id of the thread.
        task: The id of the task, once that has begun.
    """

    thread: int
    task: int | None
    ended: Flag

    def cancel(self) -> None: ...
