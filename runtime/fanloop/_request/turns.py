"""Keeps requests within the process's file descriptors, and leaves some to the application."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import anyio

from .._event_loop import Cancellable, EventLoop
from .transports.protocol import IDLE_SECONDS

_MOST_CONNECTIONS = 100_000
_AMPLE_ROOM = 2048  # descriptors
_FEW_CONNECTIONS = 16


def connection_limit() -> int:
    """How many connections an event loop may hold. This blocks."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS  # its sockets count towards no limit
    import resource

    free, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if free == resource.RLIM_INFINITY:
        return _MOST_CONNECTIONS
    with suppress(OSError):
        free -= len(os.listdir("/dev/fd"))
    # Under half, as a connection that is being made may try IPv6 and IPv4 at once.
    share = free * 2 // 5
    return min(max(share, free - _AMPLE_ROOM, 1), _MOST_CONNECTIONS)


class Turns:
    """Admits `limit` attempts at once, in order of arrival. It owns the timer for idle connections.

    Neither HTTP library closes an idle connection before its next request. So `on_quiet` is called
    once a burst has been followed by `IDLE_SECONDS` without any attempt. A few connections are not
    worth a timer.
    """

    def __init__(self, loop: EventLoop, limit: int, on_quiet: Callable[[], None]) -> None:
        self.limit = limit
        self._loop = loop
        self._on_quiet = on_quiet
        self._free = anyio.Semaphore(limit, fast_acquire=True)
        self._taken = 0
        self._last_freed = 0.0
        self._timer: Cancellable | None = None

    async def __aenter__(self) -> None:
        await self._free.acquire()
        self._taken += 1
        if self._taken > _FEW_CONNECTIONS and not self._timer:
            self._look_after(IDLE_SECONDS)

    async def __aexit__(self, *_: object) -> None:
        self._free.release()
        self._taken -= 1
        self._last_freed = monotonic()

    def close(self) -> None:
        """Stop the timer."""
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _look_after(self, delay: float) -> None:
        if self._loop.is_asyncio:
            self._timer = self._loop.call_later(delay, self._look)
            return
        # On trio a timer is a task, and no task may outlive its run.
        timer = threading.Timer(delay, self._loop.call_from_thread, [self._look])
        timer.daemon = True
        timer.start()
        self._timer = timer

    def _look(self) -> None:
        if not self._timer:
            return  # closed since the thread woke
        self._timer = None
        quiet_for = 0 if self._taken else monotonic() - self._last_freed
        if quiet_for < IDLE_SECONDS:
            self._look_after(IDLE_SECONDS - quiet_for)
        else:
            self._on_quiet()
