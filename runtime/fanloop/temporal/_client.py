"""The caller's side: prompts go into the store, and Temporal is told the id."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from temporalio.client import (
    Client,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from .. import Conversation, Decision
from .._journal.values import Room, drain, fit, read_value
from .._settings import require_at_least
from ..stores import Store
from ._workflow import BAD_DECISION, AgentWorkflow, Job

_MAX_DECISION_BYTES = 32_000  # a longer one goes by way of the store, to keep it out of the history
_RETRY_SECONDS = 0.2


class _NotRunning(Exception):
    """The conversation has no workflow in progress."""


class Runs:
    """Starts, follows and decides the runs of one task queue.

    It keeps no state, so any process can make one. Cancelling one of its methods never stops a
    run, and a request that was already sent may still take effect.

    Args:
        heartbeat_timeout: Seconds of a worker's silence until another takes over.
        attempts: How often a run is tried between two pauses, lost workers included.
    """

    def __init__(
        self,
        client: Client,
        store: Store,
        task_queue: str,
        *,
        heartbeat_timeout: float = 15,
        attempts: int = 100,
    ) -> None:
        require_at_least(1, heartbeat_timeout=heartbeat_timeout, attempts=attempts)
        self._client = client
        self._store = store
        self._task_queue = task_queue
        self._heartbeat_timeout = float(heartbeat_timeout)
        self._attempts = int(attempts)

    def handle(self, id: str) -> WorkflowHandle[Any, None]:
        """Temporal's handle on the latest workflow of a conversation."""
        key = id.encode(errors="surrogatepass")
        # Temporal limits an id's length and characters. The hash keeps shortened ids apart.
        digest = sha256(f"{self._task_queue}\0".encode() + key).hexdigest()[:32]
        return self._client.get_workflow_handle(f"fanloop-{quote(key)[:100]}-{digest}")

    async def start(
        self, id: str, prompt: str | Sequence[str | Mapping[str, Any]] | None = None
    ) -> None:
        """Store `prompt`, and have a worker run the conversation. With no prompt, resume it.

        Raises `ConversationBusy` for a prompt while a worker is running the conversation.
        """
        if prompt is None:
            await self._store.read(id)  # an unknown id is the caller's error, not a worker's
        else:
            async with self._store.open(id) as conversation:
                await conversation.add_prompt(prompt)
        await self._resume(id)

    async def wait(self, id: str) -> Conversation:
        """Wait until the run has answered or paused, and read the conversation.

        Raises Temporal's `WorkflowFailureError` if it failed or was cancelled.
        """
        handle = self.handle(id)
        paused = False
        with suppress(_NotRunning):
            paused = await _update(handle, "settled")
        if not paused:
            with suppress(_NotRunning):  # Temporal forgets a workflow some days after its end
                await _if_found(handle.result())
        return await self._store.read(id)

    async def approve(self, id: str, call_id: str) -> None:
        """As `Conversation.approve`, and the run goes on. Returns once the decision is stored."""
        await self._decide(id, Decision(call_id, "approve"))

    async def deny(self, id: str, call_id: str, reason: str = "") -> None:
        """As `Conversation.deny`, and the run goes on."""
        await self._decide(id, Decision(call_id, "deny", reason))

    async def answer(self, id: str, call_id: str, value: Any) -> None:
        """As `Conversation.answer`, and the run goes on."""
        # In the form that it will be stored in, which any of Temporal's converters can carry.
        content, _ = fit(read_value(drain(value)), Room(sys.maxsize))
        await self._decide(id, Decision(call_id, "answer", content))

    async def cancel(self, id: str) -> None:
        """Stop the run, if there is one, and wait until it has stopped. `start` can resume it."""
        handle = self.handle(id)
        with suppress(_NotRunning, WorkflowFailureError):
            await _if_found(handle.cancel())
            await handle.result()

    async def _resume(self, id: str) -> None:
        job = Job(id, self._heartbeat_timeout, self._attempts)
        # With the signal, this one request starts a workflow or wakes the one that there is.
        await self._client.start_workflow(
            AgentWorkflow.run,
            job,
            id=self.handle(id).id,
            task_queue=self._task_queue,
            start_signal="resume",
        )

    async def _decide(self, id: str, decision: Decision) -> None:
        try:
            if len(json.dumps(decision.value)) <= _MAX_DECISION_BYTES:
                await _update(self.handle(id), "decide", decision)
            else:
                await self._decide_in_the_store(id, decision)
        except _NotRunning:
            raise ValueError(
                f"Call {decision.call_id!r} cannot be decided: {id!r} has no run in progress."
            ) from None
        except WorkflowUpdateFailedError as error:
            if isinstance(error.cause, ApplicationError) and error.cause.type == BAD_DECISION:
                raise ValueError(error.cause.message) from None
            raise

    async def _decide_in_the_store(self, id: str, decision: Decision) -> None:
        paused = await _update(self.handle(id), "settled")
        if not paused:
            raise _NotRunning
        async with self._store.open(id) as conversation:
            await conversation.decide(decision)
        await self._resume(id)


async def _update(handle: WorkflowHandle[Any, None], name: str, *arguments: object) -> Any:
    """Send an update until it is answered. Under one id, Temporal takes it once."""
    update_id = uuid4().hex
    while True:
        try:
            return await handle.execute_update(name, args=arguments, id=update_id)
        except WorkflowUpdateRPCTimeoutOrCancelledError as error:
            # The caller's own cancellation must pass through.
            if isinstance(error.__cause__, asyncio.CancelledError):
                raise error.__cause__ from None
        except RPCError as error:
            match error.status:
                case RPCStatusCode.NOT_FOUND:
                    # It may have met the old run just as the workflow continued as new.
                    description = await _if_found(handle.describe())
                    if description.status.name not in ("RUNNING", "CONTINUED_AS_NEW"):
                        raise _NotRunning from error
                case RPCStatusCode.RESOURCE_EXHAUSTED:
                    pass  # a workflow takes ten updates at a time, and all end at its next pause
                case _:
                    raise
        await asyncio.sleep(_RETRY_SECONDS)


async def _if_found(request: Awaitable[Any]) -> Any:
    try:
        return await request
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise _NotRunning from error
        raise
