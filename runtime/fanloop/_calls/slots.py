"""Counts what calls share across runs: threads, and a tool's `limit`. A stuck call keeps its slot until it ends."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import anyio

from .._errors import ToolError
from .._scope import Scope


class Slots:
    """A first-come semaphore that fails its waiters when every holder is stuck, rather than hang them."""

    def __init__(self, size: int, of: str) -> None:
        self.stuck = 0
        self._size = self._free = size
        self._of = of
        self._waiters: OrderedDict[anyio.Event, None] = OrderedDict()

    async def acquire(self, patience: float) -> None:
        if self._free > 0:
            self._free -= 1
            return
        self._waiters[turn := anyio.Event()] = None
        try:
            while not turn.is_set():
                with anyio.move_on_after(patience):
                    await turn.wait()
                if self.stuck >= self._size and not turn.is_set():
                    raise ToolError(
                        f"Not run: all {self._size} {self._of} are held by calls that are stuck."
                    )
        except BaseException:
            if turn.is_set():
                self.release()
            else:
                del self._waiters[turn]
            raise

    def release(self) -> None:
        if self._waiters:
            self._waiters.popitem(last=False)[0].set()
        else:
            self._free += 1


class Hold:
    """The slots of one attempt. Whichever ends last, its task or its thread, gives them back."""

    def __init__(self, scope: Scope) -> None:
        self.in_thread = 0
        self._scope = scope
        self._held: list[Slots] = []
        self._lock = threading.Lock()
        self._closed = self._stuck = False

    async def take(self, slots: Slots, patience: float) -> None:
        await slots.acquire(patience)
        self._held.append(slots)

    async def run_in_thread(self, function: Callable[[], Any]) -> Any:
        def work() -> Any:
            with self._lock:
                if self._closed:
                    return [None]  # cancelled before the thread got to it
                self.in_thread += 1
            try:
                return [function()]  # boxed, as trio refuses a coroutine from a thread
            finally:
                with self._lock:
                    self.in_thread -= 1
                    last = self._closed and not self.in_thread
                if last:
                    self._scope.backend.call_from_thread(self._release)

        [value] = await anyio.to_thread.run_sync(
            work, abandon_on_cancel=True, limiter=self._scope.shared.threads
        )
        return value

    def mark_stuck(self) -> None:
        if not self._stuck:
            self._stuck = True
            for slots in self._held:
                slots.stuck += 1

    def close(self) -> None:
        with self._lock:
            self._closed, running = True, self.in_thread
        if running:
            self.mark_stuck()
        else:
            self._release()

    def _release(self) -> None:
        for slots in self._held:
            slots.stuck -= self._stuck
            slots.release()
