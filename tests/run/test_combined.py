"""Random mixes of background calls with every other feature, on a virtual clock.

FANLOOP_EXAMPLES sets how many examples the test draws.
"""

import os
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import count
from time import time

import anyio
import pytest
from support import MODEL, Disk, on_a_virtual_clock, reloaded, said

from fanloop import (
    Agent,
    Budget,
    Context,
    Decision,
    Deferred,
    LimitReached,
    Limits,
    Retry,
    RunError,
    tool,
)
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, thinking

EXAMPLES = int(os.getenv("FANLOOP_EXAMPLES", "25"))
CRASHES = 4 if EXAMPLES < 100 else 1000  # in a long search, after every write
OPTIONS = {
    "write": {},
    "read": {"read_only": True},
    "pay": {"approval": True},
    "ask": {"external": True},
    "job": {"background_after": 1},
    "job_alone": {"background_after": 1, "exclusive": True},
    "job_aside": {"background_after": 0, "exclusive": True, "overlap_in_background": True},
    "job_if_approved": {"background_after": 1, "approval": True},
    "read_slowly": {"background_after": 0, "read_only": True},
    "pay_soon": {"approval": True, "expires_after": 30},
    "defer": {},
    "defer_read": {"read_only": True},
    "defer_alone": {"background_after": 1, "exclusive": True},
    "question_once": {"background_after": 1},
    "question_again": {"idempotent": True, "approval": True, "background_after": 1},
    "question_read": {"read_only": True},
}
MISHAPS = ("pause", "cut", "refusal", "down", "too long", "empty")
SERVER_CALLS = ("server_tool_use", "web_search_tool_result")


class Scenario:
    """Agents whose models improvise, until `is_calm` has them answer."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.keys = count()
        self.effects = []
        self.is_calm = False
        self.async_tools = self.random.choice([True, True, True, False, "ignored"])
        self.models = []
        self.conversation = None
        self.agent = self.make_agent(depth=0)

    def make_tool(self, name):
        async def work(ctx: Context[None], key: int, seconds: float) -> str | Deferred:
            if not OPTIONS[name].keys() & {"read_only", "idempotent"}:
                self.effects.append(key)
            await anyio.sleep(seconds)
            if name.startswith("defer"):
                if self.random.random() < 0.2:
                    with suppress(ValueError):  # the call's reply may still be streaming
                        await self.conversation.answer(ctx.call_id, "Early.")
                return Deferred(key, expires_after=self.random.choice([None, 0, 30]))
            if name.startswith("question"):
                # A question that keeps its run must expire, since the user may ignore it.
                patience = [0, 30] if name == "question_once" else [None, 0, 30]
                for question in "Sure?", "Really?":
                    answer = await ctx.ask(question, expires_after=self.random.choice(patience))
                    assert answer == question.upper()
            return f"Result {key}. " + "x" * 1500

        return tool(work, name=name, timeout=None if name == "ask" else 50, **OPTIONS[name])

    def make_agent(self, depth):
        choose = self.random.choice
        tools = list(map(self.make_tool, OPTIONS))
        if depth < 2:
            helper = self.make_agent(depth + 1)
            tools.append(helper.as_tool("helper", "Helps.", background_after=choose([None, 1])))
        names = [each.name for each in tools]
        model = ScriptedModel(
            respond=lambda request: self.respond(request, names),
            async_tools=self.async_tools,
            context_window=choose([None, None, 4000]),
        )
        self.models.append(model)

        async def guard(request, next):
            if not self.is_calm and self.random.random() < 0.1:
                raise LimitReached("The cap is reached.", "cap")
            return await next(request)

        async def check(answer):
            await anyio.sleep(1)
            return answer != "Wrong."

        return Agent(
            MODEL,
            client=model.client(),
            tools=tools,
            validate=choose([None, check]),
            thread=choose([False, False, True]),
            model_middleware=choose([[], [], [guard]]),
            max_parallel_calls=choose([1, 64, 64]),
            max_rounds=choose([4, 12]),
            limits=Limits(compact_at=choose([None, 2000])),
            budget=choose([None, None, Budget(seconds=30, last_answer=True)]),
            retry=Retry(attempts=2, fallback_models=choose([[], ["claude-opus-5-5"]])),
        )

    def respond(self, request, names):
        choose = self.random.choice
        if "tools" not in request or "write notes" in str(request["messages"][-1]):
            return "The notes."
        blocks = [block for message in request["messages"] for block in message["content"]]
        ids = Counter(b.get("id") or b["tool_use_id"] for b in blocks if b["type"] in SERVER_CALLS)
        parts = [
            {"type": "web_search_tool_result", "tool_use_id": call_id, "content": []}
            for call_id, times in ids.items()
            if times == 1
        ]
        if self.is_calm or request.get("tool_choice"):
            return Reply(*parts, "Done.")
        parts += choose([[], [thinking("Hm.")]])
        pace = {"first_token": choose([0, 2]), "delta_delay": choose([0, 0.3])}
        match choose(["calls"] * 10 + ["answer"] * 6 + list(MISHAPS)):
            case "answer":
                return Reply(*parts, choose(["Done.", "Done.", "Wrong."]), **pace)
            case "pause":
                search = {"type": "server_tool_use", "name": "web_search", "input": {}}
                return Reply(*parts, search, stop_reason="pause_turn", **pace)
            case "refusal":
                return Reply("No.", stop_reason="refusal", **pace)
            case "too long":
                return Reply(*parts, self.make_call("job"), stop_reason="max_tokens", **pace)
            case "empty":
                return Reply(*parts, **pace)
            case "down":
                return Failure(529)
            case "cut":
                return Reply(self.make_call("read_slowly"), "And", Fault.CUT, **pace)
        likely = [*names, "wait", "job", "pay", names[-1], names[-1]]
        calls = [self.make_call(choose(likely)) for _ in range(choose([1, 2, 4]))]
        return Reply(*parts, *calls, **pace)

    def make_call(self, name):
        if name == "wait":
            return call("wait", **self.random.choice([{}, {"timeout_seconds": 3}]))
        if name == "helper":
            return call(name, task=f"Task {next(self.keys)}")
        return call(name, key=next(self.keys), seconds=self.random.choice([0, 0.5, 2, 9, 60]))

    def decisions(self, conversation):
        return [
            Decision(each.id, "deny")
            if self.random.random() < 0.2
            else Decision(each.id, "approve")
            if each.kind == "approval"
            else Decision(each.id, "answer", each.info.upper())
            if each.kind == "question"
            else Decision(each.id, "answer", "Yes.")
            for each in conversation.pending
            if each.expires_at is None or each.expires_at > time() + 5
            if self.is_calm or self.random.random() < 0.8
        ]

    async def run(self, prompt, conversation):
        """One run, with a user who meddles."""

        def decide_at_the_last_moment(event):
            if event.type.endswith(("finished", "paused")) and self.random.random() < 0.3:
                with suppress(RuntimeError):
                    run.decide(*self.decisions(conversation))

        self.conversation = conversation
        agent = self.agent.replace(observers=[decide_at_the_last_moment])
        async with agent.stream(prompt, conversation=conversation) as run:
            with suppress(RunError):
                async for event in run:
                    luck = self.random.random()
                    if luck < 0.1:
                        await anyio.sleep(self.random.choice([0, 1]))
                    with suppress(RuntimeError):  # it may have ended meanwhile
                        if luck < (0.5 if event.type == "calls_pending" else 0.02):
                            run.decide(*self.decisions(conversation))
                        if luck < 0.01:
                            run.send("And this.")
                        elif luck > 0.99:
                            self.random.choice([run.cancel, run.suspend])()
        assert run.result.outcome != "paused" or run.result.pending
        assert reloaded(conversation).messages == conversation.messages
        assert "AssertionError" not in conversation.to_json()
        for item in conversation.transcript():
            if getattr(item, "name", None) == "helper" and item.state == "ok":
                assert item.content in ("Done.", "Wrong.", '""')

    async def finish(self, conversation):
        """Resume until there is an answer, or give a new prompt if the turn cannot go on."""
        self.is_calm = True
        self.conversation = conversation
        agent = self.agent.replace(budget=None, max_rounds=100)
        while conversation.status != "answered":
            await conversation.decide(*self.decisions(conversation))
            is_over = conversation.status == "empty" or conversation.stop_reason == "refusal"
            await agent.run("Finish." if is_over else None, conversation=conversation)


@on_a_virtual_clock
@pytest.mark.parametrize("seed", range(EXAMPLES))
async def test_no_mix_of_features_hangs_repeats_an_effect_or_sends_a_bad_request(seed):
    scenario = Scenario(seed)
    disk = Disk()
    append = disk.append
    effects_before_write = []

    async def slow_append(position, entries):
        await anyio.sleep(scenario.random.choice([0, 0.2]))
        effects_before_write.append(len(scenario.effects))
        await append(position, entries)

    disk.append = slow_append
    conversation = disk.open()
    with anyio.fail_after(100_000):
        await scenario.run("Go.", conversation)
        for _ in range(3):
            step = scenario.random.choice(["resume", "prompt", "rewind", "compact", "cancel"])
            await conversation.decide(*scenario.decisions(conversation))
            if step == "rewind":
                await conversation.rewind()
            if step == "cancel":
                await conversation.cancel()
            if step == "compact":
                with suppress(ValueError, LimitReached):  # a call waits, or the cap is reached
                    await scenario.agent.compact(conversation)
            resumes = step in ("resume", "compact", "cancel") and conversation.messages
            await scenario.run(None if resumes else "Go on.", conversation)
        await scenario.finish(conversation)
        assert len(scenario.effects) == len(set(scenario.effects))

        effects = scenario.effects
        for writes in scenario.random.sample(
            range(len(disk.writes)), min(CRASHES, len(disk.writes))
        ):
            scenario.effects = effects[: effects_before_write[writes]]
            await scenario.finish(disk.open(after=writes))
            assert len(scenario.effects) == len(set(scenario.effects))

        other = ScriptedModel("Fine.")
        await Agent(MODEL, client=other.client()).run("And?", conversation=conversation)
    assert "status" not in said(other.requests[0])
    if scenario.async_tools is True:
        refusals = [each for model in scenario.models for each in model.rejected]
        assert [each for each in refusals if not re.search("thread|too long", each, re.I)] == []
