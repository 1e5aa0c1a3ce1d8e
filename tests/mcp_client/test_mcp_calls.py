"""Calls: their transports, their order and their approval."""

import json
import sys
from importlib.util import find_spec

import anyio
import pytest
from mcp_support import IGNORE_UNCLOSED_STREAMS, OFFICIAL, bare, listening, missing, pid_of
from support import contents, of_type, scripted
from tool_support import use

from fanloop.testing import call
from fanloop_tools.mcp import Server, connect, load_config


@pytest.fixture(scope="module")
def official_url():
    with listening(OFFICIAL, 0) as (url, _):
        yield url


@pytest.fixture(scope="module")
def sse_url():
    with listening(OFFICIAL, 0, "sse") as (url, _):
        yield url.replace("/mcp", "/sse")


@pytest.mark.slow
async def test_the_published_time_server_works():
    if not find_spec("mcp_server_time"):
        missing("mcp-server-time is not installed")
    args = ["-m", "mcp_server_time", "--local-timezone", "UTC"]
    async with Server("time", command=sys.executable, args=args) as server:
        good, bad = await use(
            server.tools,
            call(
                "time__convert_time",
                source_timezone="UTC",
                time="12:00",
                target_timezone="Asia/Tokyo",
            ),
            call("time__get_current_time", timezone="Mars/Olympus"),
        )
    assert "T21:00:00+09:00" in good
    assert bad.startswith("error: ") and "Mars/Olympus" in bad


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_calls_may_overlap_report_progress_and_may_be_large(transport, official_url):
    where = (
        {"url": official_url}
        if transport == "http"
        else {"command": sys.executable, "args": [OFFICIAL]}
    )
    events = []
    async with Server("s", overlap=True, **where) as server:
        met = await use(
            server.tools,
            *[call("s__meet", count=110)] * 110,
            on_event=events.append,
            max_parallel_calls=110,
        )
        await use(server.tools, call("s__text", size=3_000_000), on_event=events.append)
        assert await use(server.tools, call("s__plants")) == ["fern\nmoss"]
    assert met == ["110"] * 110
    assert of_type(events, "tool_progress")[0].data == {
        "progress": 1,
        "total": 2,
        "message": "waiting",
    }
    assert len(of_type(events, "tool_finished")[-1].value) == 3_000_000


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
@pytest.mark.parametrize("declared", [{"type": "sse"}, {"type": "http"}, {}])
async def test_an_sse_server_works_whether_or_not_its_entry_says_so(declared, sse_url, tmp_path):
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"s": {"url": sse_url, **declared}}}))
    async with connect(await anyio.to_thread.run_sync(load_config, path)) as tools:
        assert await use(tools, call("s__text", size=2)) == ["xx"]


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
@pytest.mark.parametrize("sse", [False, True])
async def test_a_wrong_path_is_named_by_its_status(sse, sse_url):
    with pytest.raises(ConnectionError, match="HTTP status 404"):
        await Server("s", url=f"{sse_url}-wrong", sse=sse).open()


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
async def test_a_server_that_has_no_ping_is_not_taken_for_hung():
    async with Server("s", command=sys.executable, args=[OFFICIAL], timeout=1) as server:
        first = await pid_of(server)
        assert "Timed out" in (await use(server.tools, call("s__meet", count=2)))[0]
        assert await pid_of(server) == first


async def order_of(tools, *calls):
    """When each call of one reply started and finished."""
    events = []
    await use(tools, *calls, on_event=events.append)
    signs = {"tool_started": "+", "tool_finished": "-"}
    return [signs[event.type] + event.name for event in events if event.type in signs]


@pytest.mark.parametrize("trusted", [False, True])
async def test_calls_keep_their_order_but_for_those_marked_read_only(trusted):
    async with bare(trusted=trusted) as server:
        names = ["s__a_b", "s__pid", "s__echo", "s__echo", "s__a_b"]
        order = await order_of(server.tools, *map(call, names))
    assert " ".join(order).replace("s__", "") == (
        "+a_b -a_b +pid -pid +echo +echo -echo -echo +a_b -a_b"
    )


async def test_another_servers_calls_overlap_those_that_keep_their_order():
    async with connect([bare(name="one"), bare(name="two")]) as tools:
        order = await order_of(tools, call("one__pid"), call("two__pid"))
    assert order[:2] == ["+one__pid", "+two__pid"]


@pytest.mark.parametrize("trusted", [False, True])
async def test_hints_count_only_when_trusted(trusted):
    async with bare(trusted=trusted, approval="writes") as server:
        echo, reply, *_ = server.tools
    assert (echo.read_only, echo.approval) == (trusted, not trusted)
    assert (reply.read_only, reply.idempotent, reply.approval) == (False, trusted, True)


async def test_a_call_that_needs_approval_is_sent_only_after_it(log):
    async with bare(approval=True, env={"LOG": str(log)}) as server:
        agent, model = scripted(call("s__a_b"), "Done.", tools=server.tools)
        paused = await agent.run("Go.")
        assert "a_b" not in log.read_text()
        await paused.conversation.approve(paused.pending[0].id)
        await agent.run(conversation=paused.conversation)
    assert contents(model.requests[1]) == ['["a_b", {}]']


async def test_a_servers_calls_can_go_to_the_background():
    with pytest.raises(ValueError, match="background_after"):
        bare(background_after=-1)
    async with bare(background_after=0) as server:
        agent, model = scripted(call("s__pid"), respond=lambda body: "Done.", tools=server.tools)
        result = await agent.run("Go.")
    [item] = [item for item in result.conversation.transcript() if item.type == "call"]
    assert (item.in_background, item.state, model.rejected) == (True, "ok", [])
