import re
from functools import partial

import anyio
import pytest
from support import contents, scripted
from tool_support import is_running, until, use

from fanloop.testing import call
from fanloop_tools import file_tools, shell_tool

# A job that ignores a polite signal, and holds the output open.
JOB = "(trap '' TERM; exec sleep 60) & echo $! > pid; "


@pytest.fixture
def make(tmp_path):
    return lambda **options: anyio.to_thread.run_sync(partial(shell_tool, tmp_path, **options))


@pytest.fixture
def run(make):
    async def run(*commands, **options):
        return await use(
            [await make(approval=False, **options)],
            *[call("shell", command=each) for each in commands],
        )

    return run


async def job_ends(tmp_path):
    await until(lambda: not is_running(int((tmp_path / "pid").read_text())))


async def test_a_command_waits_for_approval_by_default(make, tmp_path):
    agent, model = scripted(call("shell", command="touch made; ls"), "Done.", tools=[await make()])
    paused = await agent.run("Go.")
    assert not (tmp_path / "made").exists()
    await paused.conversation.approve(paused.pending[0].id)
    await agent.run(conversation=paused.conversation)
    assert contents(model.requests[1]) == ["made\n"]


async def test_output_errors_and_ends_are_reported(run):
    assert await run(
        "echo a; echo b >&2; echo c",
        "echo no; exit 3",
        "kill -9 $$",
        "cat",
        r"printf 'a\377'",
        "a\0",
    ) == [
        "a\nb\nc\n",
        "error: [Exit code 3.]\nno",
        "error: [Ended by signal 9.]",
        "[No output.]",
        "a\ufffd",
        "error: The command was not started: embedded null byte.",
    ]


async def test_only_harmless_and_given_variables_are_inherited(run, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "hush")
    (text,) = await run("env", env={"GIVEN": "yes"})
    assert "GIVEN=yes" in text and "PATH=" in text and "hush" not in text


async def test_long_output_keeps_both_ends(run):
    (text,) = await run("printf start; head -c 5000000 /dev/zero; printf 'end!!'", max_output=10)
    _, start, cut, end = text.split("\n")
    assert (start, cut, end) == ("start", "[cut: 5,000,000 bytes are missing here]", "end!!")


@pytest.mark.slow
@pytest.mark.parametrize("rest", ["wait", "yes"])
async def test_a_timeout_kills_the_whole_group_and_gives_the_output_so_far(run, tmp_path, rest):
    (text,) = await run(f"{JOB} echo begun; {rest}", timeout=0.5, max_output=100)
    ending, output = re.sub(r".*for you to read or search\.]\n", "", text).split("\n", 1)
    assert ending == "error: [Killed after 0.5 s. It may have taken effect.]"
    assert output.startswith("begun") and len(text) < 400
    await job_ends(tmp_path)


async def test_a_background_job_ends_with_its_command(run, tmp_path):
    assert await run(f"{JOB} echo done") == ["done\n"]
    await job_ends(tmp_path)


async def test_cancelling_the_run_kills_the_whole_group(run, tmp_path):
    async with anyio.create_task_group() as group:
        group.start_soon(run, f"{JOB} touch ready; wait")
        await until((tmp_path / "ready").exists)
        group.cancel_scope.cancel()
    await job_ends(tmp_path)


async def test_output_is_reported_as_it_comes_and_a_flood_is_not(make, tmp_path):
    command = r"printf 'a\303'; until [ -e go ]; do sleep 0.01; done; printf '\251'"
    flood = "head -c 5000000 /dev/zero; printf end"
    calls = [call("shell", command=each) for each in (command, flood)]
    agent, _ = scripted(calls, "Done.", tools=[await make(approval=False)])
    reports = []

    async def on_event(event):
        if event.type == "tool_progress":
            reports.append(event.data)
            await anyio.Path(tmp_path / "go").touch()

    await agent.run("Go.", on_event=on_event)
    assert reports[:2] == ["a", "é"]
    assert reports[-1].endswith("end") and max(map(len, reports)) <= 4000


async def test_the_model_edits_while_its_tests_run_and_one_reply_keeps_its_order(make, tmp_path):
    tests = "cat before; until [ -e during ]; do sleep 0.01; done; cat during"
    files = await anyio.to_thread.run_sync(file_tools, tmp_path)
    agent, model = scripted(
        [call("write_file", path="before", content="1"), call("shell", command=tests)],
        call("write_file", path="during", content="2"),
        respond=lambda body: "Done.",
        tools=[*files, await make(approval=False, background_after=0)],
    )
    items = (await agent.run("Go.")).conversation.transcript()
    [ran] = [item for item in items if item.type == "call" and item.name == "shell"]
    assert (ran.in_background, ran.content, model.rejected) == (True, "12", [])


async def test_a_command_of_the_same_reply_waits_for_one_in_the_background(make, tmp_path):
    commands = ["until [ -e go ]; do sleep 0.01; done; echo 1 > built", "cat built"]

    async def release(body):
        await anyio.Path(tmp_path / "go").touch()
        return "Done."

    calls = [call("shell", command=each) for each in commands]
    agent, _ = scripted(
        calls, respond=release, tools=[await make(approval=False, background_after=0)]
    )
    items = (await agent.run("Go.")).conversation.transcript()
    assert [item.content for item in items if item.type == "call"] == ["[No output.]", "1\n"]
