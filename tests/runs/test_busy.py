"""What a prompt does while another turn is in progress."""

from functools import partial
from itertools import product

import anyio
import pytest
from runs_support import Gate, outcomes, payer, shown_text, watched, words
from support import scripted

from fanloop import ConversationBusy
from fanloop.runs import Runs
from fanloop.testing import Failure, call


async def test_queued_prompts_follow_in_order_and_each_once(engine, runs):
    gate = Gate()
    agent, _ = scripted([gate, "A."], "B.", "C.")
    async with engine.worker(agent):
        await runs.start("a", "1", if_busy="queue")
        await gate.reached.wait()
        _, cursor = await watched(runs, "a", until="request_started")
        for prompt in "2323":
            await runs.start("a", prompt, prompt_id=prompt, if_busy="queue")
        await runs.start("a", "2", prompt_id="2")
        gate.open()
        assert words(await runs.wait("a")) == ["1", "A.", "2", "B.", "3", "C."]
        events, _ = await watched(runs, "a", cursor)
        assert (shown_text(events), outcomes(events)) == ("A.B.C.", ["answered"] * 3)
        assert shown_text((await watched(runs, "a"))[0]) == "C."


async def test_a_queued_prompt_leaves_a_pause_open_and_reject_refuses_it(engine, runs):
    pay, paid = payer(approval=True)
    agent, _ = scripted(call("pay", amount=1), "Paid.", "B.", tools=[pay])
    async with engine.worker(agent):
        await runs.start("a", "Pay.")
        [pending] = (await runs.wait("a")).pending
        with pytest.raises(ConversationBusy, match="paused"):
            await runs.start("a", "No.", if_busy="reject")
        await runs.start("a", "2", if_busy="queue")
        assert (await runs.wait("a")).pending == [pending]
        await runs.approve("a", pending.id)
        assert words(await runs.wait("a")) == ["Pay.", "", "Paid.", "2", "B."]
    assert paid == [1]


async def test_an_interruption_cancels_once_and_goes_ahead_of_queued_prompts(engine, runs):
    first = Gate()
    second = Gate()
    agent, _ = scripted([first], [second, "Now."], "Later.")
    async with engine.worker(agent):
        await runs.start("a", "1")
        await first.reached.wait()
        await runs.start("a", "later", if_busy="queue")
        await runs.start("a", "now", prompt_id="now", if_busy="interrupt")
        await second.reached.wait()
        await runs.start("a", "now", prompt_id="now", if_busy="interrupt")
        second.open()
        assert words(await runs.wait("a")) == ["1", "now", "Now.", "later", "Later."]


async def test_with_no_worker_an_interruption_and_a_cancel_each_end_one_turn(engine, runs):
    await runs.start("a", "1")
    await runs.start("a", "2", if_busy="interrupt")
    await runs.start("a", "3", if_busy="queue")
    assert words(await runs.read("a")) == ["1", "2"]
    await runs.cancel("a")
    async with engine.worker(scripted("C.")[0]):
        assert words(await runs.wait("a")) == ["1", "2", "3", "C."]


async def test_a_prompt_follows_a_turn_that_fails(new_store):
    agent, _ = scripted("B.")

    async def run(id, conversation):
        if words(conversation) == ["1"]:
            raise ValueError
        await agent.run(conversation=conversation)

    async with new_store() as store:
        await Runs(store, None).start("a", "1")
        await Runs(store, None).start("a", "2", if_busy="queue")
        cursor = f"{(await store.turns.read('a')).key}-0"
        async with Runs(store, run) as runs:
            assert outcomes((await watched(runs, "a", cursor))[0]) == ["failed", "answered"]


@pytest.mark.parametrize(
    ("max_turns", "tenant", "loads"), [(2, None, 1), (1, None, 2), (2, "another", 2)]
)
async def test_a_worker_with_room_keeps_the_conversation_for_its_tenants_next_prompt(
    new_store, max_turns, tenant, loads
):
    agent, _ = scripted("A.", "B.")
    given = []

    async def run(id, conversation):
        given.append(conversation)
        await agent.run(conversation=conversation)

    async with new_store() as store:
        await Runs(store, None).start("a", "1")
        await Runs(store, None).start("a", "2", if_busy="queue", tenant=tenant)
        async with Runs(store, run, max_turns=max_turns) as runs:
            assert words(await runs.wait("a")) == ["1", "A.", "2", "B."]
    assert len(set(given)) == loads


async def test_a_prompt_that_has_followed_another_is_handed_on_when_its_worker_leaves(new_store):
    gate = Gate()
    async with new_store() as store:
        await Runs(store, None).start("a", "1")
        for prompt in "23":
            await Runs(store, None).start("a", prompt, if_busy="queue")
        async with Runs(store, scripted("A.", [gate])[0]):
            await gate.reached.wait()
        async with Runs(store, scripted("B.", "C.")[0]) as runs:
            assert words(await runs.wait("a")) == ["1", "A.", "2", "B.", "3", "C."]


async def test_a_prompt_follows_a_turn_that_ends_without_runs(new_store):
    gate = Gate()
    pay, _ = payer(approval=True)
    agent, _ = scripted(call("pay", amount=1), "Paid.", [gate, "B."], tools=[pay])
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("a", "Pay.")
        [pending] = (await runs.wait("a")).pending
        await runs.start("a", "2", if_busy="queue")
        async with store.open("a") as conversation:
            await conversation.approve(pending.id)
            await agent.run(conversation=conversation)
        await gate.reached.wait()
        gate.open()
        assert words(await runs.wait("a")) == ["Pay.", "", "Paid.", "2", "B."]


async def test_a_prompt_follows_a_turn_that_runs_has_never_had(new_store):
    gate = Gate()
    pay, _ = payer(approval=True)
    agent, _ = scripted(call("pay", amount=1), "Paid.", [gate, "B."], tools=[pay])
    async with new_store() as store:
        async with store.open("a") as conversation:
            await agent.run("Pay.", conversation=conversation)
        await Runs(store, None).start("a", "2", if_busy="queue")
        async with store.open("a") as conversation:
            await conversation.approve(conversation.pending[0].id)
            await agent.run(conversation=conversation)
        assert (await store.summary("a")).status == "queued"
        async with Runs(store, agent) as runs:
            await gate.reached.wait()
            gate.open()
            assert words(await runs.wait("a")) == ["Pay.", "", "Paid.", "2", "B."]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"if_busy": "wait"}, "if_busy"),
        ({"if_busy": "queue", "rewind": 0}, "rewind"),
        ({"if_busy": "interrupt", "prompt": None}, "prompt"),
        ({"priority": 0.5}, "priority"),
        ({"priority": 2**31}, "priority"),
        ({"tenant": "a\0"}, "tenant"),
    ],
)
async def test_bad_options_are_named_and_change_nothing(runs, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        await runs.start("a", **{"prompt": "Go.", **options})
    with pytest.raises(KeyError):
        await runs.read("a")


async def test_prompts_that_steer_join_a_turn_in_progress_and_each_once(engine, runs):
    gate = Gate()
    pay, paid = payer(approval=True)
    agent, _ = scripted([gate, call("pay", amount=1)], "Paid.", "B.", tools=[pay])

    async def deliver(prompts):
        for prompt in prompts:
            await runs.start("a", prompt, prompt_id=prompt, if_busy="steer")

    async with engine.worker(agent):
        await deliver("1")
        await gate.reached.wait()
        await deliver("122")
        gate.open()
        [pending] = (await runs.wait("a")).pending
        await deliver("1233")
        assert (await runs.wait("a")).pending == [pending]
        await runs.approve("a", pending.id)
        await runs.wait("a")
        await deliver("12344")
        items = (await runs.wait("a")).transcript()
    given = [(item.text, item.turn) for item in items if item.type == "user"]
    assert given == [("1", 0), ("2", 0), ("3", 0), ("4", 1)] and paid == [1]


async def test_a_prompt_that_would_steer_begins_a_turn_after_a_failure(engine, runs):
    async with engine.worker(scripted(Failure(401), "B.")[0]):
        await runs.start("a", "1", if_busy="steer")
        assert (await runs.wait("a")).status == "failed"
        await runs.start("a", "2", if_busy="steer")
        assert words(await runs.wait("a"))[-2:] == ["2", "B."]


async def test_prompts_that_steer_and_come_together_make_one_turn(engine, runs):
    async with engine.caller() as other, anyio.create_task_group() as tasks:
        for caller, prompt in product([runs, other], "123"):
            tasks.start_soon(partial(caller.start, "a", prompt, prompt_id=prompt, if_busy="steer"))
    given = [item for item in (await runs.read("a")).transcript() if item.type == "user"]
    assert sorted((item.text, item.turn) for item in given) == [("1", 0), ("2", 0), ("3", 0)]
