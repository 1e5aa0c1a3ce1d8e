"""All that can be asked of a turn. Every interface issues these, and none has its own version."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

from .._journal.content import Block, cut, encodable, text_block
from .._journal.entries import ClientTools, Ended, Entry, Input, Queued, Resumed, Rewind, Steering
from .._journal.journal import Journal
from .._journal.stops import OwnStop, stop_for
from . import closing, replies
from .decisions import Decision, check_decisions, record_decision, record_expiry

_MESSAGE_CHARS = 2000


def prompt(
    journal: Journal, content: list[Block], at: float, id: str | None = None
) -> Iterator[Entry]:
    """Begin a turn. That closes whatever the last one left open, or was turned down for.

    A prompt whose `id` the journal has already is ignored, so a delivery can be repeated.
    """
    if not journal.has_input(id):
        yield from _begin_turn(journal, content, at, id)


def enqueue(journal: Journal, prompt: Queued) -> Iterator[Entry]:
    """Keep a prompt for when the turn has ended, unless the journal has its id."""
    if not journal.has_input(prompt.id):
        yield prompt


def dequeue(journal: Journal, at: float) -> Iterator[Entry]:
    """Begin the turn of the next prompt. Those that it has interrupted are begun and cancelled."""
    next_prompt = journal.next_prompt
    for queued in journal.queued:
        if queued is next_prompt:
            yield from _begin_turn(journal, queued.content, at, queued.id)
            return
        if queued.interrupts:
            yield from _begin_turn(journal, queued.content, at, queued.id)
            yield from cancel(journal, at)


def _begin_turn(
    journal: Journal, content: list[Block], at: float, id: str | None
) -> Iterator[Entry]:
    if journal.entries:
        yield from _close_turn(journal, at)
    yield Input(content, "prompt", at, id)


def _close_turn(journal: Journal, at: float) -> Iterator[Entry]:
    turned_down = journal.last_stop if stop_for(journal.last_stop).withdraws else None
    yield from expire(journal, at)
    yield from closing.close_calls(journal, "the user sent a new message instead", at)
    yield from replies.deliver(journal)
    if turned_down:
        yield from _withdraw(journal, turned_down, at)
    yield from replies.tell_of_a_crash(journal)
    yield from replies.abandon_server_calls(journal)


def steer(
    journal: Journal, content: list[Block], at: float, id: str | None = None
) -> Iterator[Entry]:
    """Give the model words for its next request. `id` is as for `prompt`."""
    if not journal.turns:
        raise ValueError("There is no turn to steer. Give a prompt first.")
    if not journal.has_input(id):
        yield Steering(content, at, id)


def decide(
    journal: Journal, decisions: Iterable[Decision], at: float, *, in_time: bool = False
) -> Iterator[Entry]:
    """Record decisions. Raises unless each fits a call that waits, and gives a usable value.

    Args:
        in_time: They were accepted before their deadlines, even if those have passed since.
    """
    yield from [
        waiting.wrap(entry)
        for decision, waiting in check_decisions(journal, decisions, 0 if in_time else at)
        for entry in record_decision(decision, waiting.call, at)
    ]


def bring_tools(journal: Journal, definitions: list[dict[str, Any]] | None) -> Iterator[Entry]:
    """Give the turn a client's tools, in place of those that it has. `None` changes nothing."""
    if definitions is not None and definitions != list(journal.client_tools):
        is_repeated = definitions and definitions == journal.last_client_tools
        yield ClientTools(None if is_repeated else definitions)


def expire(journal: Journal, now: float) -> Iterator[Entry]:
    """End the waits whose deadline has come."""
    for waiting in list(journal.waiting_calls()):
        wait = waiting.call.wait
        if wait and wait.expires_at is not None and wait.expires_at <= now:
            yield waiting.wrap(record_expiry(wait, now))


def cancel(journal: Journal, at: float) -> Iterator[Entry]:
    """Close the calls that wait, and end the turn. An answered or failed turn stays as it is."""
    status = journal.status
    if status not in ("unfinished", "paused", "cancelled"):
        return
    for waiting in list(journal.waiting_calls()):
        yield waiting.wrap(closing.result_of(journal, waiting.call, "the turn was cancelled", at))
    if status != "cancelled":
        yield Ended("cancelled", at=at)


def end(
    journal: Journal,
    outcome: Literal["cancelled", "failed"],
    error: BaseException | str | None,
    at: float,
) -> Iterator[Entry]:
    """Record that work on a turn has stopped before its answer. Calls that wait go on waiting.

    `error` is the exception, or only the name of its class.
    """
    if journal.is_answered:
        return
    message = None
    if isinstance(error, BaseException):
        with suppress(Exception):  # an exception's `__str__` is the user's code
            message = encodable(cut(str(error), _MESSAGE_CHARS)) or None
        error = type(error).__name__
    yield Ended(outcome, error, at, message)


def resume(journal: Journal) -> Iterator[Entry]:
    """Let a turn that has failed, or was cancelled, go on."""
    if journal.ending:
        yield Resumed()


def rewind(journal: Journal, index: int, at: float, *, withdraws: bool = False) -> Iterator[Entry]:
    """Go back to before a prompt. The next one will tell the model what that does not undo.

    Args:
        index: The prompt's, counted as in a list.
        withdraws: The turn was turned down, so not even its calls' inputs may be quoted.
    """
    index = journal.turn_index(index)
    effects = journal.effects_since(journal.turns[index].before.effects)
    yield from closing.close_calls(journal, "the user went back", at)
    note = []
    if effects:
        listed = closing.describe([e.without_input() for e in effects] if withdraws else effects)
        heading = "A part of this conversation was taken back. Its calls were not undone"
        note.append(text_block(f"[{heading}:\n{listed}]"))
    yield Rewind(index, note, withdraws)


def start(
    journal: Journal, content: list[Block] | None, at: float, *, id: str | None, back_to: int | None
) -> Iterator[Entry]:
    """Give a prompt, or else resume.

    With `back_to`, the prompt takes the place of the one with that index, and by default is that
    one again.
    """
    if back_to is not None and not journal.has_input(id):
        content = content or journal.turns[journal.turn_index(back_to)].prompt
        yield from rewind(journal, back_to, at)
    if content:
        yield from prompt(journal, content, at, id)
    elif back_to is None:
        yield from resume(journal)


def _withdraw(journal: Journal, reason: str, at: float) -> Iterator[Entry]:
    """Take out what was turned down, which would otherwise fail every later request too."""
    first = journal.first_unanswered_turn
    if reason == "refusal":  # a refusal is about the whole task, however far that had come
        first = min(first, len(journal.turns) - 1)
    if reason != OwnStop.REJECTED and 0 <= first < len(journal.turns):
        yield from rewind(journal, first, at, withdraws=True)
        if len(journal.failures) < 2:
            return  # the prompt is the likely cause, so what came before it gets another try
    yield from replies.withdraw_unanswered(journal, reason)
