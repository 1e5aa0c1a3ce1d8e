"""What reaches a browser, in either protocol."""

import json
import re
import typing

import httpx2
import pytest
from ag_ui.core import RunAgentInput
from cache_support import at_a_limit, with_a_long_call, with_a_miss
from support import on_a_virtual_clock, scripted
from web_support import CITED, FOUND, SEARCH, WEB_SEARCH, events_of, only

from fanloop import Context, Conversation, Event, ToolError, tool
from fanloop.testing import Failure, Reply, call, thinking
from fanloop.web import AGUIResponse, Show, SSEResponse


@tool
async def look(ctx: Context, query: str) -> str:
    ctx.progress({"step": "SECRET_progress"})
    return "SECRET_result"


@tool
async def fail() -> str:
    raise ToolError("SECRET_error")


@tool
async def crash() -> str:
    raise RuntimeError("SECRET_exception")


@tool(approval=True)
async def pay(to: str) -> str:
    return "paid"


def whole_reply(*parts):
    return Reply(*parts, delta_size=1000)


def busy_reply(*more):
    return whole_reply(
        thinking("SECRET_thinking"),
        call("look", query="SECRET_argument"),
        call("fail"),
        call("crash"),
        *more,
    )


async def served(protocol, agent, show, conversation=None):
    conversation = conversation or Conversation()
    if protocol == "sse":
        response = SSEResponse(agent, "hi", conversation=conversation, show=show)
    else:
        request = RunAgentInput(
            thread_id="t", run_id="r", messages=[{"id": "u", "role": "user", "content": "hi"}]
        )
        response = AGUIResponse(agent, request, conversation=conversation, show=show)
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(response), trust_env=False
    ) as client:
        return (await client.post("http://app.invalid/")).text


def secrets(stream):
    return set(re.findall(r"SECRET_([a-z]+)", stream))


@pytest.mark.parametrize("protocol", ["sse", "agui"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, set()),
        ({"arguments": True}, {"argument", "pending"}),
        ({"arguments": ["pay"]}, {"pending"}),
        ({"results": ["look", "fail"]}, {"result"}),
        ({"progress": True}, {"progress"}),
        ({"progress": ["pay"], "results": ["pay"], "errors": ["look"], "usage": True}, set()),
        ({"errors": True}, {"error"}),
        ({"thinking": True}, {"thinking"}),
        ({"subagent_text": True}, {"words"}),
    ],
)
async def test_each_setting_shows_its_own_kind_and_no_other(protocol, nested, settings, shown):
    tools, pending = [look, fail, crash], call("pay", to="SECRET_pending")
    if nested:
        inner, _ = scripted(busy_reply(), whole_reply("SECRET_words"), tools=tools)
        middle, _ = scripted(
            call("inner", task="go"), "Done.", tools=[inner.as_tool("inner", "Helps.")]
        )
        agent, _ = scripted(
            call("middle", task="go"),
            whole_reply(pending),
            tools=[middle.as_tool("middle", "Helps."), pay],
        )
    else:
        agent, _ = scripted(busy_reply(pending), tools=[*tools, pay])
    stream = await served(protocol, agent, Show(**settings) if settings else None)
    assert secrets(stream) == (shown if nested else shown - {"words"})
    assert all(f'"{name}"' in stream for name in ("look", "fail", "crash", "pay"))
    assert (
        ("_tokens" in stream)
        == ("claude-" in stream or "Tokens" in stream)
        == ("usage" in settings)
    )


@pytest.mark.parametrize("protocol", ["sse", "agui"])
@pytest.mark.parametrize("allowed", [False, True])
async def test_a_summary_and_the_cause_of_a_failure_are_shown_only_when_allowed(protocol, allowed):
    history = [{"role": role, "content": "words " * 200} for role in ("user", "assistant") * 4]
    too_long = Failure(400, message="prompt is too long: 9 tokens > 8 maximum")
    agent, _ = scripted(too_long, "SECRET_summary", Failure(401, message="SECRET_cause"))
    stream = await served(
        protocol,
        agent,
        Show(summaries=allowed, errors=allowed),
        Conversation.from_messages(history),
    )
    assert "history_compacted" in stream and "RequestRejected" in stream
    assert secrets(stream) == ({"summary", "cause"} if allowed else set())


async def test_the_message_of_an_unexpected_exception_is_never_shown():
    async def broken(request, next):
        raise KeyError("SECRET_bug")

    stream = await served("sse", scripted(model_middleware=[broken])[0], Show(errors=True))
    assert json.loads(stream.rpartition("data: ")[2])["error"] == "KeyError" and not secrets(stream)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, set()),
        ({"arguments": True}, {"argument", "pending", "query"}),
        ({"arguments": ["web_search"], "errors": ["look"]}, {"query"}),
        ({"results": ["look", "fail"]}, {"result"}),
        ({"errors": True}, {"error"}),
        ({"thinking": True}, {"thinking"}),
        ({"citations": True}, set()),
        ({"subagent_text": True}, {"words"}),
        ({"subagent_text": True, "citations": True}, {"words", "quote"}),
    ],
)
async def test_a_transcript_shows_what_the_events_did(anyio_backend, depth, settings, shown):
    last = whole_reply(SEARCH, FOUND, CITED, "SECRET_words", call("pay", to="SECRET_pending"))
    agent, _ = scripted(busy_reply(), last, tools=[look, fail, crash, pay, WEB_SEARCH])
    for _ in range(depth):
        agent, _ = scripted(call("inner", task="go"), tools=[agent.as_tool("inner", "Helps.")])
    if not depth:
        shown = shown | {"words"} | ({"quote"} if "citations" in settings else set())
    show = Show(**settings)
    conversation = Conversation()
    stream = await served("sse", agent, show, conversation)
    snapshot = show.snapshot(conversation)
    connect = RunAgentInput(thread_id="t", run_id="r", messages=[])
    history = await events_of(AGUIResponse(agent, connect, conversation=conversation, show=show))
    assert secrets(stream) == secrets(json.dumps(snapshot)) == shown >= secrets(str(history))
    assert (snapshot["status"], snapshot["pending"][0]["via"]) == ("paused", ["inner"] * depth)


async def test_a_transcript_has_the_users_words_and_not_what_the_server_added():
    @tool
    async def delegate() -> str:
        return (await scripted("Fine.")[0].run("SECRET_task")).text

    source = {"type": "text", "media_type": "text/plain", "data": "SECRET_document"}
    agent, _ = scripted(call("delegate"), "Done.", tools=[delegate])
    result = await agent.run(["Hello", {"type": "document", "source": source}])
    items = Show(subagent_text=True).transcript(result.conversation.transcript())
    assert items[0]["text"] == "Hello" and items[2]["subagent"][0]["text"] == "Fine."
    assert not secrets(json.dumps(items))


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({"usage": True}, set()), ({"cost": True}, {"usd"}), ({"errors": True}, {"request_id"})],
)
async def test_a_requests_cost_and_id_are_shown_only_when_allowed(settings, fields):
    events = await events_of(SSEResponse(scripted("Hello.")[0], "hi", show=Show(**settings)))
    assert only(events, "request_finished")[0].keys() & {"usd", "request_id"} == fields


def test_every_type_of_event_has_been_given_a_view():
    blanks = {"pending": (), "event": None}
    everything = Show(arguments=True, progress=True, thinking=True, citations=True, cost=True)
    for kind in typing.get_args(Event):
        event = kind(
            **{name: blanks.get(name, 0) for name in kind.__struct_fields__ if name != "type"}
        )
        if event.type != "subagent_event":
            assert everything.view(event)["type"] == event.type


def test_one_name_in_place_of_a_list_is_refused():
    with pytest.raises(TypeError, match=r"\['look_up'\]"):
        Show(results="look_up")


@pytest.mark.parametrize("value", [None, [print], iter(["weather"])])
def test_a_setting_that_holds_no_names_is_refused_at_once(value):
    with pytest.raises(TypeError, match="list of tool names"):
        Show(arguments=value)


def data_of(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")]


@on_a_virtual_clock
async def test_the_parts_of_a_round_that_a_browser_gets_include_the_queue():
    views = data_of(await served("sse", at_a_limit()[0], None))
    request, round = (
        [view for view in views if view["type"] == kind][-1]
        for kind in ("request_started", "round_finished")
    )
    assert request["queued"] == round["queued"] > 0
    parts = [round[name] for name in ("queued", "first_token", "streaming", "tool_wait")]
    assert sum(parts) == pytest.approx(round["duration"])


@on_a_virtual_clock
@pytest.mark.parametrize("protocol", ["sse", "agui"])
@pytest.mark.parametrize("setting", ["thinking", "usage", "cost"])
async def test_refreshes_and_misses_are_shown_with_usage_or_with_cost(protocol, setting):
    show = Show(**{setting: True})
    for make, kind in ((with_a_long_call, "cache_refreshed"), (with_a_miss, "cache_missed")):
        stream = await served(protocol, make()[0], show)
        views = [view.get("value", view) for view in data_of(stream)]
        views = [view for view in views if view["type"] == kind]
        assert bool(views) == (setting != "thinking")
        for view in views:
            assert ("usd" in view) == (setting == "cost")
            assert ("usage" in view or "tokens" in view) == (setting == "usage")
