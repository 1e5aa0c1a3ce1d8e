"""Finds the user's agent, tools and MCP servers. What cannot be loaded raises `Exit`."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fanloop import Agent, Tool

from ._exits import Exit

if TYPE_CHECKING:
    from fanloop_tools.mcp import Server


def load_agent(spec: str) -> Agent[Any, Any]:
    """The agent at `module:attribute`."""
    _, _, attribute = spec.partition(":")
    if not attribute:
        raise Exit(f"An agent is named as module:attribute, such as app:agent, not {spec!r}.")
    agent = load(spec)
    if not isinstance(agent, Agent):
        raise Exit(f"{spec} is a {type(agent).__name__}, not an Agent.")
    return agent


def check_deps(agent: Agent[Any, Any], deps: object) -> None:
    """Refuse to start an agent that needs deps without any."""
    try:
        agent.check_deps(deps)
    except TypeError:
        raise Exit("The agent takes deps. Name them: --deps module:name.") from None


def all_tools(tools: Iterable[Tool[Any]]) -> Iterator[Tool[Any]]:
    """These tools, and those of the sub-agents among them, at any depth."""
    for tool in tools:
        yield tool
        yield from all_tools(tool.subagent_tools)


def load_tools(spec: str) -> list[Any]:
    """The tools of `module`, or the tool or list at `module:attribute`."""
    found = load(spec)
    if isinstance(found, list | tuple):
        return list(found)
    if not isinstance(found, ModuleType):
        return [found]
    tools = _tools_of(found)
    if not tools:
        raise Exit(
            f"{spec} has no tools and no public functions. "
            f"To name one or a list, use --tools {spec}:attribute."
        )
    return tools


def load_servers(path: str, *, approval: bool, elicitation: bool) -> Sequence["Server"]:
    """The servers of this file, not yet started."""
    try:
        from fanloop_tools.mcp import load_config
    except ImportError as error:
        raise Exit(
            "--mcp needs the mcp extra. In a clone of fanloop, run: pip install '.[mcp]'"
        ) from error
    try:
        return load_config(path, approval=approval, elicitation=elicitation)
    except (OSError, ValueError) as error:
        raise Exit(str(error)) from error


def _tools_of(module: ModuleType) -> list[Any]:
    names = [*vars(module), *dir(module)]  # in their order, and then any that it imports on demand
    values = [getattr(module, name) for name in names if not name.startswith("_")]
    # By identity, so that a tool with two names is offered once.
    public = {id(value): value for value in values}
    marked = [value for value in public.values() if _is_tool(value)]
    if marked:
        return marked  # the module's other functions are helpers, which the model must not get
    return [
        value
        for value in public.values()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    ]


def _is_tool(value: object) -> bool:
    is_sdk_tool = hasattr(type(value), "to_dict") and hasattr(type(value), "call")
    return isinstance(value, Tool) or is_sdk_tool


def load(spec: str) -> Any:
    """The module `module`, or whatever is at `module:attribute`."""
    name, _, attribute = spec.partition(":")
    module = _import(name)
    if not attribute:
        return module
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        raise Exit(f"Module {name} has no attribute {attribute!r}.") from None


def _import(name: str) -> ModuleType:
    if not name or name.endswith(".py") or "/" in name or "\\" in name:
        raise Exit(f"{name!r} is not a module's name. For the file app/main.py, write app.main.")
    try:
        with _current_folder_first():
            return importlib.import_module(name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        in_modules = [frame for frame in frames if frame.name == "<module>"]
        place = f" ({in_modules[-1].filename}, line {in_modules[-1].lineno})" if in_modules else ""
        raise Exit(f"Cannot import {name}: {type(error).__name__}: {error}{place}") from error


@contextmanager
def _current_folder_first() -> Iterator[None]:
    """Afterwards the folder comes last on the path, unless the user had put it there already.

    The model may be able to write there. A file of its making must not take the place of a library
    that is first imported in the middle of the run.
    """
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        with suppress(ValueError):  # the user's module may have changed the path
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
