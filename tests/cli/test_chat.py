"""`fanloop chat`, on a real pseudo-terminal."""

from pathlib import Path

import pytest
from chat_support import CTRL_C, last_text, leave, open_chat, say
from cli_support import DEFUSED, HOSTILE, STORE
from support import contents

from fanloop.testing import Failure, Reply, call

pytestmark = pytest.mark.slow

CTRL_A = "\x01"
UP = "\x1b[A"


def chat(*options):
    return open_chat("--tools", "kit", *options)


def test_lines_are_edited_and_a_failed_turn_does_not_end_the_chat(serve):
    model = serve(Reply(HOSTILE, delta_size=3), Failure(401), "Second.", "Third.")
    with chat() as terminal:
        say(terminal, f"world{CTRL_A}hello ", then=DEFUSED + "\r\n")
        say(terminal, f"dropped{CTRL_C}two\x1b\rlines", then="An empty line carries")
        say(terminal, "", then="Second.\r\n")
        say(terminal, f"{UP}!", then="Third.\r\n")
        leave(terminal)
    assert [last_text(request) for request in model.requests] == [
        "hello world",
        "two\nlines",
        "two\nlines",
        "two\nlines!",
    ]
    assert "\x1b]0;" not in terminal.text and "\u202e" not in terminal.text


def test_typing_steers_and_ctrl_c_stops_only_the_turn(serve):
    model = serve(call("watch"), call("wait"), call("hang"), "Next.")
    with chat() as terminal:
        say(terminal, "go", then="to the background")
        terminal.expect("wait")
        say(terminal, "hurry", then="hanging")
        terminal.type(CTRL_C)
        terminal.expect("Stopped.")
        assert Path("cleaned").exists()
        say(terminal, "more", then="Next.\r\n")
        leave(terminal)
    assert "hurry" in last_text(model.requests[2])


def test_approvals_are_asked_and_a_paused_chat_can_be_come_back_to(serve):
    model = serve([call("delete", path="a"), call("delete", path="b")], "Finished.")
    with chat(*STORE) as terminal:
        say(terminal, "tidy up", then="[y/N")
        say(terminal, "keep it", then='"path": "b"')
        leave(terminal)
    with chat(*STORE) as terminal:
        assert "> tidy up" in terminal.text and 'delete {"path": "a"}' in terminal.text
        terminal.expect("[y/N")
        say(terminal, "y", then="Finished.\r\n")
        leave(terminal)
    assert contents(model.requests[1]) == ["Denied by the user. keep it", "gone"]


def test_always_approves_only_the_same_input_again(serve):
    serve(*(call("delete", path=path) for path in ("a", "a", "b\n\nc ")), "Finished.")
    with chat() as terminal:
        say(terminal, "go", then="[y/N")
        say(terminal, "always", then='"path":\r\n    "b\\n\\n"\r\n    "c "\r\n')
        terminal.expect("[y/N")
        say(terminal, "n", then="Finished.\r\n")
        leave(terminal)
    assert Path("deleted").read_text() == "aa"


def test_tools_get_deps_and_a_long_input_does_not_hide_an_error(serve):
    Path("app.py").write_text("""
from fanloop import Context, ToolError
reason = "The disk is full."
def save(ctx: Context[str], text: str) -> None:
    raise ToolError(ctx.deps)
""")
    serve(call("save", text="x" * 500), "Finished.")
    with chat("--tools", "app", "--deps", "app:reason") as terminal:
        say(terminal, "go", then="x -> The disk is full.")
        terminal.expect("Finished.\r\n")
        leave(terminal)


def test_ctrl_c_at_a_question_runs_nothing(serve):
    model = serve(call("delete", path="a"), "Next.")
    with chat() as terminal:
        say(terminal, "go", then="[y/N")
        terminal.type(CTRL_C)
        terminal.expect("Stopped.")
        say(terminal, "y", then="Next.\r\n")
        leave(terminal)
    assert not Path("deleted").exists() and last_text(model.requests[1]) == "y"


def test_a_question_waits_for_a_pause_in_typing_and_gives_the_text_back(serve):
    model = serve(call("delete", path="a"), "Kept.", "Because.")
    with chat() as terminal:
        terminal.type("go\rwh")
        terminal.expect("needs your approval")
        terminal.type("y")
        terminal.expect("[y/N")
        say(terminal, "", then="Kept.\r\n")
        say(terminal, "?", then="Because.\r\n")
        leave(terminal)
    assert not Path("deleted").exists() and last_text(model.requests[2]).endswith("why?")
