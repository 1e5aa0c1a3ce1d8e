"""`run.decide`, at any moment and at any depth."""

import anyio
import pytest
from support import Held, contents, noting, results, said, scripted

from fanloop import Conversation, Decision
from fanloop.testing import call


def named(name, **input):
    return {**call(name, **input), "id": name}


async def test_a_call_that_is_approved_during_the_run_still_goes_to_the_background():
    job = Held("job", background_after=0)
    deploy = Held("deploy", background_after=0, approval=True)

    def finish(request):
        job.release.set()
        deploy.release.set()
        return "Done."

    steps = named("job"), named("deploy")
    agent, model = scripted(*steps, respond=finish, tools=[job.tool, deploy.tool])
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "calls_pending":
                run.decide(Decision("deploy", "approve"))
    assert [block.get("status") for block in results(model.requests[2])] == ["running"]
    assert run.result.outcome == "answered"


@pytest.mark.parametrize("verdict", ["approve", "deny"])
async def test_a_decision_just_before_the_pause_is_carried_out(verdict):
    pay = Held("pay", approval=True)
    tools = [pay.tool, Held("job", background_after=0).tool]
    agent, _ = scripted([named("pay"), named("wait")], "Done.", tools=tools)

    def decide(event):
        if event.type == "round_finished" and event.round == 1:
            run.decide(Decision("pay", verdict))
        if event.type == "tool_started" and event.name == "pay":
            pay.release.set()

    async with agent.replace(observers=[decide]).stream("Go") as run:
        async for _ in run:
            pass
    assert (run.result.outcome, len(pay.ids)) == ("answered", verdict == "approve")


async def test_a_sub_agent_that_is_busy_asks_at_once_and_hears_the_decision():
    job, ran = Held("job", background_after=0), []

    def finish(request):
        job.release.set()
        return "Paid." if "job done" in said(request) else "Not yet."

    tools = [job.tool, noting("pay", ran, approval=True)]
    child, _ = scripted(named("job"), named("pay"), respond=finish, tools=tools)
    agent, model = scripted(
        call("helper", task="Pay"), "Done.", tools=[child.as_tool("helper", "")]
    )
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "calls_pending":
                run.decide(Decision(event.pending[0].id, "approve"))
    assert (ran, contents(model.requests[1])) == (["pay"], ["Paid."])


@pytest.mark.parametrize("moment", ["round_finished", "run_paused", "tool_finished"])
async def test_a_decision_while_a_sub_agent_pauses_is_carried_out_once(moment):
    ran = []

    def decide(event):
        if event.type == moment and run.conversation.pending:
            run.decide(Decision("pay", "approve"))

    child, _ = scripted(named("pay"), "Paid.", tools=[noting("pay", ran, approval=True)])
    tools = [child.as_tool("helper", "")]
    agent, model = scripted(call("helper", task="Pay"), "Done.", tools=tools, observers=[decide])
    async with agent.stream("Go") as run:
        async for _ in run:
            await anyio.lowlevel.checkpoint()
    assert (ran, contents(model.requests[1])) == (["pay"], ["Paid."])


@pytest.mark.parametrize("is_reloaded", [False, True])
async def test_each_decision_finds_its_call_among_many_sub_agents(is_reloaded):
    def working_through(*calls, **settings):
        def respond(request):
            return "Done." if results(request) else list(calls)

        return scripted(respond=respond, **settings)[0]

    ran = []
    clerk = working_through(call("pay"), tools=[noting("pay", ran, approval=True)])
    office = working_through(call("clerk", task="Pay."), tools=[clerk.as_tool("clerk", "Pays.")])
    offices = [call("office", task="Pay.")] * 5
    agent = working_through(*offices, tools=[office.as_tool("office", "Has a clerk.")])
    conversation = (await agent.run("Go.")).conversation
    if is_reloaded:
        conversation = Conversation.from_entries(conversation.entries)

    denied, *approved = [each.id for each in conversation.pending]
    await conversation.deny(denied)
    for left, call_id in reversed(list(enumerate(approved))):
        await conversation.approve(call_id)
        assert [each.id for each in conversation.pending] == approved[:left]
    with pytest.raises(ValueError, match="already decided"):
        await conversation.approve(denied)
    assert (await agent.run(conversation=conversation)).text == "Done."
    assert ran == ["pay"] * 4
