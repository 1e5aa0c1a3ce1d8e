"""Turn a scripted reply into the timed pieces of a response body."""

from __future__ import annotations

import base64
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from msgspec.json import encode

from ._script import Failure, Fault, Hold, Interruption, Json, Reply, Within

Piece: TypeAlias = tuple[float, bytes | Hold | Fault]
"""What happens, and when: in seconds from the request, not counting time spent in holds."""

Framing: TypeAlias = Callable[[Json], bytes]

CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str]
    pieces: list[Piece]
    ping_interval: float = 0.01


def sse(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def aws_frame(event: Json) -> bytes:
    """An event in Bedrock's binary event stream."""
    fields = {
        b":message-type": b"event",
        b":event-type": b"chunk",
        b":content-type": b"application/json",
    }
    headers = b"".join(
        bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items()
    )
    payload = encode({"bytes": base64.b64encode(encode(event)).decode()})
    frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(
        status, {"content-type": "application/json", **(headers or {})}, [(0.0, encode(body))]
    )


def error_response(failure: Failure) -> Response:
    headers = {} if failure.retry_after is None else {"retry-after": str(failure.retry_after)}
    return json_response(failure.body, failure.status, {**headers, **(failure.headers or {})})


def whole(reply: Reply, message: Json) -> list[Piece]:
    """The body for a request that does not stream: the reply's holds and faults, then its message."""
    pieces = stream(reply, message, sse)
    return [piece for piece in pieces if not isinstance(piece[1], bytes)] + [
        (pieces[-1][0], encode(message))
    ]


def stream(reply: Reply, message: Json, frame: Framing) -> list[Piece]:
    """The body that streams `message`, whose content is the blocks of `reply` as served."""
    at = reply.first_token
    pieces: list[Piece] = []

    def interrupt(parts: Iterable[Interruption]) -> None:
        for part in parts:
            if isinstance(part, Failure):
                pieces.extend([(at, frame(part.body)), (at, Fault.END)])
            else:
                pieces.append((at, part))

    ending = {
        key: message[key] for key in ("stop_reason", "stop_sequence", "stop_details", "container")
    }
    opening = {
        **message,
        **dict.fromkeys(ending),
        "content": [],
        "usage": {**message["usage"], "output_tokens": 1},
    }
    pieces.append((at, frame({"type": "message_start", "message": opening})))
    blocks = enumerate(message["content"])
    for part in reply.parts:
        if not isinstance(part, dict | Within):
            interrupt([part])
            continue
        index, block = next(blocks)
        start, deltas = _split(block, reply.delta_size)
        inside, after = (part.parts, part.after) if isinstance(part, Within) else ((), len(deltas))
        pieces.append(
            (at, frame({"type": "content_block_start", "index": index, "content_block": start}))
        )
        for run, then in ((deltas[:after], inside), (deltas[after:], ())):
            for delta in run:
                at += reply.delta_delay
                pieces.append(
                    (at, frame({"type": "content_block_delta", "index": index, "delta": delta}))
                )
            interrupt(then)
        pieces.append((at, frame({"type": "content_block_stop", "index": index})))
    pieces.append(
        (at, frame({"type": "message_delta", "delta": ending, "usage": message["usage"]}))
    )
    if reply.message_stop:
        pieces.append((at, frame({"type": "message_stop"})))
    return pieces


def _split(block: Json, size: int) -> tuple[Json, list[Json]]:
    """A block as it starts, and the deltas that complete it."""

    def cut(kind: str, field: str, value: str) -> Iterator[Json]:
        return ({"type": kind, field: value[i : i + size]} for i in range(0, len(value), size))

    kind = block["type"]
    if kind == "text":
        citations = [
            {"type": "citations_delta", "citation": each} for each in block.get("citations") or ()
        ]
        start = {**block, "text": "", "citations": []} if citations else {**block, "text": ""}
        return start, [*citations, *cut("text_delta", "text", block["text"])]
    if kind == "thinking":
        signature = (
            [{"type": "signature_delta", "signature": block["signature"]}]
            if block["signature"]
            else []
        )
        deltas = [*cut("thinking_delta", "thinking", block["thinking"]), *signature]
        return {**block, "thinking": "", "signature": ""}, deltas
    if kind in CALL_TYPES:
        given = block.get("input", {})
        raw = given if isinstance(given, str) else "" if given == {} else encode(given).decode()
        deltas = list(cut("input_json_delta", "partial_json", raw))
        return {**block, "input": {}}, deltas or [{"type": "input_json_delta", "partial_json": ""}]
    if kind == "compaction":
        fields: Json = {key: block[key] for key in ("content", "encrypted_content") if key in block}
        return {**block, **dict.fromkeys(fields)}, [{"type": "compaction_delta", **fields}]
    return block, []
