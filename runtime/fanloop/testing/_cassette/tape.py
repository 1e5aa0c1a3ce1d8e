"""What a cassette's file holds, and the form in which requests are stored and compared."""

import hashlib
import os
import secrets
from pathlib import Path
from typing import Literal

import msgspec

from ..._calls.execution import current_execution
from ..._request.request import Request
from .._rules.request import unmarked
from .._script import Json

VERSION = 1


class HttpError(msgspec.Struct, omit_defaults=True, kw_only=True):
    """An error in place of a reply. `is_transient` says that the runtime may try again."""

    status: int
    message: str
    error_code: str | None = None
    paths: tuple[str, ...] = ()
    is_transient: bool = False
    retry_after: float = 0


class Exchange(msgspec.Struct, omit_defaults=True, kw_only=True):
    """One request and its response.

    Attributes:
        call_id: The call inside which a sub-agent sent the request, if one did.
        extends: In a file, the index of an earlier exchange whose request this one begins with.
            `request` then holds only the further messages.
        chunks: The response's body as it arrived, each piece with its seconds from the request.
        stalls: The run gave the response up, so there is no end to replay.
    """

    call_id: str | None = None
    extends: int | None = None
    request: Json
    request_id: str | None = None
    error: HttpError | None = None
    chunks: list[tuple[float, str]] = []
    stalls: bool = False

    @property
    def is_rate_limited(self) -> bool:
        return self.error is not None and self.error.is_transient and self.error.status == 429


class CallRecord(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A call's running time, and its result as the model got it."""

    name: str
    seconds: float
    content: str | list[Json]
    is_error: bool = False


class _Header(msgspec.Struct):
    format: Literal["fanloop.cassette"]
    version: int


class _File(_Header):
    exchanges: list[Exchange]
    calls: dict[str, CallRecord]


class Tape:
    """A whole recording. It never changes, so any number of players can share it.

    Attributes:
        exchanges: In the order of their requests, each with all of its request.
        calls: By the call's id.
        keys: The `key_of` each exchange's request.
    """

    def __init__(self, exchanges: list[Exchange], calls: dict[str, CallRecord]) -> None:
        self.exchanges = exchanges
        self.calls = calls
        self.keys = [key_of(exchange.request) for exchange in exchanges]

    @classmethod
    def load(cls, path: Path) -> "Tape":
        """This blocks. Raises `ValueError` if the file is no cassette, or is damaged."""
        data = path.read_bytes()
        try:
            text = data.decode("utf-8-sig")
            version = msgspec.json.decode(text, type=_Header).version
            if version != VERSION:
                raise ValueError(f"it has version {version}, and this fanloop reads {VERSION}")
            file = msgspec.json.decode(text, type=_File)
            whole: list[Exchange] = []
            for exchange in file.exchanges:
                whole.append(_extended(exchange, whole))
            return cls(whole, file.calls)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} cannot be read as a cassette: {error}") from None

    def save(self, path: Path) -> None:
        """This blocks. The file is replaced whole or not at all."""
        file = _File("fanloop.cassette", VERSION, _abridged(self.exchanges), self.calls)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(file), indent=1) + b"\n")
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def comparable(request: Request) -> Json:
    """A request without credentials, and without cache markers, which change no reply."""
    body: Json = msgspec.json.decode(b"".join(request.body()))
    holders = [(body, "system"), (body, "tools")]
    holders += [(message, "content") for message in body["messages"]]
    for holder, field in holders:
        if isinstance(holder.get(field), list):
            holder[field] = [unmarked(block) for block in holder[field]]
    for server in body.get("mcp_servers") or ():
        server.pop("authorization_token", None)
    # A system prompt becomes a block when it gets a marker.
    if isinstance(body.get("system"), str):
        body["system"] = [{"type": "text", "text": body["system"]}]
    if request.settings.betas:
        body["betas"] = sorted(request.settings.betas)
    body["messages"] = body.pop("messages")  # last, for whoever reads the file
    return body


def enclosing_call_id() -> str | None:
    """The call that the current run works for, if it is a sub-agent."""
    execution = current_execution.get()
    return execution.call.id if execution else None


def key_of(request: Json) -> bytes:
    """Equal for requests that are equal."""
    return _prefix_keys(request)[-1]


def _prefix_keys(request: Json) -> list[bytes]:
    """The key of the request with none of its messages, with the first, and so on."""
    digest = hashlib.sha256(msgspec.json.encode(request | {"messages": None}, order="sorted"))
    keys = [digest.digest()]
    for message in request["messages"]:
        digest.update(msgspec.json.encode(message, order="sorted"))
        keys.append(digest.digest())
    return keys


def _abridged(exchanges: list[Exchange]) -> list[Exchange]:
    """Each request repeats the last, so stored whole they would grow with the square of a run."""
    index_by_key: dict[bytes, int] = {}
    abridged = list(exchanges)
    for index, exchange in enumerate(exchanges):
        keys = _prefix_keys(exchange.request)
        shared = [count for count, key in enumerate(keys) if key in index_by_key]
        if shared:
            abridged[index] = msgspec.structs.replace(
                exchange,
                extends=index_by_key[keys[shared[-1]]],
                request={"messages": exchange.request["messages"][shared[-1] :]},
            )
        index_by_key[keys[-1]] = index
    return abridged


def _extended(exchange: Exchange, earlier: list[Exchange]) -> Exchange:
    if exchange.extends is None:
        return exchange
    start = earlier[exchange.extends].request
    request = start | {"messages": start["messages"] + exchange.request["messages"]}
    return msgspec.structs.replace(exchange, extends=None, request=request)
