"""What a screen is shown of a conversation, and going back in it."""

import pytest
from support import Held, finish, noting, reloaded, said, scripted, unmarked

from fanloop import Conversation, RequestRejected, ToolError, tool
from fanloop.testing import Failure, call, thinking


def outline(items):
    return [
        (item.name, item.state) if item.type == "call" else getattr(item, "text", item.type)
        for item in items
    ]


async def test_between_two_approvals_each_call_has_its_true_state():
    @tool
    async def broken():
        raise ToolError("No.")

    tools = [broken, *(noting(name, [], approval=True) for name in ("refund", "mail", "close"))]
    agent, _ = scripted(["On it.", *(call(each.name) for each in tools)], tools=tools)
    conversation = (await agent.run("Go.")).conversation
    refund, mail, _ = conversation.pending
    await conversation.approve(refund.id)
    await conversation.deny(mail.id)
    await agent.run(conversation=conversation)
    items = reloaded(conversation).transcript()
    assert outline(items) == [
        "Go.",
        "On it.",
        ("broken", "error"),
        ("refund", "ok"),
        ("mail", "denied"),
        ("close", "waiting"),
    ]
    assert (items[3].content, items[5].waits_for) == ("refund done", "approval")
    assert items[0].time <= items[1].time <= items[3].time


async def test_the_status_follows_the_turn():
    agent, _ = scripted(
        call("pay"), Failure(400), "Done.", tools=[noting("pay", [], approval=True)]
    )
    conversation = Conversation()

    def status():
        assert reloaded(conversation).status == conversation.status
        return conversation.status

    assert status() == "empty"
    await conversation.add_prompt("Go.")
    assert status() == "unfinished"
    await agent.run(conversation=conversation)
    assert status() == "paused"
    await conversation.cancel()
    assert (status(), conversation.pending) == ("cancelled", [])
    with pytest.raises(RequestRejected):
        await agent.run(conversation=conversation)
    assert (status(), conversation.transcript()[-1].error) == ("failed", "RequestRejected")
    await agent.run(conversation=conversation)
    assert status() == "answered"
    assert outline(conversation.transcript()) == ["Go.", "", ("pay", "not_run"), "Done."]


async def test_the_transcript_has_what_a_summary_replaced_and_none_of_the_runtimes_notes():
    too_long = Failure(400, message="prompt is too long: 9 tokens > 8 maximum")
    agent, _ = scripted("1", too_long, "A summary.", "Not JSON.", "2")
    conversation = (await agent.run("One.")).conversation
    await agent.replace(output=int).run("Two.", conversation=conversation)
    assert "A summary." in str(conversation.messages)
    assert outline(conversation.transcript()) == ["One.", "1", "Two.", "2"]


async def test_a_sub_agents_transcript_is_inside_its_call():
    child, _ = scripted(call("pay"), tools=[noting("pay", [], approval=True)])
    parent, _ = scripted(call("clerk", task="Pay."), tools=[child.as_tool("clerk", "Pays.")])
    clerk = reloaded((await parent.run("Go.")).conversation).transcript()[-1]
    assert outline(clerk.subagent) == ["Pay.", "", ("pay", "waiting")]


async def test_a_rewind_and_the_same_prompt_make_the_same_request():
    agent, model = scripted([thinking("Hm."), "One."], "Two.", "Again.")
    conversation = (await agent.run("First.")).conversation
    await agent.run("Second.", conversation=conversation)
    entries = conversation.entries
    prompt = await conversation.rewind()
    assert conversation.entries[: len(entries)] == entries
    assert conversation.status == "answered"
    await agent.run(prompt, conversation=conversation)
    assert unmarked(model.requests[2]) == unmarked(model.requests[1])
    assert outline(reloaded(conversation).transcript()) == ["First.", "One.", "Second.", "Again."]


async def test_a_rewind_tells_the_model_of_side_effects_once():
    tools = [
        noting("pay", []),
        noting("look", [], read_only=True),
        noting("mail", [], approval=True),
    ]
    calls = [call("pay", text="A1"), call("look"), call("mail")]
    agent, model = scripted(calls, "Edited.", "Edited again.", tools=tools)
    conversation = (await agent.run("Original.")).conversation
    for prompt in ("Edit.", "Second edit."):
        await conversation.rewind(conversation.transcript()[0])
        conversation = reloaded(conversation)
        assert (conversation.status, conversation.pending) == ("empty", [])
        await agent.run(prompt, conversation=conversation)
        sent = said(model.requests[-1])
        assert sent.count("A1") == 1
        assert not any(word in sent for word in ("Original.", "look", "mail"))
        assert outline(conversation.transcript())[0] == prompt


async def test_a_rewind_reaches_behind_a_summary():
    too_long = Failure(400, message="prompt is too long: 9 tokens > 8 maximum")
    agent, model = scripted("One.", "Two.", too_long, "A summary.", "Three.", "Edited.")
    conversation = Conversation()
    for prompt in ("First.", "Second.", "Third."):
        await agent.run(prompt, conversation=conversation)
    await conversation.rewind(1)
    await agent.run("Edit.", conversation=conversation)
    sent = [message["content"][0]["text"] for message in model.requests[-1]["messages"]]
    assert sent == ["First.", "One.", "Edit."]


async def test_a_rewind_does_not_revive_a_turn_that_was_cancelled():
    work = Held("work")
    agent, _ = scripted(call("work"), "Two.", tools=[work.tool])
    async with agent.stream("First.") as run:
        await work.began.wait()
        run.cancel()
        await finish(run)
    await agent.run("Second.", conversation=run.conversation)
    await run.conversation.rewind()
    assert run.conversation.status == "cancelled"


@pytest.mark.parametrize(("to", "error"), [(1, ValueError), (-2, ValueError), ("0", TypeError)])
async def test_a_rewind_to_nowhere_changes_nothing(to, error):
    conversation = (await scripted("One.")[0].run("First.")).conversation
    entries = conversation.entries
    with pytest.raises(error, match="prompt"):
        await conversation.rewind(to)
    assert conversation.entries == entries
