"""How changes of tools stand in a history: as the blocks of a system message before a reply."""

from collections.abc import Sequence
from typing import Any

from .content import Block, Message

TOOL_CHANGES = ("tool_addition", "tool_removal")


def addition(definition: dict[str, Any]) -> Block:
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}


def removal(name: str) -> Block:
    return {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}


def system_message(changes: Sequence[Block]) -> Message:
    return {"role": "system", "content": list(changes)}


def changes_tools(message: Message) -> bool:
    return message["role"] == "system" and any(map(_is_change, message["content"]))


def without_tool_changes(messages: Sequence[Message]) -> list[Message]:
    kept = []
    for message in messages:
        if not changes_tools(message):
            kept.append(message)
        elif others := [block for block in message["content"] if not _is_change(block)]:
            kept.append({**message, "content": others})
    return kept


def _is_change(block: Block) -> bool:
    return block["type"] in TOOL_CHANGES
