"""The SDK's middleware that resumes a reply which was cut off."""

import pytest
from anthropic import BetaAutoResumeMiddleware
from api_rules import CUT, streamed, text_delta
from support import MODEL, QUICK, contents, of_type

from fanloop import Agent, Limits, ReplyCutOff, tool
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, thinking


@tool(read_only=True)
async def echo(word: str) -> str:
    return word


def input_delta(text, **fields):
    return {"delta": {"type": "input_json_delta", "partial_json": text}, **fields}


def resuming(*steps, **settings):
    model = ScriptedModel(*steps)
    client = model.client(middleware=[BetaAutoResumeMiddleware(max_resumes=1)])
    return Agent(MODEL, client=client, tools=[echo], **settings), model


EMPTY = {"type": "text", "text": ""}
HALF = streamed(0, EMPTY, text_delta("One, "), incomplete=True)


async def test_cut_text_is_one_reply_that_is_shown_once_and_paid_for_in_full():
    rest = streamed(0, EMPTY, text_delta("One, ", replayed=True), text_delta("two."))
    agent, model = resuming(Reply(HALF, **CUT), Reply(rest), params={"betas": ["mine"]})
    events = []
    result = await agent.run("Count.", on_event=events.append)
    assert result.text == "".join(e.text for e in of_type(events, "text_delta")) == "One, two."
    assert result.rounds == 1 and len(result.conversation.messages) == 2
    assert model.requests[1]["resumption"] == {"type": "enabled", "token": "t"}
    assert all(b in model.headers[1]["anthropic-beta"] for b in ("mine", "resumption-"))
    assert result.usage.output_tokens == model.totals["output_tokens"]
    assert result.usage.input_tokens == model.totals["input_tokens"]


async def test_a_cut_call_runs_once_it_is_whole_and_the_cache_and_thinking_hold():
    block = {"type": "tool_use", "id": "x", "name": "echo", "input": {}}
    half = streamed(2, block, input_delta('{"word": "l'), incomplete=True)
    rest = streamed(0, block, input_delta('{"word": "l', replayed=True), input_delta('ong"}'))
    agent, model = resuming(
        Reply(thinking("Hm."), call("echo", word="first"), half, **CUT),
        Reply(rest, stop_reason="tool_use"),
        "Done.",
    )
    events = []
    result = await agent.run("Echo. " * 3000, on_event=events.append)
    assert result.text == "Done." and contents(model.requests[2]) == ["first", "long"]
    assert len(of_type(events, "tool_started")) == 2 and not model.rejected
    assert result.conversation.charges()[-1].usage.cache_read_input_tokens > 4000


async def test_a_reply_that_is_still_cut_after_the_last_resume_is_handled_as_ever():
    more = streamed(0, EMPTY, text_delta("One, ", replayed=True), incomplete=True)
    agent, _ = resuming(Reply(HALF, **CUT), Reply(more, **CUT))
    with pytest.raises(ReplyCutOff):
        await agent.run("Count.")


@pytest.mark.parametrize("failure", [Failure(529), Reply(HALF, Fault.CUT)], ids=["refused", "cut"])
async def test_the_parts_before_a_resume_that_fails_are_paid_for(failure):
    first = Reply("word " * 1000, streamed(1, EMPTY, text_delta("One"), incomplete=True), **CUT)
    agent, model = resuming(first, failure, "Done.", retry=QUICK)
    result = await agent.run("Count.")
    assert result.text == "Done." and result.conversation.charges()[0].usage.output_tokens > 1000
    assert result.usage.input_tokens == model.totals["input_tokens"]


async def test_the_history_counts_once_though_each_part_has_read_it():
    long = "word " * 3000
    rest = streamed(0, EMPTY, text_delta("One, ", replayed=True), text_delta("two."))
    steps = call("echo", word=long), Reply(HALF, **CUT), Reply(rest), "Done."
    agent, _ = resuming(*steps, limits=Limits(compact_at=13_000))
    events = []
    first = await agent.run("Go.", on_event=events.append)
    await agent.run(long, conversation=first.conversation, on_event=events.append)
    assert not of_type(events, "cache_missed") + of_type(events, "history_compacted")
