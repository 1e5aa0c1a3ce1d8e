"""Deferred results, questions, deadlines, and what a decision records."""

import datetime
import gc
import json
import weakref
from typing import Annotated, Literal

import anyio
import pytest
from support import Disk, contents, of_type, on_a_virtual_clock, reloaded, results, said, scripted

from fanloop import Budget, Context, Conversation, Decision, Deferred, LimitReached, ToolError, tool
from fanloop.testing import Reply, call


def nested(tools, depth):
    """An agent whose sub-agent, `depth` levels down, calls the first tool. Also that one's model."""
    agent, model = scripted(call(tools[0].name), "Done.", tools=tools)
    for _ in range(depth):
        agent, _ = scripted(call("child", task="Go"), "Done.", tools=[agent.as_tool("child", "…")])
    return agent, model


async def answer_each(agent, *values):
    """Run to the end, answering the questions of tools that keep their run."""
    values = list(values)
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "calls_pending":
                await run.conversation.answer(event.pending[0].id, values.pop(0))
    return run.result


at_any_depth = pytest.mark.parametrize("depth", [0, 1, 2])


# Deferred


@at_any_depth
@pytest.mark.parametrize("options", [{}, {"read_only": True}, {"idempotent": True}])
async def test_a_deferred_call_waits_for_its_answer_and_does_not_run_again(depth, options):
    jobs = []

    @tool(**options)
    def build() -> Deferred:
        jobs.append(1)
        return Deferred({"job": 7})

    agent, model = nested([build], depth)
    conversation = reloaded((await agent.run("Go")).conversation)
    assert (await agent.run(conversation=conversation)).outcome == "paused"
    [pending] = conversation.pending
    assert (pending.kind, pending.info, pending.expires_at) == ("external", {"job": 7}, None)
    await conversation.answer(pending.id, "built")
    assert (await agent.run(conversation=reloaded(conversation))).text == "Done."
    assert (jobs, contents(model.requests[-1])) == ([1], ["built"])


@at_any_depth
@pytest.mark.parametrize("default, content", [({}, "No answer came"), ({"default": None}, "null")])
async def test_at_its_deadline_a_deferred_call_gets_its_default_or_an_error(
    depth, default, content
):
    agent, model = nested([tool(lambda: Deferred(expires_after=0, **default), name="nap")], depth)
    conversation = (await agent.run("Go")).conversation
    assert (await agent.run(conversation=reloaded(conversation))).text == "Done."
    [result] = results(model.requests[-1])
    assert result["content"].startswith(content)
    assert result.get("is_error", False) == (not default)


@on_a_virtual_clock
async def test_a_wait_expires_while_its_run_works_on():
    async def work():
        await anyio.sleep(20)

    nap = tool(lambda: Deferred(expires_after=10, default="rested"), name="nap")
    agent, model = scripted([call("nap"), call("work")], "Done.", tools=[nap, work])
    events = []
    assert (await agent.run("Go", on_event=events.append)).text == "Done."
    assert contents(model.requests[1])[0] == "rested"
    assert [each.pending[0].name for each in of_type(events, "calls_pending")] == ["nap"]


async def test_an_early_answer_to_a_read_only_call_is_kept():
    conversation = Conversation()

    @tool(read_only=True)
    async def search(ctx: Context[None]) -> Deferred:
        await conversation.answer(ctx.call_id, "found")
        return Deferred()

    first = tool(lambda: "ok", name="first")  # keeps `search` from starting while the reply streams
    agent, model = scripted([call("first"), call("search")], "Done.", tools=[first, search])
    await agent.run("Go", conversation=conversation)
    assert contents(model.requests[-1]) == ["ok", "found"]


@pytest.mark.parametrize("approval, result", [(False, "sent"), (True, "No")])
async def test_an_answer_that_comes_before_the_gate_is_kept_but_approves_nothing(approval, result):
    send = tool(lambda: None, name="send", external=True, approval=approval)
    agent, model = scripted(call("send"), "Done.", tools=[send])
    paused = (await agent.run("Go")).conversation
    conversation = Conversation.from_entries(paused.entries[:-1])
    await conversation.answer(paused.pending[0].id, "sent")
    await agent.run(conversation=conversation)
    if approval:
        await agent.run("Never mind", conversation=conversation)
    assert contents(model.requests[-1])[0].startswith(result)


async def test_an_answer_that_comes_while_its_run_is_pausing_is_kept():
    async def append(position, entries):
        if conversation.pending and b'"worked"' in entries[-1]:  # the last write of the run
            tasks.start_soon(conversation.answer, conversation.pending[0].id, "built")
            await anyio.wait_all_tasks_blocked()

    build = tool(lambda: Deferred(), name="build")
    agent, model = scripted(call("build"), "Done.", tools=[build], budget=Budget(seconds=1000))
    conversation = Conversation.from_entries([], append=append)
    async with anyio.create_task_group() as tasks:
        assert (await agent.run("Go", conversation=conversation)).outcome == "paused"
    await agent.run(conversation=conversation)
    assert contents(model.requests[-1]) == ["built"]


@pytest.mark.parametrize("crashes", [False, True])
async def test_an_answer_that_comes_before_its_tool_has_returned_is_kept(crashes):
    conversation = Conversation()
    snapshots = []

    async def build(ctx: Context[None]) -> Deferred:
        await conversation.answer(ctx.call_id, "built")
        snapshots.append(reloaded(conversation))
        return Deferred()

    agent, model = scripted(call("build"), "Done.", "Done.", tools=[build])
    assert (await agent.run("Go", conversation=conversation)).text == "Done."
    if crashes:
        await agent.run(conversation=snapshots[0])
    assert (len(snapshots), contents(model.requests[-1])) == (1, ["built"])


async def test_the_messages_of_a_crashed_turn_show_an_early_answer_as_a_result():
    send = tool(lambda: None, name="send", external=True)
    agent, _ = scripted(call("send"), tools=[send])
    paused = (await agent.run("Go")).conversation
    conversation = Conversation.from_entries(paused.entries[:-1])
    await conversation.answer(paused.pending[0].id, "sent")
    ended = json.dumps({"type": "ended", "outcome": "failed"})
    [result] = Conversation.from_entries([*conversation.entries, ended]).messages[-1]["content"]
    assert (result["content"], result.get("is_error")) == ("sent", None)


@pytest.mark.parametrize("options, state", [("idempotent", "unknown"), ("read_only", "not_run")])
async def test_a_sub_agent_s_call_that_was_closed_at_a_question_may_have_acted(options, state):
    @tool(**{options: True})
    async def book(ctx: Context[None]) -> str:
        return await ctx.ask("Which day?")

    agent, _ = nested([book], 1)
    conversation = (await agent.run("Go")).conversation
    await agent.run("Never mind", conversation=conversation)
    [outer] = [item for item in conversation.transcript() if item.type == "call"]
    assert [item.state for item in outer.subagent if item.type == "call"] == [state]


async def test_a_call_whose_sub_agent_waits_takes_no_answer_in_its_place():
    agent, _ = nested([tool(lambda: Deferred(), name="build")], 1)
    conversation = (await agent.run("Go")).conversation
    call_id = next(item.id for item in conversation.transcript() if item.type == "call")
    with pytest.raises(ValueError, match="waits for its sub-agent"):
        await conversation.answer(call_id, "built")


async def test_a_job_that_was_denied_still_counts_as_a_side_effect():
    agent, model = scripted(call("build"), "Hi.", tools=[tool(lambda: Deferred(), name="build")])
    conversation = (await agent.run("Go")).conversation
    await conversation.deny(conversation.pending[0].id)
    await conversation.rewind()
    await agent.run("Again", conversation=conversation)
    assert "build({}): outcome unknown" in said(model.requests[-1])


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: tool(lambda: 1, name="a", external=True, timeout=5), "expires_after"),
        (lambda: tool(lambda: 1, name="a", expires_after=5), "neither approval nor external"),
        (lambda: tool(lambda: 1, name="a", approval=True, expires_after=-1), "expires_after"),
        (lambda: Deferred(expires_after=float("nan")), "expires_after"),
        (lambda: Deferred(default=1), "set expires_after"),
    ],
)
def test_a_deadline_that_would_do_nothing_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


# Questions


def booker(log, **options):
    @tool(**options)
    async def book(ctx: Context[None]) -> str:
        log.append("began")
        seats = await ctx.ask("How many?", int)
        day = await ctx.ask("When?", datetime.date)
        return f"{seats + 1} on {day:%A}"

    return book


@at_any_depth
@pytest.mark.parametrize("option", ["idempotent", "read_only"])
async def test_a_tool_that_may_run_again_pauses_at_each_question(depth, option):
    log = []
    agent, model = nested([booker(log, **{option: True})], depth)
    conversation = (await agent.run("Go")).conversation
    asked = []
    for value in 2, "some day", datetime.date(2030, 1, 1):
        conversation = reloaded(conversation)
        [pending] = conversation.pending
        asked.append((pending.kind, pending.info))
        await conversation.answer(pending.id, value)
        await agent.run(conversation=conversation)
    assert asked == [("question", text) for text in ("How many?", "When?", "When?")]
    assert (conversation.status, contents(model.requests[-1])) == ("answered", ["3 on Tuesday"])


@at_any_depth
async def test_any_other_tool_keeps_its_run_and_runs_once(depth):
    log = []
    agent, model = nested([booker(log)], depth)
    assert (await answer_each(agent, 2, "2030-01-01")).text == "Done."
    assert (log, contents(model.requests[-1])) == (["began"], ["3 on Tuesday"])


async def test_a_pause_at_a_question_leaves_no_cycle_that_keeps_the_history():
    agent, _ = nested([booker([], idempotent=True)], 0)
    gc.disable()
    try:
        turn = weakref.ref((await agent.run("Go")).conversation.turn)
        await anyio.wait_all_tasks_blocked()
        assert turn() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("types", "answers", "expected"),
    [
        ([Literal[1], Literal[True]], [1, True], [1, True]),
        (
            [set[int] | frozenset[int], frozenset[int] | set[int]],
            [[1], [1]],
            [{1}, frozenset({1})],
        ),
        ([Annotated[int, ["unhashable"]]], [3], [3]),
    ],
)
async def test_each_question_keeps_its_own_type(types, answers, expected):
    got = []

    @tool
    async def interview(ctx: Context[None]) -> None:
        for type in types:
            got.append(await ctx.ask("Which?", type))

    agent, _ = nested([interview], 0)
    await answer_each(agent, *answers)
    assert repr(got) == repr(expected)


async def test_a_change_to_a_pending_call_reaches_neither_the_journal_nor_a_later_check():
    agent, _ = nested([booker([], idempotent=True)], 0)
    conversation = (await agent.run("Go")).conversation
    [changed] = conversation.pending
    changed.schema["type"] = "string"
    changed.input["extra"] = 1
    [pending] = conversation.pending
    assert (pending.schema, pending.input) == ({"type": "integer"}, {})
    with pytest.raises(ValueError, match="is not of type 'integer'"):
        await conversation.answer(pending.id, "many")


async def test_a_wrong_or_repeated_answer_changes_nothing():
    agent, _ = nested([booker([], idempotent=True)], 0)
    conversation = (await agent.run("Go")).conversation
    [first] = conversation.pending
    assert first.schema == {"type": "integer"}
    with pytest.raises(ValueError, match="'many' is not of type 'integer'"):
        await conversation.answer(first.id, "many")
    await conversation.answer(first.id, 2, by="ada")
    [second] = (await agent.run(conversation=conversation)).pending
    with pytest.raises(ValueError, match="already decided"):
        await conversation.answer(first.id, 2)
    assert conversation.pending == [second]
    assert first.call_id == second.call_id
    assert conversation.has_recorded(Decision(first.id, "answer", 2))
    assert not conversation.has_recorded(Decision(first.id, "answer", 3))


@at_any_depth
async def test_a_crash_during_a_question_does_not_run_the_tool_again(depth):
    log = []
    agent, model = nested([booker(log)], depth)
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "calls_pending":
                crashed = reloaded(run.conversation)
                break
    assert (await agent.run(conversation=crashed)).text == "Done."
    assert log == ["began"]
    assert "unknown" in contents(model.requests[-1])[0]


@on_a_virtual_clock
async def test_a_tools_clock_stands_still_until_its_question_expires():
    @tool(timeout=5)
    async def book(ctx: Context[None]) -> str:
        await anyio.sleep(3)
        try:
            await ctx.ask("Sure?", expires_after=100)
        except ToolError as error:
            log.append(str(error))
        await anyio.sleep(3)

    log = []
    agent, model = nested([book], 0)
    await agent.run("Go")
    assert log == ["No answer came in time."]
    assert contents(model.requests[-1])[0].startswith("Timed out")


async def test_a_denied_question_raises_in_the_tool():
    agent, model = nested([booker([], idempotent=True)], 0)
    conversation = (await agent.run("Go")).conversation
    await conversation.deny(conversation.pending[0].id, "No idea.")
    await agent.run(conversation=conversation)
    assert contents(model.requests[-1]) == ["Denied by the user. No idea."]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_questions_that_are_asked_at_once_each_get_their_answer(idempotent):
    @tool(idempotent=idempotent)
    async def survey(ctx: Context[None]) -> dict:
        answers = {}

        async def ask(text):
            answers[text] = await ctx.ask(text)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, "a")
            tasks.start_soon(ask, "b")
        return answers

    async def answer(event):
        if event.type == "calls_pending":
            await conversation.answer(event.pending[0].id, event.pending[0].info * 2)

    agent, model = nested([survey], 0)
    conversation = Conversation()
    await agent.run("Go", conversation=conversation, on_event=answer)
    while pending := conversation.pending:
        await conversation.answer(pending[0].id, pending[0].info * 2)
        await agent.run(conversation=conversation)
    assert json.loads(contents(model.requests[-1])[0]) == {"a": "aa", "b": "bb"}


@pytest.mark.parametrize("value, kinds", [("booked", []), (Deferred(), ["external"])])
async def test_a_question_that_its_tool_leaves_behind_is_withdrawn(value, kinds):
    async def ask(ctx):
        with pytest.raises(ToolError, match="withdrawn"):
            await ctx.ask("Sure?")

    async def book(ctx: Context[None]):
        tasks.start_soon(ask, ctx)
        await anyio.wait_all_tasks_blocked()
        return value

    agent, _ = nested([tool(book)], 0)
    with anyio.fail_after(5):
        async with anyio.create_task_group() as tasks:
            result = await agent.run("Go")
    assert [each.kind for each in result.pending] == kinds


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_tool_that_has_returned_cannot_ask(idempotent):
    contexts = []

    @tool(idempotent=idempotent)
    async def build(ctx: Context[None]) -> Deferred:
        contexts.append(ctx)
        return Deferred()

    await nested([build], 0)[0].run("Go")
    with pytest.raises(RuntimeError, match="can ask nothing more"):
        await contexts[0].ask("Sure?")


async def test_an_answer_to_the_call_in_place_of_its_question_names_the_question():
    agent, _ = nested([booker([], idempotent=True)], 0)
    conversation = (await agent.run("Go")).conversation
    [pending] = conversation.pending
    with pytest.raises(ValueError, match=f"has asked a question, whose id is '{pending.id}'"):
        await conversation.answer(pending.call_id, 2)


@on_a_virtual_clock
async def test_a_question_from_the_background_is_stored_and_announced_during_a_request():
    @tool(background_after=0)
    async def book(ctx: Context[None]) -> str:
        await anyio.sleep(1)
        return await ctx.ask("Sure?")

    disk = Disk()
    slow = Reply("Soon.", first_token=20)
    agent, _ = scripted(call("book"), slow, "Done.", tools=[book])
    async with agent.stream("Go", conversation=disk.open()) as run:
        await anyio.sleep(10)
        assert [each.info for each in disk.crash().pending] == ["Sure?"]
        events = [await anext(run) for _ in range(run.buffered)]
        assert of_type(events, "calls_pending")


# Decisions


def payer(paid, **options):
    @tool(approval=True, **options)
    def pay(amount: int = 100) -> str:
        paid.append(amount)
        return "paid"

    return pay


@at_any_depth
async def test_an_approval_can_edit_the_arguments_and_the_model_is_told(depth):
    paid = []
    agent, model = nested([payer(paid)], depth)
    conversation = (await agent.run("Go")).conversation
    [pending] = conversation.pending
    with pytest.raises(ValueError, match="amount: 'all' is not of type"):
        await conversation.approve(pending.id, input={"amount": "all"})
    await conversation.approve(pending.id, by="ada", input={"amount": 7})
    await agent.run(conversation=reloaded(conversation))
    assert paid == [7]
    note = '[The user changed this call\'s arguments to {"amount":7}]'
    assert contents(model.requests[-1]) == [f"{note}\npaid"]
    assert '"by":"ada"' in conversation.to_json()
    assert "ada" not in said(model.requests[-1])


async def test_an_edit_during_the_run_is_what_runs():
    async def work():
        [pending] = conversation.pending
        await conversation.approve(pending.id, input={"amount": 7})

    paid = []
    conversation = Conversation()
    agent, _ = scripted([call("pay"), call("work")], "Done.", tools=[payer(paid), work])
    assert (await agent.run("Go", conversation=conversation)).text == "Done."
    assert paid == [7]


async def test_an_approval_that_comes_too_late_is_refused():
    paid = []
    agent, model = nested([payer(paid, expires_after=0)], 0)
    events = []
    conversation = (await agent.run("Go", on_event=events.append)).conversation
    call_id = next(item.id for item in conversation.transcript() if item.type == "call")
    with pytest.raises(ValueError, match="was closed"):
        await conversation.approve(call_id)
    await agent.run(conversation=conversation)
    assert (paid, contents(model.requests[-1])) == ([], ["Not run: nobody approved it in time."])


@at_any_depth
async def test_an_answer_to_a_call_that_was_closed_says_why(depth):
    agent, _ = nested([tool(lambda: Deferred(), name="build")], depth)
    conversation = (await agent.run("Go")).conversation
    [pending] = conversation.pending
    await conversation.add_prompt("Never mind")
    with pytest.raises(ValueError, match=r"was closed.*the user sent a new message"):
        await conversation.answer(pending.id, "built")


async def test_a_refused_decision_quotes_no_tool_and_no_person():
    def fail():
        raise ToolError("secret")

    tools = [fail, tool(lambda: Deferred(), name="build"), booker([], idempotent=True)]
    agent, _ = scripted([call("fail"), call("build"), call("book")], tools=tools)
    conversation = (await agent.run("Go")).conversation
    ids = [each.id for each in conversation.pending]
    await conversation.decide(*(Decision(id, "deny", "secret", by="secret") for id in ids))
    for id in *ids, conversation.messages[1]["content"][0]["id"]:
        with pytest.raises(ValueError, match="already decided") as raised:
            await conversation.approve(id)
        assert "secret" not in str(raised.value)


# Limits and failures


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_cap_keeps_the_work_of_sub_agents_until_it_is_lifted(depth):
    searches = []
    is_capped = True

    async def cap(request, next):
        if is_capped and len(request.messages) > 1:
            raise LimitReached("The tenant's money is gone.", "tenant")
        return await next(request)

    def search():
        searches.append(1)

    def respond(request):
        return "Found." if len(request["messages"]) > 1 else call("search")

    agent, _ = scripted(respond=respond, tools=[search], model_middleware=[cap])
    for count in [8, 1][:depth]:
        calls = [call("child", task=f"Topic {number}") for number in range(count)]
        agent, model = scripted(calls, "Done.", tools=[agent.as_tool("child", "…")])
    conversation = Conversation()
    for prompt in "Go", None:
        with pytest.raises(LimitReached):
            await agent.run(prompt, conversation=conversation)
    assert conversation.error_message == "The tenant's money is gone."
    is_capped = False
    assert (await agent.run(conversation=reloaded(conversation))).text == "Done."
    assert len(searches) == 8
    assert set(contents(model.requests[-1])) == {"Found." if depth == 1 else "Done."}


async def test_a_cap_on_a_sub_agent_lets_a_waiting_call_be_decided_first():
    async def cap(request, next):
        raise LimitReached("The tenant's money is gone.", "tenant")

    paid = []
    child = scripted(model_middleware=[cap])[0].as_tool("child", "…")
    agent, _ = scripted([call("pay"), call("child", task="Go")], tools=[payer(paid), child])
    conversation = (await agent.run("Go")).conversation
    await conversation.approve(conversation.pending[0].id)
    with pytest.raises(LimitReached):
        await agent.run(conversation=conversation)
    assert paid == [100]
