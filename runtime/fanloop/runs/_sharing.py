"""Which of the due turns a worker takes. This has no `await`, clock or database."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..stores._turn_store import BEFORE_ALL_LANES, DueTurn, Lane, Peer

_HEAD_START = 2  # turns that a worker may have more than its peers, so a lone turn starts at once
_PATIENCE = 1  # seconds for which a turn is left to other workers


def places_for(priority: int, max_turns: int) -> int:
    """How many turns a worker may have once it has taken one of this priority.

    Background turns leave a fifth of it free, as they do of a rate limit. They may wait at that
    limit for hours, and no running turn is stopped to make room. The fifth is rounded up, so that
    a small worker keeps a place too, unless that is its only one.
    """
    return max(max_turns - math.ceil(max_turns / 5), 1) if priority < 0 else max_turns


def fitting(priorities: Iterable[int], turns: int, max_turns: int) -> int:
    """How many of the due turns a worker that has `turns` has places for, the highest first."""
    ranked = sorted(priorities, reverse=True)
    return sum(load < places_for(each, max_turns) for load, each in enumerate(ranked, turns))


class TenantShares:
    """Owns the count of each tenant's turns in one worker, and which tenant is next.

    Attributes:
        last_served: The lane after which the tenants that have equally many turns take turns.
    """

    def __init__(self) -> None:
        self.last_served = BEFORE_ALL_LANES
        self._turns: Counter[str] = Counter()

    def choose(self, due: Sequence[DueTurn], count: int) -> list[DueTurn]:
        """The next turns: by priority, then for the tenant that has fewest, then the oldest."""
        lanes: defaultdict[Lane, list[DueTurn]] = defaultdict(list)
        for turn in sorted(due, key=lambda turn: turn.since)[::-1]:
            lanes[turn.lane].append(turn)
        rivals = Counter(lane.priority for lane in lanes)
        chosen: list[DueTurn] = []
        while lanes and len(chosen) < count:
            lane = max(lanes, key=self._precedence)
            chosen.append(lanes[lane].pop())
            self._turns[lane.tenant] += 1
            if rivals[lane.priority] > 1:
                self.last_served = lane
            if not lanes[lane]:
                del lanes[lane]
        return chosen

    def add(self, tenant: str) -> None:
        """A turn has come to the worker without waiting in line."""
        self._turns[tenant] += 1

    def give_back(self, tenant: str) -> None:
        """A turn has left the worker."""
        self._turns[tenant] -= 1
        if not self._turns[tenant]:
            del self._turns[tenant]

    def _precedence(self, lane: Lane) -> tuple[int, int, bool, str]:
        return lane.priority, -self._turns[lane.tenant], lane < self.last_served, lane.tenant


class WorkerShares:
    """Owns what one worker has left to its peers, and which of those peers have not taken it."""

    def __init__(self) -> None:
        self._left_since: dict[str, float] = {}
        self._absent: set[tuple[str, float]] = set()  # each counts again once it renews its row

    def ours(
        self, due: Mapping[str, int], turns: int, background: int, peers: Sequence[Peer], now: float
    ) -> int:
        """How many of the due turns fall to a worker that has `turns`, if all are to be even.

        The `background` ones among them count only against their like. Otherwise a person's turn
        would wait for a peer's next look whenever a batch is spread unevenly.

        Args:
            due: The priority of each turn, by its id.
        """
        self._left_since = {id: self._left_since.get(id, now) for id in due}
        if now - min(self._left_since.values(), default=now) > _PATIENCE:
            self._absent = {(peer.name, peer.expires) for peer in peers}
        loads = [
            (peer.turns, peer.max_turns)
            for peer in peers
            if (peer.name, peer.expires) not in self._absent
        ]
        heapq.heapify(loads)
        share = 0
        for priority in sorted(due.values(), reverse=True):
            while loads and loads[0][0] >= places_for(priority, loads[0][1]):
                heapq.heappop(loads)
            own = turns if priority < 0 else turns - background
            if not loads or own + share <= loads[0][0] + _HEAD_START:
                share += 1
                continue
            load, max_turns = loads[0]
            heapq.heapreplace(loads, (load + 1, max_turns))
        if share == len(due):
            self._left_since = {}
        return share
