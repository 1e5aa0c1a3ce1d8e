"""Calls a function whenever a socket is ready, for sockets that a C library opens and closes."""

import asyncio
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from typing import Protocol

import anyio

from ..._async import call_on_asyncio, spawn_detached
from ..._event_loop import EventLoop

OnReady = Callable[[int, int], None]
"""Takes a socket's descriptor, and `EVENT_READ` or `EVENT_WRITE`. It must not raise."""


class Watcher(Protocol):
    """Owns what an event loop has been asked to watch."""

    def watch(self, fd: int, events: int) -> None:
        """Watch for these events from now on. With none, the socket may be closed at once."""

    def clear(self) -> None:
        """Watch nothing, even if the event loop is closed."""


def make_watcher(loop: EventLoop, on_ready: OnReady) -> Watcher:
    """The cheapest watcher that `loop` supports."""
    if loop.is_asyncio and not isinstance(loop.native, BaseProactorEventLoop):
        return _CallbackWatcher(loop.native, on_ready)
    return _TaskWatcher(on_ready)


class _CallbackWatcher:
    """A `Watcher` on asyncio's own callbacks, which cost no task switch."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_ready: OnReady) -> None:
        self._loop = loop
        self._on_ready = on_ready
        self._events: dict[int, int] = {}

    def watch(self, fd: int, events: int) -> None:
        before = self._events.pop(fd, 0)
        if events:
            self._events[fd] = events
        added = events & ~before
        removed = before & ~events
        if added & EVENT_READ:
            self._loop.add_reader(fd, call_on_asyncio, self._on_ready, fd, EVENT_READ)
        if added & EVENT_WRITE:
            self._loop.add_writer(fd, call_on_asyncio, self._on_ready, fd, EVENT_WRITE)
        if removed & EVENT_READ:
            self._loop.remove_reader(fd)
        if removed & EVENT_WRITE:
            self._loop.remove_writer(fd)

    def clear(self) -> None:
        for fd in list(self._events):
            self.watch(fd, 0)


class _TaskWatcher:
    """A `Watcher` with a task for each wait, as trio and Windows' proactor have no callbacks.

    Each `watch` leaves a new token for its socket, and a task ends once its token is gone.
    """

    def __init__(self, on_ready: OnReady) -> None:
        self._on_ready = on_ready
        self._tokens: dict[int, object] = {}

    def watch(self, fd: int, events: int) -> None:
        if self._tokens.pop(fd, None):
            anyio.notify_closing(fd)  # unlike a cancellation, this lets go of the socket at once
        if not events:
            return
        token = object()
        self._tokens[fd] = token
        for event, wait in ((EVENT_READ, anyio.wait_readable), (EVENT_WRITE, anyio.wait_writable)):
            if events & event:
                task = partial(self._keep_waiting, wait, fd, event, token)
                spawn_detached(task, name="fanloop socket", context=Context())

    def clear(self) -> None:
        with suppress(anyio.NoEventLoopError):
            for fd in list(self._tokens):
                self.watch(fd, 0)

    async def _keep_waiting(
        self, wait: Callable[[int], Awaitable[None]], fd: int, event: int, token: object
    ) -> None:
        with suppress(anyio.ClosedResourceError):
            while self._tokens.get(fd) is token:
                await wait(fd)
                if self._tokens.get(fd) is token:
                    self._on_ready(fd, event)
