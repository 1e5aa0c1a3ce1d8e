"""Token counts."""

from dataclasses import dataclass
from operator import add, sub
from typing import Any


@dataclass(frozen=True)
class Usage:
    """What some requests used, failed attempts included. `input_tokens` leaves out both cache counts."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    requests: int = 0

    @property
    def total_tokens(self) -> int:
        return (
            self.input_tokens
            + self.output_tokens
            + self.cache_read_input_tokens
            + self.cache_creation_input_tokens
        )

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, vars(self).values(), vars(other).values()))


def billed_parts(usage: dict[str, Any]) -> list[dict[str, Any]]:
    """A reply's usage, and the iterations that the API leaves out of its totals."""
    return [
        usage,
        *(part for part in usage.get("iterations") or () if part["type"] in _BILLED_APART),
    ]


def count_request(usage: dict[str, Any]) -> Usage:
    counts = [0, 0, 0, 0, 1]
    for part in billed_parts(usage):
        for place, name in enumerate(_TOKENS):
            counts[place] += int(part.get(name) or 0)
    return Usage(*counts)


_BILLED_APART = ("compaction", "advisor_message")
_TOKENS = list(vars(Usage()))[:4]
