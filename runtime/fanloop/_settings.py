"""An agent's grouped settings. Each is frozen, and checks its values when it is made."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, fields
from typing import Any

DEFAULT_ATTEMPTS = 28  # with the default delays, these last a little over two minutes
_SHORTEST_TIME = 0.001


def require_at_least(least: float, **values: Any) -> None:
    """Refuse settings below `least`, which is 0.001 for a time that must be positive.

    `None` passes.
    """
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | float) and value >= least):
            raise ValueError(f"{name} must be a number of at least {least}, not {value!r}.")


def check_standing(priority: object, tenant: object) -> None:
    """Refuse a priority or a tenant that could not be ordered by, or stored."""
    if type(priority) is not int:
        raise TypeError(f"priority takes a whole number, not {priority!r}.")
    if abs(priority) >= 2**31:
        raise ValueError(f"priority must be within 32 bits, not {priority}.")
    if not isinstance(tenant, str | None):
        raise TypeError(f"tenant takes a str, not {type(tenant).__name__}.")
    if tenant is not None and not (tenant.isprintable() and 0 < len(tenant) <= 500):
        raise ValueError("tenant takes a name of 1 to 500 printable characters.")


def _check_numbers(settings: Any, *, may_be_zero: Container[str]) -> None:
    """Refuse an `int` or `float` field that has another type, or is not positive."""
    for field in fields(settings):
        least: float
        if field.type is int:
            expected = "a whole number"
            least = 1
        elif field.type is float:
            expected = "a number, or math.inf for no limit"
            least = _SHORTEST_TIME
        else:
            continue
        value = getattr(settings, field.name)
        if not isinstance(value, int | field.type):
            raise ValueError(f"{field.name} must be {expected}, not {value!r}.")
        require_at_least(0 if field.name in may_be_zero else least, **{field.name: value})


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """Bounds that keep a run's memory and time finite. Times are seconds.

    Attributes:
        result_chars: A longer tool result is cut in the middle.
        round_chars: The same, for a round's results together. The last to finish are cut most.
        tool_input_chars: A call with a longer input gets an error result, and does not run.
        tool_input_depth: The same, for an input that is nested more deeply.
        stream_event_bytes: A larger event in the model's stream raises `LimitReached`.
        reply_bytes: The same, for a whole stream.
        idle_timeout: A request is retried when no bytes have come for this long.
        reply_timeout: A request is retried when its reply takes longer.
        event_buffer: The run waits for its consumer when this many events are unread.
        consumer_timeout: It raises `LimitReached` after waiting this long.
        cleanup_grace: How long a round waits for a cancelled tool to clean up.
        threads: How many sync calls run at once, across the runs of an event loop.
        subagent_depth: How deeply runs may nest inside calls.
        repairs: How often the model is asked again after an invalid or cut-off reply.
        compactions: How many summaries in a row may precede `ContextOverflow`.
        compact_at: Summarise before a request of more tokens than this. By default, a summary
            comes only when the API says that a request is too large. The size is the API's last
            count, plus an estimate for what has come since. A summary that is cut off is asked for
            again. If it still fails, the run logs `summary_failed` and sends the whole history.
    """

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
    compact_at: int | None = None

    def __post_init__(self) -> None:
        _check_numbers(self, may_be_zero=("repairs", "compactions"))
        require_at_least(1, compact_at=self.compact_at)


@dataclass(frozen=True, kw_only=True, slots=True)
class Retry:
    """How a failed model request is tried again. It replaces the SDK client's own retries.

    The API's `error_code` decides what a failure means, and its wording counts only where there is
    no code. An error inside a 200 response counts as the status that its code or type stands for.

    After ten failures in a row on one key and model, retries go one at a time. A new run still
    tries for itself, and a waiting one gives up at about the time that it would alone. One that
    has a fallback then takes it after one overload of its own.

    Attributes:
        attempts: For each request and model, the first included. The default rides out about two
            minutes of outage. Of the default number, only eight may be costly: a reply that broke
            off with 1,000 tokens or more billed, a timeout, or a `retry-after` of over twice
            `max_delay`. Only three may meet an error of no known kind, or a body that is no reply,
            such as a web page. Waiting at a rate limit uses up none, and nor does replacing a
            pooled connection that has gone stale.
        first_delay: Seconds before the first retry. Each later delay is twice the last, and jitter
            takes off up to half.
        max_delay: The delay grows no further than this.
        max_retry_after: The cap on a server's `retry-after`, which can only lengthen the delay. One
            of an hour or more that is also over this cap ends that model's attempts at once.
        fallback_models: The next takes over for the rest of the run, after three overloads in a row
            or the last attempt.
    """

    attempts: int = DEFAULT_ATTEMPTS
    first_delay: float = 0.25
    max_delay: float = 8
    max_retry_after: float = 60
    fallback_models: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_numbers(self, may_be_zero=("first_delay", "max_delay", "max_retry_after"))
        if isinstance(self.fallback_models, str):
            raise TypeError(f"fallback_models takes a list: [{self.fallback_models!r}].")


@dataclass(frozen=True, kw_only=True, slots=True)
class Budget:
    """What one turn may spend, its sub-agents included. Past that, a run raises `LimitReached`.

    It holds across pauses and crashes. A resume after `LimitReached` gets a fresh allowance.

    After a fallback on the server, each model is priced at its own rates. A refusal before any
    output is free, unless the API bills its category.

    Attributes:
        tokens: Input, output and cache tokens together. Checked before every attempt.
        seconds: The time for which runs work on it. It interrupts whatever is running.
        usd: Dollars at list prices, which need the `prices` extra. Checked before every attempt.
            Every model must have a known price, fallbacks and those of sub-agents too.
        last_answer: On reaching a budget or `max_rounds`, ask once more, without tools, before
            raising. That request is outside the budget. Its reply is the `text` of the error's
            `result`, and its `output` if it is valid.
    """

    tokens: int | None = None
    seconds: float | None = None
    usd: float | None = None
    last_answer: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, tokens=self.tokens, seconds=self.seconds, usd=self.usd)
