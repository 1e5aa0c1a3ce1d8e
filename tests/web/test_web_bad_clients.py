"""Clients that read nothing or send odd bodies, under a real uvicorn."""

import json
import socket
from contextlib import contextmanager

import anyio
import pytest
from ag_ui.core import RunAgentInput
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from support import scripted
from web_support import problems, serving, until

from fanloop import tool
from fanloop.stores import SQLiteStore
from fanloop.testing import Fault, Reply, call
from fanloop.web import AGUIResponse, SSEResponse, invalid_body


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn has no other


def talkative_app(chars, middleware, **options):
    agent, _ = scripted(Reply("x" * chars, delta_size=4000))
    app = FastAPI()
    app.add_route("/", lambda request: SSEResponse(agent, "go", **options))
    if middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    return app


@contextmanager
def client_that_reads_nothing(server):
    """Small buffers on both sides, so that a few kilobytes fill them."""
    server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        client.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
        yield


def is_stuck(server):
    connections = server.server_state.connections
    return any(each.transport.get_write_buffer_size() for each in connections)


@pytest.mark.slow
@pytest.mark.parametrize("middleware", [False, True])
@pytest.mark.parametrize("chars", [40_000, 1_000_000], ids=["all is buffered", "a send waits"])
async def test_a_client_that_reads_nothing_loses_its_socket(caplog, chars, middleware):
    async with serving(talkative_app(chars, middleware, send_timeout=0.3)) as server:
        with client_that_reads_nothing(server):
            await until(lambda: is_stuck(server))
            await until(lambda: not server.server_state.connections)
            await server.idle()
    assert not problems(caplog)


@pytest.mark.slow
async def test_shutdown_does_not_wait_out_the_send_timeout():
    app = talkative_app(1_000_000, middleware=False, send_timeout=1000, shutdown_grace=0)
    async with serving(app) as server:
        with client_that_reads_nothing(server):
            await until(lambda: is_stuck(server))
            server.should_exit = True
            await until(server.task.done)


class Turn(BaseModel):
    prompt: str | None = None


def service(agent, store):
    app = FastAPI(exception_handlers={RequestValidationError: invalid_body})

    @app.post("/typed")
    async def typed(turn: Turn):
        return SSEResponse(agent, turn.prompt, conversation=store.open("c"))

    @app.post("/sse")
    async def sse(body: dict):
        conversation = store.open(body.get("id", "c"))
        approvals = body.get("approvals")
        return SSEResponse(agent, body["prompt"], conversation=conversation, approvals=approvals)

    @app.post("/agui")
    async def agui(body: RunAgentInput):
        return AGUIResponse(agent, body, conversation=store.open(body.thread_id))

    return app


def agui_body(content="Hi.", resume=None, **message):
    messages = [{"id": "m", "role": "user", "content": content, **message}]
    return {"threadId": "c", "runId": "r", "messages": messages, "resume": resume}


def odd_requests():
    deep = json.loads('{"a":' * 600 + "1" + "}" * 600)
    yield "/sse", {"prompt": [{"type": "text", "text": "Hi.", "extra": deep}]}
    yield "/agui", agui_body(metadata=deep)
    yield "/agui", agui_body(a_field_of_the_clients_own=deep)
    yield "/agui", agui_body([{"type": "text", "text": "Hi.", "metadata": deep}])
    yield "/sse", {"prompt": "Hi.", "id": 7}
    yield "/sse", {"prompt": None, "approvals": {"\ud800": True}}
    for odd in (deep, json.loads("[" * 600 + "]" * 600), float("nan"), ["\ud800", 1], 10**30):
        yield "/typed", {"prompt": odd}
        yield "/sse", {"prompt": odd}
        yield "/sse", {"prompt": [{"type": "image", "source": odd}, 1]}
        yield "/sse", {"prompt": None, "approvals": {"x": odd}}
        yield "/agui", agui_body(odd)
        yield "/agui", agui_body([{"type": odd}])
        yield (
            "/agui",
            agui_body(resume=[{"interruptId": "x", "status": "resolved", "payload": odd}]),
        )


async def test_an_odd_body_is_a_422_and_changes_nothing(caplog):
    @tool(approval=True)
    def pay() -> None: ...

    agent, _ = scripted({**call("pay"), "id": "x"}, tools=[pay])
    async with SQLiteStore(":memory:") as store, serving(service(agent, store)) as server:
        async with store.open("c") as conversation:
            await agent.run("Pay.", conversation=conversation)
        wrong = []
        for number, (path, body) in enumerate(odd_requests()):
            async with server.http.post(path, json=body) as response:
                if response.status != 422:
                    wrong.append((number, path, response.status))
        assert not wrong
        assert (await store.read("c")).entries == conversation.entries
    assert not problems(caplog)


async def test_a_lone_surrogate_comes_back_in_a_snapshot(caplog):
    agent, _ = scripted(Reply("Half", anyio.lowlevel.checkpoint, Fault.CUT), "Whole.")
    async with (
        SQLiteStore(":memory:") as store,
        serving(service(agent, store)) as server,
        server.http.post("/agui", json=agui_body("Hi \ud800", metadata={"a": "\ud800"})) as reply,
    ):
        text = await reply.text()
    assert "MESSAGES_SNAPSHOT" in text and "RUN_FINISHED" in text
