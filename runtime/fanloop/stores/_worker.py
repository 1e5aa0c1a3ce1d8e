"""A store's one thread. What queues up while it commits shares the next commit."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import current_token

from .._backend import Backend, Flag, wait_through_cancellation

T = TypeVar("T")
Item = TypeVar("Item")

_MAX_BATCH = 500
_READ_TURN = 0.02  # seconds of reads before writes have their turn again


@dataclass(slots=True)
class _Job:
    write: Callable[[list[Any]], Sequence[Any] | None] | None
    item: Any
    flag: Flag
    value: Any = None
    error: Exception | None = None
    over: bool = False  # done, or given up


class Worker:
    """Calls `tick` every `interval` seconds, even while the event loop is blocked, and `close` at its end."""

    def __init__(
        self, timeout: float, interval: float, tick: Callable[[], None], close: Callable[[], None]
    ) -> None:
        self._timeout, self._interval, self._tick, self._close = timeout, interval, tick, close
        self._backend = Backend()
        self._inbox: SimpleQueue[_Job | None] = SimpleQueue()
        self._stopped = self._backend.flag()
        self._next_tick = self._last_read = -math.inf
        # A daemon, so that a database that hangs cannot keep the process from ending.
        threading.Thread(target=self._work, name="fanloop store", daemon=True).start()

    def on_this_loop(self) -> bool:
        return current_token().native_token is self._backend.token

    async def read(self, function: Callable[[], T]) -> T:
        """Have `function` called. A long queue is no failure, so the timeout runs from the last read that worked."""
        self._inbox.put(job := _Job(None, function, self._backend.flag()))
        try:
            seconds = self._timeout
            while seconds > 0:
                with anyio.move_on_after(seconds):
                    await job.flag.wait()
                seconds = 0 if job.over else self._last_read + self._timeout - monotonic()
            return self._outcome(job)  # type: ignore[no-any-return]
        finally:
            job.over = True

    async def write(self, function: Callable[[list[Item]], Sequence[T] | None], item: Item) -> T:
        """Have `function` called with `item` among others. Cancellation waits, so that writes keep their order."""
        self._inbox.put(job := _Job(function, item, self._backend.flag()))
        try:
            await self._wait(job.flag)
            return self._outcome(job)  # type: ignore[no-any-return]
        finally:
            job.over = True

    async def stop(self, *, wait: bool) -> None:
        """End the thread, after the work that it has."""
        self._inbox.put(None)
        if wait:
            await self._wait(self._stopped)

    async def _wait(self, flag: Flag) -> None:
        timer = self._backend.call_later(self._timeout, flag.set)
        try:
            await wait_through_cancellation(flag)
        finally:
            timer.cancel()

    def _outcome(self, job: _Job) -> Any:
        if not job.over:
            raise TimeoutError(f"no answer within timeout={self._timeout} seconds")
        if job.error:
            raise job.error
        return job.value

    def _work(self) -> None:
        reads: deque[_Job] = deque()
        stopping = False
        while reads or not stopping:
            writes: defaultdict[Any, list[_Job]] = defaultdict(list)
            with suppress(Empty):
                job = self._inbox.get(timeout=0 if reads else max(0, self._next_tick - monotonic()))
                while job:
                    (writes[job.write] if job.write else reads).append(job)
                    job = self._inbox.get_nowait()
                stopping = True
            self._tick_if_due()
            for function, jobs in writes.items():
                for start in range(0, len(jobs), _MAX_BATCH):
                    self._commit(
                        function, [job for job in jobs[start : start + _MAX_BATCH] if not job.over]
                    )
                    self._tick_if_due()
            if reads:
                self._read_for_a_turn(reads)
        with suppress(Exception):  # leases that cannot be given up expire
            self._close()
        self._backend.call_from_thread(self._stopped.set)

    def _tick_if_due(self) -> None:
        if monotonic() >= self._next_tick:
            with suppress(
                Exception
            ):  # the next tick tries again, and the next write reports what is wrong
                self._tick()
            self._next_tick = monotonic() + self._interval

    def _commit(
        self, function: Callable[[list[Any]], Sequence[Any] | None], jobs: list[_Job]
    ) -> None:
        if not jobs:
            return
        try:
            for job, value in zip(jobs, function([job.item for job in jobs]) or (), strict=False):
                job.value = value
        except Exception as error:
            for job in jobs:
                job.error = error
        self._finish(jobs)

    def _read_for_a_turn(self, reads: deque[_Job]) -> None:
        done, until = [], monotonic() + _READ_TURN
        while reads and monotonic() < until:
            if not (job := reads.popleft()).over:
                try:
                    job.value = job.item()
                    self._last_read = monotonic()
                except Exception as error:
                    job.error = error
                done.append(job)
        self._finish(done)

    def _finish(self, jobs: list[_Job]) -> None:
        def wake() -> None:
            for job in jobs:
                job.flag.set()

        for job in jobs:
            job.over = True
        self._backend.call_from_thread(wake)
