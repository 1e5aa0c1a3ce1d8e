"""A sub-agent's work nests in its parent's journal, so it pauses and resumes with it."""

import itertools

import anyio
import pytest
from support import (
    Disk,
    Held,
    contents,
    finish,
    noting,
    on_a_virtual_clock,
    reloaded,
    results,
    said,
    scripted,
)

from fanloop import Budget, LimitReached, tool
from fanloop.testing import Failure, Fault, Reply, call, check_request


def by_round(*replies):
    """A script that goes by the history, so that a request which is repeated gets the same reply."""
    return lambda request: replies[sum(m["role"] == "assistant" for m in request["messages"])]


def above(child, name, **options):
    """An agent that hands its task to `child`, and then answers."""
    script = by_round(call(name, task="Do it."), f"{name} has finished.")
    return scripted(respond=script, tools=[child.as_tool(name, "Helps.", **options)])


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("verdict", ["approve", "deny"])
async def test_a_call_waits_in_the_top_conversation_from_any_depth(depth, verdict):
    ran = []
    tools = [noting("mail", ran), noting("pay", ran, approval=True)]
    agent, model = scripted(call("mail"), call("pay", text="5"), "Paid.", tools=tools)
    names = [f"level{number}" for number in range(depth)]
    for name in reversed(names):
        agent, _ = above(agent, name)

    result = await agent.run("Go.")
    conversation = reloaded(result.conversation)
    [pending] = conversation.pending
    assert (result.outcome, conversation.status, result.pending) == ("paused", "paused", [pending])
    assert (pending.name, pending.input, pending.via) == ("pay", {"text": "5"}, tuple(names))
    assert (await agent.run(conversation=conversation)).pending == [pending]

    await getattr(conversation, verdict)(pending.id)
    result = await agent.run(conversation=reloaded(conversation))
    assert result.text == "level0 has finished."
    assert ran == (["mail", "pay"] if verdict == "approve" else ["mail"])
    assert len(model.requests) == 3
    assert len(result.conversation.charges()) == 3 + 2 * depth


async def test_two_sub_agents_with_one_task_are_decided_one_by_one():
    ran = []
    child, _ = scripted(
        respond=by_round(call("pay"), "Paid."), tools=[noting("pay", ran, approval=True)]
    )
    parent, _ = scripted(
        [call("clerk", task="Pay.")] * 2, "Done.", tools=[child.as_tool("clerk", "Pays.")]
    )
    conversation = (await parent.run("Go.")).conversation
    first, second = conversation.pending
    await conversation.approve(second.id)
    assert (await parent.run(conversation=conversation)).pending == [first]
    await conversation.approve(first.id)
    assert (await parent.run(conversation=reloaded(conversation))).text == "Done."
    assert ran == ["pay", "pay"]


async def test_after_a_crash_at_any_write_a_sub_agent_repeats_no_request_and_no_side_effect():
    ran = []
    child, child_model = scripted(
        respond=by_round(call("mail"), call("pay"), "Paid."),
        tools=[noting("mail", ran), noting("pay", ran)],
    )
    parent, _ = above(above(child, "clerk")[0], "office")
    disk = Disk()
    await parent.run("Go.", conversation=disk.open())
    for writes in range(1, len(disk.writes)):
        ran.clear()
        conversation = disk.open(after=writes)
        started = b"".join(conversation.entries).count(b'"started"')
        assert (await parent.run(conversation=conversation)).text == "office has finished."
        assert ran == ["mail", "pay"][max(started - 2, 0) :]
        assert len(conversation.charges()) == conversation.usage.requests == 7
    assert not child_model.rejected


async def test_a_crash_gives_a_sub_agent_no_fresh_allowance():
    child, _ = scripted(respond=lambda _: call("pay"), tools=[noting("pay", [])], max_rounds=2)
    parent, _ = above(child, "clerk")
    disk = Disk()
    await parent.run("Go.", conversation=disk.open())
    for writes in range(1, len(disk.writes)):
        conversation = disk.open(after=writes)
        await parent.run(conversation=conversation)
        assert len([each for each in conversation.charges() if each.call_id]) == 2


async def test_the_top_budget_covers_a_sub_agent_across_its_pauses():
    reply = Reply(call("pay"), usage={"input_tokens": 100_000})
    child, model = scripted(respond=lambda _: reply, tools=[noting("pay", [], approval=True)])
    parent = above(child, "clerk")[0].replace(budget=Budget(tokens=250_000))
    conversation = (await parent.run("Go.")).conversation
    with pytest.raises(LimitReached):
        for _ in range(10):
            conversation = reloaded(conversation)
            await conversation.approve(conversation.pending[0].id)
            await parent.run(conversation=conversation)
    assert len(model.requests) == 3


@pytest.mark.parametrize("stop", ["cancel", "suspend"])
async def test_a_sub_agent_that_was_stopped_resumes_where_it_was(stop):
    ran = []
    look = Held("look", read_only=True)
    child, model = scripted(
        call("pay"), call("look"), "Paid.", tools=[noting("pay", ran), look.tool]
    )
    parent, parent_model = above(child, "clerk")
    async with parent.stream("Go.") as run:
        await look.began.wait()
        getattr(run, stop)()
        await finish(run)
    look.release.set()
    await parent.run(conversation=reloaded(run.conversation))
    assert (ran, len(model.requests)) == (["pay"], 3)
    assert contents(model.requests[2]) == ["look done"]
    assert contents(parent_model.requests[1]) == ["Paid."]


async def test_suspend_waits_for_a_side_effect_inside_a_sub_agent():
    pay = Held("pay")
    child, model = scripted(respond=by_round(call("pay"), "Paid."), tools=[pay.tool])
    parent, _ = above(child, "clerk")
    async with parent.stream("Go.") as run:
        await pay.began.wait()
        run.suspend()
        await anyio.wait_all_tasks_blocked()
        pay.release.set()
        assert (await finish(run)).outcome == "suspended"
    await parent.run(conversation=reloaded(run.conversation))
    assert contents(model.requests[-1]) == ["pay done"]


@pytest.mark.parametrize("failure", [Failure(400), Reply(stop_reason="refusal")])
async def test_the_parent_hears_of_the_side_effects_of_a_sub_agent_that_failed(failure):
    tools = [noting("pay", []), noting("look", [], read_only=True)]
    child, _ = scripted([call("look"), call("pay", text="A1")], failure, tools=tools)
    parent, model = above(child, "clerk")
    await parent.run("Go.")
    [result] = results(model.requests[1])
    assert result["is_error"] and 'pay({"text":"A1"}): done' in result["content"]
    assert "look" not in result["content"]


@pytest.mark.parametrize("cancels", [False, True])
async def test_a_new_prompt_tells_of_what_a_paused_sub_agent_had_done(cancels):
    tools = [noting("mail", []), noting("pay", [], approval=True)]
    parent, model = above(scripted(call("mail"), call("pay"), tools=tools)[0], "clerk")
    conversation = (await parent.run("Go.")).conversation
    if cancels:
        await conversation.cancel()
        check_request({**model.requests[0], "messages": conversation.messages})
    await parent.run("Never mind.", conversation=conversation)
    assert "mail({}): done" in said(model.requests[1]) and "pay(" not in said(model.requests[1])
    assert reloaded(conversation).pending == []


@on_a_virtual_clock
async def test_the_parent_hears_of_the_side_effects_of_a_sub_agent_that_timed_out():
    child, _ = scripted(call("mail"), call("pay"), tools=[noting("mail", []), Held("pay").tool])
    parent, model = above(child, "clerk", timeout=5)
    await parent.run("Go.")
    [heard] = contents(model.requests[1])
    assert "mail({}): done" in heard and "pay({}): outcome unknown" in heard


@on_a_virtual_clock
@pytest.mark.parametrize("depth", [1, 3])
async def test_a_sub_agent_with_a_stubborn_tool_writes_nothing_after_the_run_has_ended(depth):
    @tool
    async def pay():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(600)

    agent, model = scripted(respond=by_round(call("pay"), "Paid."), tools=[pay])
    for _ in range(depth):
        agent, _ = above(agent, "clerk")
    disk = Disk()
    async with agent.stream("Go.", conversation=disk.open()) as run:
        await anyio.sleep(1)
        run.cancel()
        await finish(run)
    stored = disk.entries
    await anyio.sleep(1000)
    assert run.conversation.entries == disk.entries == stored
    await agent.run(conversation=disk.open())
    assert "may have taken effect" in contents(model.requests[-1])[0]


# Runs that a tool starts by hand


def by_hand(work, **options):
    return scripted(call("work"), "Done.", tools=[tool(work, name="work", **options)])


def payer(ran):
    script = by_round(call("pay"), "Paid.")
    return scripted(respond=script, tools=[noting("pay", ran, approval=True)])


async def test_runs_started_by_hand_in_an_idempotent_tool_pause_and_resume():
    ran = []
    child, child_model = payer(ran)

    async def work():
        return [(await child.run(task)).text for task in ("Pay A.", "Pay A.", "Pay B.")]

    parent, model = by_hand(work, idempotent=True)
    result = await parent.run("Go.")
    for _ in range(3):
        conversation = reloaded(result.conversation)
        [pending] = conversation.pending
        assert pending.via == ("work",)
        await conversation.approve(pending.id)
        result = await parent.run(conversation=conversation)
    assert contents(model.requests[1]) == ['["Paid.","Paid.","Paid."]']
    assert (len(ran), len(child_model.requests)) == (3, 6)


async def test_a_tool_that_cannot_run_again_gets_a_clear_error_for_a_pause():
    child, _ = payer([])

    async def work():
        return (await child.run("Pay.")).outcome

    parent, model = by_hand(work)
    assert (await parent.run("Go.")).pending == []
    assert "mark the tool idempotent" in contents(model.requests[1])[0]


async def test_a_tool_whose_prompt_changes_does_not_ask_for_approval_for_ever():
    ran = []
    child, _ = payer(ran)
    numbers = itertools.count()

    async def work():
        return (await child.run(f"Pay {next(numbers)}.")).text

    parent, model = by_hand(work, idempotent=True)
    conversation = (await parent.run("Go.")).conversation
    await conversation.approve(conversation.pending[0].id)
    assert (await parent.run(conversation=conversation)).text == "Done."
    assert "the same every time" in contents(model.requests[1])[0] and not ran


async def test_a_tool_may_decide_for_its_own_sub_agent():
    ran = []
    child, _ = payer(ran)

    async def work():
        conversation = (await child.run("Pay.")).conversation
        await conversation.approve(conversation.pending[0].id)
        return (await child.run(conversation=conversation)).text

    disk = Disk()
    parent, model = by_hand(work)
    await parent.run("Go.", conversation=disk.open())
    assert (contents(model.requests[1]), ran) == (["Paid."], ["pay"])
    assert disk.open().status == "answered"


# Sub-agents that start while the parent's reply streams


def reader_with(child_tool):
    child, _ = scripted(respond=by_round(call(child_tool.name), "Found."), tools=[child_tool])
    return child.as_tool("reader", "Reads.", read_only=True)


def reading_early(ending, *steps, tools):
    """An agent whose first reply streams until its sub-agent has stopped, and then has `ending`."""
    stopped = anyio.Event()

    def observe(event):
        if event.type == "tool_finished" and event.name == "reader":
            stopped.set()

    first = [call("reader", task="Read."), "So", stopped.wait, ending]
    return scripted(first, *steps, tools=tools, observers=[observe])


async def test_a_sub_agent_that_started_early_joins_the_journal_and_can_pause():
    reader = reader_with(noting("ask", [], read_only=True, external=True))
    parent, model = reading_early("on.", "Done.", tools=[reader])
    conversation = reloaded((await parent.run("Go.")).conversation)
    [pending] = conversation.pending
    await conversation.answer(pending.id, "Yes.")
    await parent.run(conversation=conversation)
    assert (contents(model.requests[1]), conversation.usage.requests) == (["Found."], 4)


@pytest.mark.parametrize("external", [False, True])
async def test_a_sub_agent_of_a_lost_reply_leaves_only_its_cost(external):
    ran = []
    reader = reader_with(noting("ask", [], read_only=True, external=external))
    parent, _ = reading_early(
        Fault.CUT,
        call("migrate"),
        "Done.",
        tools=[reader, noting("migrate", ran, exclusive=True)],
    )
    result = await parent.run("Go.")
    assert (result.outcome, ran) == ("answered", ["migrate"])
    charges = reloaded(result.conversation).charges()
    assert len([each for each in charges if each.call_id]) == (1 if external else 2)


async def test_what_a_sub_agent_spends_is_stored_even_if_it_started_early():
    disk = Disk()
    parent, _ = scripted(
        [call("reader", task="Read."), "So", anyio.sleep_forever],
        tools=[reader_with(noting("look", [], read_only=True))],
    )
    async with parent.stream("Go.", conversation=disk.open()) as run:
        async for event in run:
            if event.type == "tool_finished":
                break
        assert len(disk.crash().charges()) == 2
