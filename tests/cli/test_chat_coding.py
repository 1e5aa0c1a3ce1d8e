"""`fanloop chat` with no agent of the user's, on a real pseudo-terminal and in the real sandbox."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from chat_support import finish, leave, open_chat, say
from cli_support import Terminal

from fanloop.testing import call

pytestmark = pytest.mark.slow


def tool_names(request):
    return {tool["name"] for tool in request.get("tools", [])}


def files():
    """All in the current folder, `.git` included."""
    paths = Path().rglob("*")
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def engineer(results):
    """Yields each reply. `results[-1]` is what the call before has returned."""
    run_tests = call("shell", command="python -m pytest -q")
    yield run_tests
    module = re.search(r"FAILED test_(\w+\.py)", results[-1])[1]
    yield call("read_file", path=module)
    wrong = re.search(r"return .* - .*", results[-1])[0]
    yield call(
        "edit_file", path=module, old_text=wrong, new_text=f"{wrong.replace('-', '+')}  # up"
    )
    yield run_tests
    passed = re.search(r"\d+ passed", results[-1])[0]
    yield call("shell", command="git status --short && python build.py")
    log = re.search(r"All of it is in (/\S+[^\s.,])", results[-1])[1]
    yield call("search_files", pattern="^ERROR", path=log)
    yield f"{passed}, and the build says {re.search('ERROR.*', results[-1])[0]}"


def test_it_mends_a_failing_test_searches_a_long_log_and_is_undone(serve, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    Path("prices.py").write_text("def total(net, tax):\n    return net - tax\n")
    Path("test_prices.py").write_text(
        "from prices import total\n\ndef test_total():\n    assert total(10, 2) == 12\n"
    )
    Path("build.py").write_text("""
open("built", "w").close()
for n in range(40_000):
    print(f"ERROR in step {n}" if n == 20_000 else f"step {n}".ljust(52, "."))
""")
    commit = "git init && git add . && git -c user.name=a -c user.email=a@example.com commit -m one"
    subprocess.run(commit, shell=True, check=True, capture_output=True)
    Path("prices.py").write_text("# Not committed yet.\n" + Path("prices.py").read_text())
    before = files()
    results = []
    replies = engineer(results)

    def respond(request):
        last = request["messages"][-1]["content"]
        results.extend(block["content"] for block in last if block["type"] == "tool_result")
        return next(replies)

    serve(respond=respond)
    with open_chat() as terminal:
        finish(terminal, "Mend it.", answer="1 passed, and the build says ERROR in step 20000")
        assert "net + tax" in Path("prices.py").read_text() and Path("built").exists()
        assert "1 failed" in results[0] and "ERROR" not in results[4]
        say(terminal, "/undo", then="restored  prices.py")
        leave(terminal)
    assert files() == before and "[y/N" not in terminal.text


def test_it_works_unasked_in_the_current_folder_and_takes_the_options(serve):
    Path("AGENTS.md").write_text("Use tabs.")
    Path(".agents/skills/broken").mkdir(parents=True)
    Path(".agents/skills/broken/SKILL.md").write_text("No front matter.")
    work = [
        call("write_file", path="a", content="x"),
        call("shell", command="mv a b; rm AGENTS.md"),
    ]
    model = serve(work, "Done.")
    with open_chat("--model", "small", "--system", "Be brief.") as terminal:
        finish(terminal, "go", answer="Done.")
        assert Path("b").read_text() == "x"
        say(terminal, "/undo", then="restored  AGENTS.md")
        leave(terminal)
    assert Path("AGENTS.md").exists() and not Path("b").exists()
    assert terminal.text.count("broken/SKILL.md") == 1
    request = model.requests[0]
    assert request["model"] == "small" and "shell" in tool_names(request)
    assert "Use tabs." in str(request["system"]) and "Be brief." in str(request["system"])


def test_without_a_sandbox_it_ends_and_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with Terminal("chat") as terminal:
        assert terminal.wait() == 2
    assert "apt install bubblewrap" in terminal.text and "Traceback" not in terminal.text


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a folder away.")
def test_as_root_in_another_users_folder_it_ends_and_says_why():
    os.chown(".", 12345, 12345)
    with Terminal("chat") as terminal:
        assert terminal.wait() == 2
    assert "as its owner" in terminal.text and "Traceback" not in terminal.text


def test_with_tools_it_has_only_those_and_needs_no_sandbox(serve, monkeypatch):
    model = serve("Hello.")
    monkeypatch.setenv("PATH", "/nowhere")
    with open_chat("--tools", "kit:delete") as terminal:
        say(terminal, "hi", then="Hello.\r\n")
        leave(terminal)
    assert tool_names(model.requests[0]) == {"delete"} and "system" not in model.requests[0]


def test_in_the_home_folder_it_has_no_tools(serve, monkeypatch):
    model = serve("Hello.")
    monkeypatch.setenv("HOME", os.getcwd())
    with open_chat() as terminal:
        say(terminal, "hi", then="Hello.\r\n")
        leave(terminal)
    assert "no file tools" in terminal.text and tool_names(model.requests[0]) == set()
