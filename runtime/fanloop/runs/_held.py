"""A turn in the hands of whoever has its conversation's lease. `_states.py` gives the rules."""

from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from logging import ERROR, WARNING
from time import time

import anyio
from msgspec import DecodeError
from msgspec.structs import replace

from .. import Conversation, LimitReached, RunError, StoreError
from .._async import lone_exception
from .._journal.entries import Entry, Input, Queued, Slept, Waited
from .._log import log
from .._turn import commands
from .._turn.supervisor import DEFAULT_GRACE
from ..events import RunOutcome
from ..stores import Store
from ..stores._turn_store import (
    Events,
    JournalAppend,
    Lane,
    StoredTurn,
    TurnChange,
    TurnLease,
    TurnStore,
    is_damage,
)
from . import _batches, _commands, _states
from ._batches import Batch
from ._mailbox import Mailbox
from ._poller import LocalTurn, Poller
from ._publisher import EventLog
from ._reconcile import (
    closing_events,
    finish_without_a_run,
    has_progress,
    lacks_events,
    lacks_stamps,
)
from ._states import State, Step
from ._supervisor import TurnSupervisor

Resume = Callable[[str, Conversation], Awaitable[object]]
MayRetry = Callable[[Exception], bool]

KEEP_EVENTS = 600
MAX_EVENTS = 10_000
_NOTABLE_WAIT = 0.1  # seconds in the queue; a shorter wait is not worth a write to the journal


@asynccontextmanager
async def hold(
    store: Store,
    id: str,
    *,
    queue: str,
    grace: float = DEFAULT_GRACE,
    keep_events: float = KEEP_EVENTS,
    max_events: int = MAX_EVENTS,
    retry_for: float = 0,
    wait: bool = False,
) -> AsyncIterator["HeldTurn"]:
    """Hold a conversation and its turn. Raises `ConversationBusy` if somebody else does.

    Args:
        grace: Seconds that running side effects get after a write has failed.
        retry_for: Seconds for which an outage of the model puts the turn to sleep.
        wait: Wait for the lease of a holder that has died, as `Store.open` does.
    """
    turns = store.turns
    async with turns.lease(id, wait=wait) as lease:
        row = await lease.read()
        with closing(EventLog(turns, row.key, row.head, max_events)) as events:
            try:
                conversation = await lease.load()
            except StoreError as error:
                if is_damage(error) and row.is_active:
                    await _stop_damaged(lease, row, events, keep_events)
                raise
            supervisor = TurnSupervisor(conversation, events, grace, retry_for)
            turn = HeldTurn(turns, lease, row, events, supervisor, queue, keep_events)
            with turns.service(Poller).holding(row.key, turn.local):
                try:
                    yield turn
                except StoreError:
                    await turn.restore()
                    raise


async def _stop_damaged(lease: TurnLease, row: StoredTurn, events: EventLog, keep: float) -> None:
    """End the watchers of a turn whose journal is damaged, and so cannot record a failure."""
    finished = replace(finish_without_a_run(), outcome="failed", error=StoreError.__name__)
    change = TurnChange(
        events=_batches.encode(events.last_batch([finished], row.entries), events.head),
        queue=row.queue,
        is_active=False,
        first=row.first,
        tries=0,
        entries=row.entries,
        length=row.entries,
        handled=row.posted,
        keep=keep,
        release=False,
        priority=row.priority,
        tenant=row.tenant,
        wake_in=None,
    )
    await lease.change(change)


class HeldTurn:
    """Owns a turn's state and its row, for as long as one lease lasts.

    Attributes:
        stored: The row, as it was last written. Its commands are those from when the lease began.
        local: What the rest of this process knows of the turn.
        wake_in: Seconds from the last write until the turn is due, if it sleeps or has a deadline.
    """

    def __init__(
        self,
        turns: TurnStore,
        lease: TurnLease,
        row: StoredTurn,
        events: EventLog,
        supervisor: TurnSupervisor,
        queue: str,
        keep_events: float,
    ) -> None:
        self.conversation = supervisor.conversation
        self.stored = row
        self.wake_in: float | None = None
        self._state = State.QUEUED if row.is_active else State.STOPPED
        self._turn = self.conversation.turn
        self._turns = turns
        self._reconnections = turns.reconnections
        self._lease = lease
        self._events = events
        self._supervisor = supervisor
        self._mailbox = Mailbox(turns, lease, row)
        self._queue = queue
        self._keep_events = keep_events
        self.local = LocalTurn(events, self._mailbox.notify)
        lease.before_append(events.flush_with)

    def is_among(self, supervisors: Container[object]) -> bool:
        return self._supervisor in supervisors

    @property
    def can_go_on(self) -> bool:
        """A turn that has failed or was cancelled goes on only after an explicit resume."""
        return self.conversation.status in ("unfinished", "paused")

    @property
    def is_due(self) -> bool:
        """Whether a worker has something to do now. A deadline counts by this process's clock."""
        if self.stored.is_active:
            return not self.stored.is_asleep
        seconds = self._seconds_until_due()
        return seconds is not None and seconds <= 0

    @property
    def workers_lost(self) -> int:
        """How many workers in a row the turn has lost. Progress begins a new count."""
        since_taken = self._turn.journal.entries[self.stored.length :]
        return min(self.stored.tries, 1) if has_progress(since_taken) else self.stored.tries

    def _seconds_until_due(self) -> float | None:
        due_at = self._turn.journal.due_at
        return None if due_at is None else due_at - time()

    def _advance(self, step: Step) -> None:
        self._state = _states.after(self._state, step)
        self.local.set_releasing(self._state in (State.RELEASING, State.RELEASED))

    # For callers

    async def submit(
        self, entries: Iterable[Entry], *, queue: str, wakes_a_pause: bool, lane: Lane | None = None
    ) -> None:
        """Add a command's entries to a turn that has stopped, and queue it if they make work.

        Args:
            lane: The turn's priority and tenant from now on.
        """

        async def write_row() -> None:
            row = self.stored._replace(**lane._asdict()) if lane else self.stored
            status = self.conversation.status
            goes_on = status == "unfinished" or (status == "paused" and wakes_a_pause)
            if goes_on or self._turn.journal.next_prompt:
                queued = row._replace(is_active=True, queue=queue, tries=0, wake=None)
                await self._write(queued, row.entries)
                self._advance(Step.ENQUEUE)
            elif self._turn.journal.queued and not row.queue:
                await self._write(row._replace(queue=queue), row.entries)  # a timer needs a row
            elif row.length == row.entries < self._turn.position:
                await self._write(row, row.entries)  # so watchers still get the turn's events

        await self._commit_after(write_row, entries)

    async def stop_now(self) -> None:
        """Cancel a turn that no worker has."""
        await self._take()
        while True:
            self.cancel()
            await self._handle_commands()
            if await self._stop():
                return

    # For workers

    async def set_timer(self) -> None:
        """Have a turn that has stopped, and is not due yet, come back when it is."""
        self.wake_in = self._seconds_until_due()
        await self._lease.set_timer(self.wake_in)

    async def work(
        self,
        resume: Resume,
        may_retry: MayRetry | None = None,
        *,
        has_room: Callable[[], bool] = lambda: False,
    ) -> Exception | None:
        """Carry the turn on until it stops, sleeps or is handed on.

        Returns the error that failed it. An error for which `may_retry` holds is raised, and leaves
        the turn active. After a `StoreError` or a cancellation the turn is as after a crash.

        Args:
            has_room: Whether no other turn needs this one's place. A queued prompt's turn then
                follows under this lease, which saves loading the journal again.
        """
        tries = self.workers_lost + 1
        waited = self.stored.waited
        await self._take()
        await self._write(self.stored._replace(is_active=True, queue=self._queue, tries=tries))
        if waited >= _NOTABLE_WAIT and self.can_go_on:
            await self._turn.commit([Waited(round(waited, 3), time())])
        error = None
        has_work = True
        removed = self._mailbox.handled
        while True:
            has_work = await self._handle_commands() or has_work
            if has_work and self.can_go_on:
                if self._supervisor.hand_on_by is not None:
                    await self._hand_on()
                    return None
                if removed < self._mailbox.handled:
                    # Remove handled commands, since `decide` refuses while a cancel is stored.
                    await self._write(self.stored)
                    removed = self._mailbox.handled
                began = time()
                error = await self._attempt(resume)
                if self._supervisor.has_lost_a_write:
                    error = await self._excuse_the_store(error)
                if (sleep := self._supervisor.sleep) and self.can_go_on:
                    await self._handle_commands()
                    if self.can_go_on:
                        await self._fall_asleep(sleep)
                        return None
                    continue
                if error and not self._supervisor.is_cancelled:
                    await self._raise_if_retried(error, may_retry)
                has_work = await self._conclude(error, began)
            elif (prompt := self._next_prompt_alike) and has_room():
                await self._begin_next_turn(prompt, tries=1)
                await self._mailbox.fetch()
                removed = self._mailbox.handled
                error = None
                has_work = True
            elif await self._stop():
                return error if self.conversation.status == "failed" else None

    async def fail(self, error: str) -> None:
        """End the turn as failed, unless it has ended. `error` names the cause."""
        await self._take()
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

    async def _take(self) -> None:
        """Take the turn. If its last worker was lost, tell watchers what that worker could not."""
        self._advance(Step.TAKE)
        row = self.stored
        # A failover can lose the count of tries, but the journal then shows that a worker was here.
        if not (row.tries or (row.is_active and row.length < row.entries)):
            return
        entries = self._turn.journal.entries
        batches = await self._events.read(after=row.first)
        if lacks_stamps(batches) or lacks_events(batches, entries, since=row.length):
            await self._write(self.stored, batch=self._events.gap())  # watchers take a snapshot
            return
        for event in closing_events(batches, entries):
            self._supervisor.on_event(event)

    async def _attempt(self, resume: Resume) -> Exception | None:
        """Call the user's function once, while commands reach its runs."""
        self._advance(Step.CALL)
        self._supervisor.priority = self.stored.priority
        self._supervisor.tenant = self.stored.tenant or None
        with lone_exception():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._deliver_commands)
                tasks.start_soon(self._keep_restored)
                error = await self._supervisor.call(
                    partial(resume, self._lease.id, self.conversation)
                )
                tasks.cancel_scope.cancel()
        self._advance(Step.RETURN)
        self._events.check_open()
        await self._turn.commit()  # what a failed write has left behind
        return error

    async def _excuse_the_store(self, error: Exception | None) -> Exception | None:
        """A write has failed, but all is stored by now. So the run counts as suspended."""
        if self.conversation.error == StoreError.__name__:
            await self._turn.commit(commands.resume(self._turn.journal))
            self._supervisor.count_as_suspended()
        if not isinstance(error, StoreError):
            return error
        log(ERROR, "turn_interrupted", conversation=self._lease.id, error=str(error))
        return None

    async def _raise_if_retried(self, error: Exception, may_retry: MayRetry | None) -> None:
        """Take back a failure that is worth another try, and raise it.

        A `StoreError` counts as a lost worker, so that a turn which always raises one ends.
        """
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

    async def _conclude(self, error: Exception | None, began: float) -> bool:
        """Record how the user's function has ended, and say whether work is left."""
        if self._supervisor.was_cut_short:
            return True
        # A run applies the deadlines that have passed. One left over would wake the turn again.
        due_at = self._turn.journal.due_at
        status = self.conversation.status
        is_overdue = status == "paused" and due_at is not None and due_at < began
        if error is None and (status == "unfinished" or is_overdue):
            error = RuntimeError(
                "run(id, conversation) returned with the turn unfinished. "
                "It must await agent.run(conversation=conversation)."
            )
        if error:
            cause = None if isinstance(error, RunError) else error
            name = type(error).__name__
            details = {"limit": error.limit} if isinstance(error, LimitReached) else {}
            log(ERROR, "turn_failed", cause, conversation=self._lease.id, error=name, **details)
            await self._record_failure(error)
        return False

    async def _record_failure(self, error: Exception | str) -> None:
        if self.can_go_on:
            await self._turn.commit(commands.end(self._turn.journal, "failed", error, time()))

    # Commands

    @property
    def _has_cancel(self) -> bool:
        return _commands.has_cancel(self._mailbox.unhandled, self._turn.journal)

    async def _deliver_commands(self) -> None:
        while True:
            await self._mailbox.wait()
            try:
                self._supervisor.deliver(await self._mailbox.fetch())
            except StoreError:
                pass  # the next poll, or a refused stop, fetches them
            except DecodeError:
                # A newer release may have posted the command, so the turn is left to its workers.
                self._supervisor.suspend(self._supervisor.grace)

    async def _handle_commands(self) -> bool:
        """Between runs, move the commands into the journal. Says whether that has changed it."""
        mailbox = self._mailbox
        if mailbox.is_in_doubt:
            await mailbox.fetch()
        if self._supervisor.is_cancelled and self.stored.is_active and not self._has_cancel:
            await mailbox.post_cancel()
        start = self._turn.position
        changes = [_commands.missing_entries(mailbox.unhandled, self._turn.journal)]
        cancels = self._has_cancel or self._supervisor.is_cancelled
        if cancels:
            changes.append(commands.cancel(self._turn.journal, time()))
        await self._turn.commit(*changes)
        mailbox.mark_handled()
        self._supervisor.forget_commands(cancel_too=cancels)
        return self._turn.position > start

    # Failovers

    async def restore(self) -> None:
        """After a reconnection, store again what a failover may have lost of an active turn.

        That is the end of its journal, and the row's change to active, without which no worker
        would carry the restored journal on.
        """
        reconnections = self._turns.reconnections
        if reconnections == self._reconnections or not self.stored.is_active:
            return
        with suppress(StoreError):
            await self._lease.restore()
            row = await self._lease.read()
            if not row.is_active and row.length < row.entries:
                change = TurnChange(
                    events=Events(row.key, row.head, row.head, b""),
                    queue=self.stored.queue,
                    is_active=True,
                    first=row.first,
                    tries=1,
                    entries=row.entries,
                    length=row.length,
                    handled=row.posted,
                    keep=self._keep_events,
                    release=False,
                    priority=self.stored.priority,
                    tenant=self.stored.tenant,
                    wake_in=None,
                )
                await self._lease.change(change)
            self._reconnections = reconnections

    async def _keep_restored(self) -> None:
        """A run that waits at a question writes nothing, and so would not notice a failover."""
        while True:
            await anyio.sleep(self._turns.lease_seconds)
            await self.restore()

    # The row

    async def _commit_after(
        self, write_row: Callable[[], Awaitable[None]], entries: Iterable[Entry]
    ) -> None:
        """Store the row and then entries. One task writes both, so no cancellation parts them."""
        has_written_row = False

        async def write_once(_: JournalAppend) -> bool:
            nonlocal has_written_row
            has_written_row = True
            await write_row()
            return False

        self._lease.before_append(write_once)
        try:
            await self._turn.commit(entries)
        finally:
            self._lease.before_append(self._events.flush_with)
        if not has_written_row:
            await write_row()

    async def _hand_on(self, *, sleep: float | None = None) -> None:
        self._supervisor.publish_last_events()
        self._advance(Step.RELEASE)
        if not await self._try_write(self.stored._replace(tries=0), sleep=sleep):
            raise self._lost()
        self._advance(Step.CONFIRM)

    async def _fall_asleep(self, sleep: Slept) -> None:
        """Give the turn up until its next try, or until a deadline that comes before that."""
        deadline = self._seconds_until_due()
        seconds = sleep.seconds if deadline is None else min(sleep.seconds, deadline)
        details = {"error": sleep.error, "retry_in": round(seconds, 3)}
        log(WARNING, "turn_sleeping", None, conversation=self._lease.id, **details)
        self._supervisor.publish_sleep(replace(sleep, seconds=seconds))
        await self._turn.commit([replace(sleep, seconds=seconds)])
        await self._hand_on(sleep=seconds)

    @property
    def _next_prompt_alike(self) -> Queued | None:
        """The prompt whose turn it is, if that is for the same workers and in the same lane."""
        prompt = self._turn.journal.next_prompt
        if prompt is None or prompt.queue != self._queue:
            return None
        return prompt if Lane(prompt.priority, prompt.tenant) == self.stored.lane else None

    @property
    def _outcome(self) -> RunOutcome:
        status = self.conversation.status
        return "cancelled" if status == "empty" or status == "unfinished" else status

    async def _begin_next_turn(self, prompt: Queued, *, tries: int) -> None:
        """Begin the turn of a prompt that has waited for this one. Watchers go on with it."""
        self._supervisor.publish_ending(self._outcome)
        stored_entries = self._turn.position

        async def write_row() -> None:
            await self._events.flush()
            row = self.stored._replace(
                is_active=True,
                queue=prompt.queue,
                first=self._events.head,
                tries=tries,
                priority=prompt.priority,
                tenant=prompt.tenant,
            )
            await self._write(row, stored_entries)

        await self._commit_after(write_row, commands.dequeue(self._turn.journal, time()))

    async def _stop(self) -> bool:
        """End the watchers and the lease, unless a command has come or a prompt is queued."""
        if prompt := self._turn.journal.next_prompt:
            await self._begin_next_turn(prompt, tries=0)
            await self._hand_on()
            return True
        await self._events.flush()
        last_events = self._supervisor.ending(self._outcome)
        ending = self._events.last_batch(last_events, self._turn.position)
        self._advance(Step.RELEASE)
        if await self._try_write(self.stored._replace(is_active=False, tries=0), batch=ending):
            self._advance(Step.CONFIRM)
            return True
        self._advance(Step.REFUSE)
        if not await self._mailbox.fetch():
            raise self._lost()
        return False

    async def _write(
        self, row: StoredTurn, entries: int | None = None, *, batch: Batch | None = None
    ) -> None:
        if not await self._try_write(row, entries, batch=batch):
            raise self._lost()

    def _lost(self) -> StoreError:
        return StoreError(f"The lease of conversation {self._lease.id!r} was lost.")

    async def _try_write(
        self,
        row: StoredTurn,
        entries: int | None = None,
        *,
        batch: Batch | None = None,
        sleep: float | None = None,
    ) -> bool:
        """Store the events so far, and then a new row along with `batch`, unless that is refused.

        Args:
            entries: How many the stored journal has, if it is behind the one in memory.
            sleep: Seconds for which an active turn is not due.
        """
        await self._events.flush()
        if not self.stored.is_active and self._has_new_prompt():
            row = row._replace(first=self._events.head)
        length = self._turn.position
        self.wake_in = sleep if row.is_active else self._seconds_until_due()
        change = TurnChange(
            events=_batches.encode(batch, self._events.head) if batch else self._events.no_row(),
            queue=row.queue,
            is_active=row.is_active,
            first=row.first,
            tries=row.tries,
            entries=length if entries is None else entries,
            length=length,
            handled=self._mailbox.handled,
            keep=self._keep_events,
            release=self._state is State.RELEASING,
            priority=row.priority,
            tenant=row.tenant,
            wake_in=self.wake_in,
        )
        # The store repeats a commit whose answer was lost, which is refused if it ended the lease.
        if not (await self._lease.change(change) or (batch and await self._events.has(batch))):
            return False
        self.stored = row._replace(length=length)
        if batch:
            self._events.confirm(batch)
        return True

    def _has_new_prompt(self) -> bool:
        """Whether a prompt has come since the row was stored, from `start` or `store.open`."""
        unseen = self._turn.journal.entries[self.stored.length :]
        return any(isinstance(entry, Input) and entry.source == "prompt" for entry in unseen)
