"""What a journal keeps of each turn."""

from collections.abc import Mapping, Sequence

import msgspec

from .content import Block
from .entries import Choice, Ended
from .history import Checkpoint


class Allowance(msgspec.Struct, frozen=True, gc=False):
    """What has been used of a turn's budget and `max_rounds`."""

    tokens: int = 0
    usd: float = 0
    seconds: float = 0
    rounds: int = 0


class BeforeTurn(msgspec.Struct, frozen=True, gc=False):
    """What a rewind restores.

    Attributes:
        effects: How many side effects had ended.
        rewind_note: What an earlier rewind had left for this turn's prompt to tell the model.
    """

    history: Checkpoint
    effects: int
    rewind_note: tuple[Block, ...]
    was_answered: bool
    ending: Ended | None
    allowance: Allowance
    selection: Mapping[str, Choice]


class TurnRecord(msgspec.Struct, frozen=True, gc=False):
    """A prompt and the work on it.

    Attributes:
        steering: What has been delivered to the model since the prompt.
        called: The names of the tools that the model has called.
        has_reply: A reply of this turn is in the history.
    """

    prompt: list[Block]
    before: BeforeTurn
    steering: Sequence[Block] = ()
    called: frozenset[str] = frozenset()
    has_reply: bool = False

    @property
    def words(self) -> list[Block]:
        """All that the user has said in it."""
        return [*self.prompt, *self.steering]
