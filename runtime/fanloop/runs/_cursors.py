"""A watcher's place among a conversation's events, and that place as text."""

import re
from typing import NamedTuple

_NUMBER = "([0-9]{1,18})"
_UNSTORED = f"-{_NUMBER}(a)?-{_NUMBER}(r)?-([0-9A-Za-z_]{{1,64}})"
_CURSOR = re.compile(f"{_NUMBER}-{_NUMBER}(?:-([0-9a-f]{{8}})-{_NUMBER}(?:(s)|{_UNSTORED})?)?")


class Unstored(NamedTuple):
    """What a watcher has had ahead of the store, which is enough to withdraw it if it is lost.

    Attributes:
        head: The position of the last event that was stored by then.
        is_head_own: That event has the same author as those that were not.
        run_id, round: Those of the last event that the watcher has had.
        has_reply: The events include a part of that round's reply.
    """

    head: int
    is_head_own: bool
    run_id: str
    round: int
    has_reply: bool


class Cursor(NamedTuple):
    """The place after one event.

    Attributes:
        key: Keeps a cursor from fitting a new conversation under a deleted one's id.
        author, stamp: The event's, as in `Batch`. They are empty where they are not known.
        stops: The turn has stopped with the event's batch, which nobody gets before it is stored.
        unstored: Is set if the event was not stored when the watcher got it.
    """

    key: int
    position: int
    author: str = ""
    stamp: int = 0
    stops: bool = False
    unstored: Unstored | None = None


def format_cursor(
    key: int,
    position: int,
    author: str = "",
    stamp: int = 0,
    stops: bool = False,
    unstored: Unstored | None = None,
) -> str:
    if not author:
        return f"{key}-{position}"
    if unstored is None:
        return f"{key}-{position}-{author}-{stamp}{'s' if stops else ''}"
    head, is_head_own, run_id, round, has_reply = unstored
    return (
        f"{key}-{position}-{author}-{stamp}"
        f"-{head}{'a' if is_head_own else ''}-{round}{'r' if has_reply else ''}-{run_id}"
    )


def parse_cursor(text: str) -> Cursor:
    """Raises `ValueError` unless `format_cursor` could have given `text`."""
    match = _CURSOR.fullmatch(text)
    if match is None:
        raise ValueError(f"after takes a cursor that watch() gave, not {text[:50]!r}.")
    key, position, author, stamp, stops, head, is_own, round, has_reply, run_id = match.groups()
    unstored = None
    if run_id:
        unstored = Unstored(int(head), bool(is_own), run_id, int(round), bool(has_reply))
    return Cursor(int(key), int(position), author or "", int(stamp or 0), bool(stops), unstored)
