"""A run's text alone, for the simplest way to show it."""

from collections.abc import AsyncIterator
from typing import Self

from ..events import Event

_NEXT_REPLY = "\n\n"
_STARTING_AGAIN = "\n\n[Starting again.]\n\n"


class TextPicker:
    """Picks the text of a run's replies from its events.

    What has been shown cannot be taken back, so a marker follows text that is withdrawn.
    """

    def __init__(self) -> None:
        self._last_round: int | None = None  # the last that had text
        self._is_withdrawn = False

    def pick(self, event: Event) -> str | None:
        """What to show for the next event, if anything."""
        if event.type == "reply_discarded" and event.round == self._last_round:
            self._is_withdrawn = True
        if event.type != "text_delta":
            return None
        separator = ""
        if self._is_withdrawn:
            separator = _STARTING_AGAIN
        elif self._last_round not in (None, event.round):
            separator = _NEXT_REPLY
        self._last_round = event.round
        self._is_withdrawn = False
        return separator + event.text


class TextStream:
    """Reads a run's events, and yields the text of its replies."""

    def __init__(self, events: AsyncIterator[Event]) -> None:
        self._events = events
        self._picker = TextPicker()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for event in self._events:
            if (text := self._picker.pick(event)) is not None:
                return text
        raise StopAsyncIteration
