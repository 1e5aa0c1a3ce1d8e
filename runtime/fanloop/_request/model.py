"""A run's way to its model: middleware, the cache, the thread, and then retries and fallback."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from .._errors import ModelUnavailable, RunError
from .._event_loop import TaskGroup
from .._journal.repair import with_system_in_place
from .._parts import RunParts
from .._settings import Retry
from .._usage import Usage
from ..events import RequestStarted
from .admission.gate import Applicant
from .admission.permit import ADMISSION, Permit
from .attempt import Attempt
from .backoff import Backoff
from .billing import Billing
from .carryover import carryover_of
from .client import Client
from .encode import EncodedHistory, EncodedSettings
from .failures import Transient
from .keeper import CacheKeeper
from .middleware import ModelMiddleware, ask_through
from .network import NETWORK
from .reply import Answer, ModelReply
from .request import Request
from .transports.protocol import Transport

_ONE_ATTEMPT = Retry(attempts=1)
_NO_USAGE = Usage()


class Model:
    """Answers one run's requests, for replies and summaries. It owns which fallback has taken over.

    Attributes:
        request_id: The server's id for the last attempt.
        queued: The seconds for which requests have waited in admission, since it was last reset.
    """

    def __init__(
        self,
        parts: RunParts,
        tasks: TaskGroup,
        *,
        client: Any,
        retry: Retry,
        middleware: Sequence[ModelMiddleware],
        uses_threads: bool,
    ) -> None:
        self.request_id: str | None = None
        self.queued = 0.0
        self.retry = retry
        self._parts = parts
        self._client = client
        self._middleware = middleware
        self._thread = carryover_of(parts.turn).thread if uses_threads else None
        self._network = parts.loop.get(NETWORK)
        self._admission = parts.loop.get(ADMISSION)
        self._billing = Billing(parts)
        self._fallbacks_taken = 0
        # A cassette brings a transport of its own, and must hold the same requests at any pace.
        is_cassette = not isinstance(client, Client | None) and isinstance(client, Transport)
        send = None if is_cassette else self._refresh
        self.cache = CacheKeeper(parts, tasks, self._billing, send, has_middleware=bool(middleware))

    async def ask(self, request: Request) -> ModelReply:
        """Get a whole reply. Each attempt is charged, even one that is cancelled."""
        answered: list[tuple[Request, Answer]] = []
        ask = partial(self._ask_and_note, answered)
        if self._middleware:
            charge = self._billing.charge_middleware
            reply = await ask_through(self._middleware, ask, request, self._parts, charge)
            # Middleware may ask more than once. The history goes on from the reply that it passes,
            # which may be a copy, but then has the same `usage`.
            answered = [each for each in answered if each[1].reply.usage is reply.usage] or answered
        else:
            reply = await ask(request)
        if answered and request.purpose == "reply":
            self.cache.after(*answered[-1])
        return reply

    def as_cached(self, settings: EncodedSettings) -> EncodedSettings:
        """`settings` for a request that is no reply, but is to read what the replies cached."""
        return self._thread.with_beta(settings) if self._thread else settings

    async def _ask_and_note(
        self, answered: list[tuple[Request, Answer]], request: Request
    ) -> ModelReply:
        request = self.cache.before(self._on_current_model(request))
        if self._thread and request.purpose == "reply":
            answer = await self._thread.ask(self._ask_with_retries, request)
        else:
            answer = await self._ask_with_retries(request)
        answered.append((request, answer))
        return answer.reply

    async def _refresh(self, request: Request) -> Answer:
        if self._thread:
            request = self._thread.without_thread(request)
        return await self._ask_with_retries(request)

    def _on_current_model(self, request: Request) -> Request:
        if not self._fallbacks_taken:
            return request
        model = self.retry.fallback_models[self._fallbacks_taken - 1]
        if model == request.model:
            return request
        footprint = replace(request.footprint, cached=0)  # each model has a cache of its own
        return request.replace(model=model, attempt=1, footprint=footprint)

    async def _ask_with_retries(self, request: Request) -> Answer:
        """Make attempts on the request's model, and then on each fallback model in turn."""
        await self._billing.load_prices()
        retry = self.retry if request.may_retry else _ONE_ATTEMPT
        transport = await self._network.borrow(self._client, is_traced=request.is_traced)
        try:
            while True:
                request = self._on_current_model(request)
                has_fallback = self._fallbacks_taken < len(retry.fallback_models)
                backoff = Backoff(retry, self._parts.loop.now(), has_fallback=has_fallback)
                applicant = Applicant(self._parts.standing, request.footprint, backoff)
                while permit := await self._admit(request, transport, applicant):
                    try:
                        return await self._attempt(request, transport, permit)
                    except Transient as failure:
                        request = await self._prepare_retry(request, transport, backoff, failure)
                self._fallbacks_taken += 1
                request = request.replace(attempt=1)
        finally:
            self._network.give_back(transport)

    async def _admit(
        self, request: Request, transport: Transport, applicant: Applicant
    ) -> Permit | None:
        """Wait until an attempt may be sent. Gives `None` if the fallback should take over."""
        backoff = applicant.backoff
        if backoff.exhausted:
            return None
        if not request.is_refresh:
            # So that a crash loses the spending of the requests in flight, and no more.
            await self._parts.turn.flush()
        if backoff.delay:
            await self._admission.rest(applicant)
        request.history.update()
        gate = self._admission.gate(transport, request.model)
        permit = Permit(self._admission, transport, gate, applicant)
        try:
            return permit if await permit.acquire(self._parts.loop.now) else None
        finally:
            self.queued += 0 if request.is_refresh else permit.queued

    async def _attempt(self, request: Request, transport: Transport, permit: Permit) -> Answer:
        """Send the request once. However that ends, it is charged, and the permit is ended."""
        parts = self._parts
        try:
            if request.is_budgeted:
                parts.ledger.check()  # other runs may have spent the budget during the wait
        except BaseException:
            permit.give_back()
            raise
        usage = _NO_USAGE
        try:
            attempt = Attempt(request, permit, parts)
            if not request.is_refresh:
                parts.emitter.emit(RequestStarted, request.model, request.attempt, permit.queued)
            try:
                reply = await attempt.run(transport)
            except BaseException as error:
                usage = self._billing.charge_attempt(attempt, error).usage
                raise
            finally:
                if not request.is_refresh:
                    self.request_id = attempt.request_id
            spent = self._billing.charge_attempt(attempt, None)
        except BaseException as error:
            permit.end(usage, error)
            raise
        permit.end(spent.usage, None)
        self._billing.require_price(spent)
        return Answer(reply, request.model, permit.sent_at, spent.summed)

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
                raise _unavailable(request, failure) from failure
            if request.is_budgeted:
                self._parts.ledger.check()  # before the wait too, which would be for nothing
        except RunError:
            request.preview.drop(failure.reason)
            raise
        messages = list(request.history.messages)
        retry_in = 0 if backoff.exhausted else backoff.delay
        if note := await request.preview.discard(failure.reason, retry_in):
            messages = with_system_in_place([*messages, note])
            request = request.replace(history=EncodedHistory(messages, request.history.edition))
        return request.replace(attempt=request.attempt + 1)


def _unavailable(request: Request, failure: Transient) -> ModelUnavailable:
    message = f"{request.model} gave no reply (attempts: {request.attempt}): {failure}"
    seconds = failure.retry_after
    if seconds:
        wait = f"{seconds / 3600:.3g} hours" if seconds >= 3600 else f"{seconds:.4g} seconds"
        message += f". The server asked for a wait of {wait} (retry-after: {seconds:.0f})"
    return ModelUnavailable(
        message, status=failure.status, retry_after=seconds or None, request_id=failure.request_id
    )
