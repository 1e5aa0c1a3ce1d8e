"""Sub-agents and budgets."""

import json

import anyio
import pytest
from support import MODEL, contents, of_type, on_a_virtual_clock, results, scripted

from fanloop import Agent, Budget, Client, Context, LimitReached, Limits, tool
from fanloop.testing import Reply, ScriptedModel, call


def once(name, **input):
    """Call a tool, then repeat its result."""
    return lambda request: str(contents(request)[0]) if results(request) else call(name, **input)


def costs(tokens, *parts):
    return Reply(*parts, usage={"input_tokens": tokens, "output_tokens": 0})


async def noop():
    pass


async def test_sub_agents_overlap_with_live_events_deps_and_usage():
    both_seen, events = anyio.Event(), []

    async def meet(ctx: Context[str]):
        await both_seen.wait()
        return ctx.deps

    def listen(event):
        events.append(event)
        if (
            len([e for e in of_type(events, "subagent_event") if e.event.type == "tool_started"])
            == 2
        ):
            both_seen.set()

    child, _ = scripted(respond=once("meet"), tools=[meet])
    calls = [{**call("child", task="Meet"), "id": id} for id in "ab"]
    parent, model = scripted(calls, "Done.", tools=[child.as_tool("child", "Meets.")])
    result = await parent.run("Go", deps="shared", on_event=listen)

    wrapped = of_type(events, "subagent_event")
    assert contents(model.requests[1]) == ["shared", "shared"]
    assert (
        "What to do"
        in model.requests[0]["tools"][0]["input_schema"]["properties"]["task"]["description"]
    )
    assert {event.call_id for event in wrapped} == {"a", "b"}
    assert json.loads(wrapped[-1].to_json())["event"]["type"] == "run_finished"
    assert result.usage.requests == 6 and result.conversation.usage == result.usage


async def test_cancellation_flows_down():
    started, cleaned = anyio.Event(), []

    async def hang():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            cleaned.append(True)

    child, _ = scripted(call("hang"), tools=[hang])
    parent, _ = scripted(call("child", task="Hang"), tools=[child.as_tool("child", "Hangs.")])
    async with parent.stream("Go") as run:
        await started.wait()
    assert cleaned and run.result.usage.requests == run.conversation.usage.requests == 2


async def test_nesting_shares_a_limit_without_deadlock_and_is_bounded():
    @tool(limit=1)
    async def deeper():
        return (await agent.run("Go")).text

    agent, model = scripted(respond=once("deeper"), tools=[deeper], limits=Limits(subagent_depth=3))
    assert (await agent.run("Go")).text == "The tool failed with LimitReached."
    assert len(model.requests) == 8


async def test_a_sub_agents_failure_is_a_result_with_its_last_words():
    child, _ = scripted(Reply("Half", stop_reason="max_tokens"))
    parent, _ = scripted(
        respond=once("child", task="Write"), tools=[child.as_tool("child", "Writes.")]
    )
    assert (
        await parent.run("Go")
    ).text == "The sub-agent stopped with ReplyCutOff. Its last words: Half"


def test_a_sub_agent_with_side_effects_cannot_be_read_only():
    with pytest.raises(ValueError, match="side"):
        Agent(MODEL, tools=[noop]).as_tool("child", "Helps.", read_only=True)


@pytest.mark.parametrize(
    ("budget", "limit"), [(Budget(tokens=250_000), "tokens"), (Budget(usd=0.5), "usd")]
)
async def test_a_budget_covers_sub_agents_and_leaves_a_conversation_that_resumes(budget, limit):
    steps = [costs(100_000, call("noop")) for _ in range(2)]
    child, child_model = scripted(*steps, "Spent.", tools=[noop])
    tools = [child.as_tool("child", "Spends.")]
    parent, _ = scripted(
        costs(100_000, call("child", task="Spend")), "Done.", tools=tools, budget=budget
    )
    with pytest.raises(LimitReached) as raised:
        await parent.run("Go")
    assert (raised.value.limit, raised.value.result.usage.total_tokens) == (limit, 300_000)
    assert len(child_model.requests) == 2
    assert raised.value.result.usd >= 0.5
    assert (await parent.run(conversation=raised.value.result.conversation)).text == "Done."
    assert len(child_model.requests) == 3


@on_a_virtual_clock
async def test_a_time_budget_interrupts_a_call():
    async def hang():
        await anyio.sleep_forever()

    agent, model = scripted(call("hang"), "Done.", tools=[hang], budget=Budget(seconds=0.5))
    with pytest.raises(LimitReached, match="seconds") as raised:
        await agent.run("Go")
    await agent.run(conversation=raised.value.result.conversation)
    assert "interrupted" in contents(model.requests[1])[0]


async def test_a_last_answer_is_asked_for_without_tools_and_marked():
    budget = Budget(tokens=1000, last_answer=True)
    agent, model = scripted(
        costs(1000, call("noop")), "Best guess.", "Done.", tools=[noop], budget=budget
    )
    with pytest.raises(LimitReached) as raised:
        await agent.run("Go")
    result = raised.value.result
    assert (result.text, result.output, result.last_answer) == ("Best guess.", "Best guess.", True)
    assert model.requests[1]["tool_choice"] == {"type": "none"}
    assert (await agent.run(conversation=result.conversation)).text == "Done."


def test_a_money_budget_needs_a_price_for_every_model():
    with pytest.raises(ValueError, match="No price is known for 'homemade'"):
        Agent("homemade", budget=Budget(usd=1))
    with pytest.raises(ValueError, match="No price is known for 'homemade'"):
        Agent(MODEL, budget=Budget(usd=1), tools=[Agent("homemade").as_tool("child", "Helps.")])


async def test_a_run_that_outlives_the_call_that_started_it_is_on_its_own():
    asked, parent_ended, answers = anyio.Event(), anyio.Event(), []

    async def background():
        answers.append((await child.run("Go")).text)

    async def hold():
        asked.set()
        await parent_ended.wait()

    async def start():
        group.start_soon(background)
        await asked.wait()

    child, _ = scripted(Reply(hold, call("noop")), "Late.", tools=[noop])
    parent, _ = scripted(
        call("start"), costs(5000, "Done."), tools=[start], budget=Budget(tokens=4000)
    )
    async with anyio.create_task_group() as group:
        await parent.run("Go")
        parent_ended.set()
    assert answers == ["Late."]


async def test_a_tenants_client_reaches_the_sub_agents_that_have_none(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "operator")
    model = ScriptedModel(
        call("middle", task="a"),
        call("inner", task="b"),
        "deep",
        call("own", task="c"),
        "apart",
        "between",
        "done",
    )
    async with model.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        inner = Agent(MODEL).as_tool("inner", "Has no client.")
        own = Agent(MODEL, client=Client()).as_tool("own", "Has its own client.")
        middle = Agent(MODEL, tools=[inner, own]).as_tool("middle", "Has no client.")
        await Agent(MODEL, tools=[middle], client=Client(api_key="tenant")).run("go")
    keys = [headers["authorization"].removeprefix("Bearer ") for headers in model.headers]
    assert keys == ["tenant"] * 4 + ["operator"] + ["tenant"] * 2


@pytest.mark.parametrize("child_model", [MODEL, "a-model-with-no-price"])
async def test_a_result_has_its_cost_without_a_money_budget(child_model):
    child = Agent(child_model).as_tool("child", "Helps.")
    parent, _ = scripted(call("child", task="Look."), "Found.", "Done.", tools=[child])
    result = await parent.run("Go")
    prices = [charge.usd for charge in result.conversation.charges()]
    assert result.usd == (pytest.approx(sum(prices)) if child_model == MODEL else None)
