"""What a browser may see of a run.

It is an allow-list: a field or an event that is not named here is not sent.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from .. import Event, PendingCall, RunError

View = dict[str, Any]  # an event as JSON-ready data, with only the fields that may be shown

_STAMP = ("type", "run_id", "seq", "round", "time")
_ALWAYS = {
    "run_started": (),
    "round_started": (),
    "request_started": ("attempt",),
    "request_finished": ("stop_reason", "duration"),
    "text_delta": ("text",),
    "thinking_delta": ("text",),
    "reply_discarded": ("retry_in",),
    "tool_started": ("call_id", "name"),
    "tool_progress": ("call_id", "name", "data"),
    "tool_finished": ("call_id", "name", "outcome", "is_error", "queued", "duration", "attempts"),
    "round_finished": ("stop_reason", "duration", "first_token", "streaming", "tool_wait", "calls"),
    "history_compacted": ("replaced",),
    "subagent_event": ("call_id",),
    "run_paused": (),
    "run_finished": ("outcome", "duration", "error"),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Show:
    """What a browser gets besides text, tool names, states and timings.

    The first four take `True` for every tool, or the names of some.

    Attributes:
        arguments: The input of calls, pending ones included.
        results: The content of calls that succeeded.
        progress: What tools report with `ctx.progress`.
        errors: The content of calls that failed. `True` also shows why a request or a run failed.
        thinking: The model's thinking.
        subagent_text: Sub-agents' text. Their last words are also a call's result.
        summaries: The summary that replaces a long history.
        usage: Token counts and model names.
    """

    arguments: bool | Collection[str] = False
    results: bool | Collection[str] = False
    progress: bool | Collection[str] = False
    errors: bool | Collection[str] = False
    thinking: bool = False
    subagent_text: bool = False
    summaries: bool = False
    usage: bool = False

    def __post_init__(self) -> None:
        for name in ("arguments", "results", "progress", "errors"):
            # `in` would match any part of a string, and so show more than was meant.
            value = getattr(self, name)
            if isinstance(value, str):
                raise TypeError(f"{name} takes True, or a list of tool names: [{value!r}].")

    def view(self, event: Event) -> View | None:
        """The event as JSON-ready data with only what is allowed, or `None` if nothing is."""
        if event.type not in _ALWAYS:
            return None
        view = {name: getattr(event, name) for name in _STAMP + _ALWAYS[event.type]}
        match event.type:
            case "thinking_delta" if not self.thinking:
                return None
            case "tool_progress" if not _allows(self.progress, event.name):
                return None
            case "tool_started" if _allows(self.arguments, event.name):
                view["input"] = event.input
            case "tool_finished":
                setting = self.errors if event.is_error else self.results
                if _allows(setting, event.name):
                    view["content"] = event.content
            case "request_finished" if self.errors is True:
                view["error"] = event.error
            case "reply_discarded" if self.errors is True:
                view["reason"] = event.reason
            case "history_compacted" if self.summaries:
                view["summary"] = event.summary
            case "subagent_event":
                if event.event.type == "text_delta" and not self.subagent_text:
                    return None
                view["event"] = self.view(event.event)
                if view["event"] is None:
                    return None
            case "run_paused":
                view["pending"] = [self._pending(call) for call in event.pending]
            # Any other exception's message was not written to be shown.
            case "run_finished" if self.errors is True and isinstance(event.exception, RunError):
                view["message"] = str(event.exception)
        if self.usage:
            for name in ("model", "usage"):
                if hasattr(event, name):
                    view[name] = getattr(event, name)
        return msgspec.to_builtins(view)  # type: ignore[no-any-return]

    def _pending(self, call: PendingCall) -> View:
        shown = {"input": call.input} if _allows(self.arguments, call.name) else {}
        return {"id": call.id, "name": call.name, "kind": call.kind, **shown}


def _allows(setting: bool | Collection[str], tool: str) -> bool:
    return setting if isinstance(setting, bool) else tool in setting
