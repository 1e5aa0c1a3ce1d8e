"""Answers the model's calls of `wait`, with which it waits for a background call."""

import math
from time import perf_counter, time
from typing import NamedTuple

from .._journal.content import Block
from .._journal.entries import CallResult
from ..events import ToolFinished, ToolStarted
from .environment import Environment

_LONGEST_WAIT = 1e12  # seconds; JSON can hold a number that is too large for a float


class _Wait(NamedTuple):
    began: float  # by `perf_counter`
    deadline: float  # by the event loop's clock


class Waits:
    """Owns the open calls of `wait`. They take no task and no place among the running calls."""

    def __init__(self, environment: Environment) -> None:
        self.open: dict[str, _Wait] = {}
        self._environment = environment
        self._journal = environment.turn.journal

    @property
    def next_deadline(self) -> float:
        return min((wait.deadline for wait in self.open.values()), default=math.inf)

    @property
    def is_one_due(self) -> bool:
        return any(map(self._reason_to_end, self.open.values()))

    def begin(self, call: Block) -> None:
        seconds = call["input"].get("timeout_seconds")
        if not isinstance(seconds, int | float):
            seconds = math.inf
        deadline = self._environment.loop.now() + min(max(seconds, 0), _LONGEST_WAIT)
        self.open[call["id"]] = _Wait(perf_counter(), deadline)
        self._environment.emitter.emit(ToolStarted, call["id"], call["name"], dict(call["input"]))

    def answer_those_due(self) -> None:
        for call_id, wait in list(self.open.items()):
            if text := self._reason_to_end(wait):
                duration = self._finish(call_id, text, is_answered=True)
                self._environment.turn.append(
                    CallResult(call_id, text, duration=round(duration, 6), at=time())
                )

    def abandon(self) -> None:
        """The run ends. The calls stay open in the journal, so a resume waits again."""
        for call_id in list(self.open):
            self._finish(call_id, "The wait was interrupted.", is_answered=False)

    def _reason_to_end(self, wait: _Wait) -> str | None:
        journal = self._journal
        if journal.has_background_result:
            return "A result is ready."
        if journal.has_steering:
            return "The user has sent a message."
        if journal.calls.keys() <= self.open.keys():
            return "No call is running."
        if self._environment.loop.now() >= wait.deadline:
            return "The time is up, and no result is ready yet."
        return None

    def _finish(self, call_id: str, text: str, *, is_answered: bool) -> float:
        duration = perf_counter() - self.open.pop(call_id).began
        self._environment.emitter.emit(
            ToolFinished,
            call_id=call_id,
            name="wait",
            outcome="ok" if is_answered else "interrupted",
            is_error=not is_answered,
            content=text,
            queued=0,
            duration=duration,
            attempts=1,
            value=None,
            exception=None,
        )
        return duration
