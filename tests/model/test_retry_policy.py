"""The retry policy on its own. It is told the time, so nothing here waits."""

import pytest

from fanloop import Retry
from fanloop._request.failures import FailureKind, Transient
from fanloop._request.retry import Backoff, RetryLimiter

OVERLOAD = Transient("HTTP 529", kind=FailureKind.OVERLOADED)


def attempts(limiter=None, has_fallback=False, **settings):
    return Backoff(Retry(**settings), limiter or RetryLimiter(), has_fallback=has_fallback)


def fail(request, now=0, failure=OVERLOAD):
    request.failed(request.start(now), failure, now)


def delays(request, failure=OVERLOAD):
    """Fail every attempt, and give the waits between them."""
    waits = []
    fail(request, 0, failure)
    while not request.exhausted:
        waits.append(request.delay)
        fail(request, sum(waits), failure)
    return waits


def drain(limiter, now):
    taken = 0
    while limiter.take(now):
        taken += 1
    return taken


def fail_a_retry(limiter, now):
    limiter.failed(limiter.start(now, is_retry=True), now, interval=1)


@pytest.mark.parametrize("retry_after", [0, 0.1, 1])
def test_the_default_attempts_last_about_two_minutes(retry_after):
    failure = Transient("HTTP 529", retry_after=retry_after)
    assert 110 < sum(delays(attempts(), failure)) < 170


@pytest.mark.parametrize("count", [1, 2, 9, 40])
@pytest.mark.parametrize("kind", [FailureKind.OVERLOADED, FailureKind.COSTLY, FailureKind.OTHER])
def test_attempts_that_were_set_are_exactly_what_is_sent(count, kind):
    request = attempts(attempts=count)
    waits = delays(request, Transient("failed", kind=kind, retry_after=30))
    assert len(waits) + 1 == count


def test_long_waits_get_eight_attempts_by_default():
    assert len(delays(attempts(), Transient("HTTP 429", retry_after=60))) == 7


def test_a_stale_connection_costs_no_attempt_no_token_and_no_wait():
    request = attempts(attempts=1)
    for _ in range(50):
        fail(request, failure=Transient("connection failed", kind=FailureKind.STALE))
        assert (request.exhausted, request.needs_token, request.delay) == (False, False, 0)


def test_a_lone_failure_is_retried_without_a_token_and_those_of_a_crowd_are_not():
    limiter = RetryLimiter()
    crowd = [attempts(limiter) for _ in range(3)]
    for request in crowd:
        fail(request)
    assert [request.needs_token for request in crowd] == [False, True, True]


def test_tokens_trickle_while_retries_fail_and_grow_once_they_do_not():
    limiter = RetryLimiter()
    fail_a_retry(limiter, 0)
    assert drain(limiter, 0) == 11
    for second in (1, 2, 3):
        fail_a_retry(limiter, second - 1)
        assert drain(limiter, second) == 1
    assert [drain(limiter, second) for second in (4, 5, 6)] == [4, 16, 64]


def test_a_full_server_is_no_outage_and_is_asked_when_a_reply_ends():
    limiter = RetryLimiter()
    served = limiter.start(0, is_retry=False)
    for _ in range(2):
        fail_a_retry(limiter, 1)
        drain(limiter, 1)
    assert (limiter.outage_failures, drain(limiter, 5)) == (0, 0)
    limiter.start(5, is_retry=False)
    limiter.replied(served)
    assert drain(limiter, 5) == 1


@pytest.mark.parametrize(("now", "falls_back"), [(1, True), (600, False)])
def test_a_recent_outage_means_a_fallback_after_one_attempt_but_never_before(now, falls_back):
    limiter = RetryLimiter()
    fail_a_retry(limiter, 0)
    fail_a_retry(limiter, 0)
    request = attempts(limiter, has_fallback=True)
    request.reconsider(now)
    assert not request.exhausted
    fail(request, now)
    assert request.exhausted == falls_back
