"""Follows a conversation's history in the prompt cache, and keeps it there through long calls.

Reading an entry renews it, and costs a small part of writing it again. So shortly before an entry
expires, the last request is repeated with no room for a reply. Nobody knows how much longer a call
will take, so that stops once the refreshes have cost as much as the miss would.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from logging import INFO
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from .._errors import ModelUnavailable
from .._event_loop import Flag, TaskGroup, wait_through_cancellation
from .._journal.content import means_another_pass
from .._log import log
from .._parts import RunParts
from ..events import CacheMissed
from . import cached
from .billing import Billing
from .carryover import carryover_of
from .encode import EncodedHistory, EncodedSettings
from .footprint import LEAST_WORTH_CACHING
from .preview import Preview
from .reply import Answer
from .request import Request

_MARGIN = 30  # seconds before the entry expires
_RETRY_SECONDS = 5


class _Refreshing(NamedTuple):
    """A refresh that is under way. Its `preview` has a reader once it has left the queue."""

    preview: Preview
    scope: anyio.CancelScope
    ended: Flag


class CacheKeeper:
    """Owns the plan and the task that refresh the cache between two requests of one run.

    Args:
        send: Makes one attempt at a refresh. With `None`, none is ever sent.
    """

    def __init__(
        self,
        parts: RunParts,
        tasks: TaskGroup,
        billing: Billing,
        send: Callable[[Request], Awaitable[Answer]] | None,
        *,
        has_middleware: bool,
    ) -> None:
        self._parts = parts
        self._tasks = tasks
        self._billing = billing
        self._send = send
        self._has_middleware = has_middleware
        self._carryover = carryover_of(parts.turn)
        self._run_began = parts.loop.now()
        self._when_due: Callable[[], None] | None = None
        self._refreshing: _Refreshing | None = None
        self._wanted: Request | None = None  # the request whose entry is to be kept

    def recall(self, model: str, settings: EncodedSettings) -> None:
        """Find out what a loaded conversation has in the cache, before anything changes."""
        self._carryover.cached = self._carryover.cached or cached.from_journal(
            self._parts.turn.journal,
            model=model,
            lifetime=settings.cache_lifetime,
            now=self._run_began,
        )

    def before(self, request: Request) -> Request:
        """The request with its footprint. From here on, it is what renews the entry."""
        self._stop_timer()
        self._drop_unsent_refresh()
        return request.replace(footprint=cached.footprint_of(request, self._carryover.cached))

    def after(self, request: Request, answer: Answer) -> None:
        """Report a miss, and plan the first refresh."""
        last = self._carryover.cached
        reply = answer.reply
        if answer.model != request.model:
            request = request.replace(model=answer.model)
        is_one_pass = not (answer.is_summed or any(map(means_another_pass, reply.content)))
        if last and last.cached and is_one_pass:
            self._report_miss(last, request, answer)
        self._carryover.cached = cached.after_reply(
            request, reply.usage, sent_at=answer.sent_at, is_one_pass=is_one_pass
        )
        if (
            self._send
            and request.is_reused
            and self._carryover.cached.cached >= LEAST_WORTH_CACHING
        ):
            self._wanted = request
            self._plan(self._carryover.cached.until - _MARGIN, count=0)

    async def close(self) -> None:
        """Stop refreshing. Cancellation waits until a refresh that is in flight is charged."""
        self._stop_timer()
        self._send = None  # it points back to the owner of this object
        if self._refreshing:
            self._refreshing.scope.cancel()
            await wait_through_cancellation(self._refreshing.ended)

    def _report_miss(self, last: cached.CachedRequest, request: Request, answer: Answer) -> None:
        miss = cached.unexpected_miss(
            last,
            request,
            answer.reply.usage,
            sent_at=answer.sent_at,
            run_began=self._run_began,
            has_middleware=self._has_middleware,
        )
        if miss:
            usd = self._billing.price_of_miss(request, miss.tokens)
            self._parts.emitter.emit(CacheMissed, miss.cause, miss.tokens, usd)

    # Refreshing

    def _plan(self, when: float, count: int) -> None:
        self._set_timer(when, partial(self._begin, count))

    def _set_timer(self, when: float, action: Callable[[], None]) -> None:
        self._when_due = action
        self._parts.timeouts.start(self, when - self._parts.loop.now())

    def time_out(self) -> None:
        if self._when_due:
            self._when_due()

    def _stop_timer(self) -> None:
        self._wanted = None
        if self._when_due:
            self._when_due = None
            self._parts.timeouts.stop(self)

    def _begin(self, count: int) -> None:
        request = self._wanted
        last = self._carryover.cached
        if not (request and last) or self._refreshing or self._parts.loop.now() >= last.until:
            return
        refresh = _as_refresh(request, last, Preview(self._parts.emitter))
        most = self._billing.refreshes_worth_a_miss(request, tokens=last.tokens, cached=last.cached)
        if refresh and count < most:
            loop = self._parts.loop
            self._refreshing = _Refreshing(refresh.preview, anyio.CancelScope(), loop.flag())
            self._set_timer(last.until, self._drop_unsent_refresh)
            self._tasks.create_task(self._refresh(request, refresh, count))

    def _drop_unsent_refresh(self) -> None:
        """A late refresh saves nothing. One that has been sent runs on, so that it is charged."""
        if self._refreshing and self._refreshing.preview.reader is None:
            self._refreshing.scope.cancel()

    async def _refresh(self, request: Request, refresh: Request, count: int) -> None:
        assert self._refreshing
        _, scope, ended = self._refreshing
        try:
            with scope:
                if self._send:
                    self._on_refreshed(request, await self._send(refresh), count)
        except Exception as error:  # the run goes on, and at worst pays for a miss
            name = type(error).__name__
            log(INFO, "cache_refresh_failed", run_id=self._parts.emitter.run_id, error=name)
            if isinstance(error, ModelUnavailable) and self._wanted is request:
                self._plan(self._parts.loop.now() + _RETRY_SECONDS, count)
        finally:
            self._refreshing = None
            ended.set()

    def _on_refreshed(self, request: Request, answer: Answer, count: int) -> None:
        last = self._carryover.cached
        if last is None or self._wanted is not request:
            return
        until = answer.sent_at + request.settings.cache_lifetime
        self._carryover.cached = replace(last, until=until)
        # A server that writes the entry again, and does not read it, would do so every time.
        if answer.reply.usage.cache_read_input_tokens >= last.cached / 2:
            self._plan(until - _MARGIN, count + 1)


def _as_refresh(request: Request, last: cached.CachedRequest, unseen: Preview) -> Request | None:
    """The same request with no room for a reply, if the API has a way to send that."""
    params = request.settings.params
    thinking = params.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") == "enabled":
        return None  # `max_tokens` must exceed its budget, and other settings would void the cache
    output_config = params.get("output_config")
    has_format = isinstance(output_config, dict) and bool(output_config.get("format"))
    history = EncodedHistory(request.history.messages[: last.length], last.edition)
    refresh = request.replace(
        history=history,
        preview=unseen,
        max_tokens=1 if has_format else 0,  # the API refuses 0 with a format
        is_streamed=False,
        is_refresh=True,
        may_retry=False,
    )
    return refresh.replace(footprint=cached.footprint_of(refresh, last))
