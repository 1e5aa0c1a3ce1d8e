"""A run that is a response: lease the conversation, refuse or start, relay events, stop, release.

All of it happens when the response is sent, not when it is made, so a response that is dropped
holds nothing. The request's task holds the conversation and the run. A second task reads the run
and writes to the client, so a slow client holds the run back. If that task ends early, the first
reads the rest.
"""

import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

import anyio
from anyio.abc import TaskGroup
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .. import (
    Agent,
    Conversation,
    ConversationBusy,
    Decision,
    Event,
    InvalidOutput,
    Refused,
    Run,
    StoreError,
)
from .._log import log
from .._settings import require_at_least
from ..lowlevel import lone_exception
from ._client import Client
from ._errors import unprocessable
from ._show import Show, View

Deps = TypeVar("Deps")
ConversationSource = Conversation | AbstractAsyncContextManager[Conversation]

_WRITE_BYTES = 2**16


class Options(TypedDict, Generic[Deps], total=False):
    """The keywords that both kinds of response take. docs/web.md describes them."""

    deps: Deps
    show: Show
    ping: float
    send_timeout: float
    shutdown_grace: float


@dataclass(frozen=True)
class Submission:
    """What a request asks of its conversation, whatever the protocol. No prompt resumes it."""

    prompt: Any
    decisions: Sequence[Decision]


class RunResponse(EventSourceResponse):
    """Owns one run, and its conversation's lease, for as long as the response is being sent.

    A subclass is a protocol: it says what its request submits, and how an event looks on the wire.
    """

    _run: Run[Any]
    _run_id: str
    _client: Client

    def __init__(
        self,
        agent: Agent[Any, Any],
        conversation: ConversationSource,
        *,
        deps: Any = None,
        show: Show | None = None,
        ping: float = 15,
        send_timeout: float = 60,
        shutdown_grace: float = 5,
    ) -> None:
        # These are the application's mistakes, so they raise here and do not become a 422.
        if not isinstance(agent, Agent):
            raise TypeError(
                "A response takes the Agent and starts the run itself, "
                f"not a {type(agent).__name__}."
            )
        if not isinstance(conversation, Conversation | AbstractAsyncContextManager):
            raise TypeError(
                "conversation takes a Conversation or store.open(id), "
                f"not a {type(conversation).__name__}."
            )
        agent.check_deps(deps)
        require_at_least(0.001, send_timeout=send_timeout)
        self._agent = agent
        self._source = conversation
        self._deps = deps
        self._show = show or Show()
        self._patience = math.inf if send_timeout is None else send_timeout
        self._shutdown_grace = shutdown_grace
        self._in_resumed_round = False
        self._stop_wanted = False
        self._shutting_down = anyio.Event()
        self._relay_ended = anyio.Event()
        self._released = anyio.Event()
        super().__init__(
            self._chunks(),
            ping=ping,
            sep="\n",
            data_sender_callable=self._stop_at_shutdown,
            shutdown_event=self._shutting_down,
            shutdown_grace_period=math.inf,  # the stream ends by itself, with the run's last event
        )

    def _submission(self, conversation: Conversation) -> Submission:
        """Read the request, and change nothing. Raises `HTTPException` for a bad one."""
        raise NotImplementedError

    def _encode(self, view: View) -> bytes:
        """One event as it goes on the wire."""
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve the request. Cancellation cancels the run, and releases the conversation."""
        if scope.get("method") == "HEAD":
            return await super().__call__(scope, receive, send)
        self._client = Client(scope, send, self._patience)
        # The application's exception handlers do not look inside a group.
        with lone_exception():
            async with anyio.create_task_group() as tasks:
                await self._serve(tasks, scope, receive)
        await self._client.drain()

    async def _serve(self, tasks: TaskGroup, scope: Scope, receive: Receive) -> None:
        async with AsyncExitStack() as stack:
            try:
                conversation = await self._open(stack)
                self._run = await self._start(stack, conversation)
            except ConversationBusy as error:
                raise HTTPException(
                    409, "The conversation is in use by another request.", {"Retry-After": "1"}
                ) from error
            except StoreError as error:
                log(logging.ERROR, "conversation_unavailable", error)
                raise HTTPException(503, "The conversation could not be read or saved.") from error
            tasks.start_soon(self._relay, scope, receive)
            await self._relay_ended.wait()
            await self._read_the_rest()
        self._released.set()

    async def _open(self, stack: AsyncExitStack) -> Conversation:
        if isinstance(self._source, Conversation):
            return self._source
        try:
            return await stack.enter_async_context(self._source)
        except (TypeError, ValueError) as error:
            raise unprocessable("The conversation cannot be opened: check its id.") from error

    async def _start(self, stack: AsyncExitStack, conversation: Conversation) -> Run[Any]:
        """Check the whole request, and only then record its decisions and start its run."""
        submission = self._submission(conversation)
        approves = any(decision.kind == "approve" for decision in submission.decisions)
        if approves and submission.prompt is not None:
            raise unprocessable(
                "A new message closes the pending calls. Send it apart from an approval."
            )
        self._in_resumed_round = submission.prompt is None
        try:
            run = self._agent.stream(submission.prompt, conversation=conversation, deps=self._deps)
            if submission.decisions:
                await conversation.decide(*submission.decisions)
        except (TypeError, ValueError) as error:
            raise unprocessable(str(error)) from error
        try:
            return await stack.enter_async_context(run)
        except ValueError as error:
            raise unprocessable(str(error)) from error

    async def _relay(self, scope: Scope, receive: Receive) -> None:
        # An OSError is a client that has gone, or that was dropped for not reading.
        with suppress(OSError):
            await super().__call__(scope, receive, self._client.send)
        self._stop()
        self._relay_ended.set()

    async def _chunks(self) -> AsyncIterator[bytes]:
        """The response's body, with one write for all the events that are ready."""
        chunk = bytearray()
        async for event in self._run:
            self._follow(event)
            if view := self._show.view(event):
                chunk += self._encode(view)
            if event.type == "run_finished":
                break
            if event.type == "run_paused":
                continue
            if len(chunk) > _WRITE_BYTES or (chunk and not self._run.buffered):
                yield bytes(chunk)
                chunk.clear()
        self._relay_ended.set()
        # A client may answer a pause or the end at once, so the conversation must be free by then.
        await self._released.wait()
        yield bytes(chunk)

    async def _read_the_rest(self) -> None:
        try:
            async for event in self._run:
                self._follow(event)
        except Exception as error:
            # The client is told by the last event, and no caller is left to raise it to.
            may_quote_the_reply = isinstance(error, InvalidOutput | Refused)
            details = None if may_quote_the_reply else error
            name = type(error).__name__
            log(logging.ERROR, "run_failed", details, run_id=self._run_id, error=name)

    async def _stop_at_shutdown(self) -> None:
        await self._shutting_down.wait()
        await anyio.sleep(self._shutdown_grace)
        self._stop()
        self._client.hurry()

    def _stop(self) -> None:
        """Cancel the run, but let the calls that it resumes finish: somebody has approved them."""
        self._stop_wanted = True
        if not self._in_resumed_round:
            self._run.cancel()

    def _follow(self, event: Event) -> None:
        self._run_id = event.run_id
        if self._in_resumed_round and event.type in ("request_started", "round_finished"):
            self._in_resumed_round = False
            if self._stop_wanted:
                self._run.cancel()
