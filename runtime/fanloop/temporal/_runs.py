"""The engine in which Temporal finds a worker for each turn."""

import asyncio
from collections.abc import Callable
from functools import partial
from logging import ERROR
from typing import Any, Self

import anyio
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.service import RPCError

from .. import Agent, Conversation
from .._async import lone_exception
from .._event_loop import wait_through_cancellation
from .._log import log
from .._settings import require_at_least
from ..runs._caller import Caller
from ..runs._commands import Command
from ..runs._held import KEEP_EVENTS, MAX_EVENTS, Resume
from ..runs._reading import read_turn, require_turn
from ..runs._sleeps import RETRY_FOR
from ..stores import Store
from ._activities import GRACE, Activities
from ._dispatcher import ATTEMPTS, HEARTBEAT_TIMEOUT, Dispatcher
from ._failures import is_unknown_conversation
from ._worker import TurnWorker


class Runs(Caller):
    """Turns that no request owns, on the workers of a Temporal task queue.

    It has the methods of `fanloop.runs.Runs`, and they work from any process that shares the store.
    Inside `async with`, this process is a worker. Leaving the block hands its turns on, and waits
    for that even when cancelled.

    A cancel or an interrupt resets an activity that waits for its next attempt, so the next turn
    starts at once. On a server too old for `temporal activity reset`, that wait runs out first. A
    deadline that was set through `store.open` is noticed within about a minute of its time.

    `LimitReached`, `ModelUnavailable` after `retry_for` and an exception from model middleware are
    not tried again, even inside an exception of yours.

    Temporal's fairness key is a hash of the turn's `tenant`. After an `RPCError`, you can call
    `start(id)` to have the stored turn begin before a worker finds it.

    Args:
        run: An agent, or `async run(id, conversation)`, which must resume the conversation as
            `agent.run(conversation=conversation)` does. With `None`, this process only calls.
        grace: Seconds that running side effects get when the block is left.
        max_turns: How many turns this process works on at once. Further ones wait.
        attempts: How often in a row a run may fail or lose its worker before its turn is given up.
        retry_for: Seconds for which a turn whose model cannot be reached sleeps and is tried again.
        heartbeat_timeout: Seconds of a worker's silence until another takes over. The store's lease
            must have expired too.
        keep_events: Seconds for which the events of a turn that has stopped are kept.
        max_events: About how many events of one conversation are kept.
    """

    def __init__(
        self,
        client: Client,
        store: Store,
        task_queue: str,
        run: Agent[None, Any] | Resume | None = None,
        *,
        grace: float = GRACE,
        max_turns: int = 500,
        attempts: int = ATTEMPTS,
        retry_for: float = RETRY_FOR,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
        keep_events: float = KEEP_EVENTS,
        max_events: int = MAX_EVENTS,
    ) -> None:
        self._dispatcher = Dispatcher(
            client, task_queue, heartbeat_timeout=heartbeat_timeout, attempts=attempts
        )
        super().__init__(store, queue=self._dispatcher.queue, keep_events=keep_events)
        require_at_least(0, grace=grace, retry_for=retry_for)
        require_at_least(1, max_turns=max_turns, max_events=max_events)
        self._new_worker: Callable[[], TurnWorker] | None = None
        if run is not None:
            activities = Activities(
                store=store,
                queue=self._dispatcher.queue,
                run=run,
                grace=grace,
                retry_for=retry_for,
                keep_events=keep_events,
                max_events=max_events,
            )
            slots = int(min(max_turns, 2**31 - 1))
            self._new_worker = partial(
                TurnWorker, self._dispatcher, activities, max_concurrent_activities=slots
            )
        self._working: _Working | None = None

    async def __aenter__(self) -> Self:
        if self._working:
            raise RuntimeError("This Runs is already entered. Enter it once, and share it.")
        if self._new_worker:
            self._working = _Working(self._new_worker())
        return self

    async def __aexit__(self, *_: object) -> None:
        working = self._working
        self._working = None
        if working:
            await working.stop()

    def handle(self, id: str) -> WorkflowHandle[Any, None]:
        """Temporal's handle on the latest workflow of a conversation.

        Each run of the turn is one heartbeating activity. The workflow stays open while the turn is
        paused or asleep, and continues as new when its history grows long. After `cancel` it
        completes normally, and if the last attempt loses its worker it fails with a timeout.
        """
        return self._dispatcher.handle(id)

    async def wait(self, id: str) -> Conversation:
        """Wait until the turn is answered, paused, cancelled or failed, and `read` it.

        Raises Temporal's `WorkflowFailureError` if the workers have another store, and so cannot
        record a failure in this one. Cancellation does nothing to the turn.
        """
        await require_turn(self.store.turns, id)
        with lone_exception():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._raise_if_workers_lack, id)
                conversation = await super().wait(id)
                tasks.cancel_scope.cancel()
        return conversation

    async def _raise_if_workers_lack(self, id: str) -> None:
        try:
            await self.handle(id).result()
        except WorkflowFailureError as error:
            if is_unknown_conversation(error.cause):
                raise
        except RPCError:
            pass  # the store alone says how a turn ends

    async def _wake(self, id: str) -> None:
        turn = await read_turn(self.store.turns, id, commands=False)
        if turn and turn.is_active:
            await self._dispatcher.wake(id, turn.lane)

    async def _wait_until_stopped(
        self, id: str, command: Command, *, first: int | None = None
    ) -> None:
        """After a cancel or an interruption, tell the workflow as well."""
        await super()._wait_until_stopped(id, command, first=first)
        await self._dispatcher.report_cancel(id)
        await self._wake(id)  # a prompt that was queued behind the turn may have no workflow


class _Working:
    """Owns the task of a worker, apart from the task that starts it and may be cancelled."""

    def __init__(self, worker: TurnWorker) -> None:
        self._worker = worker
        self._stopped = anyio.Event()
        self._task = asyncio.create_task(self._run(), name="fanloop worker")

    async def stop(self) -> None:
        """Hand all turns on, even when cancelled. Raises what has ended the worker early."""
        shutdown = asyncio.create_task(self._worker.shutdown())
        try:
            await wait_through_cancellation(self._stopped)
        finally:
            shutdown.cancel()
        self._task.result()

    async def _run(self) -> None:
        try:
            await self._worker.run()
        except Exception as error:
            log(ERROR, "worker_failed", error, task_queue=self._worker.task_queue)
            raise
        finally:
            self._stopped.set()
