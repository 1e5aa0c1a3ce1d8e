"""The blocks of a reply while it streams, and which of them an event means."""

import json
from typing import Any

import msgspec

from .._journal.content import SERVER_CALLS, Block, is_deeper_than
from .._journal.repair import InputProblem, with_legal_characters
from .._settings import Limits

INPUT = "partial_json"
CALLS = ("tool_use", *SERVER_CALLS)
# Some gateways report the work of their own tools in these, which no assistant message may hold.
USERS_BLOCKS = ("tool_result", "document")


class StreamedBlock:
    """A block, and the pieces of the field that its deltas add to.

    Attributes:
        reported: How many pieces the listener has had.
        has_late_pieces: Some came after its stop, so only the end of the reply makes it whole.
    """

    __slots__ = ("block", "field", "has_late_pieces", "is_closed", "pieces", "reported")

    def __init__(self, block: Block) -> None:
        _mend(block)
        self.block = block
        self.field = block["type"] if block["type"] in ("text", "thinking") else INPUT
        self.pieces: list[str] = [block[self.field]] if block.get(self.field) else []
        self.reported = 0
        self.is_closed = False
        self.has_late_pieces = False

    def join(self, limits: Limits) -> None:
        """Put the pieces so far into the block."""
        block = self.block
        text = "".join(self.pieces)
        if self.pieces:
            self.pieces = [text]
            self.reported = 1
        if self.field != INPUT:
            block[self.field] = text
        elif text.strip():
            block["input"] = _parse_input(text, limits)
        elif block["type"] in CALLS:  # the input came whole, or there is none
            # Not msgspec, which would turn NaN into null.
            given = json.dumps(block.get("input") or {}, ensure_ascii=False, separators=(",", ":"))
            block["input"] = _parse_input(given, limits)


class BlockIndex:
    """Owns the order of a reply's blocks, and the number by which events name each.

    In the API that number is the block's position. Gateways also count from one, leave gaps, use
    one number for all blocks, or give none. So a block has the number of its start, until an event
    names a number that no start had. From then on positions count, as they do in the SDK.

    Attributes:
        open: The blocks that have not been stopped, by number.
    """

    def __init__(self) -> None:
        self.in_order: list[StreamedBlock] = []
        self.open: dict[object, StreamedBlock] = {}
        self._numbered: dict[object, StreamedBlock] = {}
        self._goes_by_position = False

    def add(self, block: StreamedBlock, number: object) -> None:
        if number is None or self._goes_by_position:
            number = len(self.in_order)
        self.in_order.append(block)
        self._numbered[number] = block
        self.open[number] = block

    def holder_of(self, number: object) -> StreamedBlock | None:
        """The earlier block that a start with this number would take it from."""
        if number is None and self.in_order:
            return self.in_order[-1]
        return self._numbered.get(number)

    def find(self, number: Any) -> StreamedBlock:
        """The block that a delta or a stop means. Raises if there is none."""
        if number is None:
            return self.in_order[-1]
        if number not in self._numbered and not self._goes_by_position:
            self._goes_by_position = True
            self._numbered = dict(enumerate(self.in_order))
            self.open.clear()
        return self._numbered.get(number) or self.in_order[int(number)]

    def stop(self, number: object) -> StreamedBlock:
        block = self.find(number)
        if self.open.pop(number, None) is not block:
            self.open.clear()  # it is there under another number
        return block

    def remove(self, number: object) -> None:
        """Forget a block. The next one may have its number."""
        self.in_order.remove(self.stop(number))
        self._numbered.pop(number, None)


def _mend(block: Block) -> None:
    """Gateways fill in fields that a block does not have, and make ids that the API refuses."""
    if "caller" in block and not isinstance(block["caller"], dict | None):
        del block["caller"]
    if "tool_use_id" in block and not block["tool_use_id"]:
        del block["tool_use_id"]
    id_field = "id" if block["type"] in SERVER_CALLS else "tool_use_id"
    if block.get(id_field):
        block[id_field] = with_legal_characters(str(block[id_field]))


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
