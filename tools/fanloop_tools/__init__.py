"""Ready-made tools, MCP and the command line, built on the public names of fanloop."""

from ._calculator import calculator
from ._files import file_tools
from ._long_results import keep_long_results
from ._shell import shell_tool

__all__ = ["calculator", "file_tools", "keep_long_results", "shell_tool"]
