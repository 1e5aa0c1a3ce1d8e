"""An agent's grouped settings. docs/reference.md gives each in full."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ._usage import billed_parts, count_request


def require_at_least(least: float, **values: Any) -> None:
    """Refuse settings below `least`, which is 0.001 for a time that must be positive. `None` passes."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | float) and value >= least):
            raise ValueError(f"{name} must be a number of at least {least}, not {value!r}.")


def _check_numbers(settings: Any, may_be_zero: Container[str]) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.type in (int, float):
            if not isinstance(value, int | field.type):
                kind = (
                    "a whole number" if field.type is int else "a number, or math.inf for no limit"
                )
                raise ValueError(f"{field.name} must be {kind}, not {value!r}.")
            require_at_least(
                0 if field.name in may_be_zero else 1 if field.type is int else 0.001,
                **{field.name: value},
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """Bounds that keep a run's memory and time finite. Times are seconds."""

    result_chars: int = 200_000
    round_chars: int = 500_000
    tool_input_chars: int = 4_000_000
    tool_input_depth: int = 64
    stream_event_bytes: int = 48_000_000
    reply_bytes: int = 128_000_000
    idle_timeout: float = 300
    reply_timeout: float = 3600
    event_buffer: int = 1024
    consumer_timeout: float = 120
    cleanup_grace: float = 2
    threads: int = 128
    subagent_depth: int = 8
    repairs: int = 2
    compactions: int = 2

    def __post_init__(self) -> None:
        _check_numbers(self, ("repairs", "compactions"))


@dataclass(frozen=True, kw_only=True, slots=True)
class Retry:
    """How a failed model request is tried again. It replaces the SDK client's own retries."""

    attempts: int = 8
    first_delay: float = 0.25
    max_delay: float = 8
    max_retry_after: float = 60
    fallback_models: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_numbers(self, ("first_delay", "max_delay", "max_retry_after"))
        if isinstance(self.fallback_models, str):
            raise TypeError(f"fallback_models takes a list: [{self.fallback_models!r}].")


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """What one run may spend, its sub-agents included.

    With `last_answer`, a run that reaches a budget or `max_rounds` asks once more, without tools, before it raises.
    """

    tokens: int | None = None
    seconds: float | None = None
    usd: float | None = None
    last_answer: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, tokens=self.tokens, seconds=self.seconds, usd=self.usd)


def price(model: str, usage: dict[str, Any]) -> float:
    """The list price of one request in US dollars. Raises `ValueError` for a model with no known price."""
    try:
        import genai_prices
    except ImportError as error:
        raise ImportError(
            "Budget(usd=...) needs prices: install fanloop with its `prices` extra."
        ) from error
    total = 0.0
    for part in billed_parts(usage):
        name, counted = part.get("model") or model, count_request({**part, "iterations": None})
        tokens = genai_prices.Usage(
            input_tokens=counted.total_tokens - counted.output_tokens,
            output_tokens=counted.output_tokens,
            cache_read_tokens=counted.cache_read_input_tokens,
            cache_write_tokens=counted.cache_creation_input_tokens,
            cache_write_1h_tokens=(part.get("cache_creation") or {}).get(
                "ephemeral_1h_input_tokens"
            ),
            web_searches=(part.get("server_tool_use") or {}).get("web_search_requests"),
        )
        try:
            provider = "aws" if "anthropic." in name else "anthropic"
            total += float(genai_prices.calc_price(tokens, name, provider_id=provider).total_price)
        except LookupError:
            raise ValueError(
                f"No price is known for {name!r}. Upgrade genai-prices, or budget tokens."
            ) from None
    return total
