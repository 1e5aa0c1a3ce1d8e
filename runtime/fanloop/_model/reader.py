"""Builds a reply from the bytes of its stream. No await, no clock, no I/O."""

from collections import deque
from typing import Any, Protocol

import msgspec

from .._errors import LimitReached
from .._journal.content import SERVER_CALLS, Block, citations_of, is_deeper_than
from .._journal.repair import InputProblem, has_side_effects
from .._settings import Limits
from .._usage import Usage, count_request
from .failures import ErrorEvent
from .reply import ModelReply, check_reply
from .sse import EventDecoder

_INPUT = "partial_json"
_CALLS = ("tool_use", *SERVER_CALLS)


class ReplyListener(Protocol):
    """Hears of a reply while it streams.

    Attributes:
        wants_deltas: If not, `on_delta`, `on_citation` and `on_server_block` are never called.
    """

    wants_deltas: bool

    def on_block(self) -> None:
        """The first block has begun."""

    def on_delta(self, block: Block, text: str) -> None:
        """All the text, thinking or input that one `feed` has added to one block."""

    def on_citation(self, citation: dict[str, Any]) -> None: ...

    def on_server_block(self, block: Block) -> None:
        """A server's call, or its result, is whole."""

    def on_call(self, block: Block) -> None:
        """A call's input is whole, though the reply may yet be discarded."""

    def on_server_effect(self, block: Block) -> None:
        """The server begins a call of its own that may change something."""


class _OpenBlock:
    """A block, and the pieces of the field that its deltas add to."""

    __slots__ = ("block", "field", "is_closed", "pieces", "reported")

    def __init__(self, block: Block) -> None:
        self.block = block
        self.field = block["type"] if block["type"] in ("text", "thinking") else _INPUT
        self.pieces: list[str] = [block[self.field]] if block.get(self.field) else []
        self.reported = 0
        self.is_closed = False


class ReplyReader:
    """Owns one reply while it streams. It is fed bytes, however they are split.

    Damaged bytes raise whatever they trip over, and an error event raises `ErrorEvent`. After
    that, what had come can still be read.

    Attributes:
        message: The reply's fields so far, other than its content.
        wire_usage: Its `usage` as the API gives it, and `usage` is that counted.
        has_ended: Its last event has come, so further bytes are ignored.
    """

    def __init__(self, limits: Limits, listener: ReplyListener | None = None) -> None:
        self.message: dict[str, Any] = {}
        self.wire_usage: dict[str, Any] = {}
        self.usage = Usage(requests=1)
        self.has_ended = False
        self._limits = limits
        self._listener = listener
        self._audience = listener if listener and listener.wants_deltas else None
        self._decoder = EventDecoder(limits.stream_event_bytes)
        self._received = 0
        self._blocks: list[_OpenBlock] = []
        self._growing: list[_OpenBlock] = []
        self._unreported_calls: deque[_OpenBlock] = deque()
        self._reports_calls = True

    @property
    def blocks(self) -> list[Block]:
        """The blocks that have begun. Those that are still open lack their text or input."""
        return [each.block for each in self._blocks]

    @property
    def text_so_far(self) -> str:
        texts = [each for each in self._blocks if each.field == "text"]
        return "".join(piece for each in texts for piece in each.pieces)

    @property
    def is_whole(self) -> bool:
        """Gateways leave out `message_stop`, so the stop reason is what makes a reply whole."""
        return bool(self.message.get("stop_reason"))

    def feed(self, chunk: bytes) -> None:
        if self.has_ended:
            return
        self._received += len(chunk)
        if self._received > self._limits.reply_bytes:
            message = f"The model's stream is over {self._limits.reply_bytes:,} bytes."
            raise LimitReached(message, "reply_bytes")
        self._take(self._decoder.feed(chunk))

    def eof(self) -> None:
        if not self.has_ended:
            self._take(self._decoder.feed(b"\n\n"))  # the last event may lack its blank line

    def detach(self) -> None:
        """Forget the listener, which leads back here in a cycle."""
        self._listener = None
        self._audience = None

    def reply(self) -> ModelReply:
        """The whole reply. Raises if it is malformed."""
        for each in self._blocks:
            if not each.is_closed:
                self._close(each)
        reply = ModelReply(
            content=self.blocks,
            stop_reason=self.message.get("stop_reason", ""),
            model=self.message.get("model", ""),
            usage=self.usage,
            container=self.message.get("container"),
            stop_details=self.message.get("stop_details"),
        )
        check_reply(reply)
        return reply

    def _take(self, events: list[Any]) -> None:
        blocks = self._blocks
        for event in events:
            if event.get("type") == "content_block_delta":  # nearly all events, so kept in line
                target = blocks[event["index"]]
                piece = event["delta"].get(target.field)
                if piece is None or "replayed" in event:
                    self._take_rare_delta(target, event)
                else:
                    target.pieces.append(piece)
            else:
                self._take_other(event)
                if self.has_ended:
                    break
        if self._growing:
            self._report_deltas()
        if self._unreported_calls:
            self._report_calls()

    def _take_other(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_start":
                if event["index"] != len(self._blocks):
                    raise ValueError("a block is out of order")
                self._open(event["content_block"])
            case "content_block_stop" if event.get("incomplete"):
                del self._blocks[event["index"]]
                self._reports_calls = False
            case "content_block_stop":
                self._close(self._blocks[event["index"]])
            case "message_start":
                if self.message:
                    raise ValueError("a second message began")
                self._update(event["message"], event["message"].get("usage"))
                for block in self.message.pop("content", ()):
                    self._open(block)
                    if block["type"] in SERVER_CALLS:
                        self._close(self._blocks[-1])
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self.has_ended = True
            case "error":
                self._report_deltas()
                raise ErrorEvent(event.get("error"))

    def _take_rare_delta(self, target: _OpenBlock, event: dict[str, Any]) -> None:
        block = target.block
        delta = event["delta"]
        if (piece := delta.get(target.field)) is not None:
            self._report_deltas()
            target.pieces.append(piece)
            target.reported += bool(event["replayed"])  # it was shown before a resumption
        elif delta["type"] == "signature_delta":
            block["signature"] = delta["signature"]
        elif delta["type"] == "citations_delta":
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
            if self._audience:
                self._report_deltas()
                self._audience.on_citation(delta["citation"])
        elif delta["type"] == "compaction_delta":
            block.update({k: delta[k] for k in ("content", "encrypted_content") if k in delta})

    def _update(self, fields: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self.message.update(_without_nulls(fields))
        merged = self.wire_usage | _without_nulls(usage or {})
        self.usage = count_request(merged)  # first, so that counts which are no numbers raise
        self.wire_usage = merged

    def _open(self, block: Block) -> None:
        opened = _OpenBlock(block)
        self._blocks.append(opened)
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

    def _introduce(self, opened: _OpenBlock, audience: ReplyListener) -> None:
        block = opened.block
        if opened.field != _INPUT or block["type"] == "tool_use":
            self._growing.append(opened)
        if "tool_use_id" in block:
            self._report_deltas()
            audience.on_server_block(block)
        for citation in citations_of([block]):
            audience.on_citation(citation)

    def _close(self, target: _OpenBlock) -> None:
        was_closed = target.is_closed
        target.is_closed = True
        if self._growing:
            self._report_deltas()
        block = target.block
        text = "".join(target.pieces)
        if target.field != _INPUT:
            block[target.field] = text
            target.pieces = [text]  # so that it is not held twice
            target.reported = 1
        elif text.strip():
            block["input"] = _parse_input(text, self._limits)
            target.pieces.clear()
        elif block["type"] in _CALLS:  # the input came whole, or there is none
            given = msgspec.json.encode(block.get("input") or {}).decode()
            block["input"] = _parse_input(given, self._limits)
        if self._audience and block["type"] in SERVER_CALLS and not was_closed:
            self._audience.on_server_block(block)

    def _report_deltas(self) -> None:
        for each in self._growing:
            text = "".join(each.pieces[each.reported :])
            each.reported = len(each.pieces)
            if text and self._audience:
                self._audience.on_delta(each.block, text)
        if self._growing and self._growing[0].is_closed:
            self._growing = [each for each in self._growing if not each.is_closed]

    def _report_calls(self) -> None:
        calls = self._unreported_calls
        while calls and self._listener and self._reports_calls:
            # A call that is cut off is closed too. Only a later block shows that it is whole.
            if not calls[0].is_closed or calls[0] is self._blocks[-1]:
                return
            self._listener.on_call(calls.popleft().block)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _parse_input(text: str, limits: Limits) -> dict[str, Any] | InputProblem:
    """Parse strictly: a lenient parser makes an input that was cut off look whole."""
    if len(text) > limits.tool_input_chars:
        return InputProblem(
            f"The input has {len(text):,} characters; the limit is {limits.tool_input_chars:,}. "
            "Send less at once."
        )
    depth = limits.tool_input_depth
    try:
        value = msgspec.json.decode(text)
        may_be_deep = text.count("{") + text.count("[") > depth
        if not isinstance(value, dict):
            return InputProblem("The input must be a JSON object.")
        if not (may_be_deep and is_deeper_than(value, depth)):
            return value
    except msgspec.DecodeError as error:
        return InputProblem(
            f"The input is not valid JSON ({error}). Call the tool again with a JSON object."
        )
    except RecursionError:
        pass
    return InputProblem(f"The input is nested more than {depth} levels deep.")
