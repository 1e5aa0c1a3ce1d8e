"""`fanloop run` with its output piped, in this process."""

import json
import os
from pathlib import Path

import pytest
from cli_support import DEFUSED, HOSTILE, STORE, assert_inert, fanloop
from support import contents

from fanloop.testing import Failure, Fault, Reply, call, thinking, within


def test_piped_output_is_the_answer_alone_and_all_else_is_defused_on_stderr(serve):
    first = Reply(thinking("hm"), "Let me see.", call("noisy", text=HOSTILE))
    model = serve(
        first,
        Reply(within("A wrong start", Fault.CUT, after=1)),
        Reply(f"Déjà\r\n{HOSTILE}", delta_size=1),
    )
    url = os.environ.pop("ANTHROPIC_BASE_URL")
    options = "--base-url", url, "--model", "other", "--system", "Be brief.", "--tools", "kit"
    code, out, err = fanloop("run", *options, "Review:", "-", stdin="\ufeffnaïve".encode())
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
        "watch",
        "researcher",
        "cleaner",
        "wait",
    ]


def test_json_lines_are_inert_and_lose_nothing(serve):
    serve(call("noisy", text=HOSTILE), HOSTILE)
    code, out, _ = fanloop("run", "--json", "--tools", "kit", stdin=b"go")
    events = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert_inert(out)
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert events[-1]["outcome"] == "answered"
    assert "".join(event["text"] for event in events if event["type"] == "text_delta") == HOSTILE


def test_exit_codes_tell_the_endings_apart(serve):
    Path("app.py").write_text("""
from fanloop import Agent, Budget, Limits, Retry
def add(a: int) -> int: return a
class agents:
    once = Agent(
        "m", tools=[add], max_rounds=1, retry=Retry(attempts=1), limits=Limits(repairs=0),
        output=list[int],
    )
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
    ends = [fanloop("run", "go", "--agent", "app:agents.once") for _ in endings]
    brief = fanloop("run", "go", "--agent", "app:agents.brief")
    buggy = fanloop("run", "go", "--agent", "app:buggy")
    endless = fanloop("run", "go", "--tools", "kit:delete", "--approve", "delete")
    assert [(code, out, err.count("\n")) for code, out, err in ends] == [
        (code, "", 1) for code in endings
    ]
    assert brief[:2] == (4, "So far.\n")
    assert buggy[0] == 1 and "Traceback" in buggy[2]
    assert endless[0] == 4 and Path("deleted").read_text() == "." * 50


def test_bad_input_gets_one_clear_line(serve, monkeypatch):
    model = serve()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    files = {
        "broken.py": "x = 1\nraise OSError('no disk')",
        "plain.py": "from os.path import join\ndef untyped(x): ...",
        "bare.py": "from os.path import join",
        "needy.py": "from fanloop import Context\ndef who(ctx: Context[str]) -> str: ...",
        "text.json": "hello",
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
        "run go --tools needy": (2, "takes deps"),
        "run go --tools bare": (2, "no tools"),
        "run go --tools fanloop_tools:calculator --deny calculator": (2, "needs approval"),
        "run go --base-url localhost": (2, "http://"),
        "run go --mcp missing.json": (2, "missing.json"),
        "run go --store chats.db": (2, "--conversation"),
        "run --store chats.db --conversation new": (2, "no conversation 'new'"),
        "run go --store text.json --conversation one": (12, "text.json"),
        "timeline missing.jsonl": (2, "missing.jsonl"),
    }
    for command, (expected, cause) in cases.items():
        end = fanloop(*command.split())
        code, out, err = end
        assert (code, out, err.count("\n")) == (expected, "", 1) and cause in err, (command, end)
    assert model.requests == []
    assert Path("text.json").read_text() == "hello"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hello", "mcp.json"),
        ('{"mcpServers": {"gone": {"command": "./no-such-server"}}}', "'gone'"),
    ],
)
def test_a_bad_mcp_file_gets_one_clear_line(serve, text, cause):
    model = serve()
    Path("mcp.json").write_text(text)
    code, out, err = fanloop("run", "go", "--mcp", "mcp.json")
    assert (code, out, err.count("\n")) == (2, "", 1) and cause in err
    assert model.requests == []


def test_a_pause_is_decided_by_a_later_command(serve):
    model = serve([call("delete", path="a"), call("ask", question="Why?")], "Done.")
    command = "run", "--tools", "kit", *STORE
    code, out, err = fanloop(*command, "go")
    assert (code, out) == (3, "") and "Paused on delete" in err
    assert fanloop(*command, "--approve", "delete", "--deny", "ask")[:2] == (0, "Done.\n")
    assert contents(model.requests[1]) == ["gone", "Denied by the user."]


def test_the_ready_made_tools_can_be_named_as_a_module(serve):
    model = serve("Done.")
    assert fanloop("run", "go", "--tools", "fanloop_tools")[:2] == (0, "Done.\n")
    assert [each["name"] for each in model.requests[0]["tools"]] == ["calculator", "update_todos"]


def test_a_file_that_the_model_writes_takes_no_librarys_place(serve):
    Path("helpers.py").write_text("NAME = 'local'")
    Path("coder.py").write_text("""
from importlib.machinery import PathFinder
from fanloop_tools import file_tools
def late() -> list[str]:
    import helpers
    return [helpers.NAME, PathFinder.find_spec("colorsys").origin]
tools = [*file_tools("."), late]
""")
    model = serve([call("write_file", path="colorsys.py", content="mine"), call("late")], "Done.")
    assert fanloop("run", "go", "--tools", "coder:tools")[:2] == (0, "Done.\n")
    written, late = contents(model.requests[1])
    name, origin = json.loads(late)
    assert (written, name) == ("Wrote 4 bytes.", "local")
    assert Path(origin).parent == Path(os.__file__).parent


def test_a_sub_agents_call_is_named_and_can_be_decided_in_advance(serve):
    serve(call("cleaner", task="Tidy."), call("delete", path="a"), "Tidied.", "Finished.")
    command = "run", "--tools", "kit:cleaner", *STORE
    code, _, err = fanloop(*command, "go")
    assert code == 3 and "Paused on cleaner > delete" in err
    assert fanloop(*command, "--approve", "delete")[:2] == (0, "Finished.\n")
    assert Path("deleted").read_text() == "a"


def test_an_advance_approval_does_not_wait_for_a_background_call(serve):
    serve(call("watch"), call("delete", path="a"), respond=lambda body: "Finished.")
    assert fanloop("run", "go", "--tools", "kit", "--approve", "delete")[:2] == (0, "Finished.\n")


def test_an_advance_approval_does_not_wait_with_json_either(serve):
    serve(call("watch"), call("delete", path="a"), respond=lambda body: "Finished.")
    code, out, _ = fanloop("run", "go", "--json", "--tools", "kit", "--approve", "delete")
    assert code == 0 and "run_paused" not in out
    assert Path("deleted").read_text() == "a"


def test_a_typed_answer_is_checked_with_deps_and_its_parts_are_in_the_events(serve):
    Path("app.py").write_text("""
from fanloop import Agent
known = {1, 2}
agent = Agent("m", output=list[int], validate=lambda ids, known: known.issuperset(ids))
""")
    serve("[3]", Reply("[1, 2]", delta_size=3))
    code, out, _ = fanloop("run", "go", "--json", "--agent", "app:agent", "--deps", "app:known")
    events = [json.loads(line) for line in out.splitlines()]
    parts = [event["data"] for event in events if event["type"] == "partial_output"]
    assert (code, parts[0], parts[-1]) == (0, [3], [1, 2])


def test_a_chat_needs_a_terminal():
    code, _, err = fanloop("chat")
    assert code == 2 and "needs a terminal" in err


@pytest.mark.parametrize(("stdin", "cause"), [(b"a\0b", "NUL byte"), (b"\xff", "not UTF-8")])
def test_stdin_that_is_no_text_is_refused_with_its_cause(serve, stdin, cause):
    model = serve("Hi.")
    code, _, err = fanloop("run", stdin=stdin)
    assert code and cause in err and not model.requests
