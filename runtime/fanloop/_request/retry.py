"""The retry policy. It has no `await`, clock or network: it is told what happened, and when.

`Backoff` belongs to one request. `RetryLimiter` is what the requests to one model share, so that
their retries make no storm. Together they keep these rules:

- A first attempt is never held. A rejection may concern one tenant or one request alone, and
  nothing in it says so. Every run therefore tries for itself, and learns of a recovery at once.
- Retries are rationed. A reply frees a place on the server, so it earns one. Time earns a trickle,
  which grows quickly for as long as nothing fails.
- A request that waits while the server answers others uses up nothing: the server is full. One
  that waits while every retry fails counts those failures as its own: the server is down. So in
  an outage a crowd gives up about when one request would alone.
"""

import math
import random
from dataclasses import dataclass

from .._settings import DEFAULT_ATTEMPTS, Retry
from .failures import FailureKind, Transient

_OVERLOADS_BEFORE_FALLBACK = 3
_DEFAULT_COSTLY_ATTEMPTS = 8
_DEFAULT_UNKNOWN_ATTEMPTS = 3

_BURST = 10  # retries that may go at once before the limiter holds any
_TOKENS_PER_REPLY = 1.1  # over one, so that the retries in flight grow to what the server takes
_REFILL_GROWTH = 4
_LARGEST_REFILL = 4096
_SLOWDOWN_WHEN_FULL = 8
_QUICK_DELAY = 2  # seconds
_FREE_RETRIES = 2  # for a request that failed while the first attempts of others did not
_OUTAGE_MEMORY = 60  # seconds for which a failure says something about the server


@dataclass(eq=False, slots=True)
class Ticket:
    """An attempt in flight, as the limiter knows it."""

    is_retry: bool
    began: float


class RetryLimiter:
    """A token bucket for the retries of all requests to one model through one client.

    Each `start` is followed by one `replied`, `failed` or `abandoned`.

    Attributes:
        outage_failures: How many retries have ever failed while nobody was being served. A request
            that sees it grow has waited through an outage.
        interval: Seconds between refills, as the last failure set it.
    """

    def __init__(self) -> None:
        self.outage_failures = 0
        self.interval = 0.0
        self._tokens: float = _BURST
        self._refill = 1
        self._refilled_at = -math.inf
        self._in_flight: dict[Ticket, None] = {}  # an ordered set, the oldest first
        self._is_full = False
        self._outage_failures_at_last_reply = 0
        self._last_failure = -math.inf
        self._last_first_failure = -math.inf

    @property
    def next_refill(self) -> float:
        """When time alone will allow another retry."""
        if self._is_full and self._in_flight:
            # The replies that end say when there is room, so there is little need to probe.
            return self._refilled_at + self.interval * _SLOWDOWN_WHEN_FULL
        return self._refilled_at + self.interval

    def take(self, now: float) -> bool:
        """Spend a token on a retry, if there is one."""
        if self._tokens < 1:
            if now < self.next_refill:
                return False
            self._tokens += self._refill
            self._refill = min(self._refill * _REFILL_GROWTH, _LARGEST_REFILL)
            self._refilled_at = now
            self._is_full = False
        self._tokens -= 1
        return True

    def is_down(self, now: float) -> bool:
        """Whether retries have failed often enough, with no reply since, to justify a fallback."""
        failures = self.outage_failures - self._outage_failures_at_last_reply
        is_recent = now - self._last_failure <= _OUTAGE_MEMORY
        return is_recent and failures >= _OVERLOADS_BEFORE_FALLBACK - 1

    def start(self, now: float, *, is_retry: bool) -> Ticket:
        """Record that an attempt is being sent."""
        ticket = Ticket(is_retry=is_retry, began=now)
        self._in_flight[ticket] = None
        return ticket

    def replied(self, ticket: Ticket) -> None:
        """Record that an attempt got its whole reply."""
        self._outage_failures_at_last_reply = self.outage_failures
        self.abandoned(ticket)

    def abandoned(self, ticket: Ticket) -> None:
        """Record an end that only frees a place, such as a cancellation or an invalid request."""
        del self._in_flight[ticket]
        if self._tokens < _BURST:
            self._tokens += _TOKENS_PER_REPLY

    def failed(self, ticket: Ticket, now: float, *, interval: float) -> bool:
        """Record a failure that may pass, after which refills come every `interval` seconds.

        Returns whether it was a stray: a first attempt, and the only one to have failed lately.
        """
        # Twice as long as this attempt took is long enough for another to fail in the same way.
        time_to_fail = 2 * (now - ticket.began)
        # An attempt that has been in flight for longer is therefore getting its reply.
        self._is_full = now - next(iter(self._in_flight)).began > time_to_fail
        del self._in_flight[ticket]
        # A refill must leave the last one's retries the time to fail.
        self.interval = max(interval, min(time_to_fail, 1))
        self._refill = 1
        self._tokens = min(self._tokens, _BURST)
        if now - self._last_failure > _OUTAGE_MEMORY:
            self._outage_failures_at_last_reply = self.outage_failures
        self._last_failure = now

        if ticket.is_retry:
            if not self._is_full:
                self.outage_failures += 1
            return False
        is_stray = now - self._last_first_failure > self.interval
        self._last_first_failure = now
        return is_stray


class Backoff:
    """The attempts of one request on one model: how many are left, and how long to wait.

    Attributes:
        failure: That of the last attempt.
        delay: Seconds to wait before the next attempt.
        exhausted: The request should give up on this model.
    """

    def __init__(self, retry: Retry, limiter: RetryLimiter, *, has_fallback: bool) -> None:
        self.failure: Transient | None = None
        self.delay = 0.0
        self.exhausted = False
        self._retry = retry
        self._limiter = limiter
        self.has_fallback = has_fallback
        self._left = retry.attempts
        # The default is high to ride out an outage, in which attempts are quick and free. It must
        # not multiply the price of broken replies, nor long waits, nor errors that may never pass.
        is_default = retry.attempts == DEFAULT_ATTEMPTS
        self._costly_left = _DEFAULT_COSTLY_ATTEMPTS if is_default else retry.attempts
        self._unknown_left = _DEFAULT_UNKNOWN_ATTEMPTS if is_default else retry.attempts
        self._overloads_in_a_row = 0
        self._free_retries = 0
        self._was_stale = False

    @property
    def _used(self) -> int:
        return self._retry.attempts - self._left

    @property
    def _fewest_left(self) -> int:
        return min(self._left, self._costly_left, self._unknown_left)

    @property
    def needs_token(self) -> bool:
        """Whether the next attempt has to wait for the limiter."""
        return not self._was_stale and self._used > self._free_retries

    @property
    def is_last(self) -> bool:
        """Whether the next attempt may be the last. That one is always sent, never skipped."""
        return self._fewest_left <= 1

    def start(self, now: float) -> Ticket:
        """Tell the limiter that an attempt is being sent."""
        return self._limiter.start(now, is_retry=self._used > 0)

    def failed(self, ticket: Ticket, failure: Transient, now: float) -> None:
        """Count a failed attempt, and work out `delay` and `exhausted`."""
        self.failure = failure
        self._was_stale = failure.kind is FailureKind.STALE
        if self._was_stale:
            # A stale connection says nothing about the server, and the pool may hold many more.
            self._limiter.abandoned(ticket)
            self.delay = 0
            return
        retry = self._retry
        interval = max(
            min(4 * retry.first_delay, retry.max_delay / 8),  # one second, by default
            self._asked_to_wait(failure) / 8,
        )
        if self._limiter.failed(ticket, now, interval=interval):
            self._free_retries = _FREE_RETRIES
        self._use_up(failure, now)

    def skip(self, failure: Transient, now: float) -> None:
        """Count an attempt that an outage held back, as if it had met `failure` again."""
        self._use_up(failure, now)

    def reconsider(self, now: float) -> None:
        """After a wait, fall back if others have found the model to be down meanwhile."""
        self.exhausted = self.exhausted or self._should_fall_back(now)

    def suggests_wrong_address(self, failure: Transient) -> bool:
        """Whether to give up after `failure`, given that the address has never answered."""
        if failure.kind is FailureKind.DROPPED:
            return self.delay > _QUICK_DELAY  # something listens there, so it gets a few seconds
        return failure.kind is FailureKind.UNREACHABLE

    def _use_up(self, failure: Transient, now: float) -> None:
        asked = self._asked_to_wait(failure)
        self.delay = max(
            self._doubled_delay() * random.uniform(0.5, 1),
            min(asked * random.uniform(1, 1.2), self._retry.max_retry_after),
        )
        self._left -= 1
        if failure.kind is FailureKind.COSTLY or asked > 2 * self._retry.max_delay:
            self._costly_left -= 1
        if failure.kind is FailureKind.UNKNOWN:
            self._unknown_left -= 1
        if failure.kind is FailureKind.OVERLOADED:
            self._overloads_in_a_row += 1
        else:
            self._overloads_in_a_row = 0
        self.exhausted = self._fewest_left == 0 or self._should_fall_back(now)

    def _should_fall_back(self, now: float) -> bool:
        if not (self.has_fallback and self._overloads_in_a_row):
            return False
        return self._overloads_in_a_row >= _OVERLOADS_BEFORE_FALLBACK or self._limiter.is_down(now)

    def _doubled_delay(self) -> float:
        doublings = min(self._used, 30)
        return min(self._retry.first_delay * 2.0**doublings, self._retry.max_delay)

    def _asked_to_wait(self, failure: Transient) -> float:
        return min(failure.retry_after, self._retry.max_retry_after)
