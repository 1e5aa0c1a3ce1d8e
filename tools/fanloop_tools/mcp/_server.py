"""A server's settings, and the tools that are made of its list."""

import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from logging import WARNING
from typing import Any, Literal, Self, TextIO

import anyio
import httpx2
import mcp

from fanloop import Call, Context, Tool
from fanloop.lowlevel import log, lone_exception

from ._lines import BOUNDED_UTF8
from ._link import Link
from ._listing import ListedTool, Listing, read_entry
from ._names import legal_arguments, legal_name
from ._results import tool_value
from ._transports import Http, Stdio, Transport

_MIN_PING_SECONDS = 0.5
_MAX_PING_SECONDS = 5.0


class Server:
    """An MCP server: a `command` to start, or a `url`.

    Use it in `async with`, or call `open` and `aclose`, from any task of one event loop and in any
    order among servers. While it is open, its tools stay the same, and a server that dies or hangs
    is restarted by the next call.

    Args:
        name: Its tools are named `name__tool`.
        env: Added to the few harmless variables, such as PATH, that the command inherits.
        stderr: An open file for the command's error output, instead of this process's own.
        sse: The `url` speaks the older SSE transport, so streamable HTTP is not tried first.
        only: The server's names of the tools to offer, instead of all.
        trusted: Believe the server when it marks a tool read-only or idempotent.
        overlap: Let all its calls overlap. Otherwise they keep the model's order, and only those
            that the server marks read-only overlap each other.
        approval: As for `tool`. "writes" asks for all but the read-only tools of a trusted server.
        timeout: As for `tool`, like `background_after`, `limit` and `params`. Each holds for every
            tool by itself.
        connect_timeout: Seconds to start the server and list its tools.

    Attributes:
        left_out: Why each tool that cannot be offered was left out, by the server's name for it.
    """

    def __init__(
        self,
        name: str,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        stderr: TextIO | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        sse: bool = False,
        only: Collection[str] | None = None,
        trusted: bool = False,
        overlap: bool = False,
        approval: bool | Literal["writes"] | Callable[[Call], bool] = False,
        timeout: float | None = None,
        background_after: float | None = None,
        limit: int | None = None,
        params: Mapping[str, Any] | None = None,
        connect_timeout: float = 30,
    ) -> None:
        if isinstance(args, str) or isinstance(only, str):
            raise TypeError("args and only each take a list of strings.")
        if isinstance(approval, str) and approval != "writes":
            raise ValueError(f'approval takes a bool, a predicate or "writes", not {approval!r}.')
        # Checked now, or a mistake of the caller's would be blamed on each of the server's tools.
        Tool(
            lambda: None,
            name=legal_name(name),
            timeout=timeout,
            background_after=background_after,
            limit=limit,
        )

        transport: Transport
        if command and not url:
            process = mcp.StdioServerParameters(
                command=os.fspath(command),
                args=[os.fspath(arg) for arg in args],
                env=dict(env or {}),
                cwd=os.fspath(cwd) if cwd else None,
                encoding=BOUNDED_UTF8,
            )
            transport = Stdio(process, stderr)
        elif url and not command:
            if not url.lower().startswith(("http://", "https://")):
                raise ValueError(
                    f"The url of MCP server {name!r} must begin with http:// or https://."
                )
            transport = Http(url, headers, auth, sse=sse)
        else:
            raise ValueError(f"MCP server {name!r} needs either a command or a url.")

        self.name = name
        self.left_out: dict[str, str] = {}
        self._only = only
        self._trusted = trusted
        self._overlap = overlap
        self._approval = approval
        self._timeout = timeout
        self._background_after = background_after
        self._limit = limit
        self._params = params
        self._tools: list[Tool] | None = None
        self._link = Link(
            name, transport, connect_timeout=connect_timeout, ping_timeout=_ping_timeout(timeout)
        )

    @property
    def tools(self) -> list[Tool]:
        """As listed when the server was opened."""
        if self._tools is None:
            raise RuntimeError(
                f"MCP server {self.name!r} has no tools until it is opened: "
                "use `async with server:`."
            )
        return list(self._tools)

    async def open(self) -> None:
        """Connect and list the tools, or raise `ConnectionError`.

        If this fails or is cancelled, nothing stays open.
        """
        if self._link.is_open:
            raise RuntimeError(
                f"MCP server {self.name!r} is open already. Open it once, and share its tools."
            )
        try:
            listing = await self._link.open()
            # Checking thousands of schemas would stall the event loop.
            self._tools, self.left_out = await anyio.to_thread.run_sync(self._make_tools, listing)
        except BaseException:
            await self.aclose()
            raise
        for name, reason in self.left_out.items():
            log(WARNING, "mcp_tool_left_out", server=self.name, tool=name, reason=reason)

    async def aclose(self) -> None:
        """Fail the calls under way, and end the connection and its process, even if cancelled."""
        await self._link.aclose()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"

    def _make_tools(self, listing: Listing) -> tuple[list[Tool], dict[str, str]]:
        """The tools to offer, and the reason for each that had to be left out."""
        for name in self._only or ():
            if name not in listing:
                raise ValueError(
                    f"MCP server {self.name!r} has no tool {name!r}. It has: {', '.join(listing)}."
                )
        tools = []
        left_out = {}
        for name, entry in listing.items():
            if self._only is not None and name not in self._only:
                continue
            try:
                tools.append(self._make_tool(read_entry(entry)))
            except (ValueError, RecursionError) as error:
                if self._only is not None:
                    raise ValueError(
                        f"Tool {name!r} of MCP server {self.name!r} cannot be offered: {error}"
                    ) from error
                left_out[name] = str(error)
        return tools, left_out

    def _make_tool(self, listed: ListedTool) -> Tool:
        arguments = legal_arguments(listed.input_schema or {})

        async def forward(ctx: Context[Any], /, **given: Any) -> Any:
            async def report(progress: float, total: float | None, message: str | None) -> None:
                ctx.progress({"progress": progress, "total": total, "message": message})

            result = await self._link.call(listed.name, arguments.for_server(given), report)
            return tool_value(result)

        marked_read_only = listed.hints("readOnlyHint")
        read_only = self._trusted and marked_read_only
        return Tool(
            forward,
            name=legal_name(self.name, listed.name),
            description=listed.description or listed.title,
            schema=arguments.schema,
            read_only=read_only,
            idempotent=self._trusted and listed.hints("idempotentHint"),
            # Order needs no trust: a server that lies here only disorders its own work.
            exclusive=not (self._overlap or marked_read_only),
            group=self,
            approval=not read_only if self._approval == "writes" else self._approval,
            timeout=self._timeout,
            background_after=self._background_after,
            limit=self._limit,
            params=self._params,
        )


def _ping_timeout(call_timeout: float | None) -> float:
    """The call after a hang waits for the ping, and should have time left for the restart."""
    if call_timeout is None:
        return _MAX_PING_SECONDS
    return min(max(call_timeout / 2, _MIN_PING_SECONDS), _MAX_PING_SECONDS)


@asynccontextmanager
async def connect(servers: Iterable[Server]) -> AsyncIterator[list[Tool]]:
    """Open servers at once, give all their tools, and close them on leaving.

    If one fails to open, or this is cancelled, all close. The first failure is raised.
    """
    servers = list(servers)
    for name, count in Counter(server.name for server in servers).items():
        if count > 1:
            raise ValueError(
                f"Two servers are named {name!r}, so their tools would be too. Rename one."
            )
    opened: list[Server] = []

    async def open_one(server: Server) -> None:
        try:
            await server.open()
        except Exception:
            if not opening.cancel_scope.cancel_called:
                opening.cancel_scope.cancel()
                raise
        else:
            opened.append(server)

    try:
        with lone_exception():
            async with anyio.create_task_group() as opening:
                for server in servers:
                    opening.start_soon(open_one, server)
        yield [tool for server in servers for tool in server.tools]
    finally:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as closing:
                for server in opened:
                    closing.start_soon(server.aclose)
