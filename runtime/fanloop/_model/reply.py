"""Builds a reply from stream events. A malformed event raises whatever it trips over, and the attempt is retried."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from .._conversation.content import Block, is_blank, text_block, text_of
from .._conversation.mend import SERVER_CALLS, is_fresh_id
from .._settings import Limits
from .._usage import Usage, count_request
from .failures import stream_failure

# For each kind of block that grows by text: its deltas' field.
_GROWS_BY = {"text": "text", "thinking": "thinking"} | dict.fromkeys(
    ("tool_use", "server_tool_use", "mcp_tool_use"), "partial_json"
)


class ModelReply(msgspec.Struct, frozen=True):
    """A whole reply, before it enters the conversation.

    A `tool_use` block whose input was unusable has, as its `input`, a string that says why.
    """

    content: list[Block]
    stop_reason: str = "end_turn"
    model: str = ""
    usage: Usage = Usage()
    container: dict[str, Any] | None = None
    stop_details: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        return text_of(self.content)

    def replace(self, **changes: Any) -> "ModelReply":
        return msgspec.structs.replace(self, **changes)


class _Growing:
    __slots__ = ("block", "field", "parts", "shown", "stopped")

    def __init__(self, block: Block) -> None:
        self.block = block
        self.field = _GROWS_BY.get(block["type"], "partial_json")
        self.parts: list[str] = [block[self.field]] if block.get(self.field) else []
        self.shown = 0
        self.stopped = False


class ReplyBuilder:
    """Calls `on_delta(kind, text)` once per block and batch of events, and `on_call(block)` for each whole call."""

    def __init__(
        self,
        limits: Limits,
        on_delta: Callable[[str, str], None] | None,
        on_call: Callable[[Block], None] | None,
    ) -> None:
        self.message: dict[str, Any] = {}
        self.usage: dict[str, Any] = {}
        self.counted = Usage(requests=1)
        self.blocks: list[_Growing] = []
        self.ended = False
        self._limits, self.on_delta, self.on_call = limits, on_delta, on_call
        self._showing: list[_Growing] = []
        self._calls: deque[_Growing] = deque()

    def feed(self, events: list[Any]) -> None:
        blocks = self.blocks
        for event in events:
            kind = event.get("type")
            if kind == "content_block_delta":
                growing = blocks[event["index"]]
                piece = event["delta"].get(growing.field)
                if piece is None or "replayed" in event:
                    self._rare_delta(growing, event)
                else:
                    growing.parts.append(piece)
            elif kind == "content_block_start":
                if event["index"] != len(blocks):
                    raise ValueError("a block is out of order")
                self._start(event["content_block"])
            elif kind == "content_block_stop":
                if event.get("incomplete"):
                    del blocks[event["index"]]
                    self.on_call = None
                else:
                    self._stop(blocks[event["index"]])
            elif kind == "message_start":
                if self.message:
                    raise ValueError("a second message began")
                self._update(event["message"], event["message"].get("usage"))
                for block in self.message.pop("content", ()):
                    self._start(block)
            elif kind == "message_delta":
                self._update(event["delta"], event.get("usage"))
            elif kind == "message_stop":
                self.ended = True
                break
            elif kind == "error":
                self._show()
                raise stream_failure(event.get("error"))
        self._show()
        # A cut-off call is closed too, so only the start of a later block shows that its input is whole.
        while (
            self.on_call
            and self._calls
            and self._calls[0].stopped
            and self._calls[0] is not blocks[-1]
        ):
            self.on_call(self._calls.popleft().block)

    def _update(self, fields: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self.message.update({key: value for key, value in fields.items() if value is not None})
        merged = self.usage | {
            key: value for key, value in (usage or {}).items() if value is not None
        }
        self.counted, self.usage = count_request(merged), merged

    def _start(self, block: Block) -> None:
        self.blocks.append(growing := _Growing(block))
        if growing.field != "partial_json":
            self._showing.append(growing)
        elif block["type"] == "tool_use":
            self._calls.append(growing)
        elif block["type"] == "fallback":
            self.message["model"] = block["to"]["model"]
            self.on_call = None

    def _rare_delta(self, growing: _Growing, event: dict[str, Any]) -> None:
        block, delta = growing.block, event["delta"]
        if (piece := delta.get(growing.field)) is not None:
            self._show()
            growing.parts.append(piece)
            growing.shown += bool(event["replayed"])
        elif delta["type"] == "signature_delta":
            block["signature"] = delta["signature"]
        elif delta["type"] == "citations_delta":
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif delta["type"] == "compaction_delta":
            block.update(
                {key: delta[key] for key in ("content", "encrypted_content") if key in delta}
            )

    def _stop(self, growing: _Growing) -> None:
        growing.stopped = True
        block, text = growing.block, "".join(growing.parts)
        if growing.field != "partial_json":
            block[growing.field] = text
        elif text.strip():
            block["input"] = _parse_input(text, self._limits)
            growing.parts.clear()
        elif block["type"] in _GROWS_BY:  # the input came whole, or there is none
            block["input"] = _parse_input(
                msgspec.json.encode(block.get("input") or {}).decode(), self._limits
            )

    def _show(self) -> None:
        for growing in self._showing:
            if text := "".join(growing.parts[growing.shown :]):
                growing.shown = len(growing.parts)
                if self.on_delta:
                    self.on_delta(growing.field, text)
        if self._showing and self._showing[0].stopped:
            self._showing = [growing for growing in self._showing if not growing.stopped]

    def text_so_far(self) -> list[Block]:
        """All that is safe to keep of a reply that was interrupted."""
        block = text_block(
            "".join(part for each in self.blocks if each.field == "text" for part in each.parts)
        )
        return [] if is_blank(block) else [block]

    def finish(self) -> ModelReply:
        for growing in self.blocks:
            if not growing.stopped:
                self._stop(growing)
        get = self.message.get
        content = [growing.block for growing in self.blocks]
        reply = ModelReply(
            content,
            get("stop_reason", ""),
            get("model", ""),
            self.counted,
            get("container"),
            get("stop_details"),
        )
        check_reply(reply)
        return reply


def check_reply(reply: ModelReply) -> None:
    """Raise for a malformed reply, which once in the journal would fail every later request."""
    container_id = "" if reply.container is None else reply.container["id"]
    sound = type(reply.stop_reason) is type(reply.model) is type(container_id) is str
    for block in reply.content:
        kind, get = block["type"], block.get
        needed = get("text") if kind == "text" else get("name") if kind == "tool_use" else kind
        sound &= type(needed) is type(get("tool_use_id", "")) is type(get("signature") or "") is str
        sound &= isinstance(get("caller"), dict | None) and kind not in ("tool_result", "document")
        sound &= kind not in SERVER_CALLS or is_fresh_id(get("id"), ())
    if not (sound and isinstance(reply.stop_details, dict | None)):
        raise ValueError("the reply has a field or a block that cannot be sent back")


def _parse_input(text: str, limits: Limits) -> dict[str, Any] | str:
    """Strictly: the SDK's lenient parser makes a cut-off input look whole."""
    if len(text) > limits.tool_input_chars:
        return f"The input has {len(text):,} characters; the limit is {limits.tool_input_chars:,}. Send less at once."
    too_deep = f"The input is nested more than {limits.tool_input_depth} levels deep."
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        return f"The input is not valid JSON ({error}). Call the tool again with a JSON object."
    except RecursionError:
        return too_deep
    if not isinstance(value, dict):
        return "The input must be a JSON object."
    if text.count("{") + text.count("[") <= limits.tool_input_depth:
        return value
    level: list[Any] = [value]
    for _ in range(limits.tool_input_depth):
        level = [
            v
            for n in level
            for v in (n.values() if type(n) is dict else n)
            if type(v) in (dict, list)
        ]
    return too_deep if level else value
