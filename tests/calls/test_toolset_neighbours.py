"""A toolset's actions beside other calls of the same reply."""

from anthropic.tools import BetaAsyncAbstractComputerToolset20260801
from support import scripted

from fanloop import ToolError, tool
from fanloop.testing import call


async def test_the_failure_of_another_tool_does_not_stop_a_toolsets_actions():
    clicks = []

    class Computer(BetaAsyncAbstractComputerToolset20260801):
        async def left_click(self, context, input):
            clicks.append(input.coordinate[0])

    @tool(exclusive=True)
    async def broken():
        raise ToolError("No.")

    click = {**call("left_click", coordinate=[1, 0]), "toolset_name": "computer"}
    agent, _ = scripted([call("broken"), click], "Done.", tools=[Computer(), broken])
    await agent.run("Go.")
    assert clicks == [1]
