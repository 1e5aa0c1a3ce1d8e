"""The words that a script is written in."""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Hold: TypeAlias = Callable[[], Awaitable[object]]
"""A part of a reply that stops the stream until it returns."""

PING = b'event: ping\ndata: {"type": "ping"}\n\n'
"""One keep-alive event, as a part of a `Reply`."""

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Fault(enum.Enum):
    """What goes wrong at this point of a `Reply`. As a step, it happens before any event."""

    CUT = "the connection drops"
    END = "the body ends cleanly, but early"
    SILENCE = "nothing more is sent, and the connection stays open"
    PINGS = "only pings are sent, for ever"


@dataclass(frozen=True)
class Failure:
    """An HTTP error in the API's form. As a part of a `Reply`, an error event on the 200 response.

    Attributes:
        status: The HTTP status.
        type: The error's type. By default it is the one that the API gives with this status.
        message: The error's text.
        retry_after: Seconds, for the `retry-after` header.
        headers: Further headers. A `request-id` is added unless it is among them.
        error_code: The value of `error.details.error_code`.
        details: Further fields of `error.details`.
    """

    status: int
    type: str | None = None
    message: str | None = None
    retry_after: float | None = None
    headers: Mapping[str, str] | None = None
    error_code: str | None = None
    details: Mapping[str, Any] | None = None

    @property
    def body(self) -> Json:
        """The error as JSON."""
        kind = self.type or _ERROR_TYPES.get(self.status, "api_error")
        error: Json = {"type": kind, "message": self.message or f"Scripted {kind}"}
        details = dict(self.details or {})
        if self.error_code:
            details["error_code"] = self.error_code
        if details:
            error["details"] = details
        return {"type": "error", "error": error}


Interruption: TypeAlias = Hold | Fault | Failure | bytes


@dataclass(frozen=True)
class Within:
    """A block with interruptions after some of its deltas. `within` makes one."""

    block: Json
    parts: tuple[Interruption, ...]
    after: int


Part: TypeAlias = str | Json | Within | Interruption


class Reply:
    """One reply of the model.

    Args:
        parts: In order. A string or a block is content. An async function of no arguments holds
            the stream until it returns. Bytes are sent as they are. A `Fault` or a `Failure` ends
            the reply there.
        stop_reason: By default `tool_use` if there is a call, and otherwise `end_turn`.
        stop_details: Sent beside the stop reason.
        usage: Fields that replace the estimate of four bytes a token, or add to it, such as
            `iterations` or `speed`. With a count of input, none is put down to the cache.
        model: The model that the reply names, if it is not the one that was asked.
        container: The reply's container, or only its id.
        first_token: Seconds from the request to the first byte of the response.
        delta_delay: Seconds before each delta, and between endless pings.
        delta_size: Characters in a delta.
        message_stop: False leaves out the last event, as some gateways do.
    """

    def __init__(
        self,
        *parts: Part,
        stop_reason: str | None = None,
        stop_details: Json | None = None,
        usage: Json | None = None,
        model: str | None = None,
        container: Json | str | None = None,
        first_token: float = 0.0,
        delta_delay: float = 0.0,
        delta_size: int = 16,
        message_stop: bool = True,
    ) -> None:
        for part in parts:
            if not _is_part(part):
                raise TypeError(
                    f"{part!r} cannot be part of a reply: use a string, a block with a 'type' "
                    "such as call(...), an async function, a Fault or a Failure"
                )
        if delta_size < 1:
            raise ValueError(f"delta_size must be at least 1, not {delta_size}")
        if isinstance(container, str):
            container = {"id": container, "expires_at": "2100-01-01T00:00:00Z"}
        self.parts = [text(part) if isinstance(part, str) else part for part in parts]
        self.stop_reason = stop_reason
        self.stop_details = stop_details
        self.usage = usage or {}
        self.model = model
        self.container = container
        self.first_token = first_token
        self.delta_delay = delta_delay
        self.delta_size = delta_size
        self.message_stop = message_stop


def _is_part(part: object) -> bool:
    if isinstance(part, dict):
        return "type" in part
    return callable(part) or isinstance(part, str | bytes | Within | Fault | Failure)


Step: TypeAlias = "str | Json | Within | Reply | Failure | Fault | bytes | Sequence[Part] | Respond"
"""What answers one request."""

Respond: TypeAlias = Callable[[Json], "Step | Awaitable[Step]"]


def text(text: str) -> Json:
    """A text block."""
    return {"type": "text", "text": text}


def thinking(text: str) -> Json:
    """A thinking block. When served, it gets a signature that binds it to the request."""
    return {"type": "thinking", "thinking": text}


def call(name: str, /, **input: Any) -> Json:
    """A tool call. When served, it gets a unique id.

    `{**call("f"), "id": "x"}` fixes the id, and `{**call("f"), "input": '{"a": '}` streams that
    string as the JSON.
    """
    if not isinstance(name, str):
        raise TypeError(f"call() takes a tool's name, not {name!r}")
    return {"type": "tool_use", "name": name, "input": input}


def within(block: str | Json, *parts: Interruption, after: int = 0) -> Within:
    """`block`, with holds or faults inside it, once it has started and sent `after` deltas."""
    return Within(text(block) if isinstance(block, str) else block, parts, after)
