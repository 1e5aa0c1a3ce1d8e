"""What the requests of one event loop share: connections, and what they know of servers."""

import os
from collections import Counter
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import anyio

from .._async import spawn_detached
from .._errors import RequestRejected
from .._event_loop import THREADS, EventLoop, Resource
from .client import VARIABLES, Client, ClientSettings
from .failures import NO_KEY, sdk_failure
from .retry_queue import RetryQueue
from .transports.protocol import IDLE_SECONDS, Transport
from .transports.sdk import SdkTransport, is_tracing
from .turns import Turns, connection_limit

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
        loop.at_shutdown(self.close, self._abandon)
        self.answering: set[str] = set()
        self._loop = loop.without_context()
        self._threads = loop.get(THREADS)
        self._making = anyio.Lock()
        self._turns: Turns | None = None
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
            transport: Transport = connections.transport(endpoint)
        else:
            transport = await self._sdk_transport(settings)
        self._borrowers[transport] += 1
        return transport

    def give_back(self, transport: Transport) -> None:
        """End one `borrow`."""
        self._borrowers[transport] -= 1
        if self._borrowers[transport] <= 0:
            del self._borrowers[transport]

    def turn(self, transport: Transport) -> AbstractAsyncContextManager[None]:
        """Around an attempt: waits for a free connection. A user's SDK client has its own limit."""
        return self._turns if self._turns and transport in self._borrowers else nullcontext()

    async def close(self) -> None:
        """Close all connections but those of users' SDK clients. The caller shields this."""
        if self._turns:
            self._turns.close()
        if self._connections:
            self._connections.pool.close()
        while self._own_sdk:
            _, transport = self._own_sdk.popitem()
            await transport.close()

    def _abandon(self) -> None:
        """An SDK client needs its event loop to close, so the garbage collector gets those."""
        if self._connections:
            self._connections.pool.abandon()
        self._own_sdk.clear()

    def _close_idle(self) -> None:
        if self._connections:
            self._connections.pool.close_if_idle()
        for choice, transport in list(self._own_sdk.items()):
            # With `credentials`, a client holds a token that it may be unable to get again.
            if not transport.client.credentials:
                spawn_detached(partial(self._close_sdk, choice), name="fanloop idle connections")

    async def _connection_limit(self) -> int:
        """The caller holds `_making`."""
        if self._turns is None:
            limit = await anyio.to_thread.run_sync(connection_limit, limiter=self._threads)
            self._turns = Turns(self._loop, limit, self._close_idle)
        return self._turns.limit

    async def _open_connections(self) -> "Connections":
        def load(limit: int) -> "Connections":
            from .transports.curl import Connections

            return Connections(self._loop, limit)

        async with self._making:
            if self._connections is None:
                self._connections = await anyio.to_thread.run_sync(
                    load, await self._connection_limit(), limiter=self._threads
                )
            return self._connections

    async def _sdk_transport(self, settings: ClientSettings) -> SdkTransport:
        choice = _Choice(settings, tuple(map(os.environ.get, VARIABLES)))
        if choice not in self._own_sdk:
            async with self._making:
                if choice not in self._own_sdk:
                    await self._close_outdated(choice)
                    limit = await self._connection_limit()
                    self._own_sdk[choice] = await anyio.to_thread.run_sync(
                        _make_sdk_transport, settings, limit, limiter=self._threads
                    )
        return self._own_sdk[choice]

    async def _close_outdated(self, current: _Choice) -> None:
        """A service that rotates its token, or varies its headers, must not gather pools."""
        for choice in list(self._own_sdk):
            is_outdated = choice.environment != current.environment
            if is_outdated or len(self._own_sdk) >= _MOST_SDK_CLIENTS:
                await self._close_sdk(choice)

    async def _close_sdk(self, choice: _Choice) -> None:
        """Close one of our SDK clients, unless it is borrowed or gone."""
        transport = self._own_sdk.get(choice)
        if transport and not self._borrowers[transport]:
            del self._own_sdk[choice]
            with anyio.CancelScope(shield=True):
                await transport.close()


def _make_sdk_transport(settings: ClientSettings, limit: int) -> SdkTransport:
    """This blocks: it imports the SDK, and reads certificates and profiles."""
    import anthropic
    import httpx2

    limits = httpx2.Limits(
        max_connections=limit, max_keepalive_connections=1000, keepalive_expiry=IDLE_SECONDS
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
