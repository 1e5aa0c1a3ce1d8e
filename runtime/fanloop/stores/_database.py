"""What a store needs from a database. docs/format.md describes the tables."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ._digest import Digest

if TYPE_CHECKING:
    from ._catalog import Catalog
    from ._turn_tables import TurnTables

MAX_APPEND_BYTES = 900_000_000  # neither database takes a value of more than 1 GB


class Outage(Exception):
    """The database is away or overloaded. That may pass, so the call is worth repeating."""


class Head(NamedTuple):
    """Where a journal ends: its number of entries, and the CRC-32 of them all."""

    length: int = 0
    checksum: int = 0


class TakenLease(NamedTuple):
    """The answer to a claim that failed: another holder has the lease until `expires`."""

    expires: float


class WriteOutcome(Enum):
    """What became of one conversation's part in a write."""

    DONE = auto()
    REFUSED = auto()  # the lease is not ours, or the journal does not end where we saw it end
    LOCKED = auto()  # somebody else's transaction is in the way, so it is worth another try


class JournalAppend(NamedTuple):
    """New `lines` for a journal, which move its head from `before` to `after`."""

    id: bytes
    before: Head
    after: Head
    lines: bytes
    digest: Digest


class Deletion(NamedTuple):
    """A journal to remove, if it still ends at `head`."""

    id: bytes
    head: Head


class LateDigest(NamedTuple):
    """The digest of a journal that a migration has left without one."""

    id: bytes
    digest: Digest


class Expiry(NamedTuple):
    """Conversations to remove, by their keys, if they may still expire at the time `before`."""

    keys: list[int]
    before: float


class Database(Protocol):
    """One holder of leases, and its connections. All methods block.

    Three threads call it: one renews leases, one reads, and one makes all the other writes.
    A method that takes a list commits it as one if it can, and answers in the same order. No id is
    in a list twice. Every method is safe to repeat, and none waits for a lock on one conversation.
    """

    @property
    def turns(self) -> "TurnTables":
        """Its turns, events and commands, on the same connections and under the same leases."""

    @property
    def catalog(self) -> "Catalog":
        """Its queries over many conversations, which the reader calls."""

    @property
    def reconnections(self) -> int:
        """How often a connection was replaced. Each time, a failover may have lost commits."""

    def connect(self) -> None:
        """Make the tables, or migrate older ones. Refuse a newer format, without writing."""

    def one_commit(self, *, has_entries: bool) -> AbstractContextManager[None]:
        """The writes of the block share a commit if they can. Otherwise they commit in order.

        A commit without entries of a journal need only outlast the processes that can see it.
        """

    def claim(self, ids: list[bytes]) -> Sequence[Head | TakenLease | None]:
        """Renew, and take each lease that no living holder has. `None` says to ask again."""

    def append(self, appends: list[JournalAppend]) -> Sequence[WriteOutcome]:
        """Extend each journal whose lease is ours."""

    def release(self, ids: list[bytes]) -> Sequence[bool]:
        """Give up our leases, and forget empty conversations. False where a lease is still ours."""

    def delete(self, deletions: list[Deletion]) -> Sequence[WriteOutcome]:
        """Remove each conversation whose lease is ours."""

    def expire(self, expiries: list[Expiry]) -> Sequence[int]:
        """Remove conversations that nobody holds or has locked, and say how many."""

    def digest(self, groups: list[list[LateDigest]]) -> Sequence[WriteOutcome]:
        """Store each digest, unless its row has one by now."""

    def purge(self, ids: list[bytes]) -> Sequence[WriteOutcome]:
        """Remove what copies of these deleted conversations a client is able to remove."""

    def renew(self) -> None:
        """Extend all our leases, and remove those of holders that have died.

        A lease that ends too far ahead, as when the clock has gone back, is cut to its length.
        """

    def has_irregular_lease(self) -> bool:
        """Whether another holder's lease of an active turn is overdue, or ends too far ahead."""

    def held(self) -> Sequence[bytes]:
        """The ids of all the conversations whose lease is ours."""

    def head(self, id: bytes) -> Head:
        """Where a journal ends."""

    def read(self, id: bytes, max_bytes: int) -> tuple[Head, bytes | None]:
        """A journal's head and, unless they exceed `max_bytes`, its lines, from one snapshot.

        They are fetched as one row, since each row costs a turn at the GIL.
        """

    def sizes(self, id: bytes, length: int) -> dict[int, int]:
        """By position, the size in bytes of each append among the first `length` entries."""

    def lines(self, id: bytes, first: int, last: int) -> bytes:
        """The lines of the appends from position `first` to `last`, both included."""

    def close(self) -> None:
        """Give up all leases, and disconnect. The other two threads have ended by now."""
