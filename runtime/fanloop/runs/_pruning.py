"""Removes the events of turns that stopped a while ago."""

from ..stores import Store

_AT_ONCE = 50  # conversations in one commit; few, since other writes wait for that commit


async def prune(store: Store) -> None:
    """Any number of processes may do this at once. Cancellation leaves the rest for next time."""
    turns = store.turns
    previous = None
    # The same answer twice means that somebody has those rows locked.
    while (expired := await turns.expired(_AT_ONCE)) and expired != previous:
        await turns.prune(expired)
        previous = expired
