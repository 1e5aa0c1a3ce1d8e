"""The activities. Each opens the conversation, so a retry on any machine goes on from there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from .. import Conversation, Decision, ModelUnavailable, RunError, StoreError
from .._journal.content import cut
from ..stores import Store
from ._workflow import BAD_DECISION, DECIDE_ACTIVITY, RUN_ACTIVITY, AgentWorkflow

Resume = Callable[[str, Conversation], Awaitable[object]]

_HEARTBEAT_SECONDS = 0.25  # the worker sends fewer
_MAX_MESSAGE_CHARS = 2000


def create_worker(
    client: Client, store: Store, task_queue: str, run: Resume, **options: Any
) -> Worker:
    """A Temporal worker for the runs of `task_queue`.

    Args:
        run: `run(id, conversation)` must resume the conversation, as
            `agent.run(conversation=conversation)` does. It is called again after each pause and
            each failed attempt.
        options: Those of `temporalio.worker.Worker`.
    """
    if not callable(run):
        raise TypeError(
            "run takes a function: `lambda id, conversation: agent.run(conversation=conversation)`."
        )
    ours = _Activities(store, run)
    # Cancellation reaches an activity in the answer to a heartbeat, so these must not be rare.
    options.setdefault("max_heartbeat_throttle_interval", timedelta(seconds=2))
    options["workflows"] = [AgentWorkflow, *options.get("workflows", ())]
    options["activities"] = [ours.run, ours.decide, *options.get("activities", ())]
    return Worker(client, task_queue=task_queue, **options)


class _Activities:
    """What a worker does for the workflow. Nothing is kept between two activities."""

    def __init__(self, store: Store, resume: Resume) -> None:
        self._store = store
        self._resume = resume

    @activity.defn(name=RUN_ACTIVITY)
    async def run(self, id: str) -> list[str]:
        """Run until an answer or a pause, and give the ids of the calls that wait."""
        async with self._attempt(id) as conversation:
            try:
                await self._resume(id, conversation)
            except ApplicationError:
                raise
            except Exception as error:
                # A mistake in the code or a guardrail's verdict would only be repeated, perhaps at
                # the cost of a request.
                was_blocked = conversation.stop_reason == "blocked"
                if isinstance(error, TypeError | ValueError) or was_blocked:
                    raise _failure(error, retry=False) from None
                raise
            return [call.id for call in conversation.pending]

    @activity.defn(name=DECIDE_ACTIVITY)
    async def decide(self, id: str, decision: Decision) -> None:
        """Record a decision."""
        async with self._attempt(id) as conversation:
            # An earlier attempt may have stored it, and died before it could say so.
            if activity.info().attempt > 1 and conversation.has_recorded(decision):
                return
            try:
                await conversation.decide(decision)
            except ValueError as error:
                raise ApplicationError(str(error), type=BAD_DECISION, non_retryable=True) from None

    @asynccontextmanager
    async def _attempt(self, id: str) -> AsyncIterator[Conversation]:
        """Hold the conversation, heartbeat meanwhile, and say which errors are worth a retry."""
        heartbeat = asyncio.create_task(_heartbeat())
        try:
            async with self._store.open(id) as conversation:
                if conversation.status == "empty":
                    raise ApplicationError(
                        f"{self._store!r} has no conversation {id!r}. "
                        "Do the workers and the caller share one store?",
                        type="UnknownConversation",
                        non_retryable=True,
                    )
                yield conversation
        except RunError as error:
            raise _failure(error, retry=_may_pass(error)) from None
        finally:
            heartbeat.cancel()


async def _heartbeat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(_HEARTBEAT_SECONDS)


def _may_pass(error: RunError) -> bool:
    if isinstance(error, StoreError):
        is_damaged = isinstance(error.__cause__, ValueError)
        return not is_damaged
    return isinstance(error, ModelUnavailable)


def _failure(error: Exception, *, retry: bool) -> ApplicationError:
    """`error` for Temporal's history. Raise it without its causes, which may quote the journal."""
    message = cut(str(error), _MAX_MESSAGE_CHARS)
    return ApplicationError(message, type=type(error).__name__, non_retryable=not retry)
