"""A small MCP server with the stock of a made-up tea shop, for the examples to start."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="WARNING")
tins = {"assam": 120, "rooibos": 14, "sencha": 30}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def stock(tea: str) -> int:
    """How many tins of a tea are in stock."""
    return tins.get(tea, 0)


@server.tool()
async def order(tea: str, count: int) -> str:
    """Order more tins of a tea."""
    tins[tea] = tins.get(tea, 0) + count
    return f"Ordered. There are now {tins[tea]} tins of {tea}."


if __name__ == "__main__":
    server.run()
