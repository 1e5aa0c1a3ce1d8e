"""How a bad request is refused."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

_MAX_PROBLEMS = 20


def unprocessable(reason: str) -> HTTPException:
    """A 422. `reason` may quote the request."""
    return HTTPException(422, _encodable(reason))


async def invalid_body(request: Request, error: Any) -> Response:
    """A handler for FastAPI's `RequestValidationError`: a 422 that does not repeat the input.

    FastAPI's own handler repeats it, and so fails with a 500 on a body that is deeply nested, or
    holds a `NaN` or half of a surrogate pair.
    """
    problems = [
        {
            "type": problem["type"],
            "loc": [step if isinstance(step, int) else _encodable(step) for step in problem["loc"]],
            "msg": _encodable(problem["msg"]),
        }
        for problem in error.errors()[:_MAX_PROBLEMS]
    ]
    return JSONResponse({"detail": problems}, status_code=422)


def _encodable(text: str) -> str:
    """JSON can spell a lone surrogate, but a response in UTF-8 cannot carry one."""
    return text.encode(errors="backslashreplace").decode()
