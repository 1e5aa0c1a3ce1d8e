"""The browsers: one for each turn. While a trial runs they only note what came and when, so that they cost little."""

import asyncio
import json
import time
import uuid
from dataclasses import asdict

import httptools

from ..workloads import DELTA_SIZE, filler

TEXT_FIELDS = {"text_delta": "text", "TEXT_MESSAGE_CONTENT": "delta"}


class Reader(asyncio.Protocol):
    """Owns one request, and each read of its response with its time."""

    def __init__(self, prompt, *, agui):
        self.id = uuid.uuid4().hex
        self.request = request(self.id, prompt, agui=agui)
        self.reads = []
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.began = time.perf_counter()
        transport.write(self.request)

    def data_received(self, data):
        self.reads.append((time.perf_counter(), data))

    def connection_lost(self, error):
        self.closed.set_result(None)

    def checked(self, shape, ending):
        """The response. It raises unless the whole text came, and the last event holds `ending`."""
        response = Response()
        parser = httptools.HttpResponseParser(response)
        times = response.delta_times
        for at, data in self.reads:
            parser.feed_data(data)
            times += [at] * (len(response.text) // DELTA_SIZE - len(times))
        expected = filler(shape.text_deltas * DELTA_SIZE) * (shape.rounds + 1)
        ends_well = response.is_complete and ending.items() <= response.last_event.items()
        if response.text != expected or not ends_well:
            tail = b"".join(data for _, data in self.reads)[-500:]
            got = f"{len(response.text)} of {len(expected)} characters"
            raise RuntimeError(f"A reader got {got}, in a response that ends {tail!r}")
        return response


class Response:
    """Owns the text of the events that httptools has passed so far, and when each delta's had come."""

    def __init__(self):
        self.text = ""
        self.text_events = 0
        self.delta_times = []
        self.last_event = {}
        self.rest = b""
        self.is_complete = False

    def on_body(self, data):
        *lines, self.rest = (self.rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                event = self.last_event = json.loads(line.removeprefix(b"data:"))
                if field := TEXT_FIELDS.get(event["type"]):
                    self.text += event[field]
                    self.text_events += 1

    def on_message_complete(self):
        self.is_complete = True


def request(id, prompt, *, agui):
    body = {"text": prompt}
    if agui:
        body = {"threadId": id, "runId": "1", "state": {}, "forwardedProps": {}}
        body |= {"messages": [{"id": "1", "role": "user", "content": prompt}]}
        body |= {"tools": [], "context": []}
    content = json.dumps(body)
    return (
        f"POST /chats/{id} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n"
        "accept: text/event-stream\r\ncontent-type: application/json\r\n"
        f"content-length: {len(content)}\r\n\r\n{content}"
    ).encode()


async def read_turns(port, shape, *, agui, delay=0.0):
    """Runs the shape's conversations. Returns the trial's id, and their readers."""
    trial = uuid.uuid4().hex
    prompt = {"trial": trial, "lap": 0, "shape": asdict(shape), "timed": True}

    async def read(conversation):
        reader = Reader(json.dumps({**prompt, "conversation": conversation}), agui=agui)
        await asyncio.sleep(delay + shape.start_within * conversation / shape.conversations)
        await asyncio.get_running_loop().create_connection(lambda: reader, "127.0.0.1", port)
        await reader.closed
        return reader

    return trial, await asyncio.gather(*map(read, range(shape.conversations)))
