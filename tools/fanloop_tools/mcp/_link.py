"""The link to one server, which outlives its connections, and how the model hears of faults."""

import dataclasses
from contextlib import suppress
from typing import Any

import anyio
import httpx2
import mcp
import pydantic
from mcp import types
from mcp.shared.dispatcher import ProgressFnT

from fanloop import ToolError

from ._connection import Connection, OpenError, State
from ._listing import Listing
from ._transports import Http, Transport

_NOT_SENT = "The call was not sent."
_MAY_HAVE_RUN = "The call may have taken effect."
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
_STATUSES_OF_AN_SSE_SERVER = (400, 404, 405)  # its answers to a greeting in streamable HTTP


class Link:
    """Owns a server's connections, and replaces one that has died or hangs at the next call.

    The last connection takes the calls, and any others are on their way out. A call that the server
    may have read is never sent again.
    """

    def __init__(
        self, name: str, transport: Transport, *, connect_timeout: float, ping_timeout: float
    ) -> None:
        self.is_open = False
        self._name = name
        self._transport = transport
        self._connect_timeout = connect_timeout
        self._ping_timeout = ping_timeout
        self._connections: list[Connection] = []

    async def open(self) -> Listing:
        """Connect, or raise `ConnectionError`. Call `aclose` even if this fails or is cancelled."""
        self.is_open = True
        try:
            connection = await self._connect(self._transport)
        except OpenError as error:
            connection = await self._fall_back_to_sse(error)
        return connection.listing

    async def aclose(self) -> None:
        """End every connection, and wait for that even if cancelled."""
        self.is_open = False
        connections = list(self._connections)
        for connection in connections:
            connection.close()
        with anyio.CancelScope(shield=True):
            for connection in connections:
                await connection.wait_until_ended()

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> types.CallToolResult:
        """Call a tool, or raise `ToolError`. Cancellation is passed on to the server."""
        try:
            try:
                return await self._send(name, arguments, on_progress)
            except mcp.SessionNotFoundError:
                # The server has turned the call away unread, so sending it now repeats nothing.
                return await self._send(name, arguments, on_progress)
        except (ConnectionError, mcp.MCPError, pydantic.ValidationError) as error:
            raise ToolError(self._explain(error)) from error

    async def _send(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> types.CallToolResult:
        await self._connections[-1].retire_if_hung()
        connection = await self._connect(self._transport)
        try:
            return await connection.call(name, arguments, on_progress)
        except mcp.ConnectionClosedError:
            connection.retire()
            raise

    async def _connect(self, transport: Transport) -> Connection:
        """The connection that takes calls, which is a new one if the last has retired."""
        if not self.is_open:
            raise OpenError("it is closed", http_status=None)
        if not self._connections or self._connections[-1].is_retired:
            self._connections = [old for old in self._connections if old.state is not State.ENDED]
            self._connections.append(
                Connection(
                    transport,
                    connect_timeout=self._connect_timeout,
                    ping_timeout=self._ping_timeout,
                )
            )
        connection = self._connections[-1]
        await connection.wait_until_open()
        return connection

    async def _fall_back_to_sse(self, error: OpenError) -> Connection:
        """Config files often do not say which transport a URL speaks."""
        first = self._transport
        may_be_sse = error.http_status in _STATUSES_OF_AN_SSE_SERVER
        if may_be_sse and isinstance(first, Http) and not first.sse:
            second = dataclasses.replace(first, sse=True)
            with suppress(OpenError):
                connection = await self._connect(second)
                self._transport = second
                return connection
        raise ConnectionError(self._cannot_connect(error)) from None

    def _cannot_connect(self, error: OpenError) -> str:
        return f"Cannot connect to MCP server {self._name!r}: {error}."

    def _explain(self, error: Exception) -> str:
        server = f"MCP server {self._name!r}"
        match error:
            case OpenError():
                return f"{self._cannot_connect(error)} {_NOT_SENT}"
            case mcp.ConnectionClosedError(
                __cause__=httpx2.ConnectError() | httpx2.ConnectTimeout()
            ):
                return f"The connection to {server} was lost. {_NOT_SENT}"
            case mcp.ConnectionClosedError() | ConnectionError():
                return f"The connection to {server} was lost. {_MAY_HAVE_RUN}"
            case mcp.MCPError() if error.code in _REFUSALS:
                return f"{server} answered with an error: {error}"
            case mcp.MCPError():  # such as a gateway's 504
                return f"{server} answered with an error: {error}\n{_MAY_HAVE_RUN}"
        return f"{server} answered with a malformed result. {_MAY_HAVE_RUN}"
