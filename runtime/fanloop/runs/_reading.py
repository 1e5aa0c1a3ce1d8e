"""Reads a turn, its events and its conversation, from any process and without a lease."""

import anyio

from .. import Conversation
from ..stores import Store
from ..stores._turn_store import StoredTurn, TurnStore
from . import _batches, _commands
from ._batches import Batch
from ._feed import Feed

RETRY_SECONDS = 0.02


async def read_turn(turns: TurnStore, id: str) -> StoredTurn | None:
    """The state of a conversation's turn, or `None` if there is no such conversation."""
    while turn := await turns.read(id):
        # A turn is queued just before its prompt is stored, so that no crash can lose it.
        if not (turn.is_active and turn.is_held and turn.entries < turn.length):
            if not turn.is_active:
                await turns.service(Feed).released(turn.key)
            return turn if turn.entries else None
        await anyio.sleep(RETRY_SECONDS)
    return None


async def require_turn(turns: TurnStore, id: str) -> StoredTurn:
    """As `read_turn`, but raises `KeyError`."""
    turn = await read_turn(turns, id)
    if turn is None:
        raise KeyError(id)
    return turn


async def read_batches(turns: TurnStore, key: int, after: int) -> list[Batch]:
    """The stored batches that hold events after a position."""
    return _batches.decode(await turns.events(key, after))


async def read_conversation(store: Store, id: str, turn: StoredTurn) -> Conversation:
    """The conversation, with the steering and decisions that were on their way to it in `turn`."""
    conversation = await store.read(id)
    _commands.record_all(_commands.decode(turn.commands), conversation.turn)
    return conversation
