"""An open store as the database knows it: one holder of leases.

Safety rests on the append alone: it succeeds only for the lease's holder, and only at the journal's
end. Clocks decide just how soon a lease can be taken from a holder that has fallen silent.
"""

import math
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from enum import Enum
from functools import partial
from time import monotonic
from typing import TypeAlias, TypeVar
from zlib import crc32

import anyio
import msgspec
from anyio.lowlevel import checkpoint_if_cancelled, current_token

from .. import Conversation, ConversationBusy, StoreError
from .._event_loop import EventLoop
from .._turn.turn import Turn
from ._catalog import Catalog
from ._database import (
    MAX_APPEND_BYTES,
    Database,
    Deletion,
    Expiry,
    Head,
    JournalAppend,
    LateDigest,
    WriteOutcome,
)
from ._digest import DAMAGED, Digest, digest_of
from ._expiry import RENEWALS
from ._loading import JournalLoader
from ._threads import ReadThread, Ticker, WriteThread

T = TypeVar("T")
Item = TypeVar("Item")
BeforeAppend: TypeAlias = Callable[[JournalAppend], Awaitable[bool]]

_MAX_ID_BYTES = 2000  # PostgreSQL cannot index much more
_EXPIRY_ENTRIES = 500  # so many are erased in a few milliseconds
_INTEREST_SECONDS = 1  # longer than the pause between a worker's looks, or a caller's claims


class LeaseState(Enum):
    """Only a held lease may append. The others' values say why not."""

    UNCLAIMED = "it came from store.read()"
    HELD = ""
    ENDED = "its `async with` block has ended"


class Lease:
    """One conversation's right to append, and where its journal ended when we last saw it.

    Attributes:
        digest: Describes the journal as far as `head`.
        before_append: Stores what must be durable no later than the next entries. It is given
            their append, and says whether it has stored that too.
        turn: Has the journal in memory. The reference is weak, since the turn refers to the lease.
    """

    def __init__(self, id: str) -> None:
        if not isinstance(id, str):
            raise TypeError(f"A conversation's id is a str, not {type(id).__name__}.")
        self.id = id
        # Ids are stored as bytes, so that no database's encoding or collation has a say.
        self.key = id.encode(errors="surrogatepass")
        if not 0 < len(self.key) <= _MAX_ID_BYTES:
            raise ValueError(
                f"A conversation's id must have 1 to {_MAX_ID_BYTES} bytes of UTF-8, "
                f"not {len(self.key)}."
            )
        self.head = Head()
        self.digest = Digest()
        self.state = LeaseState.UNCLAIMED
        self.turn: Callable[[], Turn | None] = lambda: None
        self.before_append: BeforeAppend | None = None


class OpenStore:
    """Owns a store's database, threads and leases, from when the store is entered until it is left.

    Renewals, writes and reads have a thread each, so none of them waits for another. Every failure
    of the database is raised as a `StoreError`.
    """

    def __init__(
        self, name: str, database: Database, loop: EventLoop, *, lease: float, timeout: float
    ) -> None:
        self._name = name
        self.database = database
        self.turns = database.turns
        self.lease_seconds = lease
        self.timeout = timeout
        self.loop = loop
        self.is_closed = False
        self._reserved: set[bytes] = set()
        # One renewal extends all our leases, so a lease whose release failed would never expire.
        self._unreleased: set[bytes] = set()
        self._releasing_again = False
        self._reconnections_seen = 0
        self._has_claimed = False
        self._last_refusal = -math.inf  # when a claim last met another holder's lease
        self._last_look = -math.inf  # when the tables of turns were last read
        self._reader = ReadThread(loop, timeout)
        self._loader = JournalLoader(database, self._reader)
        self._writer = WriteThread(loop, timeout, close=self._disconnect)
        self._ticker = Ticker(lease / RENEWALS, self._keep_leases)

    @property
    def reconnections(self) -> int:
        return self.database.reconnections

    async def connect(self) -> None:
        """Reach the database. After a failure or a cancellation, the store is closed.

        There is one try, since a wrong address looks like an outage.
        """
        try:
            with self._failing_to("be opened"):
                await self._reader.call_once(self.database.connect, self.timeout)
                await self._complete_migration()
        except BaseException:
            self.is_closed = True
            self._writer.stop()
            raise

    async def close(self) -> None:
        """Give up all leases and end the threads. Cancellation waits for that."""
        self.is_closed = True
        self._writer.stop()
        await self._writer.wait_stopped()

    @contextmanager
    def reserve(self, lease: Lease) -> Iterator[None]:
        """Keep this store's other tasks out, since the database cannot tell them apart."""
        if lease.key in self._reserved:
            raise ConversationBusy(f"Conversation {lease.id!r} is already open in this process.")
        self._reserved.add(lease.key)
        try:
            yield
        finally:
            self._reserved.remove(lease.key)

    @asynccontextmanager
    async def claim(self, lease: Lease, *, wait: bool = True) -> AsyncIterator[Head]:
        """Hold a reserved lease for the block, and give the journal's head.

        With `wait`, another holder is watched until it shows to be alive or dead. A block that
        gives the lease up in a write of its own must set the lease's state to `ENDED`.
        """
        self._check_usable()
        await checkpoint_if_cancelled()
        try:
            head = await self._acquire(lease, wait)
            lease.state = LeaseState.HELD
            async with self._restoring(lease):
                yield head
        finally:
            is_released = lease.state is LeaseState.ENDED
            lease.state = LeaseState.ENDED
            if not (is_released or self.is_closed):
                await self._release(lease)

    async def load(self, lease: Lease) -> Conversation:
        """Read and replay a journal. The conversation's new entries go through `lease`."""
        with self._failing_to(f"read conversation {lease.id!r}"):
            lease.head, turn = await self._loader.load(lease.key, partial(self._extend, lease))
        lease.digest = digest_of(turn.journal)
        lease.turn = weakref.ref(turn)
        turn.stored_as = lease.id
        conversation = Conversation()
        conversation.turn = turn
        return conversation

    async def append(
        self, lease: Lease, position: int, entries: list[bytes], digest: Digest
    ) -> None:
        """Make `entries` durable, all or none, if the journal still ends where `lease` saw it.

        A turn calls this in a task that nothing cancels, so `lease.head` follows each write.
        """
        if lease.state is not LeaseState.HELD:
            raise StoreError(
                f"Conversation {lease.id!r} cannot be changed, since {lease.state.value}. "
                "Use store.open() for that."
            )
        size = sum(map(len, entries)) + len(entries)
        if size > MAX_APPEND_BYTES:
            raise StoreError(
                f"Conversation {lease.id!r} cannot be saved: one write takes at most "
                f"{MAX_APPEND_BYTES:,} bytes, and this one has {size:,}."
            )
        lines = b"\n".join([*entries, b""])
        after = Head(position + len(entries), crc32(lines, lease.head.checksum))
        append = JournalAppend(lease.key, lease.head, after, lines, digest)
        if not (lease.before_append and await lease.before_append(append)):
            await self._store(lease, append)
        lease.head = after
        lease.digest = digest

    async def _store(self, lease: Lease, append: JournalAppend) -> None:
        with self._failing_to(f"save conversation {lease.id!r}"):
            while await self._writer.call(self.database.append, append) is WriteOutcome.REFUSED:
                if not await self._restore(lease):
                    raise RuntimeError(
                        "its lease was lost, or it has changed since it was read. Open it again."
                    )

    async def restore(self, lease: Lease) -> None:
        """Store again what a failover has lost of a held journal, without waiting for a write."""
        with self._failing_to(f"restore conversation {lease.id!r}"):
            if lease.state is LeaseState.HELD:
                await self._restore(lease)

    async def delete(self, lease: Lease, head: Head) -> None:
        """Remove a claimed conversation whose journal ends at `head`."""
        with self._failing_to(f"delete conversation {lease.id!r}"):
            deletion = Deletion(lease.key, head)
            if await self._writer.call(self.database.delete, deletion) is WriteOutcome.REFUSED:
                raise RuntimeError("its lease was lost")
        with self._failing_to(
            f"erase the last copy of deleted conversation {lease.id!r}. "
            "Delete it again once other programs have ended their transactions"
        ):
            await self._writer.call(self.database.purge, lease.key)

    async def query(self, action: str, function: Callable[[Catalog], T]) -> T:
        """Call `function` on the reader's thread, with the queries over many conversations."""
        with self._failing_to(action):
            return await self._reader.call(partial(function, self.database.catalog))

    async def expire(self, low: bytes, high: bytes, before: float) -> int:
        """Remove the conversations in a range of ids that may expire, and say how many."""
        catalog = self.database.catalog
        removed = 0
        with self._failing_to("expire conversations"):
            while found := await self._reader.call(partial(catalog.expirable, low, high, before)):
                for keys in _small_batches(found):
                    began = monotonic()
                    removed += await self._writer.call(self.database.expire, Expiry(keys, before))
                    # Other processes poll for SQLite's lock, so it must be free half of the time.
                    await anyio.sleep(monotonic() - began)
                last_id, _, _ = found[-1]
                low = last_id + b"\0"
        with self._failing_to(
            "erase the last copy of expired conversations. "
            "Expire them again once other programs have ended their transactions"
        ):
            await self._writer.call(self.database.purge, low)
        return removed

    async def read(self, action: str, function: Callable[[], T]) -> T:
        """Call `function` on the reader's thread. `action` says what for, should it fail."""
        self._last_look = monotonic()
        with self._failing_to(action):
            return await self._reader.call(function)

    async def write(
        self, action: str, function: Callable[[list[Item]], Sequence[T]], item: Item
    ) -> T:
        """Have `item` written among others. Cancellation waits for the outcome."""
        with self._failing_to(action):
            return await self._writer.call(function, item)

    async def _extend(self, lease: Lease, position: int, entries: list[bytes]) -> None:
        """A turn's `append`. The journal ends with `entries` until this first waits."""
        turn = lease.turn()
        assert turn
        await self.append(lease, position, entries, lease.digest.advanced(turn.journal, position))

    async def _complete_migration(self) -> None:
        """Replay the journals that have no digest. If that is cut short, the next store goes on."""
        while ids := await self._reader.call(self.database.catalog.undigested):
            digests = [LateDigest(id, await self._replay_digest(id)) for id in ids]
            await self._writer.call(self.database.digest, digests)

    async def _replay_digest(self, id: bytes) -> Digest:
        try:
            _, turn = await self._loader.load(id, None)
        except ValueError:
            return Digest(DAMAGED, usd=None)
        return digest_of(turn.journal)

    def write_soon(self, function: Callable[[list[Item]], Sequence[object]], item: Item) -> None:
        """Have `item` written once, without waiting for that or hearing of a failure."""
        self._writer.post(function, item)

    async def _acquire(self, lease: Lease, wait: bool) -> Head:
        give_up = anyio.current_time() + self.lease_seconds + self.timeout
        expires = math.inf
        self._has_claimed = True
        while True:
            with self._failing_to(f"open conversation {lease.id!r}"):
                answer = await self._writer.call(self.database.claim, lease.key)
            if isinstance(answer, Head):
                return answer
            self._last_refusal = monotonic()
            # A holder that renews is alive. A dead one's lease will expire, and is worth the wait.
            has_renewed = answer is not None and answer.expires > expires
            if has_renewed or not wait or anyio.current_time() > give_up:
                state = "open in another process or store" if answer else "locked in the database"
                raise ConversationBusy(f"Conversation {lease.id!r} is {state}.")
            expires = answer.expires if answer else expires
            await anyio.sleep(self.lease_seconds / RENEWALS / 2)

    @asynccontextmanager
    async def _restoring(self, lease: Lease) -> AsyncIterator[None]:
        """After a block in which a failover may have happened, restore what that has lost."""
        reconnections = self.database.reconnections
        has_failed = False
        try:
            yield
        except Exception:
            has_failed = True
            raise
        finally:
            is_in_doubt = has_failed or self.database.reconnections != reconnections
            if is_in_doubt and lease.state is LeaseState.HELD and not self.is_closed:
                with suppress(Exception):  # the block's own outcome is what its caller must see
                    await self._restore(lease)

    async def _restore(self, lease: Lease) -> bool:
        """Store again the entries that a failover has lost, and say whether there were any.

        Without them, the next holder would repeat the calls that they record.
        """
        turn = lease.turn()
        if turn is None:
            return False
        stored = await self._reader.call(partial(self.database.head, lease.key))
        lost = turn.journal.entries[stored.length : lease.head.length]
        lines = b"".join(msgspec.json.encode(entry) + b"\n" for entry in lost)
        if not lost or crc32(lines, stored.checksum) != lease.head.checksum:
            return False  # the stored journal is not a shorter form of ours
        # The claim may be lost too. An empty journal is not claimed, as it may have been deleted.
        if stored.length:
            await self._writer.call(self.database.claim, lease.key)
        append = JournalAppend(lease.key, stored, lease.head, lines, lease.digest)
        return await self._writer.call(self.database.append, append) is WriteOutcome.DONE

    async def _release(self, lease: Lease) -> None:
        released = False
        try:
            released = await self._writer.call(self.database.release, lease.key)
        except Exception:
            pass  # what was appended is safe, and the release is tried again
        finally:
            if not released:
                self._unreleased.add(lease.key)

    def _keep_leases(self) -> None:
        """On the ticker's thread."""
        has_reconnected = self.database.reconnections != self._reconnections_seen
        if (
            self._has_claimed
            and (self._unreleased or has_reconnected)
            and not self._releasing_again
        ):
            self._releasing_again = True
            self._writer.post(self._release_again, None)
        if self._should_renew():
            self.database.renew()

    def _should_renew(self) -> bool:
        """Renewals keep our own leases, and also show whether another's has truly expired."""
        recently = monotonic() - max(self.lease_seconds, _INTEREST_SECONDS)
        if (self._has_claimed and self._reserved) or self._last_refusal > recently:
            return True
        return self._last_look > recently and self.database.has_irregular_lease()

    def _release_again(self, requests: list[None]) -> list[None]:
        """On the writer's thread, so that it cannot overtake a new claim of the same lease."""
        self._releasing_again = False
        reconnections = self.database.reconnections
        if reconnections != self._reconnections_seen:  # a failover may have lost some releases
            self._unreleased.update(self.database.held())
            self._reconnections_seen = reconnections
        keys = list(self._unreleased - self._reserved)
        if keys:
            for key, released in zip(keys, self.database.release(keys), strict=True):
                if released:
                    self._unreleased.discard(key)
        return requests

    def _disconnect(self) -> None:
        """On the writer's thread."""
        self._reader.join()
        self._ticker.join()
        self.database.close()

    def _check_usable(self) -> None:
        if self.is_closed:
            raise StoreError(f"The store {self._name} is not open any more.")
        if current_token().native_token is not self.loop.native:
            raise StoreError(
                f"The store {self._name} was opened on another event loop. "
                "Open one store for each loop. A SyncStore is on the loop that sync calls share, "
                "and a sub-agent is on its parent's."
            )

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        """Raise each failure of the block as a `StoreError` that names `action`."""
        self._check_usable()
        try:
            yield
        except Exception as error:
            raise StoreError(f"The store {self._name} could not {action}: {error}") from error


def _small_batches(found: list[tuple[bytes, int, int]]) -> Iterator[list[int]]:
    """The keys of conversations, in groups whose removal keeps no other writer waiting."""
    keys = []
    entries = 0
    for _, key, length in found:
        keys.append(key)
        entries += length
        if entries >= _EXPIRY_ENTRIES:
            yield keys
            keys = []
            entries = 0
    if keys:
        yield keys


def is_damage(error: StoreError) -> bool:
    """Whether what is stored is at fault, so that another try cannot help."""
    return isinstance(error.__cause__, ValueError)
