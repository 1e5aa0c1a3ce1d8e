"""A run's way to its model: middleware, the thread, and then retries and fallback."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._errors import ModelUnavailable, RunError
from .._parts import RunParts
from .._settings import Retry
from .._usage import Usage
from ..events import RequestStarted
from .admission import ADMISSION, Permit
from .attempt import Attempt
from .billing import Billing
from .carryover import carryover_of
from .encode import EncodedHistory
from .failures import Transient
from .middleware import ModelMiddleware, ask_through
from .network import NETWORK
from .reply import ModelReply
from .request import Request
from .retry import Backoff
from .threads import Ask
from .transports.protocol import Transport

_ONE_ATTEMPT = Retry(attempts=1)
_NO_USAGE = Usage()


class Model:
    """Answers one run's requests, for replies and summaries. It owns which fallback has taken over.

    Attributes:
        request_id: The server's id for the last attempt.
    """

    def __init__(
        self,
        parts: RunParts,
        *,
        client: Any,
        retry: Retry,
        middleware: Sequence[ModelMiddleware],
        uses_threads: bool,
    ) -> None:
        self.request_id: str | None = None
        self.retry = retry
        self._parts = parts
        self._client = client
        self._middleware = middleware
        self._thread = carryover_of(parts.turn).thread if uses_threads else None
        self._network = parts.loop.get(NETWORK)
        self._admission = parts.loop.get(ADMISSION)
        self._billing = Billing(parts)
        self._fallbacks_taken = 0

    async def ask(self, request: Request) -> ModelReply:
        """Get a whole reply. Each attempt is charged, even one that is cancelled."""
        ask: Ask = self._ask_with_retries
        if self._thread and request.purpose == "reply":
            ask = partial(self._thread.ask, ask)
        if not self._middleware:
            return await ask(request)
        charge = self._billing.charge_middleware
        return await ask_through(self._middleware, ask, request, self._parts, charge)

    async def _ask_with_retries(self, request: Request) -> ModelReply:
        """Make attempts on the request's model, and then on each fallback model in turn."""
        await self._billing.load_prices()
        models = [request.model, *self.retry.fallback_models]
        retry = self.retry if request.may_retry else _ONE_ATTEMPT
        transport = await self._network.borrow(self._client, is_traced=request.is_traced)
        try:
            while True:
                model, *fallbacks = models[self._fallbacks_taken :]
                if self._fallbacks_taken:
                    request = request.replace(model=model, attempt=1)
                backoff = self._admission.backoff(
                    request, transport, retry, has_fallback=bool(fallbacks) and request.may_retry
                )
                while permit := await self._admit(request, transport, backoff):
                    try:
                        return await self._attempt(request, transport, permit)
                    except Transient as failure:
                        request = await self._prepare_retry(request, transport, backoff, failure)
                self._fallbacks_taken += 1
        finally:
            self._network.give_back(transport)

    async def _admit(
        self, request: Request, transport: Transport, backoff: Backoff
    ) -> Permit | None:
        if backoff.exhausted:
            return None
        # So that a crash loses the spending of the requests in flight, and no more.
        await self._parts.turn.flush()
        request.history.update()
        return await self._admission.admit(request, transport, backoff)

    async def _attempt(self, request: Request, transport: Transport, permit: Permit) -> ModelReply:
        """Send the request once. However that ends, it is charged, and the permit is ended."""
        parts = self._parts
        usage = _NO_USAGE
        try:
            if request.is_budgeted:
                parts.ledger.check()  # other runs may have spent the budget during the wait
            attempt = Attempt(request, permit, parts)
            parts.emitter.emit(RequestStarted, request.model, request.attempt)
            try:
                reply = await attempt.run(transport)
            except BaseException as error:
                usage = self._billing.charge_attempt(attempt, error).usage
                raise
            finally:
                self.request_id = attempt.request_id
            spent = self._billing.charge_attempt(attempt, None)
        except BaseException as error:
            permit.end(usage, error)
            raise
        permit.end(spent.usage, None)
        self._billing.require_price(spent)
        return reply

    async def _prepare_retry(
        self, request: Request, transport: Transport, backoff: Backoff, failure: Transient
    ) -> Request:
        """Discard a failed attempt, and give the next. Raises if no model is to get another."""
        try:
            has_answered = transport.address in self._admission.answering
            if not has_answered and backoff.suggests_wrong_address(failure):
                raise ModelUnavailable(
                    f"The API has never answered at this address: {failure}. "
                    "Check the base URL and the network."
                ) from failure
            if backoff.exhausted and not backoff.has_fallback:
                raise ModelUnavailable(
                    f"{request.model} gave no reply (attempts: {request.attempt}): {failure}",
                    status=failure.status,
                    request_id=failure.request_id,
                ) from failure
            if request.is_budgeted:
                self._parts.ledger.check()  # before the wait too, which would be for nothing
        except RunError:
            request.preview.drop(failure.reason)
            raise
        messages = list(request.history.messages)
        retry_in = 0 if backoff.exhausted else backoff.delay
        if note := await request.preview.discard(failure.reason, retry_in):
            request = request.replace(history=EncodedHistory([*messages, note]))
        return request.replace(attempt=request.attempt + 1)
