"""The `fanloop` command, as a process of its own: on pipes, and on a real pseudo-terminal."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest
from anyio.from_thread import start_blocking_portal
from support import contents

from fanloop import Usage
from fanloop.events import CallTiming, RoundFinished, SubagentEvent, TextDelta
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, thinking, within

termios = pytest.importorskip("termios")

FANLOOP = str(Path(sys.executable).with_name("fanloop"))
PATIENCE = 60
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08[bold]x[/nothing] :smile:"
DEFUSED = r"\u001b]0;title\u0007\u001b[2J\u009b31m\u202e\b[bold]x[/nothing] :smile:"
OWN_SEQUENCES = re.compile(
    r"\x1b\[[\d;]*m|\r\x1b\[\d+A\x1b\[J"
)  # colours, and erasing the status lines
STORE = "--store", "chats.db", "--conversation", "one"
TOOLS = """
import os
import anyio
from fanloop import Agent, Context, tool

print("imported")

@tool(approval=True)
def delete(path: str) -> str:
    with open("deleted", "a") as log:
        log.write(path)
    return "gone"

@tool(external=True)
def ask(question: str) -> str: ...

@tool
def noisy(ctx: Context, text: str) -> str:
    print("printed", text)
    os.write(1, f"written {text}\\n".encode())
    ctx.progress(text)
    raise ValueError(text)

@tool
async def hang(ctx: Context) -> str:
    ctx.progress("half way")
    print("hanging")
    try:
        await anyio.sleep_forever()
    finally:
        open("cleaned", "w").close()

def helper(x: int) -> int: ...

researcher = Agent("small", tools=[noisy]).as_tool("researcher", "Researches.")
"""
# Importing the SDK takes seconds, so tables of cases share one process.
IN_TURN = """
import json, os, sys
from fanloop_tools.cli import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as end:
        print(f"<exit {end.code}>", flush=True)
        print("<exit>", file=sys.stderr, flush=True)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "FORCE_COLOR",
        "NO_COLOR",
        "TTY_COMPATIBLE",
        "TTY_INTERACTIVE",
        "XDG_CONFIG_HOME",
        "COLUMNS",
        "LINES",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": str(tmp_path), "TERM": "xterm", "PYTHONUTF8": "1"}.items():
        monkeypatch.setenv(name, value)
    Path("kit.py").write_text(TOOLS)


@pytest.fixture
def serve(monkeypatch):
    """Serves a script on loopback, and points the environment at it."""
    with start_blocking_portal() as portal, ExitStack() as stack:

        def serve(*steps, **options):
            model = ScriptedModel(*steps, **options)
            monkeypatch.setenv(
                "ANTHROPIC_BASE_URL",
                stack.enter_context(portal.wrap_async_context_manager(model.serve())),
            )
            monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
            return model

        yield serve


def run(*command, stdin=b""):
    done = subprocess.run(
        command, input=stdin, capture_output=True, timeout=PATIENCE, start_new_session=True
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def in_turn(*commands):
    _, out, err = run(sys.executable, "-c", IN_TURN, json.dumps(commands))
    outs, errs = re.findall(r"(.*?)<exit (\d+)>\n", out, re.S), err.split("<exit>\n")[:-1]
    assert len(outs) == len(commands), err
    return [(int(code), out, err) for (out, code), err in zip(outs, errs, strict=True)]


def assert_inert(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text.replace("\r\n", "\n"))


class Terminal:
    """The command on a pseudo-terminal that controls it, so that a typed Ctrl-C becomes a signal."""

    def __init__(self, *args, **streams):
        self.fd, child = os.openpty()
        termios.tcsetwinsize(child, (40, 200))
        take = "import fcntl, os, sys, termios; fcntl.ioctl(2, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
        streams = {"stdin": child, "stdout": child, "stderr": child, **streams}
        self.process = subprocess.Popen(
            [sys.executable, "-c", take, FANLOOP, *args], start_new_session=True, **streams
        )
        os.close(child)
        self.raw, self.seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self.fd)

    @property
    def text(self):
        return OWN_SEQUENCES.sub("", self.raw.decode(errors="ignore"))

    def read(self):
        assert select.select([self.fd], [], [], PATIENCE)[0], self.text
        try:
            data = os.read(self.fd, 65536)
        except OSError:
            data = b""
        self.raw += data
        return data

    def expect(self, text):
        while text not in self.text[self.seen :]:
            assert self.read(), self.text
        self.seen = self.text.index(text, self.seen) + len(text)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def wait(self):
        while self.read():
            pass
        return self.process.wait(PATIENCE)


def test_without_the_extra_the_command_says_what_to_install():
    code, out, err = run(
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
            "Timed out",
            "Round 1",
            "held up by search",
            "2 plus 2 is 4.",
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
    code, out, _ = run(sys.executable, "-c", other_calculator, "demo", "--json")
    events = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert "2 plus 2 is <2 + 2>." in "".join(
        event["text"] for event in events if event["type"] == "text_delta"
    )
    code, out, _ = run(FANLOOP, "timeline", "-", stdin=out.encode())
    assert code == 0
    assert re.search(r"^search +2 +1 ", out, re.M)


def test_piped_output_is_the_answer_alone_and_all_else_is_defused_on_stderr(serve):
    first = Reply(thinking("hm"), "Let me see.", call("noisy", text=HOSTILE))
    model = serve(
        first,
        Reply(within("A wrong start", Fault.CUT, after=1)),
        Reply(f"Déjà\r\n{HOSTILE}", delta_size=1),
    )
    url = os.environ.pop("ANTHROPIC_BASE_URL")
    options = "--base-url", url, "--model", "other", "--system", "Be brief.", "--tools", "kit"
    code, out, err = run(FANLOOP, "run", *options, "Review:", "-", stdin="\ufeffnaïve".encode())
    assert (code, out) == (0, f"Déjà\r\n{DEFUSED}\n")
    assert_inert(err)
    for line in ("imported", f"printed {DEFUSED}", f"written {DEFUSED}", f"ValueError: {DEFUSED}"):
        assert line in err.splitlines()
    request = model.requests[0]
    assert (request["model"], request["messages"][0]["content"][0]["text"]) == (
        "other",
        "Review:\n\nnaïve",
    )
    assert "Be brief." in json.dumps(request["system"])
    assert [tool["name"] for tool in request["tools"]] == [
        "delete",
        "ask",
        "noisy",
        "hang",
        "researcher",
    ]


def test_json_lines_are_inert_and_lose_nothing(serve):
    serve(call("noisy", text=HOSTILE), HOSTILE)
    code, out, _ = run(FANLOOP, "run", "--json", "--tools", "kit", stdin=b"go")
    events = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert_inert(out)
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert events[-1]["outcome"] == "answered"
    assert "".join(event["text"] for event in events if event["type"] == "text_delta") == HOSTILE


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
        terminal.expect(r'"path": "a\u202e\u009b\u200b\ufe0f\n' + "x" * 500 + 'end"')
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


def test_a_piped_run_approves_nothing_unasked_and_can_be_resumed(serve, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")  # answers are UTF-8 all the same
    model = serve(call("delete", path="a"), "Deleted.", call("delete", path="b"), "Gardé.")
    with Terminal("run", "go", "--tools", "kit", *STORE, stdout=subprocess.PIPE) as terminal:
        assert terminal.wait() == 3, terminal.text
        assert terminal.process.stdout.read() == b""
    assert not Path("deleted").exists()
    command, [call_id] = ["run", "--tools", "kit", *STORE], re.findall(r"toolu_\w+", terminal.text)
    ends = in_turn(
        [*command, "--approve", call_id], command, [*command, "again", "--deny", "delete"]
    )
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
    assert run(FANLOOP, "run", "--tools", "kit", *STORE)[:2] == (0, "Resumed.\n")
    assert "interrupted" in contents(model.requests[1])[0]


def test_a_held_conversation_is_busy_and_sigterm_still_ends_the_events(serve):
    serve(call("hang"))
    with (
        open("events", "w") as events,
        Terminal("run", "go", "--json", "--tools", "kit", *STORE, stdout=events) as first,
    ):
        first.expect("hanging")
        assert run(FANLOOP, "run", "me too", *STORE)[0] == 13
        first.process.send_signal(signal.SIGTERM)
        assert first.wait() == 143, first.text
    assert json.loads(Path("events").read_text().splitlines()[-1])["outcome"] == "cancelled"


def test_a_reader_that_leaves_stops_the_run_quietly(serve):
    serve(Reply("Hello", Fault.PINGS))
    with Terminal("run", "go", "--json", stdout=subprocess.PIPE) as terminal:
        terminal.process.stdout.close()
        assert (terminal.wait(), terminal.text) == (141, "")


def test_exit_codes_tell_the_endings_apart(serve):
    Path("app.py").write_text("""
from fanloop import Agent, Budget, Limits, Retry
def add(a: int) -> int: return a
class agents:
    once = Agent("m", tools=[add], max_rounds=1, retry=Retry(attempts=1), limits=Limits(repairs=0), output=list[int])
    brief = Agent("m", tools=[add], max_rounds=1, budget=Budget(last_answer=True))
async def bug(request, next): raise KeyError
buggy = Agent("m", model_middleware=[bug])
""")
    endings = {
        4: call("add", a=1),
        5: Reply("No", stop_reason="refusal"),
        6: Reply("Half", stop_reason="max_tokens"),
        7: Failure(413),
        8: Failure(529),
        9: Failure(404, message="model: m"),
        10: "not a list",
        11: Reply("Odd", stop_reason="new_reason"),
    }
    serve(
        *endings.values(), call("add", a=1), "So far.", respond=lambda _: call("delete", path=".")
    )
    *ends, brief, buggy, endless = in_turn(
        *[["run", "go", "--agent", "app:agents.once"]] * len(endings),
        ["run", "go", "--agent", "app:agents.brief"],
        ["run", "go", "--agent", "app:buggy"],
        ["run", "go", "--tools", "kit:delete", "--approve", "delete"],
    )
    assert [(code, out, err.count("\n")) for code, out, err in ends] == [
        (code, "", 1) for code in endings
    ]
    assert brief[:2] == (4, "So far.\n")
    assert buggy[0] == 1 and "Traceback" in buggy[2]
    assert endless[0] == 3 and Path("deleted").read_text() == "." * 50


def test_bad_input_gets_one_clear_line(serve, monkeypatch):
    model = serve()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    files = {
        "broken.py": "x = 1\nraise OSError('no disk')",
        "plain.py": "from os.path import join\ndef untyped(x): ...",
        "bare.py": "from os.path import join",
        "text.json": "hello",
        "gone.json": '{"mcpServers": {"gone": {"command": "./no-such-server"}}}',
    }
    for name, text in files.items():
        Path(name).write_text(text)
    cases = {
        "run": (2, "no prompt"),
        "run go": (9, "ANTHROPIC_API_KEY"),
        "run go --nope": (2, "--nope"),
        "run go --agent app": (2, "module:attribute"),
        "run go --agent missing:agent": (2, "No module named 'missing'"),
        "run go --agent bare:agent": (2, "no attribute 'agent'"),
        "run go --agent bare:join": (2, "not an Agent"),
        "run go --agent bare:join --model m": (2, "leave out --model"),
        "run go --tools broken": (2, "broken.py, line 2"),
        "run go --tools plain.py": (2, "not a module's name"),
        "run go --tools plain": (2, "untyped"),
        "run go --tools bare": (2, "no tools"),
        "run go --tools fanloop_tools:calculator --deny calculator": (2, "needs approval"),
        "run go --base-url localhost": (2, "http://"),
        "run go --mcp missing.json": (2, "missing.json"),
        "run go --mcp text.json": (2, "text.json"),
        "run go --mcp gone.json": (2, "'gone'"),
        "run go --store chats.db": (2, "--conversation"),
        "run --store chats.db --conversation new": (2, "no conversation 'new'"),
        "run go --store text.json --conversation one": (12, "text.json"),
        "timeline missing.jsonl": (2, "missing.jsonl"),
    }
    for (command, (expected, cause)), end in zip(
        cases.items(), in_turn(*map(str.split, cases)), strict=True
    ):
        code, out, err = end
        assert (code, out, err.count("\n")) == (expected, "", 1) and cause in err, (command, end)
    assert model.requests == []
    assert Path("text.json").read_text() == "hello"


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


def round_of(*calls, run_id="run_a"):
    """A round whose reply streams from second 1 to second 2. Each call is a name, start, queue wait and duration."""
    timings = tuple(CallTiming(f"id_{name}", name, "ok", *times) for name, *times in calls)
    end = max([2, *(call.start + call.duration for call in timings)])
    return RoundFinished(run_id, 0, 1, 0, "tool_use", end, 1, 1, end - 2, timings, Usage())


def lines_of(*events):
    return "".join(event.to_json() + "\n" for event in events)


def test_the_timeline_draws_to_scale_and_names_the_call_that_held_each_round_up(monkeypatch):
    monkeypatch.setenv("COLUMNS", "54")
    events = lines_of(
        round_of(("early", 1, 0, 2), ("late", 2.5, 0.5, 1.5)),
        TextDelta("run_a", 1, 1, 0, "ignored"),
        round_of(("slow", 2, 0, 5), ("behind", 7, 5, 0.1)),
        round_of(("quick", 2, 0, 0.2), ("starved", 7, 5, 0.1)),
        round_of(("done", 1, 0, 0.5)),
        SubagentEvent("run_a", 2, 1, 0, "id_parent", round_of((HOSTILE, 2, 0, 1), run_id="run_b")),
    )
    code, out, err = run(FANLOOP, "timeline", "-", stdin=events.encode())
    assert (code, err) == (0, "")
    assert out.splitlines()[3:6] == [
        "  model      ·····═════             2.00 s",
        "  early           ■■■■■■■■■■        2.00 s",
        "  late                 ···■■■■■■■   1.50 s",
    ]
    assert re.findall(r"held up by (.*): ", out) == ["late", "slow", "starved", DEFUSED]
    assert "no call held it up" in out and "Round 1 of the sub-agent in id_parent" in out
    assert_inert(out)


def test_the_timeline_gives_percentiles_by_tool_and_a_self_contained_picture():
    rounds = [
        round_of(("fetch", 2, 0.02, number / 1000), ("<b>&", 1, 0, 0.5))
        for number in range(200, 0, -1)
    ]
    Path("many").write_text(lines_of(*rounds))
    Path("one").write_text(lines_of(rounds[0]))
    (_, out, _), picture = in_turn(
        ["timeline", "many", "--summary"], ["timeline", "one", "--svg", "one.svg"]
    )
    assert " ".join(out.splitlines()[-1].split()) == "fetch 200 0 100 ms 198 ms 20 ms 200"
    assert picture == (0, "", "")
    assert "<b>&" in "".join(ElementTree.parse("one.svg").getroot().itertext())
    assert Path("one.svg").read_text().count("://") == 1  # the namespace


def test_the_timeline_reads_files_as_they_are_saved_or_says_why_not():
    good = lines_of(round_of(("fetch", 2, 0, 1)))
    files = {
        "clean": (good * 2).encode(),
        "windows": (good + "\n").replace("\n", "\r\n").encode("utf-8-sig") * 2,
        "cut": (good * 3)[:-20].encode(),
        "utf16": good.encode("utf-16"),
        "empty": b"",
        "log": f"{good}WARNING\n{good}".encode(),
        "array": f"[{good.strip()}]\n".encode(),
        "field": good.replace('"duration":3', '"duration":"3"').encode(),
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    clean, windows, cut, *bad = in_turn(*(["timeline", name] for name in files))
    assert clean == windows and clean[1].count("Round 1") == 2
    assert cut[:2] == clean[:2] and "line 3 is cut short" in cut[2]
    for (code, out, err), cause in zip(
        bad, ["UTF-8", "no round_finished", "line 2", "line 1", "$.duration"], strict=True
    ):
        assert (code, out, err.count("\n")) == (2, "", 1) and cause in err
