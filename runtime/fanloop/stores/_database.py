"""What a store needs from a database. docs/format.md describes the tables."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

FORMAT_VERSION = 2
# What a process of format 1 is told if it was connected while the store was migrated.
NEWER_FORMAT = "the store now has format version 2, which is newer than this fanloop"


class Head(NamedTuple):
    """Where a journal ends: its number of entries, and the CRC-32 of them all."""

    length: int = 0
    checksum: int = 0


class Held(NamedTuple):
    """The answer to a claim that failed: another holder has the lease until `expires`."""

    expires: float


class Outcome(Enum):
    """What became of one conversation's part in a write."""

    DONE = auto()
    REFUSED = auto()  # the lease is not ours, or the journal does not end where we saw it end
    LOCKED = auto()  # somebody else's transaction is in the way, so it is worth another try


class Append(NamedTuple):
    """New `lines` for a journal, which move its head from `before` to `after`."""

    id: bytes
    before: Head
    after: Head
    lines: bytes


class Deletion(NamedTuple):
    """A journal to remove, if it still ends at `head`."""

    id: bytes
    head: Head


class Listed(NamedTuple):
    """A conversation in a listing. `updated` is the time of its last append."""

    id: bytes
    updated: float
    length: int


class StoredTurn(NamedTuple):
    """A conversation's last turn, as `Runs` keeps track of it. Positions count its events.

    Attributes:
        key: The conversation's number, which is never used again.
        entries: The length of the journal.
        is_held: Somebody has the conversation's lease.
        is_active: The turn is queued or running.
        queue: Whose workers take it. It is empty until `Runs` has worked on the conversation.
        first: The position at which the turn began.
        head: The position after the last event.
        tries: How many workers have taken the turn since one last let go of it in good order.
        length: The length of the journal that this state describes.
        posted: The number of the last command.
        commands: The lines of the commands that are not yet handled, in order.
    """

    key: int
    entries: int
    is_held: bool
    is_active: bool
    queue: str
    first: int
    head: int
    tries: int
    length: int
    posted: int
    commands: bytes


class Events(NamedTuple):
    """A line that holds a conversation's events from position `before` to `after`."""

    key: int
    before: int
    after: int
    line: bytes


class TurnChange(NamedTuple):
    """A turn's new state, whose fields are those of `StoredTurn`.

    Attributes:
        handled: Commands up to this number are removed. A later one keeps the turn from stopping.
        events: Stored along with the change, unless its line is empty.
        keep: Seconds until the events of a turn that has stopped may be pruned.
        release: Give up the lease as well.
    """

    events: Events
    queue: str
    is_active: bool
    first: int
    tries: int
    length: int
    handled: int
    keep: float
    release: bool


class Posting(NamedTuple):
    """A command for an active turn, whose `posted` and `length` must be these if they are given.

    A decision changes one of the two: `posted` if it is a command, and otherwise `length`.
    """

    key: int
    line: bytes
    posted: int | None = None
    length: int | None = None


class Pruning(NamedTuple):
    """A conversation's events up to `position` are to be removed."""

    key: int
    position: int


class News(NamedTuple):
    """What has happened to the turns that a process follows, by their keys.

    Attributes:
        heads: The heads that have moved, with `None` for a conversation that was deleted.
        lines: The events that have moved them, in any order.
        posted: The number of the last command, for each of our own turns that has any.
    """

    heads: dict[int, int | None]
    lines: bytes
    posted: dict[int, int]


class TurnTables(Protocol):
    """The part of a `Database` that `Runs` uses. The writer calls the methods that take a list."""

    def change(self, changes: list[TurnChange]) -> Sequence[Outcome]:
        """Change each turn whose lease is ours."""

    def publish(self, groups: list[list[Events]]) -> Sequence[Sequence[Outcome]]:
        """Add events to each turn whose lease is ours."""

    def post(self, postings: list[Posting]) -> Sequence[Outcome]:
        """Add each command whose turn is active. Repeating this may add one twice."""

    def prune(self, groups: list[list[Pruning]]) -> Sequence[None]:
        """Remove events, but for those that somebody has locked."""

    def read(self, id: bytes) -> StoredTurn | None:
        """`None` if there is no such conversation."""

    def events(self, key: int, after: int) -> bytes:
        """The lines that hold a conversation's events after a position, in order."""

    def stamp(self) -> object:
        """A cheap value that stays the same only as long as nothing is committed."""

    def news(self, heads: Mapping[int, int]) -> News:
        """What has happened since these conversations had these heads."""

    def due(self, queue: str, limit: int) -> Sequence[tuple[bytes, int]]:
        """The ids and tries of the active turns that nobody holds, the oldest first."""

    def expired(self, limit: int) -> list[Pruning]:
        """The events that have been kept for long enough."""


class Database(Protocol):
    """One holder of leases, and its connections. All methods block.

    Three threads call it: one renews, one calls `read` and `select`, and the writer calls the rest.
    A method that takes a list commits it as one and answers in the same order. No id is in a list
    twice. Every method is safe to repeat, and none waits for a lock on a single conversation.
    """

    @property
    def turns(self) -> TurnTables:
        """Its turns, events and commands, on the same connections and under the same leases."""

    def connect(self) -> None:
        """Make the tables, or migrate those of format 1. Refuse other formats, without writing."""

    def claim(self, ids: list[bytes]) -> Sequence[Head | Held | None]:
        """Renew, and take each lease that no other holder has. `None` says to ask again."""

    def append(self, appends: list[Append]) -> Sequence[Outcome]:
        """Extend each journal whose lease is ours."""

    def release(self, ids: list[bytes]) -> Sequence[bool]:
        """Give up our leases, and forget empty conversations. False where a lease is still ours."""

    def delete(self, deletions: list[Deletion]) -> Sequence[Outcome]:
        """Remove each conversation whose lease is ours."""

    def purge(self, ids: list[bytes]) -> Sequence[Outcome]:
        """Remove what copies of these deleted conversations a client is able to remove."""

    def renew(self) -> None:
        """Extend all our leases."""

    def read(self, id: bytes) -> tuple[Head, bytes]:
        """A journal's head and all its lines, from one snapshot.

        They are fetched as one row, since each row costs a turn at the GIL.
        """

    def select(self, low: bytes, high: bytes, limit: int, offset: int) -> Sequence[Listed]:
        """The conversations in a range of ids, the last to change first."""

    def close(self) -> None:
        """Give up all leases, and disconnect. The other two threads have ended by now."""


def check_version(version: object) -> None:
    """Raise `ValueError` unless `version` is a format that this fanloop reads."""
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"it has format version {version}, "
            f"and this fanloop reads versions 1 and {FORMAT_VERSION}"
        )
