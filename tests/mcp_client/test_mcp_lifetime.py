"""Opening and closing servers, and what follows when one fails."""

import os
import signal
import subprocess
import sys

import anyio
import pytest
from mcp_support import BARE, IGNORE_UNCLOSED_STREAMS, OFFICIAL, bare, listening, listing, pid_of
from tool_support import is_running, until, use

from fanloop.testing import call
from fanloop_tools.mcp import Server, connect

RIGHT = {"Authorization": "Bearer right"}


@pytest.mark.slow
async def test_a_timeout_cancels_the_call_and_keeps_the_connection(log):
    async with bare(timeout=0.3, env={"LOG": str(log)}) as server:
        assert "Timed out" in (await use(server.tools, call("s__hang")))[0]
        await until(lambda: "cancelled" in log.read_text())
        assert await pid_of(server) == int(log.read_text().split()[0])


@pytest.mark.slow
async def test_a_hung_server_is_restarted_and_the_call_is_not_replayed(log):
    async with listing("pid", "freeze", timeout=2, env={"LOG": str(log)}) as server:
        first = await pid_of(server)
        frozen, second = await use(server.tools, call("s__freeze", seconds=600), call("s__pid"))
        await until(lambda: not is_running(first))
    assert "Timed out" in frozen and "may have taken effect" in frozen
    assert log.read_text().split() == [str(first), "pid", "freeze", second, "pid"]


@pytest.mark.slow
async def test_a_busy_server_that_catches_up_before_the_next_call_is_kept(log):
    async with listing("pid", "freeze", timeout=0.5, env={"LOG": str(log)}) as server:
        first = await pid_of(server)
        assert "Timed out" in (await use(server.tools, call("s__freeze", seconds=1.3)))[0]
        await until(lambda: "pinged" in log.read_text())
        assert await pid_of(server) == first


async def test_a_death_fails_the_calls_under_way_and_none_is_replayed(log):
    async def lose(name):
        lost = "error: The connection to MCP server 's' was lost. The call may have taken effect."
        assert await use(server.tools, call(name)) == [lost]

    async with bare(env={"LOG": str(log)}) as server:
        first = await pid_of(server)
        async with anyio.create_task_group() as group:
            group.start_soon(lose, "s__hang")
            await until(lambda: "hang" in log.read_text())
            await lose("s__die")
        (second,) = set(await use(server.tools, *[call("s__pid")] * 10))
    assert log.read_text().split() == [str(first), "pid", "hang", "die", second, *["pid"] * 10]
    assert not is_running(int(second))


async def test_a_line_with_no_end_costs_one_call_and_bounded_memory():
    async with listing("pid", "babble") as server:
        first = await pid_of(server)
        assert "was lost" in (await use(server.tools, call("s__babble")))[0]
        assert await pid_of(server) != first


async def test_a_death_between_calls_costs_no_call():
    async with bare() as server:
        os.kill(first := await pid_of(server), signal.SIGKILL)
        await until(lambda: not is_running(first))
        assert await pid_of(server) != first


async def test_a_failed_reconnection_is_a_result_and_is_tried_again(tmp_path):
    (script := tmp_path / "server.py").symlink_to(BARE)
    async with Server("s", command=sys.executable, args=["-S", script]) as server:
        script.unlink()
        await use(server.tools, call("s__die"))
        assert "The call was not sent" in (await use(server.tools, call("s__pid")))[0]
        script.symlink_to(BARE)
        assert is_running(await pid_of(server))


@pytest.mark.slow
async def test_an_http_server_that_dies_is_used_again_once_it_is_back():
    with listening(OFFICIAL, 0) as (url, port):
        await (server := Server("s", url=url)).open()
        assert "may have taken effect" in (await use(server.tools, call("s__die")))[0]
    assert "was not sent" in (await use(server.tools, call("s__text", size=1)))[0]
    with listening(OFFICIAL, port):
        assert await use(server.tools, call("s__text", size=1)) == ["x"]
        await server.aclose()


@pytest.mark.slow
@IGNORE_UNCLOSED_STREAMS
async def test_an_sse_server_that_dies_is_used_again_once_it_is_back():
    with listening(OFFICIAL, 0, "sse") as (url, port):
        server = Server("s", url=url.replace("/mcp", "/sse"))
        await server.open()
        assert "may have taken effect" in (await use(server.tools, call("s__die")))[0]
    assert "was not sent" in (await use(server.tools, call("s__text", size=1)))[0]
    with listening(OFFICIAL, port, "sse"):
        assert await use(server.tools, call("s__text", size=1)) == ["x"]
        await server.aclose()


@pytest.mark.slow
@pytest.mark.parametrize("status", [404, 400])
async def test_a_forgotten_http_session_is_replaced(status, log):
    with listening(BARE, "http", status, env={"LOG": str(log)}) as (url, _):
        async with Server("s", url=url, headers=RIGHT) as server:
            await use(server.tools, call("s__forget"))
            if status == 400:  # which does not prove that the call was turned away
                assert (await use(server.tools, call("s__a_b")))[0].startswith("error: ")
            assert await use(server.tools, *[call("s__a_b")] * 5) == ['["a_b", {}]'] * 5
    assert log.read_text().split() == ["forget", *["a_b"] * 5]


@pytest.mark.slow
async def test_a_refused_token_is_named_by_its_status_and_not_quoted():
    with listening(BARE, "http", 404) as (url, _):
        with pytest.raises(ConnectionError, match="HTTP status 401") as refused:
            await Server(
                "s", url=f"{url}?key=hush", headers={"Authorization": "Bearer hush"}
            ).open()
        with pytest.raises(ConnectionError) as illegal:
            await Server("s", url=url, headers={"Authorization": "hush\nX: y"}).open()
    assert "hush" not in f"{refused.value}{illegal.value}"


async def test_servers_close_in_any_order_and_from_any_task():
    one, two = bare(name="one"), bare(name="two")
    async with anyio.create_task_group() as group:
        group.start_soon(one.open)
    await two.open()
    pids = [await pid_of(one), await pid_of(two)]
    await one.aclose()
    assert [is_running(pid) for pid in pids] == [False, True]
    assert "is closed" in (await use(one.tools, call("one__pid")))[0]
    assert await pid_of(two) == pids[1]
    async with anyio.create_task_group() as group:
        group.start_soon(two.aclose)
        group.start_soon(two.aclose)
    assert not is_running(pids[1])


async def test_closing_fails_a_call_under_way(log):
    async def close_when_called():
        await until(lambda: "hang" in log.read_text())
        await server.aclose()

    async with bare(env={"LOG": str(log)}) as server, anyio.create_task_group() as group:
        group.start_soon(close_when_called)
        assert "was lost" in (await use(server.tools, call("s__hang")))[0]


@pytest.mark.slow
async def test_a_cancelled_block_ends_even_a_server_that_ignores_the_end_of_its_input():
    with anyio.CancelScope() as scope:
        async with bare("stubborn") as server:
            pid = await pid_of(server)
            scope.cancel()
            await anyio.sleep_forever()
    assert not is_running(pid)


async def test_an_exception_leaves_the_block_as_it_is():
    with pytest.raises(KeyError):
        async with connect([bare()]):
            raise KeyError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Server("s", command="./no-such-program"), "no-such-program"),
        (lambda: Server("s", command=sys.executable, args=["-c", ""]), "ended before it was ready"),
        (lambda: bare("mute", connect_timeout=0.3), "not ready within 0.3 s"),
        (lambda: bare("endless", connect_timeout=0.3), "not ready within 0.3 s"),
    ],
)
async def test_a_server_that_cannot_open_is_named_and_leaves_no_other_running(make, cause, log):
    others = [
        bare(name="good", env={"LOG": str(log)}),
        bare("mute", name="slow", env={"LOG": str(log)}),
    ]
    with pytest.raises(ConnectionError, match=f"server 's'.*{cause}"):
        async with connect([*others, make()]):
            pass
    assert not any(is_running(int(line)) for line in log.read_text().split() if line.isdigit())


async def test_of_two_servers_that_cannot_open_one_is_raised_as_it_is():
    with pytest.raises(ConnectionError, match="no-such-program"):
        async with connect(Server(name, command="./no-such-program") for name in "ab"):
            pass


async def test_mistakes_raise_with_their_fix():
    with pytest.raises(RuntimeError, match="async with"):
        _ = bare().tools
    with pytest.raises(ValueError, match=r"no tool 'ecoh'\. It has: echo"):
        await bare(only=["ecoh"]).open()
    with pytest.raises(ValueError, match="timeout"):
        bare(timeout=0)
    with pytest.raises(ValueError, match="Two servers"):
        async with connect([bare(), bare()]):
            pass
    async with bare() as server:
        with pytest.raises(RuntimeError, match="open already"):
            await server.open()
        assert is_running(await pid_of(server))


@pytest.mark.slow
def test_the_other_tools_need_no_mcp_package():
    code = (
        "import sys; sys.modules['mcp'] = None; import fanloop_tools; "
        "print('fine'); import fanloop_tools.mcp"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "fine\n" and "`mcp` extra" in done.stderr
