"""A run as fanloop's own events."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import msgspec
from sse_starlette import ServerSentEvent
from starlette.exceptions import HTTPException

from .. import Agent, Conversation, Run
from ._response import D, Options, RunResponse, Source


class SSEResponse(RunResponse):
    """Runs `agent` and streams its events as server-sent events. A disconnect cancels the run.

    Args:
        prompt: `None` resumes the conversation.
        conversation: One in memory, or an async context manager that gives one, such as `store.open(id)`. It is held
            for as long as the run lasts.
        approvals: Decisions on pending calls, by call id. Approved calls finish even if the client leaves.
        options: `deps`, `show`, `ping`, `send_timeout` and `shutdown_grace`: see docs/web.md.
    """

    def __init__(
        self,
        agent: Agent[D, Any],
        prompt: str | Sequence[str | Mapping[str, Any]] | None = None,
        *,
        conversation: Source | None = None,
        approvals: Mapping[str, bool] | None = None,
        **options: Unpack[Options[D]],
    ) -> None:
        super().__init__(agent, Conversation() if conversation is None else conversation, **options)
        self._prompt, self._approvals = prompt, approvals or {}

    async def _prepare(self, conversation: Conversation) -> Run[Any]:
        approvals = self._approvals
        if not isinstance(approvals, Mapping) or not all(
            isinstance(each, bool) for each in approvals.values()
        ):
            raise HTTPException(
                422, "Approvals are an object of call ids, each with true or false."
            )
        run = self._run_for(self._prompt, conversation, approves=any(approvals.values()))
        if stale := approvals.keys() - {
            call.id for call in conversation.pending if call.kind == "approval"
        }:
            raise HTTPException(422, f"These calls do not wait for approval: {sorted(stale)}.")
        for call_id, approved in approvals.items():
            await (conversation.approve(call_id) if approved else conversation.deny(call_id))
        return run

    def _encode(self, view: dict[str, Any]) -> bytes:
        return ServerSentEvent(
            msgspec.json.encode(view).decode(), event=view["type"], sep="\n"
        ).encode()
