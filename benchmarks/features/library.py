"""An MCP server with as many tools, resources and prompts as its argument says."""

import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("library", log_level="CRITICAL")


async def ask(topic: str) -> str:
    """Ask what the library has on a topic."""
    return f"What is known of {topic}?"


@server.tool()
async def add(ctx: Context, name: str) -> None:
    server.add_tool(ask, name=name)
    await ctx.notify_tools_changed()


if __name__ == "__main__":
    for number in range(int(sys.argv[1])):
        server.add_tool(ask, name=f"ask_{number}")
        server.prompt(name=f"ask_{number}")(ask)
        server.resource(f"notes://{number}", name=f"note {number}")(lambda: "See notes://0.")
    server.run()
