"""Checks the blocks that users and tools supply, so that one bad file cannot fail a request.

A pass over a file holds the interpreter's lock, and so stalls the event loop even from a thread.
Each file therefore gets one pass, by msgspec, whose base64 is faster than Python's.
"""

import io
import re
from typing import Any

import imagesize  # type: ignore[import-untyped]
import msgspec

from .content import Block, as_blocks, is_blank, text_block
from .shapes import check_blocks

# The API's limits on an image, counted as base64.
IMAGE_CHARS = 10 * 2**20
CLOUD_IMAGE_CHARS = 5 * 2**20  # on Bedrock and Vertex
_IMAGE_PIXELS = 8000
_PROMPT_DEPTH = 64

IMAGE_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
# For each type of source, the field that must not be empty.
_SOURCE_FIELDS = {
    "base64": "data",
    "text": "data",
    "content": "content",
    "url": "url",
    "file": "file_id",
}


def prompt_blocks(prompt: Any, image_chars: int = IMAGE_CHARS) -> list[Block]:
    """A prompt as blocks. Raises for one that the API would refuse, so that it is never stored."""
    blocks = as_blocks(prompt, "The prompt", _PROMPT_DEPTH)
    for block in blocks:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str) or kind in ("tool_result", "tool_use"):
            raise TypeError(
                "A prompt is text, or a list of content blocks. For messages, use from_messages()."
            )
        if kind == "text" and not isinstance(block.get("text"), str):
            raise TypeError("A prompt's text block needs a `text` that is a string.")
        if problem := repair_block(block, image_chars):
            raise ValueError(f"The prompt's {kind} {problem}.")
    blocks = [block for block in blocks if not is_blank(block)]
    if not blocks:
        raise ValueError("The prompt is empty. To resume a conversation, give no prompt.")
    check_blocks(blocks)
    return blocks


def image_block(data: bytes, image_chars: int) -> Block:
    """The block for an image file, or a note that says why the API would refuse it."""
    source = {"type": "base64", "data": msgspec.to_builtins(data)}
    block = {"type": "image", "source": source}
    problem = _repair_image(source, data, image_chars)
    return left_out(block, problem) if problem else block


def left_out(block: Block, problem: str) -> Block:
    """The note that stands in a block's place. `problem` completes "it ..."."""
    return text_block(f"[{block['type']} left out: it {problem}]")


def repair_block(block: Block, image_chars: int = IMAGE_CHARS) -> str | None:
    """Repair a user's or a tool's block in place, or say why the API would refuse it."""
    source = block.get("source")
    inner = source.get("content") if isinstance(source, dict) else block.get("content")
    parts = [part for part in inner if isinstance(part, dict)] if isinstance(inner, list) else []
    for part in parts:
        part.pop("cache_control", None)  # only the markers of whole blocks are counted

    kind = block["type"]
    if kind == "search_result":
        has_text = parts and all(str(part.get("text") or "").strip() for part in parts)
        return None if has_text else "has no text"
    if kind not in ("image", "document"):
        return None
    if not isinstance(source, dict) or not _is_usable(source, kind):
        return "has no usable source"
    if source["type"] != "base64":
        return None
    return _repair_file(source, kind, image_chars)


def _is_usable(source: dict[str, Any], kind: str) -> bool:
    field = _SOURCE_FIELDS.get(str(source.get("type")))
    if field is None or not source.get(field):
        return False
    return kind == "document" or source["type"] not in ("text", "content")


def _repair_file(source: dict[str, Any], kind: str, image_chars: int) -> str | None:
    data = _decoded(source["data"])
    if data is None and isinstance(source["data"], str):
        source["data"] = "".join(source["data"].split())
        data = _decoded(source["data"])
    if data is None:
        return "is not valid base64"
    if kind == "document":
        source["media_type"] = "application/pdf"
        return None if b"%PDF-" in data[:1024] else "is not a PDF"
    return _repair_image(source, data, image_chars)


def _decoded(text: object) -> bytes | None:
    if not isinstance(text, str):
        return None
    try:
        return msgspec.convert(text, bytes)
    except msgspec.ValidationError:
        return None


def _repair_image(source: dict[str, Any], data: bytes, image_chars: int) -> str | None:
    """Set the media type of `source`, which holds `data`, or say why the API would refuse it."""
    size = len(source["data"])
    if size > image_chars:
        return f"is {size:,} bytes as base64, over the limit of {image_chars:,}"
    signature = IMAGE_SIGNATURE.match(data)
    if signature is None:
        return "is not PNG, JPEG, GIF or WebP"
    sides = imagesize.get(io.BytesIO(data))
    if min(sides) <= 0:
        return "is damaged"
    if max(sides) > _IMAGE_PIXELS:
        return f"is over {_IMAGE_PIXELS} pixels on a side"
    source["media_type"] = f"image/{signature.lastgroup}"
    return None
