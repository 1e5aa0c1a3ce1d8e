"""The ways to end without an answer."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._result import Result


class RunError(Exception):
    """A run ended without an answer. `result` holds the work so far, and its conversation can be resumed."""

    result: "Result[Any]"


class LimitReached(RunError):
    """A budget or limit ran out. `limit` is the name of the setting, such as `max_rounds` or `tokens`."""

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class Refused(RunError):
    """The model declined. The refused reply is not kept in the conversation."""


class ReplyCutOff(RunError):
    """The reply stopped at `max_tokens` or at the server's time limit."""


class ContextOverflow(RunError):
    """The request does not fit the model's context window, and summarising could not make it fit."""


class ModelUnavailable(RunError):
    """Every attempt failed for a reason that may pass: overload, a rate limit, a broken connection."""


class RequestRejected(RunError):
    """The request cannot succeed as it is. `status` is the HTTP status, where there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class InvalidOutput(RunError):
    """The model's answer did not fit the output type, even when it was asked again."""


class UnexpectedStop(RunError):
    """The reply ended with a stop reason that this version does not know."""


class StoreError(RunError):
    """A conversation could not be read or saved. It has a `result` only when a run raised it."""


class ConversationBusy(RuntimeError):
    """Another run, or another holder of the store's lease, has the conversation."""


class ToolError(Exception):
    """Raise it in a tool to fail the call with text that is meant for the model."""
