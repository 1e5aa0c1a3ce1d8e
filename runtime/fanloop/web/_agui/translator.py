"""Events, as `Show` lets them through, in AG-UI's terms.

The events are plain dicts: the protocol's models would double a round's CPU.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ag_ui import core as ag

from ...lowlevel import content_text
from .._show import View
from .messages import (
    Message,
    arguments_of,
    calls_among,
    calls_in,
    has_result,
    result_id,
    tool_call,
    tool_message,
)

Events = Iterator[dict[str, Any]]

_DELTA_TYPES = {"assistant": "TEXT_MESSAGE_CONTENT", "reasoning": "REASONING_MESSAGE_CONTENT"}


@dataclass
class _Stream:
    """The message or the call that deltas are being added to."""

    target: Message
    deltas: list[str] = field(default_factory=list)


class Translator:
    """Translates the events of one AG-UI run, and owns a copy of the messages that its client has.

    AG-UI cannot take back a delta, only replace the client's whole list of messages. The copy is
    there to send that list again, without a reply that was discarded.

    Attributes:
        unanswered: The calls that the client knows, and has no result for.
    """

    def __init__(self, messages: list[ag.Message], state_tools: Collection[str]) -> None:
        answered = {message.tool_call_id for message in messages if message.role == "tool"}
        self._announced = calls_in(messages)
        self.unanswered = self._announced - answered
        self._state_tools = state_tools
        self._messages: dict[str, Message | ag.Message] = {each.id: each for each in messages}
        self._withdrawable: list[Message] = []  # what the current round's reply has added
        self._reply: Message | None = None  # the message that calls are added to
        self._stream: _Stream | None = None
        self._step: str | None = None

    def translate(self, view: View) -> Events:
        """The events for one of the run's. Those for its start and its end are not made here."""
        match view["type"]:
            case "text_delta":
                yield from self._text(view, "assistant")
            case "thinking_delta":
                yield from self._text(view, "reasoning")
            case "tool_input_delta":
                yield from self._arguments(view)
            case "tool_started" | "server_tool_started":
                yield from self._announce(view, view["call_id"], call=view)
            case "tool_finished":
                yield from self._finish_call(view)
            case "server_tool_finished":
                yield from self._finish_server_call(view)
            case "request_finished":
                yield from self._end_stream()
            case "reply_discarded":
                yield from self._discard()
            case "round_started":
                yield from self.end_step()  # that of a worker which died
                self._withdrawable = []
                self._reply = None
                self._step = f"round {view['round']}"
                yield {"type": "STEP_STARTED", "stepName": self._step}
            case "round_finished":
                yield from self.end_step(view)
            case "run_paused":
                for call in view["pending"]:
                    yield from self._announce(view, call.get("call_id", call["id"]), call=call)
            case "run_started" | "request_started" | "run_finished":
                pass
            case kind:
                yield {"type": "CUSTOM", "name": f"fanloop.{kind}", "value": view}
                while view["type"] == "subagent_event":
                    view = view["event"]
                if view["type"] == "tool_finished":  # perhaps of a call that the user approved
                    yield from self._finish_call(view)

    def restate(self, messages: list[Message]) -> Events:
        """Replace the client's messages."""
        yield from self._end_stream()
        if self._messages:
            # A client keeps the messages that it knows in place, and would add the rest after them.
            yield {"type": "MESSAGES_SNAPSHOT", "messages": []}
        self._messages = {message["id"]: message for message in messages}
        self._announced = {call["id"] for each in messages for call in each.get("toolCalls", ())}
        self.unanswered = self._announced - {message.get("toolCallId") for message in messages}
        self._withdrawable = []
        self._reply = None
        yield self._snapshot()

    def settle(self, items: Iterable[View]) -> Events:
        """The results that a transcript has and no event had, as of a call that never ran."""
        for call in calls_among(items):
            if call["id"] in self.unanswered and has_result(call):
                yield self.result(call["id"], call["state"], call.get("content"))

    def result(self, call_id: str, outcome: str, content: Any) -> dict[str, Any]:
        """A second one for a call, as after an interruption, takes the place of the first."""
        message = tool_message(call_id, outcome, content)
        self._messages[message["id"]] = message
        self.unanswered.discard(call_id)
        fields = {key: value for key, value in message.items() if key != "id"}
        return {"type": "TOOL_CALL_RESULT", "messageId": message["id"], **fields}

    def end_step(self, timings: View | None = None) -> Events:
        """Close all that is open."""
        yield from self._end_stream()
        if self._step:
            metadata = {"metadata": {"fanloop": timings}} if timings else {}
            yield {"type": "STEP_FINISHED", "stepName": self._step, **metadata}
            self._step = None

    # Messages

    def _add_message(self, view: View, role: str) -> Message:
        message = {"id": f"{view['run_id']}-{view['seq']}", "role": role}
        self._messages[message["id"]] = message
        self._withdrawable.append(message)
        if role == "assistant":
            self._reply = message
        return message

    def _text(self, view: View, role: str) -> Events:
        stream = self._stream
        if stream is None or stream.target.get("role") != role:
            yield from self._end_stream()
            stream = _Stream(self._add_message(view, role))
            self._stream = stream
            name = {"messageId": stream.target["id"]}
            if role == "assistant":
                yield {"type": "TEXT_MESSAGE_START", **name, "role": role}
            else:
                yield {"type": "REASONING_START", **name}
                yield {"type": "REASONING_MESSAGE_START", **name, "role": role}
        stream.deltas.append(view["text"])
        yield {"type": _DELTA_TYPES[role], "messageId": stream.target["id"], "delta": view["text"]}

    def _end_stream(self) -> Events:
        if self._stream is None:
            return
        target = self._stream.target
        text = "".join(self._stream.deltas)
        self._stream = None
        if "function" in target:
            target["function"]["arguments"] = text
            yield {"type": "TOOL_CALL_END", "toolCallId": target["id"]}
            return
        target["content"] = text
        if target["role"] == "assistant":
            yield {"type": "TEXT_MESSAGE_END", "messageId": target["id"]}
        else:
            yield {"type": "REASONING_MESSAGE_END", "messageId": target["id"]}
            yield {"type": "REASONING_END", "messageId": target["id"]}

    def _discard(self) -> Events:
        yield from self._end_stream()
        if not self._withdrawable:
            return
        for message in self._withdrawable:
            # Clients keep their own reasoning unless the snapshot has some, so it is only blanked.
            if message["role"] == "reasoning":
                message["content"] = ""
                continue
            del self._messages[message["id"]]
            for call in message.get("toolCalls", ()):
                self._messages.pop(result_id(call["id"]), None)
                self._announced.discard(call["id"])
                self.unanswered.discard(call["id"])
        self._withdrawable = []
        self._reply = None
        yield self._snapshot()

    def _snapshot(self) -> dict[str, Any]:
        messages = [
            message if isinstance(message, dict) else message.model_dump(by_alias=True)
            for message in self._messages.values()
        ]
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    # Calls

    def _is_streaming(self, call_id: str) -> bool:
        return self._stream is not None and self._stream.target["id"] == call_id

    def _start_call(self, view: View, call_id: str, name: str) -> Events:
        yield from self._end_stream()
        self._announced.add(call_id)
        self.unanswered.add(call_id)
        reply = self._reply or self._add_message(view, "assistant")
        self._stream = _Stream(tool_call(call_id, name, arguments=""))
        reply.setdefault("toolCalls", []).append(self._stream.target)
        yield {
            "type": "TOOL_CALL_START",
            "toolCallId": call_id,
            "toolCallName": name,
            "parentMessageId": reply["id"],
        }

    def _add_arguments(self, call_id: str, text: str) -> Events:
        if self._stream and self._is_streaming(call_id):
            self._stream.deltas.append(text)
            yield {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": text}

    def _arguments(self, view: View) -> Events:
        call_id = view["call_id"]
        if not view["text"]:
            return  # a call with no arguments is announced later, with `{}`
        if call_id not in self._announced:
            yield from self._start_call(view, call_id, view["name"])
        yield from self._add_arguments(call_id, view["text"])

    def _announce(self, view: View, call_id: str, call: View) -> Events:
        """The call is whole. It may have streamed, or be known from the run that paused on it."""
        if call_id not in self._announced:
            # A call that starts early may do so amid a later one's arguments, which go on.
            later = self._stream if self._stream and "function" in self._stream.target else None
            if later:
                self._stream = None
            yield from self._start_call(view, call_id, call["name"])
            yield from self._add_arguments(call_id, arguments_of(call))
            yield from self._end_stream()
            self._stream = later
        elif self._is_streaming(call_id):
            yield from self._end_stream()

    def _finish_call(self, view: View) -> Events:
        outcome = view["outcome"]
        if view["call_id"] in self._announced and outcome != "paused":
            yield self.result(view["call_id"], outcome, view.get("content"))
        if view["name"] in self._state_tools and outcome == "ok":
            try:
                yield state_snapshot(json.loads(content_text(view["content"])))
            except (ValueError, RecursionError):
                yield ignored([f"The state from {view['name']}: it is not JSON, or was cut short."])

    def _finish_server_call(self, view: View) -> Events:
        if view["call_id"] in self._announced:
            content = json.dumps(view["content"]) if "content" in view else None
            yield self.result(view["call_id"], "error" if view["is_error"] else "ok", content)


def state_snapshot(state: Any) -> dict[str, Any]:
    return {"type": "STATE_SNAPSHOT", "snapshot": state}


def ignored(reasons: list[str]) -> dict[str, Any]:
    """The event that tells a client what was not used."""
    return {"type": "CUSTOM", "name": "fanloop.ignored", "value": list(dict.fromkeys(reasons))}
