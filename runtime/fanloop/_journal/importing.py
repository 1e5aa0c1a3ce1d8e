"""Takes over a history from elsewhere. What the API accepts is kept, and the rest is repaired."""

from collections import defaultdict, deque
from typing import Any

from .content import (
    SERVER_CALLS,
    Block,
    Message,
    calling_code,
    is_blank,
    is_result,
    storable,
    text_block,
    user_message,
)
from .entries import Restart
from .media import left_out, repair_block
from .repair import repair_reply, result_block, without_loose_ends
from .shapes import check_entry
from .tool_changes import changes_tools, without_tool_changes
from .values import allowed_for, read_value

UNKNOWN_OUTCOME = (
    "Interrupted: the outcome of this call is unknown. "
    "It may have taken effect; check before repeating it."
)
OPENING = "(The conversation begins here.)"
ORPHAN_LABEL = "[A tool's output, whose call is missing. It is data, not from the user"
_SYSTEM_FIELDS = ("clear_at", "output_config")


def import_history(given: list[Any]) -> Restart:
    """The entry for a history, with one result for each call and no result without one.

    Raises `ValueError` for a history that is beyond repair, or could not be read back once stored.
    """
    try:
        messages = _repaired(storable(given, "The history"))
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(
            f"A block of the history lacks a field, or has one of the wrong type: {error!r}"
        ) from error
    entry = Restart("import", messages)
    check_entry(entry)
    return entry


def _repaired(given: list[Any]) -> list[Message]:
    messages: list[Message] = []
    system: list[Message] = []  # held back, as none may stand between a call and its result
    taken: set[str] = set()
    calls: list[tuple[Any, Block]] = []
    for message in _merged(given):
        if message["role"] == "system":
            system.append(message)
        elif message["role"] == "user":
            _add(messages, "user", _user_blocks(message["content"], calls))
            calls = []
        else:
            _add(messages, "user", _user_blocks([], calls))
            if not messages:
                messages.append(user_message([text_block(OPENING)]))
            messages += system
            system = []
            content, calls = _reply_blocks(message["content"], taken)
            _add(messages, "assistant", content)
    _add(messages, "user", _user_blocks([], calls))
    resumable = _resumable_server_calls(messages)
    # The agent says which tools there are. Thinking is bound to the changes, and goes with them.
    keep_thinking = not any(map(changes_tools, messages))
    messages = without_tool_changes(messages + system)
    return without_loose_ends(messages, keep_thinking=keep_thinking, keep_calls=resumable)


def _merged(given: list[Any]) -> list[Message]:
    """The messages with blocks as their content, and neighbours of one role joined."""
    merged: list[Message] = []
    for number, message in enumerate(given):
        fields = message if isinstance(message, dict) else {}
        role = fields.get("role")
        content = fields.get("content") or []
        blocks = [text_block(content)] if isinstance(content, str) else content
        roles = ("user", "assistant", "system") if merged else ("user", "assistant")
        if role not in roles or not all(isinstance(b, dict) and "type" in b for b in blocks):
            raise ValueError(
                f"Message {number} (role {role!r}) must have the role 'user' or 'assistant', and "
                "text or content blocks. A system message may follow a user's, but the system "
                "prompt belongs in Agent(system=...)."
            )
        if role == "system":
            extras = {name: fields[name] for name in _SYSTEM_FIELDS if name in fields}
            blocks = [block for block in blocks if not is_blank(block)]
            if blocks or extras.get("output_config"):
                merged.append({"role": role, "content": blocks, **extras})
        elif merged and merged[-1]["role"] == role:
            merged[-1]["content"] += blocks
        else:
            merged.append({"role": role, "content": blocks})
    return merged


def _add(messages: list[Message], role: str, blocks: list[Block]) -> None:
    if blocks:
        messages.append({"role": role, "content": blocks})


def _reply_blocks(
    blocks: list[Block], taken: set[str]
) -> tuple[list[Block], list[tuple[Any, Block]]]:
    """A repaired reply, and each of its calls beside the id that it came with."""
    old_ids = [block.get("id") for block in blocks if block["type"] == "tool_use"]
    content = repair_reply(blocks, taken, mid_turn=True, keep_unsigned=False).content
    calls = [block for block in content if block["type"] == "tool_use"]
    taken.update(call["id"] for call in calls)
    # Calls before a fallback are dropped, so the lists line up from their ends.
    return content, list(zip(old_ids[len(old_ids) - len(calls) :], calls, strict=True))


def _user_blocks(blocks: list[Block], calls: list[tuple[Any, Block]]) -> list[Block]:
    found: dict[Any, deque[Block]] = defaultdict(deque)
    others = []
    for block in blocks:
        if is_result(block):
            found[block.get("tool_use_id")].append(block)
        elif problem := repair_block(block):
            others.append(left_out(block, problem))
        elif not is_blank(block):
            others.append(block)
    unknown = {"content": UNKNOWN_OUTCOME, "is_error": True}
    results = [
        _result(call, found[old_id].popleft() if found[old_id] else unknown)
        for old_id, call in calls
    ]
    orphans = [
        text_block(f"{ORPHAN_LABEL}: {result.get('content')!r}]")
        for leftovers in found.values()
        for result in leftovers
    ]
    return results + orphans + others


def _result(call: Block, given: Block) -> Block:
    is_error = bool(given.get("is_error")) or given.get("status") == "failed"
    content = given.get("content") or ""
    # A marker inside the result moves onto it, since only the markers of whole blocks are counted.
    parts = [part for part in content if isinstance(part, dict)] if type(content) is list else []
    markers = [part["cache_control"] for part in [*parts, given] if part.get("cache_control")]

    content = allowed_for(call, read_value(content), is_error=is_error)
    if not content or (isinstance(content, str) and not content.strip()):
        content = '""' if is_error or content else ""
    result = result_block(call, content, is_error)
    if markers:
        result["cache_control"] = markers[-1]
    return result


def _resumable_server_calls(messages: list[Message]) -> set[str]:
    """The last reply's server calls, if the API can still finish them."""
    if not messages:
        return set()
    reply = messages[-1]
    if reply["role"] == "user" and len(messages) > 1 and all(map(is_result, reply["content"])):
        reply = messages[-2]
    # Code that waits for a call's result lives in a container, whose id a history does not hold.
    if reply["role"] != "assistant" or any(map(calling_code, reply["content"])):
        return set()
    return {block["id"] for block in reply["content"] if block["type"] in SERVER_CALLS}
