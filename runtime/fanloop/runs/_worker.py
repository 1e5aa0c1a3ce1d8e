"""Takes the turns that are due, as many at a time as it may, and hands them on when it stops."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from logging import ERROR, WARNING

import anyio

from .. import ConversationBusy, StoreError
from .._async import spawn_detached
from .._event_loop import wait_through_cancellation
from .._log import log
from ..stores import Store
from ._held import HeldTurn, Resume
from ._pruning import prune

_LOOK_SECONDS = 0.2  # for turns that other processes have queued or left
_LONGEST_PRUNING_INTERVAL = 30
_SPARE = 50  # turns that are looked at beyond those there is room for, since some must wait
_GIVEN_UP = "WorkerLost"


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
        hold: Callable[[str], AbstractAsyncContextManager[HeldTurn]],
        resume: Resume,
        grace: float,
        max_turns: int,
        attempts: int,
        keep_events: float,
    ) -> None:
        self._store = store
        self._turn_store = store.turns
        self._queue = queue
        self._hold = hold
        self._resume = resume
        self._grace = grace
        self._max_turns = max_turns
        self._attempts = attempts
        self._pruning_interval = min(max(keep_events / 2, _LOOK_SECONDS), _LONGEST_PRUNING_INTERVAL)
        self._turns: dict[str, HeldTurn | None] = {}  # `None` until its lease is ours
        self._resting: set[str] = set()  # turns that were just interrupted, and wait a while
        self._suspect: str | None = None  # the turn that is having its last try
        self._has_backlog = False
        self._look_again = anyio.Event()
        self._searching = anyio.CancelScope()
        self._stopping = anyio.Event()
        self._stopped = anyio.Event()

    def start(self) -> None:
        spawn_detached(self._main, name="fanloop worker")

    def wake(self) -> None:
        """A turn is due."""
        self._look_again.set()

    async def stop(self) -> None:
        """Hand all turns on. Cancellation waits for that."""
        self._stopping.set()
        self._searching.cancel()
        for turn in self._turns.values():
            if turn:
                turn.suspend(self._grace)
        await wait_through_cancellation(self._stopped)

    async def _main(self) -> None:
        try:
            async with anyio.create_task_group() as self._tasks:
                with self._searching:
                    async with anyio.create_task_group() as chores:
                        chores.start_soon(self._prune)
                        chores.start_soon(self._search)
        finally:
            self._stopped.set()

    async def _prune(self) -> None:
        while True:
            await anyio.sleep(self._pruning_interval)
            with suppress(StoreError):
                await prune(self._store)

    async def _search(self) -> None:
        while True:
            self._look_again = anyio.Event()
            try:
                await self._take_due_turns()
            except StoreError as error:
                log(WARNING, "store_unavailable", error=str(error))
                await anyio.sleep(self._turn_store.lease_seconds)
            with anyio.move_on_after(_LOOK_SECONDS):
                await self._look_again.wait()

    async def _take_due_turns(self) -> None:
        room = self._max_turns - len(self._turns)
        self._has_backlog = True
        if room <= 0:
            return
        limit = min(self._max_turns + len(self._resting) + _SPARE, 2**31)
        due = await self._turn_store.due(self._queue, int(limit))
        self._has_backlog = len(due) > room
        for id, tries in due:
            if id in self._turns or id in self._resting or len(self._turns) >= self._max_turns:
                continue
            # A turn that kills its worker takes others with it. So last tries are made one at a
            # time, and only the guilty turn is given up.
            if tries and tries == self._attempts - 1:
                if self._suspect:
                    continue
                self._suspect = id
            self._turns[id] = None
            self._tasks.start_soon(self._take, id, name="fanloop turn")

    async def _take(self, id: str) -> None:
        has_failed = False
        try:
            async with self._hold(id) as turn:
                self._turns[id] = turn
                await self._work(id, turn)
        except ConversationBusy:
            pass  # somebody else was first
        except Exception as error:
            has_failed = True
            cause = None if isinstance(error, StoreError) else error
            log(ERROR, "turn_interrupted", cause, conversation=id, error=str(error))
        finally:
            del self._turns[id]
            if self._suspect == id:
                self._suspect = None
        if self._has_backlog:
            self.wake()
        if has_failed:
            self._resting.add(id)
            with anyio.move_on_after(self._turn_store.lease_seconds):
                await self._stopping.wait()
            self._resting.remove(id)

    async def _work(self, id: str, turn: HeldTurn) -> None:
        if not turn.stored.is_active or self._stopping.is_set():
            return
        if turn.workers_lost >= self._attempts and turn.can_go_on:
            log(ERROR, "turn_given_up", conversation=id, attempts=self._attempts)
            await turn.fail(_GIVEN_UP)
        else:
            await turn.work(self._resume)
