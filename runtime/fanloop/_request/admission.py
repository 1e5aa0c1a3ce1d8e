"""The one place where a request waits before an attempt, and that hears how each attempt went.

A retry waits for its backoff, and then for its account's `RetryQueue`. Every attempt then waits for
a connection. None of this counts towards an attempt's timeouts.
"""

from collections.abc import Awaitable, Callable, Mapping
from weakref import WeakKeyDictionary

from .._event_loop import EventLoop, Resource
from .._settings import Retry
from .._usage import Usage
from .failures import Transient
from .request import Request
from .retry import Backoff
from .retry_queue import RetryQueue
from .transports.protocol import Transport


class Admission:
    """Owns what the requests of one event loop have learned of accounts and servers.

    Attributes:
        answering: The addresses from which some response has come, if only an error.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.answering: set[str] = set()
        self.now = loop.without_context().now
        # An account may be a user's SDK client, which this table must not keep alive.
        self._queues: WeakKeyDictionary[object, dict[str, RetryQueue]] = WeakKeyDictionary()

    def backoff(
        self, request: Request, transport: Transport, retry: Retry, *, has_fallback: bool
    ) -> Backoff:
        """The backoff for all of a request's attempts on its model."""
        return Backoff(retry, self._queue(request, transport).limiter, has_fallback=has_fallback)

    async def admit(
        self, request: Request, transport: Transport, backoff: Backoff
    ) -> "Permit | None":
        """Wait until an attempt may be sent. Gives `None` if the fallback should take over instead.

        Cancellation gives up the request's place. A permit must be ended.
        """
        queue = self._queue(request, transport)
        if backoff.failure:
            await queue.wait(backoff, backoff.failure)
            if backoff.exhausted:
                return None
        if transport.connection_limit:
            await transport.connection_limit.acquire()
        return Permit(self, transport, queue, backoff)

    def _queue(self, request: Request, transport: Transport) -> RetryQueue:
        """There is one for each account and model, as there is one rate limit."""
        queues = self._queues.get(transport.account)
        if queues is None:
            queues = self._queues[transport.account] = {}
        if request.model not in queues:
            queues[request.model] = RetryQueue(self.now)
        return queues[request.model]


class Permit:
    """Owns what one admitted attempt holds: a connection, and a place among those in flight."""

    def __init__(
        self, admission: Admission, transport: Transport, queue: RetryQueue, backoff: Backoff
    ) -> None:
        self._admission = admission
        self._transport = transport
        self._queue = queue
        self._backoff = backoff
        self._ticket = backoff.start(admission.now())

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """The response has begun, as a success or as a failure. This may run outside any task."""
        self._admission.answering.add(self._transport.address)

    async def pause(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Await `wait` in mid-response, but only while no other request needs the connection."""
        limit = self._transport.connection_limit
        await (limit.pause(wait) if limit else wait())

    def end(self, usage: Usage, error: BaseException | None) -> None:
        """The attempt is over. `usage` is what it was charged, and `error` why it has no reply."""
        if self._transport.connection_limit:
            self._transport.connection_limit.release()
        if error is None:
            self._queue.limiter.replied(self._ticket)
        elif isinstance(error, Transient):
            self._backoff.failed(self._ticket, error, self._admission.now())
        else:
            self._queue.limiter.abandoned(self._ticket)
        self._queue.advance()


ADMISSION = Resource(Admission)
