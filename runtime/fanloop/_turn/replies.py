"""The entries around a request: those that make the history sendable, and those for its reply."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from .._journal import revisions
from .._journal.content import THINKING, Block, has_calls, of_the_server, text_block
from .._journal.entries import CallResult, Delivery, Entry, Input, Lost, Reply, Restart
from .._journal.journal import Journal
from .._journal.late_results import as_ordinary_calls
from .._journal.repair import has_side_effects, is_unsigned_thinking, repair_reply
from .._journal.stops import OwnStop, Then, stop_for

_CARRY_ON = "You were interrupted. Carry on with the task, and give your answer in full."


# Before a request


def prepare_request(journal: Journal, setup: str, *, keeps_tool_changes: bool) -> Iterator[Entry]:
    """What the history needs before it can be sent with this system prompt and these tools."""
    history = journal.history
    if journal.has_steering and stop_for(journal.last_stop).withdraws:
        # New words take the place of what was turned down, as a new prompt would.
        yield from withdraw_unanswered(journal, str(journal.last_stop))
    drops_tool_changes = not keeps_tool_changes and history.tool_changes is not None
    is_setup_changed = history.setup not in (None, setup) or drops_tool_changes
    # A user's words interrupt a call that the server has paused. A late result waits for its end.
    if journal.has_held_input and (
        journal.has_steering or is_setup_changed or not history.server_calls
    ):
        yield Delivery()
    if journal.streaming_effects:
        yield from tell_of_a_crash(journal)
    if is_setup_changed:
        yield from abandon_server_calls(journal)
    # A restart leaves no setup, so it is no longer known which tools those calls were made with.
    if journal.has_used_background and (is_setup_changed or history.setup is None):
        revision = as_ordinary_calls(history.messages)
        if revision.messages:
            yield revision
    if is_setup_changed:
        yield Restart("setup")
    # Some models refuse a history that ends with their own words, unless they paused there.
    # All refuse one that ends in thinking.
    last = history.messages[-1]
    if last["role"] == "assistant":
        goes_on = _is_mid_turn(journal) and (history.setup or history.server_calls)
        if not goes_on or last["content"][-1]["type"] in THINKING:
            yield from note(journal, _CARRY_ON)


def prepare_change(journal: Journal) -> Iterator[Entry]:
    """End the history with the user's words, so that it stays sendable when a part of it goes."""
    yield from abandon_server_calls(journal)
    if journal.history.messages[-1]["role"] == "assistant":
        yield from note(journal, _CARRY_ON)


def note(journal: Journal, text: str) -> Iterator[Entry]:
    """Tell the model something on the runtime's behalf, in the next request."""
    yield from deliver(journal)
    yield from abandon_server_calls(journal)
    yield Input([text_block(text)], "runtime")


def deliver(journal: Journal) -> Iterator[Entry]:
    """Let what was held back join the history. No request may be in flight."""
    if journal.has_held_input:
        yield Delivery()


def withdraw_unanswered(journal: Journal, reason: str) -> Iterator[Entry]:
    """Take out of the history what followed the last reply, and was turned down for `reason`."""
    if reason == OwnStop.REJECTED:
        revision = revisions.withdraw_files(journal.history)
    else:
        revision = revisions.withdraw_unanswered(journal.history, journal.recent_input)
    if revision.messages:
        yield revision


# After a request


def record_reply(
    journal: Journal,
    content: list[Block],
    stop_reason: str,
    *,
    streamed: list[Block],
    setup: str,
    at: float,
    container: dict[str, Any] | None,
    tools: list[dict[str, Any]] | None,
    tool_changes: Sequence[Block],
) -> Iterator[Entry]:
    """What can be kept of a reply. Calls that may not run get their results at once.

    `streamed` are the blocks that the server sent, which middleware may have changed since.
    """
    stop = stop_for(stop_reason)
    if stop.then is Then.ANSWER and has_calls(content):
        stop_reason = "tool_use"  # some gateways never give this reason
        stop = stop_for(stop_reason)
    kept = content if stop.keep else []
    if kept and stop.then in (Then.ASK_AGAIN, Then.FAIL) and is_unsigned_thinking(kept[-1]):
        kept = kept[:-1]  # the thinking was cut off before its signature
    kept, problems = repair_reply(
        kept,
        journal.call_ids,
        mid_turn=stop.mid_turn,
        keep_unsigned=journal.keeps_unsigned_thinking,
    )
    repeats_tools = tools is not None and tools == journal.last_declared
    yield Reply(
        kept,
        str(stop_reason),
        setup=setup,
        container=container,
        problems=problems,
        at=at,
        tools=None if repeats_tools else tools,
        repeats_tools=repeats_tools,
        tool_changes=tuple(tool_changes) if kept else (),
    )
    if journal.awaited and stop.then is not Then.RUN_CALLS:
        text = f"Not run: {stop.why}. Call it again if needed, with less input."
        for call_id in [each for each in journal.calls if each in journal.awaited]:
            yield CallResult(call_id, text, is_error=True, failure="not_run", at=at)
    if journal.history.server_calls and not _is_mid_turn(journal):
        yield from abandon_server_calls(journal)
    if calls := list(filter(has_side_effects, of_the_server(streamed))):
        kept_ids = {block.get("id") for block in kept}
        yield from tell_of_lost_calls(call for call in calls if call.get("id") not in kept_ids)


# The server's calls


def tell_of_lost_calls(blocks: Iterable[Block]) -> Iterator[Entry]:
    """Blocks of a reply are not kept. The model must still hear of the server's calls in them."""
    return _lost({str(block.get("name")) for block in blocks if has_side_effects(block)})


def tell_of_a_crash(journal: Journal) -> Iterator[Entry]:
    """The same, for a reply that was streaming when its process died."""
    return _lost(journal.streaming_effects)


def abandon_server_calls(journal: Journal) -> Iterator[Entry]:
    """Drop the server's unfinished calls, since nothing but results may follow them."""
    if abandoned := list(journal.history.server_calls.values()):
        yield Restart("unfinished")
        yield from tell_of_lost_calls(abandoned)


def _lost(names: Set[str]) -> Iterator[Entry]:
    if names:
        tools = sorted(names)
        text = (
            f"[A part of your reply was lost, in which you had called: {', '.join(tools)}. "
            "That may have taken effect; check before repeating it.]"
        )
        yield Lost(tools, [text_block(text)])


def _is_mid_turn(journal: Journal) -> bool:
    then = stop_for(journal.last_stop).then
    return then is Then.CONTINUE or (then is Then.RUN_CALLS and has_calls(journal.last_reply))
