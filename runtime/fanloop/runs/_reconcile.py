"""Compares a turn's events with its journal.

Events are stored before the entries that they lead to, so they may be ahead of the journal but
never behind it. A run stamps both from one clock, which tells how far ahead they are.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import takewhile
from time import time

from msgspec.structs import replace

from .. import Usage
from .._journal.entries import Entry, Nested, Reply
from ..events import Event, ReplyDiscarded, RunFinished, SubagentEvent

_Path = tuple[str, ...]  # the ids of the calls that lead to a sub-agent
_PARTS_OF_A_REPLY = {
    "text_delta",
    "thinking_delta",
    "tool_input_delta",
    "server_tool_started",
    "partial_output",
}


def count_unrecorded(events: Sequence[Event], entries: Sequence[Entry]) -> int:
    """How many of `events` came after the journal's last reply."""
    replied = _last_replies(entries).get((), 0)
    return len(list(takewhile(lambda event: event.time > replied, reversed(events))))


def closing_events(events: Sequence[Event], entries: Sequence[Entry]) -> list[Event]:
    """What a run whose process died has left unsaid: which text is lost, and that it has ended."""
    drafts: dict[_Path, Event] = {}
    latest: dict[_Path, Event] = {}
    for outer in events:
        path, event = _unwrap(outer)
        latest[path] = event
        if event.type in _PARTS_OF_A_REPLY:
            drafts[path] = event
        elif event.type in ("reply_discarded", "round_finished"):
            drafts.pop(path, None)
    last = latest.get(())
    if last is None or last.type == "run_finished":
        return []

    replies = _last_replies(entries)
    closing: list[Event] = []
    for path, draft in drafts.items():
        if draft.time > replies.get(path, 0):
            reason = "its worker was lost"
            discarded: Event = ReplyDiscarded(*_following(latest[path]), reason, retry_in=None)
            closing.append(_wrap(discarded, path, latest))
    finished = replace(finish_without_a_run(), run_id=last.run_id, round=last.round)
    return [replace(event, seq=last.seq + n) for n, event in enumerate([*closing, finished], 1)]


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


def _last_replies(entries: Iterable[Entry]) -> dict[_Path, float]:
    """When the agent and each sub-agent last had a reply recorded."""
    times = {}
    for entry in entries:
        path: _Path = ()
        while isinstance(entry, Nested):
            path += (entry.id,)
            entry = entry.entry
        if isinstance(entry, Reply):
            times[path] = entry.at
    return times
