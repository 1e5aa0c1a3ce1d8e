"""What a run does with a reply before that reply is final, and how it takes that back."""

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

from .._emitter import Emitter
from .._journal.content import Block, Message
from ..events import ReplyDiscarded, TextDelta, ThinkingDelta
from .reader import ReplyReader
from .reply import ModelReply


class EarlyStart(Protocol):
    """Starts calls while their reply streams."""

    def offer(self, block: Block) -> None: ...

    async def discard(self) -> None: ...


class Preview:
    """Owns what listeners have seen of one request's reply, and the calls that it has offered.

    Args:
        is_live: The reply is shown as it streams. If not, nobody sees it until `reveal`.
        on_lost: Is told of the blocks of a reply that is discarded, and gives the message, if any,
            that tells the model of them.

    Attributes:
        reader: Of the attempt that is in progress, or that gave the reply.
        first_token: When that attempt's first block began, by `perf_counter`.
    """

    def __init__(
        self,
        emitter: Emitter,
        *,
        is_live: bool = False,
        early: EarlyStart | None = None,
        on_lost: Callable[[list[Block]], Message | None] = lambda blocks: None,
    ) -> None:
        self.is_live = is_live
        self.reader: ReplyReader | None = None
        self.first_token: float | None = None
        self._emitter = emitter
        self._early = early if is_live else None
        self._on_lost = on_lost
        self._has_shown = False

    def on_block(self) -> None:
        self.first_token = perf_counter()
        self._has_shown = self.is_live

    def on_text(self, kind: str, text: str) -> None:
        if self.is_live:
            self._emitter.emit(TextDelta if kind == "text" else ThinkingDelta, text)

    def on_call(self, block: Block) -> None:
        if self._early:
            self._early.offer(block)

    def reveal(self, reply: ModelReply) -> None:
        """Show a whole reply that has not been shown."""
        self._has_shown = bool(reply.content)
        for block in reply.content:
            if block["type"] == "text" and block["text"]:
                self._emitter.emit(TextDelta, block["text"])
            elif block["type"] == "thinking" and block.get("thinking"):
                self._emitter.emit(ThinkingDelta, block["thinking"])

    def retract(self, reason: str, retry_in: float | None = None) -> None:
        """Tell listeners to forget what they have seen. They always hear of a retry."""
        if self._has_shown or retry_in is not None:
            self._emitter.emit(ReplyDiscarded, reason, retry_in)
        self._has_shown = False

    def drop(self, reason: str, retry_in: float | None = None) -> Message | None:
        """Give the reply up. Returns what the model must be told of it."""
        self.retract(reason, retry_in)
        reader = self.reader
        self.reader = None
        self.first_token = None
        return self._on_lost(reader.blocks) if reader else None

    async def discard(self, reason: str, retry_in: float | None = None) -> Message | None:
        """As `drop`, and stop the calls that have started, so that another reply can begin."""
        note = self.drop(reason, retry_in)
        if self._early:
            await self._early.discard()
        return note
