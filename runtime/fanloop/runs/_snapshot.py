"""The event for a watcher that has missed others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from .. import Conversation
from .._journal.journal import Status
from ..events import PendingCall
from ..transcript import Item


@dataclass(frozen=True, kw_only=True)
class TurnSnapshot:
    """Stands in for events that are no longer stored. Show it in place of all that you have.

    It also comes when the conversation was changed without `Runs`, or a failover has lost events.
    The events after it repeat none of its text, but may tell again of a call that it shows.

    Attributes:
        status: As `Conversation.status`, and `error` and `pending` likewise.
        items: The transcript of the whole conversation.
    """

    type: Literal["turn_snapshot"] = "turn_snapshot"
    status: Status
    error: str | None
    pending: tuple[PendingCall, ...]
    items: tuple[Item, ...]

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields

    def to_json(self) -> str:
        """What `to_dict` gives, as JSON text."""
        return msgspec.json.encode(self).decode()


class SharedSnapshot(NamedTuple):
    """A snapshot that serves every watcher until the conversation changes.

    Attributes:
        version: The journal's length and the last command's number, just before it was taken.
        last_reply: The index in the journal of the last reply that it shows, or -1.
    """

    snapshot: TurnSnapshot
    version: tuple[int, int]
    last_reply: int


def snapshot_of(conversation: Conversation, items: Sequence[Item]) -> TurnSnapshot:
    return TurnSnapshot(
        status=conversation.status,
        error=conversation.error,
        pending=tuple(conversation.pending),
        items=tuple(items),
    )
