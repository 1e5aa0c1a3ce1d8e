"""One attempt: send the request and read its stream, under an idle limit and a deadline."""

from collections.abc import Awaitable
from time import perf_counter

import anyio

from .._errors import LimitReached, RunError
from .._scope import Scope
from .failures import ErrorEvent, FailureKind, Transient, event_failure
from .reply import ModelReply, ReplyBuilder
from .sse import EventDecoder
from .transport import Response

# How long to wait after the reply for the end of the body, which frees the connection for reuse.
_LINGER = 0.1
_COSTLY_TOKENS = 1000  # a broken reply that was billed for fewer is as good as free


class Attempt:
    """Feeds one response to a `ReplyBuilder`, and owns the timer that watches it. It runs once.

    Attributes:
        first_token: The `perf_counter` at the reply's first block, once there is one.
        request_id: The server's id for the request, once it has answered.
    """

    def __init__(self, scope: Scope, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.first_token: float | None = None
        self.request_id: str | None = None
        self._scope = scope
        self._cancel = anyio.CancelScope()
        self._last_heard = scope.backend.now()
        self._deadline = self._last_heard + scope.limits.reply_timeout
        self._timeout: str | None = None  # which one has passed
        self._waiting_for_consumer = False

    async def run(self, sending: Awaitable[Response]) -> ModelReply:
        """Get the whole reply, or raise `Transient` or a `RunError`.

        Cancellation closes the response, and leaves what has come so far in `builder`.
        """
        limits = self._scope.limits
        self._timer = self._scope.backend.call_later(
            min(limits.idle_timeout, limits.reply_timeout), self._watch
        )
        try:
            with self._cancel:
                await self._read(await sending)
        except (Transient, RunError) as error:
            self.request_id = self.request_id or error.request_id
            raise
        finally:
            self._timer.cancel()
            del self.builder.on_delta, self.builder.on_call  # they lead back here, in a cycle
        # Gateways leave out `message_stop`, so the stop reason is what makes a reply whole.
        if not self.builder.message.get("stop_reason"):
            raise self._broken(self._timeout or "the stream ended early")
        try:
            return self.builder.finish()
        except Exception as error:
            raise self._broken("the stream was damaged", repr(error)) from error

    def _broken(self, reason: str, detail: str = "") -> Transient:
        is_costly = self._timeout or self.builder.counted.total_tokens >= _COSTLY_TOKENS
        kind = FailureKind.COSTLY if is_costly else FailureKind.OTHER
        return Transient(reason, detail, kind=kind, request_id=self.request_id)

    def _watch(self) -> None:
        """One timer that looks now and then costs less than moving a deadline for every read."""
        now = self._scope.backend.now()
        idle_timeout = self._scope.limits.idle_timeout
        due = min(self._last_heard + idle_timeout, self._deadline)
        if self._waiting_for_consumer:
            due = now + idle_timeout
        if now < due:
            self._timer = self._scope.backend.call_later(due - now, self._watch)
            return
        self._timeout = "reply_timeout passed" if now >= self._deadline else "idle_timeout passed"
        self._cancel.cancel()

    async def _read(self, response: Response) -> None:
        self.request_id = response.request_id
        try:
            await self._feed_builder(response)
        except ErrorEvent as event:
            raise event_failure(event.error, self.request_id) from None
        except RunError:
            raise
        except Exception as error:
            if not self.builder.message.get("stop_reason"):
                detail = f"{type(error).__name__}: {error}"
                raise self._broken("the stream broke", detail) from error
        finally:
            await response.close()

    async def _feed_builder(self, response: Response) -> None:
        scope = self._scope
        builder = self.builder
        decoder = EventDecoder(scope.limits.stream_event_bytes)
        received = 0
        while chunk := await response.read():
            if builder.ended:
                continue
            self._last_heard = scope.backend.now()
            received += len(chunk)
            if received > scope.limits.reply_bytes:
                message = f"The model's stream is over {scope.limits.reply_bytes:,} bytes."
                raise LimitReached(message, "reply_bytes")
            builder.feed(decoder.feed(chunk))
            if self.first_token is None and builder.blocks:
                self.first_token = perf_counter()
            if builder.ended:
                self._timer.cancel()
                self._timer = scope.backend.call_later(_LINGER, self._cancel.cancel)
            elif scope.crowded:
                await self._wait_for_consumer()
        if not builder.ended:
            builder.feed(decoder.feed(b"\n\n"))  # the last event may lack its blank line

    async def _wait_for_consumer(self) -> None:
        """A slow consumer is not a slow server, so its time counts towards neither timeout."""
        self._waiting_for_consumer = True
        await self._scope.room()
        self._waiting_for_consumer = False
        now = self._scope.backend.now()
        self._deadline += now - self._last_heard
        self._last_heard = now
