"""Runs that outgrow the context window."""

import gc
import json

import anyio
import pytest
from support import MODEL, Held, contents, of_type, scripted, unmarked

from fanloop import Agent, ContextOverflow, Conversation, Limits, tool
from fanloop.testing import Reply, ScriptedModel, call, thinking


async def read(size: int):
    return "x" * size


def reader(rounds, size, window, **settings):
    left = iter(range(rounds))

    def respond(request):
        if "tools" not in request:
            return "The notes."
        return "Done." if next(left, None) is None else [thinking("Next."), call("read", size=size)]

    model = ScriptedModel(respond=respond, context_window=window)
    return Agent(MODEL, client=model.client(), tools=[read], max_rounds=1000, **settings), model


@pytest.mark.slow
async def test_500_rounds_fit_a_small_window_and_keep_the_task():
    agent, model = reader(500, 300, window=4000)
    events = []
    result = await agent.run("The task", on_event=events.append)

    assert (result.text, result.rounds) == ("Done.", 501)
    assert all("prompt is too long" in reason for reason in model.rejected)
    assert len(of_type(events, "history_compacted")) > 10
    task, summary = model.requests[-1]["messages"][0]["content"]
    assert task["text"] == "The task" and summary["text"].endswith("The notes.")
    assert "notes" not in "".join(event.text for event in of_type(events, "text_delta"))
    assert (
        sum(json.loads(entry)["type"] == "result" for entry in result.conversation.entries) == 500
    )
    assert (
        Conversation.from_json(result.conversation.to_json()).messages
        == result.conversation.messages
    )


async def test_a_round_larger_than_the_window_is_summarised_in_pieces():
    agent, model = reader(1, 50_000, window=4000)
    assert (await agent.run("The task")).text == "Done."
    assert sum(json.dumps(request).count("x") for request in model.requests) >= 50_000


async def test_a_prompt_that_cannot_fit_raises_and_a_later_one_goes_on():
    agent, _ = reader(0, 0, window=1000)
    with pytest.raises(ContextOverflow) as raised:
        await agent.run("long " * 2000)
    assert (await agent.run("Short", conversation=raised.value.result.conversation)).text == "Done."


async def test_a_prompt_that_cannot_fit_costs_little_and_no_history():
    agent, model = reader(1, 10, window=2000)
    conversation = (await agent.run("The task")).conversation
    before = [block for message in conversation.messages for block in message["content"]]
    with pytest.raises(ContextOverflow) as raised:
        await agent.run("long " * 200_000, conversation=conversation)
    assert raised.value.result.usage.input_tokens < 2000
    await agent.run("Short", conversation=conversation)
    sent = [
        block
        for message in unmarked(model.requests[-1]["messages"])
        for block in message["content"]
    ]
    assert sent == [*before, {"type": "text", "text": "Short"}]


async def test_an_imported_history_keeps_its_latest_task():
    agent, model = reader(30, 300, window=2000)
    said = [("user", "Hello"), ("assistant", "Hi"), ("user", "The task")]
    await agent.run(
        conversation=Conversation.from_messages(
            [{"role": role, "content": text} for role, text in said]
        )
    )
    assert [block["text"] for block in model.requests[-1]["messages"][0]["content"][:2]] == [
        "Hello",
        "The task",
    ]


async def test_a_reply_that_runs_out_of_window_is_asked_for_again():
    cut = Reply("Half", stop_reason="model_context_window_exceeded")
    agent, _ = scripted(call("read", size=999), cut, "The notes.", "Done.", tools=[read])
    assert (await agent.run("Go")).text == "Done."


async def test_summarising_can_be_turned_off():
    agent, _ = reader(5, 2000, window=1000, limits=Limits(compactions=0))
    with pytest.raises(ContextOverflow):
        await agent.run("Go")


async def test_the_apis_compaction_and_tool_search_pass_through():
    block = {"type": "compaction", "content": "Summary"}
    reference = [{"type": "tool_reference", "tool_name": "read"}]

    async def find():
        return reference

    params = {
        "betas": ["compact-2026-01-12"],
        "context_management": {"edits": [{"type": "compact_20260112"}]},
    }
    tools = [find, tool(read, params={"defer_loading": True})]
    steps = Reply(block, stop_reason="compaction"), call("find"), call("read", size=1), "Done."
    agent, model = scripted(*steps, tools=tools, params=params)
    await agent.run("Go")
    assert model.requests[1]["messages"][-1]["content"][0].items() >= block.items()
    assert (contents(model.requests[2]), contents(model.requests[3])) == ([reference], ["x"])
    assert (
        model.requests[0]["tools"][1]["defer_loading"]
        and "cache_control" not in model.requests[0]["tools"][1]
    )


@pytest.mark.parametrize("thread", [False, True])
async def test_a_run_that_answers_leaves_nothing_for_the_garbage_collector(thread):
    job = Held("job", background_after=0)

    def listen(event):
        if event.type == "tool_backgrounded":
            job.release.set()

    child, _ = scripted("Helped.")
    steps = [call("job"), call("helper", task="Help"), call("wait")], "[]", "[1]"
    tools = [job.tool, child.as_tool("helper", "Helps.")]
    agent, _ = scripted(*steps, tools=tools, output=list[int], validate=bool, thread=thread)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert (await agent.run("Go", on_event=listen)).output == [1]
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        modules = {type(each).__module__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert [name for name in modules if name.startswith("fanloop._")] == []
