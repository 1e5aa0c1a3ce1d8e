"""A whole reply, as model middleware sees it."""

from typing import Any

import msgspec

from .._journal.content import SERVER_CALLS, Block, reply_text
from .._journal.repair import is_fresh_id
from .._journal.shapes import check_blocks
from .._usage import Usage
from .blocks import CALLS, USERS_BLOCKS

_REPAIRED_LATER = {"id": "", "input": {}}  # so a call may have anything in these fields here


class ModelReply(msgspec.Struct, frozen=True):
    """A reply before it enters the conversation.

    One that middleware gets elsewhere, as from another provider, is charged for its `usage` at the
    prices of its `model`. What `next` has used is never counted twice. To serve a reply from a
    cache for free, give it `usage=Usage()`.

    Attributes:
        content: The API's blocks. A call whose input was unusable has, as its `input`, a string
            that says why.
    """

    content: list[Block]
    stop_reason: str = "end_turn"
    model: str = ""
    usage: Usage = Usage()
    container: dict[str, Any] | None = None
    stop_details: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        """Its text blocks, joined."""
        return reply_text(self.content)

    def replace(self, **changes: Any) -> "ModelReply":
        """A copy with some fields changed."""
        return msgspec.structs.replace(self, **changes)


class Answer(msgspec.Struct, frozen=True):
    """A reply, with the model that was asked for it and when, by the event loop's clock.

    Attributes:
        is_summed: The reply's `usage` counts its input more than once.
    """

    reply: ModelReply
    model: str
    sent_at: float
    is_summed: bool


def check_reply(reply: ModelReply) -> None:
    """Raise for a malformed reply, which once in the journal would fail every later request."""
    container_id = "" if reply.container is None else reply.container["id"]
    is_sound = (
        type(reply.stop_reason) is str
        and type(reply.model) is str
        and type(container_id) is str
        and isinstance(reply.stop_details, dict | None)
        and all(map(_may_be_sent_back, reply.content))
    )
    if not is_sound:
        raise ValueError("the reply has a field or a block that cannot be sent back")
    check_blocks([b | _REPAIRED_LATER if b["type"] in CALLS else b for b in reply.content])


def _may_be_sent_back(block: Block) -> bool:
    kind = block["type"]
    if kind == "tool_use":
        is_sound = type(block.get("name")) is str
    elif kind in SERVER_CALLS:
        is_sound = is_fresh_id(block.get("id"), ())
    else:
        is_sound = kind not in USERS_BLOCKS
    return is_sound and type(kind) is str and type(block.get("signature") or "") is str
