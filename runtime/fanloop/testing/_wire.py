"""Turn a scripted reply into the timed pieces of a response body."""

from __future__ import annotations

import base64
import enum
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from msgspec.json import encode

from ._script import Failure, Fault, Hold, Interruption, Json, Reply, Within

Piece: TypeAlias = tuple[float, bytes | Hold | Fault]
"""What happens, and when: in seconds from the request, not counting time spent in holds."""

CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")

_ENDING_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")


class Encoding(enum.Enum):
    """How a body carries a reply. The value is its content type."""

    JSON = "application/json"
    SSE = "text/event-stream; charset=utf-8"
    AWS_EVENTS = "application/vnd.amazon.eventstream"


@dataclass(frozen=True)
class Response:
    """A whole response, planned before any of it is sent.

    Attributes:
        on_complete: Called when the last piece goes out, and so never if the response breaks off.
    """

    status: int
    headers: dict[str, str]
    pieces: list[Piece]
    ping_interval: float = 0.01
    on_complete: Callable[[], None] | None = None


def json_response(body: Json, status: int = 200) -> Response:
    """A response that is sent at once."""
    return Response(status, {"content-type": Encoding.JSON.value}, [(0.0, encode(body))])


def error_response(failure: Failure, request_id: str) -> Response:
    """An HTTP error. As in the API, the request's id is in both a header and the body."""
    headers = {"request-id": request_id}
    if failure.retry_after is not None:
        headers["retry-after"] = str(failure.retry_after)
    headers.update((name.lower(), value) for name, value in (failure.headers or {}).items())
    response = json_response(failure.body | {"request_id": headers["request-id"]}, failure.status)
    response.headers.update(headers)
    return response


def raw_response(parts: Iterable[bytes | Fault], encoding: Encoding) -> Response:
    """A recorded body, in its own pieces."""
    return Response(200, {"content-type": encoding.value}, [(0.0, part) for part in parts])


def reply_response(reply: Reply, message: Json, encoding: Encoding, first_token: float) -> Response:
    """The response that delivers `message`, whose content is the blocks of `reply` as served."""
    frame = _aws_frame if encoding is Encoding.AWS_EVENTS else _sse_frame
    pieces = _Stream(reply, frame, first_token).plan(message)
    if encoding is Encoding.JSON:
        # The stream's holds, faults and duration remain, and the message replaces its events.
        end, _ = pieces[-1]
        pieces = [(at, piece) for at, piece in pieces if not isinstance(piece, bytes)]
        pieces.append((end, encode(message)))
    return Response(
        status=200,
        headers={"content-type": encoding.value},
        pieces=pieces,
        ping_interval=reply.delta_delay or Response.ping_interval,
    )


class _Stream:
    """Plans the events of one reply. It keeps the pieces so far, and the time of the last."""

    def __init__(self, reply: Reply, frame: Callable[[Json], bytes], first_token: float) -> None:
        self._reply = reply
        self._frame = frame
        self._at = first_token
        self._pieces: list[Piece] = []

    def plan(self, message: Json) -> list[Piece]:
        ending = {field: message[field] for field in _ENDING_FIELDS}
        usage_so_far = message["usage"] | {"output_tokens": 1}
        usage_so_far.pop("iterations", None)  # The API reports these only at the end.
        opening: Json = message | dict.fromkeys(ending) | {"content": [], "usage": usage_so_far}
        self._add({"type": "message_start", "message": opening})

        blocks = enumerate(message["content"])
        for part in self._reply.parts:
            if isinstance(part, dict | Within):
                index, block = next(blocks)
                self._add_block(index, block, part if isinstance(part, Within) else None)
            else:
                self._interrupt(part)

        self._add({"type": "message_delta", "delta": ending, "usage": message["usage"]})
        if self._reply.message_stop:
            self._add({"type": "message_stop"})
        return self._pieces

    def _add_block(self, index: int, block: Json, within: Within | None) -> None:
        start, deltas = _split(block, self._reply.delta_size)
        self._add({"type": "content_block_start", "index": index, "content_block": start})
        if within:
            self._add_deltas(index, deltas[: within.after])
            for part in within.parts:
                self._interrupt(part)
            deltas = deltas[within.after :]
        self._add_deltas(index, deltas)
        self._add({"type": "content_block_stop", "index": index})

    def _add_deltas(self, index: int, deltas: list[Json]) -> None:
        for delta in deltas:
            self._at += self._reply.delta_delay
            self._add({"type": "content_block_delta", "index": index, "delta": delta})

    def _add(self, event: Json) -> None:
        self._pieces.append((self._at, self._frame(event)))

    def _interrupt(self, part: Interruption) -> None:
        if isinstance(part, Failure):
            self._add(part.body)
            part = Fault.END
        self._pieces.append((self._at, part))


def _split(block: Json, size: int) -> tuple[Json, list[Json]]:
    """A block as it starts, and the deltas that complete it."""

    def cut(kind: str, field: str, value: str) -> list[Json]:
        return [{"type": kind, field: value[i : i + size]} for i in range(0, len(value), size)]

    kind = block["type"]
    if kind == "text":
        start = block | {"text": ""}
        citations = block.get("citations") or ()
        if citations:
            start["citations"] = []
        deltas = [{"type": "citations_delta", "citation": citation} for citation in citations]
        return start, deltas + cut("text_delta", "text", block["text"])
    if kind == "thinking":
        deltas = cut("thinking_delta", "thinking", block["thinking"])
        if block["signature"]:
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return block | {"thinking": "", "signature": ""}, deltas
    if kind in CALL_TYPES:
        arguments = block.get("input", {})
        if arguments in ({}, ""):
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": ""}]
        source = arguments if isinstance(arguments, str) else encode(arguments).decode()
        return block | {"input": {}}, cut("input_json_delta", "partial_json", source)
    if kind == "compaction":
        fields: Json = {key: block[key] for key in ("content", "encrypted_content") if key in block}
        return block | dict.fromkeys(fields), [{"type": "compaction_delta", **fields}]
    return block, []


def _sse_frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def _aws_frame(event: Json) -> bytes:
    """An event in Bedrock's binary event stream: lengths, headers and payload, with checksums."""
    headers = (
        _aws_header(b":message-type", b"event")
        + _aws_header(b":event-type", b"chunk")
        + _aws_header(b":content-type", b"application/json")
    )
    payload = encode({"bytes": base64.b64encode(encode(event)).decode()})
    overhead = 16  # Two lengths and two checksums, of four bytes each.
    lengths = struct.pack(">II", overhead + len(headers) + len(payload), len(headers))
    return _with_checksum(_with_checksum(lengths) + headers + payload)


def _aws_header(name: bytes, value: bytes) -> bytes:
    string_type = 7
    return bytes([len(name)]) + name + struct.pack(">BH", string_type, len(value)) + value


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
