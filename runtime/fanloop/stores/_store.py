"""What users can do with a store, whatever its database."""

import builtins
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, Self

from .. import Conversation, StoreError
from .._event_loop import EventLoop
from .._settings import require_at_least
from ._catalog import STATUSES, Catalog, Listed, Search, TurnStatus
from ._database import Database
from ._digest import digest_of
from ._open_store import Lease, OpenStore
from ._summary import QueueSummary, Summary, summary_of
from ._turn_store import TurnStore, keep_timer

_NO_LIMIT = 2**53  # more than any store holds, and within the integers of every database


class Store:
    """What `SQLiteStore` and `PostgresStore` share.

    Enter it once, with `async with`, and use it from any task of that event loop. Every failure of
    the database is a `StoreError`. A read can be cancelled at once. A write that has begun is not
    cancelled. Both are repeated through an outage, and take at most `timeout` seconds.

    A journal's size is limited only by memory. One write can hold at most 900 MB, and a larger one
    raises `StoreError` and stores nothing. For a write of hundreds of megabytes, give a longer
    `timeout`.
    """

    def __init__(
        self, name: str, new_database: Callable[[], Database], *, lease: float, timeout: float
    ) -> None:
        require_at_least(0.01, lease=lease, timeout=timeout)
        if not math.isfinite(lease):
            raise ValueError(
                "lease must be finite, or a crash would lock its conversations for ever."
            )
        self._name = name
        self._new_database = new_database
        self._lease = lease
        self._timeout = timeout
        self._opened: tuple[OpenStore, TurnStore] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"

    async def __aenter__(self) -> Self:
        loop = (await EventLoop.current()).without_context()
        if self._opened:
            raise RuntimeError(f"{self!r} is already open. Enter it once, and share it.")
        database = self._new_database()
        store = OpenStore(self._name, database, loop, lease=self._lease, timeout=self._timeout)
        self._opened = store, TurnStore(store)
        try:
            await store.connect()
        except BaseException:
            self._opened = None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._opened:
            store, turns = self._opened
            self._opened = None
            try:
                await turns.close()
            finally:
                await store.close()

    @property
    def turns(self) -> TurnStore:
        """What `Runs` works on. It is not for programs to use, and changes freely."""
        return self._require_open()[1]

    @property
    def _open_store(self) -> OpenStore:
        return self._require_open()[0]

    def _require_open(self) -> tuple[OpenStore, TurnStore]:
        if self._opened is None:
            raise StoreError(
                f"{self!r} is not open. "
                f"Use it inside `async with {type(self).__name__}(...) as store`."
            )
        return self._opened

    @asynccontextmanager
    async def open(self, id: str) -> AsyncIterator[Conversation]:
        """Hold a conversation, new if the id is unknown, and store all that happens to it.

        Raises `ConversationBusy` if a living holder has it. If its holder has died, waits for the
        lease to expire. A cancellation leaves no lease behind.

        A holder in another store is known to live once it renews, which takes about a tenth of
        `lease`. Leases are renewed also while the event loop is blocked, and living holders keep
        them if the database stalls or its clock jumps.

        The agent that resumes a conversation may have another system prompt and other tools.
        """
        lease = Lease(id)
        store = self._open_store
        with store.reserve(lease):
            # Read before the claim, which is a write, so that a damaged file is left as it is.
            conversation = await store.load(lease)
            async with store.claim(lease) as head:
                if head != lease.head:
                    conversation = await store.load(lease)
                keep_timer(store, lease, conversation)
                yield conversation

    async def read(self, id: str) -> Conversation:
        """A conversation as it is now, even while it is held. It cannot be run.

        Raises `KeyError` if there is none. Cancellation returns at once.
        """
        lease = Lease(id)
        conversation = await self._open_store.load(lease)
        if not lease.head.length:
            raise KeyError(id)
        return conversation

    async def add(self, id: str, conversation: Conversation) -> None:
        """Store a copy of `conversation` under a new id, which is also how to fork one.

        Raises `ValueError` if the id is taken. After a cancellation, all or none of it is stored.
        """
        if not isinstance(conversation, Conversation):
            raise TypeError(
                "add() takes a Conversation. For a list, use Conversation.from_messages(messages)."
            )
        entries = conversation.entries
        digest = digest_of(conversation.turn.journal)
        lease = Lease(id)
        store = self._open_store
        with store.reserve(lease):
            async with store.claim(lease) as head:
                if head.length:
                    raise ValueError(
                        f"Conversation {id!r} already exists. "
                        "Delete it first, or choose another id."
                    )
                if entries:
                    await store.append(lease, 0, entries, digest)

    async def list(
        self,
        prefix: str = "",
        *,
        status: TurnStatus | Iterable[TurnStatus] | None = None,
        before: datetime | None = None,
        after: datetime | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> builtins.list[Summary]:
        """The conversations whose id starts with `prefix`, the last to change first.

        No journal is read. Cancellation returns at once.

        Args:
            status: Only those with this status, or one of these.
            before: Only those that last changed before this time. Times need a time zone.
            after: Only those that last changed at this time or later.
        """
        require_at_least(0, limit=limit, offset=offset)
        search = Search(
            *_range_of(prefix),
            statuses=_statuses(status),
            limit=_NO_LIMIT if limit is None else int(min(limit, _NO_LIMIT)),
            offset=int(min(offset or 0, _NO_LIMIT)),
            after=None if after is None else _timestamp(after, "after"),
            before=None if before is None else _timestamp(before, "before"),
        )
        return await self._select(lambda catalog: catalog.select(search))

    async def summary(self, id: str) -> Summary:
        """What `list` says of one conversation. Raises `KeyError` if there is none."""
        key = Lease(id).key
        search = Search(key, key + b"\0", STATUSES, limit=1)
        found = await self._select(lambda catalog: catalog.select(search))
        if not found:
            raise KeyError(id)
        return found[0]

    async def queues(self) -> builtins.list[QueueSummary]:
        """Each queue that has a turn which is queued, running or sleeping, by name."""
        queues: dict[str, dict[str, Any]] = defaultdict(dict)
        rows = await self._open_store.query("measure its queues", Catalog.queues)
        for name, status, count, longest_wait, rate_limited in rows:
            queues[name][status] = count
            if status == "queued":
                queues[name]["oldest_wait"] = max(longest_wait, 0)
            elif status == "running":
                queues[name]["rate_limited"] = min(rate_limited, count)  # it can be a second old
        return [QueueSummary(name, **figures) for name, figures in queues.items()]

    async def delete(self, id: str) -> bool:
        """Remove a conversation, and say whether there was one.

        Raises `ConversationBusy` as `open` does. After a cancellation, call it again to be sure.
        """
        lease = Lease(id)
        store = self._open_store
        with store.reserve(lease):
            async with store.claim(lease) as head:
                await store.delete(lease, head)
        return head.length > 0

    async def expire(self, before: datetime, prefix: str = "") -> int:
        """Delete the conversations under `prefix` that ended before a time, and say how many.

        One is kept while it is open, a call or a prompt of it waits, or its last turn has not
        ended. Those that a cancellation leaves are whole.
        """
        return await self._open_store.expire(*_range_of(prefix), _timestamp(before, "before"))

    async def expirable(self, before: datetime, prefix: str = "") -> builtins.list[Summary]:
        """The conversations that `expire` would delete now, as `list` gives them."""
        low, high = _range_of(prefix)
        time = _timestamp(before, "before")
        return await self._select(lambda catalog: catalog.select_expirable(low, high, time))

    async def _select(
        self, select: Callable[[Catalog], builtins.list[Listed]]
    ) -> builtins.list[Summary]:
        return list(map(summary_of, await self._open_store.query("list its conversations", select)))


def _range_of(prefix: str) -> tuple[bytes, bytes]:
    """The first stored id that could start with `prefix`, and one that is past the last."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix takes a str, not {type(prefix).__name__}.")
    low = prefix.encode(errors="surrogatepass")
    return low, low + b"\xff"  # no byte of UTF-8 is 0xff


def _statuses(status: str | Iterable[str] | None) -> Collection[str]:
    if status is None:
        return STATUSES
    given = [status] if isinstance(status, str) or not isinstance(status, Iterable) else [*status]
    for each in given:
        if each not in STATUSES:
            raise ValueError(f"status takes one or more of {', '.join(STATUSES)}, not {each!r}.")
    return [known for known in STATUSES if known in given]


def _timestamp(time: datetime, name: str) -> float:
    example = "datetime.now(UTC) - timedelta(days=30)"
    if not isinstance(time, datetime):
        raise TypeError(f"{name} takes a datetime, such as {example}, not {type(time).__name__}.")
    if time.utcoffset() is None:
        raise ValueError(f"{name} needs a time zone, as in {example}.")
    return time.timestamp()
