"""Counts what calls share across runs, such as threads. A stuck call keeps its slot to its end."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import anyio

from .._errors import ToolError
from .._event_loop import EventLoop


class NotStarted(ToolError):
    """The runtime could not start an attempt. The message completes "Not run: ..."."""


class Slots:
    """A first-come semaphore that fails its waiters when every holder is stuck.

    Attributes:
        stuck: How many holders have been given up on, and still run.
    """

    def __init__(self, size: int, name: str) -> None:
        self.stuck = 0
        self._size = size
        self._free = size
        self._name = name
        self._waiters: OrderedDict[anyio.Event, None] = OrderedDict()

    async def acquire(self, patience: float) -> None:
        """Take a slot. Every `patience` seconds, a waiter looks whether there is still hope."""
        if self._free > 0:
            self._free -= 1
            return
        turn = anyio.Event()
        self._waiters[turn] = None
        try:
            while not turn.is_set():
                with anyio.move_on_after(patience):
                    await turn.wait()
                if self.stuck >= self._size and not turn.is_set():
                    raise NotStarted(
                        f"all {self._size} {self._name} are held by calls that are stuck."
                    )
        except BaseException:
            if turn.is_set():
                self.release()
            else:
                del self._waiters[turn]
            raise

    def release(self) -> None:
        if self._waiters:
            turn, _ = self._waiters.popitem(last=False)
            turn.set()
        else:
            self._free += 1


class HeldSlots:
    """Owns the slots of one attempt. Whichever ends last, its task or its thread, gives them back.

    Attributes:
        threads: How many of its threads are running.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.threads = 0
        self._loop = loop
        self._held: list[Slots] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._is_stuck = False

    async def take(self, slots: Slots, patience: float) -> None:
        await slots.acquire(patience)
        self._held.append(slots)

    async def run_in_thread(self, function: Callable[[], Any]) -> Any:
        def work() -> list[Any]:
            with self._lock:
                if self._is_closed:
                    return [None]  # cancelled before the thread got to it
                self.threads += 1
            try:
                return [function()]  # boxed, as trio refuses a coroutine from a thread
            finally:
                with self._lock:
                    self.threads -= 1
                    is_last = self._is_closed and not self.threads
                if is_last:
                    self._loop.call_from_thread(self._release)

        [value] = await self._loop.run_in_thread(work)
        return value

    def mark_stuck(self) -> None:
        if not self._is_stuck:
            self._is_stuck = True
            for slots in self._held:
                slots.stuck += 1

    def close(self) -> None:
        """The attempt's task has ended."""
        with self._lock:
            self._is_closed = True
            has_threads = self.threads > 0
        if has_threads:
            self.mark_stuck()
        else:
            self._release()

    def _release(self) -> None:
        for slots in self._held:
            slots.stuck -= self._is_stuck
            slots.release()
