"""Keeps credentials out of the report, even where a server quotes them in an error."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from fanloop import Client

_MASK = "***"
_PIECE = 8  # characters; a server may quote only the start or the end of a key
_VARIABLE = re.compile(r"(ANTHROPIC|AWS)_.*(KEY|TOKEN|SECRET).*")
_ATTRIBUTE = re.compile(r"key|token|secret")
_STANDARD_HEADER = re.compile(
    r"accept|content-type|user-agent|anthropic-(version|beta)|x-stainless-.*"
)
_URL = re.compile(r"(?P<scheme>https?://)([^/?#]*@)?(?P<host>[^/?#@]+)[^@]*")
# What a client makes for each request, such as a signature or a fresh token, can only be told by
# its shape or its label. So can a key that the server has hashed or encoded.
_OPAQUE = re.compile(r"(?=[\w+/=~%-]{0,200}\d)[\w+/=~%-]{24,}|[a-zA-Z]{32,}")
_LABELLED = re.compile(
    r"(?:\b(?:Bearer|Basic) +|(?:Signature|Credential)=|://(?=[^\s/]*@))([^\s@]+)"
)
_ABBREVIATED = re.compile(r"[\w-]+(?:\.{3}|\*{3,}|…)[\w-]+")
_HARMLESS = re.compile(r"req_\w+|[a-z]+(?:[-_](?:[a-z]+|\d{1,8}))+")  # as a beta's name is


class Secrets:
    """Owns the strings that the client or the environment may send as credentials."""

    def __init__(self, client: Any) -> None:
        given = [*_of_environment(), *_of_client(client)]
        bare = {re.sub(r"^(Bearer|Basic) ", "", each).strip() for each in given} - {""}
        self._values = bare | {quote(each, safe="") for each in bare}

    def hide(self, text: str) -> str:
        """`text` without the secrets, pieces of them, or anything else that looks like one."""
        hidden = [False] * len(text)
        for start, end in self._spans(text):
            hidden[start:end] = [True] * (end - start)
        marked = "".join("\0" if hides else char for char, hides in zip(text, hidden, strict=True))
        return re.sub("\0+", _MASK, marked)

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for value in self._values:
            if len(value) < _PIECE:  # only as a word, or a key of "x" would garble everything
                pattern = rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
                yield from (match.span() for match in re.finditer(pattern, text))
            for start in range(len(text) - _PIECE + 1):
                if text[start : start + _PIECE] in value:
                    yield start, start + _PIECE
        yield from (match.span(1) for match in _LABELLED.finditer(text))
        yield from (match.span() for match in _ABBREVIATED.finditer(text))
        for match in _OPAQUE.finditer(text):
            if not _HARMLESS.fullmatch(match[0]):
                yield match.span()


def address_of(client: Any) -> str:
    """The endpoint's scheme, host and port. The rest of its URL may be secret."""
    url = _base_url(client)
    if not url:
        return "the Claude API"
    parts = _URL.fullmatch(url)
    return f"{parts['scheme']}{parts['host']}" if parts else "your base URL"


def _base_url(client: Any) -> str:
    if isinstance(client, Client):
        return client.settings.base_url or os.getenv("ANTHROPIC_BASE_URL", "")
    return str(getattr(client, "base_url", ""))


def _of_environment() -> Iterator[str]:
    yield from (value for name, value in os.environ.items() if _VARIABLE.fullmatch(name))
    for line in os.getenv("ANTHROPIC_CUSTOM_HEADERS", "").splitlines():
        name, _, value = line.partition(":")
        if not _STANDARD_HEADER.fullmatch(name.strip().lower()):
            yield value.strip()


def _of_client(client: Any) -> Iterator[str]:
    yield from _of_url(_base_url(client))
    if isinstance(client, Client):
        headers = dict(client.settings.headers)
    else:
        headers = getattr(client, "default_headers", {})
        yield from map(str, getattr(client, "default_query", {}).values())
        for name, value in vars(client).items():
            if isinstance(value, str) and _ATTRIBUTE.search(name):
                yield value
    for name, value in headers.items():
        if isinstance(value, str) and not _STANDARD_HEADER.fullmatch(name.lower()):
            yield value


def _of_url(url: str) -> Iterator[str]:
    """Read by pattern, since a URL that cannot be parsed is the likeliest to be quoted."""
    if user := re.search(r"//(.*)@", url):
        yield from map(unquote, [*user[1].split(":", 1), *re.split(r"[:/?#@]", user[1])])
    location, _, query = url.partition("?")
    yield from (part for part in location.split("/")[3:] if len(re.findall(r"\d", part)) > 1)
    yield from (value or name for name, value in parse_qsl(query, keep_blank_values=True))
