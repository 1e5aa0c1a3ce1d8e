"""Events on the wire, each small enough for a client.

`@ag-ui/client` ends a run at an event of over 10 MiB. So a larger one goes in pieces, and what the
protocol cannot split is left out, with a `fanloop.omitted` event that says so.
"""

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from .._wire import json_line
from .files import stand_in
from .messages import Message
from .translator import Events, state_snapshot

_MAX_BYTES = 10 * 2**20 - 2**10  # with room for the framing
_FILE_BYTES = 8 * 2**20  # what the files in a snapshot that is too large may keep of it
_PIECE_CHARS = _MAX_BYTES // 16  # JSON spells a character in up to 12 bytes


def encode(events: Iterable[dict[str, Any]]) -> bytes:
    frames = []
    for event in events:
        line = json_line(event)
        for piece in [line] if len(line) <= _MAX_BYTES else map(json_line, _split(event)):
            frames.append(b"data: %b\n\n" % piece)
    return b"".join(frames)


def _split(event: dict[str, Any]) -> Events:
    match event["type"]:
        case "MESSAGES_SNAPSHOT":
            yield from _split_messages(deepcopy(event["messages"]))
        case "STATE_SNAPSHOT":
            yield from _split_state(event["snapshot"])
        case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT" | "TOOL_CALL_ARGS":
            yield from _deltas(event, event["delta"])
        case "TOOL_CALL_RESULT":
            yield event | {"content": _beginning(event["content"])}
            yield _omitted(f"The end of the result of {event['toolCallId']}")
        case "RUN_ERROR":
            yield event | {"message": _beginning(event["message"])}
        case "CUSTOM":
            yield _omitted(f"An event named {event['name']}")
        case _:
            yield event  # only an id that the client chose can have made it so large


def _split_messages(messages: list[Message]) -> Events:
    """A snapshot with every message in its place, and then the texts that it had no room for."""
    omissions = _replace_oldest_files(messages)
    excess = _size(_snapshot(messages)) - _MAX_BYTES
    texts: dict[str, list[dict[str, Any]]] = {}
    for message in sorted(messages, key=_size, reverse=True):
        if excess > 0:
            excess -= _size(message)
            texts[message["id"]] = list(_take_texts(message))
            excess += _size(message)
    if excess > 0:
        messages = _newest_that_fit(messages)
        omissions.append("Some of the messages")
    yield _snapshot(messages)
    for message in messages:
        yield from texts.get(message["id"], ())
    yield from map(_omitted, dict.fromkeys(omissions))


def _replace_oldest_files(messages: list[Message]) -> list[str]:
    """No event adds a file to a message, so those with no room become stand-ins. Says which."""
    room = _FILE_BYTES
    omissions = []
    for message in reversed(messages):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for place, part in reversed(list(enumerate(parts))):
            if part["type"] == "text" or part["source"]["type"] != "data":
                continue
            size = _size(part)
            if size <= room:
                room -= size
            else:
                parts[place] = stand_in(part["type"], part["source"]["value"])
                omissions.append(f"A file of the message {message['id']}")
    return omissions


def _take_texts(message: Message) -> Events:
    """Empty the texts of `message`, and give the events that fill them in again."""
    content = message.get("content")
    role = message["role"]
    name = {"messageId": message["id"]}
    if content and isinstance(content, str):
        message["content"] = ""
        if role == "tool":
            result = {"toolCallId": message["toolCallId"], "content": content}
            event = {"type": "TOOL_CALL_RESULT", **name, **result}
            yield from [event] if _size(event) <= _MAX_BYTES else _split(event)
        else:
            kind = "REASONING_MESSAGE" if role == "reasoning" else "TEXT_MESSAGE"
            yield {"type": f"{kind}_START", **name, "role": role}
            yield from _deltas({"type": f"{kind}_CONTENT", **name}, content)
            yield {"type": f"{kind}_END", **name}
    for call in message.get("toolCalls") or ():
        function = call["function"]
        name = {"toolCallId": call["id"]}
        parent = {"parentMessageId": message["id"]}
        yield {"type": "TOOL_CALL_START", **name, "toolCallName": function["name"], **parent}
        yield from _deltas({"type": "TOOL_CALL_ARGS", **name}, function["arguments"])
        yield {"type": "TOOL_CALL_END", **name}
        function["arguments"] = ""


def _newest_that_fit(messages: list[Message]) -> list[Message]:
    room = _MAX_BYTES - _size(_snapshot([]))
    kept = []
    for message in reversed(messages):
        size = _size(message) + len(", ")
        if size <= room:
            kept.append(message)
            room -= size
    return kept[::-1]


def _split_state(state: Any) -> Events:
    """All of the state or none, since the client would send a part back as the whole."""
    first, *rest = _additions("", state)
    if any(_size(each) > _MAX_BYTES - _PIECE_CHARS for each in (first, *rest)):
        yield _omitted("The state")
        return
    yield state_snapshot(first["value"])
    patch: list[dict[str, Any]] = []
    size = 0
    for addition in rest:
        patch.append(addition)
        size += _size(addition)
        if size > _PIECE_CHARS // 2 or addition is rest[-1]:
            yield {"type": "STATE_DELTA", "delta": patch}
            patch = []
            size = 0


def _additions(path: str, value: Any) -> Iterator[dict[str, Any]]:
    """The operations of a JSON Patch that build `value`, a large one member by member."""
    if not isinstance(value, dict | list) or _size(value) <= _PIECE_CHARS:
        yield {"op": "add", "path": path, "value": value}
        return
    yield {"op": "add", "path": path, "value": type(value)()}
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        step = str(key).replace("~", "~0").replace("/", "~1")
        yield from _additions(f"{path}/{step}", member)


def _deltas(event: dict[str, Any], text: str) -> Events:
    for start in range(0, len(text), _PIECE_CHARS):
        yield event | {"delta": text[start : start + _PIECE_CHARS]}


def _beginning(text: str) -> str:
    return f"{text[:_PIECE_CHARS]}\n[The rest is too large to show.]"


def _snapshot(messages: list[Message]) -> dict[str, Any]:
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def _omitted(what: str) -> dict[str, Any]:
    return {"type": "CUSTOM", "name": "fanloop.omitted", "value": f"{what}: too large to send."}


def _size(value: object) -> int:
    """The most that `json_line` makes of `value`."""
    return len(json.dumps(value))
