"""Our copy of the API's rate limits: buckets of requests, input tokens and output tokens.

Each holds a minute's worth, and refills evenly. A response's headers show the buckets as they were
when its request arrived. They may or may not include what we sent at about the same time, and
cannot include what we sent later. So they give bounds, within which our own count stands.
"""

import math
from collections.abc import Mapping

from msgspec import Struct

_MINUTE = 60
_ROUNDING = 1000  # the API rounds the tokens that remain
_FIRST_GUESS = 500  # output tokens of a reply, until one has ended
_LOOK_AHEAD = 30  # seconds of a reply's output that are set aside for it
_BURST_SECONDS = 0.5  # requests that are sent within this time may arrive in any order
_EVENLY_FOR = 600  # seconds
_SMOOTHING = 0.1


class Bucket:
    """Owns what is known of one limit. It has no end until a header names it.

    Attributes:
        taken: All that we have ever taken from it.
        shown_at: When the latest request that has corrected it was sent.
    """

    def __init__(self, name: str) -> None:
        self.limit = math.inf
        self.taken = 0.0
        self.shown_at = -math.inf
        self._limit_header = f"anthropic-ratelimit-{name}-limit"
        self._remaining_header = f"anthropic-ratelimit-{name}-remaining"
        self._level = math.inf
        self._level_at = 0.0

    def level(self, now: float) -> float:
        """Of a bucket whose limit is known."""
        return min(self._level + (now - self._level_at) * self.limit / _MINUTE, self.limit)

    def seconds_until(self, amount: float, *, keeping: float, now: float) -> float:
        """Until `amount` can be taken and a share of the limit kept, or else until it is full."""
        if self.limit == math.inf:
            return 0
        lacking = min(amount + keeping * self.limit, self.limit) - self.level(now)
        return max(lacking, 0) * _MINUTE / self.limit

    def take(self, amount: float, now: float) -> None:
        self.taken += amount
        if self.limit < math.inf:
            self._set(self.level(now) - amount, now)

    def put_back(self, amount: float, now: float) -> None:
        if self.limit < math.inf:
            self._set(self.level(now) + amount, now)

    def read(
        self, headers: Mapping[str, str], *, taken_then: float, sent_at: float, now: float
    ) -> float:
        """Correct the copy. Returns what the headers say remains, or infinity if they do not."""
        try:
            limit = int(headers[self._limit_header])
            remaining = int(headers[self._remaining_header])
        except (KeyError, ValueError):
            return math.inf
        if not (0 < limit < 2**53 and 0 <= remaining < 2**53):
            return math.inf
        own_count = limit - self.taken if self.limit == math.inf else self.level(now)
        self.limit = limit
        self.shown_at = max(self.shown_at, sent_at)
        most = min(remaining + self._refill(now - sent_at), limit)
        least = most - (self.taken - taken_then)
        self._set(min(max(own_count, least), most), now)
        return remaining

    def lower(self, amount: float, *, seconds: float, now: float) -> None:
        """The API has said that it will have `amount` only after so many seconds."""
        self._set(min(self.level(now), amount - self._refill(seconds)), now)

    def _refill(self, seconds: float) -> float:
        return seconds * self.limit / _MINUTE

    def _set(self, level: float, now: float) -> None:
        self._level = level
        self._level_at = now


class Draw(Struct, frozen=True, gc=False):
    """What one attempt has taken, and each bucket's `taken` from before its burst.

    Attributes:
        is_hasty: It followed the last one sooner than an even pace at the limit would allow.
    """

    at: float
    is_hasty: bool
    tokens: float
    requests_taken: float
    input_taken: float
    output_taken: float


class Buckets:
    """Owns the three buckets, and the forecast of the output that is in none of them yet.

    Attributes:
        typical_output: The tokens of a recent reply.
    """

    def __init__(self) -> None:
        self.typical_output: float = _FIRST_GUESS
        self._requests = Bucket("requests")
        self._input = Bucket("input-tokens")
        self._output = Bucket("output-tokens")
        self._last_draw = -math.inf
        self._evenly_until = -math.inf
        self._burst_began = -math.inf
        self._before_burst = (0.0, 0.0, 0.0)
        self._in_flight = 0
        self._replies = 0
        self._set_aside: float = _FIRST_GUESS  # for each reply in flight

    @property
    def input_limit(self) -> float:
        return self._input.limit

    @property
    def known_limits(self) -> dict[str, int]:
        """The limits that a header has named."""
        named = {
            "requests": self._requests,
            "input_tokens": self._input,
            "output_tokens": self._output,
        }
        return {name: int(each.limit) for name, each in named.items() if each.limit < math.inf}

    def seconds_until(self, tokens: float, *, priority: int, now: float) -> float:
        """Until a request with so many uncached tokens fits. Infinite while a reply must end first.

        Less urgent work leaves a share of each bucket, for urgent work here and in other processes.
        """
        keeping = 0 if priority > 0 else 0.1 if priority == 0 else 0.2
        output = (self._in_flight + 1) * self._set_aside
        if self._in_flight and output > (1 - keeping) * self._output.limit:
            return math.inf
        return max(
            self._next_even_draw - now if now < self._evenly_until else 0,
            self._requests.seconds_until(1, keeping=keeping, now=now),
            self._input.seconds_until(self._fitting(tokens), keeping=keeping, now=now),
            self._output.seconds_until(output, keeping=keeping, now=now),
        )

    def draw(self, tokens: float, now: float) -> Draw:
        """Count an attempt as sent. `settle` or `take_back` must follow."""
        if now - self._burst_began > _BURST_SECONDS:
            self._burst_began = now
            self._before_burst = (self._requests.taken, self._input.taken, self._output.taken)
        self._in_flight += 1
        self._requests.take(1, now)
        self._input.take(self._fitting(tokens), now)
        is_hasty = now < self._next_even_draw
        self._last_draw = now
        return Draw(now, is_hasty, tokens, *self._before_burst)

    def _fitting(self, tokens: float) -> float:
        """No wait makes room for more than the limit, so such a request must hold up nobody."""
        return tokens if tokens <= self._input.limit else 0

    def refund(self, draw: Draw, now: float) -> None:
        """The attempt has used no tokens, since it was refused."""
        self._input.put_back(self._fitting(draw.tokens), now)

    def take_back(self, draw: Draw, now: float) -> None:
        """The attempt was never sent. This takes the place of `settle`."""
        self._in_flight -= 1
        self._requests.put_back(1, now)
        self.refund(draw, now)

    def count_in_flight(self, change: int) -> None:
        """A reply has stopped being read, or is read again."""
        self._in_flight += change

    def pace_evenly(self, now: float) -> None:
        """The API may enforce its limit on requests by the second, and no header says so."""
        self._evenly_until = now + _EVENLY_FOR

    @property
    def _next_even_draw(self) -> float:
        return self._last_draw + _MINUTE / self._requests.limit

    def read(
        self, draw: Draw, headers: Mapping[str, str], now: float
    ) -> list[tuple[Bucket, float]]:
        """Correct the copy. Returns the buckets that were short, each with what was needed."""
        short = []
        for bucket, taken, needed in (
            (self._requests, draw.requests_taken, 1),
            (self._input, draw.input_taken, draw.tokens + _ROUNDING),
            (self._output, draw.output_taken, _ROUNDING),
        ):
            if bucket.read(headers, taken_then=taken, sent_at=draw.at, now=now) < needed:
                short.append((bucket, needed))
        return short

    def settle(self, draw: Draw, output_tokens: int, now: float) -> None:
        """The attempt has ended."""
        self._in_flight -= 1
        if not output_tokens:
            return
        seconds = max(now - draw.at, 0.001)
        # The API counts output as it is produced, so a header may have shown the earlier part.
        unseen = min(now - self._output.shown_at, _MINUTE)
        self._output.take(output_tokens * min(unseen / seconds, 1), now)

        self._replies += 1
        weight = max(1 / self._replies, _SMOOTHING)
        self.typical_output += weight * (output_tokens - self.typical_output)
        ahead = output_tokens * min(_LOOK_AHEAD / seconds, 1)
        self._set_aside += weight * (ahead - self._set_aside)
