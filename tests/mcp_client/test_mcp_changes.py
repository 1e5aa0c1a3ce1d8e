"""Changes to a server's list of tools."""

import json
from itertools import accumulate

import anyio
import pytest
from cache_support import MANUAL
from mcp_support import DESK, IGNORE_UNCLOSED_STREAMS, listening, listing
from support import contents, of_type, results, scripted
from tool_support import until, use

from fanloop.testing import call
from fanloop_tools.mcp import Server, connect


def names(server):
    return [tool.name.removeprefix("s__") for tool in server.tools]


async def become(server, *entries, **options):
    tools = [{"name": each} if isinstance(each, str) else each for each in entries]
    [told] = await use(server.tools, call("s__become", tools=tools, **options))
    assert told.startswith('["become"')
    await server.catch_up()


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
async def test_a_change_is_there_for_the_request_after_the_call_that_caused_it(desk):
    async with desk() as server:
        for number in range(20):
            before = server.tools
            await use([server], call("s__add", name=f"new{number}"))
            assert server.tools[:-1] == before and names(server)[-1] == f"new{number}"


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
async def test_an_agent_follows_a_server_and_keeps_its_cache(desk):
    server = desk()
    steps = [call("s__add", name="new"), call("s__new"), "Done.", call("s__new"), "Again."]
    agent, model = scripted(*steps, tools=[server], system=MANUAL)
    events = []
    async with server:
        result = await agent.run("Go.", on_event=events.append)
        await agent.run("More.", conversation=result.conversation, on_event=events.append)
    assert contents(model.requests[2]) == contents(model.requests[4]) == ["This is new."]
    assert all(request["tools"] == model.requests[0]["tools"] for request in model.requests)
    usages = [event.usage for event in of_type(events, "request_finished")]
    read = [usage.cache_read_input_tokens for usage in usages]
    written = [usage.cache_creation_input_tokens for usage in usages]
    assert len(usages) == 5 and written[0] > 0
    assert read[1:] == list(accumulate(written[:-1]))
    assert model.rejected == []


async def test_an_agent_follows_several_servers_while_a_list_of_tools_stays_fixed():
    servers = [listing("become", "old"), listing("other", name="t")]
    change = call("s__become", tools=[{"name": "become"}, {"name": "new"}])
    calls = [call("s__new"), call("s__old"), call("t__other")]
    async with connect(servers) as tools:
        agent, model = scripted(change, calls, "Done.", tools=servers)
        await agent.run("Go.")
        fixed = await use(tools, *calls)
    assert [bool(each.get("is_error")) for each in results(model.requests[2])] == [
        False,
        True,
        False,
    ]
    assert [told.startswith("error: ") for told in fixed] == [True, False, False]


async def test_only_what_has_changed_is_a_new_object():
    async with listing("become", "same", "reworded", "gone") as server:
        before = server.tools
        await become(server, "gone", "reworded", {"name": "same", "_meta": {"a": 1}}, "become")
        assert server.tools == before
        reworded = {"name": "reworded", "description": "Other words."}
        await become(server, "become", "same", reworded, {"name": "bad", "inputSchema": 5})
        assert [tool in before for tool in server.tools] == [True, True, False]
        assert (len(before), list(server.left_out)) == (4, ["bad"])


async def test_a_program_may_change_the_list_that_it_got():
    async with listing("a", "b") as server:
        other = server.tools
        server.tools.pop()
        assert names(server) == ["a", "b"] and len(other) == 2


@pytest.mark.slow
async def test_a_list_that_hangs_does_not_time_out_a_finished_call():
    async with listing("become") as server:
        [told] = await use([server], call("s__become", flags=["silent"]), tool_timeout=1)
    assert told.startswith('["become"')


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
@pytest.mark.parametrize("year", [2025, 2026])
async def test_a_call_with_a_fixed_list_is_one_request(year):
    methods = []

    def record(request):
        methods.append(json.loads(request.content or "{}").get("method"))
        return request

    with listening(DESK, year, 0) as (url, _):
        async with Server("s", url=url, auth=record) as server:
            await use(server.tools, call("s__pid"))
            methods.clear()
            await use(server.tools, *[call("s__pid")] * 3)
    assert methods.count("tools/call") == 3 and not {"ping", "server/discover"} & set(methods)


async def test_only_holds_through_changes():
    async with listing("become", "a", only=["become", "a"]) as server:
        await become(server, "become", "b")
        assert names(server) == ["become"]
        await become(server, "become", "a", "b")
        assert names(server) == ["become", "a"]


async def test_a_restart_brings_the_new_list():
    async with listing("become", "die", "pid") as server:
        first = server.tools
        await become(server, "die", "pid")
        await use(first, call("s__die"), call("s__pid"))
        assert names(server) == ["become", "die", "pid"] and server.tools[1:] == first[1:]


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
async def test_a_subscription_is_renewed_when_its_server_is_back():
    with listening(DESK, 2026, 0) as (url, port):
        await (server := Server("s", url=url)).open()
        await use(server.tools, call("s__add", name="new"))
    with listening(DESK, 2026, port):
        await until(lambda: "new" not in names(server))
        await server.aclose()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["silent"], ["flood", "3000", "0"]])
async def test_a_list_that_cannot_be_read_costs_no_tool_and_no_result(flags):
    async with listing("become", "a", timeout=2) as server:
        before = server.tools
        await become(server, "become", flags=flags)
        with anyio.fail_after(4):  # the wait for one reading is not made twice
            await server.catch_up()
        assert server.tools == before
        assert await use(before, call("s__a")) == ['["a", {}]']


@pytest.mark.slow
async def test_a_reading_that_fails_halfway_changes_nothing_and_is_tried_again(caplog):
    async with listing("become", "a") as server:
        await become(server, "become", *"bcdef", flags=["fail-once"])
        assert names(server) == ["become", "a"]
        assert "mcp_tools_not_refreshed" in caplog.text and "not now" in caplog.text
        await until(lambda: names(server) == ["become", *"bcdef"])


async def test_a_flood_of_notices_brings_few_readings(log):
    async with listing("become", env={"LOG": str(log)}) as server:
        await become(server, "become", "a", notices=500, flags=["restless"])
        assert names(server) == ["become", "a"]
    assert log.read_text().count("listed") < 10
