"""What a store tells of its conversations and its queues without reading a journal."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from .._journal.entries import WaitsFor
from ._catalog import Listed, TurnStatus

_LATEST = datetime(9999, 6, 1, tzinfo=UTC).timestamp()  # a `datetime` cannot be much later


class Wait(NamedTuple):
    """A kind of wait, as in `PendingCall.kind`, and the tool whose calls wait so."""

    kind: WaitsFor
    tool: str


@dataclass(frozen=True, slots=True)
class Summary:
    """A stored conversation, and where its last turn stands.

    Attributes:
        updated: When its journal last changed.
        entries: How many entries its journal has.
        status: As `Conversation.status`, but `queued`, `running` or `sleeping` if somebody is to
            carry the turn on. It is `paused` while a call waits, though others may still run.
        usd: What all its requests have cost, or `None` if one of them has no known price.
        error: As `Conversation.error`.
        waits_for: What its pending calls wait for, those of sub-agents too, unless it is queued.
        wakes_at: When a turn that sleeps, or whose wait has a deadline, goes on by itself.
        queue: The queue that last had it, or `None` if `Runs` has never worked on it.
    """

    id: str
    updated: datetime
    entries: int
    status: TurnStatus
    usd: float | None
    error: str | None
    waits_for: tuple[Wait, ...]
    wakes_at: datetime | None
    queue: str | None


@dataclass(frozen=True, slots=True)
class QueueSummary:
    """How many turns of a queue have each status.

    Attributes:
        oldest_wait: The seconds for which the oldest queued turn has been due, or 0 without one.
        rate_limited: How many of the running turns wait for a rate limit, or have a sub-agent that
            does. Workers count them every second, except those of Temporal, which report none.
    """

    name: str
    queued: int = 0
    running: int = 0
    sleeping: int = 0
    oldest_wait: float = 0
    rate_limited: int = 0


def summary_of(row: Listed) -> Summary:
    waits = row.waits if row.status != "queued" else None  # they may have been decided since
    return Summary(
        id=row.id.decode(errors="surrogatepass"),
        updated=datetime.fromtimestamp(row.updated, UTC),
        entries=row.length,
        status=row.status,
        usd=row.usd,
        error=row.error,
        waits_for=tuple(Wait(*pair) for pair in msgspec.json.decode(waits or "[]")),
        wakes_at=None
        if row.wakes is None
        else datetime.fromtimestamp(min(row.wakes, _LATEST), UTC),
        queue=row.queue,
    )
