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
SHOW = Show(arguments=["pay"], edits=["pay"], results=True)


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


@tool(read_only=True)
async def peek(vault: str) -> Deferred:
    return Deferred()


@tool(external=True)
async def locate() -> str: ...


def using(function, **arguments):
    return scripted(call(function.name, **arguments) | {"id": "x"}, "Done.", tools=[function])


def resolved(payload, id="x-q1"):
    return {"interruptId": id, "status": "resolved", "payload": payload}


def interrupts(events):
    return events[-1]["outcome"]["interrupts"]


def cancelled(id):
    return {"interruptId": id, "status": "cancelled"}


def ignored(events):
    found = [each for each in only(events, "CUSTOM") if each["name"] == "fanloop.ignored"]
    return " ".join(reason for each in found for reason in each["value"])


def last_result(model):
    return model.requests[-1]["messages"][-1]["content"][0]["content"]


@pytest.fixture
def hosting(tmp_path):
    """Serves the conversation "c" of a store, for the signed-in user "ann"."""

    @asynccontextmanager
    async def host(agent, owner, show=SHOW, **agui_options):
        def respond(kind, first, **keywords):
            keywords |= agui_options if kind is AGUIResponse else {}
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


@pytest.mark.parametrize("show", [Show(), Show(arguments=True)])
@pytest.mark.parametrize("protocol", ["sse", "agui"])
async def test_arguments_cannot_be_edited_unless_the_server_says_so(hosting, protocol, show):
    async with hosting(using(pay, euros=9)[0], "agent", show) as host:
        events = await host.agui(user("Go"))
        before = await host.journal()
        if protocol == "sse":
            edit = host.sse(approvals={"x": True}, edits={"x": {"euros": 900}})
        else:
            edit = host.agui(resume=[decide("x", approved=True, editedArgs={"euros": 900})])
        assert "Show.edits" in await refusal(edit)
        assert await host.journal() == before
        assert "editedArgs" not in json.dumps(events)
        assert show.arguments or "euros" not in json.dumps(events)


@pytest.mark.parametrize("edits", [True, ["pay", "send"]])
def test_only_arguments_that_are_shown_can_be_made_editable(edits):
    with pytest.raises(ValueError, match="arguments"):
        Show(arguments=["pay"], edits=edits)


@both_hosts
async def test_a_late_answer_over_agui_is_told_why_its_call_was_closed(hosting, owner):
    async with hosting(using(pay, euros=9)[0], owner) as host:
        await host.agui(user("Go"))
        await host.runs.cancel("c")
        reasons = ignored(await host.agui(resume=[decide("x", approved=True), cancelled("y")]))
    assert "x: the call was closed (Not run: " in reasons and "cancelled" in reasons
    assert "y: the call is unknown" in reasons


@both_hosts
async def test_an_answer_over_agui_is_told_that_its_call_has_expired(hosting, owner):
    @tool(approval=True, expires_after=0.001)
    async def hurry() -> str: ...

    async with hosting(using(hurry)[0], owner) as host:
        await host.agui(user("Go"))
        await anyio.sleep(0.002)
        assert "it expired" in ignored(await host.agui(resume=[decide("x", approved=True)]))


@both_hosts
async def test_a_late_result_of_a_browsers_tool_is_told_why_its_call_was_closed(hosting, owner):
    result = {"role": "tool", "toolCallId": "x", "content": "Paris"}
    async with hosting(using(locate)[0], owner, browser_tools=["locate"]) as host:
        await host.agui(user("Go"))
        await host.runs.cancel("c")
        events = await host.agui(result)
        assert "x: the call was closed (No answer came: " in ignored(events)
        history = only(events, "MESSAGES_SNAPSHOT")[-1]["messages"]
        assert not ignored(await host.agui(*history))


@both_hosts
@pytest.mark.parametrize("job", [call("render"), call("peek", vault="A")])
async def test_a_browser_cannot_cancel_a_call_that_was_handed_off(hosting, owner, job):
    calls = [job | {"id": "x"}, call("pay", euros=9) | {"id": "y"}]
    agent, _ = scripted(calls, "Done.", tools=[render, peek, pay])
    async with hosting(agent, owner) as host:
        await host.agui(user("Go"))
        events = await host.agui(resume=[cancelled("x"), decide("y", approved=True)])
        assert [each["id"] for each in interrupts(events)] == ["x"]
        assert "only the server" in ignored(events)
        assert "Paid 9." in await host.journal()


@pytest.mark.slow
@real_server
@both_hosts
async def test_the_real_client_cancels_an_interrupt_to_wait_on_for_a_job(hosting, owner):
    agent, model = using(render)
    async with (
        hosting(agent, owner) as host,
        serving(host.app) as server,
        agui_client(f"{server.url}/agui") as turn,
    ):
        await turn("Go")
        assert (await turn(resume=[cancelled("x")]))["interrupts"][0]["id"] == "x"
        state = await turn("Forget it", resume=[cancelled("x")])
    assert outline(state)[-1] == ("assistant", "Done.")
    assert ("tool", "unknown") in outline(state)
    assert "No answer came" in last_result(model)


async def test_a_subagents_job_is_not_the_browsers_for_having_its_tools_name(hosting):
    @tool(name="locate")
    async def locate_on_the_server() -> Deferred:
        return Deferred()

    helper = using(locate_on_the_server)[0].as_tool("helper", "Helps.")
    agent, _ = scripted(call("helper", task="Find"), "Done.", tools=[helper, locate])
    async with hosting(agent, "agent", browser_tools=["locate"]) as host:
        await host.agui(user("Go"))
        events = await host.agui({"role": "tool", "toolCallId": "x", "content": "Mine."})
        assert "Mine." not in await host.journal()
        assert interrupts(events)[0]["id"] == "x"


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


@pytest.mark.parametrize(("job", "arguments"), [(render, {}), (peek, {"vault": "SECRET"})])
async def test_a_clients_tool_of_the_same_name_does_not_answer_a_call_that_was_handed_off(
    job, arguments
):
    conversation = Conversation()
    await using(job, **arguments)[0].run("Go", conversation=conversation)
    answer = {"role": "tool", "toolCallId": "x", "content": "Mine."}
    request = body(answer, tools=[{"name": job.name, "description": "Works."}])
    response = AGUIResponse(
        scripted("Done.")[0],
        RunAgentInput.model_validate(request),
        conversation=conversation,
        accept=["tools"],
    )
    events = await events_of(response)
    assert "Mine." not in repr(conversation.entries) and "SECRET" not in json.dumps(events)
    assert interrupts(events)[0]["id"] == "x"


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
