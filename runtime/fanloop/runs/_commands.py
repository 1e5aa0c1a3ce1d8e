"""What any process may ask of an active turn. Its holder moves that into the journal.

A command can be delivered twice, and has its effect once.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from time import time
from typing import TypeAlias

import msgspec

from .. import Decision
from .._journal.content import Block, encodable
from .._journal.decision import entries_for
from .._journal.entries import Steering
from .._journal.journal import Journal
from .._journal.values import Room, fit, read_iterators, read_value


class _Command(msgspec.Struct, frozen=True, tag=str.lower):
    id: str


class Send(_Command, frozen=True):
    content: list[Block]


class Decide(_Command, frozen=True):
    decisions: list[Decision]


class Cancel(_Command, frozen=True):
    pass


Command: TypeAlias = Send | Decide | Cancel

_decoder = msgspec.json.Decoder(Command)


def encode(command: Command) -> bytes:
    return msgspec.json.encode(command) + b"\n"


def decode(lines: bytes) -> list[Command]:
    return _decoder.decode_lines(lines)


def as_json(decision: Decision) -> Decision:
    """A decision with the same effect, whose value is JSON data."""
    if decision.kind != "answer":
        return Decision(decision.call_id, decision.kind, encodable(str(decision.value or "")))
    content, _ = fit(read_value(read_iterators(decision.value)), Room(sys.maxsize))
    return Decision(decision.call_id, decision.kind, content)


def record(command: Send | Decide, journal: Journal) -> None:
    """Add a command's entries. Raises `ValueError` for a decision on a call that does not wait."""
    if isinstance(command, Decide):
        for entry in entries_for(command.decisions, journal, time()):
            journal.add(entry)
    elif command.id not in journal.input_ids:
        journal.add(Steering(command.content, time(), command.id))


def record_all(commands: Iterable[Command], journal: Journal) -> None:
    """Add the steering and the decisions that the journal does not have yet."""
    for command in commands:
        if not isinstance(command, Cancel):
            with suppress(ValueError):
                record(command, journal)
