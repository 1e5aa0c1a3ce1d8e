"""Whatever else happens in a conversation, the model has the run's tools and no request fails."""

import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
from support import MODEL, noting, reloaded, scripted

from fanloop import Conversation, RunError, tool
from fanloop.testing import Failure, Fault, Reply, call, thinking

FIXED = noting("fixed", [])
POOL = [
    [noting("a", []), tool(FIXED.function, name="a", description="Other.")],
    [noting("b", [], read_only=True)],
    [noting("gated", [], approval=True)],
    [noting("slow", [], background_after=0)],
]


def known_tools(body):
    known = {each["name"]: each.get("description") for each in body["tools"]}
    for message in body["messages"]:
        for block in message["content"] if message["role"] == "system" else ():
            if definition := block["tool"].get("definition"):
                known[definition["name"]] = definition.get("description")
            else:
                del known[block["tool"]["name"]]
    known.pop("wait", None)
    return known


@pytest.mark.parametrize("seed", range(12))
async def test_the_model_always_has_the_tools_of_the_run(seed):
    dice = random.Random(seed)
    source = SimpleNamespace(tools=[])
    wrong = []

    def shuffle():
        source.tools = [dice.choice(versions) for versions in POOL if dice.random() < 0.6]

    def respond(body):
        if "from the runtime" in str(body["messages"][-2:]) or "tools" not in body:
            return "Notes."
        wanted = {each.name: each.definition.get("description") for each in [FIXED, *source.tools]}
        if known_tools(body) != wanted:
            wrong.append(body)
        if dice.random() < 0.1:
            return dice.choice([Reply("Half", Fault.CUT), Failure(401)])
        if dice.random() < 0.4:
            shuffle()
        calls = [call(name) for name in dice.sample(["a", "b", "gated", "slow"], dice.randrange(3))]
        stop_reason = "refusal" if dice.random() < 0.05 else None
        return Reply(thinking("Hm."), *calls or ["Done."], stop_reason=stop_reason)

    agent, model = scripted(respond=respond, tools=[FIXED, source], thread=seed % 3 == 0)
    conversation = Conversation()
    for _ in range(8):
        with suppress(RunError):
            name = "claude-opus-5" if dice.random() < 0.1 else MODEL
            name = "claude-sonnet-5" if dice.random() < 0.1 else name
            for pending in conversation.pending:
                await conversation.approve(pending.id)
            prompt = None if conversation.status == "unfinished" else "Go."
            await agent.replace(model=name).run(prompt, conversation=conversation)
        match dice.randrange(6):
            case 0:
                conversation = reloaded(conversation)
            case 1:
                await conversation.rewind()
            case 2 if conversation.status == "answered":
                await agent.compact(conversation)
            case 3:
                shuffle()
    assert not wrong and not model.rejected
