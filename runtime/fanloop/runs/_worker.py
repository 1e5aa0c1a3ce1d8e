"""Takes the turns that are due, as many at a time as it may, and hands them on when it stops."""

import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from logging import ERROR, WARNING

import anyio

from .. import ConversationBusy, StoreError
from .._async import spawn_detached
from .._event_loop import wait_through_cancellation
from .._log import log
from .._request.admission.permit import ADMISSION
from ..stores import Store
from ..stores._turn_store import DueTurn, Lane, Presence
from ._held import HeldTurn, Resume
from ._poller import Poller
from ._pruning import prune
from ._sharing import TenantShares, WorkerShares, fitting, places_for

_LOOK_SECONDS = 0.2  # for turns that other processes have queued or left
_LONGEST_PRUNING_INTERVAL = 30
_AT_ONCE = 32  # turns that one look takes, so that workers which start together all get some
_HURRY = 8  # looks are this much more frequent while turns wait, and there is room for them
_PRESENCE_SECONDS = 15  # after which other workers leave no turns to one that has fallen silent
_REPORT_SECONDS = 1  # between counts of the turns that wait at a rate limit
_GIVEN_UP = "WorkerLost"

Holding = AbstractAsyncContextManager[HeldTurn]


@asynccontextmanager
async def _held_already(turn: HeldTurn, holding: AsyncExitStack) -> AsyncIterator[HeldTurn]:
    async with holding:
        yield turn


class Worker:
    """Owns the tasks that work on turns in this process.

    The block of an entered `Runs` starts it, and waits for it to stop. Its tasks are outside that
    block's cancel scopes, since a cancellation must hand turns on and not cancel them.
    """

    def __init__(
        self,
        *,
        store: Store,
        queue: str,
        hold: Callable[[str], Holding],
        resume: Resume,
        grace: float,
        max_turns: int,
        agent_priority: int,
        attempts: int,
        keep_events: float,
    ) -> None:
        self._store = store
        self._turn_store = store.turns
        self._queue = queue
        self._hold = hold
        self._resume = resume
        self._grace = grace
        self._max_turns = int(min(max_turns, 2**31))
        self._agent_priority = agent_priority
        self._attempts = attempts
        self._pruning_interval = min(max(keep_events / 2, _LOOK_SECONDS), _LONGEST_PRUNING_INTERVAL)
        self._turns: dict[str, HeldTurn | None] = {}  # `None` until its lease is ours
        self._background: set[str] = set()  # those of them with a priority below 0
        self._resting: set[str] = set()  # turns that were just interrupted, and wait a while
        self._suspect: str | None = None  # the turn that is having its last try
        self._tenants = TenantShares()
        self._workers = WorkerShares()
        self._has_backlog = False
        self._is_line_empty = False  # as the last look has left it
        self._look_again = anyio.Event()
        self._searching = anyio.CancelScope()
        self._stopping = anyio.Event()
        self._stopped = anyio.Event()

    def start(self) -> None:
        spawn_detached(self._main, name="fanloop worker")

    def wake(self) -> None:
        """A turn is due."""
        self._look_again.set()

    def take_over(self, id: str, turn: HeldTurn, holding: AsyncExitStack) -> bool:
        """Work on a turn that a caller has just queued, under the lease that is on `holding`.

        That saves two commits and a load. It is refused where the turn might pass others in the
        line, or be another worker's share.
        """
        is_wanted = (
            self._is_line_empty
            and self._turn_store.service(Poller).is_alone
            and self._has_place_for(turn.stored.priority)
            and turn.stored.queue == self._queue
            and not (id in self._turns or id in self._resting or self._stopping.is_set())
        )
        if is_wanted:
            lane = turn.stored.lane
            self._tenants.add(lane.tenant)
            self._turns[id] = turn
            # The turn must not inherit the context variables of its caller.
            self._context.run(self._start, id, lane, _held_already(turn, holding.pop_all()))
        return is_wanted

    async def stop(self) -> None:
        """Hand all turns on. Cancellation waits for that."""
        self._stopping.set()
        self._searching.cancel()
        for turn in self._turns.values():
            if turn:
                turn.suspend(self._grace)
        await wait_through_cancellation(self._stopped)

    async def _main(self) -> None:
        self._context = contextvars.copy_context()
        try:
            async with anyio.create_task_group() as self._tasks:
                with self._searching:
                    async with anyio.create_task_group() as chores:
                        chores.start_soon(self._prune)
                        chores.start_soon(self._stay_present)
                        chores.start_soon(self._search)
                self._attend(0)
        finally:
            self._stopped.set()

    async def _prune(self) -> None:
        while True:
            await anyio.sleep(self._pruning_interval)
            with suppress(StoreError):
                await prune(self._store)

    async def _stay_present(self) -> None:
        """Renew our row before it expires, and whenever its count is out of date."""
        while True:
            reported = self._count_rate_limited()
            self._attend(_PRESENCE_SECONDS, reported)
            with anyio.move_on_after(_PRESENCE_SECONDS / 3):
                while self._count_rate_limited() == reported:
                    await anyio.sleep(_REPORT_SECONDS)

    def _count_rate_limited(self) -> int:
        """Our turns of which a request, if only a sub-agent's, waits for a rate limit."""
        waiting = {each.supervisor for each in self._turn_store.loop.get(ADMISSION).rate_limited()}
        return sum(turn.is_among(waiting) for turn in self._turns.values() if turn)

    def _attend(self, seconds: float, rate_limited: int = 0) -> None:
        self._turn_store.attend(Presence(self._queue, self._max_turns, seconds, rate_limited))

    async def _search(self) -> None:
        while True:
            self._look_again = anyio.Event()
            has_more = False
            try:
                has_more = await self._take_due_turns()
            except StoreError as error:
                log(WARNING, "store_unavailable", error=str(error))
                await anyio.sleep(self._turn_store.lease_seconds)
            with anyio.move_on_after(_LOOK_SECONDS / (_HURRY if has_more else 1)):
                await self._look_again.wait()

    async def _take_due_turns(self) -> bool:
        """Take our share of the turns that are due. Says whether to look again soon."""
        self._has_backlog = True
        claiming = sum(turn is None for turn in self._turns.values())
        room = min(self._max_turns - len(self._turns), _AT_ONCE - claiming)
        if room <= 0:
            self._is_line_empty = False
            return claiming > 0
        # The line still shows the turns that are being claimed, and those that rest.
        depth = _AT_ONCE * (2 + len(self._resting) // _AT_ONCE)
        after = self._tenants.last_served
        look = await self._turn_store.look(self._queue, lanes=_AT_ONCE, depth=depth, after=after)
        if look.has_turns_to_wake:
            await self._turn_store.wake(self._queue)
        is_any_wanted = any(self._has_place_for(turn.priority) for turn in look.turns)
        peers = await self._turn_store.peers(self._queue) if is_any_wanted else []
        due = self._worth_taking(look.turns)
        priorities = {turn.id: self._in_effect(turn.priority) for turn in due}
        # Callers may have handed us turns since `room` was counted.
        room = min(room, fitting(priorities.values(), len(self._turns), self._max_turns))
        self._has_backlog = len(due) > room
        now = anyio.current_time()
        share = self._workers.ours(priorities, len(self._turns), len(self._background), peers, now)
        for turn in self._tenants.choose(due, min(room, share)):
            if self._is_last_try(turn):
                self._suspect = turn.id
            self._turns[turn.id] = None
            self._start(turn.id, turn.lane, self._hold(turn.id))
        has_more = look.has_turns_to_wake or len(due) > min(room, share) or len(due) >= _AT_ONCE
        self._is_line_empty = not has_more
        return look.has_turns_to_wake or (has_more and room > 0)

    def _worth_taking(self, found: list[DueTurn]) -> list[DueTurn]:
        """Leave out the turns that this worker has, or that must wait.

        A turn that kills its worker takes others with it. So last tries are made one at a time, and
        only the guilty turn is given up.
        """
        free = [turn for turn in found if not (turn.id in self._turns or turn.id in self._resting)]
        suspects = [] if self._suspect else list(filter(self._is_last_try, free))
        suspects.sort(key=lambda turn: -turn.priority)  # a background one may find no place
        return [turn for turn in free if not self._is_last_try(turn)] + suspects[:1]

    def _is_last_try(self, turn: DueTurn) -> bool:
        return 0 < turn.tries == self._attempts - 1

    def _start(self, id: str, lane: Lane, holding: Holding) -> None:
        if self._in_effect(lane.priority) < 0:
            self._background.add(id)
        self._tasks.start_soon(self._take, id, lane.tenant, holding, name="fanloop turn")

    async def _take(self, id: str, tenant: str, holding: Holding) -> None:
        has_failed = False
        is_in_line = False
        try:
            async with holding as turn:
                self._turns[id] = turn
                await self._work(id, turn)
                is_in_line = turn.stored.is_active and turn.wake_in is None
        except ConversationBusy:
            pass  # somebody else was first
        except Exception as error:
            has_failed = True
            cause = None if isinstance(error, StoreError) else error
            log(ERROR, "turn_interrupted", cause, conversation=id, error=str(error))
        finally:
            del self._turns[id]
            self._background.discard(id)
            self._tenants.give_back(tenant)
            if self._suspect == id:
                self._suspect = None
        if self._has_backlog or is_in_line:
            self.wake()
        if has_failed:
            self._resting.add(id)
            with anyio.move_on_after(self._turn_store.lease_seconds):
                await self._stopping.wait()
            self._resting.remove(id)

    async def _work(self, id: str, turn: HeldTurn) -> None:
        if self._stopping.is_set() or turn.stored.is_asleep:
            return
        if not turn.is_due:
            await turn.set_timer()
        elif turn.workers_lost >= self._attempts and turn.can_go_on:
            log(ERROR, "turn_given_up", conversation=id, attempts=self._attempts)
            await turn.fail(_GIVEN_UP)
        else:
            await turn.work(self._resume, has_room=lambda: self._has_room(turn.stored.priority))

    def _has_room(self, priority: int) -> bool:
        """Whether any due turn of this priority or above could begin here, even for a last try."""
        return self._has_place_for(priority) and self._suspect is None

    def _has_place_for(self, priority: int) -> bool:
        return len(self._turns) < places_for(self._in_effect(priority), self._max_turns)

    def _in_effect(self, priority: int) -> int:
        """The priority with which a turn's requests will wait at a rate limit."""
        return priority or self._agent_priority
