"""Tools that come and go during a conversation. The scripted model checks cache and thinking."""

import json
from itertools import pairwise
from types import SimpleNamespace

import anyio
import pytest
from support import (
    MODEL,
    QUICK,
    Disk,
    Held,
    assert_each_extends_the_last,
    contents,
    finish,
    noting,
    of_type,
    reloaded,
    said,
    scripted,
    unmarked,
)

from fanloop import Agent, Context, Conversation, Limits, RequestRejected, Retry, tool
from fanloop.testing import Cassette, Failure, Fault, Reply, ScriptedModel, call, thinking, within

BETA = "inline-tools-2026-09-15"
LONG = "Read all this. " * 1000
THOUGHT = thinking("Hm.")
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
GONE = "Not run: its tool has been removed or redefined."
a, b, c = (noting(name, []) for name in "abc")


def source(*tools):
    return SimpleNamespace(tools=list(tools))


def doing(action, name="change", **options):
    """A tool that calls `action(ctx)`."""

    async def work(ctx: Context[None]) -> str:
        action(ctx)
        return "changed"

    return tool(work, name=name, **options)


def listing(server, *tools):
    return doing(lambda ctx: setattr(server, "tools", list(tools)))


def declared(request):
    return [each["name"] for each in request.get("tools", ())]


def changes(request):
    """Such as `["+a", "-b"]`, from all of its system messages."""
    blocks = [b for m in request["messages"] if m["role"] == "system" for b in m["content"]]
    return [
        "+" + each["definition"]["name"] if "definition" in each else "-" + each["name"]
        for each in (block["tool"] for block in blocks)
    ]


def betas(model):
    return [BETA in headers.get("anthropic-beta", "") for headers in model.headers]


def assert_nothing_was_lost(model, result):
    """Each request has read all that the last one cached, and still has every thought."""
    assert not model.rejected
    assert_each_extends_the_last(model.requests)
    assert said(model.requests[-1]).count("Hm.") == said(model.requests[-1]).count('"assistant"')
    charges = [charge.usage for charge in result.conversation.charges()]
    for before, after in pairwise(charges):
        cached = before.cache_read_input_tokens + before.cache_creation_input_tokens
        assert after.cache_read_input_tokens == cached > 3000


# Sources


@pytest.mark.parametrize("thread", [False, True])
async def test_a_source_that_changes_keeps_the_cache_and_the_thinking(thread):
    ran = []
    server = source(a, b)
    new = [tool(b.function, name="b", description="Better."), noting("c", ran)]
    seen = []
    steps = iter([[THOUGHT, call("change")], [THOUGHT, call("c"), call("a")], "Done."])
    agent, model = scripted(
        respond=lambda body: seen.append(body) or next(steps),
        tools=[listing(server, *new), server],
        thread=thread,
    )
    result = await agent.run(LONG)
    if thread:
        assert [each["thread"]["type"] for each in model.requests] == ["create", *["continue"] * 2]
        model.requests[:] = seen
    assert_nothing_was_lost(model, result)
    assert [declared(each) for each in model.requests] == [["change", "a", "b"]] * 3
    assert changes(model.requests[-1]) == ["-a", "+b", "+c"]
    assert ran == ["c"] and "no tool named 'a'" in contents(model.requests[-1])[1]
    assert reloaded(result.conversation).messages == result.conversation.messages
    assert [item.type for item in result.conversation.transcript()].count("user") == 1


async def test_a_source_is_not_read_until_it_is_needed():
    class Closed:
        @property
        def tools(self):
            raise RuntimeError("not open")

    agent, _ = scripted(tools=[Closed()])
    agent.replace(system="Hi.").as_tool("helper", "Helps.")
    with pytest.raises(RuntimeError, match="not open"):
        await agent.run("Go.")
    with pytest.raises(TypeError, match="as_tool"):
        Agent(MODEL, tools=[agent])


async def test_a_sources_tool_never_takes_a_name_that_is_taken(caplog):
    ran = []
    own = noting("a", ran, background_after=10)
    first, second = source(a, b, noting("wait", [])), source(tool(c.function, name="b"))
    agent, model = scripted(call("a"), "Done.", tools=[first, second, own])
    await agent.run("Go.")
    assert ran == ["a"] and agent.tools[:2] == (own, b)
    assert unmarked(model.requests[0]["tools"]) == [
        own.definition,
        b.definition,
        {"type": "wait_20261101", "name": "wait"},
    ]
    assert caplog.text.count("tool_left_out") == 3


async def test_a_source_that_changes_between_two_processes():
    disk = Disk()
    model = ScriptedModel([THOUGHT, "One."], "Two.")
    for prompt, tools in (LONG, [a, b]), ("More.", [c, a]):
        agent = Agent(MODEL, tools=[source(*tools)], client=model.client())
        result = await agent.run(prompt, conversation=disk.open())
    assert_nothing_was_lost(model, result)
    assert changes(model.requests[1]) == ["-b", "+c"]
    assert b"".join(disk.entries).count(b'"name":"a"') == 1


# Another agent for a later turn


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([None, [a, c], None], ["-b", "+c", "-c", "+b"]),
        ([[a, c], None, [a]], ["-c", "+b", "-b"]),
        ([[a, c], [c, a], [b]], ["-a", "-c", "+b"]),
    ],
)
async def test_replaced_tools_keep_the_cache_and_the_thinking_in_another_process(turns, expected):
    disk = Disk()
    model = ScriptedModel(respond=lambda body: [THOUGHT, "Done."])
    for tools in turns:
        agent = Agent(MODEL, tools=[a, b], client=model.client(), params={"betas": [BETA]})
        agent = agent if tools is None else agent.replace(tools=tools)
        result = await agent.run(LONG, conversation=disk.open())
    assert_nothing_was_lost(model, result)
    assert changes(model.requests[-1]) == expected


async def test_a_first_change_that_nothing_foretold_keeps_the_thinking_and_reports_its_miss():
    agent, model = scripted(respond=lambda body: [THOUGHT, "Done."], tools=[a], system=LONG)
    conversation = (await agent.run(LONG)).conversation
    events = []
    for tools in [a, b], [a, c]:
        later = agent.replace(tools=tools)
        result = await later.run("More.", conversation=conversation, on_event=events.append)
        assert result.usage.cache_read_input_tokens > 3000
    assert [event.cause for event in of_type(events, "cache_missed")] == ["settings_changed"]
    assert betas(model) == [False, True, True] and said(model.requests[-1]).count("Hm.") == 2


async def test_an_agent_whose_tools_never_change_sends_and_stores_nothing_for_changes():
    agent, model = scripted(call("a"), "One.", "Two.", tools=[a])
    conversation = (await agent.run("Go.")).conversation
    await agent.replace(max_rounds=3).run("More.", conversation=conversation)
    assert not any("anthropic-beta" in headers for headers in model.headers)
    assert "input_schema" not in conversation.to_json()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"tools": [a]}, {"tools": [a, SEARCH]}),
        ({"tools": [a]}, {"tools": [a, noting("slow", [], background_after=1)]}),
        ({"tools": [a, SEARCH]}, {"tools": [a, noting("web_search", [])]}),
        ({"tools": []}, {"tools": [a]}),
        ({"tools": [a]}, {"tools": [b], "system": "Other."}),
    ],
    ids=["a server's tool", "wait", "another type", "a first tool", "the system prompt too"],
)
async def test_what_cannot_change_in_place_changes_the_requests_tools(before, after):
    agent, model = scripted([THOUGHT, "One."], "Two.", **before)
    conversation = (await agent.run("Go.")).conversation
    await agent.replace(**after).run("More.", conversation=conversation)
    last = model.requests[-1]
    assert not (model.rejected or changes(last)) and "Hm." not in said(last)
    assert last["tools"] != model.requests[0].get("tools")


# Adding and removing


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_tool_adds_and_removes_tools_for_its_conversation_only(is_sync):
    def change(ctx: Context[None]) -> str:
        ctx.add_tools(b)
        ctx.remove_tools("a")
        return "changed"

    steps = [THOUGHT, call("change")], [THOUGHT, call("b")], [THOUGHT, "One."], "Two."
    tools = [a, change if is_sync else doing(change)]
    agent, model = scripted(*steps, "Other.", tools=tools, params={"betas": [BETA]})
    conversation = (await agent.run(LONG)).conversation
    result = await agent.run("More.", conversation=conversation)
    assert_nothing_was_lost(model, result)
    assert changes(model.requests[-1]) == ["-a", "+b"] and contents(model.requests[2]) == ["b done"]
    await agent.run("Go.")
    assert declared(model.requests[-1]) == ["a", "change"] and not changes(model.requests[-1])


async def test_a_removal_is_stored_and_a_removed_tool_can_come_back():
    ran = []
    pay = noting("pay", ran)
    lock = doing(lambda ctx: (ctx.remove_tools(pay), ctx.add_tools(b)), "lock")
    unlock = doing(lambda ctx: ctx.add_tools(pay.function), "unlock")
    steps = call("lock"), "Locked.", call("pay"), call("unlock"), "Open.", call("pay"), "Paid."
    agent, model = scripted(*steps, tools=[pay, lock, unlock])
    disk = Disk()
    for expected in [], [], ["pay"]:
        await agent.run("Go.", conversation=disk.open())
        assert ran == expected
    assert changes(model.requests[-1]) == ["-pay", "+b", "-b", "+pay"]


async def test_code_changes_the_tools_of_a_run():
    agent, model = scripted("Done.", tools=[a, b])
    async with agent.stream("Go.") as run:
        with pytest.raises(ValueError, match="another tool named 'a'"):
            run.add_tools(c, tool(c.function, name="a"))
        with pytest.raises(ValueError, match="no tool named 'c'"):
            run.remove_tools("a", "c")
        run.remove_tools(b)
        run.add_tools(tool(c.function, name="b", description="Mine."))
        await finish(run)
    assert [each.get("description") for each in model.requests[0]["tools"]] == [None, "Mine."]
    with pytest.raises(RuntimeError, match="has ended"):
        run.add_tools(c)


async def test_a_call_that_has_not_started_is_refused_and_one_that_runs_goes_on():
    held = Held("held", exclusive=True)
    agent, model = scripted([call("held"), call("held")], "Done.", tools=[held.tool, a])
    async with agent.stream("Go.") as run:
        await held.began.wait()
        run.remove_tools("held")
        held.release.set()
        await finish(run)
    assert contents(model.requests[1]) == ["held done", GONE] and len(held.ids) == 1


@pytest.mark.parametrize("change", ["removed", "redefined", "listed again"])
async def test_an_approval_holds_only_for_the_tool_that_it_was_asked_for(change):
    ran = []
    held = Held("held")
    server = source(noting("pay", ran, approval=True))
    agent, _ = scripted([call("pay"), call("held")], "Done.", tools=[held.tool, server])
    async with agent.stream("Go.") as run:
        await held.began.wait()
        options = {"description": "Pays twice."} if change == "redefined" else {}
        server.tools = [] if change == "removed" else [noting("pay", ran, **options)]
        await run.conversation.approve(run.conversation.pending[0].id)
        held.release.set()
        await finish(run)
    assert ran == (["pay"] if change == "listed again" else [])


async def test_a_tool_that_gets_an_approval_during_a_reply_does_not_run_without():
    ran = []
    server = source(noting("pay", ran))

    def tighten(body):
        server.tools = [noting("pay", ran, approval=True)]
        return call("pay")

    agent, _ = scripted(tighten, call("pay"), tools=[server])
    assert (await agent.run("Go.")).outcome == "paused" and not ran


async def test_an_added_tool_waits_for_its_approval():
    ran = []
    add = doing(lambda ctx: ctx.add_tools(noting("pay", ran, approval=True)))
    agent, _ = scripted(call("change"), call("pay"), "Paid.", tools=[add])
    result = await agent.run("Go.")
    assert result.outcome == "paused" and not ran
    await result.conversation.approve(result.pending[0].id)
    await agent.run(conversation=result.conversation)
    assert ran == ["pay"]


@pytest.mark.parametrize("name", [MODEL, "claude-sonnet-5"], ids=["in place", "in tools"])
async def test_a_background_call_outlives_its_tool(name):
    held = Held("held", background_after=0)

    async def wait(body):
        held.release.set()
        return call("wait")

    server = source(held.tool)
    steps = [THOUGHT, call("held")], call("change"), wait
    agent, model = scripted(*steps, respond=lambda body: "Done.", tools=[listing(server), server])
    await agent.replace(model=name).run("Go.")
    assert not model.rejected and "held done" in said(model.requests[-1])
    assert "wait" in declared(model.requests[-1])


async def test_an_added_tool_goes_to_the_background():
    held = Held("held", background_after=0)
    steps = call("change"), call("held"), lambda body: held.release.set() or call("wait"), "Done."
    agent, model = scripted(*steps, tools=[doing(lambda ctx: ctx.add_tools(held.tool))])
    await agent.run("Go.")
    assert "still running" in said(model.requests[2]) and not model.rejected


async def test_a_read_only_sub_agent_gets_no_tool_with_effects():
    ran = []
    server = source()
    add = doing(lambda ctx: ctx.add_tools(noting("pay", ran)), read_only=True)
    child, model = scripted(call("change"), call("pay"), "Done.", tools=[add, server])
    helper = child.as_tool("helper", "Helps.", read_only=True)
    server.tools = [noting("pay", ran), noting("look", ran, read_only=True)]
    agent, _ = scripted(call("helper", task="Go."), "Done.", tools=[helper])
    result = await agent.run("Go.")
    assert not ran and declared(model.requests[-1]) == ["change", "look"]
    assert contents(model.requests[1]) == ["The tool failed with ValueError."]
    assert "input_schema" not in result.conversation.to_json()
    with pytest.raises(ValueError, match="side effects: pay"):
        child.as_tool("helper", "Helps.", read_only=True)


async def test_a_forced_tool_that_is_removed_is_no_longer_forced():
    params = {"tool_choice": {"type": "tool", "name": "a"}}
    agent, model = scripted("Done.", tools=[a, b], params=params)
    async with agent.replace(model="claude-opus-5").stream("Go.") as run:
        run.remove_tools(a)
        await finish(run)
    assert model.requests[0]["tool_choice"] == {"type": "auto"}


async def test_a_call_that_waits_for_a_slot_is_refused_once_its_tool_is_removed():
    redeemed = []

    @tool(limit=1)
    async def redeem(ctx: Context[None]) -> str:
        await anyio.wait_all_tasks_blocked()
        redeemed.append(ctx.call_id)
        ctx.remove_tools("redeem")
        return "redeemed"

    agent, model = scripted([call("redeem"), call("redeem")], "Done.", tools=[redeem, a])
    await agent.run("Go.")
    assert len(redeemed) == 1 and contents(model.requests[1]) == ["redeemed", GONE]


@pytest.mark.parametrize("gate", ["approval", "external"])
async def test_nobody_is_asked_about_a_tool_that_went_during_the_reply(gate):
    server = source(noting("pay", [], **{gate: True}))
    steps = lambda body: server.tools.clear() or call("pay"), "Done."
    agent, model = scripted(*steps, tools=[a, server])
    assert (await agent.run("Go.")).text == "Done." and contents(model.requests[1]) == [GONE]


async def test_a_tool_whose_every_call_comes_to_need_an_approval_does_not_run_without():
    ran = []
    server = source(noting("pay", ran, approval=lambda call: False))

    def tighten(body):
        server.tools = [noting("pay", ran, approval=True)]
        return call("pay")

    agent, _ = scripted(tighten, "Done.", tools=[server])
    assert (await agent.run("Go.")).text == "Done." and not ran


@pytest.mark.parametrize("change", ["removed", "redefined", "listed again"])
async def test_an_approval_after_a_pause_holds_only_for_the_same_tool(change):
    ran = []
    server = source(noting("pay", ran, approval=True))
    agent, model = scripted(call("pay"), "Done.", tools=[a, server])
    conversation = reloaded((await agent.run("Go.")).conversation)
    options = {"description": "Pays twice."} if change == "redefined" else {}
    server.tools = [] if change == "removed" else [noting("pay", ran, approval=True, **options)]
    await conversation.approve(conversation.pending[0].id)
    await agent.run(conversation=conversation)
    assert contents(model.requests[1]) == ["pay done" if change == "listed again" else GONE]


async def test_an_approval_does_not_pass_to_a_function_that_has_replaced_the_agents_tool():
    ran = []
    other = tool(noting("other", ran).function, name="pay", description="Pays twice.")
    swap = doing(lambda ctx: (ctx.remove_tools("pay"), ctx.add_tools(other)))
    tools = [swap, noting("pay", ran, approval=True)]
    agent, model = scripted([call("pay"), call("change")], "Done.", tools=tools)
    conversation = (await agent.run("Go.")).conversation
    await conversation.approve(conversation.pending[0].id)
    await agent.run(conversation=conversation)
    assert not ran and contents(model.requests[1]) == [GONE, "changed"]


async def test_a_lost_function_is_accounted_for_and_no_other_tool_takes_its_call(caplog):
    ran = []
    add = doing(lambda ctx: ctx.add_tools(noting("pay", [], approval=True)))
    steps = call("change"), call("pay"), "Sorry."
    agent, model = scripted(*steps, tools=[add, source(noting("pay", ran))])
    conversation = reloaded((await agent.run("Go.")).conversation)
    await conversation.approve(conversation.pending[0].id)
    await agent.run(conversation=conversation)
    assert not ran and "lost when the conversation was loaded" in contents(model.requests[2])[0]
    assert "hidden=True" in caplog.text


@pytest.mark.parametrize("is_in_a_source", [False, True])
async def test_a_hidden_tool_is_added_for_good_by_its_name(is_in_a_source):
    ran = []
    pay = noting("pay", ran, approval=True, hidden=True)
    tools = [doing(lambda ctx: ctx.add_tools("pay")), source(pay) if is_in_a_source else pay]
    steps = [[THOUGHT, call(name)] for name in ("pay", "change", "pay")]
    agent, model = scripted(*steps, "Paid.", "Other.", tools=tools)
    conversation = reloaded((await agent.run(LONG)).conversation)
    assert contents(model.requests[1]) == ["There is no tool named 'pay'. The tools are: change."]
    await conversation.approve(conversation.pending[0].id)
    assert_nothing_was_lost(model, await agent.run(conversation=conversation))
    assert ran == ["pay"] and changes(model.requests[-1]) == ["+pay"]
    async with agent.stream("Go.") as run:
        with pytest.raises(ValueError, match="a tool named 'play'"):
            run.add_tools("pay", "play")
        await finish(run)
    assert "pay" not in json.dumps(model.requests[-1])


async def test_a_rewind_brings_back_the_function_that_had_the_name():
    ran = []
    versions = iter([noting("first", ran), noting("second", ran)])
    add = doing(lambda ctx: ctx.add_tools(tool(next(versions).function, name="orders")))
    steps = call("change"), "One.", call("change"), "Two.", call("orders"), "Three."
    agent, _ = scripted(*steps, tools=[add])
    conversation = (await agent.run("Log in.")).conversation
    await agent.run("Log in as another.", conversation=conversation)
    await conversation.rewind()
    await agent.run("My orders?", conversation=conversation)
    assert ran == ["first"]


async def test_a_change_stores_only_what_has_changed():
    new = iter([noting(f"tool{number}", []) for number in range(10)])
    add = doing(lambda ctx: ctx.add_tools(next(new), b))
    agent, _ = scripted(*[call("change") for _ in range(10)], "Done.", tools=[add])
    stored = (await agent.run("Go.")).conversation.to_json()
    assert stored.count('"tool0"') == stored.count('"tool9"') == stored.count('"b"') == 2


async def test_a_new_system_prompt_in_each_turn_does_not_store_the_tools_again():
    disk = Disk()
    agent, model = scripted(respond=lambda body: [THOUGHT, "Done."], tools=[source(a)])
    for day in "Monday", "Tuesday", "Friday":
        agent = agent.replace(system=f"It is {day}.")
        await agent.run("Go.", conversation=disk.open())
    assert b"".join(disk.entries).count(b'"name":"a"') == 1
    await agent.replace(tools=[source(a, b)]).run("Go.", conversation=disk.open())
    assert changes(model.requests[-1]) == ["+b"]


# Where tools cannot change in place


def changing(model, name=MODEL, **settings):
    """An agent whose tool `change` puts `b` in the place of `a`."""
    server = source(a)
    settings = {"client": model.client(), "retry": QUICK} | settings
    return Agent(name, tools=[listing(server, b), server], **settings)


STORY = [THOUGHT, call("change")], [THOUGHT, call("b")], "Done."


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "claude-sonnet-5"},
        {"name": "claude-opus-4-20250514"},
        {"name": "a-gateways-own"},
        {"retry": Retry(fallback_models=["claude-haiku-4-5"])},
    ],
)
async def test_a_model_without_tool_changes_is_sent_none(settings):
    model = ScriptedModel(*STORY)
    await changing(model, **settings).run("Go.")
    assert not (model.rejected or any(betas(model)) or changes(model.requests[-1]))
    assert declared(model.requests[-1]) == ["change", "b"]
    assert contents(model.requests[-1]) == ["b done"]


@pytest.mark.parametrize("is_vouched_for", [False, True])
async def test_a_gateway_is_sent_tool_changes_only_with_the_beta(is_vouched_for):
    model = ScriptedModel(*STORY)
    params = {"betas": [BETA]} if is_vouched_for else None
    async with model.serve() as url, model.client(url) as client:
        await changing(model, client=client, params=params).run("Go.")
    assert changes(model.requests[-1]) == (["-a", "+b"] if is_vouched_for else [])
    assert not model.rejected


async def test_model_middleware_sees_the_tools_and_the_prompt_as_they_are_and_can_hide_a_tool():
    seen = []

    async def hide_b(request, next):
        seen.append(([each["name"] for each in request.tools], request.messages[-1]["role"]))
        return await next(request.replace(tools=[t for t in request.tools if t["name"] != "b"]))

    agent, model = scripted([THOUGHT, "One."], "Two.", tools=[a, c], model_middleware=[hide_b])
    conversation = (await agent.run("Go.")).conversation
    await agent.replace(tools=[a, b]).run("More.", conversation=conversation)
    assert seen == [(["a", "c"], "user"), (["a", "b"], "user")]
    assert '"b"' not in json.dumps(model.requests) and not model.rejected


async def test_a_server_that_refuses_the_beta_is_asked_once_more():
    model = ScriptedModel(*STORY, tool_changes=False)
    await changing(model).run("Go.")
    assert len(model.rejected) == 1 and contents(model.requests[-1]) == ["b done"]


async def test_a_model_that_refuses_the_blocks_costs_no_file_and_no_failure():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    model = ScriptedModel(*STORY)
    agent = changing(model, "claude-opus-4-7", params={"betas": [BETA]})
    result = await agent.run([image, "Go."])
    assert len(model.rejected) == 1 and declared(model.requests[-1]) == ["change", "b"]
    assert "example.com" in said(model.requests[-1])
    assert reloaded(result.conversation).messages == result.conversation.messages


async def test_a_server_that_lacks_both_tool_changes_and_async_tools():
    model = ScriptedModel("Done.", tool_changes=False, async_tools=False)
    slow = noting("slow", [], background_after=1)
    assert (await Agent(MODEL, tools=[source(slow)], client=model.client()).run("Go.")).text


async def test_another_rejection_is_raised_as_it_came_and_loses_nothing():
    steps = [Failure(400, message=message) for message in ("first", "second")]
    model = ScriptedModel(STORY[0], *steps, *STORY[1:])
    agent = changing(model)
    conversation = Conversation()
    with pytest.raises(RequestRejected, match="first"):
        await agent.run("Go.", conversation=conversation)
    await agent.run("Again.", conversation=conversation)
    assert (
        changes(model.requests[-1]) == ["-a", "+b"] and said(model.requests[-1]).count("Hm.") == 2
    )


async def test_a_history_with_tool_changes_goes_on_with_an_older_model():
    agent, model = scripted(respond=lambda body: [THOUGHT, "Done."], tools=[a])
    conversation = Conversation()
    for each in agent, agent.replace(tools=[a, b]), agent.replace(model="claude-sonnet-5"):
        await each.run("Go.", conversation=conversation)
    assert not (model.rejected or changes(model.requests[-1]))


async def test_an_older_model_summarises_a_history_with_tool_changes():
    agent, model = scripted("One.", "Two.", "Notes.", tools=[a])
    conversation = (await agent.run("Go.")).conversation
    await agent.replace(tools=[a, b]).run("More.", conversation=conversation)
    assert await agent.replace(model="claude-sonnet-5").compact(conversation) == "Notes."
    assert not model.rejected


# With the rest of the loop


async def test_a_change_waits_for_the_end_of_a_pause():
    server = source(a)

    def pause(body):
        server.tools = [b]
        search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
        return Reply(THOUGHT, search, stop_reason="pause_turn")

    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    agent, model = scripted(pause, [found, call("a")], "Done.", tools=[SEARCH, server])
    await agent.run("Go.")
    assert [changes(each) for each in model.requests] == [[], [], ["-a", "+b"]]
    assert not model.rejected and "Hm." in said(model.requests[-1])


async def test_a_retry_that_tells_of_a_lost_call_keeps_the_change_last():
    effect = {"type": "server_tool_use", "name": "code_execution", "input": {}}
    model = ScriptedModel(STORY[0], Reply(effect, Fault.CUT), *STORY[1:])
    await changing(model).run("Go.")
    assert "was lost" in said(model.requests[2]) and not model.rejected
    assert changes(model.requests[-1]) == ["-a", "+b"]


async def test_a_cancelled_reply_keeps_the_change_that_it_answered():
    model = ScriptedModel(STORY[0], within("Half a thought.", anyio.sleep_forever, after=1), "Ok.")
    agent = changing(model)
    async with agent.stream("Go.") as run:
        async for event in run:
            if event.type == "text_delta":
                run.cancel()
    await agent.run("More.", conversation=run.conversation)
    assert_each_extends_the_last(model.requests)
    assert changes(model.requests[-1]) == ["-a", "+b"]


async def test_a_rewind_takes_changes_back():
    change = doing(lambda ctx: (ctx.add_tools(b), ctx.remove_tools(a)))
    agent, model = scripted([THOUGHT, "One."], call("change"), "Two.", "Three.", tools=[a, change])
    conversation = (await agent.run("Go.")).conversation
    await agent.run("Change.", conversation=conversation)
    await conversation.rewind()
    await agent.run("Do not.", conversation=conversation)
    last = model.requests[-1]
    assert declared(last) == ["a", "change"] and not changes(last) and "Hm." in said(last)


@pytest.mark.parametrize("output", [str, int], ids=["in place", "of the transcript"])
async def test_after_a_summary_the_tools_are_declared_anew(output):
    answer = "Done." if output is str else "1"
    model = ScriptedModel(*STORY[:2], answer, "Notes.", answer)
    agent = changing(model, output=output)
    conversation = (await agent.run(LONG)).conversation
    assert await agent.compact(conversation) == "Notes."
    assert ("tool_addition" in said(model.requests[-1])) == (output is str)
    await agent.run("More.", conversation=conversation)
    assert declared(model.requests[-1]) == ["change", "b"]
    assert not (model.rejected or changes(model.requests[-1]))


async def test_a_summary_ahead_of_a_change():
    server = source(a)

    async def read() -> str:
        server.tools = [b]
        return LONG

    steps = [THOUGHT, call("read")], "Notes.", call("b"), "Done."
    agent, model = scripted(*steps, tools=[read, server], limits=Limits(compact_at=2000))
    await agent.run("Go.")
    assert declared(model.requests[1]) == ["read", "a"] and not model.rejected
    assert declared(model.requests[2]) == ["read", "b"] and not changes(model.requests[-1])


async def test_changes_are_told_again_after_a_summary_of_the_apis_own():
    model = ScriptedModel(STORY[0], [{"type": "compaction", "content": "Notes."}, call("b")], "Ok.")
    await changing(model).run("Go.")
    assert changes(model.requests[-1]) == ["-a", "+b"] * 2


async def test_an_imported_history_loses_its_tool_changes():
    model = ScriptedModel(*STORY, "Two.")
    messages = (await changing(model).run("Go.")).conversation.messages
    agent = Agent(MODEL, tools=[c], client=model.client())
    await agent.run("More.", conversation=Conversation.from_messages(messages))
    assert not (model.rejected or changes(model.requests[-1]))


async def test_a_deferred_tool_is_added_as_deferred_and_without_its_marker():
    params = {"defer_loading": True}
    marked = noting("c", [], params={"cache_control": {"type": "ephemeral"}})
    add = doing(lambda ctx: ctx.add_tools(noting("b", [], params=params), marked))
    agent, model = scripted(call("change"), "Done.", tools=[add])
    await agent.run("Go.")
    deferred, loaded = model.requests[1]["messages"][-1]["content"]
    assert deferred["tool"]["definition"]["defer_loading"]
    assert "cache_control" not in json.dumps(loaded)


async def test_a_cassette_replays_a_change(tmp_path):
    path = tmp_path / "tape.json"
    async with Cassette(path):
        await changing(ScriptedModel(*STORY)).run("Go.")
    async with Cassette(path, record=False):
        assert (await changing(ScriptedModel(), client=None).run("Go.")).text == "Done."
    assert "tool_addition" in path.read_text()
