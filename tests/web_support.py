"""A real uvicorn for the web tests, and what reads its streams."""

import asyncio
import json
import logging
import os
import shutil
import socket
from contextlib import asynccontextmanager

import aiohttp
import anyio
import httpx2
import pytest
import uvicorn

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCH = {
    "type": "server_tool_use",
    "id": "srvtoolu_1",
    "name": "web_search",
    "input": {"query": "SECRET_query"},
}
PAGE = {"url": "https://example.com", "title": "Rain"}
FOUND = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", **PAGE, "encrypted_content": "SECRET_found"}],
}
SOURCE = {"type": "web_search_result_location", **PAGE, "encrypted_index": "x"}
CITED = {"type": "text", "text": "Rain.", "citations": [SOURCE | {"cited_text": "SECRET_quote"}]}


def missing(reason):
    (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(f"{reason}: source .ci/browser")


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


async def until(condition):
    """For state that no event announces."""
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


def problems(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@asynccontextmanager
async def serving(app):
    """Yields the server, with its `url`, an `http` session, and `idle()`, which awaits requests."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.idle = lambda: until(lambda: not server.server_state.tasks)
        server.task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or server.task.done())
        try:
            async with session(server.url) as server.http:
                yield server
        finally:
            server.should_exit = True
            await asyncio.wait_for(server.task, 30)


def session(url):
    connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.CookieJar(unsafe=True)
    return aiohttp.ClientSession(
        url, connector=connector, cookie_jar=jar, timeout=aiohttp.ClientTimeout(60)
    )


async def read_events(response, until=None, into=None):
    """Every event, or those up to the first of type `until`. An event's id becomes its `cursor`."""
    assert response.status == 200, await response.text()
    events = [] if into is None else into
    cursor = {}
    async for line in response.content:
        if line.startswith(b"id: "):
            cursor = {"cursor": line[4:].decode().strip()}
        elif line.startswith(b"data: "):
            events.append(json.loads(line[6:]) | cursor)
            if events[-1]["type"] == until:
                break
    return events


async def post(http, path="/", until=None, **body):
    """With `until`, the client disconnects there."""
    async with http.post(path, json=body) as response:
        events = await read_events(response, until)
        if until:
            response.close()
        return events


async def events_of(response):
    """The events of a response, with no server."""
    transport = httpx2.ASGITransport(response)
    async with httpx2.AsyncClient(transport=transport, trust_env=False) as client:
        lines = (await client.post("http://app.invalid/")).text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


def only(events, kind):
    return [event for event in events if event["type"] == kind]


def text_of(events):
    return "".join(event["text"] for event in only(events, "text_delta"))
