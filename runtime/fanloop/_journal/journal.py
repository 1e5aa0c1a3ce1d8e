"""An append-only list of entries, and all that follows from them. Nothing here changes it.

- The history is sendable whenever each call has a first result, if only `running`.
- An approval, an external tool, a stop and a crash are one case: an open call.
- A sub-agent has a journal of its own, whose entries also stand in its parent's.

`writable.py` says what each entry does, and `_turn/` says which entries to add.
"""

import enum
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Final, Literal, Self, TypeAlias

from .._usage import NO_USAGE, Usage
from .calls import Effect, Nesting, OpenCall, OpenCalls, WaitingCall, split_pending_id
from .content import Block, Message
from .entries import CallResult, Choice, Ended, Entry, Queued, Slept, check_input_id
from .history import History, WritableHistory
from .inbox import Inbox
from .repair import has_side_effects, result_block
from .turns import Allowance, TurnRecord

Status: TypeAlias = Literal["empty", "unfinished", "paused", "answered", "cancelled", "failed"]


class Step(enum.Enum):
    """What a run does next."""

    ASK = enum.auto()
    RUN_CALLS = enum.auto()
    WAIT = enum.auto()  # for a background call
    PAUSE = enum.auto()
    ANSWER = enum.auto()


class Journal:
    """Owns a conversation's entries. All its other state is a function of them.

    Attributes:
        turns: One for each prompt that has not been rewound.
        calls: The open calls by id, in the model's order.
        awaited: The ids of those that hold the round up. The others are in the background.
        call_ids: Every id that was ever used. Sub-agents share the set, so an id names one call.
        input_ids: The callers' names for all prompts and steering, even those that were rewound.
        streaming_effects: The tools that the server has begun for a reply that is not recorded.
    """

    def __init__(self, call_ids: set[str] | None = None) -> None:
        self._entries: list[Entry] = []
        self._history = WritableHistory()
        self._calls = OpenCalls()
        self._inbox = Inbox()
        self._turns: list[TurnRecord] = []
        self._subagents: dict[str, dict[str, Self]] = {}  # by an open call's id, and then by key
        self._nestings: dict[str, Nesting] = {}  # by the id of an open call in a sub-agent
        self._call_ids = set() if call_ids is None else call_ids
        self._input_ids: set[str] = set()
        self._allowance = Allowance()
        self._usage = NO_USAGE
        self._effects: list[Effect] = []  # of the calls that have ended
        self._streaming_effects: set[str] = set()
        self._container_id: str | None = None
        self._keeps_unsigned_thinking = True
        self._has_used_background = False
        self._last_reply: list[Block] = []
        self._last_stop: str | None = None
        self._is_last_reply_final = False  # it ended the turn, and no input has followed
        self._ending: Ended | None = None
        self._failures: tuple[str, ...] = ()
        self._sleeps: tuple[Slept, ...] = ()
        self._queued: dict[str, Queued] = {}
        self._selection: Mapping[str, Choice] = {}
        self._last_declared: list[dict[str, Any]] | None = None
        self._client_tools: Sequence[dict[str, Any]] = ()
        self._last_client_tools: Sequence[dict[str, Any]] = ()

        # These views are read many times in each round, and a property would cost a call.
        self.entries: Final[Sequence[Entry]] = self._entries
        self.history: Final[History] = self._history
        self.turns: Final[Sequence[TurnRecord]] = self._turns
        self.calls: Final[Mapping[str, OpenCall]] = self._calls.by_id
        self.awaited: Final[Set[str]] = self._calls.awaited
        self.call_ids: Final[Set[str]] = self._call_ids
        self.input_ids: Final[Set[str]] = self._input_ids
        self.streaming_effects: Final[Set[str]] = self._streaming_effects

    @property
    def usage(self) -> Usage:
        return self._usage

    # Turns

    def turn_index(self, index: int) -> int:
        """The place in `turns` of a prompt that is counted as in a list. Raises if it is absent."""
        count = len(self._turns)
        if not -count <= index < count:
            raise ValueError(f"There is no prompt {index}: the conversation has {count}.")
        return index % count

    @property
    def first_unanswered_turn(self) -> int:
        """The index of the first prompt since the model last replied, or past the last prompt."""
        first = len(self._turns)
        while first and not self._turns[first - 1].has_reply:
            first -= 1
        return first

    @property
    def allowance(self) -> Allowance:
        return self._allowance

    @property
    def ending(self) -> Ended | None:
        """How the last run ended, if it left the turn unfinished by a cancel or an error."""
        return self._ending

    @property
    def failures(self) -> Sequence[str]:
        """The names of the errors that have ended runs since the model last replied."""
        return self._failures

    @property
    def is_answered(self) -> bool:
        return self._is_last_reply_final and not self.has_news_to_come

    @property
    def status(self) -> Status:
        if self.is_answered:
            return "answered"
        if self._ending:
            return self._ending.outcome
        if any(self.waiting_calls()):
            return "paused"
        return "unfinished" if self._history.messages else "empty"

    @property
    def sleeps(self) -> Sequence[Slept]:
        """The turn's sleeps since it or a sub-agent last had a reply, or since it last ended."""
        return self._sleeps

    @property
    def queued(self) -> Sequence[Queued]:
        """The prompts that wait for the turn to end, in the order in which they came."""
        return list(self._queued.values())

    @property
    def next_prompt(self) -> Queued | None:
        """The queued prompt whose turn it is now: the last that interrupts, or else the first."""
        if not self._queued or self.status in ("unfinished", "paused"):
            return None
        interrupting = [prompt for prompt in self.queued if prompt.interrupts]
        return interrupting[-1] if interrupting else self.queued[0]

    @property
    def due_at(self) -> float | None:
        """When there is work again with nobody asking."""
        if self.next_prompt:
            return 0.0
        return self.next_deadline if self.status == "paused" else None

    def next_step(self, scheduled: Container[str] = (), *, is_busy: bool = False) -> Step:
        """What a run does next.

        Args:
            scheduled: The ids of the open calls that the run has taken as far as it can.
            is_busy: Some of those are under way: in the background, or since a decision.
        """
        if self.calls and any(call_id not in scheduled for call_id in self.calls):
            return Step.RUN_CALLS
        if self._calls.awaited:
            return Step.RUN_CALLS if is_busy else Step.PAUSE
        if not self._is_last_reply_final or self.has_held_input:
            return Step.ASK
        if self._calls.by_id:
            return Step.WAIT if is_busy else Step.PAUSE
        return Step.ANSWER

    # Input

    def has_input(self, id: str | None) -> bool:
        """Whether a prompt or steering has this id. Raises for one that could not be read back."""
        check_input_id(id, "A message's id")
        return id in self._input_ids

    @property
    def recent_input(self) -> list[Block]:
        """The user's words from the last turn that had a reply, and from those after it."""
        recent = self._turns[max(self.first_unanswered_turn - 1, 0) :]
        return [block for turn in recent for block in turn.words]

    @property
    def has_steering(self) -> bool:
        """Whether words of the user's wait for a `Delivery`."""
        return bool(self._inbox.steering)

    @property
    def is_round_held(self) -> bool:
        """Whether a call that waits for somebody keeps the model from being asked again."""
        outermost = (path[0].call["id"] if path else call.id for call, path in self.waiting_calls())
        return not self._calls.awaited.isdisjoint(outermost)

    @property
    def has_held_input(self) -> bool:
        """Whether steering or the result of a background call waits for a `Delivery`."""
        return bool(self._inbox.steering or self._inbox.late_results)

    @property
    def has_background_result(self) -> bool:
        """Whether a call has ended in the background, and the model has not yet been told."""
        return bool(self._inbox.late_results) or self._calls.has_overtaking_result

    @property
    def has_news_to_come(self) -> bool:
        """Whether the model has yet to hear of something, so that its next reply is not final."""
        return bool(self._calls.by_id) or self.has_held_input

    # Replies

    @property
    def last_reply(self) -> list[Block]:
        return self._last_reply

    @property
    def last_stop(self) -> str | None:
        """The stop reason of the last reply, until more input comes."""
        return self._last_stop

    @property
    def container_id(self) -> str | None:
        return self._container_id

    @property
    def keeps_unsigned_thinking(self) -> bool:
        """It does until the server has turned thinking down in this turn."""
        return self._keeps_unsigned_thinking

    @property
    def has_used_background(self) -> bool:
        """Whether the history may hold results that need the `wait` tool."""
        return self._has_used_background

    # Tools

    @property
    def selection(self) -> Mapping[str, Choice]:
        """What code has added and removed, by name. A change makes a new mapping."""
        return self._selection

    @property
    def last_declared(self) -> Sequence[dict[str, Any]] | None:
        """The latest `tools` that a reply has recorded, even one that has left the history."""
        return self._last_declared

    @property
    def client_tools(self) -> Sequence[dict[str, Any]]:
        """The definitions that a client has brought to this turn."""
        return self._client_tools

    @property
    def last_client_tools(self) -> Sequence[dict[str, Any]]:
        """The latest that a client has brought to any turn."""
        return self._last_client_tools

    # Calls

    def subagents_of(self, call_id: str) -> Mapping[str, Self]:
        """The journals of the runs that were started inside an open call, by their keys."""
        return self._subagents.get(call_id, {})

    def may_run_again(self, call: OpenCall) -> bool:
        """Whether a call that has started did so under the promise that it may run again."""
        if call.is_repeatable is None:
            # An older format shows the promise only in a call that was left open for a resume.
            return call.interruption is not None or call.id in self._subagents
        return call.is_repeatable

    def open_calls(self, path: tuple[Nesting, ...] = ()) -> Iterator[WaitingCall]:
        """The calls that have no result, those of sub-agents included."""
        for call_id, call in self._calls.by_id.items():
            yield WaitingCall(call, path)
            for key, subagent in self.subagents_of(call_id).items():
                yield from subagent.open_calls((*path, Nesting(call.block, key)))

    def find_call(self, pending_id: str, path: tuple[Nesting, ...] = ()) -> WaitingCall | None:
        """The one of `open_calls` that a decision calls so."""
        call_id, _ = split_pending_id(pending_id)
        call = self.calls.get(pending_id) or self.calls.get(call_id)
        if call and call.pending_id == pending_id:
            return WaitingCall(call, path)
        nesting = self._nestings.get(pending_id) or self._nestings.get(call_id)
        if nesting and (subagent := self.subagents_of(nesting.call["id"]).get(nesting.key)):
            return subagent.find_call(pending_id, (*path, nesting))
        return None

    def waiting_calls(self) -> Iterator[WaitingCall]:
        """Those of `open_calls` that wait for somebody."""
        return (each for each in self.open_calls() if each.call.wait)

    @property
    def next_deadline(self) -> float | None:
        """When the first of the waiting calls expires, in Unix seconds."""
        waits = (each.call.wait for each in self.open_calls())
        return min((wait.expires_at for wait in waits if wait and wait.expires_at), default=None)

    def has_failed_before(self, call_id: str, *, toolset: str) -> bool:
        """Whether an earlier action of a toolset has failed, in the reply that has this call."""
        for earlier_id, result in self._calls.results.items():
            if earlier_id == call_id:
                break
            if result.get("is_error") and result.get("toolset_name") == toolset:
                return True
        return False

    def messages_if_closed(self, results: Iterable[CallResult]) -> Sequence[Message]:
        """The history with all that waits to join it, were the awaited calls to end so."""
        history = self._history.draft()
        blocks = dict(self._calls.results)
        for result in results:
            blocks[result.id] = result_block(blocks[result.id], result.content, result.is_error)
        if blocks:
            history.add_results(list(blocks.values()))
        if not history.server_calls:
            self._inbox.delivered_copy().empty_into(history)
        return history.messages

    # Side effects

    def effects_since(self, count: int) -> list[Effect]:
        """The side effects that were started, but for the first `count` that have ended."""
        effects = self._effects[count:]
        for call in self._calls.by_id.values():
            effects += self._effects_of(call, succeeded=None)
        on_the_server = filter(has_side_effects, self._history.server_calls.values())
        effects += [Effect(call, None) for call in on_the_server]
        return effects + [Effect({"name": name}, None) for name in sorted(self._streaming_effects)]

    def inner_effects(self, call_id: str) -> list[Effect]:
        """The side effects that the sub-agents of an open call have started."""
        subagents = self.subagents_of(call_id).values()
        return [effect for each in subagents for effect in each.effects_since(0)]

    def _effects_of(self, call: OpenCall, succeeded: bool | None) -> list[Effect]:
        own = [Effect(call.block, succeeded)] if call.may_have_run else []
        return own + self.inner_effects(call.id) if self._subagents else own
