"""Gets the model's next reply to a journal, and changes the history where there is no other way."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter, time
from typing import Literal

import anyio

from .._calls.environment import Environment
from .._config import RunConfig
from .._errors import ContextOverflow, ModelUnavailable, RequestRejected, RunError
from .._journal import recording
from .._journal.content import Block, Message, text_block, user_message
from .._journal.entries import Input, Restart, Revision
from .._journal.history import History
from .._journal.journal import Journal
from .._journal.revisions import blames_content, last_resorts, remedies
from .._journal.stops import OwnStop, Then, stop_for
from .._model.encode import EncodedHistory, EncodedSettings, encoding_of
from .._model.middleware import ask_through, judges_replies
from .._model.model import Exchange, Model
from .._model.preview import EarlyStart, Preview
from .._model.reply import ModelReply
from .._model.request import ModelRequest
from ..events import HistoryCompacted
from . import compaction

_NOT_ABOUT_THE_HISTORY = (None, 401, 402, 429)
_MAX_COMPLAINTS = 50
_SUMMARY_TOKENS = (4096, 32_000)  # the least room that a summary gets, and the most on a retry
_CONTAINER_IS_GONE = "[Your code execution container is gone, with its files. This one is new.]"


@dataclass(frozen=True, slots=True)
class _Draft:
    """A history with changes that the journal gets only if they turn out to help."""

    history: History
    changes: tuple[Restart | Revision | Input, ...] = ()

    @property
    def has_container(self) -> bool:
        return not any(isinstance(c, Revision) and c.reason == "container" for c in self.changes)

    def then(self, change: Restart | Revision) -> "_Draft":
        history = self.history.draft()
        if isinstance(change, Restart):
            history.restart(change)
            return _Draft(history, (*self.changes, change))
        history.revise(change)
        if change.reason != "container":
            return _Draft(history, (*self.changes, change))
        note = Input([text_block(_CONTAINER_IS_GONE)], "runtime")
        history.add_input(note.content)
        return _Draft(history, (*self.changes, change, note))


@dataclass(frozen=True, kw_only=True, slots=True)
class Question:
    """How to ask for one reply.

    Attributes:
        is_reused: A later request can read this one's messages from the prompt cache.
        is_budgeted: The budget is checked before each attempt.
    """

    settings: EncodedSettings
    early: EarlyStart | None
    is_reused: bool
    is_budgeted: bool = True


class Requester:
    """Owns the way from the journal to a reply, and back, for one run.

    A history that is too large gets a summary, and one that refers to something which is gone loses
    that reference. A request that is turned down all the same is marked in the journal, so that the
    next prompt can take its place.

    Attributes:
        text: Of the last reply that was recorded, whether it was kept or not.
        preview: Of this round's reply.
        stop_reason, replied_at: Set once that reply is whole. The time is by `perf_counter`.
    """

    def __init__(self, config: RunConfig, environment: Environment, model: Model) -> None:
        self.text = ""
        self._config = config
        self._journal = environment.writer.journal
        self._emitter = environment.emitter
        self._deps = environment.deps
        self._drain = environment.drain
        self._model = model
        self._draft = _Draft(self._journal.history)
        self.begin_round()

    def begin_round(self) -> None:
        self.preview = Preview(self._emitter)
        self.stop_reason: str | None = None
        self.replied_at: float | None = None

    @property
    def request_id(self) -> str | None:
        return self._model.request_id

    async def ask(self, question: Question) -> ModelReply:
        """The next reply, not yet recorded. When cancelled, it records the text so far."""
        journal = self._journal
        recording.deliver(journal)
        recording.prepare_request(journal, question.settings.fingerprint)
        self._draft = _Draft(journal.history)
        self.preview = Preview(
            self._emitter,
            is_live=not judges_replies(self._config.model_middleware),
            early=question.early,
            on_lost=_LostCalls(journal).tell,
        )
        try:
            reply = await self._ask_until_it_fits(question)
        except ContextOverflow:
            self._mark(OwnStop.TOO_LARGE)
            raise
        except RequestRejected as error:
            if error.status not in _NOT_ABOUT_THE_HISTORY and blames_content(_complaint(error)):
                self._mark(OwnStop.REJECTED)
            self.preview.drop(type(error).__name__)
            raise
        except RunError as error:
            self.preview.drop(type(error).__name__)
            self._keep_draft()
            raise
        except Exception:
            if self._config.model_middleware:
                self._mark(OwnStop.BLOCKED)
            raise
        except anyio.get_cancelled_exc_class():
            self._keep_draft()
            self._keep_text_so_far()
            raise
        self._keep_draft()
        self.stop_reason = reply.stop_reason
        self.replied_at = perf_counter()
        return reply

    def record(self, reply: ModelReply, stop_reason: str | None = None) -> None:
        """Add a reply to the journal, under its own stop reason or under another."""
        self.text = reply.text
        stop_reason = stop_reason or reply.stop_reason
        if stop_for(stop_reason).keep:
            streamed = self.preview.reader.blocks if self.preview.reader else []
        else:
            self.preview.drop(reply.stop_reason)
            streamed = []
        recording.add_reply(
            self._journal,
            reply.content,
            stop_reason,
            streamed=streamed,
            setup=self._config.settings.fingerprint,
            container=reply.container,
            at=time(),
        )

    def _mark(self, reason: OwnStop) -> None:
        self.record(ModelReply([], reason))

    def _keep_draft(self) -> None:
        for change in self._draft.changes:
            self._journal.add(change)
        self._draft = _Draft(self._journal.history)

    def _keep_text_so_far(self) -> None:
        reader = self.preview.reader
        text = reader.text_so_far if reader and self.preview.is_live else ""
        if self._drain.has_begun:
            self.preview.drop("the run was suspended")  # the next one asks again
        elif text.strip():
            self.record(ModelReply([text_block(text)], OwnStop.INTERRUPTED))
        elif reader:
            recording.add_lost_calls(self._journal, reader.blocks)

    def _begin_changes(self) -> None:
        if not self._draft.changes:
            recording.prepare_change(self._journal)

    # A history that is too large

    async def _ask_until_it_fits(self, question: Question) -> ModelReply:
        for _ in range(self._config.limits.compactions):
            if len(self._draft.history.messages) < 2:
                break
            try:
                reply = await self._ask_with_remedies(question)
                if stop_for(reply.stop_reason).error is not ContextOverflow:
                    return reply
                await self.preview.discard(reply.stop_reason)
            except ContextOverflow:
                await self.preview.discard(OwnStop.TOO_LARGE)
            await self._compact()
        return await self._ask_with_remedies(question)

    async def _compact(self) -> None:
        self._begin_changes()
        messages = self._draft.history.messages
        restart, summary = await compaction.compact(messages, self._journal.turns, self._summarise)
        self._draft = self._draft.then(restart)
        self._emitter.emit(HistoryCompacted, restart.replaced, summary)

    async def _summarise(self, transcript: str) -> str:
        """A summary that was cut off is never used: what it leaves out may be what matters most."""
        given = self._config.settings.params
        carried = ("metadata", "inference_geo", "service_tier")
        params = {key: given[key] for key in carried if key in given}
        least, most = _SUMMARY_TOKENS
        room = max(given["max_tokens"], least)
        instructions = compaction.INSTRUCTIONS
        for _ in range(self._config.limits.repairs + 1):
            fields = {**params, "max_tokens": room, "cache_control": None}
            exchange = Exchange(
                settings=EncodedSettings(instructions, (), fields),
                history=EncodedHistory([user_message([text_block(transcript)])]),
                preview=Preview(self._emitter),
            )
            reply = await self._send(exchange, "summary")
            stop = stop_for(reply.stop_reason)
            if stop.then is Then.ANSWER and reply.text.strip():
                return reply.text
            if not stop.keep:
                raise stop.error(f"The model gave no summary ({reply.stop_reason}).")
            room = max(room, min(4 * room, most))
            instructions = f"{compaction.INSTRUCTIONS} Be brief: an earlier summary was too long."
        raise compaction.NoSummary(f"The model gave no whole summary ({reply.stop_reason}).")

    # A history that the API rejects

    async def _ask_with_remedies(self, question: Question) -> ModelReply:
        try:
            return await self._ask_on(self._draft, question)
        except RequestRejected as error:
            if error.status in _NOT_ABOUT_THE_HISTORY or not any(
                self._remedies(self._draft, error)
            ):
                raise
            self._begin_changes()
            return await self._try_remedies(question, error)
        except ModelUnavailable as error:
            # A container that is gone can draw a plain 500, for ever.
            if not (self._container_id(self._draft) and error.status == 500):
                raise
            self._begin_changes()
            candidate = self._draft.then(Revision("container"))
            try:
                reply = await self._ask_on(candidate, question, may_retry=False)
            except (ModelUnavailable, RequestRejected):
                raise error from error.__cause__
            self._draft = candidate
            return reply

    async def _try_remedies(self, question: Question, error: RequestRejected) -> ModelReply:
        """A rejection costs nothing, so find by trial the least that has to go."""
        draft = self._draft
        for _ in range(_MAX_COMPLAINTS):
            for revision in self._remedies(draft, error):
                candidate = draft.then(revision)
                await self.preview.discard(OwnStop.REJECTED)
                try:
                    reply = await self._ask_on(candidate, question)
                except RequestRejected as again:
                    if _complaint(again) == _complaint(error):
                        continue
                    error = again  # the remedy has helped, but there is more
                    draft = candidate
                    break
                self._draft = candidate
                return reply
            else:
                break
        raise error

    def _remedies(self, draft: _Draft, error: RequestRejected) -> Iterator[Revision]:
        has_container = self._container_id(draft) is not None
        yield from remedies(draft.history, _complaint(error), has_container=has_container)
        if self._journal.failures[-1:] == [RequestRejected.__name__]:
            yield from last_resorts(draft.history, self._journal.recent_input)

    # One request

    def _container_id(self, draft: _Draft) -> str | None:
        settings = self._config.settings
        # The API refuses a container unless a server tool may use it.
        is_unchanged = self._journal.history.setup == settings.fingerprint
        may_use = is_unchanged or any("type" in tool for tool in settings.tools)
        return self._journal.container_id if may_use and draft.has_container else None

    async def _ask_on(
        self, draft: _Draft, question: Question, *, may_retry: bool = True
    ) -> ModelReply:
        exchange = Exchange(
            settings=question.settings,
            history=encoding_of(draft.history),
            preview=self.preview,
            container_id=self._journal.container_id and self._container_id(draft),
            is_reused=question.is_reused,
            is_budgeted=question.is_budgeted,
            may_retry=may_retry,
        )
        return await self._send(exchange, "reply")

    async def _send(self, exchange: Exchange, purpose: Literal["reply", "summary"]) -> ModelReply:
        config = self._config
        if not config.model_middleware:
            return await self._model.ask(config.model, exchange)
        settings = exchange.settings
        original = ModelRequest(
            model=config.model,
            system=settings.system,
            tools=settings.tools,
            params=settings.params,
            messages=tuple(exchange.history.messages),
            purpose=purpose,
            run_id=self._emitter.run_id,
            round=self._emitter.round,
            deps=self._deps,
        )

        async def send(request: ModelRequest) -> ModelReply:
            return await self._model.ask(request.model, exchange.changed_to(request, original))

        return await ask_through(config.model_middleware, send, original, exchange.preview)


@dataclass(frozen=True, slots=True)
class _LostCalls:
    """Records the server's calls in a lost reply. A method of `Requester` would make a cycle."""

    journal: Journal

    def tell(self, blocks: list[Block]) -> Message | None:
        """The message about them that a retry must add to its request, if any."""
        messages = self.journal.history.messages
        count = len(messages)
        recording.add_lost_calls(self.journal, blocks)
        return messages[-1] if len(messages) > count else None


def _complaint(error: RequestRejected) -> str:
    return " ".join([*error.paths, error.error_code or "", error.api_message])
