"""Server-sent events to JSON objects, in time linear in the stream, however it is split."""

import re
from typing import Any

import msgspec

from .._errors import LimitReached

# Every event names its type in its data, so other fields are skipped. So are `[DONE]` and the data
# of pings, which gateways send in odd forms.
_DATA = re.compile(rb"\ndata:(?<!: ping\ndata:)(?<!:ping\ndata:)(?! ?\[DONE\])(.*)")
# JSON values may be separated by any white space, so this also joins an event's several data lines.
_decode = msgspec.json.Decoder().decode_lines


class EventDecoder:
    """Owns the bytes of the event that is not yet complete, after the line end before them."""

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self._buffer = bytearray(b"\n")
        self._after_carriage_return = False

    def feed(self, chunk: bytes) -> list[Any]:
        """The events that `chunk` completes."""
        if self._after_carriage_return or b"\r" in chunk:
            chunk = self._with_plain_line_ends(chunk)
        buffer = self._buffer
        searched = len(buffer) - 1
        buffer += chunk
        end = buffer.rfind(b"\n\n", searched)
        lines = _DATA.findall(buffer, 0, end) if end > 0 else []
        limit = self._max_event_bytes
        if len(buffer) > limit and max([len(buffer) - end, *map(len, lines)]) > limit:
            message = f"An event of the model's stream is over {limit:,} bytes."
            raise LimitReached(message, "stream_event_bytes")
        del buffer[: end + 1]
        return _decode(b"\n".join(lines))

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        rest = chunk.removeprefix(b"\n") if self._after_carriage_return else chunk
        self._after_carriage_return = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
