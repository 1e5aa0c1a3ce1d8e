"""What the requests of one conversation keep from run to run."""

from .._turn.turn import Turn
from .cached import CachedRequest
from .encode import EncodedHistory
from .threads import Thread


class Carryover:
    """Owns a conversation's encoded history, its thread, and what it has cached. None is stored."""

    def __init__(self) -> None:
        self.thread = Thread()
        self.cached: CachedRequest | None = None
        self.encoded = EncodedHistory(())


def carryover_of(turn: Turn) -> Carryover:
    if not isinstance(turn.carryover, Carryover):
        turn.carryover = Carryover()
    return turn.carryover


def encoded_history(turn: Turn) -> EncodedHistory:
    """The encoding of the journal's history, which is kept until that history is rewritten."""
    history = turn.journal.history
    carryover = carryover_of(turn)
    encoded = carryover.encoded
    if encoded.messages is not history.messages or encoded.edition != history.edition:
        carryover.encoded = EncodedHistory(history.messages, history.edition)
    return carryover.encoded
