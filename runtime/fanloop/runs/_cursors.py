"""A watcher's place among a conversation's events, and that place as text."""

import re
from typing import NamedTuple

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})(?:-([0-9a-f]{8})-([0-9]{1,18})(s)?)?")


class Cursor(NamedTuple):
    """The place after one event.

    Attributes:
        key: Keeps a cursor from fitting a new conversation under a deleted one's id.
        author, stamp: The event's, as in `Batch`. They are empty where they are not known.
        stops: The turn has stopped with the event's batch, which nobody gets before it is stored.
    """

    key: int
    position: int
    author: str = ""
    stamp: int = 0
    stops: bool = False


def format_cursor(
    key: int, position: int, author: str = "", stamp: int = 0, stops: bool = False
) -> str:
    if not author:
        return f"{key}-{position}"
    return f"{key}-{position}-{author}-{stamp}{'s' if stops else ''}"


def parse_cursor(text: str) -> Cursor:
    """Raises `ValueError` unless `format_cursor` could have given `text`."""
    match = _CURSOR.fullmatch(text)
    if match is None:
        raise ValueError(f"after takes a cursor that watch() gave, not {text[:50]!r}.")
    key, position, author, stamp, stops = match.groups()
    return Cursor(int(key), int(position), author or "", int(stamp or 0), bool(stops))
