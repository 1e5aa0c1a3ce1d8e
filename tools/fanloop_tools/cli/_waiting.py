"""Finds and draws the calls that wait in a store, each with the time since which it has."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from time import time
from typing import NamedTuple

from rich.console import Console

from fanloop import PendingCall, StoreError
from fanloop.runs import Runs
from fanloop.stores import Store, Summary
from fanloop.transcript import CallItem, Item

from ._pauses import full_name
from ._summaries import draw_table
from ._text import duration, exact, quoted


class Waiting(NamedTuple):
    """A pending call of the conversation `id`. Steering changes a conversation, but not `since`."""

    id: str
    since: datetime
    call: PendingCall


async def find_waiting(
    store: Store, prefix: str, kinds: Sequence[str]
) -> tuple[list[Waiting], list[StoreError]]:
    """The calls of these kinds, the longest to wait first, and an error for each damaged journal.

    Only the journals that may have such calls are read.
    """
    found = []
    damage = []
    for summary in await store.list(prefix, status=["paused", "queued", "failed", "cancelled"]):
        is_known = summary.status != "queued"  # the summary of a queued turn names no waits
        if is_known and not any(wait.kind in kinds for wait in summary.waits_for):
            continue
        try:
            with suppress(KeyError):  # it was deleted meanwhile
                found += [each for each in await _read(store, summary) if each.call.kind in kinds]
        except StoreError as error:
            await store.list(limit=1)  # it raises if the whole store has failed
            damage.append(error)
    return sorted(found, key=lambda each: each.since), damage


async def _read(store: Store, summary: Summary) -> list[Waiting]:
    conversation = await Runs(store, None).read(summary.id)
    calls = _calls(conversation.transcript())
    began = {call.id: call.waits[-1].time for call in calls if call.waits}
    found = []
    for call in conversation.pending:
        since = began.get(call.call_id) or summary.updated.timestamp()  # old formats have no times
        found.append(Waiting(summary.id, datetime.fromtimestamp(since, UTC), call))
    return found


def draw_waiting(console: Console, waiting: Sequence[Waiting]) -> None:
    """An input is shown whole, since somebody may approve it on this alone."""
    if not waiting:
        console.out("No waiting call matches.")
        return
    now = time()
    rows = [
        (
            quoted(id),
            quoted(call.id),
            call.kind,
            duration(max(now - since.timestamp(), 0)),
            "never" if call.expires_at is None else duration(max(call.expires_at - now, 0)),
            describe_call(call),
        )
        for id, since, call in waiting
    ]
    heads = ("id", "call", "kind", "waited", "expires in", "what")
    draw_table(console, heads, rows, [""] * len(rows))


def describe_call(call: PendingCall) -> str:
    """Its tool and its input, and then its question or what its tool has said of the job."""
    info = "" if call.info is None else f", info: {exact(call.info)}"
    return f"{full_name(call)} {exact(call.input)}{info}"


def _calls(items: Sequence[Item]) -> Iterator[CallItem]:
    for item in items:
        if item.type == "call":
            yield item
            yield from _calls(item.subagent)
