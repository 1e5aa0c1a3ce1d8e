"""Takes down what passes between runs and their real model, and how each call ended."""

import codecs
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import anyio

from ..._config import RunConfig
from ..._errors import ContextOverflow, RequestRejected
from ..._event_loop import EventLoop
from ..._request.failures import Transient, request_id_of
from ..._request.network import NETWORK
from ..._request.request import Request
from ..._request.transports.protocol import Receiver
from ...events import Event
from .tape import (
    CallRecord,
    Exchange,
    HttpError,
    Tape,
    comparable,
    enclosing_call_id,
    key_of,
)

_ABOUT_CREDENTIALS = (401, 403)


class TapeRecorder:
    """Owns the exchanges and calls of one block, as they happen."""

    def __init__(self) -> None:
        self._exchanges: list[Exchange] = []
        self._calls: dict[str, CallRecord] = {}

    def __call__(self, config: RunConfig) -> RunConfig:
        """The settings of a run that is recorded."""
        return replace(
            config,
            client=_RecordingTransport(config.client, self._exchanges, account=self),
            observers=(*config.observers, self._observe),
        )

    def tape(self) -> Tape:
        """The recording. A passing failure that a retry mended is left out, and so its wait."""
        kept: list[Exchange] = []
        answered = set()
        for exchange in reversed(self._exchanges):
            request = (exchange.call_id, key_of(exchange.request))
            if request in answered:
                if exchange.error and exchange.error.is_transient:
                    continue
                exchange.stalls = False  # it timed out, which a replay need not wait for
            if exchange.chunks:
                answered.add(request)
            kept.append(exchange)
        return Tape(kept[::-1], self._calls)

    def _observe(self, event: Event) -> None:
        if event.type == "tool_finished" and event.outcome != "paused":
            self._calls[event.call_id] = CallRecord(
                name=event.name,
                seconds=round(event.duration, 4),
                content=event.content,
                is_error=event.is_error,
            )


class _RecordingTransport:
    """A `Transport` that sends by the run's own client, and adds to a list of exchanges.

    It lies above the client, so it never sees a request's headers, its URL or its key.
    """

    address = "the recorded server"
    connection_limit = None

    def __init__(self, client: Any, exchanges: list[Exchange], *, account: object) -> None:
        self.account = account
        self._client = client
        self._exchanges = exchanges

    async def send(self, request: Request, receiver: Receiver) -> None:
        network = (await EventLoop.current()).get(NETWORK)
        transport = await network.borrow(self._client, is_traced=request.is_traced)
        exchange = Exchange(call_id=enclosing_call_id(), request=comparable(request))
        self._exchanges.append(exchange)
        try:
            await transport.send(request, _RecordingReceiver(receiver, exchange))
        except (Transient, RequestRejected, ContextOverflow) as error:
            if not exchange.chunks:
                exchange.error = _as_http_error(error)
            raise
        except anyio.get_cancelled_exc_class():
            exchange.stalls = "message_stop" not in "".join(text for _, text in exchange.chunks)
            raise
        finally:
            network.give_back(transport)


class _RecordingReceiver:
    """A `Receiver` that copies a response into its exchange on the way to another."""

    def __init__(self, receiver: Receiver, exchange: Exchange) -> None:
        self.max_bytes = receiver.max_bytes
        self._receiver = receiver
        self._exchange = exchange
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._began = perf_counter()

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._exchange.request_id = request_id_of(headers)
        self._receiver.begin(status, headers)

    def feed(self, chunk: bytes, *, is_last: bool = False) -> bool:
        if text := self._decoder.decode(chunk, is_last):
            self._exchange.chunks.append((round(perf_counter() - self._began, 4), text))
        return self._receiver.feed(chunk, is_last=is_last)

    async def room(self) -> None:
        await self._receiver.room()


def _as_http_error(error: Transient | RequestRejected | ContextOverflow) -> HttpError:
    if isinstance(error, Transient):
        return HttpError(
            status=error.status or 500,
            message=error.reason,
            is_transient=True,
            retry_after=error.retry_after,
        )
    if isinstance(error, ContextOverflow):
        return HttpError(status=413, message="The recorded request was too large.")
    status = error.status or 401  # without one, it was never sent for want of credentials or trust
    return HttpError(
        status=status,
        message="" if status in _ABOUT_CREDENTIALS else error.api_message,  # it may quote the key
        error_code=error.error_code,
        paths=error.paths,
    )
