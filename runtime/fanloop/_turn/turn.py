"""The one object that adds to a journal, and gets its entries to the store.

A write is made by a task that the turn owns, and callers only wait for that task. So no
cancellation can come between a write and our knowing of it, whatever kind it is.
"""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, Self, TypeAlias

import msgspec

from .._async import spawn_detached
from .._errors import ConversationBusy, StoreError
from .._event_loop import EventLoop, Flag, wait_through_cancellation
from .._journal.entries import Entry, Rewind
from .._journal.journal import Journal
from .._journal.shapes import check_entry
from .._journal.writable import WritableJournal
from .decisions import Decision
from .supervisor import Supervisor

Append: TypeAlias = Callable[[int, list[bytes]], Awaitable[None]]
OnFailure: TypeAlias = Callable[[StoreError], object]

_decode_entry = msgspec.json.Decoder(Entry).decode


class _Claim(msgspec.Struct):
    loop: EventLoop
    on_failure: OnFailure


class _Waiter(msgspec.Struct, frozen=True):
    """Somebody who waits until the journal is stored up to `position`."""

    position: int
    on_stored: Callable[[], object]
    on_failure: OnFailure


class Turn:
    """Owns a conversation's journal, the claim on it, and how much of it is stored.

    One run or one commit has the claim at a time. A sub-agent's turn stores nothing itself, since
    its entries are also in its parent's journal.

    Attributes:
        supervisor: Is told of the runs on this turn.
        decide_in_run: Gives decisions to the run that has the claim, while that takes them.
        closing: While a run has the claim but takes no more decisions. It is set at the release.
        memory: What tools keep from call to call.
        added_tools: The tools behind the keys in the journal's `selection`. They are not stored.
        carryover: What requests keep from run to run. Only `_request/carryover.py` reads it.
        stored_as: The conversation's id, if a store has loaded it.
        reply_number: Counts the replies that runs have asked for since the conversation was loaded.
    """

    def __init__(self) -> None:
        self.supervisor: Supervisor | None = None
        self.decide_in_run: Callable[[Iterable[Decision]], None] | None = None
        self.closing: Flag | None = None
        self.memory: dict[Hashable, Any] = {}
        self.added_tools: dict[str, Any] = {}
        self.carryover: object = None
        self.stored_as: str | None = None
        self.reply_number = 0
        self._journal = WritableJournal()
        self._append: Append | None = None
        self._stored = 0
        self._waiters: list[_Waiter] = []  # a write is in progress while there are any
        self._claim: _Claim | None = None
        self._parent: Turn | None = None

    @classmethod
    def load(cls, stored: Iterable[bytes], append: Append | None, *, checks_blocks: bool) -> Self:
        """Replay a stored journal. Raises `ValueError` if it is damaged.

        Args:
            append: Stores more, as `Conversation.from_entries` describes.
            checks_blocks: Needless where a checksum shows that the entries are as we wrote them.
        """
        self = cls()
        for number, line in enumerate(stored):
            try:
                entry = _decode_entry(line)
                if checks_blocks:
                    check_entry(entry)
                self._journal.add(entry)
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                message = f"Entry {number} of the conversation is damaged: {error!r}"
                raise ValueError(message) from error
        self._append = append
        self._stored = self.position
        return self

    @property
    def journal(self) -> Journal:
        return self._journal

    @property
    def position(self) -> int:
        """How many entries the journal has, stored or not."""
        return len(self._journal.entries)

    @property
    def has_store(self) -> bool:
        return self._parent.has_store if self._parent else self._append is not None

    @property
    def conversation_id(self) -> str | None:
        return self._parent.conversation_id if self._parent else self.stored_as

    @property
    def is_supervised(self) -> bool:
        return self._parent.is_supervised if self._parent else self.supervisor is not None

    # Outside a run

    async def commit(self, *changes: Iterable[Entry]) -> None:
        """Add the entries of some commands, and store them in one write.

        However this ends, the journal and the store both have them all, or neither has any.
        Cancellation waits for that. Only a write that timed out may yet arrive, and the store then
        refuses the next. Raises `ConversationBusy` while a run has the claim.
        """
        self.claim(await EventLoop.current(), _ignore)
        start = self.position
        try:
            for entries in changes:
                self.extend(entries)
        except BaseException:
            self._claim = None
            self._take_back(start)
            raise
        try:
            await self.release()
        finally:
            if self._is_behind:
                self._take_back(start)

    def _take_back(self, position: int) -> None:
        # A sub-agent's entries are in its parent's journal by now, whose run hears of the failure.
        if position < self.position and not self._parent:
            kept = self._journal.entries[:position]
            self._journal = WritableJournal()
            for entry in kept:
                self._journal.add(entry)

    # Within a run

    def claim(self, loop: EventLoop, on_failure: OnFailure) -> None:
        """Take the turn until `release`. If a write fails, `on_failure` must end the run."""
        if self._claim:
            raise ConversationBusy(
                "The conversation is in use. Await its run or decision first, or use run.send()."
            )
        self._claim = _Claim(loop, on_failure)

    def append(self, entry: Entry) -> None:
        """Add an entry. The next write stores it."""
        self._journal.add(entry)

    def extend(self, entries: Iterable[Entry]) -> None:
        """Add entries, each before the next is asked for."""
        for entry in entries:
            if isinstance(entry, Rewind):
                self.memory.clear()  # the model no longer knows what its tools have shown it
            self._journal.add(entry)

    def flush_soon(self, then: Callable[[], object] = lambda: None) -> None:
        """Begin to store the entries so far, and call `then` if and when they are stored."""
        self._when_stored(then, _ignore)

    async def flush(self) -> None:
        """Wait until the entries so far are stored. After a failure, wait to be cancelled."""
        if self._claim and self._is_behind:
            stored = self._claim.loop.flag()
            self.flush_soon(stored.set)
            await stored.wait()

    async def confirm(self) -> None:
        """As `flush`, for a caller outside the run: it raises `StoreError` after a failure."""
        if self._claim and self._is_behind:
            errors: list[StoreError] = []
            ended = self._claim.loop.flag()

            def fail(error: StoreError) -> None:
                errors.append(error)
                ended.set()

            self._when_stored(ended.set, fail)
            await wait_through_cancellation(ended)
            if errors:
                raise errors[0]

    def begin_closing(self) -> None:
        """The run takes no more decisions, so they have to wait for its `release`."""
        assert self._claim
        self.decide_in_run = None
        self.closing = self._claim.loop.flag()

    async def release(self) -> None:
        """Store what is left, and give up the claim. Cancellation waits for that.

        Raises `StoreError` if the write fails.
        """
        assert self._claim
        self._claim.on_failure = _ignore
        try:
            await self.confirm()
        finally:
            self._claim = None
            if self.closing:
                self.closing.set()
                self.closing = None

    # Sub-agents

    def nest(self, parent: "Turn", call_id: str, key: str) -> None:
        """Make this new turn that of a sub-agent, with the journal that it had under `key`."""
        earlier = parent._journal.subagents_of(call_id).get(key)
        self._journal = earlier or parent._journal.new_subagent()
        self._parent = parent

    def adopt(self, call_id: str, key: str, subagent: "Turn") -> None:
        """Take a sub-agent's entries, past and future, into this journal."""
        self._journal.adopt(call_id, key, subagent._journal)

    # Writing

    @property
    def _is_behind(self) -> bool:
        if self._parent:
            return self._parent._is_behind
        return self._append is not None and self._stored < len(self._journal.entries)

    def _when_stored(self, on_stored: Callable[[], object], on_failure: OnFailure) -> None:
        """Call one of the two. The claims on this turn and those above hear of a failure first."""

        def fail(error: StoreError) -> None:
            if self._claim:
                self._claim.on_failure(error)
            on_failure(error)

        if self._parent:
            self._parent._when_stored(on_stored, fail)
        elif self._is_behind:
            if not self._waiters:
                spawn_detached(self._write_while_wanted, name="fanloop write")
            self._waiters.append(_Waiter(self.position, on_stored, fail))
        else:
            on_stored()

    async def _write_while_wanted(self) -> None:
        """What is added during one write goes into the next."""
        while self._waiters:
            try:
                await self._write()
            except StoreError as error:
                failed = self._waiters
                self._waiters = []
                for waiter in failed:
                    waiter.on_failure(error)
                return
            served = [each for each in self._waiters if each.position <= self._stored]
            for waiter in served:
                waiter.on_stored()
            del self._waiters[: len(served)]

    async def _write(self) -> None:
        assert self._append
        entries = self._journal.entries[self._stored :]
        try:
            await self._append(self._stored, list(map(msgspec.json.encode, entries)))
        except StoreError:
            raise
        except BaseException as error:  # even a cancellation, as when the event loop shuts down
            raise StoreError(f"The conversation could not be saved: {error!r}") from error
        self._stored += len(entries)


def _ignore(error: StoreError) -> None:
    pass
