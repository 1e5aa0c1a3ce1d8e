"""Builds a reply from the bytes of its stream. No await, no clock, no I/O."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any, Protocol

from .._errors import LimitReached
from .._journal.content import SERVER_CALLS, THINKING, Block, citations_of
from .._journal.repair import InputProblem, has_side_effects
from .._settings import Limits
from .._usage import Usage, count_request
from .blocks import CALLS, INPUT, USERS_BLOCKS, BlockIndex, StreamedBlock
from .failures import ErrorEvent
from .reply import ModelReply, check_reply
from .sse import EventDecoder

_SLICE_BYTES = 2**14
_NOTHING_YET = Usage(requests=1)
_UNCOUNTABLE = (ValueError, TypeError, KeyError, OverflowError)


class ReplyListener(Protocol):
    """Hears of a reply while it streams.

    Attributes:
        wants_deltas: If not, `on_delta`, `on_citation` and `on_server_block` are never called.
    """

    wants_deltas: bool

    def on_block(self) -> None:
        """The first block has begun."""

    def follows(self, block: Block) -> bool:
        """Whether `on_delta` is to be called for this block."""

    def on_delta(self, block: Block, text: str) -> None:
        """All the text, thinking or input that one `feed` has added to one block."""

    def on_citation(self, citation: dict[str, Any]) -> None: ...

    def on_server_block(self, block: Block) -> None:
        """A server's call, or its result, is whole."""

    def on_call(self, block: Block) -> None:
        """A call's input seems whole. The reply may yet be discarded, or have another input.

        The block never changes, so comparing it with the reply's shows which.
        """

    def on_server_effect(self, block: Block) -> None:
        """The server begins a call of its own that may change something."""


class ReplyReader:
    """Owns one reply while it streams. It is fed bytes, however they are split.

    Damaged bytes raise whatever they trip over, and an error event raises `ErrorEvent`. After
    that, what had come can still be read.

    Attributes:
        message: The reply's fields so far, other than its content.
        wire_usage: Its `usage` as the API gives it, and `usage` is that counted.
        is_whole: Its stop reason has come, after its blocks. Gateways leave out `message_stop`.
        has_ended: `message_stop` has come too. Late pieces are still taken, but nothing raises.
    """

    def __init__(self, limits: Limits, listener: ReplyListener | None = None) -> None:
        self.message: dict[str, Any] = {}
        self.wire_usage: dict[str, Any] = {}
        self.usage = _NOTHING_YET
        self.is_whole = False
        self.has_ended = False
        self._limits = limits
        self._listener = listener
        self._audience = listener if listener and listener.wants_deltas else None
        self._decoder = EventDecoder(limits.stream_event_bytes)
        self._received = 0
        self._index = BlockIndex()
        self._blocks = self._index.in_order
        self._growing: list[StreamedBlock] = []
        self._unreported_calls: deque[StreamedBlock] = deque()
        self._reports_calls = True
        self._has_second_start = False
        self._is_deaf = False
        self._possible_error: dict[str, Any] | None = None  # it is one if no whole reply follows

    @property
    def blocks(self) -> list[Block]:
        """The blocks that have begun. Those that are still open lack their text or input."""
        return [each.block for each in self._blocks]

    @property
    def stop_reason(self) -> str:
        """That of a whole reply. Some gateways give none."""
        return self.message.get("stop_reason") or "end_turn"

    @property
    def is_in_mid_block(self) -> bool:
        """Whether the latest block has not ended, and nobody waits for its first piece."""
        if not self._blocks:
            return False
        latest = self._blocks[-1]
        # The API begins a call's input with an empty piece, which no listener hears of.
        return not latest.is_closed and (any(latest.pieces) or not self._growing)

    @property
    def is_awaited(self) -> bool:
        """Whether a listener wants the pieces of some open block as they come."""
        return bool(self._growing)

    @property
    def text_so_far(self) -> str:
        texts = [each for each in self._blocks if each.field == "text"]
        return "".join(piece for each in texts for piece in each.pieces)

    def feed(self, chunk: bytes) -> None:
        if self._is_deaf:
            return
        self._received += len(chunk)
        try:
            if self._received > self._limits.reply_bytes:
                message = f"The model's stream is over {self._limits.reply_bytes:,} bytes."
                raise LimitReached(message, "reply_bytes")
            self._take(self._decode(chunk))
        except Exception:
            if not self.has_ended:
                self._report_deltas()
                raise
            self._is_deaf = True

    def eof(self) -> None:
        if self._decoder.has_rest:
            self.feed(b"\n\n")  # the last event may lack its blank line
        if not self.is_whole:
            self._take(self._decoder.without_stream())
        if self._possible_error and not self.is_whole:
            raise ErrorEvent(self._possible_error)

    def detach(self) -> None:
        """Forget the listener, which leads back here in a cycle."""
        self._listener = None
        self._audience = None

    def reply(self) -> ModelReply:
        """The whole reply. Raises if it is malformed."""
        for each in self._blocks:
            if not each.is_closed:
                self._close(each)
            elif each.has_late_pieces:
                self._join_late_pieces(each)
        container = _field(self.message, "container", dict) or {}
        reply = ModelReply(
            content=[block for block in self.blocks if block["type"] not in USERS_BLOCKS],
            stop_reason=self.stop_reason,
            model=_field(self.message, "model", str) or "",
            usage=self.usage,
            container=container if _field(container, "id", str) else None,
            stop_details=_field(self.message, "stop_details", dict),
        )
        check_reply(reply)
        return reply

    def _decode(self, chunk: bytes) -> Iterable[dict[str, Any]]:
        """Decode a large read in slices.

        Thousands of events that live at once would reach the garbage collector's oldest
        generation, and soon set off a collection of the whole heap.
        """
        if len(chunk) <= _SLICE_BYTES:
            return self._decoder.feed(chunk)
        slices = (chunk[at : at + _SLICE_BYTES] for at in range(0, len(chunk), _SLICE_BYTES))
        return chain.from_iterable(map(self._decoder.feed, slices))

    def _take(self, events: Iterable[dict[str, Any]]) -> None:
        open_blocks = self._index.open
        for event in events:
            if event["type"] == "content_block_delta":  # nearly all events, so kept in line
                try:
                    target = open_blocks[event["index"]]
                    piece = event["delta"][target.field]
                except (KeyError, TypeError):
                    piece = None
                if piece and "replayed" not in event:
                    target.pieces.append(piece)
                else:
                    self._take_rare_delta(event)
            else:
                self._take_other(event)
                if self._is_deaf:
                    break
        if self._growing:
            self._report_deltas()
        if self._unreported_calls:
            self._report_calls()

    def _take_other(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "content_block_start":
                self._start_block(event["content_block"], event.get("index"))
            case "content_block_stop" if event.get("incomplete"):
                self._index.remove(event.get("index"))
                self._reports_calls = False
            case "content_block_stop":
                self._close(self._index.stop(event.get("index")))
                self.is_whole |= self.has_ended  # the block came after `message_stop`
            case "message_start":
                self._start_message(_field(event, "message", dict) or {})
            case "message":  # from a gateway that does not stream
                self._start_message(event)
                self.is_whole = bool(self.message.get("stop_reason"))
            case "message_delta":
                self._update(_field(event, "delta", dict) or {}, _field(event, "usage", dict))
                self.is_whole = self.is_whole or bool(self.message.get("stop_reason"))
            case "message_stop":
                self._stop_message()
            case "error":
                raise ErrorEvent(event)
            case _ if not self.is_whole:
                self._take_unknown(event)

    def _take_unknown(self, event: dict[str, Any]) -> None:
        kind = str(event["type"])
        if kind.endswith("_error") or (not kind and event.get("error")):
            raise ErrorEvent(event)
        if kind != "ping" and any(map(event.get, ("error", "message", "detail"))):
            self._possible_error = event

    def _start_message(self, message: dict[str, Any]) -> None:
        if self._blocks or self.has_ended:
            self._has_second_start = True
            self._is_deaf = self.has_ended
            return
        self._update(message, _field(message, "usage", dict))
        for block in self.message.pop("content", ()):
            self._open(block, None)
            if block["type"] in SERVER_CALLS:
                self._close(self._index.stop(None))
        self.is_whole = bool(self._blocks and self.message.get("stop_reason"))

    def _stop_message(self) -> None:
        """With no stop reason, the stops of all blocks show that nothing was cut off."""
        if self.message.get("stop_reason"):
            self.is_whole = True
        elif self._blocks:
            self.is_whole = all(each.is_closed for each in self._blocks)
        self.has_ended = self.is_whole

    def _start_block(self, block: Block, number: object) -> None:
        if holder := self._index.holder_of(number):
            if block.get("id") and block["id"] == holder.block.get("id") and not holder.is_closed:
                return  # the same start again
            is_repeat = block.get("id") and any(block["id"] == b.get("id") for b in self.blocks)
            if is_repeat or self._has_second_start:
                raise ValueError("the reply began again")
        self.is_whole = False
        self._open(block, number)

    def _take_rare_delta(self, event: dict[str, Any]) -> None:
        target = self._index.find(event.get("index"))
        block = target.block
        delta = _field(event, "delta", dict) or {}
        kind = delta.get("type")
        if kind == "signature_delta":
            if block["type"] in THINKING and delta.get("signature"):
                block["signature"] = delta["signature"]
        elif kind == "citations_delta":
            if block["type"] == "text" and delta.get("citation"):
                self._add_citation(block, delta["citation"])
        elif kind == "compaction_delta":
            if block["type"] == "compaction":
                block.update({k: delta[k] for k in ("content", "encrypted_content") if k in delta})
        elif (piece := delta.get(target.field)) is not None:
            self._add_piece(target, piece, was_shown=bool(event.get("replayed")))
        elif delta.get(INPUT) and any(each["type"] in CALLS for each in self.blocks):
            raise ValueError("a call's input names another block")

    def _add_citation(self, block: Block, citation: dict[str, Any]) -> None:
        block["citations"] = block.get("citations") or []
        block["citations"].append(citation)
        if self._audience:
            self._report_deltas()
            self._audience.on_citation(citation)

    def _add_piece(self, target: StreamedBlock, piece: str, *, was_shown: bool) -> None:
        """`was_shown` says that listeners had the piece before a resumption."""
        self._report_deltas()
        target.pieces.append(piece)
        target.reported += was_shown
        if target.is_closed and piece:
            target.has_late_pieces = True
            if self._audience and _is_shown(target, self._audience):
                self._growing.append(target)

    def _join_late_pieces(self, target: StreamedBlock) -> None:
        earlier = target.block
        target.block = dict(earlier)  # a call may have started early with that one
        target.join(self._limits)
        # An unusable input is stored as an empty one, and so would pass for the earlier input.
        was_reported = earlier["type"] == "tool_use" and target not in self._unreported_calls
        if was_reported and not earlier["input"] and type(target.block["input"]) is InputProblem:
            raise ValueError("a call's input came late and unusable")

    def _update(self, fields: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self.message.update(_without_nulls(fields))
        counts = _without_nulls(usage or {})
        try:
            self.usage = count_request(self.wire_usage | counts)
        except _UNCOUNTABLE:  # a count that is no number is no reason to pay for the reply again
            counts = {name: value for name, value in counts.items() if _is_countable({name: value})}
            self.usage = count_request(self.wire_usage | counts)
        self.wire_usage = self.wire_usage | counts

    def _open(self, block: Block, number: object) -> None:
        opened = StreamedBlock(block)
        self._index.add(opened, number)
        if self._listener and len(self._blocks) == 1:
            self._listener.on_block()
        if self._audience:
            self._introduce(opened, self._audience)
        if block["type"] == "tool_use":
            self._unreported_calls.append(opened)
        elif self._listener and has_side_effects(block):
            self._listener.on_server_effect(block)
        elif block["type"] == "fallback":
            self.message["model"] = block["to"]["model"]
            self._reports_calls = False

    def _introduce(self, opened: StreamedBlock, audience: ReplyListener) -> None:
        block = opened.block
        if _is_shown(opened, audience):
            self._growing.append(opened)
        if "tool_use_id" in block:
            self._report_deltas()
            audience.on_server_block(block)
        for citation in citations_of([block]):
            audience.on_citation(citation)

    def _close(self, target: StreamedBlock) -> None:
        if target.is_closed:
            return
        target.is_closed = True
        if self._growing:
            self._report_deltas()
        target.join(self._limits)
        if self._audience and target.block["type"] in SERVER_CALLS:
            self._audience.on_server_block(target.block)

    def _report_deltas(self) -> None:
        for each in self._growing:
            text = "".join(each.pieces[each.reported :])
            each.reported = len(each.pieces)
            if text and self._audience:
                self._audience.on_delta(each.block, text)
        if self._growing and (self._growing[0].is_closed or self._growing[-1].is_closed):
            self._growing = [each for each in self._growing if not each.is_closed]

    def _report_calls(self) -> None:
        calls = self._unreported_calls
        while calls and self._listener and self._reports_calls:
            # A call that is cut off is closed too. Only a later block shows that it is whole.
            call = calls[0]
            if not call.is_closed or call is self._blocks[-1]:
                return
            # The API sends a delta even for an empty input, so one with none may be yet to come.
            if call.has_late_pieces or not (call.pieces or call.block["input"]):
                return
            self._listener.on_call(calls.popleft().block)


def _is_shown(streamed: StreamedBlock, audience: ReplyListener) -> bool:
    """Whether listeners hear of a block's pieces."""
    has_deltas = streamed.field != INPUT or streamed.block["type"] == "tool_use"
    return has_deltas and audience.follows(streamed.block)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _field(fields: dict[str, Any], name: str, kind: type) -> Any:
    """A field that a reply can do without, or `None` if it is missing or of another type."""
    value = fields.get(name)
    return value if isinstance(value, kind) else None


def _is_countable(usage: dict[str, Any]) -> bool:
    try:
        count_request(usage)
    except _UNCOUNTABLE:
        return False
    return True
