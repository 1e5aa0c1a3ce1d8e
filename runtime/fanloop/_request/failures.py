"""Sorts what can go wrong with a request into what a retry may mend and what it cannot.

What may pass becomes a `Transient`, which only the retry loop sees. All else becomes the `RunError`
that the user gets. The API's `error_code` decides wherever there is one. Wording can change at any
time, so it is read only where there is none, as from gateways and compatible servers.
"""

import email.utils
import errno
import html
import os
import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import msgspec

from .._errors import ContextOverflow, RequestRejected, RunError

NO_KEY = "No API key was found. Set ANTHROPIC_API_KEY, or pass Agent(client=Client(api_key=...))."

_OVERFLOW_CODES = {
    "document_text_limit_exceeded",
    "request_body_too_large_after_decoding",
    "request_json_values_limit_exceeded",
}
# Whether a retry can help, for the codes whose status says the opposite.
_RETRYABLE_BY_CODE = {
    "contract_spend_limit_reached": False,
    "enforced_spend_limit_reached": False,
    "gcp_project_controlled_by_another_organization": False,
    "skill_read_blocked_undecryptable": False,
    "request_body_timeout": True,
}
_OVERFLOW_WORDING = re.compile(
    r"(prompt|input) is too (long|large)"
    r"|(exceeds?|exceeded|longer than|greater than) .{0,80}context (size|window|limit|length)"
    r"|maximum (context|model) length|context[ _](length|window)[ _]?exceeded"
    r"|too many (images|total)|many-image|too much media|maximum of \d+ PDF pages",
    re.IGNORECASE,
)
_SPEND_CAP_WORDING = re.compile(
    r"spend(ing)? (limit|cap)|monthly (API )?usage|API usage limits|credit balance", re.IGNORECASE
)
_ATTACHMENT_WORDING = re.compile(
    r"\b(file|url|image|document|container|skill|thread)(s?\b|_)", re.IGNORECASE
)
_OVERLOAD_WORDING = re.compile(r"overloaded|rate.?limit|too many requests", re.IGNORECASE)
_MARKUP = re.compile(r"<(script|style)\b.*?(?:</\1>|\Z)|<[^<>]*>", re.IGNORECASE | re.DOTALL)
_LONGEST_PAGE = 2**16
_LARGEST_IMAGE_SIDE = 8000

# An error event has no HTTP status, so its type or its code stands in. The names in camel case are
# Bedrock's. Those that do not end in `_error` come from gateways to other providers.
_NAMES_BY_STATUS = {
    400: (
        "invalid_request_error",
        "guardrail_error",
        "validationException",
        "content_filter",
        "content_policy_violation",
    ),
    401: ("authentication_error", "invalid_api_key"),
    402: ("billing_error", "insufficient_quota", "budget_exceeded"),
    403: ("permission_error", "accessDeniedException"),
    404: ("not_found_error", "resourceNotFoundException", "model_not_found"),
    413: ("request_too_large", "context_length_exceeded"),
    429: ("rate_limit_error", "throttlingException", "rate_limit_exceeded"),
    500: ("api_error", "server_error", "internalServerException", "modelStreamErrorException"),
    503: ("serviceUnavailableException",),
    504: ("timeout_error", "modelTimeoutException"),
    529: ("overloaded_error",),
}
_STATUS_BY_NAME = {name: status for status, names in _NAMES_BY_STATUS.items() for name in names}
_ERROR_STATUS = re.compile(r"[45][0-9][0-9]")


class FailureKind(Enum):
    """What the retry policy needs to know of a failed attempt."""

    OVERLOADED = auto()  # the model is busy or rate-limited, and another may not be
    COSTLY = auto()  # the attempt was billed or waited out a timeout, and so may the next
    UNREACHABLE = auto()  # no connection could be made
    DROPPED = auto()  # the connection closed before any response
    STALE = auto()  # likewise, but it had been idle in the pool, so a new one may well work
    UNKNOWN = auto()  # an error that does not say whether it will pass, nor whether it was billed
    OTHER = auto()


# By name, so that neither aiohttp nor httpx2 has to be imported.
_KIND_BY_CLASS_NAME = {
    "ClientConnectorError": FailureKind.UNREACHABLE,
    "ConnectionTimeoutError": FailureKind.UNREACHABLE,
    "ConnectError": FailureKind.UNREACHABLE,
    "ConnectTimeout": FailureKind.UNREACHABLE,
    "InvalidURL": FailureKind.UNREACHABLE,
    "NonHttpUrlClientError": FailureKind.UNREACHABLE,
    "UnsupportedProtocol": FailureKind.UNREACHABLE,
    "ClientOSError": FailureKind.DROPPED,
    "ConnectionResetError": FailureKind.DROPPED,
    "ServerDisconnectedError": FailureKind.DROPPED,
    "ReadError": FailureKind.DROPPED,
    "RemoteProtocolError": FailureKind.DROPPED,
    "WriteError": FailureKind.DROPPED,
    "ReadTimeout": FailureKind.COSTLY,
}


class Transient(Exception):
    """An attempt failed, and another may succeed.

    Attributes:
        reason: A few words that hold nothing private, so that events and logs can carry them.
        status: The HTTP status, if the server answered with an error.
        retry_after: The seconds that the server asked for, or zero.
    """

    def __init__(
        self,
        reason: str,
        detail: object = "",
        *,
        kind: FailureKind = FailureKind.OTHER,
        status: int | None = None,
        retry_after: float = 0,
        request_id: str | None = None,
    ) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.kind = kind
        self.status = status
        self.retry_after = retry_after
        self.request_id = request_id


class ErrorEvent(Exception):
    """A response that began with 200 held an error. `event_failure` sorts it.

    Attributes:
        body: The event's data or the response's body, as JSON data or else as text.
        reason: As in `Transient`, for an error of no known type.
    """

    def __init__(self, body: object, reason: str = "error event") -> None:
        super().__init__(reason)
        self.body = body
        self.reason = reason


@dataclass(frozen=True)
class _ApiError:
    """What an error says of itself. Any field may be missing or malformed on the wire.

    Attributes:
        status: The HTTP status that its own fields state or imply.
    """

    type: str
    message: str
    code: str | None
    details: Mapping[str, Any]
    status: int | None = None

    @classmethod
    def parse(cls, body: object) -> "_ApiError":
        if isinstance(body, list) and body:  # as from Vertex
            body = body[0]
        if not isinstance(body, dict):
            return cls(type="", message=_readable(str(body or "")), code=None, details={})
        inner = body.get("error")  # Bedrock and some gateways have no envelope
        error = body | inner if isinstance(inner, dict) else body
        details = error.get("details")
        if not isinstance(details, dict):
            details = {}
        code = details.get("error_code")
        kind = str(error.get("type") or "")
        return cls(
            type="" if kind == "error" else kind,
            message=str(error.get("message") or error.get("detail") or inner or ""),
            code=code if code and isinstance(code, str) else None,
            details=details,
            status=_stated_status(error),
        )


def event_failure(event: ErrorEvent, request_id: str | None) -> Transient | RunError:
    """Sort an error in a response that began with 200."""
    error = _ApiError.parse(event.body)
    if not error.message and event.body:
        error = replace(error, message=str(event.body))
    status = error.status or _status_by_wording(error)
    if not _is_retryable(status or 500, error, {}):
        return _rejection(status or 500, error, request_id)
    kind = _kind(status) if status else FailureKind.UNKNOWN
    if error.type in _STATUS_BY_NAME:
        return Transient(error.type, error.message[:500], kind=kind, request_id=request_id)
    detail = f"{error.type}: {error.message}" if error.type else error.message
    return Transient(event.reason, detail[:500], kind=kind, request_id=request_id)


def status_failure(
    status: int, headers: Mapping[str, str], body: object, *, may_refresh_token: bool = False
) -> Transient | RunError:
    """Sort an HTTP error. `body` is its text, or that text already decoded from JSON.

    `may_refresh_token` says that another attempt would carry a new token, so a 401 may pass.
    """
    if isinstance(body, str):
        with suppress(msgspec.DecodeError, RecursionError):
            body = msgspec.json.decode(body)
    request_id = request_id_of(headers)
    if not request_id and isinstance(body, dict) and isinstance(body.get("request_id"), str):
        request_id = body["request_id"]
    error = _ApiError.parse(body)

    if not (_is_retryable(status, error, headers) or (status == 401 and may_refresh_token)):
        return _rejection(status, error, request_id)
    return Transient(
        f"HTTP {status}",
        error.message[:500],
        kind=_kind(status),
        status=status,
        retry_after=_retry_after(headers),
        request_id=request_id,
    )


def connection_failure(error: BaseException, address: str) -> Transient | RunError:
    """Sort an exception of the SDK's HTTP library, from before any response."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return untrusted(address, cause)
    # The innermost comes first, as the SDK's wrapper calls any error of aiohttp a ConnectError.
    for cause in reversed(causes):
        for cls in type(cause).__mro__:
            if kind := _KIND_BY_CLASS_NAME.get(cls.__name__):
                # Not its repr, which may hold the request's headers.
                detail = f"{address}: {type(cause).__name__}: {cause}"
                shortage = kind is FailureKind.UNREACHABLE and descriptor_shortage(str(causes))
                return shortage or Transient("connection failed", detail, kind=kind)
    return Transient("connection failed", f"{address}: {type(error).__name__}: {error}")


def descriptor_shortage(message: str) -> Transient | None:
    """The failure to report if no connection was made for want of a file descriptor.

    A look-up that fails for that reason does not say so, so a socket is opened to see.
    """
    try:
        socket.socket().close()
    except OSError as error:
        message = str(error)
    if os.strerror(errno.EMFILE) not in message:
        return None
    return Transient("too many open files", "close some, or raise the limit with `ulimit -n`")


def untrusted(address: str, cause: object) -> RunError:
    """The error for a certificate that fails its check."""
    return RequestRejected(
        f"The certificate of {address} is not trusted: {cause}. "
        "If a proxy of yours signed it, name its authority's file in SSL_CERT_FILE."
    )


def sdk_failure(
    error: Exception, address: str, *, may_refresh_token: bool = False
) -> Transient | RunError | None:
    """Sort an exception of the SDK. Gives `None` for any other, such as a middleware's own."""
    import anthropic

    if isinstance(error, anthropic.APIStatusError):
        headers = error.response.headers
        body = error.message if error.body is None else error.body
        if error.status_code == 200:
            return event_failure(ErrorEvent(body), request_id_of(headers))
        return status_failure(error.status_code, headers, body, may_refresh_token=may_refresh_token)
    if isinstance(error, anthropic.APIConnectionError | anthropic.RetryableError):
        return connection_failure(error, address)
    if isinstance(error, anthropic.CredentialsError):
        return RequestRejected(f"The credentials could not be loaded: {error}")
    if isinstance(error, TypeError) and "Could not resolve authentication" in str(error):
        return RequestRejected(NO_KEY)
    return None


def request_id_of(headers: Mapping[str, str]) -> str | None:
    """The id by which the API's support, or that of AWS, can find a request."""
    return headers.get("request-id") or headers.get("x-amzn-requestid")


def _stated_status(error: Mapping[str, Any]) -> int | None:
    """A number comes first, as gateways give one type to many kinds of error."""
    names = [str(error.get(field)) for field in ("code", "status", "status_code", "statusCode")]
    for name in names:
        if _ERROR_STATUS.fullmatch(name):
            return int(name)
    known = [name for name in (*names, str(error.get("type"))) if name in _STATUS_BY_NAME]
    return _STATUS_BY_NAME[known[0]] if known else None


def _status_by_wording(error: _ApiError) -> int | None:
    if error.code is not None:
        return None
    if _OVERFLOW_WORDING.search(error.message):
        return 400
    if _SPEND_CAP_WORDING.search(error.message):
        return 402
    return 429 if _OVERLOAD_WORDING.search(error.message) else None


def _readable(text: str) -> str:
    """The words of a web page, which its markup would crowd out of a message."""
    if not text.lstrip().startswith("<"):
        return text
    words = html.unescape(_MARKUP.sub(" ", text[:_LONGEST_PAGE]))
    return " ".join(words.split()) or text


def _is_retryable(status: int, error: _ApiError, headers: Mapping[str, str]) -> bool:
    if error.code in _RETRYABLE_BY_CODE:
        return _RETRYABLE_BY_CODE[error.code]
    if error.code in _OVERFLOW_CODES:
        return False
    if headers.get("x-should-retry") in ("true", "false"):
        return headers["x-should-retry"] == "true"
    if status == 429 and error.code is None and not _retry_after(headers):
        return not _SPEND_CAP_WORDING.search(error.message)
    return status in (408, 409, 429) or status >= 500


def _kind(status: int) -> FailureKind:
    return FailureKind.OVERLOADED if status in (429, 503, 529) else FailureKind.OTHER


def _rejection(status: int, error: _ApiError, request_id: str | None) -> RunError:
    if _is_overflow(status, error):
        return ContextOverflow(
            f"The request is too large for the model: {error.message[:500]}", request_id=request_id
        )
    paths = error.details.get("paths")
    label = f"{status}, {error.code}" if error.code else str(status)
    return RequestRejected(
        f"The API rejected the request ({label}): {error.message[:2000]}{_advice(status, error)}",
        status,
        error_code=error.code,
        api_message=error.message,
        paths=tuple(map(str, paths)) if isinstance(paths, list) else (),
        request_id=request_id,
    )


def _is_overflow(status: int, error: _ApiError) -> bool:
    """Whether a shorter history would be accepted."""
    if status == 413 or error.code in _OVERFLOW_CODES:
        return True
    if error.code == "image_dimensions_too_large":
        # The limit is lower than usual only because the request holds many images.
        limit = error.details.get("max_side_length_pixels")
        return isinstance(limit, int) and limit < _LARGEST_IMAGE_SIDE
    if error.code is not None:
        return False
    return status in (400, 422) and bool(_OVERFLOW_WORDING.search(error.message))


def _advice(status: int, error: _ApiError) -> str:
    if error.code is not None:
        return ""
    if 300 <= status < 400:
        return " Only a 307 or 308 is followed, and never from https to http. Check the base URL."
    if status == 401:
        return " Check the API key."
    # A page that is not the API's may well speak of a URL or a file, and mean the base URL.
    is_about_attachment = error.type and _ATTACHMENT_WORDING.search(error.message)
    if status == 404 and not is_about_attachment:
        return " Check the model's name and the base URL."
    return ""


def _retry_after(headers: Mapping[str, str]) -> float:
    seconds = 0.0
    with suppress(KeyError, ValueError, OverflowError):
        seconds = email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp()
        seconds -= time.time()
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000  # the most exact form wins
    return seconds if seconds > 0 else 0  # which also disposes of NaN


def _causes(error: BaseException) -> Iterator[BaseException]:
    """An exception, and then what led to it."""
    cause: BaseException | None = error
    for _ in range(16):  # a chain can loop
        if cause is None:
            return
        yield cause
        cause = cause.__cause__ or cause.__context__
