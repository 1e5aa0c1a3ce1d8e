"""Runs an agent's calls inside a block, for a program that did not make the agent.

Tool middleware would do that, but `Agent.replace` cannot add one to those that the agent has.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeAlias

import anyio
from anyio import to_thread

from fanloop import Agent, Tool, ToolSource
from fanloop.lowlevel import lone_exception

Block: TypeAlias = Callable[[], AbstractAsyncContextManager[None]]


def may_change_files(item: object) -> bool:
    """Whether an item of `Agent.definitions` is, or may offer, a tool that has effects here."""
    if isinstance(item, Tool):
        return not (item.read_only or item.external)
    return not isinstance(item, Mapping)


def around_calls(agent: Agent[Any, Any], block: Block) -> Agent[Any, Any]:
    """A copy of the agent, in which each call that may change files runs inside a `block()`."""
    return agent.replace(
        tools=[
            _wrap(item, block) if isinstance(item, Tool | Mapping) else _Source(item, block)
            for item in agent.definitions
        ]
    )


class _Source:
    """A source of tools, whose tools are wrapped anew whenever they change."""

    def __init__(self, source: ToolSource, block: Block) -> None:
        self._source = source
        self._block = block
        self._given: Sequence[Any] = ()
        self._wrapped: Sequence[Any] = ()

    @property
    def tools(self) -> Sequence[Any]:
        given = tuple(self._source.tools)
        if given != self._given:
            self._wrapped = [_wrap(item, self._block) for item in given]
            self._given = given
        return self._wrapped


def _wrap(item: Any, block: Block) -> Any:
    tool: Any = item if isinstance(item, Tool | Mapping) else Tool(item)
    if not may_change_files(tool):
        return tool

    async def function(*args: Any, **kwargs: Any) -> Any:
        call = partial(tool.function, *args, **kwargs)
        async with block():
            value = call() if tool.is_async else await _in_thread(call)
            return await value if inspect.isawaitable(value) else value

    wrapped = copy.copy(tool)
    wrapped.function = function
    wrapped.is_async = True
    return wrapped


async def _in_thread(call: Callable[[], Any]) -> Any:
    """A thread cannot be stopped, so the task group makes even a native cancel wait for its end."""
    values = []

    async def run() -> None:
        values.append(await to_thread.run_sync(call))

    with lone_exception():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
    return values[0]
