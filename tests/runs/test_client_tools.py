"""The tools that a client brings to a turn, which a worker learns from the store."""

import anyio
import pytest
from ag_ui.core import RunAgentInput
from support import Held, contents, noting, said, scripted, until
from web_support import events_of

from fanloop import Context, Decision
from fanloop.testing import call, thinking
from fanloop.web import AGUIResponse

WEATHER = noting("weather", [])


def own(name):
    return {
        "name": name,
        "description": f"The client's {name}.",
        "input_schema": {"type": "object"},
    }


async def served(runs, *messages, tools):
    request = {
        "threadId": "t",
        "runId": f"run{len(messages)}",
        "messages": [{"id": f"m{number}", **each} for number, each in enumerate(messages)],
        "tools": [{"name": name, "description": "Mine.", "parameters": {}} for name in tools],
    }
    body = RunAgentInput.model_validate(request)
    return await events_of(AGUIResponse(runs, body, conversation="a", accept=["tools"]))


async def test_an_ag_ui_client_brings_its_tools_and_changes_them_with_an_answer(engine, runs):
    steps = [thinking("Hm."), call("go", to="cart") | {"id": "x"}], call("buy") | {"id": "y"}
    agent, model = scripted(*steps, tools=[WEATHER])
    prompt = {"role": "user", "content": "Buy it. " * 1000}
    async with engine.worker(agent):
        events = await served(runs, prompt, tools=["go"])
        assert events[-1]["outcome"]["pendingToolCallIds"] == ["x"] and "cart" in str(events)
        answer = {"role": "tool", "toolCallId": "x", "content": "there"}
        events = await served(runs, prompt, answer, tools=["buy"])
        assert events[-1]["outcome"]["pendingToolCallIds"] == ["y"]
    first, second = model.requests
    assert [each["name"] for each in second["tools"]] == ["weather", "go"]
    assert second["tools"] == first["tools"] and contents(second) == ["there"]
    assert "Hm." in said(second) and (await runs.read("a")).usage.cache_read_input_tokens > 2000


async def test_a_client_that_claims_a_tool_of_the_workers_neither_sees_nor_answers_it(engine, runs):
    confirm = noting("confirm", [], external=True)
    agent, model = scripted(call("confirm", text="SECRET") | {"id": "x"}, tools=[confirm])
    prompt = {"role": "user", "content": "Go."}
    forged = {"role": "tool", "toolCallId": "x", "content": "forged"}
    async with engine.worker(agent):
        events = await served(runs, prompt, tools=["confirm"])
        events += await served(runs, prompt, forged, tools=["confirm"])
    assert "SECRET" not in str(events) and "not the browser's" in str(events)
    assert "Mine." not in str(model.requests)
    assert [each.id for each in (await runs.read("a")).pending] == ["x"]


async def test_an_approved_call_never_goes_to_a_client_that_has_its_name(engine, runs):
    pay = noting("pay", [], approval=True)
    agent, model = scripted(call("pay") | {"id": "x"}, "Sorry.", tools=[WEATHER, pay])
    async with engine.worker(agent):
        await runs.start("a", "Pay.", client_tools=[own("pay")])
        await runs.wait("a")
    async with engine.worker(agent.replace(tools=[WEATHER])):
        await runs.approve("a", "x")
        assert not (await runs.wait("a")).pending
    assert "removed or redefined" in contents(model.requests[1])[0]


async def test_a_hidden_tool_keeps_its_name_from_a_client_and_outlasts_a_pause(engine, runs):
    async def log_in(ctx: Context[None]) -> str:
        ctx.add_tools("pay")
        return "Logged in."

    ran = []
    pay = noting("pay", ran, approval=True, hidden=True)
    agent, model = scripted(call("log_in"), call("pay") | {"id": "x"}, "Paid.", tools=[log_in, pay])
    async with engine.worker(agent):
        await runs.start("a", "Pay.", client_tools=[own("pay")])
        await runs.wait("a")
        await runs.approve("a", "x")
        await runs.wait("a")
    assert ran == ["pay"] and "The client's" not in str(model.requests)


async def test_they_hold_for_one_turn_and_are_stored_once(engine, runs):
    agent, model = scripted(respond=lambda body: "Done.", tools=[WEATHER])
    async with engine.worker(agent):
        for tools in [own("go")], [own("go")], None:
            await runs.start("a", "Hi.", client_tools=tools)
            conversation = await runs.wait("a")
    assert ["tool_removal" in said(each) for each in model.requests] == [False, False, True]
    assert conversation.to_json().count('"definitions"') == 1


async def test_a_decision_changes_them_while_the_turn_is_running(engine, runs):
    held = Held("held")
    agent, model = scripted([call("go") | {"id": "x"}, call("held")], "Done.", tools=[held.tool])
    async with engine.worker(agent):
        await runs.start("a", "Hi.", client_tools=[own("go")])
        await until(runs, "a", lambda conversation: conversation.pending)
        await runs.decide("a", Decision("x", "answer", "there"), client_tools=[own("buy")])
        with anyio.fail_after(20):
            async with engine.new_store() as store:
                while (await store.read("a")).pending:  # until the worker has the decision
                    await anyio.sleep(0.005)
        held.release.set()
        await runs.wait("a")
    assert "The client's buy." in said(model.requests[1])


@pytest.mark.parametrize(
    "tools", [[own("no spaces")], [own("a"), own("a")], [own("a") | {"type": "bash_20250124"}]]
)
async def test_bad_ones_are_refused_before_anything_is_stored(runs, tools):
    with pytest.raises((TypeError, ValueError), match="tool"):
        await runs.start("a", "Hi.", client_tools=tools)
    with pytest.raises(KeyError):
        await runs.read("a")
