"""A transcript, as `Show` lets it through, as AG-UI's messages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from ag_ui import core as ag

from ...lowlevel import content_text
from .._show import View
from .prompts import Origin

Message = dict[str, Any]  # as on the wire

_OPEN_STATES = ("requested", "waiting", "started", "interrupted")


def calls_in(messages: Iterable[ag.Message]) -> set[str]:
    """The ids of the calls that a client with these messages knows."""
    return {
        call.id
        for message in messages
        if message.role == "assistant"
        for call in message.tool_calls or ()
    }


def history(items: Sequence[View], origins: Iterable[Origin]) -> list[Message]:
    """The messages for a transcript. `origins` has one for each of its user's items."""
    origins = iter(origins)
    messages: list[Message] = []
    reply: Message = {}
    for place, item in enumerate(items):
        if item["type"] == "user":
            origin = next(origins)
            content = _user_content(item, origin.stand_ins)
            message = {"id": origin.message_id, "role": "user", "content": content}
            if message["content"]:  # or it was only context and state
                messages.append(message)
        elif item["type"] == "reply":
            if thinking := item.get("thinking"):
                messages.append(
                    {"id": f"thought-{place}", "role": "reasoning", "content": thinking}
                )
            reply = {"id": f"reply-{place}", "role": "assistant", "content": item["text"]}
            messages.append(reply)
        elif item["type"] == "call":
            # A sub-agent's call is the user's business only while it waits for them.
            waiting = [call for call in calls_among(item["subagent"]) if call["waits_for"]]
            for call in [item, *waiting]:
                announced = tool_call(call["id"], call["name"], arguments_of(call))
                reply.setdefault("toolCalls", []).append(announced)
            if has_result(item):
                messages.append(tool_message(item["id"], item["state"], item.get("content")))
    return messages


def calls_among(items: Iterable[View]) -> Iterator[View]:
    """The calls in a transcript, at any depth."""
    for item in items:
        if item["type"] == "call":
            yield item
            yield from calls_among(item["subagent"])


def has_result(call: View) -> bool:
    return call["state"] not in _OPEN_STATES


def arguments_of(call: View) -> str:
    """Hidden arguments read as none."""
    return msgspec.json.encode(call.get("input", {})).decode()


def tool_call(call_id: str, name: str, arguments: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result_id(call_id: str) -> str:
    """The id of the server's message with a call's result. A client chooses those of its own."""
    return f"{call_id}-result"


def tool_message(call_id: str, outcome: str, content: str | list[View] | None) -> Message:
    """A result whose content is hidden reads as its outcome."""
    return {
        "id": result_id(call_id),
        "role": "tool",
        "toolCallId": call_id,
        "content": content_text(content or outcome),
        "metadata": {"outcome": outcome},
    }


def _user_content(item: View, stand_ins: list[Message]) -> str | list[Message]:
    text: str = item["text"]
    if not item["images"] and not stand_ins:
        return text
    parts: list[Message] = [{"type": "text", "text": text}] if text else []
    for image in item["images"]:
        source = {"type": "data", "mimeType": image["media_type"], "value": image["data"]}
        parts.append({"type": "image", "source": source})
    return parts + stand_ins
