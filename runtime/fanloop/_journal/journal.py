"""An append-only list of entries, and the state that derives from it.

- The history is sendable whenever each call has a first result, if only `running`.
- An approval, an external tool, a stop and a crash are one case: an open call.
- Input waits until the API allows it: after a round's results, and not inside a server call.
- A sub-agent has a journal of its own, whose entries also stand in its parent's.

This module says what each entry does. `recording.py` says which entries to add.
"""

import enum
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from .._errors import LimitReached
from .._usage import Usage
from .content import SERVER_CALLS, Block, Message, is_result
from .entries import (
    Backgrounded,
    CallResult,
    Delivery,
    Ended,
    Entry,
    Input,
    Lost,
    Nested,
    Reply,
    Restart,
    Resumed,
    Revision,
    Rewind,
    ServerStarted,
    Spent,
    Started,
    Steering,
    Suspended,
    Verdict,
    Waiting,
    WaitsFor,
    Worked,
    check_input_id,
)
from .history import Checkpoint, History
from .late_results import as_late
from .repair import has_side_effects, result_block
from .stops import OwnStop, Then, stop_for

Status: TypeAlias = Literal["empty", "unfinished", "paused", "answered", "cancelled", "failed"]


class Step(enum.Enum):
    """What a run does next."""

    ASK = enum.auto()
    RUN_CALLS = enum.auto()
    WAIT = enum.auto()  # for a background call
    PAUSE = enum.auto()
    ANSWER = enum.auto()


class CallState(enum.Enum):
    """How far a call has come. It may be in the background in any of these states."""

    NEW = enum.auto()
    WAITING = enum.auto()  # for an approval, or for an external answer
    APPROVED = enum.auto()
    STARTED = enum.auto()  # it may have had its side effect
    DONE = enum.auto()


_TRANSITIONS = {
    CallState.NEW: {CallState.WAITING, CallState.STARTED, CallState.DONE},
    CallState.WAITING: {CallState.APPROVED, CallState.NEW, CallState.DONE},
    CallState.APPROVED: {CallState.WAITING, CallState.STARTED, CallState.DONE},
    CallState.STARTED: {CallState.STARTED, CallState.NEW, CallState.APPROVED, CallState.DONE},
    CallState.DONE: set(),
}


class Effect(NamedTuple):
    """A call that may have changed something. `succeeded` is `None` if nobody knows."""

    call: Block
    succeeded: bool | None

    def without_input(self) -> "Effect":
        return Effect({"name": self.call.get("name")}, self.succeeded)


@dataclass(slots=True)
class OpenCall:
    """A call that has no result yet.

    Attributes:
        problem: Why its input is unusable, if it is.
        runs_once: It started under no promise that running it again is safe.
        interruption: What to tell the model if it is closed instead of resumed.
        subagents: The journals of the runs that were started inside it, by their keys.
    """

    block: Block
    problem: str | None
    state: CallState = CallState.NEW
    waits_for: WaitsFor | None = None
    was_approved: bool = False
    runs_once: bool = False
    interruption: str | None = None
    subagents: dict[str, "Journal"] = field(default_factory=dict)

    def move_to(self, state: CallState) -> None:
        if state not in _TRANSITIONS[self.state]:
            raise ValueError(f"a call that is {self.state.name} cannot become {state.name}")
        self.state = state
        self.waits_for = None

    def requeue(self) -> None:
        self.move_to(CallState.APPROVED if self.was_approved else CallState.NEW)

    def inner_effects(self) -> list[Effect]:
        """The side effects that its sub-agents have started."""
        return [effect for each in self.subagents.values() for effect in each.effects_since(0)]

    def effects(self, succeeded: bool | None) -> list[Effect]:
        """The side effects that it may have had, itself and through its sub-agents."""
        may_have_run = self.state is CallState.STARTED or self.waits_for == "external"
        own = [Effect(self.block, succeeded)] if may_have_run else []
        return own + self.inner_effects() if self.subagents else own


class Location(NamedTuple):
    """Where a sub-agent's journal nests."""

    parent: "Journal"
    call: OpenCall
    key: str

    def wrap(self, entry: Entry) -> Nested:
        return Nested(self.call.block["id"], self.key, entry)


class WaitingCall(NamedTuple):
    """A call that waits for somebody, and the sub-agents above it, outermost first."""

    call: OpenCall
    path: tuple[Location, ...]


@dataclass(slots=True)
class Allowance:
    """What has been used of a turn's budget and `max_rounds`."""

    tokens: int = 0
    usd: float = 0
    seconds: float = 0
    rounds: int = 0


@dataclass(slots=True)
class Turn:
    """A prompt and the work on it, with what is needed to go back to before it.

    Attributes:
        called: The names of the tools that the model has called.
        has_reply: A reply of this turn is in the history.
    """

    prompt: list[Block]
    before: Checkpoint
    effects_before: int
    note_before: list[Block]
    answered_before: bool
    ending_before: Ended | None
    allowance_before: Allowance
    steering: list[Block] = field(default_factory=list)
    called: set[str] = field(default_factory=set)
    has_reply: bool = False


class Journal:
    """Owns a conversation's entries. All its other state is a function of them.

    Attributes:
        calls: The open calls by id, in the model's order.
        awaited: The ids of those that hold the round up. The others are in the background.
        call_ids: Every id that was ever used. Sub-agents share it, so an id names one call.
        turns: One for each prompt that has not been rewound.
        last_stop: The stop reason of the last reply, until more input comes.
        ending: How the last run ended, if it left the turn unfinished by a cancel or an error.
        failures: The names of the errors that ended runs since the model last replied.
        steering, late_results: The user's words, and the results of background calls, that wait
            for a `Delivery`.
        has_used_background: The history may hold results that need the `wait` tool.
        location: Where this journal nests, while it is that of a sub-agent whose call is open.
        streaming_effects: The tools that the server has begun for a reply that is not recorded.
    """

    def __init__(self, call_ids: set[str] | None = None) -> None:
        self.entries: list[Entry] = []
        self.history = History()
        self.calls: dict[str, OpenCall] = {}
        self.awaited: set[str] = set()
        self.call_ids = set() if call_ids is None else call_ids
        self.input_ids: set[str] = set()
        self.turns: list[Turn] = []
        self.allowance = Allowance()
        self.usage = Usage()
        self.container_id: str | None = None
        self.keeps_unsigned_thinking = True
        self.last_stop: str | None = None
        self.last_reply: list[Block] = []
        self.ending: Ended | None = None
        self.failures: list[str] = []
        self.steering: list[Block] = []
        self.late_results: list[Block] = []
        self.streaming_effects: set[str] = set()
        self.has_used_background = False
        self.location: Location | None = None
        self._answered = False  # the last reply ended the turn, and no input has followed
        self._results: dict[str, Block] = {}  # of the last reply's calls, in their order
        self._overtaking: set[str] = set()  # those that have taken the place of a `running`
        self._queued: list[Block] = []  # input for the history, once the API allows it there
        self._queued_results: list[Block] = []
        self._last_request_tokens = 0
        self._rewind_note: list[Block] = []  # goes ahead of the next prompt
        self._effects: list[Effect] = []

    # What follows from the entries

    def has_input(self, id: str | None) -> bool:
        """Whether a prompt or steering has this id. Raises for one that could not be read back."""
        check_input_id(id, "A message's id")
        return id in self.input_ids

    def turn_index(self, index: int) -> int:
        """The place in `turns` of a prompt that is counted as in a list. Raises if it is absent."""
        count = len(self.turns)
        if not -count <= index < count:
            raise ValueError(f"There is no prompt {index}: the conversation has {count}.")
        return index % count

    def next_step(self, scheduled: Container[str] = (), *, is_busy: bool = False) -> Step:
        """What a run does next.

        Args:
            scheduled: The ids of the open calls that the run has taken as far as it can.
            is_busy: Some of those are under way: in the background, or since a decision.
        """
        if any(call_id not in scheduled for call_id in self.calls):
            return Step.RUN_CALLS
        if self.awaited:
            return Step.RUN_CALLS if is_busy else Step.PAUSE
        if not self._answered or self.steering or self.late_results:
            return Step.ASK
        if self.calls:
            return Step.WAIT if is_busy else Step.PAUSE
        return Step.ANSWER

    @property
    def has_news_to_come(self) -> bool:
        """Whether the model has yet to hear of something, so that its next reply is not final."""
        return bool(self.calls or self.steering or self.late_results)

    @property
    def has_background_result(self) -> bool:
        """Whether a call has ended in the background, and the model has not yet been told."""
        return bool(self.late_results or self._overtaking)

    @property
    def is_answered(self) -> bool:
        return self._answered and not self.has_news_to_come

    def has_failed_before(self, call_id: str, *, toolset: str) -> bool:
        """Whether an earlier action of a toolset has failed, in the reply that has this call."""
        for earlier_id, result in self._results.items():
            if earlier_id == call_id:
                break
            if result.get("is_error") and result.get("toolset_name") == toolset:
                return True
        return False

    @property
    def status(self) -> Status:
        if self.is_answered:
            return "answered"
        if self.ending:
            return self.ending.outcome
        if any(self.waiting_calls()):
            return "paused"
        return "unfinished" if self.history.messages else "empty"

    @property
    def first_unanswered_turn(self) -> int:
        """The index of the first prompt since the model last replied, or past the last prompt."""
        first = len(self.turns)
        while first and not self.turns[first - 1].has_reply:
            first -= 1
        return first

    @property
    def recent_input(self) -> list[Block]:
        """The user's words from the last turn that had a reply, and from those after it."""
        recent = self.turns[max(self.first_unanswered_turn - 1, 0) :]
        return [block for turn in recent for block in turn.prompt + turn.steering]

    def waiting_calls(self, path: tuple[Location, ...] = ()) -> Iterator[WaitingCall]:
        """The calls that wait for somebody, those of sub-agents included."""
        for call in self.calls.values():
            if call.state is CallState.WAITING:
                yield WaitingCall(call, path)
            for key, subagent in call.subagents.items():
                yield from subagent.waiting_calls((*path, Location(self, call, key)))

    def effects_since(self, count: int) -> list[Effect]:
        """The side effects that were started, but for the first `count` that have ended."""
        unfinished = [effect for call in self.calls.values() for effect in call.effects(None)]
        on_the_server = filter(has_side_effects, self.history.server_calls.values())
        unfinished += [Effect(call, None) for call in on_the_server]
        unfinished += [Effect({"name": name}, None) for name in sorted(self.streaming_effects)]
        return self._effects[count:] + unfinished

    def messages_if_closed(self, errors: dict[str, str]) -> list[Message]:
        """The history with all that waits to join it, were the awaited calls to fail so."""
        history = self.history.draft()
        results = [
            result_block(block, errors[call_id], is_error=True) if call_id in errors else block
            for call_id, block in self._results.items()
        ]
        if results:
            history.add_results(results)
        if not history.server_calls:
            _add_to_history(
                history, self._queued_results + self.late_results, self._queued + self.steering
            )
        return history.messages

    # Adding entries

    def add(self, entry: Entry) -> None:
        """Append an entry, here and in the journals above. Raises if it does not fit the state."""
        self.apply(entry)
        self._publish(entry)

    def adopt(self, call_id: str, key: str, subagent: "Journal") -> None:
        """Nest a sub-agent's journal, with the entries that it has so far, in an open call."""
        call = self.calls[call_id]
        call.subagents[key] = subagent
        subagent.location = Location(self, call, key)
        for entry in subagent.entries:
            self.entries.append(subagent.location.wrap(entry))
            self._publish(self.entries[-1])

    def _publish(self, entry: Entry) -> None:
        location = self.location
        while location:
            entry = location.wrap(entry)
            location.parent.entries.append(entry)
            location = location.parent.location

    def apply(self, entry: Entry) -> None:
        """Append an entry that the journals above have already."""
        match entry:
            case CallResult():
                self._close_call(entry)
            case Started():
                call = self.calls[entry.id]
                call.move_to(CallState.STARTED)
                call.runs_once = entry.once
                call.interruption = None
            case Reply():
                self._take_reply(entry)
            case Spent():
                self._count(entry.usage, entry.usd)
                if entry.call_id is None:
                    self.history.mark_sent()
                    self._last_request_tokens = entry.usage.total_tokens
            case Input():
                self._take_input(entry)
            case Nested():
                self._subagent(entry).apply(entry.entry)
            case Waiting():
                call = self.calls[entry.id]
                call.move_to(CallState.WAITING)
                call.waits_for = entry.kind
            case Verdict():
                call = self.calls[entry.id]
                call.was_approved = entry.approved
                call.requeue()
            case Backgrounded():
                self.has_used_background = True
                running = result_block(self.calls[entry.id].block, entry.content, is_error=False)
                self._answer(entry.id, {**running, "status": "running"})
            case Suspended():
                call = self.calls[entry.id]
                call.interruption = entry.content
                if entry.unstarted:
                    call.requeue()
            case Steering():
                self.steering += entry.content
                self._note_id(entry.id)
            case Delivery():
                self._take_input(Input(self.steering, "steering"))
                self._queued_results += self.late_results
                self.steering = []
                self.late_results = []
            case ServerStarted():
                self.streaming_effects.add(entry.tool)
            case Lost():
                self.streaming_effects.clear()
                self._effects += [Effect({"name": name}, None) for name in entry.tools]
                self._queued += entry.note
            case Worked():
                self.allowance.seconds += entry.seconds
            case Restart():
                self._restart(entry)
            case Revision():
                self._revise(entry)
            case Rewind():
                self._rewind(entry)
            case Ended():
                self.ending = entry
                if entry.error:
                    self.failures.append(entry.error)
            case Resumed():
                if self.ending and self.ending.error == LimitReached.__name__:
                    self.allowance = Allowance()
                self.ending = None
        self.entries.append(entry)
        is_queued = self._queued or self._queued_results
        if is_queued and not self.awaited and not self.history.server_calls:
            _add_to_history(self.history, self._queued_results, self._queued)
            self._queued = []
            self._queued_results = []

    def _count(self, usage: Usage, usd: float | None) -> None:
        self.usage += usage
        self.allowance.tokens += usage.total_tokens
        self.allowance.usd += usd or 0

    def _note_id(self, input_id: str | None) -> None:
        if input_id is not None:
            self.input_ids.add(input_id)

    def _take_input(self, entry: Input) -> None:
        if entry.source == "prompt":
            self._begin_turn(entry.content, self.history.checkpoint())
            self._queued += self._rewind_note
            self._rewind_note = []
        elif entry.source == "steering" and self.turns:
            self.turns[-1].steering += entry.content
        self._note_id(entry.id)
        self._queued += entry.content
        self._answered = False
        self.last_stop = None

    def _begin_turn(self, prompt: list[Block], before: Checkpoint) -> None:
        turn = Turn(
            prompt=prompt,
            before=before,
            effects_before=len(self._effects),
            note_before=self._rewind_note,
            answered_before=self._answered,
            ending_before=self.ending,
            allowance_before=self.allowance,
        )
        self.turns.append(turn)
        self.keeps_unsigned_thinking = True
        self.allowance = Allowance()
        self.ending = None

    def _take_reply(self, reply: Reply) -> None:
        if self.awaited:
            raise ValueError("a reply follows a call that has no result")
        self.streaming_effects.clear()
        if reply.usage:
            self._count(reply.usage, None)
        if reply.container:
            self.container_id = reply.container["id"]
        self._note_server_effects(reply.content)
        self.history.add_reply(reply.content, reply.setup, self._last_request_tokens)
        self._last_request_tokens = 0  # middleware may give the next reply with no request
        self.last_reply = reply.content
        self.last_stop = reply.stop_reason
        for block in reply.content:
            if block["type"] == "tool_use":
                self.calls[block["id"]] = OpenCall(block, reply.problems.get(block["id"]))
                self._results[block["id"]] = block  # holds its result's place
        self.awaited.update(self._results)
        self.call_ids.update(self._results)

        stop = stop_for(reply.stop_reason)
        is_final = stop.then is Then.ANSWER or (stop.then is Then.RUN_CALLS and not self.awaited)
        self._answered = is_final and not (self._queued or self._queued_results)
        if reply.stop_reason != OwnStop.INTERRUPTED:
            self.allowance.rounds += 1
        if reply.content:
            self.failures.clear()
        if self.turns and reply.content:
            self.turns[-1].has_reply = True
            if stop.then is not Then.ASK_AGAIN:
                self.turns[-1].called.update(_called_in(reply.content))

    def _note_server_effects(self, content: list[Block]) -> None:
        begun = self.history.server_calls.copy()
        for block in content:
            if block["type"] in SERVER_CALLS:
                begun[block["id"]] = block
            elif (call := begun.get(block.get("tool_use_id", ""))) and has_side_effects(call):
                self._effects.append(Effect(call, not block.get("is_error")))

    def _close_call(self, result: CallResult) -> None:
        call = self.calls.pop(result.id)
        is_unknown = result.failure in ("unknown", "timeout")
        if result.failure not in ("denied", "not_run"):
            self._effects += call.effects(None if is_unknown else not result.is_error)
        call.move_to(CallState.DONE)
        for subagent in call.subagents.values():
            subagent.location = None  # a run that outlives the call is on its own
        block = result_block(call.block, result.content, result.is_error)
        if result.id in self.awaited:
            self._answer(result.id, block)
        elif result.id in self._results:  # the model has not yet heard that it runs
            self._results[result.id] = block
            self._overtaking.add(result.id)
        else:
            self.late_results.append(as_late(block))

    def _answer(self, call_id: str, result: Block) -> None:
        self.awaited.remove(call_id)
        self._results[call_id] = result
        if not self.awaited:
            self.history.add_results(list(self._results.values()))
            self._results = {}
            self._overtaking.clear()

    def _subagent(self, entry: Nested) -> "Journal":
        call = self.calls[entry.id]
        if entry.key not in call.subagents:
            self.adopt(entry.id, entry.key, Journal(self.call_ids))
        return call.subagents[entry.key]

    def _restart(self, entry: Restart) -> None:
        self.history.restart(entry)
        if entry.reason == "import":
            self._take_import()
        elif entry.reason == "withdrawn" and self.withdraws_last_prompt:
            self.turns.pop()  # version 1 had no `Rewind`, and took a prompt out this way

    @property
    def withdraws_last_prompt(self) -> bool:
        """Whether the last prompt was blocked or too large, and never had a reply."""
        turned_down = self.last_stop in (OwnStop.BLOCKED, OwnStop.TOO_LARGE)
        return turned_down and bool(self.turns) and not self.turns[-1].has_reply

    def _take_import(self) -> None:
        messages = self.history.messages
        for index, message in enumerate(messages):
            content = message["content"]
            if message["role"] == "assistant":
                self._answered = content[-1]["type"] == "text"
                self.call_ids.update(b["id"] for b in content if b["type"] == "tool_use")
                if self.turns:
                    self.turns[-1].has_reply = True
                    self.turns[-1].called.update(_called_in(content))
            elif message["role"] == "user" and not is_result(content[0]):
                last_blocks = len(messages[index - 1]["content"]) if index else 0
                self._begin_turn(content, Checkpoint(messages, index, last_blocks, None))
            if message["role"] != "assistant":
                self._answered = False
        if messages and messages[-1]["role"] == "assistant":
            self.last_reply = messages[-1]["content"]
            if self.history.server_calls:
                self._answered = False
                self.last_stop = "pause_turn"

    def _revise(self, entry: Revision) -> None:
        self.history.revise(entry)
        if entry.reason == "container":
            self.container_id = None
        elif entry.reason == "thinking":
            self.keeps_unsigned_thinking = False

    def _rewind(self, entry: Rewind) -> None:
        if self.calls:
            raise ValueError("a rewind follows a call that has no result")
        turn = self.turns[entry.prompt]
        del self.turns[entry.prompt :]
        if entry.withdraws:
            self._effects[turn.effects_before :] = [
                effect.without_input() for effect in self._effects[turn.effects_before :]
            ]
        self.history.restore(turn.before)
        messages = self.history.messages
        self._answered = turn.answered_before
        self.last_reply = messages[-1]["content"] if self._answered and messages else []
        self.last_stop = None
        self.ending = turn.ending_before
        self.allowance = turn.allowance_before
        self.streaming_effects.clear()
        self.steering = []
        self.late_results = []
        self._queued = []
        self._queued_results = []
        self._rewind_note = turn.note_before + entry.note


def _add_to_history(history: History, late_results: list[Block], words: list[Block]) -> None:
    if late_results:
        history.add_late_results(late_results)
    if words:
        history.add_input(words)


def _called_in(content: list[Block]) -> list[str]:
    return [
        str(block.get("name"))
        for block in content
        if block["type"] == "tool_use" or block["type"] in SERVER_CALLS
    ]
