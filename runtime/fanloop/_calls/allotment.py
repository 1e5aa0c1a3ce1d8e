"""Shares out the room that a round has for results."""

from .._journal.content import Content
from .._journal.values import ROUND_MEDIA_CHARS, Room, fit
from .._settings import Limits

_RESERVED_CHARS = 2000  # for each call that has yet to finish
_MARKER_CHARS = 100  # cutting a result shorter than its marker saves nothing


class Allotment:
    """Owns what is left of one round's room. Results take from it in the order that they come."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._text_left = limits.round_chars
        self._media_left = ROUND_MEDIA_CHARS
        self._taken = 0

    def take(self, content: Content, *, still_to_come: int) -> Content:
        """`content`, cut so that the results which are still to come find some room too."""
        self._taken += 1
        fair_share = self._limits.round_chars // (2 * (self._taken + still_to_come))
        reserved = still_to_come * min(_RESERVED_CHARS, fair_share)
        chars = min(self._limits.result_chars, max(self._text_left - reserved, _MARKER_CHARS))
        content, used = fit(content, Room(chars, self._media_left))
        self._text_left -= used.text
        self._media_left -= used.media
        return content
