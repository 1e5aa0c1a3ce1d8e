"""A run as fanloop's own events."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import msgspec
from sse_starlette import ServerSentEvent

from .. import Agent, Conversation, Decision
from ._errors import unprocessable
from ._response import ConversationSource, Deps, Options, RunResponse, Submission
from ._show import View


class SSEResponse(RunResponse):
    """Runs `agent` and streams its events as server-sent events. A disconnect cancels the run.

    Args:
        prompt: `None` resumes the conversation.
        conversation: One in memory, or an async context manager that gives one, such as
            `store.open(id)`. It is held for as long as the run lasts.
        approvals: Decisions on pending calls, by call id. Approved calls finish even if the client
            leaves.
        options: `deps`, `show`, `ping`, `send_timeout` and `shutdown_grace`: see docs/web.md.
    """

    def __init__(
        self,
        agent: Agent[Deps, Any],
        prompt: str | Sequence[str | Mapping[str, Any]] | None = None,
        *,
        conversation: ConversationSource | None = None,
        approvals: Mapping[str, bool] | None = None,
        **options: Unpack[Options[Deps]],
    ) -> None:
        super().__init__(agent, Conversation() if conversation is None else conversation, **options)
        self._prompt = prompt
        self._approvals = approvals or {}

    def _submission(self, conversation: Conversation) -> Submission:
        approvals = self._approvals
        if not _are_approvals(approvals):
            raise unprocessable("Approvals are an object of call ids, each with true or false.")
        waiting = {call.id for call in conversation.pending if call.kind == "approval"}
        if stale := approvals.keys() - waiting:
            raise unprocessable(f"These calls do not wait for approval: {sorted(stale)}.")
        decisions = [
            Decision(call_id, "approve" if approved else "deny")
            for call_id, approved in approvals.items()
        ]
        return Submission(self._prompt, decisions)

    def _encode(self, view: View) -> bytes:
        data = msgspec.json.encode(view).decode()
        return ServerSentEvent(data, event=view["type"], sep="\n").encode()


def _are_approvals(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(call_id, str) and isinstance(approved, bool)
        for call_id, approved in value.items()
    )
