"""Picks the line that a request takes, and sends through an SDK client as that client is configured.

`anthropic` takes over a second to import, so the default client imports it only when it must, and in a thread.
Whoever passes a client has it already.
"""

from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

import anyio
import msgspec
from opentelemetry import trace

from .._backend import Shared
from .._errors import RequestRejected
from .failures import NO_KEY, sdk_failure

if TYPE_CHECKING:
    import httpx2

_copies: WeakKeyDictionary[Any, tuple[object, Any]] = WeakKeyDictionary()


class Response(Protocol):
    def read(self) -> Awaitable[bytes]:
        """The next bytes of the body, or none at its end."""

    async def close(self) -> None: ...


class Line(Protocol):
    client: Any  # runs with the same one share their cool-down

    async def send(
        self, body: list[bytes], betas: Sequence[str], traced: bool, first: bool
    ) -> Response:
        """`traced`: the request has a span already, so the SDK's would be a duplicate. `first`: it is no retry."""


class SdkLine:
    def __init__(self, client: Any) -> None:
        self.client = client

    async def send(
        self, body: list[bytes], betas: Sequence[str], traced: bool, first: bool
    ) -> Response:
        client, headers = self.client, {}
        if betas:
            theirs = [
                value
                for name, value in client.default_headers.items()
                if name.lower() == "anthropic-beta"
            ]
            headers["anthropic-beta"] = ",".join([*filter(None, theirs), *betas])
        try:
            return _SdkResponse(await _post(client, b"".join(body), headers, traced))
        except Exception as error:
            # After a 401 the SDK drops a cached token, so one more attempt sends a new one.
            if failure := sdk_failure(
                error, first and getattr(client, "credentials", None) is not None
            ):
                raise failure from error
            raise


async def default_line(shared: Shared, is_asyncio: bool, traced: bool) -> Line:
    """Kept for each event loop, as its connections belong to that loop."""
    values, key = shared.values, ("line", is_asyncio and (traced or not _is_tracing(None)))
    if key not in values:
        async with values.setdefault("line lock", anyio.Lock()):
            if key not in values:
                values[key] = await anyio.to_thread.run_sync(
                    _new_line, is_asyncio, key[1], limiter=shared.threads
                )
                shared.closing.push_async_callback(values[key].client.close)
    return values[key]  # type: ignore[no-any-return]


def _new_line(is_asyncio: bool, may_be_direct: bool) -> Line:
    if may_be_direct:
        from .direct import DirectLine

        if line := DirectLine.from_environment():
            return line
    import anthropic
    import httpx2

    # The SDK's five seconds of keep-alive would cost a new TLS handshake after every slow tool.
    limits = httpx2.Limits(
        max_connections=10_000, max_keepalive_connections=1000, keepalive_expiry=30
    )
    transport = anthropic.DefaultAioHttpClient if is_asyncio else anthropic.DefaultAsyncHttpxClient
    try:
        client = anthropic.AsyncAnthropic(http_client=transport(limits=limits))
    except anthropic.AnthropicError as error:
        raise sdk_failure(error, False) or error from error
    if not (
        client.credentials
        or {"authorization", "x-api-key"} & set(map(str.lower, client.default_headers))
    ):
        raise RequestRejected(NO_KEY)  # before the client is kept, so that setting a key mends it
    return SdkLine(client)


async def _post(client: Any, body: bytes, headers: dict[str, str], traced: bool) -> Any:
    import anthropic
    import httpx2

    tracing = client.open_telemetry
    wants_span = (
        not traced and tracing["traces"]["enabled"] and _is_tracing(tracing.get("tracer_provider"))
    )
    # Ready bytes skip the SDK's span, what middleware reads of the body, and the rewriting for these two clouds.
    rewrites = isinstance(client, anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex)
    if wants_span or client.middleware or rewrites:
        fields = msgspec.json.decode(body)
        named = {name: fields.pop(name) for name in ("model", "max_tokens", "messages", "stream")}
        create = _without_retries(client, traced).beta.messages.with_raw_response.create
        return (await create(**named, extra_body=fields, extra_headers=headers)).http_response
    options = {"max_retries": 0, "headers": headers}
    return await client.post(
        "/v1/messages", content=body, cast_to=httpx2.Response, stream=True, options=options
    )


class _SdkResponse:
    def __init__(self, response: "httpx2.Response") -> None:
        self._response, self._chunks = response, response.aiter_bytes()

    def read(self) -> Awaitable[bytes]:
        return anext(self._chunks, b"")

    async def close(self) -> None:
        # The SDK stacks async generators that do not close each other. A cancellation unwinds all, from the inside.
        with anyio.CancelScope(shield=True):
            with anyio.CancelScope() as unwinding, suppress(Exception):
                unwinding.cancel()
                for _ in range(1000):
                    await anext(self._chunks)
            with suppress(Exception):
                await self._response.aclose()


def _is_tracing(provider: Any) -> bool:
    """Whether the SDK would record or propagate a span, with this tracer provider or else the global one."""
    idle = isinstance(
        provider or trace.get_tracer_provider(),
        trace.ProxyTracerProvider | trace.NoOpTracerProvider,
    )
    return not idle or trace.get_current_span().get_span_context().is_valid


def _without_retries(client: Any, traced: bool) -> Any:
    """A copy that shares the client's connections. It is kept, as it caches cloud tokens, until a key is changed."""
    import anthropic

    state = traced, [value for value in vars(client).values() if isinstance(value, str)]
    if client not in _copies or _copies[client][0] != state:
        options: dict[str, Any] = {"open_telemetry": False} if traced else {}
        if isinstance(client, anthropic.AsyncAnthropicBedrock) and not client.middleware:
            options["middleware"] = [
                _pass_through
            ]  # with any middleware, the SDK turns AWS frames into SSE
        _copies[client] = state, client.with_options(max_retries=0, **options)
    return _copies[client][1]


async def _pass_through(request: Any, call_next: Any) -> Any:
    return await call_next(request)
