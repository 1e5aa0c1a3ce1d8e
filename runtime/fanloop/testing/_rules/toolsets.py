"""The rules for the browser and computer toolsets, and for their members' results."""

from collections.abc import Collection

from .._script import Json
from .request import as_blocks

_OLD_STREAMING_BETA = "fine-grained-tool-streaming-2025-05-14"
_TAB_MEMBERS = ("new_tab", "list_tabs", "switch_tab", "close_tab")
_IMAGE_MEMBERS = ("screenshot", "zoom")


def toolset_family(tool: Json) -> str | None:
    """`browser` for the entry `browser_toolset_20260801`, and None for a tool."""
    family, is_toolset, _ = (tool.get("type") or "").partition("_toolset_")
    return family if is_toolset else None


def check_toolsets(tools: list[Json], betas: Collection[str]) -> None:
    """Checks the toolsets' entries."""
    families: set[str] = set()
    for index, tool in enumerate(tools):
        family = toolset_family(tool)
        if family is None:
            continue
        if "name" in tool:
            raise ValueError(f"tools.{index}.name: a toolset has no name")
        if family in families:
            raise ValueError(f"tools.{index}: the {family} toolset may be declared only once")
        if _OLD_STREAMING_BETA in betas:
            raise ValueError(f"tools.{index}: a toolset excludes the beta {_OLD_STREAMING_BETA}")
        families.add(family)


def check_member_result(where: str, call: Json, result: Json) -> None:
    """Checks a result against the toolset of its call, which may have none."""
    family = call.get("toolset_name")
    if result.get("toolset_name") != family:
        raise ValueError(
            f"{where}: the `toolset_name` of the result for {call['id']} must be that of "
            f"its `tool_use`: {family}"
        )
    kinds = [block["type"] for block in as_blocks(result.get("content"))]
    if kinds.count("browser_state") > (1 if family == "browser" else 0):
        raise ValueError(f"{where}: only a browser member's result takes `browser_state`, once")
    if family is None or result.get("is_error") or result.get("status") == "failed":
        return
    member = call["name"]
    if family == "browser" and member in _TAB_MEMBERS and kinds != ["browser_state"]:
        raise ValueError(f"{where}: the result of `{member}` must be one `browser_state` block")
    if member in _IMAGE_MEMBERS and "image" not in kinds:
        raise ValueError(f"{where}: the result of `{member}` needs an image")
