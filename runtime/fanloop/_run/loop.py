"""The loop. It streams a reply, runs its calls at once, and sends their results back in order."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import takewhile
from time import perf_counter, time
from typing import Any, Literal

import anyio
import pydantic
from anyio.lowlevel import checkpoint

from .._calls.environment import Environment
from .._calls.scheduler import Scheduler
from .._config import RunConfig
from .._errors import InvalidOutput, LimitReached, RunError
from .._journal import recording
from .._journal.content import Block, reply_text
from .._journal.journal import Step
from .._journal.stops import OwnStop, Then, stop_for
from .._model.reply import ModelReply
from .._tools.signature import explain
from ..events import RoundFinished, RoundStarted
from .requester import Question, Requester

_BUDGET_LIMITS = ("max_rounds", "tokens", "usd", "seconds")
_NO_OUTPUT: Any = object()


class Loop:
    """Drives a turn as far as one run can take it. Every entry point goes through this.

    It owns the run's answer, and the count of replies that had to be asked for again. What to do
    next is for the journal to say.

    Args:
        continues: The caller holds the conversation, and so may go on with it later.
    """

    def __init__(
        self,
        config: RunConfig,
        environment: Environment,
        requester: Requester,
        scheduler: Scheduler,
        *,
        continues: bool,
    ) -> None:
        self.gave_last_answer = False
        self._config = config
        self._writer = environment.writer
        self._journal = environment.writer.journal
        self._emitter = environment.emitter
        self._ledger = environment.ledger
        self._requester = requester
        self._scheduler = scheduler
        self._continues = continues
        self._output = _NO_OUTPUT
        self._repairs = 0

    @property
    def text(self) -> str:
        is_answered = self._journal.is_answered
        return reply_text(self._journal.last_reply) if is_answered else self._requester.text

    @property
    def output(self) -> Any:
        return None if self._output is _NO_OUTPUT else self._output

    async def run(self) -> Literal["answered", "paused"]:
        """When cancelled, it first stops the calls and records what became of them."""
        budget = self._config.budget
        try:
            with anyio.move_on_after(self._ledger.seconds_left):
                return await self._converse()
            raise LimitReached(f"Used all of Budget(seconds={budget.seconds}).", "seconds")
        except LimitReached as error:
            is_paused = any(self._journal.waiting_calls())
            if budget.last_answer and error.limit in _BUDGET_LIMITS and not is_paused:
                with suppress(RunError):  # the limit is still why the run ends
                    await self._round(self._take_last_answer)
            raise

    async def _converse(self) -> Literal["answered", "paused"]:
        while True:
            match self._journal.next_step(self._scheduler.scheduled):
                case Step.ASK:
                    self._check_limits()
                    await self._round(self._take_reply)
                case Step.RUN_CALLS:
                    await self._round(None)
                case Step.PAUSE:
                    return "paused"
                case Step.ANSWER:
                    await checkpoint()  # lets a consumer that keeps up steer on the last deltas
                    if self._journal.is_answered and self._accept_recorded_answer():
                        return "answered"
            await self._emitter.room()

    async def _round(self, ask: Callable[[], Awaitable[None]] | None) -> None:
        """Get a reply, unless the round resumes one, and run its calls."""
        scheduler = self._scheduler
        scheduler.begin_round()
        began = scheduler.round_began
        requester = self._requester
        requester.begin_round()
        usage_before = self._ledger.usage
        self._emitter.round += 1
        self._emitter.emit(RoundStarted)
        try:
            if ask:
                await self._writer.flush()
                await self._emitter.room()
                await ask()
            await scheduler.run_calls()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await scheduler.interrupt()
            raise
        finally:
            ended = perf_counter()
            replied = (requester.replied_at or ended) if ask else began
            first_token = requester.preview.first_token or replied
            self._emitter.emit(
                RoundFinished,
                stop_reason=requester.stop_reason,
                duration=ended - began,
                first_token=first_token - began,
                streaming=replied - first_token,
                tool_wait=ended - replied,
                calls=tuple(scheduler.timings),
                usage=self._ledger.usage - usage_before,
            )

    def _check_limits(self) -> None:
        if self._journal.allowance.rounds >= self._config.max_rounds:
            message = f"No answer after max_rounds={self._config.max_rounds} rounds."
            raise LimitReached(message, "max_rounds")
        self._ledger.check()

    # Replies

    async def _take_reply(self) -> None:
        turns = self._journal.turns
        settings = self._config.settings_after(turns[-1].called if turns else set())
        # The next round reads this one from the cache, unless its `tool_choice` is another.
        has_next_round = bool(settings.tools) and not self._config.forces_a_call(settings)
        question = Question(
            settings=settings,
            early=self._scheduler,
            is_reused=self._continues or has_next_round,
        )
        await self._judge(await self._requester.ask(question))

    async def _judge(self, reply: ModelReply) -> None:
        """Record a reply, and raise if the run cannot go on after it."""
        stop = stop_for(reply.stop_reason)
        has_calls = any(block["type"] == "tool_use" for block in reply.content)
        self._output = _NO_OUTPUT
        is_final = stop.then in (Then.ANSWER, Then.RUN_CALLS) and not has_calls
        if is_final and not self._journal.held:
            try:
                self._output = self._read_output(reply.content)
            except pydantic.ValidationError as error:
                self._requester.record(reply, OwnStop.INVALID)
                self._ask_for_a_repair(error)
                self._requester.preview.retract("the answer was invalid")
                return
        self._requester.record(reply)
        if stop.then in (Then.RUN_CALLS, Then.ANSWER) and has_calls:
            self._repairs = 0
        elif stop.then in (Then.ASK_AGAIN, Then.FAIL):
            may_differ = has_calls or not stop.keep
            if not (stop.then is Then.ASK_AGAIN and may_differ and self._may_repair()):
                details = reply.stop_details or reply.stop_reason
                message = f"No answer: {stop.why} ({details}).{stop.advice}"
                raise stop.error(message, request_id=self._requester.request_id)

    async def _take_last_answer(self) -> None:
        recording.close_calls(self._journal, "a limit was reached", time())
        self._scheduler.close()
        recording.deliver(self._journal)
        text = "A limit is reached. For this one reply use no tools, and give your best answer."
        recording.add_note(self._journal, text)
        settings = self._config.settings
        settings = settings.with_params(tool_choice={"type": "none"} if settings.tools else None)
        question = Question(settings=settings, early=None, is_reused=False, is_budgeted=False)
        reply = await self._requester.ask(question)
        stop = stop_for(reply.stop_reason)
        self._requester.record(reply, OwnStop.LAST_ANSWER if stop.keep else None)
        self.gave_last_answer = stop.then is Then.ANSWER
        with suppress(pydantic.ValidationError):
            self._output = self._read_output(self._journal.last_reply)

    # Answers

    def _accept_recorded_answer(self) -> bool:
        """An answer from an earlier run may not fit this agent's output type."""
        try:
            if self._output is _NO_OUTPUT:
                self._output = self._read_output(self._journal.last_reply)
        except pydantic.ValidationError as error:
            self._ask_for_a_repair(error)
            return False
        return True

    def _read_output(self, content: list[Block]) -> Any:
        if self._config.output is None:
            return reply_text(content)
        # Narration may come before a server tool's blocks, so the answer is the text after those.
        last_texts = list(takewhile(lambda block: block["type"] == "text", reversed(content)))
        return self._config.output.validate_json(reply_text(reversed(last_texts)))

    def _ask_for_a_repair(self, error: pydantic.ValidationError) -> None:
        problems = explain(error)
        if not self._may_repair():
            raise InvalidOutput(f"The answer does not fit the output type:\n{problems}") from error
        text = f"Your answer does not fit the schema. Send it again, mended:\n{problems}"
        recording.add_note(self._journal, text)

    def _may_repair(self) -> bool:
        self._repairs += 1
        return self._repairs <= self._config.limits.repairs
