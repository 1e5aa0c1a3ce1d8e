"""Ready-made tools, MCP and the command line, built on the public names of fanloop."""

from ._calculator import calculator

__all__ = ["calculator"]
