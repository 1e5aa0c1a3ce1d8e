"""An agent's tools, and the settings for running their calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from .._async import lone_exception
from .._journal.content import Block
from .._journal.late_results import WAIT_TOOL
from .._tools.context import ToolMiddleware
from .._tools.given import AnyTool, Definition, ToolSource, definition_of
from .._tools.tool import Tool


@dataclass(frozen=True, kw_only=True, slots=True)
class Toolbox:
    """Some tools, and an agent's settings for running their calls.

    Attributes:
        all_tools: By name, the server's included. A toolset has the name of its family.
        tools: Those of them that run here.
        sources: Where further tools come from.
        may_change: There is a source or a hidden tool, so a run works out which tools it has.
        image_chars: The platform's limit on an image.
        has_wait: Some tool may go to the background, so the runtime answers `wait`.
        is_read_only: The run works inside a `read_only` tool, so no tool may have side effects.
    """

    all_tools: Mapping[str, AnyTool]
    tools: Mapping[str, Tool[Any]]
    sources: Sequence[ToolSource]
    may_change: bool
    timeout: float
    max_parallel: int
    middleware: Sequence[ToolMiddleware]
    image_chars: int
    has_wait: bool
    is_read_only: bool = False

    @property
    def definitions(self) -> tuple[Definition, ...]:
        """A request's `tools`."""
        definitions = tuple(map(definition_of, self.all_tools.values()))
        return (*definitions, WAIT_TOOL) if self.has_wait else definitions

    def from_sources(self) -> list[Any]:
        """What the sources have now, as they give it."""
        return [each for source in self.sources for each in source.tools]

    async def catch_up(self) -> None:
        """Wait for the sources that know of a change which their `tools` do not show yet."""
        if waits := [each.catch_up for each in self.sources if hasattr(each, "catch_up")]:
            with lone_exception():
                async with anyio.create_task_group() as tasks:
                    for wait in waits:
                        tasks.start_soon(wait)

    def tool_for(self, call: Block) -> Tool[Any] | None:
        """A member of a toolset may have the name of another tool, so its family decides."""
        family = call.get("toolset_name")
        tool = self.tools.get(str(family or call.get("name")))
        return tool if tool and bool(tool.toolset) == bool(family) else None

    def timeout_of(self, tool: Tool[Any] | None) -> float:
        """Seconds for one attempt."""
        return self.timeout if tool is None or tool.timeout is None else tool.timeout
