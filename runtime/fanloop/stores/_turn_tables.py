"""The rows of turns, events and commands, and what a database must do with them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ._database import WriteOutcome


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
        entries: The stored journal must have this length, and the events must begin at the head.
            Otherwise the database has lost commits, and the change is refused.
        keep: Seconds until the events of a turn that has stopped may be pruned.
        release: Give up the lease as well.
    """

    events: Events
    queue: str
    is_active: bool
    first: int
    tries: int
    entries: int
    length: int
    handled: int
    keep: float
    release: bool


class Posting(NamedTuple):
    """A command for an active turn, whose `posted` and `length` must be these if they are given.

    A decision changes one of the two: `posted` if it is a command, and otherwise `length`.
    A turn that ends and is started again changes `length`.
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
        heads: The heads that have moved or whose turn has stopped, with `None` for a conversation
            that was deleted.
        lines: The events that have moved them, in any order.
        posted: The number of the last command, for each of our own turns that has any.
    """

    heads: dict[int, int | None]
    lines: bytes
    posted: dict[int, int]


class TurnTables(Protocol):
    """The part of a `Database` that `Runs` uses. The writer calls the methods that take a list."""

    def change(self, changes: list[TurnChange]) -> Sequence[WriteOutcome]:
        """Change each turn whose lease is ours."""

    def publish(self, groups: list[list[Events]]) -> Sequence[Sequence[WriteOutcome]]:
        """Add events at the head of each turn whose lease is ours, unless it has them."""

    def post(self, postings: list[Posting]) -> Sequence[WriteOutcome]:
        """Add each command whose turn is active. Repeating this may add one twice."""

    def prune(self, groups: list[list[Pruning]]) -> Sequence[None]:
        """Remove events, but for those that somebody has locked."""

    def read(self, id: bytes, commands_after: int | None) -> StoredTurn | None:
        """As `TurnStore.read`."""

    def events(self, key: int, after: int, limit: int) -> bytes:
        """The first `limit` lines that hold a conversation's events after a position, in order."""

    def stamp(self) -> object:
        """A cheap value that stays the same only as long as nothing is committed."""

    def news(self, heads: Mapping[int, int]) -> News:
        """What has happened since these conversations had these heads."""

    def due(self, queue: str, limit: int) -> Sequence[tuple[bytes, int]]:
        """The ids and tries of the active turns that nobody holds, the oldest first."""

    def expired(self, limit: int) -> list[Pruning]:
        """The events that have been kept for long enough."""
