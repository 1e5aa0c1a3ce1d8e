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
    """A response in progress, which owns the pieces that are left to send.

    It is not a generator, so that a client may walk away from it at any point.

    Args:
        response: What to send.
        start: The event loop's time from which the pieces' times count.
        on_close: Called by the first `close`.
    """

    def __init__(
        self, response: Response, *, start: float, on_close: Callable[[], None] | None = None
    ) -> None:
        self.status = response.status
        self.headers = response.headers
        self._pieces = deque(response.pieces)
        self._ping_interval = response.ping_interval
        self._on_complete = response.on_complete
        self._start = start
        self._elapsed = 0.0  # As of the last wait, which saves reading the clock for each piece.
        self._on_close = on_close

    @property
    def ended(self) -> bool:
        """Whether the body is complete."""
        return not self._pieces or self._pieces[0][1] is Fault.END

    async def read(self) -> list[bytes]:
        """Wait for the next events and return all that are due, or none at the end of the body.

        Raises `Cut` where the script drops the connection. A cancelled read loses no event.
        """
        due: list[bytes] = []
        while self._pieces:
            at, piece = self._pieces[0]
            if due and (at > self._elapsed or not isinstance(piece, bytes)):
                break  # What is due goes out before any wait or fault.
            if at > self._elapsed:
                # Waiting until a time, and not for one, keeps a late wake-up from adding up.
                await anyio.sleep_until(self._start + at)
                self._elapsed = max(at, anyio.current_time() - self._start)

            if isinstance(piece, bytes):
                if piece:
                    due.append(piece)
            elif piece is Fault.END:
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
                # The schedule stood still during the hold.
                self._start = anyio.current_time() - at
                self._elapsed = at
            self._pieces.popleft()
            if not self._pieces and self._on_complete:
                self._on_complete()
        return due

    def close(self) -> None:
        """Ends the response, whether or not all of it was read."""
        if self._on_close:
            self._on_close()
            self._on_close = None


Handler: TypeAlias = Callable[[str, dict[str, str], bytes], Awaitable[Playback]]
"""From a request's target, headers and body to its response."""
