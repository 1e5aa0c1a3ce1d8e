"""Events as they are stored: in batches, each one line of JSON. docs/format.md describes that."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from ..events import Event, SubagentEvent
from ..stores._turn_store import Events

_UNSTORED = ("value", "exception")  # they may hold secrets, and need not be JSON


class Batch(msgspec.Struct, frozen=True, gc=False):
    """Events of the conversation `key`, of which the last has the position `end`.

    Attributes:
        stops: The turn stops with the last of them.
        stamps: For each event, the journal's position when it happened. Format 2 has only zeros.
        author: A random name for the lease under which they were stored, and empty in format 2. A
            database that has lost commits gives their positions out again, but to another author.
    """

    key: int
    end: int
    stops: bool
    events: list[Event]
    stamps: tuple[int, ...]
    author: str

    @property
    def start(self) -> int:
        """The position before the first event."""
        return self.end - len(self.events)


class _Tagged(msgspec.Struct, array_like=True, gc=False):
    type: str
    fields: msgspec.Raw
    stamp: int = 0


class _Line(msgspec.Struct, array_like=True):
    key: int
    end: int
    stops: bool
    events: list[_Tagged]
    author: str = ""


class _Wrapper(msgspec.Struct):
    """A `SubagentEvent` whose inner event is yet to be decoded."""

    run_id: str
    seq: int
    round: int
    time: float
    call_id: str
    event: msgspec.Raw


class _Typed(msgspec.Struct):
    type: str


def _decode_wrapper(fields: msgspec.Raw) -> SubagentEvent:
    wrapper = msgspec.json.decode(fields, type=_Wrapper)
    decode = _DECODERS[msgspec.json.decode(wrapper.event, type=_Typed).type]
    values = msgspec.structs.asdict(wrapper)
    values["event"] = decode(wrapper.event)
    return SubagentEvent(**values)


_KINDS = [kind for kind in get_args(Event) if kind is not SubagentEvent]
# An event's last field is its `type`, whose default is the name of its kind.
_DECODERS: dict[str, Callable[[msgspec.Raw], Event]] = {
    "subagent_event": _decode_wrapper,
    **{kind.__struct_defaults__[-1]: msgspec.json.Decoder(kind).decode for kind in _KINDS},
}
_BLANKS = {kind: dict.fromkeys(set(_UNSTORED) & set(kind.__struct_fields__)) for kind in _KINDS}
_decode_line = msgspec.json.Decoder(_Line).decode


def storable(event: Event) -> Event:
    """The event without the fields that `to_dict` leaves out too."""
    if isinstance(event, SubagentEvent):
        return replace(event, event=storable(event.event))
    blanks: dict[str, Any] = _BLANKS[type(event)]
    return replace(event, **blanks) if blanks else event


def encode(batch: Batch, head: int) -> Events:
    """The row for a batch of storable events, which moves its turn's head on from `head`."""
    tagged = [(event.type, event, batch.stamps[n]) for n, event in enumerate(batch.events)]
    line = msgspec.json.encode((batch.key, batch.end, batch.stops, tagged, batch.author))
    return Events(batch.key, head, batch.end, line + b"\n")


def decode(lines: bytes) -> list[Batch]:
    """The batches in `lines`, by their positions.

    One that cannot be read, as a later release may write it, is left out like one that is pruned.
    """
    batches = []
    for text in lines.splitlines():
        with suppress(ValueError, KeyError, RecursionError):
            line = _decode_line(text)
            events = [_DECODERS[each.type](each.fields) for each in line.events]
            stamps = tuple(each.stamp for each in line.events)
            batches.append(Batch(line.key, line.end, line.stops, events, stamps, line.author))
    return sorted(batches, key=lambda batch: batch.end)


def leading_up_to(position: int, batches: list[Batch]) -> list[Batch]:
    """The batches whose events lead up to `position` without a gap."""
    unbroken = []
    for batch in reversed(batches):
        if batch.end == position and batch.events:
            unbroken.append(batch)
            position = batch.start
    return unbroken[::-1]
