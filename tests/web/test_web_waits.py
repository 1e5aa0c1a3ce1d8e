"""Questions, handed-off calls, deadlines and edits, over both protocols and both kinds of host."""

import json
from contextlib import asynccontextmanager
from datetime import datetime
from types import SimpleNamespace

import anyio
import pydantic
import pytest
from ag_ui.core import RunAgentInput
from agui_support import agui_client, body, decide, outline, user
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from support import scripted
from web_support import events_of, only, post, problems, read_events, serving, text_of

from fanloop import Context, Conversation, Deferred, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.testing import call
from fanloop.web import AGUIResponse, Show, SSEResponse

both_hosts = pytest.mark.parametrize("owner", ["agent", "runs"])
real_server = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # uvicorn has no other
SHOW = Show(arguments=["pay"], results=True)


class Payee(pydantic.BaseModel):
    name: str


@tool(approval=True, expires_after=3600)
async def pay(euros: int, to: Payee | None = None) -> str:
    return f"Paid {euros}."


@tool(idempotent=True)
async def seats(ctx: Context) -> str:
    return f"{await ctx.ask('How many?', int, expires_after=3600)} seats"


@tool
async def book(ctx: Context) -> str:
    return f"{await ctx.ask('How many?', int)} for {await ctx.ask('For whom?')}"


@tool
async def render() -> Deferred:
    return Deferred({"job": "SECRET"}, expires_after=3600)


@tool
async def nap() -> Deferred:
    return Deferred(expires_after=0.3, default="Rested.")


def using(function, **arguments):
    return scripted(call(function.name, **arguments) | {"id": "x"}, "Done.", tools=[function])


def resolved(payload, id="x-q1"):
    return {"interruptId": id, "status": "resolved", "payload": payload}


def interrupts(events):
    return events[-1]["outcome"]["interrupts"]


def last_result(model):
    return model.requests[-1]["messages"][-1]["content"][0]["content"]


@pytest.fixture
def hosting(tmp_path):
    """Serves the conversation "c" of a store, for the signed-in user "ann"."""

    @asynccontextmanager
    async def host(agent, owner, show=SHOW):
        def respond(kind, first, **keywords):
            keywords |= {"show": show, "by": "ann"}
            if owner == "runs":
                return kind(runs, first, conversation="c", **keywords)
            return kind(agent, first, conversation=store.open("c"), **keywords)

        async def sse(prompt=None, **keywords):
            return await events_of(respond(SSEResponse, prompt, **keywords))

        async def agui(*messages, **fields):
            request = RunAgentInput.model_validate(body(*messages, **fields))
            return await events_of(respond(AGUIResponse, request))

        async def journal():
            return repr((await runs.read("c")).entries)

        app = FastAPI()

        @app.post("/")
        async def own_events(fields: dict):
            return respond(SSEResponse, fields.pop("prompt", None), **fields)

        @app.post("/agui")
        async def agui_events(request: RunAgentInput):
            return respond(AGUIResponse, request)

        async with SQLiteStore(tmp_path / "web.db") as store, Runs(store, agent) as runs:
            with anyio.fail_after(30):
                yield SimpleNamespace(sse=sse, agui=agui, journal=journal, runs=runs, app=app)

    return host


async def refusal(request):
    with pytest.raises(HTTPException) as caught:
        await request
    assert caught.value.status_code == 422
    return caught.value.detail


@both_hosts
async def test_a_question_is_seen_checked_and_answered_over_sse(hosting, owner):
    agent, model = using(seats)
    async with hosting(agent, owner, Show()) as host:
        [pause] = only(await host.sse("Go"), "run_paused")
        [asked] = pause["pending"]
        assert (asked["kind"], asked["info"]) == ("question", "How many?")
        assert asked["schema"] == {"type": "integer"} and asked["expires_at"] > pause["time"]
        assert "integer" in await refusal(host.sse(answers={"x-q1": "many"}))
        await refusal(host.sse(approvals={"x-q1": True}))
        await refusal(host.sse("And this", answers={"x-q1": 2}))
        assert text_of(await host.sse(answers={"x-q1": 2})) == "Done."
        assert "already" in await refusal(host.sse(answers={"x-q1": 3}))
        assert '"by":"ann"' in await host.journal()
    assert last_result(model) == "2 seats"


@both_hosts
async def test_a_question_is_an_interrupt_with_a_schema_and_a_deadline(hosting, owner):
    helper, model = using(seats)
    agent, _ = scripted(
        call("helper", task="Book"), "Done.", tools=[helper.as_tool("helper", "Helps.")]
    )
    async with hosting(agent, owner, Show()) as host:
        [asked] = interrupts(await host.agui(user("Go")))
        assert (asked["reason"], asked["message"]) == ("input_required", "How many?")
        assert asked["toolCallId"] == "x"
        assert asked["responseSchema"] == {"type": "integer"}
        [pending] = (await host.runs.read("c")).pending
        deadline = datetime.fromisoformat(asked["expiresAt"]).timestamp()
        assert abs(deadline - pending.expires_at) < 0.01
        await refusal(host.agui(resume=[resolved("many", asked["id"])]))
        events = await host.agui(resume=[resolved(2, asked["id"]) | {"metadata": {"by": "bob"}}])
        assert events[-1]["outcome"] == {"type": "success"}
        assert '"by":"ann"' in await host.journal() and "bob" not in await host.journal()
    assert last_result(model) == "2 seats"


@both_hosts
@pytest.mark.parametrize("protocol", ["sse", "agui"])
async def test_an_approval_can_edit_the_arguments(hosting, owner, protocol):
    agent, model = using(pay, euros=9)
    async with hosting(agent, owner) as host:

        def approve(arguments):
            if protocol == "sse":
                return host.sse(approvals={"x": True}, edits={"x": arguments})
            return host.agui(resume=[decide("x", approved=True, editedArgs=arguments)])

        [asked] = interrupts(await host.agui(user("Go")))
        schema = asked["responseSchema"]
        assert schema["properties"]["editedArgs"]["required"] == ["euros"]
        assert "Payee" in schema["$defs"]
        before = await host.journal()
        assert "euros" in await refusal(approve({"euros": "all"}))
        await refusal(approve({}))
        await refusal(approve([4]))
        await refusal(host.sse(edits={"x": {"euros": 4}}))
        assert await host.journal() == before
        events = await approve({"euros": 4})
        if protocol == "agui":
            [edited] = only(events, "MESSAGES_SNAPSHOT")[-1]["messages"][1]["toolCalls"]
            assert edited["function"]["arguments"] == '{"euros":4}'
        assert '"by":"ann"' in await host.journal()
    assert "Paid 4." in str(model.requests[-1])


async def test_hidden_arguments_have_no_schema_and_cannot_be_edited(hosting):
    async with hosting(using(pay, euros=9)[0], "agent", Show()) as host:
        events = await host.agui(user("Go"))
        assert "euros" not in json.dumps(events) and "editedArgs" not in json.dumps(events)
        edit = decide("x", approved=True, editedArgs={"euros": 4})
        assert "Show hides them" in await refusal(host.agui(resume=[edit]))


@both_hosts
async def test_a_browser_neither_sees_nor_answers_a_call_that_was_handed_off(hosting, owner):
    agent, _ = using(render)
    everything_else = Show(arguments=True, results=True, progress=True, errors=True)
    async with hosting(agent, owner, everything_else) as host:
        events = await host.sse("Go")
        await refusal(host.sse(answers={"x": "Mine."}))
        events += await host.agui(resume=[resolved("Mine.", "x")])
        events += await host.agui({"role": "tool", "toolCallId": "x", "content": "Mine."})
        assert "expiresAt" in interrupts(events)[0]
        assert "SECRET" not in json.dumps(events) and "Mine." not in await host.journal()
    async with hosting(agent, owner, Show(info=["render"])) as host:
        [waiting] = interrupts(await host.agui())
        assert waiting["metadata"]["fanloop"]["info"] == {"job": "SECRET"}


async def test_a_clients_tool_of_the_same_name_does_not_answer_a_call_that_was_handed_off():
    conversation = Conversation()
    await using(render)[0].run("Go", conversation=conversation)
    answer = {"role": "tool", "toolCallId": "x", "content": "Mine."}
    request = body(answer, tools=[{"name": "render", "description": "Renders."}])
    response = AGUIResponse(
        scripted("Done.")[0],
        RunAgentInput.model_validate(request),
        conversation=conversation,
        accept=["tools"],
    )
    assert interrupts(await events_of(response))[0]["id"] == "x"
    assert "Mine." not in repr(conversation.entries)


@pytest.mark.slow
@real_server
@both_hosts
async def test_the_real_client_cancels_an_expired_interrupt_and_gets_the_default(hosting, owner):
    agent, model = using(nap)
    async with (
        hosting(agent, owner) as host,
        serving(host.app) as server,
        agui_client(f"{server.url}/agui") as turn,
    ):
        await turn("Go")
        await anyio.sleep(0.4)
        while owner == "runs" and len(model.requests) < 2:  # a worker wakes the turn by itself
            await anyio.sleep(0.01)
        state = await turn(resume=[{"interruptId": "x", "status": "cancelled"}])
    assert outline(state)[-2:] == [("tool", "Rested."), ("assistant", "Done.")]
    assert last_result(model) == "Rested."


@pytest.mark.slow
@real_server
async def test_the_real_client_answers_a_tool_that_keeps_its_run(hosting):
    agent, _ = using(book)
    async with (
        hosting(agent, "runs") as host,
        serving(host.app) as server,
        agui_client(f"{server.url}/agui") as turn,
    ):
        assert (await turn("Go"))["interrupts"][0]["message"] == "How many?"
        assert (await turn(resume=[resolved(2)]))["interrupts"][0]["message"] == "For whom?"
        assert (await turn(fresh=True))["interrupts"][0]["message"] == "For whom?"
        state = await turn(resume=[resolved("Ann", "x-q2")])
    assert outline(state) == [
        ("user", "Go"),
        ("assistant", "", "book{}"),
        ("tool", "2 for Ann"),
        ("assistant", "Done."),
    ]


async def test_a_message_that_cancels_a_held_question_steers_its_turn(hosting):
    agent, model = using(book)
    async with hosting(agent, "runs") as host:
        await host.agui(user("Go"))
        made = {"id": "x", "type": "function", "function": {"name": "book", "arguments": "{}"}}
        events = await host.agui(
            {"role": "assistant", "toolCalls": [made]},
            user("Forget it"),
            resume=[{"interruptId": "x-q1", "status": "cancelled"}],
        )
    assert events[-1]["outcome"] == {"type": "success"}
    assert "Denied" in last_result(model) and "Forget it" in str(model.requests[-1])


async def test_a_held_question_that_a_request_leaves_open_is_asked_again(hosting):
    calls = [call("book") | {"id": id} for id in "xy"]
    agent, _ = scripted(calls, "Done.", tools=[book])
    async with hosting(agent, "runs") as host:
        asked = []
        events = await host.agui(user("Go"))
        while events[-1]["outcome"]["type"] == "interrupt":
            first = interrupts(events)[0]
            asked.append(first["id"])
            value = 2 if first["message"] == "How many?" else "Ann"
            events = await host.agui(resume=[resolved(value, first["id"])])
    assert sorted(asked) == ["x-q1", "x-q2", "y-q1", "y-q2"]


@real_server
async def test_a_tool_that_keeps_its_run_is_answered_over_sse(hosting):
    agent, model = using(book)
    async with hosting(agent, "runs") as host, serving(host.app) as server:
        await post(server.http, until="calls_pending", prompt="Go")
        events = await post(server.http, until="calls_pending", answers={"x-q1": 2})
        assert events[-1]["pending"][0]["info"] == "For whom?"
        assert text_of(await post(server.http, answers={"x-q2": "Ann"})) == "Done."
    assert last_result(model) == "2 for Ann"


@real_server
async def test_an_owned_run_in_memory_takes_an_answer_while_its_stream_is_open():
    agent, model = using(book)
    conversation = Conversation()
    app = FastAPI()

    @app.post("/")
    async def route(fields: dict):
        return SSEResponse(agent, conversation=conversation, **fields)

    async with serving(app) as server, server.http.post("/", json={"prompt": "Go"}) as stream:
        for answers in ({"x-q1": 2}, {"x-q2": "Ann"}):
            await read_events(stream, until="calls_pending")
            async with server.http.post("/", json={"answers": answers}) as response:
                assert response.status == 204
        assert text_of(await read_events(stream)) == "Done."
    assert last_result(model) == "2 for Ann"


@pytest.mark.parametrize("protocol", ["sse", "agui"])
async def test_a_question_that_no_request_could_answer_is_declined(hosting, protocol, caplog):
    agent, model = using(book)
    async with hosting(agent, "agent") as host:
        await (host.sse("Go") if protocol == "sse" else host.agui(user("Go")))
    assert "cannot be answered" in last_result(model)
    [logged] = problems(caplog)
    assert "idempotent" in logged
