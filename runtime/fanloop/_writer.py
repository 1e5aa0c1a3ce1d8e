"""Gets a journal's entries to its store: one user at a time, and in order."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

import anyio
import msgspec

from ._errors import ConversationBusy, StoreError
from ._journal.entries import Entry
from ._journal.journal import Journal

Append = Callable[[int, list[bytes]], Awaitable[None]]


class Writer:
    """Owns the claim on a conversation, and how much of its journal is stored.

    Only the holder of the claim adds entries, though it may do so from many tasks. The writer of
    a sub-agent's conversation stores nothing itself, since its entries are in its parent's journal.

    Attributes:
        reply_number: Counts the replies that runs have asked for since the conversation was loaded.
    """

    def __init__(self, journal: Journal, append: Append | None = None) -> None:
        self.journal = journal
        self.reply_number = 0
        self._append = append
        self._stored = len(journal.entries)
        self._is_claimed = False
        self._one_at_a_time: anyio.Lock | None = None
        self._parent: Writer | None = None

    def nest(self, journal: Journal, parent: "Writer") -> None:
        """Make this the writer of a sub-agent's journal, in place of its own empty one."""
        self.journal = journal
        self._parent = parent

    @property
    def is_stored(self) -> bool:
        return self._parent.is_stored if self._parent else self._append is not None

    def expect_reply(self) -> None:
        self.reply_number += 1

    def claim(self) -> None:
        if self._is_claimed:
            raise ConversationBusy(
                "The conversation is in use. Await its run or decision first, or use run.send()."
            )
        self._is_claimed = True
        if self._append:
            self._one_at_a_time = anyio.Lock(fast_acquire=True)  # of this event loop

    def release(self) -> None:
        self._is_claimed = False

    @contextmanager
    def claimed(self) -> Iterator[Journal]:
        self.claim()
        try:
            yield self.journal
        finally:
            self.release()

    async def commit(self, entries: Sequence[Entry]) -> None:
        """Store entries and only then add them, so that what the store refuses is not acted on."""
        await self._store(entries)
        for entry in entries:
            self.journal.add(entry)
        await self.flush()

    async def flush(self) -> None:
        """Return once all that is in the journal now is durable. A write is never cancelled."""
        if self._parent:
            await self._parent.flush()
        elif self._append and self._stored < len(self.journal.entries):
            await self._store(())

    async def _store(self, upcoming: Sequence[Entry]) -> None:
        if not (self._append and self._one_at_a_time):
            return
        with anyio.CancelScope(shield=True):
            async with self._one_at_a_time:
                entries = [*self.journal.entries[self._stored :], *upcoming]
                if not entries:
                    return  # the write that we waited for took them along
                try:
                    await self._append(self._stored, list(map(msgspec.json.encode, entries)))
                except StoreError:
                    raise
                except Exception as error:
                    raise StoreError(f"The conversation could not be saved: {error!r}") from error
                self._stored += len(entries)
