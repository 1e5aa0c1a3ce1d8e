"""Starts a run's calls when they may start, and records what becomes of them.

While a reply streams, only `read_only` calls start, so a discarded reply never has a side effect.
Any other call starts only once its start is durable.
"""

from collections import deque
from logging import WARNING
from time import perf_counter, time

import msgspec
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from .._errors import ToolError
from .._event_loop import Flag
from .._journal import recording
from .._journal.content import Block, Content
from .._journal.entries import Failure, Result, Started, Suspended, Waiting
from .._journal.journal import CallState, OpenCall
from .._journal.repair import is_fresh_id
from .._journal.values import allowed_for
from .._log import log
from .._tools.context import Call
from ..events import CallOutcome, CallTiming, ToolFinished
from .allotment import Allotment
from .environment import Environment
from .execution import Execution, Phase
from .gate import waits_for
from .plan import Access, Plan
from .slots import NotStarted

_FAILURES: dict[CallOutcome, Failure] = {"timeout": "timeout", "interrupted": "unknown"}
_BEHIND_A_STUCK_CALL = "an earlier call timed out but still runs, and they may not overlap."


class Scheduler:
    """Owns the calls of one run, from the reply that asks for them to their entry in the journal.

    Attributes:
        scheduled: The open calls that this run has taken on, by id. Those that remain after
            `run_calls` wait for somebody, or behind a call that does.
        timings: Of the calls that have finished in this round.
    """

    def __init__(
        self, environment: Environment, tasks: TaskGroup, caller: Execution | None
    ) -> None:
        self.scheduled: dict[str, Execution] = {}
        self._environment = environment
        self._journal = environment.writer.journal
        self._tasks = tasks
        self._caller = caller
        self._plan: Plan[Execution] = Plan(environment.toolbox.max_parallel)
        self._blocks: dict[str, Block] = {}  # of the scheduled calls
        self._early: list[Execution] = []  # offered by a reply that is not in the journal yet
        self._starting: deque[Execution] = deque()
        self._unrecorded: list[tuple[Execution, Content, float]] = []
        self._stuck: list[Execution] = []
        self._unsettled = 0
        self._is_stopping = False
        self._change: Flag | None = None
        self.begin_round()

    def begin_round(self) -> None:
        self.timings: list[CallTiming] = []
        self.round_began = perf_counter()
        self._allotment = Allotment(self._environment.limits)
        self._takes_offers = True

    # While a reply streams

    def offer(self, block: Block) -> None:
        """Start a call whose input is whole, if it and all the calls before it allow that."""
        self._takes_offers = self._takes_offers and self._may_start_early(block)
        if self._takes_offers:
            self._early.append(self._schedule(block))
            self._spawn(self._take_ready())

    async def discard(self) -> None:
        """Stop and forget the calls that were offered, since their reply is not kept."""
        early = self._early
        self._early = []
        await self._stop(early, "discarded")
        self._unrecorded = [each for each in self._unrecorded if each[0] not in early]
        for execution in early:
            self._forget(execution)
        self._allotment = Allotment(self._environment.limits)
        self._takes_offers = True

    def _may_start_early(self, block: Block) -> bool:
        tool = self._environment.toolbox.tools.get(str(block.get("name")))
        call_id = block.get("id")
        if not (tool and tool.read_only and isinstance(block["input"], dict)):
            return False
        if not is_fresh_id(call_id, self._journal.call_ids) or call_id in self.scheduled:
            return False
        if not (tool.approval or tool.external):
            return True
        try:
            return waits_for(tool, self._call(block), is_approved=False) is None
        except ToolError:
            return False

    # After the reply

    async def run_calls(self) -> None:
        """Take the journal's open calls as far as they can go, and record their results."""
        await self._confirm_early()
        for call_id, call in list(self._journal.calls.items()):
            if call_id not in self.scheduled:
                self._take_on(call)
        if not self.scheduled:
            return
        while True:
            self._record()
            ready = self._take_ready()
            for execution in ready:
                if execution.tool and not (execution.tool.read_only or execution.problem):
                    self._journal.add(Started(execution.call.id, time()))
            # One write for the reply, the results so far and these starts.
            await self._environment.writer.flush()
            await checkpoint_if_cancelled()
            self._spawn(ready)
            if not (self._unrecorded or self._plan.running):
                return
            if not self._unrecorded:
                await self._changed()

    async def interrupt(self) -> None:
        """Stop every call. Those that a resume can run stay open, and the rest get a result."""
        self._is_stopping = True
        await self._confirm_early()
        await self._stop(list(self._plan.running), "interrupted")
        self._record()

    def close(self) -> None:
        """The calls point back here, and a cycle would keep the history until a collection."""
        self.scheduled.clear()
        self._plan = Plan(1)

    async def _confirm_early(self) -> None:
        """Keep the calls that started early only if the journal has them just as they were."""
        calls = self._journal.calls
        for execution in self._early:
            call = calls.get(execution.call.id)
            if call is None or call.block != self._blocks[execution.call.id]:
                await self.discard()
                break
        for execution in self._early:
            if execution.subagents:
                execution.subagents.nest()
        self._early = []

    def _take_on(self, call: OpenCall) -> None:
        call_id = call.block["id"]
        tool = self._environment.toolbox.tools.get(call.block["name"])
        has_started = call.state is CallState.STARTED
        if has_started and not (tool and tool.is_resumable):
            recording.close_as_unknown(self._journal, call_id, time())
            run_id = self._environment.emitter.run_id
            fields = {"run_id": run_id, "call_id": call_id, "tool": call.block["name"]}
            log(WARNING, "outcome_unknown", None, **fields)
            return

        execution = self._schedule(call.block)
        execution.ran_before = has_started and not call.subagents
        is_gated = tool is not None and bool(tool.approval or tool.external)
        if call.problem and tool:
            execution.problem = ToolError(call.problem)
        elif tool and is_gated and call.state in (CallState.NEW, CallState.APPROVED):
            try:
                is_approved = call.state is CallState.APPROVED
                if kind := waits_for(tool, self._call(call.block), is_approved=is_approved):
                    self._journal.add(Waiting(call_id, kind))
            except ToolError as error:
                execution.problem = ToolError(str(error) or "The call was refused.")
        if call.state is CallState.WAITING:
            self._plan.park(execution)
            self._unsettled -= 1

    def _call(self, block: Block) -> Call:
        return Call(
            id=block["id"],
            name=block["name"],
            input=msgspec.to_builtins(block["input"]),  # a copy, so that nothing edits the history
            run_id=self._environment.emitter.run_id,
            deps=self._environment.deps,
        )

    def _schedule(self, block: Block) -> Execution:
        tools = self._environment.toolbox.tools
        tool = tools.get(block["name"])
        execution = Execution(
            self._environment, self._call(block), tool, self._caller, self._on_settled
        )
        if tool is None:
            known = ", ".join(tools) or "none"
            text = f"There is no tool named {block['name']!r}. The tools are: {known}."
            execution.problem = ToolError(text)
        self.scheduled[block["id"]] = execution
        self._blocks[block["id"]] = block
        self._plan.add(execution, _access(execution))
        self._unsettled += 1
        return execution

    def _forget(self, execution: Execution) -> None:
        del self.scheduled[execution.call.id]
        del self._blocks[execution.call.id]

    # Starting and finishing

    def _take_ready(self) -> list[Execution]:
        ready: list[Execution] = []
        while not self._is_stopping and (taken := self._plan.take()):
            for execution in taken:
                if execution.phase is Phase.SETTLED:  # discarded while it was queued
                    self._plan.finish(execution)
                else:
                    ready.append(execution)
        if self._stuck:
            self._stuck = [each for each in self._stuck if each.is_still_running]
            for execution in ready:
                if any(_access(execution).conflicts_with(_access(each)) for each in self._stuck):
                    execution.problem = execution.problem or NotStarted(_BEHIND_A_STUCK_CALL)
        return ready

    def _spawn(self, executions: list[Execution]) -> None:
        self._starting += executions
        for _ in executions:
            self._tasks.create_task(self._run_next(), name="fanloop call")

    async def _run_next(self) -> None:
        await self._starting.popleft().run()  # trio starts new tasks in random order

    def _on_settled(self, execution: Execution) -> None:
        outcome = execution.outcome
        tool = execution.tool
        self._unsettled -= 1
        if outcome.kind == "paused":
            self._plan.park(execution)
        elif execution in self._plan.running:
            self._plan.finish(execution)
        if tool and execution.is_still_running and (tool.exclusive or not tool.read_only):
            self._stuck.append(execution)

        content = self._content_for_model(execution)
        duration = perf_counter() - execution.began if execution.began else 0
        self._unrecorded.append((execution, content, duration))
        if execution.began:
            self._report(execution, content, execution.began, duration)
        if self._early:
            self._spawn(self._take_ready())
        if self._change:
            self._change.set()

    def _content_for_model(self, execution: Execution) -> Content:
        kind, content, _, _ = execution.outcome
        call_id = execution.call.id
        if kind == "paused":
            return content
        if kind == "ok":
            content = allowed_for(self._blocks[call_id], content, is_error=False)
        elif execution.subagents and call_id in self._journal.calls:
            content = recording.with_inner_effects(str(content), self._journal.calls[call_id])
        return self._allotment.take(content, still_to_come=self._unsettled)

    def _report(
        self, execution: Execution, content: Content, began: float, duration: float
    ) -> None:
        call = execution.call
        outcome = execution.outcome
        queued = began - execution.queued_at
        start = began - self.round_began
        self.timings.append(CallTiming(call.id, call.name, outcome.kind, start, queued, duration))
        self._environment.emitter.emit(
            ToolFinished,
            call_id=call.id,
            name=call.name,
            outcome=outcome.kind,
            is_error=outcome.kind not in ("ok", "paused"),
            content=content,
            queued=queued,
            duration=duration,
            attempts=execution.attempts,
            value=outcome.value,
            exception=outcome.exception,
        )

    def _record(self) -> None:
        for execution, content, duration in self._unrecorded:
            kind = execution.outcome.kind
            if kind == "paused":
                continue
            if kind == "interrupted" and self._suspend(execution):
                continue
            failure = _FAILURES.get(kind, "error")
            if isinstance(execution.outcome.exception, NotStarted):
                failure = "unknown" if execution.ran_before else "not_run"
            result = Result(
                id=execution.call.id,
                content=content,
                is_error=kind != "ok",
                failure=failure,
                duration=round(duration, 6),
                at=time(),
            )
            self._journal.add(result)
            self._forget(execution)
        self._unrecorded.clear()

    def _suspend(self, execution: Execution) -> bool:
        """Leave an interrupted call open, if a resume may run it. Says whether it may."""
        call = self._journal.calls[execution.call.id]
        has_run = execution.began is not None or execution.ran_before or bool(call.subagents)
        if has_run and not (execution.tool and execution.tool.is_resumable):
            return False
        unstarted = call.state is CallState.STARTED and not has_run
        if execution.began or unstarted:
            self._journal.add(
                Suspended(call.block["id"], str(execution.outcome.content), unstarted)
            )
        return True

    async def _stop(self, executions: list[Execution], outcome: CallOutcome) -> None:
        for execution in executions:
            if execution.phase is not Phase.SETTLED:
                execution.stop(outcome)
        for execution in executions:
            while execution.phase is not Phase.SETTLED:
                await self._changed()

    async def _changed(self) -> None:
        self._change = self._environment.loop.flag()
        await self._change.wait()


def _access(execution: Execution) -> Access:
    tool = execution.tool
    return Access(tool.exclusive, tool.group) if tool else Access()
