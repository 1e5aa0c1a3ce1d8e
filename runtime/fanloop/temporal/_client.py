"""The caller's side: prompts go into the store, and Temporal is told the id."""

import asyncio
import json
import sys
from collections.abc import Awaitable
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

from .._agent import Prompt
from .._conversation.content import prompt_blocks, result_content
from .._conversation.conversation import Conversation
from .._settings import require_at_least
from ..stores import Store
from ._workflow import BAD_DECISION, AgentWorkflow, Job, Verdict

_MESSAGE_BYTES = (
    32_000  # a longer answer or reason goes by way of the store, to keep it out of the history
)


class _NotRunning(Exception):
    pass


class Runs:
    """Starts, follows and decides the runs of one task queue. It keeps no state, so any process can make one.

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
        self._client, self._store, self._task_queue = client, store, task_queue
        self._heartbeat_timeout, self._attempts = float(heartbeat_timeout), int(attempts)

    def handle(self, id: str) -> WorkflowHandle[Any, None]:
        """Temporal's handle on the latest workflow of a conversation."""
        key = id.encode(errors="surrogatepass")
        # Temporal limits an id's length and characters. The hash keeps ids apart where they are cut.
        digest = sha256(f"{self._task_queue}\0".encode() + key).hexdigest()[:32]
        return self._client.get_workflow_handle(f"fanloop-{quote(key)[:100]}-{digest}")

    async def start(self, id: str, prompt: Prompt | None = None) -> None:
        """Store `prompt`, and have a worker run the conversation. With no prompt, resume it.

        Raises `ConversationBusy` for a prompt while a worker is running the conversation.
        """
        if prompt is None:
            await self._store.read(id)  # an unknown id is the caller's error, not a worker's
        else:
            async with self._store.open(id) as conversation:
                conversation._journal.add_prompt(prompt_blocks(prompt))
                await conversation._save()
        await self._resume(id)

    async def wait(self, id: str) -> Conversation:
        """Wait until the run has answered or paused, and read the conversation.

        Raises Temporal's `WorkflowFailureError` if it failed or was cancelled. To cancel this leaves the run going.
        """
        handle, paused = self.handle(id), False
        with suppress(_NotRunning):
            paused = await _update(handle, "settled")
        if not paused:
            with suppress(_NotRunning):  # Temporal forgets a workflow some days after its end
                await _if_found(handle.result())
        return await self._store.read(id)

    async def approve(self, id: str, call_id: str) -> None:
        """As `Conversation.approve`, and the run goes on. Returns once a worker has stored the decision."""
        await self._decide(id, Verdict(call_id, "approve"))

    async def deny(self, id: str, call_id: str, reason: str = "") -> None:
        """As `Conversation.deny`, and the run goes on."""
        await self._decide(id, Verdict(call_id, "deny", reason))

    async def answer(self, id: str, call_id: str, value: Any) -> None:
        """As `Conversation.answer`, and the run goes on."""
        # In the form that it will be stored in, which any of Temporal's converters can carry.
        await self._decide(
            id, Verdict(call_id, "answer", result_content(value, False, sys.maxsize)[0])
        )

    async def cancel(self, id: str) -> None:
        """Stop the run, if there is one, and wait until it has stopped. `start` can resume the conversation."""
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

    async def _decide(self, id: str, verdict: Verdict) -> None:
        handle = self.handle(id)
        try:
            if len(json.dumps(verdict.value)) <= _MESSAGE_BYTES:
                await _update(handle, "decide", verdict)
                return
            if not await _update(handle, "settled"):
                raise _NotRunning
        except _NotRunning:
            raise ValueError(
                f"Call {verdict.call_id!r} cannot be decided: {id!r} has no run in progress."
            ) from None
        except WorkflowUpdateFailedError as error:
            if isinstance(error.cause, ApplicationError) and error.cause.type == BAD_DECISION:
                raise ValueError(error.cause.message) from None
            raise
        async with self._store.open(id) as conversation:
            await verdict.apply(conversation)
        await self._resume(id)


async def _update(handle: WorkflowHandle[Any, None], name: str, *arguments: object) -> Any:
    """Send an update until it is answered. Under one id, Temporal takes it once."""
    update_id = uuid4().hex
    while True:
        try:
            return await handle.execute_update(name, args=arguments, id=update_id)
        except WorkflowUpdateRPCTimeoutOrCancelledError as error:
            if isinstance(
                error.__cause__, asyncio.CancelledError
            ):  # the caller's own, which must pass through
                raise error.__cause__ from None
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                # It may have met the old run at the moment that the workflow continued as new.
                if (await _if_found(handle.describe())).status.name not in (
                    "RUNNING",
                    "CONTINUED_AS_NEW",
                ):
                    raise _NotRunning from error
            # A workflow takes ten updates at a time. They all end at its next pause, which this would wait for anyway.
            elif error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                raise
        await asyncio.sleep(0.2)


async def _if_found(request: Awaitable[Any]) -> Any:
    try:
        return await request
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise _NotRunning from error
        raise
