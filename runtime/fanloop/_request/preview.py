"""What a run does with a reply before that reply is final, and how it takes that back."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, Protocol

from msgspec import to_builtins

from .._emitter import Emitter
from .._journal.content import SERVER_CALLS, Block, Message, citations_of, reports_error
from .._output import OutputParser, PartialParser
from ..events import (
    Citation,
    PartialOutput,
    ReplyDiscarded,
    ServerToolFinished,
    ServerToolStarted,
    TextDelta,
    ThinkingDelta,
    ToolInputDelta,
)
from .reader import ReplyReader
from .reply import ModelReply


class CallFollower(Protocol):
    """Follows the calls of a reply while it streams, and may start them."""

    def offer(self, block: Block) -> None: ...

    def notice_server_effect(self, block: Block) -> None: ...

    async def discard(self) -> None: ...


class Preview:
    """Owns what listeners have seen of one request's reply, and the calls that it has offered.

    Args:
        is_live: The reply is shown as it streams. If not, nobody sees it until `reveal`, and
            none of its calls starts early.
        output: The parser of a typed answer.
        server_calls: Those of earlier replies whose results are still to come, by id.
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
        calls: CallFollower | None = None,
        output: OutputParser | None = None,
        server_calls: Mapping[str, Block] | None = None,
        on_lost: Callable[[list[Block]], Message | None] = lambda blocks: None,
    ) -> None:
        self.is_live = is_live
        self.wants_deltas = is_live and emitter.has_listeners
        self.reader: ReplyReader | None = None
        self.first_token: float | None = None
        self._emitter = emitter
        self._calls = calls
        self._output = output
        self._partial: PartialParser | None = None
        self._server_calls = dict(server_calls or {})
        self._on_lost = on_lost
        self._has_shown = False

    def on_block(self) -> None:
        self.first_token = perf_counter()
        self._has_shown = self.is_live

    def follows(self, block: Block) -> bool:
        kind = block["type"]
        if kind == "text":
            return bool(self._output) or self._emitter.wants(TextDelta, "")
        if kind == "thinking":
            return self._emitter.wants(ThinkingDelta, "")
        return self._emitter.wants(ToolInputDelta, str(block.get("id")), str(block.get("name")), "")

    def on_delta(self, block: Block, text: str) -> None:
        kind = block["type"]
        if kind == "text":
            self._emitter.emit(TextDelta, text)
            if self._output:
                self._show_partial(text, self._output)
        elif kind == "thinking":
            self._emitter.emit(ThinkingDelta, text)
        else:
            self._emitter.emit(ToolInputDelta, str(block.get("id")), str(block.get("name")), text)

    def on_citation(self, citation: dict[str, Any]) -> None:
        self._emitter.emit(Citation, to_builtins(citation))

    def on_server_block(self, block: Block) -> None:
        self._partial = None  # what came before it was narration, not the answer
        if block["type"] in SERVER_CALLS:
            call_id = str(block.get("id"))
            self._server_calls[call_id] = block
            given = to_builtins(block["input"]) if isinstance(block.get("input"), dict) else {}
            self._emitter.emit(ServerToolStarted, call_id, str(block.get("name")), given)
        else:
            call_id = str(block["tool_use_id"])
            self._emitter.emit(
                ServerToolFinished,
                call_id=call_id,
                name=str(self._server_calls.get(call_id, {}).get("name")),
                is_error=reports_error(block),
                content=to_builtins(block.get("content")),
            )

    def on_call(self, block: Block) -> None:
        if self._calls and self.is_live:
            self._calls.offer(block)

    def on_server_effect(self, block: Block) -> None:
        if self._calls:
            self._calls.notice_server_effect(block)

    def reveal(self, reply: ModelReply) -> None:
        """Show a whole reply that has not been shown."""
        self._has_shown = bool(reply.content)
        for block in reply.content if self._emitter.has_listeners else ():
            kind = block["type"]
            for citation in citations_of([block]):
                self.on_citation(citation)
            if kind in ("text", "thinking") and block.get(kind):
                self.on_delta(block, block[kind])
            elif kind in SERVER_CALLS or "tool_use_id" in block:
                self.on_server_block(block)

    def _show_partial(self, text: str, output: OutputParser) -> None:
        self._partial = self._partial or PartialParser(output)
        if answer := self._partial.feed(text, perf_counter()):
            self._emitter.emit(PartialOutput, answer.data, answer.value)

    def retract(self, reason: str, retry_in: float | None = None) -> None:
        """Tell listeners to forget what they have seen. They always hear of a retry."""
        if self._has_shown or retry_in is not None:
            self._emitter.emit(ReplyDiscarded, reason, retry_in)
        self._has_shown = False
        self._partial = None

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
        if self._calls:
            await self._calls.discard()
        return note
