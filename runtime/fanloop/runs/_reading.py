"""Reads a turn, its events and its conversation, from any process and without a lease."""

from functools import partial

import anyio

from .. import Conversation
from ..stores import Store
from ..stores._database import StoredTurn
from ..stores._holder import Holder, Lease
from . import _batches, _commands
from ._batches import Batch
from ._feed import feed_of

RETRY_SECONDS = 0.02


async def read_turn(holder: Holder, id: str) -> StoredTurn | None:
    """The state of a conversation's turn, or `None` if there is no such conversation."""
    read = partial(holder.turns.read, Lease(id).key)
    while turn := await holder.read(f"read the turn of {id!r}", read):
        # A turn is queued just before its prompt is stored, so that no crash can lose it.
        if not (turn.is_active and turn.is_held and turn.entries < turn.length):
            if not turn.is_active:
                await feed_of(holder).released(turn.key)
            return turn if turn.entries else None
        await anyio.sleep(RETRY_SECONDS)
    return None


async def require_turn(holder: Holder, id: str) -> StoredTurn:
    """As `read_turn`, but raises `KeyError`."""
    turn = await read_turn(holder, id)
    if turn is None:
        raise KeyError(id)
    return turn


async def read_batches(holder: Holder, key: int, after: int) -> list[Batch]:
    """The stored batches that hold events after a position."""
    return await holder.read(
        "read events", lambda: _batches.decode(holder.turns.events(key, after))
    )


async def read_conversation(store: Store, id: str, turn: StoredTurn) -> Conversation:
    """The conversation, with the steering and decisions that were on their way to it in `turn`."""
    conversation = await store.read(id)
    _commands.record_all(_commands.decode(turn.commands), conversation.turn)
    return conversation
