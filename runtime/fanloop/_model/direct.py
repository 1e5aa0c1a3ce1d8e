"""The default transport in its usual case, a key in the environment and asyncio: plain aiohttp.

The SDK's request path costs more CPU than all the rest of a small round. Its import takes over a
second, and leaves so many objects that each full garbage collection stalls the event loop for a
fifth of a second.
"""

import os
import urllib.request
from collections.abc import Sequence
from typing import Any, Self

import aiohttp
import httpx2
import yarl
from aiohttp.abc import AbstractStreamWriter

from .failures import connection_failure, request_id_of, status_failure

_API_VERSION = "2026-10-21"  # a test holds this, and the form of the key, to the SDK's
_ERROR_BYTES = 2**16
_FOR_THE_SDK = (
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_LOG",
    "ANTHROPIC_PROFILE",
)


class DirectTransport:
    """A `Transport` for one URL and one key. It owns its pool of connections."""

    def __init__(self, url: yarl.URL, key: str) -> None:
        self.client = self
        self.address = url.host_port_subcomponent or ""
        self._url = url
        self._headers = {
            "authorization": f"Bearer {key}",
            "anthropic-version": _API_VERSION,
            "user-agent": "fanloop",
        }
        self._ssl = httpx2.create_ssl_context()
        self._session: aiohttp.ClientSession | None = None

    @classmethod
    def from_environment(cls) -> Self | None:
        """`None` where the SDK has more to do: other credentials, headers, a proxy or an odd URL.

        This blocks.
        """
        key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
        base = yarl.URL(os.environ.get("ANTHROPIC_BASE_URL", "https://api.anthropic.com"))
        if (
            not (key and key.isprintable() and base.host)
            or base.user
            or base.query
            or any(map(os.getenv, _FOR_THE_SDK))
        ):
            return None
        if urllib.request.getproxies().keys() & {
            base.scheme,
            "all",
        } and not urllib.request.proxy_bypass(base.host):
            return None
        return cls(base / "v1/messages", key)

    async def send(
        self, body: list[bytes], betas: Sequence[str], *, traced: bool, is_retry: bool
    ) -> "_Response":
        headers = {"anthropic-beta": ",".join(betas)} if betas else None
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30, ssl=self._ssl),
                headers=self._headers,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=10),
            )
        try:
            response = await self._session.post(self._url, data=_Pieces(body), headers=headers)
            if response.status < 300:
                body.clear()  # the response keeps its request, for as long as the reply streams
                return _Response(response)
            async with response:
                text = b""
                while chunk := await response.content.read(_ERROR_BYTES - len(text)):
                    text += chunk
        except (aiohttp.ClientError, OSError) as error:
            # Not chained, as the error's repr holds the request's headers.
            raise connection_failure(error, self.address) from None
        raise status_failure(response.status, response.headers, text.decode(errors="replace"))

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class _Response:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.request_id = request_id_of(response.headers)
        self.read = response.content.readany
        self._response = response

    async def close(self) -> None:
        self._response.release()  # closes the connection unless the body was read to its end


class _Pieces(aiohttp.Payload):
    """A body that goes to the socket piece by piece, so that a long history is never copied."""

    def __init__(self, pieces: list[bytes]) -> None:
        super().__init__(pieces, content_type="application/json")
        self._pieces = pieces

    @property
    def size(self) -> int:
        return sum(map(len, self._pieces))

    @property
    def autoclose(self) -> bool:
        return True

    def decode(self, *args: Any, **kwargs: Any) -> str:
        return b"".join(self._pieces).decode(*args, **kwargs)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for piece in self._pieces.copy():
            await writer.write(piece)
