"""What the parts of one run share: its identity, its events, its spending, and its place under a parent call."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from time import time
from typing import Any

import anyio

from ._backend import Backend, Shared
from ._errors import LimitReached
from ._log import LOGGED, log_event
from ._outbox import Outbox
from ._settings import Budget, Limits
from ._usage import Usage
from .events import Event, SubagentEvent

Observer = Callable[[Event], object]


class Caller:
    """A tool call, as a run that starts inside it sees it."""

    scope: "Scope"
    id: str
    settled = False


calling: ContextVar[Caller | None] = ContextVar("fanloop_calling", default=None)


class Scope:
    shared: Shared

    def __init__(
        self, limits: Limits, budget: Budget, observers: Sequence[Observer], deps: Any
    ) -> None:
        self.backend = Backend(busy=True)
        self.limits, self.budget, self.deps = limits, budget, deps
        self.run_id = "run_" + os.urandom(12).hex()
        self.round = 0
        self.turns: dict[Any, Any] = {}
        self.usage = Usage()
        self.outbox: Outbox | None = None
        self.cancel_scope = anyio.CancelScope()
        self.failure: BaseException | None = None
        self._seq = -1
        self.usd = 0.0
        caller = calling.get()
        # The context is also inherited by a task that outlives its call, and by a thread with a loop of its own.
        nested = caller and not caller.settled and caller.scope.backend.token is self.backend.token
        self._caller = caller if nested else None
        inherited = self.caller.scope.observers if self.caller else ()
        self.observers: Sequence[Observer] = [
            *inherited,
            *(each for each in observers if each not in inherited),
        ]

    @property
    def caller(self) -> Caller | None:
        """The call that started this run, for as long as that call lasts."""
        return self._caller if self._caller and not self._caller.settled else None

    def lineage(self) -> Iterator["Scope"]:
        """This run, then each run above it."""
        yield self
        if caller := self.caller:
            yield from caller.scope.lineage()

    def stamp(self) -> tuple[str, int, int, float]:
        """The fields that every event begins with."""
        self._seq += 1
        return self.run_id, self._seq, self.round, time()

    def emit(self, event: Event) -> None:
        try:
            if event.type in LOGGED:
                log_event(event)
            if self.observers and event.type != "subagent_event":
                for observer in self.observers:
                    observer(event)
        except Exception as error:
            self.fail(error)
        if self.outbox:
            self.outbox.put(event)
        if caller := self.caller:
            caller.scope.emit(SubagentEvent(*caller.scope.stamp(), caller.id, event))

    def fail(self, error: BaseException) -> None:
        """End the run from any of its tasks. Its caller gets `error` as it is."""
        self.failure = self.failure or error
        self.cancel_scope.cancel()

    @property
    def backlog(self) -> int:
        """How many events the slowest consumer has yet to read."""
        return max(len(scope.outbox.events) if scope.outbox else 0 for scope in self.lineage())

    @property
    def crowded(self) -> bool:
        if self.outbox and self.outbox.crowded:
            return True
        return self.caller is not None and self.caller.scope.crowded

    async def room(self) -> None:
        """Wait until every consumer of this run's events has caught up."""
        if self.crowded:
            for scope in list(self.lineage()):
                if scope.outbox:
                    await scope.outbox.room()

    def spend(self, usage: Usage, price: Callable[[], float]) -> None:
        """Charge one request to this run and to those above it."""
        scopes = list(self.lineage())
        for scope in scopes:
            scope.usage += usage
        if priced := [scope for scope in scopes if scope.budget.usd is not None]:
            usd = price()
            for scope in priced:
                scope.usd += usd

    def check_budgets(self) -> None:
        for scope in self.lineage():
            budget = scope.budget
            if budget.tokens is not None and (used := scope.usage.total_tokens) >= budget.tokens:
                raise LimitReached(
                    f"Used {used} tokens of Budget(tokens={budget.tokens}).", "tokens"
                )
            if budget.usd is not None and scope.usd >= budget.usd:
                raise LimitReached(f"Used ${scope.usd:.4f} of Budget(usd={budget.usd}).", "usd")
