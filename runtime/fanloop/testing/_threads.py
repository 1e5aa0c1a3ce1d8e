"""Message threads: the histories that the server holds, and the errors about them."""

import enum
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ._admission import Refused, Request
from ._rules.request import as_blocks, holds_image, unmarked
from ._script import Failure, Json

_BETA = "message-threads-2026-08-12"
_LIFETIME = 300
_MAX_REPLIES = 10_000
_CREATE_ONLY = ("system", "tools")
_FIXED = (
    "model",
    "tool_choice",
    "thinking",
    "output_config",
    "context_management",
    "cache_control",
)


class _State(enum.Enum):
    """What a request that continues a reply would meet. The value is the error's code."""

    READY = None
    IN_FLIGHT = "thread_continue_in_flight"
    CONTINUED = "thread_already_continued"


@dataclass
class _Held:
    """A thread as of one reply. Once that has been continued, `history` is given up."""

    history: Json
    tokens: int
    fingerprint: Json
    has_image: bool
    expires_at: float
    state: _State = _State.READY


class Threads:
    """Owns the history behind each complete reply that began or continued a thread.

    A reply is continued once. A continuation that fails or breaks off does not count.
    """

    def __init__(self, *, supported: bool) -> None:
        self._supported = supported
        self._by_reply: OrderedDict[str, _Held] = OrderedDict()

    @contextmanager
    def join(self, request: Request) -> Iterator[Request]:
        """Gives the whole request, if this one continues a thread and holds only what is new.

        The continuation is in flight while the block lasts. Raises `Refused`.
        """
        held = self._continued_by(request)
        if held is None:
            yield request
            return
        messages = held.history["messages"] + request.body["messages"]
        body = held.history | request.body | {"messages": messages}
        held.state = _State.IN_FLIGHT
        held.expires_at = request.received + _LIFETIME
        try:
            yield replace(request, body=body, tokens=held.tokens + request.tokens)
        finally:
            if held.state is _State.IN_FLIGHT:
                held.state = _State.READY

    def keep(self, request: Request, reply: Json, *, tokens: int, now: float) -> None:
        """Takes the complete reply, of so many `tokens`, to a request that `join` gave."""
        thread = request.body.get("thread")
        if not thread:
            return
        previous = self._by_reply.get(thread.get("previous_message_id"))
        if previous:
            previous.state = _State.CONTINUED
            previous.history = {}
        if not _can_be_continued(reply):
            return

        # A marker belongs to the request that sent it, and does not count against a later one.
        messages = [*request.body["messages"], {"role": "assistant", "content": reply["content"]}]
        for index in range(-len(request.sent["messages"]) - 1, -1):
            messages[index] = messages[index] | {"content": _unmarked(messages[index]["content"])}
        history = {key: _unmarked(request.body[key]) for key in _CREATE_ONLY if key in request.body}
        self._by_reply[reply["id"]] = _Held(
            history=history | {"messages": messages},
            tokens=request.tokens + tokens,
            fingerprint=_fingerprint(request),
            has_image=bool(previous and previous.has_image) or _brings_image(request),
            expires_at=now + _LIFETIME,
        )
        if len(self._by_reply) > _MAX_REPLIES:
            self._by_reply.popitem(last=False)

    def _continued_by(self, request: Request) -> _Held | None:
        thread = request.body.get("thread")
        if not thread:
            return None
        self._check_support(request)
        if thread == {"type": "create"}:
            return None
        if not isinstance(thread, dict) or thread.get("type") != "continue":
            raise _refusal("thread: the type must be 'create' or 'continue'")
        reply_id = thread.get("previous_message_id")
        if not isinstance(reply_id, str):
            raise _refusal("thread.previous_message_id: Field required")
        if not isinstance(request.body.get("messages"), list):
            raise _refusal("messages: Field required")
        for field in _CREATE_ONLY:
            if field in request.body:
                raise _refusal(f"{field}: not permitted when a thread is continued")

        held = self._by_reply.get(reply_id)
        if held is None or held.expires_at <= request.received:
            raise _not_found(f"No thread ends in {reply_id}")
        if held.state is not _State.READY:
            raise _refusal(f"Another request has continued {reply_id}", held.state.value)
        for field, value in _fingerprint(request).items():
            if value != held.fingerprint[field]:
                message = f"{field}: differs from the request that created the thread"
                raise _refusal(message, "thread_fingerprint_mismatch")
        if not held.has_image and _brings_image(request):
            raise _not_found(f"The thread of {reply_id} cannot take its first image")
        return held

    def _check_support(self, request: Request) -> None:
        if _BETA not in request.betas or request.platform != "anthropic":
            raise _refusal("thread: Extra inputs are not permitted")
        if not self._supported:
            raise _unsupported("hipaa")
        edits = (request.body.get("context_management") or {}).get("edits") or ()
        if not all(map(_keeps_all_thinking, edits)):
            raise _unsupported("context_management")
        has_summary = any(block.get("type") == "compaction" for block in _new_blocks(request))
        if request.body.get("compaction") or has_summary:
            raise _refusal("thread: cannot be combined with compaction")


def _refusal(message: str, error_code: str | None = None) -> Refused:
    return Refused(Failure(400, message=message, error_code=error_code))


def _not_found(message: str) -> Refused:
    return Refused(Failure(404, message=message, error_code="thread_not_found"))


def _unsupported(feature: str) -> Refused:
    failure = Failure(
        400,
        message=f"thread: not supported together with {feature}",
        error_code="thread_unsupported_request",
        details={"unsupported": [feature]},
    )
    return Refused(failure)


def _keeps_all_thinking(edit: Json) -> bool:
    keeps_all = edit.get("keep") in ("all", {"type": "all"})
    return keeps_all and edit.get("type") == "clear_thinking_20251015"


def _fingerprint(request: Request) -> Json:
    """What every request of a thread must repeat."""
    body = request.body
    container = body.get("container")
    servers = body.get("mcp_servers") or ()
    return {
        **{field: body.get(field) for field in _FIXED},
        "mcp_servers": [server | {"authorization_token": None} for server in servers],
        "container.skills": container.get("skills") if isinstance(container, dict) else None,
        "anthropic-beta": request.betas,
        "fallbacks": "fallbacks" in body,
    }


def _can_be_continued(reply: Json) -> bool:
    """Not after a refusal, a fallback to another model, or a call that `max_tokens` cut."""
    iterations = reply["usage"].get("iterations") or ()
    if reply["stop_reason"] == "refusal":
        return False
    if any(iteration.get("type") == "fallback_message" for iteration in iterations):
        return False
    ends_in_call = bool(reply["content"]) and reply["content"][-1]["type"] == "tool_use"
    return not (reply["stop_reason"] == "max_tokens" and ends_in_call)


def _new_blocks(request: Request) -> list[Json]:
    messages = request.sent.get("messages") or ()
    return [block for message in messages for block in as_blocks(message.get("content"))]


def _brings_image(request: Request) -> bool:
    return holds_image(_new_blocks(request))


def _unmarked(content: str | list[Json] | None) -> str | list[Json] | None:
    return [unmarked(block) for block in content] if isinstance(content, list) else content
