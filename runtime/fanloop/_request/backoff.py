"""One request's attempts on one model: how many are left, and how long to wait before the next.

It has no `await`, clock or network. A rejection at a rate limit uses up no attempt for as long as
that limit can be expected to lift.
"""

import random

from .._settings import DEFAULT_ATTEMPTS, Retry
from .failures import FailureKind, Transient

_OVERLOADS_BEFORE_FALLBACK = 3
_DEFAULT_COSTLY_ATTEMPTS = 8
_DEFAULT_UNKNOWN_ATTEMPTS = 3
_QUICK_DELAY = 2  # seconds
_HOPELESS = 3600  # seconds of `retry-after`, from which on nobody waits

# For how long a line at a rate limit may stand still. A burst can overdraw a limit for minutes.
_STANDSTILL = 720
_STANDSTILL_WITH_FALLBACK = 60
_DEFAULT_MAX_DELAY = Retry().max_delay


class Backoff:
    """Owns the counts of a request's failures.

    Attributes:
        failures: How many attempts have failed.
        was_stale: The last one met a dead pooled connection, which says nothing about the server.
        delay: Seconds to wait before the next attempt.
        exhausted: The request should give up on this model.
    """

    def __init__(self, retry: Retry, now: float, *, has_fallback: bool) -> None:
        self.has_fallback = has_fallback
        self.failures = 0
        self.was_stale = False
        self.delay = 0.0
        self.exhausted = False
        self._retry = retry
        self._began = now
        self._left = retry.attempts
        self._is_last = retry.attempts == 1  # no attempt follows the next, whatever its failure
        # The default is high to ride out an outage, in which attempts are quick and free. It must
        # not multiply the price of broken replies, nor long waits, nor errors that may never pass.
        is_default = retry.attempts == DEFAULT_ATTEMPTS
        self._costly_left = _DEFAULT_COSTLY_ATTEMPTS if is_default else retry.attempts
        self._unknown_left = _DEFAULT_UNKNOWN_ATTEMPTS if is_default else retry.attempts
        self._overloads_in_a_row = 0

    def failed(self, failure: Transient, *, is_free: bool = False, is_down: bool = False) -> None:
        """Count a failed attempt, and work out `delay` and `exhausted`.

        Args:
            is_free: It uses up no attempt.
            is_down: Other requests have found the model to be down.
        """
        self.was_stale = failure.kind is FailureKind.STALE
        if self.was_stale:
            self.delay = 0  # the pool may hold many more such connections
            return
        asked = self._asked_to_wait(failure)
        self.delay = max(
            self._delay_after(self.failures) * random.uniform(0.5, 1),
            min(asked * random.uniform(1, 1.2), self._retry.max_retry_after),
        )
        self.failures += 1
        if is_free:
            self._overloads_in_a_row = 0
            return
        self._left -= 1
        self._costly_left -= failure.kind is FailureKind.COSTLY or asked > 2 * self._retry.max_delay
        self._unknown_left -= failure.kind is FailureKind.UNKNOWN
        is_overload = failure.kind is FailureKind.OVERLOADED
        self._overloads_in_a_row = self._overloads_in_a_row + 1 if is_overload else 0
        is_overloaded = self._overloads_in_a_row >= (1 if is_down else _OVERLOADS_BEFORE_FALLBACK)
        self.exhausted = (
            min(self._left, self._costly_left, self._unknown_left) <= 0
            or self.is_hopeless(failure)
            or (self.has_fallback and is_overloaded)
        )

    def is_hopeless(self, failure: Transient) -> bool:
        """Whether the server asks for a longer wait than is worth making."""
        return (
            failure.retry_after >= _HOPELESS and failure.retry_after > self._retry.max_retry_after
        )

    def waits_out(self, is_explained: bool, last_served: float, now: float) -> bool:
        """Whether time will lift a 429: its headers say so, or other requests are served."""
        if self._is_last:
            return False
        if is_explained:
            return now - max(last_served, self._began) < self._standstill
        return now - last_served < self._scaled_standstill

    def sees_outage(self, failure: Transient, last_served: float, now: float) -> bool:
        """Another request has failed while this one waits. Says whether this one should stop.

        If so, it is `exhausted` and falls back, or else it has one last attempt. A crowd therefore
        gives up at about the time that one request would alone.
        """
        if self.has_fallback and self._overloads_in_a_row:
            self.exhausted = True
            return True
        patience = sum(map(self._delay_after, range(min(self._retry.attempts, 1000) - 1)))
        if failure.status == 429:
            patience = self._scaled_standstill
        if now - max(last_served, self._began) < patience:
            return False
        self._left = 1
        self._is_last = True
        return True

    def slowest_trickle(self, failure: Transient) -> float:
        """The most seconds between the retries of a crowd: two, by default."""
        retry = self._retry
        return max(
            min(8 * retry.first_delay, retry.max_delay / 4), self._asked_to_wait(failure) / 4
        )

    def suggests_wrong_address(self, failure: Transient) -> bool:
        """Whether to give up after `failure`, given that the address has never answered."""
        if failure.kind is FailureKind.DROPPED:
            return self.delay > _QUICK_DELAY  # something listens there, so it gets a few seconds
        return failure.kind is FailureKind.UNREACHABLE

    @property
    def _standstill(self) -> float:
        return _STANDSTILL_WITH_FALLBACK if self.has_fallback else _STANDSTILL

    @property
    def _scaled_standstill(self) -> float:
        """The standstill in proportion to `max_delay`, so that quick retries give up sooner."""
        return self._standstill * self._retry.max_delay / _DEFAULT_MAX_DELAY

    def _delay_after(self, failures: int) -> float:
        return min(self._retry.first_delay * 2.0 ** min(failures, 30), self._retry.max_delay)

    def _asked_to_wait(self, failure: Transient) -> float:
        return min(failure.retry_after, self._retry.max_retry_after)
