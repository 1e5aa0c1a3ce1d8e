"""An agent as a tool of another."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from .._errors import RunError, ToolError
from .context import Context
from .tool import Tool, ToolOptions


class _Result(Protocol):
    @property
    def outcome(self) -> str: ...
    @property
    def output(self) -> Any: ...


def subagent_tool(
    run: Callable[[str, Any], Awaitable[_Result]],
    *,
    name: str,
    description: str,
    options: ToolOptions,
    tools: Sequence[Tool[Any]],
    models: tuple[str, ...],
) -> Tool[Any]:
    """A tool that calls `run(task, deps)`. `tools` and `models` are the sub-agent's."""

    async def delegate(ctx: Context[Any], task: str) -> Any:
        """
        Args:
            task: What to do, with all that is needed for it.
                The agent sees nothing else of this conversation.
        """
        try:
            result = await run(task.strip() or "(no task was given)", ctx.deps)
        except RunError as error:
            so_far = f" Its last words: {error.result.text}" if error.result.text else ""
            message = f"The sub-agent stopped with {type(error).__name__}.{so_far}"
            raise ToolError(message) from error
        # A sub-agent that is paused pauses this call, whatever is returned.
        return None if result.outcome == "paused" else result.output

    options = {"timeout": math.inf, **options}
    made: Tool[Any] = Tool(delegate, name=name, description=description, **options)
    made.subagent_models = models
    made.subagent_tools = tools
    made.needs_deps = any(each.needs_deps for each in tools)
    return made
