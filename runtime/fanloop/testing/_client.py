"""An SDK client that can reach only a scripted model, in process or on loopback."""

import os
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import anthropic
import anyio
import anyio.lowlevel
import httpx2

from ._playback import Cut, Handler, Playback

_KEY = "scripted-model-needs-no-key"


def make_client(
    handle: Handler, url: str | None, sdk_options: dict[str, Any]
) -> anthropic.AsyncAnthropic:
    """A client for `url`, or without one for `handle`. `sdk_options` override its settings."""
    options: dict[str, Any] = {
        "api_key": _KEY,
        "base_url": url or "http://scripted.invalid",
        "open_telemetry": {},
        **sdk_options,
        "default_headers": {**_masked_headers(), **(sdk_options.get("default_headers") or {})},
    }
    if "http_client" not in options:
        transport = _loopback_transport() if url else _InProcessTransport(handle)
        options["http_client"] = anthropic.DefaultAsyncHttpxClient(
            transport=transport, trust_env=False
        )
    return anthropic.AsyncAnthropic(**options)


def _masked_headers() -> dict[str, Any]:
    """The SDK adds the environment's headers whatever it is given, and they may hold secrets."""
    lines = os.getenv("ANTHROPIC_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in lines]
    return {
        name: f"Bearer {_KEY}" if name.lower() == "authorization" else anthropic.omit
        for name in names
    }


def _loopback_transport() -> httpx2.AsyncBaseTransport:
    # Loopback is plain HTTP, and loading certificates would block the event loop.
    return httpx2.AsyncHTTPTransport(verify=False, limits=httpx2.Limits(max_connections=None))


class _InProcessTransport(httpx2.AsyncBaseTransport):
    """Hands each request to the model with no socket, and keeps the client's read timeout."""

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
    """A response's body, one event a read. Closing it closes the playback."""

    def __init__(self, playback: Playback, timeout: float | None) -> None:
        self._playback = playback
        self._timeout = timeout
        self._due: deque[bytes] = deque()

    async def fill(self) -> None:
        """Waits for the next events, and fails as a connection would."""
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
