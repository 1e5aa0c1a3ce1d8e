"""Fix a wrong total in a temporary folder, with the file tools, the calculator and the shell."""

from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from fanloop import Agent
from fanloop.testing import ScriptedModel, call
from fanloop_tools import calculator, file_tools, shell_tool

model = ScriptedModel(
    [call("search_files", pattern="^total"), call("read_file", path="bill.txt")],
    call("calculator", expression="3 * 4.10 + 2.20"),
    [
        call("edit_file", path="bill.txt", old_text="15.40", new_text="14.50"),
        call("shell", command="cat bill.txt"),
    ],
    "The total is now 14.50.",
)


def show(event):
    if event.type == "tool_finished":
        print(f"--- {event.name}\n{event.content}")


async def main(folder):
    tools = [calculator, *file_tools(folder), shell_tool(folder)]
    # Leave out `client` to use the real API.
    agent = Agent("claude-sonnet-5-6", tools=tools, client=model.client())
    result = await agent.run("Correct the total of the bill.", on_event=show)
    while result.pending:
        for waiting in result.pending:
            if waiting.input["command"] == "cat bill.txt":  # a real program would ask its user
                await result.conversation.approve(waiting.id)
            else:
                await result.conversation.deny(waiting.id, "Only `cat bill.txt` is allowed.")
        result = await agent.run(conversation=result.conversation, on_event=show)
    print(result.text)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        Path(folder, "bill.txt").write_text("tea: 3 at 4.10\ncake: 2.20\ntotal: 15.40\n")
        anyio.run(main, folder)
