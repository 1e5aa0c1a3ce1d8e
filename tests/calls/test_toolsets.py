"""The SDK's toolsets, on its own abstract classes."""

import anyio
import pytest
from anthropic.tools import (
    BetaAbstractComputerToolset20260801,
    BetaAsyncAbstractBrowserToolset20260801,
    BetaAsyncAbstractComputerToolset20260801,
    ToolError,
    ToolsetClosedError,
)
from anthropic.tools.browser import BetaBrowserState
from support import contents, results, scripted

from fanloop import tool
from fanloop.testing import Reply, call

HALTED = "Not executed: an earlier computer action in this turn failed."


def action(name, family="computer", **input):
    return {**call(name, **input), "toolset_name": family}


def click(x):
    return action("left_click", coordinate=[x, 0])


class Computer(BetaAsyncAbstractComputerToolset20260801):
    def __init__(self):
        super().__init__()
        self.clicks = []

    async def left_click(self, context, input):
        x = input.coordinate[0]
        for _ in range(5):
            await anyio.lowlevel.checkpoint()
        if x == 13:
            raise ToolError("Nothing is there.")
        if x == 99:
            await anyio.sleep_forever()
        self.clicks.append(x)


class SyncComputer(BetaAbstractComputerToolset20260801):
    def left_click(self, context, input):
        self.clicked = input.coordinate


class Browser(BetaAsyncAbstractBrowserToolset20260801):
    async def _browser_state(self, context):
        tab = {"tab_id": "1", "title": "Home", "url": "https://example.com/", "active": True}
        return BetaBrowserState(tabs=[tab])

    async def list_tabs(self, context, input):
        return (await self._browser_state(context)).tabs


async def test_actions_run_in_order_and_stop_at_a_failure_beside_a_tool_of_the_same_name():
    async def left_click():
        return "the custom one"

    computer = Computer()
    calls = [click(1), click(2), click(13), call("left_click"), click(3)]
    agent, model = scripted(calls, click(4), "Done.", tools=[computer, left_click])
    await agent.run("Go")
    assert computer.clicks == [1, 2, 4]
    assert contents(model.requests[1])[2:] == ["Nothing is there.", "the custom one", HALTED]
    families = [block.get("toolset_name") for block in results(model.requests[1])]
    assert families == ["computer"] * 3 + [None, "computer"]
    assert model.requests[0]["tools"][0] == computer.to_dict()


async def test_a_sync_toolset_works():
    computer = SyncComputer()
    agent, model = scripted(click(7), "Done.", tools=[computer])
    await agent.run("Go")
    assert list(computer.clicked) == [7, 0] and not results(model.requests[1])[0].get("is_error")


async def test_a_browsers_state_passes_as_it_is():
    agent, model = scripted(action("list_tabs", "browser"), "Done.", tools=[Browser()])
    await agent.run("Go")
    [[block]] = contents(model.requests[1])
    assert (block["type"], block["tabs"][0]["title"]) == ("browser_state", "Home")


async def test_a_timeout_or_a_denial_halts_the_rest():
    computer = Computer()
    gated = tool(computer, timeout=0.05, approval=lambda c: c.input["coordinate"][0] == 5)
    agent, model = scripted([click(99), click(1)], [click(5), click(2)], "Done.", tools=[gated])
    paused = await agent.run("Go")
    await paused.conversation.deny(paused.pending[0].id)
    await agent.run(conversation=paused.conversation)
    assert computer.clicks == []
    assert [contents(request)[1] for request in model.requests[1:]] == [HALTED, HALTED]


async def test_runs_that_share_a_toolset_take_turns_by_reply():
    computer = Computer()
    async with anyio.create_task_group() as tasks:
        for x in (1, 2):
            agent, _ = scripted([click(x)] * 3, "Done.", tools=[computer])
            tasks.start_soon(agent.run, "Go")
    assert computer.clicks in ([1, 1, 1, 2, 2, 2], [2, 2, 2, 1, 1, 1])


async def test_misuse_ends_the_run():
    computer = Computer()
    await computer.close()
    agent, _ = scripted(click(1), tools=[computer])
    with pytest.raises(ToolsetClosedError):
        await agent.run("Go")


def test_a_toolset_cannot_go_to_the_background():
    with pytest.raises(ValueError, match="only custom tools"):
        tool(Computer(), background_after=1)


async def test_a_sub_agent_between_two_actions_can_use_the_same_toolset():
    computer = Computer()
    child, _ = scripted(click(2), "Clicked.", tools=[computer])
    helper = child.as_tool("helper", "Clicks.", exclusive=True)
    calls = [click(1), call("helper", task="Click"), click(3)]
    agent, _ = scripted(calls, "Done.", tools=[computer, helper])
    await agent.run("Go")
    assert computer.clicks == [1, 2, 3]


async def test_a_failure_halts_the_rest_of_a_read_only_toolset_too():
    computer = Computer()
    reply = Reply(click(13), click(1), "And", anyio.wait_all_tasks_blocked, " so on.")
    agent, model = scripted(reply, "Done.", tools=[tool(computer, read_only=True)])
    await agent.run("Go")
    assert (computer.clicks, contents(model.requests[1])[1]) == ([], HALTED)
