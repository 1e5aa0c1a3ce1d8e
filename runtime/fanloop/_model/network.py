"""What the requests of one event loop share: connections, and what they know of servers."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import anyio

from .._errors import RequestRejected
from .._event_loop import THREADS, EventLoop, Resource
from .client import VARIABLES, Client, ClientSettings
from .failures import NO_KEY, sdk_failure
from .retry_queue import RetryQueue
from .transports.protocol import Transport
from .transports.sdk import SdkTransport, is_tracing

if TYPE_CHECKING:
    from .transports.curl import Connections

_DEFAULT_CLIENT = Client()
_MOST_SDK_CLIENTS = 64


class _Choice(NamedTuple):
    """All that an SDK client of ours is made from."""

    settings: ClientSettings
    environment: tuple[str | None, ...]


class Network:
    """Chooses each request's transport. Owns the connections of `Client`s, and the retry queues.

    Both belong to an event loop, so there is one of these for each, closed with the loop.

    Attributes:
        answering: The addresses from which some response has come, if only an error.
    """

    def __init__(self, loop: EventLoop) -> None:
        loop.at_shutdown(self.close)
        self.answering: set[str] = set()
        self._loop = loop.without_context()
        self._threads = loop.get(THREADS)
        self._making = anyio.Lock()
        self._connections: Connections | None = None
        self._own_sdk: dict[_Choice, SdkTransport] = {}
        self._borrowers: Counter[Transport] = Counter()
        self._queues: WeakKeyDictionary[object, dict[str, RetryQueue]] = WeakKeyDictionary()

    def retry_queue(self, transport: Transport, model: str) -> RetryQueue:
        """The queue for one model and one account, as rate limits are."""
        queues = self._queues.setdefault(transport.account, {})
        if model not in queues:
            queues[model] = RetryQueue(self._loop.now)
        return queues[model]

    async def borrow(self, client: Any, *, traced: bool) -> Transport:
        """The transport for an agent's `client`, in the environment as it is now.

        It stays open until `give_back`. Cancellation waits for what is being made, and borrows
        nothing.
        """
        client = client or _DEFAULT_CLIENT
        if not isinstance(client, Client):
            # A cassette brings a transport of its own.
            return client if isinstance(client, Transport) else SdkTransport(client)
        settings = client.settings
        # libcurl makes no span, so it does not take the place of an SDK client that would.
        needs_span = not (traced or settings.has_credentials) and is_tracing()
        if not needs_span and (endpoint := settings.endpoint()):
            connections = self._connections or await self._open_connections()
            return connections.transport(endpoint)
        transport = await self._sdk_transport(settings)
        self._borrowers[transport] += 1
        return transport

    def give_back(self, transport: Transport) -> None:
        """End one `borrow`."""
        if transport in self._borrowers:
            self._borrowers[transport] -= 1

    async def close(self) -> None:
        """Close all connections but those of users' SDK clients. The caller shields this."""
        if self._connections:
            self._connections.close()
        while self._own_sdk:
            _, transport = self._own_sdk.popitem()
            await transport.close()

    async def _open_connections(self) -> "Connections":
        def load() -> "Connections":
            from .transports.curl import Connections

            return Connections(self._loop)

        async with self._making:
            if self._connections is None:
                self._connections = await anyio.to_thread.run_sync(load, limiter=self._threads)
            return self._connections

    async def _sdk_transport(self, settings: ClientSettings) -> SdkTransport:
        choice = _Choice(settings, tuple(map(os.environ.get, VARIABLES)))
        if choice not in self._own_sdk:
            async with self._making:
                if choice not in self._own_sdk:
                    await self._close_outdated(choice)
                    self._own_sdk[choice] = await anyio.to_thread.run_sync(
                        _make_sdk_transport, settings, limiter=self._threads
                    )
        return self._own_sdk[choice]

    async def _close_outdated(self, current: _Choice) -> None:
        """A service that rotates its token, or varies its headers, must not gather pools."""
        for choice, transport in list(self._own_sdk.items()):
            is_outdated = choice.environment != current.environment
            is_surplus = len(self._own_sdk) >= _MOST_SDK_CLIENTS
            if (is_outdated or is_surplus) and not self._borrowers[transport]:
                del self._own_sdk[choice]
                del self._borrowers[transport]
                with anyio.CancelScope(shield=True):
                    await transport.close()


def _make_sdk_transport(settings: ClientSettings) -> SdkTransport:
    """This blocks: it imports the SDK, and reads certificates and profiles."""
    import anthropic
    import httpx2

    # The SDK's five seconds of keep-alive would cost a TLS handshake after every slow tool.
    limits = httpx2.Limits(
        max_connections=10_000, max_keepalive_connections=1000, keepalive_expiry=30
    )
    try:
        client = anthropic.AsyncAnthropic(
            base_url=settings.base_url,
            default_headers=dict(settings.headers),
            http_client=anthropic.DefaultAsyncHttpxClient(limits=limits),
        )
    except anthropic.AnthropicError as error:
        raise sdk_failure(error, "the API") or error from error
    headers = {name.lower() for name in client.default_headers}
    if not (client.credentials or headers & {"authorization", "x-api-key"}):
        raise RequestRejected(NO_KEY)
    return SdkTransport(client)


NETWORK = Resource(Network)
