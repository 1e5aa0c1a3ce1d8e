"""The activities: each opens the conversation, so a retry on any machine carries on from the journal."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from .._conversation.content import cut, result_content
from .._conversation.conversation import Conversation
from .._conversation.entries import Decision, Entry, Reply, Result
from .._errors import ModelUnavailable, RunError, StoreError
from .._settings import Limits
from ..stores import Store
from ._workflow import BAD_DECISION, DECIDE, RUN, AgentWorkflow, Verdict

_HEARTBEAT = 0.25  # seconds; the worker sends fewer


def create_worker(
    client: Client,
    store: Store,
    task_queue: str,
    run: Callable[[str, Conversation], Awaitable[object]],
    **options: Any,
) -> Worker:
    """A Temporal worker for the runs of `task_queue`. `options` are those of `temporalio.worker.Worker`.

    `run(id, conversation)` must resume the conversation, as `agent.run(conversation=conversation)` does. It is called
    again after each pause and each failed attempt.
    """
    if not callable(run):
        raise TypeError(
            "run takes a function: `lambda id, conversation: agent.run(conversation=conversation)`."
        )

    @activity.defn(name=RUN)
    async def run_conversation(id: str) -> list[str]:
        async with _attempt(store, id) as conversation:
            before = len(entries := conversation._journal.entries)
            try:
                await run(id, conversation)
            except Exception as error:
                # A mistake in the code, or a guardrail's verdict, would only be repeated, perhaps at a request's cost.
                blocked = any(
                    isinstance(each, Reply) and each.stop_reason == "blocked"
                    for each in entries[before:]
                )
                if isinstance(error, TypeError | ValueError) or (
                    blocked and not isinstance(error, ApplicationError)
                ):
                    raise ApplicationError(
                        cut(str(error), 2000), type=type(error).__name__, non_retryable=True
                    ) from None
                raise
            return [call.id for call in conversation.pending]

    @activity.defn(name=DECIDE)
    async def decide(id: str, verdict: Verdict) -> None:
        async with _attempt(store, id) as conversation:
            # An earlier attempt may have stored it and died before it could say so.
            if activity.info().attempt > 1 and _entry(verdict) in conversation._journal.entries:
                return
            try:
                await verdict.apply(conversation)
            except ValueError as error:
                raise ApplicationError(str(error), type=BAD_DECISION, non_retryable=True) from None

    # Cancellation reaches an activity in the answer to a heartbeat, so these must not be rare.
    options.setdefault("max_heartbeat_throttle_interval", timedelta(seconds=2))
    workflows = [AgentWorkflow, *options.pop("workflows", ())]
    activities: list[Callable[..., Any]] = [
        run_conversation,
        decide,
        *options.pop("activities", ()),
    ]
    return Worker(
        client, task_queue=task_queue, workflows=workflows, activities=activities, **options
    )


@asynccontextmanager
async def _attempt(store: Store, id: str) -> AsyncIterator[Conversation]:
    """Hold the conversation, heartbeat meanwhile, and tell Temporal which errors are worth another attempt."""
    beating = asyncio.create_task(_heartbeat())
    try:
        async with store.open(id) as conversation:
            if not conversation._journal.entries:
                message = f"{store!r} has no conversation {id!r}. Do the workers and the caller share one store?"
                raise ApplicationError(message, type="UnknownConversation", non_retryable=True)
            yield conversation
    except RunError as error:
        damaged = isinstance(error, StoreError) and isinstance(error.__cause__, ValueError)
        may_pass = isinstance(error, ModelUnavailable | StoreError) and not damaged
        # Without its causes, which may quote the conversation.
        raise ApplicationError(
            cut(str(error), 2000), type=type(error).__name__, non_retryable=not may_pass
        ) from None
    finally:
        beating.cancel()


async def _heartbeat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(_HEARTBEAT)


def _entry(verdict: Verdict) -> Entry:
    """What the journal holds once `verdict` is stored."""
    if verdict.kind == "answer":
        return Result(
            verdict.call_id, result_content(verdict.value, False, Limits().result_chars)[0]
        )
    return Decision(verdict.call_id, verdict.kind == "approve")
