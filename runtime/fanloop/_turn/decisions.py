"""What a person says about a pending call, and the journal entries that record it."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .._journal import entries
from .._journal.calls import WaitingCall
from .._journal.content import Block
from .._journal.journal import Journal
from .._journal.values import Room, allowed_for, fit, read_iterators, read_value
from .._settings import Limits
from ..events import PendingCall


@dataclass(frozen=True)
class Decision:
    """A verdict on one pending call, for `Conversation.decide`.

    Attributes:
        call_id: The `id` of the pending call.
        kind: `approve` a call that needs approval, `answer` an external one, or `deny` either.
        value: The answer, or the reason for a denial.
    """

    call_id: str
    kind: Literal["approve", "deny", "answer"]
    value: Any = None


_KINDS_FOR = {"approval": ("approve", "deny"), "external": ("answer", "deny")}


def pending_calls(journal: Journal) -> list[PendingCall]:
    return [
        PendingCall(
            id=call.block["id"],
            name=call.block["name"],
            input=copy.deepcopy(call.block["input"]),
            kind=call.waits_for or "approval",
            via=tuple(nesting.call["name"] for nesting in path),
        )
        for call, path in journal.waiting_calls()
    ]


def check_decisions(
    journal: Journal, decisions: Iterable[Decision]
) -> Iterator[tuple[Decision, WaitingCall]]:
    """Each decision with its call. Raises for one that fits no call that waits."""
    waiting = {each.call.id: each for each in journal.waiting_calls()}
    for decision in decisions:
        call_id = decision.call_id
        if not isinstance(call_id, str):
            given = type(call_id).__name__
            raise TypeError(f"A call is named by its id, as in pending[0].id, not by {given}.")
        if call_id not in waiting:
            state = "is already decided" if call_id in journal.call_ids else "is unknown"
            raise ValueError(f"Call {call_id!r} {state}. Pending: {list(waiting)}.")
        call = waiting[call_id].call
        allowed = _KINDS_FOR[str(call.waits_for)]
        if decision.kind not in allowed:
            methods = " or ".join(f"{kind}()" for kind in allowed)
            raise ValueError(f"Call {call_id!r} is of kind {call.waits_for!r}: use {methods}.")
        yield decision, waiting.pop(call_id)


def is_recorded(decision: Decision, journal: Journal) -> bool:
    """Whether the journal holds this very decision."""
    call: Block = {}
    for entry in journal.entries:
        while isinstance(entry, entries.Nested):
            entry = entry.entry
        if isinstance(entry, entries.Reply):
            call = next((b for b in entry.content if b.get("id") == decision.call_id), call)
        elif (
            isinstance(entry, entries.Verdict | entries.CallResult) and entry.id == decision.call_id
        ):
            expected = record_decision(decision, call, at=0)[0]
            if isinstance(entry, entries.CallResult) and isinstance(expected, entries.CallResult):
                return entry.content == expected.content
            if entry == expected:
                return True
    return False


def record_decision(decision: Decision, call: Block, at: float) -> list[entries.Entry]:
    """The entries for a decision on `call`, in that call's own journal."""
    call_id = decision.call_id
    room = Room(Limits().result_chars)
    if decision.kind == "approve":
        return [entries.Verdict(call_id, approved=True)]
    if decision.kind == "answer":
        content = read_value(read_iterators(decision.value))
        content, _ = fit(allowed_for(call, content, is_error=False), room)
        return [entries.CallResult(call_id, content, at=at)]
    content, _ = fit(f"Denied by the user. {decision.value or ''}".strip(), room)
    return [
        entries.Verdict(call_id, approved=False),
        entries.CallResult(call_id, content, is_error=True, failure="denied", at=at),
    ]
