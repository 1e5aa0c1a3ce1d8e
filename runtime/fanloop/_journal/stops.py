"""What each stop reason means: one table for the API's reasons and for fanloop's own."""

import enum
from typing import NamedTuple

from .._errors import (
    ContextOverflow,
    InvalidOutput,
    Refused,
    ReplyCutOff,
    RunError,
    UnexpectedStop,
)


class OwnStop(enum.StrEnum):
    """Stop reasons that fanloop gives to a reply, or to an empty one in place of a reply."""

    INTERRUPTED = "interrupted"  # the run was stopped while the reply streamed
    LAST_ANSWER = "limit"  # a limit forced it, so a resume carries on with the task
    INVALID = "invalid"  # an answer that failed validation
    TOO_LARGE = "too_large"
    REJECTED = "rejected"  # by the API, for the request's content
    BLOCKED = "blocked"  # by model middleware


class Then(enum.Enum):
    """What follows a reply."""

    RUN_CALLS = enum.auto()  # with no calls, the reply is the answer
    ANSWER = enum.auto()
    CONTINUE = enum.auto()  # the reply is sent back as it is
    ASK_AGAIN = enum.auto()  # a bounded number of times, if the model has something new to go on
    FAIL = enum.auto()


class Stop(NamedTuple):
    """One row of the table.

    Attributes:
        keep: The reply's content enters the history.
        withdraws: The request was turned down, so a new prompt takes the place of what was in it.
        error, why, advice: How the run fails, if it does.
    """

    then: Then
    keep: bool = True
    withdraws: bool = False
    error: type[RunError] = UnexpectedStop
    why: str = "the reply did not stop to use tools"
    advice: str = ""

    @property
    def mid_turn(self) -> bool:
        return self.then in (Then.RUN_CALLS, Then.CONTINUE)


_TURNED_DOWN = Stop(Then.FAIL, keep=False, withdraws=True)
_STOPS = {
    "tool_use": Stop(Then.RUN_CALLS),
    "end_turn": Stop(Then.ANSWER),
    "stop_sequence": Stop(Then.ANSWER),
    "pause_turn": Stop(Then.CONTINUE),
    "compaction": Stop(Then.CONTINUE),
    "max_tokens": Stop(
        Then.ASK_AGAIN,
        error=ReplyCutOff,
        why="the reply was cut off at max_tokens",
        advice=" Raise max_tokens.",
    ),
    "server_timeout": Stop(
        Then.ASK_AGAIN, error=ReplyCutOff, why="the reply was cut off at the server's time limit"
    ),
    "schema_enforcement_failed": Stop(
        Then.ASK_AGAIN,
        keep=False,
        error=InvalidOutput,
        why="the model could not keep to the schema",
    ),
    "model_context_window_exceeded": _TURNED_DOWN._replace(
        error=ContextOverflow, why="the reply ran out of context window"
    ),
    "refusal": _TURNED_DOWN._replace(error=Refused, why="the model refused"),
    OwnStop.INTERRUPTED: Stop(Then.FAIL),
    OwnStop.LAST_ANSWER: Stop(Then.FAIL),
    OwnStop.INVALID: Stop(Then.ASK_AGAIN, error=InvalidOutput),
    OwnStop.TOO_LARGE: _TURNED_DOWN,
    OwnStop.REJECTED: _TURNED_DOWN,
    OwnStop.BLOCKED: _TURNED_DOWN,
}
_UNKNOWN = Stop(Then.FAIL, why="the reply stopped for an unknown reason")


def stop_for(reason: str | None) -> Stop:
    return _STOPS.get(reason or "", _UNKNOWN)
