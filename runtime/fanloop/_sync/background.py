"""The one event loop of a process on which sync callers' work runs.

All callers share it, so connections and what is known of rate limits last from call to call.
"""

import asyncio
import atexit
import contextvars
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from .._calls.execution import current_execution
from .._calls.guests import Guest
from .._event_loop import EventLoop
from .greenlets import LoopGreenlet, are_threads_greenlets

_LAST_PATIENCE = 0.5  # seconds for which tasks that ignore cancellation may delay the exit

_current: "Background | None" = None
_starting = threading.Lock()


class Background:
    """Owns the event loop and its thread, from the first sync call until the interpreter exits.

    Attributes:
        guests: The work that the exit cancels and waits for, oldest first.
        is_closing: The interpreter is exiting.
    """

    def __init__(self) -> None:
        import ctypes  # async programs need none, and a forked child should import nothing

        self._keep_for_ever = partial(ctypes.pythonapi.Py_IncRef, ctypes.py_object(self))
        self.guests: dict[Guest, None] = {}
        self.is_closing = False
        self._is_greenlet = are_threads_greenlets()
        self._greenlet: LoopGreenlet | None = None
        self._native = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._loop: Future[EventLoop] = Future()
        self._thread = threading.Thread(
            target=contextvars.Context().run, args=[self._run], name="fanloop", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    @property
    def loop(self) -> EventLoop:
        return self._loop.result()

    @property
    def has_closed(self) -> bool:
        return self._native.is_closed()

    def leave_to_parent(self) -> None:
        """In a forked child, keep all that the loop holds from being used, closed or collected.

        To close a TLS session, or a watch in an epoll, would close it for the parent too.
        """
        atexit.unregister(self.close)
        self._keep_for_ever()  # even a global is freed at exit
        if self._greenlet:
            self._greenlet.freeze()

    def close(self) -> None:
        """Cancel all work, and wait for the event loop's end."""
        global _current
        atexit.unregister(self.close)
        self.is_closing = True
        self._native.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        _current = None  # a later exit handler gets a new loop

    def _run(self) -> None:
        if self._is_greenlet:
            self._greenlet = LoopGreenlet()
        self._main = self._native.create_task(self._serve())
        while not self._main.done():
            try:
                self._native.run_until_complete(self._main)
            except (KeyboardInterrupt, SystemExit) as error:  # other callers still need the loop
                if self._greenlet:
                    self._greenlet.pass_on(error)
            except RuntimeError:  # a tool has stopped the loop
                if self._main.done():
                    raise
        self._native.close()

    async def _serve(self) -> None:
        self._loop.set_result(await EventLoop.current())
        while not self._stopping.is_set():
            with suppress(asyncio.CancelledError):  # a tool may cancel all tasks
                await self._stopping.wait()
        while self.guests:
            guest, _ = self.guests.popitem()  # the newest, so that a worker stops before its store
            guest.cancel()
            await guest.ended.wait()
        if others := asyncio.all_tasks() - {self._main}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_LAST_PATIENCE)
        await self._native.shutdown_asyncgens()


def background() -> Background:
    """That of this process. The first call starts it."""
    global _current
    if _current is None:
        with _starting:
            _current = _current or Background()
    return _current


def _start_afresh() -> None:
    global _current, _starting
    if _current:
        _current.leave_to_parent()
    _current = None
    _starting = threading.Lock()
    current_execution.set(None)  # the child of a tool is not part of that tool's call


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
