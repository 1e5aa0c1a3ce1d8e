"""The commands of `fanloop chat`, on a real pseudo-terminal."""

import json
import os
import shutil
from pathlib import Path

import pytest
from chat_support import CTRL_C, finish, last_text, leave, open_chat, say
from cli_support import HOSTILE, STORE, fanloop

from fanloop.testing import Failure, call

pytestmark = pytest.mark.slow

AGENT = "--agent", "app:agent"
APP = """
from pathlib import Path
from fanloop import Agent
from fanloop_tools import file_tools, shell_tool, update_todos
import kit

async def sign(call, next):
    return f"signed: {await next(call)}"

def create(name: str) -> None:
    Path(name).touch()

class Source:
    tools = [create]

shell = shell_tool(".", approval=False)
tools = [*file_tools("."), shell, Source(), update_todos, kit.delete, kit.hang]
agent = Agent("claude-sonnet-5-6", tools=tools, tool_middleware=[sign])
"""


@pytest.fixture(autouse=True)
def app(folder):
    Path("app.py").write_text(APP)
    Path("notes").write_text("one\ntwo\nthree\nfour\nfive\n")


def shell(command):
    return call("shell", command=command)


def sent(request):
    return json.dumps(request["messages"])


def test_an_unknown_command_is_named_and_a_path_is_a_prompt(serve):
    model = serve(respond=lambda request: f"Got {last_text(request)}.")
    prompts = ["/etc/hosts is broken", "/etc is full", "/no.such file", " /undo"]
    with open_chat(*AGENT) as terminal:
        say(terminal, "/help", then="Take back the last turn")
        say(terminal, "/udno it", then="There is no command /udno")
        say(terminal, "/undo 2", then="/undo takes nothing")
        say(terminal, "/undo", then="no turn to take back")
        say(terminal, "/compact", then="nothing to summarise")
        for prompt in prompts:
            finish(terminal, prompt, answer=f"Got {prompt.strip()}.")
        say(terminal, "/cost", then="at list prices")
        terminal.expect("Requests   4\r\n")
        leave(terminal)
    assert [last_text(request) for request in model.requests] == [p.strip() for p in prompts]


def test_commands_neither_steer_nor_answer_a_question(serve):
    model = serve(call("delete", path="a"), call("hang"), "Next.")
    with open_chat(*AGENT) as terminal:
        say(terminal, "go", then="[y/N")
        say(terminal, "/cost", then="Requests   1")
        say(terminal, "/undo", then="/undo needs the turn to end")
        say(terminal, "y", then="hanging")
        say(terminal, "/compact", then="/compact needs the turn to end")
        terminal.type(CTRL_C)
        terminal.expect("Stopped.")
        say(terminal, "/undo", then="removed   cleaned")
        say(terminal, "more", then="Next.\r\n")
        leave(terminal)
    assert not Path("deleted").exists() and "signed: gone" in sent(model.requests[1])
    assert not any("/cost" in sent(each) or "/compact" in sent(each) for each in model.requests)


def test_compact_replaces_the_history_and_can_fail(serve):
    model = serve("First.", "Second.", Failure(401), Failure(401), "The gist.", "Third.")
    with open_chat(*AGENT) as terminal:
        finish(terminal, "one", answer="First.")
        finish(terminal, "two", answer="Second.")
        say(terminal, "/compact", then="RequestRejected")
        say(terminal, "/compact", then="were summarised")
        say(terminal, "three", then="Third.\r\n")
        leave(terminal)
    assert "The gist." in sent(model.requests[-1]) and "First." not in sent(model.requests[-1])


def test_undo_takes_back_the_agents_work_and_keeps_the_users(serve):
    edit = call("edit_file", path="notes", old_text="one", new_text="agent")
    model = serve(
        [edit, call("create", name=HOSTILE[:16])], call("delete", path="a"), "Done.", "Ok."
    )
    with open_chat(*AGENT) as terminal:
        say(terminal, "the first", then="[y/N")
        Path("notes").write_text(Path("notes").read_text().replace("five", "user"))
        Path("own").touch()
        finish(terminal, "y", answer="Done.")
        Path("deleted").write_text("changed")
        say(terminal, "/undo", then="Took back: the first")
        terminal.expect('removed   "\\u001b]0;title')
        terminal.expect("restored  notes, with other edits kept")
        terminal.expect("left      deleted: it has been changed since")
        terminal.type("\r")  # there is nothing to resume
        say(terminal, "the second", then="Ok.\r\n")
        leave(terminal)
    assert Path("notes").read_text() == "one\ntwo\nthree\nfour\nuser\n" and Path("own").exists()
    assert "\x1b]0;" not in terminal.text and len(model.requests) == 4
    told = sent(model.requests[3])
    assert "the first" not in told and last_text(model.requests[3]) == "the second"
    assert (
        told.index("not undone") < told.index("restored  notes") < told.index("left      deleted")
    )


def test_undo_works_in_a_row_and_in_a_later_process(serve):
    model = serve(shell("rm notes"), "One.", shell("touch new"), "Two.", "Three.", "Four.")
    with open_chat(*AGENT, *STORE) as terminal:
        finish(terminal, "first", answer="One.")
        finish(terminal, "second", answer="Two.")
        say(terminal, "/undo", then="removed   new")
        finish(terminal, "third", answer="Three.")
        leave(terminal)
    with open_chat(*AGENT, *STORE) as terminal:
        say(terminal, "/undo\r/undo", then="No file had to be put back")
        terminal.expect("restored  notes")
        leave(terminal)
    assert "chats.db" not in terminal.text and "The user took" not in terminal.text
    with open_chat(*AGENT, *STORE) as terminal:
        say(terminal, "fourth", then="Four.\r\n")
        leave(terminal)
    assert "no answer" not in terminal.text and Path("notes").exists()
    told = sent(model.requests[-1])
    assert told.count("removed   new") == told.count("restored  notes") == 1


def test_the_first_point_is_no_part_of_a_calls_timeout(serve, monkeypatch):
    home = Path.home()
    (home / "git").write_text(
        f"#!/bin/sh\ncase $* in *fast-import*) until [ -e {home}/go ]; do sleep 0.01; done; esac\n"
        f'exec {shutil.which("git")} "$@"'
    )
    (home / "git").chmod(0o700)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    model = serve(shell("rm notes"), "Done.")
    with open_chat(*AGENT) as terminal:
        try:
            say(terminal, "never mind", then="Copying the folder")
            terminal.type(CTRL_C)
            terminal.expect("Stopped.")
            say(terminal, "go", then="Copying the folder")
            assert model.requests == []
        finally:
            (home / "go").touch()
        finish(terminal, "", answer="Done.")
        say(terminal, "/undo", then="restored  notes")
        leave(terminal)


def test_a_tool_that_is_added_later_is_recorded(serve):
    Path("later.py").write_text("""
from fanloop import Context, tool
import app

@tool(read_only=True)
def unlock(ctx: Context) -> None:
    ctx.add_tools(app.create)
""")
    serve(call("unlock"), call("create", name="new"), "Done.")
    with open_chat("--tools", "later") as terminal:
        finish(terminal, "go", answer="Done.")
        say(terminal, "/undo", then="Took back")
        leave(terminal)
    assert "removed   new" in terminal.text and not Path("new").exists()


def test_a_sync_tool_that_outlives_its_call_is_told_of(serve):
    Path("slow.py").write_text("""
import os, time
from fanloop import tool

@tool(timeout=0.5)
def dawdle() -> None:
    while not os.path.exists("go"):
        time.sleep(0.01)
""")
    serve(call("dawdle"), "Done.")
    with open_chat("--tools", "slow") as terminal:
        finish(terminal, "go", answer="Done.")
        Path("go").touch()
        say(terminal, "/undo", then="may remain. A sync tool was stopped")
        leave(terminal)


def test_undo_and_compact_follow_each_other(serve):
    turns = shell("rm notes"), "One.", shell("touch new"), "Two.", "Three."
    model = serve(*turns, "The gist.", "Another gist.", "Four.")
    with open_chat(*AGENT) as terminal:
        for prompt, answer in (("first", "One."), ("second", "Two."), ("third", "Three.")):
            finish(terminal, prompt, answer=answer)
        say(terminal, "/compact", then="were summarised")
        say(terminal, "/undo\r/undo", then="removed   new")
        say(terminal, "/compact", then="were summarised")
        say(terminal, "\r/undo", then="restored  notes")
        finish(terminal, "fourth", answer="Four.")
        leave(terminal)
    told = sent(model.requests[-1])
    assert "gist" not in told and "removed   new" in told and "restored  notes" in told


def test_closing_the_terminal_lets_tools_clean_up_and_removes_the_copies(serve):
    serve(call("hang"))
    with open_chat(*AGENT) as terminal:
        say(terminal, "go", then="hanging")
        terminal.hang_up()
    assert Path("cleaned").exists() and not list(Path.home().glob(".cache/fanloop/undo/*"))


def test_a_turn_from_elsewhere_is_said_to_have_no_record(serve):
    serve(shell("touch new"), "One.")
    assert fanloop("run", "first", *AGENT, *STORE)[0] == 0
    with open_chat(*AGENT, *STORE) as terminal:
        say(terminal, "/undo", then="may remain. That turn was not recorded")
        leave(terminal)
    assert Path("new").exists()


@pytest.mark.parametrize(("variable", "reason"), [("PATH", "Install it"), ("HOME", "home folder")])
def test_without_git_or_in_the_home_folder_only_the_conversation_goes_back(
    serve, monkeypatch, variable, reason
):
    model = serve(call("create", name="new"), "One.", "Two.")
    monkeypatch.setenv(variable, os.getcwd())
    with open_chat(*AGENT) as terminal:
        finish(terminal, "first", answer="One.")
        say(terminal, "/undo", then="Took back: first")
        terminal.expect(reason)
        say(terminal, "second", then="Two.\r\n")
        leave(terminal)
    assert Path("new").exists() and not Path(".cache").exists()
    assert "may remain" in sent(model.requests[2])


def test_the_to_do_list_is_shown_as_a_list(serve):
    todos = [{"text": "Read", "status": "done"}, {"text": "Fix\x1b[2J", "status": "in_progress"}]
    serve(call("update_todos", todos=todos), call("update_todos", todos=[{"odd": 1}]), "Done.")
    with open_chat(*AGENT) as terminal:
        say(terminal, "go", then="[x] Read\r\n    [>] Fix\\u001b[2J\r\n")
        terminal.expect('{"odd": 1}')
        terminal.expect("Done.\r\n")
        leave(terminal)
    assert '"status"' not in terminal.text
