"""What the calls of one run have in common."""

from typing import Any

import msgspec

from .._async import Abort
from .._journal.content import Block
from .._parts import RunParts
from .._tools.context import Call
from .drain import Drain
from .run_tools import RunTools
from .toolset_locks import ToolsetLocks


class Environment(RunParts, frozen=True, kw_only=True):
    """A run's parts, with those that only its calls and their sub-agents need.

    Attributes:
        client: The agent's own, or else its parent's. A sub-agent that has none gets this one.
    """

    tools: RunTools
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
