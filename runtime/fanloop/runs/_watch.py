"""One watcher: where it is among a turn's events, and how it catches up.

A watcher holds no buffer and no lease, so a slow one costs its turn nothing.
"""

import re
from collections.abc import AsyncGenerator

from ..events import Event
from ..stores import Store
from ..stores._turn_store import StoredTurn, TurnStore
from ._batches import Batch
from ._feed import Channel, Feed
from ._reading import read_batches, read_conversation, require_turn
from ._reconcile import count_unrecorded
from ._snapshot import TurnSnapshot

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


def cursor_at(key: int, position: int) -> str:
    """The key keeps a cursor from fitting a new conversation under a deleted one's id."""
    return f"{key}-{position}"


async def watch(
    store: Store, id: str, after: str | None
) -> AsyncGenerator[tuple[str, Event | TurnSnapshot]]:
    """What `Runs.watch` does. Wherever the events have a gap, a snapshot bridges it."""
    turns = store.turns
    turn = await require_turn(turns, id)
    position = _first_position(turn, after)
    while True:
        if position is None:
            turn, position, snapshot = await _take_snapshot(store, id)
            yield cursor_at(turn.key, position), snapshot
        if position == turn.head and not turn.is_active:
            return
        earliest_stop = _earliest_stop(turn, position)
        with turns.service(Feed).channel(turn.key, turn.head) as channel:
            while batches := await _next_batches(turns, turn.key, channel, position):
                for batch in batches:
                    for event in batch.events[position - batch.start :]:
                        position += 1
                        yield cursor_at(turn.key, position), event
                    if batch.stops and position >= earliest_stop:
                        return
        position = None


def _first_position(turn: StoredTurn, after: str | None) -> int | None:
    """Where a watcher begins, or `None` if events cannot tell it where the turn stands."""
    if after is None:
        # A conversation can also be changed through `store.open`, which leaves no events.
        events_tell_all = turn.length == turn.entries and turn.first < turn.head
        return turn.first if turn.is_active or events_tell_all else None
    match = _CURSOR.fullmatch(after)
    if match is None:
        raise ValueError(f"after takes a cursor that watch() gave, not {after[:50]!r}.")
    key, position = map(int, match.groups())
    return position if key == turn.key and position <= turn.head else None


def _earliest_stop(turn: StoredTurn, position: int) -> int:
    """A watcher goes past the pauses that were over when it came, but not into a later turn."""
    if position < turn.first:
        return position
    return turn.head + 1 if turn.is_active else turn.head


async def _next_batches(turns: TurnStore, key: int, channel: Channel, position: int) -> list[Batch]:
    """Wait for the batches that follow `position`. There are none if they have been pruned."""
    while channel.head <= position:
        if channel.error:
            raise channel.error
        await channel.changed()
    batches = []
    for batch in channel.batches_after(position) or await read_batches(turns, key, position):
        if batch.start > position:
            break
        batches.append(batch)
        position = batch.end
    if batches and batches[-1].stops:
        await turns.service(Feed).released(key)
    return batches


async def _take_snapshot(store: Store, id: str) -> tuple[StoredTurn, int, TurnSnapshot]:
    """The turn, a snapshot, and the position from which events add to that snapshot."""
    turns = store.turns
    turn = await require_turn(turns, id)
    while True:
        before = turn
        conversation = await read_conversation(store, id, turn)
        turn = await require_turn(turns, id)
        is_same_turn = (turn.key, turn.first) == (before.key, before.first)
        if is_same_turn and (turn.is_active or turn == before):
            break
    position = turn.head
    if turn.is_active:
        events = _events_up_to(turn.head, await read_batches(turns, turn.key, turn.first))
        position -= count_unrecorded(events, conversation.turn.journal.entries)
    snapshot = TurnSnapshot(
        status=conversation.status,
        error=conversation.error,
        pending=tuple(conversation.pending),
        items=tuple(conversation.transcript()),
    )
    return turn, position, snapshot


def _events_up_to(position: int, batches: list[Batch]) -> list[Event]:
    """The events that lead up to `position` without a gap."""
    unbroken = []
    for batch in reversed(batches):
        if batch.end == position:
            unbroken.append(batch)
            position = batch.start
    return [event for batch in reversed(unbroken) for event in batch.events]
