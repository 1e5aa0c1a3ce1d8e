"""A server's names, schemas and results, in the forms that the Messages API accepts."""

import hashlib
import json
import re
from typing import Any

from mcp import types

from fanloop import ToolError

_NAME_CHARS = 64


def legal_name(*parts: str) -> str:
    """The parts, joined. A name that had to change ends in a hash, so it is unique whatever else is listed."""
    joined = "__".join(parts)
    legal = re.sub(r"[^a-zA-Z0-9_-]", "_", joined)[:_NAME_CHARS]
    if legal and legal == joined and joined.split("__", len(parts) - 1) == list(parts):
        return legal
    return (
        f"{legal[: _NAME_CHARS - 9]}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:8]}"
    )


def legal_schema(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The schema, and the server's name for each argument. One schema that the API refuses would fail every request."""
    schema = {**given, "type": "object"}
    properties = dict(given.get("properties") or {})
    # These are refused at the top level, so the model gets them as prose. The server still enforces them.
    if rules := {word: schema.pop(word) for word in ("allOf", "anyOf", "oneOf") if word in schema}:
        for branch in (
            branch for branches in rules.values() for branch in branches if isinstance(branch, dict)
        ):
            for name in branch.get("properties") or {}:
                properties.setdefault(name, {})
        schema["description"] = (
            f"{given.get('description', '')} Must also satisfy: {json.dumps(rules)}".strip()
        )
    names = {
        name: name if re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) else legal_name(name)
        for name in properties
    }
    schema["properties"] = {names[name]: value for name, value in properties.items()}
    if "required" in schema:
        schema["required"] = [names.get(name, name) for name in schema["required"] or ()]
    return schema, {legal: name for name, legal in names.items()}


def tool_value(result: types.CallToolResult) -> str | list[dict[str, Any]]:
    blocks = [_block(content) for content in result.content]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if result.structured_content is not None and not any(
        isinstance(c, types.TextContent) for c in result.content
    ):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
        blocks.append(_text(texts[-1]))
    if result.is_error:
        raise ToolError(
            "\n".join(texts).strip() or "The MCP server reported an error, and gave no reason."
        )
    return "\n".join(texts) if len(texts) == len(blocks) else blocks


def _block(content: types.ContentBlock) -> dict[str, Any]:
    match content:
        case types.TextContent():
            return _text(content.text)
        case types.ResourceLink():
            return _text(
                f"[link to {content.name}: {content.uri}] {content.description or ''}".strip()
            )
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return _text(f"[{resource.uri}]\n{resource.text}")
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _file(blob.mime_type or "unknown", blob.blob)
        case types.ImageContent() | types.AudioContent():
            return _file(content.mime_type, content.data)
    return _text(f"[content of type {content.type} left out]")


def _file(media_type: str, data: str) -> dict[str, Any]:
    source = {"type": "base64", "media_type": media_type, "data": data}
    if media_type.startswith("image/"):
        return {"type": "image", "source": source}
    if media_type == "application/pdf" and data.startswith("JVBERi"):  # %PDF, in base64
        return {"type": "document", "source": source}
    return _text(f"[a file of type {media_type} was left out: the model cannot read it]")


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
