"""A server on the official SDK.

It speaks stdio, or HTTP on the port given (0 for any), which it prints. With `sse` after the port,
that is the older transport.
"""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("official", log_level="ERROR")
arrived = []


@server.tool()
async def meet(ctx: Context, count: int) -> int:
    """Return only when `count` calls are under way."""
    await ctx.report_progress(1, 2, "waiting")
    arrived.append(event := anyio.Event())
    if len(arrived) == count:
        while arrived:
            arrived.pop().set()
    await event.wait()
    return count


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def text(size: int) -> str:
    return "x" * size


@server.tool()
async def plants() -> list[str]:
    return ["fern", "moss"]


@server.tool()
async def pid() -> int:
    return os.getpid()


@server.tool()
async def die() -> None:
    os._exit(1)


if len(sys.argv) > 1:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=512)
    print(listener.getsockname()[1], flush=True)
    app = server.sse_app() if "sse" in sys.argv else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
else:
    server.run()
