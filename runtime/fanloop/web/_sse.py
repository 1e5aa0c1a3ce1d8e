"""A turn as fanloop's own events."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from starlette.exceptions import HTTPException
from starlette.requests import Request

from .. import Agent, Conversation, Decision, Event
from .._turn.decisions import why_not_pending
from ..runs import RunsLike, TurnSnapshot
from ._errors import require_editable, unprocessable
from ._feed import Submission
from ._owned import ConversationSource
from ._response import Deps, Options, RunResponse
from ._show import Show
from ._wire import json_line

_RECONNECT_SOON = b"retry: 500\n\n"  # a browser's own wait is 3 s
_BROWSER_MAY = {"approve": ["approval"], "deny": ["approval", "question"], "answer": ["question"]}


class SSEResponse(RunResponse):
    """Streams a turn's events as server-sent events.

    With a `Runs` it watches the turn: a disconnect only detaches, and a request with a
    `Last-Event-ID` gets what came after that and starts nothing. With an `Agent` it owns the run,
    which a disconnect cancels.

    A tool that keeps its run asks its question by `calls_pending`, and the stream stays open. A
    request that is refused raises an `HTTPException`, so the application's own handlers answer it.

    At a shutdown, the stream of a `Runs` ends at once, so that the browser moves to another worker.
    An agent's run is held back by a slow client, and its conversation is released before the last
    event is sent. If one of its tools keeps the run to ask a question, and the conversation is in
    memory, a second request can bring the answer. That request gets a 204, and the first stream
    goes on.

    Headers and cookies that you set on the response are sent with its stream, or with its 204. To
    name it as a FastAPI route's `response_class`, give the route `status_code=200` too, or FastAPI
    cannot build its OpenAPI schema.

    Args:
        agent: An `Agent`, or either kind of `Runs`.
        prompt: With `None`, a `Runs` is only watched, and an agent resumes the conversation.
        conversation: For a `Runs`, the id. For an agent, one in memory or an async context manager
            that gives one, such as `store.open(id)`, which is held for as long as the run lasts.
        approvals: Decisions on pending calls, by call id. Approved calls finish even if the client
            leaves. `False` also declines a question.
        edits: The arguments that approved calls get in place of the model's, by call id.
            `Show.edits` must allow that.
        answers: Answers to the questions that tools ask, by their ids in `pending`. A
            decision of any kind that comes together with a prompt is a 422.

    Keyword Args:
        show: What the browser may see. The default is `Show()`.
        by: Who the request's decisions are recorded for. Take it from your own sign-in.
        priority, tenant: Those of a turn that the request starts on a `Runs`, as in `Runs.start`.
        ping: Seconds between keep-alive comments, by default 15. With 0, none is sent.
        send_timeout: Seconds after which a client that reads nothing is dropped, by default 60.
            Under uvicorn with HTTP/1 its socket is closed, and elsewhere that is up to the server.
        deps: What an agent's run is given.
        shutdown_grace: Seconds that an agent's run may go on at a shutdown, by default 5.
            It is then cancelled, its stream ends with `run_finished`, and a send waits at most a
            second for the client.
    """

    def __init__(
        self,
        agent: Agent[Deps, Any] | RunsLike,
        prompt: str | Sequence[str | Mapping[str, Any]] | None = None,
        *,
        conversation: ConversationSource | str | None = None,
        approvals: Mapping[str, bool] | None = None,
        edits: Mapping[str, dict[str, Any]] | None = None,
        answers: Mapping[str, Any] | None = None,
        **options: Unpack[Options[Deps]],
    ) -> None:
        source = Conversation() if conversation is None else conversation
        is_shared = isinstance(conversation, Conversation)
        super().__init__(agent, source, takes_answers=is_shared, **options)
        self._prompt = prompt
        self._approvals = approvals or {}
        self._edits = edits or {}
        self._answers = answers or {}

    async def _submission(self, request: Request) -> Submission:
        if not self._owns_run:
            if cursor := request.headers.get("last-event-id"):
                return Submission(after=cursor)
            # One that is cut before its first event comes back with no cursor to tell it by.
            decides = self._approvals or self._edits or self._answers
            if request.method == "GET" and (self._prompt is not None or decides):
                reason = "An EventSource repeats its GET, so a prompt or a decision needs a POST."
                raise HTTPException(405, reason, {"Allow": "POST"})
        return Submission(prompt=self._prompt, decisions=await self._decisions())

    async def _decisions(self) -> list[Decision]:
        if not _is_by_call_id(self._approvals, bool):
            raise unprocessable("Approvals are an object of call ids, each with true or false.")
        if not _is_by_call_id(self._edits, dict):
            raise unprocessable("Edits are an object of call ids, each with all of its arguments.")
        if not _is_by_call_id(self._answers, object):
            raise unprocessable("Answers are an object of call ids, each with a value.")
        if stray := [id for id in self._edits if not self._approvals.get(id)]:
            raise unprocessable(f"These calls are edited, but not approved: {sorted(stray)}.")
        decisions = [
            Decision(id, "approve", input=self._edits.get(id)) if approved else Decision(id, "deny")
            for id, approved in self._approvals.items()
        ]
        decisions += [Decision(id, "answer", value) for id, value in self._answers.items()]
        if decisions:
            _check_allowed(decisions, await self._feed.read(), self._show)
        return decisions

    def _has_no_content(self) -> bool:
        """An EventSource connects again whenever its stream ends, until it gets a 204."""
        return self._feed.is_spent

    def _opening(self) -> bytes:
        return b"" if self._owns_run else _RECONNECT_SOON

    async def _encode(self, event: Event | TurnSnapshot, cursor: str | None) -> bytes:
        view = self._show.view(event)
        if view is None:
            return b""
        frame = b"event: %b\ndata: %b\n\n" % (view["type"].encode(), json_line(view))
        if cursor is None:
            return frame
        if not cursor.isprintable():
            raise ValueError(f"The cursor {cursor!r} cannot be the id of a server-sent event.")
        return b"id: %b\n%b" % (cursor.encode(), frame)

    async def _closing(self) -> bytes:
        return b""


def _is_by_call_id(value: object, kind: type) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(call_id, str) and isinstance(each, kind) for call_id, each in value.items()
    )


def _check_allowed(decisions: Sequence[Decision], conversation: Conversation, show: Show) -> None:
    """The result of an external or a deferred call is the server's to give, early or late."""
    pending = {call.id: call for call in conversation.pending}
    if stale := {decision.call_id for decision in decisions} - pending.keys():
        why = why_not_pending(min(stale), conversation.turn.journal)
        raise unprocessable(f"These calls do not wait: {sorted(stale)}. The first {why}.")
    for decision in decisions:
        call = pending[decision.call_id]
        if call.kind not in _BROWSER_MAY[decision.kind]:
            reason = f"is of kind {call.kind!r}, which a browser cannot {decision.kind}"
            raise unprocessable(f"Call {call.id!r} {reason}.")
        if decision.input is not None:
            require_editable(call, show)
