"""Counts the parts of a reply that the SDK's middleware resumes.

That middleware reports what all parts have used only when the last has ended. A resume that fails
or is cancelled would leave the earlier parts unpaid for.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec.json import encode

from ..sse import EventDecoder
from .protocol import Receiver


class Parts:
    """Owns the usage of each response within one attempt, and tells the receiver of their sum."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._usages: list[dict[str, Any]] = []

    def report(self) -> None:
        """Give the sum so far as an event of the stream. The SDK's own total replaces it."""
        total: dict[str, Any] = {}
        for usage in self._usages:
            total = _plus(total, usage)
        if total:
            event = encode({"type": "message_delta", "usage": total})
            self._receiver.feed(b"event: message_delta\ndata: %b\n\n" % event)

    async def read(self, chunks: Callable[[], AsyncIterator[bytes]]) -> AsyncIterator[bytes]:
        """Pass one response's body on, and note its usage."""
        decoder = EventDecoder(self._receiver.max_bytes)
        async for chunk in chunks():
            with suppress(Exception):  # damage is for the reply's reader to judge
                for event in decoder.feed(chunk):
                    self._note(event)
            yield chunk

    def _note(self, event: dict[str, Any]) -> None:
        if event["type"] == "message_start":
            self._usages.append(event["message"]["usage"])
            if len(self._usages) > 1:  # the SDK passes on only the first start
                self.report()
        elif event["type"] == "message_delta":
            counts = {name: count for name, count in event["usage"].items() if count is not None}
            self._usages[-1] |= counts


current_parts: ContextVar[Parts | None] = ContextVar("fanloop_parts", default=None)


async def count_parts(request: Any, call_next: Any) -> Any:
    """SDK middleware. It goes after the one that resumes, and so sees each part's request."""
    parts = current_parts.get()
    if parts is None or not (isinstance(request.json, dict) and request.json.get("resumption")):
        return await call_next(request)
    if request.json["resumption"].get("token"):
        parts.report()
    response = await call_next(request)
    body = response.http_response
    if body.is_success:
        body.aiter_bytes = partial(parts.read, body.aiter_bytes)
    return response


def _plus(total: Any, more: Any) -> Any:
    """Adds counts at any depth, and joins lists. Any other value takes the place of the last."""
    if isinstance(total, dict) and isinstance(more, dict):
        return total | {name: _plus(total.get(name), value) for name, value in more.items()}
    if type(total) is type(more) and isinstance(more, int | list):
        return total + more
    return total if more is None else more
