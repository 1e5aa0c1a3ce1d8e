"""A server on the official SDK that asks questions, changes its tools, and has files and prompts.

Its first argument is the year of the protocol, 2025 or 2026. It speaks stdio, or HTTP on the port
that follows (0 for any), which it prints.
"""

import base64
import json
import os
import socket
import sys
from functools import partial
from typing import Annotated

import anyio
import uvicorn
from mcp.server.lowlevel import NotificationOptions
from mcp.server.mcpserver import (
    AssistantMessage,
    Context,
    Elicit,
    ElicitationResult,
    Image,
    MCPServer,
    Resolve,
    UserMessage,
)
from pydantic import BaseModel
from starlette.responses import Response

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
IS_MODERN = sys.argv[1] == "2026"

server = MCPServer("desk", instructions="Book before you pay.", log_level="CRITICAL")
outcomes = []
if not IS_MODERN:  # by itself, the SDK would not declare that the tools may change
    lowlevel = server._lowlevel_server  # noqa: SLF001
    lowlevel.create_initialization_options = partial(
        lowlevel.create_initialization_options, NotificationOptions(tools_changed=True)
    )


class Seats(BaseModel):
    seats: int


def ask_for_seats(who: str) -> Elicit[Seats]:
    return Elicit(f"How many seats for {who}?", Seats)


@server.tool(annotations={"readOnlyHint": True})
async def book(
    who: str, answer: Annotated[ElicitationResult[Seats], Resolve(ask_for_seats)]
) -> str:
    outcomes.append(f"{who}: {answer.data.seats if answer.action == 'accept' else answer.action}")
    return outcomes[-1]


@server.tool()
async def booked() -> str:
    return ", ".join(outcomes)


@server.tool()
async def nag(ctx: Context) -> str:
    """Ask five times, in the way of 2025."""
    return " ".join([(await ctx.elicit("Well?", Seats)).action for _ in range(5)])


@server.tool()
async def fidget(ctx: Context) -> str:
    """Keep taking the question back and asking it again."""
    while True:
        with anyio.move_on_after(0.05):
            return (await ctx.elicit("Well?", Seats)).action


@server.tool()
async def linger(ctx: Context) -> None:
    await ctx.report_progress(1)
    await anyio.sleep_forever()


@server.tool()
async def add(ctx: Context, name: str) -> None:
    server.add_tool(lambda: f"This is {name}.", name=name)
    await (ctx.notify_tools_changed() if IS_MODERN else ctx.session.send_tool_list_changed())


@server.tool()
async def pid() -> int:
    return os.getpid()


@server.resource("desk://picture", mime_type="image/png")
def picture() -> bytes:
    return PNG


@server.resource("desk://paper", mime_type="application/pdf")
def paper() -> bytes:
    return b"%PDF-1.4\n%%EOF\n"


@server.resource("desk://archive", mime_type="application/zip")
def archive() -> bytes:
    return b"PK\0\xff"


@server.prompt()
def quiz(topic: str):
    image = Image(data=PNG, format="png").to_image_content()
    return [
        UserMessage(image),
        AssistantMessage(image),
        AssistantMessage("Which topic?"),
        UserMessage(topic),
    ]


async def app(scope, receive, send):
    if not IS_MODERN and (b"mcp-method", b"server/discover") in scope.get("headers", ()):
        await Response(status_code=400)(scope, receive, send)
    else:
        await inner(scope, receive, send)


if len(sys.argv) > 2:
    inner = server.streamable_http_app()
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])), backlog=512)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
else:
    if not IS_MODERN:  # refuse the client's first request, which is for the protocol of 2026
        refusal = {"code": -32601, "message": "unknown method"}
        probe = json.loads(sys.stdin.buffer.raw.readline())
        print(json.dumps({"jsonrpc": "2.0", "id": probe["id"], "error": refusal}), flush=True)
    server.run()
