"""How a bad request is refused."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .. import ConversationBusy, PendingCall, StoreError
from ..lowlevel import log
from ._show import Show, allows

_MAX_PROBLEMS = 20


def unprocessable(reason: str) -> HTTPException:
    """A 422. `reason` may quote the request."""
    return HTTPException(422, _encodable(reason))


def conflict(reason: str) -> HTTPException:
    """A 409 that sending the request again would not mend."""
    return HTTPException(409, reason)


def require_editable(call: PendingCall, show: Show) -> None:
    """Raise a 422 unless a browser may replace the arguments of `call`."""
    if not allows(show.edits, call.name, call.id):
        raise unprocessable(f"Show.edits does not let the arguments of {call.name} be edited.")


@contextmanager
def http_errors() -> Iterator[None]:
    """Around calls of a `Runs` or a store, raise what they refuse as an `HTTPException`.

    An unknown id is a 404, a busy conversation a 409, a bad prompt or decision a 422, and a failure
    of the store a 503.
    """
    try:
        with store_errors():
            yield
    except KeyError as error:
        raise HTTPException(404, "There is no such conversation.") from error
    except (TypeError, ValueError) as error:
        raise unprocessable(str(error)) from error


@contextmanager
def store_errors() -> Iterator[None]:
    """The part of `http_errors` that is safe around any code, as no bug raises these."""
    try:
        yield
    except ConversationBusy as error:
        raise HTTPException(
            409, "The conversation is in use by another request.", {"Retry-After": "1"}
        ) from error
    except StoreError as error:
        log(logging.ERROR, "conversation_unavailable", error)
        raise HTTPException(503, "The conversation could not be read or saved.") from error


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
