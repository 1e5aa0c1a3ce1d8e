"""The API's message threads: the server keeps the history, and a request holds only what is new.

The journal stays the truth. Whenever the server's copy may differ from it, or the server objects in
any way, the whole history is sent again, so a thread can fail without losing anything.
"""

from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from .._errors import RequestRejected
from .._journal.content import SERVER_CALLS, Message, is_result
from .._usage import fallback_model, total_input
from .encode import EPHEMERAL, EncodedHistory, EncodedSettings
from .reply import Answer, ModelReply
from .request import Request

_BETA = "message-threads-2026-08-12"
_MENDED_BY_A_NEW_THREAD = (
    "thread_not_found",
    "thread_already_continued",
    "thread_continue_in_flight",
    "thread_fingerprint_mismatch",
)
_CACHE_LOOKBACK = 20  # positions
_LEAST_SHARE = 0.9  # of the last request's tokens, since the server may drop some thinking
_LEAST_BYTES_PER_TOKEN = 2

Ask = Callable[[Request], Awaitable[Answer]]


class _ServerCopy(NamedTuple):
    """What the server holds, and the id of the reply from which it can go on, once.

    Attributes:
        least_input_tokens: A request that goes on from here counts about this many, or more.
    """

    reply_id: str
    model: str
    settings: EncodedSettings
    messages: list[Message]
    least_input_tokens: int


class Thread:
    """Owns what is known of one conversation's thread on the server. It is not stored."""

    def __init__(self) -> None:
        self._copy: _ServerCopy | None = None
        self._is_given_up = False
        self._was_just_lost = False  # the last `continue` found no thread
        self._has_been_continued = False  # so the server does keep threads

    @property
    def is_kept(self) -> bool:
        """Whether the server has gone on from its own copy, and has not failed to since."""
        return self._has_been_continued and not self._is_given_up

    async def ask(self, ask: Ask, request: Request) -> Answer:
        """Get a reply, with as little of the history as the server can do with."""
        copy = self._copy
        self._copy = None
        messages = list(request.history.messages)
        try:
            if copy and _can_continue(copy, request.model, request.settings, messages):
                answer = await self._continue(ask, copy, request, messages)
                if answer:
                    return answer
            if not self._is_given_up:
                settings = _threaded(request.settings, {"type": "create"})
                answer = await ask(request.replace(settings=settings))
                self._remember(answer.reply, request, messages, least_input_tokens=0)
                return answer
        except RequestRejected as error:
            if error.status not in (400, 404, 422):
                raise
            await request.preview.discard("the thread was refused")
        answer = await ask(request)
        self._is_given_up = True  # the request works without a thread, so the thread was at fault
        return answer

    def without_thread(self, request: Request) -> Request:
        """A request that finds the thread's entries in the cache, but leaves the thread alone."""
        if self._is_given_up:
            return request
        return request.replace(settings=_threaded(request.settings, None))

    def with_beta(self, settings: EncodedSettings) -> EncodedSettings:
        """For a request with markers of its own. Other betas would miss the thread's cache."""
        if self._is_given_up:
            return settings
        return settings.with_params(betas=[*settings.betas, _BETA])

    async def _continue(
        self, ask: Ask, copy: _ServerCopy, request: Request, messages: list[Message]
    ) -> Answer | None:
        """Gives `None` if the whole history has to be sent."""
        news = EncodedHistory(messages[len(copy.messages) :])
        if not (self._has_been_continued or _would_show_a_lost_history(copy, news.messages)):
            return None
        step = {"type": "continue", "previous_message_id": copy.reply_id}
        fields = _threaded(request.settings, step, repeats_setup=False)
        try:
            answer = await ask(request.replace(settings=fields, history=news, is_reused=False))
        except RequestRejected as error:
            if error.error_code not in _MENDED_BY_A_NEW_THREAD:
                raise
            is_lost = error.error_code == "thread_not_found"
            self._is_given_up = is_lost and self._was_just_lost
            self._was_just_lost = is_lost
            await request.preview.discard("the thread has ended")
            return None
        self._was_just_lost = False
        # A gateway that ignores `thread` answers the news alone. Only the count shows it.
        if total_input(answer.reply.usage) < copy.least_input_tokens * _LEAST_SHARE:
            self._is_given_up = True
            await request.preview.discard("the server has no thread")
            return None
        self._has_been_continued = True
        self._remember(answer.reply, request, messages, copy.least_input_tokens)
        return answer

    def _remember(
        self,
        reply: ModelReply,
        request: Request,
        messages: list[Message],
        least_input_tokens: int,
    ) -> None:
        reader = request.preview.reader
        reply_id = reader.message.get("id") if reader and reader.has_ended else None
        if not (reader and isinstance(reply_id, str)) or fallback_model(reader.wire_usage):
            return
        # The server's tools make it read the input several times.
        if not any(block["type"] in SERVER_CALLS for block in reply.content):
            least_input_tokens = total_input(reply.usage)
        self._copy = _ServerCopy(
            reply_id=reply_id,
            model=request.model,
            settings=request.settings,
            messages=[*messages, {"role": "assistant", "content": reply.content}],
            least_input_tokens=least_input_tokens,
        )


def _can_continue(
    copy: _ServerCopy, model: str, settings: EncodedSettings, messages: Sequence[Message]
) -> bool:
    """A reply that was refused, repaired or replaced is not in `messages` as the server has it."""
    if model != copy.model or messages[: len(copy.messages)] != copy.messages:
        return False
    before = copy.settings
    if (settings.fingerprint, settings.params) != (before.fingerprint, before.params):
        return False
    if not _cache_marker(settings):
        return True
    # The API looks back only so far for a cached prefix. After more positions than that, the
    # request needs a marker where the last one ended, which only a new thread can have.
    since_the_last_request = messages[len(copy.messages) - 1 :]
    return sum(map(_cache_positions, since_the_last_request)) < _CACHE_LOOKBACK


def _cache_positions(message: Message) -> int:
    """On the Claude API, which alone has threads, a run of calls or of results counts as one."""
    runs = groupby(block["type"] for block in message["content"])
    return sum(1 if kind in ("tool_use", "tool_result") else len(list(run)) for kind, run in runs)


def _would_show_a_lost_history(copy: _ServerCopy, news: Sequence[Message]) -> bool:
    """Whether a server that ignores `thread` would refuse the news, or count too few tokens."""
    blocks = [block for message in news for block in message["content"]]
    if any(map(is_result, blocks)):
        return True
    if any(block["type"] != "text" for block in blocks):
        return False
    most_tokens = sum(len(block["text"].encode()) for block in blocks) / _LEAST_BYTES_PER_TOKEN
    return most_tokens < copy.least_input_tokens * _LEAST_SHARE


def _cache_marker(settings: EncodedSettings) -> object:
    """A marker on a block would stay where it is in the thread, so the top-level one is used."""
    return settings.params.get("cache_control", EPHEMERAL if settings.free_markers else None)


def _threaded(
    settings: EncodedSettings, step: dict[str, str] | None, *, repeats_setup: bool = True
) -> EncodedSettings:
    params = {**settings.params, "cache_control": _cache_marker(settings), "thread": step}
    params["betas"] = [*settings.betas, _BETA]
    if repeats_setup:
        return EncodedSettings(settings.system, settings.tools, params)
    return EncodedSettings(None, (), params)
