"""Ready-made tools, MCP and the command line, built on the public names of fanloop."""

from ._calculator import calculator
from ._files import file_tools
from ._instructions import project_instructions
from ._long_results import keep_long_results
from ._sandbox import Sandbox
from ._shell import shell_tool
from ._skills import Skills

__all__ = [
    "Sandbox",
    "Skills",
    "calculator",
    "file_tools",
    "keep_long_results",
    "project_instructions",
    "shell_tool",
]
