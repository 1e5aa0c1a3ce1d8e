"""Use an MCP server's tools: reads run at once, and a write waits for approval.

Needs the `mcp` extra.
"""

import sys
from pathlib import Path

import anyio

from fanloop import Agent
from fanloop.testing import ScriptedModel, call
from fanloop_tools.mcp import Server

model = ScriptedModel(
    [call("shop__stock", tea="assam"), call("shop__stock", tea="rooibos")],
    call("shop__order", tea="rooibos", count=40),
    "Rooibos was lower, so I ordered 40 tins.",
)


def show(event):
    if event.type == "tool_finished":
        print(f"{event.name}: {event.content}")


async def main():
    script = Path(__file__).parent / "shop" / "server.py"
    async with Server(
        "shop", command=sys.executable, args=[script], trusted=True, approval="writes"
    ) as shop:
        # Without `client`, this asks the real API.
        agent = Agent("claude-sonnet-5-6", tools=shop.tools, client=model.client())
        result = await agent.run("Restock assam or rooibos, whichever is lower.", on_event=show)
        while result.pending:
            for waiting in result.pending:
                print(f"approving {waiting.name} {waiting.input}")
                await result.conversation.approve(waiting.id)
            result = await agent.run(conversation=result.conversation, on_event=show)
    print(result.text)


if __name__ == "__main__":
    anyio.run(main)
