"""What a tool returns when its result comes later."""

from typing import Any

from .._settings import require_at_least

NO_DEFAULT: Any = object()


class Deferred:
    """Return this from a tool that has handed its work off. `answer` then gives the result.

    The call is pending, with the kind `external`, and the tool does not run again.

    An answer that comes before the tool has returned is kept, even through a crash, unless the tool
    goes on to return a result of its own or to raise. Give it to `Runs.answer`, or to the
    conversation object that the run has.

    If the tool has `background_after`, the model goes on at once, and the turn pauses when the
    model has nothing left to do. Under `Runs`, steering then wakes it.

    With `expires_after` and a `default`, and no job, this is a sleep that outlives its process.

    Args:
        info: JSON data for whoever looks at the pending call, such as the id of a job. The model
            does not see it.
        expires_after: Seconds until the call stops waiting.
        default: Its result then. Without one, the model gets an error.
    """

    __slots__ = ("default", "expires_after", "info")

    def __init__(
        self, info: Any = None, *, expires_after: float | None = None, default: Any = NO_DEFAULT
    ) -> None:
        require_at_least(0, expires_after=expires_after)
        if default is not NO_DEFAULT and expires_after is None:
            raise ValueError("A Deferred's default is its result at a deadline: set expires_after.")
        self.info = info
        self.expires_after = expires_after
        self.default = default

    def __repr__(self) -> str:
        return f"Deferred({self.info!r}, expires_after={self.expires_after})"
