"""An AG-UI request as a run. Of all that the browser sends, only its new message and its decisions are believed."""

from collections.abc import Collection
from typing import Any, Unpack

import pydantic
from ag_ui import core as ag
from starlette.exceptions import HTTPException

from .. import Agent, Conversation, Run
from ._agui_events import Translator
from ._response import D, Options, RunResponse, Source


class AGUIResponse(RunResponse):
    """Runs `agent` for an AG-UI front end. A disconnect cancels the run.

    Args:
        request: The body of the HTTP request.
        conversation: The server's own history of the thread: one in memory, or an async context manager that gives
            one, such as `store.open(id)`. It is held for as long as the run lasts.
        browser_tools: The `external` tools whose results the browser may give.
        options: `deps`, `show`, `ping`, `send_timeout` and `shutdown_grace`: see docs/web.md.
    """

    def __init__(
        self,
        agent: Agent[D, Any],
        request: ag.RunAgentInput,
        *,
        conversation: Source,
        browser_tools: Collection[str] = (),
        **options: Unpack[Options[D]],
    ) -> None:
        super().__init__(agent, conversation, **options)
        if not isinstance(request, ag.RunAgentInput):
            raise TypeError(
                "request takes a RunAgentInput: use RunAgentInput.model_validate_json(body)."
            )
        external = {tool.name for tool in agent.tools if tool.external}
        if isinstance(browser_tools, str) or not external.issuperset(browser_tools):
            raise ValueError(
                f"browser_tools takes a list of the agent's external tools, which are {sorted(external)}."
            )
        self._request, self._browser_tools = request, browser_tools
        self._translator = Translator(request, browser_tools)

    async def _prepare(self, conversation: Conversation) -> Run[Any]:
        request, pending = self._request, {call.id: call for call in conversation.pending}
        approved, denied, answers = set(), {}, {}
        # A client repeats its decisions until a run succeeds, so one that comes too late is no error.
        for entry in request.resume or ():
            if (call := pending.pop(entry.interrupt_id, None)) is None:
                continue
            if entry.status == "cancelled":
                denied[call.id] = ""
            elif call.kind == "approval":
                if (decision := _decision(entry.payload)).approved:
                    approved.add(call.id)
                else:
                    denied[call.id] = decision.reason or ""
        for message in request.messages:
            call = pending.pop(message.tool_call_id, None) if message.role == "tool" else None
            if (
                call
                and message.role == "tool"
                and call.kind == "external"
                and call.name in self._browser_tools
            ):
                answers[call.id] = (
                    f"Failed: {message.error}" if message.error else _content(message.content)
                )
        run = self._run_for(self._new_message(), conversation, approves=bool(approved))
        for call_id, value in answers.items():
            await conversation.answer(call_id, value)
        for call_id, reason in denied.items():
            await conversation.deny(call_id, reason)
        for call_id in approved:
            await conversation.approve(call_id)
        self._translator.denied = list(denied)
        return run

    def _new_message(self) -> str | list[dict[str, Any]] | None:
        request = self._request
        if not request.messages or (last := request.messages[-1]).role != "user":
            return None
        # Where the interrupted calls are missing from the list, its last message is the one that led to them.
        if any(
            entry.interrupt_id not in self._translator.announced for entry in request.resume or ()
        ):
            return None
        return _content(last.content)

    def _encode(self, view: dict[str, Any]) -> bytes:
        return self._translator.encode(view)


class _Decision(pydantic.BaseModel, strict=True, extra="forbid"):
    """Other fields are refused: one that edits the arguments must not pass for a plain approval."""

    approved: bool
    reason: str | None = None


def _decision(payload: Any) -> _Decision:
    try:
        return _Decision.model_validate(payload)
    except pydantic.ValidationError as error:
        raise HTTPException(
            422, 'An approval is {"approved": true or false}, and may have a "reason".'
        ) from error


def _content(content: Any) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else [_block(part) for part in content]


def _block(part: Any) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    # A URL or a file id would be read with the server's rights, not the user's.
    if part.type != "image" or part.source.type != "data":
        raise HTTPException(
            422,
            f"A message can hold text and inline images, not {part.type} by {part.source.type}.",
        )
    return {
        "type": "image",
        "source": {
            "type": "base64",
            "media_type": part.source.mime_type,
            "data": part.source.value,
        },
    }
