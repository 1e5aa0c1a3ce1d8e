"""Adds up unexpected misses of the prompt cache, and words them."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import msgspec

from fanloop.events import CacheMissed

from ._text import one_line


class Misses(msgspec.Struct):
    """One miss or more.

    Attributes:
        causes: How many had each cause.
        usd: What they cost beyond reading the cache, or `None` if some price is not known.
    """

    causes: dict[str, int]
    tokens: int
    usd: float | None

    @classmethod
    def of(cls, events: Sequence[CacheMissed]) -> Self:
        prices = [event.usd for event in events if event.usd is not None]
        return cls(
            causes=dict(Counter(event.cause for event in events)),
            tokens=sum(event.tokens for event in events),
            usd=sum(prices) if len(prices) == len(events) else None,
        )

    def describe(self) -> str:
        """Such as `cache miss (expired): 8,000 tokens paid for again, $0.0276 more`."""
        count = sum(self.causes.values())
        what = "cache miss" if count == 1 else f"{count:,} cache misses"
        causes = one_line(", ".join(self.causes).replace("_", " "))
        price = "" if self.usd is None else f", ${self.usd:.4f} more"
        return f"{what} ({causes}): {self.tokens:,} tokens paid for again{price}"
