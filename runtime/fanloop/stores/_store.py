"""What both stores do, over the few operations of a `Database`.

Safety rests on the append alone: it succeeds only for the lease's holder, and only at the journal's end. Clocks decide
just how soon a lease can be taken from a holder that has fallen silent.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal, Self
from zlib import crc32

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from .._conversation.conversation import Conversation
from .._errors import ConversationBusy, StoreError
from .._settings import require_at_least
from ._database import Append, Database, Head
from ._worker import Worker

_MAX_ID_BYTES = 2000  # PostgreSQL cannot index much more
_RENEWALS = 10  # in the time of one lease


@dataclass(frozen=True, slots=True)
class Summary:
    """A stored conversation: when it last changed, and how many entries its journal has."""

    id: str
    updated: datetime
    entries: int


class Store:
    """What `SQLiteStore` and `PostgresStore` share. Enter it once, with `async with`, and use it from any task.

    Every failure of the database is a `StoreError`. A write that has begun is not cancelled, but takes at most
    `timeout` seconds.
    """

    def __init__(
        self, name: str, database: Callable[[], Database], lease: float, timeout: float
    ) -> None:
        require_at_least(0.01, lease=lease, timeout=timeout)
        if not math.isfinite(lease):
            raise ValueError(
                "lease must be finite, or a crash would lock its conversations for ever."
            )
        self._name, self._new_database, self._lease, self._timeout = name, database, lease, timeout
        self._running: Worker | None = None
        self._held: set[bytes] = set()
        self._unreleased: deque[bytes] = deque()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"

    async def __aenter__(self) -> Self:
        if self._running:
            raise RuntimeError(f"{self!r} is already open. Enter it once, and share it.")
        database = self._database = self._new_database()
        self._running = worker = Worker(
            self._timeout,
            self._lease / _RENEWALS,
            partial(self._keep_leases, database),
            database.close,
        )
        try:
            with self._failing("be opened"):
                await worker.read(database.connect)
        except BaseException:
            self._running = None
            await worker.stop(wait=False)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        worker, self._running = self._running, None
        if worker:
            await worker.stop(wait=True)

    @asynccontextmanager
    async def open(self, id: str) -> AsyncIterator[Conversation]:
        """Hold a conversation, new if the id is unknown. Whatever happens to it inside the block is stored.

        Raises `ConversationBusy` if a living holder has it. If its holder has died, waits for the lease to expire.
        """
        with self._reserve(id) as key:
            lease = _Lease(self, id, key)
            # Read before the claim, which is a write, so that a damaged file is left as it is.
            conversation = await self._load(lease)
            async with self._claim(lease) as head:
                yield conversation if head == lease.head else await self._load(lease)

    async def read(self, id: str) -> Conversation:
        """A conversation as it is now, even while it is held. It cannot be run. Raises `KeyError` if there is none."""
        lease = _Lease(self, id, _key(id))
        conversation = await self._load(lease)
        if not lease.head.length:
            raise KeyError(id)
        return conversation

    async def add(self, id: str, conversation: Conversation) -> None:
        """Store a copy of `conversation` under a new id. Raises `ValueError` if the id is taken."""
        if not isinstance(conversation, Conversation):
            raise TypeError(
                "add() takes a Conversation. For a list, use Conversation.from_messages(messages)."
            )
        entries = conversation.entries
        with self._reserve(id) as key:
            async with self._claim(lease := _Lease(self, id, key)) as head:
                if head.length:
                    raise ValueError(
                        f"Conversation {id!r} already exists. Delete it first, or choose another id."
                    )
                if entries:
                    await lease.append(0, entries)

    async def list(
        self, prefix: str = "", *, limit: int | None = None, offset: int = 0
    ) -> list[Summary]:
        """The conversations whose id starts with `prefix`, the last to change first."""
        require_at_least(0, limit=limit, offset=offset)
        low, worker = prefix.encode(errors="surrogatepass"), self._worker
        most = 2**62 if limit is None else limit
        with self._failing("list its conversations"):
            # No byte of UTF-8 is 0xff.
            rows = await worker.read(
                partial(self._database.select, low, low + b"\xff", most, offset)
            )
            return [
                Summary(
                    key.decode(errors="surrogatepass"), datetime.fromtimestamp(updated, UTC), length
                )
                for key, updated, length in rows
            ]

    async def delete(self, id: str) -> bool:
        """Remove a conversation, and say whether there was one. Raises `ConversationBusy` as `open` does."""
        with self._reserve(id) as key:
            async with self._claim(_Lease(self, id, key)) as head:
                with self._failing(f"delete conversation {id!r}"):
                    if not await self._worker.write(self._database.delete, key):
                        raise RuntimeError("its lease was lost")
        return head.length > 0

    @property
    def _worker(self) -> Worker:
        if self._running is None:
            raise StoreError(
                f"{self!r} is not open. Use it inside `async with {type(self).__name__}(...) as store`."
            )
        if not self._running.on_this_loop():
            raise StoreError(
                f"{self!r} was opened on another event loop. Open one store for each loop."
            )
        return self._running

    @contextmanager
    def _failing(self, to: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            raise StoreError(f"The store {self._name} could not {to}: {error}") from error

    @contextmanager
    def _reserve(self, id: str) -> Iterator[bytes]:
        """The database knows a store as one holder, so its own tasks are kept apart here."""
        if (key := _key(id)) in self._held:
            raise ConversationBusy(f"Conversation {id!r} is already open in this process.")
        self._held.add(key)
        try:
            yield key
        finally:
            self._held.remove(key)

    @asynccontextmanager
    async def _claim(self, lease: "_Lease") -> AsyncIterator[Head]:
        worker, database, first_seen = self._worker, self._database, None
        give_up = anyio.current_time() + self._lease + self._timeout
        await checkpoint_if_cancelled()
        try:
            while True:
                with self._failing(f"open conversation {lease.id!r}"):
                    answer = await self._worker.write(database.claim, lease.key)
                if isinstance(answer, Head):
                    break
                # A holder that renews is alive. One that does not will expire, and is worth the wait.
                if first_seen not in (None, answer) or anyio.current_time() > give_up:
                    raise ConversationBusy(
                        f"Conversation {lease.id!r} is open in another process or store."
                    )
                first_seen = answer
                await anyio.sleep(self._lease / _RENEWALS / 2)
            lease.state = "held"
            yield answer
        finally:
            lease.state = "ended"
            if self._running is worker:
                try:
                    await worker.write(database.release, lease.key)
                except BaseException as error:
                    self._unreleased.append(lease.key)
                    if not isinstance(error, Exception):
                        raise

    async def _load(self, lease: "_Lease") -> Conversation:
        def load() -> tuple[Head, Conversation]:
            head, lines = self._database.read(lease.key)
            entries = lines.split(b"\n")[:-1]
            if head != (len(entries), crc32(lines)):
                raise ValueError(
                    "it is damaged, for its entries do not match their count and checksum"
                )
            return head, Conversation.from_entries(entries, append=lease.append)

        with self._failing(f"read conversation {lease.id!r}"):
            lease.head, conversation = await self._worker.read(load)
        return conversation

    def _keep_leases(self, database: Database) -> None:
        """On the worker's thread. Renewal covers all leases, so one whose release failed must be released again."""
        if failed := self._unreleased.copy():
            database.release(list(set(failed) - self._held))
            for _ in failed:
                self._unreleased.popleft()
        if self._held:
            database.renew()


class _Lease:
    """One conversation's right to append."""

    def __init__(self, store: Store, id: str, key: bytes) -> None:
        self.store, self.id, self.key = store, id, key
        self.head = Head()
        self.state: Literal["none", "held", "ended"] = "none"

    async def append(self, position: int, entries: list[bytes]) -> None:
        store = self.store
        if self.state != "held":
            why = (
                "it came from store.read()"
                if self.state == "none"
                else "its `async with` block has ended"
            )
            raise StoreError(
                f"Conversation {self.id!r} cannot be changed, since {why}. Use store.open() for that."
            )
        lines = b"\n".join([*entries, b""])
        after = Head(position + len(entries), crc32(lines, self.head.checksum))
        with store._failing(f"save conversation {self.id!r}"):
            if not await store._worker.write(
                store._database.append, Append(self.key, self.head, after, lines)
            ):
                raise RuntimeError(
                    "its lease was lost, or it has changed since it was read. Open it again."
                )
        self.head = after


def _key(id: str) -> bytes:
    """Ids are stored as bytes, so that no database's encoding or collation has a say."""
    if not isinstance(id, str):
        raise TypeError(f"A conversation's id is a str, not {type(id).__name__}.")
    key = id.encode(errors="surrogatepass")
    if not 0 < len(key) <= _MAX_ID_BYTES:
        raise ValueError(
            f"A conversation's id must have 1 to {_MAX_ID_BYTES} bytes of UTF-8, not {len(key)}."
        )
    return key
