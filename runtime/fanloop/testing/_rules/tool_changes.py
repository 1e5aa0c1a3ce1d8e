"""The rules for `tool_addition` and `tool_removal` blocks. `messages` says where they may stand."""

from collections.abc import Collection, Iterator

from msgspec.json import encode

from .._script import Json
from .request import Platform, RuleBroken, Turn, is_older
from .tools import check_tools_and_output

_BY_VALUE = "inline-tools-2026-09-15"
_BY_REFERENCE = "mid-conversation-tool-changes-2026-07-01"
_MAX_DEFINITION_BYTES = 4 * 2**20


def check_tool_changes(
    body: Json, turns: list[Turn], platform: Platform, betas: Collection[str], *, supported: bool
) -> None:
    """Follows the tools through the conversation."""
    if _BY_VALUE in betas and not (supported and platform == "anthropic"):
        raise ValueError(f"Unexpected value `{_BY_VALUE}` for the `anthropic-beta` header")
    kinds = {tool.get("name"): _kind(tool) for tool in body.get("tools") or ()}
    sizes: dict[str, int] = {}
    for before, turn, block in _changes(turns):
        where = turn.where
        tool = block["tool"]
        if not (supported and _has_tool_changes(body["model"])):
            raise ValueError(f"{where}: tool_addition/tool_removal is not supported on this model")
        if not (_BY_VALUE in betas or (_BY_REFERENCE in betas and "definition" not in tool)):
            raise ValueError(f"{where}: `{block['type']}` needs the beta {_BY_VALUE}")
        if before.role == "assistant":
            raise ValueError(f"{where}: tools cannot change directly after a paused turn")
        if tool["type"] == "tool_definition":
            _check_definition(where, block, body, kinds)
            sizes[tool["definition"].get("name")] = len(encode(tool["definition"]))
        elif tool["type"] == "tool_reference" and tool["name"] not in kinds:
            message = f"{where}: no tool is named {tool['name']!r}"
            raise RuleBroken(message, "tool_reference_unresolved")
        elif block["type"] == "tool_removal":
            sizes.pop(tool.get("name"), None)
        if sum(sizes.values()) > _MAX_DEFINITION_BYTES:
            message = f"{where}: the tools that messages define have more than 4 MB"
            raise RuleBroken(message, "available_tools_limit_exceeded")


def defines_tools(turns: list[Turn]) -> bool:
    return any("definition" in block["tool"] for _, _, block in _changes(turns))


def _changes(turns: list[Turn]) -> Iterator[tuple[Turn, Turn, Json]]:
    """Each such block, after the turn before its own and its own."""
    for index, turn in enumerate(turns):
        if turn.role == "system":
            for block in turn.blocks:
                if block["type"] != "text":
                    yield turns[index - 1], turn, block


def _check_definition(where: str, block: Json, body: Json, kinds: dict[str | None, str]) -> None:
    definition = block["tool"]["definition"]
    kind = _kind(definition)
    if block["type"] == "tool_removal":
        raise ValueError(f"{where}: `tool_removal` takes a reference")
    if kind.startswith("computer"):
        raise ValueError(f"{where}: this tool type cannot be defined in a message")
    check_tools_and_output({"model": body["model"], "tools": [definition]})
    name = definition.get("name")
    if name is not None and kinds.setdefault(name, kind) != kind:
        raise RuleBroken(f"{where}: {name!r} names another type of tool", "tool_name_conflict")


def _kind(tool: Json) -> str:
    """A tool's type without its version."""
    return str(tool.get("type") or "custom").rstrip("_0123456789")


def _has_tool_changes(model: str) -> bool:
    return not is_older(model, than=(4, 8) if "opus" in model else (5, 5))
