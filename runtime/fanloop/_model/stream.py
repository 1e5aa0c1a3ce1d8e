"""One attempt: send the request and read its stream, under an idle limit and a deadline."""

from collections.abc import Awaitable
from time import perf_counter

import anyio

from .._errors import LimitReached, RunError
from .._scope import Scope
from .client import Response
from .failures import Transient
from .reply import ModelReply, ReplyBuilder
from .sse import EventDecoder

_LINGER = 0.1  # how long to wait, after the reply, for the end of the body, which frees the connection for reuse


class Attempt:
    def __init__(self, scope: Scope, builder: ReplyBuilder) -> None:
        self.builder = builder
        self.first_token: float | None = None
        self._scope = scope
        self._cancel = anyio.CancelScope()
        self._heard = scope.backend.now()
        self._deadline = self._heard + scope.limits.reply_timeout
        self._timeout = ""
        self._on_hold = False

    async def run(self, sending: Awaitable[Response]) -> ModelReply:
        limits = self._scope.limits
        self._timer = self._scope.backend.call_later(
            min(limits.idle_timeout, limits.reply_timeout), self._watch
        )
        try:
            with self._cancel:
                await self._read(await sending)
        finally:
            self._timer.cancel()
            del self.builder.on_delta, self.builder.on_call  # they lead back here, in a cycle
        # Gateways leave out `message_stop`, so the stop reason is what makes a reply whole.
        if not self.builder.message.get("stop_reason"):
            raise Transient(self._timeout or "the stream ended early")
        try:
            return self.builder.finish()
        except Exception as error:
            raise Transient("the stream was damaged", repr(error)) from error

    def _watch(self) -> None:
        """One timer that looks now and then costs less than moving a deadline for every read."""
        now, idle = self._scope.backend.now(), self._scope.limits.idle_timeout
        due = now + idle if self._on_hold else min(self._heard + idle, self._deadline)
        if now < due:
            self._timer = self._scope.backend.call_later(due - now, self._watch)
        else:
            self._timeout = (
                "reply_timeout passed" if now >= self._deadline else "idle_timeout passed"
            )
            self._cancel.cancel()

    async def _read(self, response: Response) -> None:
        scope, builder, now = self._scope, self.builder, self._scope.backend.now
        decoder = EventDecoder(scope.limits.stream_event_bytes)
        room = scope.limits.reply_bytes
        try:
            while chunk := await response.read():
                if builder.ended:
                    continue
                self._heard = now()
                if (room := room - len(chunk)) < 0:
                    raise LimitReached(
                        f"The model's stream is over {scope.limits.reply_bytes:,} bytes.",
                        "reply_bytes",
                    )
                builder.feed(decoder.feed(chunk))
                if self.first_token is None and builder.blocks:
                    self.first_token = perf_counter()
                if builder.ended:
                    self._timer.cancel()
                    self._timer = scope.backend.call_later(_LINGER, self._cancel.cancel)
                elif scope.crowded:
                    await self._wait_for_consumer()
            if not builder.ended:
                builder.feed(decoder.feed(b"\n\n"))
        except (RunError, Transient):
            raise
        except Exception as error:
            if not builder.message.get("stop_reason"):
                raise Transient("the stream broke", f"{type(error).__name__}: {error}") from error
        finally:
            await response.close()

    async def _wait_for_consumer(self) -> None:
        self._on_hold = True
        await self._scope.room()
        self._on_hold, now = False, self._scope.backend.now()
        self._deadline += now - self._heard
        self._heard = now
