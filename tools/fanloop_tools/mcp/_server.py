"""A server as a program sees it: its settings, its lifetime, and what it offers."""

import os
from collections import Counter
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from typing import Any, Literal, Self, TextIO, TypeVar

import anyio
import httpx2
import mcp
from mcp import types

from fanloop import Call, Tool
from fanloop.lowlevel import lone_exception

from ._catalog import Catalog
from ._connection import Settings
from ._lines import BOUNDED_UTF8
from ._link import Link, ServerError
from ._listing import Offer, list_prompts, list_resources, list_templates
from ._names import legal_name
from ._prompts import Prompt, read_prompt
from ._resources import ResourcePart, read_parts
from ._tools import ToolMaker
from ._transports import Http, Stdio, Transport

T = TypeVar("T")

_REQUEST_SECONDS = 120
_MIN_PING_SECONDS = 0.5
_MAX_PING_SECONDS = 5.0


class Server:
    """An MCP server: a `command` to start, or a `url`.

    Use it in `async with`, or call `open` and `aclose`, from any task of one event loop and in any
    order among servers. A server that dies or hangs is restarted by the next call.

    `Agent(tools=[server])` follows the changes to its tools. The methods for resources and prompts
    raise `ServerError` if the server refuses, fails, or outlasts `timeout` (by default 120 s).

    Progress arrives as `tool_progress` events. A call that times out is cancelled on the server
    too, and followed by a ping. The server counts as hung if it does not answer in half of
    `timeout`, but at least 0.5 and at most 5 seconds. If it has forgotten an HTTP session, a call
    that draws a 404 is sent in a new one, and one that draws a 400 fails. If a changed list of
    tools cannot be read, the tools stay, `mcp_tools_not_refreshed` is logged, and it is tried
    again.

    While a question waits, its call's timeout stands still. The server hears `decline` after
    `deny`, and `cancel` at the deadline or when the call is cancelled. A page to visit is never
    opened, and only `http` and `https` URLs are passed on. If a server refuses a call until a page
    has been visited, the person is asked, and the model is then told to call again. If an answer to
    a form has only a wrong format, as of a date, the question is asked again.

    A tool is left out if its entry is malformed, its schema cannot be made valid, or it runs only
    as an MCP task. Names of arguments that the API would refuse are mended, and changed back for
    the server. In a result, links and embedded text files become text, and structured content is
    added as JSON unless the content already holds it. A line of over 48 MB on stdio drops the
    connection, as if the server had died.

    Args:
        name: Its tools are named `name__tool`. If that has over 64 characters, or one that the API
            refuses, it is mended and ends in a hash that is the same in every process.
        env: Added to the few harmless variables, such as PATH, that the command inherits.
        stderr: An open file for the command's error output, instead of this process's own.
        auth: An `httpx2.Auth` for the `url`, such as an OAuth provider of the `mcp` package.
        sse: The `url` speaks the older SSE transport. Otherwise that is tried when streamable HTTP
            draws a 400, 404 or 405.
        only: The server's names of the tools to offer, instead of all. A name that cannot be
            offered raises.
        trusted: Believe the server when it marks a tool read-only or idempotent.
        overlap: Let all its calls overlap. Otherwise they keep the model's order, and only those
            that the server marks read-only overlap each other. The writes of a run's sub-agents
            take turns too, and a call in the background keeps its place in the order. That is the
            default because many servers lose an edit when two arrive at once.
        approval: As for `tool`. "writes" asks for all but the read-only tools of a trusted server.
        timeout: As for `tool`, like `background_after`, `limit` and `params`. Each holds for every
            tool by itself.
        connect_timeout: Seconds to start the server and list its tools.
        resources: Add two tools with which the model lists and reads resources, if there are any.
            Both count as marked read-only. The list comes 100 entries at a time.
        elicitation: Let the server ask a person during a call, which then waits for the answer.
            A pause would end that call, so no tool then counts as `read_only` or `idempotent`.
        question_timeout: Seconds after which a question is cancelled, or `None` for never.
    """

    def __init__(
        self,
        name: str,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        stderr: TextIO | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        sse: bool = False,
        only: Collection[str] | None = None,
        trusted: bool = False,
        overlap: bool = False,
        approval: bool | Literal["writes"] | Callable[[Call], bool] = False,
        timeout: float | None = None,
        background_after: float | None = None,
        limit: int | None = None,
        params: Mapping[str, Any] | None = None,
        connect_timeout: float = 30,
        resources: bool = False,
        elicitation: bool = False,
        question_timeout: float | None = 600,
    ) -> None:
        if isinstance(args, str) or isinstance(only, str):
            raise TypeError("args and only each take a list of strings.")
        if isinstance(approval, str) and approval != "writes":
            raise ValueError(f'approval takes a bool, a predicate or "writes", not {approval!r}.')
        if question_timeout is not None and not question_timeout > 0:
            raise ValueError(f"question_timeout must be above 0, not {question_timeout}.")
        # Checked now, or a mistake of the caller's would be blamed on each of the server's tools.
        Tool(
            lambda: None,
            name=legal_name(name),
            timeout=timeout,
            background_after=background_after,
            limit=limit,
        )

        transport: Transport
        if command and not url:
            process = mcp.StdioServerParameters(
                command=os.fspath(command),
                args=[os.fspath(arg) for arg in args],
                env=dict(env or {}),
                cwd=os.fspath(cwd) if cwd else None,
                encoding=BOUNDED_UTF8,
            )
            transport = Stdio(process, stderr)
        elif url and not command:
            if not url.lower().startswith(("http://", "https://")):
                raise ValueError(
                    f"The url of MCP server {name!r} must begin with http:// or https://."
                )
            transport = Http(url, headers, auth, sse=sse)
        else:
            raise ValueError(f"MCP server {name!r} needs either a command or a url.")

        self.name = name
        self._request_timeout = timeout or _REQUEST_SECONDS
        settings = Settings(
            server=name,
            connect_timeout=connect_timeout,
            ping_timeout=_ping_timeout(timeout),
            elicitation=elicitation,
            on_offer=lambda offer: self._catalog.update(offer),
        )
        self._link = Link(transport, settings)
        maker = ToolMaker(
            server=name,
            link=self._link,
            trusted=trusted,
            overlap=overlap,
            approval=approval,
            elicitation=elicitation,
            question_timeout=question_timeout,
            options={
                "group": self,
                "timeout": timeout,
                "background_after": background_after,
                "limit": limit,
                "params": params,
            },
        )
        resource_tools = maker.resource_tools() if resources else []
        self._catalog: Catalog = Catalog(
            name, maker.listed_tool, only=only, resource_tools=resource_tools
        )

    @property
    def tools(self) -> list[Tool]:
        """A new list of the tools as they are now. One that has not changed is the same object."""
        self._require_opened()
        return list(self._catalog.tools)

    @property
    def left_out(self) -> dict[str, str]:
        """Why each tool that cannot be offered was left out, by the server's name for it."""
        return self._catalog.left_out

    @property
    def instructions(self) -> str:
        """The server's advice on its use, as it wrote it. See `server_instructions`."""
        return self._require_opened().instructions

    async def catch_up(self) -> None:
        """Wait, for at most 5 seconds, until `tools` has the changes announced so far."""
        self._require_opened()
        await self._link.catch_up()

    async def list_resources(self) -> list[types.Resource]:
        """Every page of the list, which is empty if the server has no resources."""
        return await self._request(list_resources)

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        """The patterns of further URIs, which `list_resources` does not give one by one."""
        return await self._request(list_templates)

    async def read_resource(self, uri: str) -> list[ResourcePart]:
        """What a resource holds now."""
        return await self._request(lambda client: read_parts(client, str(uri)))

    async def list_prompts(self) -> list[types.Prompt]:
        """Every page of the list, which is empty if the server has no prompts."""
        return await self._request(list_prompts)

    async def get_prompt(self, name: str, arguments: Mapping[str, str] | None = None) -> Prompt:
        """A prompt, which the server fills in with the arguments."""
        given = dict(arguments or {})
        for key, value in given.items():
            if not isinstance(value, str):
                raise TypeError(f"Argument {key!r} must be a str, not {type(value).__name__}.")
        return read_prompt(await self._request(lambda client: client.get_prompt(name, given)))

    async def open(self) -> None:
        """Connect and list the tools, or raise `ConnectionError`.

        If this fails or is cancelled, nothing stays open.
        """
        if self._link.is_open:
            raise RuntimeError(
                f"MCP server {self.name!r} is open already. Open it once, and share its tools."
            )
        try:
            await self._link.open()
            self._catalog.check_only()
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """Fail the calls under way, and end the connection and its process, even if cancelled.

        A process that has not ended after two seconds is terminated, and after two more killed.
        """
        await self._link.aclose()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<MCP server {self.name}>"

    def _require_opened(self) -> Offer:
        if self._catalog.offer is None:
            raise RuntimeError(
                f"MCP server {self.name!r} offers nothing until it is opened: "
                "use `async with server:`."
            )
        return self._catalog.offer

    async def _request(self, send: Callable[[mcp.Client], Awaitable[T]]) -> T:
        self._require_opened()
        with anyio.move_on_after(self._request_timeout):
            return await self._link.request(send)
        raise ServerError(
            f"MCP server {self.name!r} did not answer within {self._request_timeout:g} s."
        )


def _ping_timeout(call_timeout: float | None) -> float:
    """The call after a hang waits for the ping, and should have time left for the restart."""
    if call_timeout is None:
        return _MAX_PING_SECONDS
    return min(max(call_timeout / 2, _MIN_PING_SECONDS), _MAX_PING_SECONDS)


@asynccontextmanager
async def connect(servers: Iterable[Server]) -> AsyncIterator[list[Tool]]:
    """Open servers at once, give all their tools as they are then, and close them on leaving.

    If one fails to open, or this is cancelled, all close. The first failure is raised.
    """
    servers = list(servers)
    for name, count in Counter(server.name for server in servers).items():
        if count > 1:
            raise ValueError(
                f"Two servers are named {name!r}, so their tools would be too. Rename one."
            )
    opened: list[Server] = []

    async def open_one(server: Server) -> None:
        try:
            await server.open()
        except Exception:
            if not opening.cancel_scope.cancel_called:
                opening.cancel_scope.cancel()
                raise
        else:
            opened.append(server)

    try:
        with lone_exception():
            async with anyio.create_task_group() as opening:
                for server in servers:
                    opening.start_soon(open_one, server)
        yield [tool for server in servers for tool in server.tools]
    finally:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as closing:
                for server in opened:
                    closing.start_soon(server.aclose)
