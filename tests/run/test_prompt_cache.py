"""Ordinary conversations read from the prompt cache, as the scripted model accounts for it."""

from itertools import pairwise

import anyio
from support import MODEL, of_type

from fanloop import Agent, Conversation, tool
from fanloop.testing import ScriptedModel, call, thinking

SYSTEM = "Be exact. " * 2000


async def read():
    return "x" * 8000


def agent_on(model, events, *tools):
    return Agent(
        MODEL, system=SYSTEM, tools=tools, client=model.client(), observers=[events.append]
    )


def assert_each_reads_all_of_the_last(events):
    usages = [each.usage for each in of_type(events, "request_finished")]
    assert len(usages) > 2
    for before, after in pairwise(usages):
        cached = before.cache_read_input_tokens + before.cache_creation_input_tokens
        assert after.cache_read_input_tokens == cached > 0
        assert after.input_tokens < 100


async def test_across_rounds_however_wide_and_across_turns():
    steps = [thinking("Hm."), call("read")], [call("read")] * 30, call("read"), "One.", "Two."
    events = []
    agent = agent_on(ScriptedModel(*steps), events, read)
    result = await agent.run("Go")
    await agent.run("More", conversation=result.conversation)
    assert_each_reads_all_of_the_last(events)


async def test_across_a_pause_and_a_restart_of_the_process():
    model, events = ScriptedModel(call("read"), call("read"), "Done."), []
    saved = None
    for prompt in ("Go", None, None):
        conversation = Conversation.from_json(saved) if saved else Conversation()
        for waiting in conversation.pending:
            await conversation.approve(waiting.id)
        agent = agent_on(model, events, tool(read, approval=True))
        await agent.run(prompt, conversation=conversation)
        saved = conversation.to_json()
    assert_each_reads_all_of_the_last(events)


async def test_across_a_late_result():
    waiting, events = anyio.Event(), []

    @tool(background_after=0)
    async def slow():
        await waiting.wait()
        return "y" * 8000

    def listen(event):
        if event.type == "tool_started" and event.name == "wait":
            waiting.set()

    model = ScriptedModel(call("slow"), call("read"), call("wait"), call("read"), "Done.")
    await agent_on(model, events, slow, read).run("Go", on_event=listen)
    assert_each_reads_all_of_the_last(events)
