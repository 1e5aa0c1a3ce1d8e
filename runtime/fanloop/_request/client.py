"""`fanloop.Client`, and how its settings and the environment decide where a request goes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from urllib.parse import SplitResult, urlsplit

from .._errors import RequestRejected

_DEFAULT_URL = "https://api.anthropic.com"
_COMMON_HEADERS = {
    "anthropic-version": "2026-10-21",  # a test holds this, and the form of the key, to the SDK's
    "content-type": "application/json",
    "user-agent": "fanloop",
}
_CREDENTIAL_HEADERS = {"authorization", "x-api-key"}
_FRAMING_HEADERS = {"connection", "content-length", "expect", "transfer-encoding", "upgrade"}
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")

# With any of these, the SDK has more to do than to send a key.
_SDK_VARIABLES = (
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_LOG",
    "ANTHROPIC_PROFILE",
)
VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", *_SDK_VARIABLES)

Headers = tuple[tuple[str, str], ...]


class Client:
    """Where an agent sends its requests, and as whom: `Agent(client=Client(api_key=...))`.

    It holds only settings, so it is cheap to make one for each tenant or request. It needs no
    closing, and works on any event loop. All clients on a loop share their connections.

    It asks for no compression, which costs CPU and memory for each stream, but still decodes a
    gzipped one. It stops reading while a run's consumer is behind, unless other requests wait for
    a connection. Then it reads the reply to its end, and the events are buffered.

    Clients with equal settings share one queue for their retries. A wait for a connection uses up
    no attempt. A request that finds no free file descriptor is retried.

    A gateway's token count that is no number is left out of the usage. A piece that comes after its
    block's stop is still used, so a `read_only` call that has started without it runs again.

    Args:
        api_key: With a key, or with an `authorization` or `x-api-key` header, no credential or
            header is taken from the environment. With neither, they are, as the SDK takes them.
            The key is sent as `authorization: Bearer`.
        base_url: By default `ANTHROPIC_BASE_URL`, or else the Claude API. It may have a path, but
            no user, password or query.
        headers: Sent with each request, and never to another host that a redirect names. Values
            are printable ASCII on one line. `anthropic-beta` joins the agent's `betas`.

    Raises:
        TypeError: A setting has the wrong type.
        ValueError: The key is empty, or a setting could not be sent as it is.
    """

    __slots__ = ("settings",)

    def __init__(
        self,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(headers, Mapping | None):
            raise TypeError(f"headers takes a mapping, not {type(headers).__name__}.")
        fields = {} if api_key is None else {"authorization": _bearer(api_key)}
        fields.update(_checked_header(name, value) for name, value in (headers or {}).items())
        self.settings = ClientSettings(
            base_url=None if base_url is None else _checked_url(base_url),
            headers=tuple(fields.items()),
        )

    def __repr__(self) -> str:
        return f"Client(base_url={self.settings.base_url!r})"


@dataclass(frozen=True, kw_only=True, repr=False)
class ClientSettings:
    """What a `Client` was given, once checked. Its key is among the headers."""

    base_url: str | None
    headers: Headers

    @cached_property
    def has_credentials(self) -> bool:
        return any(name in _CREDENTIAL_HEADERS for name, _ in self.headers)

    def endpoint(self) -> "Endpoint | None":
        """With the environment as it is now. `None` where that asks for what only the SDK does."""
        base_url = self.base_url or os.environ.get("ANTHROPIC_BASE_URL") or _DEFAULT_URL
        if self.has_credentials:
            try:
                return _endpoint(base_url, self.headers, None)
            except ValueError as error:
                raise RequestRejected(f"ANTHROPIC_BASE_URL cannot be used: {error}") from None
        if any(map(os.environ.get, _SDK_VARIABLES)):
            return None
        try:
            return _endpoint(base_url, self.headers, os.environ.get("ANTHROPIC_API_KEY", ""))
        except ValueError:
            return None


@dataclass(frozen=True, eq=False, repr=False)
class Endpoint:
    """The URL of the Messages API, and the headers for it. Equal settings share one of these."""

    url: str
    address: str
    headers: Headers

    def headers_for(
        self, url: str, betas: Sequence[str], trace: Mapping[str, str]
    ) -> dict[str, str]:
        """A client's headers and a trace's baggage may be secret, so no other origin gets them."""
        headers = dict(_COMMON_HEADERS)
        if url == self.url or _origin(urlsplit(url)) == _origin(urlsplit(self.url)):
            headers.update(self.headers)
            headers.update(_checked_header(name, value) for name, value in trace.items())
        if betas:
            if not _HEADER_VALUE.fullmatch("".join(betas)):
                raise ValueError(f"betas can hold only printable ASCII, not {betas!r}.")
            names = [headers.get("anthropic-beta"), *betas]
            headers["anthropic-beta"] = ",".join(filter(None, names))
        return headers


@lru_cache(maxsize=1024)
def _endpoint(base_url: str, headers: Headers, api_key: str | None) -> Endpoint:
    if api_key is not None:
        headers = (("authorization", _bearer(api_key)), *headers)
    parts = urlsplit(_checked_url(base_url))
    url = parts._replace(path=parts.path.rstrip("/") + "/v1/messages").geturl()
    return Endpoint(url=url, address=parts.netloc, headers=headers)


def _origin(url: SplitResult) -> tuple[str, str]:
    default_port = ":443" if url.scheme == "https" else ":80"
    return url.scheme, url.netloc.lower().removesuffix(default_port)


# No message below quotes a value, since any may be a secret.


def _bearer(api_key: object) -> str:
    if not isinstance(api_key, str):
        raise TypeError(f"api_key takes a string, not {type(api_key).__name__}.")
    key = api_key.strip()  # one that is read from a file often ends with a newline
    if not key:
        raise ValueError("api_key is empty.")
    if not _HEADER_VALUE.fullmatch(key):
        raise ValueError("api_key can hold only printable ASCII, on one line.")
    return f"Bearer {key}"


def _checked_header(name: object, value: object) -> tuple[str, str]:
    if not (isinstance(name, str) and isinstance(value, str)):
        raise TypeError("headers takes strings as its names and values.")
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError("A header's name can hold only letters, digits and signs such as '-'.")
    if name.lower() in _FRAMING_HEADERS:
        raise ValueError(f"The header {name!r} is the HTTP library's to set.")
    if not _HEADER_VALUE.fullmatch(value):
        raise ValueError(f"The header {name!r} can hold only printable ASCII, on one line.")
    return name.lower(), value.strip()


def _checked_url(base_url: object) -> str:
    if not isinstance(base_url, str):
        raise TypeError(f"base_url takes a string, not {type(base_url).__name__}.")
    try:
        parts = urlsplit(base_url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    if not (has_host and parts.scheme in ("http", "https")):
        raise ValueError("base_url must begin with http:// or https:// and a host.")
    if not base_url.isprintable() or " " in base_url:
        raise ValueError("base_url cannot hold spaces or control characters.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(
            "base_url cannot hold a user, a password, a query or a fragment. "
            "Put credentials in api_key or headers."
        )
    return base_url
