"""Questions, handed-off calls and deadlines, in `fanloop run` and `fanloop chat`."""

import json
import sys
from pathlib import Path

import anyio
import pytest
from cli_support import DEFUSED, HOSTILE, STORE, Terminal, fanloop

from fanloop.stores import SQLiteStore
from fanloop.testing import call

DESK = Path(__file__).parents[1] / "mcp_servers/desk.py"
WAITS = """
import anyio
from fanloop import Context, Deferred, tool

@tool
async def book(ctx: Context, question: str) -> str:
    return repr([await ctx.ask(question, int), await ctx.ask("Which code?")])

@tool(idempotent=True)
async def seats(ctx: Context, question: str) -> str:
    return repr([await ctx.ask(question, int, expires_after=3600), await ctx.ask("Which code?")])

@tool
async def hurry(ctx: Context) -> str:
    return await ctx.ask("Quick?", expires_after=1)

@tool
async def fickle(ctx: Context) -> str:
    with anyio.move_on_after(0.5):
        await ctx.ask("Or not?")
    return "Never mind."

@tool
async def nap() -> Deferred:
    return Deferred({"job": 7}, expires_after=1, default="Rested.")
"""
both_commands = pytest.mark.parametrize("command", ["run", "chat"])


@pytest.fixture(autouse=True)
def waits(folder):
    Path("waits.py").write_text(WAITS)


def start(command):
    if command == "run":
        return Terminal("run", "--tools", "waits", "go")
    terminal = Terminal("chat", "--tools", "waits")
    terminal.expect("Ctrl-D leaves")
    terminal.type("go\r")
    return terminal


def answer(terminal, keys, *, after):
    terminal.expect(after)
    terminal.expect("refuse):")
    terminal.type(keys + "\r")


def result(request):
    return request["messages"][-1]["content"][0]["content"]


@pytest.mark.slow
@both_commands
@pytest.mark.parametrize("name", ["book", "seats"])
def test_a_wrong_answer_is_asked_again_and_only_text_stays_text(serve, command, name):
    model = serve(call(name, question=HOSTILE), "Done.")
    with start(command) as terminal:
        answer(terminal, "many", after=DEFUSED)
        answer(terminal, "2", after="cannot take this answer")
        answer(terminal, "42", after="Which code?")
        terminal.expect("Done.")
    assert result(model.requests[1]) == "[2, '42']"
    assert "\x1b]0;" not in terminal.text and "\u202e" not in terminal.text


@pytest.mark.slow
@both_commands
def test_a_deadline_takes_its_question_back_and_the_next_one_gets_the_keys(serve, command):
    calls = call("hurry"), call("nap"), call("fickle"), call("book", question="How many?")
    model = serve(*calls, "Done.")
    with start(command) as terminal:
        for text in ("Quick?", "It waits until 2", "is up.", '{"job": 7}', "is up."):
            terminal.expect(text)
        answer(terminal, "2", after="How many?")
        answer(terminal, "a", after="Which code?")
        terminal.expect("Done.")
    expired, *others = map(result, model.requests[1:])
    assert "in time" in expired and others == ["Rested.", "Never mind.", "[2, 'a']"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["run", "go"], ["chat"]])
def test_an_mcp_server_gives_instructions_asks_with_a_form_and_adds_a_tool(serve, command):
    desk = {"command": sys.executable, "args": [str(DESK), "2026"]}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"desk": desk}}))
    calls = call("desk__book", who="Ann"), call("desk__add", name="new"), call("desk__new")
    model = serve(*calls, "Done.")
    with Terminal(*command, "--mcp", "mcp.json", "--system", "Be brief.") as terminal:
        if command == ["chat"]:
            terminal.expect("Ctrl-D leaves")
            terminal.type("go\r")
        answer(terminal, '{"seats": "many"}', after="How many seats for Ann?")
        answer(terminal, '{"seats": 2}', after="cannot take this answer")
        terminal.expect("Done.")
    system = str(model.requests[0]["system"])
    assert system.index("Be brief.") < system.index("Book before you pay.")
    assert "Ann: 2" in str(result(model.requests[1]))
    assert "This is new." in str(result(model.requests[3]))
    assert ("shell" in str(model.requests[0]["tools"])) == (command == ["chat"])


@pytest.mark.slow
def test_a_terminal_is_told_of_a_server_that_is_left_out(serve):
    servers = {"desk": {"command": sys.executable, "args": [str(DESK), "2026"]}, "odd": {"url": 1}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    serve("Done.")
    with Terminal("run", "go", "--mcp", "mcp.json") as terminal:
        assert terminal.wait() == 0
    assert "mcp_server_left_out" in terminal.text


def test_in_a_pipe_a_question_that_can_wait_pauses_the_command(serve):
    serve(call("seats", question="How many?"))
    code, _, err = fanloop("run", "--tools", "waits", *STORE, "go")
    assert code == 3 and "question, until 2" in err and '"How many?"' in err


@pytest.mark.slow
def test_a_call_that_is_approved_in_advance_does_not_wait_for_an_earlier_question(serve):
    serve([call("seats", question="How many?"), call("delete", path="a")], "Done.")

    async def until_only_the_question_waits():
        """The question may be put before the approval has reached the store."""
        async with SQLiteStore("chats.db") as store:
            with anyio.fail_after(30):
                while [each.name for each in (await store.read("one")).pending] != ["seats"]:
                    await anyio.sleep(0.01)

    tools = "--tools", "waits", "--tools", "kit"
    with Terminal("run", *tools, *STORE, "--approve", "delete", "go") as terminal:
        terminal.expect("refuse):")
        anyio.run(until_only_the_question_waits)


def test_a_decision_is_recorded_under_the_login(serve, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ann")
    serve(call("delete", path="a"), "Done.")
    assert fanloop("run", "--tools", "kit", *STORE, "--approve", "delete", "go")[0] == 0

    async def waits():
        async with SQLiteStore("chats.db") as store:
            return (await store.read("one")).transcript()[2].waits

    assert [wait.by for wait in anyio.run(waits)] == ["ann"]


def test_in_a_pipe_a_question_that_holds_its_run_is_declined(serve):
    model = serve(call("book", question="How many?"), "Done.")
    code, out, _ = fanloop("run", "--tools", "waits", "go")
    assert (code, out) == (0, "Done.\n") and "Nobody is there" in result(model.requests[1])
