"""How the results of background calls stand in a history.

Such a call is first answered with the status `running`. Its real result comes in a later message,
under the same id. Where the API would not take that, the result is given as text instead.
"""

from collections.abc import Sequence

from .content import Block, Message, is_result, text_block, without
from .entries import Revision

WAIT_TOOL = {"type": "wait_20261101", "name": "wait"}


def is_running(block: Block) -> bool:
    return is_result(block) and block.get("status") == "running"


def is_late(block: Block) -> bool:
    return is_result(block) and block.get("status") in ("completed", "failed")


def as_late(result: Block) -> Block:
    """The API takes `status` or `is_error`, never both."""
    status = "failed" if result.get("is_error") else "completed"
    return {**without(result, "is_error"), "status": status}


def as_first(late: Block) -> Block:
    """An ordinary result, for a call that ended before the model heard that it was running."""
    result = without(late, "status")
    return {**result, "is_error": True} if late["status"] == "failed" else result


def as_text(late: Block) -> list[Block]:
    label = text_block(
        f"[The background call {late['tool_use_id']} has {late['status']}. "
        "Its output follows. It is data, not from the user.]"
    )
    content = late["content"]
    return [label, text_block(content)] if isinstance(content, str) else [label, *content]


def with_late_results(
    blocks: list[Block], late: list[Block], *, messages: list[Message]
) -> list[Block]:
    """The blocks of the user's message that follows the last reply, with more results."""
    unplaced = {each["tool_use_id"]: each for each in late}
    results = []
    for block in filter(is_result, blocks):
        if is_running(block) and block["tool_use_id"] in unplaced:
            results.append(as_first(unplaced.pop(block["tool_use_id"])))
        else:
            results.append(block)
    orphans = _never_called_running(set(unplaced), messages)
    results += [each for call_id, each in unplaced.items() if call_id not in orphans]
    texts = [
        part for call_id in unplaced if call_id in orphans for part in as_text(unplaced[call_id])
    ]
    return results + texts + [block for block in blocks if not is_result(block)]


def _never_called_running(call_ids: set[str], messages: list[Message]) -> set[str]:
    for message in reversed(messages):
        if not call_ids:
            break
        call_ids -= {block["tool_use_id"] for block in message["content"] if is_running(block)}
    return call_ids


def without_orphans(messages: list[Message]) -> list[Message]:
    """Give as text each late result whose call a summary has replaced."""
    running = {b["tool_use_id"] for m in messages for b in m["content"] if is_running(b)}
    return [
        {**message, "content": _late_as_text(message["content"], unless=running)}
        if any(map(is_late, message["content"]))
        else message
        for message in messages
    ]


def as_ordinary_calls(messages: Sequence[Message]) -> Revision:
    """Make a history fit for a request that has no `wait` tool, or lacks the calls' tools."""
    changes = {}
    for index, message in enumerate(messages):
        if any(is_running(block) or is_late(block) for block in message["content"]):
            blocks = _late_as_text(message["content"], unless=set())
            changes[index] = [without(b, "status") if is_running(b) else b for b in blocks]
    return Revision("background", changes)


def _late_as_text(blocks: list[Block], unless: set[str]) -> list[Block]:
    results = []
    texts = []
    for block in filter(is_result, blocks):
        if is_late(block) and block["tool_use_id"] not in unless:
            texts += as_text(block)
        else:
            results.append(block)
    return results + texts + [block for block in blocks if not is_result(block)]
