import base64
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import anyio
import pytest
from support import contents, of_type, scripted
from tool_support import is_running, until, use

from fanloop.testing import call
from fanloop_tools.mcp import Server, connect, load_config

BARE = str(Path(__file__).parents[1] / "mcp_servers" / "bare.py")
OFFICIAL = str(Path(__file__).parents[1] / "mcp_servers" / "official.py")
RIGHT = {"Authorization": "Bearer right"}
PIXEL = "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="


def bare(*args, name="s", **options):
    return Server(name, command=sys.executable, args=["-S", BARE, *args], **options)


@contextmanager
def listening(*args, env=None):
    with subprocess.Popen(
        [sys.executable, *map(str, args)], stdout=subprocess.PIPE, env=env
    ) as process:
        try:
            port = int(process.stdout.readline())
            yield f"http://127.0.0.1:{port}/mcp", port
        finally:
            process.kill()


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log").touch()
    return path


@pytest.fixture(scope="module")
def official_url():
    with listening(OFFICIAL, 0) as (url, _):
        yield url


async def pid_of(server):
    return int((await use(server.tools, call(f"{server.name}__pid")))[0])


async def test_the_published_time_server_works():
    if not find_spec("mcp_server_time"):
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(
            "mcp-server-time is not installed"
        )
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


# The mcp package leaves the generators of an event stream to the garbage collector, which trio warns of.
@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_calls_overlap_report_progress_and_may_be_large(transport, official_url):
    where = (
        {"url": official_url}
        if transport == "http"
        else {"command": sys.executable, "args": [OFFICIAL]}
    )
    events = []
    async with Server("s", **where) as server:
        met = await use(
            server.tools,
            *[call("s__meet", count=110)] * 110,
            on_event=events.append,
            max_parallel_calls=110,
        )
        await use(server.tools, call("s__text", size=3_000_000), on_event=events.append)
    assert met == ["110"] * 110
    assert of_type(events, "tool_progress")[0].data == {
        "progress": 1,
        "total": 2,
        "message": "waiting",
    }
    assert len(of_type(events, "tool_finished")[-1].value) == 3_000_000


async def test_every_page_is_listed_and_names_are_legal_and_unique():
    async with connect([bare(), bare(name="my server"), bare(name="my_server")]) as tools:
        assert len({each.name for each in tools}) == 3 * 14
        assert max(len(each.name) for each in tools) == 64
        reached = await use(tools, *[call(each.name) for each in tools[9:14]])
    assert [json.loads(text)[0] for text in reached] == ["a.b", "a_b", "a/b", "x" * 200, "x" * 201]
    assert tools[10].name == "s__a_b"


async def test_schemas_that_the_api_refuses_are_mended_and_arguments_arrive_as_the_server_names_them():
    async with bare(only=["echo", "either"]) as server:
        echo, either = (each.definition["input_schema"] for each in server.tools)
        (top,) = echo["properties"]
        (text,) = await use(server.tools, call("s__echo", **{top: 3, "ctx": 1, "self": 2}))
    assert "$" not in top and echo["required"] == [top]
    assert json.loads(text) == ["echo", {"$top": 3, "ctx": 1, "self": 2}]
    assert (
        "oneOf" not in either
        and list(either["properties"]) == ["id", "slug"]
        and "oneOf" in either["description"]
    )


async def test_each_kind_of_result_reaches_the_model():
    pdf = {
        "uri": "file:///a.pdf",
        "mimeType": "application/pdf",
        "blob": base64.b64encode(b"%PDF-1.4").decode(),
    }
    mixed = [
        {"type": "image", "data": PIXEL, "mimeType": "image/gif"},
        {"type": "resource", "resource": pdf},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
        {"type": "resource_link", "uri": "file:///b.txt", "name": "b"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    async with bare() as server:
        blocks, structured, failed, refused, malformed = await use(
            server.tools,
            call("s__reply", content=mixed),
            call("s__reply", content=[], structuredContent={"é": 1}),
            call("s__reply", content=[{"type": "text", "text": "out of stock"}], isError=True),
            call("s__refuse"),
            call("s__reply", content=5),
        )
    assert [block["type"] for block in blocks] == ["image", "document", "text", "text", "text"]
    assert (
        "inside" in blocks[2]["text"]
        and "file:///b.txt" in blocks[3]["text"]
        and "audio/wav" in blocks[4]["text"]
    )
    assert (structured, failed) == ('{"é": 1}', "error: out of stock")
    assert refused.startswith("error: ") and "no such city" in refused
    assert malformed.startswith("error: ")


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


async def test_a_timeout_cancels_the_call_and_keeps_the_connection(log):
    async with bare(timeout=0.3, env={"LOG": str(log)}) as server:
        assert "Timed out" in (await use(server.tools, call("s__hang")))[0]
        await until(lambda: "cancelled" in log.read_text())
        assert await pid_of(server) == int(log.read_text().split()[0])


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


async def test_a_death_between_calls_costs_no_call():
    async with bare() as server:
        os.kill(first := await pid_of(server), signal.SIGKILL)
        await until(lambda: not is_running(first))
        assert await pid_of(server) != first


async def test_a_failed_reconnection_is_a_result_and_is_tried_again(tmp_path):
    (script := tmp_path / "server.py").symlink_to(BARE)
    async with Server("s", command=sys.executable, args=[script]) as server:
        script.unlink()
        await use(server.tools, call("s__die"))
        assert "The call was not sent" in (await use(server.tools, call("s__pid")))[0]
        script.symlink_to(BARE)
        assert is_running(await pid_of(server))


async def test_an_http_server_that_dies_is_used_again_once_it_is_back():
    with listening(OFFICIAL, 0) as (url, port):
        await (server := Server("s", url=url)).open()
        assert "may have taken effect" in (await use(server.tools, call("s__die")))[0]
    assert "was not sent" in (await use(server.tools, call("s__text", size=1)))[0]
    with listening(OFFICIAL, port):
        assert await use(server.tools, call("s__text", size=1)) == ["x"]
        await server.aclose()


@pytest.mark.parametrize("status", [404, 400])
async def test_a_forgotten_http_session_is_replaced(status, log):
    with listening(BARE, "http", status, env={"LOG": str(log)}) as (url, _):
        async with Server("s", url=url, headers=RIGHT) as server:
            await use(server.tools, call("s__forget"))
            if status == 400:  # which does not prove that the call was turned away
                assert (await use(server.tools, call("s__a_b")))[0].startswith("error: ")
            assert await use(server.tools, *[call("s__a_b")] * 5) == ['["a_b", {}]'] * 5
    assert log.read_text().split() == ["forget", *["a_b"] * 5]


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


async def test_mistakes_raise_with_their_fix():
    with pytest.raises(RuntimeError, match="async with"):
        _ = bare().tools
    with pytest.raises(ValueError, match=r"no tool 'ecoh'\. It has: echo"):
        await bare(only=["ecoh"]).open()
    with pytest.raises(ValueError, match="Two servers"):
        async with connect([bare(), bare()]):
            pass
    async with bare() as server:
        with pytest.raises(RuntimeError, match="open already"):
            await server.open()
        assert is_running(await pid_of(server))


async def test_a_config_file_opens_its_servers_without_the_secrets_of_the_host(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOST_SECRET", "hush")
    monkeypatch.setenv("GIVEN", "é")
    entry = {
        "command": sys.executable,
        "args": [BARE],
        "env": {"A": "${GIVEN}", "B": "${UNSET_NAME:-b}"},
        "icon": 1,
    }
    (path := tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"s": entry, "off": {"disabled": True}}})
    )
    async with connect(
        await anyio.to_thread.run_sync(lambda: load_config(path, only=["env"]))
    ) as tools:
        env = json.loads((await use(tools, call("s__env")))[0])
    assert (len(tools), env["A"], env["B"]) == (1, "é", "b")
    assert "HOST_SECRET" not in env


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_may_be_saved_on_windows(tmp_path, encoding):
    text = json.dumps({"mcpServers": {"café": {"command": "x"}}}, indent=2, ensure_ascii=False)
    (path := tmp_path / "mcp.json").write_text(text, encoding, newline="\r\n")
    assert [server.name for server in load_config(path)] == ["café"]


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ('{"s": {"command": "x",}}', "line 1 column"),
        ("[]", 'no "mcpServers" object'),
        ('{"s": {"command": "x"}, "s": {"command": "y"}}', "'s' is given twice"),
        ('{"s": {"comand": "x"}}', "either a command or a url"),
        ('{"s": {"command": "x", "args": "-v"}}', r"server 's'.*array.*args"),
        ('{"s": {"url": "localhost:1"}}', "http://"),
        ('{"s": {"type": "sse", "url": "http://127.0.0.1"}}', "SSE transport is not supported"),
        ('{"s": {"command": "${UNSET_NAME}"}}', "UNSET_NAME is not set"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, servers, cause):
    (path := tmp_path / "mcp.json").write_text(f'{{"mcpServers": {servers}}}')
    with pytest.raises(ValueError, match=rf"mcp\.json.*{cause}"):
        load_config(path)


def test_the_other_tools_need_no_mcp_package():
    code = "import sys; sys.modules['mcp'] = None; import fanloop_tools; print('fine'); import fanloop_tools.mcp"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "fine\n" and "`mcp` extra" in done.stderr
