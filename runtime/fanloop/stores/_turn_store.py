"""The interface between a store and the engines. `runs` and `temporal` import no other part."""

import contextvars
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from time import time
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import anyio

from .. import Conversation, StoreError
from .._async import spawn_detached
from .._event_loop import wait_through_cancellation
from ._database import JournalAppend, WriteOutcome
from ._open_store import BeforeAppend, Lease, LeaseState, OpenStore, is_damage
from ._turn_tables import (
    BEFORE_ALL_LANES,
    WATCHERS,
    DueTurn,
    Events,
    Lane,
    Look,
    News,
    Peer,
    Posting,
    Presence,
    Pruning,
    StoredTurn,
    Timer,
    TurnChange,
)

__all__ = [
    "BEFORE_ALL_LANES",
    "WATCHERS",
    "DueTurn",
    "Events",
    "JournalAppend",
    "Lane",
    "News",
    "Peer",
    "Posting",
    "Presence",
    "Pruning",
    "Publication",
    "StoredTurn",
    "TurnChange",
    "TurnLease",
    "TurnStore",
    "is_damage",
]


_NO_LIMIT = 2**53


class Publication(NamedTuple):
    """What `TurnStore.publish` has stored.

    Attributes:
        events: For each row, whether it was accepted, with `None` for one that is locked for now.
        appended: The keys of the conversations whose appends are stored.
    """

    events: list[bool | None]
    appended: set[int]


class Service(Protocol):
    """Work that all the users of one open store share."""

    async def serve(self) -> None:
        """Work until cancelled."""


S = TypeVar("S", bound=Service)


class TurnStore:
    """An open store's turns, events and commands, as `store.turns`. It owns the services' tasks.

    Every failure of the database is a `StoreError`. A read can be cancelled at once. Cancellation
    waits for the outcome of a write.

    Attributes:
        lease_seconds: The store's `lease`, and `timeout` likewise.
        loop: The store's event loop, whose flags and timers cost less than anyio's.
    """

    def __init__(self, store: OpenStore) -> None:
        self.lease_seconds = store.lease_seconds
        self.timeout = store.timeout
        self.loop = store.loop.without_context()
        self._store = store
        self._tables = store.turns
        self._services: dict[object, Any] = {}
        self._tasks: list[tuple[anyio.CancelScope, anyio.Event]] = []
        self._is_closed = False

    @property
    def reconnections(self) -> int:
        """How often a connection was replaced. Each time, a failover may have lost commits."""
        return self._store.reconnections

    def service(self, kind: Callable[["TurnStore"], S]) -> S:
        """This store's one service of a kind. It runs from its first use until the store closes."""
        if self._is_closed:
            raise StoreError("The store is not open any more.")
        if kind not in self._services:
            self._services[kind] = kind(self)
            self._start(self._services[kind])
        return cast(S, self._services[kind])

    async def close(self) -> None:
        """Cancel the services. Cancellation waits until they have ended."""
        self._is_closed = True
        for scope, _ in self._tasks:
            scope.cancel()
        for _, ended in self._tasks:
            await wait_through_cancellation(ended)

    @asynccontextmanager
    async def lease(self, id: str, *, wait: bool) -> AsyncIterator["TurnLease"]:
        """Hold a conversation for the block. Raises `ConversationBusy` if somebody else does.

        With `wait`, it waits for the lease of a holder that has died, as `Store.open` does.
        """
        lease = Lease(id)
        with self._store.reserve(lease):
            async with self._store.claim(lease, wait=wait):
                yield TurnLease(self._store, lease)

    async def read(self, id: str, *, commands_after: int | None = 0) -> StoredTurn | None:
        """A conversation's row, or `None` if there is no such conversation.

        It has the commands whose numbers are above `commands_after`, and with `None` it has none.
        """
        read = partial(self._tables.read, Lease(id).key, commands_after)
        return await self._store.read(f"read the turn of {id!r}", read)

    async def events(self, key: int, after: int, *, limit: int = _NO_LIMIT) -> bytes:
        """The first `limit` lines that hold a conversation's events after a position, in order."""
        read = partial(self._tables.events, key, after, limit)
        return await self._store.read("read events", read)

    async def news(self, heads: Mapping[int, int], since: object) -> tuple[object, News | None]:
        """A stamp, and what has happened since these conversations had these heads.

        There is no news if nothing was committed since an earlier call gave the stamp `since`.
        """

        def read() -> tuple[object, News | None]:
            stamp = self._tables.stamp()
            return stamp, None if stamp == since else self._tables.news(heads)

        return await self._store.read("look for new events", read)

    async def look(
        self, queue: str, *, lanes: int, depth: int, after: Lane = BEFORE_ALL_LANES
    ) -> Look:
        """Find turns to work on. The cost does not grow with the number that wait.

        It reads `depth` turns from each of the first `lanes` lanes, and from as many after `after`.
        """
        look = partial(self._tables.look, queue, after, lanes, depth)
        return await self._store.read("find turns to work on", look)

    async def wake(self, queue: str) -> None:
        """Put some of the turns whose time has come in line."""
        await self._store.write("wake turns", self._tables.wake, queue)

    async def peers(self, queue: str) -> list[Peer]:
        """The workers that other stores have on a queue."""
        return await self._store.read("find other workers", partial(self._tables.peers, queue))

    def attend(self, presence: Presence) -> None:
        """Let other stores know of ours. A failure only makes shares uneven, or events late."""
        self._store.write_soon(self._tables.attend, presence)

    async def expired(self, limit: int) -> list[Pruning]:
        """The events that have been kept for long enough."""
        return await self._store.read("find old events", partial(self._tables.expired, limit))

    async def publish(self, rows: list[Events], appends: dict[int, JournalAppend]) -> Publication:
        """Add events to turns whose leases are ours, in one commit. This is safe to repeat.

        Args:
            appends: By a row's key, entries to store along with it. Each is tried only if its
                row is accepted.
        """
        return await self._store.write("store events", self._publish_each, (rows, appends))

    def _publish_each(
        self, requests: list[tuple[list[Events], dict[int, JournalAppend]]]
    ) -> list[Publication]:
        """On the writer's thread."""
        has_entries = any(appends for _, appends in requests)
        with self._store.database.one_commit(has_entries=has_entries):
            return [self._publish(rows, appends) for rows, appends in requests]

    def _publish(self, rows: list[Events], appends: dict[int, JournalAppend]) -> Publication:
        accepted = self._tables.publish(rows)
        keys = [
            row.key for row, ok in zip(rows, accepted, strict=True) if ok and row.key in appends
        ]
        outcomes = self._store.database.append([appends[key] for key in keys]) if keys else []
        appended = {
            key for key, each in zip(keys, outcomes, strict=True) if each is WriteOutcome.DONE
        }
        return Publication(accepted, appended)

    async def post(self, posting: Posting) -> bool:
        """Store a command, unless its turn has stopped or is not as `posting` expects."""
        outcome = await self._store.write("store a command", self._tables.post, posting)
        return outcome is WriteOutcome.DONE

    async def prune(self, prunings: list[Pruning]) -> None:
        """Remove events, but for those that somebody has locked."""
        await self._store.write("prune events", self._tables.prune, prunings)

    def _start(self, service: Service) -> None:
        scope = anyio.CancelScope()
        ended = anyio.Event()

        async def serve() -> None:
            try:
                with scope:
                    await service.serve()
            finally:
                ended.set()

        self._tasks.append((scope, ended))
        name = f"fanloop {type(service).__name__}"
        spawn_detached(serve, name=name, context=contextvars.Context())


def keep_timer(store: OpenStore, lease: Lease, conversation: Conversation) -> None:
    """Have `Runs` learn of the deadlines that a conversation gets under a lease of `Store.open`.

    The timer is set before the entries are stored, and only ever to an earlier time. A worker that
    comes too early sets it again.
    """
    turn = lease.turn
    timer_at = conversation.turn.journal.due_at

    async def before_append(_: JournalAppend) -> bool:
        nonlocal timer_at
        current = turn()
        due_at = current.journal.due_at if current else None
        if due_at is not None and (timer_at is None or due_at < timer_at):
            await TurnLease(store, lease).set_timer(max(due_at - time(), 0))
            timer_at = due_at
        return False

    lease.before_append = before_append


class TurnLease:
    """The right to change one conversation and its turn, within `TurnStore.lease`."""

    def __init__(self, store: OpenStore, lease: Lease) -> None:
        self.id = lease.id
        self._store = store
        self._lease = lease

    async def read(self, *, commands_after: int = 0) -> StoredTurn:
        """The turn's row, with the commands whose numbers are above `commands_after`."""
        read = partial(self._store.turns.read, self._lease.key, commands_after)
        row = await self._store.read(f"read the turn of {self.id!r}", read)
        if row is None:
            raise StoreError(f"The lease of conversation {self.id!r} was lost.")
        return row

    async def load(self) -> Conversation:
        """The conversation, whose new entries are stored under this lease."""
        return await self._store.load(self._lease)

    def before_append(self, write: BeforeAppend) -> None:
        """From now on, each append first waits for `write`, which says if it has stored it too."""
        self._lease.before_append = write

    async def restore(self) -> None:
        """Store again the entries that a failover has lost, if it has lost any."""
        await self._store.restore(self._lease)

    async def set_timer(self, seconds: float | None) -> None:
        """Have a turn that has stopped join the line in `seconds`, or never."""
        action = f"set the timer of {self.id!r}"
        timer = Timer(self._lease.key, seconds)
        await self._store.write(action, self._store.turns.set_timers, timer)

    async def change(self, change: TurnChange) -> bool:
        """Store the turn's new row, unless the lease is lost or a command forbids a stop."""
        action = f"change the turn of {self.id!r}"
        outcome = await self._store.write(action, self._store.turns.change, change)
        if outcome is WriteOutcome.REFUSED:
            return False
        if change.release:
            self._lease.state = LeaseState.ENDED
        return True
