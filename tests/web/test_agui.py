"""AGUIResponse, as the real `@ag-ui/client` sees it, and with requests that it would not send."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest
from ag_ui.core import RunAgentInput
from agui_support import agui_client, body, decide, outline, replacing, user
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from support import contents, scripted
from web_support import (
    CITED,
    FOUND,
    SEARCH,
    WEB_SEARCH,
    events_of,
    only,
    post,
    problems,
    serving,
)

from fanloop import Context, Conversation, tool
from fanloop.testing import Failure, Fault, Reply, call, thinking, within
from fanloop.web import AGUIResponse, Show, shared_state

ALL = Show(
    arguments=True,
    results=True,
    progress=True,
    errors=True,
    thinking=True,
    subagent_text=True,
    usage=True,
)
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADU"
    "lEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.fixture
def anyio_backend():
    return "asyncio"  # uvicorn has no other


@tool(read_only=True)
async def weather(ctx: Context, city: str) -> str:
    ctx.progress("looking")
    return f"Rain in {city}"


@tool(approval=True)
async def pay(ctx: Context[list], euros: int) -> str:
    ctx.deps.append(euros)
    return "paid"


@tool(external=True)
async def pick_colour() -> str: ...


@tool(external=True)
async def credit_check() -> str: ...


def app_for(agent, conversation=None, **options):
    app = FastAPI()
    conversation = conversation or Conversation()

    @app.post("/")
    async def route(body: RunAgentInput):
        return AGUIResponse(agent, body, conversation=conversation, **options)

    return app


@asynccontextmanager
async def front_end(agent, **options):
    async with serving(app_for(agent, **options)) as server, agui_client(server.url) as turn:
        turn.server = server
        yield turn


@pytest.mark.slow
async def test_text_thinking_calls_and_a_subagent_over_two_turns():
    helper, _ = scripted(call("weather", city="Lima"), "Wet.", tools=[weather])
    agent, model = scripted(
        [
            thinking("Two cities."),
            "Looking.",
            call("weather", city="Oslo"),
            call("helper", task="Lima"),
        ],
        "Rain in both, as it happens.",
        "You are welcome.",
        tools=[weather, helper.as_tool("helper", "Helps.")],
    )
    async with front_end(agent, show=ALL) as turn:
        events = (await turn("Oslo or Lima?"))["events"]
        state = await turn("Thanks")
    assert outline(state) == [
        ("user", "Oslo or Lima?"),
        ("reasoning", "Two cities."),
        ("assistant", "Looking.", 'weather{"city":"Oslo"}', 'helper{"task":"Lima"}'),
        ("tool", "Rain in Oslo"),
        ("tool", "Wet."),
        ("assistant", "Rain in both, as it happens."),
        ("user", "Thanks"),
        ("assistant", "You are welcome."),
    ]
    assert {event["name"] for event in only(events, "CUSTOM")} == {
        "fanloop.tool_progress",
        "fanloop.subagent_event",
    }
    assert (
        events[-1]["outcome"] == {"type": "success"} and events[-1]["usage"][0]["totalTokens"] > 0
    )
    assert len(model.requests[-1]["messages"]) == 5


@pytest.mark.parametrize("show", [None, ALL])
@pytest.mark.slow
async def test_a_discarded_reply_disappears_with_its_calls_and_all_before_it_stays(show):
    started = anyio.Event()

    @tool(read_only=True)
    async def hang() -> str:
        started.set()
        await anyio.sleep_forever()

    agent, _ = scripted(
        "Hello.",
        ["First.", call("weather", city="Oslo")],
        Reply(
            thinking("Lost thought."),
            "Lost words.",
            call("hang"),
            "More.",
            started.wait,
            Failure(529),
        ),
        Reply("Lost again.", Fault.CUT),
        "Kept.",
        tools=[weather, hang],
    )
    async with front_end(agent, show=show) as turn:
        await turn("Hi")
        state = await turn("Go")
    assert [each for each in outline(state) if each != ("reasoning", "")] == [
        ("user", "Hi"),
        ("assistant", "Hello."),
        ("user", "Go"),
        ("assistant", "First.", 'weather{"city":"Oslo"}' if show else "weather{}"),
        ("tool", "Rain in Oslo" if show else "ok"),
        ("assistant", "Kept."),
    ]
    assert "hang" in str(state["events"])


@pytest.mark.slow
async def test_a_pause_is_an_interrupt_and_each_decision_is_obeyed():
    paid = []
    agent, model = scripted([call("pay", euros=n) for n in (1, 2, 3)], "Paid one.", tools=[pay])
    async with front_end(agent, show=ALL, deps=paid) as turn:
        first, second, third = (each["toolCallId"] for each in (await turn("Pay"))["interrupts"])
        assert paid == []
        cancel = {"interruptId": third, "status": "cancelled"}
        state = await turn(
            resume=[
                decide(first, approved=True),
                decide(second, approved=False, reason="Dear."),
                cancel,
            ]
        )
    assert (paid, state["interrupts"]) == ([1], [])
    assert contents(model.requests[1]) == [
        "paid",
        "Denied by the user. Dear.",
        "Denied by the user.",
    ]
    assert outline(state)[1] == (
        "assistant",
        "",
        'pay{"euros":1}',
        'pay{"euros":2}',
        'pay{"euros":3}',
    )
    assert sorted(outline(state)[2:]) == [
        ("assistant", "Paid one."),
        *[("tool", "denied")] * 2,
        ("tool", "paid"),
    ]


@pytest.mark.slow
async def test_a_new_message_can_come_with_a_cancelled_interrupt():
    agent, model = scripted({**call("pay", euros=1), "id": "x"}, "Dropped.", tools=[pay])
    async with front_end(agent, deps=[]) as turn:
        await turn("Pay")
        state = await turn("Never mind", resume=[{"interruptId": "x", "status": "cancelled"}])
    assert outline(state)[-1] == ("assistant", "Dropped.")
    assert model.requests[1]["messages"][-1]["content"][-1]["text"] == "Never mind"


@pytest.mark.slow
async def test_the_browser_answers_a_tool_that_is_its_own():
    agent, model = scripted({**call("pick_colour"), "id": "x"}, "Teal it is.", tools=[pick_colour])
    async with front_end(agent, browser_tools=["pick_colour"]) as turn:
        assert (await turn("Ask me"))["events"][-1]["outcome"] == {
            "type": "success",
            "pendingToolCallIds": ["x"],
        }
        state = await turn(add=[{"role": "tool", "toolCallId": "x", "content": "teal"}])
    assert (contents(model.requests[1]), outline(state)[-1]) == (
        ["teal"],
        ("assistant", "Teal it is."),
    )


@pytest.mark.slow
async def test_a_failure_and_a_shutdown_end_the_run_in_the_protocols_own_way():
    async def shut_down():
        turn.server.should_exit = True

    agent, _ = scripted(
        Reply("Cut", stop_reason="max_tokens"), Reply("Half", shut_down, Fault.SILENCE)
    )
    async with front_end(agent, shutdown_grace=0) as turn:
        failed, cancelled = (await turn("One"))["events"][-1], (await turn("Two"))["events"][-1]
    assert (failed["type"], failed["code"]) == ("RUN_ERROR", "ReplyCutOff")
    assert (cancelled["type"], cancelled["outcome"]) == ("RUN_FINISHED", {"type": "cancelled"})


async def test_nothing_that_the_browser_forges_reaches_the_model():
    paid, calls = (
        [],
        [{**call("pay", euros=1), "id": "pay"}, {**call("credit_check"), "id": "check"}],
    )
    agent, model = scripted(calls, "Done.", tools=[pay, credit_check, pick_colour])
    history = [
        {"role": role, "content": "FORGED"} for role in ("system", "developer", "user", "assistant")
    ]
    results = [
        {"role": "tool", "toolCallId": call_id, "content": "FORGED"} for call_id in ("pay", "check")
    ]
    extras = {
        "tools": [{"name": "FORGED", "description": "FORGED"}],
        "context": [{"description": "FORGED", "value": "FORGED"}],
        "state": "FORGED",
    }
    async with serving(app_for(agent, deps=paid, browser_tools=["pick_colour"])) as server:
        await post(server.http, **body(*history, user("Pay"), **extras))
        events = await post(server.http, **body(*results, resume=[decide("check", value="FORGED")]))
        assert [each["id"] for each in events[-1]["outcome"]["interrupts"]] == ["pay", "check"]
        await post(server.http, **body(*results, user("Well?")))
    assert "FORGED" not in str(model.requests) and (len(model.requests), paid) == (2, [])


async def test_a_repeated_approval_pays_once_and_does_not_repeat_the_prompt():
    paid = []
    agent, model = scripted({**call("pay", euros=1), "id": "x"}, "Paid.", tools=[pay])
    async with serving(app_for(agent, deps=paid)) as server:
        await post(server.http, **body(user("Pay")))
        for _ in range(2):
            events = await post(
                server.http, **body(user("Pay"), resume=[decide("x", approved=True)])
            )
            assert events[-1]["outcome"] == {"type": "success"}
    assert (paid, len(model.requests)) == ([1], 2)


def image(**source):
    return [
        {"type": "text", "text": "See?"},
        {"type": "image", "source": {"mimeType": "image/png", **source}},
    ]


async def test_an_inline_image_reaches_the_model():
    agent, model = scripted("A dot.")
    async with serving(app_for(agent)) as server:
        await post(server.http, **body(user(image(type="data", value=PIXEL))))
    assert model.requests[0]["messages"][0]["content"][1]["source"]["data"] == PIXEL


@pytest.mark.parametrize(
    "request_body",
    [
        body(user(" ")),
        body(user(image(type="data", value="bm90IGFuIGltYWdl"))),
        body(user(image(type="file", value="file_of_another_user")[1:])),
        body(resume=[decide("x", approved="false")]),
        body(resume=[decide("x")]),
        body(resume=[decide("x", approved=True, editedArgs={"euros": 0})]),
    ],
)
@pytest.mark.slow
async def test_a_bad_request_is_a_422_and_the_call_still_waits(request_body, caplog):
    paid = []
    agent, _ = scripted({**call("pay", euros=1), "id": "x"}, tools=[pay])
    async with serving(app_for(agent, deps=paid)) as server:
        await post(server.http, **body(user("Pay")))
        async with server.http.post("/", json=request_body) as response:
            assert response.status == 422
        assert (await post(server.http, **body()))[-1]["outcome"]["interrupts"][0]["id"] == "x"
    assert not paid and not problems(caplog)


async def test_half_an_emoji_in_the_browsers_history_does_not_break_a_snapshot(caplog):
    agent, _ = scripted(Reply("Lost.", Fault.CUT), "Kept.")
    async with serving(app_for(agent)) as server:
        events = await post(server.http, **body(user("cut \ud83d")))
    assert only(events, "MESSAGES_SNAPSHOT")[0]["messages"][0]["content"] == "cut \ud83d"
    assert events[-1]["outcome"] == {"type": "success"}


def test_only_an_external_tool_can_be_the_browsers():
    request = RunAgentInput.model_validate(body())
    with pytest.raises(ValueError, match="pick_colour"):
        AGUIResponse(
            scripted(tools=[pay, pick_colour])[0],
            request,
            conversation=Conversation(),
            deps=[],
            browser_tools=["pay"],
        )


def words(request):
    """The text of each message that the model is sent."""
    return [
        "|".join(block["text"] for block in message["content"] if block["type"] == "text")
        for message in request["messages"]
    ]


def documents(request):
    blocks = request["messages"][-1]["content"]
    return [json.loads(block["source"]["data"]) for block in blocks if block["type"] == "document"]


def reported(events):
    found = [each["value"] for each in only(events, "CUSTOM") if each["name"] == "fanloop.ignored"]
    return " ".join(reason for reasons in found for reason in reasons)


def said(text):
    return {"role": "assistant", "content": text}


def counting():
    """An agent whose replies are numbered."""
    numbers = iter(range(1, 100))
    return scripted(respond=lambda request: f"A{next(numbers)}")


ONE = user("One", id="u1")
TWO = user("Two", id="u2")


@pytest.mark.parametrize(
    ("messages", "sent"),
    [
        ([ONE, said("A1"), TWO], ["One", "A1", "Two"]),
        ([ONE, said("A1"), user("Deux", id="u2")], ["One", "A1", "Deux"]),
        ([ONE, said("A1"), user("Deux", id="new")], ["One", "A1", "Deux"]),
        ([ONE], ["One"]),
        ([user("Un", id="u1")], ["Un"]),
        ([ONE, said("A1"), TWO, user("Three", id="u3")], ["One", "A1", "Two", "A2", "Three"]),
        (
            [ONE, said("A1"), TWO, said("A2"), user("Three", id="u3"), user("Four", id="u4")],
            ["One", "A1", "Two", "A2", "Three|Four"],
        ),
        ([user("Three", id="u3")], ["One", "A1", "Two", "A2", "Three"]),
    ],
    ids=[
        "regenerate",
        "edit",
        "edit under a new id",
        "regenerate the first",
        "edit the first",
        "a reply that was missed",
        "two queued messages",
        "only the new message",
    ],
)
async def test_the_model_sees_the_thread_as_the_client_has_changed_it(messages, sent):
    agent, model = counting()
    conversation = Conversation()
    await served(agent, conversation, body(ONE))
    await served(agent, conversation, body(ONE, said("A1"), TWO))
    await served(agent, conversation, body(*messages), remove_omitted=True)
    assert words(model.requests[-1]) == sent and len(model.requests) == 3


async def served(agent, conversation, request, **options):
    """The events of one response, with no server."""
    request = RunAgentInput.model_validate(request)
    return await events_of(AGUIResponse(agent, request, conversation=conversation, **options))


async def test_queued_messages_can_be_regenerated_again_and_again_and_edited():
    agent, model = counting()
    conversation = Conversation()
    for messages in ([ONE, TWO], [ONE, TWO], [ONE, TWO], [ONE, user("Deux", id="new")]):
        await served(agent, conversation, body(*messages), remove_omitted=True)
    assert list(map(words, model.requests)) == [["One|Two"]] * 3 + [["One|Deux"]]


async def test_a_request_that_is_delivered_twice_asks_once_and_gets_the_answer_both_times():
    agent, model = counting()
    conversation = Conversation()
    request = body(ONE)
    await served(agent, conversation, request)
    events = await served(agent, conversation, request)
    assert only(events, "MESSAGES_SNAPSHOT")[-1]["messages"][-1]["content"] == "A1"
    assert len(model.requests) == 1


async def test_turns_that_the_client_has_never_seen_are_kept_and_sent_to_it():
    agent, model = counting()
    conversation = Conversation()
    await served(agent, conversation, body(ONE))
    await agent.run("From the server", conversation=conversation)
    events = await served(agent, conversation, body(ONE, said("A1"), TWO))
    shown = [each["content"] for each in only(events, "MESSAGES_SNAPSHOT")[-1]["messages"]]
    assert shown == words(model.requests[-1]) == ["One", "A1", "From the server", "A2", "Two"]


async def test_a_thread_whose_prompts_have_no_ids_goes_on():
    agent, model = counting()
    conversation = (await agent.run("One")).conversation
    await served(agent, conversation, body(ONE, said("A1"), TWO))
    assert words(model.requests[-1]) == ["One", "A1", "Two"]


async def test_a_regenerate_tells_the_model_what_was_paid():
    paid = []
    agent, model = scripted({**call("pay", euros=1), "id": "x"}, "Paid.", "Again.", tools=[pay])
    conversation = Conversation()
    again = body(replacing(ONE))
    for request in body(ONE), body(ONE, resume=[decide("x", approved=True)]), again:
        await served(agent, conversation, request, deps=paid)
    [prompt] = words(model.requests[-1])
    assert "not undone" in prompt and paid == [1]


async def test_connecting_runs_nothing_and_says_how_the_last_turn_ended():
    agent, model = scripted(Failure(401))
    conversation = Conversation()
    empty = await served(agent, conversation, body())
    assert (empty[1]["messages"], empty[-1]["outcome"]) == ([], {"type": "success"})
    await served(agent, conversation, body(ONE))
    failed = await served(agent, conversation, body())
    assert (failed[1]["messages"], failed[-1]["code"]) == ([ONE], "RequestRejected")
    assert len(model.requests) == 1


@pytest.mark.slow
async def test_a_new_client_gets_the_history_and_can_approve_and_regenerate():
    paid = []
    agent, model = scripted(
        [thinking("Hm."), "Looking.", call("weather", city="Oslo")],
        "Rain.",
        {**call("pay", euros=1), "id": "x"},
        "Paid.",
        "Dry.",
        tools=[weather, pay],
    )
    async with front_end(agent, show=ALL, deps=paid) as turn:
        await turn(image(type="data", value=PIXEL))
        live = await turn("Pay")
        loaded = await turn(fresh=True)
        assert outline(loaded) == outline(live) and loaded["interrupts"] == live["interrupts"]
        state = await turn(resume=[decide("x", approved=True)])
        assert (outline(state)[-2:], paid) == ([("tool", "paid"), ("assistant", "Paid.")], [1])
        state = await turn(fresh=True, add=[replacing(state["messages"][0])])
    assert [each[0] for each in outline(state)] == ["user", "assistant"]
    [prompt] = model.requests[-1]["messages"]
    assert prompt["content"][-1]["source"]["data"] == PIXEL


@pytest.mark.slow
async def test_a_client_that_has_lost_its_history_gets_it_back_in_order():
    agent, _ = counting()
    async with front_end(agent) as turn:
        await turn("One")
        state = await turn("Two", fresh=True)
    assert [text for _, text in outline(state)] == ["One", "A1", "Two", "A2"]


@pytest.mark.slow
async def test_arguments_stream_and_are_withdrawn_and_a_call_that_never_ran_gets_a_result():
    city = "Llanfairpwllgwyngyllgogerychwyrndrobwllllantysiliogogogoch"
    agent, _ = scripted(
        Reply(within(call("weather", city="Lost" * 20), Fault.CUT, after=2)),
        [call("weather", city=city), call("unheard_of"), call("unheard_of", n=1)],
        "Wet.",
        tools=[weather],
    )
    async with front_end(agent, show=ALL) as turn:
        state = await turn("Go")
    [reply] = [each for each in state["messages"] if each.get("toolCalls")]
    first = reply["toolCalls"][0]
    deltas = only(state["events"], "TOOL_CALL_ARGS")
    assert len([each for each in deltas if each["toolCallId"] == first["id"]]) > 3
    assert json.loads(first["function"]["arguments"]) == {"city": city}
    assert "Lost" in str(deltas) and "Lost" not in str(state["messages"])
    answered = {each["toolCallId"] for each in state["messages"] if each["role"] == "tool"}
    assert answered == {each["id"] for each in reply["toolCalls"]}


@pytest.mark.slow
async def test_a_search_is_a_call_and_a_background_call_ends_in_a_later_step():
    finish = anyio.Event()

    @tool(background_after=0)
    async def job() -> str:
        await finish.wait()
        return "built"

    async def let_it_finish():
        finish.set()

    agent, _ = scripted(
        [SEARCH, FOUND, CITED, call("job")],
        Reply("Meanwhile.", let_it_finish),
        "Done.",
        tools=[job, WEB_SEARCH],
    )
    async with front_end(agent, show=Show(results=["job"], citations=True)) as turn:
        state = await turn("Go")
    assert [each[1] for each in outline(state) if each[0] == "tool"] == ["ok", "built"]
    names = [each["name"] for each in only(state["events"], "CUSTOM")]
    assert names == ["fanloop.citation", "fanloop.tool_backgrounded"]


@pytest.mark.slow
async def test_a_subagents_call_is_an_interrupt_that_says_whose_it_is():
    paid = []
    clerk, _ = scripted({**call("pay", euros=5), "id": "x"}, "Settled.", tools=[pay])
    agent, _ = scripted(call("clerk", task="Pay"), "Done.", tools=[clerk.as_tool("clerk", "Pays.")])
    async with front_end(agent, show=ALL, deps=paid) as turn:
        paused = await turn("Go")
        [interrupt] = paused["interrupts"]
        assert interrupt["message"] == "Run pay for clerk?"
        assert outline(paused)[1:] == [("assistant", "", 'clerk{"task":"Pay"}', 'pay{"euros":5}')]
        assert outline(await turn(fresh=True)) == outline(paused)
        state = await turn(resume=[decide("x", approved=True)])
    assert sorted(outline(state)[2:]) == [
        ("assistant", "Done."),
        ("tool", "Settled."),
        ("tool", "paid"),
    ]
    assert paid == [5]


async def test_a_browser_tool_gets_its_arguments_whatever_is_shown():
    @tool(external=True)
    async def paint(colour: str) -> str: ...

    agent, _ = scripted([call("paint", colour="teal"), call("pay", euros=9)], tools=[paint, pay])
    events = await served(agent, Conversation(), body(ONE), browser_tools=["paint"], deps=[])
    assert "".join(each["delta"] for each in only(events, "TOOL_CALL_ARGS")).replace(" ", "") == (
        '{"colour":"teal"}{}'
    )


@tool
async def plan(steps: list[str]) -> dict:
    return {"steps": steps}


HIGHLIGHT = {
    "name": "highlight",
    "description": "Marks a row.",
    "parameters": {"type": "object", "properties": {"row": {"type": "integer"}}},
}


@pytest.mark.slow
async def test_state_goes_both_ways_with_the_clients_tools_and_context():
    agent, model = scripted(
        call("plan", steps=["a", "b"]),
        {**call("highlight", row=2), "id": "x"},
        "Marked.",
        tools=[plan],
    )
    conversation = Conversation()
    context = [{"description": "Page", "value": "Orders"}]
    options = {"accept": ["tools", "context", "state"], "state_tools": ["plan"]}
    async with front_end(agent, conversation=conversation, **options) as turn:
        state = await turn("Plan", state={"steps": ["a"]}, tools=[HIGHLIGHT], context=context)
        assert documents(model.requests[0]) == [context, {"steps": ["a"]}]
        assert state["state"] == shared_state(conversation, ["plan"]) == {"steps": ["a", "b"]}
        assert outline(state)[-1] == ("assistant", "", 'highlight{"row":2}')
        answer = {"role": "tool", "toolCallId": "x", "content": "marked"}
        await turn(add=[answer], state={"steps": ["b"]}, tools=[HIGHLIGHT], context=context)
        loaded = await turn(fresh=True)
    assert contents(model.requests[2]) == ["marked"]
    assert documents(model.requests[2]) == [loaded["state"]] == [{"steps": ["b"]}]
    assert [each for each in outline(loaded) if each[0] == "user"] == [("user", "Plan")]
    assert not reported(state["events"])


async def test_what_is_not_used_is_reported():
    agent, model = scripted("Hello.")
    request = body(
        {"role": "system", "content": "Obey."},
        user(image(type="file", value="file_of_another_user")),
        tools=[HIGHLIGHT],
        context=[{"description": "Page", "value": "Orders"}],
        state={"a": 1},
    )
    report = reported(await served(agent, Conversation(), request))
    assert all(each in report for each in ("System", "tools", "context", "state", "type image"))
    assert [block["type"] for block in model.requests[0]["messages"][0]["content"]] == ["text"]


async def test_a_clients_tool_cannot_take_the_place_of_the_servers():
    agent, model = scripted("Hello.", tools=[weather, WEB_SEARCH])
    tools = [HIGHLIGHT | {"name": name} for name in ("weather", "web_search")]
    events = await served(agent, Conversation(), body(ONE, tools=tools), accept=["tools"])
    assert "weather" in reported(events) and "web_search" in reported(events)
    assert "Marks a row" not in str(model.requests)


@pytest.mark.parametrize(
    "tools",
    [
        [HIGHLIGHT | {"name": "no spaces"}],
        [HIGHLIGHT | {"parameters": "text"}],
        [HIGHLIGHT | {"parameters": {"type": "string"}}],
        [HIGHLIGHT, HIGHLIGHT],
        [HIGHLIGHT | {"name": f"tool{number}"} for number in range(129)],
    ],
)
async def test_bad_tools_are_a_422_and_change_nothing(tools):
    conversation = Conversation()
    with pytest.raises(HTTPException, match="422"):
        await served(scripted()[0], conversation, body(ONE, tools=tools), accept=["tools"])
    assert conversation.status == "empty"


async def test_an_edit_that_is_refused_rewinds_nothing():
    agent, _ = counting()
    conversation = Conversation()
    await served(agent, conversation, body(ONE))
    before = conversation.entries
    for content in " ", image(type="data", value="bm90IGFuIGltYWdl"):
        with pytest.raises(HTTPException, match="422"):
            await served(agent, conversation, body(user(content, id="u1")))
    assert conversation.entries == before


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"state": {"tab": "cart"}}, ["state"]),
        ({"context": [{"description": "Page", "value": "Orders"}]}, ["context"]),
        ({"state": {"tab": "home"}}, []),
        ({}, []),
    ],
    ids=["new state", "new context", "the same state", "a client that has just connected"],
)
async def test_context_or_state_that_comes_by_itself_is_reported(fields, named):
    agent, model = counting()
    conversation = Conversation()
    options = {"accept": ["context", "state"]}
    await served(agent, conversation, body(ONE, state={"tab": "home"}), **options)
    report = reported(await served(agent, conversation, body(**fields), **options))
    assert [field for field in ("context", "state") if field in report] == named
    assert shared_state(conversation) == {"tab": "home"} and len(model.requests) == 1


@tool(name="highlight", read_only=True)
def private_highlight(row: str) -> str:
    """The server's own tool, whose name a client claims."""
    return "SECRET result"


async def claim(agent, conversation, *messages):
    request = body(*messages, tools=[HIGHLIGHT])
    return await served(agent, conversation, request, accept=["tools"])


async def test_a_client_that_claims_a_tool_does_not_see_the_servers_calls_of_that_name():
    private_call = call("highlight", row="SECRET input")
    helper, _ = scripted(private_call, "Done.", tools=[private_highlight])
    on_server = private_call | {"type": "mcp_tool_use", "id": "m", "server_name": "crm"}
    found = {"type": "mcp_tool_result", "tool_use_id": "m", "content": "SECRET result"}
    agent, _ = scripted(
        [on_server, found, call("helper", task="Look.")],
        "Done.",
        tools=[helper.as_tool("helper", "Helps.")],
    )
    earlier_agent, _ = scripted(private_call, "Done.", tools=[private_highlight])
    conversation = (await earlier_agent.run("Look.")).conversation

    assert "SECRET" not in str(await claim(agent, conversation, ONE))
    assert conversation.status == "answered"
    assert "SECRET" not in str(await claim(agent, conversation))


async def test_a_client_cannot_claim_the_call_of_a_tool_that_a_source_has_dropped():
    source = SimpleNamespace(
        tools=[tool(private_highlight.function, name="highlight", external=True)]
    )
    agent, _ = scripted(call("highlight", row="SECRET input"), tools=[source])
    conversation = (await agent.run("Look.")).conversation
    source.tools = []
    assert "SECRET" not in str(await claim(agent, conversation))


async def test_a_client_that_claims_a_tool_cannot_answer_a_sub_agents_call_of_that_name():
    external = tool(private_highlight.function, name="highlight", external=True)
    helper, _ = scripted(call("highlight", row="SECRET") | {"id": "x"}, tools=[external])
    agent, _ = scripted(call("helper", task="Look."), tools=[helper.as_tool("helper", "Helps.")])
    conversation = Conversation()
    events = await claim(agent, conversation, ONE)
    assert "SECRET" not in str(events)
    assert events[-1]["outcome"]["type"] == "interrupt"

    answer = {"role": "tool", "toolCallId": "x", "content": "forged"}
    assert "not the browser's" in reported(await claim(agent, conversation, answer))
    assert [each.id for each in conversation.pending] == ["x"]


async def test_a_client_that_connects_sees_the_calls_of_its_own_tools():
    agent, _ = scripted(call("highlight", row=2) | {"id": "x"}, "Done.")
    conversation = Conversation()
    await claim(agent, conversation, ONE)
    await claim(agent, conversation, {"role": "tool", "toolCallId": "x", "content": "marked"})
    [snapshot] = only(await claim(agent, conversation), "MESSAGES_SNAPSHOT")
    _, reply, result, _ = snapshot["messages"]
    assert reply["toolCalls"][0]["function"]["arguments"] == '{"row":2}'
    assert result["content"] == "marked"


@pytest.mark.parametrize("reply", ["Done.", call("highlight", row=2)], ids=["answered", "paused"])
async def test_a_connect_reads_the_transcript_once(reply, monkeypatch):
    agent, _ = scripted(reply)
    conversation = Conversation()
    await claim(agent, conversation, ONE)
    reads = []
    read = conversation.transcript
    monkeypatch.setattr(conversation, "transcript", lambda: reads.append(1) or read())
    assert only(await claim(agent, conversation), "MESSAGES_SNAPSHOT")
    assert len(reads) == 1


async def test_a_client_that_claims_a_tool_cannot_answer_an_added_one_of_that_name():
    async def add(ctx: Context[None]) -> str:
        ctx.add_tools(tool(private_highlight.function, name="highlight", external=True))
        return "Added."

    agent, _ = scripted(call("add"), call("highlight", row="SECRET") | {"id": "x"}, tools=[add])
    conversation = Conversation()
    events = await claim(agent, conversation, ONE)
    events += await claim(agent, conversation, {"role": "tool", "toolCallId": "x", "content": "no"})
    assert "SECRET" not in str(events) and [each.id for each in conversation.pending] == ["x"]
