"""A user's files, and the stand-ins that a client gets for those that it is not sent.

A stand-in names its file by a digest, so a message that comes back with one still has the file.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from ...transcript import Item
from .attachments import CONTEXT, STATE, Block

_GREY_SQUARE = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="96" height="96">'
    '<rect width="96" height="96" fill="#ccc"/></svg>'
)
_STAND_IN = f"data:image/svg+xml,{quote(_GREY_SQUARE)}#fanloop-"


def stand_in(kind: str, data: str) -> dict[str, Any]:
    """The part of a message that takes the place of the file whose base64 is `data`."""
    return {"type": kind, "source": {"type": "url", "value": _url(data)}}


def stored_file(part: Any, items: Iterable[Item]) -> Block | None:
    """The file among a conversation's `items` that `part` stands in for, if there is one."""
    if part.source.type != "url" or not part.source.value.startswith(_STAND_IN):
        return None
    blocks = (block for item in items if item.type == "user" for block in item.content)
    files = filter(is_inline, blocks)
    return next((file for file in files if _url(file["source"]["data"]) == part.source.value), None)


def is_inline(block: Block) -> bool:
    return block["type"] in ("image", "document") and block["source"]["type"] == "base64"


def is_file(block: Block) -> bool:
    """Whether a block of a prompt is neither words nor the client's context or state."""
    return block["type"] != "text" and block.get("title") not in (CONTEXT, STATE)


def _url(data: str) -> str:
    return _STAND_IN + sha256(data.encode(errors="surrogatepass")).hexdigest()[:32]
