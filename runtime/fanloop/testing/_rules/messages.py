"""The rules for each message and block by itself, and for where a system message may stand."""

import re

from .._script import Json
from .request import MAX_IMAGE_MEBIBYTES, SERVER_CALLS, Platform, Turn, as_blocks, is_older

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_STATUSES = ("running", "completed", "failed")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_REPLY_FIELDS = ("id", "type", "model", "stop_reason", "usage")
_SYSTEM_FIELDS = ("clear_at", "output_config")
_REFUSED_BLOCKS = {
    "user": ("tool_use", "thinking", "redacted_thinking", *_TOOL_CHANGES),
    "assistant": ("tool_result", "document", *_TOOL_CHANGES),
    "system": (),
}
_VOIDED_BY_FALLBACK = ("thinking", "redacted_thinking", "connector_text", "tool_use")


def check_messages(body: Json, turns: list[Turn], platform: Platform) -> None:
    """Checks the system prompt and every message."""
    _check_content("system", "system", as_blocks(body.get("system")), platform)
    for index, message in enumerate(body["messages"]):
        where = f"messages.{index}"
        role = message["role"]
        blocks = as_blocks(message.get("content"))
        _check_fields(where, message, is_last=index == len(body["messages"]) - 1)
        _check_content(where, role, blocks, platform)
        if role == "system":
            _check_system_message(where, message, blocks, body["model"])
        elif role == "assistant" and not body.get("resumption"):
            _check_fallback(where, blocks)
    _check_places_of_system_turns(turns)


def _check_fields(where: str, message: Json, *, is_last: bool) -> None:
    role = message["role"]
    if role not in _REFUSED_BLOCKS:
        raise ValueError(f"{where}: unexpected role {role!r}")
    for field in _REPLY_FIELDS if role == "system" else _REPLY_FIELDS + _SYSTEM_FIELDS:
        if field in message:
            raise ValueError(f"{where}.{field}: Extra inputs are not permitted")
    may_be_empty = message.get("output_config") or (role == "assistant" and is_last)
    if not message.get("content") and not may_be_empty:
        raise ValueError(
            f"{where}: all messages must have non-empty content "
            "except for the optional final assistant message"
        )


def _check_content(where: str, role: str, blocks: list[Json], platform: Platform) -> None:
    # The API itself writes blank blocks between cited ones, and takes them back beside real text.
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if "" in texts:
        raise ValueError(f"{where}: text content blocks must be non-empty and non-whitespace")
    if texts and not any(text.strip() for text in texts):
        raise ValueError(f"{where}: text content blocks must contain non-whitespace text")

    for block in blocks:
        kind = block["type"]
        if kind in _REFUSED_BLOCKS[role]:
            raise ValueError(f"{where}: `{kind}` blocks are not permitted for role {role}")
        if role == "system" and kind not in ("text", *_TOOL_CHANGES):
            raise ValueError(f"{where}: system content must be text, not `{kind}`")
        match kind:
            case "text":
                _check_text(where, role, block)
            case "thinking":
                _check_thinking(where, block)
            case "image" if block["source"]["type"] == "base64":
                _check_image(where, block["source"], platform)
            case "tool_use" | "server_tool_use" | "mcp_tool_use":
                _check_call(where, block)
            case "tool_result":
                _check_result(where, block, platform)


def _check_text(where: str, role: str, block: Json) -> None:
    if role == "user" and block.get("citations"):
        raise ValueError(f"{where}: user text cannot have citations")
    if "parsed_output" in block:
        raise ValueError(f"{where}.parsed_output: Extra inputs are not permitted")


def _check_thinking(where: str, block: Json) -> None:
    if not block.get("signature"):
        raise ValueError(f"{where}: a `thinking` block needs its signature")
    if block.get("cache_control"):
        raise ValueError(f"{where}: a `thinking` block cannot have cache_control")


def _check_image(where: str, source: Json, platform: Platform) -> None:
    if source["media_type"] not in _IMAGE_TYPES:
        raise ValueError(f"{where}: an image must be one of {_IMAGE_TYPES}")
    limit = MAX_IMAGE_MEBIBYTES[platform]
    size = len(source["data"])
    if size > limit * 2**20:
        raise ValueError(
            f"{where}: image exceeds {limit} MB maximum: {size} bytes > {limit * 2**20} bytes"
        )


def _check_call(where: str, block: Json) -> None:
    if not _CALL_ID.fullmatch(block["id"]):
        raise ValueError(f"{where}: call id {block['id']!r} must match {_CALL_ID.pattern}")
    if not isinstance(block["input"], dict):
        raise ValueError(f"{where}: the input of call {block['id']} must be an object")


def _check_result(where: str, block: Json, platform: Platform) -> None:
    content = as_blocks(block.get("content"))
    if "status" in block:
        if block["status"] not in _STATUSES:
            raise ValueError(f"{where}: `status` must be one of {_STATUSES}")
        if "is_error" in block:
            raise ValueError(f"{where}: `status` cannot be combined with `is_error`")
    if block.get("is_error") or block.get("status") == "failed":
        reason = "`is_error` is true" if block.get("is_error") else "`status` is failed"
        if not content:
            raise ValueError(f"{where}: content cannot be empty if {reason}")
        if any(part["type"] != "text" for part in content):
            raise ValueError(f"{where}: all content must be text if {reason}")
    if not isinstance(block.get("content"), str):  # A result that is a string may be blank.
        _check_content(where, "user", content, platform)


def _check_fallback(where: str, blocks: list[Json]) -> None:
    """Of what a model wrote before it handed over, only text and finished server calls go back."""
    fallbacks = [index for index, block in enumerate(blocks) if block["type"] == "fallback"]
    if not fallbacks:
        return
    finished = {block.get("tool_use_id") for block in blocks}
    for block in blocks[: fallbacks[-1]]:
        kind = block["type"]
        if kind in _VOIDED_BY_FALLBACK or (kind in SERVER_CALLS and block["id"] not in finished):
            raise ValueError(f"{where}: this `{kind}` block cannot come before a `fallback` block")


def _check_system_message(where: str, message: Json, blocks: list[Json], model: str) -> None:
    if is_older(model, than=(4, 8)):
        raise ValueError(f"{where}: role 'system' is not supported on this model")
    if message.get("clear_at") == "next_user_message":
        is_plain = all(each["type"] == "text" and not each.get("cache_control") for each in blocks)
        if not is_plain or message.get("output_config"):
            raise ValueError(
                f"{where}: `clear_at` excludes tool changes, options and cache markers"
            )


def _check_places_of_system_turns(turns: list[Turn]) -> None:
    for index, turn in enumerate(turns):
        if turn.role != "system":
            continue
        refusal = f"{turn.where}: a system message"
        if index == 0:
            raise ValueError(f"{refusal} cannot come first")
        before = turns[index - 1]
        if before.role != "user" and not before.blocks[-1]["type"].endswith("_tool_result"):
            raise ValueError(f"{refusal} must follow a user turn or a server tool's result")
        if turn is not turns[-1] and turns[index + 1].role != "assistant":
            raise ValueError(f"{refusal} must be last, or come before an assistant turn")
