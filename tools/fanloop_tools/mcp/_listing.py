"""A server's lists, bounded in size. In that of its tools, a bad entry spoils only itself."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import mcp
import msgspec
import pydantic_core
from mcp import types
from mcp.client import MCPMessage, SendNext

Page = TypeVar("Page", bound=types.PaginatedResult)
Entry = TypeVar("Entry")

Listing: TypeAlias = dict[str, Any]
"""Each tool's entry by its name, as the server sent it."""

_MAX_TOOLS = 10_000
_MAX_ENTRIES = 100_000  # of any other list
_MAX_BYTES = 16_000_000
_ENTRY_KEY = "fanloop/entry"


class ListTooLong(ConnectionError):
    """The message is a clause about the server."""


class Offer(msgspec.Struct, frozen=True):
    """What a server offers at one time."""

    listing: Listing
    instructions: str
    has_resources: bool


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
    """Read every page from a client that has the `wrap_entries` middleware."""
    if client.server_capabilities.tools is None:
        return {}

    def unwrapped(page: types.ListToolsResult) -> list[tuple[str, Any]]:
        return [(tool.name, tool.meta[_ENTRY_KEY]) for tool in page.tools if tool.meta]

    return dict(await _read_pages(client.list_tools, unwrapped, "tools", _MAX_TOOLS))


async def list_resources(client: mcp.Client, enough: float = math.inf) -> list[types.Resource]:
    if client.server_capabilities.resources is None:
        return []
    fetch = client.list_resources
    return await _read_pages(fetch, lambda page: page.resources, "resources", enough=enough)


async def list_templates(client: mcp.Client) -> list[types.ResourceTemplate]:
    if client.server_capabilities.resources is None:
        return []
    fetch = client.list_resource_templates
    try:
        return await _read_pages(fetch, lambda page: page.resource_templates, "templates")
    except mcp.MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return []  # no capability says whether a server with resources has templates


async def list_prompts(client: mcp.Client) -> list[types.Prompt]:
    if client.server_capabilities.prompts is None:
        return []
    return await _read_pages(client.list_prompts, lambda page: page.prompts, "prompts")


async def _read_pages(
    fetch: Callable[..., Awaitable[Page]],
    entries_of: Callable[[Page], list[Entry]],
    noun: str,
    limit: int = _MAX_ENTRIES,
    enough: float = math.inf,
) -> list[Entry]:
    """Read to the end, or until there are `enough` entries. Raises `ListTooLong`."""
    entries: list[Entry] = []
    size = 0
    cursor: str | None = None
    seen_cursors: set[str | None] = set()
    # The list ends at the second None, or when its pages go in a circle.
    while cursor not in seen_cursors and len(entries) < enough:
        seen_cursors.add(cursor)
        try:
            page = await fetch(cursor=cursor)
        except mcp.MCPError as error:
            if cursor != "" or error.code in (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT):
                raise
            break  # this server meant the empty cursor as the end of its list
        cursor = page.next_cursor  # opaque, so the empty string is a cursor like any other
        new_entries = entries_of(page)
        entries += new_entries
        size += len(pydantic_core.to_json([new_entries, cursor], exclude_none=True))
        if len(entries) > limit or size > _MAX_BYTES:
            raise ListTooLong(
                f"its list is over the limit of {limit:,} {noun} or {_MAX_BYTES // 10**6} MB"
            )
    return entries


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
