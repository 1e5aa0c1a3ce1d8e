"""The transport that sends through an SDK client, exactly as that client is configured.

`anthropic` takes over a second to import, so this module imports it only inside functions. Whoever
has a client has paid for the import already.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from opentelemetry import trace

from ..._errors import RequestRejected
from ..connection_limit import ConnectionLimit
from ..encode import in_wire_order
from ..failures import FailureKind, Transient, sdk_failure
from ..request import Request
from .protocol import STALE_WITHIN, Receiver, trace_headers
from .resumption import Parts, count_parts, current_parts

if TYPE_CHECKING:
    import httpx2


@dataclass(slots=True)
class SdkClientState:
    """What is known of one SDK client from request to request. It does not refer to the client.

    Attributes:
        idle_connections: An estimate from above: each response leaves one, and each request takes
            one. The SDK's HTTP libraries neither retry a stale connection, nor say whether a
            request took a pooled one.
        copy: The client without retries, made when its settings were `copied_settings`.
        borrowers: How many requests are using the client.
    """

    idle_connections: int = 0
    copy: Any = None
    copied_settings: object = None
    borrowers: int = 0


class SdkTransport:
    """A `Transport` on any async client of the SDK."""

    def __init__(
        self, client: Any, state: SdkClientState, connection_limit: ConnectionLimit | None = None
    ) -> None:
        self.client = client
        self.state = state
        self.connection_limit = connection_limit

    @property
    def account(self) -> object:
        return self.client

    @property
    def address(self) -> str:
        return str(self.client.base_url.netloc.decode())

    async def send(self, request: Request, receiver: Receiver) -> None:
        token = current_parts.set(Parts(receiver))
        try:
            await self._send(request, receiver)
        finally:
            current_parts.reset(token)

    async def _send(self, request: Request, receiver: Receiver) -> None:
        response = await self._open(request, receiver)
        chunks = response.aiter_bytes()
        try:
            receiver.begin(response.status_code, response.headers)
            while chunk := await anext(chunks, b""):
                if receiver.feed(chunk):
                    await receiver.room()
            receiver.feed(b"", is_last=True)
            self._count_idle(+1)
        finally:
            await _close(response, chunks)

    async def close(self) -> None:
        """Close the client. Only whoever made it may call this."""
        await self.client.close()

    async def _open(self, request: Request, receiver: Receiver) -> "httpx2.Response":
        import anthropic

        was_pooled = self.state.idle_connections > 0
        self._count_idle(-1)
        began = monotonic()
        try:
            response: httpx2.Response = await self._post(request)
        except Exception as error:
            if isinstance(error, anthropic.APIStatusError):
                receiver.begin(error.status_code, error.response.headers)
            # After a 401 the SDK drops a cached token, so one more attempt sends a new one.
            has_token = getattr(self.client, "credentials", None) is not None
            may_refresh_token = has_token and request.attempt == 1
            failure = sdk_failure(error, self.address, may_refresh_token=may_refresh_token)
            if failure is None:
                raise
            may_be_stale = was_pooled and monotonic() - began < STALE_WITHIN
            match failure:
                case Transient(kind=FailureKind.DROPPED) if may_be_stale:
                    failure.kind = FailureKind.STALE
                case Transient(status=int()) | RequestRejected(status=int()):
                    self._count_idle(+1)
            raise failure from error
        return response

    def _count_idle(self, change: int) -> None:
        self.state.idle_connections = max(self.state.idle_connections + change, 0)

    def _beta_header(self, betas: Sequence[str]) -> dict[str, str]:
        """A request's header replaces the client's, so it has to repeat the client's betas."""
        if not betas:
            return {}
        configured = [
            value
            for name, value in self.client.default_headers.items()
            if name.lower() == "anthropic-beta" and value
        ]
        return {"anthropic-beta": ",".join([*configured, *betas])}

    async def _post(self, request: Request) -> Any:
        import httpx2

        body = b"".join(request.body())
        headers = self._beta_header(request.settings.betas)
        if not self._needs_fields(is_traced=request.is_traced):
            if request.is_traced and self.client.open_telemetry["propagation"]:
                headers |= trace_headers()
            return await self.client.post(
                "/v1/messages",
                content=body,
                cast_to=httpx2.Response,
                stream=True,
                options={"max_retries": 0, "headers": headers},
            )
        fields = msgspec.json.decode(body)
        required = {key: fields.pop(key) for key in ("model", "max_tokens", "messages", "stream")}
        messages = _without_retries(
            self.client, self.state, is_traced=request.is_traced
        ).beta.messages
        raw = await messages.with_raw_response.create(
            **required, extra_body=fields, extra_headers=headers
        )
        return raw.http_response

    def _needs_fields(self, *, is_traced: bool) -> bool:
        """Whether ready bytes would skip something: middleware, a cloud's rewriting, or a span."""
        import anthropic

        if self.client.middleware:
            return True
        if isinstance(
            self.client, anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex
        ):
            return True
        if is_traced and hasattr(self.client, "aws_region"):
            return True  # the SDK keeps trace headers, which others may replace, out of a signature
        tracing = self.client.open_telemetry
        if is_traced or not tracing["traces"]["enabled"]:
            return False
        return is_tracing(tracing.get("tracer_provider"))


async def _close(response: "httpx2.Response", chunks: AsyncIterator[bytes]) -> None:
    """Free the connection, even when the task is cancelled."""
    with anyio.CancelScope(shield=True):
        # The SDK stacks async generators that do not close each other. A cancellation unwinds
        # them all from the inside, once the chunks that they have buffered are used up.
        with anyio.CancelScope() as unwinding, suppress(Exception):
            unwinding.cancel()
            for _ in range(1000):
                await anext(chunks)
        with suppress(Exception):
            await response.aclose()


def is_tracing(provider: object = None) -> bool:
    """Whether the SDK would record or propagate a span, with `provider` or else the global one."""
    is_idle = isinstance(
        provider or trace.get_tracer_provider(),
        trace.ProxyTracerProvider | trace.NoOpTracerProvider,
    )
    return not is_idle or trace.get_current_span().get_span_context().is_valid


def _without_retries(client: Any, state: SdkClientState, *, is_traced: bool) -> Any:
    """A copy that shares the client's connections.

    It caches a cloud's tokens, so it is kept until a string on the client, such as a key, changes.
    """
    settings = (is_traced, [value for value in vars(client).values() if isinstance(value, str)])
    if state.copied_settings == settings:
        return state.copy
    # With any middleware, the SDK also turns the binary frames of Bedrock into server-sent events.
    middleware = [*client.middleware, _keep_order, count_parts]
    options: dict[str, Any] = {"max_retries": 0, "middleware": middleware}
    if is_traced:
        # With this provider the SDK makes no span, and sends the context of the current one.
        options["open_telemetry"] = {
            "tracer_provider": trace.NoOpTracerProvider(),
            "propagation": client.open_telemetry["propagation"],
        }
    state.copy = client.with_options(**options)
    state.copied_settings = settings
    return state.copy


async def _keep_order(request: Any, call_next: Any) -> Any:
    """The SDK puts the messages first, so that its bodies have no prefix in common with ours."""
    fields = request.json
    if isinstance(fields, dict):
        for name in in_wire_order(fields):  # in place, as `request.copy` copies the whole history
            fields[name] = fields.pop(name)
    return await call_next(request)
