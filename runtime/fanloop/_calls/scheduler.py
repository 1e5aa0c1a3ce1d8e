"""Starts a run's calls when they may start, and lets the loop wait for them.

While a reply streams, only its `read_only` calls start, so a discarded reply never has a side
effect. Any other call starts only once its start is durable.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from operator import attrgetter
from time import time
from typing import Any

import anyio
from structlog.contextvars import bind_contextvars

from .._errors import ToolError
from .._event_loop import Flag, TaskGroup
from .._journal.calls import CallState, OpenCall
from .._journal.content import Block, calling_code
from .._journal.entries import Backgrounded, ServerStarted, Started
from .._journal.journal import Journal
from .._journal.repair import is_fresh_id
from .._tools.tool import Tool
from .._tools.toolsets import not_executed
from ..events import CallOutcome, CallTiming, ToolBackgrounded
from .announcer import Announcer
from .environment import Environment
from .execution import Execution, Phase
from .expiry import Expiry
from .gate import Ruling, after_approval, rule_on_new_calls, wait_at_gate
from .plan import SHARED, Access, Plan
from .recorder import OutcomeRecorder
from .slots import NotStarted
from .waits import Waits

_BEHIND_A_STUCK_CALL = "an earlier call timed out but still runs, and they may not overlap."


class Scheduler:
    """Owns the calls of one run, from the reply that asks for them to their entry in the journal.

    The loop waits here once in each round. Background calls go on between those waits.

    Attributes:
        live_tasks: How many calls still have a task, even if they have been given up on.
    """

    def __init__(
        self, environment: Environment, tasks: TaskGroup, caller: Execution | None
    ) -> None:
        self.live_tasks = 0
        self._environment = environment
        self._turn = environment.turn
        self._journal = environment.turn.journal
        self._tasks = tasks
        self._caller = caller
        # A call must not get the variables of whichever task happens to start it.
        self._context = contextvars.copy_context()
        self._context.run(bind_contextvars, run_id=environment.emitter.run_id)
        self._plan: Plan[Execution] = Plan(environment.tools.toolbox.max_parallel)
        self._recorder = OutcomeRecorder(environment)
        self._waits = Waits(environment)
        self._expiry = Expiry(environment)
        self._announcer = Announcer(environment, caller)
        self._executions: dict[str, Execution] = {}  # of the open calls, by id
        self._early: dict[Execution, None] = {}  # offered by a reply that is not yet recorded
        self._round_deadlines: dict[Execution, float] = {}  # when each goes to the background
        self._starting: deque[Execution] = deque()
        self._stuck: Sequence[Execution] = ()  # timed out, but their tools may still be running
        self._has_had_question = False  # from a tool that keeps its run, which then never pauses
        self._has_new_waits = False  # since `_expiry` last looked
        self._takes_offers = True  # every call of this reply so far has started early
        self._is_attended = False  # the loop is in `_attend`, which records and starts calls
        self._is_stopping = False
        self._may_background = True
        self._change: Flag | None = None  # wakes `_attend` or `_stop`

    def __contains__(self, call_id: object) -> bool:
        """Whether this run has taken an open call on."""
        return call_id in self._executions or call_id in self._waits.open

    @property
    def is_busy(self) -> bool:
        """Whether an open call will get on with no further decision."""
        return bool(self._plan.running) or self._waits.is_one_due

    @property
    def held_by(self) -> BaseException | None:
        """The error that keeps the sub-agent of an open call from going on, if one does."""
        settled = (each for each in self._executions.values() if each.phase is Phase.SETTLED)
        return next((each.outcome.exception for each in settled if each.outcome.exception), None)

    def end_round(self, began: float) -> tuple[CallTiming, ...]:
        """Give the next round its room for results, and say when this one's calls ran."""
        self._recorder.renew_room()
        self._takes_offers = True
        return self._recorder.take_timings(began)

    # While a reply streams

    def offer(self, block: Block) -> None:
        """Start a call whose input is whole, if it and all the calls before it allow that."""
        tool = self._environment.tools.toolbox.tool_for(block)
        self._takes_offers = self._takes_offers and self._may_start_early(block, tool)
        if self._takes_offers:
            self._early[self._schedule(block, tool)] = None
            self._advance_unattended()

    def notice_server_effect(self, block: Block) -> None:
        """Store that the server runs a tool, since a crash would lose the reply that says so."""
        self._turn.append(ServerStarted(str(block.get("name"))))
        self._turn.flush_soon()

    async def discard(self) -> None:
        """Stop and forget the calls that were offered, since their reply is not kept."""
        await self._stop(self._early, "discarded")
        self._recorder.forget_early()
        for execution in self._early:
            self._forget(execution)
            if self._plan.is_parked(execution):  # the call's sub-agent had paused
                self._plan.unpark(execution)
        self._early.clear()
        self._recorder.renew_room()
        self._takes_offers = True

    def _may_start_early(self, block: Block, tool: Tool[Any] | None) -> bool:
        call_id = block.get("id")
        if not (tool and tool.read_only and isinstance(block["input"], dict)):
            return False
        if tool.toolset:  # whether an action may run depends on the results before it
            return False
        if tool.is_gated:
            return False
        return is_fresh_id(call_id, self._journal.call_ids) and call_id not in self

    # After the reply

    async def run_calls(self, *, may_background: bool) -> None:
        """Wait until each call of the last reply has a first result, or none can go on."""
        if self._early:
            await self._confirm_early()
        if not self._executions.keys() >= self._journal.calls.keys():
            await self._take_on_new_calls()
        self._may_background = may_background
        if not may_background:
            self._round_deadlines.clear()
        if self._journal.calls:
            await self._attend(until=_is_round_over)
        for execution in self._plan.running:  # the round is over, so these are background calls
            if execution.tool and execution.tool.overlap_in_background:
                self._plan.step_aside(execution)

    async def wait_for_news(self) -> None:
        """Wait until there is a late result or steering for the model, or no call can go on."""
        await self._attend(until=attrgetter("has_held_input"))

    def notice_steering(self) -> None:
        """End any wait, so that the model gets the user's words."""
        self._wake()

    def notice_decisions(self, call_ids: Set[str]) -> None:
        """Let the calls go on that have been decided while the run was working."""
        self._record()
        decided = [self._executions[each] for each in call_ids if each in self._executions]
        for execution in sorted(decided, key=attrgetter("number")):
            if self._plan.is_parked(execution):
                self._reconsider(execution)
            else:
                execution.notice_decisions(call_ids)
        self._wake()

    async def interrupt(self) -> None:
        """Stop every call. Those that a resume can run stay open, and the rest get a result."""
        self._is_stopping = True
        with anyio.CancelScope(shield=True):
            await self._confirm_early()
            await self._stop(list(self._plan.running), "interrupted")
        self._record()
        self._waits.abandon()

    def close(self) -> None:
        """Let go of the calls. They point back here, and a cycle would keep the history alive."""
        self._waits.abandon()
        self._expiry.stop()
        self._environment.toolset_locks.release()
        self._executions.clear()
        self._round_deadlines.clear()
        self._plan.clear()

    async def _confirm_early(self) -> None:
        """Keep the calls that started early only if the journal has them just as they were."""
        calls = self._journal.calls
        if not all(e.call.id in calls and calls[e.call.id].block == e.block for e in self._early):
            await self.discard()
        for execution in self._early:
            if execution.subagents:
                execution.subagents.nest()
        self._recorder.keep_early()
        self._early.clear()
        self._has_new_waits |= self._plan.has_parked

    async def _take_on_new_calls(self) -> None:
        rulings = await rule_on_new_calls(self._environment, self._new_calls())
        for call in self._new_calls():  # a decision may have come during a ruling
            self._take_on(call, rulings.get(call.id))

    def _new_calls(self) -> list[OpenCall]:
        """The open calls that this run has not taken on."""
        return [call for call_id, call in self._journal.calls.items() if call_id not in self]

    def _take_on(self, call: OpenCall, ruling: Ruling) -> None:
        """Schedule an open call of the journal, unless it is a `wait` or must not run again."""
        toolbox = self._environment.tools.toolbox
        block = call.block
        tool = toolbox.tool_for(block)
        if tool is None and block["name"] == "wait" and toolbox.has_wait:
            self._waits.begin(block)
            return
        has_started = call.has_started and call.waits_for != "external"
        if has_started and not (tool and tool.is_resumable and self._journal.may_run_again(call)):
            self._recorder.close_as_unknown(block)
            return

        if call.early_answer and ruling == "external":
            self._turn.append(call.early_answer)
            return

        execution = self._schedule(block, tool)
        # A tool that ended at a question, or whose work is in a sub-agent, was not cut short.
        goes_on = call.wait or call.answers or self._journal.subagents_of(call.id)
        execution.ran_before = has_started and not goes_on
        if call.problem and tool:
            execution.problem = ToolError(call.problem)
        if isinstance(ruling, ToolError):
            execution.problem = ruling
        elif ruling and tool and self._has_its_tool(execution, call):
            self._turn.append(wait_at_gate(self._environment, call.id, tool, ruling))
        if self._must_wait(execution):
            self._park(execution, has_job=call.has_started and call.waits_for == "external")

    def _must_wait(self, execution: Execution) -> bool:
        """Whether a call waits for somebody. An approved one may still need its answer."""
        call = self._journal.calls[execution.call.id]
        tool = execution.tool
        if call.is_edited:
            execution.edit(call.block)
        if call.wait is None:
            has_its_tool = self._has_its_tool(execution, call)
            kind = after_approval(tool) if tool and call.state is CallState.APPROVED else None
            if not (has_its_tool and tool and kind):
                return False
            self._turn.append(wait_at_gate(self._environment, call.id, tool, kind))
        self._has_new_waits = True
        return True

    def _has_its_tool(self, execution: Execution, call: OpenCall) -> bool:
        """If a call's tool has gone or is another one now, the call is set to fail."""
        tools = self._environment.tools
        is_in_doubt = tools.may_change or call.approval_for
        if is_in_doubt and (reason := tools.why_refused(call, execution.tool)):
            execution.problem = NotStarted(reason)
            return False
        return True

    def _reconsider(self, execution: Execution) -> None:
        """Let a parked call go on, unless it still has to wait."""
        call = self._journal.calls.get(execution.call.id)
        if call is None and execution in self._early:
            return  # the call's reply is not recorded yet, so no decision can concern it
        if call is None:  # a denial or an answer has closed the call
            execution.withdraw()
            self._forget(execution)
        elif self._must_wait(execution):
            return
        elif execution.phase is Phase.SETTLED:  # for its question, or perhaps for its sub-agent
            execution.reopen()
        if self._may_background and call and call.id in self._journal.awaited:
            self._set_round_deadline(execution)
        self._plan.unpark(execution)

    def _park(self, execution: Execution, *, has_job: bool) -> None:
        """Set a waiting call aside. `has_job` says that its tool has returned `Deferred`."""
        self._plan.park(execution)
        if has_job and execution in self._round_deadlines:
            # The job goes to the background now, since a pause would hold the round for good.
            self._round_deadlines[execution] = self._environment.loop.now()
        else:
            self._round_deadlines.pop(execution, None)  # `_reconsider` sets a new one

    def _schedule(self, block: Block, tool: Tool[Any] | None) -> Execution:
        execution = Execution(self._environment, block, tool, self._caller, owner=self)
        self._executions[block["id"]] = execution
        self._plan.add(execution, _access(execution))
        self._set_round_deadline(execution)
        return execution

    def _set_round_deadline(self, execution: Execution) -> None:
        tool = execution.tool
        # The API lets no call from code execution go to the background.
        if tool and tool.background_after is not None and not calling_code(execution.block):
            self._round_deadlines[execution] = self._environment.loop.now() + tool.background_after

    def _forget(self, execution: Execution) -> None:
        del self._executions[execution.call.id]
        self._round_deadlines.pop(execution, None)

    # Moving the calls along

    async def _attend(self, until: Callable[[Journal], bool]) -> None:
        """Record results and start calls, until the loop can go on or no call is running."""
        loop = self._environment.loop
        self._is_attended = True
        try:
            while True:
                self._record()
                ready = self._begin_ready()
                # Calls that start now may still finish before their deadline.
                if self._round_deadlines and not ready:
                    self._move_to_background()
                if self._waits.open:
                    self._waits.answer_those_due()
                # One write for the reply, the results so far and these starts.
                self._change = loop.flag()
                await self._turn.flush()
                await loop.backend.checkpoint_if_cancelled()
                if ready:
                    self._spawn(ready)
                if self._change.is_set():
                    continue
                if until(self._journal) or not self._plan.running:
                    return
                self._announce_pending()
                if self._round_deadlines or self._waits.open:
                    await self._until_changed_or_due(self._change)
                else:
                    await self._change.wait()
        finally:
            self._is_attended = False

    async def _until_changed_or_due(self, change: Flag) -> None:
        deadline = min([self._waits.next_deadline, *self._round_deadlines.values()])
        with anyio.CancelScope(deadline=deadline):
            await change.wait()

    def _advance_unattended(self) -> None:
        """Record results and start calls, while the loop is busy with a request."""
        position = len(self._journal.entries)
        self._record()
        ready = self._begin_ready()
        if len(self._journal.entries) > position:  # there is something to store first
            self._turn.flush_soon(then=partial(self._spawn, ready))
        elif ready:
            self._spawn(ready)

    def _record(self) -> None:
        if self._recorder.due:
            if self._environment.tools.may_change:
                self._environment.tools.record()  # so that no result is stored without what it did
            for execution in self._recorder.record():
                self._forget(execution)
                if self._plan.is_parked(execution):  # the answer came before its tool deferred
                    self._plan.unpark(execution)
        if self._has_new_waits:
            self._has_new_waits = False
            self._expiry.watch(self._on_expired)

    def _on_expired(self, call_ids: Set[str]) -> None:
        self._has_new_waits = True
        self.notice_decisions(call_ids)

    def _begin_ready(self) -> list[Execution]:
        """Take the calls that may start, and note the starts of those with side effects."""
        ready: list[Execution] = []
        while not self._is_stopping and (taken := self._plan.take()):
            for execution in taken:
                if execution.phase is Phase.SETTLED:  # discarded or denied while it was queued
                    self._plan.finish(execution)
                else:
                    ready.append(execution)
        for execution in ready:
            if self._stuck or execution.call.toolset:
                execution.problem = execution.problem or self._obstacle(execution)
            tool = execution.tool
            if tool and not (tool.read_only or execution.problem):
                self._turn.append(Started(execution.call.id, time(), repeatable=tool.is_resumable))
        locks = self._environment.toolset_locks
        if locks.held:
            locks.release(but={each.call.toolset for each in self._plan.running})
        return ready

    def _obstacle(self, execution: Execution) -> ToolError | None:
        """Why a call that the plan allows must fail instead of running, if it must."""
        family = execution.call.toolset
        if family and self._journal.has_failed_before(execution.call.id, toolset=family):
            return ToolError(not_executed(family))
        self._stuck = [each for each in self._stuck if each.is_still_running]
        if any(_access(execution).conflicts_with(_access(each)) for each in self._stuck):
            return NotStarted(_BEHIND_A_STUCK_CALL)
        return None

    def _move_to_background(self) -> None:
        """Answer as running the calls for which the round has waited long enough."""
        now = self._environment.loop.now()
        for execution, deadline in list(self._round_deadlines.items()):
            call = execution.call
            if deadline > now:
                continue
            del self._round_deadlines[execution]
            if call.id in self._journal.awaited:
                text = f"Call {call.id} is still running. Its result will come in a later message."
                self._turn.append(Backgrounded(call.id, text))
                self._environment.emitter.emit(ToolBackgrounded, call.id, call.name)

    def _announce_pending(self) -> None:
        """Tell listeners of waiting calls now, if they cannot wait to hear at the pause."""
        # A pause may be long in coming, or come too late.
        is_urgent = self._environment.tools.toolbox.has_wait or self._expiry.deadline is not None
        if self._has_had_question or (is_urgent and self._plan.has_parked):
            self._announcer.announce()

    def _spawn(self, executions: list[Execution]) -> None:
        if self._is_stopping:
            return  # `interrupt` settles these calls
        self._starting += executions
        self.live_tasks += len(executions)
        for _ in executions:
            context = self._context.copy()
            self._tasks.create_task(self._run_next(), name="fanloop call", context=context)

    async def _run_next(self) -> None:
        await self._starting.popleft().run()  # trio starts new tasks in random order
        self.live_tasks -= 1

    def on_settled(self, execution: Execution) -> None:
        tool = execution.tool
        outcome = execution.outcome
        if outcome.kind == "paused":
            self._park(execution, has_job=bool(outcome.wait and outcome.wait.kind == "external"))
            self._has_new_waits = True
        elif execution in self._plan.running:
            self._plan.finish(execution)
        if tool and execution.is_still_running and (tool.exclusive or not tool.read_only):
            self._stuck = [*self._stuck, execution]
        is_early = execution in self._early
        self._recorder.report(execution, is_early=is_early, open_calls=len(self._executions))
        subagents = execution.subagents
        is_for_subagent = outcome.kind == "paused" and not (outcome.wait or outcome.exception)
        if is_for_subagent and subagents and not subagents.have_pending_calls:
            self._reconsider(execution)  # the decision came while its sub-agent was pausing
        self._wake()

    def on_question(self) -> None:
        """A tool that keeps its run has begun or ended a wait for an answer."""
        self._has_had_question = True
        self._has_new_waits = True
        self._wake()
        if not (self._is_attended or self._is_stopping):
            self._turn.flush_soon(then=self._announce_pending)

    def _wake(self) -> None:
        if self._change:
            self._change.set()
        if not (self._is_attended or self._is_stopping):
            self._advance_unattended()

    async def _stop(self, executions: Iterable[Execution], outcome: CallOutcome) -> None:
        # The last first, so that stopping one does not let a later one start.
        unsettled = [each for each in executions if each.phase is not Phase.SETTLED][::-1]
        for execution in unsettled:
            execution.stop(outcome)
        for execution in unsettled:
            while execution.phase is not Phase.SETTLED:
                self._change = self._environment.loop.flag()
                await self._change.wait()


def _is_round_over(journal: Journal) -> bool:
    return not journal.awaited


def _access(execution: Execution) -> Access:
    tool = execution.tool
    if tool and (tool.exclusive or tool.group is not None):
        return Access(tool.exclusive, tool.group)
    return SHARED
