"""A crash can leave any prefix of a journal. Each must open, be shown, and go on.

The journals come from random sessions. FANLOOP_EXAMPLES sets how many are drawn.
"""

import json
import os
import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest
from support import Disk, on_a_virtual_clock, scripted

from fanloop import Context, Conversation, Limits, Retry, RunError, tool
from fanloop.testing import Failure, Fault, Reply, call, check_request, thinking

SESSIONS = int(os.getenv("FANLOOP_EXAMPLES", "25"))
TOO_LONG = Failure(400, message="prompt is too long: 9 tokens > 8 maximum")
STOP_REASONS = [None] * 10 + ["end_turn", "max_tokens", "pause_turn", "refusal"]
EFFECTS = {
    "write": {},
    "migrate": {"exclusive": True},
    "edit": {"exclusive": True, "group": "disk"},
    "pay": {"approval": True},
    "build": {"background_after": 0.5},
}
HARMLESS = {
    "look": {"read_only": True},
    "upsert": {"idempotent": True},
    "ask": {"external": True, "read_only": True},
}


class Session:
    """An agent with two levels of sub-agents, a model that replies at random, and their user."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.disk = Disk()
        self.effects = Counter()
        self.is_finishing = False
        self.models = []
        tools = [self.make_tool(name, options) for name, options in (EFFECTS | HARMLESS).items()]
        self.agent = self.make_agent(tools)
        for _ in range(2):
            self.agent = self.make_agent([*tools, self.agent.as_tool("clerk", "Helps.")])

    def make_tool(self, name, options):
        async def work(ctx: Context[None], task: str) -> str:
            self.effects[ctx.call_id] += name in EFFECTS
            await anyio.sleep(self.draw.choice([0, 0, 1, 3]))
            return "done"

        return tool(work, name=name, **options)

    def make_agent(self, tools):
        agent, model = scripted(
            respond=lambda request: self.reply(request, [each.name for each in tools]),
            tools=tools,
            max_rounds=4,
            retry=Retry(attempts=2, first_delay=0),
            limits=Limits(repairs=1),
        )
        self.models.append(model)
        return agent

    def reply(self, request, names):
        draw = self.draw
        if self.is_finishing or "tools" not in request or draw.random() < 0.2:
            return "Done."
        if draw.random() < 0.1:
            return draw.choice([TOO_LONG, Failure(500), Failure(400)])
        parts = [thinking("Hm."), "So."][: draw.randrange(3)]
        if draw.random() < 0.15:
            parts.append({"type": "server_tool_use", "name": "bash_code_execution", "input": {}})
        chosen = draw.choices([*names, names[-1]], k=draw.randrange(4))
        parts += [call(name, task="Work.") for name in chosen]
        if draw.random() < 0.2:
            parts += ["And", lambda: anyio.sleep(1), *draw.choice([[], [Fault.CUT]])]
        stop_reason = draw.choice(STOP_REASONS)
        return Reply(*parts, stop_reason=stop_reason)

    async def decide(self, conversation, pending):
        if not self.is_finishing and self.draw.random() < 0.2:
            await conversation.deny(pending.id)
        elif pending.kind == "approval":
            await conversation.approve(pending.id)
        else:
            await conversation.answer(pending.id, "Yes.")

    async def act(self, conversation):
        """One thing that a user may do between runs, and then a run, which may be disturbed."""
        draw = self.draw
        for pending in conversation.pending[: draw.randrange(4)]:
            await self.decide(conversation, pending)
        action = draw.choice(["resume"] * 4 + ["prompt", "prompt", "send", "cancel", "rewind"])
        if action == "prompt" or conversation.status == "empty":
            await conversation.add_prompt(f"Task {draw.random()}.")
        elif action == "send":
            await conversation.send("Also this.")
        elif action == "cancel":
            await conversation.cancel()
        elif action == "rewind":
            await conversation.add_prompt(await conversation.rewind(draw.choice([0, -1])))

        agent = self.agent.replace(system=draw.choice(["Old.", "Old.", "Old.", "New."]))
        with suppress(RunError):
            async with agent.stream(conversation=conversation) as run:
                await anyio.sleep(draw.choice([0, 0.25, 0.75, 1.25, 2.25]))
                disturb = [run.cancel, run.suspend, lambda: run.send("And that."), *[dict] * 3]
                with suppress(RuntimeError):  # it may have ended
                    draw.choice(disturb)()
                async for _ in run:
                    pass
                assert (run.result.outcome == "paused") <= bool(run.result.pending)

    def assert_sendable(self, messages):
        """Thinking is left out, since the system prompt that it is bound to varies."""
        for message in messages:
            message["content"] = [each for each in message["content"] if each["type"] != "thinking"]
        asked = [request for request in self.models[-1].requests if "tools" in request]
        if asked:
            check_request({**asked[-1], "messages": [each for each in messages if each["content"]]})

    async def finish(self, conversation, prompt):
        self.is_finishing = True
        if prompt or conversation.status == "empty":
            await conversation.add_prompt("Finish.")
        for _ in range(30):
            for pending in conversation.pending:
                await self.decide(conversation, pending)
            with suppress(RunError):
                await self.agent.run(conversation=conversation)
            if conversation.status == "answered":
                return
        pytest.fail(f"The turn stays {conversation.status}.")


def view(conversation):
    return (
        conversation.messages,
        conversation.status,
        conversation.pending,
        conversation.usage,
        conversation.transcript(),
    )


def unnested(conversation):
    for entry in map(json.loads, conversation.entries):
        while entry["type"] == "nested":
            entry = entry["entry"]
        yield entry


def assert_ran_once_and_never_said_otherwise(effects, conversation):
    assert max(effects.values(), default=0) <= 1
    for entry in unnested(conversation):
        if entry["type"] == "result" and effects[entry["id"]]:
            assert entry.get("failure") not in ("not_run", "denied")
            assert "Not run" not in entry["content"]


def started_calls(conversation):
    for entry in unnested(conversation):
        if entry["type"] == "started":
            yield entry["id"], 1
        elif entry["type"] == "suspended" and entry.get("unstarted"):
            yield entry["id"], 0


@on_a_virtual_clock
@pytest.mark.parametrize("seed", range(SESSIONS))
async def test_any_prefix_of_a_journal_goes_on_and_repeats_no_side_effect(seed):
    session = Session(seed)
    disk = session.disk
    conversation = disk.open()
    for _ in range(5):
        await session.act(conversation)
        assert view(disk.open()) == view(conversation)
        if conversation.status == "cancelled" and not conversation.pending:
            session.assert_sendable(conversation.messages)
        if session.draw.random() < 0.5:
            conversation = disk.open()
    assert_ran_once_and_never_said_otherwise(session.effects, conversation)

    for writes in range(1, len(disk.writes) + 1):
        view(disk.open(after=writes))
    for writes in session.draw.choices(range(1, len(disk.writes) + 1), k=4):
        conversation = disk.open(after=writes)
        session.effects = Counter(dict(started_calls(conversation)))
        await session.finish(conversation, prompt=writes % 2)
        assert_ran_once_and_never_said_otherwise(session.effects, conversation)
        assert view(Conversation.from_entries(conversation.entries)) == view(conversation)
    assert not [why for model in session.models for why in model.rejected]
