"""The workflow: run the conversation, and while calls wait, wait for decisions or a deadline.

Running workflows are replayed against this code. So a change to what it schedules needs
`workflow.patched`, and the fields of its dataclasses and typed dicts are a wire format.
"""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict, cast

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

RUN_ACTIVITY = "fanloop.run"
DECIDE_ACTIVITY = "fanloop.decide"
CANCEL_ACTIVITY = "fanloop.cancel"
GIVE_UP_ACTIVITY = "fanloop.give_up"
BAD_DECISION = "BadDecision"  # the type of the error that refuses a decision
HELD = "TurnHeld"  # the type of the error with which a paused activity gives its worker up

# Patches, each with what the workflows that predate it do instead.
_ENDS_ITS_TURN = "ends-its-turn"  # they record neither a cancel nor a lost worker in the store
_SETS_TIMERS = "sets-timers"  # they wait for a signal, which a worker's chores send at a deadline
_DECIDES_IN_A_RUN = "decides-in-a-run"  # their updates wait for the run's end
_CONTINUES_WHEN_DUE = "continues-when-due"  # they continue as new only in a pause

_UNLIMITED = 0  # attempts
# Temporal requires a timeout, but the agent's limits and the store's own timeout bound an activity.
_NO_TIMEOUT = timedelta(days=365)
_SHORTEST_TIMER = 0.25  # seconds, so that a worker whose clock is behind is not asked without rest


class Standing(TypedDict):
    """A turn's priority and tenant, as the fields of Temporal's `Priority`."""

    priority_key: int
    fairness_key: str


@dataclass(frozen=True)
class Job:
    """A workflow's input: which conversation to run, and how patiently."""

    conversation_id: str
    heartbeat_timeout: float
    attempts: int
    pending: list[str] | None = None  # set where a paused workflow continues as new
    deadline: float | None = None  # likewise
    standing: Standing | None = None  # set wherever a workflow continues as new


class TimedPause(TypedDict):
    """The ids of the calls that wait, and the Unix time at which the turn is due without them."""

    pending: list[str]
    deadline: float


# How a run has stopped. A list has the ids of the calls that wait. A `Standing` says to run
# again with it, and `None` to run again as before.
RunReport: TypeAlias = list[str] | TimedPause | Standing | None


@dataclass(frozen=True)
class SentDecision:
    """A `Decision` as it arrives. Wrong values decode too, so that they get a clear error."""

    call_id: str
    kind: str
    value: Any = None
    by: Any = None
    input: Any = None


# The sandbox would import all of fanloop again for each run, and this class calls only Temporal.
@workflow.defn(name="fanloop", sandboxed=False)
class AgentWorkflow:
    """Owns the order of one conversation's activities. It holds only ids: the rest is stored."""

    @workflow.init
    def __init__(self, job: Job) -> None:
        self._job = job
        self._pending = job.pending or []
        self._deadline = job.deadline
        self._standing = job.standing
        self._deciding = 0  # updates whose decisions are on their way to the store
        self._due = job.pending is None  # the journal has changed since it was last run
        self._ended = False
        self._turn_is_over = False
        self._activity_lock = asyncio.Lock()  # a run holds it, or an update between two runs

    @workflow.run
    async def run(self, job: Job) -> None:
        """Run until no call waits. A cancelled workflow ends once its turn has stopped."""
        try:
            while not self._has_nothing_left():
                await self._wait_for_work()
                if self._has_nothing_left():
                    break
                job = replace(job, standing=self._standing)
                if not self._due:
                    paused = replace(job, pending=self._pending, deadline=self._deadline)
                    workflow.continue_as_new(paused)
                # Prompts that queue can keep a workflow from ever pausing.
                if self._should_continue_as_new() and workflow.patched(_CONTINUES_WHEN_DUE):
                    workflow.continue_as_new(replace(job, pending=None, deadline=None))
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
    def resume(self, standing: Standing | None = None) -> None:
        """Run again: the conversation has been changed in the store."""
        self._standing = standing or self._standing
        self._due = True

    @workflow.update
    async def settled(self) -> bool:
        """Wait until the run has paused (true) or ended (false)."""
        await workflow.wait_condition(lambda: self._ended or self._paused())
        return not self._ended

    @workflow.update
    async def decide(self, decision: SentDecision) -> None:
        """Store a decision, and run again. A run in progress gets it, and may be waiting for it."""
        is_beside_a_run = self._activity_lock.locked() and workflow.patched(_DECIDES_IN_A_RUN)
        async with nullcontext() if is_beside_a_run else self._activity_lock:
            if self._ended or self._cancelled():
                message = f"Call {decision.call_id!r} cannot be decided: the run has ended."
                raise ApplicationError(message, type=BAD_DECISION)
            self._deciding += 1
            try:
                if is_beside_a_run:
                    await self._decide_locally(decision)
                else:
                    await self._execute(DECIDE_ACTIVITY, decision, attempts=self._job.attempts)
            except ActivityError as error:
                raise error.cause or error from None
            finally:
                self._deciding -= 1
            self._due = True

    @decide.validator
    def _validate(self, decision: SentDecision) -> None:
        # An update that its validator refuses leaves nothing in the history. The activity checks
        # the rest, since only the journal can say why a call no longer waits.
        if decision.kind not in ("approve", "deny", "answer", "time_out"):
            raise ApplicationError(
                f"kind is approve, deny, answer or time_out, not {decision.kind!r}.",
                type=BAD_DECISION,
            )

    async def _decide_locally(self, decision: SentDecision) -> None:
        """A local activity needs none of the slots, which runs that wait for answers may fill."""
        await workflow.execute_local_activity(
            DECIDE_ACTIVITY,
            args=[self._job.conversation_id, decision],
            start_to_close_timeout=_NO_TIMEOUT,
            retry_policy=_retries(self._job.attempts),
        )

    async def _wait_for_work(self) -> None:
        """Wait until the turn is due, or the workflow is to end or to continue as new."""
        timeout = None
        if not self._due and self._deadline is not None and workflow.patched(_SETS_TIMERS):
            timeout = max(self._deadline - workflow.time(), _SHORTEST_TIMER)
        try:
            await workflow.wait_condition(
                lambda: self._due or self._has_nothing_left() or self._should_continue_as_new(),
                timeout=timeout,
            )
        except TimeoutError:
            self._due = True

    async def _run_turn(self) -> None:
        self._due = False
        self._turn_is_over = False
        try:
            report: RunReport = await self._execute(RUN_ACTIVITY, attempts=self._job.attempts)
        except ActivityError as error:
            if self._cancelled() or not workflow.patched(_ENDS_ITS_TURN):
                raise
            if isinstance(error.cause, ApplicationError) and error.cause.type == HELD:
                self._due = True  # the last attempt was unpaused before it had stopped
                return
            is_recorded = isinstance(error.cause, ApplicationError) and error.cause.non_retryable
            if not is_recorded and await self._execute(GIVE_UP_ACTIVITY, attempts=_UNLIMITED):
                self._due = True  # a prompt was queued behind the turn
            # Callers hear of a failure before the workflow does, and may have started another turn.
            if not self._due:
                raise
            return
        self._deadline = None
        if isinstance(report, list):
            self._pending = report
            self._turn_is_over = not report
        elif report and "deadline" in report:
            pause = cast(TimedPause, report)
            self._pending = pause["pending"]
            self._deadline = pause["deadline"]
        else:  # the turn was handed on, and a new activity begins with all attempts
            self.resume(report)

    def _has_nothing_left(self) -> bool:
        return self._deadline is None and not (self._due or self._pending or self._deciding)

    def _paused(self) -> bool:
        is_busy = self._due or self._deciding or self._activity_lock.locked()
        return bool(self._pending) and not is_busy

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
            start_to_close_timeout=_NO_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
            retry_policy=_retries(attempts),
            priority=Priority(**self._standing) if self._standing else Priority.default,
            # A cancelled workflow must not end before the journal says that its tools stopped.
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


def _retries(attempts: int) -> RetryPolicy:
    return RetryPolicy(maximum_interval=timedelta(minutes=1), maximum_attempts=attempts)
