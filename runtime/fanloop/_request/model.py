"""A run's way to the model: retries and fallback, around single attempts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from time import perf_counter, time
from typing import Any, NamedTuple

from .._emitter import Emitter
from .._errors import ModelUnavailable, RunError
from .._event_loop import EventLoop
from .._journal.entries import Spent
from .._settings import Limits, Retry
from .._turn.ledger import Ledger
from .._turn.turn import Turn
from .._usage import Usage, count_request
from ..events import RequestFinished, RequestStarted
from .attempt import Attempt
from .encode import EncodedHistory, EncodedSettings
from .failures import Transient
from .network import NETWORK
from .preview import Preview
from .pricing import load_prices, price
from .reader import ReplyReader
from .reply import ModelReply
from .request import ModelRequest
from .retry import Attempts
from .retry_queue import RetryQueue
from .transports.protocol import Transport, WireRequest


@dataclass(kw_only=True, slots=True)
class Exchange:
    """One request, through all its attempts.

    Attributes:
        is_reused: A later request can read its messages from the prompt cache.
        is_budgeted: The budget is checked before each attempt.
        may_retry: If not, it gets one attempt, on one model.
    """

    settings: EncodedSettings
    history: EncodedHistory
    preview: Preview
    container_id: str | None = None
    is_reused: bool = False
    is_budgeted: bool = True
    may_retry: bool = True

    def changed_to(self, request: ModelRequest, original: ModelRequest) -> "Exchange":
        """As middleware wants it. Only what that has changed is encoded again."""
        changed = replace(self)
        if not (
            request.system is original.system
            and request.tools is original.tools
            and request.params is original.params
        ):
            changed.settings = EncodedSettings(request.system, request.tools, request.params)
        if request.messages is not original.messages:
            changed.history = EncodedHistory(request.messages)
        return changed


class _Route(NamedTuple):
    """Where a request's attempts go."""

    model: str
    has_fallback: bool
    transport: Transport
    queue: RetryQueue


class Model:
    """Gets one run its replies, and charges each attempt. It owns which fallback has taken over.

    Attributes:
        request_id: The server's id for the last attempt.
    """

    def __init__(
        self,
        *,
        client: Any,
        retry: Retry,
        limits: Limits,
        loop: EventLoop,
        emitter: Emitter,
        ledger: Ledger,
        turn: Turn,
    ) -> None:
        self.request_id: str | None = None
        self._client = client
        self._network = loop.get(NETWORK)
        self._retry = retry
        self._limits = limits
        self._loop = loop
        self._emitter = emitter
        self._ledger = ledger
        self._turn = turn
        self._traced = any(getattr(each, "traces_requests", False) for each in emitter.observers)
        self._fallbacks_taken = 0
        self._has_prices = False

    async def ask(self, model: str, exchange: Exchange) -> ModelReply:
        """Get a whole reply from `model`, or else from each fallback model in turn."""
        self._has_prices = self._has_prices or await load_prices(self._loop)
        network = self._network
        transport = await network.borrow(self._client, traced=self._traced)
        try:
            while True:
                name, *fallbacks = [model, *self._retry.fallback_models][self._fallbacks_taken :]
                route = _Route(
                    model=name,
                    has_fallback=bool(fallbacks) and exchange.may_retry,
                    transport=transport,
                    queue=network.retry_queue(transport, name),
                )
                if reply := await self._try_route(exchange, route):
                    return reply
                self._fallbacks_taken += 1
        finally:
            network.give_back(transport)

    async def _try_route(self, exchange: Exchange, route: _Route) -> ModelReply | None:
        """Make attempts on one model. Gives `None` when its fallback should take over."""
        now = self._loop.now
        queue = route.queue
        retry = self._retry if exchange.may_retry else Retry(attempts=1)
        attempts = Attempts(retry, queue.limiter, has_fallback=route.has_fallback)
        while not attempts.exhausted:
            # So that a crash loses the spending of the requests in flight, and no more.
            await self._turn.flush()
            if exchange.is_budgeted:
                self._ledger.check()
            ticket = attempts.start(now())
            try:
                async with self._network.turn(route.transport):
                    reply = await self._attempt(exchange, route, attempts.sent)
            except Transient as failure:
                attempts.failed(ticket, failure, now())
                queue.advance()
                await self._prepare_retry(exchange, route, attempts, failure)
                if not attempts.exhausted:
                    await queue.wait(attempts, failure)
            except BaseException:
                queue.limiter.abandoned(ticket)
                queue.advance()
                raise
            else:
                queue.limiter.replied(ticket)
                queue.advance()
                return reply
        return None

    async def _prepare_retry(
        self, exchange: Exchange, route: _Route, attempts: Attempts, failure: Transient
    ) -> None:
        """Discard a failed attempt. Raises if there is not to be another, on any model."""
        try:
            has_answered = route.transport.address in self._network.answering
            if not has_answered and attempts.suggests_wrong_address(failure):
                raise ModelUnavailable(
                    f"The API has never answered at this address: {failure}. "
                    "Check the base URL and the network."
                ) from failure
            if attempts.exhausted and not route.has_fallback:
                raise ModelUnavailable(
                    f"{route.model} gave no reply (attempts: {attempts.sent}): {failure}",
                    status=failure.status,
                    request_id=failure.request_id,
                ) from failure
            if exchange.is_budgeted:
                self._ledger.check()  # now too, so as not to wait for nothing
        except RunError:
            exchange.preview.drop(failure.reason)
            raise
        messages = list(exchange.history.messages)
        retry_in = 0 if attempts.exhausted else attempts.delay
        if note := await exchange.preview.discard(failure.reason, retry_in):
            exchange.history = EncodedHistory([*messages, note])
        self._turn.flush_soon()

    async def _attempt(self, exchange: Exchange, route: _Route, number: int) -> ModelReply:
        """Send the request once. However that ends, it is charged and reported."""
        settings = exchange.settings
        reader = ReplyReader(self._limits, exchange.preview)
        exchange.preview.reader = reader
        exchange.history.update()
        attempt = Attempt(reader, self._limits, self._loop, self._emitter)
        request = WireRequest(
            body=settings.body(
                route.model, exchange.history, exchange.container_id, is_reused=exchange.is_reused
            ),
            betas=settings.betas,
            traced=self._traced,
            is_retry=number > 1,
        )
        began = perf_counter()
        stop_reason = None
        error_name = None
        self._emitter.emit(RequestStarted, route.model, number)
        try:
            reply = await attempt.run(route.transport, request)
            stop_reason = reply.stop_reason
        except BaseException as error:
            error_name = error.reason if isinstance(error, Transient) else type(error).__name__
            raise
        finally:
            duration = perf_counter() - began
            if attempt.has_answer:
                self._network.answering.add(route.transport.address)
            served_by = str(reader.message.get("model") or route.model)
            usage, usd = self._cost(route.model, reader, settings.params)
            self.request_id = attempt.request_id
            spent = Spent(
                usage=usage,
                usd=usd,
                model=served_by,
                request_id=attempt.request_id,
                duration=round(duration, 6),
                at=time(),
            )
            self._charge(spent, reader.message.get("id"), stop_reason, error_name)
        self._require_price(spent)
        return reply

    async def charge_for_middleware(self, model: str, usage: Usage) -> None:
        """Count tokens that middleware has used elsewhere, as one more request."""
        usd = None
        if await load_prices(self._loop):
            with suppress(ValueError):  # an unknown model
                usd = price(model, asdict(usage))
        spent = Spent(usage=usage, usd=usd, model=model, at=time())
        self._emitter.emit(RequestStarted, model, 1)
        self._charge(spent, reply_id=None, stop_reason=None, error=None)
        self._require_price(spent)

    def _charge(
        self, spent: Spent, reply_id: str | None, stop_reason: str | None, error: str | None
    ) -> None:
        self._ledger.charge(spent)
        self._emitter.emit(
            RequestFinished,
            model=spent.model,
            reply_id=reply_id,
            stop_reason=stop_reason,
            usage=spent.usage,
            duration=spent.duration,
            error=error,
            request_id=spent.request_id,
            usd=spent.usd,
        )

    def _require_price(self, spent: Spent) -> None:
        if spent.usd is None and self._ledger.needs_prices:
            raise ValueError(
                f"No price is known for the reply of {spent.model!r}, so the budget cannot hold. "
                "Upgrade genai-prices, or budget tokens."
            )

    def _cost(
        self, model: str, reader: ReplyReader, fields: Mapping[str, Any]
    ) -> tuple[Usage, float | None]:
        """The tokens and the dollars of as much of a reply as came."""
        handovers = [
            _as_object(block.get("trigger")).get("category")
            for block in reader.blocks
            if block["type"] == "fallback"
        ]
        usage = count_request(reader.wire_usage, handovers) if handovers else reader.usage
        if not self._has_prices:
            return usage, None
        refusal = None
        if reader.message.get("stop_reason") == "refusal":
            refusal = _as_object(reader.message.get("stop_details"))
        try:
            usd = price(model, reader.wire_usage, fields, handovers=handovers, refusal=refusal)
        except (ValueError, TypeError, AttributeError):  # an unknown model, or damaged counts
            return usage, None
        return usage, usd


def _as_object(value: object) -> dict[str, Any]:
    """A reply that is charged may be a damaged one."""
    return value if isinstance(value, dict) else {}
