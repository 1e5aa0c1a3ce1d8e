"""The life of a run that is a response: lease the conversation, refuse or start, relay events, stop, release.

All of it happens when the response is sent, not when it is made, so a response that is dropped holds nothing.
The request's task reads the run; a second task writes to the client, and may end first.
"""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, TypedDict

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .. import Agent, Conversation, ConversationBusy, InvalidOutput, Refused, Run, StoreError
from ._show import Show

Source = Conversation | AbstractAsyncContextManager[Conversation]

_BUFFERED_EVENTS = 256
_log = logging.getLogger(__name__)


class Options(TypedDict, total=False):
    deps: Any
    show: Show
    ping: float
    send_timeout: float
    shutdown_grace: float


class RunResponse(EventSourceResponse):
    """A subclass says how its request starts a run, and how an event looks on the wire."""

    _frames: MemoryObjectReceiveStream[bytes]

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
            raise TypeError(f"A response takes the Agent and starts the run itself, not a {type(agent).__name__}.")
        self._agent, self._source, self._deps, self._show = agent, conversation, deps, show or Show()
        self._grace, self._shutdown = shutdown_grace, anyio.Event()
        self._resuming = self._unwanted = False
        # Unlimited, as `_wind_down` ends the stream itself, with the run's last event.
        shutdown: dict[str, Any] = {"shutdown_event": self._shutdown, "shutdown_grace_period": math.inf}
        super().__init__(self._chunks(), ping=ping, send_timeout=send_timeout, sep="\n", **shutdown)

    async def _prepare(self, conversation: Conversation) -> Run[Any]:
        """Check the whole request, and only then record its decisions. Returns `_run_for`'s run."""
        raise NotImplementedError

    def _encode(self, view: dict[str, Any]) -> bytes:
        raise NotImplementedError

    def _run_for(self, prompt: Any, conversation: Conversation, approves: bool) -> Run[Any]:
        if prompt is not None and approves:
            raise HTTPException(422, "A new message closes the pending calls. Send it apart from an approval.")
        self._resuming = prompt is None
        try:
            return self._agent.stream(prompt, conversation=conversation, deps=self._deps)
        except (TypeError, ValueError) as error:
            raise HTTPException(422, str(error)) from error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = partial(super().__call__, scope, receive, send)
        if scope.get("method") == "HEAD":
            return await respond()
        sink, self._frames = anyio.create_memory_object_stream[bytes](_BUFFERED_EVENTS)
        try:
            with self._frames:
                async with anyio.create_task_group() as group:
                    with sink:
                        await self._serve(group, respond, sink)
        except ExceptionGroup as errors:
            # The application's exception handlers do not look inside a group.
            if len(errors.exceptions) == 1:
                raise errors.exceptions[0] from errors.exceptions[0].__cause__
            raise

    async def _serve(self, group: TaskGroup, respond: Any, sink: MemoryObjectSendStream[bytes]) -> None:
        ending = b""
        try:
            async with AsyncExitStack() as stack:
                run = await self._start(stack)
                self.data_sender_callable = partial(self._wind_down, run)
                group.start_soon(self._write, respond, run)
                async for event in run:
                    if self._resuming and event.type in ("request_started", "round_finished"):
                        self._resuming = False
                        if self._unwanted:
                            run.cancel()
                    frame = self._encode(view) if (view := self._show.view(event)) else b""
                    if event.type in ("run_paused", "run_finished"):
                        ending += frame
                    else:
                        await _put(sink, frame)
        except Exception as error:
            if not ending:
                raise
            _log_failure(event.run_id, error)
        # Held back until the conversation is free, as a client may answer it with its next request at once.
        await _put(sink, ending)

    async def _start(self, stack: AsyncExitStack) -> Run[Any]:
        try:
            conversation = self._source
            if not isinstance(conversation, Conversation):
                try:
                    conversation = await stack.enter_async_context(conversation)
                except ValueError as error:
                    raise HTTPException(422, "The conversation cannot be opened: check its id.") from error
            run = await self._prepare(conversation)
            try:
                return await stack.enter_async_context(run)
            except ValueError as error:
                raise HTTPException(422, str(error)) from error
        except ConversationBusy as error:
            raise HTTPException(409, "The conversation is in use by another request.", {"Retry-After": "1"}) from error
        except StoreError as error:
            _log.error("conversation_unavailable", exc_info=error)
            raise HTTPException(503, "The conversation could not be read or saved.") from error

    async def _write(self, respond: Any, run: Run[Any]) -> None:
        # An OSError is a client that has gone, or that has read nothing for `send_timeout`.
        with self._frames, suppress(OSError):
            await respond()
        self._stop(run)

    async def _chunks(self) -> AsyncIterator[bytes]:
        """One write for all the events that are ready."""
        frames = self._frames
        async for first in frames:
            yield b"".join([first, *(frames.receive_nowait() for _ in range(frames.statistics().current_buffer_used))])

    async def _wind_down(self, run: Run[Any]) -> None:
        await self._shutdown.wait()
        await anyio.sleep(self._grace)
        self._stop(run)

    def _stop(self, run: Run[Any]) -> None:
        """Cancel the run, but let the calls that it resumes finish first: somebody has approved them."""
        self._unwanted = True
        if not self._resuming:
            run.cancel()


async def _put(sink: MemoryObjectSendStream[bytes], frame: bytes) -> None:
    if frame:
        with suppress(anyio.BrokenResourceError):
            try:
                sink.send_nowait(frame)  # `send` would give the writer a turn after every event
            except anyio.WouldBlock:
                await sink.send(frame)


def _log_failure(run_id: str, error: Exception) -> None:
    """The client is told by the last event, and no caller is left to raise it to."""
    may_quote_the_reply = isinstance(error, InvalidOutput | Refused)
    name = type(error).__name__
    _log.error("run_failed run_id=%r error=%r", run_id, name, exc_info=None if may_quote_the_reply else error)
