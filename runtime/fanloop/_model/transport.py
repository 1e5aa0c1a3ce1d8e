"""What a transport must do, and what is remembered of the servers that transports reach."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from .._errors import RequestRejected
from .failures import FailureKind, Transient

_STALE_WITHIN = 2  # seconds; a connection that took longer to drop may have been served


class Response(Protocol):
    """A response that began with 200, and whose body is still to be read."""

    request_id: str | None

    def read(self) -> Awaitable[bytes]:
        """The next bytes of the body, or none at its end."""

    async def close(self) -> None:
        """Free the connection. It does so even when the task is cancelled."""


class Transport(Protocol):
    """Sends a request once, with no retries of its own."""

    @property
    def client(self) -> object:
        """What holds the credentials. Requests with the same one share a retry limiter."""

    @property
    def address(self) -> str:
        """The server's host and port."""

    async def send(
        self, body: list[bytes], betas: Sequence[str], *, traced: bool, is_retry: bool
    ) -> Response:
        """Send a request whose body is in pieces. Cancellation drops the connection.

        `traced` says that the request has a span already, so that the SDK's would be a duplicate.

        Raises:
            Transient: Another attempt may succeed.
            RunError: None will.
        """


class Server:
    """What the requests of one event loop have learned about one address.

    Attributes:
        has_answered: Some response has come from it, if only an error.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.has_answered = False
        self._now = now
        # No HTTP library says whether a request took a pooled connection, so this is an estimate
        # from above: each reply leaves one, and each request takes one.
        self._idle_connections = 0

    async def reach(self, send: Callable[[], Awaitable[Response]]) -> Response:
        """Call `send` and learn from it. A dropped connection that was pooled becomes `STALE`.

        Cancellation passes through.
        """
        was_pooled = self._idle_connections > 0
        if was_pooled:
            self._idle_connections -= 1
        began = self._now()
        try:
            response = await send()
        except (Transient, RequestRejected) as failure:
            if failure.status is not None:
                self.has_answered = True
                self.release()
            elif isinstance(failure, Transient):
                may_be_stale = was_pooled and self._now() - began < _STALE_WITHIN
                if may_be_stale and failure.kind is FailureKind.DROPPED:
                    failure.kind = FailureKind.STALE
            raise
        self.has_answered = True
        return response

    def release(self) -> None:
        """Record that a response was read to its end, which returns its connection to the pool."""
        self._idle_connections += 1
