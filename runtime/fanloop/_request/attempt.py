"""One attempt: send the request and read its stream, under an idle limit and a deadline."""

from collections.abc import Mapping
from time import perf_counter

from .._errors import RunError
from .._event_loop import Cancellable
from .._parts import RunParts
from .admission.permit import Permit
from .failures import ErrorEvent, FailureKind, Transient, event_failure, request_id_of
from .joining import METRONOME, Joiner
from .reader import ReplyReader
from .reply import ModelReply
from .request import Request
from .transports.protocol import Hold, Transport

# How long to wait after the reply for the end of the body, which frees the connection for reuse.
_LINGER = 0.1
_COSTLY_TOKENS = 1000  # a broken reply that was billed for fewer is as good as free


class Attempt:
    """The `Receiver` of one response: feeds a `ReplyReader`, and watches its timeouts.

    It runs once.

    Attributes:
        request_id: The server's id for the request, once it has answered.
        duration: Its seconds, once it has ended.
    """

    def __init__(self, request: Request, permit: Permit, parts: RunParts) -> None:
        self.request = request
        self.reader = ReplyReader(parts.limits, request.preview)
        self.request_id: str | None = None
        self.duration = 0.0
        self.max_bytes = parts.limits.reply_bytes
        self.permit = permit
        self._limits = parts.limits
        self._loop = parts.loop
        self._emitter = parts.emitter
        self._has_begun = False
        self._cancel = parts.loop.backend.create_cancel_scope()
        self._timeouts = parts.timeouts
        self._linger: Cancellable | None = None
        metronome = parts.loop.get(METRONOME)
        self._joiner = Joiner(self.reader, parts.emitter, metronome, self._cancel.cancel)
        self._listening_since = parts.loop.now()
        self._deadline = self._listening_since + parts.limits.reply_timeout
        self._timeout: str | None = None  # which of the two timeouts has passed
        self._waiting_for_consumer = False

    async def run(self, transport: Transport) -> ModelReply:
        """Get the whole reply, or raise `Transient` or a `RunError`.

        Cancellation closes the response, and leaves what has come so far in the reader.
        """
        began = perf_counter()
        self.request.preview.reader = self.reader
        first_look = min(self._limits.idle_timeout, self._limits.reply_timeout)
        self._timeouts.start(self, first_look)
        try:
            with self._cancel:
                await transport.send(self.request, self)
            if self._joiner.error:
                raise self._joiner.error
        except ErrorEvent as event:
            raise event_failure(event, self.request_id) from None
        except (Transient, RunError) as error:
            self.request_id = self.request_id or error.request_id
            raise
        except Exception as error:
            if not self._has_begun:
                raise  # no stream has broken: the error is from SDK middleware, for example
            if not self.reader.is_whole:
                detail = f"{type(error).__name__}: {error}"
                raise self._broken("the stream broke", detail) from error
        finally:
            self._timeouts.stop(self)
            if self._linger:
                self._linger.cancel()
            self._joiner.close()
            self.reader.detach()
            self.duration = perf_counter() - began
        if not self.reader.is_whole:
            raise self._broken(self._timeout or "the stream ended early")
        try:
            return self.reader.reply()
        except Exception as error:
            raise self._broken("the stream was damaged", repr(error)) from error

    def begin(self, status: int, headers: Mapping[str, str]) -> Hold | None:
        self._has_begun = True
        self.request_id = request_id_of(headers)
        self.permit.begin(status, headers)
        return self._joiner.hold if status < 300 else None

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bool:
        reader = self.reader
        had_ended = reader.has_ended
        self._joiner.feed(chunk)
        if is_last:
            self._joiner.flush()
            reader.eof()
        if is_last or had_ended:
            return False
        if reader.has_ended:
            self._timeouts.stop(self)
            self._linger = self._loop.call_later(_LINGER, self._cancel.cancel)
            return False
        return self._emitter.is_congested

    async def room(self) -> None:
        """A slow consumer is not a slow server, so its time counts towards neither timeout."""
        self._waiting_for_consumer = True
        paused_at = self._loop.now()
        await self.permit.pause(self._emitter.room)
        self._waiting_for_consumer = False
        self._listening_since = self._loop.now()
        self._deadline += self._listening_since - paused_at

    def _broken(self, reason: str, detail: str = "") -> Transient:
        is_costly = self._timeout or self.reader.usage.total_tokens >= _COSTLY_TOKENS
        kind = FailureKind.COSTLY if is_costly else FailureKind.OTHER
        return Transient(reason, detail, kind=kind, request_id=self.request_id)

    def time_out(self) -> None:
        """See whether a timeout has passed, which costs less than a new deadline for each read."""
        now = self._loop.now()
        idle_timeout = self._limits.idle_timeout
        silent_since = max(self._joiner.heard_at, self._listening_since)
        due = min(silent_since + idle_timeout, self._deadline)
        if self._waiting_for_consumer:
            due = now + idle_timeout
        if now < due:
            self._timeouts.start(self, due - now)
            return
        self._timeout = "reply_timeout passed" if now >= self._deadline else "idle_timeout passed"
        self._cancel.cancel()
