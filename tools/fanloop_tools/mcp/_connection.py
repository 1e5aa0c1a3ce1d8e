"""One connection to a server, from its handshake to its end.

The `mcp` client holds task groups, which must be left in order, by the task that entered them. So
each connection lives in a task of its own, and callers only signal it.
"""

import contextvars
import enum
import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import anyio
import httpx2
import mcp
from mcp import types
from mcp.client import NotificationFilter
from mcp.client.streamable_http import MCP_SESSION_ID
from mcp.shared.message import SessionMessage

from fanloop.lowlevel import lone_exception, spawn_detached

from ._changes import Changes
from ._listing import Listing, Offer, wrap_entries
from ._origins import Origins
from ._questions import Questions
from ._transports import Http, Streams, Transport

T = TypeVar("T")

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


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What all connections to one server have in common.

    Attributes:
        on_offer: Is awaited before a connection takes calls, and after its tools have changed.
    """

    server: str
    connect_timeout: float
    ping_timeout: float
    elicitation: bool
    on_offer: Callable[[Offer], Awaitable[None]]


class _Incoming:
    """A transport's incoming stream, as the client reads it.

    Its end is reported at once, so that a death between calls costs no call. The client itself
    reports a dead server only by failing one.

    Attributes:
        last_context: The client handles the last message in this context, if there is one.
    """

    def __init__(self, stream: Any, origins: Origins, on_end: Callable[[], None]) -> None:
        self.last_context: contextvars.Context | None = None
        self._stream = stream
        self._origins = origins
        self._on_end = on_end

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """The transport closes its own stream."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            message = await anext(self._stream)
        except StopAsyncIteration:
            self._on_end()
            raise
        match message:
            case SessionMessage(message=types.JSONRPCRequest(method="elicitation/create")):
                # An HTTP response is read in the context of the task that sent its request.
                arrived_in = getattr(self._stream, "last_context", None)
                self.last_context = self._origins.context_for(arrived_in)
            case _:
                self.last_context = None
        return message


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

    def __init__(self, transport: Transport, settings: Settings) -> None:
        self.state = State.DIALING
        self._transport = transport
        self._settings = settings
        self._connect_deadline = anyio.current_time() + settings.connect_timeout
        self._origins = Origins(settings.server, self.retire)
        self.changes = Changes(
            settings.server,
            is_one_stream=self._is_sse or not isinstance(transport, Http),
            timeout=settings.connect_timeout,
        )
        self._client: mcp.Client | None = None  # set if it ever became ready
        self._failure = "it was closed meanwhile"  # why it never did
        self._http_status: int | None = None  # of the last request, if that failed
        self._has_stream_ended = False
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
        has caught up since, keeps its state. A server that waits for a person is not judged.
        """
        ping = self._ping
        if ping.wanted.is_set() and not self.is_retired and not self._origins.is_asking:
            with anyio.CancelScope(deadline=ping.deadline):
                await ping.settled.wait()
            if not ping.settled.is_set() and not self._origins.is_asking:
                self.retire()

    async def request(
        self, send: Callable[[mcp.Client], Awaitable[T]], questions: Questions | None
    ) -> T:
        """Await `send`. Cancellation is passed on to the server, which is then pinged."""
        assert self._client is not None
        try:
            with self._origins.track(questions):
                return await self._send(send, self._client)
        finally:
            self.changes.note_result()
            if questions and questions.has_asked:  # the server may have read no ping meanwhile
                self._ping.deadline = anyio.current_time() + self._settings.ping_timeout
            if self.state is State.DRAINING and not self._origins:
                self.close()

    async def _send(self, send: Callable[[mcp.Client], Awaitable[T]], client: mcp.Client) -> T:
        try:
            return await send(client)
        except anyio.get_cancelled_exc_class():
            self._origins.note_abandoned()
            if not self._ping.wanted.is_set():
                self._ping.deadline = anyio.current_time() + self._settings.ping_timeout
                self._ping.wanted.set()
            raise
        except RuntimeError as error:
            if self.state in (State.CLOSING, State.ENDED):  # between two rounds, or two pages
                raise ConnectionError from error
            raise

    def retire(self) -> None:
        """Take no more calls, and close once those under way have ended."""
        if self.state is State.READY:
            self.state = State.DRAINING
            if not self._origins:
                self.close()

    def close(self) -> None:
        """Begin to close, which fails the calls under way."""
        if self.state in (State.CLOSING, State.ENDED):
            return
        goodbye = 0 if self.state is State.DIALING else _GOODBYE_SECONDS
        self.state = State.CLOSING
        self._ping.settled.set()
        self._session_scope.cancel()
        self._origins.close_questions()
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
                self._failure = f"it was not ready within {self._settings.connect_timeout:g} s"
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
        incoming, outgoing = streams
        watched: Any = _Incoming(incoming, self._origins, self._note_end)
        with self._session_scope:
            async with (
                mcp.Client(
                    nullcontext((watched, outgoing)),
                    mode="legacy" if self._is_sse else "auto",
                    cache=None,
                    middleware=[wrap_entries, NotificationFilter(self.changes.filter)],
                    elicitation_callback=(
                        self._origins.answer if self._settings.elicitation else None
                    ),
                    # A call that has taken effect must not become an error over its result's form.
                    validate_tool_results=False,
                ) as client,
                anyio.create_task_group() as tasks,
            ):
                listing = await self.changes.read_first(client, tasks)
                self._session_scope.deadline = math.inf
                await self._pass_on(client, listing)
                if self.state is State.GREETING:
                    self.state = State.READY
                    self._client = client
                    tasks.start_soon(self.changes.follow, client, partial(self._pass_on, client))
                    self._opened_or_failed.set()
                    if self._has_stream_ended:  # while its tools were being made
                        self.retire()
                    await self._send_pings(client)

    async def _pass_on(self, client: mcp.Client, listing: Listing) -> None:
        if not self.is_retired:
            has_resources = client.server_capabilities.resources is not None
            await self._settings.on_offer(Offer(listing, client.instructions or "", has_resources))

    async def _send_pings(self, client: mcp.Client) -> None:
        while True:
            await self._ping.wanted.wait()
            # A refusal is a sign of life too, and the protocol of 2026 has no ping.
            with suppress(mcp.MCPError, ValueError):
                await client.session.send_request(types.PingRequest(), types.EmptyResult)
            self._ping.settled.set()
            self._ping = _Ping()

    def _note_end(self) -> None:
        self._has_stream_ended = True
        self._origins.close_questions()
        self.retire()

    @property
    def _is_sse(self) -> bool:
        return isinstance(self._transport, Http) and self._transport.sse

    def _note_response(self, response: httpx2.Response) -> None:
        if response.request.method != "POST" and not self._is_sse:
            if response.request.method == "GET" and response.is_success:
                self.changes.note_stream_opened()
            return  # a server need not offer a stream of its own, or the end of a session
        self._http_status = response.status_code if response.is_error else None
        if self._is_sse and response.is_error:
            self._failure = f"it answered with HTTP status {response.status_code}"
            self.close()  # the SSE client sends nothing more, and would leave its calls waiting
        if response.is_server_error:
            self._origins.note_abandoned()  # a gateway may have given up on a server that works on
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
