"""What a browser may see of a run, and of a transcript.

It is an allow-list: a field, an event or an item that is not named here is not sent.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from .. import Conversation, Event, PendingCall, RunError
from ..runs import TurnSnapshot
from ..transcript import CallItem, Item, ReplyItem, Span

View = dict[str, Any]  # JSON-ready data, with only the fields that may be shown

_STAMP = ("type", "run_id", "seq", "round", "time")
_PARTS_OF_A_ROUND = ("queued", "first_token", "streaming", "tool_wait")
_EVENT_FIELDS = {
    "run_started": (),
    "round_started": (),
    "request_started": ("attempt", "queued"),
    "request_finished": ("stop_reason", "duration"),
    "thinking_delta": ("text",),
    "tool_input_delta": ("call_id", "name", "text"),
    "server_tool_started": ("call_id", "name"),
    "server_tool_finished": ("call_id", "name", "is_error"),
    "citation": ("citation",),
    "partial_output": ("data",),
    "reply_discarded": ("retry_in",),
    "tool_started": ("call_id", "name"),
    "tool_progress": ("call_id", "name", "data"),
    "tool_backgrounded": ("call_id", "name"),
    "tool_finished": ("call_id", "name", "outcome", "is_error", "queued", "duration", "attempts"),
    "round_finished": ("stop_reason", "duration", *_PARTS_OF_A_ROUND, "calls"),
    "cache_refreshed": ("duration",),
    "cache_missed": ("cause",),
    "history_compacted": ("replaced",),
    "subagent_event": ("call_id",),
    "calls_pending": (),
    "run_paused": (),
    "turn_sleeping": ("retry_in",),
    "run_finished": ("outcome", "duration", "error"),
}
_ITEM_FIELDS = {
    "user": ("source", "text", "turn", "id"),
    "reply": ("stop_reason", "duration"),
    "call": ("id", "name", "state", "waits_for", "on_server", "in_background", "duration"),
    "end": ("outcome", "error"),
}
_TIMES = ("kind", "time", "duration")
# Any other exception's message was not written to be shown.
_RUN_ERRORS = {error.__name__ for error in RunError.__subclasses__()}
_WORDS = ("text_delta", "citation", "partial_output")  # the events that tell what a reply says


@dataclass(frozen=True, kw_only=True, slots=True)
class Show:
    """What a browser gets besides text, tool names, states and timings.

    The first six take `True` for every tool, or the names of some, the server's tools included.
    The id of a call may stand among the names.

    `cache_refreshed` and `cache_missed` are sent only with `usage` or `cost`. `errors=True` adds a
    failed request's `request_id`, the causes in a `timeline`, and the `message` of a `RunError` in
    a transcript or in a run that the response owns. Of a prompt, a transcript has the text and the
    inline `images`, and a sub-agent's prompt is left out.

    Attributes:
        arguments: The input of calls, also as it streams and while they are pending.
        edits: The arguments may be replaced in an approval. `arguments` must show them.
        results: The content of calls that succeeded.
        progress: What tools report with `ctx.progress`.
        errors: The content of calls that failed. `True` also shows why a request or a run failed.
        info: The `info` of a `Deferred`, while its call waits. A question is always shown.
        thinking: The model's thinking.
        citations: The sources of a reply, which quote documents and results.
        subagent_text: Sub-agents' text. Their last words are also a call's result.
        summaries: The summary that replaces a long history.
        usage: Token counts and model names.
        cost: What each request and reply cost, and each refresh or miss of the prompt cache.
        timeline: In a transcript, where each turn's time went, and who decided each call.
    """

    arguments: bool | Collection[str] = False
    edits: bool | Collection[str] = False
    results: bool | Collection[str] = False
    progress: bool | Collection[str] = False
    errors: bool | Collection[str] = False
    info: bool | Collection[str] = False
    thinking: bool = False
    citations: bool = False
    subagent_text: bool = False
    summaries: bool = False
    usage: bool = False
    cost: bool = False
    timeline: bool = False

    def __post_init__(self) -> None:
        for name in ("arguments", "edits", "results", "progress", "errors", "info"):
            value = getattr(self, name)
            # `in` would match any part of a string, and so show more than was meant.
            if isinstance(value, str):
                raise TypeError(f"{name} takes True, or a list of tool names: [{value!r}].")
            is_names = isinstance(value, Collection) and all(isinstance(n, str) for n in value)
            if not (is_names or isinstance(value, bool)):
                raise TypeError(f"{name} takes True, or a list of tool names, not {value!r}.")
        if not _includes(self.arguments, self.edits):
            raise ValueError("edits takes only tools that arguments shows too.")

    def view(self, event: Event | TurnSnapshot) -> View | None:
        """The event as JSON-ready data with only what is allowed, or `None` if nothing is."""
        if event.type == "text_delta":  # most events are these, and no setting bears on them
            return {
                "type": "text_delta",
                "run_id": event.run_id,
                "seq": event.seq,
                "round": event.round,
                "time": event.time,
                "text": event.text,
            }
        if event.type == "turn_snapshot":
            return self._snapshot(event, event.items)
        if self._hides(event):
            return None
        view = _fields(event, _STAMP + _EVENT_FIELDS[event.type])
        match event.type:
            case "tool_started" | "server_tool_started":
                if allows(self.arguments, event.name, event.call_id):
                    view["input"] = event.input
            case "tool_finished" if event.outcome == "paused":
                pass  # it has no result
            case "tool_finished" | "server_tool_finished":
                setting = self.errors if event.is_error else self.results
                if allows(setting, event.name, event.call_id):
                    view["content"] = event.content
            case "request_finished" if self.errors is True:
                view |= _fields(event, ("error", "request_id"))
            case "reply_discarded" if self.errors is True:
                view["reason"] = event.reason
            case "history_compacted" if self.summaries:
                view["summary"] = event.summary
            case "subagent_event":
                view["event"] = self.view(event.event)
                if view["event"] is None:
                    return None
            case "run_paused" | "calls_pending":
                view["pending"] = [self._pending(call) for call in event.pending]
            # Any other exception's message was not written to be shown.
            case "run_finished" if self.errors is True and isinstance(event.exception, RunError):
                view["message"] = str(event.exception)
        if self.usage:
            view |= _fields_if_any(event, ("model", "usage", "tokens"))
        if self.cost:
            view |= _fields_if_any(event, ("usd",))
        return msgspec.to_builtins(view)  # type: ignore[no-any-return]

    def transcript(self, items: Iterable[Item]) -> list[View]:
        """The items of `conversation.transcript()` as JSON-ready data with only what is allowed."""
        return self._items(items, is_nested=False)

    def snapshot(self, conversation: Conversation) -> View:
        """All that a page needs, as in a `turn_snapshot`: `status`, `error`, `pending`, `items`."""
        return self._snapshot(conversation, conversation.transcript())

    def _hides(self, event: Event) -> bool:
        match event.type:
            case "tool_input_delta":
                return not allows(self.arguments, event.name, event.call_id)
            case "thinking_delta":
                return not self.thinking
            case "citation":
                return not self.citations
            case "cache_refreshed" | "cache_missed":
                return not (self.usage or self.cost)
            case "tool_progress":
                return not allows(self.progress, event.name, event.call_id)
            case "subagent_event":
                return event.event.type in _WORDS and not self.subagent_text
        return event.type not in _EVENT_FIELDS

    def _snapshot(self, turn: Conversation | TurnSnapshot, items: Iterable[Item]) -> View:
        return {
            "type": "turn_snapshot",
            "status": turn.status,
            "error": turn.error,
            "pending": [self._pending(call) for call in turn.pending],
            "items": self.transcript(items),
        }

    def _pending(self, call: PendingCall) -> View:
        view = _fields(call, ("id", "name", "kind"))
        view["via"] = list(call.via)
        if allows(self.arguments, call.name, call.call_id):
            view["input"] = call.input
        if call.kind == "approval" and allows(self.edits, call.name, call.id):
            view["schema"] = call.schema
        if call.kind == "question":
            view |= _fields(call, ("call_id", "info", "schema"))
        elif call.info is not None and allows(self.info, call.name, call.id):
            view["info"] = call.info
        if call.expires_at is not None:
            view["expires_at"] = call.expires_at
        return view

    def _items(self, items: Iterable[Item], *, is_nested: bool) -> list[View]:
        views = []
        for item in items:
            # A sub-agent's prompt is not the user's: the model or a tool wrote it.
            if item.type not in _ITEM_FIELDS or (is_nested and item.type == "user"):
                continue
            view = _fields(item, ("type", "time", *_ITEM_FIELDS[item.type]))
            if item.type == "user":
                view["images"] = _inline_images(item.content)
            elif item.type == "reply":
                view |= self._reply(item, is_nested=is_nested)
            elif item.type == "call":
                view |= self._call(item)
            view |= self._accounts(item)
            views.append(view)
        return views

    def _accounts(self, item: Item) -> View:
        """What an item says of causes, people and money."""
        view: View = {}
        if self.cost and item.type in ("reply", "call"):
            view |= _fields(item, ("usd",))
        if self.errors is True and item.type == "end" and item.error in _RUN_ERRORS:
            view["message"] = item.message
        if self.timeline and item.type == "user":
            view["spans"] = [self._span(span) for span in item.spans]
        if self.timeline and item.type == "call":
            view["waits"] = [_fields(wait, (*_TIMES, "by")) for wait in item.waits]
        return view

    def _span(self, span: Span) -> View:
        view = _fields(span, _TIMES)
        if self.cost:
            view["usd"] = span.usd
        if self.errors is True:
            view["error"] = span.error
            view["message"] = span.message if span.error in _RUN_ERRORS else None
        return view

    def _reply(self, reply: ReplyItem, *, is_nested: bool) -> View:
        view: View = {}
        if self.subagent_text or not is_nested:
            view["text"] = reply.text
            if self.citations:
                view["citations"] = reply.citations
        if self.thinking:
            view["thinking"] = reply.thinking
        return view

    def _call(self, call: CallItem) -> View:
        view: View = {"subagent": self._items(call.subagent, is_nested=True)}
        if allows(self.arguments, call.name, call.id):
            view["input"] = call.input
        if allows(self.results if call.state == "ok" else self.errors, call.name, call.id):
            view["content"] = call.content
        return view


def allows(setting: bool | Collection[str], tool: str, call_id: str) -> bool:
    if isinstance(setting, bool):
        return setting
    return tool in setting or call_id in setting


def _includes(setting: bool | Collection[str], other: bool | Collection[str]) -> bool:
    if setting is True or other is True:
        return setting is True
    return set(other or ()) <= set(setting or ())


def _fields(source: object, names: Iterable[str]) -> View:
    return {name: getattr(source, name) for name in names}


def _fields_if_any(source: object, names: Iterable[str]) -> View:
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def _inline_images(content: list[dict[str, Any]]) -> list[View]:
    """Of a prompt's other blocks none is shown: a server adds documents, URLs and file ids."""
    sources = [block["source"] for block in content if block["type"] == "image"]
    return [
        {"media_type": source["media_type"], "data": source["data"]}
        for source in sources
        if source["type"] == "base64"
    ]
