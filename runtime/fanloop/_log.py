"""Log lines, through the host's structlog configuration. They hold names, ids, counts and times."""

import logging
import traceback
from collections.abc import Callable
from logging import ERROR, INFO, WARNING
from typing import Any

import structlog

from ._errors import ToolError
from .events import CacheMissed, Event, ReplyDiscarded, RoundFinished, RunFinished, ToolFinished

_stdlib = logging.getLogger("fanloop")


def log(level: int, name: str, exception: BaseException | None = None, /, **fields: Any) -> None:
    """Write a line through structlog if that is configured, or else to the logger `fanloop`."""
    if not _is_enabled(level):
        return
    fields = {key: round(v, 6) if isinstance(v, float) else v for key, v in fields.items()}
    # As text: given the exception, structlog shows each frame's locals, so arguments and deps.
    trace = "".join(traceback.format_exception(exception)) if exception else ""
    if structlog.is_configured():
        write = getattr(structlog.get_logger("fanloop"), logging.getLevelName(level).lower())
        write(name, **fields, **({"exception": trace} if trace else {}))
    else:  # unconfigured, structlog would print every level to stdout
        line = " ".join([name, *(f"{key}={value!r}" for key, value in fields.items())])
        _stdlib.log(level, "%s", f"{line}\n{trace}".rstrip())


def _log_call(event: ToolFinished) -> None:
    if event.outcome not in ("error", "timeout"):
        return
    fields = _fields(event, "call_id", "outcome", "duration")
    fields["tool"] = event.name
    fields["error"] = type(event.exception).__name__ if event.exception else None
    if isinstance(event.exception, ToolError):  # expected, and its text may quote the arguments
        log(INFO, "tool_failed", **fields)
    else:
        log(ERROR if event.exception else WARNING, "tool_failed", event.exception, **fields)


def _log_retry(event: ReplyDiscarded) -> None:
    if event.retry_in is not None:
        log(WARNING, "request_retried", **_fields(event, "reason", "retry_in"))


def _log_cache_miss(event: CacheMissed) -> None:
    log(WARNING, event.type, **_fields(event, "cause", "tokens", "usd"))


def _log_round(event: RoundFinished) -> None:
    if _is_enabled(INFO):
        times = _fields(event, "stop_reason", "duration", "queued", "first_token", "tool_wait")
        log(INFO, event.type, **times, calls=len(event.calls), **vars(event.usage))


def _log_run(event: RunFinished) -> None:
    if _is_enabled(INFO):
        ending = _fields(event, "outcome", "error", "duration")
        log(INFO, event.type, **ending, **vars(event.usage))


LOGGERS: dict[object, Callable[[Any], None]] = {
    ToolFinished: _log_call,
    ReplyDiscarded: _log_retry,
    CacheMissed: _log_cache_miss,
    RoundFinished: _log_round,
    RunFinished: _log_run,
}
"""By an event's class, what writes the line that it calls for, if any."""


def _is_enabled(level: int) -> bool:
    return structlog.is_configured() or _stdlib.isEnabledFor(level)


def _fields(event: Event, *names: str) -> dict[str, Any]:
    return {name: getattr(event, name) for name in ("run_id", "round", *names)}
