"""The loop and its invariants."""

import base64
import json
import typing

import anyio
import pytest
from anthropic.types.beta import BetaStopReason
from support import (
    MODEL,
    assert_each_extends_the_last,
    contents,
    of_type,
    results,
    scripted,
    unmarked,
)

import fanloop
from fanloop import Agent, Conversation, LimitReached, tool
from fanloop.testing import Failure, Reply, call, thinking, within

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\x02\0\0\0").decode()


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def anyio_backend(request):
    return ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else request.param


async def echo(word: str):
    return word


async def test_three_calls_overlap_and_answer_in_call_order():
    done = {name: anyio.Event() for name in "abc"}

    async def step(name: str, after: str = ""):
        if after:
            await done[after].wait()
        done[name].set()
        return name

    calls = [
        call("step", name="a", after="b"),
        call("step", name="b", after="c"),
        call("step", name="c"),
    ]
    agent, model = scripted(calls, "Done.", tools=[step])
    events = []
    result = await agent.run("Go", on_event=events.append)

    assert (result.text, result.output, result.rounds) == ("Done.", "Done.", 2)
    assert [event.content for event in of_type(events, "tool_finished")] == ["c", "b", "a"]
    assert contents(model.requests[1]) == ["a", "b", "c"]
    assert [message["role"] for message in result.conversation.messages] == [
        "user",
        "assistant",
    ] * 2


async def test_run_and_stream_do_the_same():
    script = ["Looking.", {**call("echo", word="x"), "id": "one"}], "Done."
    (agent, ran), (streaming, streamed) = (
        scripted(*script, tools=[echo]),
        scripted(*script, tools=[echo]),
    )
    seen = []
    result = await agent.run("Go", on_event=seen.append)
    async with streaming.stream("Go") as run:
        events = [event async for event in run]

    assert [event.type for event in events] == [event.type for event in seen]
    assert streamed.requests == ran.requests
    assert run.result.conversation.messages == result.conversation.messages


async def test_the_journal_only_grows_and_replays_to_the_same_state():
    agent, model = scripted(
        call("echo", word="x"), "One.", call("echo", word="y"), "Two.", tools=[echo]
    )
    conversation, snapshots = Conversation(), []
    for prompt in ("First", "Second"):
        await agent.run(
            prompt,
            conversation=conversation,
            on_event=lambda _: snapshots.append(conversation.entries),
        )

    assert all(conversation.entries[: len(snapshot)] == snapshot for snapshot in snapshots)
    copy = Conversation.from_json(conversation.to_json())
    assert (copy.messages, copy.usage) == (conversation.messages, conversation.usage)
    assert copy.usage.requests == 4
    assert_each_extends_the_last(model.requests)


async def test_a_finished_conversation_gives_its_result_with_no_request():
    agent, model = scripted("Done.")
    first = await agent.run("Go")
    again = await agent.run(conversation=Conversation.from_json(first.conversation.to_json()))
    assert (again.text, again.usage.requests, len(model.requests)) == ("Done.", 0, 1)


async def test_nothing_that_a_tool_or_a_reader_holds_can_edit_the_history():
    async def grow(items: list[int]):
        items.append(9)

    agent, _ = scripted(call("grow", items=[1]), "Done.", tools=[grow])
    result = await agent.run("Go")
    result.conversation.messages[1]["content"][0]["input"]["items"].append(8)
    assert result.conversation.messages[1]["content"][0]["input"] == {"items": [1]}


async def test_wire_blocks_survive_the_round_trip():
    citation = {
        "type": "web_search_result_location",
        "url": "https://example.com",
        "cited_text": "x",
    }
    blocks = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []},
        {"type": "text", "text": "Cited.", "citations": [citation]},
        {"type": "hologram", "depth": {"z": 1}},
        {**call("echo", word="x"), "id": "one", "novel_field": 1},
    ]
    search = {"type": "web_search_20250305", "name": "web_search"}
    agent, model = scripted([thinking("Hm."), *blocks], "Done.", tools=[search, echo])
    await agent.run("Go")

    first, *rest = model.requests[1]["messages"][1]["content"]
    assert first["thinking"] == "Hm." and first["signature"]
    assert rest == blocks
    assert model.requests[0]["tools"][0] == search


async def test_a_prompt_may_be_content_blocks():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "Body"},
    }
    agent, model = scripted("Seen.")
    await agent.run([image, document, "What is this?"])
    sent = unmarked(model.requests[0]["messages"][0]["content"])
    assert sent == [image, document, {"type": "text", "text": "What is this?"}]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" \n", "empty"),
        (None, "nothing to run"),
        (7, "text, or a list"),
        ([{"role": "user", "content": "Hi"}], "from_messages"),
        ([{"type": "image", "source": {"type": "base64", "data": "AAAA"}}], "not PNG"),
    ],
)
async def test_a_bad_prompt_raises_and_stays_out_of_the_conversation(prompt, message):
    agent, _ = scripted()
    conversation = Conversation()
    with pytest.raises((ValueError, TypeError), match=message):
        await agent.run(prompt, conversation=conversation)
    assert conversation.entries == []


ENDINGS = {
    "end_turn": "First.",
    "stop_sequence": "First.",
    "tool_use": "First.",
    "pause_turn": "Second.",
    "compaction": "Second.",
    "schema_enforcement_failed": "Second.",
    "max_tokens": fanloop.ReplyCutOff,
    "server_timeout": fanloop.ReplyCutOff,
    "refusal": fanloop.Refused,
    "model_context_window_exceeded": fanloop.ContextOverflow,
}


@pytest.mark.parametrize("reason", [*typing.get_args(BetaStopReason), "novel"])
async def test_every_stop_reason_of_the_sdk_has_its_row(reason):
    agent, _ = scripted(Reply("First.", stop_reason=reason), "Second.")
    expected = fanloop.UnexpectedStop if reason == "novel" else ENDINGS[reason]
    if isinstance(expected, str):
        assert (await agent.run("Go")).text == expected
        return
    with pytest.raises(expected) as raised:
        await agent.run("Go")
    assert raised.value.result.text == "First."
    assert (await agent.run(conversation=raised.value.result.conversation)).text == "Second."


async def test_max_rounds_raises_with_the_work_so_far_and_resumes():
    agent, model = scripted(
        call("echo", word="a"), call("echo", word="b"), "Done.", tools=[echo], max_rounds=2
    )
    with pytest.raises(LimitReached, match="max_rounds") as raised:
        await agent.run("Go")
    assert (await agent.run(conversation=raised.value.result.conversation)).text == "Done."
    assert contents(model.requests[2]) == ["b"]


async def test_a_read_only_call_starts_while_the_reply_streams():
    started = anyio.Event()

    @tool(read_only=True)
    async def look():
        started.set()
        return "seen"

    agent, model = scripted(
        Reply(call("look"), within("More.", started.wait)), "Done.", tools=[look]
    )
    await agent.run("Go")
    assert contents(model.requests[1]) == ["seen"]


async def pass_through(request, next):
    return await next(request)


@pytest.mark.parametrize(
    "case", ["side effect", "behind a side effect", "last block", "middleware", "approval"]
)
async def test_any_other_call_waits_for_the_end_of_the_reply(case):
    order = []

    async def hold():
        await anyio.wait_all_tasks_blocked()
        order.append("reply ended")

    async def work():
        order.append("ran")

    tools = [tool(work, name="write"), tool(work, name="read", read_only=True)]
    tools.append(tool(work, name="gated", read_only=True, approval=True))
    parts = {
        "side effect": [call("write"), "More."],
        "behind a side effect": [call("write"), call("read"), "More."],
        "last block": [call("read")],
        "middleware": [call("read"), "More."],
        "approval": [call("gated"), call("read"), "More."],
    }[case]
    middleware = [pass_through] if case == "middleware" else []
    agent, _ = scripted(Reply(*parts, hold), "Done.", tools=tools, model_middleware=middleware)
    await agent.run("Go")
    assert order[:2] == ["reply ended", "ran"]


async def test_a_discarded_reply_stops_its_early_calls():
    started, events = anyio.Event(), []

    @tool(read_only=True)
    async def look():
        started.set()
        await anyio.sleep_forever()

    agent, model = scripted(
        Reply(call("look"), "More.", started.wait, Failure(529)), "Done.", tools=[look]
    )
    await agent.run("Go", on_event=events.append)
    assert [event.outcome for event in of_type(events, "tool_finished")] == ["discarded"]
    assert model.requests[1] == model.requests[0]


async def test_a_failure_is_a_result_and_touches_no_sibling():
    failed = anyio.Event()

    async def fail():
        failed.set()
        raise SystemExit(1)

    async def sibling():
        await failed.wait()
        return "fine"

    agent, model = scripted([call("sibling"), call("fail")], "Done.", tools=[fail, sibling])
    await agent.run("Go")
    assert contents(model.requests[1]) == ["fine", "The tool failed with SystemExit."]
    assert [block.get("is_error") for block in results(model.requests[1])] == [None, True]


async def test_the_callers_cancellation_passes_through():
    async def hang():
        scope.cancel()
        await anyio.sleep_forever()

    agent, _ = scripted(call("hang"), tools=[hang])
    with anyio.CancelScope() as scope:
        await agent.run("Go")
    assert scope.cancelled_caught


def markers(request):
    return json.dumps(request).count('"cache_control"')


async def test_caching_marks_the_prefix_the_end_and_the_last_requests_end():
    agent, model = scripted(
        [call("echo", word=str(n)) for n in range(30)], "Done.", tools=[echo], system="Be brief."
    )
    await agent.run("Go")
    request = model.requests[1]
    marked = [
        request["system"],
        request["messages"][0]["content"],
        request["messages"][2]["content"],
    ]
    assert all(blocks[-1]["cache_control"] == {"type": "ephemeral"} for blocks in marked)
    assert markers(request) == 3


@pytest.mark.parametrize(("setting", "count"), [(None, 0), ({"type": "ephemeral", "ttl": "1h"}, 2)])
async def test_caching_can_be_turned_off_or_lengthened(setting, count):
    agent, model = scripted(
        call("echo", word="x"), "Done.", tools=[echo], params={"cache_control": setting}
    )
    await agent.run("Go")
    assert markers(model.requests[1]) == json.dumps(model.requests[1]).count('"1h"') == count


async def test_the_users_markers_never_add_up_to_an_invalid_request():
    hour = {"type": "ephemeral", "ttl": "1h"}
    agent, model = scripted(
        respond=lambda _: "Yes.", system=[{"type": "text", "text": "S", "cache_control": hour}]
    )
    conversation = Conversation()
    for turn in range(8):
        marked = [
            {"type": "text", "text": f"Part {n}", "cache_control": hour} for n in range(turn % 3)
        ]
        found = {"type": "search_result", "source": "s", "title": "t", "content": marked}
        await agent.run(
            [*marked, found if marked else "Nothing", "Question"], conversation=conversation
        )
    assert model.rejected == [] and markers(model.requests[-1]) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"params": {"system": "S"}}, r"Agent\(system"),
        ({"observers": [echo]}, "on_event"),
        ({"max_rounds": 0}, "max_rounds"),
        ({"client": object()}, "async SDK client"),
    ],
)
def test_bad_settings_raise_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Agent(MODEL, **settings)
