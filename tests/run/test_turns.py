"""A turn outlasts its runs: its budget, its calls and its steering survive pauses and stops."""

import anyio
import pytest
from support import (
    Disk,
    Held,
    contents,
    finish,
    noting,
    of_type,
    on_a_virtual_clock,
    reloaded,
    said,
    scripted,
)

from fanloop import Budget, Conversation, LimitReached, ModelUnavailable, Retry, tool
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, check_request, within

USAGE = {"input_tokens": 100_000, "output_tokens": 0}
THREE_REQUESTS = [
    ({"max_rounds": 3}, "max_rounds"),
    ({"budget": Budget(tokens=250_000)}, "tokens"),
    ({"budget": Budget(usd=0.75)}, "usd"),
]


def endless(**settings):
    """An agent whose every reply costs $0.30, and calls `pay`."""
    agent, model = scripted(respond=lambda _: Reply(call("pay"), usage=USAGE))
    return agent.replace(model="claude-sonnet-4-6", **settings), model


# Budgets


@pytest.mark.parametrize(("settings", "limit"), THREE_REQUESTS)
async def test_a_limit_covers_the_turn_across_approvals(settings, limit):
    agent, model = endless(tools=[noting("pay", [], approval=True)], **settings)
    conversation = (await agent.run("Go.")).conversation
    with pytest.raises(LimitReached) as raised:
        for _ in range(10):
            conversation = reloaded(conversation)
            await conversation.approve(conversation.pending[0].id)
            await agent.run(conversation=conversation)
    assert (raised.value.limit, len(model.requests)) == (limit, 3)
    assert (conversation.status, conversation.error) == ("failed", "LimitReached")


@pytest.mark.parametrize(("settings", "limit"), THREE_REQUESTS)
async def test_a_limit_covers_the_turn_across_a_crash_after_any_write(settings, limit):
    agent, _ = endless(tools=[noting("pay", [])], **settings)
    disk = Disk()
    with pytest.raises(LimitReached):
        await agent.run("Go.", conversation=disk.open())
    for writes in range(1, len(disk.writes)):
        conversation = disk.open(after=writes)
        with pytest.raises(LimitReached) as raised:
            await agent.run(conversation=conversation)
        assert (raised.value.limit, len(conversation.charges())) == (limit, 3)


async def test_a_budget_covers_the_retries_of_a_failed_run():
    agent, model = scripted(
        respond=lambda _: Reply("Half", Fault.CUT, usage=USAGE),
        budget=Budget(tokens=250_000),
        retry=Retry(attempts=1),
    )
    conversation = Conversation()
    await conversation.add_prompt("Go.")
    for error in [ModelUnavailable] * 3 + [LimitReached]:
        conversation = reloaded(conversation)
        with pytest.raises(error):
            await agent.run(conversation=conversation)
    assert len(model.requests) == 3


@pytest.mark.parametrize("prompt", [None, "Another task."])
async def test_a_resume_after_the_limit_or_a_new_prompt_gets_a_fresh_allowance(prompt):
    agent, model = endless(tools=[noting("pay", [])], max_rounds=2)
    with pytest.raises(LimitReached) as raised:
        await agent.run("Go.")
    with pytest.raises(LimitReached):
        await agent.run(prompt, conversation=reloaded(raised.value.result.conversation))
    assert len(model.requests) == 4


@on_a_virtual_clock
async def test_a_time_budget_counts_work_but_not_the_wait_for_a_person():
    paid = []

    @tool(approval=True)
    async def pay():
        await anyio.sleep(4)
        paid.append(True)

    agent, _ = endless(tools=[pay], budget=Budget(seconds=10))
    conversation = (await agent.run("Go.")).conversation
    with pytest.raises(LimitReached, match="seconds"):
        for _ in range(10):
            await anyio.sleep(3600)
            conversation = reloaded(conversation)
            await conversation.approve(conversation.pending[0].id)
            await agent.run(conversation=conversation)
    assert len(paid) == 2


@on_a_virtual_clock
async def test_a_crash_does_not_give_back_the_time_that_was_worked():
    disk = Disk()
    agent, _ = endless(tools=[Held("pay", idempotent=True).tool], budget=Budget(seconds=100))
    async with agent.stream("Go.", conversation=disk.open()):
        await anyio.sleep(81)
        conversation = disk.crash()
    began = anyio.current_time()
    with pytest.raises(LimitReached, match="seconds"):
        await agent.run(conversation=conversation)
    assert anyio.current_time() - began == pytest.approx(20)


# Stops


async def stop_by_cancel(agent, conversation, began):
    async with agent.stream("Go.", conversation=conversation) as run:
        await began.wait()
        run.cancel()
        assert (await finish(run)).outcome == "cancelled"


async def stop_by_cancelling_the_task(agent, conversation, began):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: agent.run("Go.", conversation=conversation))
        await began.wait()
        tasks.cancel_scope.cancel()


async def stop_by_suspend(agent, conversation, began):
    async with agent.stream("Go.", conversation=conversation) as run:
        await began.wait()
        run.suspend(grace=0)
        assert (await finish(run)).outcome == "suspended"


each_stop = pytest.mark.parametrize(
    "stop", [stop_by_cancel, stop_by_cancelling_the_task, stop_by_suspend]
)


@each_stop
async def test_a_resume_runs_an_idempotent_call_under_its_id_and_starts_queued_calls(stop):
    ran = []
    disk = Disk()
    upsert = Held("upsert", idempotent=True, exclusive=True)
    agent, model = scripted(
        [call("upsert"), call("mail")], "Done.", tools=[upsert.tool, noting("mail", ran)]
    )
    await stop(agent, disk.open(), upsert.began)
    assert ran == []
    upsert.release.set()
    assert (await agent.run(conversation=disk.open())).text == "Done."
    assert upsert.ids == [upsert.ids[0]] * 2
    assert contents(model.requests[1]) == ["upsert done", "mail done"]


@each_stop
async def test_a_resume_never_repeats_a_side_effect(stop):
    disk = Disk()
    pay = Held("pay")
    agent, model = scripted(call("pay"), "Done.", tools=[pay.tool])
    await stop(agent, disk.open(), pay.began)
    await agent.run(conversation=disk.open())
    assert len(pay.ids) == 1
    assert "may have taken effect" in contents(model.requests[1])[0]


@each_stop
async def test_a_new_prompt_closes_what_a_stop_left_open(stop):
    conversation = Conversation()
    upsert = Held("upsert", idempotent=True, exclusive=True)
    agent, model = scripted(
        [call("upsert"), call("mail")], "Done.", tools=[upsert.tool, noting("mail", [])]
    )
    await stop(agent, conversation, upsert.began)
    if stop is not stop_by_suspend:
        assert conversation.status == "cancelled"
        check_request({**model.requests[0], "messages": conversation.messages})
    await agent.run("Never mind.", conversation=reloaded(conversation))
    interrupted, queued = contents(model.requests[1])
    assert "may have taken effect" in interrupted and queued.startswith("Not run")
    assert len(upsert.ids) == 1


async def test_suspend_lets_side_effects_finish_and_begins_no_more():
    ran = []
    pay = Held("pay", exclusive=True)
    agent, model = scripted(
        [call("pay"), call("mail")], "Done.", tools=[pay.tool, noting("mail", ran)]
    )
    async with agent.stream("Go.") as run:
        await pay.began.wait()
        run.suspend()
        await anyio.wait_all_tasks_blocked()
        pay.release.set()
        result = await finish(run)
    assert (result.outcome, result.conversation.status, ran) == ("suspended", "unfinished", [])
    await agent.run(conversation=reloaded(result.conversation))
    assert contents(model.requests[1]) == ["pay done", "mail done"]
    assert (len(pay.ids), ran) == (1, ["mail"])


async def test_a_call_that_never_began_meets_the_approval_that_a_new_release_asks_for():
    first = Held("pay", limit=1)
    agent, _ = scripted([call("pay"), call("pay")], "Done.", tools=[first.tool])
    async with agent.stream("Go.") as run:
        await first.began.wait()
        run.cancel()
        await finish(run)
    careful = agent.replace(tools=[noting("pay", [], approval=True)])
    assert (await careful.run(conversation=reloaded(run.conversation))).outcome == "paused"


async def test_suspend_does_not_wait_for_a_reply_or_a_read_only_call():
    look = Held("look", read_only=True)
    agent, model = scripted(
        [call("look"), within("Half an answer", anyio.sleep_forever, after=1)],
        "Whole.",
        tools=[look.tool],
    )
    async with agent.stream("Go.") as run:
        await look.began.wait()
        run.suspend(grace=3600)
        result = await finish(run)
    assert (await agent.run(conversation=result.conversation)).text == "Whole."
    assert "Half" not in said(model.requests[1])


async def test_a_cancel_during_a_suspend_ends_the_turn():
    pay = Held("pay")
    agent, _ = scripted(call("pay"), tools=[pay.tool])
    async with agent.stream("Go.") as run:
        await pay.began.wait()
        run.suspend()
        run.cancel()
        result = await finish(run)
    assert (result.outcome, result.conversation.status) == ("cancelled", "cancelled")


# Steering


@pytest.mark.parametrize("during", ["a call", "a reply"])
async def test_steering_is_stored_at_once_and_read_once(during):
    disk = Disk()
    work = Held("work", read_only=True)
    first = [call("work")] if during == "a call" else [call("work"), "And", anyio.sleep_forever]
    agent, model = scripted(first, "Done.", tools=[work.tool])
    async with agent.stream("Go.", conversation=disk.open()) as run:
        await work.began.wait()
        run.send("In French.", id="m1")
        run.send("In French.", id="m1")
        await anyio.wait_all_tasks_blocked()
        conversation = disk.crash()
    work.release.set()
    await conversation.send("In French.", id="m1")
    await agent.run(conversation=conversation)
    assert said(model.requests[1]).count("In French.") == 1


async def test_steering_waits_out_a_pause():
    agent, model = scripted(call("pay"), "Done.", tools=[noting("pay", [], approval=True)])
    conversation = (await agent.run("Go.")).conversation
    await conversation.send("Then stop.")
    assert conversation.status == "paused"
    await conversation.approve(conversation.pending[0].id)
    await agent.run(conversation=reloaded(conversation))
    result, steering = model.requests[1]["messages"][-1]["content"]
    assert (result["content"], steering["text"]) == ("pay done", "Then stop.")


# Money


async def test_each_requests_cost_is_in_its_event_and_in_the_journal():
    events = []
    searched = {**USAGE, "server_tool_use": {"web_search_requests": 2}}
    agent, _ = scripted(Reply("Half", Fault.CUT, usage=USAGE), Reply("Done.", usage=searched))
    result = await agent.replace(model="claude-sonnet-4-6").run("Go.", on_event=events.append)
    charges = reloaded(result.conversation).charges()
    assert [charge.usd for charge in charges] == pytest.approx([0.30, 0.32], abs=1e-4)
    assert [(each.usd, each.usage, each.request_id) for each in charges] == [
        (each.usd, each.usage, each.request_id) for each in of_type(events, "request_finished")
    ]
    assert result.conversation.charges(after=charges[0].position) == charges[1:]


async def test_a_rewind_gives_no_money_back():
    agent, _ = scripted(Failure(500), "One.")
    conversation = (await agent.run("Go.")).conversation
    before = conversation.charges()
    await conversation.rewind()
    assert conversation.charges() == before != []


# Copies of an agent


async def test_replace_changes_the_copy_and_not_the_original():
    other = ScriptedModel("From the copy.")
    agent, model = scripted("From the original.", system="Be kind.", tools=[noting("pay", [])])
    copy = agent.replace(system="Be brief.", client=other.client())
    assert (await copy.run("Go.")).text == "From the copy."
    assert (await agent.run("Go.")).text == "From the original."
    assert other.requests[0]["system"][0]["text"] == "Be brief."
    assert model.requests[0]["system"][0]["text"] == "Be kind."
    assert other.requests[0]["tools"] == model.requests[0]["tools"]


def test_replace_checks_its_settings_as_the_constructor_does():
    agent, _ = scripted()
    with pytest.raises(TypeError, match="no setting 'sytem'"):
        agent.replace(sytem="Hello.")
    with pytest.raises(ValueError, match="max_rounds"):
        agent.replace(max_rounds=0)


@pytest.mark.parametrize("system", [lambda: "Hello.", ["Hello.", lambda: "More."]])
def test_a_function_as_the_system_prompt_is_refused_with_the_fix(system):
    with pytest.raises(TypeError, match=r"agent\.replace\(system="):
        scripted(system=system)
