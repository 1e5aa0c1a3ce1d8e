"""Reads from a journal's entries where each turn's time and money went, for a transcript."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..transcript import Span
from . import entries

_ATTEMPTS = ("admission", "request")  # the kinds of span with which an attempt begins


def cost_of(spent: entries.Spent) -> float | None:
    """A request that used no tokens is free, even if its model has no known price."""
    return spent.usd if spent.usage.total_tokens else 0.0


def add_costs(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def total_cost(recorded: Iterable[entries.Entry]) -> float | None:
    """What the requests in these entries cost, or `None` if one has no known price."""
    usd: float | None = 0.0
    for entry in recorded:
        if isinstance(entry, entries.Spent):
            usd = add_costs(usd, cost_of(entry))
        elif isinstance(entry, entries.Reply) and entry.usage and entry.usage.total_tokens:
            return None  # format 1 recorded no prices
    return usd


def extend_spans(spans: list[Span], entry: entries.Entry) -> None:
    """Add what an entry records to the spans of its turn."""
    match entry:
        case entries.Ended() | entries.Input(source="prompt") if entry.at:
            _end_sleep(spans, entry.at)
    for span in _spans_of(entry):
        _end_sleep(spans, span.time)
        last = spans[-1] if spans else None
        if last and _is_retried(last) and span.kind in _ATTEMPTS:
            failed = last.time + last.duration
            spans.append(Span(kind="retry", time=failed, duration=max(span.time - failed, 0)))
        spans.append(span)


def _end_sleep(spans: list[Span], at: float) -> None:
    """A sleep is recorded as it was planned, and whatever follows may have cut it short."""
    if spans and spans[-1].kind == "sleep":
        sleep = spans[-1]
        spans[-1] = replace(sleep, duration=min(sleep.duration, max(at - sleep.time, 0)))


def _is_retried(span: Span) -> bool:
    """Whether it is an attempt that failed. One that a stop cut short has no wait after it."""
    return span.kind == "request" and span.error not in (None, "CancelledError", "Cancelled")


def _spans_of(entry: entries.Entry) -> Iterator[Span]:
    match entry:
        case entries.Spent(call_id=None) if entry.at:
            sent = entry.at - entry.duration
            if entry.queued:
                yield Span(kind="admission", time=sent - entry.queued, duration=entry.queued)
            yield Span(
                kind="refresh" if entry.refresh else "request",
                time=sent,
                duration=entry.duration,
                error=entry.error,
                usd=cost_of(entry),
            )
        case entries.Waited():
            yield Span(kind="queue", time=entry.at - entry.seconds, duration=entry.seconds)
        case entries.Slept():
            yield Span(
                kind="sleep",
                time=entry.at,
                duration=entry.seconds,
                error=entry.error,
                message=entry.message,
            )
        case entries.Ended(outcome="failed") if entry.at:
            yield Span(
                kind="failure", time=entry.at, duration=0, error=entry.error, message=entry.message
            )
