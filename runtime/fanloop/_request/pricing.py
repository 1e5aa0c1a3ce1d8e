"""What a request costs at list prices. The rates are those of `genai-prices`."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from logging import WARNING
from operator import mul
from time import time
from types import MappingProxyType
from typing import Any

import anyio

from .._event_loop import EventLoop, Resource
from .._log import log
from .._usage import (
    Refusals,
    WireUsage,
    declined_iterations,
    fallback_model,
    is_billed_refusal,
    side_iterations,
    token_counts,
)

# Surcharges that genai-prices does not model. They multiply every rate for tokens, and each other.
_FAST_MODE = 2
_US_ONLY = 1.1
_HAS_FAST_MODE = re.compile(r"opus-(?!4-[0-7])|(fable|mythos)-(?!5(-1)?$)")
# The units of genai-prices. Its input includes the cache, and its writes those for an hour.
_UNITS = (
    "input_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "cache_read_tokens",
    "output_tokens",
    "web_searches",
)
_LOADING = Resource(lambda _: anyio.Lock())


def price(
    model: str,
    usage: WireUsage,
    fields: Mapping[str, Any] = MappingProxyType({}),
    *,
    handovers: Refusals = (),
    refusal: Mapping[str, Any] | None = None,
) -> float:
    """The list price of one request in US dollars, web searches included.

    Args:
        model: The model that was asked for. The reply's own `model` is not used, as a gateway may
            name a model as it likes.
        usage: The reply's `usage`, as far as it came.
        fields: The request's other fields. `speed`, `fallbacks` and `inference_geo` count where
            `usage` does not say what applied.
        handovers: The `trigger.category` of each `fallback` block in the reply.
        refusal: The reply's `stop_details`, if it ended in a refusal.

    Raises:
        ValueError: No price is known for a model, or it could not be worked out.
        ImportError: The `prices` extra is not installed.
    """
    has_iterations = bool(usage.get("iterations"))
    served_by = (has_iterations and fallback_model(usage)) or model
    speed = usage.get("speed") or _speed_asked_of(served_by, model, fields)

    tokens = 0.0
    if refusal is None or is_billed_refusal([usage], refusal.get("category")):
        tokens += _price_tokens(served_by, usage, speed)
    if has_iterations:
        for part in declined_iterations(usage, handovers):
            declined_by = part.get("model") or model
            tokens += _price_tokens(declined_by, part, _speed_asked_of(declined_by, model, fields))
        for part in side_iterations(usage):
            part_speed = speed if part["type"] == "compaction" else "standard"
            tokens += _price_tokens(part.get("model") or served_by, part, part_speed)
    if (usage.get("inference_geo") or fields.get("inference_geo")) == "us":
        tokens *= _US_ONLY

    searches = (usage.get("server_tool_use") or {}).get("web_search_requests")
    if not searches:
        return tokens
    return tokens + _look_up(served_by, (0, 0, 0, 0, 0, searches))


def _speed_asked_of(model: str, requested_model: str, fields: Mapping[str, Any]) -> str | None:
    """A fallback runs at its own entry's speed, or else at the request's if it can."""
    fallbacks = fields.get("fallbacks")
    if model != requested_model and isinstance(fallbacks, list | tuple):
        for entry in fallbacks:
            if entry.get("model") == model and "speed" in entry:
                return str(entry["speed"])
    speed = fields.get("speed")
    return speed if speed and _HAS_FAST_MODE.search(model) else None


def _price_tokens(model: str, part: WireUsage, speed: str | None) -> float:
    plain, output, read, written = token_counts(part)
    for_an_hour = (part.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    dollars = _look_up(model, (plain + read + written, written, for_an_hour, read, output, 0))
    return dollars * _FAST_MODE if speed == "fast" else dollars


async def load_prices(loop: EventLoop) -> bool:
    """Read the table of prices, once and in a thread. Says whether there are prices.

    After a failure to read them, the next call tries again.
    """
    if not _load.cache_info().currsize:
        async with loop.get(_LOADING):  # or each run of a burst would start a thread
            try:
                if not _load.cache_info().currsize:
                    await loop.run_in_thread(_load)
            except Exception as error:
                log(WARNING, "prices_not_loaded", error=repr(error))
                return False
    return _load() is not None


@cache
def _load() -> Any:
    try:
        import genai_prices
    except ModuleNotFoundError:
        return None
    # The library imports more of itself for its first price, which must not happen on the loop.
    with suppress(LookupError):
        usage = genai_prices.Usage(input_tokens=2, cache_read_tokens=1, output_tokens=1)
        genai_prices.calc_price(usage, "claude-sonnet-4-5", provider_id="anthropic")
    return genai_prices


def _look_up(model: str, counts: Sequence[int]) -> float:
    """The price of so many of each of `_UNITS`.

    A look-up in the library takes as long as a tenth of a round, so its rates are kept.
    """
    rates = _flat_rates(model, time() // 3600)
    if rates is None:
        return _calculate(model, dict(zip(_UNITS, counts, strict=True)))
    return float(sum(map(mul, rates, counts)))


@lru_cache(maxsize=1024)
def _flat_rates(model: str, hour: float) -> list[float] | None:
    """What one more of each unit costs in this hour, or `None` if that depends on the amount."""

    def rates_at(amount: int) -> dict[str, float]:
        # The first two leave room for one more `amount` of the units that they include.
        units = dict.fromkeys(_UNITS, amount)
        units |= {"input_tokens": 8 * amount, "cache_write_tokens": 3 * amount}
        base = _calculate(model, units)
        more = {unit: {**units, unit: units[unit] + amount} for unit in units}
        return {unit: (_calculate(model, more[unit]) - base) / amount for unit in units}

    few = rates_at(100)
    many = rates_at(1_000_000)
    is_flat = all(math.isclose(few[unit], many[unit], abs_tol=1e-12) for unit in few)
    return [round(many[unit], 15) for unit in _UNITS] if is_flat else None


def _calculate(model: str, units: Mapping[str, int]) -> float:
    genai_prices = _load()
    if genai_prices is None:
        raise ImportError("Budget(usd=...) needs prices: install fanloop with its `prices` extra.")
    provider = "aws" if "anthropic." in model else "anthropic"
    try:
        found = genai_prices.calc_price(genai_prices.Usage(**units), model, provider_id=provider)
    except LookupError:
        raise ValueError(
            f"No price is known for {model!r}. Upgrade genai-prices, or budget tokens."
        ) from None
    except Exception as error:
        raise ValueError(f"The price of {model!r} could not be worked out: {error!r}") from error
    return float(found.total_price)
