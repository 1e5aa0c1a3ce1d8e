"""One call, from the queue to its outcome. Whatever the tool does, the job settles exactly once, and in time."""

import inspect
import random
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from structlog.contextvars import bind_contextvars

from .._backend import Cancellable, absorb_cancellation
from .._conversation.content import json_data
from .._errors import ToolError
from .._middleware import through
from .._scope import Caller, Scope, calling
from ..events import CallOutcome, ToolProgress, ToolStarted
from .context import Call, Context, ToolMiddleware
from .slots import Hold, Slots
from .tool import Tool

_PROGRESS_KEPT = 32
_MAY_TAKE_EFFECT = " It may have taken effect, or may still do so."


class Job(Caller):
    outcome: CallOutcome = "interrupted"
    value: Any = None  # what the tool returned, or the text of its failure
    exception: BaseException | None = None
    began: float | None = None
    attempts = 0
    memory: dict[Any, Any]
    _stopping: CallOutcome | None = None
    _interrupt: Cancellable | None = None
    _timer: Cancellable | None = None
    _hold: Hold | None = None
    _lent: Slots | None = None
    _progress: deque[Any] | None = None
    _progress_due = False

    def __init__(
        self,
        scope: Scope,
        call: Call,
        tool: Tool[Any] | None,
        problem: str | None,
        timeout: float,
        middleware: Sequence[ToolMiddleware],
        on_settled: Callable[["Job"], None],
    ) -> None:
        """A call with a `problem`, which one with no `tool` always has, fails with that text."""
        self.scope, self.id, self.call, self.tool = scope, call.id, call, tool
        self.queued_at = perf_counter()
        self.problem, self._middleware, self._on_settled = problem, middleware, on_settled
        self._timeout = timeout if tool is None or tool.timeout is None else tool.timeout

    async def run(self) -> None:
        calling.set(self)
        bind_contextvars(run_id=self.scope.run_id, call_id=self.id)
        while not self.settled and not self.scope.cancel_scope.cancel_called:
            self.attempts += 1
            self._stopping = value = error = None
            try:
                with self.scope.backend.interruptible() as self._interrupt:
                    value = await self._attempt()
            except KeyboardInterrupt as raised:  # Ctrl-C lands in whichever code is running
                self._stopping = "interrupted"
                self.scope.fail(raised)
            except (
                BaseException
            ) as raised:  # even a CancelledError or SystemExit of its own is only a result
                error = raised
            finally:
                left_pending, self._interrupt = (
                    getattr(self._interrupt, "left_pending", False),
                    None,
                )
                if self._timer:
                    self._timer.cancel()
                if self._hold:
                    self._hold.close()
            if not self._should_retry(error):
                self._settle(value, error)
            if left_pending:
                await absorb_cancellation()

    @property
    def still_running(self) -> bool:
        return self._interrupt is not None or bool(self._hold and self._hold.in_thread)

    async def _attempt(self) -> Any:
        tool = self.tool
        if tool is None or self.problem:
            self._begin()
            raise ToolError(self.problem)
        self._hold = (
            Hold(self.scope) if tool.limit or tool.group is not None or not tool._is_async else None
        )
        if self.attempts > 1:
            await anyio.sleep(min(0.05 * 2**self.attempts, 5) * random.uniform(0.5, 1))
        if self._hold:
            for slots in self._slots(tool):
                await self._hold.take(slots, patience=min(self._timeout, 5))
        # The clock starts only now: time in a queue is not the tool's.
        self._begin()
        self._timer = self.scope.backend.call_later(self._timeout, partial(self.stop, "timeout"))
        return await through(self._middleware, partial(self._invoke, tool), self.call)

    async def _invoke(self, tool: Tool[Any], call: Call) -> Any:
        args, kwargs = tool._signature.bind(call.input, self._context)
        if tool._is_async or self._hold is None:
            return await tool.function(*args, **kwargs)
        value = await self._hold.run_in_thread(partial(tool.function, *args, **kwargs))
        return await value if inspect.isawaitable(value) else value

    def _slots(self, tool: Tool[Any]) -> list[Slots]:
        shared, threads = self.scope.shared.values, self.scope.limits.threads
        needed = []
        if tool.limit:
            of = f"slots of {tool.name}"
            for scope in self.scope.lineage():
                # A call above this one holds a slot and waits for it, so it lends that slot rather than deadlock.
                if (
                    isinstance(above := scope.caller, Job)
                    and above.tool
                    and above.tool._origin is tool._origin
                ):
                    above._lent = above._lent or Slots(1, of)
                    needed.append(above._lent)
                    break
            else:
                by_tool = shared.setdefault("limits", WeakKeyDictionary())
                needed.append(by_tool.setdefault(tool._origin, Slots(tool.limit, of)))
        if tool.exclusive and tool.group is not None:
            *_, top = self.scope.lineage()
            needed.append(top.turns.setdefault(tool.group, Slots(1, "turns of its group")))
        if not tool._is_async:
            needed.append(shared.setdefault(("threads", threads), Slots(threads, "tool threads")))
        return needed

    def _begin(self) -> None:
        if self.began is None:
            self.began = perf_counter()
            self.scope.emit(
                ToolStarted(*self.scope.stamp(), self.id, self.call.name, self.call.input)
            )

    def _should_retry(self, error: BaseException | None) -> bool:
        if self.tool is None or self.attempts > self.tool.retries:
            return False
        if self._stopping:
            return self._stopping == "timeout"
        return isinstance(error, Exception) and not isinstance(error, ToolError)

    def stop(self, outcome: CallOutcome) -> None:
        """Cancel the tool, and give its clean-up a grace period."""
        already, self._stopping = self._stopping, outcome
        if self._interrupt is None:
            self._settle(None, None)
        elif not already:
            self._interrupt.cancel()
            self._give_grace()

    def _give_grace(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.scope.backend.call_later(self.scope.limits.cleanup_grace, self._abandon)

    def _abandon(self) -> None:
        """The round goes on without the tool, which is cancelled again until it ends."""
        if self._hold:
            self._hold.mark_stuck()
        if self._interrupt:
            self._interrupt.cancel()
        self._give_grace()
        self._settle(None, None)

    def _settle(self, value: Any, error: BaseException | None) -> None:
        if self.settled:
            return
        if self._progress:
            self._emit_progress(self._progress)
        self.settled, self.exception = True, error
        if self._stopping:
            effect = "" if self.tool and self.tool.read_only else _MAY_TAKE_EFFECT
            self.outcome = self._stopping
            if self._stopping == "timeout":
                self.value = f"Timed out after {self._timeout:g} s.{_MAY_TAKE_EFFECT if self.still_running else effect}"
            else:
                self.value = (
                    f"The call was interrupted.{effect}"
                    if self.began
                    else "Not run: the run was interrupted."
                )
        elif error is None:
            self.outcome, self.value = "ok", value
        else:
            self._begin()
            told = ""
            if isinstance(error, ToolError):  # any other exception's message may hold a secret
                with suppress(Exception):
                    told = str(error).strip()
            self.outcome, self.value = (
                "error",
                told or f"The tool failed with {type(error).__name__}.",
            )
        self._on_settled(self)

    def _context(self) -> Context[Any]:
        if self._progress is None:
            self._progress = deque(maxlen=_PROGRESS_KEPT)
        return Context(self.scope.deps, self.id, partial(self._report, self._progress), self.memory)

    def _report(self, reports: deque[Any], data: Any) -> None:
        reports.append(data)
        if not self._progress_due and not self.settled:
            self._progress_due = True
            self.scope.backend.call_from_thread(partial(self._deliver_progress, reports))

    def _deliver_progress(self, reports: deque[Any]) -> None:
        if self.settled:
            return
        if self.scope.backlog > _PROGRESS_KEPT:
            self.scope.backend.call_later(0.02, partial(self._deliver_progress, reports))
        else:
            self._progress_due = False
            self._emit_progress(reports)

    def _emit_progress(self, reports: deque[Any]) -> None:
        for _ in range(len(reports)):
            self.scope.emit(
                ToolProgress(
                    *self.scope.stamp(), self.id, self.call.name, json_data(reports.popleft())
                )
            )
