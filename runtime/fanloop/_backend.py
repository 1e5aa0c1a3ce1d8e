"""The few things that anyio does not offer, or not in the form needed, on asyncio and on trio.

- A run lives in a task of its own. A task group in the consumer's task breaks when that task is an async generator
  that is abandoned at its `yield`, or is driven by `wait_for(anext(...))`.
- On asyncio a tool is cancelled natively, once. A cancel scope would also cancel every `await` in its `finally`.
"""

import asyncio
import contextvars
import math
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, Protocol, cast

import anyio
from anyio.lowlevel import RunVar, current_token


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class Flag(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    async def wait(self) -> object: ...


class _NativeScope:
    """A cancel scope that cancels its asyncio task once per `cancel()`."""

    __slots__ = ("_cancels", "_task", "left_pending")

    def __enter__(self) -> "_NativeScope":
        self._task: Any = asyncio.current_task()
        self._cancels = 0
        return self

    def cancel(self) -> None:
        self._cancels += 1
        self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        for _turn in range(self._cancels):
            self._task.uncancel()
        self.left_pending, self._task = self._task.cancelling() > 0, None
        return self._cancels > 0 and kind is asyncio.CancelledError


class _Alarm:
    __slots__ = ("_backend", "due")

    def __init__(self, backend: "Backend", due: float) -> None:
        self._backend, self.due = backend, due

    def cancel(self) -> None:
        self._backend._alarms.pop(self, None)
        if not self._backend._busy:
            self._backend.rest()


class Backend:
    """The running event loop. One that is `busy` leaves its timer set between alarms, until it is told to `rest`."""

    def __init__(self, busy: bool = False) -> None:
        self._busy = busy
        self.token = cast(Any, current_token().native_token)
        self._context = (
            contextvars.copy_context()
        )  # a cancelled timer keeps its context, so not that of a call
        self.is_asyncio = isinstance(self.token, asyncio.AbstractEventLoop)
        self.flag: Callable[[], Flag] = asyncio.Event if self.is_asyncio else anyio.Event
        self.interruptible: Callable[[], Any] = (
            _NativeScope if self.is_asyncio else anyio.CancelScope
        )
        self.now: Callable[[], float] = self.token.time if self.is_asyncio else anyio.current_time
        self._alarms: dict[_Alarm, Callable[[], object]] = {}
        self._timer: Cancellable | None = None
        self._due = math.inf

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a task that no cancel scope of the caller reaches. It must not raise."""
        if self.is_asyncio:
            task = self.token.create_task(function(), name="fanloop run")
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
        else:
            import trio

            trio.lowlevel.spawn_system_task(
                function, name="fanloop", context=contextvars.copy_context()
            )

    def call_later(self, delay: float, callback: Callable[[], object]) -> Cancellable:
        """Nearly all of these are cancelled before their time, so they share one real timer, set for the earliest."""
        alarm = _Alarm(self, self.now() + delay)
        self._alarms[alarm] = callback
        if alarm.due < self._due:
            self._arm(alarm.due)
        return alarm

    def rest(self) -> None:
        self._busy = False
        if not self._alarms:
            self._arm(math.inf)

    def _arm(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = (
            due,
            self._start_timer(due - self.now(), self._ring) if due < math.inf else None,
        )

    def _ring(self) -> None:
        now, self._timer = max(self.now(), self._due), None
        try:
            for alarm in [alarm for alarm in self._alarms if alarm.due <= now]:
                if callback := self._alarms.pop(alarm, None):
                    callback()
        finally:
            self._arm(min((alarm.due for alarm in self._alarms), default=math.inf))

    def _start_timer(self, delay: float, callback: Callable[[], object]) -> Cancellable:
        if self.is_asyncio:
            return self.token.call_later(min(delay, _YEAR), callback, context=self._context)  # type: ignore[no-any-return]
        scope = anyio.CancelScope()

        async def wait() -> None:
            with scope:
                await anyio.sleep(max(delay, 0))
                if not scope.cancel_called:
                    callback()

        self.spawn(wait)
        return scope

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        # A stuck thread may outlive the event loop, and then has nobody to tell.
        with suppress(RuntimeError):
            (self.token.call_soon_threadsafe if self.is_asyncio else self.token.run_sync_soon)(
                callback
            )


async def absorb_cancellation() -> None:
    """Take a cancellation that a tool left pending on its own asyncio task, which would cancel the task's group."""
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(0)


async def wait_through_cancellation(flag: Flag) -> None:
    """Wait for `flag` even when cancelled. `asyncio.wait_for` and `task.cancel()` cut through a plain shield."""
    cancelled = None
    while not flag.is_set():
        try:
            with anyio.CancelScope(shield=True):
                await flag.wait()
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


class Shared:
    """What the runs of one event loop share. It is closed and dropped when that loop shuts down."""

    def __init__(self) -> None:
        self.values: dict[object, Any] = {}
        self.closing = AsyncExitStack()
        # The host's default limiter must not feel our threads, which are counted in `Slots`.
        self.threads = anyio.CapacityLimiter(math.inf)
        self._parked = self._park()

    async def _park(self) -> AsyncGenerator[None]:
        # Both backends close async generators at shutdown, and offer no other hook for it.
        try:
            yield
        finally:
            _shared.set(None)
            with anyio.CancelScope(shield=True):
                await self.closing.aclose()

    @staticmethod
    async def get() -> "Shared":
        if (shared := _shared.get(None)) is None:
            _shared.set(shared := Shared())
            await anext(shared._parked)
        return shared


_YEAR = 365 * 86400  # uvloop overflows on an infinite delay
_tasks: set[asyncio.Task[None]] = set()  # asyncio holds tasks only weakly
_shared: RunVar[Shared | None] = RunVar("fanloop")
