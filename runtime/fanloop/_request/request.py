"""A request, in the one form that it has from the loop to the transport."""

from typing import Any, Literal

import msgspec

from .encode import EncodedHistory, EncodedSettings
from .footprint import Footprint
from .preview import Preview

Purpose = Literal["reply", "summary"]
_NO_FOOTPRINT = Footprint()


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """What to ask of a model, and how. A step that changes something passes on a copy.

    Attributes:
        preview: Shows the reply while it streams.
        max_tokens: If given, it takes the place of that in `settings`.
        is_streamed: The body's `stream`.
        is_reused: A later request can read the messages from the prompt cache. Writing them there
            costs more than plain input.
        is_budgeted: The budget is checked before each attempt.
        is_traced: Each attempt has a span already, so the SDK's would be a duplicate. That span is
            current in the task that sends, and its context goes out in the headers.
        is_refresh: It only keeps the prompt cache warm, so it is no part of a round.
        may_retry: If not, the request gets one attempt, on one model.
        attempt: The number of this attempt on `model`.
    """

    model: str
    settings: EncodedSettings
    history: EncodedHistory
    preview: Preview
    purpose: Purpose = "reply"
    footprint: Footprint = _NO_FOOTPRINT
    container_id: str | None = None
    max_tokens: int | None = None
    is_streamed: bool = True
    is_reused: bool = False
    is_budgeted: bool = True
    is_traced: bool = False
    is_refresh: bool = False
    may_retry: bool = True
    attempt: int = 1

    def replace(self, **changes: Any) -> "Request":
        return msgspec.structs.replace(self, **changes)

    def body(self) -> list[bytes]:
        """The JSON in pieces, so that a long history is never copied. The list is the caller's."""
        return self.settings.body(
            self.model,
            self.history,
            container_id=self.container_id,
            max_tokens=self.max_tokens,
            is_streamed=self.is_streamed,
            is_reused=self.is_reused,
        )
