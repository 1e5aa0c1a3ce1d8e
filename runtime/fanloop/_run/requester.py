"""Gets the model's next reply to a journal, and changes the history where there is no other way."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter, time

import anyio

from .._calls.environment import Environment
from .._config import RunConfig
from .._errors import ContextOverflow, ModelUnavailable, RequestRejected, RunError
from .._event_loop import Resource
from .._journal import recording
from .._journal.content import Block, Message, text_block
from .._journal.entries import Input, Restart, Revision
from .._journal.history import History
from .._journal.journal import Journal
from .._journal.late_results import WAIT_TOOL, as_ordinary_calls
from .._journal.revisions import blames_content, last_resorts, remedies
from .._journal.stops import OwnStop, stop_for
from .._model.encode import EncodedSettings, encoding_of
from .._model.middleware import judges_replies
from .._model.model import Exchange
from .._model.preview import EarlyStart, Preview
from .._model.reply import ModelReply
from ..events import HistoryCompacted
from . import compaction
from .sender import Sender
from .summaries import Summariser

_NOT_ABOUT_THE_HISTORY = (None, 401, 402, 429)
_MAX_COMPLAINTS = 50
# The models, each with its address, that have been seen to lack async tools.
_LACKING_WAIT = Resource(lambda _: set[tuple[str, str]]())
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
        uses_wait: Requests declare the `wait` tool, so calls may go to the background.
        preview: Of this round's reply.
        stop_reason, replied_at: Set once that reply is whole. The time is by `perf_counter`.
    """

    def __init__(self, config: RunConfig, environment: Environment, sender: Sender) -> None:
        self.text = ""
        self._config = config
        self._journal = environment.writer.journal
        self._emitter = environment.emitter
        self._environment = environment
        self._drain = environment.drain
        self._sender = sender
        self._setup = config.settings.fingerprint  # of the last request
        self.uses_wait = config.toolbox.has_wait and _platform(config) not in environment.loop.get(
            _LACKING_WAIT
        )
        self._draft = _Draft(self._journal.history)
        self.begin_round()

    def begin_round(self) -> None:
        self.preview = Preview(self._emitter)
        self.stop_reason: str | None = None
        self.replied_at: float | None = None

    @property
    def request_id(self) -> str | None:
        return self._sender.request_id

    async def ask(self, question: Question) -> ModelReply:
        """The next reply, not yet recorded. When cancelled, it records the text so far."""
        journal = self._journal
        recording.deliver(journal)
        self._setup = self._usable(question.settings).fingerprint
        recording.prepare_request(journal, self._setup)
        self._draft = _Draft(journal.history)
        self.preview = Preview(
            self._emitter,
            is_live=not judges_replies(self._config.model_middleware),
            early=question.early,
            output=self._config.output,
            server_calls=journal.history.server_calls,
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
            setup=self._setup,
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
        limits = self._config.limits
        if limits.compact_at is not None:
            await self._compact_ahead(question, limits.compact_at)
        for _ in range(limits.compactions):
            if len(self._draft.history.messages) < 2:
                break
            try:
                reply = await self._ask_in_a_form_that_works(question)
                if stop_for(reply.stop_reason).error is not ContextOverflow:
                    return reply
                await self.preview.discard(reply.stop_reason)
            except ContextOverflow:
                await self.preview.discard(OwnStop.TOO_LARGE)
            self._begin_changes()
            cut = compaction.Cut(self._draft.history.messages, self._journal.turns)
            await self._summarise(cut, None, is_budgeted=question.is_budgeted)
        return await self._ask_in_a_form_that_works(question)

    async def compact(self) -> None:
        """Summarise now, and keep that at once."""
        history = self._journal.history
        if len(history.messages) > 1:
            ends_in_reply = history.messages[-1]["role"] == "assistant"
            if history.server_calls:
                self._begin_changes()
            cut = compaction.Cut(history.messages, self._journal.turns, keeps_answer=ends_in_reply)
            settings = self._usable(self._config.unforced_settings or self._config.settings)
            await self._summarise(cut, settings, is_budgeted=False)
            self._keep_draft()

    async def _compact_ahead(self, question: Question, limit: int) -> None:
        history = self._journal.history
        if history.server_calls or compaction.next_request_tokens(history) <= limit:
            return
        cut = compaction.Cut(history.messages, self._journal.turns)
        # Otherwise a large system prompt or task would bring a summary in every round.
        if cut.tokens_freed >= limit // 4 and history.messages[-1]["role"] != "assistant":
            settings = self._usable(question.settings)
            await self._summarise(cut, settings, is_budgeted=question.is_budgeted)

    async def _summarise(
        self, cut: compaction.Cut, cached: EncodedSettings | None, *, is_budgeted: bool
    ) -> None:
        """`cached` are the settings under which the history is cached, if it still fits."""
        summariser = Summariser(
            self._config, self._environment, self._sender, is_budgeted=is_budgeted
        )
        summary = await summariser.in_place(self._draft.history, cached) if cached else None
        summary = summary or await cut.summarise_transcript(summariser.of_transcript)
        self._draft = self._draft.then(cut.restart(summary))
        self._emitter.emit(HistoryCompacted, len(cut.older), summary)

    # A history that the API rejects

    async def _ask_in_a_form_that_works(self, question: Question) -> ModelReply:
        """No error says for certain that async tools are lacking. Doing without them shows it."""
        try:
            return await self._ask_with_remedies(question)
        except RequestRejected as error:
            if not (self.uses_wait and error.status in (400, 422) and error.error_code is None):
                raise
            self._begin_changes()
            revision = as_ordinary_calls(self._draft.history.messages)
            candidate = self._draft.then(revision) if revision.messages else self._draft
            if len(candidate.history.messages) > 1:
                candidate = candidate.then(Restart("setup"))
            self.uses_wait = False
            try:
                await self.preview.discard(OwnStop.REJECTED)
                reply = await self._ask_on(candidate, question)
            except RequestRejected:
                self.uses_wait = True
                raise error from error.__cause__
        self._draft = candidate
        self._setup = self._usable(question.settings).fingerprint
        if not self._config.retry.fallback_models:  # or it may have been one of those that lacks it
            self._environment.loop.get(_LACKING_WAIT).add(_platform(self._config))
        return reply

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

    def _usable(self, settings: EncodedSettings) -> EncodedSettings:
        lacks_wait = self._config.toolbox.has_wait and not self.uses_wait
        return settings.without_wait if lacks_wait else settings

    def _container_id(self, draft: _Draft) -> str | None:
        settings = self._config.settings
        # The API refuses a container unless a server tool may use it.
        is_unchanged = self._journal.history.setup == self._setup
        may_use = is_unchanged or any("type" in t and t is not WAIT_TOOL for t in settings.tools)
        return self._journal.container_id if may_use and draft.has_container else None

    async def _ask_on(
        self, draft: _Draft, question: Question, *, may_retry: bool = True
    ) -> ModelReply:
        exchange = Exchange(
            settings=self._usable(question.settings),
            history=encoding_of(draft.history),
            preview=self.preview,
            container_id=self._journal.container_id and self._container_id(draft),
            is_reused=question.is_reused,
            is_budgeted=question.is_budgeted,
            may_retry=may_retry,
        )
        return await self._sender.send(exchange, "reply")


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


def _platform(config: RunConfig) -> tuple[str, str]:
    address = getattr(config.client, "base_url", None) or os.getenv("ANTHROPIC_BASE_URL", "")
    return str(address), config.model


def _complaint(error: RequestRejected) -> str:
    return " ".join([*error.paths, error.error_code or "", error.api_message])
