"""What a program or a client may give as tools, and the one form that the runtime keeps them in."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

from msgspec.json import encode

from .._journal.content import plain
from .._journal.repair import is_read_only_server_tool
from .tool import Tool, check_name

Definition: TypeAlias = dict[str, Any]
AnyTool: TypeAlias = Tool[Any] | Definition
"""A tool that runs here, or the definition of one that the server runs."""

_CLIENT_FIELDS = {"name", "description", "input_schema"}


class ToolSource(Protocol):
    """An object whose tools may change, such as an MCP server. Put it among an agent's `tools`.

    If it has an async method `catch_up`, a run awaits that before each request. An exception
    from a source ends the run.

    A name belongs to the first of these that has it, even with a hidden tool: an added function,
    the agent, each source in order, and a client. The others are left out, and `tool_left_out` is
    logged. So is a tool that takes deps in a run that has none, and one with side effects in a
    `read_only` sub-agent.
    """

    @property
    def tools(self) -> Sequence[Any]:
        """Its tools as they are now. A run reads this often, so it must not block."""


def as_tools(given: Iterable[Any]) -> tuple[AnyTool | ToolSource, ...]:
    """The items of an agent's `tools`. A source is not read yet, since it may not be open."""
    if not isinstance(given, Iterable):
        raise TypeError(f"tools takes a list: [{given!r}].")
    return tuple(each if is_source(each) else as_tool(each) for each in given)


def is_source(given: object) -> TypeGuard[ToolSource]:
    if callable(given) or isinstance(given, Mapping):
        return False
    # An agent, an SDK tool and a toolset may have that attribute too.
    if hasattr(given, "as_tool") or hasattr(given, "to_dict"):
        return False
    return inspect.getattr_static(given, "tools", None) is not None


def as_tool(given: Any) -> AnyTool:
    if isinstance(given, Mapping):
        if "input_schema" in given:
            name = given.get("name")
            raise TypeError(
                f"Tool {name!r} has no function to run. Use tool(function, schema=...)."
            )
        definition: Definition = plain(given)
        if definition.get("name") is not None:
            check_name(definition["name"])
        return definition
    made: Tool[Any] = given if isinstance(given, Tool) else Tool(given)
    if made.signature.needs_self and made.origin is made:
        raise TypeError(
            f"Tool {made.name!r} is a method. Take it from an instance, not from the class."
        )
    return made


def client_tool(definition: Mapping[str, Any]) -> Tool[Any]:
    """An `external` tool, whose calls the client that has defined it answers."""
    if not (isinstance(definition, Mapping) and definition.keys() <= _CLIENT_FIELDS):
        raise TypeError("A client's tool is a dict of a name, a description and an input_schema.")
    check_name(definition.get("name"))
    made: Tool[Any] = Tool(
        lambda **arguments: None,  # never called
        name=definition["name"],
        description=definition.get("description"),
        schema=definition.get("input_schema") or {"type": "object", "properties": {}},
        external=True,
    )
    made.is_from_client = True
    return made


def client_definitions(given: Iterable[Mapping[str, Any]]) -> list[Definition]:
    """A client's tools as they are stored. Raises for one that the API would refuse."""
    definitions: dict[str, Definition] = {}
    for each in map(client_tool, given):
        if definitions.setdefault(each.name, each.definition) is not each.definition:
            raise ValueError(f"Two of the client's tools are named {each.name!r}.")
    return list(definitions.values())


def definition_of(tool: AnyTool) -> Definition:
    return tool.definition if isinstance(tool, Tool) else tool


def name_of(tool: AnyTool) -> str:
    """A server's toolset has no name, so all of its definition stands for one."""
    return tool.name if isinstance(tool, Tool) else tool.get("name") or encode(tool).decode()


def is_read_only(tool: AnyTool) -> bool:
    if isinstance(tool, Tool):
        return tool.read_only
    return is_read_only_server_tool(str(tool.get("type")))
