"""The exceptions that fanloop raises, and the one that a tool raises to fail a call."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._run.result import Result


class RunError(Exception):
    """A run ended without an answer.

    Attributes:
        result: The work so far. Its conversation takes a new prompt, or resumes without one.
        request_id: The API's `request-id` of the request that failed, which Anthropic's support
            asks for. `None` if no request failed, or the server sent no id.
    """

    result: "Result[Any]"

    def __init__(self, message: str = "", *, request_id: str | None = None) -> None:
        super().__init__(f"{message} (request-id: {request_id})" if request_id else message)
        self.request_id = request_id


class LimitReached(RunError):
    """A budget or a limit ran out. The conversation keeps all finished rounds.

    Attributes:
        limit: The name of the setting, such as `max_rounds` or `tokens`.
    """

    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class Refused(RunError):
    """The model declined. The refused reply is not kept in the conversation.

    A new prompt withholds the whole turn from the model, which hears only which calls were not
    undone.
    """


class ReplyCutOff(RunError):
    """The reply stopped at `max_tokens` or at the server's time limit.

    The conversation keeps the cut reply, whose calls are answered as not run.
    """


class ContextOverflow(RunError):
    """The request is too large for the model, and summarising could not make it fit.

    The conversation keeps its history, but no reply to this request. A new prompt takes the place
    of what did not fit.
    """


class ModelUnavailable(RunError):
    """No attempt got a reply: the server was overloaded, failing or out of reach.

    The conversation keeps the request, so a resume sends it again. An address that has never
    answered fails at once, or after a few seconds if it takes the connection and hangs up.

    Attributes:
        status: The HTTP status of the last attempt, if it had one.
        retry_after: The seconds for which the server asked us to wait, if it did.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.retry_after = retry_after
        self.status = status


class RequestRejected(RunError):
    """The request cannot succeed as it is, so it was not tried again.

    The conversation keeps the request, so you can mend the cause and resume.

    Attributes:
        status: The HTTP status, or `None` if the request was never sent.
        error_code: The API's `error.details.error_code`, such as `file_expired`, if it gave one.
        api_message: The server's own words, or an empty string.
        paths: The places in the request that it blames, such as `messages.2.content.0`.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        error_code: str | None = None,
        api_message: str = "",
        paths: tuple[str, ...] = (),
        request_id: str | None = None,
    ) -> None:
        super().__init__(message, request_id=request_id)
        self.status = status
        self.error_code = error_code
        self.api_message = api_message
        self.paths = paths


class InvalidOutput(RunError):
    """The model's answer did not fit the output type, even when it was asked again.

    That includes the check of `validate`. The conversation keeps the invalid answers.
    """


class UnexpectedStop(RunError):
    """The reply ended with a stop reason that this version does not know.

    The conversation keeps the reply, whose calls are answered as not run.
    """


class StoreError(RunError):
    """A conversation could not be read or saved. It has a `result` only when a run raised it.

    Such a run stops before its next side effect, and the store keeps what it had saved.
    """


class ConversationBusy(RuntimeError):
    """Another run, or another holder of the store's lease, has the conversation."""


class TooLate(ValueError):
    """A decision has come for a call that was decided already, has expired or was cancelled.

    Nothing has changed, and a repeat cannot succeed. So a webhook acknowledges it.
    """


class ToolError(Exception):
    """Raise it in a tool to fail the call with text that is meant for the model."""
