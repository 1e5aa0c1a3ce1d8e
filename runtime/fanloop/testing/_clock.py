"""The time by which the scripted model's cache entries and threads expire."""

import anyio
import anyio.lowlevel


class Clock:
    """Follows the event loop's clock, a virtual one too, and can be put forward.

    Two event loops count from different origins, so no time passes between one and the next.
    """

    def __init__(self) -> None:
        self._loop: object = None
        self._offset = 0.0
        self._latest = 0.0

    def now(self) -> float:
        """Seconds since the first reading."""
        loop = anyio.lowlevel.current_token()
        time = anyio.current_time()
        if loop != self._loop:
            self._loop = loop
            self._offset = self._latest - time
        self._latest = time + self._offset
        return self._latest

    def advance(self, seconds: float) -> None:
        self._offset += seconds
        self._latest += seconds
