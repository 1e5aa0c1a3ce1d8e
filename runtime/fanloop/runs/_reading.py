"""Reads a turn and its conversation, from any process and without a lease."""

import anyio

from .. import Conversation
from ..stores import Store
from ..stores._turn_store import StoredTurn, TurnStore
from . import _commands
from ._poller import Poller

RETRY_SECONDS = 0.02


async def read_turn(turns: TurnStore, id: str, *, commands: bool = True) -> StoredTurn | None:
    """The state of a conversation's turn, or `None` if there is no such conversation.

    Without `commands` those are left out, so that the read costs the same however many there are.
    """
    while turn := await turns.read(id, commands_after=0 if commands else None):
        # A turn is queued just before its prompt is stored. Wait for the prompt.
        if not (turn.is_active and turn.is_held and turn.entries < turn.length):
            if not turn.is_active:
                await turns.service(Poller).wait_if_releasing(turn.key)
            return turn if turn.entries else None
        await anyio.sleep(RETRY_SECONDS)
    return None


async def require_turn(turns: TurnStore, id: str) -> StoredTurn:
    """As `read_turn`, but raises `KeyError`."""
    turn = await read_turn(turns, id)
    if turn is None:
        raise KeyError(id)
    return turn


async def read_conversation(store: Store, id: str, turn: StoredTurn) -> Conversation:
    """The conversation, with the steering and decisions that were on their way to it in `turn`."""
    conversation = await store.read(id)
    posted = _commands.decode(turn.commands)
    conversation.turn.extend(_commands.missing_entries(posted, conversation.turn.journal))
    return conversation
