"""Which calls may start. No await, no clock, no I/O.

Calls start in the model's order and overlap, unless they conflict. An exclusive call conflicts with
every other call of its group or, if it has no group, with every other call. Of two calls that
conflict, the later starts only when the earlier has finished.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from msgspec import Struct

T = TypeVar("T", bound=Hashable)


class Access(Struct, frozen=True):
    """What a call shares with others."""

    exclusive: bool = False
    group: Hashable | None = None

    @property
    def runs_alone(self) -> bool:
        return self.exclusive and self.group is None

    def conflicts_with(self, other: "Access") -> bool:
        if self.runs_alone or other.runs_alone:
            return True
        return self.group == other.group and (self.exclusive or other.exclusive)


SHARED = Access()
"""That of most calls, which conflict only with one that runs alone."""


class _Lane(Generic[T]):
    """A first-come queue before a readers-writer lock."""

    __slots__ = ("held_exclusively", "holders", "queue")

    def __init__(self) -> None:
        self.queue: deque[tuple[T, bool]] = deque()
        self.holders = 0
        self.held_exclusively = False

    def enter(self, call: T, exclusive: bool) -> bool:
        """Say whether a call holds the lock at once. If not, it joins the queue."""
        if self.queue or not self._try_lock(exclusive):
            self.queue.append((call, exclusive))
            return False
        return True

    def leave(self) -> list[T]:
        """A holder lets go. Gives the calls from the queue that hold the lock now."""
        self.holders -= 1
        admitted = []
        while self.queue and self._try_lock(self.queue[0][1]):
            admitted.append(self.queue.popleft()[0])
        return admitted

    def _try_lock(self, exclusive: bool) -> bool:
        if self.holders and (exclusive or self.held_exclusively):
            return False
        self.holders += 1
        self.held_exclusively = exclusive
        return True


class Plan(Generic[T]):
    """Owns the order of one run's unfinished calls.

    A call passes the lane of all calls, then the lane of its group, and then waits for one of
    `max_parallel` places. A call that is parked, such as one that waits for approval, keeps its
    position in the lanes, but takes no place and is not handed out.
    """

    def __init__(self, max_parallel: int) -> None:
        self._max_parallel = max_parallel
        self._access: dict[T, Access] = {}
        self._all: _Lane[T] = _Lane()
        self._groups: defaultdict[Hashable, _Lane[T]] = defaultdict(_Lane)
        self._ready: deque[T] = deque()
        self._parked: dict[T, bool] = {}  # and whether each is through both lanes
        self.running: set[T] = set()

    def add(self, call: T, access: Access) -> None:
        self._access[call] = access
        if self._all.enter(call, access.runs_alone):
            self._enter_group(call)

    def park(self, call: T) -> None:
        """Mark a call, queued or running, as one that cannot go on until `unpark`."""
        self._parked.setdefault(call, False)
        if call in self.running:
            self.running.remove(call)
            self._parked[call] = True

    def unpark(self, call: T) -> None:
        is_through = self._parked.pop(call)
        if is_through:
            self._ready.append(call)

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def is_parked(self, call: T) -> bool:
        return call in self._parked

    def take(self) -> list[T]:
        """The calls that may start now. They count as running until `finish` or `park`."""
        taken = []
        while self._ready and len(self.running) < self._max_parallel:
            call = self._ready.popleft()
            if call in self._parked:
                self._parked[call] = True
            else:
                self.running.add(call)
                taken.append(call)
        return taken

    def finish(self, call: T) -> None:
        """Free what a running call held."""
        self.running.remove(call)
        self._leave_lanes(call)

    def step_aside(self, call: T) -> None:
        """Let the calls that are added from now on overlap a running one that has no group.

        It does nothing while a call is queued, since that one was meant to follow it.
        """
        if not self._all.queue:
            self._leave_lanes(call)

    def clear(self) -> None:
        """Forget every call."""
        self._all.holders = 0
        self._all.queue.clear()
        for calls in (self._access, self._groups, self._ready, self._parked, self.running):
            calls.clear()

    def _enter_group(self, call: T) -> None:
        access = self._access[call]
        if access.group is None or self._groups[access.group].enter(call, access.exclusive):
            self._ready.append(call)

    def _leave_lanes(self, call: T) -> None:
        access = self._access.pop(call, None)
        if access is None:
            return
        if access.group is not None:
            self._ready += self._groups[access.group].leave()
        for admitted in self._all.leave():
            self._enter_group(admitted)
