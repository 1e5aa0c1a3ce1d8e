"""What a transcript says of a turn's time, causes and cost, and how much a browser gets of it."""

import json

import anyio
import pytest
from support import noting, scripted

from fanloop import Conversation, RequestRejected, tool
from fanloop.testing import Failure, Reply, call
from fanloop.web import Show


@tool(approval=True)
def refund(order: int) -> str:
    return "refunded"


def journal(*entries):
    prompt = {"type": "input", "content": [{"type": "text", "text": "Go."}], "source": "prompt"}
    return Conversation.from_entries(json.dumps(each).encode() for each in (prompt, *entries))


async def eventful():
    """A retry, an approval inside a sub-agent, and a failure."""
    clerk, _ = scripted(call("refund", order=7), "Done.", tools=[refund])
    steps = Failure(529), call("clerk", task="Refund."), Failure(401), "Refunded."
    agent, _ = scripted(*steps, tools=[clerk.as_tool("clerk", "Helps.")])
    conversation = (await agent.run("Refund.")).conversation
    await conversation.approve(conversation.pending[0].id, by="ada@shop")
    with pytest.raises(RequestRejected):
        await agent.run(conversation=conversation)
    return agent, conversation


async def test_a_transcript_has_the_retries_the_people_the_failure_and_each_cost():
    agent, conversation = await eventful()
    assert conversation.transcript()[-1].message == conversation.error_message
    message = conversation.error_message
    await agent.run(conversation=conversation)

    prompt, first, clerk, last = Conversation.from_json(conversation.to_json()).transcript()
    spans = [span for span in prompt.spans if span.kind != "admission"]
    kinds = ["request", "retry", "request", "request", "failure", "request"]
    assert [span.kind for span in spans] == kinds
    assert "529" in spans[0].error
    assert (spans[4].error, spans[4].message) == ("RequestRejected", message)
    [wait] = clerk.subagent[2].waits
    assert (wait.kind, wait.by) == ("approval", "ada@shop") and wait.duration >= 0
    costs = [first.usd, clerk.usd, last.usd]
    assert all(costs)
    assert sum(costs) == pytest.approx(sum(each.usd or 0 for each in conversation.charges()))


def test_a_sleep_ends_when_the_turn_next_does_something():
    conversation = journal(
        {"type": "waited", "seconds": 5, "at": 105},
        {
            "type": "slept",
            "error": "ModelUnavailable",
            "message": "Down.",
            "seconds": 60,
            "at": 110,
        },
        {"type": "waited", "seconds": 2, "at": 132},
        {"type": "spent", "usage": {"requests": 1}, "queued": 7, "duration": 1, "at": 140},
    )
    [prompt] = conversation.transcript()
    assert [(span.kind, span.time, span.duration) for span in prompt.spans] == [
        ("queue", 100, 5),
        ("sleep", 110, 20),
        ("queue", 130, 2),
        ("admission", 132, 7),
        ("request", 139, 1),
    ]


async def test_a_turn_that_is_rewound_leaves_no_span_to_the_next():
    agent, _ = scripted(Failure(529), "One.", "Two.")
    conversation = (await agent.run("Hello.")).conversation
    await agent.run(await conversation.rewind(), conversation=conversation)
    assert "retry" not in [span.kind for span in conversation.transcript()[0].spans]


async def test_a_browser_gets_only_the_causes_people_and_costs_that_show_allows():
    _, conversation = await eventful()
    message = json.dumps(conversation.error_message)
    private = {'"usd"', '"spans"', "ada@shop", "HTTP 529", message}

    def shown(**allowed):
        sent = json.dumps(Show(**allowed).snapshot(conversation))
        return {each for each in private if each in sent}

    assert shown() == set()
    assert shown(cost=True) == {'"usd"'}
    assert shown(errors=True) == {message}
    assert shown(timeline=True) == {'"spans"', "ada@shop"}
    assert shown(timeline=True, errors=True, cost=True) == private


def test_a_browser_never_gets_the_words_of_another_programs_exception():
    ended = {"type": "ended", "outcome": "failed", "error": "OSError", "message": "/srv", "at": 1}
    assert "/srv" not in json.dumps(Show(errors=True, timeline=True).snapshot(journal(ended)))


@pytest.mark.parametrize(
    "then",
    [
        {"type": "ended", "outcome": "cancelled", "at": 130},
        {
            "type": "input",
            "content": [{"type": "text", "text": "2"}],
            "source": "prompt",
            "at": 130,
        },
    ],
)
def test_a_sleep_ends_with_its_turn(then):
    slept = {"type": "slept", "error": "E", "message": "Down.", "seconds": 7200, "at": 110}
    [sleep] = journal(slept, then).transcript()[0].spans
    assert sleep.duration == 20


def test_the_wait_of_a_prompt_for_a_busy_conversation_belongs_to_its_own_turn():
    prompt = {"content": [{"type": "text", "text": "Next."}], "id": "2"}
    first, _, second = journal(
        {"type": "queued", **prompt, "queue": "default", "at": 100},
        {"type": "ended", "outcome": "cancelled", "at": 160},
        {"type": "input", **prompt, "source": "prompt", "at": 160},
    ).transcript()
    assert first.spans == ()
    assert [(span.kind, span.time, span.duration) for span in second.spans] == [("busy", 100, 60)]


async def test_a_call_that_ends_before_its_reply_keeps_its_own_times():
    finished = anyio.Event()

    def watch(event):
        if event.type == "tool_finished":
            finished.set()

    first = Reply(call("look"), "Meanwhile.", finished.wait)
    tools = [noting("look", [], read_only=True)]
    agent, _ = scripted(first, "Done.", tools=tools, observers=[watch])
    _, reply, look, _ = (await agent.run("Go.")).conversation.transcript()
    assert look.time + (look.duration or 0) <= reply.time
