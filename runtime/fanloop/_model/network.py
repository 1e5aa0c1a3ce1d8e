"""What the requests of one event loop share: the default client, and what they know of servers."""

import os
from collections import Counter
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import anyio

from .._errors import RequestRejected
from .._event_loop import THREADS, EventLoop, Resource
from .client import SdkTransport, is_tracing
from .failures import NO_KEY, sdk_failure
from .retry_queue import RetryQueue
from .transport import Server, Transport

# The variables that say where the default client sends, and as whom.
_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_PROFILE",
)


class _OwnTransport(Transport, Protocol):
    """A transport whose connections are ours to close."""

    async def close(self) -> None: ...


class _Choice(NamedTuple):
    """All that decides which default transport a request takes."""

    environment: tuple[str | None, ...]
    may_be_direct: bool


class Network:
    """Owns the default transports, a `Server` for each address, and the retry queues.

    Connections and queues belong to an event loop, so there is one for each, closed with the loop.
    """

    def __init__(self, loop: EventLoop) -> None:
        loop.at_shutdown(self.close)
        self._now = loop.now
        self._is_asyncio = loop.is_asyncio
        self._threads = loop.get(THREADS)
        self._defaults: dict[_Choice, _OwnTransport] = {}
        self._borrowers: Counter[Transport] = Counter()
        self._making_default = anyio.Lock()
        self._servers: dict[str, Server] = {}
        self._queues: WeakKeyDictionary[object, dict[str, RetryQueue]] = WeakKeyDictionary()

    def server(self, transport: Transport) -> Server:
        """What is known of the server that `transport` sends to."""
        address = transport.address
        if address not in self._servers:
            self._servers[address] = Server(self._now)
        return self._servers[address]

    def retry_queue(self, transport: Transport, model: str) -> RetryQueue:
        """The queue for one model and one client, as rate limits are per model and per account."""
        queues = self._queues.setdefault(transport.client, {})
        if model not in queues:
            queues[model] = RetryQueue(self._now)
        return queues[model]

    async def borrow_default(self, *, traced: bool) -> Transport:
        """The transport for the environment as it is now. It stays open until `give_back`.

        Cancellation waits for a transport that is being made, and borrows nothing.
        """
        choice = _Choice(
            environment=tuple(map(os.environ.get, _VARIABLES)),
            # The direct transport makes no span, so it must not take the place of the SDK's.
            may_be_direct=self._is_asyncio and (traced or not is_tracing()),
        )
        if choice not in self._defaults:
            async with self._making_default:
                if choice not in self._defaults:
                    await self._close_outdated(choice)
                    self._defaults[choice] = await anyio.to_thread.run_sync(
                        self._make_default, choice, limiter=self._threads
                    )
        transport = self._defaults[choice]
        self._borrowers[transport] += 1
        return transport

    def give_back(self, transport: Transport) -> None:
        """End one `borrow_default`."""
        self._borrowers[transport] -= 1

    async def close(self) -> None:
        """Close the default transports. The caller shields this from cancellation."""
        while self._defaults:
            _, transport = self._defaults.popitem()
            await transport.close()

    async def _close_outdated(self, current: _Choice) -> None:
        """A service that rotates its key must not gather a connection pool for each."""
        for choice, transport in list(self._defaults.items()):
            if choice.environment != current.environment and not self._borrowers[transport]:
                del self._defaults[choice]
                del self._borrowers[transport]
                with anyio.CancelScope(shield=True):
                    await transport.close()

    def _make_default(self, choice: _Choice) -> _OwnTransport:
        """This blocks: it imports libraries, and reads certificates and profiles."""
        if choice.may_be_direct:
            from .direct import DirectTransport

            if transport := DirectTransport.from_environment():
                return transport
        return self._make_sdk_transport()

    def _make_sdk_transport(self) -> SdkTransport:
        import anthropic
        import httpx2

        # The SDK's five seconds of keep-alive would cost a TLS handshake after every slow tool.
        limits = httpx2.Limits(
            max_connections=10_000, max_keepalive_connections=1000, keepalive_expiry=30
        )
        make_http_client = (
            anthropic.DefaultAioHttpClient
            if self._is_asyncio
            else anthropic.DefaultAsyncHttpxClient
        )
        try:
            client = anthropic.AsyncAnthropic(http_client=make_http_client(limits=limits))
        except anthropic.AnthropicError as error:
            raise sdk_failure(error, "the API") or error from error
        headers = {name.lower() for name in client.default_headers}
        if not (client.credentials or headers & {"authorization", "x-api-key"}):
            raise RequestRejected(NO_KEY)
        return SdkTransport(client)


NETWORK = Resource(Network)
