"""Server-sent events to JSON objects, in time linear in the stream, however it is split."""

import re
from typing import Any

import msgspec

from .._errors import LimitReached

# Every event names its type in its data, so other fields are skipped. Gateways add `[DONE]`, and odd pings.
_DATA = re.compile(rb"\ndata:(?<!: ping\ndata:)(?<!:ping\ndata:)(?! ?\[DONE\])(.*)")
# JSON values may be separated by any white space, so this also joins an event's several `data:` lines.
_decode = msgspec.json.Decoder().decode_lines


class EventDecoder:
    def __init__(self, max_event_bytes: int) -> None:
        self._max = max_event_bytes
        self._buffer = bytearray(b"\n")
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Any]:
        """The events that `chunk` completes."""
        if self._after_cr or b"\r" in chunk:
            chunk = self._with_plain_line_ends(chunk)
        buffer = self._buffer
        searched = len(buffer) - 1
        buffer += chunk
        end = buffer.rfind(b"\n\n", searched)
        lines = _DATA.findall(buffer, 0, end) if end > 0 else []
        too_long = (
            len(buffer) > self._max and max([len(buffer) - end, *map(len, lines)]) > self._max
        )
        if too_long:
            raise LimitReached(
                f"An event of the model's stream is over {self._max:,} bytes.", "stream_event_bytes"
            )
        del buffer[: end + 1]
        return _decode(b"\n".join(lines))

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
