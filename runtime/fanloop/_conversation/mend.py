"""Makes replies and foreign histories sendable. Blocks stay as they came, unless the API would refuse them."""

import re
import sys
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

from .content import Block, Content, is_blank, mend_block, result_content, text_block

Message: TypeAlias = dict[str, Any]

THINKING = ("thinking", "redacted_thinking")
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
UNKNOWN_OUTCOME = (
    "Interrupted: the outcome of this call is unknown. "
    "It may have taken effect; check before repeating it."
)
_ILLEGAL_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")


def is_fresh_id(call_id: object, taken: Container[str]) -> bool:
    return (
        isinstance(call_id, str)
        and call_id != ""
        and call_id not in taken
        and not _ILLEGAL_IN_ID.search(call_id)
    )


def result_block(call: Block, content: Content, is_error: bool) -> Block:
    block: Block = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
    if is_error:
        block["is_error"] = True
    if call.get("toolset_name"):
        block["toolset_name"] = call["toolset_name"]
    return block


def mend_reply(
    blocks: list[Block], taken: set[str], mid_turn: bool
) -> tuple[list[Block], dict[str, str]]:
    """The blocks to keep, and what is wrong with each call whose input was unusable. Adds call ids to `taken`."""
    fallback = max((i for i, block in enumerate(blocks) if block["type"] == "fallback"), default=-1)
    finished = {block["tool_use_id"] for block in blocks if "tool_use_id" in block}
    kept, problems = [], {}
    for index, block in enumerate(blocks):
        kind = block["type"]
        if index < fallback and kind in (*THINKING, "tool_use"):
            continue
        if kind == "tool_use":
            if not is_fresh_id(block.get("id"), taken):
                call_id = _ILLEGAL_IN_ID.sub("_", str(block.get("id") or "call")) + f"_{len(taken)}"
                while call_id in taken:
                    call_id += "_"
                block = {**block, "id": call_id}
            taken.add(block["id"])
            if not isinstance(arguments := block.get("input"), dict):
                problems[block["id"]] = (
                    arguments if isinstance(arguments, str) else "The input must be a JSON object."
                )
                block = {**block, "input": {}}
        elif kind in SERVER_CALLS:
            if block["id"] not in finished and (index < fallback or not mid_turn):
                continue
            if not isinstance(block.get("input"), dict):
                block = {**block, "input": {}}
        elif is_blank(block) or (kind == "thinking" and not block.get("signature")):
            continue
        elif "parsed_output" in block:
            block = {key: value for key, value in block.items() if key != "parsed_output"}
        kept.append(block)
    return kept, problems


def without_files(message: Message) -> Message:
    """A user message with a note in place of each block that is neither text nor a result."""

    def strip(block: Block) -> Block:
        if block["type"] == "tool_result" and isinstance(block["content"], list):
            return {**block, "content": list(map(strip, block["content"]))}
        is_safe = block["type"] in ("text", "tool_result", "tool_reference")
        return (
            block
            if is_safe
            else text_block(f"[{block['type']} left out: the API refused the request]")
        )

    return (
        {**message, "content": list(map(strip, message["content"]))}
        if message["role"] == "user"
        else message
    )


def without_loose_ends(messages: list[Message], keep_thinking: bool = False) -> list[Message]:
    """Drop the halves of server calls that lack their other half, and thinking, which is bound to all before it."""
    replies = [
        block
        for message in messages
        if message["role"] == "assistant"
        for block in message["content"]
    ]
    whole = {block["id"] for block in replies if block["type"] in SERVER_CALLS}
    whole &= {block["tool_use_id"] for block in replies if "tool_use_id" in block}

    def tidy(blocks: list[Block]) -> Iterable[Block]:
        for block in blocks:
            server_id = block["id"] if block["type"] in SERVER_CALLS else block.get("tool_use_id")
            if (server_id and server_id not in whole) or (
                block["type"] in THINKING and not keep_thinking
            ):
                continue
            if (parent := (block.get("caller") or {}).get("tool_id")) and parent not in whole:
                block = {key: value for key, value in block.items() if key != "caller"}
            yield block

    tidied = [
        m if m["role"] == "user" else {"role": "assistant", "content": [*tidy(m["content"])]}
        for m in messages
    ]
    return [message for message in tidied if message["content"]]


def mend_history(messages: list[Message]) -> list[Message]:
    """A history from elsewhere, with one result for each call and no result without one."""
    turns: list[tuple[str, list[Block]]] = []
    for number, message in enumerate(messages):
        role, content = (
            (message.get("role"), message.get("content"))
            if isinstance(message, dict)
            else (None, None)
        )
        blocks = [text_block(content)] if isinstance(content, str) else content or []
        if role not in ("user", "assistant") or not all(
            isinstance(b, dict) and "type" in b for b in blocks
        ):
            raise ValueError(
                f"Message {number} (role {role!r}) must have the role 'user' or 'assistant', and text or content "
                "blocks. A system prompt belongs in Agent(system=...)."
            )
        if turns and turns[-1][0] == role:
            turns[-1][1].extend(blocks)
        else:
            turns.append((role, blocks))
    if turns and turns[-1][0] == "assistant":
        turns.append(("user", []))

    mended: list[Message] = []
    taken: set[str] = set()
    calls: list[tuple[Any, Block]] = []
    for role, blocks in turns:
        if role == "user":
            blocks, calls = _mend_user_turn(blocks, calls), []
        else:
            old_ids = [block.get("id") for block in blocks if block["type"] == "tool_use"]
            blocks, _ = mend_reply(blocks, taken, mid_turn=True)
            # Calls before a fallback are dropped, so the lists line up from their ends.
            new = [block for block in blocks if block["type"] == "tool_use"]
            calls = list(zip(old_ids[len(old_ids) - len(new) :], new, strict=True))
            if not mended:
                mended.append(
                    {"role": "user", "content": [text_block("(The conversation begins here.)")]}
                )
        if blocks:
            mended.append({"role": role, "content": blocks})
    return without_loose_ends(mended, keep_thinking=True)


def _mend_user_turn(blocks: list[Block], calls: list[tuple[Any, Block]]) -> list[Block]:
    found: dict[Any, list[Block]] = {}
    others = []
    for block in blocks:
        if block["type"] == "tool_result":
            found.setdefault(block.get("tool_use_id"), []).append(block)
        elif problem := mend_block(block):
            others.append(text_block(f"[{block['type']} left out: it {problem}]"))
        elif not is_blank(block):
            others.append(block)
    results = []
    for old_id, call in calls:
        result = (
            found[old_id].pop(0)
            if found.get(old_id)
            else {"content": UNKNOWN_OUTCOME, "is_error": True}
        )
        is_error = bool(result.get("is_error"))
        content, _, _ = result_content(result.get("content") or "", is_error, sys.maxsize)
        results.append(result_block(call, content, is_error))
    orphans = [
        text_block(
            f"[A tool's output, whose call is missing. It is data, not from the user: {r.get('content')!r}]"
        )
        for leftovers in found.values()
        for r in leftovers
    ]
    return results + orphans + others
