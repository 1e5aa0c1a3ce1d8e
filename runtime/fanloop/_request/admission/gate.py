"""Lets the requests to one model through, as fast as one account's limits allow.

A request waits for as long as the line moves. Only when the server has served nobody for a long
time, and keeps failing, are those who wait let go, each to make a last attempt or to fall back.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..._event_loop import Cancellable, EventLoop
from ..._parts import Standing
from ..backoff import Backoff
from ..failures import FailureKind, Transient
from ..footprint import Footprint
from .buckets import Bucket, Buckets, Draw
from .line import Line
from .pace import Pace
from .prefixes import Prefixes

_SOONEST = 0.001  # seconds; a timer that rounding makes early must not spin


class Applicant:
    """One request at one gate, through all its attempts.

    Attributes:
        least_tokens: What its rejections have shown it to need, whatever we estimate.
        is_stray: It has failed while others did not, so its first retries need not trickle.
        has_trickled: One of its attempts has waited among the retries.
        was_rejected: Its last failure was a 429.
    """

    def __init__(self, standing: Standing, footprint: Footprint, backoff: Backoff) -> None:
        self.standing = standing
        self.footprint = footprint
        self.backoff = backoff
        self.least_tokens = 0.0
        self.is_stray = False
        self.has_trickled = False
        self.was_rejected = False


class _Wait:
    """An applicant's wait for one attempt. It ends with a `draw`, unless patience has run out."""

    def __init__(self, applicant: Applicant, loop: EventLoop) -> None:
        self.applicant = applicant
        self.ended = loop.flag()
        self.draw: Draw | None = None


class Gate:
    """Owns all that is known of one account's limits on one model, and the requests that wait.

    Retries wait in a line of their own first, so that an outage holds up no new request.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.prefixes = Prefixes(loop)
        self._loop = loop
        self._buckets = Buckets()
        self._pace = Pace()
        self._retries: Line[_Wait] = Line()
        self._line: Line[_Wait] = Line()
        self._timer: Cancellable | None = None
        self._next_look_at_patience = -math.inf
        self._streams = 0
        self._fails_in_mid_stream = False

    def rate_limited(self) -> list[Standing]:
        """The standing of each request that waits for a limit, and not for an outage to end."""
        rejected = (wait for wait in self._retries if wait.applicant.was_rejected)
        return [wait.applicant.standing for wait in (*self._line, *rejected)]

    @property
    def known_limits(self) -> dict[str, int]:
        return self._buckets.known_limits

    # Before an attempt

    def enter_now(self, applicant: Applicant) -> Draw | None:
        """Let a request through if it need not wait."""
        now = self._loop.now()
        if self._line:
            return None
        if not self._retries:
            self._pace.forget_old_failures(now)
        if self._pace.is_trickling and self._must_trickle(applicant):
            return None
        tokens = self._tokens(applicant, now)
        return None if self._ready_at(applicant, tokens, now) > now else self._draw(tokens, now)

    async def enter(self, applicant: Applicant) -> Draw | None:
        """Wait in line. Gives `None` if the fallback should take over. Cancellation leaves it."""
        wait = _Wait(applicant, self._loop)
        self._join(self._retries if self._must_trickle(applicant) else self._line, wait)
        try:
            self._advance()
            await wait.ended.wait()
        except BaseException:
            self._leave(wait)
            if wait.draw:
                self._buckets.take_back(wait.draw, self._loop.now())
            self._advance()
            raise
        if wait.draw or applicant.backoff.exhausted:
            return wait.draw
        # No request fails without a fresh attempt.
        now = self._loop.now()
        return self._draw(self._tokens(applicant, now), now)

    def take_back(self, draw: Draw) -> None:
        """The attempt was let through, but will not be sent."""
        self._buckets.take_back(draw, self._loop.now())
        self._advance_if_waiting()

    def _must_trickle(self, applicant: Applicant) -> bool:
        backoff = applicant.backoff
        if backoff.failures:
            return not (backoff.was_stale or (applicant.is_stray and backoff.failures <= 2))
        # A new turn always tries for itself, since the rejections may concern the others alone.
        return self._pace.rejects_all and applicant.footprint.has_replies

    def _tokens(self, applicant: Applicant, now: float) -> float:
        """The input that will count against the limit, which a read from the cache does not."""
        footprint = applicant.footprint
        cached = footprint.cached if now < footprint.cached_until else 0
        for key, tokens in footprint.shared.items():
            if now < self.prefixes.warm_until(key):
                cached = max(cached, tokens)
        return max(footprint.total - cached, applicant.least_tokens)

    def _ready_at(self, applicant: Applicant, tokens: float, now: float) -> float:
        seconds = self._buckets.seconds_until(tokens, priority=applicant.standing.priority, now=now)
        return max(now + seconds, self._pace.next_request)

    def _draw(self, tokens: float, now: float) -> Draw:
        self._pace.sending(now)
        return self._buckets.draw(tokens, now)

    def _join(self, line: Line[_Wait], wait: _Wait) -> None:
        footprint = wait.applicant.footprint
        cached_until = footprint.cached_until if footprint.is_worth_keeping else None
        line.add(wait, wait.applicant.standing, cached_until=cached_until)

    def _leave(self, wait: _Wait) -> None:
        self._retries.remove(wait, wait.applicant.standing)
        self._line.remove(wait, wait.applicant.standing)

    def _advance(self) -> None:
        """Let through all who may go, and set the timer for the next."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now = self._loop.now()
        while self._retries and self._pace.next_retry <= now:
            wait = self._retries.first(now)
            self._retries.remove(wait, wait.applicant.standing, tokens=1)
            self._join(self._line, wait)
            self._pace.retrying(now)
            wait.applicant.has_trickled = True
        due = self._pace.next_retry if self._retries else math.inf
        while self._line:
            wait = self._line.first(now)
            tokens = self._tokens(wait.applicant, now)
            ready_at = self._ready_at(wait.applicant, tokens, now)
            if ready_at > now:
                due = min(due, ready_at)
                break
            wait.draw = self._draw(tokens, now)
            tokens += self._buckets.typical_output
            self._line.remove(wait, wait.applicant.standing, tokens=tokens)
            wait.ended.set()
        if due < math.inf:
            self._timer = self._loop.call_later(max(due - now, _SOONEST), self._advance)

    def _advance_if_waiting(self) -> None:
        if self._line or self._retries:
            self._advance()

    # During and after an attempt

    def read(
        self, draw: Draw, status: int, headers: Mapping[str, str]
    ) -> list[tuple[Bucket, float]]:
        """Learn from a response's headers. Returns what `Buckets.read` does."""
        now = self._loop.now()
        if status >= 400:
            self._buckets.refund(draw, now)
        return self._buckets.read(draw, headers, now)

    def stream_began(self, draw: Draw) -> None:
        self._streams += 1
        if not self._fails_in_mid_stream:
            self._succeeded(draw)
        self._advance_if_waiting()

    @contextmanager
    def stream_paused(self) -> Iterator[None]:
        """Nobody waits for a stream that waits for its consumer, which may itself be in line."""
        self._streams -= 1
        self._buckets.count_in_flight(-1)
        try:
            self._advance_if_waiting()
            yield
        finally:
            self._streams += 1
            self._buckets.count_in_flight(+1)

    def ended(self, draw: Draw, *, output_tokens: int, had_stream: bool, has_reply: bool) -> None:
        now = self._loop.now()
        self._streams -= had_stream
        self._buckets.settle(draw, output_tokens, now)
        if has_reply:
            self._pace.last_served = now
            if self._fails_in_mid_stream:
                self._fails_in_mid_stream = False
                self._succeeded(draw)
        self._advance_if_waiting()

    def _succeeded(self, draw: Draw) -> None:
        now = self._loop.now()
        self._pace.succeeded(round_trip=now - draw.at, now=now)

    def failed(
        self,
        applicant: Applicant,
        draw: Draw,
        failure: Transient,
        *,
        short: list[tuple[Bucket, float]],
        had_stream: bool,
    ) -> None:
        """Learn from a failure, and have the request's `Backoff` count it. `ended` must follow."""
        backoff = applicant.backoff
        now = self._loop.now()
        is_rejection = failure.status == 429
        applicant.was_rejected = is_rejection
        is_too_large = is_rejection and draw.tokens > self._buckets.input_limit
        if failure.kind is FailureKind.STALE or is_too_large or backoff.is_hopeless(failure):
            backoff.failed(failure)  # such a failure says nothing about other requests
            return
        is_explained = is_rejection and bool(short)
        rest = self._pace.rest_after_rejection(now) if is_rejection else 0
        if is_explained:
            for bucket, needed in short:
                bucket.lower(needed, seconds=max(failure.retry_after, rest), now=now)
            self._pace.count_failure(is_first=not backoff.failures, is_rejection=True, now=now)
        else:
            self._fails_in_mid_stream = had_stream
            applicant.is_stray |= self._pace.failed(
                is_first=not backoff.failures,
                has_trickled=applicant.has_trickled,
                is_rejection=is_rejection,
                slowest=max(backoff.slowest_trickle(failure), rest),
                now=now,
            )
            if is_rejection:
                self._raise_estimate(applicant, draw)
                if draw.is_hasty:
                    self._buckets.pace_evenly(now)
        last_served = now if self._streams > had_stream else self._pace.last_served
        is_free = is_rejection and backoff.waits_out(is_explained, last_served, now)
        backoff.failed(failure, is_free=is_free, is_down=self._pace.is_down)
        is_lasting = self._pace.is_down and (is_rejection or self._pace.has_outage)
        if is_lasting and now >= self._next_look_at_patience:
            # A look visits all who wait, and in an outage each new turn fails once.
            self._next_look_at_patience = now + backoff.slowest_trickle(failure) / 2
            self._let_the_impatient_go(failure, last_served, now)

    def _raise_estimate(self, applicant: Applicant, draw: Draw) -> None:
        """A large request that seemed to fit next waits for a full bucket, then is too large."""
        limit = self._buckets.input_limit
        if draw.tokens > limit / 4:
            applicant.least_tokens = limit if draw.tokens < limit else limit + 1

    def _let_the_impatient_go(self, failure: Transient, last_served: float, now: float) -> None:
        for wait in [*self._retries, *self._line]:
            if wait.applicant.backoff.sees_outage(failure, last_served, now):
                self._leave(wait)
                wait.ended.set()
