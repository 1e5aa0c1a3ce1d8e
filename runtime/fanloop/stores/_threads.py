"""The threads that make a database's blocking calls for an event loop.

They are daemons, so that a database that hangs cannot keep the process from ending.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar, cast

import anyio

from .._event_loop import EventLoop, Flag, wait_through_cancellation
from ._database import Outage, WriteOutcome

T = TypeVar("T")
Item = TypeVar("Item")

_MAX_BATCH = 500
_RETRY_SECONDS = 0.1
_READ_SECONDS = 0.005  # reads that end within this time share one wake-up of the event loop


@dataclass(slots=True, eq=False)
class _ThreadCall:
    """One call. It is `over` once it has an outcome, or once its caller has given up."""

    function: Callable[..., Any]
    finished: Flag | None
    item: Any = None
    value: Any = None
    error: Exception | None = None
    outage: Outage | None = None  # why the last try failed, if another is to come
    over: bool = False

    def outcome(self, timeout: float) -> Any:
        if not self.over:
            problem = (
                "still locked after" if self.value is WriteOutcome.LOCKED else "no answer within"
            )
            cause = f": {self.outage}" if self.outage else ""
            raise TimeoutError(f"{problem} timeout={timeout} seconds{cause}") from self.outage
        if self.error:
            raise self.error
        return self.value


def _finish(jobs: list[_ThreadCall], loop: EventLoop) -> None:
    """From a thread, wake the tasks that wait for these jobs."""

    def wake() -> None:
        for job in jobs:
            if job.finished:
                job.finished.set()

    for job in jobs:
        job.over = True
    loop.call_from_thread(wake)


class ReadThread:
    """A thread that calls functions one after the other."""

    def __init__(self, loop: EventLoop, timeout: float) -> None:
        self._timeout = timeout
        self._loop = loop
        self._inbox: SimpleQueue[_ThreadCall | None] = SimpleQueue()
        self._last_success = -math.inf
        self._thread = _start_thread(self._work, "reader")

    async def call(self, function: Callable[[], T]) -> T:
        """Have `function` called, and again during an outage. Cancellation returns at once."""
        give_up = monotonic() + self._timeout
        seconds = self._timeout
        while True:
            try:
                return await self.call_once(function, seconds)
            except Outage:
                seconds = give_up - monotonic() - _RETRY_SECONDS
                if seconds < _RETRY_SECONDS:
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def call_once(self, function: Callable[[], T], seconds: float) -> T:
        """Have `function` called, and wait for `seconds`. Cancellation returns at once.

        A long queue is no failure, so the wait goes on until `timeout` after any call has worked.
        """
        finished = self._loop.flag()
        job = _ThreadCall(function, finished)
        self._inbox.put(job)
        try:
            while seconds > 0:
                with anyio.move_on_after(seconds):
                    await finished.wait()
                if job.over:
                    break
                seconds = self._last_success + self._timeout - monotonic()
            return cast(T, job.outcome(self._timeout))
        finally:
            job.over = True

    def join(self) -> None:
        """End the thread after the work that it has. This blocks."""
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        while self._read_for_a_while():
            pass

    def _read_for_a_while(self) -> bool:
        """Wait for work, and say whether to go on."""
        done = []
        job = self._inbox.get()
        until = monotonic() + _READ_SECONDS
        while job:
            if not job.over:
                try:
                    job.value = job.function()
                    self._last_success = monotonic()
                except Exception as error:
                    job.error = error
                job.over = True
                done.append(job)
            if self._inbox.empty() or monotonic() > until:
                break
            job = self._inbox.get()
        _finish(done, self._loop)
        return job is not None


class WriteThread:
    """A thread that commits in batches: what queues up during one commit shares the next.

    An item that meets an `Outage` or a lock is set aside, so that it holds up no other, and is
    tried again until its caller gives up. The thread ends by calling `close`.
    """

    def __init__(self, loop: EventLoop, timeout: float, close: Callable[[], None]) -> None:
        self._timeout = timeout
        self._loop = loop
        self._inbox: SimpleQueue[_ThreadCall] = SimpleQueue()
        self._stopped = loop.flag()
        self._closing = _ThreadCall(close, self._stopped)
        self._to_retry: list[_ThreadCall] = []
        self._retry_at = 0.0
        _start_thread(self._work, "writer")

    async def call(self, function: Callable[[list[Item]], Sequence[T]], item: Item) -> T:
        """Have `function` called with `item` among others, and return the answer for `item`.

        Cancellation waits for the answer or the timeout, so that the caller knows what was written.
        """
        finished = self._loop.flag()
        job = _ThreadCall(function, finished, item)
        self._inbox.put(job)
        try:
            await self._wait(finished)
            return cast(T, job.outcome(self._timeout))
        finally:
            job.over = True

    def post(self, function: Callable[[list[Item]], Sequence[object]], item: Item) -> None:
        """As `call`, from any thread, without waiting for the answer."""
        self._inbox.put(_ThreadCall(function, None, item))

    def stop(self) -> None:
        """End the thread after the work that it has."""
        self._inbox.put(self._closing)

    async def wait_stopped(self) -> None:
        """Wait, also when cancelled, until the thread has ended or the timeout has passed."""
        await self._wait(self._stopped)

    async def _wait(self, flag: Flag) -> None:
        timer = self._loop.call_later(self._timeout, flag.set)
        try:
            await wait_through_cancellation(flag)
        finally:
            timer.cancel()

    def _work(self) -> None:
        while self._write_what_waits():
            pass
        with suppress(Exception):  # leases that cannot be given up expire
            self._closing.function()
        _finish([self._closing], self._loop)

    def _write_what_waits(self) -> bool:
        """Wait for work, and say whether to go on."""
        jobs = self._take_jobs()
        batches: defaultdict[Any, list[_ThreadCall]] = defaultdict(list)
        for job in jobs:
            if job is not self._closing:
                batches[job.function].append(job)
        for function, batch in batches.items():
            for start in range(0, len(batch), _MAX_BATCH):
                self._commit(function, batch[start : start + _MAX_BATCH])
        return self._closing not in jobs

    def _take_jobs(self) -> list[_ThreadCall]:
        jobs = []
        patience = max(0, self._retry_at - monotonic()) if self._to_retry else None
        with suppress(Empty):
            jobs.append(self._inbox.get(timeout=patience))
        while not self._inbox.empty():
            jobs.append(self._inbox.get())
        if self._to_retry and monotonic() >= self._retry_at:
            jobs += self._to_retry
            self._to_retry = []
        return jobs

    def _commit(
        self, function: Callable[[list[Any]], Sequence[Any]], jobs: list[_ThreadCall]
    ) -> None:
        jobs = [job for job in jobs if not job.over]
        if not jobs:
            return
        try:
            values = function([job.item for job in jobs])
        except Outage as outage:
            for job in jobs:
                job.outage = outage
                if job.finished:  # a posted call has no caller who would give up
                    self._set_aside(job)
            return
        except Exception as error:
            for job in jobs:
                job.error = error
            _finish(jobs, self._loop)
            return
        done = []
        for job, value in zip(jobs, values, strict=True):
            job.value = value
            job.outage = None
            if value is WriteOutcome.LOCKED:
                self._set_aside(job)
            else:
                done.append(job)
        _finish(done, self._loop)

    def _set_aside(self, job: _ThreadCall) -> None:
        if not self._to_retry:
            self._retry_at = monotonic() + _RETRY_SECONDS
        self._to_retry.append(job)


class Ticker:
    """A thread that calls `tick` every `interval` seconds, even while the event loop is blocked."""

    def __init__(self, interval: float, tick: Callable[[], None]) -> None:
        self._interval = interval
        self._tick = tick
        self._stopping = threading.Event()
        self._thread = _start_thread(self._work, "leases")

    def join(self) -> None:
        """End the thread. This blocks."""
        self._stopping.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._stopping.wait(self._interval):
            # A failure needs no report here: the next tick tries again, and a write would raise it.
            with suppress(Exception):
                self._tick()


def _start_thread(work: Callable[[], None], role: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"fanloop store {role}", daemon=True)
    thread.start()
    return thread
