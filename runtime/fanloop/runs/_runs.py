"""The engine that needs nothing but a store."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, Self

from .. import Agent, StoreError
from .._settings import require_at_least
from ..stores import Store
from ..stores._turn_store import StoredTurn
from ._caller import FOR_EVER, TEMPORAL_PREFIX, Caller
from ._held import KEEP_EVENTS, MAX_EVENTS, HeldTurn, Resume, hold
from ._poller import Poller
from ._sleeps import RETRY_FOR
from ._worker import Worker


class Runs(Caller):
    """Turns that no request owns. Every method works from any process that shares the store.

    Inside `async with`, this process is a worker: it takes turns that are queued, or whose worker
    has died. Leaving the block hands its turns on, and waits for that even when cancelled.

    A function given as `run` sees the context variables of the task that entered the block, and not
    those of a request. What it does after the answer is not tried again if its worker is lost, and
    an error there is only logged.

    A worker has only one turn on its last attempt at a time, so that a turn which kills its process
    does not have others given up too.

    After a write has failed for good, running side effects get `grace` seconds, except for a tool
    that waits at a question. If the store is back by then, their results are stored, and the turn
    is handed on without using up an attempt.

    Each sleep has a random length, so turns that fell asleep together wake apart. A worker that has
    a few more turns than another leaves the next turn to that one, for at most a second.

    Args:
        run: An agent, or `async run(id, conversation)`, which must resume the conversation as
            `agent.run(conversation=conversation)` does. With `None`, this process only calls.
        grace: Seconds that running side effects get when the block is left, or a write has failed.
        max_turns: How many turns this process works on at once. Further ones wait. Those with a
            priority below 0 leave a fifth of the places free, rounded up, if there are several.
            A turn with none counts as having that of `run`, if that is an agent.
        attempts: How many workers in a row a turn may lose before it is given up.
        retry_for: Seconds for which a turn whose model cannot be reached sleeps and is tried again.
            They count from its first sleep, and end in a last try. With 0 it fails at once.
        keep_events: Seconds for which the events of a turn that has stopped are kept.
        max_events: About how many events of one conversation are kept. Those of a reply that still
            streams always are.
        queue: Workers take only the turns that were started under the same name. Steering and
            decisions leave a turn in its queue, whoever sends them.
    """

    def __init__(
        self,
        store: Store,
        run: Agent[None, Any] | Resume | None,
        *,
        grace: float = 20,
        max_turns: int = 500,
        attempts: int = 5,
        retry_for: float = RETRY_FOR,
        keep_events: float = KEEP_EVENTS,
        max_events: int = MAX_EVENTS,
        queue: str = "default",
    ) -> None:
        super().__init__(store, queue=queue, keep_events=keep_events)
        require_at_least(0, grace=grace, retry_for=retry_for)
        require_at_least(1, max_turns=max_turns, attempts=attempts, max_events=max_events)
        self._resume = None if run is None else as_resume(run)
        self._agent_priority = run.priority if isinstance(run, Agent) else 0
        self._grace = grace
        self._retry_for = min(retry_for, FOR_EVER)
        self._max_turns = max_turns
        self._attempts = attempts
        self._max_events = int(min(max_events, 2**53))
        self._worker: Worker | None = None

    async def __aenter__(self) -> Self:
        if self._worker:
            raise RuntimeError("This Runs is already entered. Enter it once, and share it.")
        with suppress(StoreError):  # a process that only calls may open its store later
            self.store.turns.service(Poller)  # it tells workers elsewhere that we may watch
        if self._resume:
            self._worker = Worker(
                store=self.store,
                queue=self._queue,
                hold=self._hold,
                resume=self._resume,
                grace=self._grace,
                max_turns=self._max_turns,
                agent_priority=self._agent_priority,
                attempts=self._attempts,
                keep_events=self._keep_events,
            )
            self._worker.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        worker = self._worker
        self._worker = None
        if worker:
            await worker.stop()

    async def _wake(self, id: str) -> None:
        if self._worker:
            self._worker.wake()

    def _hold(self, id: str) -> AbstractAsyncContextManager[HeldTurn]:
        return hold(
            self.store,
            id,
            queue=self._queue,
            grace=self._grace,
            keep_events=self._keep_events,
            max_events=self._max_events,
            retry_for=self._retry_for,
        )

    def _hand_over(self, id: str, turn: HeldTurn, holding: AsyncExitStack) -> bool:
        return self._worker is not None and self._worker.take_over(id, turn, holding)

    def _queue_of(self, turn: StoredTurn) -> str:
        """The queue that the turn began in, unless that is Temporal's and so has no worker here."""
        if turn.queue and not turn.queue.startswith(TEMPORAL_PREFIX):
            return turn.queue
        return self._queue


def as_resume(run: Agent[None, Any] | Resume) -> Resume:
    """The function that carries a conversation on. Raises `TypeError` if `run` cannot."""
    if isinstance(run, Agent):
        run.check_deps(None)
        return lambda id, conversation: run.run(conversation=conversation)
    if not callable(run):
        raise TypeError(f"run takes an Agent or `async def run(id, conversation)`, not {run!r}.")
    return run
