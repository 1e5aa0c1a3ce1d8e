"""The least that a service must do, on libcurl and plain ASGI: no validation, timeouts, events or errors.

Each read's text is sent at once.
"""

import asyncio
import os

import pycurl
from msgspec.json import decode

from ..contenders.floor import ReplyReader, conversing
from .routes import text_frame


class Multi:
    """Owns libcurl's transfers and their sockets, on the running event loop."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.timer = None
        self.multi = pycurl.CurlMulti()
        self.multi.setopt(pycurl.M_SOCKETFUNCTION, self.watch)
        self.multi.setopt(pycurl.M_TIMERFUNCTION, self.set_timer)

    def watch(self, events, fd, multi, data):
        self.loop.remove_reader(fd)
        self.loop.remove_writer(fd)
        if events in (pycurl.POLL_IN, pycurl.POLL_INOUT):
            self.loop.add_reader(fd, self.act, fd, pycurl.CSELECT_IN)
        if events in (pycurl.POLL_OUT, pycurl.POLL_INOUT):
            self.loop.add_writer(fd, self.act, fd, pycurl.CSELECT_OUT)

    def set_timer(self, milliseconds):
        if self.timer:
            self.timer.cancel()
        if milliseconds >= 0:
            self.timer = self.loop.call_later(
                milliseconds / 1000, self.act, pycurl.SOCKET_TIMEOUT, 0
            )

    def act(self, fd, events):
        self.multi.socket_action(fd, events)
        for handle in self.multi.info_read()[1]:
            self.multi.remove_handle(handle)
            handle.reader.finish()


class Transfer(ReplyReader):
    """One conversation's handle, which sends its replies' text to the browser."""

    def __init__(self, multi, send):
        self.multi = multi.multi
        self.send = send
        self.handle = pycurl.Curl()
        self.handle.reader = self
        self.handle.setopt(pycurl.URL, f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages")
        self.handle.setopt(pycurl.CAINFO, os.environ["SSL_CERT_FILE"])
        self.handle.setopt(pycurl.CAPATH, None)
        self.handle.setopt(pycurl.WRITEFUNCTION, self.read)

    def write(self, body):
        self.handle.setopt(pycurl.POSTFIELDS, bytes(body))
        self.multi.add_handle(self.handle)

    def text_received(self, text):
        sending = self.send(
            {"type": "http.response.body", "body": text_frame(text), "more_body": True}
        )
        # uvicorn waits only for a reader that is behind, and these never are, so no task is needed.
        for _ in sending.__await__():
            raise RuntimeError("A reader is behind.")


def application(work):
    converse = conversing([work])
    multi = None

    async def app(scope, receive, send):
        nonlocal multi
        if scope["type"] != "http":
            return
        multi = multi or Multi()
        prompt = decode((await receive())["body"])["text"]
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        transfer = Transfer(multi, send)
        await converse(transfer, prompt)
        transfer.handle.close()
        await send({"type": "http.response.body"})

    return app
