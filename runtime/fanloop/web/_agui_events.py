"""Events, as `Show` lets them through, in AG-UI's terms. No await and no I/O.

The events that come with every delta and call are plain dicts: the protocol's models would double
a round's CPU.
"""

import json
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from ag_ui import core as ag
from sse_starlette import ServerSentEvent

from ..lowlevel import content_text
from ._show import View

Message = dict[str, Any]
Events = Iterator[ag.BaseEvent | dict[str, Any]]

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


def calls_in(request: ag.RunAgentInput) -> set[str]:
    """The ids of the calls that the client already knows."""
    return {
        call.id
        for message in request.messages
        if message.role == "assistant"
        for call in message.tool_calls or ()
    }


class Translator:
    """Translates one run, and owns a copy of the messages that the run has added to the client's.

    AG-UI cannot take back a delta, only replace the client's whole list of messages. The copy is
    there to send that list again, without a reply that was discarded.

    Args:
        denied: The calls that this request denies. No event of the run reports their results.
    """

    def __init__(
        self, request: ag.RunAgentInput, *, browser_tools: Collection[str], denied: Collection[str]
    ) -> None:
        self._request = request
        self._browser_tools = browser_tools
        self._denied = denied
        self._announced = calls_in(request)
        self._messages: list[Message] = []
        self._round_start = 0  # how many of them came before this round
        self._reply: Message | None = None  # the message that calls are added to
        self._streaming: Message | None = None  # the message that deltas are added to
        self._deltas: list[str] = []
        self._pending: list[View] = []

    def encode(self, view: View) -> bytes:
        """The AG-UI events for one event of the run, as they go on the wire."""
        frames = []
        for event in self._translate(view):
            fields = event if isinstance(event, dict) else event.model_dump(by_alias=True)
            # Other encoders raise on a lone surrogate, which a message from the browser may hold.
            frames.append(ServerSentEvent(json.dumps(fields), sep="\n").encode())
        return b"".join(frames)

    def _translate(self, view: View) -> Events:
        match view["type"]:
            case "text_delta":
                yield from self._delta(view, "assistant")
            case "thinking_delta":
                yield from self._delta(view, "reasoning")
            case "tool_started":
                yield from self._announce(view, view["call_id"], call=view)
            case "tool_finished":
                if view["call_id"] in self._announced:
                    yield self._result(view["call_id"], view["outcome"], view.get("content"))
            case "request_started":
                pass
            case "request_finished":
                yield from self._end_message()
            case "reply_discarded":
                yield from self._discard()
            case "round_started":
                self._round_start = len(self._messages)
                self._reply = None
                yield ag.StepStartedEvent(step_name=f"round {view['round']}")
            case "round_finished":
                yield from self._end_message()
                yield {
                    "type": "STEP_FINISHED",
                    "stepName": f"round {view['round']}",
                    "metadata": {"fanloop": view},
                }
            case "run_started":
                yield ag.RunStartedEvent(
                    thread_id=self._request.thread_id,
                    run_id=self._request.run_id,
                    protocol_version=ag.PROTOCOL_VERSION,
                )
                for call_id in self._denied:
                    yield self._result(call_id, "denied", content=None)
            case "run_paused":
                self._pending = view["pending"]
                for call in self._pending:
                    yield from self._announce(view, call["id"], call=call)
            case "run_finished":
                yield self._ending(view)
            case kind:
                yield {"type": "CUSTOM", "name": f"fanloop.{kind}", "value": view}

    def _add_message(self, view: View, role: str) -> Message:
        message = {"id": f"{view['run_id']}-{view['seq']}", "role": role}
        self._messages.append(message)
        if role == "assistant":
            self._reply = message
        return message

    def _delta(self, view: View, role: str) -> Events:
        if self._streaming is None or self._streaming["role"] != role:
            yield from self._end_message()
            self._streaming = self._add_message(view, role)
            if role == "assistant":
                yield ag.TextMessageStartEvent(message_id=self._streaming["id"], role="assistant")
            else:
                yield ag.ReasoningStartEvent(message_id=self._streaming["id"])
                yield ag.ReasoningMessageStartEvent(message_id=self._streaming["id"])
        self._deltas.append(view["text"])
        kind = "TEXT_MESSAGE_CONTENT" if role == "assistant" else "REASONING_MESSAGE_CONTENT"
        yield {"type": kind, "messageId": self._streaming["id"], "delta": view["text"]}

    def _end_message(self) -> Events:
        message = self._streaming
        if message is None:
            return
        message["content"] = "".join(self._deltas)
        self._deltas.clear()
        self._streaming = None
        if message["role"] == "assistant":
            yield ag.TextMessageEndEvent(message_id=message["id"])
        else:
            yield ag.ReasoningMessageEndEvent(message_id=message["id"])
            yield ag.ReasoningEndEvent(message_id=message["id"])

    def _announce(self, view: View, call_id: str, call: View) -> Events:
        if call_id in self._announced:  # by the run that paused on it
            return
        self._announced.add(call_id)
        yield from self._end_message()
        reply = self._reply or self._add_message(view, "assistant")
        arguments = msgspec.json.encode(call.get("input", {})).decode()
        function = {"name": call["name"], "arguments": arguments}
        reply.setdefault("tool_calls", []).append(
            {"id": call_id, "type": "function", "function": function}
        )
        yield {
            "type": "TOOL_CALL_START",
            "toolCallId": call_id,
            "toolCallName": call["name"],
            "parentMessageId": reply["id"],
        }
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": arguments}
        yield {"type": "TOOL_CALL_END", "toolCallId": call_id}

    def _result(
        self, call_id: str, outcome: str, content: str | list[View] | None
    ) -> dict[str, Any]:
        """A result whose content is hidden reads as its outcome."""
        message_id = f"{call_id}-result"
        result = {
            "toolCallId": call_id,
            "content": content_text(content or outcome),
            "role": "tool",
            "metadata": {"outcome": outcome},
        }
        self._messages.append({"id": message_id, **result})
        return {"type": "TOOL_CALL_RESULT", "messageId": message_id, **result}

    def _discard(self) -> Events:
        yield from self._end_message()
        dropped = self._messages[self._round_start :]
        if not dropped:
            return
        del self._messages[self._round_start :]
        self._reply = None
        for message in dropped:
            self._announced -= {call["id"] for call in message.get("tool_calls", ())}
            # Clients keep their own reasoning unless the snapshot has some, so it is only blanked.
            if message["role"] == "reasoning":
                self._messages.append({**message, "content": ""})
        messages = [*self._request.messages, *self._messages]
        yield ag.MessagesSnapshotEvent.model_validate({"messages": messages})

    def _ending(self, view: View) -> ag.BaseEvent:
        usage = [_token_usage(view["usage"])] if "usage" in view else None
        if view["outcome"] == "failed":
            message = view.get("message", f"The run failed with {view['error']}.")
            return ag.RunErrorEvent(message=message, code=view["error"], usage=usage)
        return ag.RunFinishedEvent(
            thread_id=self._request.thread_id,
            run_id=self._request.run_id,
            outcome=self._outcome(view),
            usage=usage,
        )

    def _outcome(self, view: View) -> ag.RunFinishedOutcome:
        if view["outcome"] == "cancelled":
            return ag.RunFinishedCancelledOutcome()
        interrupts = [_interrupt(call) for call in self._pending if not self._is_for_browser(call)]
        if interrupts:
            return ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        call_ids = [call["id"] for call in self._pending]
        return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=call_ids or None)

    def _is_for_browser(self, call: View) -> bool:
        return call["kind"] == "external" and call["name"] in self._browser_tools


def _interrupt(call: View) -> ag.Interrupt:
    if call["kind"] == "external":
        return ag.Interrupt(
            id=call["id"],
            tool_call_id=call["id"],
            reason="fanloop:external",
            message=f"Waiting for {call['name']}.",
        )
    return ag.Interrupt(
        id=call["id"],
        tool_call_id=call["id"],
        reason="tool_call",
        message=f"Run {call['name']}?",
        response_schema=_APPROVAL_SCHEMA,
    )


def _token_usage(usage: View) -> ag.TokenUsage:
    """AG-UI counts cached tokens as input, which the API does not."""
    cache_read = usage["cache_read_input_tokens"]
    cache_write = usage["cache_creation_input_tokens"]
    input_tokens = usage["input_tokens"] + cache_read + cache_write
    return ag.TokenUsage(
        input_tokens=input_tokens,
        output_tokens=usage["output_tokens"],
        total_tokens=input_tokens + usage["output_tokens"],
        cached_input_tokens=cache_read,
        cache_write_input_tokens=cache_write,
    )
