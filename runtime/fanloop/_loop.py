"""The loop: ask the model, run its calls, and repeat until it has answered. Every entry point drives this one."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import takewhile
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

import anyio
import pydantic
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from ._asker import Asker
from ._calls.batch import Batch
from ._calls.signature import explain
from ._conversation.content import Block, text_of
from ._conversation.conversation import Conversation
from ._conversation.entries import Input
from ._conversation.stops import stop_for
from ._errors import InvalidOutput, LimitReached, RunError
from ._scope import Scope
from .events import RoundFinished, RoundStarted

if TYPE_CHECKING:
    from ._agent import Agent


class Loop:
    def __init__(self, agent: "Agent[Any, Any]", scope: Scope, conversation: Conversation) -> None:
        self.asker = Asker(agent, scope, conversation)
        self.output: Any = None
        self.gave_last_answer = False
        self.inbox: list[list[Block]] | None = []  # steering; None once the run can take no more
        self._agent, self._scope, self._conversation = agent, scope, conversation
        self._journal = conversation._journal
        self._asked = self._repairs = 0
        self._stop_reason: str | None = None

    async def run(self, group: TaskGroup) -> Literal["answered", "paused"]:
        budget = self._scope.budget
        try:
            with anyio.move_on_after(budget.seconds):
                return await self._converse(group)
            raise LimitReached(f"Used all of Budget(seconds={budget.seconds}).", "seconds")
        except LimitReached as error:
            spent = error.limit in ("max_rounds", "tokens", "usd", "seconds")
            if spent and budget.last_answer and not self._journal.open:
                with suppress(RunError):  # the limit is still why the run ends
                    await self._round(group, self._take_last_answer)
            raise

    async def _converse(self, group: TaskGroup) -> Literal["answered", "paused"]:
        journal, scope = self._journal, self._scope
        while True:
            if journal.open:
                await self._round(group, None)
            elif not journal.answered:
                if self._asked >= self._agent._max_rounds:
                    raise LimitReached(
                        f"No answer after max_rounds={self._asked} rounds.", "max_rounds"
                    )
                scope.check_budgets()
                self._asked += 1
                await self._round(group, self._take_reply)
            await scope.room()
            if journal.open:
                return "paused"
            if journal.answered:
                await checkpoint()  # lets a consumer that keeps up steer on the last deltas
            self._take_steering()
            if journal.answered and self._accept_answer():
                return "answered"

    async def _round(
        self, group: TaskGroup, ask: Callable[[Batch], Awaitable[None]] | None
    ) -> None:
        """Get a reply, unless the round resumes one, and run its calls."""
        scope, model = self._scope, self.asker.model
        scope.round += 1
        batch = Batch(scope, self._agent._toolbox, self._conversation, group)
        before, replied = scope.usage, None if ask else batch.began
        self._stop_reason = model.attempt = None
        scope.emit(RoundStarted(*scope.stamp()))
        try:
            if ask:
                await self._conversation._save()
                await scope.room()
                await ask(batch)
                replied = perf_counter()
            await batch.finish()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await batch.interrupt()
            raise
        finally:
            began, ended = batch.began, perf_counter()
            replied = replied or ended
            first = (model.attempt.first_token if model.attempt else None) or replied
            times = ended - began, first - began, replied - first, ended - replied
            used = scope.usage - before
            scope.emit(
                RoundFinished(*scope.stamp(), self._stop_reason, *times, tuple(batch.timings), used)
            )

    async def _take_reply(self, batch: Batch) -> None:
        """Record the next reply, and do what its stop reason says."""
        reply = await self.asker.ask(batch)
        self.asker.record(reply)
        reason = self._stop_reason = reply.stop_reason
        stop = stop_for(reason)
        if not stop.keep:
            self.asker.model.discard(reason)
        if stop.then == "calls":
            self._repairs = 0
        elif stop.then in ("repair", "fail"):
            can_differ = not stop.keep or any(
                block["type"] == "tool_use" for block in reply.content
            )
            if not (stop.then == "repair" and can_differ and self._may_repair()):
                raise stop.error(
                    f"No answer: {stop.why} ({reply.stop_details or reason}).{stop.advice}"
                )

    async def _take_last_answer(self, _: Batch) -> None:
        self._journal.add_note(
            "A limit is reached. For this one reply use no tools, and give your best answer."
        )
        reply = await self.asker.ask(
            None, tool_choice={"type": "none"} if self._agent._setup.tools else None
        )
        stop, self._stop_reason = stop_for(reply.stop_reason), reply.stop_reason
        # Not recorded as an answer, so that a resume carries on with the task.
        self.asker.record(reply.replace(stop_reason="limit") if stop.keep else reply)
        self.gave_last_answer = stop.then == "answer"
        with suppress(pydantic.ValidationError):
            self._read_output()

    def _read_output(self) -> None:
        reply = self._journal.reply
        self.asker.text = text_of(reply)
        # Narration may come before a server tool's blocks, so the answer is the text after the last of those.
        answer = text_of([*takewhile(lambda block: block["type"] == "text", reversed(reply))][::-1])
        self.output = (
            self._agent._output.validate_json(answer) if self._agent._output else self.asker.text
        )

    def _accept_answer(self) -> bool:
        try:
            self._read_output()
        except pydantic.ValidationError as error:
            if not self._may_repair():
                raise InvalidOutput(
                    f"The answer does not fit the output type:\n{explain(error)}"
                ) from error
            self._journal.add_note(
                f"Your answer does not fit the schema. Send it again, mended:\n{explain(error)}"
            )
            return False
        self.inbox = None
        return True

    def _may_repair(self) -> bool:
        self._repairs += 1
        return self._repairs <= self._scope.limits.repairs

    def _take_steering(self) -> None:
        while self.inbox:
            self._journal.add(Input(self.inbox.pop(0), "steering"))

    async def close(self) -> None:
        """However the run ended, leave nothing that it was told or has spent out of the journal."""
        self.asker.record_spending()
        self._take_steering()
        self.inbox = None
        await self._conversation._save()
