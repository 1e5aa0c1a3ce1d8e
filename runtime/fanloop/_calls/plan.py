"""Which calls may start. No await, no clock, no I/O.

Calls start in the model's order and overlap, unless they conflict. An exclusive call conflicts with
every other call of its group or, if it has no group, with every other call. Of two calls that
conflict, the later starts only when the earlier has finished.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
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


@dataclass(slots=True)
class _Lane(Generic[T]):
    """A first-come queue before a readers-writer lock."""

    queue: deque[tuple[T, bool]] = field(default_factory=deque)
    holders: int = 0
    held_exclusively: bool = False

    def admit(self) -> list[T]:
        """Take out the calls at the head of the queue that may hold the lock now."""
        admitted = []
        while self.queue:
            call, exclusive = self.queue[0]
            if self.holders and (exclusive or self.held_exclusively):
                break
            self.queue.popleft()
            self.holders += 1
            self.held_exclusively = exclusive
            admitted.append(call)
        return admitted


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
        self._groups: dict[Hashable, _Lane[T]] = {}
        self._ready: deque[T] = deque()
        self._parked: set[T] = set()
        self._set_aside: set[T] = set()  # parked, and through both lanes
        self.running: set[T] = set()

    def add(self, call: T, access: Access) -> None:
        self._access[call] = access
        self._all.queue.append((call, access.runs_alone))

    def park(self, call: T) -> None:
        """Mark a call, queued or running, as one that cannot go on until `unpark`."""
        self._parked.add(call)
        if call in self.running:
            self.running.remove(call)
            self._set_aside.add(call)

    def unpark(self, call: T) -> None:
        self._parked.remove(call)
        if call in self._set_aside:
            self._set_aside.remove(call)
            self._ready.append(call)

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def is_parked(self, call: T) -> bool:
        return call in self._parked

    def take(self) -> list[T]:
        """The calls that may start now. They count as running until `finish` or `park`."""
        for call in self._all.admit() if self._all.queue else ():
            access = self._access[call]
            if access.group is None:
                self._ready.append(call)
            else:
                lane = self._groups.setdefault(access.group, _Lane())
                lane.queue.append((call, access.exclusive))
                self._ready += lane.admit()
        taken = []
        while self._ready and len(self.running) < self._max_parallel:
            call = self._ready.popleft()
            if call in self._parked:
                self._set_aside.add(call)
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
        for calls in (self._access, self._all.queue, self._groups, self._ready, self.running):
            calls.clear()
        self._parked.clear()
        self._set_aside.clear()

    def _leave_lanes(self, call: T) -> None:
        if call not in self._access:
            return
        self._all.holders -= 1
        group = self._access.pop(call).group
        if group is not None:
            lane = self._groups[group]
            lane.holders -= 1
            self._ready += lane.admit()
