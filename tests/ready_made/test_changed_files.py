"""No write loses what somebody else has put in a file."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import contents, scripted
from tool_support import put, use

from fanloop import Context, Conversation, ToolError
from fanloop.testing import call
from fanloop_tools import file_tools


@pytest.fixture
def file(tmp_path):
    put(tmp_path, {"f": b"one\ntwo\n"})
    return tmp_path / "f"


@pytest.fixture
def tools(file):
    return file_tools(file.parent)


@pytest.fixture
def ctx():
    return Context(None)


async def test_the_model_is_told_of_a_change_and_reads_again(file, tools):
    conversation = Conversation()

    async def ask(name, **arguments):
        (text,) = await use(tools, call(name, path="f", **arguments), conversation=conversation)
        return text

    await ask("read_file")
    times = file.stat()
    file.write_text("ONE\ntwo\n")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    await use(tools, call("read_file", path="f"))  # another conversation's read does not count
    for _ in range(2):
        assert "has changed since you read it" in await ask("write_file", content="one\n2\n")
    assert file.read_text() == "ONE\ntwo\n"
    await ask("read_file")
    assert await ask("write_file", content="ONE\n2\n") == "Wrote 6 bytes."


@pytest.mark.parametrize("approval", [False, True])
async def test_a_read_counts_only_from_the_next_reply_on(file, approval):
    both = [call("read_file", path="f"), call("write_file", path="f", content="mine")]
    tools = await anyio.to_thread.run_sync(lambda: file_tools(file.parent, approval=approval))
    agent, model = scripted(both, both, "Done.", tools=tools)
    result = await agent.run("Go.")
    while result.pending:
        await result.conversation.approve(result.pending[0].id)
        result = await agent.run(conversation=result.conversation)
    assert "this same reply" in contents(model.requests[1])[1]
    assert contents(model.requests[2])[0].startswith("1\tone")
    assert file.read_text() == "mine"


def test_a_file_that_was_not_read_is_replaced_only_if_nothing_is_lost(file, tools):
    write = tools[3]
    with pytest.raises(ToolError, match="Read it first"):
        write("f", "new", ctx=Context(None))
    assert write("f", "one\ntwo\n", ctx=Context(None)) == "Wrote 8 bytes."
    file.write_text("")
    assert write("f", "new", ctx=Context(None)) == "Wrote 3 bytes."
    assert write("f", "by the program itself") == "Wrote 21 bytes."


def test_the_models_own_changes_need_no_new_read(file, tools, ctx):
    read, _, _, write, edit = tools
    read("./f", ctx=ctx)
    file.touch()
    edit("f", "one", "1", ctx=ctx)
    write("f", "first", ctx=ctx)
    file_tools(file.parent)[3]("f", "second", ctx=ctx)  # as for an agent that is built anew
    assert file.read_text() == "second"


def test_an_edit_keeps_a_change_but_does_not_count_as_reading_it(file, tools, ctx):
    read, _, _, write, edit = tools
    read("f", ctx=ctx)
    file.write_text("one\ntwo\ntheirs\n")
    edit("f", "one", "1", ctx=ctx)
    with pytest.raises(ToolError, match="has changed"):
        write("f", "1\n2\n", ctx=ctx)
    assert file.read_text() == "1\ntwo\ntheirs\n"


def test_a_changed_file_must_be_read_again_to_its_end(file, tools, ctx):
    read, _, _, write, _ = tools
    read("f", ctx=ctx)
    file.write_text("one\ntheirs\nthree\n")
    read("f", line_count=1, ctx=ctx)
    read("f", start_line=3, ctx=ctx)
    with pytest.raises(ToolError, match="from line 2 to its end"):
        write("f", "new", ctx=ctx)
    read("f", start_line=2, ctx=ctx)
    assert write("f", "new", ctx=ctx) == "Wrote 3 bytes."


def test_the_model_is_told_of_a_deletion(file, tools, ctx):
    read, _, _, write, _ = tools
    read("f", ctx=ctx)
    file.unlink()
    with pytest.raises(ToolError, match="has been deleted"):
        write("f", "new", ctx=ctx)
    assert not file.exists()
    assert write("f", "new", ctx=ctx) == "Wrote 3 bytes."


def test_only_the_latest_thousand_files_are_remembered(file, tools, ctx):
    read, _, _, write, _ = tools
    names = [str(number) for number in range(1000)]
    put(file.parent, dict.fromkeys(names, b"old"))
    for name in ("f", *names):
        read(name, ctx=ctx)
    with pytest.raises(ToolError, match="Read it first"):
        write("f", "new", ctx=ctx)
    assert write("0", "new", ctx=ctx) == "Wrote 3 bytes."


@pytest.mark.parametrize("theirs", [None, "theirs"])
async def test_an_approved_write_is_judged_rightly_after_a_reload(file, theirs):
    def write(request):
        version = re.search(r"version=(\w+)", contents(request)[0])[1]
        return call("write_file", path="f", content="mine", version=version)

    tools = await anyio.to_thread.run_sync(lambda: file_tools(file.parent, approval=True))
    agent, _ = scripted(call("read_file", path="f"), write, "Done.", tools=tools)
    paused = await agent.run("Go.")
    if theirs:
        file.write_text(theirs)
    reloaded = Conversation.from_json(paused.conversation.to_json())
    await reloaded.approve(paused.pending[0].id)
    await agent.run(conversation=reloaded)
    assert file.read_text() == (theirs or "mine")


def test_a_change_while_the_draft_is_written_is_kept(file, tools, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: file.write_text("theirs"))
    with pytest.raises(ToolError, match="has just changed"):
        tools[4]("f", "one", "1")
    assert [each.read_text() for each in file.parent.iterdir()] == ["theirs"]


def test_of_conversations_that_replace_one_version_at_once_only_one_does(file, tools):
    read, _, _, write, _ = tools
    contexts = [Context(None) for _ in range(8)]
    for ctx in contexts:
        read("f", ctx=ctx)
    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(write, "f", str(n), ctx=ctx) for n, ctx in enumerate(contexts)]
    winners = [str(n) for n, each in enumerate(writes) if not each.exception()]
    assert winners == [file.read_text()]


async def test_a_sub_agents_write_counts_as_somebody_elses(file, tools):
    helper, _ = scripted(
        call("edit_file", path="f", old_text="two", new_text="theirs"), "Done.", tools=tools
    )
    *_, written = await use(
        [*tools, helper.as_tool("helper", "Helps.", exclusive=True)],
        call("read_file", path="f"),
        call("helper", task="Edit."),
        call("write_file", path="f", content="mine"),
    )
    assert "has changed" in written
    assert file.read_text() == "one\ntheirs\n"


@pytest.mark.slow
def test_processes_at_once_lose_no_edit(file):
    program = """
import sys
from fanloop_tools import file_tools
edit = file_tools(sys.argv[1])[4]
print(flush=True)
sys.stdin.read()
for _ in range(100):
    edit("f", "one", "one.")
"""
    command = [sys.executable, "-c", program, file.parent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.close()
    assert file.read_text().count(".") == 200
