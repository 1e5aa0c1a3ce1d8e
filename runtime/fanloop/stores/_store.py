"""What users can do with a store, whatever its database."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from .. import Conversation, StoreError
from .._event_loop import EventLoop
from .._settings import require_at_least
from ._database import Database
from ._open_store import Lease, OpenStore
from ._turn_store import TurnStore

_NO_LIMIT = 2**53  # more than any store holds, and within the integers of every database


@dataclass(frozen=True, slots=True)
class Summary:
    """A stored conversation: when it last changed, and how many entries its journal has."""

    id: str
    updated: datetime
    entries: int


class Store:
    """What `SQLiteStore` and `PostgresStore` share.

    Enter it once, with `async with`, and use it from any task of that event loop. Every failure of
    the database is a `StoreError`. A read can be cancelled at once. A write that has begun is not
    cancelled. Both are repeated through an outage, and take at most `timeout` seconds.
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
        """
        lease = Lease(id)
        store = self._open_store
        with store.reserve(lease):
            # Read before the claim, which is a write, so that a damaged file is left as it is.
            conversation = await store.load(lease)
            async with store.claim(lease) as head:
                if head != lease.head:
                    conversation = await store.load(lease)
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
        """Store a copy of `conversation` under a new id.

        Raises `ValueError` if the id is taken. After a cancellation, all or none of it is stored.
        """
        if not isinstance(conversation, Conversation):
            raise TypeError(
                "add() takes a Conversation. For a list, use Conversation.from_messages(messages)."
            )
        entries = conversation.entries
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
                    await store.append(lease, 0, entries)

    async def list(
        self, prefix: str = "", *, limit: int | None = None, offset: int = 0
    ) -> list[Summary]:
        """The conversations whose id starts with `prefix`, the last to change first.

        Cancellation returns at once.
        """
        require_at_least(0, limit=limit, offset=offset)
        if not isinstance(prefix, str):
            raise TypeError(f"prefix takes a str, not {type(prefix).__name__}.")
        rows = await self._open_store.select(
            prefix,
            limit=_NO_LIMIT if limit is None else int(min(limit, _NO_LIMIT)),
            offset=int(min(offset or 0, _NO_LIMIT)),
        )
        return [
            Summary(
                id=row.id.decode(errors="surrogatepass"),
                updated=datetime.fromtimestamp(row.updated, UTC),
                entries=row.length,
            )
            for row in rows
        ]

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
