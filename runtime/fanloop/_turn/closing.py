"""Error results for calls that will not run, or will not be run again."""

from collections.abc import Iterator, Sequence

from msgspec.json import encode

from .._journal.calls import Effect, OpenCall
from .._journal.content import Message, cut
from .._journal.entries import CallResult, Failure
from .._journal.importing import UNKNOWN_OUTCOME
from .._journal.journal import Journal

_EFFECTS_LISTED = 100
_INPUT_CHARS = 300
_EFFECT_STATES = {True: "done", False: "failed", None: "outcome unknown"}


def close_calls(journal: Journal, why: str, at: float) -> Iterator[CallResult]:
    """Give each open call an error result. `why` is for those that have not started."""
    for call in list(journal.calls.values()):
        yield result_of(journal, call, why, at)


def result_of(journal: Journal, call: OpenCall, why: str, at: float) -> CallResult:
    """The result that closes a call in the state that it has."""
    failure: Failure = "unknown"
    if call.early_answer:
        return call.early_answer
    if call.waits_for == "external":
        text = f"No answer came: {why}. Whoever had the call may have acted on it."
    elif call.wait and call.has_started:
        text = f"Its question got no answer: {why}. What it had done before asking was not undone."
    elif any(any(each.waiting_calls()) for each in journal.subagents_of(call.id).values()):
        text = with_inner_effects(f"Its sub-agent got no answer: {why}.", journal, call.id)
    elif call.has_started:
        text = with_inner_effects(call.interruption or UNKNOWN_OUTCOME, journal, call.id)
    else:
        failure = "not_run"
        text = call.interruption or f"Not run: {why}."
    return CallResult(call.id, text, is_error=True, failure=failure, at=at)


def unknown_result(journal: Journal, call_id: str, at: float) -> CallResult:
    """For a call that had started when its process died, and must not run again."""
    if answer := journal.calls[call_id].early_answer:  # the job that it began has told the outcome
        return answer
    text = with_inner_effects(UNKNOWN_OUTCOME, journal, call_id)
    return CallResult(call_id, text, is_error=True, failure="unknown", at=at)


def sendable_messages(journal: Journal) -> Sequence[Message]:
    """The history, with what a stop left open closed as a new prompt would close it."""
    is_stopped = journal.ending is not None and not any(journal.waiting_calls())
    if journal.awaited and not is_stopped:
        return journal.history.messages
    results = close_calls(journal, "the run was interrupted", at=0)
    return journal.messages_if_closed(each for each in results if each.id in journal.awaited)


def with_inner_effects(text: str, journal: Journal, call_id: str) -> str:
    """The text of a call's failure, with the side effects that its sub-agents had started."""
    effects = journal.inner_effects(call_id)
    if not effects:
        return text
    return f"{text}\nIts sub-agent had started these calls:\n{describe(effects)}"


def describe(effects: list[Effect]) -> str:
    """A list of side effects, for the model to read."""
    lines = []
    for effect in effects[-_EFFECTS_LISTED:]:
        call = effect.call
        arguments = cut(encode(call["input"]).decode(), _INPUT_CHARS) if "input" in call else ""
        lines.append(f"- {call.get('name')}({arguments}): {_EFFECT_STATES[effect.succeeded]}")
    if earlier := effects[:-_EFFECTS_LISTED]:
        names = ", ".join(sorted({str(effect.call.get("name")) for effect in earlier}))
        lines.insert(0, f"- {len(earlier)} earlier calls of {names}")
    return "\n".join(lines)
