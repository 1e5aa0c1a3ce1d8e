"""Finds the user's agent, tools and MCP servers."""

import importlib
import inspect
import os
import sys
import traceback
from contextlib import AbstractAsyncContextManager, nullcontext
from operator import attrgetter
from types import ModuleType
from typing import Any

from fanloop import Agent, Tool

from ._exits import Exit


def load_agent(spec: str) -> Agent[Any, Any]:
    if not spec.partition(":")[2]:
        raise Exit(f"--agent takes module:attribute, such as app:agent, not {spec!r}.")
    agent = _load(spec)
    if not isinstance(agent, Agent):
        raise Exit(f"{spec} is a {type(agent).__name__}, not an Agent.")
    return agent


def load_tools(spec: str) -> list[Any]:
    found = _load(spec)
    if not isinstance(found, ModuleType):
        return list(found) if isinstance(found, list | tuple) else [found]
    public = {
        id(value): value for name, value in vars(found).items() if not name.startswith("_")
    }.values()
    # Once a module marks its tools, its other functions are helpers that the model must not get.
    tools = [value for value in public if _is_tool(value)] or [
        value
        for value in public
        if inspect.isfunction(value) and value.__module__ == found.__name__
    ]
    if not tools:
        raise Exit(
            f"{spec} has no tools and no public functions. To name one or a list, use --tools {spec}:attribute."
        )
    return tools


def load_servers(path: str | None, approval: bool) -> AbstractAsyncContextManager[list[Tool]]:
    """Entering the result starts the servers, and gives their tools."""
    if path is None:
        return nullcontext([])
    try:
        from fanloop_tools.mcp import connect, load_config
    except ImportError as error:
        raise Exit(
            "--mcp needs the mcp extra. In a clone of fanloop, run: pip install '.[mcp]'"
        ) from error
    try:
        return connect(load_config(path, approval=approval))
    except (OSError, ValueError) as error:
        raise Exit(str(error)) from error


def _is_tool(value: object) -> bool:
    return isinstance(value, Tool) or (
        hasattr(type(value), "to_dict") and hasattr(type(value), "call")
    )


def _load(spec: str) -> Any:
    name, _, attribute = spec.partition(":")
    if not name or name.endswith(".py") or "/" in name or "\\" in name:
        raise Exit(f"{name!r} is not a module's name. For the file app/main.py, write app.main.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in frames
            if frame.name == "<module>"
        ]
        raise Exit(
            f"Cannot import {name}: {type(error).__name__}: {error}{places[-1] if places else ''}"
        ) from error
    try:
        return attrgetter(attribute)(module) if attribute else module
    except AttributeError:
        raise Exit(f"Module {name} has no attribute {attribute!r}.") from None
