"""The rows of turns, events and commands, and what a database must do with them.

A turn is active while its column `queued` is set. It waits in line for a worker while `ready` is
set, and for a time while `wake` is: asleep if it is active, and otherwise paused until a deadline.
Any worker moves a turn whose time has come into the line, so a look at the line passes no sleeper.
The line has a lane for each priority and tenant, so a look reads only the front of each lane.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from ._database import WriteOutcome

# Conditions on a turn's row. Each has an index.
IN_LINE = "ready IS NOT NULL AND tries = 0"
TAKEN = "tries > 0"

WATCHERS = ""  # in place of a queue, for the presence of a store that may watch turns
WAKE_AT_ONCE = 500  # turns in one commit; few, since other writes wait for that commit


class StoredTurn(NamedTuple):
    """A conversation's last turn, as `Runs` keeps track of it. Positions count its events.

    Attributes:
        key: The conversation's number, which is never used again.
        entries: The length of the journal.
        is_held: Somebody has the conversation's lease.
        is_active: The turn is queued, running or asleep.
        queue: Whose workers take it. It is empty until `Runs` has worked on the conversation.
        first: The position at which the turn began.
        head: The position after the last event.
        tries: How many workers have taken the turn since one last let go of it in good order.
        length: The length of the journal that this state describes.
        posted: The number of the last command.
        priority, tenant: As `start` was given them. The tenant is empty if there is none.
        wake: When the turn joins the line, by the database's clock, if it waits for a time.
        waited: The seconds for which an active turn has been due, with its journal unchanged.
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
    priority: int
    tenant: str
    wake: float | None
    waited: float
    commands: bytes

    @property
    def lane(self) -> "Lane":
        return Lane(self.priority, self.tenant)

    @property
    def is_asleep(self) -> bool:
        return self.is_active and self.wake is not None


class Events(msgspec.Struct, frozen=True, gc=False):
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
        wake_in: Seconds until the turn joins the line. An active turn joins it at once without
            this, or if a command is unhandled.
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
    priority: int
    tenant: str
    wake_in: float | None


class Posting(NamedTuple):
    """A command for an active turn, whose `posted` and `length` must be these if they are given.

    A decision changes one of the two: `posted` if it is a command, and otherwise `length`.
    A turn that ends and is started again changes `length`.

    Attributes:
        wakes: A turn that is asleep joins the line.
    """

    key: int
    line: bytes
    posted: int | None = None
    length: int | None = None
    wakes: bool = False


class Timer(NamedTuple):
    """The stopped turn of the conversation `id` joins the line in `seconds`, or never."""

    id: bytes
    seconds: float | None


class Lane(NamedTuple):
    """The turns in line that have one priority and one tenant. Lanes are read from the greatest."""

    priority: int
    tenant: str


BEFORE_ALL_LANES = Lane(2**31, "")


class DueTurn(NamedTuple):
    """A turn that a worker may take, and since when."""

    id: str
    tries: int
    priority: int
    tenant: str
    since: float

    @property
    def lane(self) -> Lane:
        return Lane(self.priority, self.tenant)


class Look(NamedTuple):
    """What a worker finds in its queue.

    Attributes:
        turns: The fronts of some lanes, and the turns whose worker has died. Nobody holds them.
        has_turns_to_wake: The time has come for some turns that are not yet in line.
    """

    turns: list[DueTurn]
    has_turns_to_wake: bool


class Presence(NamedTuple):
    """This store has a worker on `queue`, or is one of the `WATCHERS`, for `seconds` from now.

    Attributes:
        rate_limited: How many of the worker's turns wait for a rate limit.
    """

    queue: str
    max_turns: int
    seconds: float
    rate_limited: int = 0


class Peer(NamedTuple):
    """Another store's worker, which has `turns` now, and is taken for dead at `expires`."""

    name: str
    turns: int
    max_turns: int
    expires: float


def look_of(rows: Sequence[Sequence[Any]], has_turns_to_wake: bool) -> Look:
    """The look whose rows have the fields of `DueTurn`, with the id in hexadecimal."""
    turns = [DueTurn(bytes.fromhex(id).decode(errors="surrogatepass"), *rest) for id, *rest in rows]
    return Look(turns, has_turns_to_wake)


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
        is_alone: No other store is present among the `WATCHERS`.
    """

    heads: dict[int, int | None]
    lines: bytes
    posted: dict[int, int]
    is_alone: bool


class TurnTables(Protocol):
    """The part of a `Database` that `Runs` uses. The writer calls the methods that take a list."""

    def change(self, changes: list[TurnChange]) -> Sequence[WriteOutcome]:
        """Change each turn whose lease is ours."""

    def publish(self, rows: list[Events]) -> list[bool | None]:
        """Add events at the head of each turn whose lease is ours, unless it has them.

        Says of each row whether it was accepted, with `None` for one that is locked for now.
        """

    def post(self, postings: list[Posting]) -> Sequence[WriteOutcome]:
        """Add each command whose turn is active. Repeating this may add one twice."""

    def prune(self, groups: list[list[Pruning]]) -> Sequence[None]:
        """Remove events, but for those that somebody has locked."""

    def set_timers(self, timers: list[Timer]) -> Sequence[WriteOutcome]:
        """Set the timer of each turn that has stopped, and whose lease is ours."""

    def wake(self, queues: list[str]) -> Sequence[None]:
        """Put up to `WAKE_AT_ONCE` turns of each queue in line, if their time has come."""

    def attend(self, presences: list[Presence]) -> Sequence[None]:
        """Note our workers, and forget those that have expired."""

    def read(self, id: bytes, commands_after: int | None) -> StoredTurn | None:
        """As `TurnStore.read`."""

    def events(self, key: int, after: int, limit: int) -> bytes:
        """The first `limit` lines that hold a conversation's events after a position, in order."""

    def stamp(self) -> object:
        """A cheap value that stays the same only as long as nothing is committed."""

    def news(self, heads: Mapping[int, int]) -> News:
        """What has happened since these conversations had these heads."""

    def look(self, queue: str, after: Lane, lanes: int, depth: int) -> Look:
        """As `TurnStore.look`."""

    def peers(self, queue: str) -> list[Peer]:
        """The workers that other stores have on a queue."""

    def expired(self, limit: int) -> list[Pruning]:
        """The events that have been kept for long enough."""
