"""Runs as HTTP responses, for Starlette and FastAPI. Needs the `web` extra."""

try:
    from ._agui import AGUIResponse
    from ._errors import invalid_body
    from ._sse import SSEResponse
except ModuleNotFoundError as error:
    raise ImportError(
        f"fanloop.web needs {error.name}: install fanloop with its `web` extra."
    ) from error

from ._show import Show

__all__ = ["AGUIResponse", "SSEResponse", "Show", "invalid_body"]
