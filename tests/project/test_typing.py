"""What mypy tells a user."""

import subprocess
import sys

import pytest

PROGRAM = """
from dataclasses import dataclass
from functools import partial
from typing import assert_type

from fanloop import Agent, Context, Conversation, sync, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore, Summary
from fanloop.web import SSEResponse

@dataclass
class Deps:
    user: str

@dataclass
class Answer:
    total: int

@tool(timeout=5)
async def mine(ctx: Context[Deps], city: str) -> str:
    return ctx.deps.user

@tool
def other(ctx: Context[int]) -> int:
    return ctx.deps

@tool
def free(n: int) -> int:
    return n

def plain(a: int, b: int) -> int:
    return a

async def main() -> None:
    agent = Agent("m", tools=[mine, free, plain, partial(plain, 1), {"name": "raw"}], output=Answer)
    result = await agent.run("Go", deps=Deps("u"))
    assert_type(result.output, Answer)
    assert_type((await Agent("m").run("Go")).output, str)
    listing = Agent("m", tools=[free, plain], output=list[Answer])
    assert_type((await listing.run("Go")).output, list[Answer])
    assert_type((await Agent("m", output=Answer | Deps).run("Go")).output, Answer | Deps)
    SSEResponse(agent, "Go", deps=Deps("u"))
    assert_type(free(1), int)
    async with Agent("m", tools=[agent.as_tool("a", "b")]).stream("Go", deps=Deps("u")) as run:
        async for event in run:
            if event.type == "text_delta":
                assert_type(event.text, str)

    assert_type(agent.run_sync("Go", deps=Deps("u")).output, Answer)
    with agent.stream_sync("Go", deps=Deps("u")) as waited_for:
        waited_for.send("More", id="1")
        assert_type(waited_for.result.output, Answer)
    store = SQLiteStore("chats.db")
    assert_type(sync.SyncStore(store).list(limit=1), list[Summary])
    runs = sync.SyncRuns(Runs(store, None))
    assert_type(runs.wait("id"), Conversation)
    assert_type(sync.call(store.delete, "id"), bool)

    agent.run_sync("Go")  # wrong
    waited_for.send(3)  # wrong
    runs.start("id", "Go", if_busy="never")  # wrong
    sync.call(store.delete, 3)  # wrong
    await agent.run("Go", deps=3)  # wrong
    await agent.run("Go")  # wrong
    agent.stream("Go", deps="u")  # wrong
    SSEResponse(agent, "Go", deps=3)  # wrong
    result.output.missing  # wrong
    free("one")  # wrong
    Agent[Deps, str]("m", tools=[mine, other])  # wrong
    await Agent("m", tools=[mine, other]).run("Go", deps=Deps("u"))  # wrong
"""


@pytest.mark.slow
def test_wrong_deps_and_a_misused_output_fail_mypy(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert flagged == {
        n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")
    }, report
