"""`fanloop bench`."""

import json
import re
from pathlib import Path

import pytest
from cli_support import fanloop

from fanloop.testing import Failure, Reply, call

APP = """
from fanloop import Agent, Context, tool

def note(name):
    with open("ran", "a") as log:
        log.write(name + " ")

@tool(read_only=True)
def look(ctx: Context[int], n: int) -> int:
    note("look")
    return n * ctx.deps

@tool(approval=True)
def pay() -> str:
    note("pay")
    return "paid"

two, three = 2, 3
verbose = Agent("claude-sonnet-5-6", system="Follow the manual. " * 500, tools=[look])
reader = Agent("claude-sonnet-5-6", tools=[look])
agent = Agent("claude-sonnet-5-6", tools=[look, reader.replace(tools=[pay]).as_tool("clerk", "Pays.")])
"""
REPLAY = "--deps", "app:two", "--cassette", "tape.json", "--approve", "pay"


@pytest.fixture(autouse=True)
def app(folder):
    Path("app.py").write_text(APP)


def ran():
    return sorted(Path("ran").read_text().split())


def test_live_runs_are_reported_and_a_failure_is_counted(serve):
    serve([call("look", n=1), call("look", n=2)], "Done.", Failure(400))
    code, out, err = fanloop(
        "bench", "app:reader", "Go", "--deps", "app:two", "--runs", "2", "--json", "a.json"
    )
    assert code == 15 and "1 answered, 1 RequestRejected" in out and "rejected" in err
    report = json.loads(Path("a.json").read_text())
    assert (report["parts"]["round"]["count"], report["tools"]["look"]["count"]) == (3, 2)


def test_one_recording_drives_many_conversations_and_repeats_no_side_effect(serve):
    model = serve(call("look", n=1), call("clerk", task="Pay."), call("pay"), "Paid.", "Done.")
    command = "bench", "app:agent", "Go", *REPLAY
    code, out, err = fanloop(*command, "--record", "--conversations", "5", "--json", "a.json")
    assert (code, err) == (0, "") and "5 answered" in out
    assert ran() == ["look"] * 6 + ["pay"]
    assert re.search(r"^pay +5 +0 ", out, re.M)

    code, out, _ = fanloop(*command, "--run-tools", "all", "--compare", "a.json")
    assert code == 0 and re.search(r"^first token .*\([-+]\d+%\)", out, re.M)
    assert ran().count("pay") == 2

    code, out, err = fanloop(*command, "--deps", "app:three", "--conversations", "3")
    assert (code, out, err.count("A request is not in")) == (14, "", 1)
    assert "- '2'\n    + '3'" in err and "--run-tools none" in err
    assert fanloop(*command, "--deps", "app:three", "--run-tools", "none")[0] == 0
    assert (len(model.requests), model.rejected) == (5, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--runs", "2"], "repeat the side effects of pay"),
        (["--runs", "0"], "--runs"),
        (["--record"], "--cassette FILE"),
        (["--run-tools", "none"], "there is none"),
        (["--cassette", "none.json"], "Add --record"),
        (["--cassette", "app.py"], "cannot be read as a cassette"),
        (["--compare", "app.py"], "is not a report"),
        (["--json", "none/a.json"], "no folder"),
        (["--deps", ""], "takes deps"),
    ],
)
def test_a_mistake_is_named_before_anything_is_spent(serve, arguments, cause):
    model = serve("Done.")
    code, out, err = fanloop("bench", "app:agent", "Go", "--deps", "app:two", *arguments)
    assert (code, out, model.requests) == (2, "", []) and cause in err


@pytest.mark.slow
def test_the_wait_for_a_cold_prefix_is_queued_time_and_misses_are_reported(serve):
    def respond(body):
        if len(body["messages"]) == 1:
            return Reply(call("look", n=1), first_token=0.2)
        return Reply("Done.", usage={"input_tokens": 3000})

    serve(respond=respond)
    options = "--deps", "app:two", "--conversations", "2", "--json", "a.json"
    code, out, err = fanloop("bench", "app:verbose", "Go", *options)
    assert (code, err) == (0, "") and re.search(r"^queued +4 ", out, re.M)
    assert "2 cache misses (unknown)" in out
    report = json.loads(Path("a.json").read_text())
    assert report["parts"]["queued"]["p50"] == 0 < report["parts"]["queued"]["p99"]
    assert report["cache_misses"]["causes"] == {"unknown": 2}
