"""A server's resources, as a program reads them and as the model does."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

import mcp
from mcp import types

from fanloop import ToolError

from ._listing import ListedTool, list_resources, list_templates
from ._results import Block, as_block, tool_value

_PAGE = 100
_SHOWN = {"uri", "uri_template", "name", "description", "mime_type", "size"}
_DESCRIPTION_CHARS = 200


@dataclass(frozen=True)
class ResourcePart:
    """What a resource holds. Most have one part, and a folder may have one for each file.

    Attributes:
        data: Text, or the bytes of any other file.
        block: The same for a prompt: text, an image, a PDF, or a note if the model cannot read it.
    """

    uri: str
    mime_type: str | None
    data: str | bytes = field(repr=False)
    block: Block = field(repr=False)


async def read_parts(client: mcp.Client, uri: str) -> list[ResourcePart]:
    result = await client.read_resource(uri)
    return [_part(contents) for contents in result.contents]


def _part(contents: types.TextResourceContents | types.BlobResourceContents) -> ResourcePart:
    data: str | bytes
    if isinstance(contents, types.TextResourceContents):
        data = contents.text
    else:
        data = base64.b64decode(contents.blob)
    block = as_block(types.EmbeddedResource(resource=contents))
    return ResourcePart(contents.uri, contents.mime_type, data, block)


def lister_entry(server: str) -> ListedTool:
    """The model's tool for `list_for_model`."""
    offset = {"type": "integer", "minimum": 0, "description": "How many entries to skip."}
    return ListedTool(
        name="list_resources",
        description=(
            f"List the resources, such as files and records, of the MCP server {server!r}. "
            "A uriTemplate stands for many resources: fill in its {variables} to get a URI."
        ),
        input_schema={"type": "object", "properties": {"offset": offset}},
        annotations={"readOnlyHint": True},
    )


def reader_entry(server: str) -> ListedTool:
    """The model's tool for `read_for_model`."""
    return ListedTool(
        name="read_resource",
        description=(
            f"Read a resource of the MCP server {server!r}. "
            "Its URI may come from the server's list, from a template, or from a link in a result."
        ),
        input_schema={
            "type": "object",
            "properties": {"uri": {"type": "string"}},
            "required": ["uri"],
        },
        annotations={"readOnlyHint": True},
    )


async def list_for_model(client: mcp.Client, given: dict[str, Any]) -> str:
    """One page of the templates and resources, with a line of JSON for each."""
    offset = given.get("offset", 0)
    if not isinstance(offset, int) or offset < 0:
        raise ToolError("offset must be a whole number, 0 or more.")
    end = offset + _PAGE
    entries: list[types.Resource | types.ResourceTemplate] = []
    entries += await list_templates(client)
    entries += await list_resources(client, enough=end + 1)
    lines = [_line(entry) for entry in entries[offset:end]]
    if len(entries) > end:
        lines.append(f"[There are more: call again with offset={end}.]")
    return "\n".join(lines) or f"The list has {len(entries)} entries."


async def read_for_model(client: mcp.Client, given: dict[str, Any]) -> str | list[Block]:
    uri = given.get("uri")
    if not isinstance(uri, str):
        raise ToolError("uri must be a string.")
    result = await client.read_resource(uri)
    content: list[types.ContentBlock] = [
        types.EmbeddedResource(resource=contents) for contents in result.contents
    ]
    return tool_value(types.CallToolResult(content=content)) or "The resource is empty."


def _line(entry: types.Resource | types.ResourceTemplate) -> str:
    fields = entry.model_dump(mode="json", by_alias=True, include=_SHOWN, exclude_none=True)
    if entry.description:
        fields["description"] = entry.description[:_DESCRIPTION_CHARS]
    return json.dumps(fields, ensure_ascii=False)
