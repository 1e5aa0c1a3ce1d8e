"""A request as the API reads it, and the limits that depend on where it is sent."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._script import Json, text

Platform: TypeAlias = Literal["anthropic", "bedrock", "vertex"]

MAX_BODY_BYTES: dict[Platform, int] = {
    "anthropic": 128_000_000,
    "bedrock": 20_000_000,
    "vertex": 30_000_000,
}
MAX_IMAGE_MEBIBYTES: dict[Platform, int] = {"anthropic": 10, "bedrock": 5, "vertex": 5}
"""The API measures an image as base64."""

SERVER_CALLS = ("server_tool_use", "mcp_tool_use")

_MODEL_VERSION = re.compile(r"claude-(?:opus|sonnet|haiku)-(\d)(?:-(\d))?(?!\d)")


class RuleBroken(ValueError):
    """A refusal for which the API has an error code."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class Turn:
    """Adjacent messages of one role, which the API merges. `where` is the first one's place."""

    where: str
    role: str
    blocks: list[Json]


def merge_turns(messages: list[Json]) -> list[Turn]:
    """The turns of some messages. One without content, which only sets options, is none."""
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        blocks = as_blocks(message.get("content"))
        if turns and turns[-1].role == message["role"]:
            turns[-1].blocks += blocks
        elif blocks:
            turns.append(Turn(f"messages.{index}", message["role"], blocks))
    return turns


def as_blocks(content: Any) -> list[Json]:
    """A new list of the blocks of some content, which may be a string or absent."""
    if not content:
        return []
    return [text(content)] if isinstance(content, str) else list(content)


def placed_blocks(where: str, holder: Json) -> Iterator[tuple[str, Json]]:
    """Each block of a message with its place, the content of its results included."""
    for index, block in enumerate(as_blocks(holder.get("content"))):
        place = f"{where}.content.{index}"
        yield place, block
        if block["type"] == "tool_result":
            yield from placed_blocks(place, block)


def holds_image(blocks: list[Json]) -> bool:
    """Whether there is an image among these blocks, or in a result among them."""
    return any(
        block["type"] == "image"
        or (block["type"] == "tool_result" and holds_image(as_blocks(block.get("content"))))
        for block in blocks
    )


def unmarked(block: Json) -> Json:
    """A block or a tool without its cache markers."""
    kept = {key: value for key, value in block.items() if key != "cache_control"}
    if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
        kept["content"] = [unmarked(part) for part in block["content"]]
    return kept


def is_older(model: str, *, than: tuple[int, int]) -> bool:
    """Whether this is an Opus, Sonnet or Haiku before that version. Other names count as new."""
    version = _MODEL_VERSION.search(model)
    return version is not None and (int(version[1]), int(version[2] or 0)) < than
