"""Thinking is bound to all that came before it. Here, its signature is a digest of both."""

import hashlib
from collections.abc import Iterator

from msgspec.json import encode

from .._script import Json
from .request import Turn, as_blocks, merge_turns, unmarked

_OURS = "scripted."


def sign(body: Json, reply: list[Json], thought: str) -> str:
    """The signature of a thinking block in `reply`, which answers the request `body`."""
    turns = merge_turns([*body["messages"], {"role": "assistant", "content": reply}])
    _, prefix = list(_prefixes(body, turns))[-1]
    return _signature(prefix, thought)


def check_signatures(body: Json, turns: list[Turn]) -> None:
    """Checks the signatures that `sign` made. Others, such as recorded ones, pass."""
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    if binding.get("prefix_mismatch_behavior") == "drop_block":
        return
    if not any(_holds(turn, "thinking") for turn in turns):
        return
    for turn, prefix in _prefixes(body, turns):
        for block in turn.blocks:
            is_ours = block["type"] == "thinking" and block["signature"].startswith(_OURS)
            if is_ours and block["signature"] != _signature(prefix, block["thinking"]):
                raise ValueError(
                    f"{turn.where}: Invalid `signature` in `thinking` block: "
                    "its text, the system prompt, the tools or an earlier message has changed"
                )


def _holds(turn: Turn, kind: str) -> bool:
    return any(block["type"] == kind for block in turn.blocks)


def _prefixes(body: Json, turns: list[Turn]) -> Iterator[tuple[Turn, bytes]]:
    """Each turn that the model sees, with a digest of all that it sees before that turn."""
    digest = hashlib.sha256(_canonical(as_blocks(body.get("system"))))
    for tool in sorted(_canonical([tool]) for tool in body.get("tools") or ()):
        digest.update(tool)
    compactions = [index for index, turn in enumerate(turns) if _holds(turn, "compaction")]
    for turn in turns[max(compactions, default=0) :]:
        yield turn, digest.digest()
        digest.update(turn.role.encode() + _canonical(turn.blocks))


def _canonical(blocks: list[Json]) -> bytes:
    """The same bytes for blocks that differ only in cache markers or in spelling."""
    return encode([unmarked(_spelled_out(block)) for block in blocks], order="sorted")


def _spelled_out(block: Json) -> Json:
    if block.get("type") == "tool_result":
        return block | {"content": as_blocks(block.get("content"))}
    return block


def _signature(prefix: bytes, thought: str) -> str:
    return _OURS + hashlib.sha256(prefix + thought.encode()).hexdigest()[:32]
