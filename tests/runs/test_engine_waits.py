"""Every kind of wait, on every engine, in the agent itself and in a sub-agent's sub-agent."""

from contextlib import suppress

import anyio
import pytest
from runs_support import Gate, payer, words
from support import contents, results, said, scripted, until

from fanloop import Context, ConversationBusy, Decision, Deferred, TooLate, tool
from fanloop.runs import _commands
from fanloop.testing import call

DAY = 86_400


@pytest.fixture(params=[0, 2], ids=["top", "nested"])
def calling(request):
    """Makes an agent under which `function` is called once, and the model that gets its result."""

    def make(function, **input):
        function = function if hasattr(function, "name") else tool(function)
        agent, model = scripted(call(function.name, **input), "Done.", "Next.", tools=[function])
        for _ in range(request.param):
            helper = agent.as_tool("helper", "Helps.")
            agent, _ = scripted(call("helper", task="Go."), "Done.", "Next.", tools=[helper])
        return agent, model

    return make


async def waiting_call(runs):
    """Start a turn, and give the call that it comes to wait for."""
    await runs.start("a", "Go.")
    [pending] = (await until(runs, "a", lambda conversation: conversation.pending)).pending
    return pending


async def answered(runs):
    return await until(runs, "a", lambda conversation: conversation.status == "answered")


async def test_a_deferred_call_is_answered_while_there_is_no_worker(engine, runs, calling):
    jobs = []

    async def render(ctx: Context[None]) -> Deferred:
        jobs.append(ctx.call_id)
        return Deferred({"job": 7}, expires_after=DAY)

    agent, model = calling(render)
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        [pending] = (await runs.wait("a")).pending
    assert pending.info == {"job": 7} and pending.expires_at
    await runs.answer("a", pending.id, "film.mp4", by="the farm")
    async with engine.worker(agent):
        assert "the farm" in (await answered(runs)).to_json()
    assert contents(model.requests[1]) == ["film.mp4"] and jobs == [pending.id]


async def test_an_answer_that_comes_before_its_tool_has_returned_is_kept(engine, runs, calling):
    async def render(ctx: Context[None]) -> Deferred:
        await runs.answer("a", ctx.call_id, "film.mp4")
        return Deferred()

    agent, model = calling(render)
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        await answered(runs)
    assert contents(model.requests[1]) == ["film.mp4"]


@pytest.mark.slow
async def test_a_sleep_ends_with_its_default_on_another_worker(engine, runs, calling):
    async def nap() -> Deferred:
        return Deferred(expires_after=1, default="awake")

    agent, model = calling(nap)
    async with engine.worker(agent):
        await waiting_call(runs)
    async with engine.worker(agent):
        await answered(runs)
    assert contents(model.requests[1]) == ["awake"]


KINDS = ["approval", "external", "deferred", "question", "held question"]


def expiring(kind, seconds):
    options = {
        "approval": {"approval": True, "expires_after": seconds},
        "external": {"external": True, "expires_after": seconds},
        "question": {"idempotent": True},
    }

    @tool(**options.get(kind, {}))
    async def work(ctx: Context[None]):
        if kind == "deferred":
            return Deferred(expires_after=seconds)
        if "question" in kind:
            return await ctx.ask("Which?", expires_after=seconds)
        return "It has run."

    return work


@pytest.mark.parametrize("kind", KINDS)
async def test_a_wait_is_timed_out_before_its_deadline(engine, runs, calling, kind):
    agent, model = calling(expiring(kind, DAY))
    async with engine.worker(agent):
        pending = await waiting_call(runs)
        await runs.time_out("a", pending.id, by="the test")
        assert "the test" in (await answered(runs)).to_json()
        [result] = results(model.requests[1])
        assert result["is_error"] and "in time" in result["content"]
        with pytest.raises(TooLate, match="expired"):
            await runs.deny("a", pending.id)


async def test_a_time_out_gives_the_default_and_needs_a_deadline(engine, runs):
    async def nap() -> Deferred:
        return Deferred(expires_after=DAY, default="awake")

    async def hang() -> Deferred:
        return Deferred()

    agent, model = scripted([call("nap"), call("hang")], "Done.", tools=[nap, hang])
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        timed, endless = (await runs.wait("a")).pending
        with pytest.raises(ValueError, match="no deadline"):
            await runs.time_out("a", endless.id)
        await runs.answer("a", endless.id, "woken")
        await runs.time_out("a", timed.id)
        assert (await runs.wait("a")).status == "answered"
    assert contents(model.requests[1]) == ["awake", "woken"]


async def test_a_decision_that_is_late_is_told_from_one_that_is_wrong(engine, runs, calling):
    async def refusal(decide, *arguments):
        with pytest.raises(ValueError) as raised:
            await decide(*arguments)
        return raised.type

    @tool(approval=True)
    async def render() -> Deferred:
        return Deferred()

    agent, _ = calling(render)
    async with engine.worker(agent):
        id = (await waiting_call(runs)).id
        await runs.wait("a")
    assert await refusal(runs.answer, "a", id, "before its approval") is ValueError
    await runs.approve("a", id)
    assert await refusal(runs.approve, "a", id) is TooLate
    assert await refusal(runs.answer, "a", id, "before it has run") is ValueError
    async with engine.worker(agent):
        await runs.wait("a")
        assert await refusal(runs.approve, "a", id) is TooLate
        assert await refusal(runs.answer, "a", "other", "film.mp4") is ValueError
        with pytest.raises(ValueError, match="Conversation 'b' is unknown"):
            await runs.answer("b", id, "film.mp4")
        await runs.answer("a", id, "film.mp4")
        assert await refusal(runs.answer, "a", id, "film.mp4") is TooLate
        await answered(runs)
        assert await refusal(runs.answer, "a", id, "film.mp4") is TooLate


async def test_a_second_early_answer_is_too_late(engine, runs, calling):
    refused = []

    async def render(ctx: Context[None]) -> Deferred:
        await runs.answer("a", ctx.call_id, "first")
        with pytest.raises(TooLate) as raised:
            await runs.answer("a", ctx.call_id, "second")
        refused.append(raised.type)
        return Deferred()

    agent, model = calling(render)
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        await answered(runs)
    assert contents(model.requests[1]) == ["first"] and refused


async def test_an_answer_after_a_cancel_is_too_late(engine, runs, calling):
    agent, _ = calling(expiring("deferred", DAY))
    async with engine.worker(agent):
        pending = await waiting_call(runs)
        await runs.cancel("a")
        with pytest.raises(TooLate, match="cancelled"):
            await runs.answer("a", pending.id, "film.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
async def test_a_wait_expires_and_a_late_decision_is_told_so(engine, runs, calling, kind):
    agent, model = calling(expiring(kind, 0.2))
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        await answered(runs)
        [result] = results(model.requests[1])
        assert result["is_error"]
        with pytest.raises(TooLate, match=r"closed.*(expired|in time)"):
            await runs.deny("a", result["tool_use_id"])


@pytest.mark.slow
async def test_each_deadline_wakes_the_turn_and_spares_later_ones(engine, runs):
    async def nap(seconds: float) -> Deferred:
        return Deferred(seconds, expires_after=seconds, default="awake")

    naps = [call("nap", seconds=seconds) for seconds in (0.2, 1.5, DAY)]
    agent, model = scripted(naps, "Done.", tools=[nap])
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        left = await until(runs, "a", lambda c: [each.info for each in c.pending] == [DAY])
        await runs.answer("a", left.pending[0].id, "woken")
        await answered(runs)
    assert contents(model.requests[1]) == ["awake", "awake", "woken"]


@pytest.mark.parametrize("idempotent", [True, False])
async def test_questions_are_answered_with_checked_values(engine, runs, calling, idempotent):
    began = []

    @tool(idempotent=idempotent)
    async def book(ctx: Context[None]) -> str:
        began.append(ctx.call_id)
        seats = await ctx.ask("How many?", int)
        return f"{seats + 1} for {await ctx.ask('Who?')}"

    agent, model = calling(book)
    async with engine.worker(agent):
        question = await waiting_call(runs)
        assert (question.kind, question.schema["type"]) == ("question", "integer")
        with pytest.raises(ValueError, match="int"):
            await runs.answer("a", question.id, "many")
        await runs.answer("a", question.id, 2)
        [second] = (await until(runs, "a", lambda conversation: conversation.pending)).pending
        await runs.answer("a", second.id, "Ada")
        await answered(runs)
    assert contents(model.requests[1]) == ["3 for Ada"]
    assert len(began) == (3 if idempotent else 1) and len(set(began)) == 1


async def test_an_approval_names_its_author_and_edits_the_arguments(engine, runs, calling):
    pay, paid = payer(approval=True)
    agent, model = calling(pay, amount=900)
    async with engine.worker(agent):
        pending = await waiting_call(runs)
        before = (await runs.wait("a")).entries
        with pytest.raises(ValueError, match="amount"):
            await runs.approve("a", pending.id, input={"amount": "all"})
        with pytest.raises((TypeError, ValueError), match="by"):
            await runs.approve("a", pending.id, by=7)
        assert (await runs.read("a")).entries == before
        await runs.approve("a", pending.id, by="Grace", input={"amount": 5})
        assert "Grace" in (await answered(runs)).to_json()
    assert paid == [5] and said(model.requests[1]).count("amount") > 1


async def test_a_denial_during_a_run_names_its_author(engine, runs):
    gate = Gate()
    pay, paid = payer(approval=True)

    async def look() -> None:
        await gate()

    agent, model = scripted([call("look"), call("pay", amount=1)], "Done.", tools=[look, pay])
    async with engine.worker(agent):
        pending = await waiting_call(runs)
        await runs.deny("a", pending.id, "Too much.", by="Grace")
        gate.open()
        assert "Grace" in (await answered(runs)).to_json()
    assert "Too much." in contents(model.requests[1])[1] and not paid


@pytest.mark.parametrize("why", ["cancelled", "new message"])
async def test_an_answer_to_a_closed_call_says_why(engine, runs, calling, why):
    async def render() -> Deferred:
        return Deferred(expires_after=DAY)

    async with engine.worker(calling(render)[0]):
        pending = await waiting_call(runs)
        await runs.wait("a")
        if why == "cancelled":
            await runs.cancel("a")
        else:
            await runs.start("a", "Never mind.", if_busy="interrupt")
        await runs.wait("a")
        with pytest.raises(ValueError, match=why):
            await runs.answer("a", pending.id, "film.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["answer", "deadline"])
async def test_a_queued_prompt_follows_a_wait_and_does_not_close_it(engine, runs, calling, ending):
    async def render() -> Deferred:
        return Deferred(expires_after=1 if ending == "deadline" else DAY, default="film.mp4")

    agent, model = calling(render)
    await runs.start("a", "Go.")
    await runs.start("a", "More.", if_busy="queue")
    async with engine.worker(agent):
        if ending == "answer":
            [pending] = (await runs.wait("a")).pending
            with pytest.raises(ConversationBusy, match="paused"):
                await runs.start("a", "No.", if_busy="reject")
            await runs.answer("a", pending.id, "film.mp4")
        await until(runs, "a", lambda c: words(c)[-3:] == ["Done.", "More.", "Next."])
    assert contents(model.requests[1]) == ["film.mp4"]


async def test_an_interruption_ends_a_question_that_keeps_its_run(engine, runs, calling):
    cleaned = anyio.Event()

    async def book(ctx: Context[None]) -> str:
        try:
            return await ctx.ask("Which seat?")
        finally:
            cleaned.set()

    async with engine.worker(calling(book)[0]):
        question = await waiting_call(runs)
        await runs.start("a", "Never mind.", if_busy="interrupt")
        assert cleaned.is_set()
        assert words(await runs.wait("a"))[-2:] == ["Never mind.", "Done."]
        with pytest.raises(ValueError, match=question.id):
            await runs.answer("a", question.id, "7A")


async def test_a_tool_knows_the_conversation_through_which_it_is_answered(engine, runs, calling):
    jobs = []

    async def render(ctx: Context[None]) -> Deferred:
        jobs.append((ctx.conversation_id, ctx.call_id))
        return Deferred()

    agent, _ = calling(render)
    async with engine.worker(agent):
        pending = await waiting_call(runs)
    assert jobs == [("a", pending.id)]


async def test_a_conversation_of_no_store_has_no_id(calling):
    ids = []

    async def look(ctx: Context[None]) -> None:
        ids.append(ctx.conversation_id)

    agent, _ = calling(look)
    await agent.run("Go.")
    assert ids == [None]


@pytest.mark.parametrize("idles", ["Started.", call("wait")], ids=["text", "wait"])
async def test_steering_is_read_while_a_job_waits_in_the_background(engine, runs, idles):
    @tool(background_after=60)
    async def render() -> Deferred:
        return Deferred(expires_after=DAY)

    agent, model = scripted(call("render"), idles, "Noted.", "Done.", tools=[render])
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        [pending] = (await runs.wait("a")).pending
        assert len(model.requests) == 2
        for _ in range(2):
            await runs.send("a", "It is worse.", prompt_id="worse")
            assert (await runs.wait("a")).pending == [pending]
            assert len(model.requests) == 3 and "It is worse." in said(model.requests[2])
        await runs.answer("a", pending.id, "film.mp4")
        await answered(runs)


async def test_a_job_that_is_handed_off_during_a_deploy_goes_to_the_background(engine, runs):
    gate = Gate()

    @tool(background_after=60)
    async def render() -> Deferred:
        await gate()
        return Deferred()

    agent, model = scripted(call("render"), "Started.", "Done.", tools=[render])

    async def run(id, conversation):
        async with agent.stream(conversation=conversation) as run:
            async for event in run:
                if event.type == "tool_started":
                    run.suspend()
                    gate.open()

    async with engine.worker(run):
        await runs.start("a", "Go.")
        [pending] = (await runs.wait("a")).pending
        assert len(model.requests) == 2
        await runs.answer("a", pending.id, "film.mp4")
        await answered(runs)


@pytest.mark.parametrize("ending", ["answer", "time_out", "deny", "prompt", "cancel"])
async def test_a_job_in_the_background_ends_in_any_way_with_valid_requests(engine, runs, ending):
    @tool(background_after=60)
    async def render() -> Deferred:
        return Deferred(expires_after=DAY)

    agent, model = scripted(call("render"), "Started.", "Done.", tools=[render])
    async with engine.worker(agent):
        await runs.start("a", "Go.")
        [pending] = (await runs.wait("a")).pending
        if ending == "cancel":
            await runs.cancel("a")
        if ending in ("prompt", "cancel"):
            await runs.start("a", "Never mind.")
        else:
            await runs.decide("a", Decision(pending.id, ending, "film.mp4"))
        assert words(await answered(runs))[-1] == "Done." and len(model.requests) == 3


async def test_approving_a_question_is_wrong_though_its_call_was_approved(engine, runs, calling):
    @tool(approval=True, idempotent=True)
    async def book(ctx: Context[None]) -> str:
        return await ctx.ask("Which?")

    async with engine.worker(calling(book)[0]):
        await runs.approve("a", (await waiting_call(runs)).id)
        [question] = (await runs.wait("a")).pending
        with pytest.raises(ValueError, match=r"use answer\(\)") as raised:
            await runs.approve("a", question.id)
        assert raised.type is ValueError


@pytest.mark.parametrize("kind", ["deferred", "held question"])
async def test_of_a_time_out_and_an_answer_exactly_one_counts(engine, runs, calling, kind):
    agent, model = calling(expiring(kind, DAY))
    accepted = []

    async def decide(caller, decision):
        with suppress(TooLate):
            await caller.decide("a", decision)
            accepted.append(decision.kind)

    async with engine.worker(agent), engine.caller() as other:
        id = (await waiting_call(runs)).id
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(decide, runs, Decision(id, "time_out"))
            tasks.start_soon(decide, other, Decision(id, "answer", "7A"))
        await answered(runs)
    assert accepted == ["answer" if contents(model.requests[1]) == ["7A"] else "time_out"]


async def test_a_command_of_a_newer_release_cuts_no_side_effect_short(engine, runs, monkeypatch):
    gate = Gate()
    pay, paid = payer(gate)
    agent, _ = scripted(call("pay", amount=1), "Paid.", tools=[pay])
    decode = _commands.decode

    def decode_as_an_older_release(lines):
        if lines:
            gate.open()
        return decode(lines.replace(b'"send"', b'"unheard of"'))

    async with engine.worker(agent):
        await runs.start("a", "Go.")
        await gate.reached.wait()
        with monkeypatch.context() as patch:
            patch.setattr(_commands, "decode", decode_as_an_older_release)
            await runs.send("a", "More.")
            await until(runs.store, "a", lambda stored: "paid 1" in stored.to_json())
    async with engine.worker(agent):
        conversation = await answered(runs)
    assert paid == [1] and words(conversation)[-2:] == ["More.", "Paid."]
