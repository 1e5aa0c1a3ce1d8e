"""A round with the background calls that outlast it, and the call that held it up."""

from collections import defaultdict
from dataclasses import dataclass, field

from fanloop import Event
from fanloop.events import CacheMissed, CallTiming, RoundFinished, ToolStarted


@dataclass(frozen=True, kw_only=True)
class Ongoing:
    """A call that is in the background when a round ends. Times count from that round's start."""

    call_id: str
    name: str
    start: float
    backgrounded: float


@dataclass(frozen=True, kw_only=True)
class Round:
    """A finished round.

    Attributes:
        parent_call_id: For a sub-agent's round, the call that it ran inside.
    """

    event: RoundFinished
    ongoing: tuple[Ongoing, ...]
    misses: tuple[CacheMissed, ...]
    parent_call_id: str | None

    @property
    def reply_end(self) -> float:
        return self.event.queued + self.event.first_token + self.event.streaming

    def held_up_by(self) -> CallTiming | Ongoing | None:
        """The call that the round waited for after the reply had ended."""
        waits: list[tuple[CallTiming | Ongoing, float]] = [
            (call, call.start + call.duration)
            for call in self.event.calls
            if call.outcome != "discarded"
        ]
        waits += [(call, call.backgrounded) for call in self.ongoing]
        late = {call: end for call, end in waits if end > self.reply_end}
        # A call from an earlier round is waited for only by a reply that has nothing else to do.
        late = {call: end for call, end in late.items() if call.start >= 0} or late
        if not late:
            return None

        def time_after_reply(call: CallTiming | Ongoing) -> float:
            return late[call] - max(call.start, self.reply_end)

        # The last to end may only have queued behind a slow call, which then deserves the blame.
        longest = max(late, key=time_after_reply)
        if time_after_reply(longest) >= self.event.tool_wait / 2:
            return longest
        return max(late, key=late.__getitem__)


@dataclass
class _OpenCalls:
    """The calls of one run that no round has accounted for yet, by id."""

    started: dict[str, ToolStarted] = field(default_factory=dict)
    backgrounded_at: dict[str, float] = field(default_factory=dict)


class RoundCollector:
    """Makes rounds of the events of any number of runs. It owns their open calls and misses."""

    def __init__(self) -> None:
        self._by_run: dict[str, _OpenCalls] = defaultdict(_OpenCalls)
        self._misses: dict[str, list[CacheMissed]] = defaultdict(list)

    def add(self, event: Event, parent_call_id: str | None = None) -> Round | None:
        """The round that this event ends, if it ends one."""
        if event.type == "subagent_event":
            return self.add(event.event, event.call_id)
        if event.type == "tool_started":
            self._by_run[event.run_id].started[event.call_id] = event
        elif event.type == "tool_backgrounded":
            self._by_run[event.run_id].backgrounded_at[event.call_id] = event.time
        elif event.type == "cache_missed":
            self._misses[event.run_id].append(event)
        elif event.type == "run_finished":
            self._by_run.pop(event.run_id, None)
        elif event.type == "round_finished":
            return Round(
                event=event,
                ongoing=self._outlast(event),
                misses=tuple(self._misses.pop(event.run_id, ())),
                parent_call_id=parent_call_id,
            )
        return None

    def _outlast(self, round: RoundFinished) -> tuple[Ongoing, ...]:
        calls = self._by_run[round.run_id]
        for call in round.calls:
            calls.backgrounded_at.pop(call.call_id, None)
        calls.started = {
            call_id: started
            for call_id, started in calls.started.items()
            if call_id in calls.backgrounded_at
        }
        began = round.time - round.duration
        return tuple(
            Ongoing(
                call_id=call_id,
                name=started.name,
                start=started.time - began,
                backgrounded=calls.backgrounded_at[call_id] - began,
            )
            for call_id, started in calls.started.items()
        )
