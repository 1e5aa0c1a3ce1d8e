"""What a journal's row says of the journal, so that a listing replays nothing."""

from typing import NamedTuple, Self

import msgspec

from .._journal.journal import Journal
from .._journal.spans import add_costs, total_cost

UNDIGESTED = ""  # the status of a row that a migration has not yet reached
DAMAGED = "damaged"  # the status of a journal that the migration could not replay


class Digest(NamedTuple):
    """A journal in a few names and a number.

    It holds nobody's words, since SQLite may leave copies of a row that a deletion cannot erase.

    Attributes:
        usd: The cost of all its requests, or `None` if one has no known price.
        waits: Each pair of a kind of wait and a tool's name, as JSON, or `None` if no call waits.
    """

    status: str = "empty"
    usd: float | None = 0.0
    error: str | None = None
    waits: str | None = None

    def advanced(self, journal: Journal, position: int) -> Self:
        """The digest of `journal`, given that this one describes its first `position` entries."""
        usd = add_costs(self.usd, total_cost(journal.entries[position:]))
        if journal.next_prompt:  # its turn has yet to begin, and an expiry must not remove it
            return type(self)("unfinished", usd)
        status = journal.status
        error = journal.ending.error if journal.ending else None
        return type(self)(status, usd, error, None if status == "unfinished" else _waits(journal))


def digest_of(journal: Journal) -> Digest:
    return Digest().advanced(journal, 0)


def _waits(journal: Journal) -> str | None:
    pairs = {(call.waits_for, call.block["name"]): None for call, _ in journal.waiting_calls()}
    return msgspec.json.encode(list(pairs)).decode() if pairs else None
