"""What a server offers now, with the tools that are made of its list."""

from collections.abc import Callable, Collection, Sequence
from logging import WARNING
from typing import TypeAlias

import anyio

from fanloop import Tool
from fanloop.lowlevel import log

from ._listing import ListedTool, Listing, Offer, read_entry

_Made: TypeAlias = dict[str, tuple[ListedTool, Tool]]  # by the server's name for the tool


class Catalog:
    """Owns a server's tools. One that has not changed stays the same object.

    Args:
        resource_tools: Are offered after the server's own, if it has resources.

    Attributes:
        offer: The latest, once the server has been opened.
        tools: In the order in which they came when they last changed.
    """

    def __init__(
        self,
        server: str,
        make_tool: Callable[[ListedTool], Tool],
        *,
        only: Collection[str] | None,
        resource_tools: Sequence[Tool],
    ) -> None:
        self.offer: Offer | None = None
        self.left_out: dict[str, str] = {}
        self._server = server
        self._make_tool = make_tool
        self._only = only
        self._resource_tools = resource_tools
        self._made: _Made = {}
        self.tools: list[Tool] = []
        self._newest: Offer | None = None

    async def update(self, offer: Offer) -> None:
        self._newest = offer
        # Checking thousands of schemas would stall the event loop.
        made, left_out = await anyio.to_thread.run_sync(self._make_tools, offer.listing)
        if offer is not self._newest:
            return  # a new connection has overtaken this one
        for name, reason in left_out.items():
            if self.left_out.get(name) != reason:
                log(WARNING, "mcp_tool_left_out", server=self._server, tool=name, reason=reason)
        tools = [tool for _, tool in made.values()]
        if offer.has_resources:
            tools += self._resource_tools
        if set(tools) != set(self.tools):  # a new order alone is not worth the prompt cache
            self.tools = tools
        self.offer = offer
        self.left_out = left_out
        self._made = made

    def check_only(self) -> None:
        """Raises `ValueError` if a tool that was asked for by name is not offered."""
        assert self.offer is not None
        listing = self.offer.listing
        for name in self._only or ():
            if name not in listing:
                raise ValueError(
                    f"MCP server {self._server!r} has no tool {name!r}. "
                    f"It has: {', '.join(listing)}."
                )
            if name in self.left_out:
                raise ValueError(
                    f"Tool {name!r} of MCP server {self._server!r} cannot be offered: "
                    f"{self.left_out[name]}"
                )

    def _make_tools(self, listing: Listing) -> tuple[_Made, dict[str, str]]:
        """The tools to offer, and the reason for each that had to be left out."""
        made = {}
        left_out = {}
        for name, entry in listing.items():
            if self._only is not None and name not in self._only:
                continue
            try:
                listed = read_entry(entry)
                known = self._made.get(name)
                if known is None or known[0] != listed:
                    known = (listed, self._make_tool(listed))
                made[name] = known
            except (ValueError, RecursionError) as error:
                left_out[name] = str(error)
        return made, left_out
