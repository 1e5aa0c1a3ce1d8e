"""Keeps requests from each paying to write the same prefix to the prompt cache.

An entry can be read only once the response to the request that wrote it has begun. So the first
request with a cold prefix goes ahead, and the others wait briefly for that moment.
"""

from collections.abc import Hashable

import anyio

from ..._event_loop import EventLoop, Flag
from ..footprint import Footprint

_LONGEST_WAIT = 5  # seconds, and more for a long prefix, whose first token takes longer
_SECONDS_PER_TOKEN = 0.0001
_MOST_WRITERS = 5  # that one request waits for, since each that fails wakes all who wait
_MOST_REMEMBERED = 10_000


class Prefixes:
    """Owns which shared prefixes one account has cached for one model, and who writes which."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._warm_until: dict[Hashable, float] = {}  # the longest unused first
        self._writes: dict[Hashable, Flag] = {}

    def warm_until(self, key: Hashable) -> float:
        return self._warm_until.get(key, 0)

    def is_being_written(self, footprint: Footprint) -> bool:
        return bool(self._writes) and any(key in self._writes for key in footprint.shared)

    async def wait_for_writes(self, footprint: Footprint) -> None:
        with anyio.move_on_after(_LONGEST_WAIT + footprint.total * _SECONDS_PER_TOKEN):
            # If a writer fails, the first of those who waited takes its place.
            for _ in range(_MOST_WRITERS):
                writes = [self._writes[key] for key in footprint.shared if key in self._writes]
                if not writes:
                    return
                await writes[0].wait()

    def begin_writes(self, footprint: Footprint, now: float) -> list[Hashable]:
        """Make a request the writer of its cold prefixes. `end_writes` must follow."""
        keys = [k for k in footprint.shared if self.warm_until(k) <= now and k not in self._writes]
        for key in keys:
            self._writes[key] = self._loop.flag()
        return keys

    def end_writes(self, keys: list[Hashable]) -> None:
        while keys:
            self._writes.pop(keys.pop()).set()

    def note_use(self, footprint: Footprint, sent_at: float) -> None:
        """A response has begun. Even if its server keeps no cache, nobody need wait again soon."""
        for key in footprint.shared:
            earlier = self._warm_until.pop(key, 0)
            self._warm_until[key] = max(earlier, sent_at + footprint.lifetime)
        if len(self._warm_until) > _MOST_REMEMBERED:
            del self._warm_until[next(iter(self._warm_until))]
