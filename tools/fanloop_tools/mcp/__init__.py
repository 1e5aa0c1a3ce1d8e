"""The tools of MCP servers, as ordinary tools."""

from importlib.util import find_spec

if find_spec("mcp") is None:
    raise ImportError("MCP servers need the `mcp` package: install fanloop with its `mcp` extra.")

from ._config import load_config
from ._server import Server, connect

__all__ = ["Server", "connect", "load_config"]
