"""The words that a script is written in."""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Hold: TypeAlias = Callable[[], Awaitable[object]]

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
    """What goes wrong at this point of a `Reply`. As a step by itself, it happens before any event."""

    CUT = "the connection drops"
    END = "the body ends cleanly, but early"
    SILENCE = "nothing more is sent, and the connection stays open"
    PINGS = "only pings are sent, for ever"


@dataclass(frozen=True)
class Failure:
    """An HTTP error in the API's form. As a part of a `Reply`, an error event on the 200 response."""

    status: int
    type: str | None = None
    message: str | None = None
    retry_after: float | None = None
    headers: Mapping[str, str] | None = None
    error_code: str | None = None

    @property
    def body(self) -> Json:
        kind = self.type or _ERROR_TYPES.get(self.status, "api_error")
        details = {"details": {"error_code": self.error_code}} if self.error_code else {}
        return {
            "type": "error",
            "error": {"type": kind, "message": self.message or f"Scripted {kind}", **details},
        }


Interruption: TypeAlias = Hold | Fault | Failure | bytes


@dataclass(frozen=True)
class Within:
    block: Json
    parts: tuple[Interruption, ...]
    after: int


Part: TypeAlias = str | Json | Within | Interruption


class Reply:
    """One reply of the model.

    Args:
        parts: In order. A string or a block is content. An async function of no arguments holds the stream until it
            returns. Bytes are sent as they are. A `Fault` or a `Failure` ends the reply there.
        stop_reason: By default `tool_use` if there is a call, and otherwise `end_turn`.
        stop_details: Sent beside the stop reason.
        usage: Fields that replace the estimate of four bytes a token.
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
        container: Json | str | None = None,
        first_token: float = 0.0,
        delta_delay: float = 0.0,
        delta_size: int = 16,
        message_stop: bool = True,
    ) -> None:
        for part in parts:
            is_block = isinstance(part, dict) and "type" in part
            if not (
                is_block
                or callable(part)
                or isinstance(part, str | bytes | Within | Fault | Failure)
            ):
                raise TypeError(
                    f"{part!r} cannot be part of a reply: use a string, a block with a 'type' such as call(...), "
                    "an async function, a Fault or a Failure"
                )
        if delta_size < 1:
            raise ValueError(f"delta_size must be at least 1, not {delta_size}")
        if isinstance(container, str):
            container = {"id": container, "expires_at": "2100-01-01T00:00:00Z"}
        self.parts = [text(part) if isinstance(part, str) else part for part in parts]
        self.stop_reason = stop_reason
        self.stop_details = stop_details
        self.usage = usage or {}
        self.container = container
        self.first_token = first_token
        self.delta_delay = delta_delay
        self.delta_size = delta_size
        self.message_stop = message_stop


Step: TypeAlias = "str | Json | Within | Reply | Failure | Fault | bytes | Sequence[Part] | Respond"
Respond: TypeAlias = Callable[[Json], "Step | Awaitable[Step]"]


def text(text: str) -> Json:
    """A text block."""
    return {"type": "text", "text": text}


def thinking(text: str) -> Json:
    """A thinking block. When served, it gets a signature that binds it to the request."""
    return {"type": "thinking", "thinking": text}


def call(name: str, /, **input: Any) -> Json:
    """A tool call. When served, it gets a unique id.

    `{**call("f"), "id": "x"}` fixes the id, and `{**call("f"), "input": '{"a": '}` streams that string as the JSON.
    """
    if not isinstance(name, str):
        raise TypeError(f"call() takes a tool's name, not {name!r}")
    return {"type": "tool_use", "name": name, "input": input}


def within(block: str | Json, *parts: Interruption, after: int = 0) -> Within:
    """`block`, with holds or faults inside it: once it has started and sent `after` of its deltas."""
    return Within(text(block) if isinstance(block, str) else block, parts, after)
