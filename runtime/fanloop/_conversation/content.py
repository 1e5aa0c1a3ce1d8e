"""Turns prompts and tool results into content that the API accepts."""

import base64
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import imagesize  # type: ignore[import-untyped]
import pydantic_core
from pydantic import BaseModel

Block: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Block]

# The API's limits on an image. The room for a round's media keeps a request under Bedrock's 20 MB.
IMAGE_CHARS = 5 * 2**20
IMAGE_PIXELS = 8000
MEDIA_CHARS = 16_000_000

_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
_SOURCES = {"base64": "data", "text": "data", "content": "content", "url": "url", "file": "file_id"}
# Required fields with their types, and optional ones. Anything else is the tool's data, however like a block it looks.
_RESULT_BLOCKS: dict[str, tuple[dict[str, type], set[str]]] = {
    "text": ({"text": str}, {"citations"}),
    "image": ({"source": dict}, {"transformations"}),
    "document": ({"source": dict}, {"citations", "context", "title"}),
    "search_result": ({"content": list, "source": str, "title": str}, {"citations"}),
    "tool_reference": ({"tool_name": str}, set()),
}


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def text_of(blocks: list[Block]) -> str:
    return "".join([block["text"] for block in blocks if block["type"] == "text"])


def content_text(content: str | Sequence[Mapping[str, Any]]) -> str:
    """A result's content as plain text, a line for each block. An image reads `[image]`."""
    if isinstance(content, str):
        return content
    return "\n".join(str(block.get("text", f"[{block['type']}]")) for block in content)


def encodable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def plain(value: Any) -> Any:
    """A copy of some content as JSON data, with the SDK's objects as the dicts that they came from."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, Mapping):
        return {encodable(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [plain(item) for item in value]
    if isinstance(value, BaseModel):
        return plain(
            value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        )
    return pydantic_core.to_jsonable_python(value)


def as_blocks(content: Any) -> list[Any]:
    """A copy of text, a block, or a list of either, as a list of blocks."""
    items = items if isinstance(items := plain(content), list) else [items]
    return [text_block(item) if isinstance(item, str) else item for item in items]


def prompt_blocks(prompt: Any) -> list[Block]:
    """Raises for a prompt that the API would refuse, so that it never enters a conversation."""
    try:
        blocks = as_blocks(prompt)
    except RecursionError:
        raise ValueError("The prompt is nested too deeply.") from None
    for block in blocks:
        if (
            not isinstance(block, dict)
            or "type" not in block
            or block["type"] in ("tool_result", "tool_use")
        ):
            raise TypeError(
                "A prompt is text, or a list of content blocks. For messages, use from_messages()."
            )
        if block["type"] == "text" and not isinstance(block.get("text"), str):
            raise TypeError("A prompt's text block needs a `text` that is a string.")
        if problem := mend_block(block):
            raise ValueError(f"The prompt's {block['type']} {problem}.")
    if not (blocks := [block for block in blocks if not is_blank(block)]):
        raise ValueError("The prompt is empty. To resume a conversation, give no prompt.")
    return blocks


def is_blank(block: Block) -> bool:
    return block["type"] == "text" and not (block.get("text") or "").strip()


def mend_block(block: Block) -> str | None:
    """Mend a user's or a tool's block in place, or say why the API would refuse it."""
    is_image, source = block["type"] == "image", block.get("source")
    inner = source.get("content") if isinstance(source, dict) else block.get("content")
    parts = [part for part in inner if isinstance(part, dict)] if isinstance(inner, list) else []
    for part in parts:
        part.pop("cache_control", None)  # only the markers of whole blocks are counted
    if block["type"] == "search_result" and not (
        parts and all(str(part.get("text") or "").strip() for part in parts)
    ):
        return "has no text"
    if block["type"] not in ("image", "document"):
        return None
    needs = _SOURCES.get(str(source.get("type"))) if isinstance(source, dict) else None
    if not (source and needs and source.get(needs)) or (
        is_image and source["type"] in ("text", "content")
    ):
        return "has no usable source"
    if source["type"] != "base64":
        return None
    try:
        if is_image and len(source["data"]) > IMAGE_CHARS:
            return f"is {len(source['data']):,} bytes as base64, over the limit of {IMAGE_CHARS:,}"
        source["data"] = "".join(source["data"].split())
        data = base64.b64decode(source["data"], validate=True)
    except (TypeError, ValueError, AttributeError):
        return "is not valid base64"
    if not is_image:
        source["media_type"] = "application/pdf"
        return None if b"%PDF-" in data[:1024] else "is not a PDF"
    if not (match := _IMAGE.match(data)):
        return "is not PNG, JPEG, GIF or WebP"
    if min(sides := imagesize.get(io.BytesIO(data))) <= 0:
        return "is damaged"
    source["media_type"] = f"image/{match.lastgroup}"
    return f"is over {IMAGE_PIXELS} pixels on a side" if max(sides) > IMAGE_PIXELS else None


def result_content(
    value: Any, is_error: bool, chars: int, media: int = MEDIA_CHARS
) -> tuple[Content, int, int]:
    """A tool's value as content, within `chars` of text and `media` of files; and how much of each it took."""
    if isinstance(value, bytes | bytearray):
        value = _from_bytes(bytes(value))
    if not isinstance(value, str):
        blocks = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(each, str) or _is_block(each) for each in blocks) and any(
            map(_is_block, blocks)
        ):
            return _fit_blocks(as_blocks(blocks), is_error, chars, media)
        value = _to_json(value)
    text = encodable(cut(value, chars))
    return (text if text.strip() else json.dumps(text)), min(len(value), chars), 0


def cut(text: str, chars: int) -> str:
    """Keep both ends: a log's verdict comes last."""
    if len(text) <= chars:
        return text
    tail = chars // 5
    marker = f"\n[cut: {len(text) - chars:,} of {len(text):,} characters are missing here]\n"
    return text[: chars - tail] + marker + text[len(text) - tail :]


def _is_block(value: Any) -> bool:
    if (
        not isinstance(value, dict)
        or not isinstance(kind := value.get("type"), str)
        or kind not in _RESULT_BLOCKS
    ):
        return False
    required, optional = _RESULT_BLOCKS[kind]
    known = value.keys() <= {"type", "cache_control", *required, *optional}
    return known and all(
        isinstance(value.get(name), expected) for name, expected in required.items()
    )


def _fit_blocks(
    blocks: list[Block], is_error: bool, chars: int, media: int
) -> tuple[Content, int, int]:
    kept: list[Block] = []
    text_used = media_used = missing = 0
    for block in blocks:
        block.pop("cache_control", None)
        if is_blank(block):
            continue
        kind, room = block["type"], chars - text_used
        is_file = kind in ("image", "document") and block["source"].get("type") == "base64"
        size = len(block["text"] if kind == "text" else pydantic_core.to_json(block))
        problem = "is not allowed in an error result" if is_error and kind != "text" else None
        problem = problem or mend_block(block)
        if not problem and is_file and size > media - media_used:
            problem = f"is {size:,} bytes, more than this round has room for"
        if problem or kind == "text":
            text = f"[{kind} left out: it {problem}]" if problem else block["text"]
            block, size, is_file = text_block(cut(text, room)), len(text), False
            if room:
                size = min(size, room)
        if is_file:
            media_used += size
        elif size <= room:
            text_used += size
        else:
            missing += size
            continue
        kept.append(block)
    if missing:
        kept.append(text_block(f"[cut: blocks of {missing:,} characters are missing]"))
    return kept or '""', text_used, media_used


def _from_bytes(data: bytes) -> str | Block:
    if _IMAGE.match(data):
        return {
            "type": "image",
            "source": {"type": "base64", "data": base64.b64encode(data).decode()},
        }
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"{len(data)} bytes, as base64: {base64.b64encode(data).decode()}"


def _to_json(value: Any) -> str:
    try:
        return pydantic_core.to_json(value, fallback=str).decode()
    except pydantic_core.PydanticSerializationError:
        # It holds a lone surrogate, or bytes that are not text.
        return json.dumps(
            value,
            default=partial(pydantic_core.to_jsonable_python, bytes_mode="base64", fallback=str),
        )


def json_data(value: Any) -> Any:
    """Any value as JSON data, for an event."""
    try:
        return plain(json.loads(_to_json(value), parse_constant=str))
    except Exception:
        return f"<{type(value).__name__}>"
