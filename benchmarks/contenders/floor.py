"""The least that any runtime must do: no SDK, validation, timeouts, events or errors, on a bare socket."""

import asyncio
import os
import ssl
import zlib
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiofastnet
import httptools
from msgspec.json import decode, encode

from ..workloads import MAX_TOKENS, MODEL


class ReplyReader:
    """Owns the reply that is arriving, and starts each of its calls. A subclass has `write(body)`."""

    def request(self, body, answer):
        self.answer, self.rest, self.blocks, self.calls = answer, b"", [], []
        self.done = asyncio.get_running_loop().create_future()
        self.write(body)
        return self.done

    def read(self, data):
        *lines, self.rest = (self.rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: "):
                self.event_received(decode(line[6:]))

    def finish(self):
        self.done.set_result((self.blocks, self.calls))

    def text_received(self, text):
        pass

    def event_received(self, event):
        kind = event["type"]
        if kind == "content_block_delta":
            if text := event["delta"].get("text"):
                self.text_received(text)
            self.parts.append(text or event["delta"]["partial_json"])
        elif kind == "content_block_start":
            self.blocks.append(event["content_block"])
            self.parts = []
        elif kind == "content_block_stop":
            block = self.blocks[-1]
            if block["type"] == "text":
                block["text"] = "".join(self.parts)
            else:
                block["input"] = decode("".join(self.parts))
                self.calls.append(asyncio.create_task(self.answer(block)))


class Connection(ReplyReader, asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def write(self, body):
        self.transport.write(
            b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body)
            + body
        )

    def data_received(self, data):
        # An event is never split between HTTP chunks, so the chunk framing is only more lines to skip.
        is_last = (self.rest + data[-5:]).endswith(b"0\r\n\r\n")
        self.read(data)
        if is_last:
            self.finish()


class TlsConnection(Connection):
    """A body that may be gzipped needs its framing parsed."""

    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpResponseParser(self)
        self.inflater = None

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        if name == b"content-encoding":
            self.inflater = zlib.decompressobj(wbits=31)

    def on_body(self, data):
        self.read(self.inflater.decompress(data) if self.inflater else data)

    def on_message_complete(self):
        self.inflater = None
        self.finish()


@asynccontextmanager
async def connect(setup):
    idle = []
    yield idle
    for connection in idle:
        connection.transport.close()


def define(function, setup):
    return function


def conversing(tools):
    """An async function that takes a `ReplyReader` and a prompt to the final text."""
    functions = {tool.__name__: tool for tool in tools}
    definitions = [{"name": name, "input_schema": {"type": "object"}} for name in functions]
    head = encode({"model": MODEL, "max_tokens": MAX_TOKENS, "stream": True, "tools": definitions})[
        :-1
    ]

    async def answer(call):
        content = await functions[call["name"]](**call["input"])
        return {"type": "tool_result", "tool_use_id": call["id"], "content": content}

    async def converse(connection, prompt):
        body = bytearray(head + b',"messages":[' + encode({"role": "user", "content": prompt}))
        while True:
            blocks, calls = await connection.request(body + b"]}", answer)
            if not calls:
                return blocks[0]["text"]
            results = [await call for call in calls]
            body += (
                b","
                + encode(
                    [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
                )[1:-1]
            )

    return converse


def build(idle, tools, setup):
    url = urlsplit(os.environ["ANTHROPIC_BASE_URL"])
    context = ssl.create_default_context() if url.scheme == "https" else None
    converse_on = conversing(tools)

    async def converse(prompt):
        if idle:
            connection = idle.pop()
        elif context:
            _, connection = await aiofastnet.create_connection(
                asyncio.get_running_loop(), TlsConnection, url.hostname, url.port, ssl=context
            )
        else:
            _, connection = await asyncio.get_running_loop().create_connection(
                Connection, url.hostname, url.port
            )
        text = await converse_on(connection, prompt)
        idle.append(connection)
        return text

    return converse
