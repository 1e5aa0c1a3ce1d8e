"""The connection to one client, and how to be rid of a client that reads nothing.

ASGI cannot abort a connection. When a response ends early, uvicorn closes its transport, which
first waits for the client to read what is buffered. A client that never does keeps its socket, and
holds up the server's shutdown. So this module finds uvicorn's transport, and aborts it.
"""

import asyncio
import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from starlette.types import Message, Scope, Send

from .._event_loop import Cancellable, EventLoop

_SHUTDOWN_PATIENCE = 1  # seconds
_DRAIN_POLL = 0.05  # seconds; a transport does not announce that its buffer is empty


class Connection:
    """Owns the sending to one client, who is dropped after `patience` seconds of not reading.

    A timeout around each send would cost more than the send, so one timer looks at them all.
    """

    _timer: Cancellable

    def __init__(self, scope: Scope, send: Send, patience: float, loop: EventLoop) -> None:
        self._scope = scope
        self._send = send
        self._patience = patience
        self._loop = loop
        self._sending = anyio.CancelScope()
        self._waiting_since: list[float] = []  # an event and a ping may wait together

    @contextmanager
    def sending(self) -> Iterator[None]:
        """A block that outlasts all the sends, unless the client has gone or is dropped."""
        self._timer = self._loop.call_later(self._patience, self._drop_if_stuck)
        try:
            with self._sending:
                yield
        finally:
            self._timer.cancel()

    async def send(self, message: Message) -> None:
        """ASGI's `send`."""
        began = self._loop.now()
        self._waiting_since.append(began)
        try:
            await self._send(message)
        except OSError:  # this is how some servers tell that the client has gone
            self.close()
            await checkpoint_if_cancelled()
        finally:
            self._waiting_since.remove(began)

    def write(self, chunk: bytes) -> Awaitable[None]:
        """Send more of the body."""
        return self.send({"type": "http.response.body", "body": chunk, "more_body": True})

    def end(self) -> Awaitable[None]:
        """End the body. As a send of its own, this waits for a client that is behind."""
        return self.send({"type": "http.response.body", "body": b"", "more_body": False})

    def close(self) -> None:
        """The client has gone, so leave the block of `sending`."""
        self._sending.cancel()

    def hurry(self) -> None:
        """The server is shutting down, so a client that is not reading gets little more time."""
        self._patience = min(self._patience, _SHUTDOWN_PATIENCE)
        self._timer.cancel()
        self._timer = self._loop.call_later(self._patience, self._drop_if_stuck)

    async def drain(self) -> None:
        """After the last send, see that the client takes what the server still buffers."""
        transport = _find_transport(self._scope)
        if transport is None:
            return
        with anyio.move_on_after(self._patience):
            while transport.get_write_buffer_size():
                await anyio.sleep(_DRAIN_POLL)
            return
        transport.abort()

    def _drop_if_stuck(self) -> None:
        now = self._loop.now()
        time_left = min(self._waiting_since, default=now) + self._patience - now
        if time_left > 0:
            self._timer = self._loop.call_later(time_left, self._drop_if_stuck)
            return
        self.close()
        if transport := _find_transport(self._scope):
            transport.abort()


def _find_transport(scope: Scope) -> asyncio.WriteTransport | None:
    """The transport of a request that uvicorn serves, unless it is shared as in HTTP/2."""
    if "uvicorn" not in sys.modules or scope.get("http_version") not in ("1.0", "1.1"):
        return None
    for task in _tasks_nearest_first():
        # Middleware hides uvicorn's `send`, but a request's task always starts in `run_asgi`.
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame is None or frame.f_code.co_name != "run_asgi":
            continue
        cycle = frame.f_locals.get("self")
        if _is_same_request(getattr(cycle, "scope", {}), scope):
            return getattr(cycle, "transport", None)
    return None


def _tasks_nearest_first() -> Iterator[asyncio.Task[Any]]:
    with suppress(RuntimeError):  # this is trio
        if current := asyncio.current_task():
            yield current
        yield from asyncio.all_tasks()


def _is_same_request(original: Scope, scope: Scope) -> bool:
    """Middleware may have copied the scope, but uvicorn makes one `state` for each request."""
    return original is scope or ("state" in scope and original.get("state") is scope["state"])
