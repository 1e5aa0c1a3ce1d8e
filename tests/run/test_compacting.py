"""Summaries before the window is full, and on demand."""

import pytest
from support import MODEL, of_type, scripted

from fanloop import Agent, ContextOverflow, Conversation, Limits, tool
from fanloop.testing import Reply, ScriptedModel, call, thinking

SYSTEM = "Be exact. " * 2000


async def read():
    return "x" * 20_000


def asks_in_place(request):
    return "write notes" in request["messages"][-1]["content"][-1].get("text", "")


def reader(rounds, in_place="The notes.", **settings):
    left = iter(range(rounds))

    def respond(request):
        if asks_in_place(request):
            return in_place
        if "tools" not in request:
            return "The notes from a transcript."
        return "Done." if next(left, None) is None else [thinking("Next."), call("read")]

    model = ScriptedModel(respond=respond)
    settings = {"system": SYSTEM, "tools": [read], "max_rounds": 100, **settings}
    return Agent(MODEL, client=model.client(), **settings), model


async def test_requests_stay_near_the_limit_and_summaries_read_the_cache():
    agent, model = reader(30, limits=Limits(compact_at=40_000))
    events = []
    assert (await agent.run("The task", on_event=events.append)).text == "Done."
    usages = [each.usage for each in of_type(events, "request_finished")]
    summaries = [u for u, body in zip(usages, model.requests, strict=True) if asks_in_place(body)]
    replies = [usage for usage in usages if usage not in summaries]

    assert not model.rejected and 3 <= len(summaries) == len(of_type(events, "history_compacted"))
    assert max(usage.total_tokens for usage in replies) < 41_000
    for usage in summaries:
        assert usage.cache_read_input_tokens > 0.8 * usage.total_tokens
        assert usage.cache_creation_input_tokens == 0
    assert model.requests[-1]["messages"][0]["content"][0]["text"] == "The task"
    assert "notes" not in "".join(each.text for each in of_type(events, "text_delta"))


@pytest.mark.parametrize(
    "in_place", [call("read"), Reply("Cut of", stop_reason="max_tokens")], ids=["a call", "cut"]
)
async def test_a_reply_that_is_no_whole_summary_is_not_used(in_place):
    agent, _ = reader(10, in_place, limits=Limits(compact_at=40_000))
    events = []
    await agent.run("The task", on_event=events.append)
    summaries = {each.summary for each in of_type(events, "history_compacted")}
    assert summaries == {"The notes from a transcript."}
    assert len(of_type(events, "tool_started")) == 10


async def test_a_limit_below_the_system_prompt_does_not_summarise_every_round():
    async def read():
        return "short"

    agent, model = reader(5, tools=[read], limits=Limits(compact_at=2000))
    await agent.run("The task")
    assert len(model.requests) == 6


async def test_a_summary_on_demand_keeps_the_answer_and_the_transcript():
    agent, model = reader(4)
    conversation = (await agent.run("The task", conversation=Conversation())).conversation
    transcript, before = conversation.transcript(), conversation.usage

    assert await agent.compact(conversation) == "The notes."
    spent = conversation.usage - before
    assert spent.cache_read_input_tokens > 0.95 * spent.total_tokens
    prompt, *rest = conversation.transcript()
    assert (conversation.status, prompt.text, rest) == ("answered", "The task", transcript[1:])
    assert prompt.spans[:-1] == transcript[0].spans  # the summary's request is in the timeline
    assert len(str(conversation.messages)) < 25_000
    assert conversation.messages[-1]["content"][0]["text"] == "Done."
    await agent.run("More", conversation=Conversation.from_json(conversation.to_json()))
    assert "The notes." in str(model.requests[-1]) and not model.rejected


async def test_a_summary_on_demand_that_fails_changes_nothing():
    cut = Reply("Cut of", stop_reason="max_tokens")
    agent, _ = scripted("One.", respond=lambda _: cut)
    conversation = (await agent.run("Go")).conversation
    messages = conversation.messages
    with pytest.raises(ContextOverflow, match="no whole summary"):
        await agent.compact(conversation)
    assert (conversation.messages, conversation.status) == (messages, "answered")


async def test_there_may_be_nothing_to_summarise_or_no_way_to():
    agent, _ = scripted(call("read"), tools=[tool(read, approval=True)])
    assert await agent.compact(Conversation()) == ""
    with pytest.raises(ValueError, match="Resume it first"):
        await agent.compact((await agent.run("Go")).conversation)


@pytest.mark.parametrize("stop_reason", ["max_tokens", "refusal"])
async def test_a_history_that_fits_goes_on_without_a_summary_that_fails(stop_reason):
    steps = iter([call("read")] * 6)

    def respond(request):
        if "tools" not in request or asks_in_place(request):
            return Reply("Cut of", stop_reason=stop_reason)
        return next(steps, "Done.")

    limits = Limits(compact_at=10_000, repairs=0)
    agent, model = scripted(respond=respond, tools=[read], limits=limits)
    assert (await agent.run("The task")).text == "Done."
    assert len(model.requests) == 7 + 2  # one try in place, and one from a transcript


@pytest.mark.parametrize(
    "blocks",
    [
        [
            {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []},
        ],
        [{"type": "compaction", "content": "The server's notes."}],
    ],
    ids=["searches", "compaction"],
)
async def test_a_count_over_several_passes_is_not_taken_for_the_size_of_the_history(blocks):
    summed = Reply(*blocks, "Found.", usage={"input_tokens": 250_000})
    agent, _ = scripted("word " * 48_000, summed, "Done.", limits=Limits(compact_at=150_000))
    conversation, events = Conversation(), []
    for prompt in ("Write.", "Search.", "And?"):
        await agent.run(prompt, conversation=conversation, on_event=events.append)
    assert not of_type(events, "history_compacted")
