"""The requests that the Messages API refuses."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

from ._script import Json, text

MAX_BODY_BYTES = 32_000_000
_SIGNED = "scripted."
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_REFUSED_BLOCKS = {
    "user": ("tool_use", "thinking", "redacted_thinking"),
    "assistant": ("tool_result", "document"),
}


@dataclass
class _Turn:
    """Adjacent messages of one role, which the API merges."""

    where: str
    role: str
    blocks: list[Json]


def check_request(body: Json) -> None:
    """Raise `ValueError`, naming the place and the rule, if the Messages API would refuse this request body."""
    _require(len(encode(body)) <= MAX_BODY_BYTES, "the request is larger than 32 MB")
    try:
        for field in ("model", "max_tokens", "messages"):
            _require(field in body, f"{field}: Field required")
        for field in ("temperature", "top_p", "top_k"):
            _require(field not in body, f"{field}: Extra inputs are not permitted")
        _require(
            0 < len(body["messages"]) <= 100_000,
            "messages: between 1 and 100,000 messages are required",
        )
        turns = _turns(body["messages"])
        _check_tools(body)
        for block in _blocks(body.get("system")):
            _check_block("system", "system", block)
        for turn in turns:
            for block in turn.blocks:
                _check_block(turn.where, turn.role, block)
        _check_system_turns(turns)
        _check_calls(body, turns)
        _check_cache_markers(body, turns)
        _check_thinking(body, turns)
    except KeyError as error:
        raise ValueError(f"{error.args[0]}: Field required") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a field of the request has the wrong type: {error}") from error


def sign(body: Json, reply: list[Json], thought: str) -> str:
    """The signature of a thinking block in `reply`, which holds only after the same system, tools and messages."""
    turns = _turns([*body["messages"], {"role": "assistant", "content": reply}])
    *_, (_, prefix) = _prefixes(body, turns)
    return _signature(prefix, thought)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _blocks(content: Any) -> list[Json]:
    return [] if not content else [text(content)] if isinstance(content, str) else list(content)


def _turns(messages: list[Json]) -> list[_Turn]:
    turns: list[_Turn] = []
    for index, message in enumerate(messages):
        where, role, blocks = f"messages.{index}", message["role"], _blocks(message["content"])
        _require(role in ("user", "assistant", "system"), f"{where}: unexpected role {role!r}")
        _require(
            blocks or (role == "assistant" and index == len(messages) - 1),
            f"{where}: all messages must have non-empty content except for the optional final assistant message",
        )
        for field in ("id", "type", "model", "stop_reason", "usage"):
            _require(field not in message, f"{where}.{field}: Extra inputs are not permitted")
        if turns and turns[-1].role == role:
            turns[-1].blocks += blocks
        else:
            turns.append(_Turn(where, role, blocks))
    return turns


def _check_tools(body: Json) -> None:
    tools, choice = body.get("tools") or [], body.get("tool_choice") or {}
    names = {
        tool["type"].partition("_toolset_")[0]
        for tool in tools
        if "_toolset_" in (tool.get("type") or "")
    }
    for index, tool in enumerate(tools):
        if "name" in tool or "type" not in tool:
            name = tool["name"]
            _require(
                _TOOL_NAME.fullmatch(name),
                f"tools.{index}.name: {name!r} must match {_TOOL_NAME.pattern}",
            )
            _require(
                name not in names,
                f"tools.{index}.name: tool names must be unique, but {name!r} is taken",
            )
            names.add(name)
        if set(tool.get("allowed_callers") or ()) - {"direct"}:
            forced = choice.get("type") == "tool" and choice["name"] == tool.get("name")
            _require(
                not (tool.get("strict") or forced or choice.get("disable_parallel_tool_use")),
                f"tools.{index}: programmatic calls exclude strict, a forced choice and disable_parallel_tool_use",
            )


def _check_block(where: str, role: str, block: Json) -> None:
    kind = block["type"]
    _require(
        kind not in _REFUSED_BLOCKS.get(role, ()),
        f"{where}: `{kind}` blocks are not permitted for role {role}",
    )
    if kind == "text":
        _require(
            block["text"].strip(), f"{where}: text content blocks must contain non-whitespace text"
        )
        _require(
            role != "user" or not block.get("citations"),
            f"{where}: user text cannot have citations",
        )
        _require(
            "parsed_output" not in block, f"{where}.parsed_output: Extra inputs are not permitted"
        )
    elif role == "system":
        _require(
            kind in ("tool_addition", "tool_removal"),
            f"{where}: system content must be text, not `{kind}`",
        )
    elif kind == "thinking":
        _require(block.get("signature"), f"{where}: a `thinking` block needs its signature")
        _require(
            not block.get("cache_control"), f"{where}: a `thinking` block cannot have cache_control"
        )
    elif kind == "image" and block["source"]["type"] == "base64":
        _require(
            block["source"]["media_type"] in _IMAGE_TYPES,
            f"{where}: an image must be one of {_IMAGE_TYPES}",
        )
    elif kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
        _require(
            _CALL_ID.fullmatch(block["id"]),
            f"{where}: call id {block['id']!r} must match {_CALL_ID.pattern}",
        )
        _require(
            isinstance(block["input"], dict),
            f"{where}: the input of call {block['id']} must be an object",
        )
    elif kind == "tool_result":
        content = block.get("content")
        if block.get("is_error"):
            _require(content, f"{where}: content cannot be empty if `is_error` is true")
            only_text = all(each["type"] == "text" for each in _blocks(content))
            _require(only_text, f"{where}: all content must be text if `is_error` is true")
            _require(
                not block.get("status"), f"{where}: `status` cannot be combined with `is_error`"
            )
        if not isinstance(content, str):
            for each in _blocks(content):
                _check_block(where, role, each)


def _check_system_turns(turns: list[_Turn]) -> None:
    for index, turn in enumerate(turns):
        if turn.role == "system":
            _require(index > 0, f"{turn.where}: a system message cannot come first")
            before = turns[index - 1]
            _require(
                before.role == "user" or before.blocks[-1]["type"].endswith("_tool_result"),
                f"{turn.where}: a system message must follow a user turn or a server tool's result",
            )
            _require(
                index == len(turns) - 1 or turns[index + 1].role == "assistant",
                f"{turn.where}: a system message must be last, or come before an assistant turn",
            )


def _check_calls(body: Json, turns: list[_Turn]) -> None:
    can_wait = any((tool.get("type") or "").startswith("wait_") for tool in body.get("tools") or ())
    seen: set[str] = set()
    running: set[str] = set()
    unanswered: dict[str, Json] = {}
    unfinished: set[str] = set()

    def require_answers(where: str) -> None:
        ids = ", ".join(unanswered)
        _require(
            not ids,
            f"{where}: `tool_use` ids were found without `tool_result` blocks immediately after: {ids}",
        )

    for turn in turns:
        where = turn.where
        if turn.role == "assistant":
            require_answers(where)
            unfinished.clear()
            for block in turn.blocks:
                if block["type"] == "tool_use":
                    _require(
                        block["id"] not in seen,
                        f"{where}: `tool_use` ids must be unique: {block['id']}",
                    )
                    seen.add(block["id"])
                    unanswered[block["id"]] = block
                elif block["type"] in ("server_tool_use", "mcp_tool_use"):
                    unfinished.add(block["id"])
                else:
                    unfinished.discard(block.get("tool_use_id", ""))
        elif turn.role == "user":
            programmatic = any(
                (c.get("caller") or {}).get("type", "direct") != "direct"
                for c in unanswered.values()
            )
            results = [block for block in turn.blocks if block["type"] == "tool_result"]
            for result in results:
                id = result["tool_use_id"]
                _require(
                    unanswered.pop(id, None) or id in running,
                    f"{where}: unexpected `tool_use_id` found in `tool_result` blocks: {id}. "
                    "Each must answer, once, a `tool_use` block in the previous message",
                )
                running.discard(id)
                if result.get("status") == "running":
                    _require(can_wait, f"{where}: a running result needs the `wait` tool")
                    running.add(id)
            require_answers(where)
            _require(
                turn.blocks[: len(results)] == results,
                f"{where}: `tool_result` blocks must come first",
            )
            _require(
                len(results) == len(turn.blocks) or not (unfinished or programmatic),
                f"{where}: only `tool_result` blocks may follow an unfinished server tool or programmatic call",
            )
            if programmatic and turn is turns[-1]:
                _require(body.get("container"), "container: required to answer a programmatic call")
    if not (body.get("resumption") or {}).get("token"):
        require_answers(turns[-1].where)


def _check_cache_markers(body: Json, turns: list[_Turn]) -> None:
    places = [*(body.get("tools") or ()), *_blocks(body.get("system"))]
    for turn in turns:
        for block in turn.blocks:
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                places += block["content"]
            places.append(block)
    ttls = [
        place["cache_control"].get("ttl", "5m")
        for place in (*places, body)
        if place.get("cache_control")
    ]
    _require(
        len(ttls) <= 4,
        f"A maximum of 4 blocks with cache_control may be provided. Found {len(ttls)}.",
    )
    if body.get("cache_control") and places and places[-1].get("cache_control"):
        _require(
            ttls[-1] == ttls[-2],
            "cache_control: the top-level ttl must match the marker on the last block",
        )
    in_order = "5m" not in ttls or "1h" not in ttls[ttls.index("5m") :]
    _require(in_order, "cache_control: a ttl='1h' marker must not come after a ttl='5m' marker")


def _check_thinking(body: Json, turns: list[_Turn]) -> None:
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    if binding.get("prefix_mismatch_behavior") == "drop_block":
        return
    if not any(block["type"] == "thinking" for turn in turns for block in turn.blocks):
        return
    for turn, prefix in _prefixes(body, turns):
        for block in turn.blocks:
            if block["type"] == "thinking" and block["signature"].startswith(_SIGNED):
                _require(
                    block["signature"] == _signature(prefix, block["thinking"]),
                    f"{turn.where}: Invalid `signature` in `thinking` block: "
                    "its text, the system prompt, the tools or an earlier message has changed",
                )


def _prefixes(body: Json, turns: list[_Turn]) -> Iterator[tuple[_Turn, bytes]]:
    """Each turn that the model sees, with a digest of all that it sees before that turn."""
    tools = sorted(_canonical([tool]) for tool in body.get("tools") or ())
    digest = hashlib.sha256(b"".join([_canonical(_blocks(body.get("system"))), *tools]))
    compacted = [
        i
        for i, turn in enumerate(turns)
        if any(block["type"] == "compaction" for block in turn.blocks)
    ]
    for turn in turns[max(compacted, default=0) :]:
        yield turn, digest.digest()
        digest.update(turn.role.encode() + _canonical(turn.blocks))


def _canonical(blocks: list[Json]) -> bytes:
    def bare(block: Json) -> Json:
        kept = {key: value for key, value in block.items() if key != "cache_control"}
        if block.get("type") == "tool_result":
            kept["content"] = [bare(each) for each in _blocks(block.get("content"))]
        return kept

    return encode([bare(block) for block in blocks], order="sorted")


def _signature(prefix: bytes, thought: str) -> str:
    return _SIGNED + hashlib.sha256(prefix + thought.encode()).hexdigest()[:32]
