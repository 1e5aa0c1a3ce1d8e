"""An AG-UI request as a submission.

Of all that a client sends, only its user's words and decisions are believed, and what the server
has said that it accepts. The client is told of the rest.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import inf
from time import time
from typing import Any, Literal, get_args

import pydantic
from ag_ui import core as ag

from ... import Conversation, Decision, PendingCall
from ..._journal.calls import split_pending_id
from ..._tools.given import client_definitions
from ..._turn.decisions import why_not_pending
from .._errors import require_editable, unprocessable
from .._feed import Submission
from .._show import Show
from . import prompts
from .attachments import CONTEXT, STATE, Block, attachment, latest
from .browser_calls import BrowserTools
from .files import stored_file
from .messages import calls_in, result_id

Acceptable = Literal["tools", "context", "state"]
ACCEPTABLE = get_args(Acceptable)

_MAX_DEPTH = 100
_MAX_TOOLS = 128


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the server allows a client.

    Attributes:
        server_tools: The names that the agent's own tools have taken. Under a `Runs` only the
            worker knows them, and this is `None`.
    """

    accept: Collection[Acceptable]
    browser_tools: Collection[str]
    state_tools: Collection[str]
    server_tools: Collection[str] | None
    remove_omitted: bool
    show: Show


class Reading:
    """One request, read against its conversation. It changes nothing. A bad one raises a 422.

    Attributes:
        items: The conversation's transcript.
        submission: What to record and run.
        browser_tools: The tools whose calls the client answers, its own included.
        ignored: What the request holds that is not used, and why.
        lacks_history: The client must be sent the history.
        is_repeated: The request has come before, and is no reason to resume the last turn.
    """

    def __init__(
        self, request: ag.RunAgentInput, conversation: Conversation, policy: Policy
    ) -> None:
        _check_depth(request)
        self.ignored: list[str] = []
        self._request = request
        self._conversation = conversation
        self.items = conversation.transcript()
        self._policy = policy

        tools = self._client_tools()
        is_checked = policy.server_tools is not None
        self.browser_tools = BrowserTools(
            conversation,
            declared=policy.browser_tools,
            offered={tool["name"] for tool in tools or ()} if is_checked else (),
            accepts_tools="tools" in policy.accept,
        )
        if any(message.role in ("system", "developer") for message in request.messages):
            self.ignored.append("System and developer messages: the server gives the instructions.")
        change = prompts.Change()
        # Where the interrupted calls are missing from the list, its last message led to them.
        interrupted = {split_pending_id(each.interrupt_id)[0] for each in request.resume or ()}
        if interrupted <= calls_in(request.messages):
            change = prompts.Comparison(
                request, conversation, self.items, remove_omitted=policy.remove_omitted
            ).change()
        self.is_repeated = change.is_repeated
        self.lacks_history = change.lacks_history or not request.messages

        decisions = self._decisions()
        if any(decision.input is not None for decision in decisions):
            self.lacks_history = True  # no event changes the arguments of a call
        if change.messages:
            words = [block for each in change.messages for block in self._blocks(each.content)]
            if not any(block["type"] != "text" or block["text"].strip() for block in words):
                raise unprocessable(" ".join(["The message is empty.", *self.ignored]))
            self.submission = Submission(
                prompt=[*self._attachments(only_changed=False).values(), *change.kept, *words],
                prompt_id=prompts.prompt_id(request.run_id, change),
                rewind=change.rewind,
                decisions=decisions if change.rewind is None else (),
                tools=tools,
            )
        else:
            changed = self._attachments(only_changed=True)
            steering = list(changed.values()) if decisions else []
            self.submission = Submission(decisions=decisions, steering=steering, tools=tools)
            # A client that has only just connected has neither, which is no change.
            self.ignored += [
                f"The {field}: the model gets it only with a new message or a decision."
                for field in changed
                if getattr(request, field) and not decisions
            ]

    def _accepts(self, field: Acceptable) -> bool:
        is_accepted = field in self._policy.accept
        if not is_accepted and getattr(self._request, field):
            self.ignored.append(f"The {field}: the server does not accept the client's {field}.")
        return is_accepted

    def _client_tools(self) -> list[dict[str, Any]] | None:
        """A tool that the server has declared for the browser keeps the server's definition."""
        offered = self._request.tools or ()
        undeclared = [tool for tool in offered if tool.name not in self._policy.browser_tools]
        if not undeclared or not self._accepts("tools"):
            return [] if "tools" in self._policy.accept else None
        if len(undeclared) > _MAX_TOOLS:
            raise unprocessable(f"A request can have at most {_MAX_TOOLS} tools.")
        tools = []
        for tool in undeclared:
            if tool.name in (self._policy.server_tools or ()):
                self.ignored.append(f"The tool {tool.name}: the server has one of that name.")
            else:
                tools.append(tool)
        return _definitions(tools)

    def _attachments(self, *, only_changed: bool) -> dict[Acceptable, Block]:
        """Each prompt has them anew, since a summary or a rewind may have taken the last."""
        blocks: dict[Acceptable, Block] = {}
        if self._accepts("context"):
            context = [
                {"description": entry.description, "value": entry.value}
                for entry in self._request.context or ()
            ]
            before = latest(self.items, CONTEXT) or []
            if context != before or (context and not only_changed):
                blocks["context"] = attachment(CONTEXT, context)
        if self._accepts("state"):
            state = {} if self._request.state is None else self._request.state
            before = latest(self.items, STATE, self._policy.state_tools)
            if state != ({} if before is None else before) or (state != {} and not only_changed):
                blocks["state"] = attachment(STATE, state)
        return blocks

    def _decisions(self) -> list[Decision]:
        """A client repeats its decisions until a run succeeds, so a late one is no error."""
        undecided = {call.id: call for call in self._conversation.pending}
        # A client cancels an interrupt that has expired, which must not count as a denial.
        expired = {id for id, call in undecided.items() if (call.expires_at or inf) <= time()}
        undecided = {id: call for id, call in undecided.items() if id not in expired}
        closed = {
            item.id
            for item in self.items
            if item.type == "call" and item.state in ("denied", "not_run", "unknown")
        }
        late = []
        decisions = []
        for entry in self._request.resume or ():
            call = undecided.pop(entry.interrupt_id, None)
            if call is None:
                late.append(entry.interrupt_id)
            elif entry.status == "cancelled" and call.id in self.browser_tools.jobs:
                # A client must cancel or resolve each of its interrupts to send anything at all.
                self.ignored.append(f"The cancel of {call.id}: only the server can deny its job.")
            elif entry.status == "cancelled":
                decisions.append(Decision(call.id, "deny"))
            elif call.kind == "approval":
                decisions.append(self._approval_or_denial(call, entry.payload))
            elif call.kind == "question":
                decisions.append(Decision(call.id, "answer", entry.payload))
            else:
                self.ignored.append(f"The answer to {call.id}: only the server can give it.")
        for message in self._request.messages:
            if message.role != "tool":
                continue
            id = message.tool_call_id
            call = undecided.pop(id, None)
            if call is None:
                if (id in closed or id in expired) and message.id != result_id(id):
                    late.append(id)
            elif self.browser_tools.answers(id=id, name=call.name, kind=call.kind):
                decisions.append(Decision(id, "answer", self._result(message)))
            else:
                self.ignored.append(f"The result of {id}: its tool is not the browser's.")
        self._explain_late_answers(late, expired)
        return decisions

    def _explain_late_answers(self, ids: Iterable[str], expired: Collection[str]) -> None:
        """`expired` are the calls past their deadline that no run has closed yet."""
        journal = self._conversation.turn.journal
        for id in dict.fromkeys(ids):
            why = "was closed: it expired" if id in expired else why_not_pending(id, journal)
            self.ignored.append(f"The answer to {id}: the call {why}.")
            self.lacks_history = True  # the turn has gone on without the client

    def _approval_or_denial(self, call: PendingCall, payload: Any) -> Decision:
        try:
            approval = _Approval.model_validate(payload)
        except pydantic.ValidationError as error:
            raise unprocessable(
                'An approval is {"approved": true or false}. It may have a "reason", and '
                '"editedArgs" with all of the arguments.'
            ) from error
        if not approval.approved:
            return Decision(call.id, "deny", approval.reason)
        if approval.edited_args is not None:
            require_editable(call, self._policy.show)
        return Decision(call.id, "approve", input=approval.edited_args)

    def _result(self, message: ag.ToolMessage) -> str | list[Block]:
        if message.error:
            return f"Failed: {message.error}"
        if isinstance(message.content, str):
            return message.content
        return self._blocks(message.content) or ""

    def _blocks(self, content: str | list[Any]) -> list[Block]:
        """The protocol wants a part that cannot be used skipped, and not the run refused."""
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        blocks = []
        for part in content:
            if part.type == "text":
                blocks.append({"type": "text", "text": part.text})
            elif _is_inline_file(part):
                data = {"media_type": part.source.mime_type, "data": part.source.value}
                blocks.append({"type": part.type, "source": {"type": "base64", **data}})
            elif file := stored_file(part, self.items):
                blocks.append(file)
            else:
                self.ignored.append(
                    f"A part of type {part.type}: only text, inline images and PDFs are read."
                )
        return blocks


def _is_inline_file(part: Any) -> bool:
    """A URL or a file id would be read with the server's rights, not the user's."""
    if part.type not in ("image", "document") or part.source.type != "data":
        return False
    return bool(part.type == "image" or part.source.mime_type == "application/pdf")


def _definitions(tools: Iterable[ag.Tool]) -> list[dict[str, Any]]:
    try:
        return client_definitions(
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in tools
        )
    except (TypeError, ValueError) as error:
        raise unprocessable(str(error)) from error


class _Approval(pydantic.BaseModel, strict=True, extra="forbid"):
    """Other fields are refused: an edit under another name must not pass for a plain approval."""

    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = pydantic.Field(None, alias="editedArgs")


def _check_depth(request: ag.RunAgentInput) -> None:
    """A discarded reply has the messages sent back in mid-stream, too late to refuse them."""
    values: list[Any] = [*request.messages, *(request.tools or ()), request.state]
    values += request.resume or ()
    for _ in range(_MAX_DEPTH):
        values = [member for value in values for member in _members(value)]
    if values:
        raise unprocessable(
            f"A message, tool, state or answer is nested more than {_MAX_DEPTH} deep."
        )


def _members(value: object) -> Iterable[object]:
    # Each request brings the whole history, so the commonest values are tried first.
    if value is None or isinstance(value, str):
        return ()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, pydantic.BaseModel):
        return [*vars(value).values(), *(value.model_extra or {}).values()]
    return value if isinstance(value, list) else ()
