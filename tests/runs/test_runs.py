"""What holds on every engine. `runs` only calls, and has another store than the worker."""

import json
import re

import anyio
import pytest
from cache_support import with_a_miss
from runs_support import (
    Gate,
    assert_each_once_in_order,
    outcomes,
    payer,
    shown_text,
    watched,
    words,
)
from support import contents, of_type, scripted

from fanloop import Budget, Context, ConversationBusy, Decision, tool
from fanloop.runs import Runs, TurnSnapshot
from fanloop.testing import Failure, Reply, call, thinking


def ids_of(conversation):
    return [call.id for call in conversation.pending]


async def test_a_watcher_elsewhere_gets_the_events_that_the_run_gave(engine, runs):
    helper, _ = scripted("Found \0 \n \U0001f600.")
    seen = []
    agent, _ = scripted(
        [thinking("Hm."), call("research", task="Tides."), call("pay", amount=1)],
        "Done.",
        tools=[helper.as_tool("research", "Research."), payer()[0]],
    )

    async def run(id, conversation):
        await agent.run(conversation=conversation, on_event=seen.append)

    async with engine.worker(run):
        await runs.start("a/\xe9", "Go.")
        pairs = [pair async for pair in runs.watch("a/\xe9")]
    assert [type(event) for _, event in pairs] == [type(event) for event in seen]
    assert [event.to_dict() for _, event in pairs] == [event.to_dict() for event in seen]
    assert of_type(seen, "subagent_event")
    assert all(re.fullmatch(r"[\w-]+", cursor) for cursor, _ in pairs)
    assert words(await runs.wait("a/\xe9"))[-1] == "Done."


async def test_a_watcher_that_returns_with_its_cursor_gets_each_event_once(engine, runs):
    gate = Gate()
    agent, _ = scripted(Reply("One, two. ", gate, "Three.", delta_size=2))
    async with engine.worker(agent) as worker:
        await runs.start("a", "Count.")
        first, cursor = await watched(runs, "a", until="text_delta")
        second, cursor = await watched(worker, "a", cursor, until="text_delta")
        gate.open()
        rest, cursor = await watched(runs, "a", cursor)
    assert shown_text(first + second + rest) == "One, two. Three."
    assert_each_once_in_order(first + second + rest)
    assert await watched(runs, "a", cursor) == ([], cursor)


async def test_a_stalled_watcher_holds_nothing_up_and_stays_in_its_turn(engine, runs):
    agent, _ = scripted(Reply("x" * 3000, delta_size=1), "Second.")
    async with engine.worker(agent) as worker:
        await runs.start("a", "First?")
        stalled = worker.watch("a")
        _, first = await anext(stalled)
        await runs.wait("a")
        await runs.start("a", "Second?")
        assert shown_text((await watched(runs, "a"))[0]) == "Second."
        events = [first] + [event async for _, event in stalled]
    assert shown_text(events) == "x" * 3000
    assert_each_once_in_order(events)


async def test_a_turn_waits_for_a_worker_and_takes_no_second_prompt(engine, runs):
    await runs.start("a", "Hello.", prompt_id="p1")
    await runs.start("a", "Hello.", prompt_id="p1")
    await runs.start("a")
    with pytest.raises(ConversationBusy, match="in progress"):
        await runs.start("a", "Hello?")
    assert (await runs.read("a")).status == "unfinished"
    async with engine.worker(scripted("Hi.")[0]):
        await runs.wait("a")
        await runs.start("a", "Hello.", prompt_id="p1")
        assert words(await runs.wait("a")) == ["Hello.", "Hi."]


async def test_a_double_click_starts_one_turn(engine, runs):
    agent, _ = scripted("Hi.")
    async with engine.worker(agent) as worker:
        async with anyio.create_task_group() as tasks:
            for each in (runs, worker) * 3:
                tasks.start_soon(lambda each=each: each.start("a", "Hello.", prompt_id="p"))
        assert words(await runs.wait("a")) == ["Hello.", "Hi."]


async def test_rewind_edits_and_regenerates(engine, runs):
    agent, _ = scripted("One.", "Two.", "Again.", "Edited.")
    async with engine.worker(agent):
        for prompt in ("1?", "2?"):
            await runs.start("a", prompt)
            await runs.wait("a")
        await runs.start("a", rewind=-1)
        assert shown_text((await watched(runs, "a"))[0]) == "Again."
        assert words(await runs.read("a")) == ["1?", "One.", "2?", "Again."]
        with pytest.raises(ValueError, match="no prompt 2"):
            await runs.start("a", "3?", rewind=2)
        await runs.start("a", "0?", rewind=0)
        assert words(await runs.wait("a")) == ["0?", "Edited."]


async def test_steering_reaches_a_running_turn_and_one_that_has_just_answered(engine, runs):
    gate = Gate()
    agent, model = scripted([gate, "Tides."], "Currents.", "Waves.")
    async with engine.worker(agent):
        await runs.start("a", "Research.")
        await gate.reached.wait()
        await runs.send("a", "Also currents.")
        assert words(await runs.read("a")) == ["Research.", "Also currents."]
        gate.open()
        events, cursor = await watched(runs, "a")
        await runs.send("a", "Also waves.")
        more, _ = await watched(runs, "a", cursor)
    assert shown_text(events) == "Tides.Currents." and shown_text(more) == "Waves."
    assert json.dumps(model.requests[-1]).count("Also currents.") == 1


async def test_steering_with_an_id_can_be_repeated(engine, runs):
    gate = Gate()
    agent, model = scripted([gate, "Tides."], "Currents.")
    async with engine.worker(agent):
        await runs.start("a", "Research.")
        await gate.reached.wait()
        for _ in range(2):
            await runs.send("a", "Also currents.", prompt_id="m1")
        gate.open()
        await runs.wait("a")
        await runs.send("a", "Also currents.", prompt_id="m1")
        conversation = await runs.wait("a")
    assert words(conversation).count("Also currents.") == 1
    assert conversation.status == "answered" and len(model.requests) == 2


async def test_a_prompt_id_that_cannot_be_stored_is_refused(runs):
    for method in runs.start, runs.send:
        with pytest.raises(ValueError, match="prompt_id"):
            await method("a", "Research.", prompt_id="half an emoji \ud83d")
    with pytest.raises(KeyError):
        await runs.read("a")


async def test_the_log_says_which_limit_has_failed_a_turn(engine, runs, caplog):
    agent, _ = scripted(budget=Budget(tokens=0))
    async with engine.worker(agent):
        await runs.start("a", "Research.")
        assert (await runs.wait("a")).error == "LimitReached"
    assert "turn_failed" in caplog.text and "limit='tokens'" in caplog.text


async def test_no_steering_is_lost_while_turns_end(engine, runs):
    agent, model = scripted(respond=lambda _: "Noted.")
    texts = [f"<note {number}>" for number in range(12)]
    async with engine.worker(agent):
        await runs.start("a", "Listen.")
        for text in texts:
            await runs.send("a", text)
        assert (await runs.wait("a")).status == "answered"
    assert re.findall(r"<note \d+>", json.dumps(model.requests[-1])) == texts


async def test_decisions_carry_a_paused_turn_on(engine, runs):
    pay, paid = payer(approval=True)

    @tool(external=True)
    def ask(question: str) -> str: ...

    calls = [call("pay", amount=1), call("pay", amount=2), call("ask", question="?")]
    agent, model = scripted(calls, "Done.", tools=[pay, ask])
    async with engine.worker(agent):
        await runs.start("a", "Pay.")
        events, _ = await watched(runs, "a")
        assert [event.type for event in events[-2:]] == ["run_paused", "run_finished"]
        first, second, question = (each.id for each in events[-2].pending)
        with pytest.raises(ValueError, match="unknown"):
            await runs.decide("a", Decision(first, "approve"), Decision("nothing", "approve"))
        await runs.approve("a", first)
        await runs.deny("a", second, "Too much.")
        with pytest.raises(ValueError, match="already decided"):
            await runs.approve("a", second)
        assert ids_of(await runs.wait("a")) == [question]
        await runs.answer("a", question, {"answer": 42})
        events, _ = await watched(runs, "a")
    assert paid == [1] and outcomes(events)[0] == "paused" and outcomes(events)[-1] == "answered"
    assert_each_once_in_order(events)
    results = contents(model.requests[1])
    assert results[:2] == ["paid 1", "Denied by the user. Too much."]
    assert json.loads(results[2]) == {"answer": 42}


async def test_of_rival_decisions_during_a_run_exactly_one_counts(engine, runs):
    gate = Gate()
    pay, paid = payer(gate, approval=True)
    agent, _ = scripted([call("pay", amount=1), call("pay", amount=2)], "Done.", tools=[pay])
    accepted = []

    async def decide(caller, kind):
        try:
            await caller.decide("a", Decision(second, kind))
            accepted.append(kind)
        except ValueError:
            pass

    async with engine.worker(agent) as worker:
        await runs.start("a", "Pay.")
        first, second = ids_of(await runs.wait("a"))
        await runs.approve("a", first)
        await gate.reached.wait()
        async with anyio.create_task_group() as tasks:
            for caller in (runs, worker):
                tasks.start_soon(decide, caller, "approve")
                tasks.start_soon(decide, caller, "deny")
        assert not (await runs.read("a")).pending
        gate.open()
        assert (await runs.wait("a")).status == "answered"
    assert (accepted, sorted(paid)) in [(["approve"], [1, 2]), (["deny"], [1])]


async def test_a_decision_reaches_a_run_that_a_background_call_keeps_from_pausing(engine, runs):
    gate = Gate()
    pay, paid = payer(approval=True)

    @tool(background_after=0, read_only=True)
    async def build() -> str:
        await gate()
        return "built"

    steps = [call("build"), call("pay", amount=1)]
    agent, _ = scripted(*steps, respond=lambda _: "Done.", tools=[pay, build])
    async with engine.worker(agent):
        await runs.start("a", "Build and pay.")
        events, cursor = await watched(runs, "a", until="calls_pending")
        await runs.approve("a", events[-1].pending[0].id)
        await watched(runs, "a", cursor, until="tool_finished")
        assert paid == [1]
        gate.open()
        assert (await runs.wait("a")).status == "answered"


async def test_cancel_ends_a_running_turn_and_start_resumes_it(engine, runs):
    agent, _ = scripted(["Half", Gate()], "Whole.")
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        _, cursor = await watched(runs, "a", until="text_delta")
        await runs.cancel("a")
        assert (await runs.read("a")).status == "cancelled"
        assert outcomes((await watched(runs, "a", cursor))[0]) == ["cancelled"]
        await runs.send("a", "Stored, and no more.")
        assert (await runs.wait("a")).status == "cancelled"
        await runs.start("a")
        assert words(await runs.wait("a"))[-1] == "Whole."


async def test_cancel_ends_a_queued_or_paused_turn_and_leaves_others_alone(engine, runs):
    pay, paid = payer(approval=True)
    agent, model = scripted(call("pay", amount=1), "Hi.", tools=[pay])
    await runs.start("queued", "Go.")
    await runs.cancel("queued")
    async with engine.worker(agent):
        for id in ("paused", "answered"):
            await runs.start(id, "Go.")
            await runs.wait(id)
            await runs.cancel(id)
        await runs.cancel("unknown")
    for id, status in {
        "queued": "cancelled",
        "paused": "cancelled",
        "answered": "answered",
    }.items():
        conversation = await runs.read(id)
        assert conversation.status == status and not conversation.pending
        assert (await watched(runs, id))[0][-1].outcome == status
    assert not paid and len(model.requests) == 2


async def test_cancel_reaches_the_code_before_the_run(engine, runs):
    gate = Gate()
    async with engine.worker(lambda id, conversation: gate()):
        await runs.start("a", "Go.")
        await gate.reached.wait()
        await runs.cancel("a")
        assert (await runs.read("a")).status == "cancelled"


async def test_a_failed_turn_says_so_and_is_resumed_only_by_start(engine, runs):
    pay, paid = payer()
    agent, _ = scripted(call("pay", amount=1), "Done.", Failure(401), tools=[pay], max_rounds=1)
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        events, _ = await watched(runs, "a")
    assert (events[-1].outcome, events[-1].error) == ("failed", "LimitReached")
    async with engine.worker(agent):
        assert (await runs.read("a")).status == "failed"
        await runs.start("a")
        assert (await watched(runs, "a"))[0][-1].outcome == "answered"
    assert paid == [1]


@pytest.mark.parametrize("error", ["ValueError", "RuntimeError"])
async def test_a_function_that_raises_or_runs_nothing_fails_its_turn(engine, runs, error):
    async def run(id, conversation):
        if error == "ValueError":
            raise ValueError("no such tenant")

    async with engine.worker(run):
        await runs.start("a", "Go.")
        events, _ = await watched(runs, "a")
    conversation = await runs.read("a")
    assert (conversation.status, conversation.error) == ("failed", error)
    assert (events[-1].outcome, events[-1].error) == ("failed", error)


async def test_on_shutdown_a_side_effect_finishes_and_the_turn_is_handed_on(engine, runs):
    gate = Gate()
    pay, paid = payer(gate)
    agent, model = scripted(call("pay", amount=1), "Paid.", tools=[pay])

    async def open_in_a_moment():
        await anyio.sleep(0.02)
        gate.open()

    async with anyio.create_task_group() as tasks, engine.worker(agent):
        await runs.start("a", "Pay.")
        await gate.reached.wait()
        tasks.start_soon(open_in_a_moment)
    assert paid == [1] and len(model.requests) == 1
    assert (await runs.read("a")).status == "unfinished"
    async with engine.worker(agent):
        events, _ = await watched(runs, "a")
    assert paid == [1] and outcomes(events) == ["suspended", "answered"]


async def test_a_watcher_carries_on_across_a_change_of_worker(engine, runs):
    agent, _ = scripted(["Half a sen", Gate()], "A whole sentence.")
    await runs.start("a", "Go.")
    stream = runs.watch("a")
    events = []
    with anyio.CancelScope() as scope:
        async with engine.worker(agent):
            while not shown_text(events):
                events.append((await anext(stream))[1])
            scope.cancel()  # even so, the turn is handed on and not cancelled
    async with engine.worker(agent):
        events += [event async for _, event in stream]
    assert shown_text(events) == "A whole sentence."
    assert_each_once_in_order(events)


async def test_a_conversation_without_events_gives_a_snapshot(engine, runs):
    pay, _ = payer(approval=True)
    agent, _ = scripted("Hi.", call("pay", amount=1), tools=[pay])
    async with engine.worker(agent):
        await runs.start("a", "Hello.")
        await runs.wait("a")
    async with engine.new_store() as store, store.open("a") as conversation:
        await agent.run("Pay.", conversation=conversation)
    for after in (None, "999-1"):
        [snapshot], cursor = await watched(runs, "a", after)
        assert isinstance(snapshot, TurnSnapshot) and snapshot.status == "paused"
        assert list(snapshot.items) == conversation.transcript()
        assert list(snapshot.pending) == conversation.pending
        assert (
            json.loads(snapshot.to_json())["type"] == snapshot.to_dict()["type"] == "turn_snapshot"
        )
        assert await watched(runs, "a", cursor) == ([], cursor)


async def test_a_snapshot_of_a_live_turn_is_followed_by_what_it_lacks(engine, runs):
    gate = Gate()
    steps = [["Paying.", call("pay", amount=1)], ["It is ", gate, "paid."]]
    async with engine.worker(scripted(*steps, tools=[payer()[0]])[0]):
        await runs.start("a", "Pay.")
        await gate.reached.wait()
        [snapshot], cursor = await watched(runs, "a", "999-1", until="turn_snapshot")
        gate.open()
        events, _ = await watched(runs, "a", cursor)
    assert snapshot.status == "unfinished"
    assert [item.text for item in snapshot.items if item.type == "reply"] == ["Paying."]
    assert shown_text(events) == "It is paid."


async def test_deleting_a_conversation_ends_its_watchers(engine, runs):
    await runs.start("a", "Go.")

    async def watch():
        with pytest.raises(KeyError):
            await watched(runs, "a")

    async with anyio.create_task_group() as tasks, engine.new_store() as store:
        tasks.start_soon(watch)
        await runs.read("a")
        assert await store.delete("a")


async def test_bad_calls_are_refused_and_store_nothing(engine, runs):
    for attempt in (runs.read, runs.wait, runs.start, lambda id: watched(runs, id)):
        with pytest.raises(KeyError):
            await attempt("a")
    with pytest.raises(KeyError):
        await runs.send("a", "Hello?")
    with pytest.raises(ValueError, match="unknown"):
        await runs.approve("a", "call")
    with pytest.raises(ValueError):
        await runs.start("a", "")
    with pytest.raises(TypeError, match="id"):
        await runs.start(7, "Hello.")
    async with engine.new_store() as store:
        assert await store.list() == []
    await runs.start("a", "Hello.")
    with pytest.raises(ValueError, match="cursor"):
        await watched(runs, "a", "1-1\nevent: x")


async def test_cancel_closes_the_calls_that_wait_beside_a_running_one(engine, runs):
    gate = Gate()
    pay, paid = payer(gate, approval=True)
    agent, _ = scripted([call("pay", amount=1), call("pay", amount=2)], tools=[pay])
    async with engine.worker(agent):
        await runs.start("a", "Pay.")
        first, second = ids_of(await runs.wait("a"))
        await runs.approve("a", first)
        await gate.reached.wait()
        await runs.cancel("a")
        with pytest.raises(ValueError, match="the turn was cancelled"):
            await runs.approve("a", second)
    conversation = await runs.read("a")
    assert conversation.status == "cancelled" and not conversation.pending and not paid
    assert [item.type for item in conversation.transcript()].count("end") == 1


async def test_awkward_values_reach_a_watcher(engine, runs):
    async def report(ctx: Context[None], number: int) -> object:
        ctx.progress({"text": "\ud800", "nan": float("nan"), "bytes": b"\xff", 1: object()})
        await anyio.sleep(0)
        return "\ud800"

    agent, _ = scripted(call("report", number=10**30), "Done.", tools=[report])
    async with engine.worker(agent):
        await runs.start("a\ud800", "Go \ud800.")
        events, _ = await watched(runs, "a\ud800")
    assert of_type(events, "tool_started")[0].input == {"number": 10**30}
    assert of_type(events, "tool_progress") and outcomes(events) == ["answered"]


async def test_a_decision_that_a_pause_and_a_rival_have_overtaken_is_refused(engine, runs):
    gates = [Gate(), Gate()]
    waiting = iter(gates)
    pay, paid = payer(lambda: next(waiting)(), approval=True)
    agent, _ = scripted([call("pay", amount=1), call("pay", amount=2)], "Done.", tools=[pay])
    has_read = Gate()

    async def deny_slowly():
        async def read(id):
            conversation = await type(store).read(store, id)
            await has_read()
            return conversation

        async with engine.new_store() as store:
            store.read = read
            with pytest.raises(ValueError):
                await Runs(store, None).deny("a", second)

    async with engine.worker(agent):
        await runs.start("a", "Pay.")
        first, second = ids_of(await runs.wait("a"))
        await runs.approve("a", first)
        await gates[0].reached.wait()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(deny_slowly)
                await has_read.reached.wait()
                gates[0].open()
                await runs.wait("a")
                await runs.approve("a", second)
                has_read.open()
        finally:
            gates[1].open()
        await runs.wait("a")
    assert paid == [1, 2]


async def test_a_watcher_begins_at_a_prompt_that_was_added_through_the_store(engine, runs):
    async with engine.worker(scripted("One.", "Two.")[0]), engine.new_store() as store:
        await runs.start("a", "First.")
        await runs.wait("a")
        async with store.open("a") as conversation:
            await conversation.add_prompt("Second.")
        await runs.start("a")
        assert shown_text((await watched(runs, "a"))[0]) == "Two."


async def test_progress_reaches_a_watcher_after_a_quiet_spell(engine, runs):
    started, reported = anyio.Event(), anyio.Event()

    async def work(ctx: Context) -> str:
        await started.wait()  # all earlier events are stored, so nothing is being written
        ctx.progress("half")
        await reported.wait()
        return "whole"

    agent, _ = scripted(call("work"), "Done.", tools=[work])
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        _, cursor = await watched(runs, "a", until="tool_started")
        started.set()
        with anyio.fail_after(20):
            [progress], cursor = await watched(runs, "a", cursor, until="tool_progress")
        reported.set()
        assert progress.data == "half"
        assert (await runs.wait("a")).status == "answered"


async def test_a_reason_that_utf8_cannot_carry_is_spelt_out_on_a_queued_turn(engine, runs):
    pay, _ = payer(approval=True)
    agent, model = scripted([call("pay", amount=1), call("pay", amount=2)], "No.", tools=[pay])
    async with engine.new_store() as store, store.open("a") as conversation:
        await agent.run("Go.", conversation=conversation)
    for call_id in ids_of(conversation):  # the first denial queues the turn
        await runs.deny("a", call_id, "\udcff")
    async with engine.worker(agent):
        await runs.wait("a")
    assert contents(model.requests[1]) == [r"Denied by the user. \udcff"] * 2


async def test_a_watcher_elsewhere_gets_a_cache_miss(engine, runs):
    seen = []

    async def run(id, conversation):
        await with_a_miss()[0].run(conversation=conversation, on_event=seen.append)

    async with engine.worker(run):
        await runs.start("a", "Go.")
        events = [event async for _, event in runs.watch("a")]
    assert of_type(events, "cache_missed") == of_type(seen, "cache_missed") != []
