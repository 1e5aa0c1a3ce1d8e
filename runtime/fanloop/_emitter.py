"""Numbers a run's events, and hands them to all who listen."""

import os
from collections.abc import Callable, Sequence
from time import time
from typing import Concatenate, NamedTuple, ParamSpec

from ._async import Abort
from ._log import LOGGERS
from ._outbox import Outbox
from .events import Event, SubagentEvent

Observer = Callable[[Event], object]
P = ParamSpec("P")


class Upstream(NamedTuple):
    """The parent run's emitter, and the call inside which a sub-agent runs."""

    emitter: "Emitter"
    call_id: str


class Emitter:
    """Owns a run's id, its round and sequence numbers, and its sinks.

    The sinks are the log, the observers, a supervisor's relay, the consumer's outbox and the parent
    run. An event that none of them wants is not even made.

    Attributes:
        upstream: It is unset when the parent's call ends.
    """

    def __init__(
        self,
        observers: Sequence[Observer],
        outbox: Outbox | None,
        upstream: Upstream | None,
        abort: Abort,
        relay: Observer | None = None,
    ) -> None:
        self.run_id = "run_" + os.urandom(12).hex()
        self.round = 0
        self.upstream = upstream
        inherited = upstream.emitter.observers if upstream else ()
        own = [observer for observer in observers if observer not in inherited]
        self.observers: Sequence[Observer] = (*inherited, *own)
        self.has_listeners: bool = bool(
            self.observers or outbox or relay or (upstream and upstream.emitter.has_listeners)
        )
        self._outbox = outbox
        self._relay = relay
        self._abort = abort
        self._seq = 0

    def emit(
        self,
        kind: Callable[Concatenate[str, int, int, float, P], Event],
        /,
        *args: P.args,
        **fields: P.kwargs,
    ) -> None:
        """Emit an event of this class, with the fields that follow those of every event."""
        log_event = LOGGERS.get(kind)
        if not (self.has_listeners or log_event):
            return
        event = kind(self.run_id, self._seq, self.round, time(), *args, **fields)
        self._seq += 1
        try:
            if log_event:
                log_event(event)
            # A sub-agent shares the observers, and has given them the inner event already.
            if self.observers and event.type != "subagent_event":
                for observer in self.observers:
                    observer(event)
            if self._relay:
                self._relay(event)
        except Exception as error:
            self._abort.fail(error)
        if self._outbox:
            self._outbox.put(event)
        if self.upstream:
            self.upstream.emitter.emit(SubagentEvent, self.upstream.call_id, event)

    def wants(
        self,
        kind: Callable[Concatenate[str, int, int, float, P], Event],
        /,
        *args: P.args,
        **fields: P.kwargs,
    ) -> bool:
        """Whether some listener has a use for events like this one, which is not emitted."""
        outbox = self._outbox
        if self.observers or self._relay:
            return True
        sample = kind(self.run_id, self._seq, self.round, time(), *args, **fields)
        if outbox and (outbox.wants is None or outbox.wants(sample)):
            return True
        upstream = self.upstream
        return bool(upstream and upstream.emitter.wants(SubagentEvent, upstream.call_id, sample))

    @property
    def backlog(self) -> int:
        """How many events the slowest consumer has yet to read."""
        own = len(self._outbox.events) if self._outbox else 0
        return max(own, self.upstream.emitter.backlog) if self.upstream else own

    @property
    def is_congested(self) -> bool:
        if self._outbox and self._outbox.is_full:
            return True
        return self.upstream is not None and self.upstream.emitter.is_congested

    async def room(self) -> None:
        """Wait until every consumer of this run's events has caught up."""
        if self._outbox and self._outbox.is_full:
            await self._outbox.room()
        if self.upstream:
            await self.upstream.emitter.room()
