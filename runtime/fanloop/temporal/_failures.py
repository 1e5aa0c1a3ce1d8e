"""Which errors are worth another attempt, and how they appear in Temporal's history."""

from temporalio.exceptions import ApplicationError

from .. import Conversation, LimitReached, ModelUnavailable, RunError, StoreError
from .._journal.content import cut
from ..stores import Store
from ..stores._turn_store import is_damage

_UNKNOWN_CONVERSATION = "UnknownConversation"
_MAX_MESSAGE_CHARS = 2000


def may_pass(error: Exception, conversation: Conversation) -> bool:
    """Whether to call the user's function again after it has raised `error`."""
    # A retry resumes the turn, which would start a fresh allowance or repeat what a guardrail has
    # blocked. The journal is asked, since the function may have wrapped the original exception.
    # An outage has failed the turn only if it has outlasted the turn's sleeps.
    is_final = conversation.error in (LimitReached.__name__, ModelUnavailable.__name__)
    if is_final or conversation.stop_reason == "blocked":
        return False
    if isinstance(error, ApplicationError):
        return not error.non_retryable
    if isinstance(error, StoreError):
        return not is_damage(error)
    if isinstance(error, RunError):
        return False
    # A mistake in the code would only be repeated, perhaps at the cost of a request.
    return not isinstance(error, TypeError | ValueError)


def failure(error: Exception, *, retry: bool) -> ApplicationError:
    """`error` for Temporal's history. Raise it without its causes, which may quote the journal."""
    if isinstance(error, ApplicationError):
        return ApplicationError(
            error.message,
            *error.details,
            type=error.type,
            non_retryable=not retry,
            next_retry_delay=error.next_retry_delay,
            category=error.category,
        )
    message = cut(str(error), _MAX_MESSAGE_CHARS)
    return ApplicationError(message, type=type(error).__name__, non_retryable=not retry)


def unknown_conversation(store: Store, id: str) -> ApplicationError:
    return ApplicationError(
        f"{store!r} has no conversation {id!r}. Do the workers and the caller share one store?",
        type=_UNKNOWN_CONVERSATION,
        non_retryable=True,
    )


def is_unknown_conversation(cause: BaseException) -> bool:
    return isinstance(cause, ApplicationError) and cause.type == _UNKNOWN_CONVERSATION
