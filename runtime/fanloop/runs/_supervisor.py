"""Stands between a held turn and the runs that the user's function starts on its conversation."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import time

import anyio
from msgspec.structs import replace

from .. import Conversation, ModelUnavailable
from .._journal.entries import Slept
from .._turn.commands import bring_tools
from .._turn.supervisor import Controls
from ..events import Event, RunFinished, RunOutcome, RunPaused, TurnSleeping
from . import _batches
from ._commands import Command, Decide, Send, cancels, is_awaited
from ._publisher import EventLog
from ._reconcile import finish_without_a_run
from ._sleeps import next_sleep

_CLEANUP_SECONDS = 10  # for the code around a run that was cancelled


class TurnSupervisor:
    """Owns the run in progress, the requests to stop it, and its last events.

    The last events are held back until it is known whether the turn stops with them, and how.

    Args:
        grace: Seconds that running side effects get after a write has failed.
        retry_for: Seconds for which an outage of the model puts the turn to sleep.

    Attributes:
        sleep: What is to follow the last call, since that has met an outage.
        has_lost_a_write: A write has failed, and has had the run suspended.
        is_cancelled: A cancel has come, and is not yet recorded.
        hand_on_by: When the grace of a suspension ends.
    """

    def __init__(
        self, conversation: Conversation, events: EventLog, grace: float, retry_for: float
    ) -> None:
        self.sleep: Slept | None = None
        self._retry_for = retry_for
        self.priority = 0
        self.tenant: str | None = None
        self.is_cancelled = False
        self.has_lost_a_write = False
        self.hand_on_by: float | None = None
        self.conversation = conversation
        self._events = events
        self.grace = grace
        self._run: Controls | None = None
        self._commands: list[Command] = []
        self._last_events: list[Event] = []
        self._scope = anyio.CancelScope()
        self._has_run = False  # in this call; if not, the last events are those of an earlier run

    async def call(self, function: Callable[[], Awaitable[object]]) -> Exception | None:
        """Call the user's function, and return what it raised. Cancellation passes through."""
        self._scope = anyio.CancelScope()
        self._has_run = False
        self.sleep = None
        self.conversation.turn.supervisor = self
        try:
            with self._scope:
                await function()
        except Exception as error:
            if not self.sleep:
                self.will_retry(error)  # it may come from a run on another conversation
            return error
        except asyncio.CancelledError as cancelled:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # This error must not pass, since it would cancel the worker and its other turns.
            failure = RuntimeError("run(id, conversation) awaited something that was cancelled.")
            failure.__cause__ = cancelled
            return failure
        finally:
            self.conversation.turn.supervisor = None
        return None

    @property
    def was_cut_short(self) -> bool:
        """Whether the last call ended because of a cancel or a suspension."""
        finished = self._finished if self._has_run else None
        was_suspended = finished is not None and finished.outcome == "suspended"
        return self.is_cancelled or was_suspended or self._scope.cancelled_caught

    # To the run

    def suspend(self, grace: float) -> None:
        """Suspend this run, and any that follows it. The first call sets the time."""
        if self.hand_on_by is None:
            self.hand_on_by = anyio.current_time() + grace
            self._interrupt()

    def cancel(self) -> None:
        """Cancel this run, and any that follows it."""
        if not self.is_cancelled:
            self.is_cancelled = True
            self._interrupt()

    def deliver(self, commands: list[Command]) -> None:
        """Pass new commands to this run, and to any that follows it until they are forgotten."""
        self._commands += commands
        self._pass_on(commands)

    def forget_commands(self, *, cancel_too: bool) -> None:
        """The stored journal has the effect of the commands, and perhaps that of a cancel."""
        self._commands = []
        if cancel_too:
            self.is_cancelled = False

    def _pass_on(self, commands: list[Command]) -> None:
        turn = self.conversation.turn
        for command in commands:
            if cancels(command, turn.journal):
                self.cancel()
            elif self._run:
                # The run may be ending, and a decision may have been delivered before.
                with suppress(RuntimeError, ValueError):
                    if isinstance(command, Send):
                        self._run.send(command.content, id=command.id)
                    elif isinstance(command, Decide) and is_awaited(command, turn.journal):
                        self._run.decide(*command.decisions)
                        turn.extend(bring_tools(turn.journal, command.client_tools))

    def _interrupt(self) -> None:
        """Pass a cancel or a suspension on to the run, and bound the time of the code around it."""
        now = anyio.current_time()
        deadline = math.inf
        if self.hand_on_by is not None:
            deadline = self.hand_on_by
            if self._run:
                self._run.suspend(max(self.hand_on_by - now, 0))
        if self.is_cancelled:
            deadline = now + _CLEANUP_SECONDS if self._run else now
            if self._run:
                self._run.cancel()
        self._scope.deadline = min(self._scope.deadline, deadline)

    # From the run

    def on_run(self, run: Controls) -> None:
        self.publish_last_events()
        self._run = run
        self._has_run = True
        self.sleep = None
        self._interrupt()
        self._pass_on(self._commands)

    def will_retry(self, error: BaseException) -> bool:
        if isinstance(error, ModelUnavailable):
            journal = self.conversation.turn.journal
            self.sleep = next_sleep(journal, error, retry_for=self._retry_for, now=time())
            return self.sleep is not None
        return False

    def on_store_failure(self) -> None:
        self.has_lost_a_write = True
        self.suspend(self.grace)

    def on_event(self, event: Event) -> None:
        if event.type == "run_paused" or event.type == "run_finished":
            self._last_events.append(_batches.storable(event))
            self._run = None
        else:
            self._events.add(event, self.conversation.turn.position)

    def publish_last_events(self) -> None:
        """Publish the events that were held back, since the turn goes on after them."""
        for event in self._last_events:
            self._events.add(event, self.conversation.turn.position)
        self._last_events = []

    def publish_ending(self, outcome: RunOutcome) -> None:
        """Publish the last events of a turn that another follows."""
        self._last_events = self.ending(outcome)
        self.publish_last_events()

    def publish_sleep(self, sleep: Slept) -> None:
        """Publish the last events of a run after which the turn sleeps."""
        [last] = self.ending("suspended")
        told = TurnSleeping(
            last.run_id, last.seq, last.round, last.time, sleep.error, sleep.seconds
        )
        self._last_events = [told, replace(last, seq=last.seq + 1)]
        self.publish_last_events()

    def count_as_suspended(self) -> None:
        """The last run has failed, but its turn will be tried again."""
        if self._finished:
            self._last_events = self.ending("suspended")

    def ending(self, outcome: RunOutcome) -> list[Event]:
        """The last run's last events, made to agree with how the turn has come out."""
        finished = self._finished or finish_without_a_run()
        seq = self._last_events[0].seq if self._last_events else 0
        events: list[Event] = []
        if outcome == "paused":
            pending = tuple(self.conversation.pending)
            events.append(RunPaused(finished.run_id, seq, finished.round, finished.time, pending))
        error = self.conversation.error if outcome == "failed" else None
        return [*events, replace(finished, seq=seq + len(events), outcome=outcome, error=error)]

    @property
    def _finished(self) -> RunFinished | None:
        last = self._last_events[-1] if self._last_events else None
        return last if isinstance(last, RunFinished) else None
