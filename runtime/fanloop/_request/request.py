"""A request, as model middleware sees it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from .._journal.content import Block, Message


class ModelRequest(msgspec.Struct, frozen=True):
    """What is about to be sent. Change it with `replace`, never in place.

    Attributes:
        params: The request's other fields, such as `max_tokens`.
        purpose: `summary` for a request that makes room in the context window.
    """

    model: str
    system: str | Sequence[Block] | None
    tools: Sequence[dict[str, Any]]
    params: Mapping[str, Any]
    messages: Sequence[Message]
    purpose: Literal["reply", "summary"]
    run_id: str
    round: int
    deps: Any

    def replace(self, **changes: Any) -> "ModelRequest":
        """A copy with some fields changed. The change holds for this request only."""
        return msgspec.structs.replace(self, **changes)
