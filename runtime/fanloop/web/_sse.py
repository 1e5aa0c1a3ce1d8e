"""A turn as fanloop's own events."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import msgspec
from sse_starlette import ServerSentEvent
from starlette.exceptions import HTTPException
from starlette.requests import Request

from .. import Agent, Conversation, Decision, Event
from ..runs import RunsLike, TurnSnapshot
from ._errors import unprocessable
from ._feed import Submission
from ._owned import ConversationSource
from ._response import Deps, Options, RunResponse

_RECONNECT_SOON = ServerSentEvent(retry=500, sep="\n").encode()  # a browser's own wait is 3 s


class SSEResponse(RunResponse):
    """Streams a turn's events as server-sent events.

    With a `Runs` it watches the turn: a disconnect only detaches, and a request with a
    `Last-Event-ID` gets what came after that and starts nothing. With an `Agent` it owns the run,
    which a disconnect cancels.

    Args:
        agent: An `Agent`, or either kind of `Runs`.
        prompt: With `None`, a `Runs` is only watched, and an agent resumes the conversation.
        conversation: For a `Runs`, the id. For an agent, one in memory or an async context manager
            that gives one, such as `store.open(id)`, which is held for as long as the run lasts.
        approvals: Decisions on pending calls, by call id. Approved calls finish even if the client
            leaves.

    Keyword Args:
        show: What the browser may see. The default is `Show()`.
        ping: Seconds between keep-alive comments, by default 15.
        send_timeout: Seconds after which a client that reads nothing is dropped, by default 60.
        deps: What an agent's run is given.
        shutdown_grace: Seconds that an agent's run may go on at a shutdown, by default 5.
    """

    def __init__(
        self,
        agent: Agent[Deps, Any] | RunsLike,
        prompt: str | Sequence[str | Mapping[str, Any]] | None = None,
        *,
        conversation: ConversationSource | str | None = None,
        approvals: Mapping[str, bool] | None = None,
        **options: Unpack[Options[Deps]],
    ) -> None:
        super().__init__(agent, Conversation() if conversation is None else conversation, **options)
        self._prompt = prompt
        self._approvals = approvals or {}

    async def _submission(self, request: Request) -> Submission:
        if not self._owns_run:
            if cursor := request.headers.get("last-event-id"):
                return Submission(after=cursor)
            # One that is cut before its first event comes back with no cursor to tell it by.
            if request.method == "GET" and (self._prompt is not None or self._approvals):
                reason = "An EventSource repeats its GET, so a prompt or a decision needs a POST."
                raise HTTPException(405, reason, {"Allow": "POST"})
        return Submission(prompt=self._prompt, decisions=await self._decisions())

    async def _decisions(self) -> list[Decision]:
        approvals = self._approvals
        if not _are_approvals(approvals):
            raise unprocessable("Approvals are an object of call ids, each with true or false.")
        if not approvals:
            return []
        conversation = await self._feed.read()
        waiting = {call.id for call in conversation.pending if call.kind == "approval"}
        if stale := approvals.keys() - waiting:
            raise unprocessable(f"These calls do not wait for approval: {sorted(stale)}.")
        return [
            Decision(call_id, "approve" if approved else "deny")
            for call_id, approved in approvals.items()
        ]

    def _has_no_content(self) -> bool:
        """An EventSource connects again whenever its stream ends, until it gets a 204."""
        return self._feed.is_spent

    def _opening(self) -> bytes:
        return b"" if self._owns_run else _RECONNECT_SOON

    async def _encode(self, event: Event | TurnSnapshot, cursor: str | None) -> bytes:
        view = self._show.view(event)
        if view is None:
            return b""
        data = msgspec.json.encode(view).decode()
        return ServerSentEvent(data, event=view["type"], id=cursor, sep="\n").encode()

    async def _closing(self) -> bytes:
        return b""


def _are_approvals(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(call_id, str) and isinstance(approved, bool)
        for call_id, approved in value.items()
    )
