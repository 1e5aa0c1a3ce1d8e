"""A run that lives as long as its response."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from time import time
from typing import Any

from .. import Agent, Conversation, Decision, Event, InvalidOutput, Refused, Run
from .._journal.entries import Entry
from .._journal.journal import Journal, Step
from .._journal.media import prompt_blocks
from .._run.handle import spare_deltas
from .._turn import commands
from ..lowlevel import held_questions, log
from ._errors import unprocessable
from ._feed import FeedItem, Submission, Write

ConversationSource = Conversation | AbstractAsyncContextManager[Conversation]

# No event is read while a batch is written, so a long one could pass the run's `consumer_timeout`.
_BATCH_EVENTS = 64
_REMEDY = "Make the tool idempotent, or give the response a Runs."


class OwnedRun:
    """The `Feed` of an agent. It owns one run, and its conversation's lease.

    A slow client holds the run back, and one that leaves cancels it.

    Args:
        takes_answers: Another request can reach the run, and answer a tool that waits inside it.
    """

    _conversation: Conversation
    _run_id: str

    def __init__(
        self, agent: Agent[Any, Any], source: ConversationSource, deps: Any, *, takes_answers: bool
    ) -> None:
        self.is_spent = False
        self._takes_answers = takes_answers
        self._agent = agent
        self._source = source
        self._deps = deps
        self._run: Run[Any] | None = None
        self._in_resumed_round = False
        self._stop_wanted = False

    async def open(self, stack: AsyncExitStack) -> None:
        if isinstance(self._source, Conversation):
            self._conversation = self._source
            return
        try:
            self._conversation = await stack.enter_async_context(self._source)
        except (TypeError, ValueError) as error:
            raise unprocessable("The conversation cannot be opened: check its id.") from error

    async def read(self) -> Conversation:
        return self._conversation

    async def start(self, submission: Submission, stack: AsyncExitStack) -> None:
        only_decides = submission.decisions and submission.prompt is None
        try:
            if only_decides and self._takes_answers and self._conversation.turn.decide_in_run:
                await self._conversation.decide(*submission.decisions)
                self.is_spent = True
                return
            run = await self._record(submission)
        except (TypeError, ValueError) as error:
            raise unprocessable(str(error)) from error
        spare_deltas(run, lambda delta: submission.show.view(delta) is not None)
        try:
            self._run = await stack.enter_async_context(run)
        except ValueError as error:
            raise unprocessable(str(error)) from error

    async def relay(self, write: Write) -> Sequence[FeedItem]:
        run = self._run
        if run is None:
            return ()
        batch: list[FeedItem] = []
        async for event in run:
            self._follow(event)
            batch.append((None, event))
            # A client may answer a pause or the end at once, so the lease must be free by then.
            if event.type == "run_paused":
                continue
            if event.type == "run_finished":
                break  # the run's error comes next, and is for `finish` to log
            if not run.buffered or len(batch) >= _BATCH_EVENTS:
                await write(batch)
                batch = []
        return batch

    def stop(self) -> None:
        """Cancel the run, but let the calls that it resumes finish: somebody has approved them."""
        self._stop_wanted = True
        if self._run and not self._in_resumed_round:
            self._run.cancel()
        else:
            self._decline_held_questions()

    async def finish(self) -> None:
        if self._run is None:
            return
        try:
            async for event in self._run:
                self._follow(event)
        except Exception as error:
            # The client is told by the last event, and no caller is left to raise it to.
            may_quote_the_reply = isinstance(error, InvalidOutput | Refused)
            details = None if may_quote_the_reply else error
            name = type(error).__name__
            log(logging.ERROR, "run_failed", details, run_id=self._run_id, error=name)

    async def _record(self, submission: Submission) -> Run[Any]:
        agent = self._agent
        conversation = self._conversation
        # This checks the prompt and the deps, so it comes before anything is changed.
        agent.stream(submission.prompt, deps=self._deps)
        await conversation.turn.commit(_entries_for(submission, conversation.turn.journal))
        step = conversation.turn.journal.next_step()
        self._in_resumed_round = submission.prompt is None and step is Step.RUN_CALLS
        return agent.stream(conversation=conversation, deps=self._deps)

    def _follow(self, event: Event) -> None:
        self._run_id = event.run_id
        if event.type == "calls_pending" and (self._stop_wanted or not self._takes_answers):
            self._decline_held_questions()
        if self._in_resumed_round and event.type == "round_finished":
            self._in_resumed_round = False
            if self._stop_wanted:
                self.stop()

    def _decline_held_questions(self) -> None:
        """Their tools would otherwise keep the run, and its lease, for good."""
        if self._run is None:
            return
        for call in held_questions(self._conversation):
            if not self._stop_wanted:
                log(logging.ERROR, "question_unanswerable", tool=call.name, remedy=_REMEDY)
            with suppress(ValueError, RuntimeError):  # it has just expired, or the run has ended
                self._run.decide(Decision(call.id, "deny", "The question cannot be answered here."))


def _entries_for(submission: Submission, journal: Journal) -> Iterator[Entry]:
    now = time()
    yield from commands.decide(journal, submission.decisions, now)
    if submission.steering:
        yield from commands.steer(journal, prompt_blocks(submission.steering), now)
    content = None if submission.prompt is None else prompt_blocks(submission.prompt)
    id = submission.prompt_id
    yield from commands.start(journal, content, now, id=id, back_to=submission.rewind)
    yield from commands.bring_tools(journal, submission.tools)
