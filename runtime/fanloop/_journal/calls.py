"""The calls that have no result yet, and the states that each goes through.

    NEW ──► WAITING ──► APPROVED ──► STARTED

A call that needs nobody skips the two states in the middle, and a `read_only` one is STARTED only
once it has returned `Deferred`. An approved call may wait again, for an external answer. A call
that runs may wait too: for the result of a job, or for the answer to a question, which takes it
back to the state that it had. A call whose start was stored, but which was stopped before it began,
goes back to NEW or APPROVED. A result closes a call in any state.
"""

import enum
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from .content import Block
from .entries import Answered, CallResult, Entry, Nested, Verdict, Waiting, WaitsFor
from .repair import result_block

_QUESTION_ID = re.compile(r"(.+)-q(\d{1,9})")


class CallState(enum.Enum):
    """How far a call has come. It may be in the background in any of these states."""

    NEW = enum.auto()
    WAITING = enum.auto()  # for an approval, or for an answer
    APPROVED = enum.auto()
    STARTED = enum.auto()  # it may have had its side effect


_TRANSITIONS = {
    CallState.NEW: {CallState.WAITING, CallState.STARTED},
    CallState.WAITING: {CallState.APPROVED, CallState.NEW},
    CallState.APPROVED: {CallState.WAITING, CallState.STARTED},
    CallState.STARTED: set(CallState),
}


class Effect(msgspec.Struct, frozen=True, gc=False):
    """A call that may have changed something. `succeeded` is `None` if nobody knows."""

    call: Block
    succeeded: bool | None

    def without_input(self) -> "Effect":
        return Effect({"name": self.call.get("name")}, self.succeeded)


class OpenCall(msgspec.Struct, frozen=True, gc=False):
    """A call that has no result yet.

    Attributes:
        problem: Why its input is unusable, if it is.
        wait: The entry with which it began to wait, while it does.
        state_before_wait: The state that it had then.
        approval_for: The `tool` of its wait for an approval.
        is_edited: `block` has the arguments of its approval, and not the model's.
        is_repeatable: As its `Started` entry says.
        interruption: What to tell the model if it is closed instead of resumed.
        answers: Its questions so far, each with its answer.
        early_answer: Its result, should its tool defer that.
    """

    block: Block
    problem: str | None
    state: CallState = CallState.NEW
    wait: Waiting | None = None
    state_before_wait: CallState = CallState.NEW
    was_approved: bool = False
    approval_for: str | None = None
    is_edited: bool = False
    is_repeatable: bool | None = None
    interruption: str | None = None
    answers: tuple[tuple[str, Answered], ...] = ()
    early_answer: CallResult | None = None

    @property
    def id(self) -> str:
        call_id: str = self.block["id"]
        return call_id

    @property
    def pending_id(self) -> str:
        """What a decision calls it. Each question has an id, so no answer can go to the next."""
        return f"{self.id}-q{len(self.answers) + 1}" if self.waits_for == "question" else self.id

    @property
    def waits_for(self) -> WaitsFor | None:
        return self.wait.kind if self.wait else None

    @property
    def has_started(self) -> bool:
        return (self.state_before_wait if self.wait else self.state) is CallState.STARTED

    @property
    def may_have_run(self) -> bool:
        if self.wait is None:
            return self.state is CallState.STARTED
        return self.has_started or self.wait.kind == "external"


def split_pending_id(pending_id: str) -> tuple[str, int | None]:
    """The reverse of `OpenCall.pending_id`: the call's id, and any question's number."""
    question = _QUESTION_ID.fullmatch(pending_id)
    return (question[1], int(question[2])) if question else (pending_id, None)


class Nesting(NamedTuple):
    """Where a sub-agent's journal stands in its parent's: inside a call, under a key."""

    call: Block
    key: str

    def wrap(self, entry: Entry) -> Nested:
        return Nested(self.call["id"], self.key, entry)


class WaitingCall(NamedTuple):
    """An open call, as a decision needs it: with the sub-agents above it, outermost first."""

    call: OpenCall
    path: tuple[Nesting, ...]

    def wrap(self, entry: Entry) -> Entry:
        """An entry of the call's own journal, as the outermost journal takes it."""
        for nesting in reversed(self.path):
            entry = nesting.wrap(entry)
        return entry


class OpenCalls:
    """Owns a journal's open calls, and the results of a round until that has them all.

    Attributes:
        by_id: In the model's order.
        awaited: The ids of the calls that hold the round up. The others are in the background.
        results: Of the last reply's calls, by id. A call stands in for its result until that comes.
        has_overtaking_result: A result has replaced a `running` that the model had not yet seen.
    """

    def __init__(self) -> None:
        self.by_id: dict[str, OpenCall] = {}
        self.awaited: set[str] = set()
        self.results: dict[str, Block] = {}
        self.has_overtaking_result = False

    def open(self, reply: list[Block], problems: Mapping[str, str]) -> None:
        if self.awaited:
            raise ValueError("a reply follows a call that has no result")
        for block in reply:
            if block["type"] == "tool_use":
                self.by_id[block["id"]] = OpenCall(block, problems.get(block["id"]))
                self.results[block["id"]] = block
        self.awaited.update(self.results)

    def move(
        self, call_id: str, state: CallState, wait: Waiting | None = None, **changes: Any
    ) -> None:
        call = self.by_id[call_id]
        if state not in _TRANSITIONS[call.state]:
            raise ValueError(f"a call that is {call.state.name} cannot become {state.name}")
        self.by_id[call_id] = msgspec.structs.replace(call, state=state, wait=wait, **changes)

    def begin_wait(self, wait: Waiting) -> None:
        state = self.by_id[wait.id].state
        if wait.kind == "approval" and state is not CallState.NEW:
            raise ValueError(f"a call that is {state.name} cannot become one that needs approval")
        self.move(wait.id, CallState.WAITING, wait=wait, state_before_wait=state)
        if wait.kind == "approval":  # an answer cannot stand in for an approval
            self.change(wait.id, early_answer=None, approval_for=wait.tool)

    def take_verdict(self, verdict: Verdict) -> None:
        self.requeue(verdict.id, is_approved=verdict.approved)
        if verdict.input is not None:
            block = {**self.by_id[verdict.id].block, "input": verdict.input}
            self.change(verdict.id, block=block, is_edited=True)

    def take_answer(self, answer: Answered) -> None:
        call = self.by_id[answer.id]
        if answer.early:
            result = CallResult(answer.id, answer.value, at=answer.at, by=answer.by)
            self.change(answer.id, early_answer=result)
        elif call.wait and call.wait.kind == "question":
            answers = (*call.answers, (call.wait.info, answer))
            self.change(answer.id, state=call.state_before_wait, wait=None, answers=answers)
        else:
            raise ValueError("an answer follows no question")

    def change(self, call_id: str, **changes: Any) -> None:
        self.by_id[call_id] = msgspec.structs.replace(self.by_id[call_id], **changes)

    def requeue(self, call_id: str, *, is_approved: bool) -> None:
        state = CallState.APPROVED if is_approved else CallState.NEW
        self.move(call_id, state, was_approved=is_approved)

    def answer_as_running(self, call_id: str, text: str) -> None:
        running = result_block(self.by_id[call_id].block, text, is_error=False)
        self.awaited.remove(call_id)
        self.results[call_id] = {**running, "status": "running"}

    def close(self, call_id: str, result: Block) -> bool:
        """Take a call's result. Says whether that is late, since its round has ended without it."""
        del self.by_id[call_id]
        if call_id not in self.results:
            return True
        self.has_overtaking_result |= call_id not in self.awaited
        self.awaited.discard(call_id)
        self.results[call_id] = result
        return False

    def end_round(self) -> list[Block]:
        """Hand over the results, in the model's order. No call may be awaited."""
        results = list(self.results.values())
        self.results = {}
        self.has_overtaking_result = False
        return results
