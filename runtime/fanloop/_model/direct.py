"""The default client's short cut on asyncio: the SDK finds the URL, key and headers once, and aiohttp sends.

The SDK builds these anew for every request, which costs more CPU than all the rest of a small round.
"""

import urllib.request
from collections.abc import Mapping
from typing import Any, Self

import aiohttp
import anthropic
import httpx2
import yarl
from aiohttp.abc import AbstractStreamWriter

from .failures import Transient, status_failure

_ERROR_BYTES = 2**16


class Direct:
    def __init__(self, url: yarl.URL, headers: dict[str, str]) -> None:
        self._url, self._headers = url, headers
        self._ssl = httpx2.create_ssl_context()
        self._session: aiohttp.ClientSession | None = None

    @classmethod
    def standing_in_for(cls, client: anthropic.AsyncAnthropic) -> Self | None:
        """`None` where the SDK has more to do: refresh a token, use a proxy, or report a bad key. This blocks."""
        base = client.base_url
        headers = {
            name.lower(): value.strip() for name, value in client.default_headers.items() if isinstance(value, str)
        }
        proxies = urllib.request.getproxies().keys() & {base.scheme, "all"}
        if client.credentials or not (client.api_key or client.auth_token) or base.userinfo or base.query:
            return None
        if (proxies and not urllib.request.proxy_bypass(base.host)) or not "".join(headers.values()).isprintable():
            return None
        return cls(yarl.URL(f"{str(base).rstrip('/')}/v1/messages", encoded=True), headers)

    async def send(self, body: list[bytes], headers: Mapping[str, str]) -> "_Response":
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30, ssl=self._ssl),
                headers=self._headers,
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=10),
            )
        try:
            response = await self._session.post(self._url, data=_Pieces(body), headers=headers or None)
            if response.status < 300:
                return _Response(response)
            async with response:
                text = b""
                while chunk := await response.content.read(_ERROR_BYTES - len(text)):
                    text += chunk
        except (aiohttp.ClientError, OSError) as error:
            # Not its repr, which holds the request's headers.
            raise Transient("connection failed", f"{self._url.host}: {type(error).__name__}: {error}") from None
        raise status_failure(response.status, response.headers, text.decode(errors="replace"))

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class _Response:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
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
        for piece in self._pieces:
            await writer.write(piece)
