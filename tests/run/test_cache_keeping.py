"""No prefix is paid for twice where a short wait or a cheap request keeps it."""

from contextlib import suppress

import anyio
import pytest
from pydantic import BaseModel
from support import MODEL, Disk, of_type, on_a_virtual_clock, reloaded

from fanloop import Agent, Budget, Conversation, LimitReached, RunError, passes_replies, tool
from fanloop.testing import Failure, RateLimits, Reply, ScriptedModel, call

LONG = "Be exact. " * 2000  # 5,000 tokens
ANSWER = '{"total": 1}'


class Invoice(BaseModel):
    total: int


async def together(count, run):
    async with anyio.create_task_group() as tasks:
        for number in range(count):
            tasks.start_soon(run, number)


def slow_agent(seconds, *steps, **settings):
    @tool(timeout=10**6)
    async def slow() -> str:
        await anyio.sleep(seconds)
        return "Done."

    model = ScriptedModel(*(steps or [call("slow"), ANSWER]))
    events = []
    settings = {"system": LONG, "tools": [slow], "observers": [events.append], **settings}
    return Agent(MODEL, client=model.client(), **settings), model, events


# Siblings


@on_a_virtual_clock
@pytest.mark.parametrize("shared", ["system", "document"])
async def test_siblings_write_a_cold_prefix_once(shared):
    model = ScriptedModel(respond=lambda _: Reply("Done.", first_token=2))
    agent = Agent(MODEL, system=LONG if shared == "system" else None, client=model.client())
    document = {"type": "text", "text": LONG, "cache_control": {"type": "ephemeral"}}
    opening = [document] if shared == "document" else []
    for seconds in (4, 2):  # cold, and then warm
        began = anyio.current_time()
        await together(10, lambda number: agent.run([*opening, f"Question {number}"]))
        assert anyio.current_time() - began == pytest.approx(seconds)
    assert 5000 <= model.totals["cache_creation_input_tokens"] < 6000


@on_a_virtual_clock
@pytest.mark.parametrize("first", [Failure(400), Reply("Late.", first_token=100)])
async def test_siblings_are_not_held_up_by_a_first_one_that_fails_or_stalls(first):
    model = ScriptedModel(first, respond=lambda _: Reply("Done.", first_token=1))
    agent = Agent(MODEL, system=LONG, client=model.client())
    took = []

    async def run(number):
        began = anyio.current_time()
        with anyio.move_on_after(50), suppress(RunError):
            await agent.run("Go")
            took.append(anyio.current_time() - began)

    await together(5, run)
    assert len(took) == 4 and max(took) < 8


@on_a_virtual_clock
@pytest.mark.parametrize("settings", [{}, {"system": LONG, "params": {"cache_control": None}}])
async def test_nobody_waits_for_a_prefix_that_is_not_cached(settings):
    model = ScriptedModel(respond=lambda _: Reply("Done.", first_token=2))
    agent = Agent(MODEL, client=model.client(), **settings)
    began = anyio.current_time()
    await together(5, lambda _: agent.run("Go"))
    assert anyio.current_time() - began == pytest.approx(2)


# Long calls


@on_a_virtual_clock
@pytest.mark.parametrize("settings", [{}, {"output": Invoice}, {"thread": True}])
async def test_a_long_call_keeps_the_history_warm_at_a_charge_but_with_no_round(settings):
    agent, model, events = slow_agent(720, **settings)
    result = await agent.run("Go", conversation=Disk().open())
    assert (len(model.requests), len(model.refreshes), result.rounds) == (2, 2, 2)
    assert not any("thread" in each for each in model.refreshes)
    assert of_type(events, "request_finished")[-1].usage.cache_read_input_tokens > 5000
    assert not of_type(events, "cache_missed")
    costs = [e.usd for e in events if e.type in ("request_finished", "cache_refreshed")]
    assert costs == [charge.usd for charge in reloaded(result.conversation).charges()]
    assert result.usd == pytest.approx(sum(costs))


@on_a_virtual_clock
async def test_a_long_sub_agent_keeps_its_parent_warm():
    child, _, _ = slow_agent(400, system="Be brief.")
    steps = call("child", task="Go"), "Done."
    agent, model, _ = slow_agent(0, *steps, tools=[child.as_tool("child", "Helps.")])
    await agent.run("Go")
    assert len(model.refreshes) == 1


@on_a_virtual_clock
async def test_refreshes_stop_once_they_have_cost_as_much_as_the_miss(caplog):
    agent, _, events = slow_agent(86_400)
    await agent.run("Go")
    [miss] = of_type(events, "cache_missed")
    assert miss.cause == "expired" and "cache_missed" in caplog.text
    refreshed = sum(each.usd for each in of_type(events, "cache_refreshed"))
    assert refreshed == pytest.approx(miss.usd, rel=0.05)


@on_a_virtual_clock
async def test_refreshes_are_budgeted():
    agent, model, _ = slow_agent(3600, budget=Budget(tokens=12_000))
    with pytest.raises(LimitReached):
        await agent.run("Go")
    assert len(model.refreshes) == 2


@on_a_virtual_clock
@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({}, Reply(call("slow"), usage={"cache_creation_input_tokens": 0})),
        ({"system": None}, call("slow")),
        ({"params": {"cache_control": {"type": "ephemeral", "ttl": "1h"}}}, call("slow")),
    ],
    ids=["no cache shown", "too short", "an hour's entry"],
)
async def test_no_refresh_is_sent_where_it_would_save_nothing(settings, first):
    agent, model, _ = slow_agent(720, first, "Done.", **settings)
    await agent.run("Go")
    assert not model.refreshes


@on_a_virtual_clock
async def test_no_refresh_outlives_its_run():
    agent, model, _ = slow_agent(720)
    with anyio.move_on_after(100):
        await agent.run("Go")
    await anyio.sleep(1000)
    assert not model.refreshes


@on_a_virtual_clock
@pytest.mark.parametrize("seconds", [280, 2000], ids=["overtaken", "expired"])
async def test_a_refresh_that_has_waited_until_it_is_useless_is_not_sent(seconds):
    agent, _, _ = slow_agent(seconds)
    model = ScriptedModel(
        call("slow"), respond=lambda _: "Done.", rate_limits=RateLimits(requests=1)
    )
    agent = agent.replace(client=model.client())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(agent.run, "Go")
        await anyio.sleep(1)
        urgent = agent.replace(system=None, tools=[], priority=1)
        await together(10, lambda _: urgent.run("Now"))
    assert not model.refreshes


@on_a_virtual_clock
async def test_the_request_whose_reply_middleware_passes_is_the_one_kept_warm():
    async def second_opinion(request, next):
        reply = await next(request)
        question = {"role": "user", "content": "Is that safe?"}
        await next(request.replace(system="Judge.", tools=[], messages=[question]))
        return reply

    steps = call("slow"), "Yes.", "Done.", "Yes."
    agent, model, events = slow_agent(400, *steps, model_middleware=[second_opinion])
    await agent.run("Go")
    assert len(model.refreshes) == 1
    assert not of_type(events, "cache_missed")


# What is written


async def test_a_stored_extraction_writes_no_document_but_a_chat_does():
    written = {}
    for output in (Invoice, str):
        agent, _, _ = slow_agent(0, ANSWER, system=None, tools=[], output=output)
        result = await agent.run(LONG, conversation=Disk().open())
        written[output] = result.usage.cache_creation_input_tokens
    assert written[Invoice] == 0 and written[str] >= 5000


# Misses


@passes_replies
async def stamps_the_first_message(request, next):
    stamp = {"role": "user", "content": f"It is round {len(request.messages)}."}
    return await next(request.replace(messages=[stamp, *request.messages]))


@pytest.mark.parametrize(
    ("cause", "first", "second"),
    [
        ("system_or_tools_changed", {}, {"system": "It is noon. " + LONG}),
        ("model_changed", {}, {"model": "claude-opus-5-6"}),
        ("settings_changed", {}, {"params": {"tool_choice": {"type": "none"}}}),
        ("messages_changed", {"model_middleware": [stamps_the_first_message]}, {}),
    ],
)
async def test_a_miss_is_reported_with_its_cause_and_cost(cause, first, second):
    agent, _, events = slow_agent(0, "One.", "Two.", **first)
    conversation = (await agent.run(LONG)).conversation
    await agent.replace(**second).run("More", conversation=conversation)
    [miss] = of_type(events, "cache_missed")
    assert miss.cause == cause and miss.tokens >= 5000 and miss.usd > 0.01


async def test_a_miss_is_found_after_a_reload_too():
    agent, _, events = slow_agent(0, "One.", "Two.", "Three.")
    conversation = reloaded((await agent.run(LONG)).conversation)
    conversation = reloaded((await agent.run("More", conversation=conversation)).conversation)
    assert not of_type(events, "cache_missed")
    await agent.replace(system="New. " + LONG).run("More", conversation=conversation)
    assert [miss.cause for miss in of_type(events, "cache_missed")] == ["system_or_tools_changed"]


@on_a_virtual_clock
@pytest.mark.parametrize("between", ["an hour", "a rewind", "a summary"])
async def test_a_miss_that_was_to_be_expected_is_not_reported(between):
    agent, _, events = slow_agent(0, "One.", "Two.", "Three.", "Four.")
    conversation = Conversation()
    await agent.run(LONG, conversation=conversation)
    await agent.run("Also " + LONG, conversation=conversation)
    if between == "an hour":
        await anyio.sleep(3600)
    elif between == "a rewind":
        await conversation.rewind()
    else:
        await agent.compact(conversation)
    await agent.run("More " + LONG, conversation=conversation)
    assert not of_type(events, "cache_missed")
