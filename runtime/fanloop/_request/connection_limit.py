"""Keeps requests within the process's file descriptors, and leaves some to the application."""

import errno
import math
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from time import monotonic

import anyio

from .._event_loop import Cancellable, EventLoop

IDLE_SECONDS = 30  # that a connection is kept; with fewer, a slow tool would cost a TLS handshake
_MEASURE_EVERY = 1  # seconds, while attempts wait
_MOST_CONNECTIONS = 100_000
_AMPLE_ROOM = 2048  # descriptors
_FEW_CONNECTIONS = 16


def affordable_connections() -> int:
    """How many connections the descriptors that are free now allow. This blocks."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS  # its sockets count towards no limit
    import resource

    free, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if free == resource.RLIM_INFINITY:
        return _MOST_CONNECTIONS
    try:
        free -= len(os.listdir("/dev/fd"))
    except OSError as error:
        if error.errno == errno.EMFILE:  # the listing itself needs a descriptor
            free = 0
    # Under half, as a connection that is being made may try IPv6 and IPv4 at once.
    share = free * 2 // 5
    return min(max(share, free - _AMPLE_ROOM, 1), _MOST_CONNECTIONS)


class ConnectionLimit:
    """Lets `size` attempts have a connection at once, in order of arrival.

    While attempts wait, the free descriptors are counted again, so that a shortage which has passed
    does not keep the limit low. `on_growth` is told of a larger size.

    It also owns the timer for idle connections, which neither HTTP library closes before its next
    request. `on_quiet` is called once a burst has been followed by `IDLE_SECONDS` without any
    attempt. A few connections are not worth a timer.
    """

    def __init__(
        self,
        loop: EventLoop,
        size: int,
        *,
        on_growth: Callable[[int], None],
        on_quiet: Callable[[], None],
    ) -> None:
        self.size = size
        self._loop = loop
        self._on_growth = on_growth
        self._on_quiet = on_quiet
        self._taken = 0
        self._waiting = 0
        self._front = anyio.Lock(fast_acquire=True)  # held by the attempt that has waited longest
        self._freed: anyio.Event | None = None
        self._pauses: set[anyio.CancelScope] = set()
        self._next_measurement = -math.inf
        self._last_freed = 0.0
        self._timer: Cancellable | None = None

    @property
    def is_reached(self) -> bool:
        """Whether `acquire` would wait."""
        return bool(self._waiting) or self._taken >= self.size

    async def acquire(self) -> None:
        """Wait for a connection, which is held until `release`. Cancellation takes none."""
        if self.is_reached:
            await self._wait_in_line()
        self._taken += 1
        if self._taken > _FEW_CONNECTIONS and not self._timer:
            self._look_after(IDLE_SECONDS)

    def release(self) -> None:
        self._taken -= 1
        self._last_freed = monotonic()
        if self._freed:
            self._freed.set()

    async def pause(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Await `wait` while holding a connection, but only until another attempt needs one.

        A stream pauses for its consumer, which may itself be awaiting that other attempt. The
        stream must then be read to its end, or neither would ever go on.
        """
        if self._waiting:
            return
        with anyio.CancelScope() as scope:
            self._pauses.add(scope)
            try:
                await wait()
            finally:
                self._pauses.discard(scope)

    async def _wait_in_line(self) -> None:
        self._waiting += 1
        while self._pauses:
            self._pauses.pop().cancel()
        try:
            async with self._front:
                while self._taken >= self.size:
                    if self._loop.now() >= self._next_measurement:
                        await self._measure()
                    else:
                        self._freed = anyio.Event()
                        with anyio.CancelScope(deadline=self._next_measurement):
                            await self._freed.wait()
        finally:
            self._waiting -= 1

    async def _measure(self) -> None:
        """The size never shrinks, since our own connections are among the descriptors in use."""
        size = await self._loop.run_in_thread(affordable_connections)
        self._next_measurement = self._loop.now() + _MEASURE_EVERY
        if size > self.size:
            self.size = size
            self._on_growth(size)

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
