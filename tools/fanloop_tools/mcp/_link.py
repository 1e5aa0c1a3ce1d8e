"""The link to one server, which outlives its connections, and how the model hears of faults."""

import binascii
import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
import httpx2
import mcp
import pydantic
from mcp import types

from fanloop import ToolError

from ._connection import Connection, OpenError, Settings, State
from ._listing import ListTooLong
from ._questions import Questions
from ._transports import Http, Transport

T = TypeVar("T")

_NOT_SENT = "The call was not sent."
_MAY_HAVE_RUN = "The call may have taken effect."
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.URL_ELICITATION_REQUIRED)
_FAULTS = (
    ConnectionError,
    mcp.MCPError,
    mcp.InputRequiredRoundsExceededError,
    pydantic.ValidationError,
    binascii.Error,
)
_STATUSES_OF_AN_SSE_SERVER = (400, 404, 405)  # its answers to a greeting in streamable HTTP


class ServerError(ToolError):
    """A server has refused a request, or has failed to answer it.

    In a tool, it fails the call with its message, like any `ToolError`.
    """


class Link:
    """Owns a server's connections, and replaces one that has died or hangs at the next call.

    The last connection takes the calls, and any others are on their way out. A call that the server
    may have read is never sent again.
    """

    def __init__(self, transport: Transport, settings: Settings) -> None:
        self.is_open = False
        self._transport = transport
        self._settings = settings
        self._connections: list[Connection] = []

    async def open(self) -> None:
        """Connect, or raise `ConnectionError`. Call `aclose` even if this fails or is cancelled."""
        self.is_open = True
        try:
            await self._connect(self._transport)
        except OpenError as error:
            await self._fall_back_to_sse(error)

    async def aclose(self) -> None:
        """End every connection, and wait for that even if cancelled."""
        self.is_open = False
        connections = list(self._connections)
        for connection in connections:
            connection.close()
        with anyio.CancelScope(shield=True):
            for connection in connections:
                await connection.wait_until_ended()

    async def request(
        self,
        send: Callable[[mcp.Client], Awaitable[T]],
        questions: Questions | None = None,
        *,
        has_effects: bool = False,
    ) -> T:
        """Await `send`, or raise `ServerError`. Cancellation is passed on to the server."""
        try:
            try:
                return await self._send(send, questions)
            except mcp.SessionNotFoundError:
                # The server has turned the call away unread, so sending it now repeats nothing.
                return await self._send(send, questions)
        except _FAULTS as error:
            reason = self._explain(error, _MAY_HAVE_RUN if has_effects else "")
            raise ServerError(reason.strip()) from error

    async def catch_up(self) -> None:
        """Wait until the tools are as the server has announced so far."""
        connection = self._connections[-1]
        if connection.state is State.READY:
            await connection.changes.catch_up()

    async def _send(
        self, send: Callable[[mcp.Client], Awaitable[T]], questions: Questions | None
    ) -> T:
        await self._connections[-1].retire_if_hung()
        connection = await self._connect(self._transport)
        try:
            return await connection.request(send, questions)
        except mcp.ConnectionClosedError:
            connection.retire()
            raise

    async def _connect(self, transport: Transport) -> Connection:
        """The connection that takes calls, which is a new one if the last has retired."""
        if not self.is_open:
            raise OpenError("it is closed", http_status=None)
        if not self._connections or self._connections[-1].is_retired:
            self._connections = [old for old in self._connections if old.state is not State.ENDED]
            self._connections.append(Connection(transport, self._settings))
        connection = self._connections[-1]
        await connection.wait_until_open()
        return connection

    async def _fall_back_to_sse(self, error: OpenError) -> None:
        """Config files often do not say which transport a URL speaks."""
        first = self._transport
        may_be_sse = error.http_status in _STATUSES_OF_AN_SSE_SERVER
        if may_be_sse and isinstance(first, Http) and not first.sse:
            second = dataclasses.replace(first, sse=True)
            with suppress(OpenError):
                await self._connect(second)
                self._transport = second
                return
        raise ConnectionError(self._cannot_connect(error)) from None

    def _cannot_connect(self, error: OpenError) -> str:
        return f"Cannot connect to MCP server {self._settings.server!r}: {error}."

    def _explain(self, error: Exception, effect: str) -> str:
        server = f"MCP server {self._settings.server!r}"
        match error:
            case OpenError():
                return f"{self._cannot_connect(error)} {_NOT_SENT}"
            case ListTooLong():
                return f"{server} cannot be listed: {error}."
            case mcp.InputRequiredRoundsExceededError():
                return f"{server} asked for input over {error.max_rounds} times. {effect}"
            case mcp.ConnectionClosedError(
                __cause__=httpx2.ConnectError() | httpx2.ConnectTimeout()
            ):
                return f"The connection to {server} was lost. {_NOT_SENT}"
            case mcp.ConnectionClosedError() | ConnectionError():
                return f"The connection to {server} was lost. {effect}"
            case mcp.MCPError() if error.code in _REFUSALS:
                return f"{server} answered with an error: {error}"
            case mcp.MCPError():  # such as a gateway's 504
                return f"{server} answered with an error: {error}\n{effect}"
        return f"{server} answered with a malformed result. {effect}"
