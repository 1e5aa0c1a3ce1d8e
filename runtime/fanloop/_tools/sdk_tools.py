"""The SDK's own tools: `@beta_tool`, `@beta_async_tool` and built-in ones such as memory."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import pydantic

from .._errors import ToolError


class SdkTool(Protocol):
    """What the SDK's tool classes have in common. They share no base class."""

    def to_dict(self) -> Any:
        """The tool's definition."""

    def call(self, input: object) -> Any:
        """Runs the tool. It is a coroutine function in the async classes."""


def as_function(sdk_tool: SdkTool) -> Callable[..., Any]:
    """A function that takes the tool's input as keywords, and is async if the tool is."""

    async def call_async(**arguments: Any) -> Any:
        with _as_tool_errors():
            return _guarded(await sdk_tool.call(arguments))

    def call_sync(**arguments: Any) -> Any:
        with _as_tool_errors():
            return _guarded(sdk_tool.call(arguments))

    return call_async if inspect.iscoroutinefunction(sdk_tool.call) else call_sync


def _guarded(result: Any) -> Any:
    """The result, unread. A generator raises its errors only when the runtime reads it."""

    def blocks() -> Iterator[Any]:
        with _as_tool_errors():
            yield from result

    return blocks() if isinstance(result, Iterator) else result


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    """Lets the model read the errors that the SDK means it to read, and no others."""
    from anthropic.lib.tools import ToolError as SdkToolError

    try:
        yield
    except SdkToolError as error:
        raise ToolError(str(error)) from error
    except ValueError as error:
        from_validation = isinstance(error.__cause__, pydantic.ValidationError)
        if from_validation and str(error).startswith("Invalid arguments"):
            raise ToolError(str(error)) from None
        raise
