"""The connections that the requests of one event loop share."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import anyio

from .._async import spawn_detached
from .._errors import RequestRejected
from .._event_loop import THREADS, EventLoop, Resource
from .client import VARIABLES, Client, ClientSettings
from .connection_limit import IDLE_SECONDS, ConnectionLimit, affordable_connections
from .failures import NO_KEY, sdk_failure
from .transports.protocol import Transport
from .transports.sdk import SdkClientState, SdkTransport, is_tracing

if TYPE_CHECKING:
    from .transports.curl import Connections

_DEFAULT_CLIENT = Client()
_MOST_SDK_CLIENTS = 64
_FORKED_CLIENT = (
    "This SDK client was in use when this process was forked, so its connections are the parent's. "
    "Make the client after the fork, or use fanloop.Client, which is safe across a fork."
)

# The process in which each SDK client of a user has connections, on an event loop that still runs.
_processes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class _Choice(NamedTuple):
    """All that an SDK client of ours is made from."""

    settings: ClientSettings
    environment: tuple[str | None, ...]


class Network:
    """Chooses each request's transport, and owns the connections of `Client`s.

    Connections belong to an event loop, so there is one of these for each, closed with the loop.
    """

    def __init__(self, loop: EventLoop) -> None:
        loop.at_shutdown(self.close, self._abandon)
        self._loop = loop.without_context()
        self._threads = loop.get(THREADS)
        self._making = anyio.Lock()
        self._limit: ConnectionLimit | None = None
        self._connections: Connections | None = None
        self._own_sdk: dict[_Choice, SdkTransport] = {}
        # Users own these clients, so this table must not keep them alive.
        self._users_sdk: WeakKeyDictionary[Any, SdkClientState] = WeakKeyDictionary()

    async def borrow(self, client: Any, *, is_traced: bool) -> Transport:
        """The transport for an agent's `client`, in the environment as it is now.

        It stays open until `give_back`. Cancellation waits for what is being made, and borrows
        nothing.
        """
        client = client or _DEFAULT_CLIENT
        if isinstance(client, Client):
            settings = client.settings
            # libcurl makes no span, so it does not take the place of an SDK client that would.
            needs_span = not (is_traced or settings.has_credentials) and is_tracing()
            if not needs_span and (endpoint := settings.endpoint()):
                connections = self._connections or await self._open_connections()
                return connections.transport(endpoint)
            transport = await self._sdk_transport(settings)
        elif isinstance(client, Transport):
            return client  # a cassette's
        else:
            is_inherited = _processes.setdefault(client, os.getpid()) != os.getpid()
            # No connection leads to such a host, which is the scripted model's in process.
            if is_inherited and not client.base_url.host.endswith(".invalid"):
                raise RuntimeError(_FORKED_CLIENT)
            transport = SdkTransport(client, self._users_sdk.setdefault(client, SdkClientState()))
        transport.state.borrowers += 1
        return transport

    def give_back(self, transport: Transport) -> None:
        """End one `borrow`."""
        if isinstance(transport, SdkTransport):
            transport.state.borrowers -= 1

    async def close(self) -> None:
        """Close all connections but those of users' SDK clients. The caller shields this."""
        for client in self._users_sdk:
            _processes.pop(client, None)
        if self._limit:
            self._limit.close()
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

    def _grow_pool(self, size: int) -> None:
        if self._connections:
            self._connections.pool.set_limit(size)

    async def _connection_limit(self) -> ConnectionLimit:
        """The caller holds `_making`."""
        if self._limit is None:
            size = await anyio.to_thread.run_sync(affordable_connections, limiter=self._threads)
            self._limit = ConnectionLimit(
                self._loop, size, on_growth=self._grow_pool, on_quiet=self._close_idle
            )
        return self._limit

    async def _open_connections(self) -> "Connections":
        def load(limit: ConnectionLimit) -> "Connections":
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
        if transport and not transport.state.borrowers:
            del self._own_sdk[choice]
            with anyio.CancelScope(shield=True):
                await transport.close()


def _make_sdk_transport(settings: ClientSettings, limit: ConnectionLimit) -> SdkTransport:
    """This blocks: it imports the SDK, and reads certificates and profiles."""
    import anthropic
    import httpx2

    # `limit` bounds the connections, and may grow, which the pool's own bound could not.
    limits = httpx2.Limits(
        max_connections=None, max_keepalive_connections=1000, keepalive_expiry=IDLE_SECONDS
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
    return SdkTransport(client, SdkClientState(), limit)


NETWORK = Resource(Network)
