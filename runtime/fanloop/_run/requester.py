"""From the journal to the model's next reply, and from that reply back into the journal."""

from functools import partial
from logging import WARNING
from time import perf_counter, time

import anyio

from .._calls.environment import Environment
from .._calls.scheduler import Scheduler
from .._config import RunConfig
from .._errors import ContextOverflow, Refused, RequestRejected, RunError
from .._event_loop import TaskGroup
from .._journal.content import Block, Message, reply_text, text_block
from .._journal.stops import OwnStop, stop_for
from .._log import log
from .._request import compaction
from .._request.async_tools import ASYNC_TOOL_SUPPORT
from .._request.carryover import encoded_history
from .._request.declarations import Declaration, Declarer, takes_tool_changes
from .._request.encode import INLINE_TOOLS_BETA, EncodedSettings
from .._request.middleware import judges_replies
from .._request.model import Model
from .._request.preview import Preview
from .._request.recovery import Recovery, blames_content
from .._request.reply import ModelReply
from .._request.request import Request
from .._turn import replies
from .._turn.turn import Turn


class Requester:
    """Owns a run's latest reply, from its request until it is recorded.

    A request that is turned down is marked in the journal, so that the next prompt can take its
    place.

    Attributes:
        uses_wait: Requests declare the `wait` tool, so calls may go to the background.
        preview: Of this round's reply.
        stop_reason, replied_at: Set once that reply is whole. The time is by `perf_counter`.
    """

    def __init__(
        self,
        config: RunConfig,
        environment: Environment,
        scheduler: Scheduler,
        tasks: TaskGroup,
        *,
        is_subagent: bool,
    ) -> None:
        self._last_content: list[Block] = []
        self._no_preview = Preview(environment.emitter)  # until a round asks for a reply
        self._agents_config = config
        self._config = config  # with the run's tools
        self._environment = environment
        self._turn = environment.turn
        self._journal = environment.turn.journal
        self._model = Model(
            environment,
            tasks,
            client=config.client,
            retry=config.retry,
            middleware=config.model_middleware,
            uses_threads=config.uses_threads,
        )
        self._model.cache.recall(config.model, config.settings)
        observers = environment.emitter.observers
        self._is_traced = any(getattr(each, "traces_requests", False) for each in observers)
        self._scheduler = scheduler
        self._declarer = Declarer(
            environment.turn,
            original=config.original_tools,
            is_supported=partial(_takes_tool_changes, config),
            outlives_run=not is_subagent,
        )
        self._sent = Declaration(config.settings)  # with the last request
        self._compact_at = config.limits.compact_at
        self.uses_wait = config.toolbox.has_wait and not self._is_known_to_lack_wait()
        self.begin_round()

    def begin_round(self) -> None:
        self.preview = self._no_preview
        self.stop_reason: str | None = None
        self.replied_at: float | None = None
        self._model.queued = 0

    def refresh_tools(self) -> RunConfig:
        """Take up any change of the run's tools, and give the settings that have them."""
        tools = self._environment.tools
        tools.refresh()
        if tools.toolbox is not self._config.toolbox:
            self._declarer.expects_changes = True
            had_wait = self._config.toolbox.has_wait
            self._config = self._agents_config.with_toolbox(tools.toolbox)
            if tools.toolbox.has_wait and not had_wait:
                self.uses_wait = not self._is_known_to_lack_wait()
        return self._config

    async def close(self) -> None:
        await self._model.cache.close()

    @property
    def text(self) -> str:
        """Of the last reply that was recorded, whether it was kept or not."""
        return reply_text(self._last_content)

    @property
    def queued(self) -> float:
        """The seconds for which this round's requests have waited to be sent."""
        return self._model.queued

    @property
    def request_id(self) -> str | None:
        return self._model.request_id

    async def ask(
        self, settings: EncodedSettings, *, is_reused: bool, is_budgeted: bool = True
    ) -> ModelReply:
        """The next reply, not yet recorded. When cancelled, it records the text so far.

        The arguments are those of a `Request`.
        """
        journal = self._journal
        settings = self._as_the_server_takes_them(settings)
        sent = self._declarer.declare(journal.history, settings)
        self._sent = sent
        setup = sent.settings.fingerprint
        self._turn.extend(
            replies.prepare_request(journal, setup, keeps_tool_changes=sent.is_in_place)
        )
        self.preview = Preview(
            self._environment.emitter,
            is_live=not judges_replies(self._config.model_middleware),
            calls=self._scheduler,
            output=self._config.output,
            server_calls=journal.history.server_calls,
            on_lost=partial(_tell_of_lost_calls, self._turn),
        )
        recovery = self._begin_request(settings, is_reused=is_reused, is_budgeted=is_budgeted)
        try:
            if self._compact_at is not None:
                await self._summarise_ahead(recovery, self._compact_at)
            reply = await recovery.ask()
        except BaseException as error:
            self._record_failure(error, recovery)
            raise
        recovery.keep_changes()
        self._sent = recovery.sent
        if recovery.wait_rejection:
            self._do_without_wait(recovery.wait_rejection)
        elif self.uses_wait:
            support = self._environment.loop.get(ASYNC_TOOL_SUPPORT)
            support.clear(self._config.client, self._config.model)
        self.stop_reason = reply.stop_reason
        self.replied_at = perf_counter()
        return reply

    def record(self, reply: ModelReply, stop_reason: str | None = None) -> None:
        """Add a reply to the journal, under its own stop reason or under another."""
        self._last_content = reply.content
        stop_reason = stop_reason or reply.stop_reason
        if not stop_for(stop_reason).keep:
            self.preview.drop(reply.stop_reason)
        entries = replies.record_reply(
            self._journal,
            reply.content,
            stop_reason,
            streamed=self.preview.reader.blocks if self.preview.reader else [],
            setup=self._sent.settings.fingerprint,
            tools=self._declarer.definitions_to_store(self._journal.history, self._sent),
            tool_changes=self._sent.changes,
            container=reply.container,
            at=time(),
        )
        self._turn.extend(entries)

    async def compact(self) -> None:
        """Summarise now, and keep that at once."""
        history = self._journal.history
        if len(history.messages) < 2:
            return
        if history.server_calls:
            self._turn.extend(replies.prepare_change(self._journal))
        ends_in_reply = history.messages[-1]["role"] == "assistant"
        split = compaction.Split(history.messages, self._journal.turns, keeps_answer=ends_in_reply)
        settings = self._config.unforced_settings or self._config.settings
        settings = self._as_the_server_takes_them(settings)
        self._sent = self._declarer.declare(history, settings)
        recovery = self._begin_request(settings, is_reused=False, is_budgeted=False)
        await recovery.summarise(split, in_place=self._allows_plain_text(settings))
        recovery.keep_changes()

    def _begin_request(
        self, settings: EncodedSettings, *, is_reused: bool, is_budgeted: bool
    ) -> Recovery:
        request = Request(
            model=self._config.model,
            settings=settings,
            history=encoded_history(self._turn),
            preview=self.preview,
            is_reused=is_reused,
            is_budgeted=is_budgeted,
            is_traced=self._is_traced,
        )
        return Recovery(self._environment, self._model, request, self._declarer, self._sent)

    def _allows_plain_text(self, settings: EncodedSettings) -> bool:
        return not (self._config.output or self._config.forces_a_call(settings))

    async def _summarise_ahead(self, recovery: Recovery, limit: int) -> None:
        """An early summary only saves money. If it fails, the run goes on and tries no other."""
        try:
            in_place = self._allows_plain_text(recovery.settings)
            await recovery.summarise_ahead(limit, in_place=in_place)
        except (ContextOverflow, Refused) as error:
            self._compact_at = None
            run_id = self._environment.emitter.run_id
            log(WARNING, "summary_failed", run_id=run_id, error=type(error).__name__)

    def _record_failure(self, error: BaseException, recovery: Recovery) -> None:
        """Keep a summary, unless the request was turned down: it may quote the cause."""
        if isinstance(error, ContextOverflow):
            self.record(ModelReply([], OwnStop.TOO_LARGE))
        elif isinstance(error, RequestRejected) and blames_content(error):
            self.record(ModelReply([], OwnStop.REJECTED))
        elif isinstance(error, RunError):
            recovery.keep_changes()
            self.preview.drop(type(error).__name__)
        elif isinstance(error, anyio.get_cancelled_exc_class()):
            recovery.keep_changes()
            self._sent = self._declarer.declare(self._journal.history, recovery.settings)
            self._keep_text_so_far()
        elif isinstance(error, Exception) and self._config.model_middleware:
            self.record(ModelReply([], OwnStop.BLOCKED))

    def _keep_text_so_far(self) -> None:
        reader = self.preview.reader
        text = reader.text_so_far if reader and self.preview.is_live else ""
        if self._environment.drain.has_begun:
            self.preview.drop("the run was suspended")  # the next one asks again
        elif text.strip():
            self.record(ModelReply([text_block(text)], OwnStop.INTERRUPTED))
        elif reader:
            self._turn.extend(replies.tell_of_lost_calls(reader.blocks))

    def _is_known_to_lack_wait(self) -> bool:
        """A turn that began without `wait` stays so, since a change of tools voids its thinking."""
        journal = self._journal
        is_under_way = bool(journal.turns) and journal.turns[-1].has_reply
        if is_under_way and journal.history.setup == self._config.settings.without_wait.fingerprint:
            return True
        support = self._environment.loop.get(ASYNC_TOOL_SUPPORT)
        return support.is_lacking(self._config.client, self._config.model)

    def _as_the_server_takes_them(self, settings: EncodedSettings) -> EncodedSettings:
        lacks_wait = self._config.toolbox.has_wait and not self.uses_wait
        return settings.without_wait if lacks_wait else settings

    def _do_without_wait(self, rejection: RequestRejected) -> None:
        environment = self._environment
        model = self._config.model
        self.uses_wait = False
        log(WARNING, "background_calls_off", run_id=environment.emitter.run_id, model=model)
        if not self._config.retry.fallback_models:  # or a fallback may have drawn the rejection
            environment.loop.get(ASYNC_TOOL_SUPPORT).report(self._config.client, model, rejection)


def _takes_tool_changes(config: RunConfig) -> bool:
    """Whoever names the beta in `params` vouches for the server and the models."""
    # Middleware may hide a tool by filtering `tools`, or look for the prompt in the last message.
    # A system message with tool changes would get past both.
    if config.model_middleware:
        return False
    if INLINE_TOOLS_BETA in config.settings.betas:
        return True
    models = (config.model, *config.retry.fallback_models)
    return not config.is_third_party and takes_tool_changes(config.client, models)


def _tell_of_lost_calls(turn: Turn, blocks: list[Block]) -> Message | None:
    """Record the server's calls in a lost reply, and give the message that a retry must add."""
    messages = turn.journal.history.messages
    count = len(messages)
    turn.extend(replies.tell_of_lost_calls(blocks))
    return messages[-1] if len(messages) > count else None
