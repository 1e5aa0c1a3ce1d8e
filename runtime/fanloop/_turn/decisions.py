"""What a person says about a pending call, and the journal entries that record it."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import structs, to_builtins

from .._errors import TooLate
from .._journal import entries
from .._journal.calls import CallState, OpenCall, WaitingCall, split_pending_id
from .._journal.content import Block, calling_code, content_text, cut, encodable
from .._journal.journal import Journal
from .._journal.values import Room, allowed_for, as_data, fit, read_iterators, read_value
from .._schema import tool_input
from .._settings import Limits
from ..events import PendingCall

_KINDS_FOR = {
    "approval": ("approve", "deny"),
    "external": ("answer", "deny"),
    "question": ("answer", "deny"),
}
_DENIED = "Denied by the user."
_QUOTED_CHARS = 200
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Decision:
    """A verdict on one pending call, for `Conversation.decide`.

    Attributes:
        call_id: The `id` of the pending call.
        kind: `approve` a call that needs approval, `answer` an external one or a question, `deny`
            any, or `time_out` one that has a deadline.
        value: The answer, or the reason for a denial.
        by: Who decided. The journal keeps it, and the model does not see it.
        input: The arguments with which an approved call runs, in place of the model's.
    """

    call_id: str
    kind: Literal["approve", "deny", "answer", "time_out"]
    value: Any = None
    by: str | None = None
    input: dict[str, Any] | None = None


def pending_calls(journal: Journal) -> list[PendingCall]:
    """Their data is copied, so that a change to it cannot reach the journal."""
    return [
        PendingCall(
            id=call.pending_id,
            name=call.block["name"],
            input=to_builtins(call.block["input"]),
            kind=call.wait.kind,
            via=tuple(nesting.call["name"] for nesting in path),
            info=to_builtins(call.wait.info),
            expires_at=call.wait.expires_at,
            schema=to_builtins(call.wait.schema),
            for_client=call.wait.for_client,
        )
        for call, path in journal.waiting_calls()
        if call.wait
    ]


def as_json(decision: Decision) -> Decision:
    """A decision with the same effect, which holds only JSON data. Raises for a wrong type."""
    _check_types(decision)
    if decision.kind != "answer":
        edited = None if decision.input is None else as_data(decision.input, "input")
        return replace(decision, value=encodable(str(decision.value or "")), input=edited)
    if _is_for_a_question(decision):
        return replace(decision, value=as_data(decision.value, "The answer"))
    content, _ = fit(read_value(read_iterators(decision.value)), Room(sys.maxsize))
    return replace(decision, value=content)


def _is_for_a_question(decision: Decision) -> bool:
    _, question = split_pending_id(decision.call_id)
    return question is not None


# Checking


def check_decisions(
    journal: Journal, decisions: Iterable[Decision], at: float
) -> Iterator[tuple[Decision, WaitingCall]]:
    """Each decision, as JSON, with its call. Raises for one that no call can take at that time."""
    decided = set()
    for decision in map(as_json, decisions):
        found = None if decision.call_id in decided else call_awaiting(decision, journal)
        decided.add(decision.call_id)
        if found is None:
            pending = [each.call.pending_id for each in journal.waiting_calls()]
            state = why_not_pending(decision.call_id, journal)
            error = TooLate if _is_too_late(decision, journal) else ValueError
            raise error(f"Call {decision.call_id!r} {state}. Pending: {pending}.")
        has_passed_approval = found.call.was_approved and found.call.waits_for == "external"
        if decision.kind == "approve" and has_passed_approval:
            raise TooLate(f"Call {decision.call_id!r} is already decided: it was approved.")
        if found.call.wait:
            _check_fits(decision, found.call.block, found.call.wait, at)
        yield decision, found


def call_awaiting(decision: Decision, journal: Journal) -> WaitingCall | None:
    """The call that a decision names, unless that is decided, closed or unknown."""
    found = journal.find_call(decision.call_id)
    if found and (found.call.wait or _is_early_answer(decision, found.call, journal)):
        return found
    return None


def _check_types(decision: Decision) -> None:
    if not isinstance(decision.call_id, str):
        given = type(decision.call_id).__name__
        raise TypeError(f"A call is named by its id, as in pending[0].id, not by {given}.")
    entries.check_input_id(decision.by, "by")
    if not isinstance(decision.input, dict | None):
        raise TypeError(f"input takes a dict of arguments, not {type(decision.input).__name__}.")
    if decision.input is not None and decision.kind != "approve":
        raise ValueError("Only an approval can have an input.")


def _is_early_answer(decision: Decision, call: OpenCall, journal: Journal) -> bool:
    """A job's callback can come before the tool that began the job has returned `Deferred`."""
    may_be_running = call.state in (CallState.STARTED, CallState.NEW)  # NEW, if it is `read_only`
    if decision.kind != "answer" or not may_be_running or call.early_answer:
        return False
    return not _waits_for_subagent(call.id, journal)


def _is_too_late(decision: Decision, journal: Journal) -> bool:
    """Whether a decision that no call awaits has missed its time, and is not wrong or early."""
    call_id, question = split_pending_id(decision.call_id)
    call = next((call for call, _ in journal.open_calls() if call.id == call_id), None)
    if call is None:
        return call_id in journal.call_ids
    if question:
        return question <= len(call.answers)
    return call.early_answer is not None or (decision.kind != "answer" and call.was_approved)


def _waits_for_subagent(call_id: str, journal: Journal) -> bool:
    found = journal.find_call(call_id)
    if found is None:
        return False
    for nesting in found.path:
        journal = journal.subagents_of(nesting.call["id"])[nesting.key]
    return any(any(each.waiting_calls()) for each in journal.subagents_of(call_id).values())


def _check_fits(decision: Decision, call: Block, wait: entries.Waiting, at: float) -> None:
    subject = f"Call {decision.call_id!r}"
    if wait.expires_at is not None and wait.expires_at <= at:
        raise TooLate(f"{subject} was closed: it expired {at - wait.expires_at:.0f} s ago.")
    if decision.kind == "time_out":
        if wait.expires_at is None:
            raise ValueError(f"{subject} has no deadline. Give it one with expires_after.")
        return
    allowed = _KINDS_FOR[wait.kind]
    if decision.kind not in allowed:
        methods = " or ".join(f"{kind}()" for kind in allowed)
        raise ValueError(f"{subject} is of kind {wait.kind!r}: use {methods}.")
    if decision.input is not None:
        if calling_code(call):
            raise ValueError(f"{subject} was made by code, which cannot be told of an edit.")
        _check_against(wait.schema, decision.input, f"{subject} cannot take this input")
    elif decision.kind == "answer" and wait.kind == "question":
        _check_against(wait.schema, decision.value, f"{subject} cannot take this answer")


def _check_against(schema: dict[str, Any] | None, value: Any, refusal: str) -> None:
    if problems := tool_input.checker(schema or {})(value):
        lines = [
            cut(": ".join([*map(str, path), message]), _QUOTED_CHARS)
            for path, message in problems[:_PROBLEMS_SHOWN]
        ]
        raise ValueError(f"{refusal}: {'; '.join(lines)}.")


def why_not_pending(pending_id: str, journal: Journal) -> str:
    """Ends a sentence about a call. A browser may read it, so it quotes no tool and no person."""
    call_id, _ = split_pending_id(pending_id)
    if call_id not in journal.call_ids:
        return "is unknown"
    for call, _ in journal.waiting_calls():
        if call.id == pending_id != call.pending_id:
            return f"has asked a question, whose id is {call.pending_id!r}"
    if _waits_for_subagent(pending_id, journal):
        return "waits for its sub-agent"
    ending = _ending_of(pending_id, journal) or _result_above(call_id, journal)
    if ending and ending.expired:
        return "was closed: it expired, as no decision came in time"
    if isinstance(ending, entries.CallResult) and ending.failure in ("not_run", "unknown"):
        # The runtime wrote this line, unless it is a denial. Further lines quote calls' inputs.
        reason = content_text(ending.content).partition("\n")[0]
        if not reason.startswith(_DENIED):
            return f"was closed ({cut(reason, _QUOTED_CHARS)})"
    if isinstance(ending, entries.CallResult) and ending.is_error:
        answers = [each for each in _about(call_id, journal) if isinstance(each, entries.Answered)]
        if answers and answers[-1].expired:
            return "was closed: its question expired"
    return "is already decided"


# Reading decisions back


def _about(call_id: str, journal: Journal) -> Iterator[entries.Entry]:
    """The entries, at any depth, that concern a call."""
    for _, entry in map(entries.unnest, journal.entries):
        if isinstance(entry, entries.Reply):
            if any(block.get("id") == call_id for block in entry.content):
                yield entry
        elif getattr(entry, "id", None) == call_id:
            yield entry


def _ending_of(pending_id: str, journal: Journal) -> entries.Answered | entries.CallResult | None:
    """The entry that has ended a wait for an answer, or else the call."""
    call_id, question = split_pending_id(pending_id)
    about = list(_about(call_id, journal))
    answers = [each for each in about if isinstance(each, entries.Answered) and not each.early]
    if question and question <= len(answers):
        return answers[question - 1]
    return next((each for each in about if isinstance(each, entries.CallResult)), None)


def _result_above(call_id: str, journal: Journal) -> entries.Answered | entries.CallResult | None:
    """The result that has closed a sub-agent's call, by closing a call above it."""
    for above, entry in map(entries.unnest, journal.entries):
        if above and isinstance(entry, entries.Waiting) and entry.id == call_id:
            return next(filter(None, (_ending_of(id, journal) for id in reversed(above))), None)
    return None


def is_recorded(decision: Decision, journal: Journal) -> bool:
    """Whether the journal holds this very decision, whoever made it."""
    decision = as_json(decision)
    if decision.kind == "time_out":
        ending = _ending_of(decision.call_id, journal)
        return ending is not None and ending.expired
    if _is_for_a_question(decision):
        ending = _ending_of(decision.call_id, journal)
        said = (None, _denial(decision)) if decision.kind == "deny" else (decision.value, None)
        return isinstance(ending, entries.Answered) and (ending.value, ending.refusal) == said
    call: Block = {}
    for entry in _about(decision.call_id, journal):
        match entry, decision.kind:
            case entries.Reply(), _:
                call = next(each for each in entry.content if each.get("id") == decision.call_id)
            case entries.Verdict(approved=True), "approve":
                return entry.input == decision.input
            case entries.Answered(early=True), "answer":
                return bool(entry.value == _result(decision, call))
            case entries.CallResult(), "answer":
                return not entry.expired and entry.content == _result(decision, call)
            case entries.CallResult(), "deny":
                return entry.content == _denial(decision)
    return False


# Recording


def record_decision(decision: Decision, call: OpenCall, at: float) -> list[entries.Entry]:
    """The entries for a checked decision on `call`, in that call's own journal."""
    by = decision.by
    if decision.kind == "approve":
        return [entries.Verdict(call.id, approved=True, at=at, by=by, input=decision.input)]
    if decision.kind == "time_out" and call.wait:
        return [structs.replace(record_expiry(call.wait, at), by=by)]
    if call.waits_for == "question":
        if decision.kind == "deny":
            return [entries.Answered(call.id, refusal=_denial(decision), at=at, by=by)]
        return [entries.Answered(call.id, decision.value, at=at, by=by)]
    if decision.kind == "answer":
        content = _result(decision, call.block)
        if call.wait is None:
            return [entries.Answered(call.id, content, at=at, by=by, early=True)]
        return [entries.CallResult(call.id, content, at=at, by=by)]
    text = _denial(decision)
    if call.has_started:  # its tool has handed a job off, and a denial does not undo that
        return [entries.CallResult(call.id, text, is_error=True, failure="unknown", at=at, by=by)]
    return [
        entries.Verdict(call.id, approved=False, at=at, by=by),
        entries.CallResult(call.id, text, is_error=True, failure="denied", at=at, by=by),
    ]


def record_expiry(wait: entries.Waiting, at: float) -> entries.Answered | entries.CallResult:
    """The entry for a wait that has reached its deadline."""
    if wait.kind == "question":
        return entries.Answered(wait.id, refusal="No answer came in time.", at=at, expired=True)
    if wait.default is not None:
        return entries.CallResult(wait.id, wait.default, at=at, expired=True)
    failure: entries.Failure = "unknown"
    text = "No answer came in time. Whoever had the call may have acted on it."
    if wait.kind == "approval":
        failure = "not_run"
        text = "Not run: nobody approved it in time."
    return entries.CallResult(wait.id, text, is_error=True, failure=failure, at=at, expired=True)


def _result(decision: Decision, call: Block) -> Any:
    """The result that an answer gives a call. `as_json` has read its value already."""
    content = allowed_for(call, decision.value, is_error=False)
    return fit(content, Room(Limits().result_chars))[0]


def _denial(decision: Decision) -> str:
    return cut(f"{_DENIED} {decision.value}".strip(), Limits().result_chars)
