"""The running event loop, asyncio's or trio's, where anyio hides too much or costs too much."""

import asyncio
import contextvars
import math
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar, cast

import anyio
from anyio.lowlevel import RunVar, current_token

from ._async import call_on_asyncio, spawn_detached
from ._django import closing_connections

T = TypeVar("T")

_LONGEST_DELAY = 365 * 86400  # uvloop overflows on an infinite one


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class Flag(Protocol):
    """Something that one task waits for, and that is set once."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class _FutureFlag:
    """A `Flag` on asyncio. One is made for nearly every event, and `asyncio.Event` costs more."""

    __slots__ = ("_is_set", "_loop", "_waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._is_set = False
        self._waiters: tuple[asyncio.Future[None], ...] = ()

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self) -> Awaitable[object]:
        waiter = self._loop.create_future()
        if self._waiters:  # a wait that has timed out must not be kept for ever
            self._waiters = tuple(each for each in self._waiters if not each.done())
        self._waiters += (waiter,)
        if self._is_set:
            waiter.set_result(None)
        return waiter


class TaskGroup(Protocol):
    """What the task groups of asyncio and of anyio have in common."""

    def create_task(
        self,
        coro: Coroutine[Any, Any, None],
        *,
        name: str | None = None,
        context: contextvars.Context | None = None,
    ) -> object: ...


class _TrioTimer:
    """One call of `call_later` on trio. It is in its `timers` for as long as it is due."""

    __slots__ = ("_timers", "callback", "due")

    def __init__(self, timers: "_TrioTimers", due: float, callback: Callable[[], object]) -> None:
        self.due = due
        self.callback = callback
        self._timers = timers

    def cancel(self) -> None:
        self._timers.remove(self)


class _TrioTimers:
    """Owns a run's timers on trio, which has none. They share a task, as one each is costly.

    The task ends a turn of the event loop after the last timer has gone, unless another has come.
    """

    def __init__(self, context: contextvars.Context) -> None:
        self._context = context
        self._pending: dict[_TrioTimer, None] = {}
        self._has_task = False
        self._sleep = anyio.CancelScope()

    def add(self, due: float, callback: Callable[[], object]) -> _TrioTimer:
        timer = _TrioTimer(self, due, callback)
        self._pending[timer] = None
        if due < self._sleep.deadline:
            self._sleep.deadline = due
        if not self._has_task:
            self._has_task = True
            spawn_detached(self._run, name="fanloop timers", context=self._context.copy())
        return timer

    def remove(self, timer: _TrioTimer) -> None:
        self._pending.pop(timer, None)
        if not self._pending:
            self._sleep.cancel()

    async def _run(self) -> None:
        try:
            while self._pending:
                self._sleep = anyio.CancelScope(deadline=min(each.due for each in self._pending))
                with self._sleep:
                    await anyio.sleep_forever()
                now = anyio.current_time()
                for timer in [each for each in self._pending if each.due <= now]:
                    if timer in self._pending:  # an earlier callback may have cancelled it
                        del self._pending[timer]
                        timer.callback()
        finally:
            self._has_task = False


class Resource(Generic[T]):
    """Names something that the runs of one event loop share, and says how to make it."""

    def __init__(self, make: Callable[["EventLoop"], T]) -> None:
        self.make = make


class _Shared:
    """Owns the resources of one event loop. They are closed and dropped when it ends."""

    def __init__(self) -> None:
        self.resources: dict[Resource[Any], Any] = {}
        self.closing = AsyncExitStack()
        self.abandoning = ExitStack()
        self.has_ended = False
        self.until_shutdown = self._park()

    async def _park(self) -> AsyncGenerator[None]:
        # Both backends close async generators at shutdown, and offer no other hook for it.
        try:
            yield
        finally:
            if not self.has_ended:
                self.has_ended = True
                _shared.set(lambda: None)
                with anyio.CancelScope(shield=True):
                    await self.closing.aclose()

    def abandon(self) -> None:
        """Free what can be freed without the event loop, which has gone with no shutdown."""
        if not self.has_ended:
            self.has_ended = True
            self.abandoning.close()


class _Anchor:
    """Keeps a `_Shared` for as long as an asyncio loop is open, and then abandons it.

    A bare `loop.close()` closes no async generator, but it drops its timers. Only a timer refers to
    this object, so a loop that nobody closes can also be collected, with all that it holds.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, shared: _Shared) -> None:
        self._shared = shared
        self._hold(loop)

    def _hold(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.call_later(_LONGEST_DELAY, self._hold, loop, context=contextvars.Context())

    def __del__(self) -> None:
        self._shared.abandon()


# On asyncio this is a weak reference, since a value that refers to its loop keeps both for ever.
_shared: RunVar[Callable[[], _Shared | None]] = RunVar("fanloop", lambda: None)
# The host's default limiter must not feel our threads, which are counted elsewhere.
THREADS = Resource(lambda _: anyio.CapacityLimiter(math.inf))


class EventLoop:
    """One run's handle on the event loop. Its timers fire in the context that the run began in."""

    def __init__(self, shared: _Shared, context: contextvars.Context) -> None:
        token = current_token()
        self.backend = token.backend_class  # anyio's own functions look it up anew for each call
        self.native = cast(Any, token.native_token)
        self.is_asyncio = isinstance(self.native, asyncio.AbstractEventLoop)
        self.flag: Callable[[], Flag] = (
            partial(_FutureFlag, self.native) if self.is_asyncio else anyio.Event
        )
        self.now: Callable[[], float] = self.native.time if self.is_asyncio else anyio.current_time
        self._shared = shared
        self._context = context
        self._trio_timers = None if self.is_asyncio else _TrioTimers(context)

    @classmethod
    async def current(cls) -> Self:
        shared = _shared.get()()
        if shared is None or shared.has_ended:
            shared = _Shared()
            native = current_token().native_token
            if isinstance(native, asyncio.AbstractEventLoop):
                _Anchor(native, shared)
                _shared.set(weakref.ref(shared))
            else:
                _shared.set(lambda: shared)
            await anext(shared.until_shutdown)
        return cls(shared, contextvars.copy_context())

    def without_context(self) -> Self:
        """A handle for what outlives this run, and so must not keep its context variables."""
        return type(self)(self._shared, contextvars.Context())

    def get(self, resource: Resource[T]) -> T:
        resources = self._shared.resources
        if resource not in resources:
            resources[resource] = resource.make(self)
        made: T = resources[resource]
        return made

    def at_shutdown(
        self, close: Callable[[], Awaitable[object]], abandon: Callable[[], None]
    ) -> None:
        """Await `close` at shutdown. If the loop is closed without one, call `abandon` instead."""
        self._shared.closing.push_async_callback(close)
        self._shared.abandoning.callback(abandon)

    async def run_in_thread(self, function: Callable[[], T]) -> T:
        """When cancelled, this returns at once, and the thread's value is dropped."""
        limiter = self.get(THREADS)
        return await anyio.to_thread.run_sync(
            closing_connections, function, abandon_on_cancel=True, limiter=limiter
        )

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        # A stuck thread may outlive the event loop, and then has nobody to tell.
        with suppress(RuntimeError):
            if self.is_asyncio:
                self.native.call_soon_threadsafe(call_on_asyncio, callback)
            else:
                self.native.run_sync_soon(callback)

    def call_now(self, callback: Callable[[], object]) -> None:
        """From one of the event loop's own callbacks, call code that may use anyio."""
        if self.is_asyncio:
            call_on_asyncio(callback)
        else:
            callback()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Cancellable:
        if self._trio_timers:
            return self._trio_timers.add(self.now() + delay, callback)
        delay = min(delay, _LONGEST_DELAY)
        timer: Cancellable = self.native.call_later(
            delay, call_on_asyncio, callback, context=self._context
        )
        return timer

    def task_group(self) -> AbstractAsyncContextManager[TaskGroup]:
        """One that is never cancelled as a whole. A task costs a third as much in asyncio's own."""
        return asyncio.TaskGroup() if self.is_asyncio else anyio.create_task_group()

    def tool_scope(self) -> "NativeScope | anyio.CancelScope":
        """A scope that cancels code as its backend's own timeouts do."""
        return NativeScope() if self.is_asyncio else anyio.CancelScope()


class NativeScope:
    """Cancels its asyncio task once for each `cancel()`.

    anyio's cancellation is level-triggered, so it would also cancel each `await` in a `finally`.
    """

    __slots__ = ("_cancels", "_task", "left_cancelling")

    def __enter__(self) -> Self:
        self._task: Any = asyncio.current_task()
        self._cancels = 0
        return self

    def cancel(self) -> None:
        self._cancels += 1
        self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        for _cancel in range(self._cancels):
            self._task.uncancel()
        self.left_cancelling = self._task.cancelling() > 0
        self._task = None
        return self._cancels > 0 and kind is asyncio.CancelledError


async def absorb_cancellation() -> None:
    """Take a cancellation that a tool left on its own asyncio task, and would cancel its group."""
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(0)


async def wait_through_cancellation(flag: Flag) -> None:
    """Wait for `flag` even when cancelled. `task.cancel()` cuts through a plain shield."""
    cancelled = None
    while not flag.is_set():
        try:
            with anyio.CancelScope(shield=True):
                await flag.wait()
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
