"""Output that is too long for the model is kept in a file."""

import json
import os
import re
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio
import pytest
from support import contents, scripted
from tool_support import use

from fanloop import Call, Deferred, Limits, ToolError, tool
from fanloop.testing import call
from fanloop_tools import file_tools, keep_long_results, shell_tool

LOG = "".join(f"line {number}\n" for number in range(1, 200_001))
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def tools(tmp_path):
    return [*file_tools(tmp_path), shell_tool(tmp_path, approval=False)]


def path_in(text):
    return re.search(r" in (/\S+) ", text)[1]


async def result_of(function, **options):
    middleware = [keep_long_results(**options)]
    tools = [tool(function, name="export")]
    agent, model = scripted(call("export"), "Done.", tools=tools, tool_middleware=middleware)
    await agent.run("Go.")
    return model.requests[-1]["messages"][-1]["content"][0]


async def kept(text):
    return await keep_long_results(2)(Call("1", "export", {}, "run", None), returning(text))


def returning(value):
    async def next(call):
        return value

    return next


@pytest.mark.parametrize("ending", ["", "; exit 1"])
async def test_the_middle_of_a_log_can_be_read_and_searched(tools, ending):
    [text] = await use(tools, call("shell", command=f"seq -f 'line %.0f' 200000{ending}"))
    assert "line 1\n" in text and "line 200000" in text and "line 100000\n" not in text
    path = path_in(text)
    read, found, grepped = await use(
        tools,
        call("read_file", path=path, start_line=100_000, line_count=1),
        call("search_files", path=path, pattern="^line 100000$"),
        call("shell", command=f"grep -nx 'line 100000' {path}"),
    )
    assert read.startswith("100000\tline 100000\n")
    assert found == f"{Path(path).name}:100000: line 100000"
    assert grepped == "100000:line 100000\n"
    assert await anyio.Path(path).read_text() == LOG


async def test_a_kept_file_is_private_and_opens_nothing_else(tools):
    path = Path(path_in(await kept(LOG)))
    assert stat.S_IMODE((await anyio.Path(path).stat()).st_mode) == 0o600
    assert stat.S_IMODE((await anyio.Path(path.parent).stat()).st_mode) == 0o300
    refusals = await use(
        tools,
        call("list_files", path=str(path.parent)),
        call("search_files", path=str(path.parent), pattern="line"),
        call("read_file", path=f"{path.parent}/../{path.parent.name}/{path.name}"),
        call("write_file", path=str(path), content="changed"),
        call("edit_file", path=str(path), old_text="line 1\n", new_text=""),
    )
    assert all(each.startswith("error: Cannot") for each in refusals)
    assert await anyio.Path(path).read_text() == LOG


async def test_a_flood_is_kept_up_to_a_bound_and_still_shows_its_end(tools):
    [text] = await use(tools, call("shell", command="yes | head -c 40000000; echo verdict"))
    assert "Its first 32 MB are in" in text and text.endswith("verdict\n")
    assert (await anyio.Path(path_in(text)).stat()).st_size == 32 * 2**20


@pytest.mark.parametrize(
    "count, size", [(1000, 3), pytest.param(16, 2**25, marks=pytest.mark.slow)]
)
async def test_the_oldest_file_makes_room(tools, count, size):
    oldest = path_in(await kept("old"))
    paths = [path_in(await kept("x" * size)) for _ in range(count)]
    assert not await anyio.Path(oldest).exists() and await anyio.Path(paths[0]).exists()
    [refusal] = await use(tools, call("read_file", path=oldest))
    assert refusal.endswith("that output is no longer kept.")


@pytest.mark.parametrize("fails", [False, True])
async def test_any_tool_s_long_result_or_error_is_kept(fails):
    def export():
        if fails:
            raise ToolError(LOG)
        return LOG

    result = await result_of(export, max_chars=28)
    assert result.get("is_error", False) == fails
    assert f"]\nline 1\nline 2\n\n[cut: {len(LOG) - 28:,} characters" in result["content"]
    assert "line 200000" in result["content"]
    assert await anyio.Path(path_in(result["content"])).read_text() == LOG


@pytest.mark.parametrize("limits", [Limits(result_chars=200), Limits(round_chars=10_000)])
async def test_the_path_outlasts_a_further_cut(tools, limits):
    texts = await use(
        [*tools, tool(lambda: LOG, name="export")],
        *[call("export"), call("shell", command="seq -f 'line %.0f' 200000; exit 1")] * 2,
        tool_middleware=[keep_long_results()],
        limits=limits,
    )
    assert [await anyio.Path(path_in(text)).read_text() for text in texts] == [LOG] * 4


@pytest.mark.parametrize("value", [{"stdout": LOG}, LOG.replace("\n", " ")], ids=["json", "text"])
async def test_the_middle_of_a_long_line_can_be_read(tools, value):
    path = path_in(await kept(value))
    [found] = await use(tools, call("search_files", path=path, pattern="100000"))
    number = int(found.split(":")[1])
    [read] = await use(tools, call("read_file", path=path, start_line=number, line_count=1))
    assert "100000" in read and len(read) < 3000
    joined = (await anyio.Path(path).read_text()).replace("\n", "")
    assert (joined if isinstance(value, str) else json.loads(joined)) == value


async def test_rows_are_kept_as_json_in_lines():
    async def export():
        return ({"id": number} for number in range(10_000))

    text = await anyio.Path(path_in((await result_of(export))["content"])).read_text()
    assert json.loads(text) == [{"id": number} for number in range(10_000)]
    assert max(map(len, text.splitlines())) < 20


async def test_the_text_of_blocks_is_kept_and_an_image_stays():
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PIXEL},
    }
    text, other = (await result_of(lambda: ["first", image, LOG]))["content"]
    assert other == image
    assert await anyio.Path(path_in(text["text"])).read_text() == f"first\n{LOG}"


async def test_short_and_skipped_results_stay_as_they_are():
    async def rows():
        return iter([1, 2])

    assert (await result_of(rows))["content"] == "[1,2]"
    assert (await result_of(lambda: "long", max_chars=2, skip=["export"]))["content"] == "long"
    tools = [tool(lambda: Deferred(), name="job")]
    agent, model = scripted(
        call("job"), "Done.", tools=tools, tool_middleware=[keep_long_results()]
    )
    paused = await agent.run("Go.")
    await paused.conversation.answer(paused.pending[0].id, "built")
    await agent.run(conversation=paused.conversation)
    assert contents(model.requests[-1]) == ["built"]


@pytest.mark.parametrize("options", [{"max_chars": 1}, {"max_chars": 5.5}, {"skip": "export"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        keep_long_results(**options)


def in_a_process(folder, code):
    """What `code` prints. It has `log()`, which runs a command of long output."""
    start = """
        import anyio, os, resource, sys
        from fanloop_tools import shell_tool
        def log():
            return anyio.run(shell_tool(max_output=2), "seq 100000").split("\\n")[0]
    """
    command = [sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(code)]
    env = {**os.environ, "TMPDIR": str(folder)}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_files_go_when_their_process_ends_or_a_day_after_it_was_killed(tmp_path):
    left = [
        Path(path_in(in_a_process(tmp_path, "print(log(), flush=True); os._exit(0)"))) for _ in "ab"
    ]
    os.utime(left[0].parent, (0, 0))
    assert "All of it is in" in in_a_process(tmp_path, "print(log())")
    assert list(tmp_path.iterdir()) == [left[1].parent]


@pytest.mark.slow
def test_a_forked_process_leaves_its_parent_s_files(tmp_path):
    code = """
        path = log().split()[5]
        if not os.fork():
            sys.exit()
        os.wait()
        print(os.path.getsize(path))
    """
    assert in_a_process(tmp_path, code) == "588895\n"


@pytest.mark.slow
def test_a_full_disk_costs_only_the_middle(tmp_path):
    code = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); print(log())"
    assert in_a_process(tmp_path, code) == "[The middle could not be kept: File too large.]\n"
