"""A journal grows by what was said, and opening it takes work in proportion."""

import sys
from contextlib import suppress

import pytest
from support import MODEL, scripted

from fanloop import Agent, Conversation
from fanloop.testing import ScriptedModel, thinking


@pytest.fixture
def anyio_backend():
    return "asyncio"


def steps_to_open(entries):
    """The lines of Python that a replay runs, each pass through a loop counted."""
    steps = 0

    def count(frame, event, argument):
        nonlocal steps
        steps += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        assert Conversation.from_entries(entries).messages
    finally:
        sys.settrace(previous)
    return steps


async def test_opening_is_linear_with_a_system_prompt_that_changes_each_turn():
    model = ScriptedModel(respond=lambda _: [thinking("Hm."), "Yes."], strict=False, record=False)
    agent = Agent(MODEL, client=model.client())
    conversation = Conversation()
    steps = {}
    for turn in range(1, 101):
        await agent.replace(system=f"It is {turn} o'clock.").run("Now?", conversation=conversation)
        if turn in (10, 100):
            steps[turn] = steps_to_open(conversation.entries)
    assert sum(b'"setup"' in entry and b"restart" in entry for entry in conversation.entries) == 99
    assert steps[100] < 11 * steps[10]


async def test_blocked_prompts_add_only_their_own_size():
    async def guard(request, next):
        raise PermissionError

    agent, _ = scripted(model_middleware=[guard])
    history = [{"role": role, "content": "word " * 2000} for role in ("user", "assistant") * 30]
    conversation = Conversation.from_messages(history)
    before = len(conversation.to_json())
    for _ in range(200):
        with suppress(PermissionError):
            await agent.run("Forbidden", conversation=conversation)
    assert before > 600_000
    assert len(conversation.to_json()) - before < 200 * 400
