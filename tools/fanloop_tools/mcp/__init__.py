"""MCP servers: their tools as ordinary tools, and their instructions, resources and prompts."""

from importlib.util import find_spec

if not all(find_spec(package) for package in ("mcp", "dotenv", "jsonc")):
    raise ImportError("MCP servers need more packages: install fanloop with its `mcp` extra.")

from ._config import Servers, load_config
from ._instructions import server_instructions
from ._link import ServerError
from ._prompts import Prompt
from ._resources import ResourcePart
from ._server import Server, connect

__all__ = [
    "Prompt",
    "ResourcePart",
    "Server",
    "ServerError",
    "Servers",
    "connect",
    "load_config",
    "server_instructions",
]
