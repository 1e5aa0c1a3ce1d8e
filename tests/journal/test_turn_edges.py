"""Rare orders of a turn's writes, decisions, stops and rewinds."""

import anyio
import pytest
from support import Disk, Held, finish, noting, on_a_virtual_clock, said, scripted

from fanloop import Conversation, Decision, RequestRejected
from fanloop.testing import Failure, call, thinking


async def test_a_start_that_comes_during_a_write_waits_for_the_next_write():
    class HeldDisk(Disk):
        async def append(self, position, entries):
            if b"Hurry." in b"".join(entries):
                await anyio.wait_all_tasks_blocked()
            await super().append(position, entries)

    async def steer():
        run.send("Hurry.")

    async def pay() -> str:
        stored.extend(item.state for item in disk.crash().transcript() if item.type == "call")
        return "Paid."

    disk = HeldDisk()
    stored = []
    agent, _ = scripted([steer, call("pay")], "Done.", tools=[pay])
    async with agent.stream("Go.", conversation=disk.open()) as run:
        await finish(run)
    assert stored == ["started"]


async def test_a_command_that_fails_halfway_leaves_none_of_its_entries():
    agent, _ = scripted("One.")
    answered = (await agent.run("Go.")).conversation

    def command():
        yield from answered.turn.journal.entries
        raise ValueError("halfway")

    disk = Disk()
    conversation = disk.open()
    with pytest.raises(ValueError, match="halfway"):
        await conversation.turn.commit(command())
    assert conversation.entries == disk.entries == []
    assert conversation.status == "empty"


@pytest.mark.parametrize("kinds", [("approve", "deny"), ("deny", "approve")])
async def test_two_decisions_on_one_call_in_one_batch_are_refused(kinds):
    agent, _ = scripted(call("pay"), tools=[noting("pay", [], approval=True)])
    conversation = (await agent.run("Go.")).conversation
    [pending] = conversation.pending
    with pytest.raises(ValueError, match="already decided"):
        await conversation.decide(*(Decision(pending.id, kind) for kind in kinds))
    assert conversation.pending == [pending]


async def test_an_approved_call_that_is_stopped_before_it_begins_keeps_its_approval():
    class CancellingDisk(Disk):
        async def append(self, position, entries):
            if b'"started"' in b"".join(entries):
                run.cancel()
                await anyio.wait_all_tasks_blocked()
            await super().append(position, entries)

    ran = []
    disk = CancellingDisk()
    agent, _ = scripted(call("pay"), "Done.", tools=[noting("pay", ran, approval=True)])
    conversation = (await agent.run("Go.", conversation=disk.open())).conversation
    await conversation.approve(conversation.pending[0].id)
    async with agent.stream(conversation=conversation) as run:
        await finish(run)
    assert not ran
    result = await agent.run(conversation=disk.crash())
    assert (ran, result.text) == (["pay"], "Done.")


async def test_the_messages_have_a_late_result_that_the_model_has_yet_to_get():
    slow = Held("slow", background_after=0)

    async def meanwhile():
        slow.release.set()
        await anyio.wait_all_tasks_blocked()
        run.cancel()
        await anyio.sleep_forever()

    agent, _ = scripted(call("slow"), [meanwhile], tools=[slow.tool])
    async with agent.stream("Go.") as run:
        await finish(run)
    assert "slow done" in str(run.conversation.messages)


async def test_thinking_that_a_rewind_brings_back_is_not_sent_with_another_system_prompt():
    too_long = Failure(400, message="prompt is too long: 9 tokens > 8 maximum")
    steps = [thinking("Hm."), "One."], too_long, "A summary.", "Two.", "Three.", "Edited."
    agent, model = scripted(*steps)
    changed = agent.replace(system="Be brief.")
    conversation = Conversation()
    await agent.run("First.", conversation=conversation)
    await agent.run("Second.", conversation=conversation)
    await changed.run("Third.", conversation=conversation)
    await conversation.rewind(1)
    await changed.run("Edit.", conversation=conversation)
    assert "One." in said(model.requests[-1])
    assert "Hm." not in said(model.requests[-1])
    assert not model.rejected


async def test_only_the_answer_that_was_given_counts_as_recorded():
    agent, _ = scripted(call("ask"), tools=[noting("ask", [], external=True)])
    conversation = (await agent.run("Go.")).conversation
    [pending] = conversation.pending
    await conversation.answer(pending.id, "Yes.")
    assert conversation.has_recorded(Decision(pending.id, "answer", "Yes."))
    assert not conversation.has_recorded(Decision(pending.id, "answer", "No."))


@on_a_virtual_clock
async def test_a_rewind_does_not_say_that_a_call_which_timed_out_has_failed():
    agent, model = scripted(call("pay"), "Hm.", "Edited.", tools=[Held("pay", timeout=1).tool])
    conversation = (await agent.run("Go.")).conversation
    await conversation.rewind()
    await agent.run("Edit.", conversation=conversation)
    assert "pay({}): outcome unknown" in said(model.requests[-1])


async def test_a_cancel_leaves_a_failed_turn_as_it_is():
    conversation = Conversation()
    with pytest.raises(RequestRejected):
        await scripted(Failure(400))[0].run("Go.", conversation=conversation)
    await conversation.cancel()
    assert (conversation.status, conversation.error) == ("failed", "RequestRejected")
