"""One call, from the queue to its outcome. Whatever its tool does, it settles once, and in time."""

import enum
import inspect
import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import perf_counter, time
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import anyio
from msgspec import Struct
from structlog.contextvars import bind_contextvars

from .._errors import ToolError
from .._event_loop import (
    Cancellable,
    NativeScope,
    Resource,
    absorb_cancellation,
    wait_through_cancellation,
)
from .._journal.content import Block, Content
from .._journal.entries import Waiting, deadline
from .._journal.values import (
    UnreadableValue,
    as_data,
    is_slow_to_read,
    read_iterators,
    read_value,
)
from .._middleware import through
from .._tools.context import Call, Context
from .._tools.deferred import NO_DEFAULT, Deferred
from .._tools.tool import Tool
from .._tools.toolsets import ToolsetMisuse
from ..events import CallOutcome, ToolStarted
from .environment import Environment
from .guests import Guest
from .progress import Progress
from .questions import Questions, Unanswered
from .run_tools import TOOL_IS_GONE
from .slots import HeldSlots, NotStarted, Slots
from .subagents import Subagents

_MAY_TAKE_EFFECT = " It may have taken effect, or may still do so."
_EARLIER_ATTEMPT = " An earlier attempt was cut short, and may have taken effect."
_CANNOT_PAUSE = (
    "A sub-agent of this tool waits for a decision, but the tool cannot be resumed. Use "
    "agent.as_tool(...), or mark the tool idempotent and give each sub-agent one prompt that is "
    "the same every time. Sub-agents that start together must differ in their prompt or settings."
)

_NUMBERS = itertools.count()
_TOOL_SLOTS = Resource(lambda _: WeakKeyDictionary[Tool[Any], Slots]())
# By their count, and by how many sync tools wait above. To share with those would be a deadlock.
_THREAD_SLOTS = Resource(lambda _: dict[tuple[int, int], Slots]())
# By the emitter of the top run, which stands for it and all its sub-agents.
_GROUP_SLOTS = Resource(lambda _: WeakKeyDictionary[object, dict[Hashable, Slots]]())

current_execution: ContextVar["Execution | None"] = ContextVar("fanloop_execution", default=None)


class Phase(enum.Enum):
    QUEUED = enum.auto()  # in the plan, for a slot, or between two attempts
    RUNNING = enum.auto()
    SETTLED = enum.auto()  # it has its outcome, though a tool that was given up on may run on


class Outcome(Struct, frozen=True):
    """How a call ended. `content` is for the model, and not yet cut to size.

    A call that is `paused` has a `wait` of its own, or a sub-agent that waits, or a sub-agent that
    `exception` holds back.
    """

    kind: CallOutcome
    content: Content
    value: Any = None
    exception: BaseException | None = None
    wait: Waiting | None = None


class Owner(Protocol):
    """Whoever has to hear how a call gets on."""

    def on_settled(self, execution: "Execution") -> None: ...

    def on_question(self) -> None: ...


class Execution:
    """Owns one call in one run: its attempts, their timeout, and the cancelling of its tool.

    Attributes:
        problem: If set, the call fails with this instead of running.
        number: It rises in the order in which calls are scheduled, which is the model's.
        caller: The call inside which this call's run was started, if any.
        ran_before: An attempt was cut short, in this run or an earlier one.
        began: When its first attempt left the queue, by `perf_counter`.
    """

    outcome: Outcome

    def __init__(
        self,
        environment: Environment,
        block: Block,
        tool: Tool[Any] | None,
        caller: "Execution | None",
        owner: Owner,
    ) -> None:
        self.environment = environment
        self.block = block
        self.call = environment.call(block)
        self.tool = tool
        self.number = next(_NUMBERS)
        self.caller = caller
        self.problem: ToolError | None = None
        self.phase = Phase.QUEUED
        self.ran_before = False
        self.attempts = 0
        self.queued_at = perf_counter()
        self.began: float | None = None
        self.subagents: Subagents | None = None
        self._questions: Questions | None = None
        self._owner = owner
        self._reply_number = environment.turn.reply_number
        self._timeout = environment.tools.toolbox.timeout_of(tool)
        self._stopped_as: CallOutcome | None = None
        self._scope: Cancellable | None = None  # for as long as an attempt's task runs
        self._grace_timer: Cancellable | None = None
        self._time_left = self._timeout  # of the attempt, as of its last question
        self._slots: HeldSlots | None = None
        self._lent: dict[Hashable, Slots] | None = None  # slots that its sub-agents' calls share
        self._guests: tuple[Guest, ...] = ()  # the runs for which the tool's threads wait
        self._progress: Progress | None = None
        self._holds_up_drain = False

    @property
    def is_still_running(self) -> bool:
        """Whether the tool's code runs, even if the call has settled."""
        return self._scope is not None or bool(self._slots and self._slots.threads)

    @property
    def was_stopped(self) -> bool:
        """Whether its latest attempt was cancelled, or timed out."""
        return self._stopped_as is not None

    def callers(self) -> Iterator["Execution"]:
        """The calls that wait for this one, innermost first."""
        above = self.caller
        while above and above.phase is not Phase.SETTLED:
            yield above
            above = above.caller

    def open_subagents(self) -> Subagents:
        if self.subagents is None:
            self.subagents = Subagents(self.environment.turn, self.call.id)
        return self.subagents

    def admit(self, guest: Guest) -> None:
        """Have a task end with this attempt, as if the tool awaited it."""
        self._guests += (guest,)
        if self.was_stopped or self._scope is None:
            guest.cancel()

    def dismiss(self, guest: Guest) -> None:
        self._guests = tuple(each for each in self._guests if each is not guest)

    def starter_of(self, task: int) -> int:
        """The id of the thread for which a task works, or else the task's own."""
        return next((guest.thread for guest in self._guests if guest.task == task), task)

    async def run(self) -> None:
        """The body of the call's task. It never raises."""
        environment = self.environment
        current_execution.set(self)
        bind_contextvars(call_id=self.call.id)
        # In a run that is being cancelled no attempt begins, and `stop` settles the call.
        while self.phase is not Phase.SETTLED and not environment.abort.scope.cancel_called:
            self.attempts += 1
            self._stopped_as = None
            self._questions = None
            outcome = None
            error = None
            scope = environment.loop.tool_scope()
            try:
                with scope:
                    self._scope = scope
                    try:
                        outcome = await self._attempt()
                    finally:
                        while self._guests:
                            self._cancel_guests()
                            await wait_through_cancellation(self._guests[0].ended)
            except Unanswered:
                pass  # `_settle` finds the question, and a kept traceback would form a cycle
            except KeyboardInterrupt as raised:  # Ctrl-C can land in a tool, and ends the run
                self._stopped_as = "interrupted"
                environment.abort.fail(raised)
            except ToolsetMisuse as misuse:
                error = misuse.__cause__ or misuse
                environment.abort.fail(error)
            except BaseException as raised:  # even a tool's SystemExit becomes its result
                error = raised
            self._end_attempt()
            will_retry = self._should_retry(error)
            if will_retry:
                self.ran_before = True
            else:
                self._settle(outcome, error)
            if isinstance(scope, NativeScope) and scope.left_cancelling:
                await absorb_cancellation()
            if not will_retry:
                return  # a call that has been reopened meanwhile gets a new task

    def stop(self, outcome: CallOutcome) -> None:
        """Cancel the tool, and give its clean-up a grace period."""
        was_stopping = self._stopped_as is not None
        self._stopped_as = outcome
        if self._scope is None:
            self._settle(None, None)
        elif not was_stopping:
            self.environment.timeouts.stop(self)
            self._scope.cancel()
            self._cancel_guests()
            self._give_grace()

    def time_out(self) -> None:
        self.stop("timeout")

    def edit(self, block: Block) -> None:
        """Take the arguments that an approval has given the call."""
        self.block = block
        self.call = self.environment.call(block)

    def notice_decisions(self, call_ids: Set[str]) -> None:
        """Pass the news on to whatever waits inside the running tool."""
        if self._questions:
            self._questions.notice_decisions()
        if self.subagents:
            self.subagents.notice_decisions(call_ids)

    def withdraw(self) -> None:
        """A call that waited for somebody has got its result from them."""
        self.phase = Phase.SETTLED

    def reopen(self) -> None:
        """Let a call that was paused by its question or its sub-agent run again."""
        self.phase = Phase.QUEUED
        self.queued_at = perf_counter()
        self.attempts = 0
        self.began = None
        self.subagents = None
        self._progress = None

    # One attempt

    async def _attempt(self) -> Outcome:
        tool = self.tool
        environment = self.environment
        if self.problem:
            raise self.problem
        if tool is None:
            known = ", ".join(environment.tools.toolbox.tools) or "none"
            raise ToolError(f"There is no tool named {self.call.name!r}. The tools are: {known}.")
        if tool.toolset:
            await environment.toolset_locks.acquire(tool)
        if self.attempts > 1:
            await anyio.sleep(min(0.05 * 2**self.attempts, 5) * random.uniform(0.5, 1))
        if needed := self._slots_needed(tool):
            self._slots = HeldSlots(environment.loop)
            for slots in needed:
                await self._slots.take(slots, patience=min(self._timeout, 5))
        tools = environment.tools
        if tools.may_change and self.began is None and not tools.still_has(tool):
            raise NotStarted(TOOL_IS_GONE)

        if not (tool.read_only or tool.is_subagent):
            if environment.drain.has_begun:
                await anyio.sleep_forever()  # the run is stopping, so a resume starts this call
            environment.drain.call_started()
            self._holds_up_drain = True

        # The clock starts only now, since time in a queue is not the tool's.
        self._begin()
        environment.timeouts.start(self, self._timeout)
        middleware = environment.tools.toolbox.middleware
        if self._slots and not (tool.is_async or middleware):
            value = await self._slots.run_in_thread(partial(self._call_and_read, tool))
            if isinstance(value, Outcome):
                return value
            value = await value
        elif middleware:
            value = await through(middleware, partial(self._invoke, tool), self.call)
        else:
            value = await self._invoke(tool, self.call)
        if isinstance(value, str):
            return Outcome("ok", value, value)
        if is_slow_to_read(value) or not tool.is_async:
            return await environment.loop.run_in_thread(partial(self._read, value))
        return self._read(value)

    async def _invoke(self, tool: Tool[Any], call: Call) -> Any:
        args, kwargs = tool.bind(call, self._context)
        if tool.is_async or self._slots is None:
            return await tool.function(*args, **kwargs)
        value = await self._slots.run_in_thread(partial(_call_eagerly, tool, args, kwargs))
        return await value if inspect.isawaitable(value) else value

    def _call_and_read(self, tool: Tool[Any]) -> Any:
        """All of a sync tool's attempt, on one thread. An awaitable is left to the event loop."""
        args, kwargs = tool.bind(self.call, self._context)
        value = tool.function(*args, **kwargs)
        return value if inspect.isawaitable(value) else self._read(value)

    def _read(self, value: Any) -> Outcome:
        if isinstance(value, Deferred):
            return Outcome("paused", "", value, wait=self._wait_for(value))
        value = read_iterators(value)
        return Outcome("ok", read_value(value, self.environment.tools.toolbox.image_chars), value)

    def _wait_for(self, deferred: Deferred) -> Waiting:
        info = as_data(deferred.info, "Its info")
        default = None if deferred.default is NO_DEFAULT else self._read(deferred.default).content
        now = time()
        expires_at = deadline(now, deferred.expires_after)
        return Waiting(self.call.id, "external", now, info, expires_at, default)

    async def _ask(self, question: str, type: Any, expires_after: float | None) -> Any:
        if self.phase is not Phase.RUNNING:
            raise RuntimeError("The tool has ended, so it can ask nothing more.")
        if self._questions is None:
            unwinds = self.tool is not None and self.tool.is_resumable
            self._questions = Questions(
                self.environment, self.call.id, unwinds=unwinds, on_wait=self._on_wait
            )
        return await self._questions.ask(question, type, expires_after)

    def _on_wait(self, is_waiting: bool) -> None:
        """The tool's clock stands still while a person has its question."""
        if self.phase is Phase.RUNNING and not self._stopped_as:
            if is_waiting:
                self._time_left = self.environment.timeouts.pause(self)
            else:
                self.environment.timeouts.start(self, self._time_left)
        if self._holds_up_drain:
            self.environment.drain.note_question(self.call.id, is_waiting)
        self._owner.on_question()

    def _context(self) -> Context[Any]:
        environment = self.environment
        self._progress = self._progress or Progress(environment, self.call)
        return Context(
            environment.deps,
            call_id=self.call.id,
            report=self._progress.report,
            memory=environment.turn.memory,
            reply_number=self._reply_number,
            ask=self._ask,
            tools=environment.tools,
            conversation_id=environment.turn.conversation_id,
        )

    def _slots_needed(self, tool: Tool[Any]) -> list[Slots]:
        loop = self.environment.loop
        needed = []
        if tool.limit:
            limit = Slots(tool.limit, f"slots of {tool.name}")
            borrowed = self._borrow(tool.origin, lambda above: above.origin is tool.origin)
            needed.append(borrowed or loop.get(_TOOL_SLOTS).setdefault(tool.origin, limit))
        if tool.exclusive and tool.group is not None and not tool.toolset:
            # A plan orders the calls of one run only, so a lock orders those of sub-agents.
            top = [self, *self.callers()][-1]
            locks = loop.get(_GROUP_SLOTS).setdefault(top.environment.emitter, {})
            borrowed = self._borrow(tool.group, lambda a: a.exclusive and a.group == tool.group)
            needed.append(borrowed or locks.setdefault(tool.group, Slots(1, "turns of its group")))
        if not tool.is_async:
            count = self.environment.limits.threads
            depth = sum(1 for above in self.callers() if above.tool and not above.tool.is_async)
            threads = Slots(count, "tool threads")
            needed.append(loop.get(_THREAD_SLOTS).setdefault((count, depth), threads))
        return needed

    def _borrow(self, key: Hashable, holds: Callable[[Tool[Any]], bool]) -> Slots | None:
        """The slot of a call above this one. Waiting for that slot would be a deadlock."""
        for above in self.callers():
            if above.tool and holds(above.tool):
                return above.lend(key)
        return None

    def lend(self, key: Hashable) -> Slots:
        """The slot that this call holds, for the calls of its sub-agents to share."""
        self._lent = self._lent or {}
        return self._lent.setdefault(key, Slots(1, f"slots of {self.call.name}"))

    def _begin(self) -> None:
        if self.phase is Phase.QUEUED:
            self.phase = Phase.RUNNING
        if self.began is None:
            self.began = perf_counter()
            call = self.call
            self.environment.emitter.emit(ToolStarted, call.id, call.name, call.input)

    def _end_attempt(self) -> None:
        self._scope = None
        self.environment.timeouts.stop(self)
        if self._grace_timer:
            self._grace_timer.cancel()
            self._grace_timer = None  # the timer's callback and this object would form a cycle
        if self._slots:
            self._slots.close()
        if self._holds_up_drain:
            self._holds_up_drain = False
            self.environment.drain.call_ended(self.call.id)
        if self.phase is Phase.RUNNING:
            self.phase = Phase.QUEUED

    def _should_retry(self, error: BaseException | None) -> bool:
        if self.tool is None or self.attempts > self.tool.retries:
            return False
        if self.subagents and self.subagents.have_had_effects:
            return False  # another attempt would repeat those side effects
        if self._stopped_as:
            return self._stopped_as == "timeout"
        if self.subagents and (self.subagents.are_paused or self.subagents.held_by):
            return False
        if self._questions and self._questions.unanswered:
            return False
        return isinstance(error, Exception) and not isinstance(error, ToolError | UnreadableValue)

    # Stopping and settling

    def _cancel_guests(self) -> None:
        for guest in self._guests:
            guest.cancel()

    def _give_grace(self) -> None:
        grace = self.environment.limits.cleanup_grace
        self._grace_timer = self.environment.loop.call_later(grace, self._give_up)

    def _give_up(self) -> None:
        """The round goes on without the tool, which is cancelled again until it ends."""
        if self._slots:
            self._slots.mark_stuck()
        if self._scope:
            self._scope.cancel()
        self._give_grace()
        self._settle(None, None)

    def _settle(self, outcome: Outcome | None, error: BaseException | None) -> None:
        if self.phase is Phase.SETTLED:
            return
        if self._stopped_as:
            outcome = Outcome(self._stopped_as, self._describe_stop(), exception=error)
        elif self.subagents and self.subagents.held_by and outcome is None:
            outcome = Outcome("paused", "", exception=self.subagents.held_by)
        elif self.subagents and self.subagents.are_paused:
            outcome = self._pause(self.subagents)
        elif self._questions and self._questions.unanswered:
            outcome = Outcome("paused", "", wait=self._questions.unanswered)
        elif outcome is None:
            self._begin()  # a call that fails before it runs has its events too
            outcome = Outcome("error", self._describe_error(error), exception=error)
        if self._progress:
            self._progress.close()
        if self.subagents:
            self.subagents.unlink()
        if self._questions:
            self._questions.close()
            self._questions = None  # it and this object form a cycle
        self.phase = Phase.SETTLED
        self.outcome = outcome
        self._owner.on_settled(self)

    def _pause(self, subagents: Subagents) -> Outcome:
        """Drop what the tool returned while its sub-agent was paused: the tool will run again."""
        if self.tool and self.tool.is_resumable and subagents.would_be_found_again:
            return Outcome("paused", "")
        return Outcome("error", _CANNOT_PAUSE, exception=RuntimeError(_CANNOT_PAUSE))

    def _describe_stop(self) -> str:
        is_harmless = self.tool is not None and self.tool.read_only
        effect = "" if is_harmless else _MAY_TAKE_EFFECT
        if self._stopped_as == "timeout":
            effect = _MAY_TAKE_EFFECT if self.is_still_running else effect
            return f"Timed out after {self._timeout:g} s.{effect}"
        if self.began or self.ran_before:
            return f"The call was interrupted.{effect}"
        return "Not run: the run was interrupted."

    def _describe_error(self, error: BaseException | None) -> str:
        may_have_run = self.ran_before and not (self.tool and self.tool.read_only)
        text = ""
        if isinstance(error, NotStarted):
            text = f"{'It could not run again' if may_have_run else 'Not run'}: {error}"
        elif isinstance(error, UnreadableValue):
            text = f"The tool ran, but its result cannot be sent. {error}"
        elif isinstance(error, ToolError):  # any other exception's message may hold a secret
            with suppress(Exception):
                text = str(error).strip()
        if not text:
            return f"The tool failed with {type(error).__name__}."
        return text + _EARLIER_ATTEMPT if may_have_run else text


def _call_eagerly(tool: Tool[Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An iterator may be tied to its thread, as a database's cursor is, so it is read there."""
    return read_iterators(tool.function(*args, **kwargs))
