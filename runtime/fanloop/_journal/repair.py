"""Makes replies sendable. Blocks stay as they came, unless the API would refuse them."""

import re
from collections.abc import Container, Iterable, Set
from typing import NamedTuple

from .content import (
    SERVER_CALLS,
    THINKING,
    Block,
    Content,
    Message,
    calling_code,
    is_blank,
    without,
)

_ILLEGAL_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")
_READ_ONLY_SERVER_TOOLS = ("web_search", "web_fetch", "tool_search", "advisor")


class InputProblem(str):
    """Stands in for a call's `input` when that was unusable, and says why."""

    __slots__ = ()


class RepairedReply(NamedTuple):
    """The blocks to keep, and why each call with an unusable input has one, by the call's id."""

    content: list[Block]
    problems: dict[str, str]


def is_fresh_id(call_id: object, taken: Container[str]) -> bool:
    if not isinstance(call_id, str) or not call_id:
        return False
    return call_id not in taken and not _ILLEGAL_IN_ID.search(call_id)


def with_legal_characters(call_id: str) -> str:
    return _ILLEGAL_IN_ID.sub("_", call_id)


def is_unsigned_thinking(block: Block) -> bool:
    return block["type"] == "thinking" and not block.get("signature")


def has_side_effects(block: Block) -> bool:
    """Whether a block is a call that the server runs, and that may change something."""
    if block["type"] == "server_tool_use":
        return not is_read_only_server_tool(str(block.get("name")))
    return block["type"] in SERVER_CALLS


def is_read_only_server_tool(name_or_type: str) -> bool:
    return name_or_type.startswith(_READ_ONLY_SERVER_TOOLS)


def result_block(call: Block, content: Content, is_error: bool) -> Block:
    block: Block = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
    if is_error:
        block["is_error"] = True
    if call.get("toolset_name"):
        block["toolset_name"] = call["toolset_name"]
    return block


def repair_reply(
    blocks: list[Block], earlier_ids: Set[str], *, mid_turn: bool, keep_unsigned: bool
) -> RepairedReply:
    """Repair a reply. Each of its calls gets an id that is not among `earlier_ids`.

    Args:
        mid_turn: The model goes on from here, so a server call may still get its result.
        keep_unsigned: Keep thinking that has no signature, as some compatible servers need it.
    """
    last_fallback = -1
    finished = set()
    for index, block in enumerate(blocks):
        if block["type"] == "fallback":
            last_fallback = index
        if "tool_use_id" in block:
            finished.add(block["tool_use_id"])
    kept = []
    problems = {}
    own_ids: set[str] = set()
    for index, block in enumerate(blocks):
        kind = block["type"]
        abandoned = index < last_fallback  # written by a model that the server then replaced
        if abandoned and (kind == "tool_use" or kind in THINKING):
            continue
        if kind in SERVER_CALLS and block["id"] not in finished and (abandoned or not mid_turn):
            continue
        if is_unsigned_thinking(block) and not (keep_unsigned and block.get("thinking")):
            continue
        if kind == "tool_use":
            block = _with_fresh_id(block, earlier_ids, own_ids)
            own_ids.add(block["id"])
        if (kind == "tool_use" or kind in SERVER_CALLS) and type(block.get("input")) is not dict:
            if kind == "tool_use":
                problems[block["id"]] = _explain_input(block.get("input"))
            block = {**block, "input": {}}
        kept.append(without(block, "parsed_output") if "parsed_output" in block else block)
    return RepairedReply(_without_blank_text(kept, mid_turn=mid_turn), problems)


def _with_fresh_id(call: Block, earlier_ids: Set[str], own_ids: Set[str]) -> Block:
    if is_fresh_id(call.get("id"), earlier_ids) and call["id"] not in own_ids:
        return call
    number = len(earlier_ids) + len(own_ids)
    call_id = with_legal_characters(str(call.get("id") or "call")) + f"_{number}"
    while call_id in earlier_ids or call_id in own_ids:
        call_id += "_"
    return {**call, "id": call_id}


def _explain_input(given: object) -> str:
    return str(given) if isinstance(given, InputProblem) else "The input must be a JSON object."


def _without_blank_text(blocks: list[Block], *, mid_turn: bool) -> list[Block]:
    """The API streams blank text blocks, as between two cited ones, but refuses them in a request.

    So their white space joins the next text block, or else the one before.
    """
    kept: list[Block] = []
    space = ""
    last_text = None
    for block in blocks:
        if is_blank(block):
            space += block.get("text") or ""
            continue
        if block["type"] == "text":
            if space:
                block = {**block, "text": space + block["text"]}
                space = ""
            last_text = len(kept)
        kept.append(block)
    # A reply that is sent back to be continued may not end in white space.
    if space and last_text is not None and not mid_turn:
        kept[last_text] = {**kept[last_text], "text": kept[last_text]["text"] + space}
    return kept


def without_loose_ends(
    messages: list[Message], *, keep_thinking: bool = False, keep_calls: Iterable[str] = ()
) -> list[Message]:
    """Drop signed thinking, and each half of a server call that lacks its other half.

    Args:
        keep_calls: The ids of unfinished server calls that stay.
    """
    replies = [message for message in messages if message["role"] == "assistant"]
    blocks = [block for reply in replies for block in reply["content"]]
    whole = {block["id"] for block in blocks if block["type"] in SERVER_CALLS}
    whole &= {block["tool_use_id"] for block in blocks if "tool_use_id" in block}
    whole.update(keep_calls)

    def tidy(block: Block) -> Block | None:
        server_id = block["id"] if block["type"] in SERVER_CALLS else block.get("tool_use_id")
        if server_id and server_id not in whole:
            return None
        if block["type"] in THINKING and not (keep_thinking or is_unsigned_thinking(block)):
            return None
        code = calling_code(block)
        return without(block, "caller") if code and code not in whole else block

    tidied = []
    for message in messages:
        if message["role"] != "assistant":
            tidied.append(message)
        elif content := [*filter(None, map(tidy, message["content"]))]:
            tidied.append({"role": "assistant", "content": content})
    return with_system_in_place(tidied)


def with_system_in_place(messages: list[Message]) -> list[Message]:
    """A system message must be last, or stand before a reply. One that does not is moved on."""
    placed: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message)
            continue
        if message["role"] == "assistant" and placed and _may_precede_system(placed[-1]):
            placed += waiting
            waiting.clear()
        placed.append(message)
    return placed + waiting


def _may_precede_system(message: Message) -> bool:
    return message["role"] == "user" or "tool_use_id" in message["content"][-1]
