"""A run's own task: it puts the run's parts together, drives the loop, and records the ending.

The task is detached from its caller's. A task group in the consumer's task would break when that
task is an async generator which is abandoned at its `yield`, or driven by `wait_for(anext(...))`.
"""

import itertools
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import fields
from time import perf_counter, time
from typing import Any

import anyio

from .._async import Abort, spawn_detached
from .._calls.drain import Drain
from .._calls.environment import Environment
from .._calls.execution import Execution
from .._calls.run_tools import RunTools
from .._calls.scheduler import Scheduler
from .._calls.subagents import ParentLink
from .._calls.toolset_locks import ToolsetLocks
from .._config import RunConfig
from .._conversation import Conversation
from .._emitter import Emitter, Upstream
from .._errors import LimitReached, RunError, StoreError
from .._event_loop import Cancellable, EventLoop
from .._journal.content import Block
from .._journal.entries import Entry, calls_in
from .._outbox import Outbox
from .._parts import Standing
from .._settings import Budget, Limits
from .._timeouts import Timeouts
from .._turn import commands
from .._turn.decisions import Decision
from .._turn.ledger import Ledger, Payer
from .._turn.supervisor import DEFAULT_GRACE
from ..events import RunFinished, RunOutcome, RunPaused, RunStarted
from .loop import Loop
from .requester import Requester
from .result import Result

_STUCK_TOOL_PATIENCE = 0.05  # seconds for which a tool that ignores cancellation keeps the caller
_RUN_NUMBERS = itertools.count()
_OWN_LIMITS = {"max_rounds", *(each.name for each in (*fields(Budget), *fields(Limits)))}
_TIME_RECORDS = 20  # in one time budget, so that a crash loses little of it


class RunTask:
    """Owns the life of one run, from a claimed conversation to its result.

    Args:
        client: For its sub-agents. A cassette may have put another into `config`.
        is_read: Somebody reads the outbox.
        continues: The caller holds the conversation, and so may go on with it later.
        only_compacts: It makes a summary, and leaves the turn as it is.

    Attributes:
        ended: Set once the conversation is released and the last event is out.
    """

    def __init__(
        self,
        *,
        config: RunConfig,
        client: Any,
        conversation: Conversation,
        deps: Any,
        loop: EventLoop,
        outbox: Outbox,
        caller: Execution | None,
        is_read: bool,
        continues: bool,
        only_compacts: bool,
    ) -> None:
        self.ended = loop.flag()
        self.result: Result[Any] | None = None
        self._config = config
        self._conversation = conversation
        self._outbox = outbox
        self._caller = caller
        self._continues = continues
        self._only_compacts = only_compacts
        self._scheduler: Scheduler | None = None  # the task makes it
        self._is_closing = False  # the run takes no more steering or decisions
        self._is_cancelled = False
        self._error: BaseException | None = None
        self._store_error: StoreError | None = None
        self._grace_timer: Cancellable | None = None

        turn = conversation.turn
        relay = turn.supervisor.on_event if turn.supervisor else None
        abort = Abort(loop.backend.create_cancel_scope())
        upstream = Upstream(caller.environment.emitter, caller.call.id) if caller else None
        payer = Payer(caller.environment.ledger, caller.call.id) if caller else None
        emitter = Emitter(config.observers, outbox if is_read else None, upstream, abort, relay)
        ledger = Ledger(config.budget, turn, payer, loop.now)
        drain = Drain()
        if caller:
            caller.open_subagents().link(ParentLink(emitter, ledger, self._notice_decisions))
            # Any other tool counts as one side effect, so a shutdown lets its whole run finish.
            if caller.tool and caller.tool.is_subagent:
                drain = caller.environment.drain
        seniority = caller.environment.standing.seniority if caller else next(_RUN_NUMBERS)
        supervisor = caller.environment.standing.supervisor if caller else None
        standing = Standing(config.priority, config.tenant, seniority, supervisor)
        if turn.supervisor:
            priority = turn.supervisor.priority or config.priority
            tenant = turn.supervisor.tenant or config.tenant
            standing = Standing(priority, tenant, seniority, turn.supervisor)
        self._environment = Environment(
            tools=RunTools(config.toolbox, turn, has_deps=deps is not None, run_id=emitter.run_id),
            client=client,
            limits=config.limits,
            deps=deps,
            loop=loop,
            abort=abort,
            drain=drain,
            emitter=emitter,
            ledger=ledger,
            turn=turn,
            standing=standing,
            timeouts=Timeouts(loop),
            toolset_locks=ToolsetLocks(loop),
        )

    def start(self, opening: Iterable[Entry]) -> None:
        """Claim the turn, add the entries with which the run begins, and set to work."""
        turn = self._environment.turn
        turn.claim(self._environment.loop, self._on_store_failure)
        turn.extend(opening)
        turn.decide_in_run = self.decide
        spawn_detached(self._main, name="fanloop run")

    def steer(self, content: list[Block], id: str | None) -> None:
        if self._is_closing:
            raise RuntimeError(
                "The run has ended. Start another on run.conversation, with this as its prompt."
            )
        turn = self._environment.turn
        turn.extend(commands.steer(turn.journal, content, time(), id))
        turn.flush_soon()
        if self._scheduler:
            self._scheduler.notice_steering()

    def decide(self, decisions: Iterable[Decision]) -> None:
        if self._is_closing:
            raise RuntimeError("The run has ended. Decide on run.conversation, and run that again.")
        turn = self._environment.turn
        entries = list(commands.decide(turn.journal, decisions, time(), in_time=turn.is_supervised))
        turn.extend(entries)
        turn.flush_soon()
        self._notice_decisions(calls_in(entries))

    @contextmanager
    def changing_tools(self) -> Iterator[RunTools]:
        if self._is_closing:
            raise RuntimeError("The run has ended. Start another with agent.replace(tools=...).")
        yield self._environment.tools
        self._environment.tools.record()
        self._environment.turn.flush_soon()

    def _notice_decisions(self, call_ids: Set[str]) -> None:
        if self._scheduler and not self._is_closing:
            self._scheduler.notice_decisions(call_ids)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.stop()

    def stop(self) -> None:
        """End the run now. One that is being suspended still counts as suspended."""
        self._environment.abort.scope.cancel()

    def suspend(self, grace: float) -> None:
        environment = self._environment
        if not (self._is_closing or environment.drain.has_begun):
            self._grace_timer = environment.loop.call_later(grace, self.stop)
            environment.drain.begin(environment.abort.scope.cancel)

    def _on_store_failure(self, error: StoreError) -> None:
        """Stop as for a shutdown, so that a side effect which is half done can finish."""
        self._store_error = self._store_error or error
        self._environment.drain.abandon_questions()
        if supervisor := self._environment.turn.supervisor:
            supervisor.on_store_failure()
        else:
            self.suspend(DEFAULT_GRACE)

    def take_error(self) -> BaseException | None:
        """The error that ended the run. It is given only once."""
        error = self._error
        self._error = None
        return error

    async def _main(self) -> None:
        loop = self._environment.loop
        patience = None
        try:
            # This group is never cancelled as a whole: each call is stopped with its own grace.
            async with loop.task_group() as self._tasks:
                await self._work()
                if self._scheduler and self._scheduler.live_tasks:
                    patience = loop.call_later(_STUCK_TOOL_PATIENCE, self._let_go)
        finally:
            if patience:
                patience.cancel()
            self._let_go()

    def _let_go(self) -> None:
        self.ended.set()
        self._outbox.close()

    async def _work(self) -> None:
        environment = self._environment
        began = perf_counter()
        environment.emitter.emit(RunStarted, self._config.model)
        scheduler = Scheduler(environment, self._tasks, self._caller)
        self._scheduler = scheduler
        requester = Requester(
            self._config, environment, scheduler, self._tasks, is_subagent=self._caller is not None
        )
        run_loop = Loop(self._config, environment, requester, scheduler, continues=self._continues)

        outcome: RunOutcome | None = None
        error: BaseException | None = None
        timekeeping = self._keep_time()
        try:
            with environment.abort.scope:
                self._check_depth()
                self._expire_waits()
                requester.refresh_tools()
                outcome = await (run_loop.compact() if self._only_compacts else run_loop.run())
        except BaseException as raised:
            error = raised
        self._is_closing = True
        environment.turn.begin_closing()
        for timer in (timekeeping, self._grace_timer):
            if timer:
                timer.cancel()
        scheduler.close()
        await requester.close()
        environment.timeouts.close()
        error = error or environment.abort.error or (None if outcome else self._store_error)
        is_suspended = environment.drain.has_begun and not self._is_cancelled
        outcome = outcome or ("suspended" if is_suspended else "cancelled")

        is_held = False
        if self._caller and isinstance(error, RunError) and not run_loop.gave_last_answer:
            is_held = self._hold_call(self._caller, error)
        self._record_ending("failed" if error else outcome, error, is_held=is_held)
        try:
            await environment.turn.release()
        except StoreError as raised:
            error = error if isinstance(error, StoreError) else raised
        self._report(run_loop, "failed" if error else outcome, error, perf_counter() - began)

    def _check_depth(self) -> None:
        allowed = self._config.limits.subagent_depth
        if self._caller and len([self._caller, *self._caller.callers()]) > allowed:
            raise LimitReached(f"Sub-agents are nested more than {allowed} deep.", "subagent_depth")

    def _expire_waits(self) -> None:
        """End the waits that are overdue. By now a supervisor has delivered its decisions."""
        turn = self._environment.turn
        if turn.journal.calls and not self._only_compacts:
            turn.extend(commands.expire(turn.journal, time()))

    def _keep_time(self) -> Cancellable | None:
        """Store the time that has been worked now and then, if it counts against a budget."""
        environment = self._environment
        seconds = self._config.budget.seconds
        if seconds is None or not environment.turn.has_store:
            return None
        scope = anyio.CancelScope()

        async def record_now_and_then() -> None:
            with scope:
                while True:
                    await anyio.sleep(max(seconds / _TIME_RECORDS, 0.05))
                    environment.ledger.record_time()
                    environment.turn.flush_soon()

        self._tasks.create_task(record_now_and_then())
        return scope

    def _record_ending(
        self, outcome: RunOutcome, error: BaseException | None, *, is_held: bool
    ) -> None:
        """A turn that is held, or that its engine will retry, goes on later and has not ended."""
        turn = self._environment.turn
        if turn.journal.is_answered or self._only_compacts:
            return
        self._environment.ledger.record_time()
        if is_held or (error and turn.supervisor and turn.supervisor.will_retry(error)):
            return
        if outcome == "failed" or outcome == "cancelled":
            turn.extend(commands.end(turn.journal, outcome, error, time()))

    def _hold_call(self, caller: Execution, error: RunError) -> bool:
        """Keep this sub-agent's call open if the top run is to mend the error. Says if it does."""
        subagents = caller.subagents
        if not (subagents and caller.tool and caller.tool.is_resumable):
            return False
        if not (subagents.has(self._environment.turn) and subagents.would_be_found_again):
            return False
        if isinstance(error, LimitReached):
            # Any other limit is a cap from middleware.
            is_from_above = error.limit not in _OWN_LIMITS or caller.environment.ledger.is_spent
        else:
            engine = [caller, *caller.callers()][-1].environment.turn.supervisor
            is_from_above = engine is not None and engine.will_retry(error)
        if is_from_above:
            subagents.held_by = error
        return is_from_above

    def _report(
        self, run_loop: Loop, outcome: RunOutcome, error: BaseException | None, duration: float
    ) -> None:
        environment = self._environment
        emitter = environment.emitter
        ledger = environment.ledger
        self.result = Result(
            outcome=outcome,
            conversation=self._conversation,
            usage=ledger.usage,
            usd=ledger.usd,
            rounds=emitter.round,
            pending=self._conversation.pending,
            last_answer=run_loop.gave_last_answer,
            citations=run_loop.citations,
            _text=run_loop.text,
            _output=run_loop.output,
        )
        if isinstance(error, RunError):
            error.result = self.result
        if outcome == "paused":
            emitter.emit(RunPaused, tuple(self.result.pending))
        emitter.emit(
            RunFinished,
            outcome=outcome,
            usage=ledger.usage,
            duration=duration,
            error=type(error).__name__ if error else None,
            exception=error,
        )
        self._error = error or environment.abort.error  # an observer may fail on these last events
