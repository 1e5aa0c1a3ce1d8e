"""Events, as `Show` lets them through, in AG-UI's terms. No await and no I/O.

AG-UI cannot take back a delta, only replace the client's whole list of messages. So this keeps that list as the
client has it, to send without the reply that was discarded.

The events that come with every delta and call are plain dicts: the protocol's models would double a round's CPU.
"""

import json
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from ag_ui import core as ag
from sse_starlette import ServerSentEvent

View = dict[str, Any]
Events = Iterator[ag.BaseEvent | View]

_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


class Translator:
    def __init__(self, request: ag.RunAgentInput, browser_tools: Collection[str]) -> None:
        self.denied: list[str] = []
        self.announced = {
            call.id
            for message in request.messages
            if message.role == "assistant"
            for call in message.tool_calls or ()
        }
        self._request, self._browser_tools = request, browser_tools
        self._messages: list[View] = []
        self._kept = 0  # how many of them came before this round
        self._reply: View | None = None  # the message that calls are added to
        self._streaming: View | None = None
        self._deltas: list[str] = []
        self._pending: list[View] = []

    def encode(self, view: View) -> bytes:
        events = [
            each if isinstance(each, dict) else each.model_dump(by_alias=True)
            for each in self._translate(view)
        ]
        # `json`, as other encoders raise on a lone surrogate, which a message from the browser may hold.
        return b"".join([ServerSentEvent(json.dumps(each), sep="\n").encode() for each in events])

    def _translate(self, view: View) -> Events:
        match view["type"]:
            case "text_delta":
                yield from self._delta(view, "assistant")
            case "thinking_delta":
                yield from self._delta(view, "reasoning")
            case "tool_started":
                yield from self._call(view, view["call_id"], view)
            case "tool_finished":
                if view["call_id"] in self.announced:
                    yield self._result(
                        view["call_id"], view["outcome"], view.get("content") or view["outcome"]
                    )
            case "request_started":
                pass
            case "request_finished":
                yield from self._end_message()
            case "reply_discarded":
                yield from self._discard()
            case "round_started":
                self._kept, self._reply = len(self._messages), None
                yield ag.StepStartedEvent(step_name=f"round {view['round']}")
            case "round_finished":
                yield from self._end_message()
                yield {
                    "type": "STEP_FINISHED",
                    "stepName": f"round {view['round']}",
                    "metadata": {"fanloop": view},
                }
            case "run_started":
                thread_id, run_id = self._request.thread_id, self._request.run_id
                yield ag.RunStartedEvent(
                    thread_id=thread_id, run_id=run_id, protocol_version=ag.PROTOCOL_VERSION
                )
                yield from (self._result(call_id, "denied", "denied") for call_id in self.denied)
            case "run_paused":
                self._pending = view["pending"]
                for call in self._pending:
                    yield from self._call(view, call["id"], call)
            case "run_finished":
                yield self._ending(view)
            case kind:
                yield {"type": "CUSTOM", "name": f"fanloop.{kind}", "value": view}

    def _add(self, view: View, role: str) -> View:
        self._messages.append(message := {"id": f"{view['run_id']}-{view['seq']}", "role": role})
        if role == "assistant":
            self._reply = message
        return message

    def _delta(self, view: View, role: str) -> Events:
        if self._streaming is None or self._streaming["role"] != role:
            yield from self._end_message()
            self._streaming = self._add(view, role)
            if role == "assistant":
                yield ag.TextMessageStartEvent(message_id=self._streaming["id"], role="assistant")
            else:
                yield ag.ReasoningStartEvent(message_id=self._streaming["id"])
                yield ag.ReasoningMessageStartEvent(message_id=self._streaming["id"])
        self._deltas.append(view["text"])
        kind = "TEXT_MESSAGE_CONTENT" if role == "assistant" else "REASONING_MESSAGE_CONTENT"
        yield {"type": kind, "messageId": self._streaming["id"], "delta": view["text"]}

    def _end_message(self) -> Events:
        if message := self._streaming:
            message["content"], self._deltas, self._streaming = "".join(self._deltas), [], None
            if message["role"] == "assistant":
                yield ag.TextMessageEndEvent(message_id=message["id"])
            else:
                yield ag.ReasoningMessageEndEvent(message_id=message["id"])
                yield ag.ReasoningEndEvent(message_id=message["id"])

    def _call(self, view: View, call_id: str, call: View) -> Events:
        if call_id in self.announced:  # by the run that paused on it
            return
        self.announced.add(call_id)
        yield from self._end_message()
        reply = self._reply or self._add(view, "assistant")
        function = {
            "name": call["name"],
            "arguments": msgspec.json.encode(call.get("input", {})).decode(),
        }
        reply.setdefault("tool_calls", []).append(
            {"id": call_id, "type": "function", "function": function}
        )
        start = {
            "toolCallId": call_id,
            "toolCallName": call["name"],
            "parentMessageId": reply["id"],
        }
        yield {"type": "TOOL_CALL_START", **start}
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": function["arguments"]}
        yield {"type": "TOOL_CALL_END", "toolCallId": call_id}

    def _result(self, call_id: str, outcome: str, content: str | list[View]) -> View:
        if not isinstance(content, str):
            content = "\n".join(block.get("text", f"[{block['type']}]") for block in content)
        message_id = f"{call_id}-result"
        result = {
            "toolCallId": call_id,
            "content": content,
            "role": "tool",
            "metadata": {"outcome": outcome},
        }
        self._messages.append({"id": message_id, **result})
        return {"type": "TOOL_CALL_RESULT", "messageId": message_id, **result}

    def _discard(self) -> Events:
        yield from self._end_message()
        if dropped := self._messages[self._kept :]:
            self.announced -= {
                call["id"] for message in dropped for call in message.get("tool_calls", ())
            }
            # Clients keep their own reasoning unless the snapshot has some, so it is blanked and not left out.
            blanked = [
                {**message, "content": ""} for message in dropped if message["role"] == "reasoning"
            ]
            self._messages[self._kept :], self._reply = blanked, None
            yield ag.MessagesSnapshotEvent.model_validate(
                {"messages": [*self._request.messages, *self._messages]}
            )

    def _ending(self, view: View) -> ag.BaseEvent:
        usage = [_usage(**view["usage"])] if "usage" in view else None
        if view["outcome"] == "failed":
            message = view.get("message", f"The run failed with {view['error']}.")
            return ag.RunErrorEvent(message=message, code=view["error"], usage=usage)
        theirs = [
            c["id"]
            for c in self._pending
            if c["kind"] == "external" and c["name"] in self._browser_tools
        ]
        outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome(
            pending_tool_call_ids=theirs or None
        )
        if view["outcome"] == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif interrupts := [_interrupt(call) for call in self._pending if call["id"] not in theirs]:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        request = self._request
        return ag.RunFinishedEvent(
            thread_id=request.thread_id, run_id=request.run_id, outcome=outcome, usage=usage
        )


def _interrupt(call: View) -> ag.Interrupt:
    call_id, name = call["id"], call["name"]
    if call["kind"] == "external":
        return ag.Interrupt(
            id=call_id,
            tool_call_id=call_id,
            reason="fanloop:external",
            message=f"Waiting for {name}.",
        )
    return ag.Interrupt(
        id=call_id,
        tool_call_id=call_id,
        reason="tool_call",
        message=f"Run {name}?",
        response_schema=_APPROVAL,
    )


def _usage(**counts: int) -> ag.TokenUsage:
    read, written = counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]
    given, made = counts["input_tokens"] + read + written, counts["output_tokens"]
    return ag.TokenUsage(
        input_tokens=given,
        output_tokens=made,
        total_tokens=given + made,
        cached_input_tokens=read,
        cache_write_input_tokens=written,
    )
