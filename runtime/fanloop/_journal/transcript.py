"""Reads a journal's entries as a transcript: all that was said and done, without our own notes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from msgspec import to_builtins

from ..transcript import CallItem, CallState, CallWait, EndItem, Item, ReplyItem, Span, UserItem
from . import entries
from .content import (
    SERVER_CALLS,
    Block,
    Message,
    citations_of,
    is_result,
    reply_text,
    reports_error,
)
from .importing import OPENING, ORPHAN_LABEL, UNKNOWN_OUTCOME
from .spans import add_costs, cost_of, extend_spans
from .stops import OwnStop
from .writable import WritableJournal

# Version 1 has no `failure`, and neither has an imported result, so their words must tell.
_STATES_BY_WORDING: dict[str, CallState] = {
    UNKNOWN_OUTCOME: "unknown",
    "The call was interrupted": "unknown",
    "Not run:": "not_run",
    "Timed out after": "timeout",
    "Denied by the user": "denied",
}
_OPEN_STATES = ("requested", "waiting", "started", "interrupted")


def read_transcript(journal_entries: Iterable[entries.Entry]) -> list[Item]:
    reader = _Reader()
    for entry in journal_entries:
        reader.read(entry)
    return reader.finish()


class _Reader:
    """Owns the items so far. It replays the journal beside them, to number the turns as it does."""

    def __init__(self) -> None:
        self._journal = WritableJournal()
        self._items: list[Item] = []
        self._turn_starts: list[int] = []
        self._call_places: dict[str, int] = {}
        self._nested: dict[str, dict[str, list[entries.Entry]]] = defaultdict(dict)
        self._request_duration: float | None = None
        self._spans: dict[int, list[Span]] = defaultdict(list)  # by the index of their turn
        self._queued_at: dict[str | None, float] = {}  # by the id of a prompt that waits
        self._reply_usd: float | None = 0.0  # of the requests since the last reply or prompt

    def read(self, entry: entries.Entry) -> None:
        if isinstance(entry, entries.Nested):
            self._nested[entry.id].setdefault(entry.key, []).append(entry.entry)
            return
        self._journal.add(entry)
        turns = len(self._journal.turns)
        if turns < len(self._turn_starts):
            del self._items[self._turn_starts[turns] :]
            for turn in range(turns, len(self._turn_starts)):
                self._spans.pop(turn, None)
            del self._turn_starts[turns:]
        self._account_for(entry)

        match entry:
            case entries.Input(source="prompt"):
                self._turn_starts.append(len(self._items))
                self._add_words(entry.content, "prompt", entry.id, entry.at)
            case entries.Input(source="steering") | entries.Steering():
                self._add_words(entry.content, "steering", entry.id, entry.at)
            case entries.Spent(call_id=None):
                self._request_duration = entry.duration or None
            case entries.Reply() if entry.content and entry.stop_reason != OwnStop.INVALID:
                self._add_reply(entry.content, entry.stop_reason, entry.at)
            case entries.Waiting():
                self._update(entry.id, state="waiting", waits_for=entry.kind)
            case entries.Verdict():
                self._update(entry.id, state="requested" if entry.approved else "denied")
                if entry.input is not None:
                    self._update(entry.id, input=entry.input)
            case entries.Answered(early=False):
                self._update(entry.id, state="started")
            case entries.Started():
                self._update(entry.id, state="started", time=entry.at or None)
            case entries.Backgrounded():
                waits_for = self._call(entry.id).waits_for
                self._update(entry.id, in_background=True, waits_for=waits_for)
            case entries.Suspended():
                self._update(entry.id, state="interrupted")
            case entries.CallResult():
                self._close(entry)
            case entries.Restart(reason="import"):
                for message in entry.messages:
                    self._add_imported(message)
            case entries.Ended():
                ending = EndItem(
                    outcome=entry.outcome,
                    error=entry.error,
                    message=entry.message,
                    time=entry.at or None,
                )
                self._items.append(ending)
            case entries.Resumed():
                self._forget_ending()

    def finish(self) -> list[Item]:
        items = []
        for item in self._items:
            if isinstance(item, CallItem) and item.id in self._nested:
                inner = [
                    i for each in self._nested[item.id].values() for i in read_transcript(each)
                ]
                is_closed = item.content is not None
                item = replace(item, subagent=tuple(map(_closed, inner) if is_closed else inner))
            elif isinstance(item, UserItem) and item.source == "prompt":
                item = replace(item, spans=tuple(self._spans[item.turn]))
            items.append(item)
        return items

    def _account_for(self, entry: entries.Entry) -> None:
        """Note what an entry says of time and money."""
        extend_spans(self._spans[len(self._turn_starts) - 1], entry)
        match entry:
            case entries.Queued():
                self._queued_at[entry.id] = entry.at
            case entries.Input(source="prompt"):
                self._reply_usd = 0.0
                if since := self._queued_at.pop(entry.id, None):
                    busy = Span(kind="busy", time=since, duration=max(entry.at - since, 0))
                    self._spans[len(self._turn_starts)].append(busy)
            case entries.Spent(call_id=None):
                self._reply_usd = add_costs(self._reply_usd, cost_of(entry))
            case entries.Spent(call_id=str(call_id)) if call_id in self._call_places:
                self._amend(call_id, usd=add_costs(self._call(call_id).usd, cost_of(entry)))
            case entries.Waiting() if entry.at:
                self._end_wait(entry.id, entry.at, by=None)
                wait = CallWait(kind=entry.kind, time=entry.at)
                self._amend(entry.id, waits=(*self._call(entry.id).waits, wait))
            case entries.Verdict() | entries.Answered(early=False) | entries.CallResult():
                self._end_wait(entry.id, entry.at, entry.by)

    def _end_wait(self, call_id: str, at: float, by: str | None) -> None:
        waits = self._call(call_id).waits
        if waits and waits[-1].duration is None:
            ended = replace(waits[-1], duration=max(at - waits[-1].time, 0), by=by)
            self._amend(call_id, waits=(*waits[:-1], ended))

    def _add_words(self, content: list[Block], source: Any, id: str | None, at: float) -> None:
        item = UserItem(
            source=source,
            text="\n".join(block["text"] for block in content if block["type"] == "text"),
            content=to_builtins(content),
            turn=len(self._turn_starts) - 1,
            id=id,
            time=at or None,
        )
        self._items.append(item)

    def _add_reply(self, content: list[Block], stop_reason: str | None, at: float) -> None:
        reply = ReplyItem(
            text=reply_text(content),
            thinking="".join(b.get("thinking") or "" for b in content if b["type"] == "thinking"),
            citations=to_builtins(citations_of(content)),
            stop_reason=stop_reason,
            duration=self._request_duration,
            time=at or None,
            usd=self._reply_usd if at else None,
        )
        self._reply_usd = 0.0
        self._items.append(reply)
        for block in content:
            if block["type"] == "tool_use" or block["type"] in SERVER_CALLS:
                self._call_places[block["id"]] = len(self._items)
                call = CallItem(
                    id=block["id"],
                    name=str(block.get("name")),
                    input=to_builtins(block["input"]),
                    on_server=block["type"] in SERVER_CALLS,
                )
                self._items.append(call)
            elif block.get("tool_use_id") in self._call_places:
                self._update(block["tool_use_id"], state="error" if reports_error(block) else "ok")

    def _add_imported(self, message: Message) -> None:
        content = message["content"]
        if message["role"] == "assistant":
            self._add_reply(content, None, at=0)
        elif message["role"] == "user":
            begins_turn = not is_result(content[0])
            if begins_turn:
                self._turn_starts.append(len(self._items))
            for block in filter(is_result, content):
                is_error = bool(block.get("is_error"))
                self._close(entries.CallResult(block["tool_use_id"], block["content"], is_error))
            words = [block for block in content if not (is_result(block) or _is_note(block))]
            if words:
                self._add_words(words, "prompt" if begins_turn else "steering", None, at=0)

    def _close(self, result: entries.CallResult) -> None:
        call = self._call(result.id)
        state: CallState = result.failure if result.is_error else "ok"
        if call.state == "denied":
            # Versions 1 and 2 also wrote a denial for a call that a stop or a prompt closed.
            state = "not_run" if str(result.content).startswith("Not run:") else "denied"
        elif result.is_error and not result.at:
            text = str(result.content)
            known = (each for words, each in _STATES_BY_WORDING.items() if text.startswith(words))
            state = next(known, state)
        began = result.at - result.duration if result.duration else call.time
        self._update(
            result.id,
            state=state,
            content=to_builtins(result.content),
            duration=result.duration or None,
            time=began,
        )

    def _call(self, call_id: str) -> CallItem:
        call = self._items[self._call_places[call_id]]
        assert isinstance(call, CallItem)
        return call

    def _update(self, call_id: str, **changes: Any) -> None:
        changes.setdefault("waits_for", None)
        self._amend(call_id, **changes)

    def _amend(self, call_id: str, **changes: Any) -> None:
        self._items[self._call_places[call_id]] = replace(self._call(call_id), **changes)

    def _forget_ending(self) -> None:
        """A turn that goes on has not ended. Only the user's words can have come since."""
        for place in reversed(range(len(self._items))):
            if isinstance(self._items[place], EndItem):
                del self._items[place]
            elif not isinstance(self._items[place], UserItem):
                return
            if self._turn_starts and place <= self._turn_starts[-1]:
                return


def _closed(item: Item) -> Item:
    """An item of a sub-agent whose call has ended, so that its own open calls never will."""
    if not isinstance(item, CallItem) or item.state not in _OPEN_STATES:
        return item
    has_begun = item.state in ("started", "interrupted") or item.time is not None
    runs_elsewhere = item.on_server or item.waits_for == "external"
    state: CallState = "unknown" if has_begun or runs_elsewhere else "not_run"
    return replace(item, state=state, waits_for=None, subagent=tuple(map(_closed, item.subagent)))


def _is_note(block: Block) -> bool:
    return block["type"] == "text" and str(block["text"]).startswith((OPENING, ORPHAN_LABEL))
