"""Calls a function whenever a socket is ready, for sockets that a C library opens and closes."""

import asyncio
import select
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from typing import Protocol

import anyio

from ..._async import spawn_detached
from ..._event_loop import EventLoop

OnReady = Callable[[int, int], None]
"""Takes a socket's descriptor, and `EVENT_READ` or `EVENT_WRITE`. It must not raise.

On asyncio it is called outside any task, where anyio works only inside `call_on_asyncio`.
"""

_MOST_AT_ONCE = 64  # sockets, before the event loop has another turn


class Watcher(Protocol):
    """Owns what an event loop has been asked to watch."""

    def watch(self, fd: int, events: int) -> None:
        """Watch for these events from now on. With none, the socket may be closed at once."""

    def close(self) -> None:
        """Watch nothing ever again, even if the event loop is closed."""


def make_watcher(loop: EventLoop, on_ready: OnReady) -> Watcher:
    """The cheapest watcher that `loop` supports."""
    if hasattr(select, "epoll"):  # only Linux has it, and gevent's patches remove it
        with suppress(OSError):  # no descriptor is free
            return _EpollWatcher(loop, on_ready)
    return _direct_watcher(loop, on_ready)


def _direct_watcher(loop: EventLoop, on_ready: OnReady) -> Watcher:
    if loop.is_asyncio and not isinstance(loop.native, BaseProactorEventLoop):
        return _CallbackWatcher(loop.native, on_ready)
    return _TaskWatcher(on_ready)


class _EpollWatcher:
    """A `Watcher` with an epoll of its own, which is all that the event loop watches.

    The loop then runs once for all the sockets that are ready, and not at all when one is added or
    removed, as two are for each request.
    """

    def __init__(self, loop: EventLoop, on_ready: OnReady) -> None:
        self._epoll = select.epoll()
        self._outer = _direct_watcher(loop, self._poll)
        self._on_ready = on_ready
        # On trio the outer watch is a task, which must end when no socket is left to watch.
        self._may_idle = loop.is_asyncio
        self._is_watched = False
        self._fds: set[int] = set()

    def watch(self, fd: int, events: int) -> None:
        mask = select.EPOLLIN if events & EVENT_READ else 0
        mask |= select.EPOLLOUT if events & EVENT_WRITE else 0
        if fd in self._fds:
            self._fds.remove(fd)
            with suppress(OSError):  # it has been closed already
                self._epoll.unregister(fd)
        if mask:
            self._epoll.register(fd, mask)
            self._fds.add(fd)
        must_watch = self._may_idle or bool(self._fds)
        if must_watch != self._is_watched:
            self._is_watched = must_watch
            # The watch outlasts this request, and so must not keep its context variables.
            Context().run(self._outer.watch, self._epoll.fileno(), EVENT_READ if must_watch else 0)

    def close(self) -> None:
        self._outer.close()
        self._epoll.close()

    def _poll(self, fd: int, event: int) -> None:
        for ready, mask in self._epoll.poll(0, _MOST_AT_ONCE):
            if mask != select.EPOLLOUT:  # an error or a hang-up shows when the socket is read
                self._on_ready(ready, EVENT_READ)
            if mask & select.EPOLLOUT:
                self._on_ready(ready, EVENT_WRITE)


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
            self._loop.add_reader(fd, self._on_ready, fd, EVENT_READ)
        if added & EVENT_WRITE:
            self._loop.add_writer(fd, self._on_ready, fd, EVENT_WRITE)
        if removed & EVENT_READ:
            self._loop.remove_reader(fd)
        if removed & EVENT_WRITE:
            self._loop.remove_writer(fd)

    def close(self) -> None:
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

    def close(self) -> None:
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
