"""However a run is stopped or embedded, it leaves nothing behind but a sendable conversation."""

import asyncio
import gc
import itertools
import json
import subprocess
import sys
from contextlib import suppress

import anyio
import pytest
from anthropic.types import Message, TextBlock, ToolUseBlock
from rig import assert_paired, both_transports, eventually, on, rig
from support import MODEL, assert_each_extends_the_last, contents, of_type, results, unmarked

from fanloop import Agent, Context, Conversation, ConversationBusy, Limits, ModelUnavailable, Retry
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, text, thinking, within

everywhere = on("asyncio", "uvloop", "trio")
MARKER = {"cache_control": {"type": "ephemeral"}}


async def fast() -> str:
    return "fast"


@everywhere
@both_transports
async def test_cancelling_keeps_the_finished_result_and_interrupts_the_rest(transport):
    started, cleaned, events = anyio.Event(), [], []

    async def slow() -> str:
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            cleaned.append(True)

    async with rig(
        [call("fast"), call("slow")], "done", tools=[fast, slow], transport=transport
    ) as (agent, model):
        async with agent.stream("go") as run:
            async for event in run:
                events.append(event)
                if event.type == "tool_finished":
                    await started.wait()
                    run.cancel()
        assert (cleaned, run.result.outcome) == ([True], "cancelled")
        await agent.run("Never mind.", conversation=run.conversation)
    kept, interrupted = results(model.requests[1])
    assert kept["content"] == "fast" and not kept.get("is_error")
    assert "interrupted" in interrupted["content"] and interrupted["is_error"]
    assert_paired(events)


@everywhere
@both_transports
@pytest.mark.parametrize(
    "last", [text("Sixteen letters. And more"), thinking("Sixteen letters. And more")], ids=str
)
async def test_cancelling_mid_reply_keeps_the_text_and_usage_but_no_unsigned_thinking(
    transport, last
):
    reply = Reply("Well. ", within(last, Fault.SILENCE, after=1), usage={"input_tokens": 77})
    async with rig(reply, "done", transport=transport) as (agent, model):
        async with agent.stream("go") as run:
            async for event in run:
                if event.type.endswith("_delta") and "Sixteen" in event.text:
                    run.cancel()
        assert run.result.text == ("Well. Sixteen letters." if last["type"] == "text" else "Well. ")
        assert run.result.usage.input_tokens == run.conversation.usage.input_tokens == 77
        await agent.run("Go on.", conversation=run.conversation)
    assert model.requests[1]["messages"][1]["content"] == [text(run.result.text)]


async def by_break(agent, conversation, reached):
    async with agent.stream("go", conversation=conversation) as run:
        async for _ in run:
            await reached.wait()
            break


async def by_return(agent, conversation, reached):
    async with agent.stream("go", conversation=conversation) as run:
        async for _ in run:
            return await reached.wait()


async def by_exception(agent, conversation, reached):
    with pytest.raises(ZeroDivisionError):
        async with agent.stream("go", conversation=conversation) as run:
            async for _ in run:
                await reached.wait()
                raise ZeroDivisionError


async def by_cancel_scope(agent, conversation, reached):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: agent.run("go", conversation=conversation))
        await reached.wait()
        tasks.cancel_scope.cancel()


async def relay(agent, conversation):
    async with agent.stream("go", conversation=conversation) as run:
        async for event in run:
            yield event


async def by_closing_a_generator_from_another_task(agent, conversation, reached):
    events = relay(agent, conversation)
    await anext(events)
    await reached.wait()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(events.aclose)


async def by_task_cancel(agent, conversation, reached):
    task = asyncio.create_task(agent.run("go", conversation=conversation))
    await reached.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def by_task_cancel_again_and_again(agent, conversation, reached):
    task = asyncio.create_task(agent.run("go", conversation=conversation))
    await reached.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()


async def by_wait_for(agent, conversation, reached):
    task = asyncio.create_task(agent.run("go", conversation=conversation))
    await reached.wait()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0.001)


async def by_asyncio_timeout(agent, conversation, reached):
    async def expire():
        await reached.wait()
        timeout.reschedule(0)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            expiring = asyncio.create_task(expire())
            await agent.run("go", conversation=conversation)
    await expiring
    assert asyncio.current_task().cancelling() == 0


async def by_wait_for_each_event(agent, conversation, reached):
    events = relay(agent, conversation)
    await asyncio.wait_for(anext(events), 10)
    await reached.wait()
    with pytest.raises(TimeoutError):
        while True:
            await asyncio.wait_for(anext(events), 0.02)
    await events.aclose()


async def leave(way, moment, transport):
    reached, running, conversation = anyio.Event(), [], Conversation()

    async def hang(*_):
        reached.set()
        await anyio.sleep_forever()

    async def slow() -> None:
        running.append(True)
        try:
            await hang()
        finally:
            running.clear()

    def observe(event):
        if event.type == {"reply": "text_delta", "backoff": "reply_discarded"}.get(moment):
            reached.set()

    first = {
        "request": hang,
        "reply": Reply("Hm", Fault.PINGS),
        "backoff": Failure(500),
        "tool": call("slow"),
    }[moment]
    settings = {
        "tools": [slow],
        "observers": [observe],
        "retry": Retry(first_delay=600, max_delay=600),
    }
    async with rig(first, "done", transport=transport, **settings) as (agent, model):
        await way(agent, conversation, reached)
        assert not running
        assert (await agent.run("again", conversation=conversation)).text == "done"
    assert_each_extends_the_last(model.requests)


moments = pytest.mark.parametrize("moment", ["request", "reply", "backoff", "tool"])


@everywhere
@both_transports
@moments
@pytest.mark.parametrize(
    "way",
    [by_break, by_return, by_exception, by_cancel_scope, by_closing_a_generator_from_another_task],
)
async def test_leaving_a_run_leaves_nothing_behind(way, moment, transport):
    await leave(way, moment, transport)


@on("asyncio", "uvloop")
@both_transports
@moments
@pytest.mark.parametrize(
    "way",
    [
        by_task_cancel,
        by_task_cancel_again_and_again,
        by_wait_for,
        by_asyncio_timeout,
        by_wait_for_each_event,
    ],
)
async def test_asyncios_own_cancellation_leaves_nothing_behind(way, moment, transport):
    await leave(way, moment, transport)


@everywhere
@both_transports
async def test_cancelling_at_every_turn_of_the_event_loop_leaves_nothing_behind(transport):
    def respond(request):
        return (
            ["Hm", call("fast")]
            if request["messages"][-1]["content"][-1].get("text") == "go"
            else "done"
        )

    model = ScriptedModel(respond=respond)
    async with rig(model=model, tools=[fast], transport=transport) as (agent, _):
        await agent.run("again")
        for turns in itertools.count():
            events = []
            async with agent.stream("go", on_event=events.append) as run:
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
            assert_paired(events)
            if run.result.outcome == "answered":
                break
            if turns % 2:  # otherwise the next run has to connect anew
                await agent.run("again", conversation=run.conversation)
    gc.collect()


@on("asyncio", "uvloop")
async def test_a_generator_that_is_dropped_stops_its_run():
    async with rig(Reply("Hm", Fault.PINGS)) as (agent, model):
        events = relay(agent, Conversation())
        while (await anext(events)).type != "text_delta":
            pass
        del events
        gc.collect()
        assert await eventually(lambda: not model.open_responses)


@everywhere
@pytest.mark.parametrize("first", [call("slow"), Reply("Hm", Fault.PINGS)], ids=["tool", "reply"])
def test_an_event_loop_that_ends_under_a_run_stops_it(anyio_backend, first):
    conversation, model, held = Conversation(), ScriptedModel(first, "done"), []

    async def slow() -> None:
        await anyio.sleep_forever()

    async def walk_away():
        held.append(relay(Agent(MODEL, client=model.client(), tools=[slow]), conversation))
        while (await anext(held[0])).type not in ("tool_started", "text_delta"):
            pass

    async def come_back():
        return await Agent(MODEL, client=model.client(), tools=[slow]).run(
            "again", conversation=conversation
        )

    anyio.run(walk_away, backend=anyio_backend[0], backend_options=anyio_backend[1])
    assert model.open_responses == 0
    assert anyio.run(come_back).text == "done"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
@everywhere
@pytest.mark.parametrize("lands", ["in the event loop", "in the tool"])
@pytest.mark.slow
def test_ctrl_c_cleans_up_and_raises_a_plain_keyboard_interrupt(anyio_backend, lands):
    program = f"""
import os, signal, threading, anyio
from fanloop import Agent, Agent, Conversation
from fanloop.testing import ScriptedModel, call

async def slow() -> None:
    try:
        if {lands!r} == "in the tool":
            signal.raise_signal(signal.SIGINT)
        else:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        await anyio.sleep_forever()
    finally:
        print("cleaned")

async def main():
    async with ScriptedModel(call("slow")).serve() as url:
        os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="dummy")
        await Agent("m", tools=[slow]).run("go", conversation=conversation)

signal.signal(signal.SIGINT, signal.default_int_handler)
conversation = Conversation()
try:
    anyio.run(main, backend={anyio_backend[0]!r}, backend_options={anyio_backend[1]!r})
except KeyboardInterrupt:
    print(conversation.messages[-1]["content"][0]["content"])
"""
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program], capture_output=True, text=True, timeout=30
    )
    assert done.stderr == ""
    assert done.stdout.startswith("cleaned\nThe call was interrupted")


@pytest.mark.parametrize("ending", ["cancel", "failure"])
async def test_steering_that_a_run_never_took_up_does_not_edit_what_was_sent(ending):
    asked, steered = anyio.Event(), anyio.Event()

    async def stall(request):
        asked.set()
        await steered.wait()
        return Fault.SILENCE if ending == "cancel" else Failure(500)

    async with rig(stall, "done", retry=Retry(attempts=1)) as (agent, model):
        with suppress(ModelUnavailable):
            async with agent.stream("go") as run:
                await asked.wait()
                run.send("and this")
                steered.set()
                if ending == "cancel":
                    run.cancel()
                async for _ in run:
                    pass
        await agent.run(conversation=run.conversation)
    assert "and this" in json.dumps(model.requests[1])
    assert_each_extends_the_last(model.requests)


@pytest.mark.parametrize("reads_on", [True, False])
@pytest.mark.parametrize("name", ["awaiting", "blocking"])
async def test_a_flood_of_progress_waits_for_no_consumer_and_is_not_kept(name, reads_on):
    done = []

    def blocking(ctx: Context) -> None:
        for number in range(100_000):
            ctx.progress(number)
        done.append(True)

    async def awaiting(ctx: Context) -> None:
        for number in range(100_000):
            ctx.progress(number)
            if number % 50 == 0:
                await anyio.lowlevel.checkpoint()
        done.append(True)

    emitted = []
    async with rig(call(name), "done", tools=[awaiting, blocking], observers=[emitted.append]) as (
        agent,
        _,
    ):
        async with agent.stream("go") as run:
            assert await eventually(lambda: done, 30)
            if reads_on:
                events = [event async for event in run]
                assert of_type(events, "tool_progress")[-1].data == 99_999
                assert_paired(events)
        assert len(emitted) < 2 * Limits().event_buffer
        assert emitted[-1].type == "run_finished"


async def test_a_second_run_on_a_conversation_is_refused_and_changes_nothing():
    release, conversation = anyio.Event(), Conversation()
    async with rig(Reply(release.wait, "one"), "two") as (agent, _):
        async with agent.stream("first", conversation=conversation) as run:
            for _ in range(2):
                with pytest.raises(ConversationBusy):
                    await agent.run("intruder", conversation=conversation)
            release.set()
            assert_paired([event async for event in run])
        await agent.run("second", conversation=conversation)
    assert [message["content"][0]["text"] for message in conversation.messages] == [
        "first",
        "one",
        "second",
        "two",
    ]


@both_transports
async def test_a_hundred_conversations_on_one_agent_do_not_touch_each_other(transport):
    arrived, everyone, answers = [], anyio.Event(), {}

    async def meet(ctx: Context[int], said: str) -> str:
        arrived.append(said)
        if len(arrived) == 100:
            everyone.set()
        await everyone.wait()
        return f"{said}/{ctx.deps}"

    def respond(request):
        prompt = request["messages"][0]["content"][0]["text"]
        return (
            contents(request)[0]
            if results(request)
            else {**call("meet", said=prompt), "id": "same"}
        )

    async def converse(number):
        events = []
        result = await agent.run(str(number), deps=number, on_event=events.append)
        answers[number] = result.text, result.usage.requests, len(result.conversation.messages)
        assert_paired(events)

    model = ScriptedModel(respond=respond)
    async with (
        rig(model=model, tools=[meet], transport=transport) as (agent, _),
        anyio.create_task_group() as tasks,
    ):
        for number in range(100):
            tasks.start_soon(converse, number)
    assert answers == {number: (f"{number}/{number}", 2, 4) for number in range(100)}


USE = ToolUseBlock(type="tool_use", id="toolu_1", name="fast", input={})
SAID = TextBlock(type="text", text="Looking.", citations=None)
ANSWER = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "kept"}
WHOLE = Message.model_construct(
    id="msg_1", type="message", role="assistant", model="m", content=[SAID, USE]
)


def user(*blocks):
    return {
        "role": "user",
        "content": [text(block) if isinstance(block, str) else block for block in blocks],
    }


def assistant(*blocks):
    return {**user(*blocks), "role": "assistant"}


HISTORIES = {
    "SDK blocks": [user("Hi"), assistant(SAID, USE), user(ANSWER)],
    "SDK message": [user("Hi"), WHOLE, user(ANSWER)],
    "unanswered last": [user("kept"), assistant(USE)],
    "unanswered earlier": [user("kept"), assistant(USE), user("Well?"), assistant("Sorry.")],
    "orphan": [user("Hi"), assistant("Hello"), user(ANSWER)],
    "orphan first": [user(ANSWER), assistant("Hello")],
    "answered twice": [user("Hi"), assistant(USE), user(ANSWER, ANSWER)],
    "answered late": [user("Hi"), assistant(USE), user("Well?"), assistant("Wait."), user(ANSWER)],
    "text before the result": [user("Hi"), assistant(USE), user("Here:", ANSWER)],
    "same id twice": [user("Hi"), assistant(USE), user(ANSWER), assistant(USE), user(ANSWER)],
    "empty parts": [user("kept", ""), assistant(), user(" "), {"role": "assistant", "content": ""}],
    "empty error": [
        user("kept"),
        assistant(USE),
        user({**ANSWER, "content": [], "is_error": True}),
    ],
    "unsigned thinking": [user("kept"), assistant(thinking("Hm."), "Hello")],
    "stale thinking": [
        user("kept"),
        assistant({**thinking("Hm."), "signature": "scripted.other"}, "Hello"),
    ],
    "many markers": [user({**text("kept"), **MARKER}), assistant({**text("Hello"), **MARKER})] * 3,
    "markers in results": [
        user("Hi"),
        assistant(USE),
        user({**ANSWER, "content": [{**text("kept"), **MARKER}] * 5}),
    ],
}


@pytest.mark.parametrize("name", HISTORIES)
async def test_a_history_from_elsewhere_is_made_sendable(name):
    conversation = Conversation.from_messages(HISTORIES[name])
    # Only the API can tell that a signature is stale.
    async with rig("done", tools=[fast], rejects=name == "stale thinking") as (agent, model):
        assert (await agent.run("Go on.", conversation=conversation)).text == "done"
    assert "kept" in json.dumps(model.requests[0])


@pytest.mark.parametrize("own_markers", [0, 1, 2])
@pytest.mark.parametrize("width", [1, 15, 60])
async def test_the_last_cache_entry_stays_within_reach_of_a_marker(width, own_markers):
    system = [
        {**text(f"Rule {number}."), **(MARKER if number < own_markers else {})}
        for number in range(2)
    ]
    wide = ["Looking.", *[call("fast")] * width]
    async with rig(wide, wide, "done", wide, "done", tools=[fast], system=system) as (agent, model):
        await agent.run("more", conversation=(await agent.run("go")).conversation)
    cached = None
    for request in model.requests:
        blocks = [block for message in request["messages"] for block in message["content"]]
        marked = [place for place, block in enumerate(blocks) if "cache_control" in block]
        assert cached is None or any(0 <= place - cached < 20 for place in marked)
        assert (cached := marked[-1]) == len(blocks) - 1
        assert json.dumps(request).count("cache_control") <= 4
        assert request["system"][:own_markers] == system[:own_markers]
        assert unmarked(request["system"]) == unmarked(system)
