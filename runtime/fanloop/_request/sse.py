"""Server-sent events to JSON objects, in time linear in the stream, however it is split.

The API's own events name their type in their data, so they are decoded many at a time, with no
look at their other fields. Whatever else a gateway sends is read one event at a time.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from .._errors import LimitReached
from .._journal.content import plain
from .failures import ErrorEvent

_DATA = re.compile(rb"\ndata:(.*)")
_FIELD = re.compile(rb"^(?:(event|data)(?:: ?(.*))?|)$", re.MULTILINE)  # or a blank line
_STREAM_START = re.compile(rb"\s*(?:(?:event|data|id|retry)?:|\Z)")
_SPACE = re.compile(r"\s*")
_CLOSING_BRACE = ord("}")
_PIECES = ("text", "thinking", "partial_json")
_USUAL_EVENTS = (  # the most frequent first
    "content_block_delta",
    "content_block_start",
    "content_block_stop",
    "message_start",
    "message_delta",
    "message_stop",
    "ping",
)
_REPLY_EVENTS = ("message", "content_block")  # how their names begin
# JSON values may be separated by any white space, so this also joins an event's several data lines.
_decode = msgspec.json.Decoder().decode_lines
# Python's parser is the SDK's. Unlike msgspec, it takes NaN, 1e999 and lone surrogates.
_decode_leniently = json.JSONDecoder().raw_decode


class EventDecoder:
    """Owns the bytes of the event that is not yet complete, after the line end before them.

    It gives only objects with a `type`. What may be a damaged part of the reply raises
    `ValueError`, and an event named `error` raises `ErrorEvent`, each after the events before it.
    """

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self._buffer = bytearray(b"\n")
        self._after_carriage_return = False
        self._before_any_data: bytearray | None = bytearray()  # the body, if it is no stream
        self._half_characters: dict[str, str] = {}  # by the index of their block

    @property
    def has_rest(self) -> bool:
        """Whether an event has begun and not ended."""
        return len(self._buffer) > 1

    def feed(self, chunk: bytes) -> Iterable[dict[str, Any]]:
        """The events that `chunk` completes."""
        if self._after_carriage_return or b"\r" in chunk:
            chunk = self._with_plain_line_ends(chunk)
        buffer = self._buffer
        searched = len(buffer) - 1
        buffer += chunk
        end = buffer.rfind(b"\n\n", searched)
        if self._before_any_data is not None and end >= 0:
            end = self._read_start(self._before_any_data, end)
        lines = _DATA.findall(buffer, 0, end) if end > 0 else []
        limit = self._max_event_bytes
        if len(buffer) > limit and max([len(buffer) - end, *map(len, lines)]) > limit:
            message = f"An event of the model's stream is over {limit:,} bytes."
            raise LimitReached(message, "stream_event_bytes")
        try:
            events = _decode(b"\n".join(lines))
            for event in events:
                if event["type"] not in _USUAL_EVENTS:
                    break
            else:
                if end < 0 or buffer[end - 1] == _CLOSING_BRACE:  # or an event has a name alone
                    del buffer[: end + 1]
                    return events
        except (ValueError, TypeError, KeyError):
            pass
        batch = buffer[: end + 1]
        del buffer[: end + 1]
        return self._one_at_a_time(batch)

    def without_stream(self) -> Iterator[dict[str, Any]]:
        """At the end of a body that was no stream, the message in it. Any other is an error."""
        body = self._before_any_data
        if body is None or _STREAM_START.match(body):
            return
        text = body.decode(errors="replace")
        try:
            values = _parse(text)
        except (ValueError, RecursionError):
            raise ErrorEvent(text, reason="the response was no stream") from None
        for value in values:
            if not (isinstance(value, dict) and str(value.get("type")).startswith(_REPLY_EVENTS)):
                raise ErrorEvent(plain(value), reason="the response was no stream")
            yield self._encodable(value)

    def _read_start(self, kept: bytearray, end: int) -> int:
        """Drop a byte order mark, and keep what precedes any data. Gives the events' new end."""
        buffer = self._buffer
        if buffer.startswith(BOM_UTF8, 1):
            del buffer[1 : 1 + len(BOM_UTF8)]
            end -= len(BOM_UTF8)
        if buffer.find(b"\ndata:", 0, end) >= 0:
            self._before_any_data = None
        else:
            kept += buffer[: end + 1]
        return end

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        rest = chunk.removeprefix(b"\n") if self._after_carriage_return else chunk
        self._after_carriage_return = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _one_at_a_time(self, batch: bytearray) -> Iterator[dict[str, Any]]:
        name = b""
        lines: list[bytes] = []
        for field, value in _FIELD.findall(batch):
            # A second name also ends an event, as some gateways leave out the blank lines.
            if not field or (field == b"event" and name and lines):
                yield from self._read(name.decode(errors="replace"), b"\n".join(lines))
                name = b""
                lines = []
            if field == b"event":
                name = value
            elif field:
                lines.append(value)

    def _read(self, name: str, data: bytes) -> Iterator[dict[str, Any]]:
        if name == "ping":
            return
        try:
            values = _parse(data.decode())
        except ValueError:
            if name == "error":
                raise ErrorEvent(data.decode(errors="replace")) from None
            if _may_be_part_of_reply(name, data.strip()):
                raise
            return
        if name == "error":
            raise ErrorEvent(plain(values[0]) if values else "")
        for value in values:
            if isinstance(value, dict):
                value["type"] = value.get("type") or ("" if name == "message" else name)
                yield self._encodable(value)

    def _encodable(self, event: dict[str, Any]) -> dict[str, Any]:
        """Gateways that cut text by UTF-16 units can put the halves of an emoji in two deltas."""
        delta = event.get("delta")
        index = str(event.get("index"))
        for field in _PIECES if isinstance(delta, dict) else ():
            piece = event["delta"].get(field)
            if piece and isinstance(piece, str):
                piece = self._half_characters.pop(index, "") + piece
                if "\ud800" <= piece[-1] <= "\udbff":
                    self._half_characters[index] = piece[-1]
                    piece = piece[:-1]
                units = piece.encode("utf-16", "surrogatepass")
                event["delta"][field] = units.decode("utf-16", "surrogatepass")
        encodable: dict[str, Any] = plain(event)
        return encodable


def _may_be_part_of_reply(name: str, data: bytes) -> bool:
    """Whether data that is not JSON is damage. Otherwise it is noise, such as a keep-alive."""
    if name in ("", "message"):  # the same, by the specification
        return data.startswith(b"{")
    return name.startswith(_REPLY_EVENTS) and data != b"[DONE]"


def _parse(text: str) -> list[Any]:
    """The JSON values in a text."""
    values = []
    text = text.strip()
    place = 0
    while place < len(text):
        value, place = _decode_leniently(text, place)
        values.append(value)
        if space := _SPACE.match(text, place):
            place = space.end()
    return values
