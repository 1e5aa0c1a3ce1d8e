"""Each of `Limits`: what is just within it passes, and what is past it gets a clear error or a marked cut."""

import dataclasses
import json
import math
import threading
import tracemalloc
from typing import Any

import anyio
import pytest
from rig import assert_paired, both_transports, eventually, rig
from support import contents, of_type, results

from fanloop import (
    Context,
    ContextOverflow,
    Conversation,
    InvalidOutput,
    LimitReached,
    Limits,
    ModelUnavailable,
    ReplyCutOff,
    Retry,
)
from fanloop.testing import PING, Failure, Fault, Reply, ScriptedModel, call, text

NAMES = [field.name for field in dataclasses.fields(Limits)]


async def echo(value: Any) -> Any:
    return value


def raw(arguments):
    return {**call("echo"), "input": arguments}


@pytest.mark.parametrize("name", NAMES)
def test_a_limit_that_makes_no_sense_is_refused_by_name(name):
    is_optional = getattr(Limits(), name) is None
    for value in (-1, math.nan, "3", 0 if is_optional else None):
        with pytest.raises(ValueError, match=name):
            Limits(**{name: value})


async def test_the_defaults_are_above_what_users_bring():
    document = {"file": "x" * 150_000, "tree": json.loads("[" * 30 + "]" * 30)}
    fetched = {
        "type": "web_fetch_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": {"data": "x" * 10_000_000},
    }
    fetch = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_fetch", "input": {}}
    reply = Reply(fetch, fetched, *[call("echo", value=document)] * 3, delta_size=10_000)
    async with rig(reply, "done", tools=[echo]) as (agent, model):
        await agent.run("go")
    assert list(map(json.loads, contents(model.requests[1]))) == [document] * 3


@pytest.mark.parametrize("letter", ["x", "é", "😀"])
async def test_result_chars(letter):
    calls = [call("echo", value=letter * 100), call("echo", value="<" + letter * 105 + ">")]
    async with rig(calls, "done", tools=[echo], limits=Limits(result_chars=100)) as (agent, model):
        await agent.run("go")
    whole, cut = contents(model.requests[1])
    assert whole == letter * 100
    assert (cut[0], cut.count(letter), cut[-1]) == ("<", 98, ">")
    assert "7 of 107 characters" in cut


@pytest.mark.parametrize(
    "value",
    [
        {"rows": ["#" * 10] * 1000},
        [text("#" * 10)] * 1000,
        {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": "#" * 10_000},
        },
        [{"type": "image", "source": {"type": "base64", "data": "?"}}] * 1000,
    ],
    ids=["json", "blocks", "document", "bad images"],
)
async def test_result_chars_holds_for_any_shape(value):
    async def give() -> object:
        return value

    async with rig(call("give"), "done", tools=[give], limits=Limits(result_chars=100)) as (
        agent,
        model,
    ):
        await agent.run("go")
    sent = json.dumps(contents(model.requests[1]))
    assert "cut" in sent and len(sent) < 1000


async def test_result_chars_holds_for_errors():
    calls = [call("x" * 10_000), call("echo", **{"y" * 10_000: 1})]
    async with rig(calls, "done", tools=[echo], limits=Limits(result_chars=100)) as (agent, model):
        await agent.run("go")
    assert all("cut" in content and len(content) < 200 for content in contents(model.requests[1]))


async def test_round_chars_spares_small_results_and_starts_anew_each_round():
    large, small = call("echo", value="#" * 900), call("echo", value="small")
    steps = [large, large, large, small], large, "done"
    async with rig(*steps, tools=[echo], limits=Limits(round_chars=1000)) as (agent, model):
        await agent.run("go")
    assert "".join(contents(model.requests[1])).count("#") <= 1000
    assert contents(model.requests[1])[-1] == "small"
    assert contents(model.requests[2]) == ["#" * 900]


async def test_round_chars_cuts_nothing_of_a_round_that_is_within_it():
    sizes = [150_000] + [100] * 300
    calls = Reply(*[call("make", size=size) for size in sizes])

    async def make(size: int) -> str:
        return "#" * size

    async with rig(calls, "done", tools=[make]) as (agent, model):
        await agent.run("go")
    assert list(map(len, contents(model.requests[1]))) == sizes


async def test_tool_input_chars():
    fits = '{"value": "%s"}' % ("x" * 87)
    async with rig(
        [raw(fits), raw(fits + " ")], "done", tools=[echo], limits=Limits(tool_input_chars=100)
    ) as (
        agent,
        model,
    ):
        await agent.run("go")
    whole, refused = contents(model.requests[1])
    assert whole == "x" * 87
    assert "101" in refused and "100" in refused
    assert model.requests[1]["messages"][1]["content"][1]["input"] == {}


async def test_tool_input_depth():
    depth = Limits().tool_input_depth
    nested = [
        raw('{"value": %s}' % ("[" * levels + "]" * levels))
        for levels in (depth - 1, depth, 100_000)
    ]
    wide = call("echo", value=[["[{" * depth]] * depth)
    async with rig(Reply(wide, *nested, delta_size=10_000), "done", tools=[echo]) as (agent, model):
        await agent.run("go")
    assert [bool(result.get("is_error")) for result in results(model.requests[1])] == [
        False,
        False,
        True,
        True,
    ]
    assert all(f"{depth} levels" in content for content in contents(model.requests[1])[2:])


@pytest.mark.parametrize("levels", [100, 300, 900])
async def test_tool_input_depth_holds_for_a_call_that_arrives_whole(levels):
    events = [
        b'{"type": "message_start", "message": {"stop_reason": "tool_use", "content": [{"type": "tool_use", "id": "a", '
        b'"name": "echo", "input": {"value": %b}}]}}' % (b"[" * levels + b"]" * levels),
        b'{"type": "message_stop"}',
    ]
    async with rig([b"data: %b\n\n" % event for event in events], "done", tools=[echo]) as (
        agent,
        model,
    ):
        assert (await agent.run("go")).text == "done"
    assert "levels" in contents(model.requests[1])[0]


@both_transports
@pytest.mark.parametrize(
    ("limit", "piece"),
    [("stream_event_bytes", b"x" * 2**16), ("reply_bytes", PING * 2000)],
    ids=["event", "reply"],
)
async def test_an_endless_event_or_reply_is_refused_at_once(limit, piece, transport):
    endless = Reply(
        "Hm", b"data: " if limit == "stream_event_bytes" else b"", *[piece] * 20, Fault.SILENCE
    )
    async with rig(endless, "done", transport=transport, limits=Limits(**{limit: 1_000_000})) as (
        agent,
        _,
    ):
        with pytest.raises(LimitReached, match="1,000,000 bytes") as raised:
            await agent.run("go")
        assert (await agent.run(conversation=raised.value.result.conversation)).text == "done"
    assert raised.value.limit == limit


async def test_stream_event_bytes_is_per_event_however_many_arrive_together():
    async with rig(Reply(PING * 1000, "done"), limits=Limits(stream_event_bytes=1000)) as (
        agent,
        _,
    ):
        assert (await agent.run("go")).text == "done"
    async with rig(Reply("x" * 1000, delta_size=1000), limits=Limits(stream_event_bytes=1000)) as (
        agent,
        _,
    ):
        with pytest.raises(LimitReached, match="1,000 bytes"):
            await agent.run("go")


async def test_an_endless_event_takes_bounded_memory():
    endless = [b"data: ", *[b"x" * 2**16] * 2000]
    async with rig("warm", endless, limits=Limits(stream_event_bytes=1_000_000)) as (agent, _):
        await agent.run("go")
        tracemalloc.start()
        try:
            with pytest.raises(LimitReached):
                await agent.run("go")
            assert tracemalloc.get_traced_memory()[1] < 4_000_000
        finally:
            tracemalloc.stop()


@both_transports
@pytest.mark.parametrize("limit", ["idle_timeout", "reply_timeout"])
async def test_the_time_limits_also_cover_the_wait_for_headers(limit, transport):
    model = ScriptedModel(respond=lambda request: anyio.sleep_forever())
    async with rig(
        model=model, transport=transport, limits=Limits(**{limit: 0.05}), retry=Retry(attempts=1)
    ) as (
        agent,
        _,
    ):
        with pytest.raises(ModelUnavailable, match=limit):
            await agent.run("go")


async def test_every_time_limit_may_be_infinite():
    limits = Limits(
        **dict.fromkeys(
            ["idle_timeout", "reply_timeout", "consumer_timeout", "cleanup_grace"], math.inf
        )
    )
    async with rig(
        call("echo", value=1), "done", tools=[echo], limits=limits, tool_timeout=math.inf
    ) as (agent, _):
        assert (await agent.run("go")).text == "done"


async def test_event_buffer_holds_the_stream_back_and_loses_nothing():
    emitted, answer = [], "0123456789" * 30
    settings = {"limits": Limits(event_buffer=10), "observers": [emitted.append]}
    async with (
        rig(Reply(answer, delta_size=1), **settings) as (agent, _),
        agent.stream("go") as run,
    ):
        await eventually(lambda: len(emitted) >= 10)
        await anyio.wait_all_tasks_blocked()
        assert len(emitted) <= 12
        events = [event async for event in run]
    assert "".join(event.text for event in of_type(events, "text_delta")) == answer
    assert_paired(events)


@both_transports
async def test_consumer_timeout_ends_a_run_that_nobody_reads(transport):
    async def chatter(ctx: Context) -> None:
        for number in range(20):
            ctx.progress(number)

    emitted, events, limits = [], [], Limits(event_buffer=8, consumer_timeout=0.02)
    settings = {
        "tools": [chatter],
        "limits": limits,
        "observers": [emitted.append],
        "transport": transport,
    }
    async with rig(call("chatter"), "done", **settings) as (agent, _):
        async with agent.stream("go") as run:
            assert await eventually(lambda: of_type(emitted, "run_finished"))
            with pytest.raises(LimitReached) as raised:
                async for event in run:
                    events.append(event)
        assert (await agent.run(conversation=run.conversation)).text == "done"
    assert raised.value.limit == "consumer_timeout"
    assert_paired(events)


async def test_cleanup_grace_is_waited_for():
    started, cleaned = anyio.Event(), []

    async def careful() -> None:
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.1)
            cleaned.append(True)

    async with rig(call("careful"), tools=[careful], limits=Limits(cleanup_grace=30)) as (agent, _):
        async with agent.stream("go"):
            await started.wait()
        assert cleaned == [True]


async def test_threads_is_shared_by_runs_and_a_call_waits_for_its_turn():
    release, entered = threading.Event(), []

    def block() -> str:
        entered.append(1)
        return "fine" if release.wait(30) else "stuck"

    model = ScriptedModel(
        respond=lambda request: "done" if results(request) else [call("block")] * 3
    )
    limits = Limits(threads=2)
    async with (
        rig(model=model, tools=[block], limits=limits) as (agent, _),
        anyio.create_task_group() as tasks,
    ):
        for _ in range(2):
            tasks.start_soon(agent.run, "go")
        await eventually(lambda: len(entered) >= 2 and len(model.requests) == 2)
        await anyio.wait_all_tasks_blocked()
        at_once = len(entered)
        release.set()
    assert at_once == 2
    assert [contents(request) for request in model.requests[2:]] == [["fine"] * 3] * 2


async def test_subagent_depth():
    refused = []

    async def recurse(depth: int) -> str:
        try:
            return (await agent.run(str(depth))).text
        except LimitReached as error:
            refused.append((depth, error.limit))
            raise

    def respond(request):
        depth = int(request["messages"][0]["content"][0]["text"])
        return "done" if results(request) else call("recurse", depth=depth + 1)

    async with rig(model=ScriptedModel(respond=respond), tools=[recurse]) as (agent, _):
        assert (await agent.run("0")).text == "done"
    assert refused == [(Limits().subagent_depth + 1, "subagent_depth")]


@pytest.mark.parametrize("repairs", [0, 3])
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(raw('{"value": 1'), stop_reason="max_tokens"), ReplyCutOff),
        (Reply("{", stop_reason="schema_enforcement_failed"), InvalidOutput),
        (Reply("no JSON"), InvalidOutput),
    ],
    ids=["cut call", "schema", "output"],
)
async def test_repairs(reply, error, repairs):
    model = ScriptedModel(respond=lambda request: reply)
    async with rig(model=model, tools=[echo], output=list[int], limits=Limits(repairs=repairs)) as (
        agent,
        _,
    ):
        with pytest.raises(error):
            await agent.run("go")
    assert len(model.requests) == 1 + repairs


@pytest.mark.parametrize("compactions", [0, 1, 2])
async def test_compactions(compactions):
    def respond(request):
        return Failure(400, message="prompt is too long") if "tools" in request else "A summary."

    history = [{"role": role, "content": "words " * 1000} for role in ("user", "assistant") * 8]
    events, limits = [], Limits(compactions=compactions)
    async with rig(model=ScriptedModel(respond=respond), tools=[echo], limits=limits) as (agent, _):
        with pytest.raises(ContextOverflow):
            await agent.run(
                "go", conversation=Conversation.from_messages(history), on_event=events.append
            )
    assert len(of_type(events, "history_compacted")) == compactions
