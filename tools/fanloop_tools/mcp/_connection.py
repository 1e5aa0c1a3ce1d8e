"""One connection to a server, from its handshake to its end.

The `mcp` client holds task groups, which must be left in order, by the task that entered them. So
each connection lives in a task of its own, and callers only signal it.
"""

import contextvars
import enum
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import mcp
from mcp import types
from mcp.client.streamable_http import MCP_SESSION_ID
from mcp.shared.dispatcher import ProgressFnT

from fanloop.lowlevel import lone_exception, spawn_detached

from ._listing import Listing, list_tools, wrap_entries
from ._transports import Http, Streams, Transport

_GOODBYE_SECONDS = 10  # longer than `mcp` takes to ask, terminate and kill a process


class State(enum.Enum):
    """A connection only moves down this list, and may skip steps."""

    DIALING = enum.auto()  # the transport is opening
    GREETING = enum.auto()  # the handshake, and the list of tools
    READY = enum.auto()
    DRAINING = enum.auto()  # it takes no calls, and closes when those under way have ended
    CLOSING = enum.auto()
    ENDED = enum.auto()


class OpenError(ConnectionError):
    """A connection never became ready. The message is a clause that quotes no secret."""

    def __init__(self, cause: str, http_status: int | None) -> None:
        super().__init__(cause)
        self.http_status = http_status


class _Ping:
    """The question whether a server is hung, which is asked after a call was given up."""

    def __init__(self) -> None:
        self.wanted = anyio.Event()
        self.settled = anyio.Event()
        self.deadline = math.inf


class Connection:
    """Owns a process or an HTTP session, and the task that holds it, which starts at once.

    A connection is never reopened. Once it is retired, the server needs a new one.
    """

    def __init__(self, transport: Transport, *, connect_timeout: float, ping_timeout: float):
        self.state = State.DIALING
        self.listing: Listing = {}
        self._transport = transport
        self._connect_timeout = connect_timeout
        self._connect_deadline = anyio.current_time() + connect_timeout
        self._ping_timeout = ping_timeout
        self._client: mcp.Client | None = None  # set if it ever became ready
        self._failure = "it was closed meanwhile"  # why it never did
        self._http_status: int | None = None  # of the last request, if that failed
        self._calls_under_way = 0
        self._ping = _Ping()
        self._opened_or_failed = anyio.Event()
        self._ended = anyio.Event()
        # Cancelling the inner scope lets the transport say goodbye. The outer one cuts that short.
        self._session_scope = anyio.CancelScope(deadline=self._connect_deadline)
        self._transport_scope = anyio.CancelScope(deadline=self._connect_deadline)
        # The call that happens to reconnect must not lend its variables to all later calls.
        spawn_detached(self._live, name="fanloop MCP connection", context=contextvars.Context())

    @property
    def is_retired(self) -> bool:
        """Whether it will take no more calls."""
        return self.state in (State.DRAINING, State.CLOSING, State.ENDED)

    async def wait_until_open(self) -> None:
        """Raises `OpenError` if it never becomes ready. Cancellation ends only the wait."""
        if not self._opened_or_failed.is_set():
            await self._opened_or_failed.wait()
        if self._client is None:
            raise OpenError(self._failure, self._http_status)

    async def retire_if_hung(self) -> None:
        """Wait for the answer to a ping, if one is out. Cancellation ends only the wait.

        This is judged when the next call needs the server, so that one which was merely busy, and
        has caught up since, keeps its state.
        """
        ping = self._ping
        if ping.wanted.is_set() and not self.is_retired:
            with anyio.CancelScope(deadline=ping.deadline):
                await ping.settled.wait()
            if not ping.settled.is_set():
                self.retire()

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> types.CallToolResult:
        """Call a tool. Cancellation is passed on to the server, which is then pinged."""
        assert self._client is not None
        self._calls_under_way += 1
        try:
            return await self._client.call_tool(name, arguments, progress_callback=on_progress)
        except anyio.get_cancelled_exc_class():
            if not self._ping.wanted.is_set():
                self._ping.deadline = anyio.current_time() + self._ping_timeout
                self._ping.wanted.set()
            raise
        finally:
            self._calls_under_way -= 1
            if self.state is State.DRAINING and not self._calls_under_way:
                self.close()

    def retire(self) -> None:
        """Take no more calls, and close once those under way have ended."""
        if self.state is State.READY:
            self.state = State.DRAINING
            if not self._calls_under_way:
                self.close()

    def close(self) -> None:
        """Begin to close, which fails the calls under way."""
        if self.state in (State.CLOSING, State.ENDED):
            return
        goodbye = 0 if self.state is State.DIALING else _GOODBYE_SECONDS
        self.state = State.CLOSING
        self._ping.settled.set()
        self._session_scope.cancel()
        self._transport_scope.deadline = anyio.current_time() + goodbye

    async def wait_until_ended(self) -> None:
        """Return when the process or session is gone. Cancellation ends only the wait."""
        await self._ended.wait()

    async def _live(self) -> None:
        try:
            with lone_exception(), self._transport_scope:
                async with self._transport.open(self._note_response) as streams:
                    try:
                        await self._hold_session(streams)
                    finally:
                        self.close()
            if self._client is None and anyio.current_time() >= self._connect_deadline:
                self._failure = f"it was not ready within {self._connect_timeout:g} s"
        except Exception as error:
            self._failure = self._explain(error)
        finally:
            self.state = State.ENDED
            self._opened_or_failed.set()
            self._ended.set()

    async def _hold_session(self, streams: Streams) -> None:
        if self.state is not State.DIALING:
            return
        self.state = State.GREETING
        self._transport_scope.deadline = math.inf
        with self._session_scope:
            async with mcp.Client(
                self._watched(streams),
                mode="legacy" if self._is_sse else "auto",
                cache=None,
                middleware=[wrap_entries],
                # A call that has taken effect must not become an error over its result's form.
                validate_tool_results=False,
            ) as client:
                self.listing = await list_tools(client)
                if self.state is State.GREETING:
                    self.state = State.READY
                    self._client = client
                    self._session_scope.deadline = math.inf
                    self._opened_or_failed.set()
                    await self._send_pings(client)

    async def _send_pings(self, client: mcp.Client) -> None:
        while True:
            await self._ping.wanted.wait()
            # A refusal is a sign of life too, and the protocol of 2026 has no ping.
            with suppress(mcp.MCPError, ValueError):
                await client.session.send_request(types.PingRequest(), types.EmptyResult)
            self._ping.settled.set()
            self._ping = _Ping()

    @asynccontextmanager
    async def _watched(self, streams: Streams) -> AsyncIterator[Streams]:
        """The same streams, watched for their end, so that a death between calls costs no call.

        The client itself reports a dead server only by failing a call.
        """
        incoming, outgoing = streams
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await send.send(message)
                self.retire()

        with send, receive:
            async with anyio.create_task_group() as group:
                group.start_soon(relay)
                yield receive, outgoing
                group.cancel_scope.cancel()

    @property
    def _is_sse(self) -> bool:
        return isinstance(self._transport, Http) and self._transport.sse

    def _note_response(self, response: httpx2.Response) -> None:
        if response.request.method != "POST" and not self._is_sse:
            return  # a server need not offer a stream of its own, or the end of a session
        self._http_status = response.status_code if response.is_error else None
        if self._is_sse and response.is_error:
            self._failure = f"it answered with HTTP status {response.status_code}"
            self.close()  # the SSE client sends nothing more, and would leave its calls waiting
        # The protocol asks for 404 when a session is gone, but many servers say 400.
        if response.status_code in (400, 404) and MCP_SESSION_ID in response.request.headers:
            self.retire()

    def _explain(self, error: Exception) -> str:
        if self._http_status:
            return f"it answered with HTTP status {self._http_status}"
        if isinstance(error, mcp.ConnectionClosedError) and not error.__cause__:
            return "it ended before it was ready; its own error output may say why"
        if isinstance(error, mcp.MCPError | OSError):
            return str(error)
        return type(error).__name__  # its message may quote a header or a URL
