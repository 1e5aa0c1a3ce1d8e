"""An AG-UI request as a run.

Of all that the browser sends, only its new message and its decisions are believed.
"""

from collections.abc import Collection, Iterable
from typing import Any, Unpack

import pydantic
from ag_ui import core as ag

from .. import Agent, Conversation, Decision, PendingCall
from ._agui_events import Translator, calls_in
from ._errors import unprocessable
from ._response import ConversationSource, Deps, Options, RunResponse, Submission
from ._show import View

Content = str | list[dict[str, Any]]

_MAX_DEPTH = 100


class AGUIResponse(RunResponse):
    """Runs `agent` for an AG-UI front end. A disconnect cancels the run.

    Args:
        request: The body of the HTTP request.
        conversation: The server's own history of the thread: one in memory, or an async context
            manager that gives one, such as `store.open(id)`. It is held while the run lasts.
        browser_tools: The `external` tools whose results the browser may give.
        options: `deps`, `show`, `ping`, `send_timeout` and `shutdown_grace`: see docs/web.md.
    """

    _translator: Translator

    def __init__(
        self,
        agent: Agent[Deps, Any],
        request: ag.RunAgentInput,
        *,
        conversation: ConversationSource,
        browser_tools: Collection[str] = (),
        **options: Unpack[Options[Deps]],
    ) -> None:
        super().__init__(agent, conversation, **options)
        if not isinstance(request, ag.RunAgentInput):
            raise TypeError(
                "request takes a RunAgentInput: use RunAgentInput.model_validate_json(body)."
            )
        external = {tool.name for tool in agent.tools if tool.external}
        if isinstance(browser_tools, str) or not external.issuperset(browser_tools):
            raise ValueError(
                "browser_tools takes a list of the agent's external tools, "
                f"which are {sorted(external)}."
            )
        self._request = request
        self._browser_tools = browser_tools

    def _submission(self, conversation: Conversation) -> Submission:
        _check_depth(self._request)
        decisions = self._decisions(conversation.pending)
        self._translator = Translator(
            self._request,
            browser_tools=self._browser_tools,
            denied=[decision.call_id for decision in decisions if decision.kind == "deny"],
        )
        return Submission(_new_message(self._request), decisions)

    def _encode(self, view: View) -> bytes:
        return self._translator.encode(view)

    def _decisions(self, pending: list[PendingCall]) -> list[Decision]:
        """A client repeats its decisions until a run succeeds, so a late one is no error."""
        undecided = {call.id: call for call in pending}
        decisions = []
        for entry in self._request.resume or ():
            call = undecided.pop(entry.interrupt_id, None)
            if call is None:
                continue
            if entry.status == "cancelled":
                decisions.append(Decision(call.id, "deny"))
            elif call.kind == "approval":
                decisions.append(_approval_or_denial(call.id, entry.payload))
        for message in self._request.messages:
            if message.role != "tool":
                continue
            call = undecided.pop(message.tool_call_id, None)
            if call and call.kind == "external" and call.name in self._browser_tools:
                value = f"Failed: {message.error}" if message.error else _content(message.content)
                decisions.append(Decision(call.id, "answer", value))
        return decisions


class _Approval(pydantic.BaseModel, strict=True, extra="forbid"):
    """Other fields are refused: one that edits the arguments must not pass for a plain approval."""

    approved: bool
    reason: str | None = None


def _approval_or_denial(call_id: str, payload: Any) -> Decision:
    try:
        approval = _Approval.model_validate(payload)
    except pydantic.ValidationError as error:
        raise unprocessable(
            'An approval is {"approved": true or false}, and may have a "reason".'
        ) from error
    if approval.approved:
        return Decision(call_id, "approve")
    return Decision(call_id, "deny", approval.reason)


def _check_depth(request: ag.RunAgentInput) -> None:
    """A discarded reply has the messages sent back in mid-stream, too late to refuse them."""
    values: list[Any] = list(request.messages)
    for _ in range(_MAX_DEPTH):
        values = [member for value in values for member in _members(value)]
    if values:
        raise unprocessable(f"A message is nested more than {_MAX_DEPTH} deep.")


def _members(value: object) -> Iterable[object]:
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _new_message(request: ag.RunAgentInput) -> Content | None:
    if not request.messages:
        return None
    last = request.messages[-1]
    if last.role != "user":
        return None
    # Where the interrupted calls are missing from the list, its last message is what led to them.
    interrupted = {entry.interrupt_id for entry in request.resume or ()}
    if not interrupted <= calls_in(request):
        return None
    return _content(last.content)


def _content(content: Any) -> Content:
    return content if isinstance(content, str) else [_block(part) for part in content]


def _block(part: Any) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    source = part.source
    # A URL or a file id would be read with the server's rights, not the user's.
    if part.type != "image" or source.type != "data":
        raise unprocessable(
            f"A message can hold text and inline images, not {part.type} by {source.type}."
        )
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": source.mime_type, "data": source.value},
    }
