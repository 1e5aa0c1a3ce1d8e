"""A task on an event loop, as the thread that waits for it sees it.

The two take turns. The task works until it has a value for the thread, and then stands still until
the thread asks for the next. So the event loop never waits for a thread, and no thread for another.
"""

import asyncio
import contextvars
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeAlias, TypeVar

import anyio
import sniffio
from anyio.lowlevel import current_token

from .._async import lone_exception, spawn_detached
from .._calls.execution import Execution, current_execution
from .._event_loop import Cancellable, EventLoop, Flag
from .._run.nesting import open_call
from .background import background
from .greenlets import are_threads_greenlets

T = TypeVar("T")
Give: TypeAlias = Callable[[T], Awaitable[None]]

_WAKE_SECONDS = 0.2  # Ctrl-C ends no wait on Windows, or if the signal reaches another thread


class Job(Generic[T]):
    """Owns one task, which is `work(give)`. Iterate over the job for the values that it gives.

    Any exception in a thread that waits, such as Ctrl-C, cancels the task and waits for its end.

    Args:
        call: The task runs on this call's event loop, and ends with the call. By default it runs in
            the background.
        context: By default the task has a copy of the thread's context variables.

    Attributes:
        value: What `work` has returned.
    """

    ended: Flag

    def __init__(
        self,
        work: Callable[[Give[T]], Awaitable[Any]],
        *,
        call: Execution | None = None,
        context: contextvars.Context | None = None,
    ) -> None:
        self.thread = threading.get_ident()
        self.task: int | None = None
        self.value: Any = None
        self._work = work
        self._context = contextvars.copy_context() if context is None else context
        self._context.run(sniffio.current_async_library_cvar.set, None)  # the thread may run trio
        self._call = call
        self._background = None if call else background()
        self._pid = os.getpid()
        self.loop = call.environment.loop if call else background().loop
        # Each message is a value and the flag on which the task then waits, or `None` at its end.
        self._messages: queue.SimpleQueue[tuple[T, Flag] | None] = queue.SimpleQueue()
        self._resume: Callable[[], None] | None = self._begin
        self._scope: Cancellable | None = None
        self._has_begun = False
        self._is_cancelled = False
        self._is_abandoned = False
        self._has_ended = False
        self._error: BaseException | None = None

    # In the thread

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to a process from which this one was forked."""
        return self._pid != os.getpid()

    @property
    def has_ended(self) -> bool:
        """Whether there is nothing left to wait for in this process."""
        return self._has_ended or self.is_inherited

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._check_can_wait()
        try:
            if resume := self._resume:
                self._resume = None
                self.loop.call_from_thread(resume)
            message = self._receive()
        except BaseException:
            self.stop()
            raise
        if message is None:
            raise self._take_error() or StopIteration
        value, asked_for_more = message
        self._resume = asked_for_more.set
        return value

    def finish(self) -> Any:
        """Let the task run to its end, and return its value or raise its exception."""
        for _ in self:
            pass
        return self.value

    def stop(self) -> None:
        """Cancel the task, and wait for its end. A second Ctrl-C leaves it to end by itself."""
        if self.has_ended or self._is_abandoned:
            return
        self.loop.call_from_thread(self.cancel)
        if _is_running_here(self.loop):  # the garbage collector has closed an iterator
            return
        try:
            while self._receive():
                pass
        except BaseException:
            self._is_abandoned = True
            self.loop.call_from_thread(self._leave_background)
            raise
        self._error = None

    def run_beside(self, function: Callable[[], None]) -> None:
        """Call a function on the task's event loop, from any thread, and wait for it."""

        async def work(_: Give[None]) -> None:
            function()

        self._check_can_wait()
        # Once the task has ended, so may have the event loop of its call.
        Job(work, call=None if self._has_ended else self._call).finish()

    def _check_can_wait(self) -> None:
        """Raise `RuntimeError` if the task could never get on while this thread waits."""
        if self.is_inherited:
            raise RuntimeError("This began before a fork, and goes on only in the parent process.")
        check_can_wait_for(self.loop)

    def _receive(self) -> tuple[T, Flag] | None:
        while not self._has_ended:
            with suppress(queue.Empty):
                return self._messages.get(timeout=_WAKE_SECONDS)
            if self._background and self._background.has_closed and not self._has_ended:
                self._error = asyncio.CancelledError()  # it came too late for the exit to cancel
                self._is_cancelled = True
                self._has_ended = True
        return None

    def _take_error(self) -> BaseException | None:
        error = self._error
        self._error = None
        is_exiting = self._background is not None and self._background.is_closing
        if error and is_exiting and self._is_cancelled:
            if threading.current_thread() is threading.main_thread():
                return None
            if are_threads_greenlets():  # gevent would hand a `SystemExit` to the main one
                threading.Event().wait()
            return SystemExit()  # it ends a daemon thread with no traceback
        return error

    # On the event loop

    def cancel(self) -> None:
        if self._is_cancelled:
            return
        self._is_cancelled = True
        if self._scope:
            self._scope.cancel()
        elif not self._has_begun:
            self._end()

    def _begin(self) -> None:
        self._has_begun = True
        self.ended = self.loop.flag()
        if self._call:
            self._call.admit(self)
        elif self._background and not self._context.run(open_call):
            # At exit a worker lets its tools finish, so what they wait for is not cancelled first.
            self._background.guests[self] = None
        spawn_detached(self._main, name="fanloop sync caller", context=self._context)

    async def _main(self) -> None:
        self.task = anyio.get_current_task().id
        # A scope swallows its own cancellation, which a tool's thread must still hear of.
        self._error = asyncio.CancelledError()
        try:
            if not self._is_cancelled:
                with self.loop.tool_scope() as self._scope, lone_exception():
                    self.value = await self._work(self._give)
                    self._error = None
        except BaseException as error:
            self._error = error
        self._scope = None
        self._leave_background()
        if self._call:
            self._call.dismiss(self)
        self.ended.set()
        self._end()

    async def _give(self, value: T) -> None:
        asked_for_more = self.loop.flag()
        self._messages.put((value, asked_for_more))
        await asked_for_more.wait()

    def _leave_background(self) -> None:
        if self._background:
            self._background.guests.pop(self, None)

    def _end(self) -> None:
        self._has_ended = True
        self._messages.put(None)


def check_can_wait_for(loop: EventLoop) -> None:
    """Raise `RuntimeError` if this thread is the one that runs `loop`."""
    if _is_running_here(loop):
        raise RuntimeError(
            "A sync call here would block the event loop that has to answer it. In an async tool, "
            "in middleware or in an observer, use the async form, such as `await agent.run(...)`."
        )


def _is_running_here(loop: EventLoop) -> bool:
    try:
        running = asyncio.get_running_loop() if loop.is_asyncio else current_token().native_token
    except RuntimeError:
        return False
    return running is loop.native


def call_to_nest_in() -> Execution | None:
    """The call that this thread works for. A thread whose call was stopped starts no more runs."""
    call = current_execution.get()
    if call and call.was_stopped:
        raise asyncio.CancelledError
    return open_call()
