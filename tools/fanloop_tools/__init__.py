"""Ready-made tools, MCP and the command line, built on the public names of fanloop."""

from ._calculator import calculator
from ._files import file_tools
from ._shell import shell_tool

__all__ = ["calculator", "file_tools", "shell_tool"]
