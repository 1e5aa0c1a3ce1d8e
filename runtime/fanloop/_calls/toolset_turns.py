"""A toolset has state, such as a browser's tabs, so runs that share one take turns with it."""

from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

from .._event_loop import EventLoop, Resource
from .._tools.tool import Tool
from .slots import Slots

_TURNS = Resource(lambda _: WeakKeyDictionary[object, Slots]())


class ToolsetTurns:
    """Owns the turns that one run holds.

    A turn lasts while a reply's actions follow one another. It ends when they have to wait for
    something else, since that may be a sub-agent which needs the toolset.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.held: dict[str, Slots] = {}
        self._loop = loop

    async def take(self, tool: Tool[Any]) -> None:
        if tool.name not in self.held:
            turn = self._loop.get(_TURNS).setdefault(tool.toolset, Slots(1, "turns"))
            await turn.acquire(patience=60)
            self.held[tool.name] = turn

    def give_back(self, *, but: Container[str | None] = ()) -> None:
        """End the turns with all toolsets but those of these names."""
        for name in [name for name in self.held if name not in but]:
            self.held.pop(name).release()
