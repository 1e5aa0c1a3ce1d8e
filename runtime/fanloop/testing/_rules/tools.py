"""The rules for tools' definitions and the output format."""

import re

from .._script import Json
from .request import is_older
from .schemas import Complexity, check_input_schema, check_strict_schema
from .toolsets import toolset_family

_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_MAX_STRICT_TOOLS = 20
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16


def check_tools_and_output(body: Json) -> None:
    """Checks them together, since their strict schemas share one set of limits."""
    tools = body.get("tools") or []
    _check_names(tools)
    strict: list[Complexity] = []
    for index, tool in enumerate(tools):
        _check_callers(f"tools.{index}", tool, body.get("tool_choice") or {})
        if (tool.get("type") or "custom") == "custom":
            where = f"tools.{index}.custom.input_schema"
            check_input_schema(where, tool["input_schema"])
            if tool.get("strict"):
                strict.append(check_strict_schema(where, tool["input_schema"]))
    strict_tools = len(strict)

    output_format = (body.get("output_config") or {}).get("format")
    if output_format:
        strict.append(check_strict_schema("output_config.format.schema", output_format["schema"]))
    if strict and is_older(body["model"], than=(5, 6)):  # Later models' limits are not published.
        _check_complexity(strict, strict_tools)


def _check_names(tools: list[Json]) -> None:
    taken = {toolset_family(tool) for tool in tools}
    for index, tool in enumerate(tools):
        if "type" in tool and "name" not in tool:
            continue
        name = tool["name"]
        where = f"tools.{index}.name"
        if not _TOOL_NAME.fullmatch(name):
            raise ValueError(f"{where}: {name!r} must match {_TOOL_NAME.pattern}")
        if name in taken:
            raise ValueError(f"{where}: tool names must be unique, but {name!r} is taken")
        taken.add(name)


def _check_callers(where: str, tool: Json, choice: Json) -> None:
    if all(caller == "direct" for caller in tool.get("allowed_callers") or ()):
        return
    is_forced = choice.get("type") == "tool" and choice["name"] == tool.get("name")
    if tool.get("strict") or is_forced or choice.get("disable_parallel_tool_use"):
        raise ValueError(
            f"{where}: programmatic calls exclude strict, a forced choice "
            "and disable_parallel_tool_use"
        )


def _check_complexity(schemas: list[Complexity], strict_tools: int) -> None:
    if any(schema.is_recursive for schema in schemas):
        raise ValueError("Recursive schemas are not supported on this model")
    for what, count, limit in (
        ("strict tools", strict_tools, _MAX_STRICT_TOOLS),
        ("optional parameters", sum(schema.optional for schema in schemas), _MAX_OPTIONAL),
        ("parameters with union types", sum(schema.unions for schema in schemas), _MAX_UNIONS),
    ):
        if count > limit:
            raise ValueError(f"Schemas contain too many {what}: {count}, and the limit is {limit}")
