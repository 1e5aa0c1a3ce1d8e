"""AGUIResponse, as the real `@ag-ui/client` sees it, and with requests that it would not send."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pydantic
import pytest
from ag_ui.core import Event, RunAgentInput
from anyio.streams.buffered import BufferedByteReceiveStream
from fastapi import FastAPI
from support import contents, scripted
from web_support import missing, only, post, problems, program, serving

from fanloop import Context, Conversation, tool
from fanloop.testing import Failure, Fault, Reply, call, thinking
from fanloop.web import AGUIResponse, Show

ALL = Show(
    arguments=True,
    results=True,
    progress=True,
    errors=True,
    thinking=True,
    subagent_text=True,
    usage=True,
)
EVENT = pydantic.TypeAdapter(Event)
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


def app_for(agent, **options):
    app, conversation = FastAPI(), Conversation()

    @app.post("/")
    async def route(body: RunAgentInput):
        return AGUIResponse(agent, body, conversation=conversation, **options)

    return app


@asynccontextmanager
async def front_end(agent, **options):
    """Yields a function that takes one turn in the client, which must have no complaint."""
    node = program("node")
    if (
        await anyio.run_process([node, "-e", "require.resolve('@ag-ui/client')"], check=False)
    ).returncode:
        missing("@ag-ui/client is not installed")
    script = Path(__file__).with_name("agui_client.cjs")
    async with (
        serving(app_for(agent, **options)) as server,
        await anyio.open_process([node, script, server.url], stderr=None) as process,
    ):
        lines = BufferedByteReceiveStream(process.stdout)

        async def turn(say=None, **step):
            step = {"add": [{"role": "user", "content": say}]} | step if say else step
            await process.stdin.send(json.dumps(step).encode() + b"\n")
            state = json.loads(await lines.receive_until(b"\n", 10**7))
            assert state["complaints"] == []
            assert not any(EVENT.validate_python(event).model_extra for event in state["events"])
            return state

        turn.server = server
        yield turn


def outline(state):
    return [
        (
            message["role"],
            message.get("content") or "",
            *(
                each["function"]["name"] + each["function"]["arguments"]
                for each in message.get("toolCalls", ())
            ),
        )
        for message in state["messages"]
    ]


def decide(call_id, **payload):
    return {"interruptId": call_id, "status": "resolved", "payload": payload}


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


def body(*messages, **fields):
    numbered = [{"id": str(n), **message} for n, message in enumerate(messages)]
    return {"threadId": "t", "runId": "r", "messages": numbered, **fields}


def user(content):
    return {"role": "user", "content": content}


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
        body(user(image(type="file", value="file_of_another_user"))),
        body(resume=[decide("x", approved="false")]),
        body(resume=[decide("x")]),
        body(resume=[decide("x", approved=True, editedArgs={"euros": 0})]),
    ],
)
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
