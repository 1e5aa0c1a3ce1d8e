"""The loop. It streams a reply, runs its calls at once, and sends their results back in order."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import perf_counter, time
from typing import Any, Literal

import anyio

from .._calls.environment import Environment
from .._calls.scheduler import Scheduler
from .._config import RunConfig
from .._errors import InvalidOutput, LimitReached, RunError
from .._journal.content import Block, citations_of, has_calls, reply_text
from .._journal.journal import Step
from .._journal.stops import OwnStop, Then, stop_for
from .._request.reply import ModelReply
from .._turn import closing, replies
from ..events import RoundFinished, RoundStarted
from .answers import InvalidAnswer, parse_answer, validate_answer
from .requester import Requester

_BUDGET_LIMITS = ("max_rounds", "tokens", "usd", "seconds")
_NO_OUTPUT: Any = object()


class Loop:
    """Drives a turn as far as one run can take it. Every entry point goes through this.

    It owns the run's answer, and the count of replies that had to be asked for again. What to do
    next is for the journal to say.

    Args:
        continues: The caller holds the conversation, and so may go on with it later.

    Attributes:
        gave_last_answer: A limit has ended the run, and the model has then said what it could.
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
        self._turn = environment.turn
        self._journal = environment.turn.journal
        self._emitter = environment.emitter
        self._ledger = environment.ledger
        self._environment = environment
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

    @property
    def citations(self) -> list[dict[str, Any]]:
        has_answer = self._journal.is_answered or self.gave_last_answer
        citations = citations_of(self._journal.last_reply) if has_answer else []
        return list(map(copy.deepcopy, citations))

    async def run(self) -> Literal["answered", "paused"]:
        """When cancelled, it first stops the calls and records what became of them."""
        budget = self._config.budget
        try:
            if budget.seconds is None:
                return await self._converse()
            with anyio.move_on_after(self._ledger.seconds_left):
                return await self._converse()
            raise LimitReached(f"Used all of Budget(seconds={budget.seconds}).", "seconds")
        except LimitReached as error:
            is_paused = any(self._journal.waiting_calls())
            if budget.last_answer and error.limit in _BUDGET_LIMITS and not is_paused:
                with suppress(RunError):  # the limit is still why the run ends
                    await self._round(self._take_last_answer)
            raise

    async def compact(self) -> Literal["answered"]:
        """In place of `run`: summarise the history, and leave the turn as it is."""
        await self._requester.compact()
        return "answered"

    async def _converse(self) -> Literal["answered", "paused"]:
        scheduler = self._scheduler
        try:
            while True:
                match self._journal.next_step(scheduler, is_busy=scheduler.is_busy):
                    case Step.ASK:
                        self._check_limits()
                        await self._round(self._take_reply)
                    case Step.RUN_CALLS:
                        await self._round(None)
                    case Step.WAIT:
                        await scheduler.wait_for_news()
                    case Step.PAUSE:
                        self._raise_if_held()
                        return "paused"
                    case Step.ANSWER:
                        # Lets a consumer that keeps up steer on the last deltas.
                        await self._environment.loop.backend.checkpoint()
                        if self._journal.is_answered and self._accept_recorded_answer():
                            return "answered"
                await self._emitter.room()
        except BaseException:
            await scheduler.interrupt()  # nothing outlives its run
            raise

    async def _round(self, ask: Callable[[], Awaitable[None]] | None) -> None:
        """Get a reply, unless the round resumes one, and run its calls."""
        scheduler = self._scheduler
        began = perf_counter()
        requester = self._requester
        requester.begin_round()
        usage_before = self._ledger.usage
        self._emitter.round += 1
        self._emitter.emit(RoundStarted)
        try:
            if ask:
                await self._turn.flush()
                await self._emitter.room()
                self._turn.reply_number += 1
                await ask()
            await scheduler.run_calls(may_background=requester.uses_wait)
        except BaseException:
            await scheduler.interrupt()  # first, so that its calls finish within the round
            raise
        finally:
            ended = perf_counter()
            replied = (requester.replied_at or ended) if ask else began
            first_token = requester.preview.first_token or replied
            self._emitter.emit(
                RoundFinished,
                stop_reason=requester.stop_reason,
                duration=ended - began,
                queued=requester.queued,
                first_token=max(first_token - began - requester.queued, 0),
                streaming=replied - first_token,
                tool_wait=ended - replied,
                calls=scheduler.end_round(began),
                usage=self._ledger.usage - usage_before,
            )

    def _raise_if_held(self) -> None:
        """Raise what holds a sub-agent back. A limit lets the calls that wait be decided first."""
        error = self._scheduler.held_by
        if error and not (isinstance(error, LimitReached) and any(self._journal.waiting_calls())):
            raise error

    def _check_limits(self) -> None:
        if self._journal.allowance.rounds >= self._config.max_rounds:
            message = f"No answer after max_rounds={self._config.max_rounds} rounds."
            raise LimitReached(message, "max_rounds")
        self._ledger.check()

    # Replies

    async def _take_reply(self) -> None:
        if self._config.toolbox.sources:
            await self._config.toolbox.catch_up()
        turns = self._journal.turns
        config = self._requester.refresh_tools()
        settings = config.settings_after(turns[-1].called if turns else set())
        # The next round reads this one from the cache, unless its `tool_choice` is another.
        has_next_round = bool(settings.tools) and not config.forces_a_call(settings)
        # A first prompt with a typed answer is an extraction, which is rarely followed up.
        is_extraction = self._config.output is not None and len(turns) < 2
        is_reused = has_next_round or (self._continues and not is_extraction)
        await self._judge(await self._requester.ask(settings, is_reused=is_reused))

    async def _judge(self, reply: ModelReply) -> None:
        """Record a reply, and raise if the run cannot go on after it."""
        stop = stop_for(reply.stop_reason)
        makes_calls = has_calls(reply.content)
        self._output = _NO_OUTPUT
        ends_turn = stop.then in (Then.ANSWER, Then.RUN_CALLS) and not makes_calls
        if ends_turn and not self._journal.has_news_to_come:
            is_accepted = await self._check_answer(reply)
            if not is_accepted:
                return
        # The user may have steered during the check.
        if ends_turn and self._journal.has_news_to_come and self._config.output:
            self._requester.preview.retract("another answer will follow")
        self._requester.record(reply)
        if stop.then in (Then.RUN_CALLS, Then.ANSWER) and makes_calls:
            self._repairs = 0
        elif stop.then in (Then.ASK_AGAIN, Then.FAIL):
            may_differ = makes_calls or not stop.keep
            if not (stop.then is Then.ASK_AGAIN and may_differ and self._may_repair()):
                details = reply.stop_details or reply.stop_reason
                message = f"No answer: {stop.why} ({details}).{stop.advice}"
                raise stop.error(message, request_id=self._requester.request_id)

    async def _take_last_answer(self) -> None:
        self._turn.extend(closing.close_calls(self._journal, "a limit was reached", time()))
        self._scheduler.close()
        text = "A limit is reached. For this one reply use no tools, and give your best answer."
        self._turn.extend(replies.note(self._journal, text))
        settings = self._requester.refresh_tools().settings
        settings = settings.with_params(tool_choice={"type": "none"} if settings.tools else None)
        reply = await self._requester.ask(settings, is_reused=False, is_budgeted=False)
        stop = stop_for(reply.stop_reason)
        self._requester.record(reply, OwnStop.LAST_ANSWER if stop.keep else None)
        self.gave_last_answer = stop.then is Then.ANSWER
        with suppress(InvalidAnswer):
            self._output = await self._output_of(reply)

    # Answers

    async def _check_answer(self, reply: ModelReply) -> bool:
        """Say whether an answer is acceptable. If not, it is recorded here, but not as final."""
        requester = self._requester
        try:
            self._output = await self._output_of(reply)
        except InvalidAnswer as problem:
            requester.record(reply, OwnStop.INVALID)
            self._ask_for_a_repair(problem)
            requester.preview.retract("the answer was invalid")
            return False
        except BaseException:
            requester.preview.drop("the answer was not validated")  # a resume asks again
            raise
        return True

    async def _output_of(self, reply: ModelReply) -> Any:
        output = self._parse(reply.content)
        if check := self._config.answer_check:
            await validate_answer(output, check, self._environment.deps, self._environment.loop)
        return output

    def _parse(self, content: list[Block]) -> Any:
        return parse_answer(content, self._config.output, self._config.settings.params)

    def _accept_recorded_answer(self) -> bool:
        """An answer from an earlier run may not fit this agent's output type."""
        try:
            if self._output is _NO_OUTPUT:
                self._output = self._parse(self._journal.last_reply)
        except InvalidAnswer as problem:
            self._ask_for_a_repair(problem)
            return False
        return True

    def _ask_for_a_repair(self, problem: InvalidAnswer) -> None:
        if not self._may_repair():
            error = InvalidOutput(str(problem), request_id=self._requester.request_id)
            raise error from problem.__cause__
        self._turn.extend(replies.note(self._journal, problem.note))

    def _may_repair(self) -> bool:
        self._repairs += 1
        return self._repairs <= self._config.limits.repairs
