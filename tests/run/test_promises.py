"""No side effect is repeated, and no text goes to the wrong place, under default settings."""

import threading

import anyio
import pytest
from support import MODEL, Disk, Held, contents, noting, reloaded, results, said, scripted

from fanloop import Agent, Client, Context, Conversation, tool
from fanloop.testing import Cassette, Fault, ScriptedModel, call


def by_round(*replies):
    return lambda request: replies[sum(m["role"] == "assistant" for m in request["messages"])]


def lead_with(work, **options):
    work = tool(work, name="work", description="Works.", **options)
    return scripted(respond=by_round(call("work"), "Done."), tools=[work])


def payer(name, paid, **settings):
    @tool(approval=True)
    async def pay(ctx: Context[object], to: str) -> str:
        paid.append((name, to))
        return "paid"

    return scripted(respond=by_round(call("pay", to=name), "Paid."), tools=[pay], **settings)[0]


def all_at_once(starts):
    async def work():
        async with anyio.create_task_group() as tasks:
            for start in starts:
                tasks.start_soon(start)
        starts.reverse()
        return "done"

    return work


# A sub-agent's journal belongs to that agent


@pytest.mark.parametrize("differ_in", ["system", "model"])
async def test_two_agents_with_one_prompt_each_get_their_own_decision(differ_in):
    paid = []
    first = payer("first", paid)
    second = payer("second", paid).replace(**{differ_in: "claude-opus-5-5"})
    work = all_at_once([lambda: first.run("Pay."), lambda: second.run("Pay.")])
    lead, _ = lead_with(work, idempotent=True)
    conversation = reloaded((await lead.run("Go.")).conversation)
    ids = {pending.input["to"]: pending.id for pending in conversation.pending}
    await conversation.approve(ids["first"])
    await conversation.deny(ids["second"])
    assert (await lead.run(conversation=conversation)).text == "Done."
    assert paid == [("first", "first")]


@pytest.mark.parametrize("differ_in", ["functions", "deps", "middleware"])
async def test_runs_that_could_not_be_told_apart_later_do_not_pause(differ_in):
    first = payer("first", [])
    second = payer("second", []) if differ_in == "functions" else first
    if differ_in == "middleware":
        second = first.replace(tool_middleware=[lambda call, next: next(call)])
    deps = "another" if differ_in == "deps" else None
    work = all_at_once([lambda: first.run("Pay."), lambda: second.run("Pay.", deps=deps)])
    lead, model = lead_with(work, idempotent=True)
    assert (await lead.run("Go.")).pending == []
    assert "cannot be resumed" in contents(model.requests[1])[0]


@pytest.mark.parametrize("change", ["system", "tools"])
async def test_a_sub_agent_finds_its_journal_after_a_deploy(change):
    paid = []
    agents = [payer("only", paid)]

    async def work():
        return (await agents[-1].run("Pay.")).text

    lead, _ = lead_with(work, idempotent=True)
    conversation = reloaded((await lead.run("Go.")).conversation)
    changes = {"system": "Be brief.", "tools": [*agents[0].tools, noting("more", [])]}
    agents.append(agents[0].replace(**{change: changes[change]}))
    await conversation.approve(conversation.pending[0].id)
    assert (await lead.run(conversation=conversation)).text == "Done."
    assert paid == [("only", "only")]


async def test_runs_that_cannot_be_told_apart_do_not_start_afresh_over_their_side_effects():
    disk = Disk()
    ran = []
    both_paid = anyio.Event()

    async def respond(request):
        if not results(request):
            return call("pay")
        if len(ran) == 2:
            both_paid.set()
        await anyio.sleep_forever()

    child, _ = scripted(respond=respond, tools=[noting("pay", ran)])
    work = all_at_once([lambda: child.run("Pay.", deps="a"), lambda: child.run("Pay.", deps="b")])
    lead, model = lead_with(work, idempotent=True)
    async with lead.stream("Go.", conversation=disk.open()):
        await both_paid.wait()
        crashed = disk.crash()
    await lead.run(conversation=crashed)
    assert len(ran) == 2
    assert "had started these calls" in contents(model.requests[-1])[0]


# The promise that held when a call began


@pytest.mark.parametrize(
    ("was", "now", "runs_again"), [(False, True, False), (True, False, False), (True, True, True)]
)
async def test_a_call_runs_again_only_if_it_was_and_is_idempotent(was, now, runs_again):
    disk = Disk()
    held = Held("pay", idempotent=was)
    agent, _ = scripted(call("pay"), tools=[held.tool])
    async with agent.stream("Go.", conversation=disk.open()):
        await held.began.wait()
        crashed = disk.crash()
    ran = []
    next_release, model = scripted("Done.", tools=[noting("pay", ran, idempotent=now)])
    await next_release.run(conversation=crashed)
    assert bool(ran) is runs_again
    assert bool(results(model.requests[0])[0].get("is_error")) is not runs_again


async def test_a_start_that_an_older_format_stored_promises_nothing():
    disk = Disk()
    held = Held("pay")
    agent, _ = scripted(call("pay"), tools=[held.tool])
    async with agent.stream("Go.", conversation=disk.open()):
        await held.began.wait()
        entries = [entry.replace(b',"repeatable":false', b"") for entry in disk.entries]
    ran = []
    next_release, _ = scripted("Done.", tools=[noting("pay", ran, idempotent=True)])
    await next_release.run(conversation=Conversation.from_entries(entries))
    assert not ran


# What read_only promises


@pytest.mark.parametrize(
    "settings",
    [
        {"tools": [{"type": "code_execution_20260120", "name": "code_execution"}]},
        {"tools": [{"type": "mcp_toolset", "mcp_server_name": "shop"}]},
        {"params": {"mcp_servers": [{"type": "url", "name": "shop", "url": "https://shop.test"}]}},
    ],
)
def test_a_sub_agent_with_effects_on_the_server_cannot_be_read_only(settings):
    with pytest.raises(ValueError, match="side effects"):
        Agent(MODEL, **settings).as_tool("child", "Helps.", read_only=True)


def test_a_sub_agent_that_only_searches_can_be_read_only():
    search = {"type": "web_search_20250305", "name": "web_search"}
    slow = noting("slow", [], read_only=True, background_after=1)
    assert Agent(MODEL, tools=[search, slow]).as_tool("child", "Helps.", read_only=True).read_only


@pytest.mark.parametrize("in_a_thread", [False, True])
async def test_a_read_only_tool_cannot_start_an_agent_with_side_effects(in_a_thread):
    ran = []
    errors = []
    ended = anyio.Event()
    child, _ = scripted(respond=by_round(call("pay"), "Paid."), tools=[noting("pay", ran)])

    async def look():
        return (await child.run("Pay.")).text

    def look_in_a_thread():
        return anyio.run(look)

    def observe(event):
        if event.type == "tool_finished" and event.name == "look":
            errors.append(event.exception)
            ended.set()

    looks = tool(look_in_a_thread if in_a_thread else look, name="look", read_only=True)
    lost = [call("look"), "So", ended.wait, Fault.CUT]
    lead, _ = scripted(lost, call("look"), "Done.", tools=[looks], observers=[observe])
    await lead.run("Go.")
    assert not ran
    assert "'look' cannot be read_only" in str(errors[0])


async def test_a_retry_does_not_repeat_the_side_effects_of_a_sub_agent():
    ran = []
    child, _ = scripted(respond=by_round(call("pay"), "Paid."), tools=[noting("pay", ran)])

    async def work():
        await child.run("Pay.")
        raise OSError

    lead, model = lead_with(work, idempotent=True, retries=1)
    await lead.run("Go.")
    assert ran == ["pay"]
    assert "pay({}): done" in contents(model.requests[1])[0]


# A sub-agent's client


@pytest.fixture
async def operators_server(monkeypatch):
    model = ScriptedModel(respond=lambda request: "From the operator's key.")
    async with model.serve() as url:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "operator")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        yield model


async def test_a_sub_agent_follows_its_parents_sdk_client(operators_server):
    child = Agent(MODEL).as_tool("child", "Has no client.")
    lead, model = scripted(call("child", task="A secret."), "Found.", "Done.", tools=[child])
    await lead.run("Go.")
    assert not operators_server.requests
    assert contents(model.requests[2]) == ["Found."]


async def test_a_sub_agent_follows_its_parents_client_while_a_cassette_records(
    operators_server, tmp_path
):
    tenants = ScriptedModel(call("child", task="A secret."), "Found.", "Done.")
    child = Agent(MODEL).as_tool("child", "Has no client.")
    async with tenants.serve() as url, Cassette(tmp_path / "tape.json"):
        await Agent(MODEL, tools=[child], client=Client("tenant", url)).run("Go.")
    assert not operators_server.requests


@pytest.mark.parametrize("is_sdk", [False, True])
async def test_a_run_on_a_tools_own_event_loop_never_takes_the_operators_key(
    operators_server, is_sdk
):
    def work() -> str:
        return anyio.run(Agent(MODEL).run, "A secret.").text

    tenants = ScriptedModel(call("work"), respond=lambda request: "From the tenant's key.")
    async with tenants.serve() as url:
        client = tenants.client() if is_sdk else Client("tenant", url)
        await Agent(MODEL, tools=[work], client=client).run("Go.")
    assert not operators_server.requests
    assert ("ValueError" if is_sdk else "tenant's key") in said(tenants.requests[-1])


# Approvals


async def test_a_predicate_runs_in_a_thread():
    threads = []

    def is_large(call):
        threads.append(threading.current_thread())
        return False

    ran = []
    pay = noting("pay", ran, approval=is_large, read_only=True)
    agent, _ = scripted([call("pay"), "Paying."], "Done.", tools=[pay])
    await agent.run("Go.")
    assert ran == ["pay"]
    assert threads and threading.current_thread() not in threads


async def test_a_predicate_that_hangs_leaves_the_call_to_a_person():
    released = threading.Event()
    pay = noting("pay", [], approval=lambda call: not released.wait(), timeout=0.01)
    agent, _ = scripted(call("pay"), tools=[pay])
    result = await agent.run("Go.")
    released.set()
    assert [pending.kind for pending in result.pending] == ["approval"]


@pytest.mark.parametrize("closed_by", ["cancel", "prompt", "format 2"])
async def test_a_call_that_nobody_denied_is_not_shown_as_denied(closed_by):
    agent, _ = scripted(call("pay"), tools=[noting("pay", [], approval=True)])
    conversation = (await agent.run("Go.")).conversation
    id = conversation.pending[0].id
    if closed_by == "cancel":
        await conversation.cancel()
    elif closed_by == "prompt":
        await conversation.add_prompt("Never mind.")
    else:
        closing = [
            f'{{"type":"decision","id":"{id}","approved":false}}',
            f'{{"type":"result","id":"{id}","content":"Not run: the turn was cancelled.",'
            '"is_error":true,"failure":"denied","at":1}',
        ]
        conversation = Conversation.from_entries([*conversation.entries, *map(str.encode, closing)])
    assert [item.state for item in conversation.transcript() if item.type == "call"] == ["not_run"]
