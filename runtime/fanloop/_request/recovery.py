"""Gets a reply even if the history is too large, or holds something that the API turns down.

Each cure is tried on a draft of the history. From the outside in, they are: a summary, doing
without async tools, taking out what the API objects to, and doing without tool changes.
"""

from collections.abc import Iterator
from logging import WARNING

from .._errors import ContextOverflow, ModelUnavailable, RequestRejected
from .._journal import revisions
from .._journal.entries import Restart, Revision
from .._journal.late_results import WAIT_TOOL, as_ordinary_calls
from .._journal.stops import OwnStop, stop_for
from .._journal.tool_changes import system_message
from .._log import log
from .._parts import RunParts
from .._turn import replies
from ..events import HistoryCompacted
from . import compaction
from .carryover import encoded_history
from .declarations import Declaration, Declarer, blames_tool_changes, may_blame_tool_changes
from .draft import Draft
from .encode import EncodedHistory, EncodedSettings
from .model import Model
from .reply import ModelReply
from .request import Request
from .summaries import Summariser

_NOT_ABOUT_THE_HISTORY = (None, 401, 402, 429)
_OUTAGES = (None, 429, 503, 529)
_MAX_COMPLAINTS = 50
_CONVINCING_ATTEMPTS = 8


class Recovery:
    """Owns the draft on which one reply is asked for.

    Attributes:
        draft: With the changes that have helped so far.
        settings: Those of the request, or the same without `wait` if only that has worked.
        wait_rejection: What the server said to the request with `wait`, in that case.
        sent: How the request with the reply has told the model of its tools.
    """

    def __init__(
        self, parts: RunParts, model: Model, request: Request, declarer: Declarer, plan: Declaration
    ) -> None:
        self.sent = plan
        self._began_in_place = plan.is_in_place
        self._declarer = declarer
        self._turn = parts.turn
        self._journal = parts.turn.journal
        self.draft = Draft(self._journal.history)
        self.settings = request.settings
        self.wait_rejection: RequestRejected | None = None
        self._parts = parts
        self._model = model
        self._request = request

    def keep_changes(self) -> None:
        self._turn.extend(self.draft.changes)

    def _begin_changes(self) -> None:
        if not self.draft.changes:
            self._turn.extend(replies.prepare_change(self._journal))

    # A history that is too large

    async def ask(self) -> ModelReply:
        """The reply. Each time that the history overflows the window, a summary comes first."""
        for _ in range(self._parts.limits.compactions):
            if len(self.draft.history.messages) < 2:
                break
            try:
                reply = await self._ask_with_or_without_wait()
                if stop_for(reply.stop_reason).error is not ContextOverflow:
                    return reply
            except ContextOverflow:
                pass
            await self._request.preview.discard("model_context_window_exceeded")
            self._begin_changes()
            split = compaction.Split(self.draft.history.messages, self._journal.turns)
            await self.summarise(split, in_place=False)
        return await self._ask_with_or_without_wait()

    async def summarise(self, split: compaction.Split, *, in_place: bool) -> None:
        """Put a summary in the place of the older messages, on the draft.

        Args:
            in_place: First ask within the conversation, which is cached. The history must still fit
                the window, and the settings must leave the model free to answer in plain text.
        """
        declaration = self._declarer.declare(self.draft.history, self.settings)
        if self.draft.history.tool_changes is not None and not declaration.is_in_place:
            in_place = False  # the history holds tool changes that this run must not send
        request = self._request.replace(settings=declaration.settings)
        summariser = Summariser(self._parts, self._model, request)
        summary = await summariser.in_place(self.draft.history) if in_place else None
        summary = summary or await split.summarise_transcript(summariser.of_transcript)
        self.draft = self.draft.then(split.restart(summary))
        self._parts.emitter.emit(HistoryCompacted, len(split.older), summary)

    async def summarise_ahead(self, limit: int, *, in_place: bool) -> None:
        """Summarise if the request would have more than `limit` tokens."""
        history = self._journal.history
        is_mid_reply = history.server_calls or history.messages[-1]["role"] == "assistant"
        if is_mid_reply or compaction.next_request_tokens(history) <= limit:
            return
        split = compaction.Split(history.messages, self._journal.turns)
        # Otherwise a large system prompt or task would bring a summary in every round.
        if split.tokens_freed >= limit // 4:
            await self.summarise(split, in_place=in_place)

    # A server without async tools

    async def _ask_with_or_without_wait(self) -> ModelReply:
        """No error proves that a server lacks async tools, so try the request without them."""
        try:
            return await self._ask_with_remedies()
        except RequestRejected as error:
            is_plain_400 = error.status in (400, 422) and error.error_code is None
            if not (is_plain_400 and WAIT_TOOL in self.settings.tools):
                raise
            self._begin_changes()
            candidate = self.draft
            revision = as_ordinary_calls(candidate.history.messages)
            if revision.messages:
                candidate = candidate.then(revision)
            if len(candidate.history.messages) > 1:
                candidate = candidate.then(Restart("setup"))
            try:
                reply = await self._try(candidate, self.settings.without_wait)
            except RequestRejected:
                raise error from error.__cause__
            self.wait_rejection = error
            return reply

    # A history that the API turns down

    async def _ask_with_remedies(self) -> ModelReply:
        try:
            return await self._send(self.draft, self.settings)
        except RequestRejected as error:
            if not any(self._remedies(self.draft, error)):
                raise
            self._begin_changes()
            return await self._try_remedies(error)
        except ModelUnavailable as error:
            if error.status in _OUTAGES or not any(self._suspects()):
                raise
            self._begin_changes()
            for revision in self._suspects():
                try:
                    return await self._try(self.draft.then(revision), may_retry=False)
                except (ModelUnavailable, RequestRejected):
                    continue
            raise

    async def _try_remedies(self, error: RequestRejected) -> ModelReply:
        """A rejection costs nothing, so find by trial the least that has to go."""
        draft = self.draft
        for _ in range(_MAX_COMPLAINTS):
            for revision in self._remedies(draft, error):
                candidate = draft.then(revision)
                try:
                    return await self._try(candidate)
                except RequestRejected as again:
                    if _complaint(again) != _complaint(error):
                        error = again  # the remedy has helped, but there is more
                        draft = candidate
                        break
            else:
                break
        raise error

    def _remedies(self, draft: Draft, error: RequestRejected) -> Iterator[Revision]:
        if error.status in _NOT_ABOUT_THE_HISTORY:
            return
        has_container = self._container_id(draft) is not None
        yield from revisions.remedies(draft.history, _complaint(error), has_container=has_container)
        if RequestRejected.__name__ in self._journal.failures[-1:]:
            yield from revisions.last_resorts(draft.history, self._journal.recent_input)

    def _suspects(self) -> Iterator[Revision]:
        """Drop a container or a file, since the API may answer 500 for one that is gone."""
        has_failed_before = ModelUnavailable.__name__ in self._journal.failures[-1:]
        # After only a few attempts, one more may well succeed by chance.
        is_lasting = has_failed_before or self._model.retry.attempts >= _CONVINCING_ATTEMPTS
        if is_lasting and self._container_id(self.draft):
            yield Revision("container")
        if has_failed_before:
            yield from revisions.without_references(self.draft.history)

    # One request

    async def _try(
        self, candidate: Draft, settings: EncodedSettings | None = None, *, may_retry: bool = True
    ) -> ModelReply:
        """Ask with some changes, and adopt them if a reply comes."""
        settings = settings or self.settings
        await self._request.preview.discard(OwnStop.REJECTED)
        reply = await self._send(candidate, settings, may_retry=may_retry)
        self.settings = settings
        return reply

    async def _send(
        self, draft: Draft, settings: EncodedSettings, *, may_retry: bool = True
    ) -> ModelReply:
        """If the server may lack tool changes, ask once more with the tools in `tools`."""
        declaration = self._declarer.declare(draft.history, settings)
        try:
            return await self._send_once(draft, declaration, may_retry=may_retry)
        except RequestRejected as error:
            can_do_without = declaration.is_in_place or declaration.settings.betas != settings.betas
            if not (can_do_without and may_blame_tool_changes(error)):
                raise
            if declaration.is_in_place:
                self._begin_changes()
                draft = draft.then(Restart("setup"))
            await self._request.preview.discard(OwnStop.REJECTED)
            try:
                reply = await self._send_once(draft, Declaration(settings), may_retry=may_retry)
            except RequestRejected:
                if blames_tool_changes(error):
                    raise
                raise error from error.__cause__
        self._declarer.give_up()
        log(WARNING, "tool_changes_off", run_id=self._parts.emitter.run_id)
        return reply

    async def _send_once(
        self, draft: Draft, declaration: Declaration, *, may_retry: bool
    ) -> ModelReply:
        """The draft is adopted if a reply comes."""
        if self._began_in_place and not declaration.is_in_place:
            revision = as_ordinary_calls(draft.history.messages)  # their tools may be gone
            draft = draft.then(revision) if revision.messages else draft
        messages = draft.history.messages
        if declaration.changes:
            messages = [*messages, system_message(declaration.changes)]
        if draft.changes or declaration.changes:
            history = EncodedHistory(messages, draft.history.edition)
        else:
            history = encoded_history(self._turn)
        request = self._request.replace(
            settings=declaration.settings,
            history=history,
            container_id=self._container_id(draft),
            may_retry=may_retry,
        )
        reply = await self._model.ask(request)
        self.draft = draft
        self.sent = declaration
        return reply

    def _container_id(self, draft: Draft) -> str | None:
        if self._journal.container_id is None or not draft.has_container:
            return None
        # The API refuses a container unless a server tool may use it.
        is_unchanged = self._journal.history.setup == self.sent.settings.fingerprint
        has_server_tool = any("type" in t and t is not WAIT_TOOL for t in self.settings.tools)
        return self._journal.container_id if is_unchanged or has_server_tool else None


def blames_content(error: RequestRejected) -> bool:
    """Whether a rejection is about something in the messages, and not about a setting."""
    is_possible = error.status not in _NOT_ABOUT_THE_HISTORY
    return is_possible and revisions.blames_content(_complaint(error))


def _complaint(error: RequestRejected) -> str:
    return " ".join([*error.paths, error.error_code or "", error.api_message])
