"""Whatever a tool does or returns, the run goes on and the conversation stays sendable."""

import asyncio
import base64
import contextvars
import importlib
import json
import math
import os
import re
import struct
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_process
import pytest
from anthropic.lib.tools import ToolError as SdkToolError
from anthropic.lib.tools import beta_async_tool
from pydantic import BaseModel
from rig import assert_paired, both_transports, eventually, on, rig
from support import contents, of_type, results, scripted

from fanloop import Limits, ToolError, tool
from fanloop.testing import ScriptedModel, call


async def ok() -> str:
    return "fine"


def errors(request):
    return [bool(result.get("is_error")) for result in results(request)]


async def result_for(value):
    """What the model gets from a tool that returns `value`."""

    async def give() -> object:
        return value

    async with rig(call("give"), "done", tools=[give]) as (agent, model):
        await agent.run("go")
    [result] = results(model.requests[1])
    return result


def png(width=1, height=1, padding=0):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"paDd", bytes(padding))
        + pixels
        + chunk(b"IEND", b"")
    )


def image(data, media_type="image/png"):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


async def test_events_come_in_finishing_order_at_once_and_results_in_call_order():
    fast_was_reported, finished = anyio.Event(), []

    async def slow() -> str:
        await fast_was_reported.wait()
        return "slow"

    async with (
        rig([call("slow"), call("ok")], "done", tools=[slow, ok]) as (agent, model),
        agent.stream("go") as run,
    ):
        async for event in run:
            if event.type == "tool_finished":
                finished.append(event.name)
                fast_was_reported.set()
    assert finished == ["ok", "slow"]
    assert contents(model.requests[1]) == ["slow", "fine"]


async def test_a_tool_that_raises_or_is_cancelled_from_within_touches_no_sibling(
    anyio_backend_name,
):
    async def raises() -> str:
        raise ValueError

    async def cancelled() -> str:
        if anyio_backend_name == "trio":  # it has no futures, but a library may still raise this
            raise asyncio.CancelledError
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        return await future

    calls = [call("ok"), call("raises"), call("cancelled")]
    async with rig(calls, "done", tools=[ok, raises, cancelled]) as (agent, model):
        assert (await agent.run("go")).text == "done"
    assert errors(model.requests[1]) == [False, True, True]


@on("asyncio", "uvloop")
@pytest.mark.parametrize("awaits", [True, False])
async def test_a_tool_that_cancels_its_own_task_does_not_end_the_run(awaits):
    async def quits() -> str:
        asyncio.current_task().cancel()
        if awaits:
            await asyncio.sleep(0)
        return "bye"

    async def sibling() -> str:
        await anyio.wait_all_tasks_blocked()
        return "fine"

    async with rig([call("quits"), call("sibling")], "done", tools=[quits, sibling]) as (
        agent,
        model,
    ):
        assert (await agent.run("go")).text == "done"
    assert contents(model.requests[1])[1] == "fine"


class Unprintable(ToolError):
    def __str__(self):
        return self.never_set


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        Exception(),
        ToolError(),
        ToolError(" \n"),
        ToolError("\ud800"),
        Unprintable(),
        SystemExit(2),
        StopIteration(),
        ExceptionGroup("", [OSError()]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_any_exception_is_an_error_result_with_text_and_never_our_timeout(error, in_thread):
    def blocking() -> str:
        raise error

    async def awaiting() -> str:
        raise error

    events, fails = [], tool(blocking if in_thread else awaiting, name="fails", timeout=5)
    async with rig(call("fails"), "done", tools=[fails]) as (agent, model):
        assert (await agent.run("go", on_event=events.append)).text == "done"
    [result] = results(model.requests[1])
    assert result["is_error"] and result["content"].strip()
    assert "timed out" not in result["content"].lower()
    assert [event.outcome for event in of_type(events, "tool_finished")] == ["error"]


async def test_a_secret_in_an_exception_reaches_only_the_operator(caplog):
    async def connect() -> str:
        raise ConnectionError("postgres://admin:hunter2@db")

    events = []
    async with rig(call("connect"), "done", tools=[connect]) as (agent, model):
        result = await agent.run("go", on_event=events.append)
    assert "ConnectionError" in contents(model.requests[1])[0]
    assert "hunter2" not in json.dumps(model.requests) + result.conversation.to_json()
    assert not [event for event in events if "hunter2" in event.to_json()]
    assert isinstance(of_type(events, "tool_finished")[0].exception, ConnectionError)
    assert "Traceback" in caplog.text and "hunter2" in caplog.text


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (call("dubble", number=1), "dubble.*double"),
        (call("double", number="many"), "number.*integer"),
        (call("double"), "number.*[Mm]issing"),
        (call("double", number=1, twice=True), "twice"),
        ({**call("double"), "input": '{"number": 1,,}'}, "not valid JSON"),
        ({**call("double"), "input": '{"number": 1'}, "not valid JSON"),
        ({**call("double"), "input": '{"number": NaN}'}, "not valid JSON"),
        ({**call("double"), "input": '{"number": "\\ud83d"}'}, "not valid JSON"),
        ({**call("double"), "input": "[1]"}, "JSON object"),
        ({**call("double"), "input": "null"}, "JSON object"),
    ],
)
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_bad_call_is_told_what_to_mend_and_the_good_one_runs(bad, told, read_only):
    ran = []

    @tool(read_only=read_only)
    async def double(number: int) -> int:
        ran.append(number)
        return 2 * number

    async with rig([bad, call("double", number=21)], "done", tools=[double]) as (agent, model):
        await agent.run("go")
    assert ran == [21]
    assert errors(model.requests[1]) == [True, False]
    assert re.search(told, contents(model.requests[1])[0], re.S)
    assert all(
        isinstance(block["input"], dict) for block in model.requests[1]["messages"][1]["content"]
    )


@pytest.mark.parametrize("call_id", ["same", "", "functions.note:0"])
@pytest.mark.parametrize("read_only", [False, True])
async def test_repeated_or_illegal_call_ids_run_each_call_once(call_id, read_only):
    ran = []

    @tool(read_only=read_only)
    async def note(number: int) -> int:
        ran.append(number)
        return number

    first, second, third = ({**call("note", number=number), "id": call_id} for number in range(3))
    async with rig([first, second], third, "done", tools=[note]) as (agent, model):
        await agent.run("go")
    assert ran == [0, 1, 2]
    assert contents(model.requests[1]) + contents(model.requests[2]) == ["0", "1", "2"]


class Point(BaseModel):
    x: int


@dataclass
class Pair:
    left: int
    right: str


async def test_an_argument_sent_as_a_json_string_is_decoded_unless_it_may_be_a_string():
    got = []

    async def draw(
        point: Point,
        sizes: list[int],
        style: dict[str, int] | None,
        label: str,
        either: str | list[int],
    ):
        got.extend([point, sizes, style, label, either])

    sent = call(
        "draw", point='{"x": 1}', sizes="[1, 2]", style='{"a": 1}', label='{"x": 1}', either="[3]"
    )
    async with rig(sent, "done", tools=[draw]) as (agent, _):
        await agent.run("go")
    assert got == [Point(x=1), [1, 2], {"a": 1}, '{"x": 1}', "[3]"]


async def test_blocking_tools_overlap_in_threads_with_their_runs_context():
    user = contextvars.ContextVar("user")
    meeting, loop_is_alive = threading.Barrier(5), threading.Event()

    def whoami() -> str:
        meeting.wait(10)
        assert loop_is_alive.wait(10)
        return user.get()

    async def run_as(name):
        user.set(name)
        agent, model = scripted([call("whoami"), call("whoami")], "done", tools=[whoami])
        await agent.run("go")
        assert contents(model.requests[1]) == [name, name]

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_as, "ada")
        tasks.start_soon(run_as, "bob")
        await anyio.to_thread.run_sync(meeting.wait, 10)
        loop_is_alive.set()


async def test_a_blocking_tool_past_its_timeout_is_left_behind_and_its_value_dropped():
    release, returned, events = threading.Event(), threading.Event(), []

    @tool(timeout=0.05)
    def stuck() -> str:
        release.wait(30)
        returned.set()
        return "late value"

    async def once_it_has_returned(request):
        assert not returned.is_set()
        release.set()
        await eventually(returned.is_set)
        return call("ok")

    async with rig(call("stuck"), once_it_has_returned, "done", tools=[stuck, ok]) as (
        agent,
        model,
    ):
        result = await agent.run("go", on_event=events.append)
    assert errors(model.requests[1]) == [True]
    assert re.search("Timed out.*may still", contents(model.requests[1])[0])
    assert "late value" not in result.conversation.to_json()
    assert [event.outcome for event in of_type(events, "tool_finished")] == ["timeout", "ok"]


@pytest.mark.slow
def test_the_process_exits_while_a_tool_is_stuck(anyio_backend):
    program = f"""
import threading, anyio
from fanloop import Agent
from fanloop.testing import ScriptedModel, call

def stuck() -> None:
    threading.Event().wait()

agent = Agent("m", client=ScriptedModel(call("stuck"), "done").client(), tools=[stuck], tool_timeout=0.2)
print(anyio.run(agent.run, "go", backend={anyio_backend!r}).text)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.mark.slow
async def test_stuck_threads_spare_the_hosts_pool_and_saturate_with_an_error(anyio_backend_name):
    release, entered = threading.Event(), []

    @tool(timeout=1)
    def stuck() -> str:
        entered.append(1)
        release.wait(30)
        return "free"

    steps = [call("stuck")] * 50, call("stuck"), "done", call("stuck"), "done"
    async with rig(*steps, tools=[stuck], limits=Limits(threads=50)) as (agent, model):
        try:
            await agent.run("go")
            assert len(entered) == 50
            assert anyio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
            assert await anyio.to_thread.run_sync(int) == 0
            assert anyio_backend_name == "trio" or await asyncio.to_thread(int) == 0
        finally:
            release.set()
        await agent.run("go")
    assert errors(model.requests[1]) == [True] * 50
    assert re.search("Not run.*50.*stuck", contents(model.requests[2])[0])
    assert contents(model.requests[4]) == ["free"]


@on("asyncio", "uvloop")
@pytest.mark.parametrize("ending", ["timeout", "run.cancel", "task.cancel", "cancel scope"])
async def test_on_asyncio_a_tools_awaited_clean_up_completes(ending):
    started, closed = anyio.Event(), []

    @tool(timeout=0.01 if ending == "timeout" else None)
    async def query() -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)
            closed.append(True)

    async with rig(call("query"), "done", tools=[query]) as (agent, _):
        if ending == "timeout":
            await agent.run("go")
        elif ending == "task.cancel":
            task = asyncio.create_task(agent.run("go"))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
        else:
            with anyio.CancelScope() as scope:
                async with agent.stream("go") as run:
                    await started.wait()
                    (run if ending == "run.cancel" else scope).cancel()
                    async for _ in run:
                        pass
        assert closed == [True]


@on("asyncio", "uvloop", "trio")
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
@pytest.mark.parametrize("name", ["hangs", "swallows"])
async def test_the_round_goes_on_without_a_tool_that_will_not_stop(name, ending):
    started, release, events = anyio.Event(), anyio.Event(), []

    async def hangs() -> str:
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await release.wait()

    async def swallows() -> str:
        started.set()
        while not release.is_set():
            with suppress(anyio.get_cancelled_exc_class()):
                await release.wait()
        return "late value"

    settings = {
        "tool_timeout": 0.01 if ending == "timeout" else None,
        "limits": Limits(cleanup_grace=0.02),
    }
    async with rig(call(name), "done", "done", tools=[hangs, swallows], **settings) as (agent, _):
        try:
            async with agent.stream("go") as run:
                await started.wait()
                if ending == "cancel":
                    run.cancel()
                events = [event async for event in run]
            assert (await agent.run("again", conversation=run.conversation)).text == "done"
        finally:
            release.set()
    assert_paired(events)
    assert of_type(events, "tool_finished")[0].outcome == (
        "timeout" if ending == "timeout" else "interrupted"
    )
    assert "late value" not in run.conversation.to_json()


@pytest.mark.parametrize("read_only", [False, True])
async def test_800_calls_keep_to_the_cap(read_only):
    running, peak, full = 0, 0, anyio.Event()

    @tool(read_only=read_only)
    async def work(number: int) -> int:
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        if running == 64:
            await anyio.wait_all_tasks_blocked()
            full.set()
        await full.wait()
        running -= 1
        return number

    async with rig(
        [call("work", number=number) for number in range(800)], "done", tools=[work]
    ) as (agent, model):
        await agent.run("go")
    assert peak == 64
    assert contents(model.requests[1]) == [str(number) for number in range(800)]


@pytest.mark.parametrize("queue", ["max_parallel_calls", "exclusive"])
@pytest.mark.slow
async def test_time_in_a_queue_is_not_charged_to_the_timeout(queue):
    timeout = 0.1

    @tool(timeout=math.inf, exclusive=queue == "exclusive")
    async def first() -> None:
        await anyio.sleep(2 * timeout)

    @tool(timeout=timeout)
    async def second() -> str:
        await anyio.lowlevel.checkpoint()
        return "fine"

    cap = 1 if queue == "max_parallel_calls" else 64
    events = []
    async with rig(
        [call("first"), call("second")], "done", tools=[first, second], max_parallel_calls=cap
    ) as (
        agent,
        _,
    ):
        await agent.run("go", on_event=events.append)
    last = of_type(events, "tool_finished")[-1]
    assert (last.name, last.outcome) == ("second", "ok")
    assert last.queued > timeout


async def test_exclusive_writes_keep_the_models_order_and_never_overlap():
    log, state = [], []

    @tool(exclusive=True)
    async def write(value: str) -> None:
        log.append(f"begin {value}")
        await anyio.wait_all_tasks_blocked()
        state.append(value)
        log.append(f"end {value}")

    @tool(read_only=True)
    async def read() -> str:
        log.append("begin read")
        await anyio.wait_all_tasks_blocked()
        log.append("end read")
        return "".join(state)

    calls = [call("write", value="a"), call("read"), call("write", value="b")]
    async with rig(calls, "done", tools=[write, read]) as (agent, model):
        await agent.run("go")
    assert log == ["begin a", "end a", "begin read", "end read", "begin b", "end b"]
    assert contents(model.requests[1])[1] == "a"


async def test_a_write_that_timed_out_in_its_thread_is_not_overlapped_by_the_next():
    release, writing, overlaps = threading.Event(), [], []

    @tool(exclusive=True, timeout=0.2)
    def write(value: str) -> None:
        overlaps.extend(writing)
        writing.append(value)
        release.wait(30 if value == "a" else 0)
        writing.remove(value)

    async with rig([call("write", value="a"), call("write", value="b")], "done", tools=[write]) as (
        agent,
        _,
    ):
        try:
            await agent.run("go")
        finally:
            release.set()
    assert overlaps == []


@pytest.mark.parametrize(
    ("value", "as_json"),
    [
        (None, None),
        ("", ""),
        (" \n", " \n"),
        ([], []),
        ({}, {}),
        (Point(x=1), {"x": 1}),
        ([Pair(1, "é")], [{"left": 1, "right": "é"}]),
        (10**30, 10**30),
        ({"ratio": math.inf}, {"ratio": math.inf}),
        ({"name": "a\udc80b"}, {"name": "a\udc80b"}),
        (
            {"type": "text", "text": "data", "author": "me"},
            {"type": "text", "text": "data", "author": "me"},
        ),
    ],
    ids=ascii,
)
async def test_a_result_reads_back_as_the_value(value, as_json):
    result = await result_for(value)
    assert not result.get("is_error")
    assert json.loads(result["content"]) == as_json


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (math.nan, "NaN"),
        ("héllo".encode(), "héllo"),
        (b"\xff\x00", "/wA="),
        ({"blob": b"\xff\x00", "name": "x"}, '"x"'),
        ("a\ud800b", r"a\ud800b"),
        ({"a\udc80": 1}, r"a\udc80"),
        (Pair(1, "a\udc80"), r"a\udc80"),
        ([{"type": "text", "text": "a\ud800"}, {"type": "text", "text": ""}], "a"),
        ({(1, 2): {3}}, "[3]"),
        (object(), "object"),
    ],
    ids=lambda value: ascii(value)[:14],
)
async def test_a_result_with_no_json_form_is_still_shown(value, shown):
    result = await result_for(value)
    assert not result.get("is_error")
    assert shown in (
        result["content"] if isinstance(result["content"], str) else result["content"][0]["text"]
    )


async def test_a_result_that_cannot_be_written_says_that_the_tool_ran():
    loop = []
    loop.append(loop)
    assert re.search(r"The tool ran|\.\.\.", (await result_for(loop))["content"])


async def test_a_result_of_40_mb_is_cut_for_the_model_and_whole_for_the_application():
    value, events = "x" * 40_000_000, []

    async def dump() -> str:
        return value

    async with rig(call("dump"), "done", tools=[dump]) as (agent, model):
        await agent.run("go", on_event=events.append)
    [content] = contents(model.requests[1])
    assert content.count("x") == Limits().result_chars
    assert f"{len(value) - content.count('x'):,}" in content
    assert of_type(events, "tool_finished")[0].value is value


async def test_thirty_results_just_under_the_cap_are_cut_to_fit_the_round():
    value, events = "x" * (Limits().result_chars - 1), []

    async def dump() -> str:
        return value

    async with rig([call("dump")] * 30, "done", tools=[dump]) as (agent, model):
        await agent.run("go", on_event=events.append)
    sent = contents(model.requests[1])
    assert sum(content.count("x") for content in sent) <= Limits().round_chars
    for content in sent:
        assert content.count("x") > 0
        assert content == value or f"{len(value) - content.count('x'):,}" in content
    assert [event.value for event in of_type(events, "tool_finished")] == [value] * 30


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: image(png(padding=8_000_000)), "over the limit"),
        (lambda: png(padding=8_000_000), "over the limit"),
        (lambda: image(png(width=8001)), "pixels"),
        (lambda: image(b"BM" + bytes(60), "image/bmp"), "PNG, JPEG"),
        (lambda: image(b"<svg/>"), "PNG, JPEG"),
        (lambda: image(b""), "left out"),
        (lambda: image(png()[:12]), "left out"),
        (lambda: image(b"\xff\xd8\xff", "image/jpeg"), "left out"),
        (lambda: {"type": "image", "source": {"type": "base64", "data": "?!"}}, "base64"),
        (lambda: {"type": "image", "source": {"type": "url"}}, "left out"),
    ],
    ids=[
        "large",
        "large bytes",
        "wide",
        "bmp",
        "svg",
        "empty",
        "cut png",
        "cut jpeg",
        "not base64",
        "no url",
    ],
)
async def test_an_image_that_the_api_would_refuse_becomes_an_explanation(make, why):
    [block] = (await result_for(make()))["content"]
    assert block["type"] == "text" and why in block["text"]


async def test_a_good_image_passes_with_its_true_type():
    assert (await result_for(image(png(), "image/jpg")))["content"] == [image(png())]


@both_transports
async def test_a_round_of_large_images_fits_a_request(transport):
    async def photo() -> bytes:
        return png(padding=3_500_000)

    async with rig([call("photo")] * 8, "done", tools=[photo], transport=transport) as (
        agent,
        model,
    ):
        await agent.run("go")
    assert {block["type"] for [block] in contents(model.requests[1])} == {"image", "text"}


@pytest.mark.slow
async def test_images_that_outgrow_a_request_over_several_rounds_do_not_end_the_run():
    async def photo() -> bytes:
        return png(padding=3_500_000)

    steps = [[call("photo")] * 3] * 4 + ["done"]
    model = ScriptedModel(
        respond=lambda request: steps.pop(0) if "tools" in request else "Some photos."
    )
    async with rig(model=model, tools=[photo], rejects=True) as (agent, _):
        assert (await agent.run("go")).text == "done"


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/zip", "data": "UEsDBA=="},
        },
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
        },
    ],
    ids=["no source", "zip", "empty"],
)
async def test_a_document_that_the_api_would_refuse_is_not_sent_as_one(block):
    content = (await result_for(block))["content"]
    assert isinstance(content, str) or [each["type"] for each in content] == ["text"]


async def test_an_image_in_an_error_result_becomes_an_explanation():
    @beta_async_tool
    async def screenshot() -> str:
        """Take one."""
        raise SdkToolError([{"type": "text", "text": "It broke."}, image(png())])

    async with rig(call("screenshot"), "done", tools=[screenshot]) as (agent, model):
        await agent.run("go")
    [result] = results(model.requests[1])
    assert result["is_error"]
    assert re.search("It broke.*image", json.dumps(result["content"]))


@pytest.mark.skipif(sys.platform != "linux", reason="it finds child processes in /proc")
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
@pytest.mark.slow
async def test_the_recipe_for_killable_work_kills_it(ending, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    search = tool(
        importlib.import_module("killable").search.function,
        timeout=0.2 if ending == "timeout" else None,
    )
    # Started ahead, the worker is at its work when the call ends.
    assert await search("a!", "aa!") == ["a!"]
    worker = Path(f"/proc/{await anyio.to_process.run_sync(os.getpid)}")
    agent, _ = scripted(
        call("search", pattern="(a+)+$", text="a" * 64 + "!"), "done", tools=[search]
    )
    async with agent.stream("go") as run:
        async for event in run:
            if event.type == "tool_started" and ending == "cancel":
                await anyio.wait_all_tasks_blocked()
                run.cancel()
    assert run.result.outcome == ("answered" if ending == "timeout" else "cancelled")
    assert not worker.exists()
