"""What a conversation's last request has left in the prompt cache, and why that was not read."""

from collections.abc import Hashable
from time import time
from typing import NamedTuple

from msgspec import Struct

from .._journal.entries import Spent
from .._journal.journal import Journal
from .._usage import Usage, total_input
from ..events import MissCause
from .encode import EncodedSettings
from .footprint import LEAST_WORTH_CACHING, Footprint, estimate_tokens, shared_opening
from .request import Request

_LEAST_SHARE_LOST = 0.1  # the API may drop a little, such as the thinking of an earlier turn
_PARAMS_OUTSIDE_THE_CACHE = ("max_tokens", "metadata", "temperature", "top_p", "top_k")


class CachedRequest(Struct, frozen=True):
    """A request that has had its reply.

    Attributes:
        settings: `None` if it is known only from the journal.
        length, edition: Of the history that it held.
        tokens: All its input, of which `cached` is now in the cache, until `until`.
        is_counted: Those are the API's counts, and not estimates.
    """

    model: str
    setup: str
    settings: EncodedSettings | None
    length: int
    edition: int
    tokens: int
    cached: int
    until: float
    is_counted: bool

    def is_extended_by(self, request: Request) -> bool:
        edition = request.history.edition
        is_same = (self.setup, self.edition) == (request.settings.fingerprint, edition)
        return is_same and self.length <= len(request.history.messages)


class Miss(NamedTuple):
    cause: MissCause
    tokens: int


def from_journal(
    journal: Journal, *, model: str, lifetime: float, now: float
) -> CachedRequest | None:
    """The last request of a conversation that has been loaded."""
    history = journal.history
    if not (history.setup and history.measured and history.measured.tokens):
        return None
    own = (e for e in reversed(journal.entries) if isinstance(e, Spent) and e.call_id is None)
    spent = next(own, None)
    # With server tools or a failure since, the counts are not those of one whole history.
    if spent is None or not spent.model.startswith(model):
        return None
    is_last = history.measured.length == history.unanswered.start
    tokens = total_input(spent.usage)
    if not (is_last and tokens and tokens <= history.measured.tokens):
        return None
    return CachedRequest(
        model=model,
        setup=history.setup,
        settings=None,
        length=history.measured.length - 1,
        edition=history.edition,
        tokens=tokens,
        cached=_in_cache(spent.usage),
        until=now + lifetime - (time() - spent.at + spent.duration),
        is_counted=True,
    )


def after_reply(
    request: Request, usage: Usage, *, sent_at: float, is_one_pass: bool
) -> CachedRequest:
    """`is_one_pass`: the server has read the input only once, so that its counts are sizes."""
    estimate = request.footprint.total
    return CachedRequest(
        model=request.model,
        setup=request.settings.fingerprint,
        settings=request.settings,
        length=len(request.history.messages),
        edition=request.history.edition,
        tokens=total_input(usage) if is_one_pass else estimate,
        cached=_in_cache(usage) if is_one_pass else min(_in_cache(usage), estimate),
        until=sent_at + request.settings.cache_lifetime,
        is_counted=is_one_pass,
    )


def footprint_of(request: Request, last: CachedRequest | None) -> Footprint:
    settings = request.settings
    messages = request.history.messages
    shared: dict[Hashable, int] = {}
    if settings.caches_setup and settings.setup_tokens >= LEAST_WORTH_CACHING:
        shared[settings.fingerprint] = settings.setup_tokens
    lifetime = settings.cache_lifetime
    if last and last.is_extended_by(request):
        total = last.tokens + estimate_tokens(messages[last.length :])
        cached = last.cached if last.model == request.model else 0
        return Footprint(total, cached, last.until, shared, lifetime, has_replies=True)
    is_marked = settings.adds_markers and request.is_reused
    if len(messages) == 1 and (opening := shared_opening(messages[0], is_marked_at_end=is_marked)):
        key, tokens = opening
        shared[settings.fingerprint, key] = settings.setup_tokens + tokens
    total = settings.setup_tokens + estimate_tokens(messages)
    return Footprint(total, 0, 0, shared, lifetime, has_replies=last is not None)


def unexpected_miss(
    last: CachedRequest,
    request: Request,
    usage: Usage,
    *,
    sent_at: float,
    run_began: float,
    has_middleware: bool,
) -> Miss | None:
    """What a request should have read from the cache and did not, with the likely cause."""
    lost = min(last.cached, total_input(usage)) - usage.cache_read_input_tokens
    if not last.is_counted or lost < max(last.cached * _LEAST_SHARE_LOST, LEAST_WORTH_CACHING):
        return None
    if last.until <= run_began or not request.is_reused:
        return None  # the user was away, or this request was not meant to read the cache
    if last.model != request.model:
        return Miss("model_changed", lost)
    if last.setup != request.settings.fingerprint:
        return Miss("system_or_tools_changed", lost)
    if last.edition != request.history.edition:
        return None  # a summary or a rewind has rewritten the history on purpose
    if last.until <= sent_at:
        return Miss("expired", lost)
    if last.settings and _cached_params(last.settings) != _cached_params(request.settings):
        return Miss("settings_changed", lost)
    return Miss("messages_changed" if has_middleware else "unknown", lost)


def _cached_params(settings: EncodedSettings) -> dict[str, object]:
    return {k: v for k, v in settings.params.items() if k not in _PARAMS_OUTSIDE_THE_CACHE}


def _in_cache(usage: Usage) -> int:
    return usage.cache_read_input_tokens + usage.cache_creation_input_tokens
