"""A call's progress reports, on their way from any thread to the run's events."""

from collections import deque
from typing import Any

from .._journal.values import json_data
from .._tools.context import Call
from ..events import ToolProgress
from .environment import Environment

_KEPT = 32
_LOOK_AGAIN = 0.02  # seconds, while the consumer lags


class Progress:
    """Owns the reports that are not yet emitted. When the consumer lags, only the latest stay."""

    def __init__(self, environment: Environment, call: Call) -> None:
        self._loop = environment.loop
        self._emitter = environment.emitter
        self._call = call
        self._reports: deque[Any] = deque(maxlen=_KEPT)
        self._is_due = False
        self._is_closed = False

    def report(self, data: Any) -> None:
        self._reports.append(data)
        if not (self._is_due or self._is_closed):
            self._is_due = True
            self._loop.call_from_thread(self._deliver)

    def close(self) -> None:
        """Emit what is left, and nothing after it."""
        self._emit()
        self._is_closed = True

    def _deliver(self) -> None:
        if self._is_closed:
            return
        if self._emitter.backlog > _KEPT:
            self._loop.call_later(_LOOK_AGAIN, self._deliver)
        else:
            self._is_due = False
            self._emit()

    def _emit(self) -> None:
        for _ in range(len(self._reports)):
            data = json_data(self._reports.popleft())
            self._emitter.emit(ToolProgress, self._call.id, self._call.name, data)
