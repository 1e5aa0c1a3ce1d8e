"""From the journal to a request, and from its reply back into the journal. Restarts the history where it must."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio

from . import _compact
from ._conversation.content import text_block
from ._conversation.conversation import Conversation
from ._conversation.entries import Restart, Spent
from ._conversation.mend import without_loose_ends
from ._conversation.stops import stop_for
from ._errors import ContextOverflow, RequestRejected, RunError
from ._model.model import EarlyStart, Model
from ._model.reply import ModelReply
from ._model.request import History, ModelRequest, live_container
from ._scope import Scope
from ._usage import Usage
from .events import HistoryCompacted

if TYPE_CHECKING:
    from ._agent import Agent

_STALE_THINKING = re.compile(r"(?=.*thinking).*(signature|b[io]u?nd|prefix|modified)", re.I | re.S)
_BAD_CONTENT = re.compile(r"messages\.\d|\b(image|document|pdf|file|url)\b", re.I)


class Asker:
    def __init__(self, agent: "Agent[Any, Any]", scope: Scope, conversation: Conversation) -> None:
        self.text = ""  # of this run's last reply, kept or not
        self.model = Model(
            scope, agent._client, agent._setup, agent._retry, agent._model_middleware
        )
        self._agent, self._scope, self._conversation = agent, scope, conversation
        self._journal = conversation._journal
        self._recorded = Usage()
        # The API refuses a container unless a server tool may use it.
        if self._journal.setup == agent._setup.fingerprint or any(
            "type" in tool for tool in agent._setup.tools
        ):
            self.model.container_id = live_container(self._journal.container)

    async def ask(self, early: EarlyStart | None, **params: Any) -> ModelReply:
        """The model's next reply. `params` are request fields for this request alone."""
        journal, setup = self._journal, self._agent._setup
        uncompacted, compactions, may_drop_thinking = None, self._scope.limits.compactions, True
        while True:
            journal.prepare_request(setup.fingerprint)
            may_compact = compactions > 0 and len(journal.messages) > 1
            try:
                reply = await self._send(
                    early, {**setup.params, **params} if params else setup.params
                )
                if not (may_compact and stop_for(reply.stop_reason).error is ContextOverflow):
                    return reply
                self.model.discard(reply.stop_reason)
            except ContextOverflow:
                if not may_compact:
                    if uncompacted:  # the summaries did not help, so they must not cost the history
                        journal.add(
                            Restart(
                                "withdrawn", without_loose_ends(uncompacted), len(journal.messages)
                            )
                        )
                    self.record(ModelReply([], "too_large"))
                    raise
            except RequestRejected as error:
                # Thinking from an imported history is bound to a system prompt and tools that we never saw.
                if not (may_drop_thinking and _STALE_THINKING.match(str(error))):
                    if error.status == 400 and _BAD_CONTENT.search(str(error)):
                        self.record(ModelReply([], "rejected"))
                    raise
                may_drop_thinking = False
                journal.add(Restart("setup"))
                continue
            except Exception as error:
                if self._agent._model_middleware and not isinstance(error, RunError):
                    self.record(ModelReply([], "blocked"))
                raise
            uncompacted, compactions = uncompacted or journal.messages, compactions - 1
            if early:
                await early.discard()
            restart, summary = await _compact.compact(journal, self._summarise)
            journal.add(restart)
            self._scope.emit(HistoryCompacted(*self._scope.stamp(), restart.replaced, summary))

    def record(self, reply: ModelReply) -> None:
        self.text = reply.text
        if reply.container:
            self.model.container_id = reply.container["id"]
        setup = self._agent._setup.fingerprint
        self._journal.add_reply(
            reply.content, reply.stop_reason, self._unrecorded(), setup, reply.container
        )

    def record_spending(self) -> None:
        if self._scope.usage != self._recorded:
            self._journal.add(Spent(self._unrecorded()))

    def _unrecorded(self) -> Usage:
        usage, self._recorded = self._scope.usage - self._recorded, self._scope.usage
        return usage

    async def _send(self, early: EarlyStart | None, params: Mapping[str, Any]) -> ModelReply:
        conversation, messages = self._conversation, self._journal.messages
        if conversation._encoded is None or conversation._encoded.messages is not messages:
            conversation._encoded = History(messages)
        try:
            request = self._request(
                self._agent._setup.system, self._agent._setup.tools, params, messages, "reply"
            )
            return await self.model.ask(request, conversation._encoded, early)
        except anyio.get_cancelled_exc_class():
            if self._agent._model_middleware:
                self.model.discard("interrupted")  # no guardrail has passed this text
            elif self.model.attempt and (text := self.model.attempt.builder.text_so_far()):
                self.record(ModelReply(text, "interrupted"))
            raise

    async def _summarise(self, transcript: str) -> str:
        self._scope.check_budgets()
        given = self._agent._setup.params
        params = {
            key: given[key] for key in ("metadata", "inference_geo", "service_tier") if key in given
        }
        params |= {"max_tokens": 4096, "cache_control": None}
        messages = [{"role": "user", "content": [text_block(transcript)]}]
        reply = await self.model.ask(
            self._request(_compact.SYSTEM, (), params, messages, "summary"), None, None
        )
        stop = stop_for(reply.stop_reason)
        if not stop.keep or not reply.text.strip():
            raise (ContextOverflow if stop.keep else stop.error)(
                f"The model gave no summary ({reply.stop_reason})."
            )
        return reply.text

    def _request(
        self, system: Any, tools: Any, params: Mapping[str, Any], messages: Any, purpose: Any
    ) -> ModelRequest:
        scope, model = self._scope, self._agent.model
        return ModelRequest(
            model, system, tools, params, messages, purpose, scope.run_id, scope.round, scope.deps
        )
