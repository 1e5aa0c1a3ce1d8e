"""The life of a run that is a response: lease the conversation, refuse or start, relay events, stop, release.

All of it happens when the response is sent, not when it is made, so a response that is dropped holds nothing.
The request's task holds the conversation and the run. A second task reads the run and writes to the client, so a slow
client holds the run back; if that task ends early, the first reads the rest.
"""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar

import anyio
from anyio.abc import TaskGroup
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .. import Agent, Conversation, ConversationBusy, Event, InvalidOutput, Refused, Run, StoreError
from .._log import log
from ._show import Show

Source = Conversation | AbstractAsyncContextManager[Conversation]

_WRITE_BYTES = 2**16
D = TypeVar("D")


class Options(TypedDict, Generic[D], total=False):
    deps: D
    show: Show
    ping: float
    send_timeout: float
    shutdown_grace: float


class RunResponse(EventSourceResponse):
    """A subclass says how its request starts a run, and how an event looks on the wire."""

    _run: Run[Any]

    def __init__(
        self,
        agent: Agent[Any, Any],
        conversation: Source,
        *,
        deps: Any = None,
        show: Show | None = None,
        ping: float = 15,
        send_timeout: float = 60,
        shutdown_grace: float = 5,
    ) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(
                f"A response takes the Agent and starts the run itself, not a {type(agent).__name__}."
            )
        agent.stream(
            deps=deps
        )  # missing deps are the application's mistake, so they raise here, not as a 422
        self._agent, self._source, self._deps, self._show = (
            agent,
            conversation,
            deps,
            show or Show(),
        )
        self._grace, self._shutdown = shutdown_grace, anyio.Event()
        self._resuming = self._unwanted = False
        self._read, self._released = anyio.Event(), anyio.Event()
        super().__init__(
            self._chunks(),
            ping=ping,
            send_timeout=send_timeout,
            sep="\n",
            data_sender_callable=self._wind_down,
            shutdown_event=self._shutdown,
            shutdown_grace_period=math.inf,  # `_wind_down` ends the stream itself, with the run's last event
        )

    async def _prepare(self, conversation: Conversation) -> Run[Any]:
        """Check the whole request, and only then record its decisions. Returns `_run_for`'s run."""
        raise NotImplementedError

    def _encode(self, view: dict[str, Any]) -> bytes:
        raise NotImplementedError

    def _run_for(self, prompt: Any, conversation: Conversation, approves: bool) -> Run[Any]:
        if prompt is not None and approves:
            raise HTTPException(
                422, "A new message closes the pending calls. Send it apart from an approval."
            )
        self._resuming = prompt is None
        try:
            return self._agent.stream(prompt, conversation=conversation, deps=self._deps)
        except (TypeError, ValueError) as error:
            raise HTTPException(422, str(error)) from error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = partial(super().__call__, scope, receive, send)
        if scope.get("method") == "HEAD":
            return await respond()
        try:
            async with anyio.create_task_group() as group:
                await self._serve(group, respond)
        except ExceptionGroup as errors:
            # The application's exception handlers do not look inside a group.
            if len(errors.exceptions) == 1:
                raise errors.exceptions[0] from errors.exceptions[0].__cause__
            raise

    async def _serve(self, group: TaskGroup, respond: Callable[[], Awaitable[None]]) -> None:
        async with AsyncExitStack() as stack:
            self._run = await self._start(stack)
            group.start_soon(self._write, respond)
            await self._read.wait()
            try:
                async for event in self._run:
                    self._follow(event)
            except Exception as error:
                # The client is told by the last event, and no caller is left to raise it to.
                may_quote_the_reply = isinstance(error, InvalidOutput | Refused)
                details = None if may_quote_the_reply else error
                log(
                    logging.ERROR,
                    "run_failed",
                    details,
                    run_id=self._run_id,
                    error=type(error).__name__,
                )
        self._released.set()

    async def _start(self, stack: AsyncExitStack) -> Run[Any]:
        try:
            conversation = self._source
            if not isinstance(conversation, Conversation):
                try:
                    conversation = await stack.enter_async_context(conversation)
                except ValueError as error:
                    raise HTTPException(
                        422, "The conversation cannot be opened: check its id."
                    ) from error
            run = await self._prepare(conversation)
            try:
                return await stack.enter_async_context(run)
            except ValueError as error:
                raise HTTPException(422, str(error)) from error
        except ConversationBusy as error:
            raise HTTPException(
                409, "The conversation is in use by another request.", {"Retry-After": "1"}
            ) from error
        except StoreError as error:
            log(logging.ERROR, "conversation_unavailable", error)
            raise HTTPException(503, "The conversation could not be read or saved.") from error

    async def _write(self, respond: Callable[[], Awaitable[None]]) -> None:
        # An OSError is a client that has gone, or that has read nothing for `send_timeout`.
        with suppress(OSError):
            await respond()
        self._stop()
        self._read.set()

    async def _chunks(self) -> AsyncIterator[bytes]:
        """One write for all the events that are ready."""
        chunk = bytearray()
        async for event in self._run:
            self._follow(event)
            if view := self._show.view(event):
                chunk += self._encode(view)
            if event.type == "run_finished":
                break
            if (
                chunk
                and event.type != "run_paused"
                and (not self._run.buffered or len(chunk) > _WRITE_BYTES)
            ):
                yield bytes(chunk)
                chunk.clear()
        self._read.set()
        # Held back until the conversation is free, as a client may answer it with its next request at once.
        await self._released.wait()
        yield bytes(chunk)

    async def _wind_down(self) -> None:
        await self._shutdown.wait()
        await anyio.sleep(self._grace)
        self._stop()

    def _stop(self) -> None:
        """Cancel the run, but let the calls that it resumes finish first: somebody has approved them."""
        self._unwanted = True
        if not self._resuming:
            self._run.cancel()

    def _follow(self, event: Event) -> None:
        self._run_id = event.run_id
        if self._resuming and event.type in ("request_started", "round_finished"):
            self._resuming = False
            if self._unwanted:
                self._run.cancel()
