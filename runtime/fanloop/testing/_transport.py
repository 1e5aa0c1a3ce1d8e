"""Reach the model in process, through an httpx2 transport."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator

import anyio
import anyio.lowlevel
import httpx2

from ._playback import Cut, Handler, Playback


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self, handle: Handler) -> None:
        self._handle = handle

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        timeout = request.extensions.get("timeout", {}).get("read")
        await anyio.lowlevel.checkpoint()
        with anyio.move_on_after(timeout):
            playback = await self._handle(
                request.url.raw_path.decode(), dict(request.headers), await request.aread()
            )
            body = _Body(playback, timeout)
            try:
                await body.fill()  # The API sends its headers with the first event.
            except BaseException:
                playback.close()
                raise
            return httpx2.Response(playback.status, headers=playback.headers, stream=body)
        raise httpx2.ReadTimeout("The scripted model sent no response in time")


class _Body(httpx2.AsyncByteStream):
    def __init__(self, playback: Playback, timeout: float | None) -> None:
        self._playback = playback
        self._timeout = timeout
        self._due: deque[bytes] = deque()

    async def fill(self) -> None:
        with anyio.move_on_after(self._timeout):
            try:
                self._due.extend(await self._playback.read())
            except Cut:
                raise httpx2.RemoteProtocolError("The scripted model cut the connection") from None
            return
        raise httpx2.ReadTimeout("The scripted model sent nothing in time")

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        await anyio.lowlevel.checkpoint()
        if not self._due:
            await self.fill()
        if not self._due:
            raise StopAsyncIteration
        return self._due.popleft()

    async def aclose(self) -> None:
        self._playback.close()
