"""Token counts, and the parts of a reply's `usage` that the API bills."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

WireUsage: TypeAlias = Mapping[str, Any]
"""A reply's `usage` as the API sends it, or one entry of its `iterations`."""

Refusals: TypeAlias = Sequence[str | None]
"""The category of each refusal in a reply, in order: one for each model that declined."""

_BILLED_APART = ("compaction", "advisor_message")
# A refusal that comes before any output is free, except in these categories.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


@dataclass(frozen=True)
class Usage:
    """What some requests used, failed attempts included. Two can be added or subtracted.

    Attributes:
        input_tokens: The input that was neither read from the cache nor written to it.
        output_tokens: The output, thinking included.
        cache_read_input_tokens: The input that was read from the cache.
        cache_creation_input_tokens: The input that was written to the cache.
        requests: The number of attempts.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    requests: int = 0

    @property
    def total_tokens(self) -> int:
        """The sum of the four token counts."""
        return (
            self.input_tokens
            + self.output_tokens
            + self.cache_read_input_tokens
            + self.cache_creation_input_tokens
        )

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return other if self is NO_USAGE else self._plus(other, sign=1)

    def __sub__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return self if other is NO_USAGE else self._plus(other, sign=-1)

    def _plus(self, other: "Usage", sign: int) -> "Usage":
        return Usage(
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            self.cache_read_input_tokens + sign * other.cache_read_input_tokens,
            self.cache_creation_input_tokens + sign * other.cache_creation_input_tokens,
            self.requests + sign * other.requests,
        )


NO_USAGE = Usage()


def total_input(usage: Usage) -> int:
    """All the input, whether or not it was read from the cache or written to it."""
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def count_request(usage: WireUsage, refusals: Refusals = ()) -> Usage:
    """What one request used, with the billed iterations that the API leaves out of its totals."""
    total = Usage(*token_counts(usage), 1)
    if usage.get("iterations"):
        for part in (*declined_iterations(usage, refusals), *side_iterations(usage)):
            total += Usage(*token_counts(part))
    return total


def token_counts(part: WireUsage) -> tuple[int, int, int, int]:
    """The counts that `part` itself states, without its iterations, in the order of `Usage`."""
    return (
        int(part.get("input_tokens") or 0),
        int(part.get("output_tokens") or 0),
        int(part.get("cache_read_input_tokens") or 0),
        int(part.get("cache_creation_input_tokens") or 0),
    )


def fallback_model(usage: WireUsage) -> str | None:
    """The model that the server fell back to, if it did.

    The content's `fallback` block is no sign of that: a turn that sticky routing served has none.
    """
    for part in _iterations(usage, "fallback_message"):
        return str(part.get("model") or "") or None
    return None


def is_summed(usage: WireUsage) -> bool:
    """Whether the counts add up several readings of the input, as for a reply that was resumed."""
    return "iterations" in usage and len(_iterations(usage, "message")) > 1


def side_iterations(usage: WireUsage) -> list[WireUsage]:
    """The work beside the reply: a compaction, or an advisor's answer."""
    return _iterations(usage, *_BILLED_APART)


def declined_iterations(usage: WireUsage, refusals: Refusals) -> list[WireUsage]:
    """The billed work of the models that declined before a fallback. The totals leave it out."""
    served_by = fallback_model(usage)
    if served_by is None:
        return []
    declined = [part for part in _iterations(usage, "message") if part.get("model") != served_by]
    categories = iter(refusals)
    billed: list[WireUsage] = []
    # A model that ran server tools has several entries.
    for _, group in groupby(declined, key=lambda part: part.get("model")):
        parts = list(group)
        if is_billed_refusal(parts, next(categories, None)):
            billed += parts
    return billed


def is_billed_refusal(parts: Sequence[WireUsage], category: str | None) -> bool:
    """Whether a model that declined in `category`, after the work in `parts`, is paid for."""
    return category in _BILLED_REFUSALS or any(part.get("output_tokens") for part in parts)


def _iterations(usage: WireUsage, *types: str) -> list[WireUsage]:
    return [part for part in usage.get("iterations") or () if part["type"] in types]
