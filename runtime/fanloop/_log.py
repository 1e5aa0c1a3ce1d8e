"""Log lines, through the host's structlog configuration. They hold names, ids, counts and times only."""

import logging
import traceback
from logging import ERROR, INFO, WARNING
from typing import Any

import structlog

from ._errors import ToolError
from .events import Event

LOGGED = frozenset({"run_finished", "round_finished", "tool_finished", "reply_discarded"})
_stdlib = logging.getLogger("fanloop")


def log_event(event: Event) -> None:
    if event.type == "tool_finished":
        if event.outcome not in ("error", "timeout"):
            return
        # A ToolError is an expected result, and its text may quote the arguments.
        expected = isinstance(event.exception, ToolError)
        exception = None if expected else event.exception
        level = INFO if expected else ERROR if exception else WARNING
        error = type(event.exception).__name__ if event.exception else None
        log(
            level,
            "tool_failed",
            exception,
            **_fields(event, "call_id", "outcome", "duration"),
            tool=event.name,
            error=error,
        )
    elif event.type == "reply_discarded" and event.retry_in is not None:
        log(WARNING, "request_retried", None, **_fields(event, "reason", "retry_in"))
    elif not (structlog.is_configured() or _stdlib.isEnabledFor(INFO)):
        return  # spares every round the making of a line that nobody reads
    elif event.type == "round_finished":
        times = _fields(event, "stop_reason", "duration", "first_token", "tool_wait")
        log(INFO, event.type, None, **times, calls=len(event.calls), **vars(event.usage))
    elif event.type == "run_finished":
        log(
            INFO,
            event.type,
            None,
            **_fields(event, "outcome", "error", "duration"),
            **vars(event.usage),
        )


def _fields(event: Event, *names: str) -> dict[str, Any]:
    return {name: getattr(event, name) for name in ("run_id", "round", *names)}


def log(level: int, name: str, exception: BaseException | None, /, **fields: Any) -> None:
    configured = structlog.is_configured()
    if not (configured or _stdlib.isEnabledFor(level)):
        return
    fields = {
        key: round(value, 6) if isinstance(value, float) else value for key, value in fields.items()
    }
    # As text: given the exception itself, structlog's renderers show each frame's locals, so arguments and deps.
    trace = "".join(traceback.format_exception(exception)) if exception else ""
    if configured:
        write = getattr(structlog.get_logger("fanloop"), logging.getLevelName(level).lower())
        write(name, **fields, **({"exception": trace} if trace else {}))
    else:  # unconfigured structlog would print every level to stdout
        line = " ".join([name, *(f"{key}={value!r}" for key, value in fields.items())])
        _stdlib.log(level, "%s", f"{line}\n{trace}".rstrip())
