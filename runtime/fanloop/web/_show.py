"""What a browser may see of a run. It is an allow-list: a field or an event that is not named here is not sent."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .. import Event, RunError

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

    The first four take `True` for every tool, or the names of some. `errors=True` also shows why a request or the run
    failed. `subagent_text` is apart from `results`, which the sub-agent's last words become.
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
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} takes True, or a list of tool names: [{value!r}].")

    def view(self, event: Event) -> dict[str, Any] | None:
        """The event as JSON-ready data with only what is allowed, or `None` if none of it is."""
        kind = event.type
        if (
            kind not in _ALWAYS
            or (kind == "thinking_delta" and not self.thinking)
            or (event.type == "tool_progress" and not _allows(self.progress, event.name))
        ):
            return None
        if event.type == "subagent_event":
            inner = self.view(event.event) if self.subagent_text or event.event.type != "text_delta" else None
            return inner and {name: getattr(event, name) for name in (*_STAMP, *_ALWAYS[kind])} | {"event": inner}
        whole = event.to_dict()
        view = {name: whole[name] for name in (*_STAMP, *_ALWAYS[kind], *self._optional(event)) if name in whole}
        if kind == "run_paused":
            view["pending"] = [
                {name: call[name] for name in ("id", "name", "kind", *self._input(call["name"]))}
                for call in whole["pending"]
            ]
        # Any other exception's message was not written to be shown.
        elif event.type == "run_finished" and self.errors is True and isinstance(event.exception, RunError):
            view["message"] = str(event.exception)
        return view

    def _optional(self, event: Event) -> tuple[str, ...]:
        if event.type == "tool_started":
            return self._input(event.name)
        if event.type == "tool_finished":
            return ("content",) if _allows(self.errors if event.is_error else self.results, event.name) else ()
        return (
            *(("usage", "model") if self.usage else ()),
            *(("error", "reason") if self.errors is True else ()),
            *(("summary",) if self.summaries else ()),
        )

    def _input(self, tool: str) -> tuple[str, ...]:
        return ("input",) if _allows(self.arguments, tool) else ()


def _allows(setting: bool | Collection[str], tool: str) -> bool:
    return setting if isinstance(setting, bool) else tool in setting
