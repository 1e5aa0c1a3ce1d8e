"""A watcher's place among a conversation's events, and that place as text."""

import re
from typing import NamedTuple

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})(?:-([0-9a-f]{8})-([0-9]{1,18}))?")


class Cursor(NamedTuple):
    """The place after one event.

    Attributes:
        key: Keeps a cursor from fitting a new conversation under a deleted one's id.
        author, stamp: The event's, as in `Batch`. They are empty where they are not known.
    """

    key: int
    position: int
    author: str = ""
    stamp: int = 0


def format_cursor(key: int, position: int, author: str = "", stamp: int = 0) -> str:
    return f"{key}-{position}-{author}-{stamp}" if author else f"{key}-{position}"


def parse_cursor(text: str) -> Cursor:
    """Raises `ValueError` unless `format_cursor` could have given `text`."""
    match = _CURSOR.fullmatch(text)
    if match is None:
        raise ValueError(f"after takes a cursor that watch() gave, not {text[:50]!r}.")
    key, position, author, stamp = match.groups()
    return Cursor(int(key), int(position), author or "", int(stamp or 0))
