"""Runs as HTTP responses, for Starlette and FastAPI. Needs the `web` extra."""

try:
    from ._agui.attachments import shared_state
    from ._agui.response import AGUIResponse
    from ._errors import http_errors, invalid_body
    from ._sse import SSEResponse
except ModuleNotFoundError as error:
    raise ImportError(
        f"fanloop.web needs {error.name}: install fanloop with its `web` extra."
    ) from error

from ._show import Show

__all__ = ["AGUIResponse", "SSEResponse", "Show", "http_errors", "invalid_body", "shared_state"]
