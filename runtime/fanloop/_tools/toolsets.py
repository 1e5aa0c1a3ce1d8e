"""The SDK's toolsets, such as its browser and its computer: one tool with many members."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from .._errors import ToolError
from .._journal.content import content_text
from .context import Call


class Toolset(Protocol):
    """What the SDK's toolset classes have in common."""

    @property
    def toolset_name(self) -> str: ...

    def __hash__(self) -> int: ...

    def to_dict(self) -> Any:
        """The definition, which has no name."""

    def tool_result(self, tool_use: Any) -> Any:
        """Runs one member. It is a coroutine function in the async classes."""


class ToolsetMisuse(Exception):
    """The application has misused a toolset. The run ends with this exception's cause."""


def toolset_function(toolset: Toolset) -> Callable[..., Any]:
    """A function that takes a `Call` of a member, and is async if the toolset is."""

    async def call_async(call: Call) -> Any:
        with _ending_the_run_on_misuse():
            return _content(await toolset.tool_result(_tool_use(call)))

    def call_sync(call: Call) -> Any:
        with _ending_the_run_on_misuse():
            return _content(toolset.tool_result(_tool_use(call)))

    return call_async if inspect.iscoroutinefunction(toolset.tool_result) else call_sync


def not_executed(family: str) -> str:
    """The API's fixed wording for the actions that follow one that failed."""
    action = "computer action" if family == "computer" else "action"
    return f"Not executed: an earlier {action} in this turn failed."


def _tool_use(call: Call) -> Any:
    from anthropic.types.beta import BetaToolUseBlock

    return BetaToolUseBlock.model_construct(
        type="tool_use", id=call.id, name=call.name, input=call.input, toolset_name=call.toolset
    )


def _content(result: dict[str, Any]) -> Any:
    if result.get("is_error"):
        raise ToolError(content_text(result["content"]))
    return result["content"]


@contextmanager
def _ending_the_run_on_misuse() -> Iterator[None]:
    from anthropic.tools import ToolsetUsageError

    try:
        yield
    except ToolsetUsageError as error:
        raise ToolsetMisuse from error
