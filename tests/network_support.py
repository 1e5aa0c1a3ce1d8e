"""Servers on loopback that stand between a client and the scripted model."""

import ssl
from contextlib import asynccontextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

import anyio
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream

HUNG_UP = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream, ssl.SSLError)


@cache
def authority():
    return trustme.CA()


@cache
def server_context(name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert(name).configure_cert(context)
    return context


@asynccontextmanager
async def listening(handle):
    """Gives the port on which `handle` gets each connection."""

    async def serve(stream):
        with suppress(*HUNG_UP):
            async with stream:
                await handle(stream)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve)
        yield listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()


@asynccontextmanager
async def listening_with_tls(handle, name="127.0.0.1"):
    """Gives the URL at which `handle` gets each connection, with a certificate for `name`."""
    context = server_context(name)

    async def shake_hands(stream):
        options = {"server_side": True, "ssl_context": context, "standard_compatible": False}
        await handle(await TLSStream.wrap(stream, **options))

    async with listening(shake_hands) as port:
        yield f"https://127.0.0.1:{port}"


async def relay(client, port, *, is_forgotten=lambda stream: False):
    """Copy both ways until either side hangs up, or sends on a connection that is forgotten."""

    async def copy(source, target):
        with suppress(*HUNG_UP):
            async for data in source:
                if is_forgotten(source):
                    break
                await target.send(data)
        tasks.cancel_scope.cancel()

    server = await anyio.connect_tcp("127.0.0.1", port)
    async with server, anyio.create_task_group() as tasks:
        tasks.start_soon(copy, client, server)
        tasks.start_soon(copy, server, client)


class Front:
    """A TLS server in front of a scripted model.

    Attributes:
        connections: All that it has ever taken.
        forgotten: Those on which it hangs up when they are next used, as a router does.
    """

    def __init__(self):
        self.url = None
        self.connections = []
        self.forgotten = set()


@asynccontextmanager
async def over_tls(model, name="127.0.0.1"):
    front = Front()

    async def handle(stream):
        front.connections.append(stream)
        await relay(stream, urlsplit(plain).port, is_forgotten=front.forgotten.__contains__)

    async with model.serve() as plain, listening_with_tls(handle, name) as front.url:
        yield front
