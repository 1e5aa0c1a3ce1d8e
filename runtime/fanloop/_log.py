"""Log lines, through the host's structlog configuration. They hold names, ids, counts and times only."""

import logging
from typing import Any

import structlog
from msgspec.structs import asdict

from ._errors import ToolError
from .events import Event

LOGGED = frozenset({"run_finished", "round_finished", "tool_finished", "reply_discarded"})
_stdlib = logging.getLogger("fanloop")


def log(event: Event) -> None:
    level = logging.WARNING
    fields: dict[str, Any]
    if event.type == "tool_finished":
        if event.outcome not in ("error", "timeout"):
            return
        name = "tool_failed"
        fields = {"call_id": event.call_id, "tool": event.name, "outcome": event.outcome, "duration": event.duration}
        # A ToolError's text is a result, and may quote the arguments.
        if event.exception is not None and not isinstance(event.exception, ToolError):
            level, fields["exc_info"] = logging.ERROR, event.exception
    elif event.type == "reply_discarded" and event.retry_in is not None:
        name, fields = "request_retried", {"reason": event.reason, "retry_in": event.retry_in}
    elif event.type == "round_finished":
        level, name = logging.INFO, event.type
        fields = {key: getattr(event, key) for key in ("stop_reason", "duration", "first_token", "tool_wait")}
        fields |= {"calls": len(event.calls), **asdict(event.usage)}
    elif event.type == "run_finished":
        level, name = logging.INFO, event.type
        fields = {"outcome": event.outcome, "error": event.error, "duration": event.duration, **asdict(event.usage)}
    else:
        return
    fields = {"run_id": event.run_id, "round": event.round, **fields}
    if structlog.is_configured():
        getattr(structlog.get_logger("fanloop"), logging.getLevelName(level).lower())(name, **fields)
    elif _stdlib.isEnabledFor(level):
        # Unconfigured structlog would print every level to stdout.
        exception = fields.pop("exc_info", None)
        _stdlib.log(level, "%s %s", name, " ".join(f"{k}={v!r}" for k, v in fields.items()), exc_info=exception)
