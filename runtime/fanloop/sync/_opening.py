"""Keeps stores and workers open from call to call, once in each process that uses them."""

import contextvars
import os
import threading
from contextlib import AbstractAsyncContextManager
from typing import Any
from weakref import WeakValueDictionary

from .._sync.background import background
from .._sync.job import Give, Job, check_can_wait_for

Service = AbstractAsyncContextManager[Any]

_openings: WeakValueDictionary[Service, "Opening"] = WeakValueDictionary()


class Opening:
    """Owns the `async with` block of one service, which lasts for as long as it has users.

    Args:
        base: That of a service which must be open for as long as this one is.
    """

    def __init__(self, service: Service, base: "Opening | None") -> None:
        self._service = service
        self._base = base
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._job: Job[object] | None = None
        self._closed_state: dict[str, Any] = {}  # the service's attributes, while it is entered

    @classmethod
    def of(cls, service: Service, base: "Opening | None" = None) -> "Opening":
        return _openings.setdefault(service, cls(service, base))

    def use(self, user: object) -> None:
        """As `join`, but a service that is closing will do: it may wait for the tool that calls."""
        if self._is_open():
            self._users.add(user)
        else:
            self.join(user)

    def join(self, user: object) -> None:
        """Open the service if need be. After a failure, the next call tries again."""
        check_can_wait_for(background().loop)  # the event loop must not wait for the lock either
        with self._lock:
            if not self._is_open():
                self._open()
            self._users.add(user)

    def leave(self, *users: object) -> None:
        """Close the service if these were its last users, and wait for that."""
        if job := self._job:
            check_can_wait_for(job.loop)
        with self._lock:
            self._users.difference_update(users)
            if self._job and not self._users:
                try:
                    self._job.finish()
                finally:
                    self._forget()

    def _is_open(self) -> bool:
        job = self._job
        return job is not None and not job.has_ended

    def _open(self) -> None:
        # The block outlives this call, and so must not keep a request's context variables.
        job = Job(self._hold, context=contextvars.Context())
        try:
            if self._base:
                self._base.join(self)
            next(job)
            self._job = job
        except BaseException:  # even one that lands just after the service has opened
            job.stop()
            self._forget()
            raise

    def _forget(self) -> None:
        self._job = None
        self._users = set()
        if self._base:
            self._base.leave(self)

    def start_afresh(self) -> None:
        """In a forked child, put the service back as it was before the parent entered it."""
        vars(self._service).update(self._closed_state)
        self._closed_state = {}
        self._lock = threading.Lock()
        self._users = set()
        self._job = None

    async def _hold(self, give: Give[object]) -> None:
        self._closed_state = vars(self._service).copy()
        try:
            async with self._service:
                # This task then refers to the open parts, so a forked child never collects them.
                await give(vars(self._service).copy())
        finally:
            self._closed_state = {}


def _start_all_afresh() -> None:
    for opening in _openings.values():
        opening.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_all_afresh)
