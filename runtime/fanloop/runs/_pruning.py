"""Removes the events of turns that stopped a while ago."""

from functools import partial

from ..stores import Store
from ..stores._store import holder_of

_AT_ONCE = 50  # conversations, since every other write waits meanwhile


async def prune(store: Store) -> None:
    """Any number of processes may do this at once. Cancellation leaves the rest for next time."""
    holder = holder_of(store)
    find = partial(holder.turns.expired, _AT_ONCE)
    previous = None
    # The same answer twice means that somebody has those rows locked.
    while (expired := await holder.read("find old events", find)) and expired != previous:
        await holder.write("prune events", holder.turns.prune, expired)
        previous = expired
