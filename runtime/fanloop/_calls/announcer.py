"""Tells listeners of the calls that wait, while their run works on."""

from collections.abc import Collection

from .._journal.entries import Waiting, WaitsFor, unnest
from .._turn.decisions import pending_calls
from ..events import CallsPending
from .environment import Environment
from .execution import Execution


class Announcer:
    """Owns what a run has said in its last `calls_pending` event."""

    def __init__(self, environment: Environment, caller: Execution | None) -> None:
        self._environment = environment
        self._caller = caller
        self._announced: Collection[tuple[str, WaitsFor | None]] = ()
        self._position = 0  # in the journal, as of the last look

    def announce(self) -> None:
        """Emit the event, if a call waits that the last one did not have."""
        journal = self._environment.turn.journal
        news = journal.entries[self._position :]
        self._position = len(journal.entries)
        if not any(isinstance(entry, Waiting) for _, entry in map(unnest, news)):
            return
        waiting = {(call.pending_id, call.waits_for) for call, _ in journal.waiting_calls()}
        if waiting.issubset(self._announced):
            return
        self._announced = waiting
        # The person who decides listens to the outermost run, so each run above announces them too.
        callers = [self._caller, *self._caller.callers()] if self._caller else []
        for environment in [self._environment, *(each.environment for each in callers)]:
            if pending := pending_calls(environment.turn.journal):
                environment.emitter.emit(CallsPending, tuple(pending))
