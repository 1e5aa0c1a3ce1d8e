"""`fanloop chat` with no agent of the user's, on a real pseudo-terminal and in the real sandbox."""

import os
from pathlib import Path

import pytest
from chat_support import finish, leave, open_chat, say
from cli_support import Terminal

from fanloop.testing import call

pytestmark = pytest.mark.slow


def tool_names(request):
    return {tool["name"] for tool in request.get("tools", [])}


def test_it_works_unasked_in_the_current_folder_and_takes_the_options(serve):
    Path("AGENTS.md").write_text("Use tabs.")
    Path(".agents/skills/broken").mkdir(parents=True)
    Path(".agents/skills/broken/SKILL.md").write_text("No front matter.")
    work = [
        call("write_file", path="a", content="x"),
        call("shell", command="mv a b; rm AGENTS.md"),
    ]
    model = serve(work, "Done.")
    with open_chat("--model", "small", "--system", "Be brief.", "--tools", "kit") as terminal:
        finish(terminal, "go", answer="Done.")
        assert Path("b").read_text() == "x"
        say(terminal, "/undo", then="restored  AGENTS.md")
        leave(terminal)
    assert Path("AGENTS.md").exists() and not Path("b").exists()
    assert terminal.text.count("broken/SKILL.md") == 1
    request = model.requests[0]
    assert request["model"] == "small" and {"shell", "delete"} < tool_names(request)
    assert "Use tabs." in str(request["system"]) and "Be brief." in str(request["system"])


def test_without_a_sandbox_it_ends_and_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with Terminal("chat") as terminal:
        assert terminal.wait() == 2
    assert "apt install bubblewrap" in terminal.text and "Traceback" not in terminal.text


def test_in_the_home_folder_it_has_no_tools(serve, monkeypatch):
    model = serve("Hello.")
    monkeypatch.setenv("HOME", os.getcwd())
    with open_chat() as terminal:
        say(terminal, "hi", then="Hello.\r\n")
        leave(terminal)
    assert "no file tools" in terminal.text and tool_names(model.requests[0]) == set()
