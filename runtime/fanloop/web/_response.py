"""A turn that is a response: open the conversation, refuse or start, relay events, stop, release.

All of it happens when the response is sent, not when it is made, so a response that is dropped
holds nothing. The request's task holds the feed, and one more takes its events to the client.
Beside them, sse-starlette sends the headers and pings, and listens for a disconnect or a shutdown.
"""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from typing import Any, Generic, TypedDict, TypeVar

import anyio
from anyio.abc import TaskGroup
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Agent, Conversation, Event
from .._event_loop import EventLoop
from .._settings import require_at_least
from ..lowlevel import lone_exception
from ..runs import RunsLike, TurnSnapshot
from ._connection import Connection
from ._errors import store_errors, unprocessable
from ._feed import Feed, FeedItem, Submission
from ._owned import ConversationSource, OwnedRun
from ._show import Show
from ._watched import WatchedTurn

Deps = TypeVar("Deps")

_WRITE_BYTES = 2**16
_HEADER_DELAY = 1  # seconds for which the status code waits for a first event, an end or an error


class Options(TypedDict, Generic[Deps], total=False):
    """The keywords that both kinds of response take. `SSEResponse` describes them."""

    deps: Deps
    show: Show
    by: str | None
    ping: float
    send_timeout: float
    shutdown_grace: float


class RunResponse(EventSourceResponse):
    """Owns a feed of events, and the connection that it goes to, while the response is being sent.

    A subclass is a protocol: it says what its request submits, and how an event looks on the wire.
    """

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
        ping: float = 15,
        send_timeout: float = 60,
        shutdown_grace: float = 5,
    ) -> None:
        require_at_least(0.001, send_timeout=send_timeout)
        if not isinstance(by, str | None):
            raise TypeError(f"by takes the signed-in user's name, not a {type(by).__name__}.")
        self._by = by
        self._feed = _feed_for(
            agent, conversation, deps, takes_answers=takes_answers, shows=self._shows
        )
        self._owns_run = isinstance(agent, Agent)
        self._show = show or Show()
        self._patience = math.inf if send_timeout is None else send_timeout
        # A watcher has nothing to finish, and would only delay its turn's hand-over.
        self._shutdown_grace = shutdown_grace if self._owns_run else 0
        self._shutting_down = anyio.Event()
        self._has_status = anyio.Event()
        self._opened = anyio.Event()
        self._released = anyio.Event()
        self._is_open = False
        self._last_chunk = b""
        super().__init__(
            self._body(),
            ping=ping,
            sep="\n",
            data_sender_callable=self._stop_at_shutdown,
            shutdown_event=self._shutting_down,
            shutdown_grace_period=math.inf,  # the stream ends by itself, with the feed's last event
        )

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

    def _shows(self, event: Event) -> bool:
        return self._show.view(event) is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve the request. Cancellation cancels an agent's run, and only detaches from `Runs`."""
        if scope.get("method") == "HEAD":
            return await super().__call__(scope, receive, send)
        self._connection = Connection(scope, send, self._patience, await EventLoop.current())
        self._relaying = anyio.CancelScope()
        # The application's exception handlers do not look inside a group.
        with lone_exception():
            async with anyio.create_task_group() as tasks:
                await self._serve(tasks, scope, receive)
        await self._connection.drain()

    async def _serve(self, tasks: TaskGroup, scope: Scope, receive: Receive) -> None:
        async with AsyncExitStack() as stack:
            with store_errors():
                await self._feed.open(stack)
                submission = await self._submission(Request(scope))
                self._has_events = submission is not None
                if submission:
                    _check(submission)
                    signed = [replace(each, by=self._by) for each in submission.decisions]
                    submission = replace(submission, decisions=signed)
                    await self._feed.start(submission, stack)
            tasks.start_soon(self._respond, scope, receive)
            # To wake the request's own task for an event would resume each middleware's frame.
            with self._relaying, lone_exception():
                async with anyio.create_task_group() as relay:
                    relay.start_soon(self._relay)
            await self._feed.finish()
        self._released.set()

    async def _relay(self) -> None:
        try:
            last = await self._feed.relay(self._write) if self._has_events else ()
            await self._open()
            frames = [await self._encode(event, cursor) for cursor, event in last]
            self._last_chunk = b"".join(frames) + await self._closing()
        except HTTPException:
            if not self._has_status.is_set():  # after that, the stream can only end
                raise

    async def _open(self) -> None:
        self._has_status.set()
        await self._opened.wait()
        self._is_open = True

    async def _write(self, batch: Sequence[FeedItem]) -> None:
        """These sends go past sse-starlette, which would make a cancel scope for each."""
        if not self._is_open:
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
        self._has_status.set()
        respond = Response(status_code=204) if self._has_no_content() else super().__call__
        with self._connection.sending():
            await respond(scope, receive, self._connection.send)
        self._feed.stop()
        self._relaying.cancel()

    async def _body(self) -> AsyncIterator[bytes]:
        """What goes before and after the events that `_write` sends."""
        if opening := self._opening():
            yield opening
        self._opened.set()
        await self._released.wait()
        yield self._last_chunk

    async def _stop_at_shutdown(self) -> None:
        await self._shutting_down.wait()
        await anyio.sleep(self._shutdown_grace)
        self._feed.stop()
        self._connection.hurry()


def _feed_for(
    agent: Agent[Any, Any] | RunsLike,
    conversation: object,
    deps: Any,
    *,
    takes_answers: bool,
    shows: Callable[[Event], bool],
) -> Feed:
    """These are the application's mistakes, so they raise here and do not become a 422."""
    given = type(conversation).__name__
    if isinstance(agent, Agent):
        if not isinstance(conversation, Conversation | AbstractAsyncContextManager):
            raise TypeError(f"conversation takes a Conversation or store.open(id), not a {given}.")
        agent.check_deps(deps)
        return OwnedRun(agent, conversation, deps, takes_answers=takes_answers, shows=shows)
    if not hasattr(agent, "watch"):
        raise TypeError(f"A response takes an Agent or a Runs, not a {type(agent).__name__}.")
    if not isinstance(conversation, str):
        raise TypeError(f"With a Runs, conversation takes the id, not a {given}.")
    if deps is not None:
        raise TypeError("With a Runs, deps are chosen by the function that it runs.")
    return WatchedTurn(agent, conversation)


def _check(submission: Submission) -> None:
    approves = any(decision.kind == "approve" for decision in submission.decisions)
    if (approves or submission.answers_a_question) and submission.prompt is not None:
        raise unprocessable(
            "A new message closes the pending calls. Send it apart from an approval or an answer."
        )
