"""A turn that is a response: open the conversation, refuse or start, relay events, stop, release.

All of it happens when the response is sent, not when it is made, so a response that is dropped
holds nothing. The request's task holds the feed, and a second task reads it and writes to the
client.
"""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import replace
from typing import Any, Generic, TypedDict, TypeVar

import anyio
from anyio.abc import TaskGroup
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import Agent, Conversation, Event
from .._settings import require_at_least
from ..lowlevel import lone_exception
from ..runs import RunsLike, TurnSnapshot
from ._connection import Connection
from ._errors import store_errors, unprocessable
from ._feed import Feed, Submission
from ._owned import ConversationSource, OwnedRun
from ._show import Show
from ._watched import WatchedTurn

Deps = TypeVar("Deps")

_WRITE_BYTES = 2**16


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
        self._feed = _feed_for(agent, conversation, deps, takes_answers=takes_answers)
        self._owns_run = isinstance(agent, Agent)
        self._show = show or Show()
        self._patience = math.inf if send_timeout is None else send_timeout
        # A watcher has nothing to finish, and would only delay its turn's hand-over.
        self._shutdown_grace = shutdown_grace if self._owns_run else 0
        self._shutting_down = anyio.Event()
        self._relay_ended = anyio.Event()
        self._released = anyio.Event()
        super().__init__(
            self._chunks(),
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve the request. Cancellation cancels an agent's run, and only detaches from `Runs`."""
        if scope.get("method") == "HEAD":
            return await super().__call__(scope, receive, send)
        self._connection = Connection(scope, send, self._patience)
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
                    await self._feed.start(submission, stack, tasks)
            if self._has_no_content():
                await Response(status_code=204)(scope, receive, self._connection.send)
                return
            tasks.start_soon(self._relay, scope, receive)
            await self._relay_ended.wait()
            await self._feed.finish()
        self._released.set()

    async def _relay(self, scope: Scope, receive: Receive) -> None:
        # An OSError is a client that has gone, or that was dropped for not reading.
        with suppress(OSError):
            await super().__call__(scope, receive, self._connection.send)
        self._feed.stop()
        self._relay_ended.set()

    async def _chunks(self) -> AsyncIterator[bytes]:
        """The response's body, with one write for all the events that are ready."""
        feed = self._feed
        if opening := self._opening():
            yield opening
        chunk = bytearray()
        if self._has_events:
            async for cursor, event in feed:
                chunk += await self._encode(event, cursor)
                is_due = len(chunk) > _WRITE_BYTES or not feed.buffered
                if chunk and is_due and not feed.is_ending:
                    yield bytes(chunk)
                    chunk.clear()
        chunk += await self._closing()
        self._relay_ended.set()
        await self._released.wait()
        yield bytes(chunk)

    async def _stop_at_shutdown(self) -> None:
        await self._shutting_down.wait()
        await anyio.sleep(self._shutdown_grace)
        self._feed.stop()
        self._connection.hurry()


def _feed_for(
    agent: Agent[Any, Any] | RunsLike, conversation: object, deps: Any, *, takes_answers: bool
) -> Feed:
    """These are the application's mistakes, so they raise here and do not become a 422."""
    given = type(conversation).__name__
    if isinstance(agent, Agent):
        if not isinstance(conversation, Conversation | AbstractAsyncContextManager):
            raise TypeError(f"conversation takes a Conversation or store.open(id), not a {given}.")
        agent.check_deps(deps)
        return OwnedRun(agent, conversation, deps, takes_answers=takes_answers)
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
