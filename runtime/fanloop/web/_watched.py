"""A turn that a `Runs` owns, and that a response only watches."""

import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress

import anyio

from .. import Conversation, PendingCall
from ..lowlevel import held_questions, log
from ..runs import RunsLike
from ..runs._caller import watch_in_batches
from ..runs._watch import Watched
from ._errors import http_errors
from ._feed import FeedItem, Submission, Write

_REPLAY_PATIENCE = 2  # seconds


class WatchedTurn:
    """The `Feed` of a `Runs`. It owns a watcher, and nothing that it does ends the turn."""

    def __init__(self, runs: RunsLike, id: str, priority: int | None, tenant: str | None) -> None:
        self.is_spent = False
        self._runs = runs
        self._id = id
        self._priority = priority
        self._tenant = tenant
        self._entries_read: int | None = None
        self._held: list[PendingCall] = []  # as of the last `read`
        self._after: str | None = None
        self._is_writing = False
        self._is_stopped = False

    async def open(self, stack: AsyncExitStack) -> None:
        self._watching = anyio.CancelScope()

    async def read(self) -> Conversation:
        with http_errors(), suppress(KeyError):
            conversation = await self._runs.read(self._id)
            self._entries_read = conversation.turn.position
            self._held = held_questions(conversation)
            return conversation
        return Conversation()

    async def start(self, submission: Submission, stack: AsyncExitStack) -> None:
        with http_errors():
            self._after = submission.after
            if submission.decisions and submission.prompt is None:
                self._after = await self._cursor_of_the_pause()
            await self._record(submission)

    async def relay(self, write: Write) -> Sequence[FeedItem]:
        with self._watching:
            async with aclosing(self._batches()) as batches:
                async for batch in batches:
                    self._is_writing = True
                    await write(batch)
                    self._is_writing = False
                    batch.clear()  # a snapshot can be large, and the next event far off
                    if self._is_stopped:
                        break
        return ()

    def stop(self) -> None:
        """A batch that is being written is finished first, so that the stream has no gap."""
        self._is_stopped = True
        if not self._is_writing:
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
                priority=self._priority,
                tenant=self._tenant,
                client_tools=submission.tools,
            )
            return
        if text := submission.prompt or submission.steering:
            await runs.send(self._id, text, prompt_id=submission.prompt_id)
        if submission.decisions:
            await runs.decide(self._id, *submission.decisions, client_tools=submission.tools)

    async def _batches(self) -> AsyncGenerator[list[Watched]]:
        is_empty = True
        with http_errors():
            try:
                async with aclosing(watch_in_batches(self._runs, self._id, self._after)) as batches:
                    async for batch in batches:
                        if self._is_stopped:  # the batch came before the cancellation
                            return
                        is_empty = False
                        yield batch
                self.is_spent = is_empty
            except (KeyError, TypeError, ValueError):
                raise
            except Exception as error:
                # The stream just ends. An EventSource would give up after an HTTP error.
                log(logging.ERROR, "watch_failed", error)
