"""A Temporal worker for turns, and the chores that it does beside them."""

import asyncio
from datetime import timedelta
from logging import WARNING
from typing import Any

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError
from temporalio.worker import Worker

from .. import Agent, StoreError
from .._log import log
from ..runs._held import KEEP_EVENTS, MAX_EVENTS, Resume
from ..runs._pruning import prune
from ..runs._sleeps import RETRY_FOR
from ..stores import Store
from ..stores._turn_store import Lane
from ._activities import FOR_EVER, GRACE, Activities
from ._dispatcher import Dispatcher
from ._workflow import AgentWorkflow

_SHORTEST_CHORE_INTERVAL = 0.2
_LONGEST_CHORE_INTERVAL = 15
_STRAYS_AT_ONCE = 100


def create_worker(
    client: Client,
    store: Store,
    task_queue: str,
    run: Agent[None, Any] | Resume,
    *,
    grace: float | None = None,
    retry_for: float = RETRY_FOR,
    keep_events: float = KEEP_EVENTS,
    max_events: int = MAX_EVENTS,
    **options: Any,
) -> Worker:
    """A Temporal worker for the turns of `task_queue`. When it shuts down, it hands them on.

    Args:
        run: An agent, or `async run(id, conversation)`, which must resume the conversation as
            `agent.run(conversation=conversation)` does. It is called again after each pause and
            each failed attempt.
        grace: Seconds that running side effects get at a shutdown. The default is the option
            `graceful_shutdown_timeout`, or else 20.
        retry_for: As for `Runs`, and `keep_events` and `max_events` likewise.
        options: Those of `temporalio.worker.Worker`.
    """
    if grace is None:
        grace = options.get("graceful_shutdown_timeout", timedelta(seconds=GRACE)).total_seconds()
    dispatcher = Dispatcher(client, task_queue)
    activities = Activities(
        store=store,
        queue=dispatcher.queue,
        run=run,
        grace=grace,
        retry_for=retry_for,
        keep_events=keep_events,
        max_events=max_events,
    )
    return TurnWorker(dispatcher, activities, **options)


class TurnWorker(Worker):
    """While it runs, it also prunes old events and looks for stray turns.

    A turn is stray if it is due in the store and no workflow is at work on it. That happens when a
    caller dies between its write and its signal, when a workflow is terminated or cancelled, and
    when a deadline was set through `store.open`.
    """

    def __init__(self, dispatcher: Dispatcher, activities: Activities, **options: Any) -> None:
        grace = timedelta(seconds=min(activities.grace, FOR_EVER))
        options.setdefault("graceful_shutdown_timeout", grace)
        # A cancel or a pause reaches an activity only in the answer to a heartbeat.
        options.setdefault("max_heartbeat_throttle_interval", timedelta(seconds=2))
        # A workflow's next step is first offered to its last worker, which may just have stopped.
        options.setdefault("sticky_queue_schedule_to_start_timeout", timedelta(seconds=1))
        ours = [activities.run, activities.decide, activities.cancel, activities.give_up]
        options["workflows"] = [AgentWorkflow, *options.get("workflows", ())]
        options["activities"] = [*ours, *options.get("activities", ())]
        super().__init__(dispatcher.client, task_queue=dispatcher.task_queue, **options)
        self._dispatcher = dispatcher
        self._turns = activities

    async def run(self) -> None:
        """Work until `shutdown` or a cancellation. Both hand the turns on first."""
        chores = asyncio.create_task(self._do_chores(), name="fanloop chores")
        try:
            await super().run()
        finally:
            chores.cancel()

    async def _do_chores(self) -> None:
        interval = max(self._turns.keep_events / 2, _SHORTEST_CHORE_INTERVAL)
        waiting: dict[str, Lane] = {}
        while True:
            await asyncio.sleep(min(interval, _LONGEST_CHORE_INTERVAL))
            try:
                await prune(self._turns.store)
                waited = waiting
                waiting = await self._waiting_turns()
                # A turn must be seen waiting twice, since its signal may still be on its way.
                for id in waiting.keys() & waited:
                    await self._adopt_if_stray(id, waiting[id])
            except (StoreError, RPCError) as error:
                log(WARNING, "chores_failed", error=str(error))

    async def _waiting_turns(self) -> dict[str, Lane]:
        turns = self._turns.store.turns
        queue = self._dispatcher.queue
        look = await turns.look(queue, lanes=_STRAYS_AT_ONCE, depth=_STRAYS_AT_ONCE)
        if look.has_turns_to_wake:
            await turns.wake(queue)
        return {turn.id: turn.lane for turn in look.turns}

    async def _adopt_if_stray(self, id: str, lane: Lane) -> None:
        workflow = await self._dispatcher.describe(id)
        if workflow is None:
            await self._dispatcher.wake(id, lane)
        elif workflow.status is WorkflowExecutionStatus.TERMINATED:
            await self._turns.caller.cancel(id)
            # A new workflow runs a queued prompt, and keeps a later turn from being cancelled too.
            turn = await self._turns.store.turns.read(id, commands_after=None)
            if turn:
                await self._dispatcher.wake(id, turn.lane)
        else:
            state = workflow.raw_description
            is_busy = state.pending_activities or state.HasField("pending_workflow_task")
            if not (workflow.status is WorkflowExecutionStatus.RUNNING and is_busy):
                await self._dispatcher.wake(id, lane)
