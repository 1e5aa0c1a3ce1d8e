"""The tools of MCP servers, as ordinary tools."""

from importlib.util import find_spec

if not all(find_spec(package) for package in ("mcp", "dotenv", "jsonc")):
    raise ImportError("MCP servers need more packages: install fanloop with its `mcp` extra.")

from ._config import Servers, load_config
from ._server import Server, connect

__all__ = ["Server", "Servers", "connect", "load_config"]
