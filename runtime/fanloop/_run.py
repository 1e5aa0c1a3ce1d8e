"""A run as its caller holds it: the loop's own task, the events that come out of it, and how it ended."""

import inspect
import math
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Self

import anyio

from ._backend import Shared, wait_through_cancellation
from ._conversation.content import prompt_blocks
from ._conversation.conversation import Conversation
from ._errors import LimitReached, RunError, StoreError
from ._loop import Loop
from ._outbox import Outbox
from ._result import Out, Result
from ._scope import Scope
from .events import Event, RunFinished, RunOutcome, RunPaused, RunStarted

if TYPE_CHECKING:
    from ._agent import Agent, Prompt

OnEvent = Callable[[Event], object]


class Run(Generic[Out]):
    """A run in progress: `async with agent.stream(...) as run`, then `async for event in run`.

    Leaving the block, for any reason, cancels the run and waits until its tools have cleaned up.
    """

    _scope: Scope

    def __init__(
        self,
        agent: "Agent[Any, Out]",
        prompt: "Prompt | None",
        conversation: Conversation | None,
        deps: Any,
        on_event: OnEvent | None,
        streamed: bool,
    ) -> None:
        if not isinstance(conversation, Conversation | None):
            raise TypeError(
                "conversation takes a Conversation: Conversation.from_messages(messages) for a list, or what "
                "`async with store.open(id)` gives."
            )
        agent.check_deps(deps)
        self.conversation = Conversation() if conversation is None else conversation
        self._prompt = None if prompt is None else prompt_blocks(prompt)
        self._agent, self._deps, self._on_event, self._streamed = agent, deps, on_event, streamed
        self._loop: Loop | None = None
        self._result: Result[Out] | None = None
        self._error: BaseException | None = None

    @property
    def result(self) -> Result[Out]:
        if self._result is None:
            raise RuntimeError(
                "The run has not ended. Read `result` after its `async for` or its `async with`."
            )
        return self._result

    @property
    def buffered(self) -> int:
        """How many events can be read now without waiting, so that a consumer can write them out together."""
        self._entered()
        return len(self._outbox.events)

    def send(self, text: "Prompt") -> None:
        """Steer: the model reads `text` after this round's results. Raises `RuntimeError` once the run has ended."""
        if (inbox := self._entered().inbox) is None:
            raise RuntimeError(
                "The run has ended. Start another on run.conversation, with this as its prompt."
            )
        inbox.append(prompt_blocks(text))

    def cancel(self) -> None:
        """Stop the run. Its events end with `run_finished`, and nothing is raised."""
        self._entered()
        self._scope.cancel_scope.cancel()

    def _entered(self) -> Loop:
        if self._loop is None:
            raise RuntimeError("Enter the run first: `async with agent.stream(...) as run`.")
        return self._loop

    async def __aenter__(self) -> Self:
        agent, journal = self._agent, self.conversation._journal
        if self._loop:
            raise RuntimeError("A run can be entered once. Call agent.stream() again.")
        if self._prompt is None and not journal.messages:
            raise ValueError("There is nothing to run: give a prompt, or a conversation to resume.")
        await anyio.lowlevel.checkpoint_if_cancelled()
        scope = self._scope = Scope(agent._limits, agent._budget, agent._observers, self._deps)
        scope.shared = await Shared.get()
        self.conversation._claim()
        if self._prompt:
            journal.add_prompt(self._prompt)
        # Without a stream, the loop keeps in step with `on_event`, as if it awaited each call.
        size, patience = (
            (scope.limits.event_buffer, scope.limits.consumer_timeout)
            if self._streamed
            else (0, math.inf)
        )
        self._outbox = Outbox(scope.backend, size, patience)
        scope.outbox = self._outbox if self._streamed or self._on_event else None
        self._ended = scope.backend.flag()
        self._loop = Loop(agent, scope, self.conversation)
        scope.backend.spawn(self._drive)
        return self

    def __aiter__(self) -> Self:
        self._entered()
        return self

    async def __anext__(self) -> Event:
        event = await self._outbox.get()
        if event is None:
            error, self._error = self._error, None
            raise error or StopAsyncIteration
        if self._on_event:
            await self._notify(self._on_event, event)
        return event

    async def _notify(self, on_event: OnEvent, event: Event) -> None:
        try:
            if inspect.isawaitable(outcome := on_event(event)):
                await outcome
        except Exception:
            self._on_event = None
            self.cancel()
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._ended.is_set():
            self.cancel()
            await wait_through_cancellation(self._ended)
        if (
            self._on_event and self._outbox.events
        ):  # it still listens, so what started must finish for it
            with anyio.move_on_after(self._scope.limits.cleanup_grace, shield=True):
                while self._outbox.events:
                    await self._notify(self._on_event, self._outbox.events.popleft())
        if kind is None and isinstance(self._error, StoreError):
            raise self._error  # lost data must not pass in silence because the consumer left early

    async def _drive(self) -> None:
        scope = self._scope
        try:
            # This group is never cancelled as a whole: each call is stopped by its own means, with its own grace.
            async with anyio.create_task_group() as group:
                await self._run_loop(self._entered(), group)
                # A tool that ignores cancellation keeps the group open, but must not keep the caller.
                patience = scope.backend.call_later(0.05, self._release)
            patience.cancel()
        finally:
            self._release()

    async def _run_loop(self, loop: Loop, group: anyio.abc.TaskGroup) -> None:
        scope, began = self._scope, perf_counter()
        outcome: RunOutcome = "cancelled"
        error: BaseException | None = None
        scope.emit(RunStarted(*scope.stamp(), self._agent.model))
        try:
            with scope.cancel_scope:
                if len(list(scope.lineage())) > (depth := scope.limits.subagent_depth) + 1:
                    raise LimitReached(
                        f"Sub-agents are nested more than {depth} deep.", "subagent_depth"
                    )
                outcome = await loop.run(group)
        except BaseException as raised:
            error = raised
        try:
            await loop.close()
        except StoreError as raised:
            error = error if isinstance(error, StoreError) else raised
        error = error or scope.failure
        self.conversation._busy = False
        outcome, pending = "failed" if error else outcome, self.conversation.pending
        usd = None if scope.budget.usd is None else scope.usd
        spent, answer = (
            (scope.usage, usd, scope.round),
            (loop.gave_last_answer, loop.asker.text, loop.output),
        )
        self._result = Result(outcome, self.conversation, *spent, pending, *answer)
        if isinstance(error, RunError):
            error.result = self._result
        if outcome == "paused":
            scope.emit(RunPaused(*scope.stamp(), tuple(pending)))
        name = type(error).__name__ if error else None
        scope.emit(
            RunFinished(*scope.stamp(), outcome, scope.usage, perf_counter() - began, name, error)
        )
        self._error = error or scope.failure

    def _release(self) -> None:
        self._scope.backend.rest()
        self._ended.set()
        self._outbox.put(None)
