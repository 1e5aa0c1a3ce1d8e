"""Compares a turn's events with its journal.

Events are stored before the entries that they lead to, so they may be ahead of the journal. Only
a failover leaves them behind it. An event's stamp is the journal's position when it happened. So
the event came before the entry with the index `i` if its stamp is at most `i`, whatever any clock
says.
"""

import os
from collections.abc import Iterable, Sequence
from time import time

from msgspec.structs import replace

from .. import Usage
from .._journal.entries import CallResult, Entry, Reply, unnest
from ..events import Event, ReplyDiscarded, RunFinished, SubagentEvent
from ._batches import Batch
from ._cursors import Cursor, Unstored

_Path = tuple[str, ...]  # the ids of the calls that lead to a sub-agent
_WORKER_LOST = "its worker was lost"
PARTS_OF_A_REPLY = {
    "text_delta",
    "thinking_delta",
    "tool_input_delta",
    "server_tool_started",
    "partial_output",
}


def last_recorded(batches: Sequence[Batch], last_reply: int) -> Cursor | None:
    """The place in unbroken `batches` after which no event came before the journal's last reply."""
    for batch in reversed(batches):
        for index, stamp in reversed(list(enumerate(batch.stamps))):
            if stamp <= last_reply or not batch.author:
                return Cursor(batch.key, batch.start + index + 1, batch.author, stamp)
    return Cursor(batches[0].key, batches[0].start) if batches else None


def lacks_stamps(batches: Sequence[Batch]) -> bool:
    """Whether the batches end within a run of format 2, which cannot be matched to its journal."""
    if not batches or batches[-1].author:
        return False
    return batches[-1].events[-1].type != "run_finished"


def lacks_events(batches: Sequence[Batch], entries: Sequence[Entry], *, since: int) -> bool:
    """Whether the journal ends with a reply or a result that no stored event tells of.

    After a failover, a holder stores its lost entries again, but not their events.

    Args:
        since: The events of the entries before this position are known to be stored.
    """
    finished_calls = set()
    finished_requests: dict[_Path, int] = {}  # the stamp of each agent's last
    for batch in batches:
        for outer, stamp in zip(batch.events, batch.stamps, strict=True):
            path, event = _unwrap(outer)
            since = max(since, stamp)
            if event.type == "tool_finished":
                finished_calls.add(event.call_id)
            elif event.type == "request_finished" and event.stop_reason:
                finished_requests[path] = stamp
    replies = last_replies(entries[:since])
    for index, (path, entry) in enumerate(map(unnest, entries[since:]), since):
        if isinstance(entry, CallResult) and entry.id not in finished_calls:
            return True
        if isinstance(entry, Reply):
            if finished_requests.get(path, -1) <= replies.get(path, -1):
                return True
            replies[path] = index
    return False


def closing_events(batches: Sequence[Batch], entries: Sequence[Entry]) -> list[Event]:
    """What a run whose process died has left unsaid: which text is lost, and that it has ended."""
    replies = last_replies(entries)
    lost: dict[tuple[str, int], tuple[_Path, Event]] = {}  # by run and round
    latest: dict[_Path, Event] = {}
    for batch in batches:
        for outer, stamp in zip(batch.events, batch.stamps, strict=True):
            path, event = _unwrap(outer)
            latest[path] = event
            if event.type in PARTS_OF_A_REPLY and stamp > replies.get(path, -1):
                lost[event.run_id, event.round] = path, event
            elif event.type == "reply_discarded":
                lost.pop((event.run_id, event.round), None)
    if not batches:
        return []

    closing: list[Event] = []
    for path, part in lost.values():
        seq = latest[path].seq + 1
        discarded = ReplyDiscarded(part.run_id, seq, part.round, time(), _WORKER_LOST, None)
        closing.append(_wrap(discarded, path, latest))
    last = batches[-1].events[-1]
    if last.type != "run_finished":
        closing.append(replace(finish_without_a_run(), run_id=last.run_id, round=last.round))
    return [replace(event, seq=last.seq + n) for n, event in enumerate(closing, 1)]


def withdrawing_events(lost: Unstored, following: Batch) -> list[Event]:
    """As `closing_events`, for one watcher's events that died unstored.

    `following` has taken their place, and closes their run if the store knew of that run.
    """
    events: list[Event] = []
    if lost.has_reply:
        events.append(ReplyDiscarded(lost.run_id, 0, lost.round, time(), _WORKER_LOST, None))
    if following.events[0].run_id != lost.run_id:
        events.append(replace(finish_without_a_run(), run_id=lost.run_id, round=lost.round))
    return events


def has_progress(entries: Iterable[Entry]) -> bool:
    """Whether a call has succeeded in `entries`, be it a sub-agent's."""
    inner = (entry for _, entry in map(unnest, entries))
    return any(isinstance(entry, CallResult) and not entry.is_error for entry in inner)


def last_replies(entries: Iterable[Entry]) -> dict[_Path, int]:
    """The index of the last reply of the agent, and of each sub-agent."""
    numbered = enumerate(map(unnest, entries))
    return {path: index for index, (path, entry) in numbered if isinstance(entry, Reply)}


def finish_without_a_run() -> RunFinished:
    """The last event that a watcher gets where no run is there to give it."""
    return RunFinished(
        run_id="run_" + os.urandom(12).hex(),
        seq=0,
        round=0,
        time=time(),
        outcome="suspended",
        usage=Usage(),
        duration=0,
        error=None,
        exception=None,
    )


def _following(event: Event) -> tuple[str, int, int, float]:
    """The first four fields of the next event of the same run."""
    return event.run_id, event.seq + 1, event.round, time()


def _unwrap(event: Event) -> tuple[_Path, Event]:
    path: _Path = ()
    while isinstance(event, SubagentEvent):
        path += (event.call_id,)
        event = event.event
    return path, event


def _wrap(event: Event, path: _Path, latest: dict[_Path, Event]) -> Event:
    for depth in reversed(range(len(path))):
        event = SubagentEvent(*_following(latest.get(path[:depth], event)), path[depth], event)
    return event
