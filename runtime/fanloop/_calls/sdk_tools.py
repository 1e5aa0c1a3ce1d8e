"""The SDK's own tools: `@beta_tool`, `@beta_async_tool` and built-in ones such as memory."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import pydantic

from .._errors import ToolError


class SdkTool(Protocol):
    def to_dict(self) -> Any: ...
    def call(self, input: object) -> Any: ...


def adapt(sdk_tool: SdkTool) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A function that takes the input as keywords, and the tool's definition."""
    from anthropic.lib.tools import ToolError as SdkToolError

    @contextmanager
    def their_errors() -> Iterator[None]:
        try:
            yield
        except SdkToolError as error:
            raise ToolError(str(error)) from error
        except ValueError as error:
            if isinstance(error.__cause__, pydantic.ValidationError) and str(error).startswith(
                "Invalid arguments"
            ):
                raise ToolError(str(error)) from None
            raise

    def listed(value: Any) -> Any:
        return list(value) if isinstance(value, Iterator) else value

    async def call_async(**arguments: Any) -> Any:
        with their_errors():
            return listed(await sdk_tool.call(arguments))

    def call_sync(**arguments: Any) -> Any:
        with their_errors():
            return listed(sdk_tool.call(arguments))

    return call_async if inspect.iscoroutinefunction(sdk_tool.call) else call_sync, dict(
        sdk_tool.to_dict()
    )
