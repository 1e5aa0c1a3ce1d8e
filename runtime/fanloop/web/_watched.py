"""A turn that a `Runs` owns, and that a response only watches."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, suppress

import anyio
from anyio.abc import TaskGroup

from .. import Conversation, PendingCall
from ..lowlevel import held_questions, log
from ..runs import RunsLike
from ._errors import http_errors
from ._feed import FeedItem, Submission

_BUFFERED_EVENTS = 256
_HEADER_DELAY = 1  # seconds for which the status code waits for a first event, an end or an error
_REPLAY_PATIENCE = 2  # seconds


class WatchedTurn:
    """The `Feed` of a `Runs`. It owns a watcher, and nothing that it does ends the turn.

    The watcher has a task of its own, so that the events which are ready can be sent together.
    """

    is_ending = False

    def __init__(self, runs: RunsLike, id: str) -> None:
        self.is_spent = False
        self._runs = runs
        self._id = id
        self._entries_read: int | None = None
        self._held: list[PendingCall] = []  # as of the last `read`
        self._refusal: Exception | None = None

    async def open(self, stack: AsyncExitStack) -> None:
        self._watching = anyio.CancelScope()
        self._has_news = anyio.Event()
        self._sender, self._receiver = anyio.create_memory_object_stream[FeedItem](_BUFFERED_EVENTS)
        stack.enter_context(self._sender)
        stack.enter_context(self._receiver)
        stack.callback(self.stop)

    async def read(self) -> Conversation:
        with http_errors(), suppress(KeyError):
            conversation = await self._runs.read(self._id)
            self._entries_read = conversation.turn.position
            self._held = held_questions(conversation)
            return conversation
        return Conversation()

    async def start(self, submission: Submission, stack: AsyncExitStack, tasks: TaskGroup) -> None:
        with http_errors():
            after = submission.after
            if submission.decisions and submission.prompt is None:
                after = await self._cursor_of_the_pause()
            await self._record(submission)
            tasks.start_soon(self._watch, after)
            with anyio.move_on_after(_HEADER_DELAY):
                await self._has_news.wait()
            if self._refusal:
                raise self._refusal

    def __aiter__(self) -> AsyncIterator[FeedItem]:
        return self._receiver

    @property
    def buffered(self) -> int:
        return self._receiver.statistics().current_buffer_used

    def stop(self) -> None:
        self._watching.cancel()

    async def finish(self) -> None:
        pass

    async def _cursor_of_the_pause(self) -> str | None:
        """Where the turn began to wait, which a client that decides has seen, or else `None`.

        That is the end of a paused turn, or the first news of a question whose tool keeps its run.
        """
        with anyio.move_on_after(_REPLAY_PATIENCE):
            cursor = None
            async with aclosing(self._runs.watch(self._id)) as items:
                async for cursor, event in items:
                    if event.type != "calls_pending" and event.type != "turn_snapshot":
                        continue
                    if any(call in event.pending for call in self._held):
                        return cursor
            return cursor
        return None

    async def _record(self, submission: Submission) -> None:
        runs = self._runs
        answers = [decision for decision in submission.decisions if decision.kind == "answer"]
        # A decision sets the turn going, after which a prompt is too late. So a prompt is left to
        # deny the calls by itself, and one that comes with answers steers their turn. So does
        # one that declines a question whose tool keeps its run, since that turn is still going.
        steers = answers or (self._held and submission.decisions)
        if submission.prompt is not None and not steers:
            await runs.start(
                self._id,
                submission.prompt,
                prompt_id=submission.prompt_id,
                rewind=submission.rewind,
                # A rewind was judged safe for the conversation as it was read, and for no other.
                if_entries=None if submission.rewind is None else self._entries_read,
                client_tools=submission.tools,
            )
            return
        if text := submission.prompt or submission.steering:
            await runs.send(self._id, text, prompt_id=submission.prompt_id)
        if submission.decisions:
            await runs.decide(self._id, *submission.decisions, client_tools=submission.tools)

    async def _watch(self, after: str | None) -> None:
        with self._watching, self._sender:
            try:
                async with aclosing(self._runs.watch(self._id, after)) as items:
                    async for item in items:
                        await self._sender.send(item)
                        self._has_news.set()
                self.is_spent = not self._has_news.is_set()
            except (KeyError, TypeError, ValueError) as error:
                self._refusal = error
            except Exception as error:
                # The stream just ends. An EventSource would give up after an HTTP error.
                log(logging.ERROR, "watch_failed", error)
        self._has_news.set()
