"""Sorts what can go wrong with a request into what a retry may mend and what it cannot."""

import email.utils
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .._errors import ContextOverflow, RequestRejected

_OVERFLOW = re.compile(
    r"(prompt|input) is too long|exceeds? .*context (size|window|limit)"
    r"|too many (images|total)|many-image|too much media|maximum of \d+ PDF pages",
    re.I,
)
_BUSY_TYPES = (
    "overloaded_error",
    "rate_limit_error",
    "throttlingException",
    "serviceUnavailableException",
)
_FINAL_TYPES = {
    "invalid_request_error": 400,
    "validationException": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
NO_KEY = "No API key was found. Set ANTHROPIC_API_KEY, or pass Agent(client=...)."
_HINTS = {401: " Check the API key.", 404: " Check the model's name and the base URL."}


class Transient(Exception):
    """An attempt failed, and another may succeed. `reason` holds nothing private, so events and logs can carry it."""

    def __init__(
        self, reason: str, detail: object = "", busy: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.busy, self.retry_after = reason, busy, retry_after


def stream_failure(error: Any) -> Exception:
    """For an `error` event on a response that began with 200."""
    kind, message = str(error.get("type")), str(error.get("message"))
    if kind in _FINAL_TYPES:
        return _rejection(_FINAL_TYPES[kind], message, _code(error), None)
    return Transient(kind, message, busy=kind in _BUSY_TYPES)


def status_failure(
    status: int, headers: Mapping[str, str], body: str, may_refresh_token: bool = False
) -> Exception:
    message, code = body, None
    with suppress(ValueError, LookupError, TypeError):
        message = str(json.loads(body)["error"]["message"])
        code = _code(json.loads(body)["error"])
    retryable = status in (408, 409, 429) or status >= 500 or (status == 401 and may_refresh_token)
    if {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable):
        return Transient(
            f"HTTP {status}", message[:500], status in (429, 503, 529), _retry_after(headers)
        )
    return _rejection(status, message, code, headers.get("request-id"))


def sdk_failure(error: Exception, may_refresh_token: bool) -> Exception | None:
    """`None` for an exception that is not the SDK's, such as a middleware's own."""
    import anthropic

    if isinstance(error, anthropic.APIStatusError):
        message = error.api_message or error.message
        fields = {
            "type": error.type,
            "message": message,
            "details": {"error_code": error.error_code},
        }
        if error.status_code == 200:
            return stream_failure(fields)
        body = json.dumps({"error": fields})
        return status_failure(error.status_code, error.response.headers, body, may_refresh_token)
    if isinstance(error, anthropic.APIConnectionError | anthropic.RetryableError):
        return Transient("connection failed", error)
    if isinstance(error, anthropic.CredentialsError):
        return RequestRejected(f"The credentials could not be loaded: {error}")
    if isinstance(error, TypeError) and "Could not resolve authentication" in str(error):
        return RequestRejected(NO_KEY)
    return None


def _code(error: Any) -> str | None:
    with suppress(LookupError, TypeError):
        return error["details"]["error_code"]  # type: ignore[no-any-return]
    return None


def _rejection(status: int, message: str, code: str | None, request_id: str | None) -> Exception:
    if status == 413 or (status == 400 and _OVERFLOW.search(message)):
        return ContextOverflow(f"The request is too large for the model: {message[:500]}")
    return RequestRejected(
        f"The API rejected the request ({status}): {message[:2000]}{_HINTS.get(status, '')}",
        status,
        error_code=code,
        api_message=message,
        request_id=request_id,
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
