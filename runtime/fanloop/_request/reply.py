"""A whole reply, as model middleware sees it."""

from typing import Any

import msgspec

from .._journal.content import SERVER_CALLS, Block, reply_text
from .._journal.repair import is_fresh_id
from .._journal.shapes import check_blocks
from .._usage import Usage


class ModelReply(msgspec.Struct, frozen=True):
    """A reply before it enters the conversation.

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


def check_reply(reply: ModelReply) -> None:
    """Raise for a malformed reply, which once in the journal would fail every later request."""
    container_id = "" if reply.container is None else reply.container["id"]
    is_sound = (
        _are_text(reply.stop_reason, reply.model, container_id)
        and isinstance(reply.stop_details, dict | None)
        and all(map(_may_be_sent_back, reply.content))
    )
    if not is_sound:
        raise ValueError("the reply has a field or a block that cannot be sent back")
    # A call's id and input are repaired later, so they may be anything here.
    check_blocks([{**b, "id": "", "input": {}} if _is_call(b) else b for b in reply.content])


def _is_call(block: Block) -> bool:
    return block["type"] == "tool_use" or block["type"] in SERVER_CALLS


def _may_be_sent_back(block: Block) -> bool:
    kind = block["type"]
    if kind in ("tool_result", "document"):
        return False
    if kind == "tool_use" and not _are_text(block.get("name")):
        return False
    if kind in SERVER_CALLS and not is_fresh_id(block.get("id"), ()):
        return False
    return _are_text(kind, block.get("signature") or "")


def _are_text(*values: object) -> bool:
    return all(type(value) is str for value in values)
