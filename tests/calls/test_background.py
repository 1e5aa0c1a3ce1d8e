"""Calls that outlast their round."""

import json

import anyio
import pytest
from support import (
    MODEL,
    assert_each_extends_the_last,
    contents,
    of_type,
    on_a_virtual_clock,
    results,
    scripted,
)

from fanloop import (
    Agent,
    Budget,
    Client,
    Context,
    Conversation,
    Decision,
    LimitReached,
    Limits,
    Retry,
    tool,
)
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, thinking

WAIT = {"type": "wait_20261101", "name": "wait"}


class Job:
    """A tool that runs until it is told to finish."""

    def __init__(self, name="job", **options):
        self.finish = anyio.Event()
        self.starts = []
        self.is_running = False

        async def work(ctx: Context, fail: bool = False):
            self.starts.append(ctx.call_id)
            self.is_running = True
            try:
                await self.finish.wait()
            finally:
                self.is_running = False
            if fail:
                raise OSError
            return f"{name} is done"

        self.tool = tool(work, name=name, **{"background_after": 0, **options})

    def on(self, kind, name=None):
        """A listener that lets it finish at an event."""

        def listen(event):
            if event.type == kind and name in (None, getattr(event, "name", None)):
                self.finish.set()

        return listen


def named(name, **input):
    return {**call(name, **input), "id": name}


def statuses(request):
    return [(block["tool_use_id"], block.get("status")) for block in results(request)]


async def quick():
    return "quick"


async def test_the_model_goes_on_then_waits_and_gets_the_result():
    job, events = Job(), []
    steps = [thinking("Hm."), named("job"), named("quick")], named("wait"), "Done."
    agent, model = scripted(*steps, tools=[job.tool, quick], observers=[events.append])
    result = await agent.run("Go", on_event=job.on("tool_started", "wait"))

    assert (result.text, result.rounds) == ("Done.", 3)
    assert all(WAIT.items() <= request["tools"][-1].items() for request in model.requests)
    assert statuses(model.requests[1]) == [("job", "running"), ("quick", None)]
    assert statuses(model.requests[2]) == [("wait", None), ("job", "completed")]
    assert contents(model.requests[2])[1] == "job is done"
    assert_each_extends_the_last(model.requests)
    own = [(e.type, e.round) for e in events if getattr(e, "call_id", None) == "job"]
    assert sorted(own[-3:]) == [("tool_backgrounded", 1), ("tool_finished", 2), ("tool_started", 1)]
    [timing] = of_type(events, "round_finished")[1].calls
    assert timing.call_id == "job" and timing.start < 0
    [item] = [each for each in result.conversation.transcript() if getattr(each, "id", 0) == "job"]
    assert (item.state, item.in_background) == ("ok", True)
    assert Conversation.from_json(result.conversation.to_json()).messages == (
        result.conversation.messages
    )


async def test_a_call_that_finishes_in_time_is_an_ordinary_one():
    agent, model = scripted(named("quick"), "Done.", tools=[tool(quick, background_after=3600)])
    await agent.run("Go")
    assert statuses(model.requests[1]) == [("quick", None)]


async def test_an_agent_without_background_tools_declares_no_wait():
    agent, model = scripted("Done.", tools=[quick])
    await agent.run("Go")
    assert [each["name"] for each in model.requests[0]["tools"]] == ["quick"]


async def test_a_reply_that_ends_its_turn_early_is_not_the_answer():
    job = Job()

    async def finish_once_idle(event):
        if event.type == "round_finished" and event.round == 2:
            job.finish.set()

    agent, model = scripted(named("job", fail=True), "It runs.", "It failed.", tools=[job.tool])
    result = await agent.run("Go", on_event=finish_once_idle)
    assert (result.text, result.rounds) == ("It failed.", 3)
    [late] = results(model.requests[2])
    assert late["status"] == "failed" and "is_error" not in late and "OSError" in late["content"]


async def test_a_result_that_comes_during_a_reply_joins_the_next_request():
    job, finished = Job(), anyio.Event()

    async def meanwhile():
        job.finish.set()
        await finished.wait()

    def observe(event):
        if event.type == "tool_finished":
            finished.set()

    steps = named("job"), Reply(meanwhile, "Still going."), "Done."
    agent, model = scripted(*steps, tools=[job.tool], observers=[observe])
    assert (await agent.run("Go")).text == "Done."
    assert statuses(model.requests[2]) == [("job", "completed")]


async def test_a_call_that_ends_before_its_round_does_is_never_called_running():
    job, slow = Job(), Job("slow", background_after=None)

    def listen(event):
        job.on("tool_backgrounded")(event)
        slow.on("tool_finished", "job")(event)

    agent, model = scripted([named("job"), named("slow")], "Done.", tools=[job.tool, slow.tool])
    await agent.run("Go", on_event=listen)
    assert statuses(model.requests[1]) == [("job", None), ("slow", None)]


@pytest.mark.parametrize("how", ["timeout", "steering in a wait", "steering after a reply"])
async def test_a_wait_ends_without_a_result(how):
    job = Job()
    second = {
        "timeout": named("wait", timeout_seconds=0.001),
        "steering in a wait": named("wait"),
        "steering after a reply": "It runs.",
    }[how]
    agent, model = scripted(named("job"), second, Reply(Fault.SILENCE), tools=[job.tool])
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "request_finished" and event.round == 2 and how != "timeout":
                await anyio.wait_all_tasks_blocked()
                run.send("How is it going?")
            if event.type == "request_started" and event.round == 3:
                await anyio.wait_all_tasks_blocked()
                assert job.is_running
                break
    assert not job.is_running
    last = json.dumps(model.requests[2]["messages"][-1])
    assert ("time is up" if how == "timeout" else "How is it going?") in last


async def test_a_wait_with_nothing_running_is_answered_at_once():
    agent, model = scripted(named("wait"), "Done.", tools=[Job().tool])
    await agent.run("Go")
    assert contents(model.requests[1]) == ["No call is running."]


async def test_its_timeout_holds():
    job = Job(timeout=0.02)
    model = ScriptedModel(
        named("job"), respond=lambda body: "Done." if "Timed out" in str(body) else call("wait")
    )
    result = await Agent(MODEL, tools=[job.tool], client=model.client()).run("Go")
    assert result.text == "Done." and not job.is_running


async def test_exclusion_holds_across_rounds_and_a_wait_is_not_held_back():
    first, second = Job("first", exclusive=True), Job("second")

    def listen(event):
        if event.type == "tool_started" and event.name == "wait":
            assert not second.starts
            second.finish.set()
            first.finish.set()

    def finish(request):
        return "Done." if "second is done" in str(request) else "Not yet."

    steps = named("first"), named("second"), named("wait")
    agent, model = scripted(*steps, respond=finish, tools=[first.tool, second.tool])
    assert (await agent.run("Go", on_event=listen)).text == "Done."
    assert statuses(model.requests[2]) == [("second", "running")]
    assert second.starts == ["second"]


@pytest.mark.parametrize("verdict", ["approve", "deny", "later"])
async def test_an_approval_does_not_wait_for_a_background_call(verdict):
    job, paid = Job(), []

    @tool(approval=True)
    async def pay():
        paid.append(job.is_running)

    def finish(request):
        job.finish.set()
        return "Done."

    agent, _ = scripted(named("job"), named("pay"), respond=finish, tools=[job.tool, pay])
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "calls_pending" and verdict == "later":
                job.finish.set()
            elif event.type == "calls_pending":
                run.decide(Decision(event.pending[0].id, verdict))
    if verdict == "later":
        assert run.result.outcome == "paused"
        await run.conversation.approve("pay")
        await agent.run(conversation=run.conversation)
    assert paid == {"approve": [True], "deny": [], "later": [False]}[verdict]
    assert run.conversation.status == "answered" and job.starts == ["job"]


async def test_a_sub_agent_in_the_background_pauses_the_run_once_the_model_waits():
    backgrounded, paid = anyio.Event(), []

    @tool(approval=True)
    async def pay():
        paid.append(1)

    child, _ = scripted(Reply(backgrounded.wait, named("pay")), "Paid.", tools=[pay])
    helper = child.as_tool("helper", "Pays.", background_after=0)
    agent, model = scripted(named("helper", task="Pay"), named("wait"), "Done.", tools=[helper])

    def listen(event):
        if event.type == "tool_started" and event.name == "wait":
            backgrounded.set()

    result = await agent.run("Go", on_event=listen)
    assert [(each.id, each.via) for each in result.pending] == [("pay", ("helper",))]
    conversation = Conversation.from_json(result.conversation.to_json())
    await conversation.approve("pay")
    assert (await agent.run(conversation=conversation)).text == "Done."
    assert paid == [1] and contents(model.requests[2])[1] == "Paid."


@pytest.mark.parametrize("idempotent", [False, True])
async def test_after_a_crash_it_runs_again_only_if_it_may(idempotent):
    job = Job(idempotent=idempotent)
    agent, _ = scripted(named("job"), named("wait"), tools=[job.tool])
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "tool_started" and event.name == "wait":
                at_the_crash = run.conversation.entries
                break

    job.finish.set()
    agent, model = scripted("Done.", tools=[job.tool])
    await agent.run(conversation=Conversation.from_entries(at_the_crash))
    assert job.starts == ["job"] * (1 + idempotent)
    assert ("job is done" if idempotent else "outcome of this call is unknown") in str(
        model.requests[0]["messages"][-1]
    )


async def test_a_limit_stops_it_and_a_new_prompt_closes_it():
    job = Job(idempotent=True)
    steps = named("job"), call("quick"), "Fine."
    agent, model = scripted(*steps, tools=[job.tool, quick], max_rounds=2)
    with pytest.raises(LimitReached) as raised:
        await agent.run("Go")
    assert not job.is_running
    await agent.run("Never mind", conversation=raised.value.result.conversation)
    assert statuses(model.requests[2])[-1] == ("job", "failed")
    assert "may have taken effect" in contents(model.requests[2])[-1]


async def test_a_time_budget_ends_a_wait():
    job = Job()
    agent, _ = scripted(named("job"), "It runs.", tools=[job.tool], budget=Budget(seconds=0.2))
    with pytest.raises(LimitReached, match="seconds"):
        await agent.run("Go")
    assert not job.is_running


async def test_its_result_survives_a_summary_of_its_call():
    job = Job()

    async def read():
        return "x" * 4000

    def respond(request):
        if "runtime, not from the user" in str(request["messages"][-1]):
            job.finish.set()
            return "The notes."
        return "Done." if "job is done" in str(request) else call("read")

    limits = Limits(compact_at=4000)
    agent, model = scripted(named("job"), respond=respond, tools=[job.tool, read], limits=limits)
    assert (await agent.run("Go")).text == "Done."
    assert not model.rejected
    assert "background call job has completed" in str(model.requests[-1])


async def test_another_agent_can_go_on_with_a_history_that_has_late_results():
    job = Job()
    steps = [thinking("Hm."), named("job")], named("wait"), "Done."
    agent, _ = scripted(*steps, tools=[job.tool])
    result = await agent.run("Go", on_event=job.on("tool_started", "wait"))
    other, model = scripted("Fine.")
    await other.run("And?", conversation=result.conversation)
    assert "job is done" in str(model.requests[0]) and "status" not in str(model.requests[0])


async def test_without_async_tools_the_call_holds_its_round_and_that_is_remembered():
    def respond(request):
        if any(each.get("type") == WAIT["type"] for each in request["tools"]):
            return Failure(400, message="Something about tools.1.")
        return "Done." if results(request) else named("job")

    job = Job()
    agent, model = scripted(respond=respond, tools=[job.tool])
    for _ in range(2):
        assert (await agent.run("Go", on_event=job.on("tool_started"))).text == "Done."
    assert [len(request["tools"]) for request in model.requests] == [2, 1, 1, 1, 1]


async def test_another_400_is_not_taken_for_a_lack_of_async_tools():
    refusal = Failure(400, message="Bad effort.")
    agent, model = scripted(refusal, refusal, "Done.", tools=[Job().tool])
    with pytest.raises(Exception, match="Bad effort"):
        await agent.run("Go")
    await agent.run("Go")
    assert [len(request["tools"]) for request in model.requests] == [2, 1, 2]


async def test_a_gateway_that_fails_at_the_first_late_result_loses_nothing():
    job = Job()

    def respond(request):
        if "'completed'" in str(request):
            return Failure(400, message="messages.4.content.0: unexpected `tool_use_id`")
        return "Done." if "job is done" in str(request) else "It runs."

    def listen(event):
        if event.type == "round_finished" and event.round == 2:
            job.finish.set()

    agent, _ = scripted(named("job"), respond=respond, tools=[job.tool])
    assert (await agent.run("Go", on_event=listen)).text == "Done."
    assert job.starts == ["job"]


async def test_a_call_from_code_execution_holds_its_round():
    job = Job()
    code = {"type": "server_tool_use", "id": "srv", "name": "code_execution", "input": {}}
    inner = {**named("job"), "caller": {"type": "code_execution_20250825", "tool_id": "srv"}}
    ran = {"type": "code_execution_tool_result", "tool_use_id": "srv", "content": {}}
    agent, model = scripted(Reply(code, inner, container="box"), [ran, "Done."], tools=[job.tool])
    await agent.run("Go", on_event=job.on("tool_started"))
    assert statuses(model.requests[1]) == [("job", None)]


def test_a_tool_named_wait_is_refused_beside_a_background_tool():
    with pytest.raises(ValueError, match="adds a tool named 'wait'"):
        Agent(MODEL, tools=[tool(quick, background_after=1), tool(quick, name="wait")])


async def test_a_wait_ends_on_the_result_of_a_call_of_its_own_reply():
    first, second = Job("first"), Job("second")

    def finish(request):
        second.finish.set()
        return "Done."

    steps = [named("first"), named("second"), named("wait")]
    agent, model = scripted(steps, respond=finish, tools=[first.tool, second.tool])
    await agent.run("Go", on_event=first.on("tool_backgrounded", "first"))
    assert statuses(model.requests[1]) == [("first", None), ("second", "running"), ("wait", None)]


async def test_a_result_does_not_cost_the_server_its_paused_call():
    job, finished = Job(), anyio.Event()
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}

    async def meanwhile():
        job.finish.set()
        await finished.wait()

    def observe(event):
        if event.type == "tool_finished":
            finished.set()

    steps = named("job"), Reply(meanwhile, search, stop_reason="pause_turn"), [found, "Hm."]
    agent, model = scripted(*steps, "Done.", tools=[job.tool], observers=[observe])
    assert (await agent.run("Go")).text == "Done."
    assert model.requests[2]["messages"][-1]["content"] == [search]
    assert_each_extends_the_last(model.requests)


@pytest.mark.parametrize("between", ["summary", "import"])
async def test_another_agent_can_go_on_with_late_results_after_a_restart(between):
    job = Job()
    steps = "Long. " * 2000, named("job"), named("wait"), "Done.", "The notes."
    agent, _ = scripted(*steps, tools=[job.tool])
    conversation = (await agent.run("First")).conversation
    await agent.run("Go", conversation=conversation, on_event=job.on("tool_started", "wait"))
    if between == "summary":
        await agent.compact(conversation)
    else:
        conversation = Conversation.from_messages(conversation.messages)
    other, model = scripted("Fine.")
    await other.run("And?", conversation=conversation)
    assert "job is done" in str(model.requests[0]) and not model.rejected


async def test_a_server_without_async_tools_costs_a_resumed_turn_no_thinking():
    job = Job(approval=True)
    job.finish.set()
    model = ScriptedModel([thinking("Hm."), named("job")], "Done.", async_tools=False)
    retry = Retry(fallback_models=["claude-opus-5-5"])  # so the lack is not remembered
    agent = Agent(MODEL, tools=[job.tool], client=model.client(), retry=retry)
    conversation = (await agent.run("Go")).conversation
    await conversation.approve("job")
    await agent.run(conversation=conversation)
    assert model.requests[1]["messages"][1]["content"][0]["type"] == "thinking"


def declares_wait(request):
    return any(each.get("type") == WAIT["type"] for each in request["tools"])


async def test_one_stray_400_does_not_turn_background_calls_off_for_later_runs(caplog):
    agent, model = scripted(Failure(400), respond=lambda request: "Done.", tools=[Job().tool])
    await agent.run("Go")
    await agent.run("Go")
    assert [declares_wait(request) for request in model.requests] == [True, False, True]
    assert "background_calls_off" in caplog.text


async def test_a_lack_of_async_tools_holds_for_one_key_only():
    def respond(request):
        is_old = model.headers[-1]["authorization"] == "Bearer old"
        return Failure(400, message="No.") if is_old and declares_wait(request) else "Done."

    model = ScriptedModel(respond=respond)
    async with model.serve() as url:
        for key in ("old", "old", "old", "new"):
            await Agent(MODEL, tools=[Job().tool], client=Client(key, url)).run("Go")
    declared = [declares_wait(request) for request in model.requests]
    assert declared == [True, False, True, False, False, True]


@on_a_virtual_clock
async def test_a_lack_of_async_tools_is_forgotten_in_time():
    model = ScriptedModel(respond=lambda request: "Done.", async_tools=False)
    agent = Agent(MODEL, tools=[Job().tool], client=model.client())
    tried = []
    for pause in (0, 60, 3600):
        await anyio.sleep(pause)
        await agent.run("Go")
        tried.append(len(model.rejected))
    assert tried == [1, 1, 2]
