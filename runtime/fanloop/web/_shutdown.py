"""Tells responses that their server is shutting down, which ASGI says only once they have ended."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sse_starlette.sse import AppStatus

from .._event_loop import Cancellable, EventLoop, Resource

_POLL = 0.5  # seconds


class ShutdownWatch:
    """Owns an event loop's one timer that looks for a shutdown, while some response listens."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop.without_context()
        self._listeners: set[Callable[[], object]] = set()
        self._timer: Cancellable | None = None

    @contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        """Call `listener` once, if the server is shutting down at any time in this block."""
        if _is_shutting_down():
            listener()
        else:
            self._listeners.add(listener)
            self._timer = self._timer or self._loop.call_later(_POLL, self._look)
        try:
            yield
        finally:
            self._listeners.discard(listener)
            if self._timer and not self._listeners:
                self._timer.cancel()
                self._timer = None

    def _look(self) -> None:
        if not _is_shutting_down():
            self._timer = self._loop.call_later(_POLL, self._look)
            return
        self._timer = None
        while self._listeners:
            self._listeners.pop()()


SHUTDOWN = Resource(ShutdownWatch)


def _is_shutting_down() -> bool:
    """Whether uvicorn has been told to exit.

    sse-starlette patches uvicorn's signal handler to set `AppStatus`. With `uvicorn module:app` the
    handler may be installed before that patch, so the server that owns it is asked too.
    """
    if AppStatus.should_exit:
        return True
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return AppStatus.enable_automatic_graceful_drain and getattr(server, "should_exit", False)
