"""Play a response on its schedule. Both ways to reach the model read from this."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import anyio

from ._script import PING, Fault
from ._wire import Response


class Cut(Exception):
    """The script drops the connection here."""


class Playback:
    """A response in progress. Not a generator, so that a client may walk away from it at any point."""

    def __init__(self, response: Response, start: float, on_close: Callable[[], None]) -> None:
        self.status = response.status
        self.headers = response.headers
        self._pieces = deque(response.pieces)
        self._ping_interval = response.ping_interval
        self._start = start
        self._reached = 0.0
        self._on_close: Callable[[], None] | None = on_close

    @property
    def ended(self) -> bool:
        return not self._pieces or self._pieces[0][1] is Fault.END

    async def read(self) -> list[bytes]:
        """Wait for the next events and return all that are due, or none at the end of the body."""
        pieces, due = self._pieces, list[bytes]()
        while pieces:
            at, piece = pieces[0]
            if at > self._reached:
                if due:
                    break
                # Waiting until a time, not for one, keeps one late wake-up from delaying all that follows.
                await anyio.sleep_until(self._start + at)
                self._reached = max(at, anyio.current_time() - self._start)
            if isinstance(piece, bytes):
                if piece:
                    due.append(piece)
            elif due or piece is Fault.END:
                break
            elif piece is Fault.CUT:
                raise Cut
            elif piece is Fault.SILENCE:
                await anyio.sleep_forever()
            elif piece is Fault.PINGS:
                await anyio.sleep(self._ping_interval)
                return [PING]
            else:
                await piece()
                self._start, self._reached = anyio.current_time() - at, at
            pieces.popleft()
        return due

    def close(self) -> None:
        if self._on_close:
            self._on_close()
            self._on_close = None


Handler: TypeAlias = Callable[[str, dict[str, str], bytes], Awaitable[Playback]]
"""From a request's target, headers and body to its response."""
