"""Events and log lines."""

import json
import logging
import subprocess
import sys
import threading

import anyio
import pytest
import structlog
from support import of_type, scripted

from fanloop import Context, Limits, ToolError, tool
from fanloop.testing import Failure, Reply, call, thinking


async def echo(word: str):
    return word


async def test_events_are_ordered_frozen_and_serialisable():
    agent, _ = scripted(
        [thinking("Hm."), "Looking.", call("echo", word="x")], "Done.", tools=[echo]
    )
    async with agent.stream("Go") as run:
        events = [event async for event in run]

    request = ["round_started", "request_started"]
    assert [event.type for event in events] == [
        "run_started",
        *[
            *request,
            "thinking_delta",
            "text_delta",
            "tool_input_delta",
            "request_finished",
            "tool_started",
            "tool_finished",
        ],
        *[
            "round_finished",
            *request,
            "text_delta",
            "request_finished",
            "round_finished",
            "run_finished",
        ],
    ]
    assert [event.seq for event in events] == list(range(len(events)))
    for event in events:
        assert json.loads(event.to_json()).keys() >= {"type", "run_id", "seq", "round", "time"}
    with pytest.raises(AttributeError):
        events[0].seq = 9


async def test_round_finished_accounts_for_the_rounds_time_and_tokens():
    usage = {
        "input_tokens": 1,
        "output_tokens": 2,
        "cache_read_input_tokens": 3,
        "cache_creation_input_tokens": 4,
    }
    calls = call("echo", word="a"), call("echo", word="b")
    agent, _ = scripted(Reply(*calls, usage=usage), "Done.", tools=[tool(echo, exclusive=True)])
    events = []
    await agent.run("Go", on_event=events.append)

    round = of_type(events, "round_finished")[0]
    first, second = round.calls
    assert round.first_token + round.streaming + round.tool_wait == pytest.approx(round.duration)
    assert (
        round.first_token + round.streaming
        <= first.start
        <= first.start + first.duration
        <= second.start
    )
    assert second.queued >= first.duration
    assert round.to_dict()["usage"] == {**usage, "requests": 1}


@pytest.mark.parametrize("through", ["on_event", "async on_event", "observers"])
async def test_an_exception_from_a_listener_ends_the_run_as_it_is(through):
    ran, error = [], KeyError("mine")

    async def write():
        ran.append(True)

    def listen(event):
        if event.type == "text_delta":
            raise error

    async def listen_slowly(event):
        await anyio.wait_all_tasks_blocked()
        listen(event)

    observers = [listen] if through == "observers" else []
    agent, _ = scripted(["Writing.", call("write")], tools=[write], observers=observers)
    with pytest.raises(KeyError) as raised:
        await agent.run(
            "Go", on_event={"on_event": listen, "async on_event": listen_slowly}.get(through)
        )
    assert raised.value is error and not ran


async def test_on_event_sees_the_end_of_a_cancelled_run():
    async def hang():
        scope.cancel()
        await anyio.sleep_forever()

    agent, _ = scripted(call("hang"), tools=[hang])
    events = []
    with anyio.CancelScope() as scope:
        await agent.run("Go", on_event=events.append)
    assert [event.type for event in events[-3:]] == [
        "tool_finished",
        "round_finished",
        "run_finished",
    ]
    assert events[-1].outcome == "cancelled"


@pytest.fixture
def lines():
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


async def test_structlog_gets_a_line_per_run_round_failed_call_and_retry(lines):
    def chatty(word: str):
        structlog.get_logger().info("mine")
        raise ToolError(word)

    first = ["private " * 50, {**call("chatty", word="private"), "id": "one"}]
    agent, _ = scripted(Failure(500), first, "private", tools=[chatty])
    await agent.run("private")

    names = [
        "request_retried",
        "mine",
        "tool_failed",
        "round_finished",
        "round_finished",
        "run_finished",
    ]
    assert [line["event"] for line in lines] == names
    assert (lines[1]["run_id"], lines[1]["call_id"]) == (lines[-1]["run_id"], "one")
    assert "private" not in repr(lines)
    assert structlog.contextvars.get_contextvars() == {}


async def test_without_structlog_lines_go_to_stdlib_logging_and_never_to_stdout(caplog, capsys):
    async def broken():
        raise KeyError("for the operator")

    caplog.set_level(logging.INFO, "fanloop")
    agent, _ = scripted(call("broken"), "Done.", tools=[broken])
    await agent.run("Go")
    assert "for the operator" in caplog.text and "run_finished" in caplog.text
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_importing_configures_nothing_and_loads_no_optional_part():
    code = """
import logging, sys, structlog, fanloop
fanloop.Agent("model")
assert not structlog.is_configured() and not logging.root.handlers
print(*[name for name in ("anthropic", "trio", "fanloop.testing", "fanloop.stores") if name in sys.modules])
"""
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip()
        == b""
    )


async def test_a_traceback_shows_no_arguments_whatever_the_renderer(lines, capsys):
    async def broken(word: str):
        raise KeyError("for the operator")

    structlog.configure(processors=[structlog.dev.ConsoleRenderer()])
    agent, _ = scripted(call("broken", word="pri" + "vate"), "Done.", tools=[broken])
    await agent.run("Go")
    printed = capsys.readouterr().out
    assert "for the operator" in printed and "private" not in printed


@pytest.mark.parametrize("is_async", [True, False])
async def test_an_observer_can_use_anyio_for_events_that_come_from_a_callback(is_async):
    times = {}
    release = threading.Event()

    def observe(event):
        times[event.type] = anyio.current_time()

    def stuck_in_thread(ctx: Context):
        ctx.progress("begun")
        release.wait(10)

    async def stuck(ctx: Context):
        ctx.progress("begun")
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(release.wait, 10)

    work = tool(stuck if is_async else stuck_in_thread, name="work", timeout=0.05)
    limits = Limits(cleanup_grace=0.01)
    agent, _ = scripted(call("work"), "Done.", tools=[work], observers=[observe], limits=limits)
    try:
        assert (await agent.run("Go")).text == "Done."
    finally:
        release.set()
    assert {"tool_progress", "tool_finished"} <= times.keys()
