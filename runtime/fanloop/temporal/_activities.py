"""The activities. Each finds the turn in the store, so a retry anywhere goes on from there."""

import asyncio
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from logging import ERROR
from time import time
from typing import Any, cast

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from .. import Agent, Conversation, ConversationBusy, Decision, StoreError
from .._log import log
from .._settings import require_at_least
from ..runs._caller import Caller
from ..runs._held import HeldTurn, Resume, hold
from ..runs._reading import read_turn
from ..runs._runs import as_resume
from ..stores import Store
from ..stores._turn_store import StoredTurn, is_damage
from ._dispatcher import standing_of
from ._failures import failure, may_pass, unknown_conversation
from ._workflow import (
    BAD_DECISION,
    CANCEL_ACTIVITY,
    DECIDE_ACTIVITY,
    GIVE_UP_ACTIVITY,
    HELD,
    RUN_ACTIVITY,
    RunReport,
    SentDecision,
    TimedPause,
)

GRACE = 20
FOR_EVER = 10**9  # seconds, since neither JSON nor a timedelta can say infinity
_HEARTBEAT_SECONDS = 0.25  # Temporal's worker throttles heartbeats further
_BUSY_SECONDS = 0.1
_AT_ONCE = timedelta(milliseconds=1)


class Activities:
    """What a worker does for the workflow. Nothing is kept between two activities.

    Attributes:
        caller: Acts on turns without waking their workflows.
    """

    def __init__(
        self,
        *,
        store: Store,
        queue: str,
        run: Agent[None, Any] | Resume,
        grace: float,
        retry_for: float,
        keep_events: float,
        max_events: int,
    ) -> None:
        require_at_least(0, grace=grace, retry_for=retry_for)
        require_at_least(1, max_events=max_events)
        self.caller = Caller(store, queue=queue, keep_events=keep_events)
        self.store = store
        self.grace = grace
        self.keep_events = keep_events
        self._queue = queue
        self._resume = as_resume(run)
        self._hold = partial(
            hold,
            store,
            queue=queue,
            grace=grace,
            retry_for=min(retry_for, FOR_EVER),
            keep_events=min(keep_events, FOR_EVER),
            max_events=int(min(max_events, sys.maxsize)),
        )

    @activity.defn(name=RUN_ACTIVITY)
    async def run(self, id: str) -> RunReport:
        """Work until the turn stops, and report which calls wait, and until when.

        A turn that is handed on, falls asleep or has a queued prompt behind it is to be run again,
        and the next activity reports the end of a sleep as a deadline. A failure that is not to be
        retried means that the turn has failed, or that its conversation cannot be read.
        If an operator pauses the activity, it hands the turn on and fails with `HELD`.
        """
        async with _attempt():
            while not activity.is_worker_shutdown():
                stored = await self._read_turn(id)
                if stored.queue not in ("", self._queue):
                    return []  # the conversation has moved on to other workers
                if stored.is_active and stored.wake is not None and stored.wake > time():
                    return TimedPause(pending=[], deadline=stored.wake)
                # Most signals bring no work, and a lease would be in the way of other callers.
                if not _may_be_due(stored):
                    conversation = await self.store.read(id)
                    due_at = conversation.turn.journal.due_at
                    if due_at is None or due_at > time():
                        return _report(conversation)
                with suppress(ConversationBusy):
                    async with self._hold(id) as turn:
                        return await self._take(id, turn)
                # A caller soon releases its lease, and a dead worker's lease expires.
                await asyncio.sleep(_BUSY_SECONDS)
        return None

    @activity.defn(name=DECIDE_ACTIVITY)
    async def decide(self, id: str, sent: SentDecision) -> None:
        """Record a decision that came as a workflow update, and has passed its validator."""
        async with _attempt():
            await self._read_turn(id)
            try:
                kind = cast(Any, sent.kind)
                decision = Decision(sent.call_id, kind, sent.value, by=sent.by, input=sent.input)
                # An earlier attempt may have stored the decision, and died before reporting that.
                is_retry = activity.info().attempt > 1
                if is_retry and (await self.caller.read(id)).has_recorded(decision):
                    return
                await self.caller.decide(id, decision)
            except (TypeError, ValueError) as error:
                raise ApplicationError(str(error), type=BAD_DECISION, non_retryable=True) from None

    @activity.defn(name=CANCEL_ACTIVITY)
    async def cancel(self, id: str) -> None:
        """End the turn of a workflow that was cancelled while no worker had that turn."""
        async with _attempt():
            await self.caller.cancel(id)

    @activity.defn(name=GIVE_UP_ACTIVITY)
    async def give_up(self, id: str) -> bool:
        """End a turn whose last attempt could not record its failure. Says if another follows."""
        async with _attempt(), self._hold(id, wait=True) as turn:
            if turn.stored.is_active:
                log(ERROR, "turn_given_up", conversation=id)
                await turn.fail("WorkerLost")
        return turn.stored.is_active

    async def _read_turn(self, id: str) -> StoredTurn:
        turn = await read_turn(self.store.turns, id)
        if turn is None:
            raise unknown_conversation(self.store, id)
        return turn

    async def _take(self, id: str, turn: HeldTurn) -> RunReport:
        journal = turn.conversation.turn.journal
        turns_before = len(journal.turns)
        if turn.stored.is_active or turn.is_due or (_may_be_due(turn.stored) and turn.can_go_on):
            await self._supervise(turn, self._work(id, turn))
        else:
            await turn.set_timer()
        if not turn.stored.is_active:
            return _report(turn.conversation)
        details = activity.cancellation_details()
        if details and details.cancel_requested and len(journal.turns) > turns_before:
            return []  # the turn is over, so the workflow must not cancel the one that follows
        if details and details.paused:
            # Temporal holds back only the retries of a paused activity. After a result, the
            # workflow would schedule a new activity, which is not paused.
            raise ApplicationError(
                "The turn is held until its activity is unpaused.",
                type=HELD,
                next_retry_delay=_AT_ONCE,
                category=ApplicationErrorCategory.BENIGN,
            )
        return standing_of(turn.stored.lane)

    async def _work(self, id: str, turn: HeldTurn) -> None:
        attempt = activity.info().attempt
        policy = activity.info().retry_policy
        # A pause counts as an attempt, even beyond the maximum. A maximum of 0 means no limit.
        is_last_attempt = policy is not None and 0 < policy.maximum_attempts <= attempt

        def may_retry(error: Exception) -> bool:
            return not is_last_attempt and may_pass(error, turn.conversation)

        if attempt > 1 and turn.conversation.status == "answered":
            # The last attempt failed in what the user's function does with the answer.
            try:
                await self._resume(id, turn.conversation)
            except Exception as raised:
                if may_retry(raised):
                    raise
                log(ERROR, "turn_failed", raised, conversation=id, error=type(raised).__name__)
        if error := await turn.work(self._resume, may_retry):
            raise failure(error, retry=False) from None

    async def _supervise(self, turn: HeldTurn, work: Coroutine[Any, Any, None]) -> None:
        """Do `work`, and turn a cancellation of the activity into a cancel or a suspension.

        `work` gets a task of its own, since cancelling it directly would cut side effects short.
        """

        async def suspend_at_shutdown() -> None:
            await activity.wait_for_worker_shutdown()
            turn.suspend(self.grace)

        working = asyncio.create_task(work, name="fanloop turn")
        shutdown = asyncio.create_task(suspend_at_shutdown())
        while not working.done():
            try:
                await asyncio.wait([working])
            except asyncio.CancelledError:
                # Temporal also cancels an activity that has timed out, or is paused or reset.
                details = activity.cancellation_details()
                if details and details.cancel_requested:
                    turn.cancel()
                else:
                    turn.suspend(self.grace)
        shutdown.cancel()
        working.result()


def _may_be_due(turn: StoredTurn) -> bool:
    """Whether the turn is active, or its journal has changed through `store.open`."""
    return turn.is_active or turn.length != turn.entries


def _report(conversation: Conversation) -> RunReport:
    """What to tell the workflow of a turn that has stopped. Raises if it has failed."""
    pending = [call.id for call in conversation.pending]
    due_at = conversation.turn.journal.due_at
    if due_at is not None:
        return TimedPause(pending=pending, deadline=min(due_at, time() + FOR_EVER))
    if conversation.status == "failed":
        raise ApplicationError("The turn has failed.", type=conversation.error, non_retryable=True)
    return pending


@asynccontextmanager
async def _attempt() -> AsyncIterator[None]:
    """Heartbeat during the block, and keep the causes of its errors out of Temporal's history."""
    heartbeat = asyncio.create_task(_heartbeat())
    try:
        yield
    except ApplicationError:
        raise
    except Exception as error:
        is_final = isinstance(error, StoreError) and is_damage(error)
        raise failure(error, retry=not is_final) from None
    finally:
        heartbeat.cancel()


async def _heartbeat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(_HEARTBEAT_SECONDS)
