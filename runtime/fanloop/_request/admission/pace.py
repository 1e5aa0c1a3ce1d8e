"""How fast to send where failures are all that we know: in an outage, or at a hidden limit.

Two rates are learned, and both are unlimited until something fails.

The *trickle* is for retries. It begins after many failures in a row, halves with each retry that
fails, and doubles in each round trip that succeeds. So a crowd makes no storm, and is soon served.

The *gap* is between all requests. When many are rejected while the rest are served, there may be a
limit, and the rate at which they are served measures it. So that rate is tried. If the rejections
do not all but stop, load is not their cause and the gap is taken back. Otherwise it slowly narrows.
"""

import math
from typing import NamedTuple

_BURST = 10  # failures in a row before retries trickle
_FASTEST_TRICKLE = 10_000  # retries a second, past which it ends
_MEMORY = 60  # seconds for which a failure says something about the server
_LONGEST_REST = 60  # seconds

_SAMPLE = 20  # successes, over which the rejections are counted
_SHORTEST_SAMPLE = 1  # seconds
_TOO_MANY = 0.25  # rejections for each success, while the gap is what holds requests back
_FAR_TOO_MANY = 0.75  # otherwise, since a gap that is not needed makes everybody wait
# The gap's factors. With these it shrinks over time if rejections are random, at whatever rate.
_AFTER_A_SAMPLE = 0.98
_AFTER_A_CLEAN_SAMPLE = 0.95
_AFTER_A_FAILED_TRIAL = 0.85


class Pace:
    """Owns the two rates, and what the latest attempts say about the server.

    Attributes:
        last_served: When a response last began well, or a reply last ended.
    """

    def __init__(self) -> None:
        self.last_served = -math.inf
        self._trickle = math.inf
        self._last_retry = -math.inf
        self._failures = 0  # since the last success, as are the next three
        self._failed_retries = 0
        self._rejected_requests = 0
        self._errors = 0  # failures that are not rejections, less the rejections that followed
        self._last_failure = -math.inf
        self._last_first_failure = -math.inf
        self._rejected_since = math.inf  # with nothing served
        self._gap = _Gap()

    @property
    def is_trickling(self) -> bool:
        return self._trickle < math.inf

    @property
    def next_retry(self) -> float:
        return self._last_retry + 1 / self._trickle

    @property
    def next_request(self) -> float:
        return self._gap.next_request

    @property
    def is_down(self) -> bool:
        """Whether retries are failing, and nothing has succeeded since."""
        return self._failed_retries >= 2

    @property
    def has_outage(self) -> bool:
        """Whether errors have taken over, and are not just scattered among rejections."""
        return self._errors >= 3

    @property
    def rejects_all(self) -> bool:
        """Whether many requests in a row have been rejected, and not just one many times."""
        return self._rejected_requests >= _BURST

    def forget_old_failures(self, now: float) -> None:
        """Call this when nobody waits. A waiting crowd must not be let go all at once."""
        if now - self._last_failure > _MEMORY:
            self._trickle = math.inf
            self._gap.seconds = 0
            self._clear_failures()

    def retrying(self, now: float) -> None:
        self._last_retry = now

    def sending(self, now: float) -> None:
        self._gap.last_request = now

    def succeeded(self, *, round_trip: float, now: float) -> None:
        self.last_served = now
        self._clear_failures()
        self._trickle += 1 / max(round_trip, 0.001)
        if self._trickle > _FASTEST_TRICKLE:
            self._trickle = math.inf
        self._gap.succeeded(now)

    def rest_after_rejection(self, now: float) -> float:
        """Count a 429, and give the least seconds until the next try. They grow with a standstill.

        A rejection may itself use up a request, so steady retries can keep a limit from lifting.
        """
        if self.last_served == -math.inf:
            return 0  # the key may have no quota at all, and the error should come soon
        self._rejected_since = min(self._rejected_since, now)
        return min((now - self._rejected_since) / 4, _LONGEST_REST)

    def count_failure(self, *, is_first: bool, is_rejection: bool, now: float) -> None:
        """Count a failure that the headers have explained, and which so changes neither rate."""
        self._last_failure = now
        self._failed_retries += not is_first
        self._errors = max(self._errors + (-1 if is_rejection else 1), 0)

    def failed(
        self, *, is_first: bool, has_trickled: bool, is_rejection: bool, slowest: float, now: float
    ) -> bool:
        """Count any other failure. Says whether its request is the only one to have failed lately.

        Args:
            is_first: Its request had not failed before.
            has_trickled: Its attempt had to wait for the trickle.
            is_rejection: It was a 429.
            slowest: The most seconds between two retries.
        """
        self.count_failure(is_first=is_first, is_rejection=is_rejection, now=now)
        self._failures += 1
        self._rejected_requests += is_first and is_rejection
        slowest_trickle = 1 / max(slowest, 1 / _FASTEST_TRICKLE)
        if self._failures >= _BURST:
            self._trickle = slowest_trickle
            self._gap.drop_sample()  # a standstill is no measure of a rate
        else:
            if has_trickled:
                self._trickle = max(self._trickle / 2, slowest_trickle)
            self._gap.rejections += is_rejection
        if not is_first:
            return False
        is_stray = now - self._last_first_failure > slowest
        self._last_first_failure = now
        return is_stray

    def _clear_failures(self) -> None:
        self._failures = 0
        self._failed_retries = 0
        self._rejected_requests = 0
        self._errors = 0
        self._rejected_since = math.inf


class _Trial(NamedTuple):
    """The gap and the ratio of rejections before the gap was widened."""

    seconds: float
    ratio: float


class _Gap:
    """Owns the time between requests, and the sample from which the next one is worked out."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.last_request = -math.inf
        self.rejections = 0
        self._successes = 0
        self._began: float | None = None  # at a success
        self._trial: _Trial | None = None
        self._clean_samples = 0

    @property
    def next_request(self) -> float:
        return self.last_request + self.seconds

    def drop_sample(self) -> None:
        self._began = None

    def succeeded(self, now: float) -> None:
        if self._began is not None:
            self._successes += 1
            if self._successes < _SAMPLE or now - self._began < _SHORTEST_SAMPLE:
                return
            self._adjust(served_every=(now - self._began) / self._successes)
        self._began = now
        self._successes = 0
        self.rejections = 0

    def _adjust(self, served_every: float) -> None:
        """Too fast costs only free rejections and too slow costs time, so this errs on speed."""
        ratio = self.rejections / self._successes
        self._clean_samples = self._clean_samples + 1 if ratio == 0 else 0
        is_binding = self.seconds * (1 + ratio) > served_every * 0.8
        trial = self._trial
        self._trial = None
        if trial and ratio > trial.ratio / 4:
            self.seconds = trial.seconds * _AFTER_A_FAILED_TRIAL
        elif ratio >= (_TOO_MANY if is_binding else _FAR_TOO_MANY):
            self._trial = _Trial(self.seconds, ratio)
            self.seconds = served_every
        else:
            self.seconds *= _AFTER_A_SAMPLE * _AFTER_A_CLEAN_SAMPLE**self._clean_samples
