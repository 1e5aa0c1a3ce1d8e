"""The loop: ask the model, run its calls, and repeat until it has answered. Every entry point drives this one."""

import re
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

import anyio
import pydantic
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from . import _compact
from ._calls.batch import Batch
from ._calls.signature import explain
from ._conversation.content import Block, text_block, text_of
from ._conversation.conversation import Conversation
from ._conversation.entries import Input, Restart, Spent
from ._conversation.stops import stop_for
from ._errors import ContextOverflow, InvalidOutput, LimitReached, RequestRejected
from ._model.model import Model
from ._model.reply import ModelReply
from ._model.request import History, ModelRequest, live_container
from ._scope import Scope
from ._usage import Usage
from .events import HistoryCompacted, RoundFinished, RoundStarted

if TYPE_CHECKING:
    from ._agent import Agent

_STALE_THINKING = re.compile(r"(?=.*thinking).*(signature|b[io]u?nd|prefix|modified)", re.I | re.S)


class Loop:
    def __init__(self, agent: "Agent[Any, Any]", scope: Scope, conversation: Conversation) -> None:
        self.text = ""
        self.output: Any = None
        self.gave_last_answer = False
        self.inbox: list[list[Block]] | None = []  # steering; None once the run can take no more
        self._agent, self._scope, self._conversation = agent, scope, conversation
        self._journal = conversation._journal
        self._model = Model(scope, agent._client, agent._setup, agent._retry, agent._model_middleware)
        self._model.container_id = live_container(self._journal.container)
        self._recorded = Usage()
        self._requests = self._repairs = 0

    async def run(self, group: TaskGroup) -> Literal["answered", "paused"]:
        budget = self._scope.budget
        try:
            with anyio.move_on_after(budget.seconds):
                return await self._converse(group)
            raise LimitReached(f"Used all of Budget(seconds={budget.seconds}).", "seconds")
        except LimitReached as error:
            if budget.last_answer and error.limit in ("max_rounds", "tokens", "usd", "seconds"):
                await self._last_answer(group)
            raise

    async def _converse(self, group: TaskGroup) -> Literal["answered", "paused"]:
        journal, scope = self._journal, self._scope
        while True:
            if journal.open:
                await self._round(group, None)
            elif not journal.answered:
                if self._requests >= self._agent._max_rounds:
                    raise LimitReached(f"No answer after max_rounds={self._agent._max_rounds} rounds.", "max_rounds")
                scope.check_budgets()
                self._requests += 1
                await self._round(group, self._take_reply)
            await scope.room()
            if journal.open:
                return "paused"
            if journal.answered:
                await checkpoint()  # lets a consumer that keeps up steer on the last deltas
            self._take_steering()
            if journal.answered and self._accept_answer():
                return "answered"

    async def _round(self, group: TaskGroup, ask: Callable[[Batch], Any] | None) -> None:
        """Get a reply, unless the round resumes one, and run its calls."""
        scope = self._scope
        scope.round += 1
        batch = Batch(scope, self._agent._toolbox, self._conversation, group)
        before, stop_reason = scope.usage, None
        first_token = replied = None if ask else batch.began
        scope.emit(RoundStarted(*scope.stamp()))
        try:
            if ask:
                await self._conversation._save()
                await scope.room()
                stop_reason = await ask(batch)
                replied, first_token = perf_counter(), self._model.attempt.first_token if self._model.attempt else None
            await batch.finish()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await batch.interrupt()
            raise
        finally:
            ended = perf_counter()
            replied = replied or ended
            first_token = first_token or replied
            times = ended - batch.began, first_token - batch.began, replied - first_token, ended - replied
            scope.emit(RoundFinished(*scope.stamp(), stop_reason, *times, tuple(batch.timings), scope.usage - before))

    async def _take_reply(self, batch: Batch) -> str:
        """Ask, record the reply, and do what its stop reason says."""
        reply = await self._ask_within_context(batch, self._agent._setup.params)
        self._record(reply.content, reply.stop_reason, reply.container)
        stop = stop_for(reply.stop_reason)
        if stop.then == "calls":
            self._repairs = 0
        elif stop.then in ("repair", "fail"):
            if not stop.keep:
                self._model.discard(reply.stop_reason)
            told = not stop.keep or any(block["type"] == "tool_use" for block in reply.content)
            if not (stop.then == "repair" and told and self._may_repair()):
                setting = f" Raise Agent(max_tokens={self._agent._setup.params['max_tokens']})."
                hint = setting if reply.stop_reason == "max_tokens" else ""
                details = f" Details: {reply.stop_details}" if reply.stop_details else ""
                raise stop.error(f"No answer: {stop.why} (stop reason {reply.stop_reason!r}).{hint}{details}")
        return reply.stop_reason

    async def _ask_within_context(self, batch: Batch, params: Any) -> ModelReply:
        """Ask, restarting the history where only that can help: it has grown too long, or its thinking is stale."""
        journal, setup = self._journal, self._agent._setup
        compactions, may_drop_thinking = self._scope.limits.compactions, True
        while True:
            journal.prepare_request(setup.fingerprint)
            may_compact = compactions > 0 and len(journal.messages) > 1
            try:
                reply = await self._ask(batch, params)
                if not (may_compact and stop_for(reply.stop_reason).error is ContextOverflow):
                    return reply
                self._model.discard(reply.stop_reason)
            except ContextOverflow:
                if not may_compact:
                    raise
            except RequestRejected as error:
                # Thinking from an imported history is bound to a system prompt and tools that we never saw.
                if not (may_drop_thinking and _STALE_THINKING.match(str(error))):
                    raise
                may_drop_thinking = False
                journal.add(Restart("setup"))
                continue
            compactions -= 1
            await batch.discard()
            restart, summary = await _compact.compact(journal, self._summarise)
            journal.add(restart)
            self._scope.emit(HistoryCompacted(*self._scope.stamp(), restart.replaced, summary))

    async def _ask(self, batch: Batch, params: Any) -> ModelReply:
        conversation, messages, setup = self._conversation, self._journal.messages, self._agent._setup
        if conversation._encoded is None or conversation._encoded.messages is not messages:
            conversation._encoded = History(messages)
        request = self._request(setup.system, setup.tools, params, messages, "reply")
        try:
            return await self._model.ask(request, conversation._encoded, batch if params is setup.params else None)
        except anyio.get_cancelled_exc_class():
            if self._model.attempt and (text := self._model.attempt.builder.text_so_far()):
                self._record(text, "interrupted", None)
            raise

    async def _summarise(self, transcript: str) -> str:
        self._scope.check_budgets()
        given = self._agent._setup.params
        params = {key: given[key] for key in ("metadata", "inference_geo", "service_tier") if key in given}
        params |= {"max_tokens": min(given["max_tokens"], 8000), "cache_control": None}
        messages = [{"role": "user", "content": [text_block(transcript)]}]
        reply = await self._model.ask(self._request(_compact.SYSTEM, (), params, messages, "summary"), None, None)
        stop = stop_for(reply.stop_reason)
        if not stop.keep or not reply.text.strip():
            raise (ContextOverflow if stop.keep else stop.error)(f"The model gave no summary ({reply.stop_reason}).")
        return reply.text

    async def _last_answer(self, group: TaskGroup) -> None:
        async def ask(batch: Batch) -> str:
            reply = await self._ask_within_context(
                batch, {**self._agent._setup.params, "tool_choice": {"type": "none"}}
            )
            # Not recorded as an answer, so that a resume carries on with the task.
            self._record(reply.content, "limit" if stop_for(reply.stop_reason).keep else reply.stop_reason, None)
            self.gave_last_answer = stop_for(reply.stop_reason).then == "answer"
            return reply.stop_reason

        if not self._journal.open:
            self._journal.add_note(
                "A limit is reached. Use no more tools: give your best answer, and say what is left."
            )
            await self._round(group, ask)

    def _request(self, system: Any, tools: Any, params: Any, messages: Any, purpose: Any) -> ModelRequest:
        scope = self._scope
        return ModelRequest(
            self._agent.model, system, tools, params, messages, purpose, scope.run_id, scope.round, scope.deps
        )

    def _record(self, content: list[Block], stop_reason: str, container: dict[str, Any] | None) -> None:
        self.text = text_of(content)
        if container:
            self._model.container_id = container["id"]
        self._journal.add_reply(content, stop_reason, self._unrecorded(), self._agent._setup.fingerprint, container)

    def _unrecorded(self) -> Usage:
        usage, self._recorded = self._scope.usage - self._recorded, self._scope.usage
        return usage

    def _accept_answer(self) -> bool:
        self.text = self._journal.text
        try:
            self.output = self._agent._output.validate_json(self.text) if self._agent._output else self.text
        except pydantic.ValidationError as error:
            if not self._may_repair():
                raise InvalidOutput(f"The answer does not fit the output type:\n{explain(error)}") from error
            self._journal.add_note(f"Your answer does not fit the schema. Send it again, mended:\n{explain(error)}")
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
        self._take_steering()
        self.inbox = None
        if self._scope.usage != self._recorded:
            self._journal.add(Spent(self._unrecorded()))
        await self._conversation._save()
