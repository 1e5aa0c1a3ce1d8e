"""Checks the blocks and messages inside an entry, which its decoder sees only as dicts.

Only the fields that fanloop reads are checked. Any other is for the API to judge, and a journal
that holds what the API has turned down must still open.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from . import entries
from .content import SERVER_CALLS, Block, Message

_Fields = tuple[tuple[str, type | tuple[type, ...]], ...]


class _Shape(NamedTuple):
    """The types of some fields. An optional one may also be null or empty, as from a gateway."""

    required: _Fields = ()
    optional: _Fields = ()


_CALL = _Shape((("id", str), ("input", dict)), (("name", str), ("toolset_name", str)))
_FILE = _Shape(optional=(("source", dict),))
_UNREAD = _Shape()
_BLOCKS = {
    "text": _Shape((("text", str),), (("citations", (list, dict)),)),
    "thinking": _Shape(optional=(("thinking", str), ("signature", str))),
    "image": _FILE,
    "document": _FILE,
    "tool_use": _CALL,
    **dict.fromkeys(SERVER_CALLS, _CALL),
    "tool_result": _Shape(
        (("tool_use_id", str), ("content", (str, list))), (("is_error", bool), ("status", str))
    ),
}
_ROLES = ("user", "assistant", "system")


def check_entry(entry: entries.Entry) -> None:
    """Raise `ValueError`, naming the field, for an entry that would fail when it is used."""
    match entry:
        case entries.CallResult():
            if not isinstance(entry.content, str):
                check_blocks(entry.content)
        case entries.Spent() | entries.Started():
            pass  # they have no blocks, and are too common to be tried against every case
        case entries.Reply():
            _check_reply(entry)
        case entries.Input() | entries.Steering() | entries.Queued():
            check_blocks(entry.content)
        case entries.Nested():
            check_entry(entry.entry)
        case entries.Waiting(default=list(blocks)):
            check_blocks(blocks)
        case entries.Answered(early=True) if not isinstance(entry.value, str):
            check_blocks(entry.value)
        case entries.Lost() | entries.Rewind():
            check_blocks(entry.note)
        case entries.Restart():
            _check_messages(entry.messages)
            if entry.reason == "import":
                _check_results_have_calls(entry.messages)
        case entries.Revision():
            for blocks in entry.messages.values():
                check_blocks(blocks)


def check_blocks(blocks: Iterable[Any]) -> None:
    """Raise `ValueError`, naming the field, for a block that fanloop could not read."""
    for block in blocks:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str):
            raise ValueError("a block must be an object whose `type` is a string")
        required, optional = _BLOCKS.get(kind, _UNREAD)
        for name, expected in required:
            if not isinstance(block.get(name), expected):
                raise _wrong_type(block, name)
        for name, expected in optional:
            if block.get(name) and not isinstance(block[name], expected):
                raise _wrong_type(block, name)
        if not isinstance(block.get("tool_use_id", ""), str):
            raise _wrong_type(block, "tool_use_id")
        caller = block.get("caller")
        if caller and not (
            isinstance(caller, dict) and isinstance(caller.get("tool_id") or "", str)
        ):
            raise _wrong_type(block, "caller")
        if kind == "tool_result" and isinstance(block["content"], list):
            check_blocks(block["content"])


def _check_reply(reply: entries.Reply) -> None:
    check_blocks(reply.content)
    check_blocks(reply.tool_changes)
    for block in reply.content:
        # A call of an imported history may lack its name, since that call is never run.
        if block["type"] == "tool_use" and not isinstance(block.get("name"), str):
            raise _wrong_type(block, "name")
    if reply.container and not isinstance(reply.container.get("id"), str):
        raise ValueError("a container's `id` must be a string")


def _check_messages(messages: list[Message]) -> None:
    for message in messages:
        if message.get("role") not in _ROLES:
            raise ValueError(f"a message's `role` must be one of {_ROLES}")
        content = message.get("content")
        if not isinstance(content, list) or not (content or message["role"] == "system"):
            raise ValueError("a message's `content` must be a list of blocks")
        check_blocks(content)


def _check_results_have_calls(messages: list[Message]) -> None:
    calls = set()
    for message in messages:
        for block in message["content"]:
            place = (message["role"], block["type"])
            if place == ("assistant", "tool_use"):
                calls.add(block["id"])
            elif place == ("user", "tool_result") and block["tool_use_id"] not in calls:
                raise ValueError(f"the result for {block['tool_use_id']!r} has no call")


def _wrong_type(block: Block, name: str) -> ValueError:
    found = f"cannot be this {type(block[name]).__name__}" if name in block else "is missing"
    return ValueError(f"the `{name}` of a {block['type']} block {found}")
