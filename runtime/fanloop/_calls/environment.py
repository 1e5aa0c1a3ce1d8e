"""What the calls of one run have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from .._async import Abort
from .._journal.content import Block
from .._parts import RunParts
from .._tools.context import Call, ToolMiddleware
from .._tools.tool import Tool
from .drain import Drain
from .toolset_locks import ToolsetLocks


@dataclass(frozen=True, kw_only=True, slots=True)
class Toolbox:
    """An agent's settings for running calls.

    Attributes:
        tools: By name. A toolset has the name of its family.
        image_chars: The platform's limit on an image.
        has_wait: Some tool may go to the background, so the runtime answers `wait`.
    """

    tools: Mapping[str, Tool[Any]]
    timeout: float
    max_parallel: int
    middleware: Sequence[ToolMiddleware]
    image_chars: int
    has_wait: bool

    def tool_for(self, call: Block) -> Tool[Any] | None:
        """A member of a toolset may have the name of another tool, so its family decides."""
        family = call.get("toolset_name")
        tool = self.tools.get(str(family or call.get("name")))
        return tool if tool and bool(tool.toolset) == bool(family) else None

    def timeout_of(self, tool: Tool[Any] | None) -> float:
        """Seconds for one attempt."""
        return self.timeout if tool is None or tool.timeout is None else tool.timeout


@dataclass(frozen=True, kw_only=True, slots=True)
class Environment(RunParts):
    """A run's parts, with those that only its calls and their sub-agents need.

    Attributes:
        client: The agent's own, or else its parent's. A sub-agent that has none gets this one.
    """

    toolbox: Toolbox
    client: Any
    abort: Abort
    drain: Drain
    toolset_locks: ToolsetLocks

    def call(self, block: Block) -> Call:
        return Call(
            id=block["id"],
            name=block["name"],
            input=msgspec.to_builtins(block["input"]),  # a copy, so that nothing edits the history
            run_id=self.emitter.run_id,
            deps=self.deps,
            toolset=block.get("toolset_name"),
        )
