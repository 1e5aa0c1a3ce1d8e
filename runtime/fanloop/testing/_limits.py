"""Rate limits, by the API's documented rules: what they admit, and the headers that tell of it."""

import heapq
import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from email.utils import formatdate

from ._admission import Refused
from ._script import Failure

_MINUTE = 60
_RAMP_MEMORY_MINUTES = 10
_HEADER_PREFIX = "anthropic-ratelimit-"
_ROUNDING_ERROR = 1e-6


@dataclass(frozen=True, kw_only=True)
class RateLimits:
    """What a `ScriptedModel` allows each model in a minute. `None` sets no limit.

    Each limit is a bucket that holds a minute's worth, starts full, and refills evenly. A request
    takes its uncached input when it arrives. Its output is taken evenly from the first token to the
    last, and can overdraw the bucket, which then admits nothing until it has refilled. A request
    that does not fit gets a 429, with `retry-after` in whole seconds.

    The `anthropic-ratelimit-*` headers show the buckets just after the request arrived, with tokens
    rounded to thousands. Read each `reset` against the `date` header, which is the model's clock.

    Attributes:
        requests: Requests a minute.
        input_tokens: Input tokens a minute. Those read from the cache do not count.
        output_tokens: Output tokens a minute, counted as they are produced.
        ramp: The ramp limit's step, as a share of each token limit. A minute may use one step more
            than the busiest of the ten before it. Further requests get `ramp_limit_exceeded`.
        headers: False sends no rate-limit headers and no `retry-after`, as on Bedrock.
        reserve_max_tokens: A request holds `max_tokens` of the output limit until its response
            ends. Bedrock does so, though with one quota for input and output.
        count_rejections: A 429 uses up a request.
        overdraw: A request need not fit. It is admitted while its buckets are not empty.
        estimate_cached: Cached input counts too, until the response begins.
        per_second: No more than a second's share of `requests` may come at once.
    """

    requests: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    ramp: float | None = None
    headers: bool = True
    reserve_max_tokens: bool = False
    count_rejections: bool = False
    overdraw: bool = False
    estimate_cached: bool = False
    per_second: bool = False

    def __post_init__(self) -> None:
        for name in ("requests", "input_tokens", "output_tokens"):
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, int) and limit >= 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {limit!r}")
        if self.ramp is not None and not 0 < self.ramp <= 1:
            raise ValueError(f"ramp must be a share above 0 and up to 1, not {self.ramp!r}")


class _Bucket:
    """Owns what is left of one limit, and the debits that lie ahead. Its level may be negative.

    Without a limit, the bucket is always full.
    """

    def __init__(self, unit: str, limit: int | None, *, seconds: float = _MINUTE) -> None:
        self.unit = unit
        self.limit = limit
        self._refill = (limit or 0) / _MINUTE
        self._capacity = max(1, self._refill * seconds) if limit else math.inf
        self.level = self._capacity
        self._now = 0.0
        self._drain = 0.0
        self._ahead: list[tuple[float, float, float]] = []  # when, a debit, and a change of drain

    def take(self, amount: float, *, at: float) -> None:
        """Debits `amount` at that time, or gives it back if it is negative."""
        heapq.heappush(self._ahead, (at, amount, 0))

    def drain(self, rate: float, *, start: float, end: float) -> None:
        """Debits so much a second between two times. What is already past is debited at once."""
        past = max(0, min(end, self._now) - start)
        heapq.heappush(self._ahead, (start, rate * past, rate))
        heapq.heappush(self._ahead, (end, 0, -rate))

    def advance(self, now: float) -> None:
        """Brings `level` up to date."""
        while self._ahead and self._ahead[0][0] <= now:
            at, amount, rate = heapq.heappop(self._ahead)
            self._flow_until(at)
            self.level = min(self._capacity, self.level - amount)
            self._drain += rate
        self._flow_until(now)

    def _flow_until(self, now: float) -> None:
        if now > self._now:
            gain = (self._refill - self._drain) * (now - self._now)
            self.level = min(self._capacity, self.level + gain)
            self._now = now

    def seconds_until(self, level: float) -> float:
        """How long the refill alone takes to reach that level."""
        shortfall = level - self.level
        return shortfall / self._refill if shortfall > _ROUNDING_ERROR else 0


class _Ramp:
    """Owns the tokens of one kind that each recent minute of the clock has used."""

    def __init__(self, bucket: _Bucket, share: float | None) -> None:
        self.unit = bucket.unit
        self._rate_limit = bucket.limit or math.inf
        self.step = self._rate_limit * (share or 1)
        self._used: Counter[int] = Counter()

    def add(self, tokens: int, now: float) -> None:
        minute = int(now // _MINUTE)
        if minute not in self._used:
            oldest = minute - _RAMP_MEMORY_MINUTES
            self._used = Counter({each: n for each, n in self._used.items() if each >= oldest})
        self._used[minute] += tokens

    def reached(self, now: float) -> float | None:
        """This minute's limit, if it is used up. At the rate limit, the bucket alone decides."""
        minute = int(now // _MINUTE)
        earlier = range(minute - _RAMP_MEMORY_MINUTES, minute)
        limit = self.step + max(self._used[each] for each in earlier)
        return limit if limit < self._rate_limit and limit <= self._used[minute] else None


class Meter:
    """Owns the buckets of one model. Times are those of the scripted model's clock.

    Args:
        limits: The size of the buckets, and the rules.
        model: The name for error messages.
        now: The clock's time, which from here on stands for the calendar's.
    """

    def __init__(self, limits: RateLimits, model: str, now: float) -> None:
        self.limits = limits
        self.input = _Bucket("input tokens", limits.input_tokens)
        self.output = _Bucket("output tokens", limits.output_tokens)
        self.input_ramp = _Ramp(self.input, limits.ramp)
        self.output_ramp = _Ramp(self.output, limits.ramp)
        self._requests = _Bucket("requests", limits.requests)
        self._burst = _Bucket("requests", limits.requests if limits.per_second else None, seconds=1)
        self._model = model
        self._epoch = time.time() - now

    def admit(self, *, uncached: int, cached: int, max_tokens: int, now: float) -> "Charge":
        """Debits a request's first estimate, or raises `Refused` with a 429."""
        estimate = uncached + cached if self.limits.estimate_cached else uncached
        reserved = max_tokens if self.limits.reserve_max_tokens else 0
        debits = {self._requests: 1, self._burst: 1, self.input: estimate, self.output: reserved}
        for bucket in debits:
            bucket.advance(now)

        refusal = self._over_a_bucket(debits) or self._over_the_ramp(now)
        if refusal:
            if self.limits.count_rejections:
                for bucket in (self._requests, self._burst):
                    # A debt would shut out for good a client that keeps retrying.
                    bucket.level = max(0, bucket.level - 1)
            raise Refused(self._with_headers(refusal, now))

        for bucket, amount in debits.items():
            bucket.level -= amount
        self.input_ramp.add(uncached, now)
        return Charge(self, self._snapshot(now), estimate=estimate, reserved=reserved, now=now)

    def _over_a_bucket(self, debits: dict[_Bucket, int]) -> Failure | None:
        waits = {
            bucket: bucket.seconds_until(1 if self.limits.overdraw else max(1, amount))
            for bucket, amount in debits.items()
        }
        bucket = max(waits, key=waits.__getitem__)
        if not waits[bucket]:
            return None
        message = (
            f"This request would exceed your organization's rate limit of {bucket.limit:,} "
            f"{bucket.unit} per minute (model: {self._model})."
        )
        return Failure(429, message=message, retry_after=math.ceil(waits[bucket]))

    def _over_the_ramp(self, now: float) -> Failure | None:
        for ramp in (self.input_ramp, self.output_ramp):
            if limit := ramp.reached(now):
                message = (
                    f"Your usage grew too fast. The current limit is {limit:,.0f} {ramp.unit} per "
                    f"minute, and it rises by {ramp.step:,.0f} a minute (model: {self._model})."
                )
                wait = math.ceil(_MINUTE - now % _MINUTE)
                return Failure(
                    429, message=message, retry_after=wait, error_code="ramp_limit_exceeded"
                )
        return None

    def _with_headers(self, refusal: Failure, now: float) -> Failure:
        if not self.limits.headers:
            return Failure(429, message="Too many requests, please wait before trying again.")
        return replace(refusal, headers=self._snapshot(now) | self.date(now))

    def _snapshot(self, now: float) -> dict[str, str]:
        """The headers of each limit. `reset` is when the bucket would be full again."""
        if not self.limits.headers:
            return {}
        groups: dict[str, tuple[int, int, float]] = {}
        for bucket in (self._requests, self.input, self.output):
            if bucket.limit:
                level = max(0, bucket.level + _ROUNDING_ERROR)
                remaining = int(level if bucket is self._requests else round(level, -3))
                reset = now + bucket.seconds_until(bucket.limit)
                name = bucket.unit.replace(" ", "-")
                groups[name] = bucket.limit, min(remaining, bucket.limit), reset
        if tokens := [group for name, group in groups.items() if name != "requests"]:
            limits, remainders, resets = zip(*tokens, strict=True)
            groups["tokens"] = sum(limits), sum(remainders), min(resets)

        headers = {}
        for name, (limit, remaining, reset) in groups.items():
            moment = time.gmtime(self._epoch + reset)
            headers[f"{_HEADER_PREFIX}{name}-limit"] = str(limit)
            headers[f"{_HEADER_PREFIX}{name}-remaining"] = str(remaining)
            headers[f"{_HEADER_PREFIX}{name}-reset"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", moment)
        return headers

    def date(self, now: float) -> dict[str, str]:
        """The header against which a client reads each `reset`."""
        return {"date": formatdate(self._epoch + now, usegmt=True)}


class Charge:
    """Owns what one admitted request has taken from its meter, until its response ends."""

    def __init__(
        self, meter: Meter, snapshot: dict[str, str], *, estimate: int, reserved: int, now: float
    ) -> None:
        self._meter = meter
        self._snapshot = snapshot
        self._estimate = estimate
        self._reserved = reserved
        self._output = 0
        self._start = now
        self._end = now

    def headers(self, *, sent_at: float) -> dict[str, str]:
        """The limits as they stood on admission, and so stale by the time they are sent."""
        return self._snapshot | self._meter.date(sent_at)

    def settle(self, *, input: int, output: int, start: float, end: float) -> None:
        """Corrects the input at `start`, and from then until `end` debits the output evenly."""
        self._output = output
        self._start = start
        self._end = end
        self._meter.input.take(input - self._estimate, at=start)
        self._meter.output_ramp.add(output, start)
        if self._reserved:
            return
        if end > start:
            self._meter.output.drain(output / (end - start), start=start, end=end)
        else:
            self._meter.output.take(output, at=start)

    def close(self, now: float) -> None:
        """Gives back what was reserved, or would have been produced after `now`."""
        stop = max(now, self._start)
        rate = self._output / (self._end - self._start) if stop < self._end else 0
        if self._reserved:
            produced = self._output - rate * (self._end - stop)
            self._meter.output.take(produced - self._reserved, at=now)
        elif rate:
            self._meter.output.drain(-rate, start=stop, end=self._end)
