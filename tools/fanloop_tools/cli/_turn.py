"""Takes one prompt to its answer, through any pauses."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
from anyio import to_thread

from fanloop import Agent, Conversation, Decision, Event, PendingCall, Result, Run, RunError
from fanloop.lowlevel import held_questions, lone_exception

from ._exits import PAUSED, Exit
from ._pauses import Decider, deadline_of, full_name, seconds_left
from ._text import exact
from ._views import View


class Paused(Exit):
    """The turn waits on calls that nobody decides."""

    def __init__(self, conversation: Conversation) -> None:
        calls = map(_describe, conversation.pending)
        super().__init__(
            f"Paused on {', '.join(calls)}. Decide at a terminal, or with --approve or --deny; "
            "--store and --conversation let a run resume.",
            PAUSED,
        )


def _describe(call: PendingCall) -> str:
    facts = filter(None, [call.id, call.kind, deadline_of(call)])
    question = f": {exact(call.info)}" if call.kind == "question" else ""
    return f"{full_name(call)} ({', '.join(facts)}){question}"


class Turn:
    """Owns the runs of one turn, and the questions that its pending calls raise.

    Calls may wait while the run goes on, as when a tool asks in mid-call. A question about one is
    put at once, and stays open if the run pauses meanwhile.
    """

    def __init__(
        self,
        agent: Agent[Any, Any],
        conversation: Conversation,
        *,
        view: View,
        decider: Decider,
        deps: Any = None,
    ) -> None:
        if view.may_block:
            # A pager, or a terminal that is held with Ctrl-S, may take any time to read on.
            agent = agent.replace(limits=replace(agent.limits, consumer_timeout=math.inf))
        self._agent = agent
        self._conversation = conversation
        self._view = view
        self._decider = decider
        self._deps = deps
        self._run: Run[Any] | None = None
        self._unshown: list[Event] = []
        self._running = anyio.Lock()
        self._deciding = anyio.Lock()
        self._passed_over: list[PendingCall] = []
        self._asking: tuple[PendingCall, anyio.CancelScope] | None = None

    def steer(self, text: str) -> bool:
        """Send `text` to the run that is working, and say whether there was one to take it."""
        if self._run is None:
            return False
        try:
            self._run.send(text)
        except RuntimeError:  # it has just ended
            return False
        return True

    async def run(self, prompt: str | None) -> None:
        """Run until the model answers, or raise `Paused` or the run's error.

        Cancellation cancels the run, whose last events are still shown.
        """
        with lone_exception():
            async with anyio.create_task_group() as self._tasks:
                result = await self._run_once(prompt)
                while result.pending:
                    await self._decide_pending()
                    is_due = any(seconds_left(call) <= 0 for call in result.pending)
                    if self._conversation.pending == result.pending and not is_due:
                        raise Paused(self._conversation)
                    result = await self._run_once(None)
                self._tasks.cancel_scope.cancel()
        await self._show_answer(result.text)

    async def _run_once(self, prompt: str | None) -> Result[Any]:
        stream = self._agent.stream(
            prompt, conversation=self._conversation, deps=self._deps, on_event=self._on_event
        )
        try:
            async with self._running, stream as self._run:
                async for _ in stream:
                    pass
            return stream.result
        except RunError as error:
            if error.result.last_answer:
                await self._show_answer(error.result.text)
            raise
        finally:
            self._run = None

    async def _on_event(self, event: Event) -> None:
        """Events that are ready together are shown together, as each trip to a thread costs."""
        self._unshown.append(event)
        if self._run and self._run.buffered:
            return
        events = self._unshown
        self._unshown = []
        if self._view.may_block:
            # In a thread, so that a slow reader does not stall running tools. Shielded, so that
            # Ctrl-C loses no event.
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(self._show, events)
        else:
            self._show(events)
        if self._asking:
            call, question = self._asking
            # The tool has stopped waiting. At a deadline the decider stops by itself, and says so.
            if call not in self._conversation.pending and seconds_left(call) > 0:
                question.cancel()
        if self._run and any(each.type == "calls_pending" for each in events):
            self._tasks.start_soon(self._decide_pending)

    def _show(self, events: list[Event]) -> None:
        for event in events:
            self._view.show(event)

    async def _show_answer(self, text: str) -> None:
        await to_thread.run_sync(self._view.answer, text)

    async def _decide_pending(self) -> None:
        """Each decision is recorded when it is made, so cancellation loses no typed answer."""
        async with self._deciding:
            await self._decide_by_options()
            for call in self._conversation.pending:
                if call not in self._passed_over:
                    await self._decide(call)

    async def _decide_by_options(self) -> None:
        """All in one write, and before any question, so that these calls wait for no person."""
        decisions = list(filter(None, map(self._decider.by_options, self._conversation.pending)))
        if decisions:
            with suppress(ValueError):  # one has stopped waiting, so each is decided by itself
                await self._record(*decisions)

    async def _decide(self, call: PendingCall) -> None:
        """Ask until an answer fits. A call whose time is up is left for a run to close."""
        problem = None
        while self._waits(call):
            decision = None
            with anyio.CancelScope() as question:
                self._asking = (call, question)
                decision = await self._decider.decide(call, problem)
            self._asking = None
            if not self._waits(call):
                return
            if decision is None and call in held_questions(self._conversation):
                decision = Decision(call.id, "deny", "Nobody is there to answer the question.")
            if decision is None:
                self._passed_over.append(call)
                return
            try:
                return await self._record(decision)
            except ValueError as error:
                problem = str(error)

    def _waits(self, call: PendingCall) -> bool:
        return call in self._conversation.pending and seconds_left(call) > 0

    async def _record(self, *decisions: Decision) -> None:
        if self._run:
            with suppress(RuntimeError):  # it is just ending
                return self._run.decide(*decisions)
        async with self._running:
            await self._conversation.decide(*decisions)
