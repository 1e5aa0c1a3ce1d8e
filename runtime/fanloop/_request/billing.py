"""Charges a run for its requests, and reports each one as finished."""

from contextlib import suppress
from dataclasses import asdict
from time import time
from typing import Any

from .._journal.entries import Spent
from .._parts import RunParts
from .._usage import Refusals, Usage, count_request, is_summed
from ..events import CacheRefreshed, RequestFinished, RequestStarted
from .attempt import Attempt
from .failures import Transient
from .pricing import load_prices, price
from .reader import ReplyReader
from .request import Request

_USUAL_REFRESHES = 11  # where a read costs a tenth of plain input, which is the dearest


class Billing:
    """Turns one run's attempts into entries of its ledger. It owns whether prices are loaded."""

    def __init__(self, parts: RunParts) -> None:
        self._parts = parts
        self._has_prices = False

    async def load_prices(self) -> None:
        """Await this before an attempt, since charging cannot wait."""
        self._has_prices = self._has_prices or await load_prices(self._parts.loop)

    def charge_attempt(self, attempt: Attempt, error: BaseException | None) -> Spent:
        """Charge for as much of a reply as came."""
        message = attempt.reader.message
        usage, usd = self._cost(attempt.request, attempt.reader)
        spent = Spent(
            usage=usage,
            usd=usd,
            model=str(message.get("model") or attempt.request.model),
            request_id=attempt.request_id,
            duration=round(attempt.duration, 6),
            at=time(),
            refresh=attempt.request.is_refresh,
            queued=round(attempt.permit.queued, 6),
            error=_reason(error) if error else None,
            summed=is_summed(attempt.reader.wire_usage),
        )
        if spent.refresh:
            self._parts.ledger.charge(spent)
            if usage.total_tokens:
                self._parts.emitter.emit(CacheRefreshed, spent.model, usage, spent.duration, usd)
        elif error is None:
            self._charge(spent, message.get("id"), stop_reason=attempt.reader.stop_reason)
        else:
            self._charge(spent, message.get("id"), error=spent.error)
        return spent

    async def charge_middleware(self, model: str, usage: Usage) -> None:
        """Count tokens that middleware has used elsewhere, as one more request."""
        await self.load_prices()
        usd = None
        if self._has_prices:
            with suppress(ValueError):  # an unknown model
                usd = price(model, asdict(usage))
        spent = Spent(usage=usage, usd=usd, model=model, at=time())
        self._parts.emitter.emit(RequestStarted, model, 1)
        self._charge(spent, reply_id=None)
        self.require_price(spent)

    def price_of_miss(self, request: Request, tokens: int) -> float | None:
        """How much more it costs to write tokens to the cache than to read them."""
        is_hour = request.settings.cache_lifetime == 3600
        by_lifetime = {"ephemeral_1h_input_tokens": tokens if is_hour else 0}
        write = self._price(request, cache_creation_input_tokens=tokens, cache_creation=by_lifetime)
        read = self._price(request, cache_read_input_tokens=tokens)
        return None if write is None or read is None else write - read

    def refreshes_worth_a_miss(self, request: Request, *, tokens: int, cached: int) -> int:
        """How many refreshes of a request cost no more than losing its `cached` tokens would."""
        miss = self.price_of_miss(request, cached)
        refresh = self._price(request, cache_read_input_tokens=cached, input_tokens=tokens - cached)
        return int(miss / refresh) if miss and refresh else _USUAL_REFRESHES

    def _price(self, request: Request, **usage: object) -> float | None:
        if self._has_prices:
            with suppress(ValueError):  # an unknown model
                return price(request.model, usage, request.settings.params)
        return None

    def require_price(self, spent: Spent) -> None:
        """Raise `ValueError` if a budget in dollars covers a reply that has no price."""
        if spent.usd is None and self._parts.ledger.needs_prices:
            raise ValueError(
                f"No price is known for the reply of {spent.model!r}, so the budget cannot hold. "
                "Upgrade genai-prices, or budget tokens."
            )

    def _charge(
        self,
        spent: Spent,
        reply_id: str | None,
        *,
        stop_reason: str | None = None,
        error: str | None = None,
    ) -> None:
        self._parts.ledger.charge(spent)
        self._parts.emitter.emit(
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

    def _cost(self, request: Request, reader: ReplyReader) -> tuple[Usage, float | None]:
        counts = reader.wire_usage
        handovers = _handovers(reader) if counts.get("iterations") else ()
        usage = count_request(counts, handovers) if handovers else reader.usage
        if not self._has_prices:
            return usage, None
        refusal = None
        if reader.stop_reason == "refusal":
            refusal = _as_object(reader.message.get("stop_details"))
        params = request.settings.params
        try:
            return usage, price(request.model, counts, params, handovers=handovers, refusal=refusal)
        except (ValueError, TypeError, AttributeError):  # an unknown model, or damaged counts
            return usage, None


def _handovers(reader: ReplyReader) -> Refusals:
    """They say which of a reply's iterations are billed."""
    fallbacks = [block for block in reader.blocks if block["type"] == "fallback"]
    return [_as_object(block.get("trigger")).get("category") for block in fallbacks]


def _as_object(value: object) -> dict[str, Any]:
    """A damaged reply is charged too, so its fields may have any type."""
    return value if isinstance(value, dict) else {}


def _reason(error: BaseException) -> str:
    return error.reason if isinstance(error, Transient) else type(error).__name__
