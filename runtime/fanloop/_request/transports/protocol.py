"""What passes between an attempt and a transport."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

from ..connection_limit import ConnectionLimit
from ..request import Request

STALE_WITHIN = 2  # seconds; a pooled connection that took longer to drop may have been served

Hold = Callable[[bytes], bool]
"""Takes more of a body, if that needs nothing done now. What it refuses must go to `feed`.

It is a short cut that a transport may try from anywhere, in any context.
"""


def trace_headers() -> dict[str, str]:
    """The current span's context, such as `traceparent`, as the application's propagator has it."""
    from opentelemetry import propagate  # it reads files, so only those who trace pay for it

    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


class Receiver(Protocol):
    """Takes a response as it arrives: the headers of any, and the body of a success.

    `begin` and `feed` may be called from outside any task, but always with the context variables of
    the task that sent the request. What they raise comes out of `Transport.send`.

    Attributes:
        max_bytes: `feed` raises once it has been given more, so no transport need hold more.
    """

    max_bytes: int

    def begin(self, status: int, headers: Mapping[str, str]) -> Hold | None:
        """The response's headers have come. Look them up by their names in lower case."""

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bool:
        """Take more of the body. Returns whether the transport must await `room` before more."""

    async def room(self) -> None:
        """Wait until more can be taken."""


@runtime_checkable
class Transport(Protocol):
    """Sends a request once, and pushes the response to a `Receiver`."""

    @property
    def account(self) -> object:
        """What holds the credentials. Requests with the same one share their rate limits."""

    @property
    def address(self) -> str:
        """The server's host and port."""

    @property
    def connection_limit(self) -> ConnectionLimit | None:
        """The limit that its connections count towards, unless it keeps a limit of its own."""

    async def send(self, request: Request, receiver: Receiver) -> None:
        """Return at the end of the response's body. Cancellation drops the connection.

        Once a success has begun, a broken stream may raise any exception. Otherwise:

        Raises:
            Transient: Another attempt may succeed.
            RunError: None will.
        """
