"""A turn in the hands of whoever has its conversation's lease: a worker, or briefly a caller.

- Only the holder changes a turn's state or adds to its events. Others post commands.
- A turn stops only when every command is handled, in one commit with its last events and the end
  of the lease. So no command is lost, and a watcher that has seen the end can start the next turn.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from logging import ERROR
from time import time

import anyio
from msgspec.structs import replace

from .. import Conversation, LimitReached, RunError, StoreError
from .._async import lone_exception
from .._journal.entries import Input
from .._log import log
from .._turn import commands
from ..events import Event
from ..stores import Store
from ..stores._turn_store import StoredTurn, TurnChange, TurnLease, is_damage
from . import _batches, _commands
from ._batches import Batch
from ._commands import Cancel
from ._feed import Feed, OwnTurn
from ._publisher import Publication
from ._reading import read_batches
from ._reconcile import closing_events, finish_without_a_run
from ._supervisor import TurnSupervisor

Resume = Callable[[str, Conversation], Awaitable[object]]
MayRetry = Callable[[Exception], bool]

KEEP_EVENTS = 600
MAX_EVENTS = 10_000


@asynccontextmanager
async def hold(
    store: Store,
    id: str,
    *,
    queue: str,
    keep_events: float = KEEP_EVENTS,
    max_events: int = MAX_EVENTS,
    wait: bool = False,
) -> AsyncIterator["HeldTurn"]:
    """Hold a conversation and its turn. Raises `ConversationBusy` if somebody else does.

    With `wait`, it waits for the lease of a holder that has died, as `Store.open` does.
    """
    turns = store.turns
    async with turns.lease(id, wait=wait) as lease:
        stored = await lease.read()
        publication = Publication(turns, stored.key, stored.head, max_events)
        try:
            conversation = await lease.load(before_append=publication.flush)
        except StoreError as error:
            if is_damage(error) and stored.is_active:
                await _end_watchers(lease, stored, keep_events)
            raise
        turn = HeldTurn(lease, conversation, stored, publication, queue, keep_events)
        with ExitStack() as stack:
            stack.callback(publication.close)
            stack.enter_context(turns.service(Feed).holding(stored.key, turn.own))
            yield turn


async def _end_watchers(lease: TurnLease, turn: StoredTurn, keep_events: float) -> None:
    """Stop a turn whose journal is damaged, and so cannot record that."""
    finished = replace(finish_without_a_run(), outcome="failed", error=StoreError.__name__)
    change = TurnChange(
        events=_batches.encode(Batch(turn.key, turn.head + 1, stops=True, events=[finished])),
        queue=turn.queue,
        is_active=False,
        first=turn.first,
        tries=0,
        length=turn.entries,
        handled=turn.posted,
        keep=keep_events,
        release=False,
    )
    await lease.change(change)


class HeldTurn:
    """Owns a turn's state and its commands, for as long as one lease lasts.

    Attributes:
        stored: The turn's state, as it was last read or written.
    """

    def __init__(
        self,
        lease: TurnLease,
        conversation: Conversation,
        stored: StoredTurn,
        publication: Publication,
        queue: str,
        keep_events: float,
    ) -> None:
        self.conversation = conversation
        self.stored = stored
        self.own = OwnTurn(stored.head, self._on_posted)
        self._lease = lease
        self._turn_store = publication.turns
        self._publication = publication
        self._queue = queue
        self._keep_events = keep_events
        self._turn = conversation.turn
        self._handled = stored.posted - stored.commands.count(b"\n")
        self._posted = anyio.Event()
        self._supervisor = TurnSupervisor(conversation, publication)

    @property
    def can_go_on(self) -> bool:
        """A turn that has failed or was cancelled goes on only after an explicit resume."""
        return self.conversation.status in ("unfinished", "paused")

    # For callers

    async def enqueue(self, queue: str) -> None:
        """Make the turn due, and then store what was added to the journal."""
        await self._change(self.stored._replace(is_active=True, queue=queue, tries=0))
        await self.save()

    async def save(self) -> None:
        """Store what was added to the journal."""
        await self._turn.commit()

    async def note_change(self) -> None:
        """Store what was added to the journal of a turn that stays stopped."""
        was_in_step = self.stored.length == self.stored.entries
        await self.save()
        if was_in_step:
            await self._change(self.stored)

    async def stop_now(self) -> None:
        """Cancel a turn that no worker has."""
        await self._close_lost_run()
        while True:
            self.cancel()
            await self._handle_commands()
            if await self._stop():
                return

    # For workers

    async def work(self, resume: Resume, may_retry: MayRetry | None = None) -> Exception | None:
        """Carry the turn on until it stops or is handed on. Returns the error that failed it.

        An error for which `may_retry` holds is raised, and leaves the turn active. After a
        `StoreError` or a cancellation the turn is as after a crash.
        """
        await self._close_lost_run()
        tries = self.stored.tries + 1
        await self._change(self.stored._replace(is_active=True, queue=self._queue, tries=tries))
        error = None
        has_work = True
        while True:
            has_work = await self._handle_commands() or has_work
            if has_work and self.can_go_on:
                if self._supervisor.hand_on_by is not None:
                    await self._hand_on()
                    return None
                error = await self._attempt(resume)
                if error and not self._supervisor.is_cancelled:
                    await self._raise_if_retried(error, may_retry)
                has_work = await self._conclude(error)
            elif await self._stop():
                return error if self.conversation.status == "failed" else None

    async def fail(self, error: str) -> None:
        """End the turn as failed, unless it has ended. `error` names the cause."""
        await self._close_lost_run()
        while True:
            await self._handle_commands()
            await self._record_failure(error)
            if await self._stop():
                return

    def suspend(self, grace: float) -> None:
        """Have `work` hand the turn on. Running side effects get `grace` seconds."""
        self._supervisor.suspend(grace)

    def cancel(self) -> None:
        """Have `work` end the turn as cancelled."""
        self._supervisor.cancel()

    async def _close_lost_run(self) -> None:
        """If the last worker has died, tell watchers what it could not."""
        if not self.stored.tries:
            return
        batches = await read_batches(self._turn_store, self.stored.key, self.stored.first)
        events = [event for batch in batches for event in batch.events]
        for event in closing_events(events, self._turn.journal.entries):
            self._supervisor.on_event(event)

    async def _attempt(self, resume: Resume) -> Exception | None:
        """Call the user's function once, while commands reach its runs."""
        resume_ours = partial(resume, self._lease.id, self.conversation)
        with lone_exception():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow_commands)
                error = await self._supervisor.call(resume_ours)
                tasks.cancel_scope.cancel()
        if self._publication.error:
            raise self._publication.error
        await self.save()  # raises if the run has ended for want of a store
        return error

    async def _conclude(self, error: Exception | None) -> bool:
        """Record how the user's function has ended, and say whether work is left."""
        if self._supervisor.was_cut_short:
            return True
        if error is None and self.conversation.status == "unfinished":
            error = RuntimeError(
                "run(id, conversation) returned with the turn unfinished. "
                "It must await agent.run(conversation=conversation)."
            )
        if error:
            cause = None if isinstance(error, RunError) else error
            name = type(error).__name__
            details = {"limit": error.limit} if isinstance(error, LimitReached) else {}
            log(ERROR, "turn_failed", cause, conversation=self._lease.id, error=name, **details)
            await self._record_failure(name)
        return False

    async def _record_failure(self, error: str) -> None:
        if self.can_go_on:
            await self._turn.commit(commands.end(self._turn.journal, "failed", error, time()))

    # Commands

    def _on_posted(self, number: int) -> None:
        if number > self.stored.posted:
            self._posted.set()

    async def _follow_commands(self) -> None:
        while True:
            await self._posted.wait()
            self._posted = anyio.Event()
            with suppress(StoreError):  # they are read again before the turn stops
                self.stored = await self._lease.read()
            self._supervisor.deliver(self._new_commands())

    def _new_commands(self) -> list[_commands.Command]:
        posted = _commands.decode(self.stored.commands)
        return posted[len(posted) - (self.stored.posted - self._handled) :]

    async def _handle_commands(self) -> bool:
        """Between runs, move the commands into the journal. Says whether that has changed it."""
        journal = self._turn.journal
        length = len(journal.entries)
        new = self._new_commands()
        posted = self.stored.posted
        _commands.record_all(new, self._turn)
        await self.save()
        has_cancel = any(isinstance(command, Cancel) for command in new)
        if has_cancel or self._supervisor.is_cancelled:
            await self._record_cancel()
        self._supervisor.deliver([])
        self._handled = posted
        return len(journal.entries) > length

    async def _record_cancel(self) -> None:
        await self.conversation.cancel()
        self._supervisor.is_cancelled = False

    # Letting go

    async def _hand_on(self) -> None:
        self._supervisor.publish_last_events()
        await self._change(self.stored._replace(tries=0), release=True)

    async def _raise_if_retried(self, error: Exception, may_retry: MayRetry | None) -> None:
        """Take the failure back. One of the store still counts as a try, so that those end."""
        is_retried = may_retry is not None and may_retry(error)
        if not (is_retried or isinstance(error, StoreError)):
            return
        if self.conversation.error == LimitReached.__name__:
            return  # a resume would begin a fresh allowance
        await self._turn.commit(commands.resume(self._turn.journal))
        if is_retried:
            self._supervisor.count_as_suspended()
            await self._hand_on()
        raise error

    async def _stop(self) -> bool:
        """End the watchers and the lease, unless another command has come."""
        status = self.conversation.status
        outcome = "cancelled" if status == "empty" or status == "unfinished" else status
        stopped = self.stored._replace(is_active=False, tries=0)
        return await self._change(stopped, self._supervisor.ending(outcome), release=True)

    async def _change(
        self, turn: StoredTurn, ending: list[Event] | None = None, *, release: bool = False
    ) -> bool:
        """Store a new state. Returns `False`, having read them, if commands stand in its way."""
        await self._publication.flush()
        if not self.stored.is_active and self._has_new_prompt():
            turn = turn._replace(first=self._publication.head)
        events = ending or []
        batch = Batch(turn.key, self._publication.head + len(events), stops=True, events=events)
        length = len(self._turn.journal.entries)
        change = TurnChange(
            events=_batches.encode(batch),
            queue=turn.queue,
            is_active=turn.is_active,
            first=turn.first,
            tries=turn.tries,
            length=length,
            handled=self._handled,
            keep=self._keep_events,
            release=release,
        )
        if release:
            self.own.released = self.own.released or anyio.Event()
        if not await self._lease.change(change):
            self.stored = await self._lease.read()
            if turn.is_active or self.stored.posted <= self._handled:
                raise StoreError(f"The lease of conversation {self._lease.id!r} was lost.")
            if self.own.released:
                self.own.released.set()
                self.own.released = None
            return False
        self.stored = turn._replace(length=length)
        if events:
            self._turn_store.service(Feed).announce(batch)
        return True

    def _has_new_prompt(self) -> bool:
        """Whether one has come since the state was stored, from `start` or through `store.open`."""
        unseen = self._turn.journal.entries[self.stored.length :]
        return any(isinstance(entry, Input) and entry.source == "prompt" for entry in unseen)
