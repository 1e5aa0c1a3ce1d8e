"""Reach the model over HTTP/1.1 on a loopback port.

Sockets are written directly: a paced swarm makes tens of thousands of small writes a second, and a
stream's checkpoints would cost more than the writes do.
"""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import h11

from ..lowlevel import lone_exception
from ._playback import Cut, Handler

_LAST_CHUNK = b"0\r\n\r\n"


@asynccontextmanager
async def serve(handle: Handler, port: int) -> AsyncIterator[str]:
    """Answers requests with `handle` while the block lasts, and gives the URL."""
    connections: set[socket.socket] = set()

    async def talk(connection: socket.socket) -> None:
        await _talk(connection, handle)
        connections.remove(connection)
        connection.close()

    async def accept() -> None:
        while True:
            await anyio.wait_readable(listener)
            with suppress(BlockingIOError, ConnectionError):
                while True:
                    connection, _ = listener.accept()
                    connections.add(connection)
                    connection.setblocking(False)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    tasks.start_soon(talk, connection)

    with socket.create_server(("127.0.0.1", port), backlog=4096) as listener:
        listener.setblocking(False)
        try:
            with lone_exception():  # So that a failed assertion in the block stays what it is.
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(accept)
                    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
                    tasks.cancel_scope.cancel()
        finally:
            for connection in connections:
                connection.close()


async def _talk(connection: socket.socket, handle: Handler) -> None:
    """Keep reading while a response is sent, since that is how a client's leaving is noticed."""

    async def answer(request: h11.Request, body: bytes) -> None:
        try:
            await _answer(connection, handle, request, body)
        except (Cut, ConnectionError):
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        with suppress(ConnectionError, h11.RemoteProtocolError):
            while received := await _receive(connection):
                tasks.start_soon(answer, *received)
        tasks.cancel_scope.cancel()


async def _receive(connection: socket.socket) -> tuple[h11.Request, bytes] | None:
    """The next request and its body, or None once the client has left."""
    parser = h11.Connection(h11.SERVER)
    body: list[bytes] = []
    while True:
        event = parser.next_event()
        if event is h11.NEED_DATA:
            await anyio.wait_readable(connection)
            with suppress(BlockingIOError):
                parser.receive_data(connection.recv(256 * 1024))
        elif isinstance(event, h11.Request):
            request = event
        elif isinstance(event, h11.Data):
            body.append(event.data)
        elif isinstance(event, h11.EndOfMessage):
            return request, b"".join(body)
        else:
            return None


async def _answer(
    connection: socket.socket, handle: Handler, request: h11.Request, body: bytes
) -> None:
    headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
    playback = await handle(request.target.decode(), headers, body)
    try:
        fields = "".join(f"{name}: {value}\r\n" for name, value in playback.headers.items())
        head = f"HTTP/1.1 {playback.status} \r\n{fields}transfer-encoding: chunked\r\n\r\n"
        unsent = head.encode()  # The API sends its headers with the first event.
        while True:
            events = await playback.read()
            unsent += b"".join([b"%x\r\n%b\r\n" % (len(event), event) for event in events])
            if playback.ended:
                await _send(connection, unsent + _LAST_CHUNK)
                return
            await _send(connection, unsent)
            unsent = b""
    finally:
        playback.close()


async def _send(connection: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[connection.send(rest) :]
        except BlockingIOError:
            await anyio.wait_writable(connection)
