"""A server's settings, its tools, and the connection that they share."""

import os
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal, Self, TextIO, cast

import anyio
import httpx2
import mcp
from mcp import types
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from fanloop import Call, Context, Tool, ToolError

from ._connection import Connection
from ._translate import legal_name, legal_schema, tool_value

_EVENT_BYTES = 48_000_000  # the default, 1 MB, is less than a screenshot


class Server:
    """An MCP server: a `command` to start, or the `url` of one that speaks streamable HTTP.

    Use it in `async with`, or call `open` and `aclose`, from any task of one event loop and in any order among servers.

    Args:
        name: Its tools are named `name__tool`.
        env: Added to the few harmless variables, such as PATH, that the command inherits.
        stderr: An open file for the command's error output, instead of this process's own.
        only: The server's names of the tools to offer, instead of all.
        trusted: Believe the server when it marks a tool read-only or idempotent.
        approval: As for `tool`. "writes" asks for all but the read-only tools of a trusted server.
        timeout: As for `tool`, like `limit` and `params`. Each holds for every tool by itself.
        connect_timeout: Seconds to start the server and list its tools.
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
        only: Collection[str] | None = None,
        trusted: bool = False,
        approval: bool | Literal["writes"] | Callable[[Call], bool] = False,
        timeout: float | None = None,
        limit: int | None = None,
        params: Mapping[str, Any] | None = None,
        connect_timeout: float = 30,
    ) -> None:
        if bool(command) == bool(url):
            raise ValueError(f"MCP server {name!r} needs either a command or a url.")
        if url and not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"The url of MCP server {name!r} must begin with http:// or https://.")
        if isinstance(args, str) or isinstance(only, str):
            raise TypeError("args and only each take a list of strings.")
        if isinstance(approval, str) and approval != "writes":
            raise ValueError(f'approval takes a bool, a predicate or "writes", not {approval!r}.')
        self.name = name
        if command:
            process = mcp.StdioServerParameters(
                command=os.fspath(command),
                args=[os.fspath(arg) for arg in args],
                env=dict(env or {}),
                cwd=os.fspath(cwd) if cwd else None,
            )
            # A notebook replaces sys.stderr with an object that a process cannot write to.
            self._transport: Any = lambda _: mcp.stdio_client(
                process, stderr or cast(TextIO, sys.__stderr__)
            )
        else:
            self._transport = partial(_http, str(url), headers, auth)
        self._only, self._trusted, self._approval, self._connect_timeout = (
            only,
            trusted,
            approval,
            connect_timeout,
        )
        self._options: dict[str, Any] = {"timeout": timeout, "limit": limit, "params": params}
        self._tools: list[Tool] | None = None
        self._is_open = False
        self._connections: list[Connection] = []  # the last takes calls; any others are closing

    @property
    def tools(self) -> list[Tool]:
        """As listed when the server was opened."""
        if self._tools is None:
            raise RuntimeError(
                f"MCP server {self.name!r} has no tools until it is opened: use `async with server:`."
            )
        return list(self._tools)

    async def open(self) -> None:
        """Connect and list the tools, or raise `ConnectionError`. If it fails or is cancelled, nothing stays open."""
        if self._is_open:
            raise RuntimeError(
                f"MCP server {self.name!r} is open already. Open it once, and share its tools."
            )
        self._is_open = True
        try:
            listing = (await self._connected()).listing
            if unknown := sorted(set(self._only or ()) - listing.keys()):
                raise ValueError(
                    f"MCP server {self.name!r} has no tool {unknown[0]!r}. It has: {', '.join(listing)}."
                )
            self._tools = [
                self._tool(each)
                for each in listing.values()
                if self._only is None or each.name in self._only
            ]
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """Fail the calls under way, and end the connection and its process. They end even if this is cancelled."""
        await _close([self])

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"

    async def _connected(self) -> Connection:
        if not self._is_open:
            raise ConnectionError(f"MCP server {self.name!r} is closed.")
        if not self._connections or self._connections[-1].retired:
            self._connections = [each for each in self._connections if not each.ended.is_set()]
            self._connections.append(Connection(self._transport, self._connect_timeout))
        connection = self._connections[-1]
        if not connection.settled.is_set():
            await connection.settled.wait()
        if connection.failure:
            raise ConnectionError(
                f"Cannot connect to MCP server {self.name!r}: {connection.failure}."
            )
        return connection

    def _tool(self, listed: types.Tool) -> Tool:
        schema, names = legal_schema(listed.input_schema)
        hints = (self._trusted and listed.annotations) or types.ToolAnnotations()

        async def forward(ctx: Context[Any], /, **arguments: Any) -> Any:
            async def report(progress: float, total: float | None, message: str | None) -> None:
                ctx.progress({"progress": progress, "total": total, "message": message})

            arguments = {names.get(name, name): value for name, value in arguments.items()}
            return tool_value(await self._call(listed.name, arguments, report))

        return Tool(
            forward,
            name=legal_name(self.name, listed.name),
            description=listed.description or listed.title,
            schema=schema,
            read_only=bool(hints.read_only_hint),
            idempotent=bool(hints.idempotent_hint),
            approval=not hints.read_only_hint if self._approval == "writes" else self._approval,
            **self._options,
        )

    async def _call(
        self, name: str, arguments: dict[str, Any], report: Any, again: bool = True
    ) -> types.CallToolResult:
        try:
            connection = await self._connected()
        except ConnectionError as error:
            raise ToolError(f"{error} The call was not sent.") from error
        try:
            return await connection.call(name, arguments, report)
        except mcp.ConnectionClosedError as error:
            connection.retire()
            unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            effect = "The call was not sent." if unsent else "The call may have taken effect."
            raise ToolError(
                f"The connection to MCP server {self.name!r} was lost. {effect}"
            ) from error
        except mcp.MCPError as error:
            # A server that has forgotten the session turns the call away unread, so sending it now repeats nothing.
            if isinstance(error, mcp.SessionNotFoundError) and again:
                return await self._call(name, arguments, report, again=False)
            raise ToolError(f"MCP server {self.name!r} answered with an error: {error}") from error


@asynccontextmanager
async def connect(servers: Iterable[Server]) -> AsyncIterator[list[Tool]]:
    """Open servers at once, give all their tools, and close them on leaving. If one fails to open, all close."""
    servers = list(servers)
    for name, count in Counter(server.name for server in servers).items():
        if count > 1:
            raise ValueError(
                f"Two servers are named {name!r}, so their tools would be too. Rename one."
            )
    opened: list[Server] = []
    errors: list[Exception] = []

    async def open_one(server: Server) -> None:
        try:
            await server.open()
            opened.append(server)
        except Exception as error:
            errors.append(error)
            group.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as group:
            for server in servers:
                group.start_soon(open_one, server)
        if errors:
            raise errors[0]
        yield [each for server in servers for each in server.tools]
    finally:
        await _close(opened)


async def _close(servers: list[Server]) -> None:
    connections = [each for server in servers for each in server._connections]
    for server in servers:
        server._is_open = False
    for connection in connections:
        connection.close()
    with anyio.CancelScope(shield=True):
        for connection in connections:
            await connection.ended.wait()


@asynccontextmanager
async def _http(
    url: str, headers: Mapping[str, str] | None, auth: httpx2.Auth | None, connection: Connection
) -> AsyncIterator[Any]:
    async def note(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            connection.http_status = response.status_code if response.is_error else None
            # The protocol asks for 404 when a session is gone, but many servers say 400.
            if response.status_code in (400, 404) and MCP_SESSION_ID in response.request.headers:
                connection.retire()

    make_client = partial(
        httpx2.AsyncClient,
        headers=headers,
        auth=auth,
        timeout=httpx2.Timeout(None, connect=10),  # each call has its own
        limits=httpx2.Limits(
            max_connections=None, max_keepalive_connections=20, keepalive_expiry=2
        ),
        event_hooks={"response": [note]},
    )
    async with (
        await anyio.to_thread.run_sync(make_client) as client,  # it loads certificates
        streamable_http_client(
            url,
            http_client=client,
            max_sse_event_size=_EVENT_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams
