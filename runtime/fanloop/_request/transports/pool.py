"""Drives libcurl's transfers from an event loop, on connections that all of them share."""

import math
from collections import deque
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Protocol

import pycurl

from ..._event_loop import Cancellable, EventLoop
from .watchers import make_watcher

_EVENTS_TO_WATCH = {
    pycurl.POLL_IN: EVENT_READ,
    pycurl.POLL_OUT: EVENT_WRITE,
    pycurl.POLL_INOUT: EVENT_READ | EVENT_WRITE,
}
_CURL_EVENT = {0: 0, EVENT_READ: pycurl.CSELECT_IN, EVENT_WRITE: pycurl.CSELECT_OUT}


class Job(Protocol):
    """A transfer, as the pool knows it."""

    handle: pycurl.Curl

    def ended(self, code: int, message: str) -> None:
        """libcurl is done with it, and `code` is its error or `E_OK`."""


class Pool:
    """Owns one libcurl multi handle: its connections, the watch on their sockets, and its timer.

    libcurl must not be entered from its own callbacks, and what gets a response's bytes may do
    anything. So callbacks only take notes, and `defer` the rest until libcurl has returned.
    """

    def __init__(self, loop: EventLoop, limit: int) -> None:
        self._loop = loop
        self._limit = limit
        self._watcher = make_watcher(loop, self._on_ready)
        self._jobs: dict[pycurl.Curl, Job] = {}
        self._deferred: deque[Callable[[], None]] = deque()
        self._due = math.inf  # when libcurl wants to be called, whatever its sockets do
        self._timer: Cancellable | None = None
        self._timer_due = math.inf
        self._multi = self._new_multi()

    def start(self, job: Job) -> None:
        """Begin a transfer. On a pooled connection, a small request is sent before this returns."""
        self._multi.add_handle(job.handle)
        self._jobs[job.handle] = job
        self._on_ready(pycurl.SOCKET_TIMEOUT, 0)

    def resume(self, job: Job) -> None:
        """Go on with a transfer that has paused itself."""
        if job.handle in self._jobs:
            job.handle.pause(pycurl.PAUSE_CONT)
            self._set_timer()

    def stop(self, job: Job) -> None:
        """Drop a transfer and its connection, unless it has ended."""
        if self._jobs.pop(job.handle, None):
            self._multi.remove_handle(job.handle)
            self._set_timer()

    def defer(self, callback: Callable[[], None]) -> None:
        """Have the event loop call this once libcurl has returned. It must not raise."""
        self._deferred.append(callback)

    def set_limit(self, limit: int) -> None:
        """Keep at most this many connections open."""
        self._limit = limit
        self._apply_limit(self._multi)

    def close_if_idle(self) -> None:
        """Close all connections, unless a transfer is under way. The pool stays usable."""
        if not self._jobs:
            self.abandon()
            self._watcher = make_watcher(self._loop, self._on_ready)
            self._multi = self._new_multi()

    def close(self) -> None:
        """Close all connections. Transfers that are under way fail."""
        jobs = list(self._jobs.values())
        self.abandon()
        for job in jobs:
            job.ended(pycurl.E_ABORTED_BY_CALLBACK, "the event loop is shutting down")
        self._run_deferred()

    def abandon(self) -> None:
        """Close all connections, and ask nothing more of the event loop, which may be closed."""
        if self._multi.closed:  # the garbage collector has come to it first
            return
        # While it closes, libcurl would ask for new watches, to see each TLS connection out.
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, None)
        self._watcher.close()
        while self._jobs:
            handle, _ = self._jobs.popitem()
            self._multi.remove_handle(handle)
        self._multi.close()
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._timer_due = math.inf
        self._due = math.inf

    def _new_multi(self) -> pycurl.CurlMulti:
        multi = pycurl.CurlMulti()
        self._apply_limit(multi)
        multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        multi.setopt(pycurl.M_TIMERFUNCTION, self._on_timeout_changed)
        return multi

    def _apply_limit(self, multi: pycurl.CurlMulti) -> None:
        multi.setopt(pycurl.M_MAXCONNECTS, self._limit)  # libcurl's default shrinks while tools run
        multi.setopt(pycurl.M_MAX_TOTAL_CONNECTIONS, self._limit)  # idle ones give way to new ones

    # What libcurl calls

    def _on_socket(self, what: int, fd: int, multi: object, data: object) -> None:
        self._watcher.watch(fd, _EVENTS_TO_WATCH.get(what, 0))

    def _on_timeout_changed(self, milliseconds: int) -> None:
        self._due = math.inf if milliseconds < 0 else self._loop.now() + milliseconds / 1000

    # What the event loop calls

    def _on_ready(self, fd: int, event: int) -> None:
        self._act(fd, event)
        if self._deferred:
            self._loop.call_now(self._run_deferred)
        if self._due < self._timer_due or not self._jobs:  # after most reads, neither holds
            self._set_timer()

    def _on_timer(self) -> None:
        self._timer = None
        self._timer_due = math.inf
        self._on_ready(pycurl.SOCKET_TIMEOUT, 0)

    # The work behind both

    def _act(self, fd: int, event: int) -> None:
        try:
            _, running = self._multi.socket_action(fd, _CURL_EVENT[event])
        except pycurl.error as error:
            self._end_all(f"libcurl failed: {error}")
            return
        if running < len(self._jobs):
            _, succeeded, failed = self._multi.info_read()
            for handle in succeeded:
                self._end(handle, pycurl.E_OK, "")
            for handle, code, message in failed:
                self._end(handle, code, message)
        if fd == pycurl.SOCKET_TIMEOUT:
            self._on_timeout_changed(self._multi.timeout())  # by itself, it reports only changes

    def _end(self, handle: pycurl.Curl, code: int, message: str) -> None:
        self._multi.remove_handle(handle)
        self._jobs.pop(handle).ended(code, message)

    def _end_all(self, message: str) -> None:
        for handle in list(self._jobs):
            self._end(handle, pycurl.E_ABORTED_BY_CALLBACK, message)

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def _set_timer(self) -> None:
        """While there are transfers, a timer that is early stays: it costs less than moving it."""
        due = -math.inf if self._deferred else self._due
        if due >= self._timer_due and self._jobs:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._timer_due = due
        if due < math.inf:
            self._timer = self._loop.call_later(max(due - self._loop.now(), 0), self._on_timer)
