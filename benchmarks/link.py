"""A slow link: a loopback proxy that passes bytes on no faster than a given rate, each way.

It adds no delay of its own, and each connection has the whole rate to itself.
"""

import asyncio
import time
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

_READ_BYTES = 64 * 1024
_TIMER_STEP = 0.001


@asynccontextmanager
async def serve(url, *, mbit):
    """Gives the URL that leads to the loopback server at `url` through the link."""
    target = urlsplit(url)
    bytes_a_second = mbit * 1e6 / 8

    async def connect(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(target.hostname, target.port)
        await asyncio.gather(
            _carry(client_reader, server_writer, bytes_a_second),
            _carry(server_reader, client_writer, bytes_a_second),
        )

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    try:
        yield f"{target.scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


async def _carry(reader, writer, bytes_a_second):
    free_at = time.perf_counter()  # when the link will have carried all that it has been given
    with suppress(ConnectionError):
        while not reader.at_eof():
            asked_at = time.perf_counter()
            data = await reader.read(_READ_BYTES)
            now = time.perf_counter()
            # Only a wait for data is idle time. What a late timer has lost is made up.
            if now - asked_at > _TIMER_STEP:
                free_at = max(free_at, now)
            free_at += len(data) / bytes_a_second
            if free_at > now + _TIMER_STEP:
                await asyncio.sleep(free_at - now)
            writer.write(data)
            await writer.drain()
    writer.close()
