"""Tells Temporal which turns are due. It sends only a conversation's id and its turn's standing."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from temporalio.api.workflowservice.v1 import ResetActivityRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from .._settings import require_at_least
from ..runs._caller import TEMPORAL_PREFIX
from ..stores._turn_store import Lane
from ._workflow import RUN_ACTIVITY, AgentWorkflow, Job, Standing

HEARTBEAT_TIMEOUT = 15
ATTEMPTS = 100
# A workflow task that reaches a worker as it stops is retried after this time.
_STEP_TIMEOUT = timedelta(seconds=3)


class Dispatcher:
    """Names, starts and wakes the workflows of one task queue. It keeps no state.

    Attributes:
        queue: The name that the store files their turns under, so no other worker takes them.
    """

    def __init__(
        self,
        client: Client,
        task_queue: str,
        *,
        heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
        attempts: int = ATTEMPTS,
    ) -> None:
        require_at_least(1, heartbeat_timeout=heartbeat_timeout, attempts=attempts)
        self.client = client
        self.task_queue = task_queue
        self.queue = TEMPORAL_PREFIX + _shorten(task_queue.encode(), within=client.namespace)
        self._heartbeat_timeout = float(heartbeat_timeout)
        self._attempts = int(attempts)

    def handle(self, id: str) -> WorkflowHandle[Any, None]:
        name = _shorten(id.encode(errors="surrogatepass"), within=self.task_queue)
        return self.client.get_workflow_handle(f"fanloop-{name}")

    async def wake(self, id: str, lane: Lane) -> None:
        """In one request, start a conversation's workflow or wake the one that there is."""
        await self.client.start_workflow(
            AgentWorkflow.run,
            Job(id, self._heartbeat_timeout, self._attempts),
            id=self.handle(id).id,
            task_queue=self.task_queue,
            task_timeout=_STEP_TIMEOUT,
            start_signal="resume",
            start_signal_args=[standing_of(lane)],
        )

    async def report_cancel(self, id: str) -> None:
        """Have the workflow of a cancelled turn look at the store now, and so end or go on.

        Cancelling the workflow instead could hit a turn that has been started meanwhile.
        """
        with _if_found():
            await self.handle(id).signal("resume")
            state = (await self.handle(id).describe()).raw_description
            for pending in state.pending_activities:
                is_delayed = pending.attempt > 1 or pending.paused
                if is_delayed and pending.activity_type.name == RUN_ACTIVITY:
                    # The next turn must inherit neither the wait nor the count of attempts.
                    request = ResetActivityRequest(
                        namespace=self.client.namespace,
                        execution=state.workflow_execution_info.execution,
                        identity=self.client.identity,
                        id=pending.activity_id,
                    )
                    await self._reset(request)

    async def _reset(self, request: ResetActivityRequest) -> None:
        try:
            await self.client.workflow_service.reset_activity(request, retry=True)
        except RPCError as error:
            # On a server that cannot reset activities, the cancel holds and the wait runs out.
            if error.status != RPCStatusCode.UNIMPLEMENTED:
                raise

    async def describe(self, id: str) -> WorkflowExecutionDescription | None:
        """The state of a conversation's latest workflow, if Temporal remembers one."""
        with _if_found():
            return await self.handle(id).describe()
        return None


def standing_of(lane: Lane) -> Standing:
    """Temporal's priorities go from 1, the highest, to 5. Its fairness keys have up to 64 bytes."""
    return Standing(
        priority_key=min(max(3 - lane.priority, 1), 5),
        fairness_key=lane.tenant and sha256(lane.tenant.encode()).hexdigest()[:32],
    )


@contextmanager
def _if_found() -> Iterator[None]:
    """Leave the block quietly if it addresses a workflow or an activity that is gone."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


def _shorten(name: bytes, *, within: str) -> str:
    """A name of limited length and characters. The hash keeps shortened names apart."""
    digest = sha256(f"{within}\0".encode() + name).hexdigest()[:32]
    return f"{quote(name)[:100]}-{digest}"
