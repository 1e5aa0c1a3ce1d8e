"""One connection to a server, from its handshake to its end.

The `mcp` client holds task groups, which must be left in order, by the task that entered them. So each connection
lives in a task of its own, and callers only signal it.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import mcp
from anyio.lowlevel import current_token
from mcp import types

OpenTransport = Callable[["Connection"], AbstractAsyncContextManager[Any]]

_GOODBYE_SECONDS = 10  # longer than `mcp` takes to ask, terminate and kill a process


class Connection:
    def __init__(self, open_transport: OpenTransport, timeout: float) -> None:
        self.retired = False
        self.failure: str | None = None  # why it never became ready
        self.http_status: int | None = None
        self.listing: dict[str, types.Tool] = {}
        self.settled, self.ended = anyio.Event(), anyio.Event()
        self._client: mcp.Client | None = None
        self._calls = 0
        self._use, self._life = anyio.CancelScope(), anyio.CancelScope()
        self._task = _spawn(lambda: self._live(open_transport, timeout))

    async def call(
        self, name: str, arguments: dict[str, Any], progress: Any
    ) -> types.CallToolResult:
        assert self._client
        self._calls += 1
        try:
            return await self._client.call_tool(name, arguments, progress_callback=progress)
        finally:
            self._calls -= 1
            if self.retired:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and close once those under way have ended."""
        self.retired = True
        if self._client and not self._calls:
            self.close()

    def close(self) -> None:
        self.retired = True
        self._use.cancel()
        self._life.deadline = min(self._life.deadline, anyio.current_time() + _GOODBYE_SECONDS)

    async def _live(self, open_transport: OpenTransport, timeout: float) -> None:
        cause = "it was closed meanwhile"
        try:
            with self._life:
                async with open_transport(self) as (incoming, outgoing):
                    self._use.deadline = anyio.current_time() + timeout
                    try:
                        with self._use:
                            await self._serve(self._watched(incoming, outgoing))
                        if not self.retired:
                            cause = f"it was not ready within {timeout:g} s"
                    finally:
                        self.close()
        except Exception as error:
            cause = self._explain(error)
        finally:
            self.retired = True
            self.failure = None if self._client else cause
            self.settled.set()
            self.ended.set()

    async def _serve(self, transport: Any) -> None:
        # A call that has taken effect must not turn into an error over the form of its result.
        async with mcp.Client(transport, cache=None, validate_tool_results=False) as client:
            cursor: str | None = None
            seen: set[str | None] = set()
            while cursor not in seen and client.server_capabilities.tools is not None:
                seen.add(cursor)
                page = await client.list_tools(cursor=cursor)
                self.listing |= {listed.name: listed for listed in page.tools}
                cursor = page.next_cursor or None
            self._use.deadline = float("inf")
            self._client = client
            self.settled.set()
            await anyio.sleep_forever()

    @asynccontextmanager
    async def _watched(self, incoming: Any, outgoing: Any) -> AsyncIterator[Any]:
        """The client reports a dead server only by failing a call. Seen here first, an idle death costs no call."""
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await send.send(message)
                self.retire()

        with send, receive:
            async with anyio.create_task_group() as group:
                group.start_soon(relay)
                yield receive, outgoing
                group.cancel_scope.cancel()

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self.http_status:
            return f"it answered with HTTP status {self.http_status}"
        if isinstance(error, mcp.ConnectionClosedError) and not error.__cause__:
            return "it ended before it was ready; its own error output may say why"
        # The message of any other exception may quote a header or a URL.
        return str(error) if isinstance(error, mcp.MCPError | OSError) else type(error).__name__


def _spawn(function: Callable[[], Awaitable[None]]) -> object:
    """Start a task outside the caller's cancel scopes and context: the call that reconnects does not own it."""
    loop = current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        return loop.create_task(function(), context=contextvars.Context())  # type: ignore[arg-type]
    import trio

    return trio.lowlevel.spawn_system_task(function)
