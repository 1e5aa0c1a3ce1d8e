"""From the outcome of a call to its event, and to its entry in the journal."""

from logging import WARNING
from time import perf_counter, time

from msgspec.structs import replace

from .._journal.calls import CallState
from .._journal.content import Block, Content
from .._journal.entries import CallResult, Failure, Started, Suspended, Waiting
from .._journal.values import Room, allowed_for, fit
from .._log import log
from .._turn import closing
from ..events import CallOutcome, CallTiming, ToolFinished
from .allotment import Allotment
from .environment import Environment
from .execution import Execution
from .slots import NotStarted

_FAILURES: dict[CallOutcome, Failure] = {"timeout": "timeout", "interrupted": "unknown"}


class OutcomeRecorder:
    """Owns the outcomes that are not yet in the journal, and the round's room for results.

    An event goes out as soon as its call settles. The entry has to wait for the call's reply, so
    the outcome of a call that started early is held until that reply is kept or discarded.

    Attributes:
        due: The calls that `record` will take, each with its result, should it be closed.
    """

    def __init__(self, environment: Environment) -> None:
        self.due: dict[Execution, CallResult] = {}
        self._held: dict[Execution, CallResult] = {}
        self._environment = environment
        self._journal = environment.turn.journal
        self._untimed: list[CallTiming] = []  # each `start` is still by `perf_counter`
        self.renew_room()

    def renew_room(self) -> None:
        self._allotment = Allotment(self._environment.limits)

    def take_timings(self, round_began: float) -> tuple[CallTiming, ...]:
        """Of the calls that have finished since this was last called."""
        timings = [replace(each, start=each.start - round_began) for each in self._untimed]
        self._untimed = []
        return tuple(timings)

    def report(self, execution: Execution, *, is_early: bool, open_calls: int) -> None:
        """A call has settled. It is one of the `open_calls`, which have no entry yet."""
        outcome = execution.outcome
        still_to_come = max(open_calls - len(self.due) - len(self._held) - 1, 0)
        content = self._content_for_model(execution, still_to_come)
        now = perf_counter()
        began = execution.began or now
        duration = now - began
        call = execution.call
        if outcome.kind != "paused" or outcome.wait or outcome.exception:
            waiting = self._held if is_early else self.due
            waiting[execution] = CallResult(
                call.id,
                content,
                is_error=outcome.kind != "ok",
                failure=_failure_of(execution),
                duration=round(duration, 6),
                at=time(),
            )
        if execution.began is None:
            return
        queued = began - execution.queued_at
        self._untimed.append(CallTiming(call.id, call.name, outcome.kind, began, queued, duration))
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

    def close_as_unknown(self, block: Block) -> None:
        """Close a call that an earlier run began and never finished, and that must not run again.

        Whoever watched that run still shows the call as running, so this too gets an event.
        """
        emitter = self._environment.emitter
        result = closing.unknown_result(self._journal, block["id"], time())
        if result.is_error:
            fields = {"run_id": emitter.run_id, "call_id": result.id, "tool": block["name"]}
            log(WARNING, "outcome_unknown", None, **fields)
        emitter.emit(
            ToolFinished,
            call_id=result.id,
            name=block["name"],
            outcome="interrupted" if result.is_error else "ok",
            is_error=result.is_error,
            content=result.content,
            queued=0.0,
            duration=0.0,
            attempts=0,
            value=None,
            exception=None,
        )
        self._environment.turn.append(result)

    def keep_early(self) -> None:
        self.due |= self._held
        self._held.clear()

    def forget_early(self) -> None:
        self._held.clear()

    def record(self) -> list[Execution]:
        """Add the outcomes that are due to the journal, and say which calls that has closed."""
        due = self.due
        self.due = {}
        closed = []
        for execution, result in due.items():
            closing_entry = self._instead_of(execution, result) if result.is_error else result
            if closing_entry:
                self._environment.turn.append(closing_entry)
                closed.append(execution)
        return closed

    def _instead_of(self, execution: Execution, error: CallResult) -> CallResult | None:
        """What closes a call that has not succeeded. If it stays open, this records why."""
        outcome = execution.outcome
        call = self._journal.calls[error.id]
        job = outcome.wait if outcome.wait and outcome.wait.kind == "external" else None
        if call.early_answer and (job or outcome.kind in ("interrupted", "timeout")):
            return call.early_answer
        if job and not call.has_started:
            # Only its start tells a `read_only` tool's job from a call of an `external` tool.
            began = job.at - error.duration
            self._environment.turn.append(Started(call.id, began, repeatable=True))
        if outcome.kind == "paused":
            self._environment.turn.append(self._pause(execution))
            return None
        return None if outcome.kind == "interrupted" and self._suspend(execution) else error

    def _content_for_model(self, execution: Execution, still_to_come: int) -> Content:
        kind = execution.outcome.kind
        content = execution.outcome.content
        if kind == "paused":
            return content
        if kind == "ok":
            content = allowed_for(execution.block, content, is_error=False)
        elif execution.subagents:
            content = closing.with_inner_effects(str(content), self._journal, execution.call.id)
        return self._allotment.take(content, still_to_come=still_to_come)

    def _pause(self, execution: Execution) -> Waiting | Suspended:
        """The entry for a call that stays open, for an answer or until a limit is lifted."""
        wait = execution.outcome.wait
        if wait is None:
            error = type(execution.outcome.exception).__name__
            return Suspended(execution.call.id, f"The sub-agent stopped with {error}.")
        if wait.default is None:
            return wait
        default = allowed_for(execution.block, wait.default, is_error=False)
        default, _ = fit(default, Room(self._environment.limits.result_chars))
        return replace(wait, default=default)

    def _suspend(self, execution: Execution) -> bool:
        """Leave an interrupted call open, if a resume may run it. Says whether it may."""
        call = self._journal.calls[execution.call.id]
        has_records = bool(call.answers or self._journal.subagents_of(call.id))
        has_run = execution.began is not None or execution.ran_before or has_records
        if has_run and not (execution.tool and execution.tool.is_resumable):
            return False
        unstarted = call.state is CallState.STARTED and not has_run
        if execution.began or unstarted:
            text = str(execution.outcome.content)
            self._environment.turn.append(Suspended(execution.call.id, text, unstarted))
        return True


def _failure_of(execution: Execution) -> Failure:
    if isinstance(execution.outcome.exception, NotStarted):
        return "unknown" if execution.ran_before else "not_run"
    return _FAILURES.get(execution.outcome.kind, "error")
