"""A toolset has state, such as a browser's tabs, so only one run at a time may act on it."""

from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

from .._event_loop import EventLoop, Resource
from .._tools.tool import Tool
from .slots import Slots

_LOCKS = Resource(lambda _: WeakKeyDictionary[object, Slots]())


class ToolsetLocks:
    """Owns the locks that one run holds, by the toolsets' names.

    A run keeps a lock while a reply's actions follow one another. It lets go when they have to wait
    for something else, since that may be a sub-agent which needs the toolset.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.held: dict[str, Slots] = {}
        self._loop = loop

    async def acquire(self, tool: Tool[Any]) -> None:
        if tool.name not in self.held:
            lock = self._loop.get(_LOCKS).setdefault(tool.toolset, Slots(1, "locks"))
            await lock.acquire(patience=60)
            self.held[tool.name] = lock

    def release(self, *, but: Container[str | None] = ()) -> None:
        """Let go of all toolsets but those of these names."""
        for name in [name for name in self.held if name not in but]:
            self.held.pop(name).release()
