"""What takes a process of its own: a real pseudo-terminal, signals, a closed pipe, the demo."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cli_support import DEFUSED, FANLOOP, HOSTILE, STORE, Terminal, assert_inert, fanloop, spawn
from support import contents

from fanloop.testing import Failure, Fault, Reply, call, thinking, within

pytestmark = pytest.mark.slow


def test_without_the_extra_the_command_says_what_to_install():
    code, out, err = spawn(
        sys.executable,
        "-c",
        "import sys; sys.modules['rich'] = None; import fanloop_tools.cli.__main__",
    )
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "pip install '.[cli]'" in err


def test_the_demo_streams_and_draws_and_leaves_the_environments_endpoint_alone(serve):
    model = serve("not for the demo")
    with Terminal("demo") as terminal:
        for text in (
            "model is scripted",
            "running",
            "to the background",
            "Timed out",
            "Round 1",
            "held up by search",
            "held up by fares",
            "2 plus 2 is 4.",
            "The fare is 640 euros.",
        ):
            terminal.expect(text)
        assert terminal.wait() == 0, terminal.text
    assert "19 degrees warmer" in terminal.text
    assert model.requests == model.rejected == []


def test_the_demos_answer_comes_from_its_tools_and_its_events_make_a_timeline():
    other_calculator = """
import fanloop, fanloop_tools
@fanloop.tool
def calculator(expression: str) -> str:
    return f"<{expression}>"
fanloop_tools.calculator = calculator
import fanloop_tools.cli.__main__
"""
    code, out, _ = spawn(sys.executable, "-c", other_calculator, "demo", "--json")
    events = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert "2 plus 2 is <2 + 2>." in "".join(
        event["text"] for event in events if event["type"] == "text_delta"
    )
    code, out, _ = fanloop("timeline", "-", stdin=out.encode())
    assert code == 0
    assert re.search(r"^search +2 +1 ", out, re.M)


def test_a_terminal_gets_no_sequence_or_markup_from_a_model_a_tool_or_a_log(serve):
    serve(
        Reply(within("A wrong start", Fault.CUT, after=1)),
        Reply(
            thinking(HOSTILE),
            HOSTILE,
            call("researcher", task=HOSTILE),
            delta_size=1,
            delta_delay=0.001,
        ),
        call("noisy", text=HOSTILE),
        HOSTILE,
        Failure(400, message=HOSTILE),
    )
    with Terminal("run", "go", "--tools", "kit") as terminal:
        assert terminal.wait() == 9, terminal.text
    assert_inert(terminal.text)
    lines = terminal.text.splitlines()
    assert lines.count(DEFUSED) == 2
    assert f"ValueError: {DEFUSED}" in lines
    assert re.search(
        r"error .* noisy .*\n(.*\n)*? +ok .* researcher .* -> " + re.escape(DEFUSED), terminal.text
    )
    assert DEFUSED in lines[-1]


def test_a_terminal_asks_about_each_call_though_the_prompt_came_from_a_pipe(serve):
    sly = "a\u202e\x9b\u200b\ufe0f\n" + "x" * 500 + "end"
    calls = [call("delete", path=path) for path in (sly, "b", "c")]
    model = serve([*calls, call("ask", question="Why?")], "Finished.")
    with Terminal("run", "--tools", "kit", stdin=subprocess.PIPE) as terminal:
        terminal.type("y\ny\ny\n")  # too early to count
        terminal.process.stdin.write(b"tidy up")
        terminal.process.stdin.close()
        terminal.expect('"path":\r\n    ' + r'"a\u202e\u009b\u200b\ufe0f\n"')
        terminal.expect('\r\n    "' + "x" * 500 + 'end"')
        for question, answer in [
            ("[y/N", ""),
            ("[y/N", "y"),
            ("[y/N", "keep it"),
            ("Result of ask", "Because."),
        ]:
            terminal.expect(question)
            terminal.type(answer + "\n")
        terminal.expect("Finished.")
        assert terminal.wait() == 0, terminal.text
    assert Path("deleted").read_text() == "b"
    assert contents(model.requests[1]) == [
        "Denied by the user.",
        "gone",
        "Denied by the user. keep it",
        "Because.",
    ]


@pytest.mark.parametrize(("key", "code"), [("\x03", 130), ("\x04", 3)])
def test_leaving_an_approval_prompt_runs_nothing(serve, key, code):
    serve(call("delete", path="a"))
    with Terminal("run", "go", "--tools", "kit") as terminal:
        terminal.expect("[y/N")
        terminal.type(key)
        assert terminal.wait() == code, terminal.text
    assert not Path("deleted").exists()


def test_a_signal_wakes_an_event_loop_whose_wait_it_did_not_interrupt(serve):
    Path("app.py").write_text("""
import signal, threading, anyio
async def hang() -> None:
    # Raised in another thread, it is like one that comes just before the loop begins to wait.
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    await anyio.sleep_forever()
""")
    serve(call("hang"))
    assert spawn(FANLOOP, "run", "go", "--tools", "app")[0] == 130


def test_a_piped_run_approves_nothing_unasked_and_can_be_resumed(serve, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")  # answers are UTF-8 all the same
    model = serve(call("delete", path="a"), "Deleted.", call("delete", path="b"), "Gardé.")
    with Terminal("run", "go", "--tools", "kit", *STORE, stdout=subprocess.PIPE) as terminal:
        assert terminal.wait() == 3, terminal.text
        assert terminal.process.stdout.read() == b""
    assert not Path("deleted").exists()
    command = "run", "--tools", "kit", *STORE
    [call_id] = re.findall(r"toolu_\w+", terminal.text)
    ends = [
        fanloop(*command, "--approve", call_id),
        fanloop(*command),
        spawn(FANLOOP, *command, "again", "--deny", "delete"),
    ]
    assert [end[:2] for end in ends] == [(0, "Deleted.\n"), (0, "Deleted.\n"), (0, "Gardé.\n")]
    assert Path("deleted").read_text() == "a"
    assert len(model.requests[-1]["messages"]) == 7


def test_ctrl_c_lets_tools_clean_up_and_keeps_the_conversation(serve):
    model = serve(call("hang"), "Resumed.")
    with Terminal("run", "go", "--tools", "kit", *STORE) as terminal:
        terminal.expect("hang {}  half way")
        terminal.type("\x03")
        terminal.expect("interrupted")
        assert terminal.wait() == 130, terminal.text
    assert terminal.text.endswith("fanloop: Stopped.\r\n")
    assert Path("cleaned").exists()
    assert fanloop("run", "--tools", "kit", *STORE)[:2] == (0, "Resumed.\n")
    assert "interrupted" in contents(model.requests[1])[0]


def test_a_held_conversation_is_busy_and_sigterm_still_ends_the_events(serve):
    serve(call("hang"))
    with (
        open("events", "w") as events,
        Terminal("run", "go", "--json", "--tools", "kit", *STORE, stdout=events) as first,
    ):
        first.expect("hanging")
        assert fanloop("run", "me too", *STORE)[0] == 13
        first.process.send_signal(signal.SIGTERM)
        assert first.wait() == 143, first.text
    assert json.loads(Path("events").read_text().splitlines()[-1])["outcome"] == "cancelled"


def test_a_reader_that_leaves_stops_the_run_quietly(serve):
    serve(Reply("Hello", Fault.PINGS))
    with Terminal("run", "go", "--json", stdout=subprocess.PIPE) as terminal:
        terminal.process.stdout.close()
        assert (terminal.wait(), terminal.text) == (141, "")


def test_an_mcp_servers_tools_are_offered_and_its_stderr_is_defused(serve):
    Path("server.py").write_text("""
import sys
from mcp.server import MCPServer
server = MCPServer("echo")
@server.tool()
def shout(text: str) -> str:
    print(text, file=sys.stderr, flush=True)
    return "heard"
server.run()
""")
    Path("mcp.json").write_text(
        json.dumps({"mcpServers": {"echo": {"command": sys.executable, "args": ["server.py"]}}})
    )
    model = serve(call("echo__shout", text=HOSTILE), "Done.")
    with Terminal("run", "go", "--mcp", "mcp.json", "--mcp-approval") as terminal:
        terminal.expect("Run echo__shout?")
        terminal.type("y\n")
        assert terminal.wait() == 0, terminal.text
    assert "heard" in json.dumps(contents(model.requests[1]))
    assert DEFUSED in terminal.text.splitlines()
    assert_inert(terminal.text)


def test_a_terminal_shows_a_calls_input_as_it_streams_and_the_servers_calls_and_sources(serve):
    search = {
        "type": "server_tool_use",
        "id": "s",
        "name": "web_search",
        "input": {"query": "rain"},
    }
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    citation = {"type": "web_search_result_location", "title": HOSTILE, "url": "https://a.example"}
    cited = {"type": "text", "text": "It rains.", "citations": [citation]}
    serve(
        Reply(search, found, cited, cited, stop_reason="pause_turn"),
        within(call("noisy", text="x" * 100), Fault.PINGS, after=2),
    )
    with Terminal("run", "go", "--tools", "kit") as terminal:
        terminal.expect('web_search {"query": "rain"} -> 0 results')
        terminal.expect("writing")
        terminal.expect("noisy  32 characters")
    assert terminal.text.count(f"source: {DEFUSED} https://a.example") == 1


def test_a_sub_agents_call_is_asked_about_under_both_names(serve):
    serve(call("cleaner", task="Tidy."), call("delete", path="a"), "Tidied.", "Finished.")
    with Terminal("run", "go", "--tools", "kit:cleaner") as terminal:
        for text in ("paused", "cleaner > delete needs your approval", "[y/N"):
            terminal.expect(text)
        terminal.type("y\n")
        assert terminal.wait() == 0, terminal.text
    assert Path("deleted").read_text() == "a"


def test_a_call_is_asked_about_while_another_runs_in_the_background(serve):
    serve(call("watch"), call("delete", path="a"), respond=lambda body: "Finished.")
    with Terminal("run", "go", "--tools", "kit") as terminal:
        for text in ("to the background", "[y/N"):
            terminal.expect(text)
        terminal.type("y\n")
        terminal.expect("-> seen")
        assert terminal.wait() == 0, terminal.text


def test_json_waits_for_a_reader_beyond_the_agents_consumer_timeout(serve):
    Path("app.py").write_text("""
from fanloop import Agent, Limits
agent = Agent("m", limits=Limits(event_buffer=1, consumer_timeout=0.05))
""")
    serve(Reply("x" * 200_000, delta_size=1000))  # more than a pipe holds
    command = [FANLOOP, "run", "go", "--json", "--agent", "app:agent"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        assert b'"answered"' in process.stdout.readlines()[-1]
    assert process.returncode == 0


def test_a_terminal_shows_the_wait_at_a_rate_limit_and_a_cache_miss(serve):
    empty = {
        "anthropic-ratelimit-requests-limit": "120",
        "anthropic-ratelimit-requests-remaining": "0",
    }
    serve(
        Failure(429, headers=empty),
        call("helper", x=1),
        Reply("Done.", usage={"input_tokens": 3000}),
    )
    manual = "Follow the manual. " * 500
    with Terminal("run", "go", "--system", manual, "--tools", "kit:helper") as terminal:
        assert terminal.wait() == 0, terminal.text
    assert re.search(r"waiting +[\d.]+ s  model", terminal.text)
    assert re.search(r"queued +[\d.]+ m?s  model", terminal.text)
    assert re.search(r"cache miss \(unknown\): [\d,]+ tokens paid for again, \$0", terminal.text)
