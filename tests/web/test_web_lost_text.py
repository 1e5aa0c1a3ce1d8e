"""A browser has text that dies unstored with its worker, and ends up with the right text."""

import anyio
import pytest
from ag_ui.core import RunAgentInput
from agui_support import body, user
from fastapi import FastAPI
from services import sql, store_maker
from support import scripted
from web_support import post, read_events, serving

from fanloop.runs import Runs
from fanloop.runs._poller import Poller
from fanloop.testing import Fault, Reply
from fanloop.web import AGUIResponse, SSEResponse


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn has no other


@pytest.fixture
def new_store(tmp_path, monkeypatch):
    """Stores whose workers never store text by the clock."""
    monkeypatch.setattr("fanloop.runs._publisher._DEFERRED_SECONDS", 3600)
    monkeypatch.setattr("fanloop.runs._poller._POLL_SECONDS", 0.002)
    monkeypatch.setattr(Poller, "is_alone", property(lambda _: True, lambda *_: None), False)
    with store_maker("sqlite", tmp_path) as make:
        yield make


def app_for(runs):
    app = FastAPI()

    @app.post("/")
    async def turn():
        return SSEResponse(runs, "Go.", conversation="c")

    @app.post("/agui")
    async def agui(body: RunAgentInput):
        return AGUIResponse(runs, body, conversation="c")

    return app


async def replace_the_worker(new_store):
    assert not await sql(new_store, "SELECT 1 FROM @events WHERE instr(lines, 'text_delta')")
    await sql(new_store, "UPDATE @journals SET holder = NULL")
    agent, _ = scripted("new")
    async with new_store() as store, Runs(store, agent) as successor:
        await successor.wait("c")


async def test_a_page_that_knows_no_snapshots_comes_back_to_another_server(new_store):
    agent, _ = scripted(Reply("lost", Fault.SILENCE))
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        async with serving(app_for(runs)) as server:
            first = await post(server.http, until="text_delta")
        await replace_the_worker(new_store)
    async with new_store() as store, serving(app_for(Runs(store, None))) as server:
        headers = {"last-event-id": first[-1]["cursor"]}
        async with server.http.post("/", headers=headers) as response:
            rest = await read_events(response)
    drafts = {}
    for event in first + rest:
        key = event["run_id"], event["round"]
        if event["type"] == "text_delta":
            drafts[key] = drafts.get(key, "") + event["text"]
        elif event["type"] == "reply_discarded":
            del drafts[key]
    assert list(drafts.values()) == ["new"]


async def test_an_agui_client_that_stays_has_the_text_taken_back(new_store):
    agent, _ = scripted(Reply("lost", Fault.SILENCE))
    async with (
        new_store() as store,
        Runs(store, agent, grace=0) as runs,
        serving(app_for(runs)) as server,
        server.http.post("/agui", json=body(user("Go."))) as response,
    ):
        with anyio.fail_after(20):
            await read_events(response, until="TEXT_MESSAGE_CONTENT")
            await replace_the_worker(new_store)
            rest = await read_events(response)
    [snapshot] = [event for event in rest if event["type"] == "MESSAGES_SNAPSHOT"]
    assert [message["content"] for message in snapshot["messages"]] == ["Go."]
    later = rest[rest.index(snapshot) :]
    assert [event["delta"] for event in later if "delta" in event] == ["new"]
    assert [event["type"] for event in rest].count("RUN_FINISHED") == 1
