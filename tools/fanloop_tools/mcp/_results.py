"""A server's result, as the value of a tool: all of its information, and none of it twice."""

import base64
import json
from contextlib import suppress
from email.message import Message
from typing import Any, TypeAlias

from mcp import types

from fanloop import ToolError
from fanloop.lowlevel import content_text

Block: TypeAlias = dict[str, Any]

_PDF_IN_BASE64 = "JVBERi"  # %PDF
_LONG_CHARS = 200  # a shorter string costs less to repeat than to explain


def tool_value(result: types.CallToolResult) -> str | list[Block]:
    """Text, or blocks if the result has images or PDFs. Raises `ToolError` for an error result."""
    blocks = [as_block(content) for content in result.content]
    data = result.structured_content
    if data is not None and not _holds(result.content, data):
        payloads = {_payload(content) for content in result.content}
        blocks.append(_text(json.dumps(_without(payloads, data), ensure_ascii=False)))
    if result.is_error:
        reason = content_text(blocks).strip()
        raise ToolError(reason or "The MCP server reported an error, and gave no reason.")
    if all(block["type"] == "text" for block in blocks):
        return content_text(blocks)
    return blocks


def _holds(contents: list[types.ContentBlock], data: Any) -> bool:
    """Whether the content says all that the structured content does."""
    if not contents:
        return False
    if data == {}:
        return True
    spellings = [_spellings(content) for content in contents]
    candidates = [data]
    if isinstance(data, dict) and len(data) == 1:
        candidates.extend(data.values())  # servers wrap a plain value, as in {"result": 5}
    for value in candidates:
        whole = _canonical(value)
        if any(whole in each for each in spellings):
            return True
        is_a_block_for_each_item = (
            isinstance(value, list)
            and len(value) == len(spellings)
            and all(_canonical(item) in each for item, each in zip(value, spellings, strict=True))
        )
        if is_a_block_for_each_item:
            return True
    return False


def _spellings(content: types.ContentBlock) -> set[str]:
    """The JSON values that a block stands for: itself, its payload, and the JSON in its text."""
    payload = _payload(content)
    spellings = {
        _canonical(content.model_dump(mode="json", by_alias=True, exclude_none=True)),
        _canonical(payload),
    }
    between_braces = payload[payload.find("{") : payload.rfind("}") + 1]
    for text in {payload, between_braces}:
        with suppress(ValueError, RecursionError):
            spellings.add(_canonical(json.loads(text)))
    return spellings


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _payload(content: types.ContentBlock) -> str:
    """A block's text, or its file as base64."""
    match content:
        case types.TextContent(text=text):
            return text
        case types.ImageContent(data=data) | types.AudioContent(data=data):
            return data
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=data)):
            return data
    return ""


def _without(payloads: set[str], data: Any) -> Any:
    """The data, with a note in place of each long string that a block carries already."""
    if isinstance(data, dict):
        return {key: _without(payloads, value) for key, value in data.items()}
    if isinstance(data, list):
        return [_without(payloads, item) for item in data]
    if isinstance(data, str) and len(data) >= _LONG_CHARS:
        is_data_url = data.startswith("data:")
        if data in payloads or (is_data_url and data.partition(",")[2] in payloads):
            return "[given above]"
    return data


def as_block(content: types.ContentBlock) -> Block:
    """Content as the Messages API takes it."""
    match content:
        case types.TextContent():
            return _text(content.text)
        case types.ResourceLink():
            link = f"[link to {content.name}: {content.uri}] {content.description or ''}"
            return _text(link.strip())
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return _text(f"[{resource.uri}]\n{resource.text}")
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            block = _file(blob.mime_type or "application/octet-stream", blob.blob)
            return _text(f"[{blob.uri}]\n{block['text']}") if block["type"] == "text" else block
        case types.ImageContent() | types.AudioContent():
            return _file(content.mime_type, content.data)
    return _text(f"[content of type {content.type} left out]")


def _file(content_type: str, data: str) -> Block:
    """An image, a PDF or text. Servers often label the last two as plain bytes."""
    header = Message()
    header["content-type"] = content_type
    media_type = header.get_content_type()
    if media_type.startswith("image/") and media_type != "image/svg+xml":
        return {"type": "image", "source": _source(media_type, data)}
    if data.startswith(_PDF_IN_BASE64):
        return {"type": "document", "source": _source("application/pdf", data)}
    # One stray byte must not cost the model a file that is declared as text.
    errors = "backslashreplace" if media_type.startswith("text/") else "strict"
    with suppress(ValueError, LookupError):
        text = base64.b64decode(data).decode(header.get_content_charset("utf-8-sig"), errors)
        if "\0" not in text:
            return _text(text)
    return _text(f"[a file of type {content_type} was left out: the model cannot read it]")


def _source(media_type: str, data: str) -> dict[str, str]:
    return {"type": "base64", "media_type": media_type, "data": data}


def _text(text: str) -> Block:
    return {"type": "text", "text": text}
