"""A server's list of tools: bounded in size, and read so that a bad entry spoils only itself."""

from typing import Any, TypeAlias

import mcp
import msgspec
from mcp.client import MCPMessage, SendNext
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

Listing: TypeAlias = dict[str, Any]
"""Each tool's entry by its name, as the server sent it."""

_MAX_TOOLS = 10_000
_MAX_BYTES = 16_000_000
_ENTRY_KEY = "fanloop/entry"


class ListedTool(msgspec.Struct, frozen=True, rename="camel"):
    """The parts of an entry that fanloop uses."""

    name: str
    title: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    annotations: Any = None
    execution: Any = None

    def hints(self, hint: str) -> bool:
        """Whether the server gives this hint, such as `readOnlyHint`."""
        return isinstance(self.annotations, dict) and self.annotations.get(hint) is True


def read_entry(entry: Any) -> ListedTool:
    """The tool that an entry describes. Raises `ValueError` if it cannot be offered."""
    try:
        listed = msgspec.convert(entry, ListedTool)
    except msgspec.ValidationError as error:
        raise ValueError(f"its entry in the server's list is malformed: {error}") from None
    match listed.execution:
        case {"taskSupport": "required"}:
            raise ValueError("it runs only as an MCP task, which fanloop does not support")
    return listed


async def list_tools(client: mcp.Client) -> Listing:
    """Read every page from a client that has the `wrap_entries` middleware.

    Raises `ConnectionError` for a list that is too long. Cancellation discards what was read.
    """
    listing: Listing = {}
    if client.server_capabilities.tools is None:
        return listing
    size = 0
    cursor: str | None = None
    seen_cursors: set[str | None] = set()
    while cursor not in seen_cursors:  # ends at the second None, or when the pages go in a circle
        seen_cursors.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except mcp.MCPError as error:
            if cursor != "" or error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
                raise
            break  # this server meant the empty cursor as the end of its list
        cursor = page.next_cursor  # opaque, so the empty string is a cursor like any other
        entries = {tool.name: tool.meta[_ENTRY_KEY] for tool in page.tools if tool.meta}
        listing |= entries
        size += len(msgspec.json.encode([entries, cursor]))
        if len(listing) > _MAX_TOOLS or size > _MAX_BYTES:
            raise ConnectionError(
                f"its list is over the limit of {_MAX_TOOLS:,} tools or {_MAX_BYTES // 10**6} MB"
            )
    return listing


async def wrap_entries(request: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """Client middleware that carries each listed entry, untouched, inside a valid one.

    The `mcp` client would refuse a whole page over one entry, such as one with `"required": false`.
    """
    result = await call_next(request)
    if request.method == "tools/list" and isinstance(result.get("tools"), list):
        return {**result, "tools": [_wrap(entry) for entry in result["tools"]]}
    return result


def _wrap(entry: Any) -> dict[str, Any]:
    name = entry.get("name") if isinstance(entry, dict) else None
    properties = {}
    match entry:
        # The client reads these to learn which arguments go into HTTP headers.
        case {"inputSchema": {"properties": dict(given)}}:
            properties = {key: value for key, value in given.items() if isinstance(value, dict)}
    return {
        "name": name if isinstance(name, str) else "(unnamed)",
        "inputSchema": {"type": "object", "properties": properties},
        "_meta": {_ENTRY_KEY: entry},
    }
