"""Which entries record a prompt, a reply, a note or a rewind, given a journal's state."""

from collections.abc import Iterable
from typing import Any

from msgspec.json import encode

from .content import THINKING, Block, Message, cut, has_calls, text_block
from .entries import (
    CallResult,
    Delivery,
    Entry,
    Failure,
    Input,
    Lost,
    Reply,
    Restart,
    Rewind,
)
from .importing import UNKNOWN_OUTCOME
from .journal import CallState, Effect, Journal, OpenCall
from .late_results import as_ordinary_calls
from .repair import has_side_effects, is_unsigned_thinking, repair_reply
from .revisions import withdraw_files, withdraw_unanswered
from .stops import OwnStop, Then, stop_for

_CARRY_ON = "You were interrupted. Carry on with the task, and give your answer in full."
_EFFECTS_LISTED = 100
_INPUT_CHARS = 300
_EFFECT_STATES = {True: "done", False: "failed", None: "outcome unknown"}


def add_prompt(journal: Journal, content: list[Block], at: float, id: str | None = None) -> None:
    """Begin a turn. That closes whatever the last one left open, or was turned down for."""
    turned_down = journal.last_stop if stop_for(journal.last_stop).withdraws else None
    close_calls(journal, "the user sent a new message instead", at)
    _deliver(journal)
    if turned_down:
        _withdraw(journal, turned_down, at)
    _tell_of_a_crash(journal)
    _abandon_server_calls(journal)
    journal.add(Input(content, "prompt", at, id))


def add_note(journal: Journal, text: str) -> None:
    """Tell the model something on the runtime's behalf, in the next request."""
    _deliver(journal)
    _abandon_server_calls(journal)
    journal.add(Input([text_block(text)], "runtime"))


def _deliver(journal: Journal) -> None:
    """Let what was held back join the history. No request may be in flight."""
    if journal.steering or journal.late_results:
        journal.add(Delivery())


def add_reply(
    journal: Journal,
    content: list[Block],
    stop_reason: str,
    *,
    streamed: list[Block],
    setup: str,
    at: float,
    container: dict[str, Any] | None = None,
) -> None:
    """Record what can be kept of a reply. Calls that may not run get their results at once.

    `streamed` are the blocks that the server sent, which middleware may have changed since.
    """
    stop = stop_for(stop_reason)
    if stop.then is Then.ANSWER and has_calls(content):
        stop_reason = "tool_use"  # some gateways never give this reason
        stop = stop_for(stop_reason)
    kept = content if stop.keep else []
    if kept and stop.then in (Then.ASK_AGAIN, Then.FAIL) and is_unsigned_thinking(kept[-1]):
        kept = kept[:-1]  # it was cut off before its signature
    kept, problems = repair_reply(
        kept,
        journal.call_ids,
        mid_turn=stop.mid_turn,
        keep_unsigned=journal.keeps_unsigned_thinking,
    )
    journal.add(
        Reply(kept, str(stop_reason), setup=setup, container=container, problems=problems, at=at)
    )
    if stop.then is not Then.RUN_CALLS:
        text = f"Not run: {stop.why}. Call it again if needed, with less input."
        for call_id in [each for each in journal.calls if each in journal.awaited]:
            journal.add(CallResult(call_id, text, is_error=True, failure="not_run", at=at))
    if not _is_mid_turn(journal):
        _abandon_server_calls(journal)
    if calls := list(filter(has_side_effects, streamed)):
        kept_ids = {block.get("id") for block in kept}
        add_lost_calls(journal, [call for call in calls if call.get("id") not in kept_ids])


def add_lost_calls(journal: Journal, blocks: Iterable[Block]) -> None:
    """Blocks of a reply are not kept. The model must still hear of the server's calls in them."""
    _add_lost(journal, {str(block.get("name")) for block in blocks if has_side_effects(block)})


def _tell_of_a_crash(journal: Journal) -> None:
    _add_lost(journal, journal.streaming_effects)


def _add_lost(journal: Journal, names: set[str]) -> None:
    if names:
        tools = sorted(names)
        text = (
            f"[A part of your reply was lost, in which you had called: {', '.join(tools)}. "
            "That may have taken effect; check before repeating it.]"
        )
        journal.add(Lost(tools, [text_block(text)]))


def prepare_request(journal: Journal, setup: str) -> None:
    """Add what the history needs before it can be sent with this system prompt and these tools."""
    history = journal.history
    if journal.steering and stop_for(journal.last_stop).withdraws:
        # New words take the place of what was turned down, as a new prompt would.
        _withdraw_unanswered(journal, str(journal.last_stop))
    is_setup_changed = history.setup not in (None, setup)
    # A user's words interrupt a call that the server has paused. A late result waits for its end.
    if journal.steering or is_setup_changed or not history.server_calls:
        _deliver(journal)
    _tell_of_a_crash(journal)
    if is_setup_changed:
        _abandon_server_calls(journal)
    # After a restart too, since it is no longer known which tools those calls were made with.
    if journal.has_used_background and history.setup != setup:
        revision = as_ordinary_calls(history.messages)
        if revision.messages:
            journal.add(revision)
    if is_setup_changed:
        journal.add(Restart("setup"))
    # Some models refuse a history that ends with their own words, unless they paused there.
    goes_on = _is_mid_turn(journal) and (history.setup or history.server_calls)
    last = history.messages[-1]
    # The API refuses a last message that ends in thinking, paused or not.
    if last["role"] == "assistant" and (not goes_on or last["content"][-1]["type"] in THINKING):
        add_note(journal, _CARRY_ON)


def prepare_change(journal: Journal) -> None:
    """End the history with the user's words, so that it stays sendable when a part of it goes."""
    _abandon_server_calls(journal)
    if journal.history.messages[-1]["role"] == "assistant":
        add_note(journal, _CARRY_ON)


def rewind(journal: Journal, index: int, at: float, *, withdraws: bool = False) -> None:
    """Go back to before a prompt. The next one will tell the model what that does not undo."""
    effects = journal.effects_since(journal.turns[index].effects_before)
    close_calls(journal, "the user went back", at)
    note = []
    if effects:
        listed = _describe_effects([e.without_input() for e in effects] if withdraws else effects)
        heading = "A part of this conversation was taken back. Its calls were not undone"
        note.append(text_block(f"[{heading}:\n{listed}]"))
    journal.add(Rewind(index, note, withdraws))


def close_calls(journal: Journal, why: str, at: float) -> None:
    """Give each open call an error result. `why` is for those that have not started."""
    for call in list(journal.calls.values()):
        for entry in closing_entries(call, why, at):
            journal.add(entry)


def closing_entries(call: OpenCall, why: str, at: float) -> list[Entry]:
    text, failure = _closing(call, why)
    return [CallResult(call.block["id"], text, is_error=True, failure=failure, at=at)]


def close_as_unknown(journal: Journal, call_id: str, at: float) -> None:
    """Close a call that had started when its process died, and must not run again."""
    text = with_inner_effects(UNKNOWN_OUTCOME, journal.calls[call_id])
    journal.add(CallResult(call_id, text, is_error=True, failure="unknown", at=at))


def sendable_messages(journal: Journal) -> list[Message]:
    """The history, with what a stop left open closed as a new prompt would close it."""
    is_stopped = journal.ending is not None and not any(journal.waiting_calls())
    if journal.awaited and not is_stopped:
        return journal.history.messages
    why = "the run was interrupted"
    errors = {call_id: _closing(journal.calls[call_id], why)[0] for call_id in journal.awaited}
    return journal.messages_if_closed(errors)


def with_inner_effects(text: str, call: OpenCall) -> str:
    """The text of a call's failure, with the side effects that its sub-agents had started."""
    effects = call.inner_effects()
    if not effects:
        return text
    return f"{text}\nIts sub-agent had started these calls:\n{_describe_effects(effects)}"


def _describe_effects(effects: list[Effect]) -> str:
    lines = []
    for call, succeeded in effects[-_EFFECTS_LISTED:]:
        arguments = cut(encode(call["input"]).decode(), _INPUT_CHARS) if "input" in call else ""
        lines.append(f"- {call.get('name')}({arguments}): {_EFFECT_STATES[succeeded]}")
    if earlier := effects[:-_EFFECTS_LISTED]:
        names = ", ".join(sorted({str(effect.call.get("name")) for effect in earlier}))
        lines.insert(0, f"- {len(earlier)} earlier calls of {names}")
    return "\n".join(lines)


def _closing(call: OpenCall, why: str) -> tuple[str, Failure]:
    if call.state is CallState.STARTED:
        return with_inner_effects(call.interruption or UNKNOWN_OUTCOME, call), "unknown"
    if call.waits_for == "external":
        text = f"No answer came: {why}. Whoever had the call may have acted on it."
        return text, "unknown"
    return call.interruption or f"Not run: {why}.", "not_run"


def _is_mid_turn(journal: Journal) -> bool:
    then = stop_for(journal.last_stop).then
    return then is Then.CONTINUE or (then is Then.RUN_CALLS and has_calls(journal.last_reply))


def _abandon_server_calls(journal: Journal) -> None:
    """Drop the server's unfinished calls, since nothing but results may follow them."""
    if not journal.history.server_calls:
        return
    abandoned = list(journal.history.server_calls.values())
    journal.add(Restart("unfinished"))
    add_lost_calls(journal, abandoned)


def _withdraw(journal: Journal, reason: str, at: float) -> None:
    """Take out what was turned down, which would otherwise fail every later request too."""
    first = journal.first_unanswered_turn
    if reason == "refusal":  # it is about the whole task, however far that had come
        first = min(first, len(journal.turns) - 1)
    if reason != OwnStop.REJECTED and 0 <= first < len(journal.turns):
        rewind(journal, first, at, withdraws=True)
        if len(journal.failures) < 2:
            return  # the prompt is the likely cause, so what came before it gets another try
    _withdraw_unanswered(journal, reason)


def _withdraw_unanswered(journal: Journal, reason: str) -> None:
    if reason == OwnStop.REJECTED:
        revision = withdraw_files(journal.history)
    else:
        revision = withdraw_unanswered(journal.history, journal.recent_input)
    if revision.messages:
        journal.add(revision)
