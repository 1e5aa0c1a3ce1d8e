"""The workflow: run the conversation, and while calls wait, wait for decisions.

Running workflows are replayed against this code. So a change to what it schedules needs
`workflow.patched`, and the fields of `Job` and `SentDecision` are a wire format.
"""

import asyncio
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

RUN_ACTIVITY = "fanloop.run"
DECIDE_ACTIVITY = "fanloop.decide"
CANCEL_ACTIVITY = "fanloop.cancel"
GIVE_UP_ACTIVITY = "fanloop.give_up"
BAD_DECISION = "BadDecision"  # the type of the error that refuses a decision
HELD = "TurnHeld"  # the type of the error with which a paused activity gives its worker up

# A patch. Workflows that predate it end without recording a cancel or a lost worker in the store.
_ENDS_ITS_TURN = "ends-its-turn"
_UNLIMITED = 0  # attempts


@dataclass(frozen=True)
class Job:
    """A workflow's input: which conversation to run, and how patiently."""

    conversation_id: str
    heartbeat_timeout: float
    attempts: int
    pending: list[str] | None = None  # set where a paused workflow continues as new


@dataclass(frozen=True)
class SentDecision:
    """A `Decision` as it arrives. Any `kind` decodes, so that a wrong one gets a clear error."""

    call_id: str
    kind: str
    value: Any = None


# The sandbox would import all of fanloop again for each run, and this class calls only Temporal.
@workflow.defn(name="fanloop", sandboxed=False)
class AgentWorkflow:
    """Owns the order of one conversation's activities. It holds only ids: the rest is stored."""

    @workflow.init
    def __init__(self, job: Job) -> None:
        self._job = job
        self._pending = job.pending or []
        self._due = job.pending is None  # the journal has changed since it was last run
        self._ended = False
        self._turn_is_over = False
        self._activity_lock = asyncio.Lock()  # activities take turns, as each needs the lease

    @workflow.run
    async def run(self, job: Job) -> None:
        """Run until no call waits. A cancelled workflow ends once its turn has stopped."""
        try:
            while self._due or self._pending:
                await workflow.wait_condition(lambda: self._due or self._should_continue_as_new())
                if not self._due:
                    workflow.continue_as_new(replace(job, pending=self._pending))
                async with self._activity_lock:
                    await self._run_turn()
                if self._cancelled():
                    raise asyncio.CancelledError
        except (ActivityError, asyncio.CancelledError) as error:
            await self._end()
            if isinstance(error, ActivityError) and not self._cancelled():
                raise error.cause or error from None
            if not self._turn_is_over and workflow.patched(_ENDS_ITS_TURN):
                await self._execute(CANCEL_ACTIVITY, attempts=_UNLIMITED)
            raise asyncio.CancelledError from None
        await self._end()

    @workflow.signal
    def resume(self) -> None:
        """Run again: the conversation has been changed in the store."""
        self._due = True

    @workflow.update
    async def settled(self) -> bool:
        """Wait until the run has paused (true) or ended (false)."""
        await workflow.wait_condition(lambda: self._ended or self._paused())
        return not self._ended

    @workflow.update
    async def decide(self, decision: SentDecision) -> None:
        """Store a decision, and run again. One that comes during a run waits for the pause."""
        async with self._activity_lock:
            if self._ended or self._cancelled():
                message = f"Call {decision.call_id!r} cannot be decided: the run has ended."
                raise ApplicationError(message, type=BAD_DECISION)
            try:
                await self._execute(DECIDE_ACTIVITY, decision, attempts=self._job.attempts)
            except ActivityError as error:
                raise error.cause or error from None
            self._due = True

    @decide.validator
    def _validate(self, decision: SentDecision) -> None:
        # An update that its validator refuses leaves nothing in the history.
        if decision.kind not in ("approve", "deny", "answer"):
            raise ApplicationError(
                f"kind is approve, deny or answer, not {decision.kind!r}.", type=BAD_DECISION
            )
        # `_pending` is current only during a pause. Otherwise the activity checks the journal.
        if self._paused() and decision.call_id not in self._pending:
            message = (
                f"Call {decision.call_id!r} is unknown or already decided. "
                f"Pending: {self._pending}."
            )
            raise ApplicationError(message, type=BAD_DECISION)

    async def _run_turn(self) -> None:
        self._due = False
        self._turn_is_over = False
        try:
            pending = await self._execute(RUN_ACTIVITY, attempts=self._job.attempts)
        except ActivityError as error:
            if self._cancelled() or not workflow.patched(_ENDS_ITS_TURN):
                raise
            if isinstance(error.cause, ApplicationError) and error.cause.type == HELD:
                self._due = True  # the last attempt was unpaused before it had stopped
                return
            is_recorded = isinstance(error.cause, ApplicationError) and error.cause.non_retryable
            if not is_recorded:
                await self._execute(GIVE_UP_ACTIVITY, attempts=_UNLIMITED)
            # Callers hear of a failure before the workflow does, and may have started another turn.
            if not self._due:
                raise
            return
        if pending is None:  # the turn was handed on, and a new activity begins with all attempts
            self._due = True
        else:
            self._pending = pending
            self._turn_is_over = not pending

    def _paused(self) -> bool:
        return bool(self._pending) and not (self._due or self._activity_lock.locked())

    def _cancelled(self) -> bool:
        return workflow.cancellation_reason() is not None

    def _should_continue_as_new(self) -> bool:
        return workflow.info().is_continue_as_new_suggested() and workflow.all_handlers_finished()

    async def _end(self) -> None:
        self._ended = True
        await workflow.wait_condition(workflow.all_handlers_finished)

    async def _execute(self, activity: str, *arguments: object, attempts: int) -> Any:
        job = self._job
        return await workflow.execute_activity(
            activity,
            args=[job.conversation_id, *arguments],
            # Temporal requires this timeout, but the agent's budget and limits bound a run.
            start_to_close_timeout=timedelta(days=365),
            heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
            retry_policy=RetryPolicy(
                maximum_interval=timedelta(minutes=1), maximum_attempts=attempts
            ),
            # A cancelled workflow must not end before the journal says that its tools stopped.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
