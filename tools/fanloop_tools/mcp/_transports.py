"""The ways to reach a server. A transport holds settings only, and can be opened many times."""

import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO, TypeAlias, cast

import anyio
import httpx2
import mcp
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from ._lines import MAX_MESSAGE_BYTES

Streams: TypeAlias = tuple[Any, Any]
"""The incoming and the outgoing messages of an open transport."""

OnResponse: TypeAlias = Callable[[httpx2.Response], None]


@dataclass(frozen=True, repr=False)
class Stdio:
    """A process that speaks on its standard input and output."""

    process: mcp.StdioServerParameters
    stderr: TextIO | None

    @asynccontextmanager
    async def open(self, on_response: OnResponse) -> AsyncIterator[Streams]:
        """Start the process, and end it on leaving."""
        # A notebook replaces sys.stderr with an object that a process cannot write to.
        stderr = self.stderr or cast(TextIO, sys.__stderr__)
        # A cancellation in the middle of the start would leave the process running.
        with anyio.CancelScope(shield=True) as starting:
            async with mcp.stdio_client(self.process, stderr) as streams:
                starting.shield = False
                yield streams


@dataclass(frozen=True, repr=False)
class Http:
    """A URL that speaks streamable HTTP or, with `sse`, the older transport."""

    url: str
    headers: Mapping[str, str] | None
    auth: httpx2.Auth | None
    sse: bool = field(kw_only=True)

    @asynccontextmanager
    async def open(self, on_response: OnResponse) -> AsyncIterator[Streams]:
        """Open a pool of connections, and show each HTTP response to `on_response`."""

        async def show(response: httpx2.Response) -> None:
            on_response(response)

        make_client = partial(
            httpx2.AsyncClient,
            headers=self.headers,
            auth=self.auth,
            timeout=httpx2.Timeout(None, connect=10),  # each call has its own
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=20, keepalive_expiry=2
            ),
            event_hooks={"response": [show]},
        )
        client = await anyio.to_thread.run_sync(make_client)  # it loads certificates
        if self.sse:
            async with sse_client(
                self.url,
                httpx_client_factory=lambda *_, **__: client,  # and `sse_client` closes it
                max_sse_event_size=MAX_MESSAGE_BYTES,
            ) as streams:
                yield streams
        else:
            async with (
                client,
                streamable_http_client(
                    self.url,
                    http_client=client,
                    max_sse_event_size=MAX_MESSAGE_BYTES,
                    keep_open_on_network_error=True,
                ) as streams,
            ):
                yield streams


Transport: TypeAlias = Stdio | Http
