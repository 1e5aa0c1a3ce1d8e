"""What passes between an attempt and a transport."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

IDLE_SECONDS = 30  # that a connection is kept; with fewer, a slow tool would cost a TLS handshake
STALE_WITHIN = 2  # seconds; a pooled connection that took longer to drop may have been served


@dataclass(kw_only=True, slots=True)
class WireRequest:
    """A request as a transport takes it.

    Attributes:
        body: Its JSON in pieces, so that a long history is never copied. The transport may empty
            the list once the response has begun.
        traced: It has a span already, so that the SDK's would be a duplicate. That span is current
            in the task that sends, and its context goes out with the request.
    """

    body: list[bytes]
    betas: Sequence[str]
    traced: bool
    is_retry: bool


def trace_headers() -> dict[str, str]:
    """The current span's context, such as `traceparent`, as the application's propagator has it."""
    from opentelemetry import propagate  # it reads files, so only those who trace pay for it

    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


class Receiver(Protocol):
    """Takes a successful response as it arrives.

    `begin` and `feed` may be called from outside any task, but always with the context variables of
    the task that sent the request. What they raise comes out of `Transport.send`.

    Attributes:
        max_bytes: `feed` raises once it has been given more, so no transport need hold more.
    """

    max_bytes: int

    def begin(self, request_id: str | None) -> None:
        """The response's headers have come."""

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bool:
        """Take more of the body. Returns whether the transport must await `room` before more."""

    async def room(self) -> None:
        """Wait until more can be taken."""


@runtime_checkable
class Transport(Protocol):
    """Sends a request once, and pushes the response to a `Receiver`."""

    @property
    def account(self) -> object:
        """What holds the credentials. Requests with the same one share a retry limiter."""

    @property
    def address(self) -> str:
        """The server's host and port."""

    async def send(self, request: WireRequest, receiver: Receiver) -> None:
        """Return at the end of the response's body. Cancellation drops the connection.

        After `receiver.begin`, a broken stream may raise any exception. Before it:

        Raises:
            Transient: Another attempt may succeed.
            RunError: None will.
        """
