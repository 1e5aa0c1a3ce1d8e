"""The order in which waiting requests go.

1. A higher priority goes first.
2. Within a priority, a request whose history is about to leave the prompt cache goes first.
3. Then goes the tenant that has been served the fewest tokens while others waited.
4. Of one tenant's requests, that of the oldest turn goes first. Few turns are then under way at
   once, so that their caches stay warm.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from ..._parts import Standing

T = TypeVar("T", bound=Hashable)

_LAST_CALL = 60  # seconds before a cache entry expires
_IDLE_TENANTS_KEPT = 1000
_LEFT_PLACES_KEPT = 50

_Place = tuple[float, int, T]  # a sort key, a number that breaks ties, and who stands there


class Line(Generic[T]):
    """Owns the order of the requests that wait. One that has left must not be added again."""

    def __init__(self) -> None:
        self._priorities: dict[int, _Priority[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._priorities)

    def __iter__(self) -> Iterator[T]:
        return (each for level in self._priorities.values() for each in level.waiting)

    def add(self, request: T, standing: Standing, *, cached_until: float | None) -> None:
        if standing.priority not in self._priorities:
            self._priorities[standing.priority] = _Priority()
        self._priorities[standing.priority].add(request, standing, cached_until)

    def first(self, now: float) -> T:
        """Whose turn it is. The line must not be empty."""
        return self._priorities[max(self._priorities)].first(now)

    def remove(self, request: T, standing: Standing, *, tokens: float = 0) -> None:
        """Take a request out, if it is here, and count `tokens` as served to its tenant."""
        level = self._priorities.get(standing.priority)
        if level and request in level.waiting:
            level.remove(request, standing.tenant, tokens)
            if not level.waiting:
                del self._priorities[standing.priority]


class _Priority(Generic[T]):
    """The requests of one priority. One that has left stays in the heaps for a while."""

    def __init__(self) -> None:
        self.waiting: dict[T, None] = {}
        self._numbers = itertools.count()
        self._expiring: list[_Place[T]] = []
        self._by_tenant: dict[Hashable, list[_Place[T]]] = {}
        self._tenants: list[_Place[Hashable]] = []  # those of `_by_tenant`, by tokens served
        self._served: dict[Hashable, float] = {}
        self._least_served = 0.0
        self._left = 0  # since the heaps were last swept

    def add(self, request: T, standing: Standing, cached_until: float | None) -> None:
        tenant = standing.tenant
        number = next(self._numbers)
        self.waiting[request] = None
        if cached_until is not None:
            heapq.heappush(self._expiring, (cached_until, number, request))
        if tenant not in self._by_tenant:
            self._forget_idle_tenants()
            # A tenant earns no credit by staying away.
            self._served[tenant] = max(self._served.get(tenant, 0), self._least_served)
            self._by_tenant[tenant] = []
            heapq.heappush(self._tenants, (self._served[tenant], number, tenant))
        heapq.heappush(self._by_tenant[tenant], (standing.seniority, number, request))

    def remove(self, request: T, tenant: Hashable, tokens: float) -> None:
        del self.waiting[request]
        self._served[tenant] += tokens
        self._left += 1
        if self._left > len(self.waiting) + _LEFT_PLACES_KEPT:
            self._sweep()

    def first(self, now: float) -> T:
        while self._expiring:
            cached_until, _, request = self._expiring[0]
            if request in self.waiting and now < cached_until:
                if now >= cached_until - _LAST_CALL:
                    return request
                break
            heapq.heappop(self._expiring)
        return self._oldest_of_least_served()

    def _oldest_of_least_served(self) -> T:
        while True:
            served, _, tenant = self._tenants[0]
            requests = self._by_tenant[tenant]
            while requests and requests[0][2] not in self.waiting:
                heapq.heappop(requests)
            if not requests:
                heapq.heappop(self._tenants)
                del self._by_tenant[tenant]
            elif served != self._served[tenant]:
                place = (self._served[tenant], next(self._numbers), tenant)
                heapq.heapreplace(self._tenants, place)
            else:
                self._least_served = served
                return requests[0][2]

    def _sweep(self) -> None:
        """Drop all that has left. `first` does that too, but not while more urgent work waits."""
        self._left = 0
        for heap in (self._expiring, *self._by_tenant.values()):
            heap[:] = sorted(place for place in heap if place[2] in self.waiting)
        self._by_tenant = {tenant: heap for tenant, heap in self._by_tenant.items() if heap}
        self._tenants = sorted(place for place in self._tenants if place[2] in self._by_tenant)

    def _forget_idle_tenants(self) -> None:
        if len(self._served) > 2 * len(self._by_tenant) + _IDLE_TENANTS_KEPT:
            self._served = {tenant: self._served[tenant] for tenant in self._by_tenant}
