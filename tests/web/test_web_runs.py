"""Both responses on a `Runs`, under a real uvicorn."""

import json
from uuid import uuid4

import anyio
import pytest
from ag_ui.core import RunAgentInput
from agui_support import agui_client, body, decide, outline, replacing, user
from fastapi import FastAPI
from httpx2 import ASGITransport, AsyncClient
from services import address
from support import contents, scripted
from web_support import events_of, only, post, problems, read_events, serving, text_of

from fanloop import Context, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.testing import Failure, Fault, Reply, call
from fanloop.web import AGUIResponse, Show, SSEResponse, http_errors, shared_state


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn has no other


@pytest.fixture
async def store(tmp_path):
    async with SQLiteStore(tmp_path / "web.db") as store:
        yield store


@tool(approval=True)
async def pay(euros: int) -> str:
    return "SECRET_receipt"


def payment(call_id):
    return {**call("pay", euros=1), "id": call_id}


def app_for(runs, **options):
    app = FastAPI()

    @app.get("/")
    async def watch(id: str = "c", prompt: str | None = None):
        return SSEResponse(runs, prompt, conversation=id)

    @app.post("/")
    async def turn(body: dict):
        approvals = body.get("approvals")
        return SSEResponse(runs, body.get("prompt"), conversation="c", approvals=approvals)

    @app.post("/start")
    async def start(body: dict):
        with http_errors():
            await runs.start(body["id"], body.get("prompt"))

    @app.post("/agui")
    async def agui(body: RunAgentInput):
        return AGUIResponse(runs, body, conversation="c", **options)

    return app


def after(events):
    return {"last-event-id": events[-1]["cursor"]}


@pytest.mark.slow
async def test_the_real_client_brings_tools_and_changes_them_with_an_answer(store):
    def page(*names):
        return [{"name": name, "description": "Mine.", "parameters": {}} for name in names]

    many = [f"tool{number}" for number in range(127)]
    steps = call("go", to="cart") | {"id": "x"}, call("buy") | {"id": "y"}, "Bought."
    agent, model = scripted(*steps, tools=[pay])
    async with (
        Runs(store, agent) as runs,
        serving(app_for(runs, accept=["tools"])) as server,
        agui_client(server.url + "/agui") as turn,
    ):
        state = await turn("Buy it.", tools=page("go", *many))
        assert outline(state)[-1] == ("assistant", "", 'go{"to":"cart"}')
        for id in "xy":
            answer = {"role": "tool", "toolCallId": id, "content": "done"}
            state = await turn(add=[answer], tools=page("buy", *many))
    assert outline(state)[-1] == ("assistant", "Bought.")
    assert model.requests[2]["tools"] == model.requests[0]["tools"] and not model.rejected


@pytest.mark.slow
async def test_a_disconnect_only_detaches_and_a_cursor_gives_each_event_once(store, caplog):
    go_on = anyio.Event()
    agent, model = scripted(Reply("First half, ", go_on.wait, "second half."))
    async with Runs(store, agent) as runs, serving(app_for(runs)) as server:
        first = await post(server.http, prompt="Go", until="text_delta")
        await server.idle()
        # As a client does that repeats its whole request.
        async with server.http.post("/", json={"prompt": "Go"}, headers=after(first)) as response:
            go_on.set()
            events = first + await read_events(response)
        async with server.http.get("/", headers=after(events)) as response:
            assert response.status == 204
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert (text_of(events), events[-1]["outcome"]) == ("First half, second half.", "answered")
    assert len(model.requests) == 1 and not problems(caplog)


async def test_a_cancel_ends_the_stream_and_a_watcher_does_not_resume(store):
    agent, model = scripted(Reply("Half", Fault.SILENCE))
    async with Runs(store, agent) as runs, serving(app_for(runs)) as server:
        async with server.http.post("/", json={"prompt": "Go"}) as response:
            await read_events(response, until="text_delta")
            await runs.cancel("c")
            assert (await read_events(response))[-1]["outcome"] == "cancelled"
        async with server.http.get("/") as response:
            assert (await read_events(response))[-1]["outcome"] == "cancelled"
    assert len(model.requests) == 1


async def test_an_approval_streams_only_what_follows_it(store):
    agent, _ = scripted(["Before.", payment("x")], "After.", tools=[pay])
    async with Runs(store, agent) as runs, serving(app_for(runs)) as server:
        await post(server.http, prompt="Go")
        events = await post(server.http, approvals={"x": True})
    assert text_of(events) == "After." and not only(events, "run_paused")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_watcher_that_comes_too_late_gets_a_snapshot_under_show(store):
    agent, _ = scripted([payment("x"), payment("y")], tools=[pay])
    async with store.open("c") as conversation:
        await agent.run("Go", conversation=conversation)
        await conversation.approve("x")
        await agent.run(conversation=conversation)
    [snapshot] = await events_of(SSEResponse(Runs(store, None), conversation="c"))
    assert (snapshot["type"], snapshot["status"]) == ("turn_snapshot", "paused")
    assert [item["state"] for item in snapshot["items"][2:]] == ["ok", "waiting"]
    assert "SECRET" not in str(snapshot) and "euros" not in str(snapshot)


async def test_what_cannot_be_served_is_an_http_error_and_starts_nothing(store, caplog):
    agent, _ = scripted(Fault.SILENCE)
    async with Runs(store, agent, grace=0) as runs, serving(app_for(runs)) as server:
        http = server.http
        requests = [
            (404, http.get("/")),
            (405, http.get("/?prompt=Go")),
            (404, http.post("/start", json={"id": "c"})),
            (422, http.post("/start", json={"id": "c", "prompt": " "})),
            (422, http.post("/", json={"approvals": {"x": True}})),
            (200, http.post("/start", json={"id": "c", "prompt": "Go"})),
            (409, http.post("/start", json={"id": "c", "prompt": "Again"})),
            (409, http.post("/", json={"prompt": "Again"})),
            (422, http.get("/", headers={"last-event-id": "nonsense"})),
            (422, http.get("/?id=")),
        ]
        statuses = []
        for _, request in requests:
            async with request as response:
                statuses.append(response.status)
        assert statuses == [status for status, _ in requests]
        assert [item.text for item in (await runs.read("c")).transcript()] == ["Go"]
    assert not problems(caplog)


def test_the_applications_mistakes_raise_at_once():
    runs = Runs(SQLiteStore(":memory:"), None)
    request = RunAgentInput.model_validate(body())
    with pytest.raises(TypeError, match="takes the id"):
        SSEResponse(runs)
    with pytest.raises(TypeError, match="deps"):
        SSEResponse(runs, conversation="c", deps=1)
    with pytest.raises(ValueError, match="browser_tools"):
        AGUIResponse(runs, request, conversation="c", browser_tools="highlight")


@pytest.mark.slow
async def test_the_real_client_leaves_attaches_approves_and_edits(store, caplog):
    go_on = anyio.Event()
    agent, model = scripted(
        "Hello.",
        Reply("First half, ", go_on.wait, "second half.", payment("x"), payment("y")),
        "Paid one.",
        Failure(401),
        "Mended.",
        tools=[pay],
    )
    async with (
        Runs(store, agent) as runs,
        serving(app_for(runs, show=Show(arguments=True))) as server,
        agui_client(server.url + "/agui") as turn,
    ):
        await turn("Hi")
        await turn("Pay", leave="TEXT_MESSAGE_CONTENT")
        await turn(leave="TEXT_MESSAGE_CONTENT")
        go_on.set()
        state = await turn()
        assert [each[1] for each in outline(state) if each[1]][:3] == ["Hi", "Hello.", "Pay"]
        assert "".join(each[1] for each in outline(state)[3:]) == "First half, second half."
        state = await turn(resume=[decide("x", approved=True), decide("y", approved=False)])
        assert not only(state["events"], "MESSAGES_SNAPSHOT")
        assert outline(state)[-1] == ("assistant", "Paid one.")
        assert sorted(each[1] for each in outline(state) if each[0] == "tool") == ["denied", "ok"]
        assert not problems(caplog)
        edit = replacing(state["messages"][2], content="Never mind")
        assert (await turn(add=[edit], keep=2))["events"][-1]["code"] == "RequestRejected"
        state = await turn()
    assert [each[1] for each in outline(state)] == ["Hi", "Hello.", "Never mind", "Mended."]
    assert len(model.requests[-1]["messages"]) == 3


async def served(runs, request, **options):
    request = RunAgentInput.model_validate(request)
    return await events_of(AGUIResponse(runs, request, conversation="c", **options))


async def test_a_client_that_attaches_to_a_running_turn_gets_each_word_once(store):
    asked = anyio.Event()
    go_on = anyio.Event()

    async def hold():
        asked.set()
        await go_on.wait()

    async def look() -> str:
        return "seen"

    agent, _ = scripted(["One.", call("look")], Reply("Two", hold, "."), tools=[look])
    async with Runs(store, agent) as runs, serving(app_for(runs)) as server:
        await runs.start("c", "Go")
        await asked.wait()
        async with server.http.post("/agui", json=body()) as response:
            events = await read_events(response, until="TOOL_CALL_RESULT")
            go_on.set()
            events += await read_events(response)
    [snapshot] = only(events, "MESSAGES_SNAPSHOT")
    assert [message["content"] for message in snapshot["messages"]] == ["Go"]
    assert "".join(each["delta"] for each in only(events, "TEXT_MESSAGE_CONTENT")) == "One.Two."


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_denial_that_leaves_a_call_waiting_ends_with_its_interrupt(store):
    agent, _ = scripted([payment("x"), payment("y")], tools=[pay])
    async with Runs(store, agent) as runs:
        await served(runs, body(user("Pay", id="u")))
        events = await served(runs, body(user("Pay", id="u"), resume=[decide("x", approved=False)]))
    assert [each["id"] for each in events[-1]["outcome"]["interrupts"]] == ["y"]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_worker_gets_the_state_and_an_answer_can_come_with_a_message(store):
    @tool
    async def add(ctx: Context[dict]) -> dict:
        return {"count": ctx.deps["count"] + 1}

    @tool(external=True)
    async def pick() -> str: ...

    steps = call("add"), {**call("pick"), "id": "x"}, "Teal."
    agent, model = scripted(*steps, tools=[add, pick])

    async def run(id, conversation):
        await agent.run(conversation=conversation, deps=shared_state(conversation, ["add"]))

    options = {"accept": ["state"], "state_tools": ["add"], "browser_tools": ["pick"]}
    answer = {"role": "tool", "toolCallId": "x", "content": "teal"}
    async with Runs(store, run) as runs:
        events = await served(runs, body(user("Add", id="u"), state={"count": 1}), **options)
        assert only(events, "STATE_SNAPSHOT")[0]["snapshot"] == {"count": 2}
        messages = user("Add", id="u"), answer, user("And then?")
        events = await served(runs, body(*messages, state={"count": 2}), **options)
    assert events[-1]["outcome"] == {"type": "success"}
    assert contents(model.requests[2]) == ["teal"] and "And then?" in json.dumps(model.requests[2])


async def test_state_that_changes_during_a_pause_comes_with_the_approval(store):
    agent, model = scripted(["Before.", payment("x")], "After.", tools=[pay])
    asked = user("Pay", id="u")
    async with Runs(store, agent) as runs:
        await served(runs, body(asked, state={"tab": "cart"}), accept=["state"])
        request = body(asked, state={"tab": "orders"}, resume=[decide("x", approved=True)])
        events = await served(runs, request, accept=["state"])
    assert [each["delta"] for each in only(events, "TEXT_MESSAGE_CONTENT")] == ["After."]
    assert "orders" in str(model.requests[1]["messages"][-1]) and len(model.requests) == 2


@pytest.mark.slow
async def test_the_same_routes_serve_temporals_runs(store):
    from temporalio.client import Client

    from fanloop import temporal

    agent, model = scripted(["Before.", payment("x")], "After.", "Again.", tools=[pay])
    client = await Client.connect(address("FANLOOP_TEST_TEMPORAL"))
    async with (
        temporal.Runs(client, store, uuid4().hex, agent) as runs,
        serving(app_for(runs)) as server,
    ):
        first = await post(server.http, prompt="Go", until="text_delta")
        async with server.http.get("/", headers=after(first)) as response:
            assert (await read_events(response))[-1]["outcome"] == "paused"
        assert text_of(await post(server.http, approvals={"x": True})) == "After."
        [history] = only(await post(server.http, "/agui", **body()), "MESSAGES_SNAPSHOT")
        events = await post(server.http, "/agui", **body(replacing(history["messages"][0])))
    assert only(events, "TEXT_MESSAGE_CONTENT")[0]["delta"] == "Again."
    assert len(model.requests[-1]["messages"]) == 1


async def test_a_message_that_comes_twice_with_an_answer_is_said_once(store):
    @tool(external=True)
    async def pick() -> str: ...

    agent, model = scripted({**call("pick"), "id": "x"}, "Teal.", "Again.", tools=[pick])
    asked = user("Pick", id="u")
    request = body(asked, {"role": "tool", "toolCallId": "x", "content": "teal"}, user("And then?"))
    async with Runs(store, agent) as runs:
        await served(runs, body(asked), browser_tools=["pick"])
        for _ in range(2):
            events = await served(runs, request, browser_tools=["pick"])
            assert events[-1]["outcome"] == {"type": "success"}
    assert json.dumps(model.requests[-1]).count("And then?") == 1 and len(model.requests) == 2


async def test_a_response_gives_the_turn_that_it_starts_a_priority_and_a_tenant(store):
    agent, _ = scripted("A.", "B.")
    async with Runs(store, agent) as runs:
        app = app_for(runs, priority=2, tenant="acme")

        @app.post("/urgent")
        async def urgent():
            return SSEResponse(runs, "Hi.", conversation="sse", priority=1, tenant="zeta")

        async with AsyncClient(transport=ASGITransport(app), base_url="http://test") as http:
            await http.post("/urgent")
            await http.post("/agui", json=body(user("Hi.")))
        lanes = {(await store.turns.read(each.id)).lane for each in await store.list()}
    assert lanes == {(1, "zeta"), (2, "acme")}


async def test_a_priority_that_a_response_cannot_use_is_refused(store):
    with pytest.raises(TypeError, match="whole number"):
        SSEResponse(Runs(store, None), "Hi.", conversation="c", priority="high")
    with pytest.raises(TypeError, match=r"agent\.replace"):
        SSEResponse(scripted()[0], "Hi.", tenant="acme")
