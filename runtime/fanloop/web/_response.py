"""A turn that is a response: open the conversation, refuse or start, relay events, stop, release.

All of it happens when the response is sent, not when it is made, so a response that is dropped
holds nothing. It takes three tasks. The request's own holds the feed and listens for a disconnect,
one takes the events to the client, and one sends all else: the headers, the pings and the end.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from typing import Any, Generic, TypedDict, TypeVar

import anyio
from anyio.abc import TaskGroup
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .. import Agent, Conversation, Event
from .._event_loop import Cancellable, EventLoop
from .._settings import check_standing, require_at_least
from ..lowlevel import lone_exception
from ..runs import RunsLike, TurnSnapshot
from ._connection import Connection
from ._errors import store_errors, unprocessable
from ._feed import Feed, FeedItem, Submission
from ._owned import ConversationSource, OwnedRun
from ._show import Show
from ._shutdown import SHUTDOWN
from ._watched import WatchedTurn

Deps = TypeVar("Deps")

_WRITE_BYTES = 2**16
_PING_INTERVAL = 15  # seconds
_HEADER_DELAY = 1  # seconds for which the status code waits for a first event, an end or an error
_HEADERS = {"cache-control": "no-store", "connection": "keep-alive", "x-accel-buffering": "no"}
_PING = b": ping\n\n"


class Options(TypedDict, Generic[Deps], total=False):
    """The keywords that both kinds of response take. `SSEResponse` describes them."""

    deps: Deps
    show: Show
    by: str | None
    priority: int | None
    tenant: str | None
    ping: float
    send_timeout: float
    shutdown_grace: float


class RunResponse(Response):
    """Owns a feed of events, and the connection that it goes to, while the response is being sent.

    A subclass is a protocol: it says what its request submits, and how an event looks on the wire.
    """

    media_type = "text/event-stream"
    _loop: EventLoop
    _connection: Connection
    _relaying: anyio.CancelScope
    _has_events: bool

    def __init__(
        self,
        agent: Agent[Any, Any] | RunsLike,
        conversation: ConversationSource | str,
        *,
        takes_answers: bool,
        deps: Any = None,
        show: Show | None = None,
        by: str | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        ping: float = _PING_INTERVAL,
        send_timeout: float = 60,
        shutdown_grace: float = 5,
    ) -> None:
        require_at_least(0.001, send_timeout=send_timeout)
        require_at_least(0, ping=ping, shutdown_grace=shutdown_grace)
        if not isinstance(by, str | None):
            raise TypeError(f"by takes the signed-in user's name, not a {type(by).__name__}.")
        self._by = by
        self._feed = _feed_for(
            agent, conversation, deps, priority, tenant, takes_answers=takes_answers
        )
        self._owns_run = isinstance(agent, Agent)
        self._show = show or Show()
        self._patience = math.inf if send_timeout is None else send_timeout
        grace = math.inf if shutdown_grace is None else shutdown_grace
        # A watcher has nothing to finish, and would only delay its turn's hand-over.
        self._shutdown_grace = grace if self._owns_run else 0
        self._grace_timer: Cancellable | None = None
        self._ping = _PING_INTERVAL if ping is None else ping or math.inf
        self._refusal: HTTPException | None = None
        self._last_chunk = b""
        # As in starlette's own streams, since `Response.__init__` would state a length.
        self.status_code = 200
        self.background = None
        self.init_headers(_HEADERS)

    async def _submission(self, request: Request) -> Submission | None:
        """Read the request, and change nothing. `None` means that it needs no events.

        Raises `HTTPException` for a bad one.
        """
        raise NotImplementedError

    def _opening(self) -> bytes:
        """What is sent before any event."""
        raise NotImplementedError

    async def _encode(self, event: Event | TurnSnapshot, cursor: str | None) -> bytes:
        """What `_show` allows of one event, as it goes on the wire."""
        raise NotImplementedError

    async def _closing(self) -> bytes:
        """What is sent after the last event."""
        raise NotImplementedError

    def _has_no_content(self) -> bool:
        """Whether the answer is a 204 instead of a stream."""
        return False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve the request. Cancellation cancels an agent's run, and only detaches from `Runs`."""
        if scope.get("method") == "HEAD":
            await send(self._start_message())
            await send({"type": "http.response.body", "body": b""})
        else:
            self._loop = await EventLoop.current()
            self._connection = Connection(scope, send, self._patience, self._loop)
            self._relaying = anyio.CancelScope()
            self._has_status = self._loop.flag()
            self._opened = self._loop.flag()
            self._released = self._loop.flag()
            # The application's exception handlers do not look inside a group.
            with lone_exception():
                async with anyio.create_task_group() as tasks:
                    await self._serve(tasks, scope, receive)
            await self._connection.drain()
        if self.background:
            await self.background()

    async def _serve(self, tasks: TaskGroup, scope: Scope, receive: Receive) -> None:
        async with AsyncExitStack() as stack:
            with store_errors():
                await self._feed.open(stack)
                submission = await self._submission(Request(scope))
                self._has_events = submission is not None
                if submission:
                    _check(submission)
                    signed = [replace(each, by=self._by) for each in submission.decisions]
                    submission = replace(submission, decisions=signed, show=self._show)
                    await self._feed.start(submission, stack)
            tasks.start_soon(self._respond, scope, receive)
            # Events get a task of their own, as this one wakes through every middleware's frame.
            with self._relaying, lone_exception():
                async with anyio.create_task_group() as relay:
                    relay.start_soon(self._relay)
                    await self._listen(receive)
            await self._feed.finish()
        self._released.set()

    async def _listen(self, receive: Receive) -> None:
        """Heed a disconnect only after the headers: `BaseHTTPMiddleware` raises without them."""
        await self._opened.wait()
        while (await receive())["type"] != "http.disconnect":
            pass
        self._connection.close()

    async def _relay(self) -> None:
        try:
            last = await self._feed.relay(self._write) if self._has_events else ()
            await self._open()
            frames = [await self._encode(event, cursor) for cursor, event in last]
            self._last_chunk = b"".join(frames) + await self._closing()
        except HTTPException as refusal:
            self._refusal = refusal  # once the status is sent, the stream can only end
            self._has_status.set()
        self._relaying.cancel()

    async def _open(self) -> None:
        """Let `_respond` choose the status, and wait until it has opened the stream."""
        self._has_status.set()
        await self._opened.wait()

    async def _write(self, batch: Sequence[FeedItem]) -> None:
        if not self._opened.is_set():
            await self._open()
        chunk = bytearray()
        for cursor, event in batch:
            chunk += await self._encode(event, cursor)
            if len(chunk) > _WRITE_BYTES:
                await self._connection.write(bytes(chunk))
                chunk.clear()
        if chunk:
            await self._connection.write(bytes(chunk))

    async def _respond(self, scope: Scope, receive: Receive) -> None:
        """Send all but the events, and stop those when the client has gone."""
        with anyio.move_on_after(_HEADER_DELAY):
            await self._has_status.wait()
        if self._refusal:
            raise self._refusal
        with self._connection.sending():
            if self._has_no_content():
                no_content = Response(status_code=204, headers=self.headers)
                await no_content(scope, receive, self._connection.send)
            else:
                with self._loop.get(SHUTDOWN).calling(self._on_shutdown):
                    await self._stream()
        self._feed.stop()
        self._relaying.cancel()

    async def _stream(self) -> None:
        """Send what goes before, between and after the events that `_write` sends."""
        connection = self._connection
        try:
            await connection.send(self._start_message())
            if opening := self._opening():
                await connection.write(opening)
            self._opened.set()
            while not self._released.is_set():
                with anyio.move_on_after(self._ping):
                    await self._released.wait()
                if not self._released.is_set():
                    await connection.write(_PING)
            await connection.write(self._last_chunk)
            await connection.end()
        finally:
            if self._grace_timer:
                self._grace_timer.cancel()

    def _start_message(self) -> Message:
        return {
            "type": "http.response.start",
            "status": self.status_code,
            "headers": self.raw_headers,
        }

    def _on_shutdown(self) -> None:
        self._grace_timer = self._loop.call_later(self._shutdown_grace, self._wind_up)

    def _wind_up(self) -> None:
        """The grace is over. Stop the feed, whose last event then ends the stream."""
        self._feed.stop()
        self._connection.hurry()


def _feed_for(
    agent: Agent[Any, Any] | RunsLike,
    conversation: object,
    deps: Any,
    priority: int | None,
    tenant: str | None,
    *,
    takes_answers: bool,
) -> Feed:
    """These are the application's mistakes, so they raise here and do not become a 422."""
    given = type(conversation).__name__
    if isinstance(agent, Agent):
        if not isinstance(conversation, Conversation | AbstractAsyncContextManager):
            raise TypeError(f"conversation takes a Conversation or store.open(id), not a {given}.")
        if priority is not None or tenant is not None:
            raise TypeError("With an Agent, use agent.replace(priority=..., tenant=...).")
        agent.check_deps(deps)
        return OwnedRun(agent, conversation, deps, takes_answers=takes_answers)
    if not hasattr(agent, "watch"):
        raise TypeError(f"A response takes an Agent or a Runs, not a {type(agent).__name__}.")
    if not isinstance(conversation, str):
        raise TypeError(f"With a Runs, conversation takes the id, not a {given}.")
    if deps is not None:
        raise TypeError("With a Runs, deps are chosen by the function that it runs.")
    check_standing(0 if priority is None else priority, tenant)
    return WatchedTurn(agent, conversation, priority, tenant)


def _check(submission: Submission) -> None:
    approves = any(decision.kind == "approve" for decision in submission.decisions)
    if (approves or submission.answers_a_question) and submission.prompt is not None:
        raise unprocessable(
            "A new message closes the pending calls. Send it apart from an approval or an answer."
        )
