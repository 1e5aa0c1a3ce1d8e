"""Draws a stored conversation from its transcript: each turn's rounds, time and cost."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import time

from fanloop import Conversation, PendingCall
from fanloop.stores import QueueSummary, Summary
from fanloop.transcript import CallItem, Item, ReplyItem, Span

from ._pauses import full_name
from ._screen import Screen
from ._summaries import IN_PROGRESS, cost, describe, local_time
from ._text import duration, exact, one_line
from ._waterfall import COLOURS, RUNNING, STREAMING, WAITING, Bar, draw_bars

_BRIEF = 200  # characters of a prompt, a reply or an error
_MAX_SPANS = 12  # in one round; an outage of a day has thousands
_NO_TIME = "No time is recorded for this turn."
_NOTHING_YET = "Its first request has not ended yet."
# For each kind of span, its name in a round, and what its time counts as.
_SPANS = {
    "busy": ("turn before", "queues"),
    "queue": ("queued", "queues"),
    "admission": ("rate limit", "queues"),
    "request": ("model", "model"),
    "retry": ("retry wait", "retries"),
    "sleep": ("asleep", "retries"),
    "refresh": ("cache refresh", None),
    "failure": ("failed", None),
}


@dataclass
class _Round:
    """A reply with its calls, and the spans until they ended. The last round may have no reply."""

    reply: ReplyItem | None
    calls: list[CallItem] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


def draw_conversation(
    screen: Screen,
    summary: Summary,
    conversation: Conversation,
    prompts: list[str],
    queues: Sequence[QueueSummary],
    all_turns: bool,
) -> None:
    """Draw the last turn or all, and then how the conversation stands. `prompts` are queued."""
    # What has not ended is drawn up to now, unless nothing is at work on it or waits for it.
    is_live = summary.status in IN_PROGRESS or summary.waits_for
    now = time() if is_live else summary.updated.timestamp()
    turns = list(enumerate(_turns(conversation.transcript()), start=1))
    for number, items in turns if all_turns else turns[-1:]:
        screen.say(f"Turn {number} of {len(turns)}", "bold underline")
        _draw_items(screen, items, now, suffix="")
        is_under_way = number == len(turns) and summary.status in IN_PROGRESS
        screen.say((_totals(items, now) or (_NOTHING_YET if is_under_way else _NO_TIME)) + "\n")
    screen.say(f"{one_line(summary.id)} is {describe(summary)}.", "bold")
    for each in queues:
        if each.name == summary.queue and each.rate_limited:
            counts = f"{each.rate_limited:,} of {each.running:,}"
            screen.say(f"  Running turns of its queue at a rate limit: {counts}.", "yellow")
    if conversation.error_message:
        screen.say(f"  {one_line(conversation.error_message)}", "red")
    for call in conversation.pending:
        _draw_pending(screen, call)
    for prompt in prompts:
        screen.say(f"  next prompt: {one_line(prompt, _BRIEF)}")
    queue = f" Queue: {one_line(summary.queue)}." if summary.queue else ""
    screen.say(f"Cost in all: {cost(summary.usd)}. Changed: {local_time(summary.updated)}.{queue}")


def _draw_pending(screen: Screen, call: PendingCall) -> None:
    line = f"  {one_line(call.id)}  {call.kind}: {full_name(call)}"
    if call.expires_at is not None:
        line += f", expires in {duration(max(call.expires_at - time(), 0))}"
    screen.say(line, "yellow")
    screen.say(f"    input: {exact(call.input)}")
    if call.info is not None:
        screen.say(f"    info: {exact(call.info)}")
    if call.kind == "question":
        screen.say(f"    answer: {exact(call.schema)}")


def _turns(items: Sequence[Item]) -> list[list[Item]]:
    turns: list[list[Item]] = []
    for item in items:
        if not turns or (item.type == "user" and item.source == "prompt"):
            turns.append([])
        turns[-1].append(item)
    return turns


def _draw_items(screen: Screen, items: Sequence[Item], now: float, suffix: str) -> None:
    for item in items:
        if item.type == "user":
            label = f"Task{suffix}:" if suffix else ">"
            screen.say(f"{label} {one_line(item.text, _BRIEF)}", "dim" if suffix else "bold")
    screen.say("")
    for number, round in enumerate(_rounds(items, now), start=1):
        _draw_round(screen, round, f"Round {number}{suffix}", now)
        for call in round.calls:
            for inner in _turns(call.subagent):
                _draw_items(screen, inner, now, f" of the sub-agent in {one_line(call.id)}")


def _rounds(items: Sequence[Item], now: float) -> list[_Round]:
    rounds: list[_Round] = []
    for item in items:
        if item.type == "reply":
            rounds.append(_Round(item))
        elif item.type == "call":
            rounds[-1].calls.append(item)
    ends = [_end_of(round, now) for round in rounds]
    rounds.append(_Round(None))
    ends.append(math.inf)
    place = 0
    for span in _spans(items):
        while span.time >= ends[place]:
            place += 1
        rounds[place].spans.append(span)
    return rounds if rounds[-1].spans else rounds[:-1]


def _end_of(round: _Round, now: float) -> float:
    awaited = [call for call in round.calls if not call.in_background]
    ends = [bar.end for call in awaited for bar in _call_bars(call, now)]
    return max([(round.reply and round.reply.time) or 0, *ends])


def _spans(items: Sequence[Item]) -> list[Span]:
    return [span for item in items if item.type == "user" for span in item.spans]


def _draw_round(screen: Screen, round: _Round, title: str, now: float) -> None:
    spans = round.spans
    left_out = len(spans) - _MAX_SPANS
    if left_out > 0:
        spans = spans[: _MAX_SPANS // 2] + spans[-_MAX_SPANS // 2 :]
    bars = [_span_bar(span, now) for span in spans]
    bars += [bar for call in round.calls for bar in _call_bars(call, now)]
    bars.sort(key=lambda bar: bar.start)
    began = bars[0].start if bars else 0
    seconds = max((bar.end for bar in bars), default=0) - began
    heading = [(title, "bold")]
    if bars:
        heading.append((f"  {duration(seconds)}  {cost(_cost(round.spans, round.calls))}", ""))
    shifted = [
        replace(bar, asked=bar.asked - began, start=bar.start - began, end=bar.end - began)
        for bar in bars
    ]
    draw_bars(screen.console, heading, shifted, seconds)
    if left_out > 0:
        screen.say(f"  {left_out:,} rows in the middle are left out.", "dim")
    for line in dict.fromkeys(_notes(round, now)):
        screen.say(f"  {one_line(line)}", "dim")
    if round.reply and round.reply.text:
        screen.say(f"  {one_line(round.reply.text, _BRIEF)}")
    screen.say("")


def _notes(round: _Round, now: float) -> Iterator[str]:
    """What no bar has room for: messages, who decided, and calls that have no recorded time."""
    for span in round.spans:
        if span.message:
            yield f"{span.error}: {one_line(span.message, _BRIEF)}"
    for call in round.calls:
        for wait in call.waits:
            if wait.by:
                yield f"{call.name}: {wait.kind} decided by {wait.by}"
        if call.state not in ("ok", "waiting") and isinstance(call.content, str):
            yield f"{call.name}: {one_line(call.content, _BRIEF)}"
        elif not any(_call_bars(call, now)):
            yield f"{call.name}: {call.state}"


def _span_bar(span: Span, now: float) -> Bar:
    name, _ = _SPANS[span.kind]
    is_request = span.kind in ("request", "refresh")
    style = "red" if span.error else "blue" if is_request else "yellow"
    mark = STREAMING if is_request else WAITING
    is_asleep = span.kind == "sleep" and span.time + span.duration > now
    seconds = None if is_asleep else span.duration
    return _bar(name, span.time, seconds, now, mark=mark, style=style, note=span.error)


def _call_bars(call: CallItem, now: float) -> Iterator[Bar]:
    for wait in call.waits:
        yield _bar(
            call.name, wait.time, wait.duration, now, mark=WAITING, style="yellow", note=wait.kind
        )
    if call.time and (call.duration or call.state == "started"):
        style = COLOURS.get(call.state, "yellow")
        note = None if call.state in ("ok", "started") else call.state
        yield _bar(call.name, call.time, call.duration, now, mark=RUNNING, style=style, note=note)


def _bar(
    name: str,
    start: float,
    seconds: float | None,
    now: float,
    *,
    mark: str,
    style: str,
    note: str | None,
) -> Bar:
    end = max(now, start) if seconds is None else start + seconds
    return Bar(
        name=one_line(name),
        asked=start,
        start=start,
        end=end,
        mark=mark,
        style=style,
        seconds_shown=end - start,
        note=f" {one_line(note, 60)}" if note else "",
        goes_on=seconds is None,
    )


def _cost(spans: Sequence[Span], calls: Sequence[CallItem]) -> float | None:
    costs = [*(span.usd for span in spans), *(call.usd for call in calls)]
    return None if None in costs else sum(usd or 0 for usd in costs)


def _totals(items: Sequence[Item], now: float) -> str | None:
    """A turn's time by where it went, and its cost. Calls that overlap count once."""
    calls = [item for item in items if item.type == "call"]
    bars: dict[str | None, list[Bar]] = defaultdict(list)
    for span in _spans(items):
        _, part = _SPANS[span.kind]
        is_failed_attempt = span.kind == "request" and span.error
        bars["retries" if is_failed_attempt else part].append(_span_bar(span, now))
    for call in calls:
        for bar in _call_bars(call, now):
            bars["calls" if bar.mark == RUNNING else "people and jobs"].append(bar)
    parts = [f"{part} {duration(_covered(each))}" for part, each in bars.items() if part]
    if not parts:
        return None
    return f"Time: {', '.join(parts)}. Cost: {cost(_cost(_spans(items), calls))}."


def _covered(bars: Sequence[Bar]) -> float:
    """The seconds in which at least one of the bars lasts."""
    seconds = 0.0
    reached = -math.inf
    for bar in sorted(bars, key=lambda bar: bar.start):
        seconds += max(bar.end - max(bar.start, reached), 0)
        reached = max(reached, bar.end)
    return seconds
