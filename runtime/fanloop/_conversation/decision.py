"""What a person says about a pending call, and the journal entries that record it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from .._settings import Limits
from . import entries
from .content import result_content
from .journal import Journal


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


def entries_for(decisions: Iterable[Decision], journal: Journal) -> list[entries.Entry]:
    """The entries that record `decisions`. Raises unless each fits a call that waits."""
    waiting = {call_id: call.waiting for call_id, call in journal.open.items() if call.waiting}
    recorded: list[entries.Entry] = []
    for decision in decisions:
        call_id = decision.call_id
        if not isinstance(call_id, str):
            given = type(call_id).__name__
            raise TypeError(f"A call is named by its id, as in pending[0].id, not by {given}.")
        if call_id not in waiting:
            state = "is already decided" if call_id in journal.call_ids else "is unknown"
            raise ValueError(f"Call {call_id!r} {state}. Pending: {list(waiting)}.")
        waits_for = waiting.pop(call_id)
        if decision.kind not in _KINDS_FOR[waits_for]:
            methods = " or ".join(f"{kind}()" for kind in _KINDS_FOR[waits_for])
            raise ValueError(f"Call {call_id!r} is of kind {waits_for!r}: use {methods}.")
        recorded += decision_entries(decision)
    return recorded


def decision_entries(decision: Decision) -> list[entries.Entry]:
    """What the journal holds once `decision` is recorded."""
    call_id = decision.call_id
    if decision.kind == "approve":
        return [entries.Decision(call_id, approved=True)]
    if decision.kind == "answer":
        content, _, _ = result_content(decision.value, False, Limits().result_chars)
        return [entries.Result(call_id, content)]
    text = f"Denied by the user. {decision.value or ''}".strip()
    content, _, _ = result_content(text, True, Limits().result_chars)
    return [
        entries.Decision(call_id, approved=False),
        entries.Result(call_id, content, is_error=True),
    ]
