"""A run's way to the model: middleware, then retries and fallback, around single attempts."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

from .._conversation.content import Block, plain
from .._errors import LimitReached, ModelUnavailable, RunError
from .._middleware import through
from .._pricing import price
from .._scope import Scope
from .._settings import Retry
from .._usage import Usage, count_request
from ..events import ReplyDiscarded, RequestFinished, RequestStarted, TextDelta, ThinkingDelta
from .client import SdkTransport
from .failures import Transient
from .network import Network
from .reply import ModelReply, ReplyBuilder, check_reply
from .request import History, ModelRequest, Setup
from .retry import Attempts
from .retry_queue import RetryQueue
from .stream import Attempt
from .transport import Response, Server, Transport

ModelNext = Callable[[ModelRequest], Awaitable[ModelReply]]
ModelMiddleware = Callable[[ModelRequest, ModelNext], Awaitable[ModelReply]]


class EarlyStart(Protocol):
    def offer(self, block: Block) -> None:
        """A call's input is whole, though its reply may yet be discarded."""

    async def discard(self) -> None:
        """The reply was discarded, with all that it offered."""


@dataclass(kw_only=True, slots=True)
class _Exchange:
    """What stays the same through all the attempts of one request."""

    setup: Setup
    history: History
    early: EarlyStart | None
    is_shown: bool  # its deltas become events, unlike a summary's
    is_budgeted: bool
    transport: Transport
    server: Server


class Model:
    """Gets one run its replies. Between requests it keeps which fallback model has taken over."""

    def __init__(
        self,
        scope: Scope,
        client: Any,
        setup: Setup,
        retry: Retry,
        middleware: Sequence[ModelMiddleware],
    ) -> None:
        self.container_id: str | None = None
        self.attempt: Attempt | None = None  # the one whose deltas the consumer has seen
        self._scope, self._setup, self._retry, self._middleware = scope, setup, retry, middleware
        self._transport = SdkTransport(client) if client else None
        self._traced = any(
            getattr(observer, "traces_requests", False) for observer in scope.observers
        )
        self._fallen_back = 0

    async def ask(
        self, request: ModelRequest, history: History | None, early: EarlyStart | None
    ) -> ModelReply:
        """Get one whole reply. `history` is the encoding of `request.messages`, where one is kept."""
        self.attempt = None
        if not self._middleware:
            return await self._retrying(request, history, early)

        shown = request.replace(messages=tuple(request.messages))
        streamed: ModelReply | None = None

        async def innermost(request: ModelRequest) -> ModelReply:
            nonlocal streamed
            self.discard("middleware asked again")
            # No early start: middleware may yet reject the reply.
            streamed = await self._retrying(
                request, history if request.messages is shown.messages else None, None
            )
            return streamed

        try:
            reply = await through(self._middleware, innermost, shown)
            if not isinstance(reply, ModelReply):
                raise TypeError(
                    f"Model middleware must return a ModelReply, as `await next(request)` does, not {reply!r}."
                )
        except Exception:
            self.discard("middleware rejected the reply")
            raise
        if reply is not streamed:
            reply = reply.replace(content=plain(reply.content))
            check_reply(reply)
            if request.purpose == "reply" and (streamed is None or reply.text != streamed.text):
                self.discard("middleware replaced the reply")
                if reply.text:
                    self._show("text", reply.text)
        return reply

    def discard(self, reason: str) -> None:
        """Withdraw the deltas that the consumer has seen, if any."""
        if self.attempt and self.attempt.builder.blocks:
            self._scope.emit(ReplyDiscarded(*self._scope.stamp(), reason, None))
        self.attempt = None

    def _show(self, kind: str, text: str) -> None:
        self._scope.emit(
            (TextDelta if kind == "text" else ThinkingDelta)(*self._scope.stamp(), text)
        )

    async def _retrying(
        self, request: ModelRequest, history: History | None, early: EarlyStart | None
    ) -> ModelReply:
        """Get a reply from the request's model, or else from each fallback model in turn."""
        setup = self._setup
        if not (
            request.system is setup.system
            and request.tools is setup.tools
            and request.params is setup.params
        ):
            setup = Setup(request.system, request.tools, request.params)
        history = history or History(request.messages)
        history.update()

        network = self._network()
        transport = self._transport or await network.borrow_default(traced=self._traced)
        try:
            exchange = _Exchange(
                setup=setup,
                history=history,
                early=early,
                is_shown=request.purpose == "reply",
                is_budgeted=not self._is_last_answer(),
                transport=transport,
                server=network.server(transport),
            )
            while True:
                model, *fallbacks = [request.model, *self._retry.fallback_models][
                    self._fallen_back :
                ]
                queue = network.retry_queue(transport, model)
                reply = await self._try_model(exchange, model, queue, has_fallback=bool(fallbacks))
                if reply is not None:
                    return reply
                self._fallen_back += 1
        finally:
            if self._transport is None:
                network.give_back(transport)

    async def _try_model(
        self, exchange: _Exchange, model: str, queue: RetryQueue, *, has_fallback: bool
    ) -> ModelReply | None:
        """Make attempts on one model. Gives `None` when its fallback should take over."""
        now = self._scope.backend.now
        attempts = Attempts(self._retry, queue.limiter, has_fallback=has_fallback)
        while not attempts.exhausted:
            if exchange.is_budgeted:
                self._scope.check_budgets()
            ticket = attempts.start(now())
            try:
                reply = await self._attempt(exchange, model, attempts.sent)
            except Transient as failure:
                attempts.failed(ticket, failure, now())
                queue.advance()
                await self._prepare_retry(exchange, model, attempts, failure, has_fallback)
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
        self,
        exchange: _Exchange,
        model: str,
        attempts: Attempts,
        failure: Transient,
        has_fallback: bool,
    ) -> None:
        """Withdraw a failed attempt. Raises if there is not to be another, on any model."""
        try:
            if not exchange.server.has_answered and attempts.suggests_wrong_address(failure):
                raise ModelUnavailable(
                    f"The API has never answered at this address: {failure}. "
                    "Check the base URL and the network."
                ) from failure
            if attempts.exhausted and not has_fallback:
                raise ModelUnavailable(
                    f"{model} gave no reply (attempts: {attempts.sent}): {failure}",
                    request_id=failure.request_id,
                ) from failure
            if exchange.is_budgeted:
                self._scope.check_budgets()  # now too, so as not to wait for nothing
        except RunError:
            self.discard(failure.reason)
            raise
        self.attempt = None
        retry_in = 0 if attempts.exhausted else attempts.delay
        self._scope.emit(ReplyDiscarded(*self._scope.stamp(), failure.reason, retry_in))
        if exchange.early:
            await exchange.early.discard()

    def _is_last_answer(self) -> bool:
        """Only the forced last answer may begin over budget, and it stays outside the budget."""
        if self._scope.budget.last_answer:
            try:
                self._scope.check_budgets()
            except LimitReached:
                return True
        return False

    def _network(self) -> Network:
        shared = self._scope.shared
        backend = self._scope.backend
        network: Network | None = shared.values.get(Network)
        if network is None:
            network = Network(backend.now, is_asyncio=backend.is_asyncio, threads=shared.threads)
            shared.values[Network] = network
            shared.closing.push_async_callback(network.close)
        return network

    async def _attempt(self, exchange: _Exchange, model: str, number: int) -> ModelReply:
        """Send the request once. However that ends, it is charged and reported."""
        scope = self._scope
        builder = ReplyBuilder(
            scope.limits,
            self._show if exchange.is_shown else None,
            exchange.early.offer if exchange.early else None,
        )
        attempt = Attempt(scope, builder)
        self.attempt = attempt if exchange.is_shown else None
        container_id = self.container_id if exchange.is_shown else None

        def send() -> Awaitable[Response]:
            return exchange.transport.send(
                exchange.setup.body(model, exchange.history, container_id),
                exchange.setup.betas,
                traced=self._traced,
                is_retry=number > 1,
            )

        began = perf_counter()
        stop_reason = None
        error_name = None
        scope.emit(RequestStarted(*scope.stamp(), model, number))
        try:
            reply = await attempt.run(exchange.server.reach(send))
            exchange.server.release()
            stop_reason = reply.stop_reason
        except BaseException as error:
            error_name = error.reason if isinstance(error, Transient) else type(error).__name__
            raise
        finally:
            usage = self._charge(model, builder, exchange.setup.params)
            scope.emit(
                RequestFinished(
                    *scope.stamp(),
                    model=str(builder.message.get("model") or model),
                    reply_id=builder.message.get("id"),
                    stop_reason=stop_reason,
                    usage=usage,
                    duration=perf_counter() - began,
                    error=error_name,
                    request_id=attempt.request_id,
                )
            )
        return reply

    def _charge(self, model: str, builder: ReplyBuilder, fields: Mapping[str, Any]) -> Usage:
        """Charge the run for as much of a reply as came, and give its counts."""
        handovers = [
            _as_object(each.block.get("trigger")).get("category")
            for each in builder.blocks
            if each.block["type"] == "fallback"
        ]
        refusal = None
        if builder.message.get("stop_reason") == "refusal":
            refusal = _as_object(builder.message.get("stop_details"))
        usage = count_request(builder.usage, handovers) if handovers else builder.counted
        self._scope.spend(
            usage, lambda: price(model, builder.usage, fields, handovers=handovers, refusal=refusal)
        )
        return usage


def _as_object(value: object) -> dict[str, Any]:
    """A reply that is charged may be a damaged one."""
    return value if isinstance(value, dict) else {}
