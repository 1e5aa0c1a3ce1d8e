"""The model as the API's recordings show it: over TLS, one padded event a write, perhaps gzipped.

It must cost less than any client, so it is a bare protocol and not `fanloop.testing`.
"""

import asyncio
import itertools
import ssl
import time
import zlib
from collections import deque
from contextlib import asynccontextmanager
from email.utils import formatdate
from functools import cache, lru_cache

import aiofastnet
import httptools
import trustme
from msgspec.json import decode, encode

from . import script
from .workloads import DELTA_SIZE, MODEL, filler

# A minute's, and so ample that no workload waits for them.
RATE_LIMITS = {
    "requests": 10_000_000,
    "input-tokens": 100_000_000_000,
    "output-tokens": 20_000_000_000,
    "tokens": 120_000_000_000,
}

_ids = itertools.count()
_paddings = itertools.cycle([b" " * (7 * n % 16) for n in range(16)])
_threads = {}  # the conversation that each reply's id continues, in a message thread


@asynccontextmanager
async def serve():
    """Gives the URL, and the file of the authority that signed its certificate."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = await aiofastnet.create_server(
        asyncio.get_running_loop(), Connection, "127.0.0.1", 0, ssl=context, backlog=4096
    )
    try:
        with authority.cert_pem.tempfile() as path:
            yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", path
    finally:
        server.close()


class Connection(asyncio.Protocol):
    """Owns the request that is arriving, and the events of its reply that are not yet due."""

    def connection_made(self, transport):
        self.transport = transport
        self.loop = asyncio.get_running_loop()
        self.parser = httptools.HttpRequestParser(self)
        self.body = []
        self.events = deque()

    def connection_lost(self, error):
        self.events.clear()

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, part):
        self.body.append(part)

    def on_message_complete(self):
        self.began = time.perf_counter()
        request = b"".join(self.body)
        self.body.clear()
        try:
            self.conversation, self.events = plan_reply(request)
        except ValueError as error:
            body = encode({"error": {"type": "invalid_request_error", "message": str(error)}})
            self.transport.write(
                b"HTTP/1.1 400 \r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
            return
        self.unsent = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
        self.unsent += limit_headers(int(time.time()))
        self.compressor = None
        # Whether or not it is asked for, so that all decode the same.
        if self.conversation.shape.wire == "gzip":
            self.compressor = zlib.compressobj(1, wbits=31, memLevel=4)
            self.unsent += b"content-encoding: gzip\r\n"
        self.unsent += b"request-id: req_1\r\ntransfer-encoding: chunked\r\n\r\n"
        self.write_due()

    def write_due(self):
        elapsed = time.perf_counter() - self.began + 0.0005  # timers are in whole milliseconds
        while self.events and self.events[0][0] <= elapsed:
            _, data = self.events.popleft()
            if self.conversation.text_times is not None and b'"text_delta"' in data:
                self.conversation.text_times.append(time.perf_counter())
            if self.compressor:
                flush = zlib.Z_SYNC_FLUSH if self.events else zlib.Z_FINISH
                data = self.compressor.compress(data) + self.compressor.flush(flush)
            self.transport.write(b"%b%x\r\n%b\r\n" % (self.unsent, len(data), data))
            self.unsent = b""
            if not self.events:
                self.transport.write(b"0\r\n\r\n")
        if self.events:
            self.loop.call_later(self.events[0][0] - elapsed + 0.0005, self.write_due)


@lru_cache(maxsize=1)
def limit_headers(second):
    """The API sends these with every reply, so reading them is part of a client's work."""
    reset = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
    lines = [f"date: {formatdate(second, usegmt=True)}\r\n"]
    for name, limit in RATE_LIMITS.items():
        fields = {"limit": limit, "remaining": limit - 1000, "reset": reset}
        lines += [f"anthropic-ratelimit-{name}-{key}: {value}\r\n" for key, value in fields.items()]
    return "".join(lines).encode()


def plan_reply(body):
    """The conversation, and the reply's events, each after the seconds from the request to it."""
    request = decode(body)
    messages = request["messages"]
    if previous := request.get("thread", {}).get("previous_message_id"):
        conversation = _threads.pop(previous)
    else:
        conversation = script.conversation_for(decode(script.prompt_text(messages)))
        if len(messages) != 2 * conversation.requests + 1:
            raise ValueError(f"request {conversation.requests + 1} has {len(messages)} messages")
    conversation.bytes_received += len(body)
    shape = conversation.shape
    calls = conversation.reply_to(messages[-1])
    reply_id = f"msg_{next(_ids)}"
    if calls and "thread" in request:
        _threads[reply_id] = conversation

    blocks = [({"type": "text", "text": ""}, text_deltas(shape.text_deltas))]
    for index, (name, input) in enumerate(calls, 1):
        block = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": {}}
        source = encode(input).decode()
        blocks.append((block, deltas(index, "input_json_delta", "partial_json", source)))

    usage = {"input_tokens": 1000, "output_tokens": 1}
    message = {"id": reply_id, "type": "message", "role": "assistant", "model": MODEL}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    at = shape.first_token
    events = deque([(at, event("message_start", message=message))])
    for index, (block, pieces) in enumerate(blocks):
        events.append((at, event("content_block_start", index=index, content_block=block)))
        for piece in pieces:
            at += shape.delta_delay
            events.append((at, piece))
        events.append((at, event("content_block_stop", index=index)))
    ending = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    events.append((at, event("message_delta", delta=ending, usage={"output_tokens": 300})))
    events.append((at, event("message_stop")))
    return conversation, events


@cache
def text_deltas(count):
    return deltas(0, "text_delta", "text", filler(count * DELTA_SIZE))


def deltas(index, kind, field, text):
    pieces = (text[start : start + DELTA_SIZE] for start in range(0, len(text), DELTA_SIZE))
    return [
        event("content_block_delta", index=index, delta={"type": kind, field: piece})
        for piece in pieces
    ]


def event(kind, **fields):
    data = encode({"type": kind, **fields})
    return b"event: %b\ndata: %b%b}\n\n" % (kind.encode(), data[:-1], next(_paddings))
