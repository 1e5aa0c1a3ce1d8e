"""Follows the changes to the list of tools on one connection."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from logging import WARNING
from typing import TypeAlias

import anyio
import mcp
from anyio.abc import TaskGroup
from mcp import types
from mcp.client import MCPMessage
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from fanloop.lowlevel import log

from ._listing import Listing, list_tools

OnListing: TypeAlias = Callable[[Listing], Awaitable[None]]

_PAUSE_SECONDS = 1.0  # between two readings that nobody waits for, however many notices come
_LONGEST_PAUSE_SECONDS = 60.0
_SUBSCRIBE_SECONDS = 1.0
_CATCH_UP_SECONDS = 5.0
_LAG_SECONDS = 0.1  # by which a notice on another stream may trail the result that followed it


class Changes:
    """Owns the count of a server's notices, and the tasks that read its list again after one.

    Args:
        is_one_stream: The transport brings notices and results in the order they were written.
        timeout: Seconds for one reading.
    """

    def __init__(self, server: str, *, is_one_stream: bool, timeout: float) -> None:
        self._server = server
        self._is_one_stream = is_one_stream
        self._timeout = timeout
        self._client: mcp.Client | None = None  # set from the first reading to the end
        self._tasks: TaskGroup | None = None
        self._can_be_overtaken = False  # notices come on a stream of their own
        self._lags_until = -math.inf  # a notice may still trail the last result
        self._is_slow = False  # the reading under way has outlasted somebody's wait
        self._notices = 0
        self._notices_served = 0  # a reading that began after these has ended, well or not
        self._notices_awaited = 0  # somebody waits for these to be served
        self._news = anyio.Event()  # one of the counts has moved

    def note_stream_opened(self) -> None:
        """A stream for notices has opened. No notice could come while it was not open."""
        self._can_be_overtaken = not self._is_one_stream
        if self._client and _announces_changes(self._client):
            self._note_change()

    def note_result(self) -> None:
        """A request has ended, which may have changed the tools."""
        if self._can_be_overtaken and self._client and _announces_changes(self._client):
            self._lags_until = anyio.current_time() + _LAG_SECONDS

    def filter(self, message: MCPMessage[mcp.ClientSession]) -> MCPMessage[mcp.ClientSession]:
        """For `NotificationFilter`, which sees a notice before the result that follows it."""
        if message.method == "notifications/tools/list_changed":
            self._note_change()
        return message

    async def read_first(self, client: mcp.Client, tasks: TaskGroup) -> Listing:
        """Subscribe in `tasks`, where the protocol asks for that, and then read the list."""
        if _is_modern(client) and _announces_changes(client):
            subscribed = anyio.Event()
            tasks.start_soon(self._stay_subscribed, client, subscribed)
            with anyio.move_on_after(_SUBSCRIBE_SECONDS):
                await subscribed.wait()
        self._client = client
        self._tasks = tasks
        self._notices_served = self._notices
        return await list_tools(client)

    async def follow(self, client: mcp.Client, on_listing: OnListing) -> None:
        """Read the list after each notice, and again after a failure, until cancelled."""
        pause = _PAUSE_SECONDS
        is_current = True
        try:
            while True:
                while is_current and self._notices_served == self._notices:
                    await self._news.wait()
                is_current = await self._read_again(client, on_listing)
                pause = _PAUSE_SECONDS if is_current else _longer(pause)
                with anyio.move_on_after(pause):
                    while self._notices_awaited <= self._notices_served:
                        await self._news.wait()
        finally:
            self._client = None
            self._tell()

    async def catch_up(self) -> None:
        """Wait until the changes announced so far have been read, or have failed to be."""
        if self._is_slow:
            return
        await self._let_notices_arrive()
        notices = self._notices
        if notices == self._notices_served:
            return
        self._notices_awaited = notices
        self._tell()
        with anyio.move_on_after(_CATCH_UP_SECONDS):
            while self._client and notices > self._notices_served:
                await self._news.wait()
            return
        self._is_slow = notices > self._notices_served

    async def _let_notices_arrive(self) -> None:
        """A notice that a result has overtaken gets a round trip, or the rest of its lag."""
        deadline = self._lags_until
        if not (self._client and self._tasks and anyio.current_time() < deadline):
            return
        answered = anyio.Event()
        # In a task of its own, since cancelling a request would cost its HTTP connection.
        self._tasks.start_soon(self._make_round_trip, self._client, answered)
        with anyio.CancelScope(deadline=deadline):
            await answered.wait()
        if self._lags_until == deadline:
            self._lags_until = -math.inf

    async def _make_round_trip(self, client: mcp.Client, answered: anyio.Event) -> None:
        # A refusal has made the trip too, and no failure is a reason to end the connection.
        with anyio.move_on_after(_CATCH_UP_SECONDS), suppress(Exception):
            if _is_modern(client):
                await client.session.send_discover(client.protocol_version)
            else:
                await client.session.send_request(types.PingRequest(), types.EmptyResult)
        answered.set()

    async def _read_again(self, client: mcp.Client, on_listing: OnListing) -> bool:
        notices = self._notices
        try:
            with anyio.fail_after(self._timeout):
                listing = await list_tools(client)
            await on_listing(listing)
        except Exception as error:
            # The message of any other error may quote a header or a URL.
            can_quote = isinstance(error, mcp.MCPError | ConnectionError)
            reason = str(error) if can_quote else type(error).__name__
            log(WARNING, "mcp_tools_not_refreshed", server=self._server, reason=reason)
            return False
        finally:
            self._notices_served = notices
            self._is_slow = False
            self._tell()
        return True

    async def _stay_subscribed(self, client: mcp.Client, subscribed: anyio.Event) -> None:
        pause = _PAUSE_SECONDS
        while True:
            # A stream may be refused or lost, and neither is a reason to end the connection.
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as subscription:
                    if subscription.honored.tools_list_changed:
                        self.note_stream_opened()
                        pause = _PAUSE_SECONDS
                    subscribed.set()
                    async for _ in subscription:
                        pass  # `filter` has counted the notice
            subscribed.set()
            await anyio.sleep(pause)
            pause = _longer(pause)

    def _note_change(self) -> None:
        self._notices += 1
        self._tell()

    def _tell(self) -> None:
        self._news.set()
        self._news = anyio.Event()


def _is_modern(client: mcp.Client) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


def _announces_changes(client: mcp.Client) -> bool:
    tools = client.server_capabilities.tools
    return bool(tools and tools.list_changed)


def _longer(pause: float) -> float:
    return min(pause * 2, _LONGEST_PAUSE_SECONDS)
