"""Middleware. The recipes are in docs/middleware.md, which is run as a test."""

import json

import anyio
import pytest
from support import contents, of_type, scripted

from fanloop import Budget, Conversation, LimitReached, ModelReply, ToolError, Usage
from fanloop.testing import Fault, Reply, call


async def echo(word: str):
    return word


def shown_text(events):
    text = ""
    for event in events:
        text = (
            ""
            if event.type == "reply_discarded"
            else text + (event.text if event.type == "text_delta" else "")
        )
    return text


async def test_the_first_middleware_is_outermost_and_its_change_holds_for_one_request():
    def adding(word):
        async def middleware(request, next):
            messages = [*request.messages, {"role": "user", "content": word}]
            return await next(
                request.replace(system=request.system + word, messages=messages, model="other")
            )

        return middleware

    agent, model = scripted("Done.", system="S", model_middleware=[adding("1"), adding("2")])
    result = await agent.run("Go")
    request = model.requests[0]
    assert (request["model"], request["system"][0]["text"], len(request["messages"])) == (
        "other",
        "S12",
        3,
    )
    assert len(result.conversation.messages) == 2


async def test_a_rejected_reply_runs_nothing_and_is_not_kept():
    async def guard(request, next):
        await next(request)
        raise PermissionError

    agent, _ = scripted(["Bad.", call("echo", word="x")], tools=[echo], model_middleware=[guard])
    conversation, events = Conversation(), []
    with pytest.raises(PermissionError):
        await agent.run("Go", conversation=conversation, on_event=events.append)
    assert (shown_text(events), of_type(events, "tool_started")) == ("", [])
    assert (len(conversation.messages), conversation.usage.requests) == (1, 1)


@pytest.mark.parametrize("how", ["replaces", "asks again", "never asks"])
async def test_the_consumer_ends_up_with_the_reply_that_was_kept(how):
    async def middleware(request, next):
        if how != "never asks":
            await next(request)
        return (
            await next(request)
            if how == "asks again"
            else ModelReply([{"type": "text", "text": "Good."}])
        )

    agent, _ = scripted("Bad.", "Good.", model_middleware=[middleware])
    events = []
    result = await agent.run("Go", on_event=events.append)
    assert shown_text(events) == result.text == "Good."
    assert "Bad." not in json.dumps(result.conversation.messages)


async def test_middleware_that_forgets_to_return_gets_a_clear_error():
    async def forgetful(request, next):
        await next(request)

    agent, _ = scripted("Done.", model_middleware=[forgetful])
    with pytest.raises(TypeError, match="must return a ModelReply"):
        await agent.run("Go")


async def test_tool_middleware_changes_input_and_result_or_refuses():
    async def middleware(call, next):
        if call.input["word"] == call.deps:
            raise ToolError("Not that word.")
        return await next(call.replace(input={"word": call.input["word"] * 2})) + "!"

    calls = [call("echo", word="a"), call("echo", word="b")]
    agent, model = scripted(calls, "Done.", tools=[echo], tool_middleware=[middleware])
    await agent.run("Go", deps="b")
    assert contents(model.requests[1]) == ["aa!", "Not that word."]
    assert model.requests[1]["messages"][1]["content"][0]["input"] == {"word": "a"}


async def test_tool_middleware_can_be_added_to_an_agents_own():
    async def own(call, next):
        return await next(call) + " own"

    async def added(call, next):
        return await next(call) + " added"

    agent, model = scripted(call("echo", word="a"), "Done.", tools=[echo], tool_middleware=[own])
    await agent.replace(tool_middleware=[added, *agent.tool_middleware]).run("Go")
    assert contents(model.requests[1]) == ["a own added"] and agent.tool_middleware == (own,)


async def test_a_cancel_keeps_no_text_that_middleware_has_not_seen():
    async def guard(request, next):
        return await next(request)

    async def cancel():
        await anyio.wait_all_tasks_blocked()
        run.cancel()

    agent, _ = scripted(Reply("Unvetted.", cancel, Fault.SILENCE), model_middleware=[guard])
    events = []
    async with agent.stream("Go", on_event=events.append) as run:
        async for _ in run:
            pass
    assert (shown_text(events), run.result.text, len(run.conversation.messages)) == ("", "", 1)


async def test_a_blocked_prompt_does_not_reach_the_model_with_the_next_one():
    async def guard(request, next):
        if "forbidden" in json.dumps(request.messages[-1]):
            raise PermissionError
        return await next(request)

    agent, model = scripted("One.", "Two.", model_middleware=[guard])
    conversation = (await agent.run("Hello")).conversation
    with pytest.raises(PermissionError):
        await agent.run("Something forbidden", conversation=conversation)
    await agent.run("Something else", conversation=conversation)
    assert "forbidden" not in json.dumps(model.requests) and len(model.requests[1]["messages"]) == 3


ELSEWHERE = Usage(input_tokens=1000, output_tokens=100)


async def test_a_reply_from_elsewhere_is_charged_and_budgeted():
    async def another_provider(request, next):
        return ModelReply([{**call("echo", word="x"), "id": "a"}], "tool_use", usage=ELSEWHERE)

    agent, _ = scripted(
        tools=[echo], model_middleware=[another_provider], budget=Budget(tokens=2000)
    )
    events = []
    with pytest.raises(LimitReached, match="2200 tokens") as raised:
        await agent.run("Go", on_event=events.append)
    result = raised.value.result
    assert result.usage == Usage(2000, 200, requests=2)
    assert [charge.usd for charge in result.conversation.charges()] == [pytest.approx(0.003)] * 2
    assert [event.usage.total_tokens for event in of_type(events, "request_finished")] == [1100] * 2


@pytest.mark.parametrize(
    ("supply", "more_tokens"),
    [
        (lambda first, second: first, 0),
        (lambda first, second: second.replace(content=first.content), 0),
        (lambda first, second: ModelReply(first.content, usage=first.usage + second.usage), 0),
        (lambda first, second: ModelReply(first.content), 0),
        (lambda first, second: ModelReply(first.content, usage=ELSEWHERE), 1100),
        (lambda first, second: first.replace(usage=first.usage + second.usage + ELSEWHERE), 1100),
    ],
)
async def test_what_next_has_used_counts_once(supply, more_tokens):
    async def twice(request, next):
        return supply(await next(request), await next(request))

    usage = {"input_tokens": 10, "output_tokens": 5}
    steps = Reply("One.", usage=usage), Reply("Two.", usage=usage)
    agent, _ = scripted(*steps, model_middleware=[twice])
    assert (await agent.run("Go")).usage.total_tokens == 30 + more_tokens


async def test_a_reply_that_could_not_be_read_back_is_never_stored():
    async def odd(request, next):
        return ModelReply([{"type": "text", "text": "Hi.", "citations": 5}])

    conversation = Conversation()
    with pytest.raises(ValueError, match="citations"):
        await scripted(model_middleware=[odd])[0].run("Go", conversation=conversation)
    assert Conversation.from_json(conversation.to_json()).status == "failed"
