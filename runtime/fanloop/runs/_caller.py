"""What any process can do with a turn. Each engine adds its way to find a worker."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, suppress
from itertools import chain
from time import time
from typing import Any, get_args
from uuid import uuid4

import anyio

from .. import Conversation, ConversationBusy, Decision, TooLate
from .._async import spawn_detached
from .._event_loop import wait_through_cancellation
from .._journal.content import Prompt, content_text
from .._journal.entries import Queued, check_input_id
from .._journal.media import prompt_blocks
from .._settings import check_standing, require_at_least
from .._tools.given import client_definitions
from .._turn import commands
from .._turn.decisions import as_json
from ..events import Event
from ..stores import Store
from ..stores._turn_store import Lane, Posting, StoredTurn
from . import _batches, _commands
from ._commands import Cancel, Command, Decide, Send, Start, Wake
from ._cursors import format_cursor
from ._held import KEEP_EVENTS, HeldTurn, hold
from ._interface import Definitions, IfBusy, RunsLike
from ._poller import Poller
from ._reading import RETRY_SECONDS, read_conversation, read_turn, require_turn
from ._snapshot import TurnSnapshot
from ._watch import Watched, watch, watch_batches

TEMPORAL_PREFIX = "temporal:"  # of the queues whose turns Temporal finds a worker for
FOR_EVER = 1e10  # seconds, as good as for ever, which JSON cannot say


class Caller:
    """Starts, follows and controls the turns of one queue. All its state is in the store.

    An active turn belongs to its worker, and is sent commands. Any other is changed directly, under
    its lease. Cancelling a method never stops a turn, and takes effect wholly or not at all.
    """

    def __init__(self, store: Store, *, queue: str, keep_events: float = KEEP_EVENTS) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"store takes a SQLiteStore or a PostgresStore, not {store!r}.")
        if not (isinstance(queue, str) and queue.isprintable() and 0 < len(queue) <= 500):
            raise ValueError("queue takes a name of 1 to 500 printable characters.")
        require_at_least(0, keep_events=keep_events)
        self.store = store
        self._queue = queue
        self._keep_events = min(keep_events, FOR_EVER)

    async def start(
        self,
        id: str,
        prompt: Prompt | None = None,
        *,
        prompt_id: str | None = None,
        rewind: int | None = None,
        if_entries: int | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        if_busy: IfBusy | None = None,
        client_tools: Definitions | None = None,
    ) -> None:
        """Store a prompt and queue its turn. From then on, no crash can lose it.

        Args:
            prompt: `None` resumes the last turn, also one that has failed or was cancelled, and
                wakes one that sleeps.
            prompt_id: Any printable text. A prompt whose id the conversation has already is
                ignored.
            rewind: The index of a prompt to go back to before. `prompt` takes its place, and
                without one it is asked again.
            if_entries: Go ahead only if `len(conversation.entries)` is still this, so that a
                rewind passes over nothing that has happened since the conversation was read.
            priority: A turn with a higher one gets a worker first, and so do its requests where
                they must wait. A new turn has 0 by default, and a resumed one keeps what it had.
            tenant: Tenants of one priority share the workers evenly, and the rate limits too.
                Turns without one count as one tenant. At a rate limit, `priority` and `tenant`
                replace those of the agent, unless they are 0 and `None`.
            if_busy: What a prompt does while the last turn is queued, running, asleep or paused.
                With `reject` it raises, with `queue` it follows that turn, with `steer` it joins
                that turn as `send` does, and with `interrupt` it cancels that turn. By default it
                ends a pause, and otherwise raises. A prompt that does not queue goes ahead of those
                that do. With `interrupt`, this returns once the cancelled turn has stopped.
            client_tools: Dicts of a `name`, a `description` and an `input_schema`. They join the
                agent's tools for this turn as `external` ones, unless it has one of that name.

        Raises:
            ConversationBusy: As `if_busy` says, or if `if_entries` is out of date.
            KeyError: There is no conversation to resume or rewind.
        """
        content = None if prompt is None else prompt_blocks(prompt)
        check_input_id(prompt_id, "prompt_id")
        if not isinstance(rewind, int | None):
            raise TypeError(f"rewind takes a prompt's index, not {type(rewind).__name__}.")
        require_at_least(0, if_entries=if_entries)
        check_standing(0 if priority is None else priority, tenant)
        is_new = content is not None or rewind is not None
        tools = None if client_tools is None else client_definitions(client_tools)

        if if_busy not in (None, *get_args(IfBusy)):
            raise ValueError(
                f"if_busy takes 'reject', 'queue', 'steer' or 'interrupt', not {if_busy!r}."
            )
        if if_busy in ("queue", "steer", "interrupt"):
            if content is None or rewind is not None or if_entries is not None or tools:
                raise ValueError(
                    f"if_busy={if_busy!r} takes a prompt, and no rewind, if_entries "
                    "or client_tools."
                )
            queued = Queued(
                content=content,
                id=uuid4().hex if prompt_id is None else prompt_id,
                queue=self._queue,
                priority=priority or 0,
                tenant=tenant or "",
                interrupts=if_busy == "interrupt",
                at=time(),
            )
            if if_busy == "steer":
                await self._start_or_steer(id, queued)
            else:
                await self._enqueue(id, queued)
            return

        def lane_after(turn: StoredTurn) -> Lane:
            kept = Lane(0, "") if is_new else turn.lane
            return Lane(kept.priority if priority is None else priority, tenant or kept.tenant)

        def busy(state: str) -> ConversationBusy:
            return ConversationBusy(
                f"Conversation {id!r} has a turn {state}. Steer it with send(), "
                "wait() or cancel() first, or pass if_busy='queue' or 'steer'."
            )

        async def when_active(turn: StoredTurn) -> bool:
            if tools is not None and not is_new:
                raise busy("in progress")
            if is_new:
                if not await self._has_prompt(id, prompt_id):
                    raise busy("in progress")
                return True
            if lane_after(turn) != turn.lane:
                raise ConversationBusy(
                    f"The turn of {id!r} is in progress, so its priority and tenant cannot change."
                )
            return not turn.is_asleep or await self._post(turn, Wake(uuid4().hex))

        async def when_stopped(turn: HeldTurn) -> None:
            journal = turn.conversation.turn.journal
            if not journal.entries and content is None:
                raise KeyError(id)
            if is_new and journal.has_input(prompt_id):
                return
            if is_new and if_busy == "reject" and journal.status == "paused":
                raise busy("that is paused")
            if if_entries not in (None, len(journal.entries)):
                raise ConversationBusy(f"Conversation {id!r} has changed since it was read.")
            entries = commands.start(journal, content, time(), id=prompt_id, back_to=rewind)
            entries = chain(entries, commands.bring_tools(journal, tools))
            lane = lane_after(turn.stored)
            await turn.submit(entries, queue=self._queue, wakes_a_pause=True, lane=lane)

        if await self._act(id, when_active, when_stopped):
            await self._wake(id)

    async def _enqueue(self, id: str, prompt: Queued) -> None:
        """Have a prompt follow the turn in progress, or interrupt it. With none, start its turn."""
        command = Start(uuid4().hex, prompt)
        interrupted: StoredTurn | None = None

        async def when_active(turn: StoredTurn) -> bool:
            nonlocal interrupted
            if not prompt.interrupts:
                return await self._post(turn, command)
            if (await self.store.read(id)).turn.journal.has_input(prompt.id):
                return True
            interrupted = turn
            return await self._post(turn, command, length=turn.length)

        async def when_stopped(turn: HeldTurn) -> None:
            journal = turn.conversation.turn.journal
            if journal.has_input(prompt.id):
                return
            if (journal.status == "paused" or journal.queued) and not prompt.interrupts:
                queue = self._queue_of(turn.stored)
                await turn.submit([prompt], queue=queue, wakes_a_pause=False)
                return
            await self._begin_turn(turn, prompt)

        needs_a_worker = await self._act(id, when_active, when_stopped)
        if interrupted:
            await self._wait_until_stopped(id, command, first=interrupted.first)
        if needs_a_worker:
            await self._wake(id)

    async def _start_or_steer(self, id: str, prompt: Queued) -> None:
        """Have a prompt steer the turn in progress. With none, start its turn."""
        command = Send(prompt.id, prompt.content)

        async def when_stopped(turn: HeldTurn) -> None:
            if turn.conversation.turn.journal.has_input(prompt.id):
                return
            if turn.can_go_on:
                await self._steer(turn, command)
            else:
                await self._begin_turn(turn, prompt)

        if await self._act(id, lambda turn: self._post(turn, command), when_stopped):
            await self._wake(id)

    async def _begin_turn(self, turn: HeldTurn, prompt: Queued) -> None:
        entries = commands.prompt(turn.conversation.turn.journal, prompt.content, time(), prompt.id)
        lane = Lane(prompt.priority, prompt.tenant)
        await turn.submit(entries, queue=self._queue, wakes_a_pause=True, lane=lane)

    async def _steer(self, turn: HeldTurn, command: Send) -> None:
        journal = turn.conversation.turn.journal
        can_be_read = not (journal.is_round_held or journal.has_input(command.id))
        entries = _commands.entries_of(command, journal)
        await turn.submit(entries, queue=self._queue_of(turn.stored), wakes_a_pause=can_be_read)

    def watch(
        self, id: str, after: str | None = None
    ) -> AsyncGenerator[tuple[str, Event | TurnSnapshot]]:
        """Each event of the last turn with its cursor: what has happened, and then live.

        It goes on across a change of worker, and ends when the turn is answered, paused, cancelled
        or failed. A `TurnSnapshot` stands in for events that are no longer stored. Leaving or
        cancelling it does nothing to the turn. Once it has ended, the next prompt can be started.

        A call that a shutdown cuts short, and that can be resumed, has a `tool_finished` with the
        outcome `interrupted`, and starts again in the next run. A turn that ends while no run has
        it gives a `run_finished` by itself, whose error is `StoreError` if the journal is damaged.
        The events that withdraw a run which was never stored can have the `seq` 0.

        A cursor is safe as the id of a server-sent event. Two watchers may get different cursors
        for one event.

        Args:
            after: The cursor of the last event that you have.

        Raises:
            KeyError: There is no such conversation, or it is deleted meanwhile.
            ValueError: `after` is no cursor.
        """
        return watch(self.store, id, after)

    async def send(self, id: str, text: Prompt, *, prompt_id: str | None = None) -> None:
        """Steer the last turn. The text is stored when this returns.

        A turn that has just been answered goes on, and so does one that waits only for calls in the
        background. One that is otherwise paused, or asleep, cancelled or failed, keeps the text for
        when it is resumed.

        Args:
            prompt_id: A text whose id the conversation has already is ignored.

        Raises:
            KeyError: There is no such conversation.
        """
        check_input_id(prompt_id, "prompt_id")
        command = Send(uuid4().hex if prompt_id is None else prompt_id, prompt_blocks(text))

        async def when_stopped(turn: HeldTurn) -> None:
            if not turn.conversation.turn.journal.turns:
                raise KeyError(id)
            await self._steer(turn, command)

        if await self._act(id, lambda turn: self._post(turn, command), when_stopped):
            await self._wake(id)

    async def approve(
        self, id: str, call_id: str, *, by: str | None = None, input: dict[str, Any] | None = None
    ) -> None:
        """Let a pending call run, as `decide` does. `input` takes the place of its arguments."""
        await self.decide(id, Decision(call_id, "approve", by=by, input=input))

    async def deny(self, id: str, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuse a pending call, as `decide` does. The model is given `reason`."""
        await self.decide(id, Decision(call_id, "deny", reason, by))

    async def answer(self, id: str, call_id: str, value: Any, *, by: str | None = None) -> None:
        """Answer a question, or give the result of an external call, as `decide` does."""
        await self.decide(id, Decision(call_id, "answer", value, by))

    async def time_out(self, id: str, call_id: str, *, by: str | None = None) -> None:
        """End a wait now as its deadline would, so that a test need not wait for that."""
        await self.decide(id, Decision(call_id, "time_out", by=by))

    async def decide(
        self, id: str, *decisions: Decision, client_tools: Definitions | None = None
    ) -> None:
        """Store decisions, all or none, and have the turn go on.

        Of two decisions on one call, from whatever processes, exactly one succeeds. The other
        raises `TooLate`, as does one after a deadline or a `cancel`. A wrong id, kind or value
        raises a plain `ValueError`.

        Args:
            client_tools: They take the place of those that the turn has, as given to `start`.
        """
        if not decisions:
            return
        tools = None if client_tools is None else client_definitions(client_tools)
        command = Decide(uuid4().hex, list(map(as_json, decisions)), time(), tools)
        deadline: float | None = None
        is_running = False

        async def when_active(_: StoredTurn) -> bool:
            nonlocal deadline, is_running
            turn = await require_turn(self.store.turns, id)
            if _is_waiting(command, turn):
                return True  # the store has repeated a write whose answer was lost
            conversation = await self.store.read(id)
            journal = conversation.turn.journal
            posted = _commands.decode(turn.commands)
            if _commands.has_cancel(posted, journal):
                raise TooLate(f"The turn of {id!r} is being cancelled, so no call waits.")
            conversation.turn.extend(_commands.missing_entries(posted, journal))
            deadline = deadline or journal.next_deadline
            is_running = _commands.concerns_a_running_call(command, journal)
            conversation.turn.extend(_commands.entries_of(command, journal))
            return await self._post(turn, command, posted=turn.posted, length=turn.length)

        async def when_stopped(turn: HeldTurn) -> None:
            journal = turn.conversation.turn.journal
            if not journal.entries:
                raise ValueError(f"Conversation {id!r} is unknown, so no call of it waits.")
            entries = _commands.entries_of(command, journal)
            await turn.submit(entries, queue=self._queue_of(turn.stored), wakes_a_pause=True)

        if await self._act(id, when_active, when_stopped):
            await self._wake(id)
            if is_running or (deadline is not None and deadline <= time()):
                await self._confirm(id, command)

    async def _confirm(self, id: str, command: Decide) -> None:
        """Raise if a call was closed while its decision was on the way to the turn's holder."""
        give_up = anyio.current_time() + self.store.turns.lease_seconds * 2
        while True:
            turn = await require_turn(self.store.turns, id)
            conversation = await self.store.read(id)
            if all(map(conversation.has_recorded, command.decisions)):
                return
            list(_commands.entries_of(command, conversation.turn.journal))  # raises once it has
            if not turn.is_held:
                return  # whoever takes the turn reads its commands before anything expires
            if anyio.current_time() > give_up:
                return  # the holder runs nothing, as when it has made the decision itself
            await anyio.sleep(RETRY_SECONDS)

    async def cancel(self, id: str) -> None:
        """End a turn that is queued, running, asleep or paused, and return once it has stopped.

        It does nothing to any other. A prompt that was queued behind the turn then begins. With
        none, `start` can resume the cancelled turn.
        """
        command = Cancel(uuid4().hex)
        target: StoredTurn | None = None  # the row for which the command was first posted

        # The store repeats a posting whose answer was lost, and by then the first may have ended
        # its turn. So a posting names the row's length, and a refused one spares any later turn.
        async def when_active(turn: StoredTurn) -> bool:
            nonlocal target
            if target and await self._has_ended(target, turn):
                return True
            target = target or turn
            return await self._post(turn, command, length=turn.length)

        async def when_stopped(turn: HeldTurn) -> None:
            if turn.can_go_on and not (target and await self._has_ended(target, turn.stored)):
                await _despite_cancellation(turn.stop_now)

        await self._act(id, when_active, when_stopped)
        await self._wait_until_stopped(id, command)

    async def wait(self, id: str) -> Conversation:
        """Wait until the turn is answered, paused, cancelled or failed, and `read` it.

        It waits for the turns of queued prompts too.
        """
        turn = await require_turn(self.store.turns, id)
        if turn.is_active:
            async with aclosing(self.watch(id, format_cursor(turn.key, turn.head))) as events:
                async for _ in events:
                    pass
        return await self.read(id)

    async def read(self, id: str) -> Conversation:
        """The conversation as it is now, with all that was sent and decided. It cannot be changed.

        Raises `KeyError` if there is none.
        """
        turn = await require_turn(self.store.turns, id)
        return await read_conversation(self.store, id, turn)

    async def queued_prompts(self, id: str) -> list[str]:
        """The text of each prompt that waits for the turn to end. Raises as `read` does."""
        journal = (await self.read(id)).turn.journal
        return [content_text(prompt.content) for prompt in journal.queued]

    async def _wake(self, id: str) -> None:
        """The turn is active, so see to it that a worker has it or takes it."""

    def _hand_over(self, id: str, turn: HeldTurn, holding: AsyncExitStack) -> bool:
        """Offer a queued turn and its lease to a worker here, and say whether that has taken it."""
        return False

    def _queue_of(self, turn: StoredTurn) -> str:
        """The queue in which a turn goes on after steering or a decision."""
        return self._queue

    def _hold(self, id: str) -> AbstractAsyncContextManager[HeldTurn]:
        return hold(self.store, id, queue=self._queue, keep_events=self._keep_events)

    async def _act(
        self,
        id: str,
        when_active: Callable[[StoredTurn], Awaitable[bool]],
        when_stopped: Callable[[HeldTurn], Awaitable[None]],
    ) -> bool:
        """Call the function that fits the turn's state, and say whether the turn needs `_wake`.

        `when_active` gets the row without its commands, and returns `False` if that is out of date.
        """
        turns = self.store.turns
        # Another caller lets go in a moment, and the lease of a dead one expires.
        give_up = anyio.current_time() + turns.lease_seconds * 1.2
        while True:
            turn = await read_turn(turns, id, commands=False)
            if turn and turn.is_active:
                if await when_active(turn):
                    return True
                continue
            async with AsyncExitStack() as stack:
                try:
                    held = await stack.enter_async_context(self._hold(id))
                except ConversationBusy:
                    if anyio.current_time() > give_up:
                        raise
                    await anyio.sleep(RETRY_SECONDS)
                    continue
                if not held.stored.is_active:
                    await when_stopped(held)
                    return held.stored.is_active and not self._hand_over(id, held, stack)

    async def _wait_until_stopped(
        self, id: str, command: Command, *, first: int | None = None
    ) -> None:
        """Wait until a command that cancels is handled, and handle it if no worker has the turn.

        Args:
            first: Wait only for the turn that began at this position.
        """

        def is_unhandled(turn: StoredTurn) -> bool:
            return first in (None, turn.first) and _is_waiting(command, turn)

        while (turn := await read_turn(self.store.turns, id)) and is_unhandled(turn):
            if not turn.is_held:  # it is queued or asleep, or its worker has died
                with suppress(ConversationBusy):
                    async with self._hold(id) as held:
                        if is_unhandled(held.stored):
                            await _despite_cancellation(held.stop_now)
                    return
            await anyio.sleep(RETRY_SECONDS)

    async def _post(
        self,
        turn: StoredTurn,
        command: Command,
        *,
        posted: int | None = None,
        length: int | None = None,
    ) -> bool:
        """Store a command for an active turn, and say whether the store has taken it."""
        turns = self.store.turns
        # Words for the model can wait until the model is back.
        is_words = isinstance(command, Send) or (
            isinstance(command, Start) and not command.prompt.interrupts
        )
        posting = Posting(turn.key, _commands.encode(command), posted, length, wakes=not is_words)
        if not await turns.post(posting):
            return False
        turns.service(Poller).report_posted(turn.key, turn.posted + 1)
        return True

    async def _has_ended(self, earlier: StoredTurn, now: StoredTurn) -> bool:
        """Whether a turn has been answered, cancelled or failed between two reads of its row."""
        if (now.key, now.first) != (earlier.key, earlier.first):
            return True
        batches = _batches.decode(await self.store.turns.events(now.key, earlier.head))
        endings = (batch.events[-1] for batch in batches if batch.stops)
        return any(last.type == "run_finished" and last.outcome != "paused" for last in endings)

    async def _has_prompt(self, id: str, prompt_id: str | None) -> bool:
        if prompt_id is None:
            return False
        return (await self.read(id)).turn.journal.has_input(prompt_id)


def watch_in_batches(runs: RunsLike, id: str, after: str | None) -> AsyncGenerator[list[Watched]]:
    """What `runs.watch` yields, in lists of the events that are ready together. None is empty.

    An application's own `watch`, in a subclass or another `RunsLike`, gives lists of one.
    """
    if isinstance(runs, Caller) and getattr(runs.watch, "__func__", None) is Caller.watch:
        return watch_batches(runs.store, id, after)
    return _one_by_one(runs.watch(id, after))


async def _one_by_one(items: AsyncGenerator[Watched]) -> AsyncGenerator[list[Watched]]:
    async with aclosing(items):
        async for item in items:
            yield [item]


async def _despite_cancellation(write: Callable[[], Awaitable[None]]) -> None:
    """Make several writes in a task that no cancellation reaches. Cancellation waits for it."""
    ended = anyio.Event()
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            await write()
        except BaseException as error:
            errors.append(error)
        ended.set()

    spawn_detached(run, name="fanloop cancel")
    await wait_through_cancellation(ended)
    if errors:
        raise errors[0]


def _is_waiting(command: Command, turn: StoredTurn) -> bool:
    return any(each.id == command.id for each in _commands.decode(turn.commands))
