"""One turn on two real uvicorn workers, whose connections are cut and who are stopped and killed.

Run as a script, this file is a worker. The two share a listening socket, as uvicorn's own do.
"""

import json
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import anyio
import pytest
import uvicorn
from fastapi import FastAPI
from services import empty_schema
from web_support import only, read_events, until

from fanloop import Agent, tool
from fanloop.runs import Runs
from fanloop.stores import PostgresStore, SQLiteStore
from fanloop.testing import Reply, ScriptedModel, call
from fanloop.web import SSEResponse

pytestmark = pytest.mark.slow

ANSWER = "".join(f"Word {number}. " for number in range(40))


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn has no other


def make_agent(folder):
    """The test lets it past each gate by making a file, and learns its process from another."""

    async def gate(name):
        (folder / f"{name}.{os.getpid()}.reached").touch()
        await until((folder / f"{name}.open").exists)

    @tool
    async def pay(name: str) -> str:
        with open(folder / "payments", "a") as payments:
            print(name, file=payments)
        await gate(name)
        return "paid"

    def respond(request):
        names = ["stopped", "killed", "last"]
        replies = sum(message["role"] == "assistant" for message in request["messages"])
        if replies < len(names):
            return Reply(f"Paying {names[replies]}. ", call("pay", name=names[replies]))

        async def midway():
            await gate("answer")

        return Reply(ANSWER[:200], midway, ANSWER[200:], delta_delay=0.005)

    client = ScriptedModel(respond=respond).client()
    return Agent("claude-sonnet-5-6", tools=[pay], client=client)


def serve(descriptor, database, folder):
    store = (SQLiteStore if database.endswith(".db") else PostgresStore)(database, lease=2)
    runs = Runs(store, make_agent(Path(folder)))

    @asynccontextmanager
    async def lifespan(app):
        async with store, runs:
            (Path(folder) / f"{os.getpid()}.ready").touch()
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/")
    async def start():
        await runs.start("c", "Pay them all.")

    @app.get("/")
    async def watch():
        return SSEResponse(runs, conversation="c")

    @app.get("/states")
    async def states():
        return [item.state for item in (await runs.read("c")).transcript() if item.type == "call"]

    config = uvicorn.Config(app, log_level="warning", ws="none")
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


class Workers:
    def __init__(self, stack, listener, database, folder):
        self.running = {}
        self._stack = stack
        self._descriptor = listener.fileno()
        self._arguments = [str(self._descriptor), str(database), str(folder)]
        self._folder = folder

    async def add(self):
        path = os.pathsep.join([str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")])
        process = await anyio.open_process(
            [sys.executable, __file__, *self._arguments],
            pass_fds=[self._descriptor],
            env=os.environ | {"PYTHONPATH": path},
            stdout=None,
            stderr=None,
        )
        self.running[process.pid] = await self._stack.enter_async_context(process)
        self._stack.callback(lambda: process.returncode is None and process.kill())
        await until((self._folder / f"{process.pid}.ready").exists)

    async def at(self, gate):
        """The worker that has the turn, once that has come to `gate`."""

        def arrived():
            return [p for p in self.running if (self._folder / f"{gate}.{p}.reached").exists()]

        await until(arrived)
        return self.running.pop(arrived()[0])

    def open(self, gate):
        (self._folder / f"{gate}.open").touch()


async def follow(http, events):
    """As an EventSource does, but it cuts its own connection at each text."""
    while True:
        headers = {"last-event-id": events[-1]["cursor"]} if events else {}
        with suppress(aiohttp.ClientError):
            async with http.get("/", headers=headers) as response:
                if response.status == 204:
                    return
                await read_events(response, until="text_delta", into=events)


def shown_text(events):
    replies = []
    for event in events:
        if event["type"] == "request_started":
            replies.append("")
        elif event["type"] == "text_delta":
            replies[-1] += event["text"]
        elif event["type"] == "reply_discarded":
            replies[-1] = ""
    return "".join(replies)


def without_cursors(events):
    """The cursor of an event depends on whether the watcher got it ahead of the store."""
    return [{key: value for key, value in event.items() if key != "cursor"} for event in events]


@pytest.mark.timeout(180)
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_turn_ends_whole_after_cuts_a_sigterm_and_two_sigkills(kind, tmp_path):
    events = []
    async with AsyncExitStack() as stack:
        database = tmp_path / "runs.db" if kind == "sqlite" else stack.enter_context(empty_schema())
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        workers = Workers(stack, listener, database, tmp_path)
        await workers.add()
        await workers.add()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        connector = aiohttp.TCPConnector(force_close=True)
        http = await stack.enter_async_context(aiohttp.ClientSession(url, connector=connector))
        assert (await http.post("/")).status == 200

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow, http, events)

            stopped = await workers.at("stopped")
            stopped.send_signal(signal.SIGTERM)
            await workers.add()
            assert stopped.returncode is None, "it must wait for its payment"
            workers.open("stopped")
            await stopped.wait()

            (await workers.at("killed")).kill()
            workers.open("last")
            await workers.add()

            writing = await workers.at("answer")
            await until(lambda: shown_text(events).endswith(ANSWER[:200]))
            writing.kill()
            await writing.wait()
            workers.open("answer")

        states = await (await http.get("/states")).json()
        whole = await read_events(await http.get("/"))

    assert shown_text(events) == "Paying stopped. Paying killed. Paying last. " + ANSWER
    assert shown_text(whole) == shown_text(events)
    assert len({event["cursor"] for event in events}) == len(events)
    live = without_cursors(events)
    stored = without_cursors(whole)
    assert [event for event in live if event in stored] == stored
    # A worker's own watchers get these before the store does, so a SIGKILL can lose them,
    # and such a watcher is then told to discard them.
    unstored = {event["type"] for event in live if event not in stored}
    assert unstored <= {
        "round_started",
        "request_started",
        "text_delta",
        "tool_started",
        "round_finished",
        "reply_discarded",
    }
    outcomes = [event["outcome"] for event in only(events, "run_finished")]
    assert outcomes == ["suspended"] * 3 + ["answered"], json.dumps(events)
    assert (tmp_path / "payments").read_text().split() == ["stopped", "killed", "last"]
    assert states == ["ok", "unknown", "ok"]


if __name__ == "__main__":
    serve(*sys.argv[1:])
