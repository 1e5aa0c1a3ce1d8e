"""What any process may ask of an active turn. Its holder moves that into the journal.

A command can be delivered twice, and has its effect once.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from time import time
from typing import Any, TypeAlias

import msgspec

from .. import Decision
from .._journal.content import Block
from .._journal.entries import Entry, Queued
from .._journal.journal import Journal
from .._turn import commands
from .._turn.decisions import call_awaiting


class _Command(msgspec.Struct, frozen=True, tag=str.lower):
    id: str


class Send(_Command, frozen=True):
    content: list[Block]


class Decide(_Command, frozen=True):
    """Decisions count as made `at` the time when they were accepted, however late a worker is."""

    decisions: list[Decision]
    at: float = 0
    client_tools: list[dict[str, Any]] | None = None


class Cancel(_Command, frozen=True):
    pass


class Start(_Command, frozen=True):
    prompt: Queued


class Wake(_Command, frozen=True):
    """Posting it ends a sleep, and it has no other effect."""


Command: TypeAlias = Send | Decide | Cancel | Start | Wake

_decoder = msgspec.json.Decoder(Command)


def encode(command: Command) -> bytes:
    return msgspec.json.encode(command) + b"\n"


def decode(lines: bytes) -> list[Command]:
    return _decoder.decode_lines(lines)


def cancels(command: Command, journal: Journal) -> bool:
    """Whether a command ends the turn. A prompt that is repeated interrupts nothing."""
    if isinstance(command, Start):
        return command.prompt.interrupts and not journal.has_input(command.prompt.id)
    return isinstance(command, Cancel)


def has_cancel(posted: Iterable[Command], journal: Journal) -> bool:
    return any(cancels(command, journal) for command in posted)


def concerns_a_running_call(command: Decide, journal: Journal) -> bool:
    """Whether a call is in mid-run, so that its tool's end or a recovery may close it first."""
    found = filter(None, (journal.find_call(each.call_id) for each in command.decisions))
    return any(call.has_started and call.waits_for != "external" for call, _ in found)


def is_awaited(command: Decide, journal: Journal) -> bool:
    """Whether its calls still wait. This is quick, whereas a refusal searches for its reason."""
    return all(call_awaiting(decision, journal) for decision in command.decisions)


def entries_of(command: Send | Decide | Start, journal: Journal) -> Iterator[Entry]:
    """A command's entries. Raises `ValueError` for a decision on a call that does not wait."""
    if isinstance(command, Decide):
        decided = commands.decide(journal, command.decisions, command.at or time())
        return chain(decided, commands.bring_tools(journal, command.client_tools))
    if isinstance(command, Start):
        return commands.enqueue(journal, command.prompt)
    return commands.steer(journal, command.content, time(), command.id)


def missing_entries(posted: Iterable[Command], journal: Journal) -> Iterator[Entry]:
    """The entries of the steering, decisions and prompts that the journal does not have yet."""
    for command in posted:
        if isinstance(command, Decide) and not is_awaited(command, journal):
            continue
        if not isinstance(command, Cancel | Wake):
            with suppress(ValueError):
                yield from entries_of(command, journal)
