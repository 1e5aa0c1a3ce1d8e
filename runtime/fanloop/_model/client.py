"""Sends a request through an SDK client, as that client is configured, and returns the raw response.

`anthropic` takes over a second to import, so it is imported only when needed, and never on the event loop: whoever
passes a client has it already.
"""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import anyio
import msgspec

from .._backend import Shared

if TYPE_CHECKING:
    import httpx2

_PIECE = 2**20
_copies: WeakKeyDictionary[Any, tuple[object, Any]] = WeakKeyDictionary()


async def default_client(shared: Shared, is_asyncio: bool) -> Any:
    """One client per event loop, as its connections belong to that loop."""
    values = shared.values
    if "client" not in values:
        async with values.setdefault("client lock", anyio.Lock()):
            if "client" not in values:
                values["client"] = await anyio.to_thread.run_sync(_new_client, is_asyncio, limiter=shared.threads)
                shared.closing.push_async_callback(values["client"].close)
    return values["client"]


def _new_client(is_asyncio: bool) -> Any:
    import anthropic
    import httpx2

    # The SDK's five seconds of keep-alive would cost a new TLS handshake after every slow tool.
    limits = httpx2.Limits(max_connections=10_000, max_keepalive_connections=1000, keepalive_expiry=30)
    transport = anthropic.DefaultAioHttpClient if is_asyncio else anthropic.DefaultAsyncHttpxClient
    return anthropic.AsyncAnthropic(http_client=transport(limits=limits))


async def send(client: Any, body: bytes, betas: Sequence[str], *, ours: bool, traced: bool) -> "httpx2.Response":
    """`traced` says that the request already has a span, so that the SDK's would be a duplicate."""
    import anthropic
    import httpx2

    headers = {}
    if betas:
        theirs = [value for name, value in client.default_headers.items() if name.lower() == "anthropic-beta"]
        headers["anthropic-beta"] = ",".join([*filter(None, theirs), *betas])
    rewrites = isinstance(client, anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex)
    # Ready bytes skip the SDK's rewriting for these clouds, its span, and what middleware reads of the body.
    if rewrites or client.middleware or (not traced and _makes_spans(client)):
        fields = msgspec.json.decode(body)
        named = {name: fields.pop(name) for name in ("model", "max_tokens", "messages", "stream")}
        create = _without_retries(client, traced).beta.messages.with_raw_response.create
        return (await create(**named, extra_body=fields, extra_headers=headers)).http_response  # type: ignore[no-any-return]
    content: Any = body
    if ours and len(body) > _PIECE:  # aiohttp warns of a larger body in one piece
        content, headers["content-length"] = _Pieces(body), str(len(body))
    options = {"max_retries": 0, "headers": headers}
    return await client.post("/v1/messages", content=content, cast_to=httpx2.Response, stream=True, options=options)  # type: ignore[no-any-return]


class _Pieces:
    def __init__(self, body: bytes) -> None:
        self._body = memoryview(body)

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._body), _PIECE):
            yield self._body[start : start + _PIECE]


def _makes_spans(client: Any) -> bool:
    from opentelemetry import trace

    options = client.open_telemetry
    if not options["traces"]["enabled"]:
        return False
    provider = options.get("tracer_provider") or trace.get_tracer_provider()
    idle = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return not idle or trace.get_current_span().get_span_context().is_valid


def _without_retries(client: Any, traced: bool) -> Any:
    """A copy that shares the client's connections. It is kept, as it caches cloud tokens, until a key is changed."""
    import anthropic

    state = traced, [value for value in vars(client).values() if isinstance(value, str)]
    if client not in _copies or _copies[client][0] != state:
        options: dict[str, Any] = {"open_telemetry": False} if traced else {}
        if isinstance(client, anthropic.AsyncAnthropicBedrock) and not client.middleware:
            options["middleware"] = [_pass_through]  # with any middleware, the SDK turns AWS frames into SSE
        _copies[client] = state, client.with_options(max_retries=0, **options)
    return _copies[client][1]


async def _pass_through(request: Any, call_next: Any) -> Any:
    return await call_next(request)
